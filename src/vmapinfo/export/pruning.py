"""Prunes a team's traced graph to what one agent's share of the outputs needs.

Going backwards, each node learns which share of it is wanted, and asks its arguments for theirs.
What nobody wants is left out: the other agents' layers, weights and inputs.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx, nn

from vmapinfo.export.rules import aten, share_call, whole_call
from vmapinfo.export.shares import Call, Cut, Place, Seat, Share, shape_of, take


class TeamGraph:
    """A team's operators, without side effects, and its inputs, outputs and weights by name."""

    def __init__(self, program: Any, inputs: list[str], outputs: list[str]) -> None:
        if any(map(_hides_data_flow, program.graph.nodes)):
            program = program.run_decompositions({})
        self.root, signature = program.graph_module, program.graph_signature
        graph = self.root.graph
        for node in graph.nodes:
            if node.target is operator.getitem:
                _pick_directly(node)
        self.nodes: list[fx.Node] = list(graph.nodes)
        named = {node.name: node for node in self.nodes}
        self.inputs = {k: named[n] for k, n in zip(inputs, signature.user_inputs, strict=True)}
        self.outputs = {k: named[n] for k, n in zip(outputs, signature.user_outputs, strict=True)}
        stored = {**program.constants, **program.state_dict}
        self.weights: dict[fx.Node, tuple[str, Any]] = {
            named[spec.arg.name]: (spec.target, stored[spec.target])
            for spec in signature.input_specs
            if spec.target is not None
        }

    def batch_multiple(self, node: fx.Node) -> int | None:
        """How many times the batch size this node is, if it reads such a size off a tensor."""
        batch = shape_of(next(iter(self.inputs.values())))[0]
        if node.target is not aten.sym_size.int or isinstance(batch, int):
            return None
        ratio = node.meta["val"].node.expr / batch.node.expr
        return int(ratio) if ratio.is_Integer else None


