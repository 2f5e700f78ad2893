"""The formula of each operator that multiplies, by name.

A backward operator counts its forward once for each gradient that it works out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo.compat.operators import Operator
from vmapinfo.trace.macs.attention import (
    Args,
    Keywords,
    attention,
    encoder_layer,
    flash_attention,
    flash_attention_backward,
    multi_head_attention,
)
from vmapinfo.trace.macs.products import grouped_product, product, stored, trilinear

# From an operator's arguments and result to its MACs, or to None if they do not tell.
Formula = Callable[[Args, Keywords, Any], int | None]


def _product(at: int) -> Formula:
    return lambda args, _, out: product(args[at], args[at + 1], out)


def _grouped(ends_at: int) -> Formula:
    return lambda args, *_: grouped_product(args[0], args[1], _optional(args, ends_at))


def _optional(args: Args, at: int) -> Any:
    return args[at] if at < len(args) else None


def _convolution(source: Tensor, weight: Tensor, out: Tensor, transposed: bool) -> int:
    """The weight's shape is already divided by the groups."""
    return (source if transposed else out).numel() * prod(weight.shape[1:])


def _convolution_backward(transposed_at: int) -> Formula:
    return lambda args, *_: int(
        _convolution(args[1], args[2], args[0], args[transposed_at]) * sum(args[-1][:2])
    )


def _packed_convolution(args: Args, _kwargs: Keywords, out: Tensor) -> int:
    packed: Any = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    return _convolution(args[0], packed.unpack()[0], out, packed.transpose())


def _attention(at: int, times: int) -> Formula:
    return lambda args, *_: times * attention(*args[at : at + 3])


def _sequence_first_attention(at: int, times: int, lengths_at: int) -> Formula:
    """These kernels also take sequences of several lengths, packed into one."""
    return lambda args, *_: (
        times * attention(args[at], args[at + 1], args[at + 2], sequence_dim=1)
        if args[lengths_at] is None
        else None
    )


def _recurrence(source: Tensor, weights: Iterable[Tensor]) -> int:
    """Every weight matrix of every layer and direction is applied once per step and row."""
    return prod(source.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)


def _mkldnn_recurrence(times: int) -> Formula:
    return lambda args, *_: times * _recurrence(args[0], args[1:3])


def _packed_recurrence(args: Args, _kwargs: Keywords, _out: Any) -> int | None:
    """A quantized LSTM or GRU has one object for each layer and direction."""
    lists = [arg for arg in args if isinstance(arg, list)]
    cells: list[Any] = [c for items in lists for c in items if isinstance(c, torch.ScriptObject)]
    packed = [weight for cell in cells for weight in cell.__getstate__()[0][4]]
    return _packed_weights(args[0], packed) if packed else None


def _packed_weights(source: Tensor, packed: Iterable[Any]) -> int:
    return _recurrence(source, (weight.__getstate__()[0][0] for weight in packed))


