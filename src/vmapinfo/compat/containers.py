"""The one walker of containers: what a value holds, and the tensors in it."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vmapinfo.compat.tensordicts import is_tensor_collection, tensordict_items

# Immutable values that hold no module or tensor.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, type, range, slice}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)


def contents(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's keys or positions with their values; None if the value is no container.

    torch's pytree cannot serve: it takes subclasses and dataclasses for leaves.
    """
    if isinstance(value, dict):
        return dict.items(value)
    if isinstance(value, (list, tuple, deque)):
        return enumerate(value)
    if is_tensor_collection(value):
        return tensordict_items(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(type(value)):
        declared = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return {**declared, **getattr(value, "__dict__", {})}.items()
    return vars(value).items() if isinstance(value, SimpleNamespace) else None


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among an operator's arguments or results, which nest only in lists and tuples."""
    found = []
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            if value and type(value[0]) is not int:
                found += tensors_in(value)
        elif kind not in ATOMS and isinstance(value, Tensor):
            found.append(value)
    return found


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """An operator's arguments or results, with ``change`` applied to each tensor."""
    if isinstance(value, (list, tuple)):
        changed = [map_tensors(change, item) for item in value]
        return changed if isinstance(value, list) else tuple(changed)
    if isinstance(value, dict):
        return {name: map_tensors(change, item) for name, item in value.items()}
    return change(value) if isinstance(value, Tensor) else value
