"""Traces the NaNs and infinities in outputs or gradients back to where they began."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from vmapinfo._base.words import listed
from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.dispatch import next_node_number, nodes_behind, number_of
from vmapinfo._compat.tensors import is_dense, physical, storage_id
from vmapinfo._health.diagnosis.following import (
    Follower,
    Subject,
    agent_dim,
    batched_dims,
    has_matrix,
    member_dims,
    members_first,
    unseen,
)
from vmapinfo._health.running import is_surely_finite
from vmapinfo._members import health
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import Note, Stack, may_be_mask
from vmapinfo._summary.member_names import member_name
from vmapinfo._trace.values import Named, survey

_CURES = {
    "input": "Check what produced the batch",
    "weights": "Go back to a checkpoint from before, and watch for the first NaN gradient",
    "activations": "Clamp or rescale what goes into it",
    "gradient": "Keep its input away from where its slope is huge, as by an epsilon or a clamp",
}


@dataclass(eq=False)
class _Origin:
    """Where values that are not finite come from."""

    what: str  # one of _CURES
    detail: str  # the function, the weight or the input's key
    node: Node | None = None  # for an input: the first layer with weights that gets it
    is_mask: bool = False  # infinities that were put there on purpose
    stacks: tuple[Stack, ...] = ()
    members: list[int] = field(default_factory=list)

    def note(self) -> Note:
        path, is_one = self.node.path if self.node else "", len(self.members) == 1
        if is_one and self.node and self.stacks[: len(self.node.stacks)] == self.node.stacks:
            path = health.Judge(path, self.stacks).path_in(self.members[0], path)
        who = listed([name for at in self.members if (name := member_name(self.stacks, at))], 3)
        text = health.non_finite_text(self.what, who, self.detail)
        return Note("non-finite", path, f"{text} {_CURES[self.what]}.")


def is_broken(tensor: Tensor) -> bool:
    whole = physical(tensor)
    if not (whole.is_floating_point() and is_dense(whole)) or is_surely_finite(whole.detach()):
        return False
    return not whole.isfinite().all()


class OriginFinder(Follower):
    """``slots`` have all the stacks that their members lie along; ``batched`` is by layer."""

    def __init__(self, subject: Subject, slots: list[Slot], batched: Mapping[str, Stack]) -> None:
        super().__init__(subject)
        self._slots, self._batched = slots, batched
        self._last_batched: Stack | None = None  # of the latest layer with weights
        self._origins: dict[int, _Origin] = {}  # by storage, which is only asked while it is broken
        self._latest: _Origin | None = None
        self._where = ""  # follows the name of a function that is not the model's
        self._first_nodes: list[int] = []  # of the autograd graph, for each function
        # Each function's layer and name, and the origin of what was broken in it.
        self._makers: list[tuple[Node, str, _Origin | None]] = []
        self._in_backward: _Origin | None = None
        for slot in reversed(slots):
            if (weight := self.run.weight(slot)) is not None and is_broken(weight):
                origin = _Origin("weights", f"in {slot.name}", slot.node, stacks=slot.node.stacks)
                origin.members = health.broken_members(slot, slot.tensor)
                origin.is_mask = may_be_mask(slot.name, slot.role) and not origin.members
                self._origins[storage_id(weight)] = origin

    def notes(self, blames_latest: bool) -> list[Note]:
        """``blames_latest`` is for a run with no result that could show a NaN."""
        broken = [physical(tensor) for _, tensor in self.results if is_broken(tensor)]
        origins = [self._origins.get(storage_id(tensor)) for tensor in broken]
        origins += [self._latest] if blames_latest else []
        found = [origin for origin in dict.fromkeys(origins) if origin and not origin.is_mask]
        if not found and any(map(is_broken, self.gradients.values())):
            found = [self._gradient_origin()]
        return health.capped([origin.note() for origin in found], "")

    def _gradient_origin(self) -> _Origin:
        broken = (s for s in self._slots if is_broken(self.gradients.get(s.path, Tensor())))
        slot, *_ = sorted(broken, key=lambda slot: not slot.node.stacks)
        origin = self._in_backward or _Origin("gradient", f"in {slot.name}", slot.node)
        if origin.what == "gradient" and self.gradients[slot.path].shape == slot.tensor.shape:
            origin.stacks = slot.node.stacks
            origin.members = health.broken_members(slot, self.gradients[slot.path])
        return origin

    def enter(self, node: Node, inputs: Named) -> None:
        if has_matrix(node):
            self._last_batched = self._batched.get(node.path)
        for key, tensor in inputs:
            if not is_broken(tensor):
                continue
            whole = physical(tensor)
            if (origin := self._origins.get(storage_id(whole))) is None:
                place = f"first at {(~whole.isfinite()).nonzero()[0].tolist()}"
                detail = f"in {key}, {place}" if key else place
                origin = _Origin("input", detail, is_mask=_is_mask(whole))
                self._origins[storage_id(whole)] = origin
            if origin.what != "input" or origin.node:
                continue
            for stack in node.children if not origin.members else ():
                if (dim := agent_dim(tensor, stack)) is not None:
                    origin.stacks = (Stack(whole.shape[dim], "agents"),)
                    origin.members = _broken_members(whole, [dim])
            if has_matrix(node) or (node.slots and not node.children):
                origin.node = node
                if not origin.members:
                    self._find_members(origin, tensor, node)

    def leave(self, node: Node, inputs: Named, results: Named) -> None:
        """Work that no mode sees, as a scripted layer's, counts for the layer around it."""
        made = [t for _, t in results if storage_id(physical(t)) not in self._origins]
        self._pass_on(self._origins_in([t for _, t in inputs]), made, node, "")

    def function(self, name: str, call: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        node = self.running[-1]
        first_node = next_node_number()
        if name.startswith(("empty", "new_empty")):
            return call()
        with unseen():
            given = self._origins_in(tensors_in(arguments))
        if any(isinstance(value, float) and math.isinf(value) for value in arguments):
            given.append(_Origin("activations", f"from {name}", node, is_mask=True))
        if name == "grad" and self._latest:  # of a backward pass within the forward
            given.append(self._latest)
        result = call()
        with unseen():
            made = [t for _, t in survey(arguments[0] if name == "setitem" else result)[1]]
            self._pass_on(given, made, node, name + self._where)
            causes = (origin for origin in (*given, *self._origins_in(made)) if not origin.is_mask)
            self._first_nodes.append(first_node)
            self._makers.append((node, name + self._where, next(causes, None)))
        return result

    def _origins_in(self, tensors: list[Tensor]) -> list[_Origin]:
        known = (
            (t, self._origins.get(storage_id(physical(t))))
            for t in tensors
            if is_dense(physical(t))
        )
        return [origin for tensor, origin in known if origin and is_broken(tensor)]

    def _pass_on(self, given: list[_Origin], made: list[Tensor], node: Node, name: str) -> None:
        for tensor in filter(is_broken, made):
            whole = physical(tensor)
            origin = min(given, key=lambda origin: origin.is_mask, default=None)
            if origin is None or (origin.is_mask and whole.isnan().any()):
                origin = _Origin("activations", name and f"from {name}", node)
                origin.is_mask = not whole.requires_grad and _is_mask(whole)  # the log of flags
                self._find_members(origin, tensor, node)
            self._latest = self._origins[storage_id(whole)] = origin

    def _find_members(self, origin: _Origin, tensor: Tensor, node: Node) -> None:
        dims, stacks = member_dims(tensor, node.stacks), node.stacks
        if dims is None:
            return
        if self._last_batched and (along := batched_dims(tensor, self._last_batched)):
            dims, stacks = dims + along, (*stacks, self._last_batched)
        if dims:
            origin.stacks, origin.members = stacks, _broken_members(physical(tensor), dims)

    def loss_of(self, objective: Callable[[Any], Tensor], result: Any) -> Tensor:
        self.running.append(self.subject.tree.root)
        self._where = " in the objective"
        with self:
            loss = objective(result)
        for node in nodes_behind(loss):
            node.register_hook(partial(self._check_gradients, number_of(node)))
        return loss

    def _check_gradients(self, number: int, made: Any, given: Any) -> None:
        with unseen():
            if self._in_backward or not self._makers or not any(map(is_broken, tensors_in(made))):
                return
        node, name, cause = self._makers[max(bisect.bisect_right(self._first_nodes, number) - 1, 0)]
        self._in_backward = cause or _Origin("gradient", f"from the backward pass of {name}", node)


def _is_mask(values: Tensor) -> bool:
    return bool(((values == 0) | values.isneginf()).all())


def _broken_members(whole: Tensor, dims: list[int]) -> list[int]:
    return list((~members_first(whole, dims).isfinite()).flatten(1).any(1).nonzero()[:, 0].tolist())
