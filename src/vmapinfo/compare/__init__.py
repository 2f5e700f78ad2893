"""What differs between two models: layers, and with statistics the members' values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from vmapinfo.compare.align import pair_up
from vmapinfo.layer import (
    ALL_MEMBERS,
    CENTRALIZED,
    DECENTRALIZED,
    TARGET,
    UNREGISTERED,
    Layer,
    Weight,
    join_path,
)
from vmapinfo.paths import member_path
from vmapinfo.render.rows import innermost
from vmapinfo.render.standouts import sizes_of
from vmapinfo.render.words import (
    arguments,
    count_text,
    keys_text,
    plural,
    printable,
    shape_text,
    stack_text,
)
from vmapinfo.report import macs_are_partial
from vmapinfo.summary import Summary

if TYPE_CHECKING:
    from torch import nn

_SIGNS = {"added": "+", "removed": "-", "changed": "~"}
_MAX_LINES = 60
_TOTALS = ("params", "trainable_params", "target_params", "buffers", "param_bytes", "macs")
_LASTING_TAGS = (CENTRALIZED, DECENTRALIZED, TARGET, UNREGISTERED)


@dataclass(frozen=True)
class Change:
    """``details`` pairs each aspect that differs, such as ``"dtype"``, with how it does."""

    path: str
    kind: Literal["added", "removed", "changed"]
    details: tuple[tuple[str, str], ...]

    def __str__(self) -> str:
        text = "; ".join(
            f"{aspect} {how}" if self.kind == "changed" else how for aspect, how in self.details
        )
        return printable(f"{_SIGNS[self.kind]} {self.path or '(model)'}: {text}")


@dataclass(frozen=True, repr=False)
class Diff:
    """True when the two differ. Printing it lists the changes, and how the totals moved."""

    changes: tuple[Change, ...]
    _footer: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __repr__(self) -> str:
        lines = [str(change) for change in self.changes[:_MAX_LINES]] or ["No differences."]
        if len(self.changes) > _MAX_LINES:
            lines.append(f"… and {len(self.changes) - _MAX_LINES:,} more, in .changes")
        return "\n".join([*lines, *self._footer])


def diff(a: nn.Module | Summary, b: nn.Module | Summary) -> Diff:
    """The layers added, removed and changed from ``a`` to ``b``, each a model or a summary.

    Values are compared if both are summaries taken with ``stats=True``.
    """
    old, new = as_summary(a), as_summary(b)
    footer = list(_totals(old, new))
    if old.from_checkpoint or new.from_checkpoint:
        changes = tuple(_weight_changes(old, new))
        limit = "Only names, shapes and dtypes of weights were compared: one side is a checkpoint."
        return Diff(changes, (*footer, limit) if changes else (limit,))
    if old.has_stats != new.has_stats:
        footer.append("Values were not compared: take both summaries with stats=True.")
    return Diff(tuple(_Comparison().changes(old.root, new.root)), tuple(footer))


def as_summary(subject: nn.Module | Summary) -> Summary:
    if isinstance(subject, Summary):
        return subject
    from vmapinfo.api import summarize  # only models need torch

    return summarize(subject)


def _totals(old: Summary, new: Summary) -> Iterator[str]:
    for name in _TOTALS:
        before, after = getattr(old, name), getattr(new, name)
        if before != after and None not in (before, after):
            bounds = [macs_are_partial(s) if name == "macs" else s.root.lazy for s in (old, new)]
            delta = "" if any(bounds) else f" ({after - before:+,})"
            was, now = count_text(before, bounds[0], "0"), count_text(after, bounds[1], "0")
            yield f"{name}: {was} → {now}{delta}"


def _describe(layer: Layer) -> str:
    shown = innermost(layer)
    text = stack_text(shown.stacks, shown.type) if layer.stack else f"{layer.type}({layer.config})"
    count = count_text(layer.params, layer.lazy)
    return f"{text}, {count} params" if count else text


def _shape(weight: Weight | None) -> str:
    return "none" if weight is None else "?" if weight.shape is None else shape_text(weight.shape)


def _shapes(shapes: tuple[tuple[int, ...], ...]) -> str:
    return ", ".join(map(shape_text, shapes)) or "none"


def _sharing(layer: Layer) -> str:
    if layer.stack and layer.stack.shared_by:
        return f"shared by {plural(layer.stack.shared_by, layer.stack.noun)}"
    tied = [w.name for w in layer.weights if w.tied_to and w.role != "buffer"]
    tied += [
        w.name
        for w in layer.weights
        if any(n < s.size for n, s in zip(w.stored, layer.stacks, strict=True))
    ]
    return f"tied ({', '.join(tied)})" if tied else "separate"


def _partners(layer: Layer) -> str:
    tied = [w.tied_to for w in layer.weights if w.tied_to and w.role != "buffer"]
    return f"with {', '.join(tied)}"


_LAYER_ASPECTS: tuple[tuple[str, Callable[[Layer], str]], ...] = (
    ("type", lambda layer: layer.type),
    ("config", lambda layer: ", ".join(t for t in layer.tags if t in _LASTING_TAGS) or "plain"),
    ("keys", lambda layer: f"[{keys_text(layer.in_keys, layer.out_keys)}]"),
    ("copies", lambda layer: str(layer.stack.size if layer.stack else 1)),
    ("sharing", _sharing),
)


def _layer_aspects(old: Layer, new: Layer) -> Iterator[tuple[str, str, str]]:
    yield from ((name, read(old), read(new)) for name, read in _LAYER_ASPECTS)
    if old.type == new.type:
        yield "config", f"({old.config})", f"({new.config})"
        yield "config", f"({', '.join(old.settings)})", f"({', '.join(new.settings)})"


def _weight_aspects(
    name: str, old: Weight | None, new: Weight | None
) -> Iterator[tuple[str, str, str]]:
    yield "shape", f"of {name} {_shape(old)}", f"of {name} {_shape(new)}"
    if old and new:
        yield "dtype", old.dtype, new.dtype
        states = [
            f"of {name} {'trainable' if w.trainable else 'frozen' if w.role == 'param' else w.role}"
            for w in (old, new)
        ]
        yield "trainability", states[0], states[1]


def _arrow(old: str, new: str) -> str:
    """Says only once what both sides say: a weight's name, or a layer's other arguments."""
    if old.startswith("of "):
        return f"{old} → {new.split(' ', 2)[2]}"
    if old.startswith("(") and len(before := arguments(old[1:-1])) == len(
        after := arguments(new[1:-1])
    ):
        return ", ".join(f"{a} → {b}" for a, b in zip(before, after, strict=True) if a != b)
    return f"{old} → {new}"


def _differing(aspects: list[tuple[str, str, str]]) -> tuple[tuple[str, str], ...]:
    return tuple(dict.fromkeys((name, _arrow(a, b)) for name, a, b in aspects if a != b))


class _Comparison:
    def __init__(self) -> None:
        self._kinds: dict[object, int] = {}
        self._kind_of: dict[int, int] = {}

    def _kind(self, layer: Layer) -> int:
        if id(layer) not in self._kind_of:
            weights = tuple((w.name, w.shape) for w in layer.weights)
            key = (
                layer.type,
                layer.config,
                layer.in_keys,
                weights,
                tuple(map(self._kind, layer.children)),
            )
            self._kind_of[id(layer)] = self._kinds.setdefault(key, len(self._kinds))
        return self._kind_of[id(layer)]

    def changes(self, old: Layer, new: Layer) -> list[Change]:
        found = list(self._changes(old, new, closely=False))
        # One structural change moves later paths and shapes, so those are compared only without.
        structural = any(aspect != "values" for change in found for aspect, _ in change.details)
        return found if structural else list(self._changes(old, new, closely=True))

    def _changes(self, old: Layer, new: Layer, closely: bool) -> Iterator[Change]:
        aspects = list(_layer_aspects(old, new))
        is_repeat = [layer.same_as is not None and not layer.children for layer in (old, new)]
        before, after = ({w.name: w for w in layer.weights} for layer in (old, new))
        for name in {**before, **after} if old.type == new.type else ():
            aspects += _weight_aspects(name, before.get(name), after.get(name))
        if closely:
            aspects.append(("sharing", _partners(old), _partners(new)))
            if all(is_repeat):
                aspects.append(("sharing", f"as {old.same_as}", f"as {new.same_as}"))
        if closely and old.macs is not None and new.macs is not None:
            aspects.append(("output", _shapes(old.output_shapes), _shapes(new.output_shapes)))
            aspects.append(("macs", f"{old.own_macs:,}", f"{new.own_macs:,}"))
        skips_children = is_repeat[0] != is_repeat[1] and bool(old.children or new.children)
        if skips_children:
            was, now = ("a repeat" if repeat else "separate" for repeat in is_repeat)
            aspects.append(("sharing", was, now))
        if details := _differing(aspects):
            yield Change(new.path, "changed", details)
        if sizes_of(old) == sizes_of(new):
            yield from _value_changes(new, before)
        for one, other in () if skips_children else pair_up(old.children, new.children, self._kind):
            if one and other:
                yield from self._changes(one, other, closely)
            elif layer := one or other:
                yield Change(
                    layer.path, "removed" if one else "added", (("layer", _describe(layer)),)
                )


def _value_changes(layer: Layer, before: dict[str, Weight]) -> Iterator[Change]:
    changed = defaultdict(list)
    for weight in layer.weights:
        old = before.get(weight.name)
        if (
            old
            and old.stats
            and weight.stats
            and (old.shape, old.dtype) == (weight.shape, weight.dtype)
        ):
            for position, sums in enumerate(
                zip(old.stats.checksum, weight.stats.checksum, strict=True)
            ):
                if sums[0] != sums[1]:
                    changed[position].append(weight.name)
    for position in sorted(changed):
        path = member_path(layer.path, sizes_of(layer), position)
        yield Change(path, "changed", (("values", f"of {', '.join(changed[position])}"),))


def _weight_changes(old: Summary, new: Summary) -> Iterator[Change]:
    """Stored tensors by name, whichever way a checkpoint's stacks were read."""
    before, after = _stored_tensors(old.root), _stored_tensors(new.root)
    for key in {**before, **after}:
        path, weight, shape = after.get(key) or before[key]
        if key in before and key in after:
            _, earlier, earlier_shape = before[key]
            aspects = [("shape", earlier_shape, shape), ("dtype", earlier.dtype, weight.dtype)]
            if details := _differing(aspects):
                yield Change(path, "changed", details)
            continue
        # A file lacks non-persistent buffers, repeats ties, and has scalars that a run has added.
        in_a_file = (new if key in after else old).from_checkpoint
        if not weight.tied_to and (weight.role != "buffer" or (in_a_file and weight.shape)):
            kind: Literal["added", "removed"] = "added" if key in after else "removed"
            yield Change(path, kind, (("weight", weight.dtype + shape),))


def _stored_tensors(root: Layer) -> dict[str, tuple[str, Weight, str]]:
    found = {}
    for layer in root.walk():
        lead = [stack.size for stack in layer.stacks if stack.shared_by is None]
        for weight in layer.weights:
            path = join_path(layer.path, weight.name)
            names = [
                "agent_networks" if n == "params" else n
                for n in path.split(".")
                if n != ALL_MEMBERS
            ]
            shape = "?" if weight.shape is None else shape_text((*lead, *weight.shape))
            found[".".join(names)] = (path, weight, shape)
    return found
