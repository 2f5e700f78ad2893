"""Keeps a run from leaving any mark on the process, and lists all that it changes meanwhile.

``sandbox`` holds for a whole call. It pauses the garbage collector, silences warnings, raises the
recursion limit, runs compiled code eagerly, keeps TorchScript from optimizing, replaces the
``dispatch`` of torch's control flow, and keeps a run from replaying CUDA graphs. Afterwards it also
puts back the random generators, and the settings of torch that the forward has changed.
``intercepting`` holds for one traced run.

A plan for a GPU registers kernels that only its own threads reach, as ``_compat/kernels`` explains.
It also changes the class of ``torch``, ``torch.cuda`` and ``torch.accelerator`` while it runs, so
that they answer those threads as on a GPU, as ``_trace/gpu/branches`` explains.
Only two others touch the process: an export turns off the argument checks of distributions and runs
an ensemble's vmap as a loop, and ``vmapinfo.torchinfo`` replaces torchinfo's own functions.
"""

from __future__ import annotations

import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.garbage import collection_paused
from vmapinfo._compat.dispatch import active_modes
from vmapinfo._compat.switches import (
    eager,
    is_inside_compile,
    is_inside_vmap,
    settings_restored,
    unoptimized_scripts,
)
from vmapinfo._isolate.control_flow import plain_dispatchers
from vmapinfo._isolate.generators import generators_restored
from vmapinfo._isolate.guard import Guard

# torch's dispatch flags, tensordict's modes and the random generators are process-wide.
_LOCK = threading.RLock()
# Observing a call adds frames to each of up to 100 levels of nesting.
_EXTRA_FRAMES = 1500
_DEPRECATIONS = (DeprecationWarning, FutureWarning)
# Functions that pass by the dispatcher, by their owner and name, each with its handler's name.
_INTERCEPTED: list[tuple[Any, str, str]] = [
    (Tensor, "data_ptr", "address"),
    (Tensor, "__reduce_ex__", "address"),
    *[(Tensor, name, "share") for name in ("numpy", "__dlpack__", "apply_", "map_", "map2_")],
    (Tensor, "__cuda_array_interface__", "share_on_cuda"),
    (torch.cuda.CUDAGraph, "replay", "replay_graph"),
    (Tensor, "tolist", "tolist"),
    (Tensor, "__repr__", "show"),
    (torch.nn.functional, "one_hot", "one_hot"),
    (threading.Thread, "start", "start_thread"),
    (ThreadPoolExecutor, "submit", "submit"),
    (torch.autocast, "__init__", "make_autocast"),
    (torch.autocast, "__enter__", "enter_autocast"),
    (torch.autocast, "__exit__", "exit_autocast"),
]


@contextmanager
def sandbox(restore_generators: bool = True) -> Iterator[None]:
    """Without ``restore_generators``, each part that may draw numbers has to restore them."""
    if is_inside_compile():
        raise InvalidInputError(
            "vmapinfo was called inside torch.compile. Call it outside the compiled function, or "
            "from a function decorated with torch.compiler.disable; the model may be a compiled one"
        )
    with _LOCK, collection_paused(), warnings.catch_warnings():
        _silence_warnings()
        frames = sys.getrecursionlimit()
        sys.setrecursionlimit(frames + _EXTRA_FRAMES)
        try:
            with (
                generators_restored() if restore_generators else nullcontext(),
                settings_restored(),
                torch.inference_mode(False),
                torch.no_grad(),
                eager(),
                unoptimized_scripts(),
                _patched([(op, "dispatch", plain) for op, plain in plain_dispatchers()]),
                _without_graph_replays(),
            ):
                yield
        finally:
            sys.setrecursionlimit(frames)


def _without_graph_replays() -> AbstractContextManager[None]:
    def refuse(*_: object) -> None:
        raise RuntimeError(
            "a CUDA graph would run on the model itself, and could change it. Pass the model as it "
            "was before the graph was captured"
        )

    graph = torch.cuda.CUDAGraph
    return _patched([(graph, "replay", _diverted(graph.replay, refuse, _is_guarded))])


def intercepting(handlers: object, is_in_run: Callable[[], bool]) -> AbstractContextManager[None]:
    """Sends the intercepted functions to ``handlers``, but only in the threads of the run."""
    return _patched(
        [
            (owner, name, _diverted(getattr(owner, name), getattr(handlers, handler), is_in_run))
            for owner, name, handler in _INTERCEPTED
        ]
    )


def _diverted(original: Any, handler: Callable[..., Any], applies: Callable[[], bool]) -> Any:
    """A function or property that, where this ``applies``, leaves its calls to ``handler``."""
    if isinstance(original, property):
        return property(_diverted(original.fget, handler, applies))

    def diverted(*args: Any, **kwargs: Any) -> Any:
        if applies():
            return handler(original, *args, **kwargs)
        return original(*args, **kwargs)

    return diverted


def _is_guarded() -> bool:
    return any(isinstance(mode, Guard) for mode in active_modes())


@contextmanager
def _patched(replacements: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Sets attributes for the time of the block. One that was inherited is inherited again."""
    before = [(owner, name, vars(owner).get(name)) for owner, name, _ in replacements]
    try:
        for owner, name, replacement in replacements:
            setattr(owner, name, replacement)
        yield
    finally:
        for owner, name, original in before:
            if original is not None:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


def _silence_warnings() -> None:
    """Filters for the deprecations of our own modules still hold, so that tests can see those."""
    filters: Any = warnings.filters
    kept = [
        (action, text, category, module, line)
        for action, text, category, module, line in filters
        if category in _DEPRECATIONS and module and "vmapinfo" in getattr(module, "pattern", "")
    ]
    warnings.simplefilter("ignore")
    filters[:0] = kept


def require_plain_call() -> None:
    """Refuses to run a model where its operators would belong to someone else's run."""
    if _is_guarded():
        raise InvalidInputError(
            "vmapinfo was called with inputs inside another summary, from the forward or a hook of "
            "the model in it. Move the call out; one summary has the figures of every layer"
        )
    if is_inside_vmap():
        raise InvalidInputError(
            "vmapinfo was called with inputs inside torch.vmap or another torch.func transform. "
            "Call it outside; for stacked weights, use summarize(template, x, params=weights)"
        )
