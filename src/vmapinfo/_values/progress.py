"""A progress bar for long work, where standard error is a terminal."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

from vmapinfo._base.words import printable

Advance = Callable[[float], None]

_WORTH_A_BAR = 2**24  # bytes
_PATIENCE = 1.0  # seconds


def ignore(amount: float) -> None:
    """The ``Advance`` of work that nobody follows."""


def scaled(advance: Advance, factor: float) -> Advance:
    """For a part of the work that counts in other units."""
    return lambda amount: advance(amount * factor)


@contextmanager
def progress(what: str, total: int) -> Iterator[Advance]:
    """Gives a function to call with each amount that has been done, such as bytes read.

    The bar appears after a second, or at once for many bytes.
    """
    if not (sys.stderr and sys.stderr.isatty()):
        yield ignore
        return
    due = monotonic() + (_PATIENCE if total < _WORTH_A_BAR else 0)
    done, show = 0.0, None

    def advance(amount: float) -> None:
        nonlocal done, due, show
        done += amount
        if monotonic() >= due:
            show = show or stack.enter_context(_bar(what, total))
            show(done)
            due = monotonic() + _PATIENCE / 10

    with ExitStack() as stack:
        yield advance
        if show:
            show(total)


@contextmanager
def _bar(what: str, total: int) -> Iterator[Callable[[float], None]]:
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(printable(what), total=total)
        yield lambda done: bar.update(task, completed=done, refresh=True)