def _hides_data_flow(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return node.op == "get_attr" or (schema is not None and schema.is_mutable)


def _pick_directly(item: fx.Node) -> None:
    """Rewrites one piece of an unbind or a split, so that it does not need the other pieces."""
    pieces, at = _source(item)
    source: Any = pieces.args[0] if pieces.args else None
    if pieces.target is aten.unbind.int:
        item.target, item.args = aten.select.int, (source, (*pieces.args, 0)[1], at)
    elif pieces.target in (aten.split.Tensor, aten.chunk.default, aten.split_with_sizes.default):
        dim: Any = (*pieces.args, 0)[2]
        sizes = [piece.shape[dim] for piece in pieces.meta["val"]]
        if all(isinstance(size, int) and size == 1 for size in sizes):
            item.target, item.args = aten.narrow.default, (source, dim, at, 1)


def _source(node: fx.Node) -> tuple[fx.Node, Place]:
    args: Any = node.args
    return (args[0], args[1]) if node.target is operator.getitem else (node, None)


class Plan:
    """The nodes that some outputs need, and for each whether the agent's share of it is enough."""

    def __init__(self, team: TeamGraph, seat: Seat, outputs: dict[str, int | None]) -> None:
        self.team, self.seat, self.outputs = team, seat, outputs
        self.calls: dict[fx.Node, Call | None] = {}
        self.shared_out: set[fx.Node] = set()  # those of which only the agent's share is computed
        self.cuts: dict[fx.Node, Cut] = {}  # of the inputs and weights among them
        self.mixers: list[fx.Node] = []  # computed whole though a share was wanted; last first
        self._wanted: dict[fx.Node, set[tuple[Place, Cut | None]]] = defaultdict(set)
        for name in outputs:
            self._want(self.output(name))
        for node in reversed(team.nodes):
            if node in self._wanted:
                self._decide(node)
        self.inputs = {
            name: self._input_dim(node) for name, node in team.inputs.items() if node in self.calls
        }

    def output(self, name: str) -> Share:
        dim = self.outputs[name]
        return Share(self.team.outputs[name], None if dim is None else Cut(dim))

    def _want(self, share: Share) -> None:
        node, place = _source(share.node)
        self._wanted[node].add((place, share.cut))

    def _decide(self, node: fx.Node) -> None:
        wanted = self._wanted[node]
        cuts = {place: cut for place, cut in wanted if cut is not None}
        share_is_enough = len(cuts) == len(wanted)
        call = None
        if node.op != "call_function":
            if share_is_enough:
                self.cuts[node] = cuts[None]
        elif self.team.batch_multiple(node) is None:
            if share_is_enough and (call := share_call(node, cuts, self.seat)):
                self.shared_out.add(node)
            elif cuts:
                self.mixers.append(node)
            call = call or whole_call(node, self.seat)
            for share in call.shares():
                self._want(share)
        self.calls[node] = call

    def _input_dim(self, node: fx.Node) -> int | None:
        cut = self.cuts.get(node)
        if (
            cut
            and cut.dim
            and cut.run == 1
            and self.seat.has_one_turn(shape_of(node)[cut.dim], cut)
        ):
            return cut.dim
        return None

    def build(self, inputs: dict[str, int | None]) -> nn.Module:
        """The agent as a module. ``inputs`` has at least the plan's, whole where it says None."""
        return _Writer(self).write(inputs)


class _Writer:
    """Writes a plan out as a new graph."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.graph = plan, fx.Graph()
        self.values: dict[fx.Node, fx.Node] = {}
        self.shared_out = set(plan.shared_out)
        self.attributes: dict[str, Any] = {}

    def write(self, inputs: dict[str, int | None]) -> nn.Module:
        plan, team, graph = self.plan, self.plan.team, self.graph
        given = [graph.placeholder(f"input_{at}") for at in range(len(inputs))]
        for (name, dim), value in zip(inputs.items(), given, strict=True):
            if dim is not None:
                value = graph.call_function(aten.unsqueeze.default, (value, dim))
                self.shared_out.add(team.inputs[name])
            self.values[team.inputs[name]] = value
        for node in team.nodes:
            if node in plan.calls and node not in self.values:
                self.values[node] = self._node(node, given[0])
        results = []
        for name, dim in plan.outputs.items():
            value = self._value(plan.output(name))
            if dim is not None:
                value = graph.call_function(aten.squeeze.dim, (value, dim))
            results.append(value)
        graph.output(tuple(results))
        return _Pruned(fx.GraphModule(self.attributes, graph))

    def _node(self, node: fx.Node, an_input: fx.Node) -> fx.Node:
        plan, graph = self.plan, self.graph
        if (call := plan.calls[node]) is not None:
            args, kwargs = call.bind(self._value)
            return _in_layer_of(node, graph.call_function(call.target, tuple(args), dict(kwargs)))
        if (multiple := plan.team.batch_multiple(node)) is not None:
            batch = graph.call_function(aten.sym_size.int, (an_input, 0))
            return graph.call_function(operator.mul, (batch, multiple))
        if node.op == "get_attr":  # a branch of torch.cond
            self.attributes[node.name] = getattr(plan.team.root, str(node.target))
            return graph.get_attr(node.name)
        path, weight = plan.team.weights[node]
        data: Tensor = weight.detach()
        if cut := plan.cuts.get(node):
            data = plan.seat.take(data, cut)
            self.shared_out.add(node)
        data = data.clone(memory_format=torch.contiguous_format)
        is_param = isinstance(weight, nn.Parameter)
        path = path if is_param else node.name
        self.attributes[path] = nn.Parameter(data, False) if is_param else data
        return graph.get_attr(path)

    def _value(self, share: Share) -> fx.Node:
        node, place = _source(share.node)
        value, cut = self.values[node], share.cut
        if place is not None:
            value = self.graph.call_function(operator.getitem, (value, place))
        if cut is None or node in self.shared_out:
            return value
        return _in_layer_of(node, self.graph.call_function(take, (value, *cut, *self.plan.seat)))


def _in_layer_of(original: fx.Node, new: fx.Node) -> fx.Node:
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
