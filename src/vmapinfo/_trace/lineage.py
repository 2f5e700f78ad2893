"""Which weights each result of a forward depends on.

Every operator that combines weights, inputs or their results is one *step*, with the steps that
it took as its parents. A weight is a step without parents, from its first use on. So a parent's
number is always below its child's, and each question is one pass over the steps.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence

from vmapinfo._trace.axes import Axis, Layout

INPUT = 0  # the one step that stands for all inputs
_SHARED = -1
_SEARCHES = 8  # of each step, on average: a loop that joins at every turn must stay linear


class Lineage:
    """The steps of one forward. Weights go by their paths."""

    def __init__(self) -> None:
        self._parents: list[Sequence[int]] = [()]
        self._has_data = [True]  # whether an input has gone into each step
        self.weights: dict[int, str] = {}  # in the order of their first use
        self._layouts: dict[int, Layout] = {}  # of the steps whose axes were followed
        self._joins: dict[int, tuple[Axis, Sequence[int | None]]] = {}  # with their parts in order
        self._searched = 0

    def add_weight(self, path: str) -> int:
        self.weights[step := len(self._parents)] = path
        self._parents.append(())
        self._has_data.append(False)
        return step

    def add(self, parents: Sequence[int], layout: Layout | None = None) -> int:
        step = len(self._parents)
        self._parents.append(parents)
        self._has_data.append(False)
        for parent in parents:
            if self._has_data[parent]:
                self._has_data[step] = True
                break
        if layout is not None:
            self._layouts[step] = layout
        return step

    def has_data(self, step: int) -> bool:
        return self._has_data[step]

    def mark_join(self, step: int, axis: Axis, parts: Sequence[int | None]) -> None:
        """The step has put part ``i`` at index ``i`` of an axis."""
        self._joins[step] = axis, parts

    def exclusive(self, parts: Sequence[int]) -> list[list[str]]:
        """For each of these steps, the weights that none of the others depends on.

        All are empty if one step depends on another, as the states of a recurrent net do.
        """
        owners: dict[int, int] = {}
        found: list[list[str]] = [[] for _ in parts]
        pending: list[int] = []
        starts = set(parts)
        unshared = 0  # of the pending steps; the search ends where all paths have met

        def reach(step: int, owner: int) -> None:
            nonlocal unshared
            if step not in owners:
                owners[step] = owner
                unshared += owner != _SHARED
                heapq.heappush(pending, -step)
            elif owners[step] not in (owner, _SHARED):
                owners[step] = _SHARED
                unshared -= 1

        for owner, step in enumerate(parts):
            reach(step, owner)
        while unshared:
            self._searched += 1
            owner = owners[step := -heapq.heappop(pending)]
            is_chain = owner == _SHARED and step in starts
            if is_chain or self._searched > _SEARCHES * len(self._parents):
                return [[] for _ in parts]
            if owner != _SHARED:
                unshared -= 1
                if step in self.weights:
                    found[owner].append(self.weights[step])
            for parent in self._parents[step]:
                reach(parent, owner)
        return [paths[::-1] for paths in found]

    def users(self, axes: Container[Axis], size: int) -> dict[str, int]:
        """For the members along these axes: those whose results depend on each weight, as bits."""
        everyone, users = (1 << size) - 1, defaultdict[int, int](int)
        for step in reversed(range(len(self._parents))):
            if (join := self._joins.get(step)) and join[0] in axes:
                for position, part in enumerate(join[1]):
                    users[INPUT if part is None else part] |= 1 << position
                continue
            mine = users.get(step, 0)
            if layout := self._layouts.get(step):
                index = next((at for axis, at in layout.selected.items() if axis in axes), None)
                if any(axis in axes for axis, _ in layout.strides):
                    mine = everyone
                elif index is not None:
                    mine = 1 << index if type(index) is int else everyone
            for parent in self._parents[step] if mine else ():
                users[parent] |= mine
        return {path: users[step] for step, path in self.weights.items() if step in users}

    def fed_by(self, sources: Collection[str] | None = None) -> set[str]:
        """The weights that met data which had gone through these; by default, any data."""
        reached = {step for step, path in self.weights.items() if path in (sources or ())}
        has_data, met = self._has_data, []
        for step, parents in enumerate(self._parents):
            if sources is None or not reached.isdisjoint(parents):
                reached.add(step)
                if any(has_data[parent] and parent in reached for parent in parents):
                    met += [parent for parent in parents if not has_data[parent]]
        return self._weights_behind(met)

    def _weights_behind(self, steps: Iterable[int]) -> set[str]:
        seen = set(steps)
        pending = list(seen)
        while pending:
            new = set(self._parents[pending.pop()]) - seen
            seen |= new
            pending += new
        return {self.weights[step] for step in seen if step in self.weights}
