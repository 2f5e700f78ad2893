"""Keeps the garbage collector from dominating the time of a summary."""

from __future__ import annotations

import gc
from contextlib import ContextDecorator

from vmapinfo._base.restoring import Restoring


class collection_paused(Restoring, ContextDecorator):
    """Collecting among many short-lived objects ages them, and sets off full collections that
    take longer than the whole summary."""

    def __enter__(self) -> None:
        if gc.isenabled():
            self.undo.append(gc.enable)
            gc.disable()

    def _recreate_cm(self) -> collection_paused:  # each call of a decorated function has its own
        return collection_paused()
