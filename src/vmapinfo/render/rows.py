"""Chooses the rows to show: cuts at a depth, merges stacks, and folds runs of identical layers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from vmapinfo.layer import NOT_RUN, RAW_WEIGHTS, TARGET, Layer, Stack, Totals, Weight, add_up
from vmapinfo.paths import member
from vmapinfo.render.words import keys_text, plural, printable, shape_text, stack_text

_NUMBERED = re.compile(r"(.*?)(\d+)")


@dataclass(slots=True)
class Row:
    """``totals`` covers all copies and repeats; a row's children add up to it."""

    name: str
    what: str
    totals: Totals
    each: int
    layer: Layer | None = None
    weights: tuple[Weight, ...] = ()  # those of a row that is not a whole layer
    config: str = ""
    keys: str = ""
    tags: tuple[str, ...] = ()
    stacks: tuple[Stack, ...] = ()  # set where the row opens a stack
    run: int = 1
    repeats: int = 1
    children: list[Row] = field(default_factory=list)

    @property
    def title(self) -> str:
        return f"{self.name}: {self.what}" if self.name else self.what

    def walk(self, step: int = 3) -> Iterator[tuple[Row, str, str]]:
        """Each row with the tree lines before it, and before any lines that continue it."""
        dash = "─" * (step - 2)
        branches = ((f"└{dash} ", " " * step), (f"├{dash} ", "│".ljust(step)))
        pending = [(self, "", "")]
        while pending:
            row, prefix, lead = pending.pop()
            yield row, prefix, lead
            for position, child in enumerate(reversed(row.children)):
                branch = branches[position > 0]
                pending.append((child, lead + branch[0], lead + branch[1]))


def check_depth(depth: object) -> None:
    if depth is not None and (not isinstance(depth, int) or isinstance(depth, bool)):
        raise TypeError(f"depth must be a whole number or None, not {depth!r}")
    if depth is not None and depth < 0:
        raise ValueError(f"depth must be 0 or more, or None for all levels; got {depth}")


def innermost(layer: Layer) -> Layer:
    """The template that a stack's row stands for; any other layer stands for itself."""
    while layer.stack:
        layer = layer.children[0]
    return layer


def build_rows(root: Layer, depth: int | None, expand: bool, buffers: bool) -> Row:
    """With ``buffers``, those beside child layers get rows, so that their column adds up."""
    check_depth(depth)
    top = _Builder(root, expand, buffers).row(root, root.name, depth, 1, 1)
    _tag_calls(top, 1)
    return top


def _tag_calls(row: Row, outer_calls: int) -> None:
    """Says how often a layer ran, where that is not simply as often as its parent."""
    calls = (row.layer and row.layer.calls) or outer_calls
    if calls != outer_calls:
        row.tags += (plural(calls, "calls"),)
    for child in row.children:
        _tag_calls(child, calls)


