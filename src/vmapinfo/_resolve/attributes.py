"""Finds the modules and tensors that a module holds outside of its registered tables.

Data that a model merely keeps, such as a replay list, is passed over. Every entry must still be
looked at, since one may be a layer; ``_is_data`` does that in loops that run in C.

An object that leads back to the model, such as its trainer, is no part of it.
"""

from __future__ import annotations

import enum
import gc
import sys
from argparse import Namespace
from collections import UserDict, UserList, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, compress, islice, repeat
from operator import attrgetter, is_
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from vmapinfo._compat.containers import (
    ATOMS,
    CLOSURES,
    attributes_of,
    captured,
    contents,
    used_globals,
)
from vmapinfo._compat.methods import is_same_module
from vmapinfo._compat.modules import RNN_WEIGHT_LISTS, is_layer, registered_modules, wrapped_child
from vmapinfo._compat.tensordicts import is_tensordict, tensordict_leaves
from vmapinfo._resolve.tree import is_trained_kind

MAX_NESTING = 12
# Attributes that only cache weights kept elsewhere, and so are not searched. Integrations add to
# these, which are a TorchRL loss's views of its stores, and the object that a stand-in stands for.
CACHE_ATTRIBUTES = {"_cache", "_param_maps", "method_owner"}
# Fewer entries are never taken for data: they may be a store of frozen weights.
_MANY = 2000
_FEW = 16  # up to this many are quicker to look at one by one
_ROOM = 100_000  # how many values in objects one search looks at one by one
_OPAQUE = frozenset({"torch", "numpy", "sympy", *sys.stdlib_module_names})
_HOLDERS = (SimpleNamespace, Namespace, UserDict, UserList, set, frozenset)


class Attribute(NamedTuple):
    """A module, tensor, TensorDict or holder of these, that a module keeps unregistered.

    ``names`` lead to it from that module, and ``parts`` are a container's entries.
    """

    names: tuple[str, ...]
    value: Any
    parts: tuple[Attribute, ...] = ()
    left_out: tuple[Attribute, ...] = ()  # the entries of an object that leads back to the model
    is_unsearched: bool = False  # it is too large or too deep

    def walk(self) -> Iterator[Attribute]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def leaves(self) -> dict[str, Any]:
        """What a container holds at any depth, by dotted name."""
        start = len(self.names)
        return {".".join(part.names[start:]): part.value for part in self.walk() if not part.parts}


def all_parts(attributes: list[Attribute]) -> Iterator[Attribute]:
    return (part for top in attributes for part in top.walk())


def search_attributes(
    module: nn.Module,
    entries: list[tuple[str, Any]],
    searched: set[int],
    root: nn.Module | None = None,
) -> list[Attribute]:
    """The modules, tensors and TensorDicts in ``entries``, which are attributes of ``module``.

    ``searched`` remembers what many layers may point to: objects, and long lists of layers.
    """
    if isinstance(module, ScriptModule) or wrapped_child(module):
        return []
    entries = [
        (name, value)
        for name, value in entries
        if not (name in CACHE_ATTRIBUTES or name in RNN_WEIGHT_LISTS or id(value) in searched)
    ]
    found = Search(searched, (module, root)).entries(entries, ())
    for item in found:
        if len(item.parts) > _FEW and all(is_layer(part.value) for part in item.parts):
            searched.add(id(item.value))
    return found


