"""What is known of a tensor without its data."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def packed(shape: Any, order: Any, dtype: torch.dtype, device: torch.device) -> Spec:
    """A tensor without gaps, whose dimensions lie in memory in ``order``, innermost first."""
    strides, step = [0] * len(shape), 1
    for dim in order:
        strides[dim] = step
        step *= max(shape[dim], 1)
    return Spec(tuple(shape), tuple(strides), dtype, device)


def contiguous(shape: Any, dtype: torch.dtype, device: torch.device) -> Spec:
    return packed(shape, reversed(range(len(shape))), dtype, device)


def storage_bytes(spec: Spec) -> int:
    if 0 in spec.shape:
        return 0
    reach = sum((size - 1) * stride for size, stride in zip(spec.shape, spec.strides, strict=True))
    return (reach + 1) * spec.dtype.itemsize
