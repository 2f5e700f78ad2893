"""The operators that CUDA would choose where the CPU chooses others, for tensors on the CPU."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.containers import map_tensors, tensors_in
from vmapinfo._compat.dispatch import composite_kernel
from vmapinfo._compat.kernels import (
    find_operator,
    register_for_threads,
    with_thread_kernels,
)
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.switches import is_inside_vmap
from vmapinfo._compat.tensors import HALVES
from vmapinfo._trace.gpu import Gpu
from vmapinfo._trace.gpu.attention import Attention, attend, compute_attention
from vmapinfo._trace.gpu.autocast import autocast_kernels, forget_casts
from vmapinfo._trace.gpu.branches import answering_as
from vmapinfo._trace.gpu.recurrent import (
    compute_recurrent,
    cudnn_results,
    cudnn_workspace,
    recurrent_kernels,
)
from vmapinfo._trace.skip.recurrent import RECURRENT_RULES

aten: Any = torch.ops.aten

_planned: list[tuple[Gpu, set[str]]] = []  # the card of the plan that is running, and its events


@contextmanager
def as_on_cuda(gpu: Gpu, events: set[str]) -> Iterator[None]:
    """Makes CUDA's choices in this thread. No other thread reaches the kernels that do so."""
    _register()
    _planned.append((gpu, events))
    try:
        with with_thread_kernels(), answering_as(gpu, events):
            yield
    finally:
        _planned.pop()
        if not _planned:
            forget_casts()


@functools.cache
def _register() -> None:
    choices: dict[str, Callable[..., Any]] = {
        "dropout": _dropout,
        "scaled_dot_product_attention": _attention,
    }
    if find_operator("_fused_rms_norm") is not None:
        choices["rms_norm"] = _rms_norm
    casts = dict(autocast_kernels()) | dict(recurrent_kernels())  # which cast for themselves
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


def _attention(*args: Any, **kwargs: Any) -> Any:
    return attend(*_planned[-1], Attention(*args, **kwargs))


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
    rule = cudnn_results if operator.name == "_cudnn_rnn" else None
    if emulates_cuda and (compute := _CPU_KERNELS.get(operator.name)):
        return replace(operator, overload=_CpuKernel(operator.overload, compute), rule=rule)
    return replace(operator, rule=rule) if rule else operator


class _CpuKernel:
    """Stands in for an operator's overload, for small tensors and for values that a run needs."""

    def __init__(self, op: Any, compute: Callable[..., Any]) -> None:
        self._op, self._compute = op, compute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._compute is not compute_recurrent and args[0].is_meta:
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


_CPU_KERNELS: dict[str, Callable[..., Any]] = {
    **{
        f"_scaled_dot_product_{kernel}_attention{way}": compute_attention
        for kernel in ("flash", "efficient", "cudnn")
        for way in ("", "_backward")
    },
    **{name: compute_recurrent for name in RECURRENT_RULES if not name.startswith("mkldnn")},
    "_softmax": _compute_softmax,
    "_log_softmax": _compute_softmax,
    "_softmax_backward_data": _compute_softmax_backward,
    "_log_softmax_backward_data": _compute_softmax_backward,
    "avg_pool3d": _compute_in_float32,
    "avg_pool3d_backward": _compute_in_float32,
}


def scratch_bytes(operator: Operator, args: Sequence[Any]) -> list[int]:
    """What a CUDA kernel allocates, and frees again, within one call."""
    if operator.name == "_softmax_backward_data":  # the gradient times the output
        return [args[0].nbytes]
    if operator.name in ("_cudnn_rnn", "_cudnn_rnn_backward"):
        return cudnn_workspace(operator, args)
    if operator.name.endswith("attention_backward") and args[1].dtype in HALVES:
        # The query's gradient is added up in float32, in tiles, with one sum for each row.
        rows, heads, length, width = tensors_in(args)[1].shape
        return [4 * rows * heads * -(-length // 128) * 128 * (-(-width // 32) * 32 + 1)]
    return []


def with_cuda_defaults(optimizer: torch.optim.Optimizer) -> None:
    """On CUDA, an optimizer updates all of its weights at once unless it is told otherwise."""
    for group in optimizer.param_groups:
        is_open = group.get("foreach", False) is None and group.get("fused") is None
        if group.get("capturable"):  # it only keeps the scalars on the device, and refuses the CPU
            group["capturable"], group["lr"] = False, float(group["lr"])
        is_plain = not (group.get("differentiable") or torch.is_tensor(group.get("lr")))
        if is_open and is_plain and type(optimizer).__name__ != "Adafactor":
            group["foreach"] = True
