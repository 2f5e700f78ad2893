"""Keeps the garbage collector from dominating the time of a summary."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Collecting among many short-lived objects ages them, and sets off full collections that
    take longer than the whole summary."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
