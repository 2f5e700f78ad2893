"""Measures each layer's time, in real runs of a copy that no tracer slows down."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain
from statistics import median
from time import perf_counter_ns

import torch
from torch import nn

from vmapinfo._api.stopwatch import Stopwatch, Times
from vmapinfo._base.errors import VmapinfoError
from vmapinfo._base.words import listed
from vmapinfo._isolate.classes import classes_restored
from vmapinfo._isolate.control_flow import is_always_plain
from vmapinfo._isolate.generators import generators_restored
from vmapinfo._isolate.isolation import WholeCopy
from vmapinfo._isolate.protection import protected
from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._resolve.tree import Resolved
from vmapinfo._summary.layer import Note
from vmapinfo._trace import Trace
from vmapinfo._trace.inputs import Inputs
from vmapinfo._trace.training import Training

_MOST_RUNS, _USUAL_RUNS = 31, 5
_QUICK, _PATIENCE = 2 * 10**8, 5 * 10**9  # nanoseconds, after which fewer runs are enough


def measure_times(
    model: nn.Module, inputs: Inputs, tree: Resolved, run: Trace, training: Training | None
) -> tuple[Times, list[Note]]:
    """The median of several runs. Must be called inside the sandbox.

    Each is the second step of a new copy: its caches are filled, and its state has not drifted.
    Where a second step fails, as on a state that needs detaching, the first is timed.
    """
    run.require_a_real_run("time=True")
    given, needs_guard = inputs.for_real(model, run.specs), _shares_dropout_state(tree)

    def timed_run(steps: int, guards_the_first: bool = False) -> Times:
        gc.collect(0)  # frees the last copy, since the sandbox pauses the collector
        copy = WholeCopy()
        try:
            # Bulky data is copied when it is first used, which must not be in the timed step.
            duplicate = copy.copy_model(model, tree.modules_and_weights() if steps > 1 else None)
            watch = Stopwatch(copy, duplicate, tree, run, training)
            with (
                sandbox(restore_generators=False),  # of its own, since a step may fail
                torch.set_grad_enabled(run.with_grad),
                classes_restored(copy.copier.modules),
            ):
                is_always_plain.set(True)
                for step in range(steps):
                    is_guarded = needs_guard or (guards_the_first and step == 0)
                    with generators_restored(), protected(copy) if is_guarded else nullcontext():
                        times = watch.step(given)
        finally:
            copy.release()
        return times

    start, steps, runs, doubts = perf_counter_ns(), 2, [], []
    try:
        try:  # a guard refuses what no copy can contain, such as a CUDA graph
            runs.append(timed_run(steps, guards_the_first=True))
        except Exception as error:
            timed_run(steps := 1, guards_the_first=True)
            doubts.append(f"a second step raises {type(error).__name__}, so the first is timed.")
        while not _is_enough(len(runs), perf_counter_ns() - start):
            runs.append(timed_run(steps))
    except Exception as error:
        raise VmapinfoError(
            f"a real run for time=True failed. {type(error).__name__}: {error}"
        ) from error
    backward = [times.backward for times in runs if times.backward is not None]
    times = runs[0]._replace(
        forward=_medians([times.forward for times in runs]),
        backward=_medians(backward) if backward else None,
    )
    return times, [Note("timing", "", doubt) for doubt in (*doubts, *_doubts_about(times))]


def _doubts_about(times: Times) -> Iterator[str]:
    if times.elsewhere:
        layers = listed(times.elsewhere, 3)
        yield f"{layers} ran in another thread, so that time counts for the layers around."
    if times.unlike_the_trace:
        layers = listed(times.unlike_the_trace, 3)
        yield f"{layers} ran in the step that is counted or in the one that is timed, not in both."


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
