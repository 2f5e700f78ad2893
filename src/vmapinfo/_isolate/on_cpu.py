"""Keeps a forward on the CPU although it names a device, as ``x.to(self.device)`` does."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vmapinfo._compat.kernels import PARSE_TO

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_REDISPATCH = getattr(torch.overrides, "redispatch_function", None)  # older releases lack it


def is_accelerator(device: Any) -> bool:
    """Whether this names a device other than the CPU and meta."""
    if isinstance(device, (str, torch.device)):
        return not str(device).startswith(("cpu", "meta"))
    return type(device) is int


class StayOnCpu(TorchFunctionMode):
    """Tensors that are moved to an accelerator, or made on one, lie on the CPU instead."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.cuda, Tensor.xpu, Tensor.pin_memory):
            layout = (kwargs or {}).get("memory_format")
            return args[0] if layout is None else args[0].to(memory_format=layout)
        if func in _BACKWARDS and _REDISPATCH:
            with self:  # a checkpoint runs its forward again in there
                return _REDISPATCH(func, types, args, kwargs)
        if func is Tensor.to or func is PARSE_TO:
            at = int(func is Tensor.to)
            if at < len(args) and is_accelerator(args[at]):
                args = (*args[:at], "cpu", *args[at + 1 :])
        if kwargs and is_accelerator(kwargs.get("device")):
            kwargs = {**kwargs, "device": torch.device("cpu")}
        if kwargs and kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **(kwargs or {}))
