"""Keeps a run from leaving any mark on the process, and lists all that it changes meanwhile.

``sandbox`` holds for a whole call. It pauses the garbage collector, silences warnings, raises the
recursion limit, runs compiled code eagerly, keeps TorchScript from optimizing, replaces the
``dispatch`` of torch's control flow, and keeps a run from replaying CUDA graphs. Afterwards it also
puts back the random generators, and the settings of torch that the forward has changed.
``intercepting`` holds for one run. Ctrl-C can cut any clean-up inside the sandbox short, so
the sandbox relies on none: it ends by comparing the process with what it was at entry.

A plan for a GPU registers kernels that only its own threads reach, as ``_compat/kernels`` explains.
It also changes the class of ``torch``, ``torch.cuda`` and ``torch.accelerator`` while it runs, so
that they answer those threads as on a GPU, as ``_trace/gpu/branches`` explains.
Only two others touch the process: an export turns off the argument checks of distributions and runs
an ensemble's vmap as a loop, and ``vmapinfo.torchinfo`` replaces torchinfo's own functions.
"""

from __future__ import annotations

import gc
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.restoring import Restoring
from vmapinfo._compat.dispatch import active_modes
from vmapinfo._compat.switches import (
    eager,
    is_inside_compile,
    is_inside_vmap,
    outside_inference_mode,
    settings_now,
    stop_optimizing_scripts,
)
from vmapinfo._isolate.control_flow import is_always_plain, plain_dispatchers
from vmapinfo._isolate.generators import generators_restored
from vmapinfo._isolate.guard import Guard

# torch's dispatch flags, tensordict's modes and the random generators are process-wide.
_LOCK: Any = threading.RLock()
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


class sandbox(Restoring):
    """Without ``restore_generators``, each part that may draw numbers has to restore them."""

    def __init__(self, restore_generators: bool = True) -> None:
        if is_inside_compile():
            raise InvalidInputError(
                "vmapinfo was called inside torch.compile. Call it outside the compiled function, "
                "or from a function decorated with torch.compiler.disable; the model may be a "
                "compiled one"
            )
        super().__init__()
        self._restores_generators = restore_generators
        self._has_lost_interrupt = False
        self._callers_error = sys.exc_info()[1]  # we may be called from an except block

    def __enter__(self) -> None:
        undo = self.undo.append
        if not _LOCK._is_owned():
            undo(lambda: _LOCK._is_owned() and _LOCK.release())
            _LOCK.acquire()
        undo(gc.enable if gc.isenabled() else gc.disable)
        gc.disable()
        undo(partial(sys.setrecursionlimit, frames := sys.getrecursionlimit()))
        sys.setrecursionlimit(frames + _EXTRA_FRAMES)
        if self._restores_generators:
            undo((generators := generators_restored()).restore)
            generators.__enter__()
        undo(partial((grad_mode := outside_inference_mode()).__exit__, None, None, None))
        restore_settings = settings_now()
        grad_mode.__enter__()
        undo(restore_settings)
        torch.set_grad_enabled(False)
        stop_optimizing_scripts()
        undo((compiled_code := eager()).stop)
        compiled_code.start()
        undo(partial(is_always_plain.set, is_always_plain.get()))
        for module in (torch, torch.cuda, torch.accelerator):  # whose class a plan changes
            undo(partial(setattr, module, "__class__", type(module)))
        graph = torch.cuda.CUDAGraph
        patches = [
            *[(op, "dispatch", plain) for op, plain in plain_dispatchers()],
            (graph, "replay", _diverted(graph.replay, _refuse_replay, _is_guarded)),
            (sys, "unraisablehook", partial(self._keep_interrupt, sys.unraisablehook)),
            (warnings, "filters", list(warnings.filters)),
            (warnings, "showwarning", warnings.showwarning),
        ]
        undo(_attributes_now([*patches, *_INTERCEPTED]))
        for owner, name, replacement in patches:
            setattr(owner, name, replacement)
        _silence_warnings()

    def _keep_interrupt(self, report: Callable[[Any], object], unraisable: Any) -> None:
        """Python drops an interrupt that lands in a finalizer, as when a tensor is freed."""
        if unraisable.exc_type is KeyboardInterrupt:
            self._has_lost_interrupt = True
        else:
            report(unraisable)

    def leave(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        errors = []
        while error is not None and error is not self._callers_error:
            errors.append(error)
            error = error.__context__
        # An interrupt may have made some clean-up fail with another error.
        is_interrupted = KeyboardInterrupt in map(type, errors)
        if is_interrupted:
            _finish_abandoned_blocks(errors)
        self.restore()
        if self._has_lost_interrupt or (is_interrupted and isinstance(errors[0], Exception)):
            raise KeyboardInterrupt


def _finish_abandoned_blocks(errors: list[BaseException]) -> None:
    """A context manager that missed its exit takes it when it is freed, which must not be later."""
    for error in errors:
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            len(frame.f_locals)  # drops the copy of the variables that a debugger has left
    gc.collect(1)  # the collector is paused, so nothing that the block has made is older


def _refuse_replay(*_: object) -> None:
    raise RuntimeError(
        "a CUDA graph would run on the model itself, and could change it. Pass the model as it "
        "was before the graph was captured"
    )


def intercepting(handlers: object, is_in_run: Callable[[], bool]) -> AbstractContextManager[None]:
    """In the threads of the run, sends each intercepted function to its handler, if it has one."""
    return _patched(
        [
            (owner, name, _diverted(getattr(owner, name), getattr(handlers, handler), is_in_run))
            for owner, name, handler in _INTERCEPTED
            if hasattr(handlers, handler)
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
    restore = _attributes_now(replacements)
    try:
        for owner, name, replacement in replacements:
            setattr(owner, name, replacement)
        yield
    finally:
        restore()


def _attributes_now(places: Iterable[tuple[Any, str, Any]]) -> Callable[[], None]:
    """A function that puts these attributes back. One that was inherited is inherited again."""
    before = [(owner, name, vars(owner).get(name)) for owner, name, _ in places]

    def restore() -> None:
        for owner, name, original in before:
            if vars(owner).get(name) is original:
                continue
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

    return restore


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
