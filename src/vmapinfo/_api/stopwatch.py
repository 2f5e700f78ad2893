"""Tells which layer the time of one real step belongs to."""

from __future__ import annotations

import bisect
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from operator import itemgetter
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo._compat.dispatch import next_node_number, nodes_behind, number_of, running_node_number
from vmapinfo._compat.modules import CALL, forward_hook_tables
from vmapinfo._compat.tensors import is_dense, physical, retype
from vmapinfo._isolate.copier import Copier
from vmapinfo._isolate.isolation import Isolation
from vmapinfo._resolve.tree import Node, Resolved
from vmapinfo._trace import Trace
from vmapinfo._trace.inputs import Arguments
from vmapinfo._trace.training import Training, run_backward
from vmapinfo._trace.values import run_to_the_end, survey
from vmapinfo._values.blocks import trained_tensor


class Times(NamedTuple):
    """The nanoseconds of each layer's own work, by its path."""

    forward: Counter[str]
    backward: Counter[str] | None
    elsewhere: list[str]  # the layers that ran in another thread, while their caller waited
    unlike_the_trace: list[str]  # those that ran only here, or only there


class Stopwatch:
    """Notes the moments at which the work passes from one layer of a copy to another."""

    def __init__(
        self,
        copy: Isolation,
        model: nn.Module,
        tree: Resolved,
        run: Trace,
        training: Training | None,
    ) -> None:
        """``model`` is the copy's."""
        self._model, self._run = model, run
        self._objective = training and copy.copier.copy(training.objective)
        trained = (copy.copier.copy(trained_tensor(s)) for s in tree.slots if s.trainable)
        self._weights = [weight for weight in trained if weight.is_leaf]
        self._device = None if run.device.type == "cpu" else run.device
        self._now: Callable[[], Any] = perf_counter_ns if self._device is None else self._event
        self._thread = threading.get_ident()
        self._running: list[str | None] = []  # empty in the backward pass. None is no layer's time.
        # Each moment, with the layer whose work it ends and the next autograd node's number.
        self._moments: list[tuple[Any, str | None, int]] = []
        self._hooked_below = 0  # the nodes whose backward ends in a moment, by their numbers
        self._hooks = ExitStack()
        self._elsewhere: dict[str, None] = {}
        self._second_places = {node.path for node in tree.nodes if node.first}
        self._traced = run.places_in_order(tree)  # by each module's id, as the next two
        self._turns: dict[int, Iterator[str]] = {}
        self._places: dict[int, list[Node]] = defaultdict(list)
        for node in tree.nodes:
            if node.module is not None:
                self._places[id(node.module)].append(node)
        for first, *_ in self._places.values():
            self._attach(copy, first.module)

    def _attach(self, copy: Isolation, layer: Any) -> None:
        """Only a layer with hooks, or a script, needs the cost of a second wrapper."""
        timed, paths = self._timer(id(layer)), {node.path for node in self._places[id(layer)]}
        if not (any(forward_hook_tables(layer)) or isinstance(layer, torch.jit.ScriptModule)):
            copy.wrap(layer, timed)
            return

        def if_direct(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if paths.isdisjoint(self._running[-1:]):
                return timed(forward, *args, **kwargs)
            return forward(*args, **kwargs)

        copy.wrap(layer, timed, CALL)
        copy.wrap(layer, if_direct)

    def _event(self) -> Any:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    def _note(self, path: str | None) -> None:
        self._moments.append((self._now(), path, next_node_number()))

    def _timer(self, key: int) -> Callable[..., Any]:
        """A function, since a forward that copies a layer would copy the owner of a method."""
        running, note, now, turns = self._running, self._moments.append, self._now, self._turns

        def timed(layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self._thread != threading.get_ident():
                self._elsewhere[next(turns[key], None) or self._place_of(key)] = None
                return layer(*args, **kwargs)
            if not running:
                return self._recomputed(timed, layer, *args, **kwargs)
            if running[-1] in self._second_places:  # which keep no children
                return layer(*args, **kwargs)
            note((now(), running[-1], next_node_number()))
            running.append(next(turns[key], None) or self._place_of(key))
            try:
                return layer(*args, **kwargs)
            finally:
                note((now(), running.pop(), next_node_number()))

        return timed

    def _place_of(self, key: int) -> str:
        """For a call that the trace lacks: a place in its caller, or else the layer's first."""
        paths, callers = [node.path for node in self._places[key]], self._running[-1:]
        return next(
            (p for p in paths for caller in callers if p.startswith(f"{caller}.")), paths[0]
        )

    def step(self, given: Arguments) -> Times:
        args, kwargs = Copier(_fresh).copy(given)
        for weight in self._weights:
            weight.grad = None
        for key in self._places:
            self._turns[key] = iter([node.path for node in self._traced[key]])
        self._moments.clear()
        self._running[:] = [""]
        self._note(None)
        output = run_to_the_end(self._model(*args, **kwargs))[0]
        self._note("")
        forward = self._add_up(self._moments)
        traced = {node.path for nodes in self._traced.values() for node in nodes}
        unlike = sorted(traced.symmetric_difference([*forward, *self._elsewhere]) - {""})
        return Times(forward, self._backward(output), list(self._elsewhere), unlike)

    def _backward(self, output: Any) -> Counter[str] | None:
        if self._objective is None:
            return None
        self._running[:], self._hooked_below = [None], 0
        with self._hooks:  # some nodes may be the user's, behind a tensor from outside
            self._hook([loss := self._objective(output)])
            start = len(self._moments) - 1
            self._running.clear()
            run_backward(loss, self._weights, self._run.takes_outside_gradients)
            self._note("")
        return self._add_up(self._moments[start:])

    def _recomputed(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint runs a layer again in the backward pass, and may then go through that."""
        self._running.append(self._owner_of(running_node_number()))
        try:
            result = call(*args, **kwargs)
        finally:
            self._running.pop()
        self._hook([tensor for _, tensor in survey(result)[1]])
        return result

    def _hook(self, results: list[Tensor]) -> None:
        for node in nodes_behind(*map(physical, results), since=self._hooked_below):
            if not hasattr(node, "variable"):  # a gradient's accumulator, which belongs to no call
                path = self._owner_of(number_of(node))
                hook = node.register_hook(lambda *_, path=path: self._note(path))
                self._hooks.callback(hook.remove)
        self._hooked_below = next_node_number()
        self._note(None)

    def _owner_of(self, node_number: int | None) -> str | None:
        """The layer that made an autograd node. Another thread has numbers of its own."""
        if not (at := bisect.bisect_right(self._moments, node_number or 0, key=itemgetter(2))):
            return ""
        return self._moments[at][1] if at < len(self._moments) else None

    def _add_up(self, moments: list[tuple[Any, str | None, int]]) -> Counter[str]:
        ends = [(moment, path) for moment, path, _ in moments]
        if self._device is not None:
            torch.accelerator.synchronize(self._device)
            ends = [(round(1e6 * ends[0][0].elapsed_time(event)), path) for event, path in ends]
        times = Counter[str]()
        for (start, _), (end, path) in pairwise(ends):
            if path is not None:
                times[path] += end - start
        return times


def _fresh(tensor: Tensor) -> Tensor:
    duplicate = tensor.detach().clone()
    return retype(duplicate, tensor) if is_dense(tensor) else duplicate
