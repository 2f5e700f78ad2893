"""Makes one function of the kinds of logger that ``watch`` takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Log = Callable[[dict[str, float], int], object]


def as_function(log: Any) -> Log:
    """Loggers are known by their methods, so that none of their libraries is imported."""
    # TorchRL's loggers, and then TensorBoard's writer.
    for name in ("log_scalar", "add_scalar"):
        if callable(write := getattr(log, name, None)):
            return lambda scalars, step: [write(key, value, step) for key, value in scalars.items()]
    if not callable(log):
        raise TypeError(
            "log must be a function of (scalars, step), a TorchRL logger or a TensorBoard writer, "
            f"not {type(log).__name__}"
        )
    function: Log = log
    return function
