"""Copies a model's object graph, leaving to the caller what becomes of each tensor.

``copy.deepcopy`` cannot serve: TensorDict ignores its memo, and closures and bound methods in the
copy would still call the original. Bulky attributes can be deferred until they are looked up.
An iterator is copied or withheld, and a copy never runs the ``__del__`` of its class.
"""

from __future__ import annotations

import argparse
import copy
import enum
import functools
import gc
import io
import pickle
import random
import sys
import threading
import warnings
import weakref
from collections import Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GeneratorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import VmapinfoError
from vmapinfo._compat.containers import (
    ATOMS,
    CLOSURES,
    captured,
    contents,
    slots_of,
    uncompiled,
    used_globals,
)
from vmapinfo._compat.methods import MethodForward
from vmapinfo._compat.modules import MODULE_TABLES
from vmapinfo._compat.tensordicts import drop_caches, is_tensordict

T = TypeVar("T")
_MAPPINGS = (OrderedDict, defaultdict, Counter, dict)
_COLLECTIONS = (*_MAPPINGS, list, set, deque)
# The symbolic sizes in an exported graph, which are compared by identity and never change.
_SYMBOLIC = ("sympy", "torch.utils._sympy", "torch.fx.experimental")
_PLAIN_STDLIB = (SimpleNamespace, argparse.Namespace, UserDict, UserList)
_SELF_CONTAINED = (random.Random, bytearray)
_LIBRARIES = frozenset({"torch", "tensordict", "torchrl", *sys.stdlib_module_names})
# Below these, copying at once takes a few milliseconds at most.
_MANY_ENTRIES = 512
_BYTES_FOR_AN_ENTRY = 2**13
_MAX_DEPTH = 4
_LOCK = threading.RLock()  # a forward's threads may look up attributes at the same time


