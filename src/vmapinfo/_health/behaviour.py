"""Runs every member on the same observations, and collects their outputs.

The inputs are never taken apart. Instead all members get one member's weights, so that a single
run gives its output for every agent's observation, hidden state and mask. Before that, runs with
one member's weights perturbed show which outputs depend on that member alone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from vmapinfo._compat.containers import tree_leaves, tree_map
from vmapinfo._compat.tensordicts import is_loss, is_tensor_collection
from vmapinfo._compat.tensors import hidden_dims_first, is_dense, physical
from vmapinfo._health.distances import Measure
from vmapinfo._health.running import (
    Call,
    IsolatedRun,
    StopRun,
    differing,
    is_surely_finite,
    rounding_of,
)
from vmapinfo._isolate.copier import Copier
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve.describe import tensordict_keys
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._trace.values import survey
from vmapinfo._values.progress import Advance

_CALLS_CAPTURED = 4  # a loss calls one net several times, with its own weights or with the target's
# The names of the outputs that describe a policy, the best first, with the distance for each.
_POLICY_OUTPUTS: dict[tuple[str, ...], Measure] = {
    ("loc", "scale"): "2-Wasserstein",
    ("logits",): "total variation",
    ("probs",): "total variation",
    ("action_value",): "Euclidean",
    ("action",): "Euclidean",
    ("loc",): "Euclidean",
}
# The observations are sampled if more values would be kept, or more differences taken.
_MAX_VALUES, _MAX_DIFFERENCES = 2**23, 2**30
_LEAST_OBSERVATIONS, _LEAST_ROWS = 32, 4


class Output(NamedTuple):
    """One tensor that one call of a layer returned."""

    node: Node
    of_next_step: bool
    call: int
    position: int
    name: str
    vmaps: int  # how many of its leading dimensions are those of vmaps


class MemberAxis(NamedTuple):
    """The dimension of an output that lists the members of one stack, from ``start`` on."""

    dim: int
    start: int = 0
    each: int = 1  # how many consecutive entries a member has


Outputs = dict[Output, Tensor]
MemberAxes = dict[Output, list[MemberAxis]]  # one for each stack of several members


def _output_layers(team: LiveTeam) -> Iterator[Node]:
    """The layers that may return the members' outputs: those around them, short of a loss."""
    if team.top.stack or team.kind == "list":
        yield from team.entries or team.top.children
    elif team.holders[-1] is not team.top and team.kind == "batched":
        yield team.holders[-1]
    for node in (team.top, *team.top.ancestors()):
        if node.module is not None and is_loss(node.module):
            return
        yield node


