"""A tensor with a shape, strides, dtype, device and storage, but no data in that storage."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmapinfo._compat.dispatch import no_torch_function, without_dispatch
from vmapinfo._compat.tensors import as_class


class CannotSkip(Exception):
    """The run needs what was skipped, in a way that only a real run can serve."""


class Placeholder(Tensor):
    """The result of a skipped operator. Its views share its storage, as real ones would."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise CannotSkip("a skipped result was used outside of the trace")


def view_of_placeholder(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A view reads no data, so torch's own kernel can make it, or raise its own error."""
    with without_dispatch():
        out = op(*args, **kwargs)
        if type(out) is Tensor:
            return as_class(out, Placeholder)
        return type(out)([as_class(view, Placeholder) for view in out])


class Spec(NamedTuple):
    """What is known of a tensor without its data."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


class Given(NamedTuple):
    """A result that is one of the call's own tensors."""

    at: int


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
