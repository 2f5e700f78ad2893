"""What a run shows about members that no template declares: their axes, and any routing."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import cycle
from typing import Any, NamedTuple

from torch import Tensor

from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.tensors import is_dense, span
from vmapinfo._resolve.candidates import (
    groups_of,
    has_a_row_for_each,
    is_list,
    is_raw,
    is_series,
    member_slots,
    network_of,
)
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._trace.axes import DATA, Axis, AxisFollower, Followed, Layout, Use
from vmapinfo._trace.copying import RunCopy
from vmapinfo._trace.lineage import INPUT, Lineage
from vmapinfo._trace.skip.operators import ignores_values
from vmapinfo._trace.storages import Storage

_JOINS = frozenset({"stack", "cat", "minimum", "maximum"})
_CHOICES = frozenset({"topk", "argmax", "max", "multinomial", "sort"})
_TELLING = _JOINS | _CHOICES | {"nonzero"}


class Choice(NamedTuple):
    """An operator that picked ``picked`` of ``among`` scores, as a router does."""

    path: str
    operator: str
    among: int
    picked: int | None
    time: int


class Join(NamedTuple):
    """Results of one shape that came together, each of which has weights that no other has."""

    how: str  # the operator, or "return"
    axis: Axis | None  # that they lie along afterwards
    weights: list[list[str]]  # of each, by their paths


@dataclass(eq=False, repr=False)
class Usage:
    """The evidence for the team finder. Layers go by their paths; time counts operators."""

    axes: list[Followed] = field(default_factory=list)
    first_time: dict[str, int] = field(default_factory=dict)  # of each layer and each weight
    choices: list[Choice] = field(default_factory=list)
    selects_by_value: bool = False
    lineage: Lineage = field(default_factory=Lineage)
    joins: list[Join] = field(default_factory=list)
    lacks_axes: bool = False  # whether a join came when no axes were being followed
    error: str | None = None  # of our own, which has left the rest empty

    @cached_property
    def links(self) -> dict[str, Followed]:
        """The evidence on each stack, list and join, by its axis's owner."""
        return {a.owner: found for found in self.axes for a in found.uses if a.dim is None}

    def is_chain(self, path: str) -> bool:
        return path in self.links and Use.CHAINED in self.links[path].all_uses


