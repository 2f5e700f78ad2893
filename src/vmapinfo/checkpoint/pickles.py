"""Reads a pickle without importing or calling anything that it names.

Every class and function becomes a stand-in that only records what the pickle does to it. Known
records are turned into saved tensors and dicts afterwards, and the others into ``Skipped``.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch import Tensor

from vmapinfo.compat.containers import contents


class Record:
    """An object that a pickle would have built, or the result of a call that it would have made."""

    name = ""
    """The class or function, with its module."""
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, /, *args: Any, **_: Any) -> Record:
        self = super().__new__(cls)
        self.args, self.state, self.entries, self.elements = args, None, {}, []
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.elements.append(value)

    def __call__(self, *args: Any) -> Record:
        """A class method is pickled as a call of getattr, whose result is then called."""
        return type(self)(*self.args, *args)


@dataclass(frozen=True, eq=False)
class Skipped:
    """Something in a checkpoint that is not opened."""

    what: str
    weights: tuple[Tensor, ...] = ()
    """The parameters in it, and the tensors that are named like weights."""
    may_be_weights: bool = False


Decode = Callable[[Any], Any]
Rebuild = Callable[[Record, Decode], Any]

REBUILDS: dict[str, Rebuild] = {}


def rebuilds(*names: str) -> Callable[[Rebuild], Rebuild]:
    """Registers what to make of records of these names. It is given a decoder for their parts."""

    def register(rebuild: Rebuild) -> Rebuild:
        REBUILDS.update(dict.fromkeys(names, rebuild))
        return rebuild

    return register


# The one in C trusts a damaged file's memo numbers, and allocates gigabytes for them.
class _Recorder(pickle._Unpickler):
    def __init__(self, stream: IO[bytes], persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(stream, encoding="latin1")
        self._stand_ins: dict[str, type] = {}
        if persistent:
            self.persistent_load = persistent  # type: ignore[method-assign, assignment]

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if full not in self._stand_ins:
            self._stand_ins[full] = type("StandIn", (Record,), {"name": full})
        return self._stand_ins[full]

    def get_extension(self, code: int) -> None:
        raise ValueError("it names a class by number")  # which would look in a cache of real ones


def record(stream: IO[bytes], persistent: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in the stream, as plain data and records."""
    try:
        return _Recorder(stream, persistent).load()
    except (pickle.UnpicklingError, MemoryError) as error:
        raise ValueError(error) from None


def decoder(known: Mapping[int, Any] | None = None) -> Decode:
    """Makes each object once, which keeps ties. ``known`` has ready results, by id."""
    made: dict[int, Any] = dict(known or {})
    seen = []  # kept alive, so that their ids stay theirs

    def decode(value: Any) -> Any:
        if id(value) not in made:
            if not isinstance(value, (Record, type, dict, list, tuple)):
                return value
            seen.append(value)
            made[id(value)] = None  # for an object that holds itself
            made[id(value)] = _make(value, decode)
        return made[id(value)]

    return decode


def _make(value: Any, decode: Decode) -> Any:
    if isinstance(value, dict):
        return {_key(key): decode(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(map(decode, value))
    if isinstance(value, type):
        name: str = vars(value)["name"]
        dtype = vars(torch).get(name.removeprefix("torch."))
        return dtype if isinstance(dtype, torch.dtype) else Skipped(name)
    if value.name in REBUILDS:
        return REBUILDS[value.name](value, decode)
    if value.entries:
        return _mapping(value, decode)
    return decode(value.elements) if value.elements else skipped(value, decode)


def _key(key: Any) -> Any:
    """An enum's member is known by its value."""
    return str(key.args[-1] if key.args else key.name) if isinstance(key, Record) else key


@rebuilds("collections.OrderedDict", "collections.defaultdict", "collections.Counter")
def _mapping(found: Record, decode: Decode) -> Any:
    given = found.args[0] if found.args and isinstance(found.args[0], (list, dict)) else ()
    mapping = OrderedDict(decode({**dict(given), **found.entries}))
    if isinstance(found.state, dict):
        vars(mapping)["_metadata"] = decode(found.state.get("_metadata"))
    return mapping


@rebuilds("builtins.set", "builtins.frozenset", "builtins.bytes", "builtins.bytearray")
@rebuilds("builtins.complex", "builtins.slice", "builtins.range", "_codecs.encode", "torch.device")
def plain_setting(found: Record, decode: Decode) -> None:
    """A number or the like, which needs no note."""
    return


@rebuilds("collections.deque")
def _deque(found: Record, decode: Decode) -> Any:
    return decode(found.elements)


def skipped(found: Record, decode: Decode) -> Skipped:
    weights: list[Any] = []
    visited, pending = set(), [found]
    while pending:
        value = pending.pop()
        if id(value) in visited:
            continue
        visited.add(id(value))
        if not isinstance(value, Record):
            for key, item in contents(value) or ():
                pending.append(item)
                is_named = isinstance(key, str) and key.endswith(("weight", "bias"))
                if is_named and isinstance(item, Record) and item.name.startswith("torch._"):
                    weights.append(decode(item))
        elif value.name.startswith("torch._utils._rebuild_parameter"):
            weights.append(decode(value))
        else:
            pending += vars(value).values()
    return Skipped(found.name, tuple(filter(torch.is_tensor, weights)))
