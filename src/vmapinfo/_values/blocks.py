"""Reads a weight's values in blocks of bounded size, from a live tensor or from a file.

A weight in a file is a meta tensor whose storage knows how to read any view of it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

from torch import Tensor

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.tensors import FILE_READER, is_dense, is_lazy, view_base
from vmapinfo._resolve.tree import Slot

Reader = Callable[[Tensor], Tensor]

BLOCK_ELEMENTS = 2**21
_MAX_REPEATS = 2**32  # elements beyond those that are stored; reading so many takes half a minute
_NO_ARITHMETIC = re.compile(r"torch\.(bits|float4|u?int[1-7]$)")


class Block(NamedTuple):
    """Some whole members, or consecutive elements of one member."""

    member: int
    """The first row's member, counted over all stacks, the outermost first."""
    start: int
    """The first column's position among a member's elements."""
    values: Tensor
    """[members, elements] on the CPU. It may be the model's own memory, so never write to it."""


def set_reader(tensor: Tensor, reader: Reader) -> Tensor:
    """Gives values to a meta tensor, and to every view of its storage."""
    setattr(tensor.untyped_storage(), FILE_READER, reader)
    return tensor


def _reader(tensor: Tensor) -> Reader | None:
    return getattr(tensor.untyped_storage(), FILE_READER, None) if is_dense(tensor) else None


def is_readable(tensor: Tensor) -> bool:
    if is_lazy(tensor) or _NO_ARITHMETIC.match(str(tensor.dtype)):
        return False
    return not tensor.is_meta or _reader(tensor) is not None


def has_values(slot: Slot) -> bool:
    if slot.tensor.is_meta:
        return is_readable(slot.tensor)
    return slot.has_values and (slot.encoding is not None or is_readable(slot.tensor))


def fetch(tensor: Tensor) -> Tensor:
    """All of a tensor's values, on the CPU."""
    reader = _reader(tensor) if tensor.is_meta else None
    return reader(tensor) if reader else tensor.cpu()


def require_stored(tensor: Tensor, name: str) -> None:
    """A view can repeat a few bytes so often that reading it would never end."""
    if tensor.numel() <= _MAX_REPEATS or not is_dense(tensor):
        return
    sides = zip(tensor.shape, tensor.stride(), strict=True)
    stored = 1 + sum((size - 1) * stride for size, stride in sides)
    if tensor.numel() - stored > _MAX_REPEATS:
        raise InvalidInputError(
            f"{name} is expanded to {tensor.numel():,} elements from {stored:,}, which are too "
            "many to read. Keep it unexpanded, or summarize without stats=True"
        )


def by_member(slot: Slot, tensor: Tensor | None = None) -> Tensor:
    """The slot's values, or ``tensor`` in their place, with a leading dimension for each stack."""
    if tensor is None:
        tensor = slot.tensor if slot.tensor.is_meta else slot.values()
    assert tensor is not None
    require_stored(tensor, repr(slot.path))
    tensor = slot.share(tensor)
    for axis, present in enumerate(slot.axes):
        tensor = tensor if present else tensor.unsqueeze(axis)
    if not slot.axes:
        return tensor
    sizes = [stack.size for stack in slot.node.stacks]
    return tensor.expand(*sizes, *tensor.shape[len(sizes) :])


def trained_tensor(slot: Slot) -> Tensor:
    """What an optimizer holds: the weight, or the flat population that it is a view of."""
    tensor = slot.tensor
    base = view_base(tensor) if type(tensor) is Tensor and is_dense(tensor) else None
    if base is None or (base.dtype, base.requires_grad) != (tensor.dtype, tensor.requires_grad):
        return tensor
    return base


def share_of(slot: Slot, whole: Tensor) -> Tensor | None:
    """The weight's part of a gradient or a moment of its ``trained_tensor``."""
    view, base = slot.tensor, trained_tensor(slot)
    if view is base:
        return whole
    if not is_dense(whole) or (whole.shape, whole.stride()) != (base.shape, base.stride()):
        return None
    start = whole.storage_offset() + view.storage_offset() - base.storage_offset()
    return whole.as_strided(view.shape, view.stride(), start)


def gradient_of(slot: Slot) -> Tensor | None:
    held = trained_tensor(slot)
    return share_of(slot, held.grad) if held.is_leaf and held.grad is not None else None


def _chunks(tensor: Tensor, most: int, dim: int = 0) -> Iterator[Tensor]:
    """Views of at most ``most`` elements that cover a tensor in order, cut from ``dim`` on."""
    if not tensor.numel():
        return
    if tensor.numel() <= most or dim == tensor.dim():
        yield tensor
        return
    for part in tensor.split(max(1, most * tensor.shape[dim] // tensor.numel()), dim):
        yield from _chunks(part, most, dim + 1)


def blocks(tensor: Tensor, levels: int) -> Iterator[Block]:
    """A tensor whose first ``levels`` dimensions are stacks, one member after another."""
    each, position = prod(tensor.shape[levels:]), 0
    for part in _chunks(tensor, BLOCK_ELEMENTS):
        values = fetch(part).reshape(-1, min(part.numel(), each))
        yield Block(*divmod(position, each), values)
        position += part.numel()


def member_blocks(slot: Slot) -> Iterator[Block]:
    """A weight's values, one member after another."""
    return blocks(by_member(slot), len(slot.axes))


def member_columns(slot: Slot) -> Iterator[Tensor]:
    """[all members, some elements]: the same elements of every member, side by side."""
    tensor, levels = by_member(slot), len(slot.axes)
    for part in _chunks(tensor, BLOCK_ELEMENTS, levels):
        yield fetch(part).reshape(prod(tensor.shape[:levels]), -1)
