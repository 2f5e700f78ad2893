"""The registry that integrations plug into: a function to which they add their own answers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Extensible(Generic[P, R]):
    """Decorates a function. A registered rule answers for it, or passes with None or False."""

    def __init__(self, default: Callable[P, R]) -> None:
        self.default = default
        self.rules: list[Callable[P, R | None]] = []

    def register(self, rule: Callable[P, R | None]) -> Callable[P, R | None]:
        self.rules.append(rule)
        return rule

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        for rule in self.rules:
            answer = rule(*args, **kwargs)
            if answer is not None and answer is not False:
                return answer
        return self.default(*args, **kwargs)
