"""Sends every call of a copy's layers through an observer. Hooks would miss a direct forward."""

from __future__ import annotations

from collections.abc import Callable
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
        state[CALL] = _CallImpl(observe, module, getattr(type(module), CALL).__get__(module), False)
        if not isinstance(module, torch.jit.ScriptModule):
            state["forward"] = _Forward(position, observe, module)


def detach(modules: list[nn.Module]) -> None:
    for module in modules:
        module.__dict__.pop(CALL, None)
        if type(forward := module.__dict__.pop("forward", None)) is _Forward and forward._own:
            module.__dict__["forward"] = forward._own


class _CallImpl(partial[Any]):
    """Stands in for a module's ``_call_impl``. Its first argument is the module."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _plain(CALL, self.args[0], memo)


def _plain(method: str, module: nn.Module, memo: dict[int, Any]) -> Any:
    """A forward may copy its own layers, as MAML does. Those copies are not recorded."""
    return class_method(memo.get(id(module), module), method)


class _Forward:
    """Stands in for ``forward``, which some code calls directly or inspects."""

    def __init__(self, position: Position, observe: Callable[..., Any], module: nn.Module) -> None:
        self._position, self._observe = position, observe
        self._module, self._own = module, vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        # Looked up each time, because a lazy layer changes its class.
        return self._own or class_method(self._module, "forward")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self._own, memo) if self._own else _plain("forward", self._module, memo)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._position.enter_forward(self._module):
            return self.__wrapped__(*args, **kwargs)
        return self._observe(self._module, self.__wrapped__, True, *args, **kwargs)