def capture_outputs(team: LiveTeam, run: IsolatedRun, until: Output | None = None) -> Outputs:
    """What the layers around a team return in this run.

    The run stops once ``until`` is captured. If the forward fails, the outputs so far are returned.
    """
    captured: Outputs = {}
    calls, is_list = Counter[Node](), team.kind == "list"

    def capture(node: Node, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        of_next_step = run.is_next_step((args, kwargs))
        result, call = forward(*args, **kwargs), calls[node]
        calls[node] += 1
        named = _named_outputs(node, result) if call < _CALLS_CAPTURED else []
        for position, (name, tensor) in enumerate(named):
            if tensor.is_floating_point() and physical(tensor).dim():
                values, levels = hidden_dims_first(tensor)
                output = Output(node, of_next_step, call, position, name, len(levels))
                captured[output] = values.detach().clone()
        if until and (node, call) == (until.node, until.call) and not is_list:
            raise StopRun
        return result

    for node in _output_layers(team):
        if until is None or node is until.node or is_list:
            run.wrap_forward(node, partial(capture, node))
    run.forward()
    return _with_list_stacked(captured, team.entries) if is_list else captured


def _with_list_stacked(captured: Outputs, members: Sequence[Node]) -> Outputs:
    """Stacks the outputs of a list's modules, and files each stack under the first module."""
    listed = set(members)
    stacked = {o: values for o, values in captured.items() if o.node not in listed}
    for output, first in captured.items():
        if output.node is members[0]:
            found = (captured.get(output._replace(node=member)) for member in members)
            parts = [part for part in found if part is not None and part.shape == first.shape]
            if len(parts) == len(members):
                stacked[output] = torch.stack(parts)
    return stacked


def _named_outputs(node: Node, result: Any) -> list[tuple[str, Tensor]]:
    if isinstance(result, Distribution):
        while isinstance(inner := vars(result).get("base_dist"), Distribution):
            result = inner
        names = [name for name in ("loc", "scale", "probs") if hasattr(result, name)]
        if names:
            return [(name, getattr(result, name)) for name in names]
    return survey(result, tensordict_keys(node.module)[1] if node.module is not None else ())[1]


def _last_name(output: Output) -> str:
    return output.name.rpartition(".")[2]


def _is_policy_output(output: Output) -> bool:
    return any(_last_name(output) in names for names in _POLICY_OUTPUTS)


def _choose_outputs(outputs: list[Output]) -> tuple[list[Output], Measure]:
    """The outputs that say most about a member's behaviour, and the distance that suits them."""
    by_name = {_last_name(output): output for output in outputs}
    for names, measure in _POLICY_OUTPUTS.items():
        if all(name in by_name for name in names):
            return [by_name[name] for name in names], measure
    # A net may write one result under two keys, for the team and for each agent.
    distinct = [o for o in outputs if not o.name or o is by_name[_last_name(o)]]
    results = [o for o in distinct if not o.name.startswith("next.") and "log_prob" not in o.name]
    return results or outputs, "Euclidean"


def _as_features(
    team: LiveTeam, output: Output, values: Tensor, axes: list[MemberAxis], is_squeezed: bool
) -> Tensor:
    """[members, rows, features] on the CPU."""
    dims = [axis.dim for axis in axes]
    for axis, stack in zip(axes, (s for s in team.stacks if s.size > 1), strict=True):
        values = values.narrow(axis.dim, axis.start, stack.size * axis.each)
        if axis.each > 1:
            values = values.unflatten(axis.dim, (stack.size, axis.each))
    values = values.cpu() if values.dtype is torch.float64 else values.float().cpu()
    values = values.softmax(-1) if _last_name(output) == "logits" else values
    # In TorchRL all that follows the agents is one output; elsewhere only the last dimension is.
    after = values.shape[max(dims, default=-1) + 1 :]
    are_agents = bool(dims) and team.stacks[-1].noun == "agents"
    has_rows_first = values.dim() - len(after) > len(dims)
    width = 1 if is_squeezed else prod(after if are_agents and has_rows_first else after[-1:])
    return values.movedim(dims, list(range(len(dims)))).reshape(team.size, -1, width)


class CannotCompare(Exception):
    """The members' outputs cannot be had one by one. The text says why."""


class Behaviour(NamedTuple):
    """Every member's outputs on the same observations."""

    outputs: Tensor  # [observations, members, features]
    spread: Tensor | None  # of each member, over its own observations
    measure: Measure
    names: tuple[str, ...]
    observations: int  # how many there were to choose from


class BehaviourProbe:
    """Measures the behaviour of one team. ``advance`` is told the share of members that ran."""

    def __init__(self, team: LiveTeam, call: Call, advance: Advance) -> None:
        self._team, self._call, self._advance = team, call, advance
        self._generator = torch.Generator().manual_seed(0)
        # The stacks whose members seem to get the same inputs, as an ensemble's do.
        self._same_inputs = list(range(len(team.stacks)))
        self._axes: MemberAxes = {}
        self._squeezed: set[Output] = set()  # which have one number for each observation

    def measure(self) -> Behaviour:
        if not self._team.is_alike:
            raise CannotCompare("their weights differ in shape")
        baseline = capture_outputs(self._team, IsolatedRun(self._call))
        self._axes = self._own_outputs(baseline)
        chosen, measure = _choose_outputs(list(self._axes))
        if measure != "total variation":
            self._squeezed = {o for o in chosen if self._ends_in_observations(o, baseline[o])}
        own = self._features(baseline, chosen)
        members, rows, width = own.shape
        most = min(_MAX_VALUES // members, _MAX_DIFFERENCES // members**2) // width
        most = max(most, _LEAST_OBSERVATIONS)
        call = self._call
        if members * rows > most and all(axis.dim for o in chosen for axis in self._axes[o]):
            call = self._fewer_rows(len(baseline[chosen[0]]), most / (members * rows))
        outputs = own.transpose(0, 1)
        if members > 1:
            shared = self._on_shared_observations(chosen, call, most)
            outputs = self._on_every_observation(chosen, call, most) if shared is None else shared
        if not is_surely_finite(outputs):
            outputs = outputs[outputs.isfinite().all(2).any(1)]  # drops NaN observations
        if not len(outputs):
            raise CannotCompare("no output is finite")
        means = self._without_noise(baseline, chosen[:1] if measure == "2-Wasserstein" else chosen)
        names = tuple(output.name or _default_name(self._team, output) for output in chosen)
        repeats = prod(self._team.stacks[level].size for level in self._same_inputs)
        observations = members * rows // repeats if members * rows > most else len(outputs)
        return Behaviour(outputs, _spread(means), measure, names, observations)

    def _without_noise(self, baseline: Outputs, chosen: list[Output]) -> Tensor:
        """The features, less those of a run with the same random numbers and equal rows."""
        own, inputs = self._features(baseline, chosen), (self._call.args, self._call.kwargs)
        args, kwargs = Copier(_with_equal_rows).copy(inputs)
        run = IsolatedRun(self._call._replace(args=args, kwargs=kwargs))
        blind = capture_outputs(self._team, run, chosen[0])
        if any(o not in blind or blind[o].shape != baseline[o].shape for o in chosen):
            return own
        noise = self._features(blind, chosen)
        return own - (noise - noise[:, :1]).nan_to_num(0.0, 0.0, 0.0)

    def _features(self, captured: Outputs, chosen: list[Output]) -> Tensor:
        """[members, rows, features] on the CPU."""
        parts = [
            _as_features(self._team, o, captured[o], self._axes[o], o in self._squeezed)
            for o in chosen
        ]
        return torch.cat([part for part in parts if part.shape[1] == parts[0].shape[1]], 2)

    def _ends_in_observations(self, output: Output, values: Tensor) -> bool:
        """Whether its last dimension follows one of the inputs', as in Q-values [members, batch].

        Equal lengths prove nothing, so the model runs with one more row. In case its batch is
        fixed, it also runs with one row replaced.
        """
        last = (axis.each for axis in self._axes[output] if axis.dim == values.dim() - 1)
        rows = next(last, values.shape[-1])
        inputs = self._call.args, self._call.kwargs
        leaves = tree_leaves(inputs, is_leaf=is_tensor_collection) if rows > 1 else []
        choices = max((len(_row_dims(value, rows)) for value in leaves), default=0)
        for order, choice in product(([*range(rows), 0], [1, *range(1, rows)]), range(choices)):
            take = partial(_take_rows, rows, choice, order)
            args, kwargs = tree_map(take, inputs, is_leaf=is_tensor_collection)
            call = self._call._replace(args=args, kwargs=kwargs)
            other = capture_outputs(self._team, IsolatedRun(call), output).get(output)
            if other is None:
                continue
            if other.shape[-1] != values.shape[-1]:
                return True
            if (differs := differing(values, other)) is not None:
                if differs.reshape(-1, rows).any(0).nonzero().tolist() == [[0]]:
                    return True
        return False

    def _axes_of_members(self, baseline: Outputs) -> tuple[MemberAxes, set[Output]]:
        """The outputs that list the members, and all that change with some member's weights."""
        dims: MemberAxes = {output: [] for output in baseline}
        changed: set[Output] = set()
        for level, stack in enumerate(self._team.stacks):
            if stack.size == 1 and self._team.size > 1:
                continue
            fitting: MemberAxes = {}
            for index in {0, stack.size // 2, stack.size - 1}:  # some may see only NaN
                outputs = capture_outputs(self._team, self.perturbed(level, index))
                for output, other in outputs.items():
                    differs = differing(baseline[output], other) if output in baseline else None
                    if differs is not None and differs.any():
                        changed.add(output)
                        found = confining_axes(differs, stack.size, index, output.vmaps)
                        fitting[output] = [a for a in fitting.get(output, found) if a in found]
            if stack.size > 1:
                dims = {o: [*known, fitting[o][0]] for o, known in dims.items() if fitting.get(o)}
        return {output: known for output, known in dims.items() if output in changed}, changed

    def _own_outputs(self, baseline: Outputs) -> MemberAxes:
        """The outermost call's outputs that list the members, and the dimensions that do."""
        dims, changed = self._axes_of_members(baseline)
        apart = {o: known for o, known in dims.items() if all(axis.each == 1 for axis in known)}
        dims = apart if apart or len(self._team.stacks) > 1 else dims
        if not dims:
            raise CannotCompare(
                "no output belongs to one of them alone"
                if changed
                else "no output changes with their weights"
            )
        node = min((output.node for output in dims), key=lambda other: len(other.path))
        _, call = min((o.of_next_step, o.call) for o in dims if o.node is node)
        own = {o: known for o, known in dims.items() if (o.node, o.call) == (node, call)}
        chosen = _choose_outputs(list(own))[0]
        leading, shape = own[chosen[0]], baseline[chosen[0]].shape
        if not leading or max(leading).dim != len(shape) - 2:
            return own
        for output in changed - dims.keys():
            # An action is the member's own, even if a critic goes on to mix it with the others'.
            is_later = output.name == chosen[0].name or not _is_policy_output(chosen[0])
            is_alike = baseline[output].shape[:-1] == shape[:-1]
            if is_later and is_alike and len(output.node.path) <= len(node.path):
                if output.node is not node or output.call == call:
                    raise CannotCompare("each one's output also depends on the others' weights")
        return own

    def _weights(self, run: IsolatedRun) -> Iterator[tuple[list[Tensor], Slot]]:
        """The copy's tensors for each weight, and the first one's slot."""
        for _, parts in self._team.weights:
            tensors = [tensor for slot in parts if (tensor := run.weight(slot)) is not None]
            if len(tensors) == len(parts):
                yield tensors, parts[0]

    def perturbed(self, level: int, index: int) -> IsolatedRun:
        """A run with noise in the params of one member of one stack."""
        run = IsolatedRun(self._call)
        for tensors, slot in self._weights(run):
            is_stacked = len(tensors) == 1 and self._team.size > 1
            if slot.role != "param" or not tensors[0].is_floating_point():
                continue
            if is_stacked and not slot.axes[level]:
                continue
            tensor = tensors[0 if is_stacked else index]
            part = tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)
            if is_stacked:
                part = slot.share(part, (*[None] * level, index))
            noise = torch.randn(part.shape, generator=self._generator, device="cpu")
            part.nan_to_num_(0.0, 0.0, 0.0).mul_(0.9).add_(noise.to(part), alpha=0.05)
        return run

    def _all_as_member(self, index: tuple[int, ...], call: Call) -> IsolatedRun:
        """A run in which every member has the weights of this one."""
        run = IsolatedRun(call)
        for tensors, slot in self._weights(run):
            source = tensors[index[0] if len(tensors) > 1 else 0]
            own = slot.share(source, index)
            for tensor in tensors:
                if slot.role == "param" and slot.member_dim is None:
                    tensor.data = own.expand(tensor.shape)
                else:  # a forward may write to its buffers, and view its raw weights
                    tensor.data = torch.empty_like(tensor)
                    slot.share(tensor.data).copy_(own)
        return run

    def _on_shared_observations(self, chosen: list[Output], call: Call, most: int) -> Tensor | None:
        """The same as a run for each member would give, if a list's modules all get one input."""
        team = self._team
        if team.kind != "list" or not _get_equal_inputs(team.entries, IsolatedRun(call)):
            return None

        def features(run: IsolatedRun) -> Tensor | None:
            captured = capture_outputs(team, run, chosen[0])
            return self._features(captured, chosen) if captured.keys() >= set(chosen) else None

        if (own := features(IsolatedRun(call))) is None:
            return None
        for index in (0, team.size - 1):  # a member's place may matter beside its input
            alike = features(self._all_as_member((index,), call))
            if alike is None or alike.shape != own.shape or not is_surely_finite(alike):
                return None
            if not _is_constant(torch.cat([own[index, None], alike]), 0, rounding_of(own)):
                return None
        self._advance(1)
        if own.shape[1] > most:
            order = torch.randperm(own.shape[1], generator=self._generator, device="cpu")
            own = own.index_select(1, order[:most])
        return own.transpose(0, 1)

    def _on_every_observation(self, chosen: list[Output], call: Call, most: int) -> Tensor:
        """[observations, members, features] for ``most`` observations at most, in a run each."""
        outputs: Tensor | None = None
        sample = None
        sizes = [stack.size for stack in self._team.stacks]
        for member, index in enumerate(self._team.indices()):
            captured = capture_outputs(self._team, self._all_as_member(index, call), chosen[0])
            if all(output in captured for output in chosen):  # or it failed, as NaN weights may
                own = self._features(captured, chosen).unflatten(0, sizes)
                rounding = rounding_of(captured[chosen[0]])
                same = [at for at in self._same_inputs if _is_constant(own, at, rounding)]
                was_wrong, self._same_inputs = same != self._same_inputs, same
                if was_wrong and outputs is not None:  # the earlier members ignored a difference
                    return self._on_every_observation(chosen, call, most)
                for level in same:
                    own = own.narrow(level, 0, 1)
                own = own.flatten(0, -2)
                if outputs is None:
                    if len(own) > most:
                        order = torch.randperm(len(own), generator=self._generator, device="cpu")
                        sample = order[:most]
                    outputs = own.new_full((self._team.size, *own[:most].shape), torch.nan)
                outputs[member] = own if sample is None else own.index_select(0, sample)
            self._advance(1 / self._team.size)
        if outputs is None:
            raise CannotCompare("the forward fails when all of them have the same weights")
        return outputs.transpose(0, 1)

    def _fewer_rows(self, rows: int, share: float) -> Call:
        """A random part of the batch, if all inputs have its rows first."""
        _, args, kwargs, _ = self._call
        batches = list(filter(_has_shape, (*args, *kwargs.values())))
        if len(batches) < len(args) or any(batch.shape[:1] != (rows,) for batch in batches):
            return self._call
        order = torch.randperm(rows, generator=self._generator, device="cpu")
        kept = order[: max(_LEAST_ROWS, int(rows * share) + 1)]
        fewer = {id(batch): batch[kept] for batch in batches}
        return self._call._replace(
            args=tuple(fewer[id(v)] for v in args),
            kwargs={k: fewer.get(id(v), v) for k, v in kwargs.items()},
        )


def _get_equal_inputs(modules: Sequence[Node], run: IsolatedRun) -> bool:
    """Whether each of them is called as often as the others, and on the same values."""
    calls, firsts, unequal = Counter[Node](), list[list[Tensor]](), set[Node]()

    def compare(node: Node, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        given = [physical(tensor).detach() for _, tensor in survey((args, kwargs))[1]]
        if calls[node] == len(firsts):
            firsts.append([tensor.clone() for tensor in given])
        first = firsts[calls[node]]
        calls[node] += 1
        if len(first) != len(given) or not all(map(torch.equal, first, given)):
            unequal.add(node)
        return forward(*args, **kwargs)

    for node in modules:
        run.wrap_forward(node, partial(compare, node))
    has_run = run.forward() is None and any(firsts)
    return has_run and not unequal and all(calls[node] == len(firsts) for node in modules)


def _with_equal_rows(tensor: Tensor) -> Tensor:
    """A batch that has its first row in every row. Masks and flags stay as they are."""
    if tensor.dtype is torch.bool or not (is_dense(tensor) and tensor.numel() and tensor.dim()):
        return tensor
    features = 1 if tensor.is_floating_point() and tensor.dim() > 1 else 0
    first = tensor.detach()[(0,) * (tensor.dim() - features)]
    return first.nan_to_num().expand(tensor.shape).contiguous()


def _has_shape(value: Any) -> bool:
    return isinstance(value, Tensor) or is_tensor_collection(value)


def _row_dims(value: Any, rows: int) -> list[int]:
    """The dimensions of an input that may list this many observations."""
    shape = value.shape if _has_shape(value) else ()
    has_features = isinstance(value, Tensor) and value.is_floating_point() and len(shape) > 1
    return [dim for dim in range(len(shape) - has_features) if shape[dim] == rows]


def _take_rows(rows: int, choice: int, order: list[int], value: Any) -> Any:
    """An input's rows in this order. ``choice`` picks among the dimensions that may list them."""
    dims = _row_dims(value, rows)[: choice + 1]
    return value[(*[slice(None)] * dims[-1], order)] if dims else value


def _is_constant(values: Tensor, dim: int, rounding: float) -> bool:
    largest = float(values.nan_to_num(0.0, 0.0, 0.0).abs().max()) if values.numel() else 0.0
    first = values.narrow(dim, 0, 1)
    return torch.allclose(values, first, rtol=0, atol=rounding * largest, equal_nan=True)


def confining_axes(differs: Tensor, size: int, index: int, vmaps: int) -> list[MemberAxis]:
    """The axes along which only member ``index`` differs, the likeliest first.

    One vmap may run several stacks end to end, as REDQ's does with its critics and their targets.
    The last place of the members is then taken, which there gets the batch's own actions.
    """
    axes = []
    for dim, length in enumerate(differs.shape):
        along = differs.movedim(dim, 0).reshape(length, -1).any(1)
        if dim < vmaps:
            for start in reversed(range(length - size + 1)):
                if along[start + index] and along[start : start + size].sum() == 1:
                    axes.append(MemberAxis(dim, start))
        elif length % size == 0 and along.view(size, -1)[index].sum() == along.sum():
            axes.append(MemberAxis(dim, each=length // size))
    return sorted(axes, key=lambda axis: differs.shape[axis.dim] != size)


def _default_name(team: LiveTeam, output: Output) -> str:
    is_whole = output.node.parent is team.top and team.kind != "batched"
    return "the outputs" if is_whole or not output.node.path else f"{output.node.path}'s outputs"


def _spread(own: Tensor) -> Tensor | None:
    """The root of the variance over the rows, averaged over the features."""
    if own.shape[1] < 2:
        return None
    own = own.double().nan_to_num(torch.nan, torch.nan, torch.nan)
    return (own - own.nanmean(1, keepdim=True)).square().nanmean((1, 2)).sqrt()
