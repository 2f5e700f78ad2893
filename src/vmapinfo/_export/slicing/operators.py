"""For one operator: the call that computes only one agent's slice of its result.

A slice keeps the agent dimension, at size 1, so that an operator's ``dim`` arguments stay valid.
Selections, joins and reshapes have rules. Any other operator that treats the agents alike and
independently, from ``tanh`` to ``conv2d``, is found by trial: it is run on random values, whole and
on slices, and the results are compared.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

from vmapinfo._compat.dispatch import argument_names, has_schema
from vmapinfo._compat.tensors import is_static, size_hint
from vmapinfo._export.agent_axis import AgentAxis, AgentIndex

aten: Any = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_RESHAPES = (*_VIEWS, aten.reshape.default, aten.flatten.using_ints, aten.unflatten.int)
_JOINS = (aten.stack.default, aten.cat.default, aten.concat.default, aten.concatenate.default)
_MAX_CHOICES = 100  # of slices that are tried for one operator
_ROUNDS = 2  # of random values in a trial

Values = dict[fx.Node, Any]


ResultIndex = int | None  # into a node's tuple of results, or None for its only result
Axes = dict[ResultIndex, AgentAxis]


@dataclass(frozen=True)
class AgentSlice:
    """A node's value as an argument: the agent's slice, or all of it if ``axis`` is None."""

    node: fx.Node
    axis: AgentAxis | None = None


class NodeCall(NamedTuple):
    """An operator and its arguments, in which an AgentSlice stands for each node."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Any

    def slices(self) -> list[AgentSlice]:
        found: list[Any] = []
        map_aggregate((self.args, self.kwargs), found.append)
        return [value for value in found if isinstance(value, AgentSlice)]

    def bind(self, value_of: Any) -> Any:
        """The arguments and keywords, with each AgentSlice replaced by its ``value_of``."""
        return map_aggregate(
            (self.args, self.kwargs), lambda x: value_of(x) if isinstance(x, AgentSlice) else x
        )


def shape_of(node: fx.Node) -> Any:
    return node.meta["val"].shape


def whole_call(node: fx.Node, agent: AgentIndex) -> NodeCall:
    """The call for all of a node's value. Selecting our agent needs only its slice."""
    args: Any = node.args
    if (dim := _selected_dim(node, agent)) is not None:
        arg = AgentSlice(args[0], AgentAxis(dim))
        drops_dim = node.target is aten.select.int
        return NodeCall(aten.squeeze.dim, (arg, dim), {}) if drops_dim else _alias(arg)
    return _plain_call(node)


def _plain_call(node: fx.Node) -> NodeCall:
    target = aten.reshape.default if node.target in _VIEWS else node.target  # strides may change
    arguments: Any = map_arg((node.args, node.kwargs), AgentSlice)  # type: ignore[arg-type]
    return NodeCall(target, *arguments)


def sliced_call(node: fx.Node, axes: Axes, agent: AgentIndex) -> NodeCall | None:
    """The call for our agent's slice of a node's value; None if that needs the whole value."""
    if (axis := axes.get(None)) is not None:
        selected = _selected_dim(node, agent)
        # Two dimensions have the team's size. The agents' is the first after the batch.
        if selected is not None and 0 < selected <= axis.dim:
            return None
        if node.target in _RESHAPES and (call := _reshaped(node, axis, agent)):
            return call
        if agent.spans(shape_of(node)[axis.dim], axis) and (
            call := _joined(node, axis, agent) or _grouped(node, axis, agent)
        ):
            return call
    if not has_schema(node.target):
        return None
    return _find_by_trial(node, _plain_call(node), axes, agent)


def _selected_dim(node: fx.Node, agent: AgentIndex) -> int | None:
    """The dimension in which this is ``x[:, ours]`` or ``x[:, ours : ours + 1]``."""
    args: Any = node.args
    if node.target not in (aten.select.int, aten.slice.Tensor, aten.narrow.default):
        return None
    if len(args) < 3 or args[2] not in (agent.number, agent.number - agent.agents):
        return None
    before, after = shape_of(args[0]), shape_of(node)
    is_one = node.target is aten.select.int or size_hint(after[args[1]]) == 1
    return args[1] % len(before) if is_one and agent.spans(before[args[1]], AgentAxis(0)) else None


