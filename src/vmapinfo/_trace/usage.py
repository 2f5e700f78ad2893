"""What a run shows about members that no template declares: their axes, and any routing."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.tensors import is_dense, span
from vmapinfo._resolve.candidates import (
    has_a_row_for_each,
    is_list,
    is_list_of_weights,
    is_raw,
    member_slots,
)
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._trace.axes import DATA, Axis, AxisFollower, Followed, Layout, Use
from vmapinfo._trace.copying import RunCopy

_CHOICES = frozenset({"topk", "argmax", "max", "multinomial", "sort"})


class Choice(NamedTuple):
    """An operator that picked ``picked`` of ``among`` scores, as a router does."""

    path: str
    operator: str
    among: int
    picked: int | None
    time: int


@dataclass
class Usage:
    """The evidence for the team finder. Layers go by their paths; time counts operators."""

    axes: list[Followed] = field(default_factory=list)
    first_time: dict[str, int] = field(default_factory=dict)  # of each layer, and each raw weight
    choices: list[Choice] = field(default_factory=list)
    selects_by_value: bool = False

    @cached_property
    def links(self) -> dict[str, Followed]:
        """The evidence on each stack and list, by its path."""
        return {a.owner: found for found in self.axes for a in found.uses if a.dim is None}

    def is_chain(self, path: str) -> bool:
        return path in self.links and Use.CHAINED in self.links[path].all_uses


class UsageWatcher:
    """Is shown every operator of one forward, and collects its ``Usage``."""

    @classmethod
    def if_needed(cls, copy: RunCopy) -> UsageWatcher | None:
        """None for a model that has neither raw weights nor a list of modules."""
        nodes = copy.resolved.nodes
        lists, of_weights = list(filter(is_list, nodes)), list(filter(is_list_of_weights, nodes))
        sizes = {len(node.entries) for node in lists} | {n.stack.size for n in nodes if n.stack}
        has_raw = any(_may_have_members(slot, sizes) for slot in copy.resolved.slots)
        if not (has_raw or lists or of_weights):
            return None
        return cls(copy, lists, of_weights, has_raw or bool(of_weights), sizes)

    def __init__(
        self,
        copy: RunCopy,
        lists: list[Node],
        lists_of_weights: list[Node],
        has_raw: bool,
        team_sizes: set[int],
    ) -> None:
        self._usage, self._time = Usage(), 0
        self._last_scores: Callable[[], Tensor | None] = lambda: None
        self._storages, self._has_raw = copy.storages, has_raw
        self._follower = AxisFollower(copy.storages)
        self._open_lists: list[Axis] = []  # that no operator has shown to be chains
        listed: dict[Slot, dict[Axis, int]] = defaultdict(dict)
        for node in lists:
            if columns := member_slots(node):
                self._open_lists.append(axis := Axis.whole(node.path, None, len(node.entries)))
                for column in columns:
                    for index, slot in enumerate(column):
                        listed[slot][axis] = index
        for node in lists_of_weights:
            for index, slot in enumerate(node.slots):
                listed[slot][Axis.whole(node.path, None, len(node.slots))] = index
        self._has_stacks = any(node.stack for node in copy.resolved.nodes)
        self._raw: set[str] = set()
        self._unread: dict[Any, list[str]] = defaultdict(list)  # raw weights, by their storage
        if not (has_raw or listed):
            return
        for slot, storage in copy.weights.items():
            if slot.tied_to is None and is_dense(slot.tensor):
                tensor = copy.copier.copy_of(slot.tensor)
                tensor = slot.tensor if tensor is None else tensor  # a resolver's view
                layout = _layout(slot, tensor, listed.get(slot, {}), has_raw)
                self._follower.label(copy.copy_of(slot.tensor), layout)
                if has_raw and (is_raw(slot, 1) or has_a_row_for_each(slot, team_sizes)):
                    self._unread[storage].append(slot.path)
                    self._raw.add(slot.path)

    def inputs(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._follower.label(tensor, DATA)

    def operator(
        self,
        path: str,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        out: Any,
    ) -> None:
        """``path`` is the layer that is running, and ``tensors`` are those among the arguments."""
        self._time += 1
        usage, name = self._usage, operator.name
        usage.first_time.setdefault(path, self._time)
        if operator.is_view:
            return
        if name in _CHOICES:
            self._choice(path, name, args, out)
        elif name == "nonzero":
            usage.selects_by_value = True
        if self._unread:
            for tensor in tensors:
                for weight in self._unread.pop(self._storages.of(tensor), ()):
                    usage.first_time[weight] = self._time
        # Following is slow, so it ends once every list is a chain and no raw weight has members.
        while self._open_lists and self._open_lists[-1] in self._follower.chains:
            self._open_lists.pop()
            if self._has_raw and not (self._open_lists or self._unread or self._has_stacks):
                self._has_raw = self._follower.may_show_members(self._raw)
        if self._has_raw or self._open_lists:
            self._follower.operator(operator, args, kwargs, tensors, out)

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
        self._follower.returned(tensors)

    def finish(self) -> Usage:
        self._usage.axes = self._follower.finish()
        return self._usage


def _may_have_members(slot: Slot, team_sizes: set[int]) -> bool:
    """Whether a weight is worth following axes for.

    A vector is not, nor a matrix [in, out] with its bias, unless it has a row for each member.
    """
    if team_sizes and has_a_row_for_each(slot, team_sizes):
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
