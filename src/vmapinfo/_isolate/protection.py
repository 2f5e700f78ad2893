"""All that keeps a real run of a copy from the model, also where it passes by the operators."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.dispatch import below_all_modes
from vmapinfo._compat.tensors import is_dense
from vmapinfo._isolate.classes import classes_restored
from vmapinfo._isolate.guard import Guard
from vmapinfo._isolate.isolation import Isolation
from vmapinfo._isolate.sandbox import intercepting


@contextmanager
def protected(isolation: Isolation) -> Iterator[None]:
    """For each run of a copy that has no tracer. Must be called inside the sandbox."""
    with (
        classes_restored(isolation.copier.modules),
        closing(Guard(isolation)) as guard,
        intercepting(HostWrites(guard), guard.has_this_thread),
        guard,
    ):
        yield


class HostWrites:
    """Handles the intercepted functions through which a forward could write past its guard.

    Each gets the function that it stands in for, and then that one's arguments.
    """

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def share(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The forward is about to read a tensor's memory by itself, and may write to it."""
        if is_dense(tensor) and not (tensor.requires_grad and torch.is_grad_enabled()):
            with below_all_modes():
                tensor = self._writable(tensor)
        return original(tensor, *args, **kwargs)

    def _writable(self, tensor: Tensor) -> Tensor:
        self._guard.isolation.before_write(tensor)
        return self._guard.isolation.redirect(tensor)

    def share_on_cuda(self, original: Any, tensor: Tensor) -> Any:
        """CuPy's and Numba's way. Any other tensor refuses it."""
        return self.share(original, tensor) if tensor.is_cuda else original(tensor)

    def start_thread(self, original: Any, thread: threading.Thread) -> None:
        # A pool's worker outlives its task, so there the task joins the run, not the thread.
        if getattr(vars(thread).get("_target"), "__module__", "") != "concurrent.futures.thread":
            work, own = self._guard.joining(thread.run), vars(thread).get("run")

            def run() -> None:
                vars(thread).pop("run")
                vars(thread).update({"run": own} if own else {})
                work()

            vars(thread)["run"] = run
        original(thread)

    def submit(self, original: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, self._guard.joining(task), *args, **kwargs)