class Copier:
    """Copies values, each object once.

    ``_make_*`` creates an empty object and ``_fill_*`` fills it later, from a queue. So cycles
    need no special case, and long chains no recursion.
    """

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor], *, lasting: bool = False) -> None:
        """A ``lasting`` copy is returned to the user, not thrown away after a run. It shares the
        original's functions and what they capture, unless they would call the original modules."""
        self.lasting = lasting
        self.copy_tensor = copy_tensor
        self.modules: list[nn.Module] = []
        self.original_modules: list[nn.Module] = []
        # While this is a list, bulky attributes are not copied, but listed by holder and name.
        self.left_out: list[tuple[Any, str]] | None = None
        self._method_owners: set[int] = set()  # like modules, these may have attributes left out
        self.refusals: list[str] = []  # a forward may catch the errors that say these
        self._generators: list[tuple[Any, Any]] = []  # each with its copy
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

    def has_drawn(self) -> bool:
        """Whether the copy of a generator of NumPy or ``random`` has left its original behind."""
        return any(pickle.dumps(old) != pickle.dumps(new) for old, new in self._generators)

    def substitute(self, original: T, replacement: T) -> None:
        """Later copies hold ``replacement`` wherever they would hold a copy of ``original``."""
        self._copies[id(original)] = replacement
        self._originals.append(original)

    def _start(self, value: Any) -> Any:
        """The copy of a value, which may still be waiting to be filled."""
        kind: Any = type(value)
        if kind in ATOMS:
            return value
        duplicate = self._copies.get(key := id(value))
        if duplicate is None:
            duplicate = self._copies[key] = _maker_for(kind)(self, value)
            self._originals.append(value)
        return duplicate

    def _later(self, fill: Callable[[Any, Any], None], original: Any, duplicate: Any) -> Any:
        self._unfilled.append((fill, original, duplicate))
        return duplicate

    def _make_tuple(self, value: tuple[Any, ...]) -> Any:
        if type(value) is tuple and ATOMS.issuperset(map(type, value)):
            return value
        try:
            return tuple.__new__(type(value), map(self._start, value))
        except TypeError:  # torch's own result tuples have no constructor for this
            return value

    def _make_dict(self, value: dict[Any, Any]) -> Any:
        return self._later(self._fill_dict, value, {}) if value else {}

    def _make_list(self, value: list[Any]) -> Any:
        return self._later(self._fill_list, value, []) if value else []

    def _make_collection(self, value: Any) -> Any:
        if type(value) in _COLLECTIONS and not value:
            return value.copy()
        return self._later(self._fill_collection, value, _empty_like(value))

    def _make_tensor(self, tensor: Tensor) -> Tensor:
        duplicate = self.copy_tensor(tensor)
        if duplicate is not tensor and tensor.__dict__ and not self.lasting:
            self._later(self._fill_tensor, tensor, duplicate)
        return duplicate

    def _make_cell(self, cell: CellType) -> Any:
        return self._later(self._fill_cell, cell, CellType())

    def _make_weakref(self, reference: Any) -> Any:
        return reference if (target := reference()) is None else weakref.ref(self._start(target))

    def _make_iterator(self, iterator: Any) -> Any:
        """Rebuilds it as pickle would, over copies of what it goes through."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # itertools loses this in Python 3.14
                rebuild, *parts = _recipe_of(iterator)
        except (TypeError, RuntimeError):
            return iterator if self.lasting else _Withheld(iterator, self.refusals)
        arguments, *state = map(self._start, parts)
        # A position is checked against the length of its list, so that cannot wait.
        for at in reversed(range(len(self._unfilled))):
            if at < len(self._unfilled) and id(self._unfilled[at][2]) in map(id, arguments):
                fill, original, duplicate = self._unfilled.pop(at)
                fill(original, duplicate)
        duplicate = rebuild(*arguments)
        if state and state[0] is not None:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                duplicate.__setstate__(state[0])
        return duplicate

    def _blank(self, kind: type, new: Any = object.__new__) -> Any:
        return new(kind) if self.lasting or not hasattr(kind, "__del__") else _finalized(kind)

    def _make_object(self, value: Any) -> Any:
        if self.lasting and hasattr(type(value), "__del__"):  # it may outlive the resource's owner
            return value
        new: Any = SimpleNamespace.__new__ if isinstance(value, SimpleNamespace) else object.__new__
        try:
            duplicate = self._blank(type(value), new)
        except TypeError:  # it extends a class written in C
            return self._make_foreign(value)
        return self._later(self._fill_object, value, duplicate)

    def _make_foreign(self, value: Any) -> Any:
        kind: Any = type(value)
        if (own_copy := _own_copy_for(kind)) is None:
            return value
        duplicate = own_copy(value)
        if kind is random.Random or own_copy is copy.deepcopy:
            self._generators.append((value, duplicate))
        return duplicate

    def _make_module(self, module: nn.Module) -> nn.Module:
        duplicate: nn.Module
        if isinstance(module, torch.jit.ScriptModule):  # its state lives in C++
            self._later(self._fill_script, module, duplicate := copy.deepcopy(module))
        else:
            self._later(self._fill_module, module, duplicate := self._blank(type(module)))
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
        # A list's append, say, or a counter's __next__.
        if isinstance(value.__self__, (*_COLLECTIONS, Iterator)) and not self.lasting:
            return getattr(self._start(value.__self__), value.__name__)
        return value

    def _make_function(self, function: FunctionType) -> Any:
        if (plain := uncompiled(function)) is not None:
            return self._start(plain)
        if self.lasting:
            names = []
            copied = {name for name, value in captured(function) if _reaches_module(value)}
        else:
            names = _stateful_globals(function)
            copied = {name for name, value in captured(function) if type(value) not in ATOMS}
            copied.update(function.__code__.co_freevars)  # the function may rebind any of these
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

    def _fill_tensor(self, original: Tensor, duplicate: Tensor) -> None:
        """A forward may write to what a weight carries, such as its quantization state."""
        state = duplicate.__dict__
        for name, value in original.__dict__.items():
            if state.get(name) is value and name in state:
                state[name] = self._start(value)

    def _fill_cell(self, cell: CellType, duplicate: CellType) -> None:
        with suppress(ValueError):  # the cell is still empty
            duplicate.cell_contents = self._start(cell.cell_contents)

    def _fill_dict(self, original: dict[Any, Any], duplicate: dict[Any, Any]) -> None:
        for key, item in list(original.items()):
            duplicate[key if type(key) is str else self._key(key)] = self._start(item)

    def _fill_list(self, original: list[Any], duplicate: list[Any]) -> None:
        duplicate.extend(map(self._start, original))

    def _fill_collection(self, original: Any, duplicate: Any) -> None:
        start = self._start
        if isinstance(original, dict):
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
        """Most of a module's state is nn.Module's own tables. Empty ones are simply made anew."""
        state, start = duplicate.__dict__, self._start
        state.update(module.__dict__)
        drop_caches(module, state)
        for name, value in state.items():
            if (kind := type(value)) in ATOMS:
                continue
            if name in MODULE_TABLES:
                state[name] = start(value) if value else kind()
            elif kind is tuple and ATOMS.issuperset(map(type, value)):
                continue
            elif not self._leaves_out(duplicate, name, value):
                state[name] = start(value)
        self._fill_slots(module, duplicate)

    def _leaves_out(self, duplicate: Any, name: str, value: Any) -> bool:
        if self.left_out is None or id(value) in self._copies or not _is_bulky(value):
            return False
        self.left_out.append((duplicate, name))
        return True

    def _fill_script(self, script: nn.Module, duplicate: nn.Module) -> None:
        """Its weights are copied as all others are, so that they stay tied, and are leaves."""
        for original, part in zip(script.modules(), duplicate.modules(), strict=True):
            for name, tensor in (*original._parameters.items(), *original._buffers.items()):
                setattr(part, name, self._start(tensor))

    def _fill_object(self, original: Any, duplicate: Any) -> None:
        kind: Any = type(original)
        if kind is MethodForward:
            self._method_owners.add(id(original.method_owner))
        if kind.__dictoffset__:
            may_wait = id(original) in self._method_owners
            state = object.__getattribute__(duplicate, "__dict__")
            state.update(object.__getattribute__(original, "__dict__"))
            drop_caches(original, state)
            for name, value in state.items():
                if not (
                    type(value) in ATOMS or (may_wait and self._leaves_out(duplicate, name, value))
                ):
                    state[name] = self._start(value)
        self._fill_slots(original, duplicate)

    def _fill_slots(self, original: Any, duplicate: Any) -> None:
        kind: Any = type(original)
        for member in slots_of(kind):
            with suppress(AttributeError):  # the slot is not set
                member.__set__(duplicate, self._start(member.__get__(original)))


@functools.lru_cache(maxsize=1024)
def _maker_for(kind: type) -> Callable[[Copier, Any], Any]:
    if kind is dict or kind is list:
        return Copier._make_dict if kind is dict else Copier._make_list
    makers: tuple[tuple[Any, Callable[[Copier, Any], Any]], ...] = (
        (Tensor, Copier._make_tensor),
        (nn.Module, Copier._make_module),
        (_COLLECTIONS, Copier._make_collection),
        (tuple, Copier._make_tuple),
        (CellType, Copier._make_cell),
    )
    for bases, maker in makers:
        if issubclass(kind, bases):
            return maker
    if kind in CLOSURES or kind in (BuiltinMethodType, MethodWrapperType):
        return Copier._make_callable
    if kind is weakref.ReferenceType:
        return Copier._make_weakref
    # An iterator with a __del__ draws on something outside itself, such as a loader's workers.
    if issubclass(kind, Iterator) and not issubclass(kind, io.IOBase):
        if hasattr(kind, "__del__") or kind is _Withheld or not _is_plain_object(kind):
            return Copier._make_iterator
    return Copier._make_object if _is_plain_object(kind) else Copier._make_foreign


def _recipe_of(iterator: Any) -> Any:
    kind: Any = type(iterator)
    if hasattr(kind, "__del__") or kind.__reduce__ is object.__reduce__:
        raise TypeError
    return iterator.__reduce__()


class _Withheld:
    """Takes the place of an iterator that cannot be copied, such as a generator."""

    def __init__(self, iterator: Any, refusals: list[str]) -> None:
        self._refusals = refusals
        self._name: str = iterator._name if type(iterator) is _Withheld else type(iterator).__name__
        if isinstance(iterator, GeneratorType):
            self._name = f"the generator {iterator.__qualname__}"

    def __iter__(self) -> _Withheld:
        return self

    def __next__(self, *_: object) -> NoReturn:
        self._refusals.append(
            f"{self._name} cannot be copied, and the run would have advanced your own. For the "
            "summary, put a list of its items or an iterator over one, such as iter([batch]), in "
            "its place"
        )
        raise VmapinfoError(self._refusals[-1])

    send = throw = __next__

    def close(self) -> None:
        """The original stays open."""


def _finalized(kind: type) -> Any:
    """An empty object whose ``__del__`` will never run, and so close what the original still uses.

    CPython finalizes an object only once. This one has its turn before it gets its class.
    """
    revived: list[Any] = []
    for bases in ((), (kind,)):  # a subclass only where the layouts differ, as with slots
        namespace = {"__del__": lambda blank: revived.append(blank)}
        object.__new__(type(kind.__name__, bases, namespace | ({"__slots__": ()} if bases else {})))
        with suppress(TypeError):
            object.__setattr__(blank := revived.pop(), "__class__", kind)
            break
    return blank


def _empty_like(value: Any) -> Any:
    kind = type(value)
    base: Any = kind if kind in _COLLECTIONS else next(b for b in kind.__mro__ if b in _COLLECTIONS)
    duplicate = base.__new__(kind)
    if base is defaultdict:
        duplicate.default_factory = value.default_factory
    elif base is deque:
        deque.__init__(duplicate, (), value.maxlen)
    return duplicate


def _is_plain_object(kind: type) -> bool:
    """False for singletons, and for the standard library's handles, which a copy would split."""
    if issubclass(kind, _PLAIN_STDLIB):
        return True
    if issubclass(kind, (type, enum.Enum, ModuleType)):
        return False
    module = str(kind.__module__)
    is_stdlib = module.partition(".")[0] in sys.stdlib_module_names
    return not (is_stdlib or module.startswith(("torch._", "numpy", *_SYMBOLIC)))


