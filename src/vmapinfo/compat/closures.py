"""The one reader of what a function carries with it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

# The callables that can carry values.
CLOSURES = (FunctionType, MethodType, partial)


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
