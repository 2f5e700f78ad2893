"""Makes any logger a function of ``(scalars, step)``, without importing its library."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

Log = Callable[[dict[str, float], int], object]

_AXIS = "optimizer_step"


def as_function(log: Any) -> Log:
    if _uses_wandbs_step(log):
        return _WandbRows(log.experiment)
    # TorchRL's loggers, and then TensorBoard's writer.
    for name in ("log_scalar", "add_scalar"):
        if callable(write := getattr(log, name, None)):
            return partial(write_each, write, [log])
    if not callable(log):
        raise TypeError(
            "log must be a function of (scalars, step), a TorchRL logger or a TensorBoard writer, "
            f"not {type(log).__name__}"
        )
    function: Log = log
    return function


def write_each(
    write: Callable[[str, float, int], object],
    loggers: Iterable[Any],
    scalars: dict[str, float],
    step: int,
) -> None:
    """Writes key by key, and closes each file that one of TorchRL's CSV loggers opens for that.

    They keep a file open for each key, and a process may have about a thousand. They open it
    again, to append, when it is not in their table.
    """
    writers = (getattr(log, "__dict__", {}).get("experiment", log) for log in loggers)
    tables = [writer.files for writer in writers if _is_a(writer, "CSVExperiment")]
    for key, value in scalars.items():
        sizes = list(map(len, tables))
        write(key, value, step)
        for files, size in zip(tables, sizes, strict=True):
            while len(files) > size:
                files.popitem()[1].close()


def _is_a(value: Any, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def _uses_wandbs_step(log: Any) -> bool:
    """True of TorchRL 0.10 and 0.11's WandbLogger. The others give each key an axis of its own."""
    if not _is_a(log, "WandbLogger"):
        return False
    options = inspect.signature(log.log_scalar).parameters if hasattr(log, "log_scalar") else {}
    return "commit" in options and "override_global_step" not in options


class _WandbRows:
    """Logs to a wandb run, which has one step for all keys, and drops what is logged below it.

    Once the user has moved that step, it is theirs: the scalars join the row that is open.
    """

    def __init__(self, run: Any) -> None:
        self._run = run
        self._own_step = 0
        self._keys: set[str] = set()

    def __call__(self, scalars: dict[str, float], step: int) -> None:
        for key in scalars.keys() - self._keys:
            self._run.define_metric(key, step_metric=_AXIS)
        self._keys.update(scalars)
        row = None
        # A run that several processes share has no step.
        if self._run.settings.mode != "shared" and self._run.step == self._own_step:
            row = self._own_step = max(step, self._own_step)
        self._run.log({**scalars, _AXIS: step}, step=row, commit=False)
