"""A context manager whose clean-up Ctrl-C cannot cut short."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any


class _WatchedExit:
    """An ``__exit__`` that notices when it was not run to its end.

    Ctrl-C can land before the first line of any Python ``__exit__``, where no ``try`` helps. But a
    ``with`` statement takes its ``__exit__`` before it enters, and lets go of it however it ends.
    """

    def __get__(self, block: Restoring | None, kind: type[Restoring]) -> Callable[..., None]:
        if block is None:
            return kind.leave
        leave = partial(kind.leave, block)
        block.watch = weakref.ref(leave, lambda _: block.restore())
        return leave


class Restoring:
    """``__enter__`` adds a step to ``undo`` before each change that it makes.

    A step sets the state at entry, so it does no harm before its change, or a second time.
    """

    def __init__(self) -> None:
        self.undo: list[Callable[[], object]] = []
        self.watch: object = None

    def restore(self) -> None:
        while self.undo:
            try:
                self.undo[-1]()
            except Exception:  # the other steps are still taken, as after an interrupt
                self.undo.pop()
                raise
            self.undo.pop()
        self.watch = None

    def leave(self, _kind: object, _error: BaseException | None, _traceback: object) -> None:
        self.restore()

    if TYPE_CHECKING:

        def __exit__(self, *error: Any) -> None: ...

    else:
        __exit__ = _WatchedExit()
