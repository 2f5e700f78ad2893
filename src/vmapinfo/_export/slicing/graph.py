"""Prunes a team's traced graph to what one agent's slice of the outputs needs.

Going backwards, each node learns which slice of it is wanted, and asks its arguments for theirs.
What no node wants is left out: the other agents' layers, weights and inputs.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx, nn

from vmapinfo._compat.dispatch import has_schema, written_arguments
from vmapinfo._compat.tensors import size_ratio
from vmapinfo._export.agent_axis import NOBODY, AgentAxis, AgentIndex, Parts, take
from vmapinfo._export.backends import dynamic_shapes
from vmapinfo._export.errors import as_export_error
from vmapinfo._export.program import FlatModel, Program, Sample
from vmapinfo._export.slicing.operators import (
    AgentSlice,
    Axes,
    NodeCall,
    ResultIndex,
    aten,
    shape_of,
    sliced_call,
    whole_call,
)
from vmapinfo._resolve.tree import is_trained_kind


class TeamGraph:
    """A team's operators, without side effects, and its inputs, outputs and weights by name."""

    def __init__(self, flat: FlatModel, step: Sample, batch: int | None) -> None:
        """Traces the team, with all the outputs that it had in ``step``."""
        self.flat, self.step, self.batch_axes = flat, step, flat.example.batch_axes
        self._sliced_calls: dict[Any, NodeCall | None] = {}
        flat.chosen = list(step.outputs)
        example = tuple(flat.example.for_tracing(batch).values())
        shapes = dynamic_shapes(example, flat.example.dynamic_axes(batch).values())
        with as_export_error("torch cannot export this model", flat):
            program: Any = torch.export.export(flat, example, dynamic_shapes=shapes, strict=False)
            if any(map(_needs_functionalizing, program.graph.nodes)):
                program = program.run_decompositions({})
        self.root, signature = program.graph_module, program.graph_signature
        self.nodes: list[fx.Node] = list(self.root.graph.nodes)
        for node in self.nodes:
            if node.target is operator.getitem:
                _select_directly(node)
        named = {node.name: node for node in self.nodes}
        inputs, outputs = signature.user_inputs, signature.user_outputs
        self.inputs = {name: named[n] for name, n in zip(step.inputs, inputs, strict=True)}
        self.outputs = {name: named[n] for name, n in zip(step.outputs, outputs, strict=True)}
        stored = {**program.constants, **program.state_dict}
        self.weights: dict[fx.Node, tuple[str, Any]] = {
            named[spec.arg.name]: (spec.target, stored[spec.target])
            for spec in signature.input_specs
            if spec.target is not None
        }

    def sliced_call(self, node: fx.Node, axes: Axes, agent: AgentIndex) -> NodeCall | None:
        """Remembered, since trials are slow and several plans ask for the same slices."""
        if (key := (node, frozenset(axes.items()), agent)) not in self._sliced_calls:
            self._sliced_calls[key] = sliced_call(node, axes, agent)
        return self._sliced_calls[key]

    def batch_multiple(self, node: fx.Node) -> int | None:
        """How many times the batch size this node is, if it reads such a size off a tensor."""
        axes = self.batch_axes.items()
        batch = next(shape_of(self.inputs[name])[axis] for name, axis in axes if axis is not None)
        if node.target is not aten.sym_size.int or isinstance(batch, int):
            return None
        return size_ratio(node.meta["val"], batch)


def _needs_functionalizing(node: fx.Node) -> bool:
    """Subgraphs and in-place operators move data along other ways than the graph's edges."""
    writes = has_schema(node.target) and bool(written_arguments(node.target))
    return writes or node.op == "get_attr"


def _select_directly(item: fx.Node) -> None:
    """Rewrites one piece of an unbind or a split, so that it does not need the other pieces."""
    pieces, at = _source(item)
    source: Any = pieces.args[0] if pieces.args else None
    if pieces.target is aten.unbind.int:
        item.target, item.args = aten.select.int, (source, _dim_argument(pieces, 1), at)
    elif pieces.target in (aten.split.Tensor, aten.chunk.default, aten.split_with_sizes.default):
        dim = _dim_argument(pieces, 2)
        sizes = [piece.shape[dim] for piece in pieces.meta["val"]]
        if all(isinstance(size, int) and size == 1 for size in sizes):
            item.target, item.args = aten.narrow.default, (source, dim, at, 1)


def _dim_argument(node: fx.Node, position: int) -> Any:
    return node.args[position] if position < len(node.args) else 0


def _source(node: fx.Node) -> tuple[fx.Node, ResultIndex]:
    """The node that computes a value, and which of its results that is."""
    args: Any = node.args
    return (args[0], args[1]) if node.target is operator.getitem else (node, None)