_BY_NAMES: dict[str, Formula] = {
    "mm bmm mv dot vdot matmul _int_mm _scaled_mm _scaled_mm_v2": _product(0),
    "linear mkldnn_linear _mixed_dtypes_linear _dyn_quant_matmul_4bit": _product(0),
    "_weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu": _product(0),
    "_weight_int4pack_mm_with_scales_and_zeros": _product(0),
    "hspmm _sparse_sparse_matmul": _product(0),
    "addmm baddbmm addmv _addmm_activation _sparse_addmm sspaddmm": _product(1),
    "_sparse_mm_reduce_impl": lambda args, _, out: product(args[0], args[1], out[0]),
    "sparse_sampled_addmm": lambda args, _, out: stored(out) * args[1].shape[-1],
    "addbmm": lambda args, *_: args[1].numel() * args[2].shape[-1],
    "addr": lambda _, __, out: out.numel(),
    "_grouped_mm": _grouped(2),
    "_scaled_grouped_mm": _grouped(4),
    "_scaled_grouped_mm_v2": _grouped(8),
    "_trilinear": trilinear,
    "linear_backward mkldnn_linear_backward": lambda args, *_: (
        args[1].numel() * args[0].size(-1) * sum(args[3][:2])
    ),
    "matmul_backward": lambda args, *_: args[0].numel() * args[1].size(-1) * sum(args[3]),
    # Convolutions
    "convolution _convolution convolution_overrideable": lambda args, _, out: _convolution(
        args[0], args[1], out, args[6]
    ),
    """mkldnn_convolution cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu
    miopen_convolution miopen_convolution_relu miopen_convolution_add_relu _mps_convolution
    miopen_depthwise_convolution _conv_depthwise2d conv_depthwise3d _nnpack_spatial_convolution
    _slow_conv2d_forward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d""": (
        lambda args, _, out: _convolution(args[0], args[1], out, False)
    ),
    """cudnn_convolution_transpose miopen_convolution_transpose _mps_convolution_transpose
    slow_conv_transpose2d slow_conv_transpose3d""": (
        lambda args, _, out: _convolution(args[0], args[1], out, True)
    ),
    "conv_tbc": lambda args, _, out: out.numel() * prod(args[1].shape[:2]),
    "convolution_backward": _convolution_backward(7),
    "convolution_backward_overrideable": _convolution_backward(6),
    # Attention. Its backward counts twice its forward, whatever the kernel recomputes.
    """scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps
    flex_attention""": _attention(0, 1),
    """_scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_fused_attention_overrideable_backward""": _attention(1, 2),
    "flex_attention_backward": _attention(0, 2),
    "_scaled_dot_product_flash_attention": flash_attention,
    "_scaled_dot_product_flash_attention_backward": flash_attention_backward,
    "_flash_attention_forward": _sequence_first_attention(0, 1, 3),
    "_flash_attention_backward": _sequence_first_attention(1, 2, 6),
    "_efficient_attention_forward": _sequence_first_attention(0, 1, 4),
    "_efficient_attention_backward": _sequence_first_attention(1, 2, 6),
    "_native_multi_head_attention": lambda args, *_: multi_head_attention(args[0], args[1]),
    "_transformer_encoder_layer_fwd": encoder_layer,
    # Recurrent layers. A fused backward always finds the gradients of the input and the state.
    "mkldnn_rnn_layer": _mkldnn_recurrence(1),
    "mkldnn_rnn_layer_backward": _mkldnn_recurrence(2),
    "_cudnn_rnn miopen_rnn": lambda args, *_: _recurrence(args[0], args[1]),
    "_cudnn_rnn_backward miopen_rnn_backward": lambda args, *_: (
        _recurrence(args[0], args[1]) * (1 + args[-1][3])
    ),
    "_lstm_mps": lambda args, *_: _recurrence(args[0], args[2]),
    "lstm_mps_backward": lambda args, *_: 2 * _recurrence(args[5], args[8]),
    "quantized_lstm quantized_gru": _packed_recurrence,
}
_FORMULAS = {name: formula for names, formula in _BY_NAMES.items() for name in names.split()}


@functools.cache
def own_formula(operator: Operator) -> Formula | None:
    name = operator.name
    if operator.namespace in ("aten", "higher_order"):
        return _FORMULAS.get(name.removesuffix("_"))
    if operator.namespace not in ("quantized", "_quantized", "onednn") or _only_packs(name):
        return None
    if name.startswith(("linear", "qlinear", "matmul", "int4mm")):
        return lambda args, _, out: out.numel() * args[0].size(-1)
    if name.endswith("_cell_dynamic"):
        return lambda args, *_: _packed_weights(args[0], args[2:4])
    if name.startswith("qconv"):
        return lambda args, _, out: _convolution(args[0], args[3], out, False)
    return _packed_convolution if name.startswith("conv") and operator.returns_tensor else None


def _only_packs(name: str) -> bool:
    return not {"prepack", "unpack"}.isdisjoint(name.split("_"))
