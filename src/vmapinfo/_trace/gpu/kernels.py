"""The operators that CUDA would choose where the CPU chooses others, for tensors on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vmapinfo._compat.containers import map_tensors, tensors_in
from vmapinfo._compat.dispatch import composite_kernel, named_arguments
from vmapinfo._compat.kernels import (
    find_operator,
    register_for_threads,
    with_thread_kernels,
)
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.switches import is_inside_vmap
from vmapinfo._compat.tensors import HALVES
from vmapinfo._isolate.on_cpu import StayOnCpu
from vmapinfo._trace.gpu import Gpu
from vmapinfo._trace.gpu.autocast import autocast_kernels, forget_casts
from vmapinfo._trace.placeholder import Spec, contiguous
from vmapinfo._trace.skip.recurrent import RECURRENT_RULES, lstm_outputs

aten: Any = torch.ops.aten

_MAX_FLASH_WIDTH = 256
_SMALL_BYTES = 10**5
_KEPT_OUTPUTS = (1, 1, 5, 6)  # by cuDNN's mode: two plain RNNs, LSTM and GRU
MOVE_TO_HOST, CUDNN_ATTENTION = "move to the host", "cuDNN's attention"  # events of a plan
_planned: list[tuple[Gpu, set[str]]] = []  # the card of the plan that is running, and its events


@contextmanager
def as_on_cuda(gpu: Gpu, events: set[str]) -> Iterator[None]:
    """Makes CUDA's choices in this thread. No other thread reaches the kernels that do so."""
    _register()
    _planned.append((gpu, events))
    try:
        with with_thread_kernels(), _NoticeMovesToHost():
            yield
    finally:
        _planned.pop()
        if not _planned:
            forget_casts()


class _NoticeMovesToHost(StayOnCpu):
    """A ``torch.device`` may be that of another tensor, so only the word "cpu" means the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.cpu or func is Tensor.to:
            words = [value for value in (*args, *(kwargs or {}).values()) if type(value) is str]
            if (func is Tensor.cpu or "cpu" in words) and args[0].nbytes > _SMALL_BYTES:
                _planned[-1][1].add(MOVE_TO_HOST)
        return super().__torch_function__(func, types, args, kwargs)


@functools.cache
def _register() -> None:
    choices: dict[str, Callable[..., Any]] = {
        "dropout": _dropout,
        "scaled_dot_product_attention": _attention,
    }
    if find_operator("_fused_rms_norm") is not None:
        choices["rms_norm"] = _rms_norm
    casts = dict(autocast_kernels())
    for name in ("softmax", "log_softmax"):
        casts[f"{name}.int"] = functools.partial(_softmax, casts[f"{name}.int"], name)
    register_for_threads(above_vmap=choices, below_vmap=casts)


def _dropout(source: Tensor, p: float, train: bool) -> Any:
    """The fused kernel's mask has one byte for an element."""
    if train and 0 < p < 1 and source.numel():
        return aten.native_dropout(source, p, True)[0]
    return _composite(aten.dropout.default)(source, p, train)


def _composite(op: Any) -> Any:
    return composite_kernel(op)