class Search:
    """Looks at each holder once. Objects that lead to one of ``owners`` are left out.

    An object is not followed into those whose ids are ``apart``.
    """

    def __init__(
        self,
        searched: set[int],
        owners: tuple[nn.Module | None, ...] = (),
        apart: Collection[int] = (),
    ) -> None:
        self._searched, self._owners, self._apart = searched, owners, apart
        self._seen: set[int] = set()
        self._room = _ROOM
        self._data: set[int] = set()  # objects that lead to no layer
        self._in_vain = 0  # how many objects ``_is_data`` has gone through before it gave up

    def entries(
        self, entries: Iterable[tuple[Any, Any]], names: tuple[str, ...]
    ) -> list[Attribute]:
        found = []
        for key, value in entries:
            if _is_plain(value):
                continue
            here = (*names, str(key))
            if _is_leaf(value):
                found.append(Attribute(here, value))
            elif id(value) not in self._seen:
                self._seen.add(id(value))
                if isinstance(value, CLOSURES):
                    found += self.entries(_carried(value), names)
                elif len(here) >= MAX_NESTING or contents(value) is None:
                    found += filter(None, [self.object(value, here)])
                elif parts := self.entries(self._entries_of(value), here):
                    found.append(Attribute(here, value, tuple(parts)))
        return found

    def object(self, value: Any, names: tuple[str, ...] = ()) -> Attribute | None:
        """What an object holds, each part by its shortest path. None if it holds no weights."""
        if id(value) in self._searched or not (_is_open(type(value)) or len(names) >= MAX_NESTING):
            return None
        self._searched.add(id(value))
        holders: list[tuple[Any, str, int]] = [(value, "", 0)]  # each with its name and its holder
        held: dict[int, list[tuple[str, Any]]] = {}  # the leaves, by their holder
        for at, (holder, _, _) in enumerate(holders):
            for key, part in self._held_by(holder):
                self._room -= 1
                if self._room < 0:
                    return Attribute(names, value, is_unsearched=True)
                if _is_plain(part) or key in CACHE_ATTRIBUTES:
                    continue
                if _is_leaf(part):
                    held.setdefault(at, []).append((str(key), part))
                elif id(part) in self._apart:
                    continue
                elif not (id(part) in self._seen or id(part) in self._data or part is value):
                    self._seen.add(id(part))
                    holders.append((part, str(key), at))
        held = {at: own for at, own in held.items() if any(_has_weights(v) for _, v in own)}
        if not held:
            return None
        paths = [names]
        for _, name, holder in holders[1:]:
            paths.append((*paths[holder][:MAX_NESTING], name))
        parts = {at: [Attribute((*paths[at], n), v) for n, v in own] for at, own in held.items()}
        if any(len(paths[at]) >= MAX_NESTING for at in held):
            return Attribute(names, value, left_out=tuple(chain.from_iterable(parts.values())))
        below: dict[int, list[Attribute]] = {}
        for at in reversed(range(1, len(holders))):
            if own := [*parts.get(at, ()), *reversed(below.get(at, ()))]:
                part, _, holder = holders[at]
                below.setdefault(holder, []).append(Attribute(paths[at], part, tuple(own)))
        top = Attribute(names, value, (*parts.get(0, ()), *reversed(below.get(0, ()))))
        return self._unless_owner(top)

    def _unless_owner(self, item: Attribute) -> Attribute:
        layers = {id(part.value): part.value for part in item.walk() if is_layer(part.value)}
        for layer in layers.values():
            for _, module in registered_modules(layer):
                if any(is_same_module(module, owner) for owner in self._owners):
                    return item._replace(parts=(), left_out=item.parts)
        return item

    def _held_by(self, value: Any) -> Iterable[tuple[Any, Any]]:
        """The entries of an object or of anything in it, without running its code."""
        kind = type(value)
        if issubclass(kind, CLOSURES):
            return _carried(value)
        if issubclass(kind, (list, tuple, dict, deque)):
            return self._entries_of(value)
        if issubclass(kind, (set, frozenset)):
            return () if self._is_data(list(value)) else enumerate(value)
        return attributes_of(value).items() if _is_open(kind) else ()

    def _entries_of(self, container: Any) -> Iterable[tuple[Any, Any]]:
        """A container's keys and values, without long runs that hold no layer or weight."""
        entries = contents(container) or ()
        if not isinstance(container, (list, tuple, dict, deque)) or len(container) <= _FEW:
            return entries
        if isinstance(container, dict) and any(map(_is_weight_name, islice(container, _FEW))):
            return entries
        if self._is_data([container]):
            return ()
        listed = list(entries)
        if len(listed) <= _MANY or _is_weight(listed[0][1]):
            return listed
        runs = (listed[start : start + _MANY] for start in range(0, len(listed), _MANY))
        return [
            entry for run in runs if not self._is_data([value for _, value in run]) for entry in run
        ]

    def _is_data(self, level: list[Any]) -> bool:
        """Whether these values hold many entries, and no layer, function or trainable tensor."""
        count, seen = 0, set[int]()
        for _ in range(MAX_NESTING):
            count += len(level)
            below = self._below(level, seen)
            if below is None:
                break
            if not (level := below):
                self._data |= seen
                return count >= _MANY
        self._in_vain += len(seen)
        return False

    def _below(self, level: list[Any], seen: set[int]) -> list[Any] | None:
        """What these values hold, or None if one of them needs a closer look."""
        kinds, below = set(map(type, level)), list[Any]()
        for kind in kinds - ATOMS:
            if issubclass(kind, (nn.Module, nn.Parameter, *CLOSURES)):
                return None
            alike = level
            if len(kinds) > 1:  # the entries of this type, without a Python loop
                alike = list(compress(level, map(is_, map(type, level), repeat(kind))))
            if issubclass(kind, Tensor):
                if any(map(is_trained_kind, filter(attrgetter("requires_grad"), alike))):
                    return None
            elif contents(alike[0]) is not None:
                below += _values_in(kind, alike)
            elif _is_open(kind):
                if self._in_vain > _ROOM:  # objects refer to each other, so each try may meet all
                    return None
                objects = dict(zip(map(id, alike), alike, strict=True))
                new = set(objects).difference(seen).difference(self._data)
                seen |= new
                below += gc.get_referents(*map(objects.__getitem__, new))
        return below


