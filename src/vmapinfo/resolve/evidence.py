"""Tells whether a module's code swaps weights into other modules at all."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType

from torch import nn

from vmapinfo.compat.closures import CLOSURES, captured, names_in, used_globals
from vmapinfo.compat.extensible import Extensible

_SWAPPING = frozenset({"to_module", "functional_call", "make_functional"})
# Base classes whose own code says nothing about a subclass.
_GENERIC = ("torch.", "tensordict.nn.common", "builtins")
_HELPER_DEPTH = 2


@Extensible
def is_known_to_swap(module: nn.Module) -> bool:
    """Whether the module is of a library's class that never runs its template's own weights."""
    return False


def swaps_weights(module: nn.Module) -> bool:
    """A working layer beside weights of the same shapes is presumed a template if this holds."""
    namespaces = [
        vars(cls) for cls in type(module).__mro__ if not cls.__module__.startswith(_GENERIC)
    ]
    values = [value for namespace in (vars(module), *namespaces) for value in namespace.values()]
    seen: dict[int, int] = {}
    return any(_swaps(value, _HELPER_DEPTH, seen) for value in values)


def _swaps(value: object, depth: int, seen: dict[int, int]) -> bool:
    """``seen`` has the depth to which each callable has been followed."""
    if isinstance(value, (MethodType, staticmethod, classmethod)):
        value = value.__func__
    if not isinstance(value, CLOSURES) or seen.get(id(value), -1) >= depth:
        return False
    seen[id(value)] = depth
    if not isinstance(value, FunctionType):  # a partial
        return any(_swaps(part, depth, seen) for _, part in captured(value))
    if not _SWAPPING.isdisjoint((value.__name__, *names_in(value.__code__))):
        return True
    # A function keeps its own name under whatever name it was imported.
    helpers = [helper for helper in _helpers(value) if isinstance(helper, CLOSURES)]
    return any(getattr(helper, "__name__", "") in _SWAPPING for helper in helpers) or (
        depth > 0 and any(_swaps(helper, depth - 1, seen) for helper in helpers)
    )


def _helpers(function: FunctionType) -> Iterator[object]:
    yield vars(function).get("__wrapped__")
    for value in (*used_globals(function).values(), *(v for _, v in captured(function))):
        yield value
        if isinstance(value, ModuleType) and not f"{value.__name__}.".startswith(_GENERIC):
            yield from map(vars(value).get, names_in(function.__code__))
