"""Tells whether a module's code swaps weights into other modules at all."""

from __future__ import annotations

from types import FunctionType

from torch import nn

from vmapinfo.compat.closures import names_in, used_globals

_SWAPPING = frozenset({"to_module", "functional_call", "make_functional"})
# Base classes whose own code says nothing about a subclass.
_GENERIC = ("torch.", "tensordict.nn.common", "builtins")
_HELPER_DEPTH = 2


def swaps_weights(module: nn.Module) -> bool:
    """A working layer beside weights of the same shapes is a template only if this holds."""
    namespaces = [
        vars(cls) for cls in type(module).__mro__ if not cls.__module__.startswith(_GENERIC)
    ]
    values = [value for namespace in (vars(module), *namespaces) for value in namespace.values()]
    functions = [
        getattr(value, "__func__", value)
        for value in values
        if not isinstance(value, nn.Module) and callable(value)
    ]
    return any(_mentions_swapping(function, _HELPER_DEPTH) for function in functions)


def _mentions_swapping(function: object, depth: int) -> bool:
    if not isinstance(function, FunctionType):
        return False
    if not _SWAPPING.isdisjoint(names_in(function.__code__)):
        return True
    helpers = [*used_globals(function).values(), vars(function).get("__wrapped__")]
    return depth > 0 and any(_mentions_swapping(helper, depth - 1) for helper in helpers)