@functools.lru_cache(maxsize=1024)
def _own_copy_for(kind: type) -> Callable[[Any], Any] | None:
    """How to copy an array or a random generator. Any other foreign object is shared."""
    if issubclass(kind, torch.Generator):
        return lambda value: torch.Generator(value.device).set_state(value.get_state())
    if issubclass(kind, _SELF_CONTAINED) and not issubclass(kind, random.SystemRandom):
        return copy.copy
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return lambda value: value.copy(order="K")
    return copy.deepcopy if str(kind.__module__).startswith("numpy.random") else None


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
        if isinstance(value, (nn.Module, Tensor, Iterator, *_COLLECTIONS)) or is_tensordict(value)
    ]


def _is_bulky(value: Any) -> bool:
    """Whether a value holds many entries or a large array, apart from those in modules."""
    if _reader_for(type(value)) is None:  # most attributes
        return False
    room, level = _MANY_ENTRIES, [value]
    for _ in range(_MAX_DEPTH):
        holders, level = level, []
        for holder in holders:
            if read := _reader_for(type(holder)):
                parts = read(holder)
                if (room := room - len(parts)) < 0:
                    return True
                level += parts
        if not level:
            break
    return False


def _find_reader(kind: type) -> Callable[[Any], Any] | None:
    """How to list what a value of this class holds. Weights and code are never deferred."""
    if issubclass(kind, dict):
        return dict.values
    if kind in (list, tuple, deque, set):
        return lambda holder: holder
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return lambda array: range(array.nbytes // _BYTES_FOR_AN_ENTRY)
    if issubclass(kind, Iterator) and not kind.__dictoffset__:
        return gc.get_referents
    is_tensordict = getattr(sys.modules.get("tensordict"), "TensorDict", None) is kind
    if issubclass(kind, (Tensor, Callable)) or is_tensordict or not kind.__dictoffset__:  # type: ignore[arg-type]
        return None
    return lambda holder: object.__getattribute__(holder, "__dict__").values()


_reader_for: Callable[[type], Callable[[Any], Any] | None] = functools.lru_cache(1024)(_find_reader)


class DeferredName(str):
    """An attribute's name in a module's ``__dict__``, which copies the value when it is looked up.

    Python compares this key with the name that it looks for, or hashes it, before it reads the
    value. So the forward gets a real list, and the module keeps its class.

    The plain ways do not serve. Copying at once makes a summary of a model with a replay list of
    100,000 entries 20 times slower, which is seconds. Sharing the list would let a forward append
    to the user's. A property needs a subclass, which fails ``type(module) is Net``, and
    ``vars(module)`` goes past it.
    """

    _pending: tuple[nn.Module, Any, Callable[[Any], Any]] | None = None

    def __eq__(self, other: object) -> bool:
        if is_equal := str.__eq__(self, other) is True:
            self.fill()
        return is_equal

    def __hash__(self) -> int:
        self.fill()
        return str.__hash__(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str.__str__(self),)

    def fill(self, with_copy: bool = True) -> None:
        """Gives the attribute its value, unless it has one: the copy, or else the original."""
        with _LOCK:
            pending, self._pending = self._pending, None
            if pending is not None:
                module, original, copy = pending
                vars(module)[self] = copy(original) if with_copy else original


class _StandIn:
    """A proxy for a deferred value, seen by code that iterates over ``vars(module).values()``."""

    __slots__ = ("_value",)

    def __init__(self, value: Callable[[], Any]) -> None:
        self._value = value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # isinstance asks for this
        return type(self._value())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value(), name)

    def __iter__(self) -> Iterator[Any]:
        yield from self._value()

    def __len__(self) -> int:
        return len(self._value())

    def __getitem__(self, key: Any) -> Any:
        return self._value()[key]

    def __setitem__(self, key: Any, item: Any) -> None:
        self._value()[key] = item

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._value().__reduce_ex__(protocol)


def defer(module: nn.Module, name: str, copy: Callable[[Any], Any]) -> DeferredName:
    """Replaces a module's attribute with ``copy`` of it, once something asks for it."""
    state, key = module.__dict__, DeferredName(name)
    original = state.pop(name)
    state[key] = _StandIn(functools.partial(copy, original))
    key._pending = (module, original, copy)
    return key
