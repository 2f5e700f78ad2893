"""Finds the modules and tensors that a module holds outside of its registered tables.

Data that a model merely keeps, such as a replay list, is passed over. Every entry must still be
looked at, since one may be a layer; ``_is_data`` does that in loops that run in C.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress, islice, repeat
from operator import attrgetter, is_
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from vmapinfo._compat.containers import ATOMS, CLOSURES, captured, contents, used_globals
from vmapinfo._compat.modules import RNN_WEIGHT_LISTS, is_layer, wrapped_child
from vmapinfo._compat.tensordicts import is_tensordict
from vmapinfo._resolve.tree import is_trained_kind

MAX_NESTING = 12
# Attributes that only cache weights kept elsewhere, and so are not searched. Integrations add to
# these, which are a TorchRL loss's views of its stores.
CACHE_ATTRIBUTES = {"_cache", "_param_maps"}
# Fewer entries are never taken for data: they may be a store of frozen weights.
_MANY = 2000
_FEW = 16  # up to this many are quicker to look at one by one


class Attribute(NamedTuple):
    """A module, tensor, TensorDict or container of these, that a module keeps unregistered.

    ``names`` lead to it from that module, and ``parts`` are a container's entries.
    """

    names: tuple[str, ...]
    value: Any
    parts: tuple[Attribute, ...] = ()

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
    module: nn.Module, entries: list[tuple[str, Any]], searched: set[int]
) -> list[Attribute]:
    """The modules, tensors and TensorDicts in ``entries``, which are attributes of ``module``.

    ``searched`` remembers long lists of layers, which every layer in them may point back to.
    """
    if isinstance(module, ScriptModule) or wrapped_child(module):
        return []
    entries = [
        (name, value)
        for name, value in entries
        if not (name in CACHE_ATTRIBUTES or name in RNN_WEIGHT_LISTS or id(value) in searched)
    ]
    found = _search(entries, (), {id(module)})
    for item in found:
        if len(item.parts) > _FEW and all(is_layer(part.value) for part in item.parts):
            searched.add(id(item.value))
    return found


def _search(
    entries: Iterable[tuple[Any, Any]], names: tuple[str, ...], seen: set[int]
) -> list[Attribute]:
    found = []
    for key, value in entries:
        kind = type(value)
        if kind in ATOMS or (kind in (tuple, list) and ATOMS.issuperset(map(type, value))):
            continue
        here = (*names, str(key))
        if isinstance(value, (nn.Module, Tensor)) or is_tensordict(value):
            found.append(Attribute(here, value))
        elif id(value) not in seen and len(here) < MAX_NESTING:
            seen.add(id(value))
            if isinstance(value, CLOSURES):
                found += _search(_carried(value), names, seen)
            elif parts := _search(_entries_of(value), here, seen):
                found.append(Attribute(here, value, tuple(parts)))
    return found


def _carried(function: Any) -> Iterator[tuple[str, Any]]:
    """What a callable has captured, and the global modules that it calls."""
    yield from captured(function)
    if isinstance(function, FunctionType):
        yield from ((n, v) for n, v in used_globals(function).items() if isinstance(v, nn.Module))


def _entries_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """A container's keys and values, without long runs that hold no layer or trainable tensor."""
    entries = contents(container) or ()
    if not isinstance(container, (list, tuple, dict, deque)) or len(container) <= _FEW:
        return entries
    if isinstance(container, dict) and any(map(_is_weight_name, islice(container, _FEW))):
        return entries
    if _is_data([container]):
        return ()
    listed = list(entries)
    if len(listed) <= _MANY or _is_weight(listed[0][1]):
        return listed
    runs = (listed[start : start + _MANY] for start in range(0, len(listed), _MANY))
    return [entry for run in runs if not _is_data([value for _, value in run]) for entry in run]


def _is_weight_name(key: object) -> bool:
    return isinstance(key, str) and key.endswith(".weight")


def _is_weight(value: object) -> bool:
    return isinstance(value, Tensor) and is_trained_kind(value)


def _is_data(level: list[Any]) -> bool:
    """Whether these values hold many entries, and no layer, function or trainable tensor."""
    count = 0
    for _ in range(MAX_NESTING):
        count += len(level)
        kinds, below = set(map(type, level)), list[Any]()
        for kind in kinds - ATOMS:
            if issubclass(kind, (nn.Module, nn.Parameter, *CLOSURES)):
                return False
            alike: Iterable[Any] = level
            if len(kinds) > 1:  # the entries of this type, without a Python loop
                alike = compress(level, map(is_, map(type, level), repeat(kind)))
            if not issubclass(kind, Tensor):
                below += _values_in(kind, list(alike))
            elif any(map(is_trained_kind, filter(attrgetter("requires_grad"), alike))):
                return False
        level = below
    return count >= _MANY


def _values_in(kind: type, containers: list[Any]) -> Iterator[Any]:
    """The values in containers that are all of one type."""
    if contents(containers[0]) is None:
        return iter(())
    distinct = dict(zip(map(id, containers), containers, strict=True)).values()
    if issubclass(kind, (list, tuple)):
        return chain.from_iterable(distinct)
    if issubclass(kind, dict):
        return chain.from_iterable(map(dict.values, distinct))
    return (value for container in distinct for _, value in contents(container) or ())
