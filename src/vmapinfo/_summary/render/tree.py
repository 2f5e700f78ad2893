"""The ``print(model)`` form of the un-stacked model."""

from __future__ import annotations

import functools
from itertools import groupby

from vmapinfo._base.words import plural, printable, trainability
from vmapinfo._summary.layer import Layer
from vmapinfo._summary.render.rows import check_depth, first_tie

COMMENT = "  # "
# A module's second places are written out, as print does, until they add up to this many layers.
# Beyond that they are only named: shared modules can have exponentially many paths.
_REPEATED_LAYERS = 5_000


def to_tree(root: Layer, depth: int | None, counts: bool) -> str:
    check_depth(depth)
    return "\n".join(_Printer(root, counts).lines(root, depth, frozenset()))


class _Printer:
    def __init__(self, root: Layer, counts: bool) -> None:
        self.root = root
        self.counts = counts
        self.budget = _REPEATED_LAYERS

    def lines(
        self, layer: Layer, depth: int | None, above: frozenset[str], each: bool = False
    ) -> list[str]:
        name = printable(layer.type)
        config = [printable(line) for line in layer.config.split("\n")] if layer.config else []
        first = layer if layer.same_as is None else self._by_path.get(layer.same_as, layer)
        comment = self._comment(layer, first, each) if self.counts else ""
        is_repeat = first is not layer
        if first.children and (
            depth == 0 or (is_repeat and (first.path in above or self.budget <= 0))
        ):
            return [f"{name}({', '.join([*config, '...'])}){comment}"]
        if layer.stack and self.counts:  # the members' line has the counts
            users = layer.stack.shared_by
            comment = f"{COMMENT}shared by {plural(users, layer.stack.noun)}" if users else ""
        if is_repeat:
            self.budget -= len(first.children)
        # With counts, a second place has said where the first is; its layers are listed bare.
        counts, self.counts = self.counts, self.counts and not is_repeat
        body = self._body(first, None if depth is None else depth - 1, above | {first.path}, each)
        self.counts = counts
        if not body and len(config) <= 1:
            return [f"{name}({''.join(config)}){comment}"]
        return [f"{name}({comment}", *(f"  {line}" for line in config + body), ")"]

    @functools.cached_property
    def _by_path(self) -> dict[str, Layer]:
        return {layer.path: layer for layer in self.root.walk()}

    def _body(
        self, layer: Layer, depth: int | None, above: frozenset[str], each: bool
    ) -> list[str]:
        if layer.stack:
            size = layer.stack.size
            block = self.lines(layer.children[0], depth, above, each or size > 1)
            return _named("0" if size == 1 else f"0-{size - 1}", block, size)
        blocks = [(child.name, self.lines(child, depth, above, each)) for child in layer.children]
        for position, name in layer.none_children:
            blocks.insert(position, (name, ["None"]))
        if not layer.is_list:
            return [line for name, block in blocks for line in _named(name, block, 1)]
        body = []
        for block, group in groupby(blocks, key=lambda pair: pair[1]):
            names = [name for name, _ in group]
            if len(names) > 1 and self.counts and not each:
                block = [_say_each(line) for line in block]
            name = names[0] if len(names) == 1 else f"{names[0]}-{names[-1]}"
            body += _named(name, block, len(names))
        return body

    def _comment(self, layer: Layer, first: Layer, each: bool) -> str:
        if first is not layer:
            has_weights = any(other.weights for other in first.walk())
            return f"{COMMENT}same as {printable(first.path) or 'the model'}" if has_weights else ""
        totals = layer.totals
        if each:  # a stack's own line counts all its members, for one of the stacks around it
            totals = layer.totals_at(len(layer.stacks))
        suffix = " each" if each else ""
        parts = []
        if totals.params or totals.params_uncounted:
            count = plural(totals.params, "params")
            if totals.params_uncounted:
                count = f"≥ {count}" if totals.params else "? params"
            parts.append(count + suffix)
        if totals.params:
            parts.append(trainability(totals.trainable, totals.params))
        if totals.targets:
            parts.append(plural(totals.targets, "target params") + suffix)
        if tied := first_tie(layer):
            parts.append(f"tied to {printable(tied)}")
        return COMMENT + ", ".join(parts) if parts else ""


def _say_each(line: str) -> str:
    code, mark, comment = line.rpartition(COMMENT)
    if not mark or " each" in comment:
        return line
    word = " params" if " params" in comment else " param"
    return code + mark + comment.replace(word, f"{word} each")


def _named(name: str, block: list[str], repeats: int) -> list[str]:
    return [f"({printable(name)}): {f'{repeats} x ' if repeats > 1 else ''}{block[0]}", *block[1:]]
