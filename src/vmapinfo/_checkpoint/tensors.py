"""Saved tensors: meta tensors with a file's shapes, strides and ties, read only on demand."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._checkpoint.io import Source
from vmapinfo._compat.tensors import is_lazy, span, storage_id
from vmapinfo._resolve.tree import Encoding, dtype_name
from vmapinfo._values.blocks import set_reader

Box = tuple[slice, ...]
"""A slice for each dimension of a tensor."""

_ONE_READ = 2**16  # elements; reading past a gap this small is quicker than seeking
_ENCODING = "_vmapinfo_encoding"


def find_dtype(name: str) -> torch.dtype | None:
    dtype = vars(torch).get(name.removeprefix("torch."))  # getattr would import submodules
    return dtype if isinstance(dtype, torch.dtype) else None


def dtype_named(name: str) -> torch.dtype:
    if (dtype := find_dtype(name)) is None:
        raise InvalidInputError(
            f"the checkpoint has the dtype {name}, which this torch lacks; upgrade it"
        )
    return dtype


def storages_of(tensors: Iterable[Tensor]) -> set[int]:
    return {storage_id(tensor) for tensor in tensors if not is_lazy(tensor)}


def without_values(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def stored(source: Source, shape: Sequence[int], dtype: torch.dtype, swap: bool = False) -> Tensor:
    """The row-major tensor at the start of ``source``. ``swap`` reverses the byte order."""
    tensor = without_values(shape, dtype)
    return set_reader(tensor, partial(_read_view, source.part(0, tensor.nbytes), swap))


def _read_view(source: Source, swap: bool, view: Tensor) -> Tensor:
    width, (start, stop) = view.element_size(), span(view)
    if not view.numel():
        return torch.empty(view.shape, dtype=view.dtype, device="cpu")
    if stop - start > max(2 * view.numel(), _ONE_READ):
        # Mostly gaps: split it along the dimension with the largest stride.
        widest = max((dim for dim in range(view.dim()) if view.size(dim) > 1), key=view.stride)
        step = max(1, min(_ONE_READ // view.stride(widest), view.size(widest) // 2))
        values = torch.empty(view.shape, dtype=view.dtype, device="cpu")
        for part, target in zip(view.split(step, widest), values.split(step, widest), strict=True):
            target.copy_(_read_view(source, swap, part))
        return values
    # glibc often cannot reuse torch's aligned blocks, and memory would grow with the weight.
    buffer = np.empty((stop - start) * width, np.uint8)
    source.fill(start * width, buffer.data)
    data = torch.from_numpy(buffer)
    if swap:
        data = data.view(-1, width // 2 if view.is_complex() else width).flip(1).flatten()
    values = data.view(view.dtype).as_strided(view.shape, view.stride())
    values = values.conj_physical() if view.is_conj() else values
    return -values if view.is_neg() else values


def computed(shape: Sequence[int], dtype: torch.dtype, read: Callable[[Box], Tensor]) -> Tensor:
    """A tensor that is not stored in one run of bytes. ``read`` gives any box of its values."""
    tensor = without_values(shape, dtype)
    sizes = tuple(tensor.shape)

    def fill(offset: int, buffer: memoryview) -> None:
        target, start = torch.frombuffer(buffer, dtype=dtype), offset // dtype.itemsize
        for box in _boxes(sizes, start, start + len(target)):
            values = read(box)
            target[: values.numel()].view(values.shape).copy_(values)
            target = target[values.numel() :]

    return stored(Source("a weight", tensor.nbytes, fill), shape, dtype)


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """Covers the elements ``start:stop`` of a row-major tensor with a few boxes."""
    if not shape:
        yield ()
        return
    each = prod(shape[1:])
    while start < stop:
        row, skipped = divmod(start, each)
        if not skipped and (rows := (stop - start) // each):
            yield (slice(row, row + rows), *(slice(0, size) for size in shape[1:]))
            start += rows * each
        else:
            end = min(each, stop - row * each)
            yield from ((slice(row, row + 1), *box) for box in _boxes(shape[1:], skipped, end))
            start = row * each + end


def encoded(values: Tensor, dtype: torch.dtype | str, nbytes: int, **more: Any) -> Tensor:
    """Gives ``values``, and every view of them, the ``Encoding`` that has these fields."""
    encoding = Encoding(tuple(values.shape), dtype_name(dtype), nbytes, **more)
    setattr(values.untyped_storage(), _ENCODING, encoding)
    return values


def saved_encoding(tensor: Tensor) -> Encoding | None:
    found = None if is_lazy(tensor) else getattr(tensor.untyped_storage(), _ENCODING, None)
    return found._replace(shape=tuple(tensor.shape)) if found else None


def is_quantized(tensor: Tensor) -> bool:
    """Whether it is stored in another dtype than the one that its values are read in."""
    encoding = saved_encoding(tensor)
    return encoding is not None and encoding.dtype != dtype_name(tensor.dtype)
