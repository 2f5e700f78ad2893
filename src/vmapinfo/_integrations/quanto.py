"""quanto, whose frozen weights are tensor subclasses, and whose layers have their own kernels."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from optimum.quanto import QConv2d, QLinear, QModuleMixin, QTensor
from optimum.quanto.tensor.grouped import ungroup
from torch import Tensor, nn

from vmapinfo._compat.modules import hooks_from
from vmapinfo._compat.tensors import inner_bytes
from vmapinfo._integrations.quantized_layers import quantized_linear, replace_forward
from vmapinfo._isolate.plain import UNDOING, PlainCopy
from vmapinfo._resolve.ledger import encoding_of
from vmapinfo._resolve.tree import Encoding


def _encoding(tensor: Any, layer: nn.Module | None) -> Encoding | None:
    if not isinstance(tensor, QTensor):
        return None
    dtype = tensor.qtype.name.removeprefix("q")
    return Encoding(tuple(tensor.shape), dtype, inner_bytes(tensor), partial(_decode, tensor))


def _decode(weight: Any) -> Any:
    """As ``dequantize``, but with torch's own operators, which a trace can skip."""
    if not isinstance(weight, QTensor):  # not frozen yet
        return weight
    packed = weight._data
    if type(packed).__name__ != "PackedTensor":
        return weight.dequantize()
    mask, shift = 2**packed.bits - 1, weight._shift
    parts = [(packed._data >> start) & mask for start in range(0, 8, packed.bits)]
    levels = torch.cat(parts)[: packed.shape[0]].to(weight._scale.dtype)
    is_scaled = shift.is_floating_point()
    values = weight._scale * levels - shift if is_scaled else weight._scale * (levels - shift)
    return values if weight.axis is None else ungroup(values, weight.axis, weight.shape)


def _linear(layer: Any, input: Tensor) -> Tensor:
    if layer.weight.requires_grad:
        return nn.functional.linear(input, _decode(layer.weight), layer.bias)
    return quantized_linear(input, lambda dtype: _decode(layer.weight).to(dtype), layer.bias)


def _convolution(layer: Any, input: Tensor) -> Any:
    return layer._conv_forward(input, _decode(layer.weight), layer.bias)


def _use_plain_operators(layer: nn.Module, plain: PlainCopy) -> None:
    for table, key in hooks_from(("optimum.quanto",), layer):  # they quantize activations
        del table[key]
    replace_forward(layer, {QLinear: _linear, QConv2d: _convolution})


def register() -> None:
    encoding_of.add(_encoding)
    UNDOING.append((lambda layer: isinstance(layer, QModuleMixin), _use_plain_operators))
