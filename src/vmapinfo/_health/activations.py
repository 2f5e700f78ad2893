"""Records the members' activations in one run: dormant and saturated units, and the first NaN."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.tensors import hidden_dims_first, physical, storage_id
from vmapinfo._health.behaviour import confining_axes
from vmapinfo._health.running import IsolatedRun, differing, is_surely_finite
from vmapinfo._health.units import ACTIVATIONS, Units, agent_axis, unit_dim_of
from vmapinfo._members.health import Fault
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.comparison import PerMember


class _Layer(NamedTuple):
    """The team's layer that ran last."""

    path: str
    levels: list[int]  # of the vmaps over its weights
    span: slice  # of the team in the outermost of them
    member: int | None  # where the members run one by one
    unit_dim: int
    is_batched: bool  # whether the members lie along an axis of its own weights


class ActivationRecorder(TorchFunctionMode):
    """Records one team's activations while ``run`` runs.

    It is a function mode, because many forwards call their activations as functions.
    """

    def __init__(self, team: LiveTeam, run: IsolatedRun, perturbed: Sequence[Tensor] = ()) -> None:
        """``perturbed`` has the ``ambiguous`` tensors of a run with noise in member 0's weights."""
        super().__init__()
        self.faults: dict[int, Fault] = {}
        self.broken_inputs: set[int] = set()  # the agents whose input is not finite
        self.ambiguous: list[Tensor] = []  # in which several dimensions could list the members
        self.had_own_weights: set[bool] = set()  # what held in the calls of the team's layers
        self._team, self._run, self._perturbed = team, run, iter(perturbed)
        self._last: _Layer | None = None
        self._units: dict[tuple[str, str, int], Units] = {}  # by layer, activation and width
        # Which member a layer is working for cannot be told where each has only a weight in it.
        bare = {part.weights[0][1] for part in team.parts if part.kind == "weights"}
        params = [(path, parts) for path, parts in team.params if parts not in bare]
        for path, parts in dict(reversed(params)).items():  # each layer's first weight
            for member, slot in enumerate(parts):
                find = partial(self._layer, path, slot, member if len(parts) > 1 else None)
                is_store = isinstance(slot.node.module, (nn.ParameterList, nn.ParameterDict))
                node = slot.node.parent or slot.node if is_store else slot.node
                run.wrap_forward(node, partial(self._run_layer, find))
        for node in _member_roots(team):
            run.wrap_forward(node, self._run_member)
        if (owner := team.holders[0].parent) and (axis := agent_axis(team.holders[0])):
            run.wrap_forward(owner, partial(self._run_team, *axis))

    def _run_team(
        self, dim: int, agents: int, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Checks each agent's input, also where the agents share a net or see all inputs."""
        for tensor in tensors_in(args):
            if -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] == agents:
                broken = ~hidden_dims_first(tensor.movedim(dim, -1))[0].isfinite()
                self.broken_inputs.update(_true_indices(broken.reshape(-1, agents).any(0)))
        return forward(*args, **kwargs)

    def _run_member(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        self._last = None
        return result

    def _layer(self, path: str, slot: Slot, member: int | None) -> _Layer | None:
        """None if it runs with other weights than the team's, such as the target's."""
        module, own = self._run.module(slot.node), self._run.weight(slot)
        weight = getattr(module, slot.name, None)
        if not isinstance(weight, Tensor) or own is None:
            return None
        span = _span(weight, own)
        self.had_own_weights.add(span is not None)
        if span is None:
            return None
        unit_dim = unit_dim_of(module)
        if self._last and len(slot.shape or ()) <= 1:  # a norm has the units of the layer before
            unit_dim = self._last.unit_dim
        levels = hidden_dims_first(weight)[1]
        return _Layer(path, levels, span, member, unit_dim, slot.member_dim is not None)

    def _run_layer(
        self, find: Callable[[], _Layer | None], forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        layer = self._last = find()
        if layer is None:
            return forward(*args, **kwargs)
        for tensor in tensors_in(args):
            if tensor.dim() > 2 or not layer.is_batched:
                self._find_faults(layer, [tensor], "input")
            elif tensor.is_floating_point() and len(self._team.stacks) == 1:
                if not physical(tensor).isfinite().all():  # only rows and features: all share it
                    for at in range(self._team.size):
                        self.faults.setdefault(at, Fault(at, layer.path, "input"))
        result = forward(*args, **kwargs)
        self._find_faults(layer, tensors_in([result]), "activations")
        return result

    def _find_faults(self, layer: _Layer, tensors: list[Tensor], what: str) -> None:
        for tensor in tensors:
            values = self._by_member(tensor, layer)
            if values is not None and not is_surely_finite(values):
                for member in _true_indices(~values.isfinite().flatten(1).all(1)):
                    member += layer.member or 0
                    self.faults.setdefault(member, Fault(member, layer.path, what))

    def _by_member(self, tensor: Tensor, layer: _Layer) -> Tensor | None:
        """[members, inputs, units]; None if the tensor does not hold the members' values."""
        if not tensor.is_floating_point() or tensor.dim() < -layer.unit_dim or not tensor.numel():
            return None
        values, levels = hidden_dims_first(tensor.movedim(layer.unit_dim, -1))
        if not set(levels).issuperset(layer.levels):
            return None
        dims = [levels.index(level) for level in layer.levels]
        if dims:
            values = values[(*[slice(None)] * dims[0], layer.span)]
        if layer.is_batched:
            size = self._team.stacks[-1].size
            fitting = [
                d for d in range(values.dim() - 1) if d not in dims and values.shape[d] == size
            ]
            if not fitting:
                return None
            dims.append(fitting[0] if len(fitting) == 1 else self._member_dim(values, fitting))
        members = prod(values.shape[dim] for dim in dims)
        if members != (self._team.size if layer.member is None else 1):
            return None
        values = values.detach().movedim(dims, list(range(len(dims))))
        return values.reshape(members, -1, values.shape[-1])

    def _member_dim(self, values: Tensor, fitting: list[int]) -> int:
        """The dimension along which only member 0 was perturbed, or else the first."""
        self.ambiguous.append(values.detach().clone())
        other = next(self._perturbed, None)
        if other is None or (differs := differing(values, other)) is None:
            return fitting[0]
        axes = confining_axes(differs, self._team.stacks[-1].size, 0, 0)
        return next((axis.dim for axis in axes if axis.dim in fitting), fitting[0])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "").removesuffix("_")
        if name in ACTIVATIONS and self._last and isinstance(result, Tensor):
            if (values := self._by_member(result, self._last)) is not None:
                self._add(self._last, name, values)
        return result

    def _add(self, layer: _Layer, name: str, values: Tensor) -> None:
        key = (layer.path, name, values.shape[-1])
        units = self._units.get(key) or Units(self._team.size, values.shape[-1])
        self._units[key] = units
        units.add(values, name, layer.member)

    def shares(self, path: str | None = None) -> dict[str, PerMember]:
        """Each member's shares of dormant and saturated units, in one layer or in all."""
        marks = defaultdict(list)
        for (at, _, _), units in self._units.items():
            for name, marked in units.marks().items() if path in (None, at) else ():
                marks[name].append(marked)
        shares = {name: torch.cat(parts, 1).double().mean(1) for name, parts in marks.items()}
        return {name: tuple(values.tolist()) for name, values in shares.items()}


def _span(weight: Tensor, own: Tensor) -> slice | None:
    """Where the outermost vmap over a weight has the team's ``own``; None if it has not.

    One vmap may run copies of several stacks end to end. As for the outputs, the last counts.
    """
    if storage_id(physical(weight)) == storage_id(own):
        return slice(None)
    values, levels = hidden_dims_first(weight)
    if levels and own.dim() and values.shape[1:] == own.shape[1:] and len(values) > len(own):
        for start in reversed(range(len(values) - len(own) + 1)):
            span = slice(start, start + len(own))
            if torch.allclose(values[span], own.to(values), rtol=0, atol=0, equal_nan=True):
                return span
    return None


def _true_indices(mask: Tensor) -> list[int]:
    return list(mask.nonzero()[:, 0].tolist())


def _member_roots(team: LiveTeam) -> Iterator[Node]:
    """The modules after which the activations are no longer the members' own."""
    if team.kind == "batched":
        yield next(node for node in (team.top, *team.top.ancestors()) if not node.container)
    else:
        for part in team.parts:
            yield from part.holders[0].children if part.kind == "stack" else part.entries
