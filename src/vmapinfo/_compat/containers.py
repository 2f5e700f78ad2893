"""The walkers of values: what a container holds, and what a function carries with it."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_unflatten as tree_unflatten

from vmapinfo._compat.tensordicts import is_tensor_collection, tensordict_items

# Immutable values that hold no module or tensor.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, type, range, slice}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)
# The callables that can carry values.
CLOSURES = (FunctionType, MethodType, partial)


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
    is_record = dataclasses.is_dataclass(type(value)) or isinstance(value, SimpleNamespace)
    return attributes_of(value).items() if is_record else None


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object has in its slots and its ``__dict__``. None of its own code is run."""
    kind: Any = type(value)
    found = {}
    for slot in slots_of(kind):
        with suppress(AttributeError):  # the slot is not set
            found[slot.__name__] = slot.__get__(value)
    if kind.__dictoffset__:
        found.update(object.__getattribute__(value, "__dict__"))
    return found


@lru_cache(maxsize=1024)
def slots_of(kind: Any) -> tuple[MemberDescriptorType, ...]:
    slotted = [vars(cls) for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return tuple(m for cls in slotted for m in cls.values() if isinstance(m, MemberDescriptorType))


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


def captured(function: Any) -> Iterator[tuple[str, Any]]:
    """A method's object, a partial's function and arguments, or a function's enclosed variables
    and defaults. Each comes with its name, or with "module" where it has none."""
    if isinstance(function, MethodType):
        yield "module", function.__self__
    elif isinstance(function, partial):
        yield from (("module", part) for part in (function.func, *function.args))
        yield from function.keywords.items()
    else:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is still empty
                yield name, cell.cell_contents
        positional = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(positional, reversed(function.__defaults__ or ()), strict=False)
        yield from (function.__kwdefaults__ or {}).items()


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that some code mentions, its inner functions included."""
    inner = (part for part in code.co_consts if isinstance(part, CodeType))
    return [*code.co_names, *(name for part in inner for name in names_in(part))]


def used_globals(function: FunctionType) -> dict[str, Any]:
    scope = function.__globals__
    return {name: scope[name] for name in names_in(function.__code__) if name in scope}


def vmap_in_dims(function: Any) -> Any:
    """The in_dims that torch.vmap made this function with, or None."""
    return dict(captured(function)).get("in_dims")


def uncompiled(function: Any) -> Any:
    """The function that torch.compile wrapped, or None."""
    is_wrapper = function.__code__.co_filename.endswith("eval_frame.py")
    return vars(function).get("_torchdynamo_orig_callable") if is_wrapper else None
