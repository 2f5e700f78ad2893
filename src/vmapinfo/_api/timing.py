"""Measures each layer's time, in real runs of a copy that no tracer slows down."""

from __future__ import annotations

import gc
from collections import Counter
from contextlib import nullcontext
from itertools import chain
from statistics import median
from time import perf_counter_ns

import torch
from torch import nn

from vmapinfo._api.stopwatch import Stopwatch, Times
from vmapinfo._base.errors import VmapinfoError
from vmapinfo._isolate.classes import classes_restored
from vmapinfo._isolate.control_flow import plain_control_flow
from vmapinfo._isolate.guarding import guarded
from vmapinfo._isolate.isolation import WholeCopy
from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._resolve.tree import Resolved
from vmapinfo._trace import Trace
from vmapinfo._trace.inputs import Inputs
from vmapinfo._trace.training import Training

_MOST_RUNS, _USUAL_RUNS = 31, 5
_QUICK, _PATIENCE = 2 * 10**8, 5 * 10**9  # nanoseconds, after which fewer runs are enough


def measure_times(
    model: nn.Module, inputs: Inputs, tree: Resolved, run: Trace, training: Training | None
) -> Times:
    """The median of several runs. Must be called inside the sandbox.

    Each is the second step of a new copy: its caches are filled, and its state has not drifted.
    Where a second step fails, as on a state that needs detaching, the first is timed.
    """
    run.require_a_real_run("time=True")
    given, needs_guard = inputs.for_real(model, run.specs), _shares_dropout_state(tree)
    weights: dict[int, torch.UntypedStorage] = {}  # copied once, for all runs

    def last_of(*guards: bool) -> Times:
        """A step on one new copy for each flag, which says whether a guard watches it."""
        gc.collect(0)  # frees the last copy, since the sandbox pauses the collector
        copy = WholeCopy(weights)
        try:
            watch = Stopwatch(copy, model, tree, run, training)
            with (
                sandbox(),  # of its own, so that every run draws the same numbers
                torch.set_grad_enabled(run.with_grad),
                plain_control_flow(),
                classes_restored(copy.copier.modules),
            ):
                for is_guarded in guards:
                    with guarded(copy) if is_guarded or needs_guard else nullcontext():
                        times = watch.step(given)
        finally:
            copy.release()
        return times

    start, warm_up = perf_counter_ns(), [False]
    try:
        try:
            runs = [last_of(True, False)]  # a guard refuses what no copy can contain
        except Exception:
            last_of(True)
            runs, warm_up = [last_of(False)], []
        while not _is_enough(len(runs), perf_counter_ns() - start):
            runs.append(last_of(*warm_up, False))
    except Exception as error:
        raise VmapinfoError(
            f"a real run for time=True failed. {type(error).__name__}: {error}"
        ) from error
    forward = _medians([times.forward for times in runs])
    backward = [times.backward for times in runs if times.backward is not None]
    return Times(forward, _medians(backward) if backward else None, runs[0].elsewhere)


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
