"""Plays a trace back through an un-stacked model that cannot run, so that hooks see every call."""

from __future__ import annotations

from copy import copy
from itertools import product
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._compat.modules import forward_hook_tables
from vmapinfo._members.unstack import Unstacker
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.layer import Shape
from vmapinfo._trace.position import Call


class Playback:
    """``model`` is un-stacked, and ``play`` calls its layers in the traced order, on meta tensors.

    ``root`` is the tree after the run, whose lazy weights have their shapes.
    """

    def __init__(self, root: Node, calls: list[Call]) -> None:
        self._unstacker = Unstacker(plain_stores=True)
        self.model = self._unstacker.build(root)
        self._nodes = {node.path: node for node in root.walk()}
        self._calls = calls
        self._playing: list[tuple[Call, dict[Node, int]]] = []
        self._dtype = next((p.dtype for p in self.model.parameters()), torch.get_default_dtype())
        for module in self._unstacker.modules.values():
            for table in forward_hook_tables(module):
                table.clear()
            if not isinstance(module, torch.jit.ScriptModule):
                module.__dict__["forward"] = self._forward

    def play(self) -> None:
        self._play(self._calls, {})

    def _play(self, calls: list[Call], chosen: dict[Node, int]) -> None:
        """Makes each call once for every member, except in the stacks that have one ``chosen``."""
        for call in (each for whole in calls for each in _for_each_agent(whole)):
            node = self._nodes[call.node.path]
            stacks = {n: n.stack.size for n in reversed([*node.ancestors()]) if n.stack}
            ranges = [[chosen[n]] if n in chosen else range(size) for n, size in stacks.items()]
            for index in product(*ranges):
                module: nn.Module = self._unstacker.modules[node, index]
                if not isinstance(module, torch.jit.ScriptModule):
                    self._playing.append((call, dict(zip(stacks, index, strict=True))))
                    module(*self._meta_tensors(call.input_shapes))

    def _forward(self, *_: Any) -> Any:
        call, chosen = self._playing.pop()
        self._play(call.inner, chosen)
        return next(iter(self._meta_tensors(call.output_shapes)), None)

    def _meta_tensors(self, shapes: tuple[Shape, ...]) -> list[Tensor]:
        return [torch.empty(shape, dtype=self._dtype, device="meta") for shape in shapes[:1]]


def _for_each_agent(call: Call) -> list[Call]:
    """A net that decentralized agents share runs once for all, but their twin calls it for each."""
    holder = call.node.parent
    agents = holder and holder.stack and holder.stack.shared_by
    owner = holder and holder.parent and holder.parent.module
    if not agents or owner is None or len(call.input_shapes) != 1 or not call.input_shapes[0]:
        return [call]
    state, (whole,) = vars(owner), call.input_shapes
    if state.get("centralized") is not False or not isinstance(state.get("agent_dim"), int):
        return [call]
    dim = state["agent_dim"] % len(whole)
    leading = whole[: dim + 1]

    def has_agents(call: Call) -> bool:
        """In their own dimension, or merged with the batch as by a ConvNet; and so all inside."""
        shapes = (*call.input_shapes, *call.output_shapes)
        fits = (s[: dim + 1] == leading or s[:1] == (prod(leading),) for s in shapes)
        return all(fits) and all(map(has_agents, call.inner))

    def own(shape: Shape) -> Shape:
        if shape[: dim + 1] == leading:
            return shape[:dim] + shape[dim + 1 :]
        return (shape[0] // leading[-1], *shape[1:])

    def of_one(call: Call) -> Call:
        one = copy(call)
        one.input_shapes = tuple(map(own, call.input_shapes))
        one.output_shapes = tuple(map(own, call.output_shapes))
        one.inner = list(map(of_one, call.inner))
        return one

    return [of_one(call)] * agents if leading[-1] == agents and has_agents(call) else [call]