def _is_plain(value: Any) -> bool:
    kind = type(value)
    return kind in ATOMS or (kind in (tuple, list) and ATOMS.issuperset(map(type, value)))


def _is_leaf(value: Any) -> bool:
    return issubclass(type(value), (nn.Module, Tensor)) or is_tensordict(value)


def _has_weights(leaf: Any) -> bool:
    if isinstance(leaf, (nn.Module, Tensor)):
        return isinstance(leaf, nn.Module) or _is_weight(leaf)
    return any(_is_weight(tensor) for _, tensor in tensordict_leaves(leaf))


def _is_open(kind: type) -> bool:
    """Whether objects of this class may own layers. An optimizer's weights belong to others."""
    if issubclass(kind, (type, enum.Enum, ModuleType, Optimizer)):
        return False
    module = str(kind.__module__)
    is_own = module.partition(".")[0] not in _OPAQUE or module.startswith("torch.distributions")
    return is_own or issubclass(kind, _HOLDERS)


def _carried(function: Any) -> Iterator[tuple[str, Any]]:
    """What a callable has captured, and the global modules that it calls."""
    yield from captured(function)
    if isinstance(function, FunctionType):
        yield from ((n, v) for n, v in used_globals(function).items() if isinstance(v, nn.Module))


def _is_weight_name(key: object) -> bool:
    return isinstance(key, str) and key.endswith(".weight")


def _is_weight(value: object) -> bool:
    return isinstance(value, Tensor) and is_trained_kind(value)


def _values_in(kind: type, containers: list[Any]) -> Iterable[Any]:
    """The values in containers that are all of one type."""
    distinct = dict(zip(map(id, containers), containers, strict=True)).values()
    if issubclass(kind, (list, tuple)):
        return chain.from_iterable(distinct)
    if issubclass(kind, dict):
        return chain.from_iterable(map(dict.values, distinct))
    return (value for container in distinct for _, value in contents(container) or ())
