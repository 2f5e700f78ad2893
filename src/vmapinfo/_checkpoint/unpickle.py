"""Reads a pickle without importing or calling anything that it names.

Every class and function becomes a stand-in that only records what the pickle does to it. Known
records are turned into saved tensors, dicts and modules, and the others into ``Skipped``.
"""

from __future__ import annotations

import pickle
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import IO, Any

from torch import Tensor, nn

from vmapinfo._checkpoint.tensors import find_dtype
from vmapinfo._compat.containers import contents
from vmapinfo._summary.layer import free_name

_WEIGHTS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_qtensor")


class Record:
    """An object that a pickle would have built, or the result of a call that it would have made."""

    name = ""
    """The class or function, with its module."""
    is_call = False
    """False for an object that pickle only allocates, as it does a named tuple."""
    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, /, *args: Any, **_: Any) -> Record:
        made: Any = cls
        if isinstance(made, Record):  # dill and cloudpickle save a class as a call that builds it
            cls = type("StandIn", (Record,), {"name": str(made.args[1])})
        self = object.__new__(cls)
        self.args, self.state, self.entries, self.elements = args, None, {}, []
        return self

    def __init__(self, /, *_: Any, **__: Any) -> None:
        self.is_call = True

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.elements.append(value)

    def __call__(self, *args: Any) -> Record:
        """A class method is pickled as a call of getattr, whose result is then called."""
        return type(self)(*self.args, *args)


class Skipped:
    """Something in a checkpoint that is not opened. A dataclass would pass for a container."""

    def __init__(self, what: str, may_be_weights: bool = False) -> None:
        self.what, self.may_be_weights = what, may_be_weights
        self.__name__ = what.rpartition(".")[2]  # shown where it is a layer's option
        self.weights: list[Tensor] = []  # its parameters, and the tensors named like weights
        self.modules: list[nn.Module] = []
        self.attributes: dict[str, Any] = {}  # only of an agent or a named tuple of models


ANY_MODULE = "a module"
"""Among the names of rebuilds, it stands for every subclass of ``nn.Module``."""
Rebuild = Callable[[Record, "Decoder"], Any]
"""Makes a tensor or plain data of a record. It is given the decoder for the record's parts."""


# The C unpickler trusts a damaged file's memo numbers, and allocates gigabytes for them.
class _Recorder(pickle._Unpickler):
    def __init__(self, stream: IO[bytes], persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(stream, encoding="latin1")
        self._stand_ins: dict[str, type] = {}
        if persistent:
            self.persistent_load = persistent  # type: ignore[method-assign, assignment]

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if full not in self._stand_ins:
            self._stand_ins[full] = type(name, (Record,), {"name": full})
        return self._stand_ins[full]

    def get_extension(self, code: int) -> None:
        raise ValueError("it names a class by number")  # which would look in a cache of real ones


def load_records(stream: IO[bytes], persistent: Callable[[Any], Any] | None = None) -> Any:
    """The next pickle in the stream, as plain data and records."""
    try:
        return _Recorder(stream, persistent).load()
    except (pickle.UnpicklingError, MemoryError) as error:
        raise ValueError(error) from None


class Decoder:
    """Turns records into saved tensors and plain data. Each is made once, which keeps ties."""

    def __init__(self, rebuilds: Mapping[str, Rebuild]) -> None:
        self._rebuilds = {**_PYTHON_REBUILDS, **rebuilds}
        self._made: dict[int, Any] = {}
        self._seen: list[Any] = []  # kept alive, so that their ids are not reused

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, (Record, type, dict, list, tuple)):
            return value
        if id(value) not in self._made:
            self._seen.append(value)
            self._made[id(value)] = None  # for an object that holds itself
            self._made[id(value)] = self._make(value)
        return self._made[id(value)]

    def remember(self, found: Record, made: Any) -> None:
        """Gives a record's result to the parts of it that refer back to it."""
        self._made[id(found)] = made

    def _make(self, value: Any) -> Any:
        if isinstance(value, dict):
            made: dict[Any, Any] = {}
            for key, item in value.items():
                made[free_name(_key(key), made)] = self(item)
            return made
        if isinstance(value, (list, tuple)):
            return type(value)(map(self, value))
        if isinstance(value, type):
            name: str = vars(value)["name"]
            return find_dtype(name) or Skipped(name)
        if value.name in self._rebuilds:
            return self._rebuilds[value.name](value, self)
        if module_state(value) is not None:
            return self._rebuilds[ANY_MODULE](value, self)
        if value.entries:
            return _mapping(value, self)
        return self(value.elements) if value.elements else skipped(value, self)


def module_state(found: Record) -> dict[str, Any] | None:
    """The attributes of a module's record, or None for any other. fx has them as an argument."""
    if found.name.endswith(".OptimizedModule") and found.args:  # torch.compile's wrapper
        return {"_modules": {"_orig_mod": found.args[0]}}
    state = found.state
    for part in (*(state[:1] if isinstance(state, tuple) else [state]), *found.args):
        if isinstance(part, dict) and "_modules" in part and "_parameters" in part:
            return part
    return {} if found.name.startswith("torch.ao.nn.") and isinstance(state, tuple) else None


def _key(key: Any) -> Any:
    """An enum's member is known by its value."""
    return str(key.args[-1] if key.args else key.name) if isinstance(key, Record) else key


def _mapping(found: Record, decode: Decoder) -> Any:
    given = found.args[0] if found.args and isinstance(found.args[0], (list, dict)) else ()
    mapping = OrderedDict(decode({**dict(given), **found.entries}))
    if isinstance(found.state, dict):
        vars(mapping)["_metadata"] = decode(found.state.get("_metadata"))
    return mapping


def ignore_setting(found: Record, decode: Decoder) -> None:
    """Drops a number or the like. Unlike a skipped object, it gets no note."""


_SETTINGS = ("set", "frozenset", "bytes", "bytearray", "complex", "slice", "range")
_PYTHON_REBUILDS: dict[str, Rebuild] = {
    "collections.OrderedDict": _mapping,
    "collections.defaultdict": _mapping,
    "collections.Counter": _mapping,
    "collections.deque": lambda found, decode: decode(found.elements),
    "_codecs.encode": ignore_setting,
    **{f"builtins.{name}": ignore_setting for name in _SETTINGS},
}


def skipped(found: Record, decode: Decoder) -> Skipped:
    """Leaves an object unopened, but searches its record for weights and modules."""
    result, parts = Skipped(found.name), list[Any]()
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
                    parts.append(decode(item))
        elif value.name.startswith(_WEIGHTS) or module_state(value) is not None:
            parts.append(decode(value))
        else:
            pending += vars(value).values()
    result.weights = [part for part in parts if isinstance(part, Tensor)]
    result.modules = [part for part in parts if isinstance(part, nn.Module)]
    if result.modules and isinstance(found.state, dict):
        result.attributes = decode(found.state) or {}
    if parts and not found.is_call:  # a named tuple, whose names are in its class
        result.attributes |= {str(at): decode(item) for at, item in enumerate(found.args)}
    return result
