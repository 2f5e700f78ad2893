"""Puts into words the options that decide a module's output, the same in every process."""

from __future__ import annotations

import enum
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

from torch import Tensor, nn

from vmapinfo.compat.extensible import Extensible
from vmapinfo.compat.tensors import is_dense

_LONGEST = 120


@Extensible
def options_of(module: nn.Module) -> Mapping[str, Any]:
    """The options, by name, that change the module's output and that its repr leaves out."""
    return {}


def behaviour(module: nn.Module) -> tuple[str, ...]:
    """The module's options as "name=value", such as a policy's distribution and its bounds."""
    options = options_of(module)
    return tuple(sorted(_entries(options, ""))) if options else ()


def _entries(options: Mapping[Any, Any], prefix: str) -> Iterator[str]:
    for key, value in options.items():
        name = prefix + (".".join(map(str, key)) if isinstance(key, tuple) else str(key))
        if isinstance(value, Mapping):
            yield from _entries(value, f"{name}.")
            continue
        text = _text(value)
        if len(text) > _LONGEST:
            text = f"{text[:40]}… (checksum {zlib.crc32(text.encode()):08x})"
        yield f"{name}={text}"


def _text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, (bool, str, Integral)):
        return str(value)
    if isinstance(value, Real):
        return f"{float(value):.7g}"  # a float32 bound reads like the number it was made from
    if isinstance(value, Tensor) and (value.requires_grad or value.is_meta or not is_dense(value)):
        return "learned" if value.requires_grad else "?"
    if hasattr(value, "tolist") and hasattr(value, "reshape") and not isinstance(value, type):
        numbers = value.reshape(-1).tolist()
        return _text(numbers[0] if len(set(numbers)) == 1 else numbers)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, partial):
        arguments = [*map(_text, value.args), *sorted(_entries(value.keywords, ""))]
        return f"{_text(value.func)}({', '.join(arguments)})"
    return str(getattr(value, "__name__", type(value).__name__))
