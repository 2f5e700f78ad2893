"""The fingerprints of a member's values: a checksum for equality, and a sketch for distances.

Stored summaries hold both, so neither can ever change. Each is a sum over pieces of the values.
"""

from __future__ import annotations

from base64 import b64encode
from functools import cache, lru_cache
from hashlib import shake_128
from typing import Any

import numpy as np
import torch
from torch import Tensor

Array = np.ndarray[Any, Any]

BUCKETS = 31  # a prime, so that a row or a column of a weight falls into all of them
PIECE = BUCKETS * 2**11  # elements; no piece crosses a multiple of this
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Odd 64-bit constants.
_STEP, _MIX = 0x9E3779B97F4A7C15, np.uint64(0x2545F4914F6CDD1D)
_HALF = np.uint64(32)


def as_array(values: Tensor) -> Array:
    """A view. ``numpy()`` would keep torch from ever resizing the storage again."""
    return np.from_dlpack(values)


def words_of(values: Tensor) -> Array:
    """The bits of [members, elements], as [members, elements, words] of up to 8 bytes."""
    words = values.contiguous().reshape(-1).view(_BITS[min(values.element_size(), 8)])
    return as_array(words).reshape(*values.shape, -1)


def checksums(words: Array, start: int) -> Array:
    """A hash of each member's words and their positions. ``start`` is the first element's."""
    mixed = words.astype(np.int64).reshape(len(words), -1).view(np.uint64)
    mixed += _steps()[: mixed.shape[1]]
    mixed += np.uint64(start * words.shape[2] * _STEP % 2**64)
    mixed ^= (high := mixed >> _HALF)
    mixed *= _MIX
    mixed ^= np.right_shift(mixed, _HALF, out=high)
    total: Array = mixed.sum(1) * _MIX
    return total


def sketches(values: Array, start: int) -> Array:
    """Adds each value, with a fixed random sign, to one of a few buckets.

    Two such sketches are about as far apart as the values are (a count sketch).
    """
    piece, column = divmod(start, PIECE)
    size, before = values.shape[1], column % BUCKETS
    if before or size % BUCKETS:
        padded = np.zeros((len(values), -(-(before + size) // BUCKETS) * BUCKETS))
        padded[:, before : before + size] = values
        values = padded
    signs = _signs()[column // BUCKETS :][: values.shape[1] // BUCKETS]
    sums: Array = np.einsum("mij,ij->mj", values.reshape(len(values), -1, BUCKETS), signs)
    return sums * _random_signs(f"piece {piece}", BUCKETS)


@cache
def _signs() -> Array:
    return _random_signs("elements", PIECE).reshape(-1, BUCKETS)


@lru_cache(maxsize=1024)
def _random_signs(seed: str, count: int) -> Array:
    """From a hash, which unlike a library's generator is the same in every version."""
    signs: Array = np.frombuffer(shake_128(seed.encode()).digest(count), np.uint8) % 2 * 2.0 - 1
    return signs


def sketch_texts(sketch: Array) -> tuple[str, ...]:
    with np.errstate(over="ignore"):
        return tuple(b64encode(row.tobytes()).decode() for row in sketch.astype("<f4"))


@cache
def _steps() -> Array:
    return np.arange(1, 2 * PIECE + 1, dtype=np.uint64) * np.uint64(_STEP)
