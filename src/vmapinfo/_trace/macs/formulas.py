"""The formula of each operator that multiplies.

A backward operator counts its forward once for each gradient that it works out. Attention counts
its scores and their weighted sum in full, whatever a mask would save.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmapinfo._compat.dispatch import (
    calling_instruction,
    named_arguments,
    next_node_number,
    running_node_number,
)
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.tensors import FLOAT4_PAIRS, stored_values

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class OperatorCall(NamedTuple):
    """What a formula is given: one call of an operator, and its result."""

    operator: Operator
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Any

    def get(self, *names: str) -> Any:
        """The argument that has one of these names in the operator's schema, or None."""
        named = named_arguments(self.operator.overload, self.args, self.kwargs)
        return next((named[name] for name in names if name in named), None)


# Returns the MACs, or None if the arguments do not tell.
Formula = Callable[[OperatorCall], int | None]

_FORMULAS: dict[str, Formula] = {}


def _formula_of(names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        _FORMULAS.update(dict.fromkeys(names.split(), formula))
        return formula

    return register


@functools.cache
def own_formula(operator: Operator) -> Formula | None:
    name = operator.name
    if operator.namespace in ("aten", "higher_order"):
        return _FORMULAS.get(name.removesuffix("_"))
    only_packs = not {"prepack", "unpack"}.isdisjoint(name.split("_"))
    if operator.namespace not in ("quantized", "_quantized", "onednn") or only_packs:
        return None
    if name.startswith(("linear", "qlinear", "matmul", "int4mm")):
        return _quantized_linear
    if name.endswith("_cell_dynamic"):
        return _quantized_cell
    if name.startswith("qconv"):
        return _onednn_convolution
    return _quantized_convolution if name.startswith("conv") and operator.returns_tensor else None


def goes_by_shapes(formula: Formula) -> bool:
    """Whether dense arguments of the same shapes always give the same MACs."""
    return formula not in (_grouped_mm, _flash_attention, _flash_attention_backward)


# Matrix products


def _product(left: Tensor, right: Any, out: Tensor) -> int | None:
    """Each output element is a sum over the last dimension of ``left``. ``right`` may be packed."""
    if left.layout in _SPARSE or getattr(right, "layout", None) in _SPARSE:
        return _sparse_product(left, right, out)
    return out.numel() * left.size(-1) * (2 if left.dtype is FLOAT4_PAIRS else 1)


def _sparse_product(left: Tensor, right: Tensor, out: Tensor) -> int | None:
    """Only stored values are multiplied. The meta device stores none."""
    if left.is_meta or not left.numel() * right.numel():
        return None if left.is_meta else 0
    if left.layout in _SPARSE and right.layout in _SPARSE:
        return int((_stored_along(left, 1) * _stored_along(right, 0)).sum())
    sparse = left if left.layout in _SPARSE else right
    return out.numel() * left.size(-1) * stored_values(sparse).numel() // sparse.numel()


def _stored_along(matrix: Tensor, dim: int) -> Tensor:
    indices: Tensor = matrix.detach().to_sparse_coo().coalesce().indices()
    return indices[dim].bincount(minlength=matrix.shape[dim])


@_formula_of(
    """mm bmm mv dot vdot matmul _int_mm _scaled_mm _scaled_mm_v2 hspmm _sparse_sparse_matmul
    linear mkldnn_linear _mixed_dtypes_linear _dyn_quant_matmul_4bit _weight_int8pack_mm
    _weight_int4pack_mm _weight_int4pack_mm_for_cpu _weight_int4pack_mm_with_scales_and_zeros
    _sparse_mm_reduce_impl"""
)
def _mm(call: OperatorCall) -> int | None:
    left, right = call.args[:2]
    return _product(left, right, call.result[0] if type(call.result) is tuple else call.result)


@_formula_of("addmm baddbmm addmv _addmm_activation _sparse_addmm sspaddmm")
def _addmm(call: OperatorCall) -> int | None:
    _bias, left, right = call.args[:3]
    return _product(left, right, call.result)


@_formula_of("sparse_sampled_addmm")
def _sampled_addmm(call: OperatorCall) -> int:
    return int(stored_values(call.result).numel() * call.get("mat1").shape[-1])


@_formula_of("addbmm")
def _addbmm(call: OperatorCall) -> int:
    return int(call.get("batch1").numel() * call.get("batch2").shape[-1])


@_formula_of("addr")
def _outer_product(call: OperatorCall) -> int:
    return int(call.result.numel())


@_formula_of("_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
def _grouped_mm(call: OperatorCall) -> int:
    """``ends`` cuts the rows, the columns or the inner dimension into groups."""
    (left, right), ends = call.args[:2], call.get("offs")
    inner = left.shape[-1] * (2 if left.dtype is FLOAT4_PAIRS else 1)
    sizes = {"rows": left.shape[-2], "inner": inner, "columns": right.shape[-1]}
    if left.dim() == right.dim() == 3:
        return int(left.shape[0] * prod(sizes.values()))
    if type(ends) is Tensor and ends.numel() and not ends.is_meta:  # the rest is left out
        cut = "rows" if right.dim() == 3 else "columns" if left.dim() == 3 else "inner"
        sizes[cut] = min(sizes[cut], int(ends[-1]))
    return int(prod(sizes.values()))


@_formula_of("_trilinear")
def _trilinear(call: OperatorCall) -> int:
    """nn.Bilinear and its gradients: the first tensor times the second, then that times the third.

    The kernel loops over one dimension. A step that sums over no other is elementwise.
    """
    tensors, absent_dims = call.args[:3], call.args[3:6]
    summed, looped = set(call.get("sumdim")), call.get("unroll_dim")
    looped = 1 if looped is None else looped
    dims = range(tensors[0].dim() + len(absent_dims[0]))
    first, second, third = (
        dict(zip((dim for dim in dims if dim not in absent), tensor.shape, strict=True))
        for tensor, absent in zip(tensors, absent_dims, strict=True)
    )
    both = first | second
    early = summed - {looped} - third.keys()
    late = summed - {looped} - early
    rest = {dim: size for dim, size in both.items() if dim not in early} | third
    return int((prod(both.values()) if early else 0) + (prod(rest.values()) if late else 0))


@_formula_of("linalg_solve_triangular triangular_solve cholesky_solve")
def _substitution(call: OperatorCall) -> int:
    """Each unknown takes a product with each earlier one. A factored matrix has two triangles."""
    solution = call.result[0] if type(call.result) is tuple else call.result
    unknowns = solution.shape[-1 if call.get("left") is False else -2]
    triangles = 1 if "triangular" in call.operator.name else 2
    return int(triangles * solution.numel() * (unknowns - 1) // 2)


@_formula_of("linear_backward mkldnn_linear_backward")
def _linear_backward(call: OperatorCall) -> int:
    source, gradient, _weight, wanted = call.args
    return int(gradient.numel() * source.size(-1) * sum(wanted[:2]))


@_formula_of("matmul_backward")
def _matmul_backward(call: OperatorCall) -> int:
    gradient, left, _right, wanted = call.args
    return int(gradient.numel() * left.size(-1) * sum(wanted))


def _quantized_linear(call: OperatorCall) -> int:
    return int(call.result.numel() * call.args[0].size(-1))


# Convolutions


def _convolved(source: Tensor, weight: Tensor, out: Tensor, transposed: bool) -> int:
    """The weight's shape is already divided by the groups."""
    return (source if transposed else out).numel() * prod(weight.shape[1:])


@_formula_of(
    """convolution _convolution convolution_overrideable mkldnn_convolution cudnn_convolution
    cudnn_convolution_relu cudnn_convolution_add_relu miopen_convolution miopen_convolution_relu
    miopen_convolution_add_relu miopen_depthwise_convolution _mps_convolution _conv_depthwise2d
    conv_depthwise3d _nnpack_spatial_convolution _slow_conv2d_forward slow_conv3d_forward
    slow_conv_dilated2d slow_conv_dilated3d cudnn_convolution_transpose slow_conv_transpose2d
    slow_conv_transpose3d miopen_convolution_transpose _mps_convolution_transpose"""
)
def _convolution(call: OperatorCall) -> int:
    source, weight = call.args[:2]
    transposed = "transpose" in call.operator.name or call.get("transposed")
    return _convolved(source, weight, call.result, transposed)


@_formula_of("conv_tbc")
def _time_first_convolution(call: OperatorCall) -> int:
    return int(call.result.numel() * prod(call.get("weight").shape[:2]))


@_formula_of("convolution_backward convolution_backward_overrideable")
def _convolution_backward(call: OperatorCall) -> int:
    gradient, source, weight = call.args[:3]
    once = _convolved(source, weight, gradient, call.get("transposed"))
    return once * int(sum(call.get("output_mask")[:2]))


def _quantized_convolution(call: OperatorCall) -> int:
    packed: Any = next(arg for arg in call.args if isinstance(arg, torch.ScriptObject))
    return _convolved(call.args[0], packed.unpack()[0], call.result, packed.transpose())


def _onednn_convolution(call: OperatorCall) -> int:
    source, _scale, _zero_point, weight = call.args[:4]
    return _convolved(source, weight, call.result, transposed=False)


# Attention. Its backward counts twice its forward, whatever the kernel recomputes.


def _attended(query: Tensor, key: Tensor, value: Tensor, sequence_dim: int = -2) -> int:
    return prod(query.shape[:-1]) * key.shape[sequence_dim] * (query.shape[-1] + value.shape[-1])


@_formula_of(
    """scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu flex_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps"""
)
def _attention(call: OperatorCall) -> int:
    query, key, value = call.args[:3]
    return _attended(query, key, value)


@_formula_of(
    """_scaled_dot_product_flash_attention_for_cpu_backward
    _scaled_dot_product_efficient_attention_backward _scaled_dot_product_cudnn_attention_backward
    _scaled_dot_product_fused_attention_overrideable_backward"""
)
def _attention_backward(call: OperatorCall) -> int:
    _gradient, query, key, value = call.args[:4]
    return 2 * _attended(query, key, value)


@_formula_of("flex_attention_backward")
def _flex_attention_backward(call: OperatorCall) -> int:
    query, key, value = call.args[:3]
    return 2 * _attended(query, key, value)


@_formula_of(
    """_flash_attention_forward _flash_attention_backward
    _efficient_attention_forward _efficient_attention_backward"""
)
def _sequence_first_attention(call: OperatorCall) -> int | None:
    if call.get("cum_seq_q", "cu_seqlens_q") is not None:  # several sequences, packed into one
        return None
    once = _attended(call.get("query"), call.get("key"), call.get("value"), sequence_dim=1)
    return 2 * once if call.operator.name.endswith("backward") else once


# On the way to CUDA's flash kernel, torch pads heads to a multiple of 8, and counting that width
# would overstate the MACs. The operators are those of a user's own padding, so the two are told
# apart by whether one Python instruction led to both the padding and the kernel.
_last_padding: deque[tuple[object, int, int]] = deque(maxlen=1)  # the instruction, both widths
# The backward gets padded tensors. Its autograd node, and their shape, say which call it is of.
_unpadded_widths: dict[tuple[int | None, torch.Size], int] = {}


def note_padding(source: Tensor, padded: Tensor) -> None:
    if source.dim() >= 4 and not source.is_nested:  # vmap adds dimensions
        _last_padding.append((calling_instruction(), source.shape[-1], padded.shape[-1]))


@_formula_of("_scaled_dot_product_flash_attention")
def _flash_attention(call: OperatorCall) -> int:
    query, key, value = call.args[:3]
    width = padded = query.shape[-1]
    if _last_padding:
        instruction, before, after = _last_padding.pop()
        if instruction == calling_instruction() and after == padded:
            width = before
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (query, key, value)):
        node = next_node_number() - 1, query.shape  # autograd has just made it
        _unpadded_widths.pop(node, None)  # each thread numbers its nodes from 0
        if width != padded:
            _unpadded_widths[node] = width
    return int(_attended(query, key, value) * width // padded)


@_formula_of("_scaled_dot_product_flash_attention_backward")
def _flash_attention_backward(call: OperatorCall) -> int:
    _gradient, query, key, value = call.args[:4]
    padded = query.shape[-1]
    width = _unpadded_widths.get((running_node_number(), query.shape), padded)
    return int(2 * _attended(query, key, value) * width // padded)


def _with_projections(query: Tensor, key: Tensor) -> int:
    """Attention, and the projections of its queries, keys, values and output."""
    return 2 * (query.numel() + key.numel()) * query.shape[-1] + 2 * query.numel() * key.shape[-2]


@_formula_of("_native_multi_head_attention")
def _multi_head_attention(call: OperatorCall) -> int:
    return _with_projections(call.get("query"), call.get("key"))


@_formula_of("_transformer_encoder_layer_fwd")
def _encoder_layer(call: OperatorCall) -> int:
    source = call.get("src")
    feed_forward = call.get("ffn_weight_1").numel() + call.get("ffn_weight_2").numel()
    return int(_with_projections(source, source) + prod(source.shape[:-1]) * feed_forward)


# Recurrent layers. A fused backward always finds the gradients of the input and the state.


def _recurred(source: Tensor, weights: Iterable[Tensor]) -> int:
    """Every weight matrix of every layer and direction is applied once per step and row."""
    return prod(source.shape[:-1]) * sum(w.numel() for w in weights if w.dim() == 2)


@_formula_of("mkldnn_rnn_layer mkldnn_rnn_layer_backward")
def _onednn_recurrence(call: OperatorCall) -> int:
    source, of_input, of_state = call.args[:3]
    once = _recurred(source, (of_input, of_state))
    return 2 * once if call.operator.name.endswith("backward") else once


@_formula_of("_cudnn_rnn miopen_rnn _lstm_mps")
def _recurrence(call: OperatorCall) -> int:
    return _recurred(call.get("input"), _without_biases(call))


@_formula_of("_cudnn_rnn_backward miopen_rnn_backward lstm_mps_backward")
def _recurrence_backward(call: OperatorCall) -> int:
    *_, of_weights = call.get("output_mask") or [True]
    return _recurred(call.get("input"), _without_biases(call)) * (2 if of_weights else 1)


def _without_biases(call: OperatorCall) -> list[Tensor]:
    """Autocast hands cuDNN matrices and biases alike as columns, so only their order tells."""
    weights, per_layer = call.get("weight", "params"), call.get("weight_stride0") or 0
    return [w for at, w in enumerate(weights) if per_layer < 4 or at % per_layer not in (2, 3)]


@_formula_of("quantized_lstm quantized_gru")
def _quantized_recurrence(call: OperatorCall) -> int | None:
    """It has one packed object for each layer and direction."""
    lists = [arg for arg in call.args if isinstance(arg, list)]
    cells: list[Any] = [c for items in lists for c in items if isinstance(c, torch.ScriptObject)]
    packed = [weight for cell in cells for weight in cell.__getstate__()[0][4]]
    return _recurred(call.args[0], map(_unpacked, packed)) if packed else None


def _quantized_cell(call: OperatorCall) -> int:
    source, _state, of_input, of_state = call.args[:4]
    return _recurred(source, map(_unpacked, (of_input, of_state)))


def _unpacked(packed: Any) -> Any:
    return packed.__getstate__()[0][0]
