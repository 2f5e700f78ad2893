"""Keeps a run from leaving any mark on the process."""

from __future__ import annotations

import random
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vmapinfo.compat.switches import eager, unoptimized_scripts
from vmapinfo.garbage import collection_paused

# torch's dispatch flags, tensordict's modes and the random generators are process-wide.
_LOCK = threading.RLock()
# Observing a call adds frames to each of up to 100 levels of nesting.
_EXTRA_FRAMES = 1500


@contextmanager
def sandbox() -> Iterator[None]:
    with _LOCK, collection_paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        numpy_random = sys.modules.get("numpy.random")
        numpy_state = numpy_random and numpy_random.get_state(legacy=False)
        cuda_state = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None
        torch_state, python_state = torch.get_rng_state(), random.getstate()
        dtype, frames = torch.get_default_dtype(), sys.getrecursionlimit()
        sys.setrecursionlimit(frames + _EXTRA_FRAMES)
        try:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                eager(),
                unoptimized_scripts(),
            ):
                yield
        finally:
            sys.setrecursionlimit(frames)
            torch.set_default_dtype(dtype)
            torch.set_rng_state(torch_state)
            random.setstate(python_state)
            if numpy_random:
                _restore_numpy(numpy_random, numpy_state)
            if cuda_state is not None:
                torch.cuda.set_rng_state_all(cuda_state)


def _restore_numpy(numpy_random: Any, state: Any) -> None:
    if "key" in state["state"]:  # NumPy reads a list several times faster than an array
        state["state"]["key"] = state["state"]["key"].tolist()
    numpy_random.set_state(state)