def _softmax(with_autocast: Any, name: str, source: Tensor, dim: int, dtype: Any = None) -> Any:
    """The kernel reads float16 and writes float32, where the CPU makes a copy first."""
    if dtype is None and torch.is_autocast_enabled("cpu"):
        dtype = torch.float32 if source.dtype is torch.float16 else None
    if source.dtype is torch.float16 and dtype is torch.float32:
        return getattr(aten, f"_{name}")(source, dim, True)
    return with_autocast(source, dim, dtype)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Flash attention if it applies, else the memory-efficient kernel, else the full scores."""
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        query, key, value, attn_mask = map_tensors(
            lambda t: t.to(dtype) if t.is_floating_point() else t, (query, key, value, attn_mask)
        )
    tensors, (gpu, events), width = (query, key, value), _planned[-1], query.shape[-1]
    cuda, is_half = torch.backends.cuda, query.dtype in HALVES
    needs_cudnn = cuda.cudnn_sdp_enabled() and not cuda.math_sdp_enabled() and is_half
    if needs_cudnn:  # another fused kernel stands in
        events.add(CUDNN_ATTENTION)
    is_dense = all(t.dim() == 4 and t.stride(-1) == 1 and len(t) == len(query) for t in tensors)
    has_own_keys = is_dense and query.shape[1] == key.shape[1] == value.shape[1]
    with torch.autocast("cpu", enabled=False):
        if (
            (has_own_keys or (is_dense and enable_gqa))
            and gpu.has_flash_attention
            and (cuda.flash_sdp_enabled() or needs_cudnn)
            and is_half
            and attn_mask is None
            and width == key.shape[-1] == value.shape[-1] <= _MAX_FLASH_WIDTH
            and not (is_causal and query.shape[2] != key.shape[2])
        ):
            padded = [aten.constant_pad_nd(t, (0, -width % 8)) if width % 8 else t for t in tensors]
            scale = width**-0.5 if scale is None else scale
            out = aten._scaled_dot_product_flash_attention(
                *padded, dropout_p, is_causal, scale=scale
            )
            return out[0][..., :width] if width % 8 else out[0]
        if attn_mask is not None and attn_mask.dtype is torch.bool:
            attn_mask = torch.where(
                attn_mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=query.dtype)
            )
        alignment = 16 // query.itemsize if gpu.has_flash_attention or query.itemsize == 2 else 1
        if (
            has_own_keys
            and (cuda.mem_efficient_sdp_enabled() or needs_cudnn)
            and query.dtype is not torch.float64
            and (gpu.has_flash_attention or query.dtype is not torch.bfloat16)
            and width % alignment == value.shape[-1] % alignment == 0
        ):
            if attn_mask is not None:
                if (keys := attn_mask.shape[-1]) % 8:  # each of its rows must start aligned
                    attn_mask = F.pad(attn_mask, (0, -keys % 8))[..., :keys]
                attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
            keeps_sums = torch.is_grad_enabled()
            return aten._scaled_dot_product_efficient_attention(
                *tensors, attn_mask, keeps_sums, dropout_p, is_causal, scale=scale
            )[0]
        return aten._scaled_dot_product_attention_math(
            *tensors, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]


def _rms_norm(source: Tensor, sides: Sequence[int], weight: Any = None, eps: Any = None) -> Any:
    if torch.is_autocast_enabled("cpu"):
        source, weight = map_tensors(Tensor.float, (source, weight))
    if is_inside_vmap() or (weight is not None and weight.dtype != source.dtype):
        return _composite(aten.rms_norm.default)(source, sides, weight, eps)
    return _FusedRmsNorm.apply(source, sides, weight, eps)  # type: ignore[no-untyped-call]


class _FusedRmsNorm(torch.autograd.Function):
    """Like CUDA's kernel, it has no temporaries, and keeps only its arguments."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, sides: Any, weight: Any, eps: Any) -> Any:
        ctx.save_for_backward(source, weight)
        ctx.sides = sides
        dims = tuple(range(-len(sides), 0))
        norm = torch.linalg.vector_norm(source, dim=dims, keepdim=True)
        mean_square = norm.square() / source.shape[-len(sides) :].numel()
        out = source * (mean_square + (eps or torch.finfo(source.dtype).eps)).rsqrt()
        return out if weight is None else out.mul_(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        source, weight = ctx.saved_tensors
        of_weight = torch.zeros_like(weight) if ctx.needs_input_grad[2] else None
        return gradient * source, None, of_weight, None  # for its size, and a second backward


@functools.cache
def as_planned(operator: Operator, emulates_cuda: bool) -> Operator:
    """The operator, with a kernel for the CPU where that has none, or one unlike CUDA's."""
    if operator.name == "_cudnn_rnn":
        return replace(operator, rule=_cudnn_results)
    if not emulates_cuda or (compute := _CPU_KERNELS.get(operator.name)) is None:
        return operator
    rule = _lstm_results if compute is _compute_lstm else None
    return replace(operator, overload=_CpuKernel(operator.overload, compute), rule=rule)


class _CpuKernel:
    """Stands in for an operator's overload, for small tensors and for values that a run needs."""

    def __init__(self, op: Any, compute: Callable[..., Any]) -> None:
        self._op, self._compute = op, compute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args[0].is_meta:
            return self._op(*args, **kwargs)
        return self._compute(self._op, *args, **kwargs)


def _compute_softmax(op: Any, source: Tensor, dim: int, half_to_float: bool) -> Any:
    return op(source.float() if half_to_float else source, dim, False)


def _compute_softmax_backward(op: Any, gradient: Tensor, out: Tensor, dim: int, dtype: Any) -> Any:
    return op(gradient, out, dim, gradient.dtype).to(dtype)


def _compute_in_float32(op: Any, *args: Any) -> Any:
    """For a kernel that the CPU lacks in half precision."""
    if args[0].dtype not in HALVES:
        return op(*args)
    return op(*map_tensors(Tensor.float, args)).to(args[0].dtype)


def _compute_attention(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The output has its values, without dropout. Gradients steer nothing, and are zeros."""
    shaped = op(*map_tensors(lambda tensor: tensor.to("meta"), args), **kwargs)
    results = map_tensors(lambda like: torch.zeros_like(like, device="cpu"), shaped)
    if "backward" not in op.name():
        named = named_arguments(op, args, kwargs)
        if (bias := named.get("attn_bias")) is not None:  # vmap leaves a shared mask as it is
            bias = bias.repeat(len(args[0]) // len(bias), 1, 1, 1)
        out = aten._scaled_dot_product_attention_math(
            *args[:3],
            bias,
            is_causal=named.get("is_causal", False),
            scale=named.get("scale"),
            enable_gqa=True,
        )
        results[0].copy_(out[0])
    return results


def _lstm_results(source: Tensor, *rest: Any) -> tuple[Spec | None, ...]:
    """oneDNN's layer stands in for cuDNN's. It keeps three times the gates and cells that any
    fused LSTM needs for its backward, so a plan counts only those."""
    out, *states = lstm_outputs(source, *rest)
    kept = contiguous([5 * prod(out.shape) * source.itemsize], torch.uint8, source.device)
    return out, *states, kept if torch.is_grad_enabled() else None


def _cudnn_results(*args: Any) -> tuple[Any, ...]:
    """With the reserve of cuDNN 9: what each layer keeps, and the outputs between the layers."""
    out, state, cell, reserve, flat = RECURRENT_RULES["_cudnn_rnn"](*args)
    mode, width, projected, layers, _, _, is_training = args[6:13]
    one_output = prod(out.shape) // (projected or width) * width * out.dtype.itemsize
    nbytes = one_output * (_KEPT_OUTPUTS[mode] * layers + layers - 1) if is_training else 0
    return out, state, cell, reserve._replace(shape=(nbytes,)), flat


def _compute_lstm(op: Any, *args: Any) -> Any:
    """Few CPUs have the kernel for half precision."""
    *values, _ = op(*map_tensors(Tensor.float, args))
    kept = _lstm_results(*args)[-1]
    zeros = kept and torch.zeros(kept.shape, dtype=kept.dtype, device=kept.device)
    return *(value.to(args[0].dtype) for value in values), zeros


def _compute_lstm_backward(_op: Any, *args: Any) -> Any:
    return tuple(tensor.new_zeros(tensor.shape, dtype=torch.float32) for tensor in args[:7])


_CPU_KERNELS: dict[str, Callable[..., Any]] = {
    "_scaled_dot_product_flash_attention": _compute_attention,
    "_scaled_dot_product_flash_attention_backward": _compute_attention,
    "_scaled_dot_product_efficient_attention": _compute_attention,
    "_scaled_dot_product_efficient_attention_backward": _compute_attention,
    "_softmax": _compute_softmax,
    "_log_softmax": _compute_softmax,
    "_softmax_backward_data": _compute_softmax_backward,
    "_log_softmax_backward_data": _compute_softmax_backward,
    "avg_pool3d": _compute_in_float32,
    "avg_pool3d_backward": _compute_in_float32,
    "mkldnn_rnn_layer": _compute_lstm,
    "mkldnn_rnn_layer_backward": _compute_lstm_backward,
}


def scratch_bytes(operator: Operator, args: Sequence[Any]) -> int:
    """What a CUDA kernel allocates, and frees again, within one call."""
    if operator.name == "_softmax_backward_data":  # the gradient times the output
        return int(args[0].nbytes)
    if operator.name in ("mkldnn_rnn_layer_backward", "_cudnn_rnn_backward"):
        output = named_arguments(operator.overload, args, {})["output"]
        return int(4 * output.nbytes)  # four gates' gradients for each output
    if operator.name.endswith("attention_backward") and args[1].dtype in HALVES:
        # The query's gradient is added up in float32, in tiles, with one sum for each row.
        rows, heads, length, width = tensors_in(args)[1].shape
        return 4 * rows * heads * -(-length // 128) * 128 * (-(-width // 32) * 32 + 1)
    return 0


def with_cuda_defaults(optimizer: torch.optim.Optimizer) -> None:
    """On CUDA, an optimizer updates all of its weights at once unless it is told otherwise."""
    for group in optimizer.param_groups:
        is_open = group.get("foreach", False) is None and group.get("fused") is None
        if group.get("capturable"):  # it only keeps the scalars on the device, and refuses the CPU
            group["capturable"], group["lr"] = False, float(group["lr"])
        is_plain = not (group.get("differentiable") or torch.is_tensor(group.get("lr")))
        if is_open and is_plain and type(optimizer).__name__ != "Adafactor":
            group["foreach"] = True
