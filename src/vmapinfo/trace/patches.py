"""Sees what passes by the operators: reads of a tensor's memory, and work handed to threads.

For the time of a run, these functions are wrapped for the whole process. In threads that are no
part of the run, the wrappers only pass the call on.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vmapinfo.trace.reads import Reads
from vmapinfo.trace.tracer import Tracer

_EXPORTS = ("numpy", "__dlpack__", "apply_", "map_", "map2_")
_MISSING = object()


@contextmanager
def watching(tracer: Tracer) -> Iterator[None]:
    reads = Reads(tracer)
    handlers: list[tuple[Any, str, Callable[..., Any]]] = [
        *[(Tensor, name, reads.export) for name in _EXPORTS],
        (Tensor, "data_ptr", reads.address),
        (Tensor, "__reduce_ex__", reads.address),
        (Tensor, "tolist", reads.read),
        (Tensor, "__repr__", reads.show),
        (torch.nn.functional, "one_hot", reads.one_hot),
        (threading.Thread, "start", partial(_start, tracer)),
    ]
    if pools := sys.modules.get("concurrent.futures.thread"):
        handlers.append((pools.ThreadPoolExecutor, "submit", partial(_submit, tracer)))
    undo = []
    try:
        for owner, name, handler in handlers:
            undo.append((owner, name, vars(owner).get(name, _MISSING)))
            setattr(owner, name, _wrapper(getattr(owner, name), handler, tracer.recorder.stacks))
        yield
    finally:
        for owner, name, original in undo:
            if original is not _MISSING:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


def _wrapper(original: Any, handler: Callable[..., Any], threads: Any) -> Callable[..., Any]:
    def watched(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() in threads:
            return handler(original, *args, **kwargs)
        return original(*args, **kwargs)

    return watched


def _start(tracer: Tracer, start: Any, thread: threading.Thread) -> None:
    # A pool's worker outlives its task, so there the task joins the run, not the thread.
    if getattr(thread._target, "__module__", "") != "concurrent.futures.thread":  # type: ignore[attr-defined]
        work, own = tracer.joining(thread.run), vars(thread).get("run")

        def run() -> None:
            vars(thread).pop("run")
            vars(thread).update({"run": own} if own else {})
            work()

        vars(thread)["run"] = run
    start(thread)


def _submit(tracer: Tracer, submit: Any, pool: Any, task: Any, /, *args: Any, **kwargs: Any) -> Any:
    return submit(pool, tracer.joining(task), *args, **kwargs)
