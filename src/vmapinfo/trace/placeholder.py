"""A tensor with a shape, strides, dtype and device, but no data."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from vmapinfo import internals


class CannotSkip(Exception):
    """The run needs what was skipped. ``raised`` remembers this even if a forward catches it."""

    raised: list[str] = []  # noqa: RUF012  (runs hold a process-wide lock)

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        CannotSkip.raised.append(reason)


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


class Placeholder(Tensor):
    __torch_function__ = internals.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise CannotSkip(
            "this tensor has no data: vmapinfo skipped computing it, and the model kept it, "
            "perhaps in a global cache. Clear that cache, and summarize with compute=True"
        )

    def _needs_values(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CannotSkip("the forward reads a tensor's values")

    numpy = tolist = data_ptr = __array__ = __dlpack__ = __reduce_ex__ = _needs_values

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)})"


class StaleStorages:
    """Real storages whose update was skipped. Operators that read them count as unknown."""

    _UNSEEN_READS = ("numpy", "tolist")

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._restore = ExitStack()

    def add(self, tensor: Tensor) -> None:
        if not self._tensors:
            for name in self._UNSEEN_READS:
                self._watch(name)
        self._tensors[internals.storage_id(tensor)] = tensor

    def holds_any(self, storages: list[int]) -> bool:
        return bool(self._tensors) and not self._tensors.keys().isdisjoint(storages)

    def _watch(self, name: str) -> None:
        """These methods bypass operators, so until ``close`` they are wrapped for all tensors."""
        read, thread = getattr(Tensor, name), threading.get_ident()

        def watched(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and internals.storage_id(tensor) in self._tensors:
                raise CannotSkip("the forward reads a tensor's values")
            return read(tensor, *args, **kwargs)

        if name in vars(Tensor):
            self._restore.callback(setattr, Tensor, name, read)
        else:
            self._restore.callback(delattr, Tensor, name)
        setattr(Tensor, name, watched)

    def close(self) -> None:
        self._restore.close()


def placeholder(spec: Spec) -> Tensor:
    return internals.dataless(Placeholder, *spec)