class SlicePlan:
    """The nodes that some outputs need, and for each whether the agent's slice of it is enough."""

    def __init__(self, team: TeamGraph, agent: AgentIndex, outputs: Parts) -> None:
        self.team, self.agent, self.outputs = team, agent, outputs
        self.calls: dict[fx.Node, NodeCall | None] = {}
        self.sliced: set[fx.Node] = set()  # only the agent's slice of these is computed
        self.axes: dict[fx.Node, AgentAxis] = {}  # of the sliced inputs and weights
        self.unsliceable: list[fx.Node] = []  # computed whole to get a slice; last first
        self._wanted: dict[fx.Node, set[tuple[ResultIndex, AgentAxis | None]]] = defaultdict(set)
        for name in outputs:
            self._want(self.output(name))
        for node in reversed(team.nodes):
            if node in self._wanted:
                self._decide(node)
        self.inputs = {
            name: self._input_axis(name) for name, node in team.inputs.items() if node in self.calls
        }

    def output(self, name: str) -> AgentSlice:
        return AgentSlice(self.team.outputs[name], self.outputs[name])

    def _want(self, needed: AgentSlice) -> None:
        node, place = _source(needed.node)
        self._wanted[node].add((place, needed.axis))

    def _decide(self, node: fx.Node) -> None:
        wanted = self._wanted[node]
        axes = {place: axis for place, axis in wanted if axis is not None}
        slice_is_enough = len(axes) == len(wanted)
        call = None
        if node.op != "call_function":
            if slice_is_enough:
                self.axes[node] = axes[None]
        elif self.team.batch_multiple(node) is None:
            if slice_is_enough and (call := self.team.sliced_call(node, axes, self.agent)):
                self.sliced.add(node)
            elif axes:
                self.unsliceable.append(node)
            call = call or whole_call(node, self.agent)
            for needed in call.slices():
                self._want(needed)
        self.calls[node] = call

    def _input_axis(self, name: str) -> AgentAxis | None:
        """The agent dimension that an input can lose. It is never the batch."""
        axis = self.axes.get(node := self.team.inputs[name])
        if axis is None or axis.dim == self.team.batch_axes[name] or axis.run != 1:
            return None
        return axis if self.agent.spans(shape_of(node)[axis.dim], axis) else None


def prune(flat: FlatModel, program: Program, step: Sample, batch: int | None) -> Program:
    """A whole model's program, without the weights that its outputs do not need."""
    plan = SlicePlan(TeamGraph(flat, step, batch), NOBODY, program.outputs)
    return ProgramBuilder(plan).build(program.inputs)


class ProgramBuilder:
    """Writes a plan out as a new graph."""

    def __init__(self, plan: SlicePlan) -> None:
        self.plan, self.graph = plan, fx.Graph()
        self.values: dict[fx.Node, fx.Node] = {}
        self.sliced = set(plan.sliced)
        self.attributes: dict[str, Any] = {}

    def build(self, inputs: Parts) -> Program:
        """``inputs`` includes the plan's."""
        plan, team, graph = self.plan, self.plan.team, self.graph
        given = [graph.placeholder(f"input_{at}") for at in range(len(inputs))]
        for (name, axis), value in zip(inputs.items(), given, strict=True):
            if axis is not None:
                value = graph.call_function(aten.unsqueeze.default, (value, axis.dim))
                self.sliced.add(team.inputs[name])
            self.values[team.inputs[name]] = value
        batch = next(
            (self.values[team.inputs[name]], team.batch_axes[name])
            for name in inputs
            if team.batch_axes[name] is not None
        )
        for node in team.nodes:
            if node in plan.calls and node not in self.values:
                self.values[node] = self._node(node, batch)
        results = []
        for name, axis in plan.outputs.items():
            value = self._value(plan.output(name))
            if axis is not None and axis.run == 1:
                value = graph.call_function(aten.squeeze.dim, (value, axis.dim))
            results.append(value)
        graph.output(tuple(results))
        module = _Pruned(fx.GraphModule(self.attributes, graph))
        return Program(module, inputs, plan.outputs, plan.agent)

    def _node(self, node: fx.Node, batch: tuple[fx.Node, int | None]) -> fx.Node:
        plan, graph = self.plan, self.graph
        if (call := plan.calls[node]) is not None:
            args, kwargs = call.bind(self._value)
            return _with_layer_of(node, graph.call_function(call.target, tuple(args), dict(kwargs)))
        if (multiple := plan.team.batch_multiple(node)) is not None:
            rows = graph.call_function(aten.sym_size.int, batch)
            return graph.call_function(operator.mul, (rows, multiple))
        if node.op == "get_attr":  # a branch of torch.cond
            self.attributes[node.name] = getattr(plan.team.root, str(node.target))
            return graph.get_attr(node.name)
        path, weight = plan.team.weights[node]
        data: Tensor = weight.detach()
        if axis := plan.axes.get(node):
            data = plan.agent.take(data, axis)
            self.sliced.add(node)
        data = data.clone(memory_format=torch.contiguous_format)
        is_param = is_trained_kind(weight)
        path = path if is_param else node.name
        self.attributes[path] = nn.Parameter(data, False) if is_param else data
        return graph.get_attr(path)

    def _value(self, needed: AgentSlice) -> fx.Node:
        node, place = _source(needed.node)
        value, axis = self.values[node], needed.axis
        if place is not None:
            value = self.graph.call_function(operator.getitem, (value, place))
        if axis is None or node in self.sliced:
            return value
        agent = self.plan.agent
        args = (value, axis.dim, axis.run, agent.number, agent.agents)
        return _with_layer_of(node, self.graph.call_function(take, args))


def _with_layer_of(original: fx.Node, new: fx.Node) -> fx.Node:
    """Lets a failure, and the file's node names, tell which layer the new node comes from."""
    if "nn_module_stack" in original.meta:
        new.meta["nn_module_stack"] = original.meta["nn_module_stack"]
    return new


class _Pruned(nn.Module):
    """Runs a graph node by node, so that an exporter sees which layer each node came from."""

    def __init__(self, agent: fx.GraphModule) -> None:
        super().__init__()
        self.agent, self.training = agent, False

    def forward(self, *tensors: Tensor) -> Any:
        with fx.traceback.preserve_node_meta():
            return fx.Interpreter(self.agent).run(*tensors)
