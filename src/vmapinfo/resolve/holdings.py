"""Finds the modules and tensors that a module holds outside of its registered tables."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo.compat.containers import ATOMS, contents
from vmapinfo.compat.modules import MIRRORS, own_attributes, wrapped_child
from vmapinfo.compat.tensordicts import is_tensordict

_MAX_NESTING = 12
_LONG = 16


class Held(NamedTuple):
    """A module, tensor, TensorDict or container of these, and the way to it from its owner."""

    names: tuple[str, ...]
    value: Any
    parts: tuple[Held, ...] = ()

    def walk(self) -> Iterator[Held]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def leaves(self) -> dict[str, Any]:
        """What a container holds at any depth, by dotted name."""
        start = len(self.names)
        return {".".join(part.names[start:]): part.value for part in self.walk() if not part.parts}


def is_layer(value: object) -> bool:
    """A module other than TensorDictParams, which is a store."""
    return isinstance(value, nn.Module) and "_param_td" not in value.__dict__


def holdings(module: nn.Module, searched: set[int]) -> list[Held]:
    """``searched`` remembers long lists of layers, which every layer in them may point back to."""
    if isinstance(module, torch.jit.ScriptModule) or wrapped_child(module):
        return []
    state = own_attributes(module)
    entries = [
        (name, value)
        for name, value in state.items()
        if type(value) not in ATOMS and name not in MIRRORS and id(value) not in searched
    ]
    found = _search(entries, (), {id(module)}) if entries else []
    for item in found:
        if len(item.parts) > _LONG and all(is_layer(part.value) for part in item.parts):
            searched.add(id(item.value))
    return found


def _search(
    entries: Iterable[tuple[Any, Any]], names: tuple[str, ...], seen: set[int]
) -> list[Held]:
    found = []
    for key, value in entries:
        kind = type(value)
        if kind in ATOMS or (kind in (tuple, list) and ATOMS.issuperset(map(type, value))):
            continue
        here = (*names, str(key))
        if isinstance(value, (nn.Module, Tensor)) or is_tensordict(value):
            found.append(Held(here, value))
        elif id(value) not in seen and len(here) < _MAX_NESTING:
            seen.add(id(value))
            if isinstance(value, (FunctionType, MethodType, functools.partial)):
                found += _search(_captures(value), names, seen)
            elif parts := _search(contents(value) or (), here, seen):
                found.append(Held(here, value, tuple(parts)))
    return found


def _captures(function: Any) -> Iterator[tuple[str, Any]]:
    """What a callable carries with it, by variable name."""
    if isinstance(function, MethodType):
        yield "module", function.__self__
    elif isinstance(function, functools.partial):
        yield "module", function.func
        yield from (("module", argument) for argument in function.args)
        yield from function.keywords.items()
    else:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is still empty
                yield name, cell.cell_contents
        positional = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(positional, reversed(function.__defaults__ or ()), strict=False)
        for name in code.co_names:
            if isinstance(value := function.__globals__.get(name), nn.Module):
                yield name, value
