"""The copy that an export works on: on the CPU, in eval mode, and with weights of its own.

On the CPU, since a device's kernels may round too much for the check, as TF32 does, and since a
file that names a device does not load without it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from vmapinfo._compat.tensors import is_dense, is_lazy, on_storage, retype, storage_id
from vmapinfo._isolate.classes import classes_restored
from vmapinfo._isolate.isolation import Isolation, WholeCopy
from vmapinfo._isolate.on_cpu import StayOnCpu, is_accelerator
from vmapinfo._isolate.plain import wrap_like
from vmapinfo._isolate.protection import protected

T = TypeVar("T")


@contextmanager
def private_copy(model: nn.Module, others: T) -> Iterator[tuple[Isolation, nn.Module, T]]:
    """The copies of a model and of its inputs and transforms, for use inside the block."""
    isolation = _CpuIsolation()
    model, others = isolation.copy_model(model), isolation.copier.copy(others)
    with classes_restored(isolation.copier.modules), ExitStack() as modes:
        if isolation.has_moved or is_accelerator(torch.get_default_device()):
            modes.enter_context(torch.device("cpu"))
            modes.enter_context(StayOnCpu())
        if model.training:
            with protected(isolation):
                model.eval()
        for module in isolation.copier.modules:
            module.training = False
        yield isolation, model, others


class _CpuIsolation(WholeCopy):
    """Brings each storage of a device to the CPU once, so that ties and views stay.

    It borrows nothing, since ``train()`` and the exporters may write to the weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_moved = False
        self._on_cpu: dict[int, Any] = {}

    def copy_tensor(self, tensor: Tensor) -> Tensor:
        if is_lazy(tensor) or not is_accelerator(tensor.device):
            return super().copy_tensor(tensor)
        self.has_moved = True
        if not is_dense(tensor):
            return wrap_like(tensor, tensor.detach().cpu())
        if (key := storage_id(tensor)) not in self._on_cpu:
            self._on_cpu[key] = tensor.untyped_storage().cpu()
        duplicate = retype(on_storage(tensor, self._on_cpu[key]), tensor)
        vars(duplicate).update(vars(tensor))
        return duplicate
