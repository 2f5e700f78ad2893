"""Each member's statistics, computed across the stack in pieces that fit a processor's cache."""

from __future__ import annotations

import math
from base64 import b64encode
from collections.abc import Callable, Iterator
from functools import cache
from hashlib import shake_128
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vmapinfo.analysis.blocks import Block, blocks, by_member, has_values
from vmapinfo.compat.tensors import is_dense
from vmapinfo.layer import Stats
from vmapinfo.resolve.node import Slot

Array = np.ndarray[Any, Any]
Advance = Callable[[int], None]

_BUCKETS = 31  # a prime, so that a row or a column of a weight falls into all of them
_PIECE = _BUCKETS * 2**11
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Odd 64-bit constants. Stored summaries hold checksums, so these can never change.
_STEP, _MIX = 0x9E3779B97F4A7C15, np.uint64(0x2545F4914F6CDD1D)
_HALF = np.uint64(32)


def measure(slots: list[Slot], advance: Advance | None = None) -> dict[str, Stats]:
    """Statistics by weight path, for every weight that has values and is not a tie."""
    return {s.path: stats_of(s, advance) for s in slots if s.count and has_values(s)}


def stats_of(slot: Slot, advance: Advance | None = None) -> Stats:
    """``advance`` is told how many bytes each block had."""
    levels = len(slot.axes)
    sums = Sums(by_member(slot), levels, advance, identify=True)
    gradient = slot.tensor.grad if slot.tensor.is_leaf and not slot.encoding else None
    if gradient is not None and gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    grad_norm = grad_non_finite = None
    if gradient is not None and is_dense(gradient) and not gradient.is_meta:
        of_gradient = Sums(by_member(slot, gradient), levels)
        grad_norm = _floats(np.sqrt(of_gradient.squares))
        grad_non_finite = tuple(of_gradient.non_finite.tolist())
    return Stats(
        _floats(sums.mean),
        _floats(np.sqrt(sums.spread / max(sums.each - 1, 1))),
        _floats(np.sqrt(sums.squares)),
        tuple(sums.non_finite.tolist()),
        tuple(f"{value:016x}" for value in sums.checksum.tolist()),
        grad_norm,
        grad_non_finite,
        _encode(sums.sketch),
    )


def count_non_finite(tensor: Tensor, levels: int, advance: Advance | None = None) -> list[int]:
    """For each member, how many values are NaN or infinite."""
    return list(Sums(tensor, levels, advance).non_finite.tolist())


def _floats(values: Array) -> tuple[float, ...]:
    # One NaN object for all, so that equal summaries compare equal.
    return tuple(value if value == value else math.nan for value in values.tolist())


class Sums:
    """One pass over a tensor whose first ``levels`` dimensions are stacks: sums for each member.

    ``identify`` adds what tells one set of values from another, which takes most of the time.
    """

    def __init__(
        self, tensor: Tensor, levels: int, advance: Advance | None = None, identify: bool = False
    ) -> None:
        members, self.each = math.prod(tensor.shape[:levels]), math.prod(tensor.shape[levels:])
        self.mean, self.spread, self.squares = np.zeros((3, members))
        self.non_finite = np.zeros(members, np.int64)
        self.checksum = np.zeros(members, np.uint64)
        self.sketch = np.zeros((members, min(self.each, _BUCKETS) if identify else 0))
        with np.errstate(all="ignore"):
            for block in blocks(tensor, levels):
                for member, start, piece in _pieces(block):
                    rows = slice(member, member + len(piece))
                    values = _copy(piece.abs() if piece.is_complex() else piece, torch.float64)
                    if identify:
                        self.checksum[rows] += _checksum(piece, start)
                        self.sketch[rows] += _sketch(values, start)[:, : self.each]
                    self._add_moments(rows, start, values)
                if advance:
                    advance(block.values.nbytes)

    def _add_moments(self, rows: slice, seen: int, values: Array) -> None:
        size = values.shape[1]
        squares = np.einsum("ij,ij->i", values, values)
        self.squares[rows] += squares
        if not np.isfinite(squares).all():
            self.non_finite[rows] += size - np.isfinite(values).sum(1)
        mean = np.einsum("ij->i", values) / size
        shift = mean - self.mean[rows]
        values -= mean[:, None]
        # Merging the pieces' spreads avoids the cancellation in E[x²] - E[x]².
        between = shift**2 * (seen * size / (seen + size))
        self.spread[rows] += np.einsum("ij,ij->i", values, values) + between
        self.mean[rows] += shift * (size / (seen + size))


def _pieces(block: Block) -> Iterator[Block]:
    """Cuts a block so that no piece crosses a multiple of ``_PIECE`` within a member."""
    members, size = block.values.shape
    step = max(1, _PIECE // size)
    for row in range(0, members, step):
        for edge in range(-(block.start % _PIECE), size, _PIECE):
            column = max(edge, 0)
            values = block.values[row : row + step, column : edge + _PIECE]
            yield Block(block.member + row, block.start + column, values)


def _copy(values: Tensor, dtype: torch.dtype) -> Array:
    """Always a copy: torch never again resizes a storage that NumPy has seen."""
    return values.to(dtype, copy=True, memory_format=torch.contiguous_format).numpy()


def _checksum(piece: Tensor, start: int) -> Array:
    """Depends on every bit and its position: moments would miss swapped or negated values."""
    width = min(piece.element_size(), 8)
    words = piece.contiguous().reshape(-1).view(_BITS[width]).view(len(piece), -1)
    mixed = _copy(words, torch.int64).view(np.uint64)
    mixed += _steps()[: mixed.shape[1]]
    mixed += np.uint64(start * (piece.element_size() // width) * _STEP % 2**64)
    mixed ^= mixed >> _HALF
    mixed *= _MIX
    mixed ^= mixed >> _HALF
    total: Array = mixed.sum(1) * _MIX
    return total


def _sketch(values: Array, start: int) -> Array:
    """Adds each value, with a fixed random sign, to one of a few buckets.

    Two such sketches are about as far apart as the values are (a count sketch).
    """
    turn, column = divmod(start, _PIECE)
    size, before = values.shape[1], column % _BUCKETS
    if before or size % _BUCKETS:
        padded = np.zeros((len(values), -(-(before + size) // _BUCKETS) * _BUCKETS))
        padded[:, before : before + size] = values
        values = padded
    signs = _signs()[column // _BUCKETS :][: values.shape[1] // _BUCKETS]
    sums: Array = np.einsum("mij,ij->mj", values.reshape(len(values), -1, _BUCKETS), signs)
    return sums * _random_signs(f"piece {turn}", _BUCKETS)


@cache
def _signs() -> Array:
    return _random_signs("elements", _PIECE).reshape(-1, _BUCKETS)


def _random_signs(seed: str, count: int) -> Array:
    """From a hash, which unlike a library's generator is the same in every version."""
    signs: Array = np.frombuffer(shake_128(seed.encode()).digest(count), np.uint8) % 2 * 2.0 - 1
    return signs


def _encode(sketch: Array) -> tuple[str, ...]:
    with np.errstate(over="ignore"):
        return tuple(b64encode(row.tobytes()).decode() for row in sketch.astype("<f4"))


@cache
def _steps() -> Array:
    return np.arange(1, 2 * _PIECE + 1, dtype=np.uint64) * np.uint64(_STEP)