def _joined(node: fx.Node, axis: AgentAxis, agent: AgentIndex) -> NodeCall | None:
    """In a join of the agents' results, our agent's slice is one of the arguments."""
    args: Any = node.args
    rank = len(shape_of(node))
    if node.target is aten.select_scatter.default and args[2] % rank == axis.dim and axis.run == 1:
        if args[3] % agent.agents == agent.number:
            return NodeCall(aten.unsqueeze.default, (AgentSlice(args[1]), axis.dim), {})
        return _alias(AgentSlice(args[0], axis))
    if node.target not in _JOINS:
        return None
    parts, dim = args[0], args[1] if len(args) > 1 else 0
    if dim % rank != axis.dim or len(parts) != agent.agents:
        return None
    ours = AgentSlice(parts[agent.number])
    if node.target is aten.stack.default:
        return NodeCall(aten.unsqueeze.default, (ours, axis.dim), {})
    sizes = {size_hint(shape_of(part)[dim]) for part in parts}
    return _alias(ours) if sizes == {axis.run} else None


def _grouped(node: fx.Node, axis: AgentAxis, agent: AgentIndex) -> NodeCall | None:
    """In a convolution with groups for each agent, its channels need only its own groups."""
    args: Any = list(node.args)
    names = argument_names(node.target)[: len(args)] if has_schema(node.target) else ()
    if "groups" not in names or "weight" not in names or args[names.index("groups")] % agent.agents:
        return None
    if axis.dim != 1 or len(shape_of(node)) != len(shape_of(args[1])):
        return None
    args[names.index("groups")] //= agent.agents
    for at, dim in enumerate((1, 0, 0)):  # the input, the weight and the bias
        if args[at] is not None:
            run = size_hint(shape_of(args[at])[dim]) // agent.agents
            args[at] = AgentSlice(args[at], AgentAxis(dim, run))
    return NodeCall(node.target, tuple(args), node.kwargs)


