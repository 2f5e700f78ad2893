"""A stand-in for a module, whose forward is a method of it, or of an object that holds it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from types import MethodType
from typing import Any

from torch import nn

from vmapinfo._base.pickles import public
from vmapinfo._compat.modules import CALL, COMPILED_CALL

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_CALLING = ("forward", CALL, *_HOOKS)  # the attributes that decide what ``module(x)`` does


@public
class MethodForward:
    """The forward of a stand-in. It keeps the module's own forward and hooks out of the way, since
    calling a method sets off neither, and puts them back for the method's ``self(x)``."""

    def __init__(self, module: nn.Module, function: Any, owner: object = None) -> None:
        self.module, self.function = module, function
        if owner is not None:
            self.method_owner = owner
        self._parked = {"forward": self, **{name: OrderedDict[int, Any]() for name in _HOOKS}}
        self.swap()

    @cached_property
    def method_owner(self) -> object:
        """The method's ``self``."""
        return self.module

    @property
    def __wrapped__(self) -> MethodType:  # for inspect.signature
        return MethodType(self.function, self.method_owner)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.swap()
        try:
            return self.function(self.method_owner, *args, **kwargs)
        finally:
            self.swap()

    def swap(self) -> None:
        state = vars(self.module)
        taken = {name: state.pop(name) for name in _CALLING if name in state}
        state.update(self._parked)
        self._parked = taken


def stand_in_for(module: nn.Module, function: Any, owner: object = None) -> nn.Module:
    """It has the module's class, and shares its layers and weights. The module is not changed."""
    stand_in = object.__new__(type(module))
    vars(stand_in).update(vars(module))
    vars(stand_in).pop(COMPILED_CALL, None)
    MethodForward(stand_in, function, owner)
    return stand_in


def method_of(module: nn.Module) -> MethodForward | None:
    forward = vars(module).get("forward")
    return forward if isinstance(forward, MethodForward) else None


def is_same_module(a: nn.Module, b: nn.Module | None) -> bool:
    """Whether they are one module, or one stands in for the other."""
    return b is not None and a._modules is b._modules


@contextmanager
def with_own_forward(module: nn.Module) -> Iterator[None]:
    """Lets a stand-in's own forward and hooks be edited."""
    if method := method_of(module):
        method.swap()
    try:
        yield
    finally:
        if method:
            method.swap()
