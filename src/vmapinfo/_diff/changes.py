"""What comparisons find: changes, the ``Diff`` of them, and the weights that both sides have."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from vmapinfo._base.pickles import public
from vmapinfo._base.words import arguments, for_stdout, printable
from vmapinfo._summary.layer import Layer, Stats, Weight, join_path, sizes_of

_SIGNS = {"added": "+", "removed": "-", "changed": "~"}
_MAX_LINES = 60


@public
@dataclass(frozen=True)
class Change:
    """How one layer or weight differs."""

    path: str
    """Its path on the new side, or on the old one if it was removed."""
    kind: Literal["added", "removed", "changed"]
    """Whether it is only on the new side, only on the old one, or on both."""
    details: tuple[tuple[str, str], ...]
    """Each aspect that differs, such as ``"dtype"``, with how it does."""
    distance: float | None = field(default=None, compare=False)
    """How far its values moved (Euclidean); infinite where some are not finite."""
    exact: bool = field(default=True, compare=False)
    """False where ``distance`` is an estimate or a lower bound."""
    _movement: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        text = "; ".join(
            f"{aspect} {how}" if self.kind == "changed" else how for aspect, how in self.details
        )
        if self._movement:
            text += f": {self._movement}"
        return printable(f"{_SIGNS[self.kind]} {self.path or '(model)'}: {text}")


@public
@dataclass(frozen=True, repr=False)
class Diff:
    """True when the two differ. Printing it lists the changes, and how the totals moved."""

    changes: tuple[Change, ...]
    """Those of the structure, and then those of values, the largest first."""
    _footer: tuple[str, ...] = ()
    _heading: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __repr__(self) -> str:
        lines = [str(change) for change in self.changes[:_MAX_LINES]] or ["No differences."]
        if len(self.changes) > _MAX_LINES:
            lines.append(f"… and {len(self.changes) - _MAX_LINES:,} more, in .changes")
        return for_stdout("\n".join([*self._heading, *lines, *self._footer]))


class Aspect(NamedTuple):
    """One property of a layer or weight, such as its dtype, as text for each side."""

    name: str
    old: str
    new: str
    weight: str = ""
    """The weight that it is about, if any."""
    is_arguments: bool = False
    """Whether each side lists arguments, of which only those that differ are worth showing."""

    def how(self) -> str:
        if not self.is_arguments:
            whose = f"of {self.weight} " if self.weight else ""
            return f"{whose}{self.old} → {self.new}"
        before, after = arguments(self.old), arguments(self.new)
        if len(before) != len(after):
            return f"({self.old}) → ({self.new})"
        return ", ".join(f"{a} → {b}" for a, b in zip(before, after, strict=True) if a != b)


def differing(aspects: Iterable[Aspect]) -> tuple[tuple[str, str], ...]:
    """The details of a change: each aspect that differs, once, with how it does."""
    return tuple(dict.fromkeys((a.name, a.how()) for a in aspects if a.old != a.new))


def prefix_changes(found: list[tuple[list[str], list[str]]]) -> list[Change]:
    """One change for all the places where the two sides' wrappers differ."""
    ways = dict.fromkeys(
        " → ".join("".join(f"{name}." for name in names) or "none" for names in sides)
        for sides in found
        if sides[0] != sides[1]
    )
    return [Change("", "changed", (("prefix", ", ".join(ways)),))] if ways else []


class PlacedWeight(NamedTuple):
    """A weight with its layer."""

    layer: Layer
    weight: Weight

    @property
    def path(self) -> str:
        return join_path(self.layer.path, self.weight.name)


class WeightPair(NamedTuple):
    """The same weight on both sides."""

    old: PlacedWeight
    new: PlacedWeight

    def stats(self) -> tuple[Stats, Stats] | None:
        """Both sides' statistics, if they are about the same members and elements."""
        one, other = self.old.weight, self.new.weight
        sizes = [[size for size in sizes_of(side.layer) if size > 1] for side in self]
        alike = (one.shape, one.dtype, sizes[0]) == (other.shape, other.dtype, sizes[1])
        return (one.stats, other.stats) if alike and one.stats and other.stats else None

    @property
    def has_moved(self) -> bool:
        return (both := self.stats()) is not None and both[0].checksum != both[1].checksum
