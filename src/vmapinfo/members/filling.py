"""Puts one member's tensors into a copy of a template."""

from __future__ import annotations

from torch import Tensor, nn


def fill(module: nn.Module, name: str, tensor: Tensor) -> None:
    """Registers the tensor, wherever the emptied template kept its stand-in."""
    name = name.replace(".", "_")
    module.__dict__.pop(name, None)
    if isinstance(tensor, nn.Parameter):
        module._buffers.pop(name, None)
        module._parameters[name] = tensor
    else:
        module._parameters.pop(name, None)
        module._buffers[name] = tensor


def refresh(module: nn.Module) -> None:
    """An RNN keeps a second list of its weights."""
    if isinstance(module, nn.RNNBase):
        module._flat_weights = [getattr(module, name, None) for name in module._flat_weights_names]
