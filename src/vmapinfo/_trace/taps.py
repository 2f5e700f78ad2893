"""Sends every call of a copy's layers through an observer. Hooks would miss a direct forward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import nn

from vmapinfo._compat.modules import CALL, class_method
from vmapinfo._trace.position import Position


def attach(modules: list[nn.Module], position: Position, observe: Callable[..., Any]) -> None:
    """``observe`` gets the module, what to run, whether that is the forward, and the arguments."""
    for module in modules:
        state = module.__dict__
        if type(state) is not _State:
            object.__setattr__(module, "__dict__", state := _State(state))
        state[CALL] = _CallImpl(observe, module, getattr(type(module), CALL).__get__(module), False)
        if not isinstance(module, torch.jit.ScriptModule):
            state["forward"] = _Forward(position, observe, module)


def detach(modules: list[nn.Module]) -> None:
    for module in modules:
        module.__dict__.pop(CALL, None)
        if type(forward := module.__dict__.pop("forward", None)) is _Forward and forward.own:
            module.__dict__["forward"] = forward.own


class _State(dict[str, Any]):
    """A module's ``__dict__``, whose taps attribute lookup finds, but nothing that lists it.

    A forward may copy its layers in any way, as MAML does. A tap in such a copy would run the layer
    that it was copied from. Without one, the copy's work counts for its caller.
    """

    __slots__ = ()

    def items(self) -> Any:
        return [(name, value) for name, value in dict.items(self) if not _is_hidden(value)]

    def keys(self) -> Any:
        return dict.fromkeys(self).keys()

    def values(self) -> Any:
        return [value for _, value in self.items()]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.items())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.copy().items())


def _is_hidden(value: Any) -> bool:
    """A forward that was set on the module goes into its copies, as it would without the tap."""
    return type(value) is _CallImpl or (type(value) is _Forward and not value.own)


class _CallImpl(partial[Any]):
    """Stands in for a module's ``_call_impl``."""


class _Forward:
    """Stands in for ``forward``, which some code calls directly or inspects."""

    def __init__(self, position: Position, observe: Callable[..., Any], module: nn.Module) -> None:
        self._position, self._observe = position, observe
        self._module, self.own = module, vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        # Looked up each time, because a lazy layer changes its class.
        return self.own or class_method(self._module, "forward")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if self.own:
            return deepcopy(self.own, memo)
        return class_method(memo.get(id(self._module), self._module), "forward")

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (call := self._position.enter_forward(self._module)) is None:
            return self._observe(self._module, self.__wrapped__, True, *args, **kwargs)
        if call.wiring:
            return call.wiring.run(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)
