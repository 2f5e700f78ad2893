"""Weights whose tensor does not show their real shape, dtype or bytes, such as quantized ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo.compat.extensible import Extensible
from vmapinfo.layer import Note, Shape

FLOAT4_PAIRS = getattr(torch, "float4_e2m1fn_x2", None)


class Encoding(NamedTuple):
    """A weight as its layer computes with it, and what it takes to store."""

    shape: Shape
    dtype: str  # of the stored values, such as "int8" or "nf4"
    nbytes: int  # scales and zero points included
    decode: Callable[[], Tensor] | None = None  # gives its values, as a plain tensor
    stored_values: int | None = None  # of a sparse weight in a file
    note: Note | None = None  # what a file leaves in doubt about it


@Extensible
def encoding_of(tensor: Tensor, layer: nn.Module | None, /) -> Encoding | None:
    """Asked about tensor subclasses and packed dtypes. ``layer`` is the module that holds one."""
    if tensor.dtype is FLOAT4_PAIRS:
        *rows, pairs = tensor.shape or (1,)
        return Encoding((*rows, 2 * pairs), dtype_name(tensor.dtype), tensor.numel())
    return None


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors in a subclass that lists its parts, as torch.compile asks it to."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])  # type: ignore[attr-defined]
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


def inner_bytes(tensor: Tensor) -> int:
    return sum(part.numel() * part.element_size() for part in inner_tensors(tensor))
