"""Each member's statistics, computed across the stack in blocks of bounded size."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from vmapinfo.compat.tensors import is_dense, is_lazy
from vmapinfo.layer import Stats
from vmapinfo.resolve.node import Slot

_BLOCK = 2**18
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Odd 64-bit constants, as signed integers: torch's integer arithmetic wraps around.
_STEP, _MIX = -0x61C8864680B583EB, 0x2545F4914F6CDD1D


def measure(slots: list[Slot]) -> dict[str, Stats]:
    """Statistics by weight path, for every weight that has values and is not a tie."""
    found = {}
    for slot in slots:
        tensor = slot.tensor
        if is_lazy(tensor) or tensor.is_meta or not slot.count:
            continue
        mean, std, norm, non_finite, checksum = _moments(_by_member(tensor, slot), len(slot.axes))
        grad_norm = grad_non_finite = None
        if tensor.is_leaf and tensor.grad is not None:
            grad = _moments(_by_member(tensor.grad, slot), len(slot.axes), with_checksum=False)
            grad_norm, grad_non_finite = _floats(grad[2]), tuple(grad[3].tolist())
        found[slot.path] = Stats(
            _floats(mean),
            _floats(std),
            _floats(norm),
            tuple(non_finite.tolist()),
            tuple(f"{value % 2**64:016x}" for value in checksum.tolist()),
            grad_norm,
            grad_non_finite,
        )
    return found


def _floats(values: Tensor) -> tuple[float, ...]:
    # One NaN object for all, so that equal summaries compare equal.
    return tuple(value if value == value else math.nan for value in values.tolist())


def _by_member(tensor: Tensor, slot: Slot) -> Tensor:
    """A view with one leading dimension for each enclosing stack."""
    tensor = tensor.detach()
    if not is_dense(tensor):
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    for axis, present in enumerate(slot.axes):
        tensor = tensor if present else tensor.unsqueeze(axis)
    return (
        tensor.expand(*(stack.size for stack in slot.node.stacks), *tensor.shape[len(slot.axes) :])
        if slot.axes
        else tensor
    )


def _row_blocks(tensor: Tensor, levels: int) -> Iterator[Tensor]:
    """Runs of whole members, in order."""
    members = math.prod(tensor.shape[:levels])
    if members == 1:
        yield tensor[(0,) * levels][None]
    elif tensor.numel() <= _BLOCK:
        yield tensor.flatten(0, levels - 1)
    elif len(tensor) == 1:
        yield from _row_blocks(tensor[0], levels - 1)
    else:
        for part in tensor.split(max(1, _BLOCK * len(tensor) // tensor.numel())):
            yield from _row_blocks(part, levels)


def _column_blocks(rows: Tensor) -> Iterator[Tensor]:
    """Runs of the rows' elements, in order."""
    if rows.numel() <= _BLOCK or rows.dim() == 1:
        yield rows.reshape(len(rows), -1)
    elif rows.shape[1] == 1:
        yield from _column_blocks(rows[:, 0])
    else:
        for part in rows.split(max(1, _BLOCK * rows.shape[1] // rows.numel()), 1):
            yield from _column_blocks(part)


def _moments(tensor: Tensor, levels: int, with_checksum: bool = True) -> list[Tensor]:
    parts = [_row_moments(rows, with_checksum) for rows in _row_blocks(tensor, levels)]
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _row_moments(rows: Tensor, with_checksum: bool) -> tuple[Tensor, ...]:
    mean, spread, squares = torch.zeros(3, len(rows), dtype=torch.float64, device="cpu")
    non_finite, checksum = torch.zeros(2, len(rows), dtype=torch.int64, device="cpu")
    seen = 0
    for block in _column_blocks(rows):
        block = block.cpu()
        values = (block.abs() if block.is_complex() else block).double()
        size = values.shape[1]
        block_mean = values.mean(1)
        shift = block_mean - mean
        # Merging the blocks' spreads avoids the cancellation in E[x²] - E[x]².
        spread += (values - block_mean[:, None]).square_().sum(1) + shift**2 * (
            seen * size / (seen + size)
        )
        mean += shift * (size / (seen + size))
        squares += values.square().sum(1)
        non_finite += size - values.isfinite().sum(1)
        if with_checksum:
            checksum += _checksum(block, seen)
        seen += size
    return mean, (spread / max(seen - 1, 1)).sqrt(), squares.sqrt(), non_finite, checksum


def _checksum(block: Tensor, offset: int) -> Tensor:
    """Depends on every bit and its position: moments would miss swapped or negated values."""
    width = min(block.element_size(), 8)
    bits = block.contiguous().reshape(-1).view(_BITS[width]).view(len(block), -1).long()
    offset *= block.element_size() // width
    mixed = bits + torch.arange(offset + 1, offset + 1 + bits.shape[1], device="cpu") * _STEP
    for _ in range(2):
        mixed ^= (mixed >> 32) & 0xFFFFFFFF
        mixed *= _MIX
    return mixed.sum(1)
