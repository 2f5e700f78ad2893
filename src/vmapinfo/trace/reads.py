"""Stands in for the methods that read a tensor's memory without an operator."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vmapinfo.compat.containers import tensors_in
from vmapinfo.compat.dispatch import below_all_modes
from vmapinfo.compat.tensors import is_dense, physical, storage_id
from vmapinfo.trace.skip.checks import Demand
from vmapinfo.trace.skip.placeholder import Placeholder
from vmapinfo.trace.tracer import Tracer


class Reads:
    """Each method gets the function that it stands in for, and then that one's arguments."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.skipper, self.isolation = tracer, tracer.skipper, tracer.isolation
        self.recorder, self.signs, self.steering = tracer.recorder, tracer.signs, tracer.steering

    def address(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The forward is about to reach a tensor's memory by itself."""
        key = storage_id(physical(tensor))
        if self.skipper and (type(tensor) is Placeholder or key in self.skipper.contents.missing):
            self.skipper.verifier.give_up(
                "the forward takes a skipped result's memory out of torch"
            )
        self.signs.exported.setdefault(key, self.recorder.path())
        return original(tensor, *args, **kwargs)

    def export(self, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Like ``address``, for ways that are sure to read the memory, and may write to it."""
        key = storage_id(physical(tensor))
        for other in tensors_in(args):
            self.address(id, other)
        self.address(id, tensor)
        self._note_leaving(tensor, key)
        if is_dense(tensor) and not (tensor.requires_grad and torch.is_grad_enabled()):
            with below_all_modes():
                if self.skipper:
                    self.skipper.contents.before_real_write(key, key in self.isolation.borrowed)
                self.isolation.before_write(key, tensor)
                tensor = self.isolation.redirect(tensor)
        return original(tensor, *args, **kwargs)

    def read(self, original: Any, tensor: Tensor) -> Any:
        """``tolist``, which copies the values out."""
        if not self.tracer.lock._is_owned():  # type: ignore[attr-defined]
            self._note_leaving(tensor, storage_id(physical(tensor)))
        with self.tracer.lock, below_all_modes():
            if self.tracer.is_ordinary(tensor):
                tensor = self.isolation.redirect(tensor)
                tensor = self.skipper.verifier.values(tensor, "tolist") if self.skipper else tensor
            if is_dense(tensor):
                return original(tensor)
        return original(tensor)

    def _note_leaving(self, tensor: Tensor, key: int) -> None:
        self.steering.read([key], self.recorder.path())
        self.signs.exported.setdefault(key, self.recorder.path())
        if tensor.is_floating_point() and tensor.numel() > 1:
            self.signs.has_left = True

    def show(self, original: Any, tensor: Tensor, **options: Any) -> str:
        """A forward that prints a tensor is not steered by it, and needs no values."""
        if self.skipper and storage_id(physical(tensor)) in self.skipper.contents.missing:
            return f"tensor(..., size={tuple(tensor.shape)})"
        with self.tracer.lock, self._only_checking():
            return str(original(tensor, **options))

    def one_hot(self, original: Any, tensor: Tensor, num_classes: int = -1) -> Any:
        """torch checks a real tensor's range by reading it, and a placeholder's not at all."""
        if num_classes < 1:
            return original(tensor, num_classes)
        if self.skipper and type(tensor) is Placeholder and tensor.dtype is torch.int64:
            with self.tracer.lock, below_all_modes():
                if not self.skipper.verifier.meets(
                    Demand(tensor, 0, num_classes - 1), "aten.one_hot"
                ):
                    self.skipper.verifier.give_up("one_hot gets a class that is out of range")
            return tensor.new_zeros((*tensor.shape, num_classes)).scatter_(-1, tensor[..., None], 1)
        with self._only_checking():
            return original(tensor, num_classes)

    @contextmanager
    def _only_checking(self) -> Iterator[None]:
        before, self.steering.is_checking = self.steering.is_checking, True
        try:
            yield
        finally:
            self.steering.is_checking = before
