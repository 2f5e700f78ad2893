"""Folds numbered siblings whose rows would read the same into one row."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter, eq

from vmapinfo._summary.render.columns import COLUMNS
from vmapinfo._summary.render.rows import Row, group, sum_of

_NUMBERED = re.compile(r"(.*?)(\d{1,18})")
_LONGEST_CYCLE, _FEWEST_CYCLES = 8, 3
_ALWAYS_COMPARED = (
    "type", "config", "stacks", "tags", "calls", "distribution", "in_keys", "out_keys", "each",
    "totals.params", "totals.trainable", "totals.targets", "own_functions", "has_fault",
)  # fmt: skip
# Quick to read, and rows that differ in it never fold.
outline = attrgetter("type", "config", "each")


@functools.lru_cache(maxsize=64)
def _reader(keys: tuple[str, ...]) -> Callable[[Row], object]:
    figures = [figure for key in keys for figure in COLUMNS[key].figures]
    return attrgetter(*{*_ALWAYS_COMPARED, *figures})


class Repeats:
    """Rows fold where their figures in these columns are equal, and the first gets the sums.

    With ``cycles``, a repeated sequence such as Linear, ReLU folds too, and numbers may skip.
    """

    def __init__(self, keys: Sequence[str], cycles: bool) -> None:
        self.read = _reader(tuple(keys))
        self.cycles = cycles

    def fold(self, parent: Row) -> None:
        outlines = list(map(outline, parent.children))
        if len(set(outlines)) < len(outlines):
            parent.children = self._folded(parent, outlines)
        for row in parent.children:
            row.repeats = parent.repeats * row.run
            if row.children:
                self.fold(row)

    def _folded(self, parent: Row, outlines: Sequence[object]) -> list[Row]:
        rows, folded, at = parent.children, [], 0
        # All but the first round of a cycle, of two rows or more, are duplicates.
        may_cycle = self.cycles and len(rows) - len(set(outlines)) >= 2 * (_FEWEST_CYCLES - 1)
        if not (may_cycle or any(map(eq, outlines, outlines[1:]))):
            return rows
        while at < len(rows):
            length, run = self._repetition(rows, at, _LONGEST_CYCLE if may_cycle else 1)
            end = at + length * run
            folded.append(rows[at] if run == 1 else _as_one(rows[at:end], length, parent))
            at = end
        return folded

    def _repetition(self, rows: list[Row], start: int, longest: int) -> tuple[int, int]:
        """How many rows from ``start`` on repeat, and how many times they come."""
        for length in range(1, longest + 1):
            end = start + length
            while end < len(rows) and self._follows(rows[end - length], rows[end]):
                end += 1
            if (run := (end - start) // length) >= (_FEWEST_CYCLES if length > 1 else 2):
                return length, run
        return 1, 1

    def _follows(self, before: Row, row: Row) -> bool:
        """Only numbered names fold: other names tell the layers apart."""
        if before.each != row.each or before.type != row.type:
            return False
        one, two = _NUMBERED.fullmatch(before.name), _NUMBERED.fullmatch(row.name)
        if not (one and two and one[1] == two[1]):
            return False
        step = int(two[2]) - int(one[2])
        return (step > 0 if self.cycles else step == 1) and self._are_alike(before, row)

    def _are_alike(self, one: Row, two: Row) -> bool:
        """Whether they and all rows below them would read the same."""
        read = self.read
        if read(one) != read(two) or len(one.children) != len(two.children):
            return False
        for a, b in zip(one.children, two.children, strict=True):
            is_alike = self._are_alike(a, b) if a.children or b.children else read(a) == read(b)
            if not is_alike or a.name != b.name:
                return False
        return True


def _as_one(rows: list[Row], length: int, parent: Row) -> Row:
    """The row that stands for these, in which a sequence of ``length`` rows repeats."""
    for first in range(length):
        _add_to_first(rows[first::length])
    row = rows[0]
    if length > 1:
        runs = [
            (kind, len(list(run)))
            for kind, run in groupby(r.type or "layer" for r in rows[:length])
        ]
        types = ", ".join(f"{n} × {kind}" if n > 1 else kind for kind, n in runs)
        row = group("", f"({types})", rows[:length], parent)
    row.name = f"{rows[0].name}-{rows[-1].name}"
    row.run, row.alike = len(rows) // length, rows[length:]
    return row


def _add_to_first(alike: Sequence[Row]) -> None:
    alike[0].totals = sum_of(alike)
    alike[0].measured = tuple([stats for row in alike for stats in row.measured])
    for at in range(len(alike[0].children)):
        _add_to_first([row.children[at] for row in alike])
