"""Marks rows as closed until the rest fit. Faults stay first, then stacks, then the largest.

Layers that did not run get only the lines that are left.
"""

from __future__ import annotations

import heapq
from itertools import count, groupby

from vmapinfo._base.words import plural
from vmapinfo._summary.layer import NOT_RUN
from vmapinfo._summary.render.rows import Row, group, time_of

# A row with up to this many children opens whole or not at all; a longer list opens in part.
_SHORT_LIST = 10
_ALL_CHILDREN = -1
_STACK_FIRST, _IDLE_LAST, _FAULT_FIRST = 1e6, 1e7, 1e9


def close_at(top: Row, depth: int) -> tuple[int, int]:
    """Closes the rows at a depth. Returns how many rows still show, and how many layers do not."""
    level, shown = [top], 1
    for _ in range(depth):
        level = [child for row in level for child in row.children]
        if not level:
            return shown, 0
        shown += len(level)
    return shown, sum(map(_close, level))


def fit(top: Row, most_rows: int) -> tuple[Row, int]:
    """A tree in which at most ``most_rows`` show, and how many layers that hides."""
    return _apply(top, _Chooser(top, most_rows).choose())


def _close(row: Row) -> int:
    if not row.visible_children:
        return 0
    below = [part for child in row.children for part in child.flat()]
    row.stacks_inside = [s for part in below for s in (part.stacks, *part.stacks_inside) if s]
    row.is_closed = True
    return sum([part.repeats for part in below if part.layer])


def _apply(source: Row, shown: dict[Row, set[int]]) -> tuple[Row, int]:
    """Closes what was not chosen, in a copy. Neighbours that are left out go under one row."""
    row, chosen = source.copy(), shown.get(source)
    if not chosen:
        return row, _close(row)
    row.children, hidden = [], 0
    for is_shown, run in groupby(range(len(source.children)), chosen.__contains__):
        rows = [source.children[at] for at in run]
        for child in rows if is_shown or len(rows) == 1 else [_gap(rows, row)]:
            if child.children:
                child, inside = _apply(child, shown)
                hidden += inside
            row.children.append(child)
    return row, hidden


def _gap(rows: list[Row], parent: Row) -> Row:
    """One row for several siblings that are not alike."""
    names = [row.name for row in rows if row.name]
    name = f"{names[0]} … {names[-1]}" if len(names) > 1 else ""
    what = plural(sum(row.run for row in rows), "others")
    return group(name, what, rows, parent)


def _is_above_fault(row: Row) -> bool:
    return any(child.has_fault for child in row.visible_children)


def _lines_to_fault(row: Row) -> int:
    """At most this many: on each level, one row between two gaps."""
    below = [_lines_to_fault(child) for child in row.visible_children if child.has_fault]
    return min(len(row.children), 3) + max(below) if below else 0


class _Chooser:
    """Greedily expands the largest rows, by their share for each line that they add."""

    def __init__(self, top: Row, most_rows: int) -> None:
        self.top = top
        self.left = most_rows - 1
        self.shown: dict[Row, set[int]] = {}  # the positions of each open row's visible children
        self.queue: list[tuple[float, int, Row, int]] = []
        self.arrival = count()
        self.above_stacks: set[Row] = set()
        self.idle: set[Row] = set()
        for row in top.flat():
            if row in self.idle or NOT_RUN in row.tags:
                self.idle.update((row, *row.children))
        for row in reversed(top.flat()):
            if row.children and any(map(self._leads_to_stack, row.visible_children)):
                self.above_stacks.add(row)

    def choose(self) -> dict[Row, set[int]]:
        self._enqueue_opening(self.top)
        while self.queue:
            _, _, row, position = heapq.heappop(self.queue)
            if position == _ALL_CHILDREN:
                self._open(row)
            else:
                self._reveal(row, position)
        return self.shown

    def _leads_to_stack(self, row: Row) -> bool:
        return bool(row.stacks or row.stacks_inside) or row in self.above_stacks

    def _share(self, row: Row) -> float:
        own, whole = row.totals, self.top.totals
        return (
            own.params / (whole.params or 1)
            + own.trainable / (whole.trainable or 1)
            + 2 * own.macs / (whole.macs or 1)
            + 2 * own.saved_bytes / (whole.saved_bytes or 1)
            + 100 * time_of(own) / (time_of(whole) or 1)  # where it was measured, it decides
        )

    def _enqueue(self, worth: float, row: Row, position: int) -> None:
        subject = row if position == _ALL_CHILDREN else row.children[position]
        worth -= _IDLE_LAST * (subject in self.idle)
        heapq.heappush(self.queue, (-worth, next(self.arrival), row, position))

    def _enqueue_opening(self, row: Row) -> None:
        if row.visible_children:
            worth = self._share(row) / min(len(row.children), _SHORT_LIST)
            if row in self.above_stacks:
                worth += _STACK_FIRST
            if _is_above_fault(row):
                worth += _FAULT_FIRST
            self._enqueue(worth, row, _ALL_CHILDREN)

    def _open(self, row: Row) -> None:
        children = row.children
        # The way down to a fault may need the lines that its siblings would take.
        room = self.left - max(map(_lines_to_fault, children))
        if len(children) <= min(_SHORT_LIST, max(room, min(self.left, 3))):
            self.left -= len(children)
            self.shown[row] = set(range(len(children)))
            for child in children:
                self._enqueue_opening(child)
            return
        must_open = row is self.top or row in self.above_stacks or _is_above_fault(row)
        if self.left >= 3 and (must_open or len(children) > _SHORT_LIST):
            self.left -= 1  # all children start in one gap
            self.shown[row] = set()
            shares = [self._share(child) for child in children]
            most = max(shares)  # a child that changes the shape comes before all that do not
            shares = [s + most * c.changes_shape for s, c in zip(shares, children, strict=True)]
            shares[0] = shares[-1] = max(shares)  # where the data comes in and goes out
            for position, child in enumerate(children):
                bonus = _STACK_FIRST if self._leads_to_stack(child) else 0
                bonus += _FAULT_FIRST * child.has_fault + 2 * most * child.is_slow
                self._enqueue(shares[position] + bonus, row, position)

    def _reveal(self, row: Row, position: int) -> None:
        """Takes one child out of a gap, at the cost of a line for each hidden neighbour."""
        shown = self.shown[row]
        neighbours = (position - 1, position + 1)
        gaps = sum(0 <= at < len(row.children) and at not in shown for at in neighbours)
        if gaps <= self.left:
            self.left -= gaps
            shown.add(position)
            self._enqueue_opening(row.children[position])
