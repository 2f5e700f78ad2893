"""Tells data that a model merely keeps, such as a replay list, from containers of its weights.

Every entry is looked at, since one may be a layer. That is done a level and a type at a time, in
loops that run in C.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, compress, islice, repeat
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from vmapinfo.compat.closures import CLOSURES
from vmapinfo.compat.containers import ATOMS, contents
from vmapinfo.resolve.node import is_trained_kind

MAX_NESTING = 12
# Fewer entries may be a store of frozen weights, and are quick to look at one by one.
_MANY = 2000
_FEW = 16


def entries_of(container: Any) -> Iterable[tuple[Any, Any]]:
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
    count = 0
    for _ in range(MAX_NESTING):
        count += len(level)
        kinds, below = set(map(type, level)), list[Any]()
        for kind in kinds - ATOMS:
            if issubclass(kind, (nn.Module, nn.Parameter, *CLOSURES)):
                return False
            alike: Iterable[Any] = level
            if len(kinds) > 1:
                alike = compress(level, map(is_, map(type, level), repeat(kind)))
            if not issubclass(kind, Tensor):
                below += _values_in(kind, list(alike))
            elif any(map(is_trained_kind, filter(attrgetter("requires_grad"), alike))):
                return False
        level = below
    return count >= _MANY


def _values_in(kind: type, containers: list[Any]) -> Iterator[Any]:
    if contents(containers[0]) is None:
        return iter(())
    distinct = dict(zip(map(id, containers), containers, strict=True)).values()
    if issubclass(kind, (list, tuple)):
        return chain.from_iterable(distinct)
    if issubclass(kind, dict):
        return chain.from_iterable(map(dict.values, distinct))
    return (value for container in distinct for _, value in contents(container) or ())