class UsageWatcher:
    """Is shown every operator of one forward, and collects its ``Usage``.

    Following axes is slow, so that is done only while some weights may turn out to be members'.
    """

    def __init__(self, copy: RunCopy, follows_all: bool) -> None:
        self._usage, self._time, self._copy = Usage(), 0, copy
        self._last_scores: Callable[[], Tensor | None] = lambda: None
        self._storages, self._lineage = copy.storages, self._usage.lineage
        self._steps: dict[Storage, int] = copy.storages.table()
        self._follower = AxisFollower(copy.storages)
        self._unread: dict[Storage, list[Slot]] = defaultdict(list)
        self._sharing: dict[Storage, list[tuple[int, int, int]]] = {}  # each weight's span and step
        for slot, storage in copy.weights.items():
            if slot.tied_to is None and is_dense(slot.tensor):
                self._unread[storage].append(slot)
        nodes, slots = copy.resolved.nodes, copy.resolved.slots
        self._open_lists: list[Axis] = []  # that no operator has shown to be chains
        self._listed: dict[Slot, dict[Axis, int]] = defaultdict(dict)
        lists = list(filter(is_list, nodes))
        for node in lists:
            if columns := member_slots(node):
                self._open_lists.append(axis := Axis.whole(node.path, None, len(node.entries)))
                for column in columns:
                    for index, slot in enumerate(column):
                        self._listed[slot][axis] = index
        stacks = [node for node in nodes if node.stack and node.stack.size > 1]
        sizes = {len(node.entries) for node in lists} | {n.stack.size for n in stacks if n.stack}
        self._raw = {slot.path for slot in slots if _may_have_members(slot, sizes)}
        self._unread_raw = set(self._raw)
        outside = [s for s in slots if not (s.node.stacks or s in self._listed or s.tied_to)]
        self._follows_all = follows_all or _is_any_beside(outside, stacks)
        self._has_axes = self._follows_all or bool(self._raw or outside)
        self._follows_all |= bool(self._raw and stacks)
        self._is_following = self._follows_all or bool(self._raw or self._open_lists)

    def inputs(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._steps[self._storages.of(tensor)] = INPUT
            self._follower.label(tensor, DATA)

    def operator(
        self,
        path: str,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        storages: list[Storage],
        out: Any,
    ) -> None:
        """``path`` is the layer that is running, and ``storages`` are those of ``tensors``."""
        self._time += 1
        if path not in self._usage.first_time:
            self._usage.first_time[path] = self._time
        if operator.is_view or operator.rearranges or ignores_values(operator) or self._usage.error:
            return
        try:
            for storage in storages if self._unread else ():
                if storage in self._unread:
                    self._first_use(storage, self._unread.pop(storage))
            if self._is_following or self._sharing or operator.name in _TELLING:
                self._look_closely(path, operator, args, kwargs, tensors, out)
            else:
                self._pass_on(operator, storages, out)
        except Exception as error:  # the counts do not depend on this
            self._usage = Usage(error=f"{type(error).__name__} at {operator.label}: {error}")

    def _pass_on(self, operator: Operator, storages: list[Storage], out: Any) -> None:
        """The short way for most operators: the result depends on all that went into it."""
        steps, parents = self._steps, []
        for storage in storages:
            if storage in steps:
                parents.append(steps[storage])
        if not parents:
            return
        step = parents[0] if len(parents) == 1 else self._lineage.add(parents)
        if operator.is_in_place and storages[0].allocation:
            steps[storages[0]] = step
        else:
            self._store(operator, out, step, None)

    def _look_closely(
        self,
        path: str,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        out: Any,
    ) -> None:
        if (name := operator.name) in _CHOICES:
            self._choice(path, name, args, out)
        elif name == "nonzero":
            self._usage.selects_by_value = True
        given, layout, joined = list(map(self._step_of, tensors)), None, None
        if self._is_following:
            layout = self._follower.operator(operator, args, kwargs, tensors, out)
            joined = self._follower.joined
            self._stop_following_chains()
        if not (parents := [step for step in given if step is not None]):
            return
        is_new = len(parents) > 1 or layout is not None  # else it depends on just the same
        step = self._lineage.add(parents, layout) if is_new else parents[0]
        if joined:
            self._lineage.mark_join(step, joined, given)
        if name in _JOINS and (joined or layout is None or name.endswith("mum")):
            self._join(name, joined, tensors, given)
        self._store(operator, out, step, layout)

    def _store(self, operator: Operator, out: Any, step: int, layout: Layout | None) -> None:
        for result in (out,) if isinstance(out, Tensor) else tensors_in([out]):
            storage = self._storages.of(result)
            if not operator.writes:
                self._steps.setdefault(storage, step)
            elif storage.allocation:  # and no running statistics. The rest of it stays as it was.
                before = self._steps.get(storage, step)
                whole = self._follower.layout_of(result) if layout else None
                self._steps[storage] = self._lineage.add((before, step), whole)

    def _step_of(self, tensor: Tensor) -> int | None:
        storage = self._storages.of(tensor)
        if storage in self._unread:
            self._first_use(storage, self._unread.pop(storage))
        if storage in self._sharing:
            offset, spans = tensor.storage_offset(), self._sharing[storage]
            return self._lineage.add([step for start, end, step in spans if start <= offset < end])
        return self._steps.get(storage)

    def _first_use(self, storage: Storage, slots: list[Slot]) -> None:
        for slot in slots:
            self._usage.first_time[path := slot.path] = self._time
            self._unread_raw.discard(path)
            self._steps[storage] = step = self._lineage.add_weight(path)
            if not (self._is_following or len(slots) > 1):
                continue
            tensor = self._copy.copier.copy_of(slot.tensor)
            tensor = slot.tensor if tensor is None else tensor  # a resolver's view
            layout = _layout(slot, tensor, self._listed.get(slot, {}), self._has_axes)
            self._follower.label(self._copy.copy_of(slot.tensor), layout)
            if len(slots) > 1:
                self._sharing.setdefault(storage, []).append((layout.start, layout.end, step))

    def _stop_following_chains(self) -> None:
        while self._open_lists and self._open_lists[-1] in self._follower.chains:
            self._open_lists.pop()
            if not (self._open_lists or self._unread_raw or self._follows_all):
                self._is_following = self._follower.may_show_members(self._raw)

    def _join(
        self, how: str, axis: Axis | None, tensors: list[Tensor], given: list[int | None]
    ) -> None:
        parts = [step for step in given if step is not None]
        if 1 < len(parts) == len(given) and len({tensor.shape for tensor in tensors}) == 1:
            if all(weights := self._lineage.exclusive(parts)):
                self._usage.joins.append(Join(how, axis, weights))
                if axis is None and not self._follows_all:
                    self._usage.lacks_axes |= self._needs_axes(how, weights)

    def _needs_axes(self, how: str, weights: list[list[str]]) -> bool:
        """Whether such a join is worth another run, in which axes are followed."""
        if how == "return":  # twins are known without, but not their parts of other weights
            has_others = sum(map(len, weights)) < len(self._lineage.weights)
            is_open = has_others and not self._open_lists
            return is_open and len(weights[0]) > 2 and is_series(weights)
        return how == "stack" or (how == "cat" and is_series(weights))

    def _choice(self, path: str, name: str, args: Sequence[Any], out: Any) -> None:
        scores, chosen = args[0], tensors_in([out])[-1]
        if chosen.is_floating_point() or not scores.is_floating_point() or not chosen.numel():
            return  # a plain maximum, or the sorting of indices
        if scores.dim() and scores is not self._last_scores():  # max and argmax may share scores
            self._last_scores = weakref.ref(scores)
            at = {"topk": 2, "multinomial": len(args)}.get(name, 1)
            dim = args[at] if at < len(args) and type(args[at]) is int else -1
            picked = None if name == "sort" else args[1] if name in ("topk", "multinomial") else 1
            self._usage.choices.append(Choice(path, name, scores.shape[dim], picked, self._time))

    def returned(self, tensors: list[Tensor]) -> None:
        if self._usage.error:
            return
        results: list[Tensor] = []
        weights: dict[object, list[Tensor]] = defaultdict(list)  # by their shapes
        by_shape = defaultdict(list)
        for tensor in tensors:
            step = self._step_of(tensor)
            if not tensor.is_nested:
                is_weight = step is not None and not self._lineage.has_data(step)
                (weights[tensor.shape] if is_weight else results).append(tensor)
        unpaired = [
            t for alike in weights.values() if not self._pair(alike, results) for t in alike
        ]
        self._follower.returned([*results, *unpaired])
        for tensor in results:
            by_shape[tensor.shape].append(tensor)
        for alike in (alike for alike in by_shape.values() if len(alike) > 1):
            given = list(map(self._step_of, alike))
            axis = self._follower.join_results(alike) if self._follows_all else None
            if axis:
                parents = [step for step in given if step is not None]
                self._lineage.mark_join(self._lineage.add(parents), axis, given)
            self._join("return", axis, alike, given)

    def _pair(self, weights: list[Tensor], results: list[Tensor]) -> bool:
        """Returned weights go with the results that they fit: one with each, or one with all."""
        fitting = [result for result in results if self._is_following and _fits(weights[0], result)]
        if not fitting or len(weights) not in (1, len(fitting)):
            return False
        for result, weight in zip(fitting, cycle(weights)):
            steps = [step for step in map(self._step_of, (result, weight)) if step is not None]
            self._lineage.add(steps, self._follower.pair(result, weight))
        return True

    def finish(self) -> Usage:
        if not self._usage.error:
            self._usage.axes = self._follower.finish()
        return self._usage


def _fits(tensor: Tensor, result: Tensor) -> bool:
    """Whether a tensor can be broadcast to a result's shape."""
    sides = zip(tensor.shape[::-1], result.shape[::-1], strict=False)
    return tensor.dim() <= result.dim() and all(own in (1, other) for own, other in sides)


def _is_any_beside(slots: list[Slot], stacks: list[Node]) -> bool:
    """Whether some of these weights are in one network with a stack. A loss holds several."""
    networks = {network_of(node) for node in stacks}
    return bool(networks) and any(network_of(node) in networks for node in {s.node for s in slots})


def _may_have_members(slot: Slot, team_sizes: set[int]) -> bool:
    """Whether a weight is worth following axes for.

    A vector is not, nor a matrix [in, out] with its bias, unless it has a row for each member.
    """
    if (team_sizes and has_a_row_for_each(slot, team_sizes)) or groups_of(slot) > 1:
        return True
    if not is_raw(slot, 3 if slot.role == "buffer" else 2):
        return False
    shape = slot.shape or ()
    return len(shape) > 2 or [s.shape for s in slot.node.slots] != [shape, shape[1:]]


def _layout(slot: Slot, tensor: Tensor, selected: dict[Axis, int], with_axes: bool) -> Layout:
    start, end = span(tensor)
    if not with_axes:
        return Layout((), selected, slot, start, end)
    stacks = [node.path for node in slot.node.ancestors() if node.stack][::-1] if slot.axes else []
    outer = [path for path, is_stacked in zip(stacks, slot.axes, strict=True) if is_stacked]
    steps = list(zip(tensor.shape, tensor.stride(), strict=True))
    names = [*((path, None) for path in outer), *((slot.path, d) for d in range(len(steps)))]
    strides = tuple(
        (Axis(owner, dim, size, size), stride)
        for (owner, dim), (size, stride) in zip(names, steps, strict=False)
        if size > 1 and stride
    )
    return Layout(strides, selected, slot, start, end)
