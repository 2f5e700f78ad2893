"""Finds the modules and tensors that a module holds outside of its registered tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.jit import ScriptModule

from vmapinfo.compat.closures import CLOSURES, captured, used_globals
from vmapinfo.compat.containers import ATOMS
from vmapinfo.compat.modules import MIRRORS, is_layer, wrapped_child
from vmapinfo.compat.tensordicts import is_tensordict
from vmapinfo.resolve.bulk import MAX_NESTING, entries_of

_LONG = 16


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


def search_attributes(
    module: nn.Module, entries: list[tuple[str, Any]], searched: set[int]
) -> list[Attribute]:
    """What some of a module's loose attributes hold.

    ``searched`` remembers long lists of layers, which every layer in them may point back to.
    """
    if isinstance(module, ScriptModule) or wrapped_child(module):
        return []
    entries = [(n, v) for n, v in entries if n not in MIRRORS and id(v) not in searched]
    found = _search(entries, (), {id(module)})
    for item in found:
        if len(item.parts) > _LONG and all(is_layer(part.value) for part in item.parts):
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
            elif parts := _search(entries_of(value), here, seen):
                found.append(Attribute(here, value, tuple(parts)))
    return found


def _carried(function: Any) -> Iterator[tuple[str, Any]]:
    """What a callable has captured, and the global modules that it calls."""
    yield from captured(function)
    if isinstance(function, FunctionType):
        yield from ((n, v) for n, v in used_globals(function).items() if isinstance(v, nn.Module))
