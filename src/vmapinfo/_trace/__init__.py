"""Runs a model's real forward on an isolated copy, as often as it takes to trust the result."""

from __future__ import annotations

from collections import deque

from torch import nn

from vmapinfo._compat.dispatch import CAN_SKIP
from vmapinfo._resolve import resolve
from vmapinfo._resolve.tree import Resolved
from vmapinfo._trace.gpu import Gpu
from vmapinfo._trace.inputs import Inputs
from vmapinfo._trace.result import Retry, Trace
from vmapinfo._trace.run import Attempt, run_once
from vmapinfo._trace.training import Training

__all__ = ["Trace", "trace"]


def trace(
    model: nn.Module,
    inputs: Inputs,
    compute: bool = False,
    training: Training | None = None,
    gpu: Gpu | None = None,
) -> Trace:
    """The model's tree, and a run that does not contradict it. Must be called inside the sandbox.

    Each guess at the inputs' dtypes is tried with skipping before any is tried for real. If all
    fail, the first guess's failure is returned.
    """

    def first_attempts(resolved: Resolved) -> deque[Attempt]:
        skips, with_grad = CAN_SKIP and not compute, training is not None
        guesses = inputs.guess_specs(resolved)
        return deque(Attempt(resolved, specs, skips, with_grad, gpu) for specs in guesses)

    pending = first_attempts(resolve(model))
    first_guess, failed = pending[0].specs, list[Trace]()
    while pending:
        attempt = pending.popleft()
        result = run_once(model, inputs, training, attempt)
        if result.retry is Retry.WRONG_TEMPLATE:
            pending = first_attempts(resolve(model, result.settled))
            first_guess, failed = pending[0].specs, []
        elif result.retry is Retry.NEEDS_GRAD:
            pending.appendleft(attempt._replace(with_grad=True))
        elif result.retry is Retry.NEEDS_AXES:
            pending.appendleft(attempt._replace(follows_all=True))
        elif result.retry is Retry.NEEDS_A_GPU and gpu:
            pending.appendleft(attempt._replace(gpu=gpu._replace(takes_its_branches=False)))
        elif result.retry is Retry.NEEDS_VALUES:
            pending.append(attempt._replace(skips=False, skipped=result))
        else:
            result = _with_skipped(result, attempt.skipped)
            if result.failure is None:
                return result
            failed.append(result)
    return next(result for result in failed if result.specs is first_guess)


def _with_skipped(real: Trace, skipped: Trace | None) -> Trace:
    """The outcome of a real run that had to follow a skipping one."""
    if skipped is None:
        return real
    if real.failure and any(slot.tensor.is_meta for slot in real.resolved.slots):
        return skipped  # on meta weights a real run gets no further, and says less
    return real._replace(fallback_reason=skipped.fallback_reason)
