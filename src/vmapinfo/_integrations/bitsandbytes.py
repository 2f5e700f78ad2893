"""bitsandbytes: 4-bit weights packed two to a byte, and 8-bit ones with a scale for each row."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from bitsandbytes.nn.modules import Embedding4bit, Int8Params, Linear4bit, Linear8bitLt, Params4bit
from torch import Tensor, nn

from vmapinfo._integrations.quantized_layers import quantized_linear, replace_forward
from vmapinfo._isolate.plain import UNDOING, PlainCopy
from vmapinfo._resolve.ledger import encoding_of
from vmapinfo._resolve.tree import Encoding, dtype_name

_LAYERS = (Linear4bit, Linear8bitLt, Embedding4bit)
_CPU_BLOCK = 32  # rows that a forward on the CPU interleaves, when it repacks a weight


def _encoding(weight: Any, layer: nn.Module | None) -> Encoding | None:
    if not isinstance(weight, (Params4bit, Int8Params)):
        return None
    shape, dtype, nbytes = tuple(weight.shape), dtype_name(weight.dtype), weight.nbytes
    if (state := _state(weight, layer)) is not None:
        shape, dtype = tuple(state.shape), state.quant_type
        levels = [state, state.state2] if state.nested else [state]
        nbytes += sum(level.absmax.nbytes + level.code.nbytes for level in levels)
    elif (scales := _row_scales(weight, layer)) is not None:
        nbytes += scales.nbytes
    return Encoding(shape, dtype, nbytes, partial(_decode, weight, layer))


def _state(weight: Any, layer: Any) -> Any:
    """None for an 8-bit weight, and for a 4-bit one until it is moved to a device."""
    return getattr(weight, "quant_state", None) or getattr(layer, "quant_state", None)


def _row_scales(weight: Any, layer: Any) -> Tensor | None:
    """The first forward moves them from the weight to its layer."""
    holders = (weight, getattr(layer, "state", None)) if weight.dtype is torch.int8 else ()
    found = (getattr(holder, "SCB", None) for holder in holders)
    return next((scales for scales in found if scales is not None), None)


def _decode(weight: Any, layer: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    """As the library dequantizes, but with torch's own operators, which a trace can skip."""
    data: Tensor = weight.as_subclass(Tensor)
    if (scales := _row_scales(weight, layer)) is not None:
        return data * (scales[:, None] / 127).to(dtype)
    if (state := _state(weight, layer)) is None:
        return data.to(dtype)
    packed, scales = data.view(torch.uint8).reshape(-1), state.absmax
    if state.nested:
        inner = state.state2
        scales = _scale(inner.code[scales.int()], inner.absmax, inner.blocksize) + state.offset
    code = state.code.to(dtype)
    values = nn.functional.embedding(packed.int(), torch.cartesian_prod(code, code))  # high, low
    if getattr(state, "packing_format_for_cpu", False):
        pairs = values.view(-1, _CPU_BLOCK, 2).flip(2).transpose(1, 2)
        values = pairs.reshape(-1, state.shape[1] // 2, _CPU_BLOCK, 2).transpose(1, 2)
        scales = scales.T.reshape(-1)
    values = values.reshape(-1)[: state.shape.numel()]
    return _scale(values, scales.to(dtype), state.blocksize).view(state.shape)


def _scale(values: Tensor, scales: Tensor, block: int) -> Tensor:
    """Multiplies each block of values by its scale, in place if they fill their last block."""
    count = len(values)
    if count % block:
        values = nn.functional.pad(values, (0, -count % block))
    return values.view(-1, block).mul_(scales[:, None]).view(-1)[:count]


def _linear(layer: Any, x: Tensor) -> Tensor:
    if layer.weight.requires_grad:  # not quantized
        return nn.functional.linear(x, layer.weight.as_subclass(Tensor), layer.bias)
    return quantized_linear(x, partial(_decode, layer.weight, layer), layer.bias)


def _embedding(layer: Any, input: Tensor) -> Tensor:
    return nn.functional.embedding(input, _decode(layer.weight, layer, layer.dtype))


def _use_plain_operators(layer: nn.Module, plain: PlainCopy) -> None:
    replace_forward(layer, {Linear4bit: _linear, Linear8bitLt: _linear, Embedding4bit: _embedding})


def register() -> None:
    encoding_of.add(_encoding)
    UNDOING.append((lambda layer: isinstance(layer, _LAYERS), _use_plain_operators))
