"""What the copier needs to know about each kind of object."""

from __future__ import annotations

import argparse
import copy
import enum
import functools
import itertools
import random
import sys
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.compat.closures import CLOSURES, captured, used_globals
from vmapinfo.compat.containers import ATOMS, contents
from vmapinfo.compat.tensordicts import is_tensordict

_MAPPINGS = (OrderedDict, defaultdict, Counter, dict)
COLLECTIONS = (*_MAPPINGS, list, set, deque)
# The symbolic sizes in an exported graph, which are compared by identity and never change.
_SYMBOLIC = ("sympy", "torch.utils._sympy", "torch.fx.experimental")
_PLAIN_STDLIB = (SimpleNamespace, argparse.Namespace, UserDict, UserList)
_SELF_CONTAINED = (random.Random, bytearray, itertools.count)
_LIBRARIES = frozenset({"torch", "tensordict", "torchrl", *sys.stdlib_module_names})


def empty_like(value: Any) -> Any:
    kind = type(value)
    base: Any = kind if kind in COLLECTIONS else next(b for b in kind.__mro__ if b in COLLECTIONS)
    duplicate = base.__new__(kind)
    if base is defaultdict:
        duplicate.default_factory = value.default_factory
    elif base is deque:
        deque.__init__(duplicate, (), value.maxlen)
    return duplicate


@functools.lru_cache(maxsize=1024)
def slots_of(kind: Any) -> tuple[MemberDescriptorType, ...]:
    slotted = [vars(cls) for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return tuple(m for cls in slotted for m in cls.values() if isinstance(m, MemberDescriptorType))


def is_plain_object(kind: type) -> bool:
    """False for singletons, and for handles on resources that a copy would close or split."""
    if issubclass(kind, _PLAIN_STDLIB):
        return True
    if issubclass(kind, (type, enum.Enum, ModuleType)) or hasattr(kind, "__del__"):
        return False
    module = str(kind.__module__)
    is_stdlib = module.partition(".")[0] in sys.stdlib_module_names
    return not (is_stdlib or module.startswith(("torch._", "numpy", *_SYMBOLIC)))


def own_copy_for(kind: type) -> Callable[[Any], Any] | None:
    """How to copy an array or a random generator. Any other foreign object is shared."""
    if issubclass(kind, torch.Generator):
        return lambda value: torch.Generator(value.device).set_state(value.get_state())
    if issubclass(kind, _SELF_CONTAINED) and not issubclass(kind, random.SystemRandom):
        return copy.copy
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return lambda value: value.copy(order="K")
    return copy.deepcopy if str(kind.__module__).startswith("numpy.random") else None


def may_change(value: Any) -> bool:
    return type(value) not in ATOMS


def reaches_module(value: Any, depth: int = 6) -> bool:
    if isinstance(value, (nn.Module, nn.Parameter)):
        return True
    parts = captured(value) if isinstance(value, CLOSURES) else contents(value) or ()
    return depth > 0 and any(reaches_module(part, depth - 1) for _, part in parts)


def stateful_globals(function: FunctionType) -> list[str]:
    """Globals through which a user's lambda or hook would reach the original, or keep records."""
    if str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES:
        return []
    return [
        name
        for name, value in used_globals(function).items()
        if isinstance(value, (nn.Module, Tensor, *COLLECTIONS)) or is_tensordict(value)
    ]
