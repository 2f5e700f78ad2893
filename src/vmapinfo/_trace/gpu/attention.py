"""The attention kernel that CUDA would choose: the first in torch's order that takes the call."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from vmapinfo._compat.containers import map_tensors
from vmapinfo._compat.dispatch import named_arguments
from vmapinfo._compat.kernels import attention_priority
from vmapinfo._compat.tensors import HALVES
from vmapinfo._trace.gpu import Event, Gpu

aten: Any = torch.ops.aten

_FLASH, _EFFICIENT = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
_MATH, _CUDNN = SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION
_DEFAULT_ORDER = [_FLASH, _EFFICIENT, _MATH, _CUDNN]
_MAX_CUDNN_ROWS = 65_535


class Attention(NamedTuple):
    """The arguments of one call."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def widths(self) -> list[int]:
        return [tensor.shape[-1] for tensor in self.tensors]

    def is_dense(self, may_share_keys: bool) -> bool:
        """What every fused kernel asks."""
        rows = self.query.shape[0]
        if not all(t.dim() == 4 and t.stride(-1) == 1 and len(t) == rows for t in self.tensors):
            return False
        heads = {tensor.shape[1] for tensor in self.tensors}
        return len(heads) == 1 or (may_share_keys and self.enable_gqa)


def attend(gpu: Gpu, events: set[str], call: Attention) -> Any:
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        cast = map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, call[:4])
        call = Attention._make((*cast, *call[4:]))
    order = [kernel for kernel in attention_priority() if kernel in _KERNELS]
    if order == _DEFAULT_ORDER and gpu.prefers_cudnn_attention:
        order = [_CUDNN, *order[:-1]]
    options = (_KERNELS[kernel] for kernel in order)
    run = next((run for is_on, takes, run in options if is_on() and takes(gpu, call)), None)
    if run is None:
        events.add(Event.NO_ATTENTION_KERNEL)
    with torch.autocast("cpu", enabled=False):
        return (run or _math)(call)


def _flash_takes(gpu: Gpu, call: Attention) -> bool:
    query, key, width = call.query, call.key, call.widths[0]
    lacks_backward = gpu.has_little_shared_memory and width > 192
    lacks_backward = lacks_backward and (width <= 224 or call.dropout_p > 0)
    return (
        call.is_dense(may_share_keys=True)
        and gpu.has_flash_attention
        and query.dtype in HALVES
        and call.attn_mask is None
        and set(call.widths) == {width}
        and width <= 256
        and not (call.is_causal and query.shape[2] != key.shape[2])
        and not (lacks_backward and _takes_gradients(call))
    )


def _takes_gradients(call: Attention) -> bool:
    # A member's tensor under vmap does not say that it requires grad, on a GPU either.
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)


def _efficient_takes(gpu: Gpu, call: Attention) -> bool:
    dtype = call.query.dtype
    alignment = 16 // dtype.itemsize if gpu.has_flash_attention or dtype.itemsize == 2 else 1
    return (
        call.is_dense(may_share_keys=False)
        and dtype is not torch.float64
        and (gpu.has_flash_attention or dtype is not torch.bfloat16)
        and all(width % alignment == 0 for width in call.widths)
    )


def _cudnn_takes(gpu: Gpu, call: Attention) -> bool:
    mask = call.attn_mask
    # Only later releases refuse other rates, so one that leaves no choice is taken to work.
    has_its_dropout = call.dropout_p * 16 % 1 == 0 or not _CUDA.math_sdp_enabled()
    return (
        call.is_dense(may_share_keys=True)
        and gpu.has_flash_attention
        and call.query.dtype in HALVES
        and all(width <= 128 and width % 8 == 0 for width in call.widths)
        and max(call.query.shape[:2]) <= _MAX_CUDNN_ROWS
        and call.key.shape[2] > 1
        and has_its_dropout
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
        and torch.get_deterministic_debug_mode() < 2
    )


def _flash(call: Attention) -> Any:
    width = call.widths[0]
    padded = [aten.constant_pad_nd(t, (0, -width % 8)) if width % 8 else t for t in call.tensors]
    scale = width**-0.5 if call.scale is None else call.scale
    out = aten._scaled_dot_product_flash_attention(
        *padded, call.dropout_p, call.is_causal, scale=scale
    )
    return out[0][..., :width] if width % 8 else out[0]


def _efficient(call: Attention) -> Any:
    if (bias := _bias(call)) is not None and (keys := bias.shape[-1]) % 8:
        bias = F.pad(bias, (0, -keys % 8))[..., :keys]  # each of its rows must start aligned
    return _with_bias(aten._scaled_dot_product_efficient_attention, call, bias)


def _cudnn(call: Attention) -> Any:
    return _with_bias(aten._scaled_dot_product_cudnn_attention, call, _bias(call))


def _with_bias(op: Any, call: Attention, bias: Tensor | None) -> Any:
    if bias is not None:
        bias = bias.expand(*call.query.shape[:3], call.key.shape[2])
    keeps_sums = torch.is_grad_enabled()
    return op(*call.tensors, bias, keeps_sums, call.dropout_p, call.is_causal, scale=call.scale)[0]


def _math(call: Attention) -> Any:
    return aten._scaled_dot_product_attention_math(
        *(*call.tensors, _bias(call), call.dropout_p, call.is_causal),
        scale=call.scale,
        enable_gqa=call.enable_gqa,
    )[0]


def _bias(call: Attention) -> Tensor | None:
    if (mask := call.attn_mask) is None or mask.dtype is not torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(-torch.inf, dtype=call.query.dtype))


_CUDA = torch.backends.cuda
# Whether each kernel is enabled, whether it takes a call, and how it runs one.
_KERNELS: dict[SDPBackend, tuple[Any, Any, Any]] = {
    _FLASH: (_CUDA.flash_sdp_enabled, _flash_takes, _flash),
    _EFFICIENT: (_CUDA.mem_efficient_sdp_enabled, _efficient_takes, _efficient),
    _CUDNN: (_CUDA.cudnn_sdp_enabled, _cudnn_takes, _cudnn),
    _MATH: (_CUDA.math_sdp_enabled, lambda *_: True, _math),
}


def compute_attention(op: Any, *args: Any, **kwargs: Any) -> Any:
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