class _Builder:
    def __init__(self, root: Layer, expand: bool, buffers: bool) -> None:
        self.expand = expand
        self.buffers = buffers
        self.root = root
        self._kinds: dict[object, int] = {}
        self._kind_of: dict[int, int] = {}
        self._weighted: set[str] | None = None

    def row(self, layer: Layer, name: str, depth: int | None, run: int, repeats: int) -> Row:
        """``run`` is the number of siblings folded here; ``repeats`` includes enclosing folds."""
        shown = layer if self.expand else innermost(layer)
        what = printable(shown.type)
        stacks = (layer.all_stacks if self.expand else shown.stacks) if layer.stack else ()
        if stacks:
            what = stack_text(stacks, printable(innermost(layer).type))
        row = Row(
            printable(name),
            f"{run:,} × {what}" if run > 1 else what,
            layer.totals if repeats == 1 else layer.totals.times(repeats),
            shown.params_each,
            shown,
            config=""
            if shown.type.startswith("Parameter")
            else printable(" ".join(shown.config.split())),
            keys=keys_text(shown.in_keys, shown.out_keys),
            tags=self._tags(layer, shown),
            stacks=stacks,
            run=run,
            repeats=repeats,
        )
        # A target repeats the layers of its online stack.
        if depth != 0 and (self.expand or TARGET not in layer.tags):
            row.children = self._children(shown, None if depth is None else depth - 1, repeats)
        return row

    def _tags(self, layer: Layer, shown: Layer) -> tuple[str, ...]:
        tags = layer.tags if shown is layer else tuple(dict.fromkeys(layer.tags + shown.tags))
        if shown.same_as is not None:
            if self._weighted is None:
                self._weighted = {x.path for x in self.root.walk() if x.weights or x.children}
            if shown.same_as in self._weighted:
                tags += (f"same as {printable(shown.same_as) or 'the model'}",)
        elif tied := next(
            (w.tied_to for w in shown.weights if w.tied_to and w.role != "buffer"), None
        ):
            tags += (f"tied to {printable(tied)}",)
        return tags

    def _children(self, layer: Layer, depth: int | None, repeats: int) -> list[Row]:
        if layer.stack:
            members = (member(layer, index) for index in range(layer.stack.size))
            return [self.row(one, one.name, depth, 1, repeats) for one in members]
        lists_weights = (
            layer.children or layer.type.startswith("Parameter") or RAW_WEIGHTS in layer.tags
        )
        rows = (
            [
                _weight_row(layer, w, repeats)
                for w in layer.weights
                if self.buffers or w.role != "buffer"
            ]
            if lists_weights and layer.same_as is None
            else []
        )
        for run in self._runs(layer.children):
            name = run[0].name if len(run) == 1 else f"{run[0].name}-{run[-1].name}"
            rows.append(self.row(run[0], name, depth, len(run), repeats * len(run)))
        if NOT_RUN in layer.tags:
            for row in rows:
                row.tags = tuple(tag for tag in row.tags if tag != NOT_RUN)
        if rows and (layer.own_macs or layer.uncounted_ops):
            own = add_up(macs=layer.own_macs or 0, uncounted=bool(layer.uncounted_ops))
            rows.append(Row("", "(own operations)", own.times(repeats), 0))
        return rows

    def _runs(self, siblings: tuple[Layer, ...]) -> list[list[Layer]]:
        runs: list[list[Layer]] = []
        for layer in siblings:
            if runs and not self.expand and self._continues(runs[-1][-1], layer):
                runs[-1].append(layer)
            else:
                runs.append([layer])
        return runs

    def _continues(self, before: Layer, layer: Layer) -> bool:
        """Only numbered names fold: other names tell the layers apart."""
        if before.type != layer.type or before.totals != layer.totals:
            return False
        one, two = _NUMBERED.fullmatch(before.name), _NUMBERED.fullmatch(layer.name)
        counts_on = one and two and one[1] == two[1] and int(one[2]) + 1 == int(two[2])
        return bool(counts_on) and self._kind(before) == self._kind(layer)

    def _kind(self, layer: Layer) -> int:
        """A number that two layers share if all their rows would read the same."""
        if id(layer) not in self._kind_of:
            key = (
                (layer.type, layer.config, layer.weights, layer.stack, layer.tags, layer.same_as),
                (layer.in_keys, layer.out_keys, layer.input_shapes, layer.output_shapes),
                (layer.calls, layer.own_macs, layer.uncounted_ops),
                tuple([(child.name, self._kind(child)) for child in layer.children]),
            )
            self._kind_of[id(layer)] = self._kinds.setdefault(key, len(self._kinds))
        return self._kind_of[id(layer)]


def _weight_row(layer: Layer, weight: Weight, repeats: int) -> Row:
    kind = {"param": "Parameter", "buffer": "buffer", "target": "target"}[weight.role]
    shape = "?" if weight.shape is None else shape_text(weight.shape)
    each = add_up((weight,), levels=len(layer.stacks)).params
    tags = (f"tied to {printable(weight.tied_to)}",) if weight.tied_to else ()
    totals = add_up((weight,)).times(repeats)
    return Row(
        printable(weight.name),
        f"{kind} {shape}",
        totals,
        each,
        weights=(weight,),
        tags=tags,
        repeats=repeats,
    )
