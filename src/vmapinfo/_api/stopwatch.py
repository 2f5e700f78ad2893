"""Tells which layer the time of one real step belongs to."""

from __future__ import annotations

import bisect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain, pairwise, repeat
from operator import itemgetter
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo._base.words import listed
from vmapinfo._compat.dispatch import next_node_number, nodes_behind, number_of, running_node_number
from vmapinfo._compat.tensors import is_dense, physical, retype
from vmapinfo._isolate.copier import Copier
from vmapinfo._isolate.isolation import Isolation
from vmapinfo._resolve.tree import Resolved
from vmapinfo._summary.layer import Note
from vmapinfo._trace import Trace
from vmapinfo._trace.inputs import Arguments
from vmapinfo._trace.training import Training, run_backward
from vmapinfo._trace.values import finished, survey
from vmapinfo._values.blocks import trained_tensor


class Times(NamedTuple):
    """The nanoseconds of each layer's own work, by its path."""

    forward: Counter[str]
    backward: Counter[str] | None
    elsewhere: set[str]  # the layers that ran in another thread, while their caller waited

    def notes(self) -> Iterator[Note]:
        if self.elsewhere:
            layers = listed(sorted(self.elsewhere), 3)
            message = f"{layers} ran in another thread, so the layer that waited has that time."
            yield Note("untimed", "", message)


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
        self._model, self._run = copy.copy_model(model, tree.modules_and_weights()), run
        self._objective = training and copy.copier.copy(training.objective)
        trained = (copy.copier.copy(trained_tensor(s)) for s in tree.slots if s.trainable)
        self._weights = [weight for weight in trained if weight.is_leaf]
        self._device = next((s.tensor.device for s in tree.slots if not s.tensor.is_cpu), None)
        self._now: Callable[[], Any] = perf_counter_ns if self._device is None else self._event
        self._thread = threading.get_ident()
        self._running: list[str | None] = []  # empty in the backward pass. None is no layer's time.
        # Each moment, with the layer whose work it ends and the next autograd node's number.
        self._moments: list[tuple[Any, str | None, int]] = []
        self._hooked_below = 0  # the nodes whose backward ends in a moment, by their numbers
        self._hooks = ExitStack()
        self._elsewhere: set[str] = set()
        self._places = run.places_in_order(tree)
        self._next_place: dict[int, Iterator[str]] = {}
        for key, (first, *_) in self._places.items():
            copy.wrap(first.module, self._timer(key), with_hooks=True)

    def _event(self) -> Any:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    def _note(self, path: str | None) -> None:
        self._moments.append((self._now(), path, next_node_number()))

    def _timer(self, key: int) -> Callable[..., Any]:
        """A function, since a forward that copies a layer would copy the owner of a method."""
        running, note, now = self._running, self._moments.append, self._now

        def timed(layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self._thread != threading.get_ident():
                self._elsewhere.add(next(self._next_place[key]))
                return layer(*args, **kwargs)
            if not running:
                return self._recomputed(timed, layer, *args, **kwargs)
            note((now(), running[-1], next_node_number()))
            running.append(next(self._next_place[key]))
            try:
                return layer(*args, **kwargs)
            finally:
                note((now(), running.pop(), next_node_number()))

        return timed

    def step(self, given: Arguments) -> Times:
        args, kwargs = Copier(_fresh).copy(given)
        for weight in self._weights:
            weight.grad = None
        self._next_place = {
            key: chain([node.path for node in places], repeat(places[0].path))
            for key, places in self._places.items()
        }
        self._moments.clear()
        self._running[:] = [""]
        self._note(None)
        output = finished(self._model(*args, **kwargs))[0]
        self._note("")
        forward = self._add_up(self._moments)
        return Times(forward, self._backward(output), self._elsewhere)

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
        """The layer that made an autograd node."""
        at = bisect.bisect_right(self._moments, node_number or 0, key=itemgetter(2))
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
