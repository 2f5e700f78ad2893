"""Measures each layer's time, in real runs of a copy that no tracer slows down."""

from __future__ import annotations

import bisect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, pairwise, repeat
from statistics import median
from time import perf_counter_ns
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.dispatch import next_node_number, nodes_behind, number_of
from vmapinfo._compat.tensors import is_dense, retype
from vmapinfo._isolate.classes import classes_restored
from vmapinfo._isolate.copier import Copier
from vmapinfo._isolate.generators import generators_restored
from vmapinfo._isolate.guarding import guarded
from vmapinfo._isolate.isolation import Isolation, WholeCopy
from vmapinfo._resolve.tree import Resolved
from vmapinfo._trace import Trace
from vmapinfo._trace.inputs import Arguments
from vmapinfo._trace.training import Training, run_backward
from vmapinfo._values.blocks import trained_tensor

_MOST_RUNS, _USUAL_RUNS = 31, 5
_QUICK, _PATIENCE = 10**8, 3 * 10**9  # nanoseconds, after which fewer runs are enough


class Times(NamedTuple):
    """The nanoseconds of each layer's own work, by its path."""

    forward: Counter[str]
    backward: Counter[str] | None


def measure_times(
    model: nn.Module, given: Arguments, tree: Resolved, run: Trace, training: Training | None
) -> Times:
    """The median of several runs after a warm-up. Must be called inside the sandbox."""
    if any(slot.tensor.is_meta for slot in tree.slots):
        raise InvalidInputError("time=True runs the model for real, so load its meta weights first")
    copy = WholeCopy()
    try:
        with generators_restored(), torch.set_grad_enabled(run.with_grad):
            watch = _Stopwatch(copy, model, tree, run, training)
            with guarded(copy):  # which refuses what no copy can contain, such as a CUDA graph
                watch.step(given)
            needs_guard = _shares_dropout_state(tree)
            with guarded(copy) if needs_guard else classes_restored(copy.copier.modules):
                steps, start = list[Times](), perf_counter_ns()
                while not _is_enough(len(steps), perf_counter_ns() - start):
                    steps.append(watch.step(given))
    finally:
        copy.release()
    forward = _medians([step.forward for step in steps])
    backward = [step.backward for step in steps if step.backward is not None]
    return Times(forward, _medians(backward) if backward else None)


def _is_enough(runs: int, elapsed: int) -> bool:
    return runs >= (1 if elapsed > _PATIENCE else _USUAL_RUNS if elapsed > _QUICK else _MOST_RUNS)


def _medians(steps: list[Counter[str]]) -> Counter[str]:
    paths = set(chain.from_iterable(steps))
    return Counter({path: round(median(step[path] for step in steps)) for path in paths})


def _shares_dropout_state(tree: Resolved) -> bool:
    """cuDNN keeps one for the whole process, which only a guard keeps from advancing."""
    recurrent = (node for node in tree.nodes if isinstance(node.module, nn.RNNBase))
    dropping = (node for node in recurrent if vars(node.module)["dropout"])
    return any(slot.tensor.is_cuda for node in dropping for slot in node.slots)


def _fresh(tensor: Tensor) -> Tensor:
    duplicate = tensor.detach().clone()
    return retype(duplicate, tensor) if is_dense(tensor) else duplicate


class _Stopwatch:
    """Notes the moments at which the work passes from one layer to another."""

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
        self._thread: int | None = None  # while the forward runs
        self._running: list[str] = []
        # Each moment, with the layer whose work it ends and the next autograd node's number.
        self._moments: list[tuple[Any, str, int]] = []
        self._places = run.places_in_order(tree)
        self._next_place: dict[int, Iterator[str]] = {}
        for key, (first, *_) in self._places.items():
            copy.wrap_forward(first.module, partial(self._layer, key))

    def _event(self) -> Any:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    def _layer(self, key: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._thread != threading.get_ident():  # as where a checkpoint runs it again
            return forward(*args, **kwargs)
        running, note, now = self._running, self._moments.append, self._now
        note((now(), running[-1], next_node_number()))
        running.append(next(self._next_place[key]))
        try:
            return forward(*args, **kwargs)
        finally:
            note((now(), running.pop(), next_node_number()))

    def step(self, given: Arguments) -> Times:
        args, kwargs = Copier(_fresh).copy(given)
        for weight in self._weights:
            weight.grad = None
        self._next_place = {
            key: chain([node.path for node in places], repeat(places[0].path))
            for key, places in self._places.items()
        }
        self._running, self._moments = [""], [(self._now(), "", next_node_number())]
        self._thread = threading.get_ident()
        try:
            output = self._model(*args, **kwargs)
        finally:
            self._thread = None
        self._moments.append((self._now(), "", next_node_number()))
        forward = self._add_up([(moment, path) for moment, path, _ in self._moments])
        return Times(forward, self._backward(self._objective(output)) if self._objective else None)

    def _backward(self, loss: Tensor) -> Counter[str]:
        numbers, ends = [number for *_, number in self._moments], list[tuple[Any, str | None]]()
        for node in nodes_behind(loss):
            if not hasattr(node, "variable"):  # a gradient's accumulator, which belongs to no call
                at = bisect.bisect_right(numbers, number_of(node))
                path = self._moments[at][1] if at < len(numbers) else None  # or the objective's
                node.register_hook(lambda *_, path=path: ends.append((self._now(), path)))
        ends.append((self._now(), None))
        run_backward(loss, self._weights, self._run.takes_outside_gradients)
        return self._add_up(ends)

    def _add_up(self, ends: list[tuple[Any, Any]]) -> Counter[str]:
        if self._device is not None:
            torch.accelerator.synchronize(self._device)
            ends = [(round(1e6 * ends[0][0].elapsed_time(event)), path) for event, path in ends]
        times = Counter[str]()
        for (start, _), (end, path) in pairwise(ends):
            if path is not None:
                times[path] += end - start
        return times
