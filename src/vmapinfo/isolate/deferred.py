"""Puts off copying a module's bulky attribute, such as a replay list, until it is looked up."""

from __future__ import annotations

import functools
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

# Below these, copying at once takes a few milliseconds at most.
_MANY_ENTRIES = 512
_BYTES_FOR_AN_ENTRY = 2**13
_MAX_DEPTH = 4
_LOCK = threading.RLock()  # a forward's threads may look up attributes at the same time


def is_bulky(value: Any) -> bool:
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
    """How to list what a value of this class holds. Weights and code are never put off."""
    if issubclass(kind, dict):
        return dict.values
    if kind in (list, tuple, deque, set):
        return lambda holder: holder
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return lambda array: range(array.nbytes // _BYTES_FOR_AN_ENTRY)
    is_tensordict = getattr(sys.modules.get("tensordict"), "TensorDict", None) is kind
    if issubclass(kind, (Tensor, Callable)) or is_tensordict or not kind.__dictoffset__:  # type: ignore[arg-type]
        return None
    return lambda holder: object.__getattribute__(holder, "__dict__").values()


_reader_for: Callable[[type], Callable[[Any], Any] | None] = functools.lru_cache(1024)(_find_reader)


class DeferredName(str):
    """An attribute's name in a module's ``__dict__``, which copies the value when it is looked up.

    Python compares this key with the name that it looks for, or hashes it, before it reads the
    value. So the forward gets a real list, and the module keeps its class.
    """

    _pending: tuple[dict[str, Any], Any, Callable[[Any], Any]] | None = None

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
                state, original, copy = pending
                state[self] = copy(original) if with_copy else original


class StandIn:
    """What code sees that goes through the values of ``vars(module)``, and so names nothing."""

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
    state[key] = StandIn(functools.partial(copy, original))
    key._pending = (state, original, copy)
    return key
