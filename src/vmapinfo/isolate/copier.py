"""Copies a model's object graph, leaving to the caller what becomes of each tensor.

``copy.deepcopy`` cannot serve: TensorDict ignores its memo, and closures and bound methods in the
copy would still call the original.
"""

from __future__ import annotations

import argparse
import copy
import enum
import functools
import itertools
import random
import sys
import weakref
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from vmapinfo.compat.closures import CLOSURES, captured, uncompiled, used_globals
from vmapinfo.compat.containers import ATOMS, contents
from vmapinfo.compat.modules import MODULE_TABLES
from vmapinfo.compat.tensordicts import is_tensordict, tensordict_resets

T = TypeVar("T")

_MAPPINGS = (OrderedDict, defaultdict, Counter, dict)
_COLLECTIONS = (*_MAPPINGS, list, set, deque)
_PLAIN_STDLIB = (SimpleNamespace, argparse.Namespace, UserDict, UserList)
_SELF_CONTAINED = (random.Random, bytearray, itertools.count)
_LIBRARIES = frozenset({"torch", "tensordict", "torchrl", *sys.stdlib_module_names})


class Copier:
    """Objects are made empty and filled from a queue, so cycles and long chains need no care."""

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor], *, lasting: bool = False) -> None:
        """A ``lasting`` copy goes to the user. Its functions stay the user's own, with what they
        capture, unless they would call the original modules."""
        self.lasting = lasting
        self.copy_tensor = copy_tensor
        self.modules: list[nn.Module] = []
        self.original_modules: list[nn.Module] = []
        self._copies: dict[int, Any] = {}
        self._originals: list[Any] = []  # kept alive, so that their ids stay theirs
        self._unfilled: list[tuple[Callable[[Any, Any], None], Any, Any]] = []

    def copy(self, value: T) -> T:
        result: T = self._start(value)
        while self._unfilled:
            fill, original, duplicate = self._unfilled.pop()
            fill(original, duplicate)
        return result

    def copy_of(self, value: T) -> T | None:
        """The copy that was made of ``value``, if any."""
        return self._copies.get(id(value))

    def substitute(self, original: T, replacement: T) -> None:
        """Later copies hold ``replacement`` wherever they would hold a copy of ``original``."""
        self._copies[id(original)] = replacement
        self._originals.append(original)

    def _start(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        duplicate = self._copies.get(id(value))
        if duplicate is None:
            duplicate = self._make(value)
            self._copies[id(value)] = duplicate
            self._originals.append(value)
        return duplicate

    def _later(self, fill: Callable[[Any, Any], None], original: Any, duplicate: Any) -> Any:
        self._unfilled.append((fill, original, duplicate))
        return duplicate

    def _make(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind is tuple:
            return value if ATOMS.issuperset(map(type, value)) else tuple(map(self._start, value))
        if kind is dict or kind is list:
            return self._later(self._fill_collection, value, kind()) if value else kind()
        if issubclass(kind, Tensor):
            return self.copy_tensor(value)
        if issubclass(kind, nn.Module):
            return self._make_module(value)
        if issubclass(kind, _COLLECTIONS):
            return self._later(self._fill_collection, value, _empty_like(value))
        if issubclass(kind, tuple):
            with suppress(TypeError):  # torch's own result tuples have no constructor for this
                return tuple.__new__(kind, map(self._start, value))
            return value
        if kind in CLOSURES or kind is BuiltinMethodType:
            return self._make_callable(value)
        if kind is CellType:
            return self._later(self._fill_cell, value, CellType())
        if kind is weakref.ReferenceType:
            return value if (target := value()) is None else weakref.ref(self._start(target))
        if _is_plain_object(kind):
            with suppress(TypeError):  # it extends a class written in C
                new = (
                    SimpleNamespace.__new__ if issubclass(kind, SimpleNamespace) else object.__new__
                )
                return self._later(self._fill_object, value, new(kind))
        return _copy_foreign(value)

    def _make_module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):  # its state lives in C++
            with torch.enable_grad():
                duplicate = copy.deepcopy(module)
        else:
            duplicate = self._later(self._fill_module, module, object.__new__(type(module)))
        self.modules.append(duplicate)
        self.original_modules.append(module)
        return duplicate

    def _make_callable(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._make_function(value)
        if isinstance(value, MethodType):
            return MethodType(self._start(value.__func__), self._start(value.__self__))
        if isinstance(value, functools.partial):
            keywords = {name: self._start(item) for name, item in value.keywords.items()}
            duplicate = functools.partial(
                self._start(value.func), *self._start(value.args), **keywords
            )
            vars(duplicate).update(vars(value))
            return duplicate
        if isinstance(value.__self__, _COLLECTIONS) and not self.lasting:  # a list's append, say
            return getattr(self._start(value.__self__), value.__name__)
        return value

    def _make_function(self, function: FunctionType) -> Any:
        if (plain := uncompiled(function)) is not None:
            return self._start(plain)
        names = [] if self.lasting else _stateful_globals(function)
        matters = _reaches_module if self.lasting else lambda value: type(value) not in ATOMS
        copied = {name for name, value in captured(function) if matters(value)}
        if not self.lasting:  # the function may rebind any of these
            copied.update(function.__code__.co_freevars)
        if not (names or copied):
            return function
        scope = dict(function.__globals__) if names else function.__globals__
        enclosed = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        cells = tuple(self._start(cell) if name in copied else cell for name, cell in enclosed)
        duplicate = FunctionType(function.__code__, scope, function.__name__, None, cells or None)
        vars(duplicate).update(vars(function))

        def fill(original: FunctionType, duplicate: FunctionType) -> None:
            duplicate.__defaults__ = self._start(original.__defaults__)
            duplicate.__kwdefaults__ = self._start(original.__kwdefaults__)
            for name in names:
                scope[name] = self._start(scope[name])

        return self._later(fill, function, duplicate)

    def _fill_cell(self, cell: CellType, duplicate: CellType) -> None:
        with suppress(ValueError):  # the cell is still empty
            duplicate.cell_contents = self._start(cell.cell_contents)

    def _fill_collection(self, original: Any, duplicate: Any) -> None:
        start = self._start
        if type(original) is dict:
            for key, item in list(original.items()):
                duplicate[key if type(key) is str else self._key(key)] = start(item)
        elif isinstance(original, dict):
            base: Any = OrderedDict if isinstance(original, OrderedDict) else dict
            for key, item in list(base.items(original)):
                base.__setitem__(duplicate, self._key(key), start(item))
        elif isinstance(original, set):
            set.update(duplicate, map(self._key, original))
        else:
            base = list if isinstance(original, list) else deque
            base.extend(duplicate, [start(item) for item in base.__iter__(original)])
        if type(original) not in _COLLECTIONS:
            self._fill_object(original, duplicate)

    def _key(self, key: Any) -> Any:
        # Other keys may hash by their content, which an unfilled copy does not have yet.
        return self._start(key) if isinstance(key, (nn.Module, Tensor)) else key

    def _fill_module(self, module: Any, duplicate: Any) -> None:
        """Most of a module's state is its own tables, which need no remembering when empty."""
        state, start = duplicate.__dict__, self._start
        state.update(module.__dict__)
        if "_cache" in state or "_last_op" in state:
            state.update(tensordict_resets(module))
        tables = MODULE_TABLES
        for name, value in state.items():
            if (kind := type(value)) not in ATOMS:
                state[name] = kind() if name in tables and not value else start(value)
        self._fill_slots(module, duplicate)

    def _fill_object(self, original: Any, duplicate: Any) -> None:
        kind: Any = type(original)
        if kind.__dictoffset__:
            state = dict(object.__getattribute__(original, "__dict__"))
            if "_cache" in state or "_last_op" in state:
                state.update(tensordict_resets(original))
            start = self._start
            object.__getattribute__(duplicate, "__dict__").update(
                {name: v if type(v) in ATOMS else start(v) for name, v in state.items()}
            )
        self._fill_slots(original, duplicate)

    def _fill_slots(self, original: Any, duplicate: Any) -> None:
        kind: Any = type(original)
        for member in _slots(kind):
            with suppress(AttributeError):  # the slot is not set
                member.__set__(duplicate, self._start(member.__get__(original)))


def _empty_like(value: Any) -> Any:
    kind = type(value)
    base: Any = next(base for base in _COLLECTIONS if issubclass(kind, base))
    duplicate = base.__new__(kind)
    if base is defaultdict:
        duplicate.default_factory = value.default_factory
    elif base is deque:
        deque.__init__(duplicate, (), value.maxlen)
    return duplicate


@functools.lru_cache(maxsize=1024)
def _slots(kind: Any) -> tuple[MemberDescriptorType, ...]:
    slotted = [vars(cls) for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return tuple(m for cls in slotted for m in cls.values() if isinstance(m, MemberDescriptorType))


@functools.lru_cache(maxsize=1024)
def _is_plain_object(kind: type) -> bool:
    """False for singletons, and for handles on resources that a copy would close or split."""
    if issubclass(kind, _PLAIN_STDLIB):
        return True
    if issubclass(kind, (type, enum.Enum, ModuleType)) or hasattr(kind, "__del__"):
        return False
    module = str(kind.__module__)
    is_stdlib = module.partition(".")[0] in sys.stdlib_module_names
    return not (is_stdlib or module.startswith(("torch._", "numpy")))


def _copy_foreign(value: Any) -> Any:
    """Copies the state of arrays and random generators. Anything else is shared."""
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).set_state(value.get_state())
    if isinstance(value, _SELF_CONTAINED) and not isinstance(value, random.SystemRandom):
        return copy.copy(value)
    numpy = sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray:
        return value.copy(order="K")
    if str(type(value).__module__).startswith("numpy.random"):
        return copy.deepcopy(value)
    return value


def _reaches_module(value: Any, depth: int = 6) -> bool:
    if isinstance(value, (nn.Module, nn.Parameter)):
        return True
    parts = captured(value) if isinstance(value, CLOSURES) else contents(value) or ()
    return depth > 0 and any(_reaches_module(part, depth - 1) for _, part in parts)


def _stateful_globals(function: FunctionType) -> list[str]:
    """Globals through which a user's lambda or hook would reach the original, or keep records."""
    if str(function.__globals__.get("__name__")).partition(".")[0] in _LIBRARIES:
        return []
    return [
        name
        for name, value in used_globals(function).items()
        if isinstance(value, (nn.Module, Tensor, *_COLLECTIONS)) or is_tensordict(value)
    ]
