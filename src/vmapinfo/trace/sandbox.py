"""Keeps a run from leaving any mark on the process."""

from __future__ import annotations

import gc
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from vmapinfo import internals

# torch's dispatch flags, tensordict's modes and the random generators are process-wide.
_LOCK = threading.RLock()
# Observing a call adds frames to each of up to 100 levels of nesting.
_EXTRA_FRAMES = 1500


@contextmanager
def sandbox() -> Iterator[None]:
    with _LOCK, ExitStack() as undo:
        # The copy is many short-lived objects. Collecting while they live would age them, and
        # set off full collections that take longer than the whole summary.
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(random.setstate, random.getstate())
        if numpy_random := sys.modules.get("numpy.random"):
            undo.callback(numpy_random.set_state, numpy_random.get_state())
        if torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        undo.callback(sys.setrecursionlimit, sys.getrecursionlimit())
        sys.setrecursionlimit(sys.getrecursionlimit() + _EXTRA_FRAMES)
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.no_grad())
        undo.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        undo.enter_context(internals.eager())
        yield