def _reshaped(node: fx.Node, axis: AgentAxis, agent: AgentIndex) -> NodeCall | None:
    """Finds the agent axis before a reshape, which keeps the agents' stride in elements."""
    source: Any = node.args[0]
    before, after = shape_of(source), shape_of(node)
    sizes = [size_hint(size) if is_static(size) else -1 for size in after]
    if sizes.count(-1) > 1 or None in map(size_hint, (*before, *after)):
        return None
    stride = axis.run * prod(map(size_hint, after[axis.dim + 1 :]))
    dim = max(dim for dim in range(len(before)) if prod(map(size_hint, before[dim:])) > stride)
    run, rest = divmod(stride, prod(map(size_hint, before[dim + 1 :])))
    # The batch must stay on its side of the agents, since a run cannot have a dynamic length.
    batch_moves = (-1 in sizes[axis.dim + 1 :]) == all(map(is_static, before[dim + 1 :]))
    if rest or size_hint(before[dim]) % (run * agent.agents) or batch_moves:
        return None
    sizes[axis.dim] = max(sizes[axis.dim] // agent.agents, -1)
    return NodeCall(aten.reshape.default, (AgentSlice(source, AgentAxis(dim, run)), sizes), {})


def _alias(arg: AgentSlice) -> NodeCall:
    return NodeCall(aten.alias.default, (arg,), {})


def _find_by_trial(
    node: fx.Node, whole: NodeCall, axes: Axes, agent: AgentIndex
) -> NodeCall | None:
    """The first choice of slices that gives the right result for several agents, or None."""
    nodes = [arg.node for arg in whole.slices()]
    rounds = [{node: _random(node.meta.get("val")) for node in nodes} for _ in range(_ROUNDS)]
    if any(value is None for value in rounds[0].values()):
        return None
    results = [_run(whole, values, agent, "cpu") for values in rounds]
    if any(result is None for result in results):
        return None
    probed = [agent._replace(number=number) for number in {0, agent.number, agent.agents - 1}]
    has_values = "empty" not in str(node.target)

    def agrees(call: NodeCall, at: int, agent: AgentIndex, device: str) -> bool:
        got = _run(call, rounds[at], agent, device)
        return got is not None and all(
            _is_same(
                got if place is None else got[place],
                agent.take(results[at] if place is None else results[at][place], axis),
                by_value=has_values and device != "meta",
            )
            for place, axis in axes.items()
        )

    for call in itertools.islice(_candidate_calls(node, whole, axes, agent.agents), _MAX_CHOICES):
        # Shapes first: some kernels trust their caller, and would read out of bounds.
        if agrees(call, 0, agent, "meta") and all(
            agrees(call, at, other, "cpu") for at in range(_ROUNDS) for other in probed
        ):
            return call
    return None


def _candidate_calls(node: fx.Node, whole: NodeCall, axes: Axes, agents: int) -> Iterator[NodeCall]:
    """The call with each tensor whole or sliced in a dimension that fits, likeliest first."""
    place, axis = next(iter(axes.items()))
    result = node.meta["val"] if place is None else node.meta["val"][place]
    size = size_hint(result.shape[axis.dim])
    options = []
    for arg in whole.slices():
        shape = getattr(arg.node.meta["val"], "shape", ())
        dims = [dim for dim, own in enumerate(shape) if size_hint(own) == size]
        broadcast = axis.dim + len(shape) - result.dim()
        likely = [dim for dim in dict.fromkeys((broadcast, axis.dim)) if dim in dims]
        options.append([*likely, None, *(dim for dim in dims if dim not in likely)])
    args = list(whole.args)
    for at, name in enumerate(argument_names(whole.target)[: len(args)]):
        if name == "size" and len(args[at]) == result.dim():  # as of expand or zeros
            sizes = args[at] = list(args[at])
            if sizes[axis.dim] == size:
                sizes[axis.dim] = size // agents
    resized = whole._replace(args=tuple(args))
    # All in the same dimension, as for a join, is worth trying before the many mixtures.
    alike = [[dim if dim in own else None for own in options] for dim in range(result.dim())]
    first = [own[0] for own in options]
    for choice in itertools.chain([first], alike, itertools.product(*options)):
        chosen = iter([None if dim is None else AgentAxis(dim, axis.run) for dim in choice])
        yield NodeCall(whole.target, *resized.bind(lambda s, c=chosen: AgentSlice(s.node, next(c))))


def _run(call: NodeCall, values: Values, agent: AgentIndex, device: str) -> Any:
    def value_of(arg: AgentSlice) -> Any:
        value = values[arg.node]
        return agent.take(value, arg.axis).to(device) if isinstance(value, Tensor) else value

    args, kwargs = map_aggregate(
        call.bind(value_of), lambda x: torch.device(device) if isinstance(x, torch.device) else x
    )
    try:
        return call.target(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, AssertionError):  # these do not fit together
        return None


def _is_same(ours: Tensor, theirs: Tensor, by_value: bool) -> bool:
    return ours.shape == theirs.shape and (
        not by_value or torch.allclose(ours.double(), theirs.double(), equal_nan=True)
    )


def _random(like: Any) -> Any:
    """A value like a traced one, or None. Whole numbers are 0 or 1, so that they are indices.

    Floats are doubles, which are exact enough to compare and stay clear of vendors' kernels.
    """
    if not isinstance(like, Tensor):
        return None if isinstance(like, (list, tuple)) else size_hint(like)
    shape = [size_hint(size) for size in like.shape]
    if None in shape:
        return None
    values = torch.randn(shape, dtype=torch.float64, device="cpu")
    return values if like.is_floating_point() else (values < 0).to(like.dtype)
