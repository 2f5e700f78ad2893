"""bitsandbytes: 4-bit weights packed two to a byte, and 8-bit ones with a scale for each row."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from bitsandbytes.nn.modules import Int8Params, Linear4bit, Linear8bitLt, Params4bit
from torch import Tensor, nn

from vmapinfo.isolate.plain import RULES, PlainCopy, Rule, quantized_linear, replace_forward
from vmapinfo.resolve.encodings import Encoding, dtype_name, encoding_of

_CPU_BLOCK = 32  # rows that a forward on the CPU interleaves, when it repacks a weight


@encoding_of.register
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


def _decode(weight: Any, layer: Any) -> Tensor:
    """As the library dequantizes, but with torch's own operators, which a trace can skip."""
    data: Tensor = weight.as_subclass(Tensor)
    if (scales := _row_scales(weight, layer)) is not None:
        return data * (scales[:, None] / 127)
    if (state := _state(weight, layer)) is None:
        return data
    packed, scales = data.view(torch.uint8).reshape(-1), state.absmax
    if state.nested:
        scales = _scaled(
            state.state2.code[scales.int()], state.state2.absmax, state.state2.blocksize
        )
        scales = scales + state.offset
    if getattr(state, "packing_format_for_cpu", False):
        packed, scales = packed.view(-1, _CPU_BLOCK), scales.T.reshape(-1)
        pairs = torch.cat([packed & 15, packed >> 4], 1)
        levels = pairs.view(-1, state.shape[1] // 2, _CPU_BLOCK, 2).transpose(1, 2)
    else:
        levels = torch.stack([packed >> 4, packed & 15], 1)
    values = state.code[levels.reshape(-1)[: state.shape.numel()].int()]
    return _scaled(values, scales, state.blocksize).view(state.shape)


def _scaled(values: Tensor, scales: Tensor, block: int) -> Tensor:
    return values * scales[:, None].expand(-1, block).reshape(-1)[: len(values)]


def _linear(layer: Any, x: Tensor) -> Tensor:
    decode = partial(_decode, layer.weight, layer)
    if layer.weight.requires_grad:  # not quantized
        return nn.functional.linear(x, decode(), layer.bias)
    return quantized_linear(x, decode, layer.bias)


def _use_plain_operators(layer: nn.Module, plain: PlainCopy) -> None:
    replace_forward(layer, {Linear4bit: _linear, Linear8bitLt: _linear})


RULES.append(Rule(lambda m: isinstance(m, (Linear4bit, Linear8bitLt)), _use_plain_operators))
