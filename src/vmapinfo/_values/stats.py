"""Each member's statistics, computed across the stack in pieces that fit a processor's cache."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vmapinfo._compat.tensors import is_dense
from vmapinfo._resolve.tree import Slot
from vmapinfo._summary.layer import Stats
from vmapinfo._values.blocks import (
    Block,
    blocks,
    by_member,
    gradient_of,
    has_values,
    require_stored,
)
from vmapinfo._values.fingerprints import (
    BUCKETS,
    PIECE,
    Array,
    as_array,
    checksums,
    sketch_texts,
    sketches,
    words_of,
)
from vmapinfo._values.progress import Advance, ignore

_MAX_THREADS = 4  # more would only wait for the GIL
_ELEMENTS_PER_THREAD = 2**19  # at least


def measure(slots: list[Slot], advance: Advance = ignore) -> dict[str, Stats]:
    """Statistics by weight path, for every weight that has values and is not a tie."""
    return {s.path: stats_of(s, advance) for s in slots if s.count and has_values(s)}


def stats_of(slot: Slot, advance: Advance = ignore, *, fingerprints: bool = True) -> Stats:
    """``advance`` is told how many bytes each block had.

    Without ``fingerprints``, which take most of the time, checksums and sketches mean nothing.
    """
    levels = len(slot.axes)
    sums = _Sums(by_member(slot), levels, advance, fingerprints)
    gradient = None if slot.encoding else gradient_of(slot)
    if gradient is not None and gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    grad_norm = grad_non_finite = None
    if gradient is not None and is_dense(gradient) and not gradient.is_meta:
        of_gradient = _Sums(by_member(slot, gradient), levels)
        grad_norm = _floats(np.sqrt(of_gradient.squares))
        grad_non_finite = tuple(of_gradient.non_finite.tolist())
    return Stats(
        _floats(sums.mean),
        _floats(np.sqrt(sums.deviations / max(sums.each - 1, 1))),
        _floats(np.sqrt(sums.squares)),
        tuple(sums.non_finite.tolist()),
        tuple(f"{value:016x}" for value in sums.checksum.tolist()),
        grad_norm,
        grad_non_finite,
        sketch_texts(sums.sketch),
    )


def side_by_side(parts: Sequence[Stats]) -> Stats:
    """The statistics of a list's modules, as if stacked. An unused one has a zero gradient."""
    columns: list[Any] = []
    for field in fields(Stats):
        found = [getattr(part, field.name) for part in parts]
        columns.append(tuple(v for each in found for v in each or (0,)) if any(found) else None)
    return Stats(*columns)


def count_non_finite(tensor: Tensor, levels: int, advance: Advance = ignore) -> list[int]:
    """For each member, how many values are NaN or infinite."""
    require_stored(tensor, "a tensor")
    return list(_Sums(tensor, levels, advance).non_finite.tolist())


def _floats(values: Array) -> tuple[float, ...]:
    # One NaN object for all, so that equal summaries compare equal.
    return tuple(value if value == value else math.nan for value in values.tolist())


class _Sums:
    """One pass over a tensor whose first ``levels`` dimensions are stacks: sums for each member.

    ``deviations`` is the sum of squared deviations from the mean. The checksum and the sketch are
    computed only with ``fingerprints``.
    """

    def __init__(
        self, tensor: Tensor, levels: int, advance: Advance = ignore, fingerprints: bool = False
    ) -> None:
        members, self.each = math.prod(tensor.shape[:levels]), math.prod(tensor.shape[levels:])
        self.mean, self.deviations, self.squares = np.zeros((3, members))
        self.non_finite = np.zeros(members, np.int64)
        self.checksum = np.zeros(members, np.uint64)
        self.sketch = np.zeros((members, min(self.each, BUCKETS) if fingerprints else 0))
        threads = min(torch.get_num_threads(), _MAX_THREADS, tensor.numel() // _ELEMENTS_PER_THREAD)
        with ExitStack() as stack:
            stack.enter_context(np.errstate(all="ignore"))
            map_pieces = (
                stack.enter_context(ThreadPoolExecutor(threads)).map if threads > 1 else map
            )
            pending: Iterable[_PieceSums] = ()
            for block in blocks(tensor, levels):  # read while the block before is being summed
                self._merge(pending)
                pending = map_pieces(_sum_piece, _pieces(block, fingerprints))
                advance(block.values.nbytes)
            self._merge(pending)

    def _merge(self, pieces: Iterable[_PieceSums]) -> None:
        for piece in pieces:
            rows, seen, size = piece.rows, piece.start, piece.size
            shift = piece.mean - self.mean[rows]
            # Merging the pieces' deviations avoids the cancellation in E[x²] - E[x]².
            self.deviations[rows] += piece.deviations + shift**2 * (seen * size / (seen + size))
            self.mean[rows] += shift * (size / (seen + size))
            self.squares[rows] += piece.squares
            self.non_finite[rows] += piece.non_finite
            if piece.checksum is not None and piece.sketch is not None:
                self.checksum[rows] += piece.checksum
                self.sketch[rows] += piece.sketch[:, : self.each]


class _PieceSums(NamedTuple):
    rows: slice
    start: int
    size: int
    mean: Array
    deviations: Array
    squares: Array
    non_finite: Array | int
    checksum: Array | None
    sketch: Array | None


class _Piece(NamedTuple):
    """A part of a ``Block``, as views. ``words`` are there if fingerprints are wanted."""

    member: int
    start: int
    values: Array
    words: Array | None


def _sum_piece(piece: _Piece) -> _PieceSums:
    member, start, values, words = piece
    checksum = None if words is None else checksums(words, start)  # first: it fills the cache
    values = values.astype(np.float64, order="C")
    rows, size = slice(member, member + len(values)), values.shape[1]
    with np.errstate(all="ignore"):
        squares = np.einsum("ij,ij->i", values, values)
        non_finite = 0 if np.isfinite(squares).all() else size - np.isfinite(values).sum(1)
        mean = np.einsum("ij->i", values) / size
        sketch = None if words is None else sketches(values, start)
        deviations = squares - size * mean**2
        # That difference is precise unless it cancels, which it rarely does: weights lie around 0.
        if not (is_precise := (deviations >= squares / 2) & (deviations < np.inf)).all():
            values -= mean[:, None]
            deviations = np.where(is_precise, deviations, np.einsum("ij,ij->i", values, values))
    return _PieceSums(rows, start, size, mean, deviations, squares, non_finite, checksum, sketch)


def _pieces(block: Block, fingerprints: bool) -> Iterator[_Piece]:
    """Cuts a block so that no piece crosses a multiple of ``PIECE`` within a member."""
    members, size = block.values.shape
    plain = block.values.detach().resolve_conj().resolve_neg()
    words = words_of(plain) if fingerprints else None
    real = plain.abs() if plain.is_complex() else plain
    values = as_array(real if real.element_size() >= 4 else real.float())  # NumPy lacks bfloat16
    step = max(1, PIECE // size)
    for row in range(0, members, step):
        for edge in range(-(block.start % PIECE), size, PIECE):
            column = max(edge, 0)
            part = (slice(row, row + step), slice(column, edge + PIECE))
            bits = None if words is None else words[part]
            yield _Piece(block.member + row, block.start + column, values[part], bits)
