"""A point at which a library's integration extends vmapinfo.

Each hook is defined beside the code that asks it, or in ``_integrations/hooks`` where that code
lies above the integrations. What is always loaded is called plainly, and needs no hook.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Hook(Generic[P, R]):
    """Functions that answer one question. Each returns None or False where it does not apply."""

    def __init__(self, default: R) -> None:
        self.default = default
        self.functions: list[Callable[P, R | None]] = []

    def add(self, function: Callable[P, R | None]) -> None:
        self.functions.append(function)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Asks the function added last first, so that a library overrides one that it builds on."""
        for function in reversed(self.functions):
            answer = function(*args, **kwargs)
            if answer is not None and answer is not False:
                return answer
        return self.default
