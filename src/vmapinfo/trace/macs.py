"""How many multiplications an operator does. Under vmap, its arguments hold all members."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo.compat.operators import Operator

Formula = Callable[[Sequence[Any], Any], int]


def _product(left: int) -> Formula:
    """Each output element is a sum over the last dimension of the argument at ``left``."""
    return lambda args, out: int(out.numel() * args[left].size(-1))


def _convolution(args: Sequence[Any], out: Tensor) -> int:
    source, weight, transposed = args[0], args[1], args[6]
    return int((source if transposed else out).numel() * prod(weight.shape[1:]))


def _plain_convolution(args: Sequence[Any], out: Tensor) -> int:
    return int(out.numel() * prod(args[1].shape[1:]))


def _packed_convolution(args: Sequence[Any], out: Tensor) -> int:
    packed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
    weight = packed.unpack()[0]  # type: ignore[attr-defined]
    return int((args[0] if packed.transpose() else out).numel() * prod(weight.shape[1:]))  # type: ignore[attr-defined]


def _attention(args: Sequence[Any], _out: Any) -> int:
    """Scores and their weighted sum, in full: a mask saves nothing here."""
    query, key, value = args[:3]
    return int(prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1]))


def _self_attention(query: Tensor, key: Tensor) -> int:
    width = query.shape[-1]
    projections = 2 * (query.numel() + key.numel()) * width
    return projections + 2 * query.numel() * key.shape[-2]


def _encoder_layer(args: Sequence[Any], _out: Any) -> int:
    source, first, second = args[0], args[14], args[16]
    feed_forward = prod(source.shape[:-1]) * (first.numel() + second.numel())
    return int(_self_attention(source, source) + feed_forward)


def _recurrence(source: Tensor, weights: Sequence[Tensor]) -> int:
    """Every weight matrix of every layer and direction is applied once per step and row."""
    return prod(source.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)


def _trilinear(args: Sequence[Any], out: Tensor) -> int:
    """nn.Bilinear: the left input times the weight, then that times the right input."""
    _, left, right = args[1].shape
    return int(out.numel() * (left * right + right))


_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(
        ["mm", "bmm", "mv", "dot", "vdot", "matmul", "linear", "_int_mm", "_scaled_mm"], _product(0)
    ),
    **dict.fromkeys(["mkldnn_linear", "_weight_int8pack_mm"], _product(0)),
    **dict.fromkeys(["addmm", "baddbmm", "addmv", "_addmm_activation"], _product(1)),
    "addbmm": lambda args, _: args[1].numel() * args[2].shape[-1],
    "addr": lambda _, out: out.numel(),
    "_trilinear": _trilinear,
    **dict.fromkeys(["convolution", "_convolution", "convolution_overrideable"], _convolution),
    **dict.fromkeys(["mkldnn_convolution", "cudnn_convolution"], _plain_convolution),
    "conv_tbc": lambda args, out: out.numel() * prod(args[1].shape[:2]),
    **dict.fromkeys(
        [
            "scaled_dot_product_attention",
            "_scaled_dot_product_flash_attention_for_cpu",
            "_scaled_dot_product_flash_attention",
            "_scaled_dot_product_efficient_attention",
            "_scaled_dot_product_cudnn_attention",
            "_scaled_dot_product_fused_attention_overrideable",
            "_scaled_dot_product_attention_math_for_mps",
            "flex_attention",
        ],
        _attention,
    ),
    "_native_multi_head_attention": lambda args, _: _self_attention(args[0], args[1]),
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "mkldnn_rnn_layer": lambda args, _: _recurrence(args[0], args[1:3]),
    **dict.fromkeys(["_cudnn_rnn", "miopen_rnn"], lambda args, _: _recurrence(args[0], args[1])),
}

_HEAVY_WORDS = re.compile(
    r"(^|_)([a-z]*mm|matmul|conv\w*ion|conv\d?d?|linear|attention|rnn|lstm|gru|transformer|[cp]dist"
    r"|euclidean|linalg|fft|solve|cholesky|inverse|ormqr|geqrf|affine_grid)(_|$)"
)
_LIGHT_AFTER_ALL = re.compile(r"vector_norm|check_errors|upsample|_thnn_fused|linalg_cross|flatten")
_QUANTIZED_LIGHT = re.compile(
    r"add|mul$|mul_|cat|norm|pool|relu|elu|embedding|pack|swish|sigmoid|softmax|dropout"
)
_BOOKKEEPING = frozenset({"prim", "profiler", "c10d", "_c10d_functional"})


@functools.cache
def formula_for(operator: Operator) -> Formula | None:
    namespace, name = operator.namespace, operator.name
    if namespace != "quantized":
        return (
            _FORMULAS.get(name.removesuffix("_")) if namespace in ("aten", "higher_order") else None
        )
    if "pack" in name:
        return None
    if name.startswith(("linear", "matmul")):
        return _product(0)
    return _packed_convolution if name.startswith("conv") and "_output" not in name else None


@functools.cache
def may_multiply(operator: Operator) -> bool:
    """Whether an operator without a formula could hide matrix products."""
    namespace, name = operator.namespace, operator.name
    if namespace == "aten":
        return bool(_HEAVY_WORDS.search(name)) and not _LIGHT_AFTER_ALL.search(name)
    if namespace == "quantized":
        return "cell" in name or not _QUANTIZED_LIGHT.search(name)
    return namespace not in _BOOKKEEPING


def count_macs(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor], out: Any
) -> int | None:
    """The multiplications in one call, or None if it may have some that cannot be counted."""
    formula = formula_for(operator)
    if formula is None:
        return None if may_multiply(operator) else 0
    if any("sparse" in str(t.layout) for t in tensors if t.layout is not torch.strided):
        return None
    try:
        return formula(args, out)
    except (RuntimeError, ValueError, TypeError, AttributeError):  # ragged or unusual arguments
        return None
