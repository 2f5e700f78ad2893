"""CUDA's autocast rules for tensors on the CPU, whose own rules keep far more in half precision.

The state is the CPU's, since a forward asks for the autocast of its tensors' device.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.containers import map_tensors, tensors_in
from vmapinfo._compat.dispatch import argument_names, composite_kernel
from vmapinfo._compat.kernels import (
    autocast_settings,
    cpu_autocast_operators,
    find_operator,
    without_autocast,
    without_function_modes,
)
from vmapinfo._compat.switches import autocast_depth
from vmapinfo._compat.tensors import view_base
from vmapinfo._summary.layer import Note

# As in torch's ATen/autocast_mode.h, which a test holds them against.
IN_HALF = """
    _convolution _convolution.deprecated convolution conv1d conv2d conv3d conv_tbc conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input prelu addmm addmv addr matmul einsum mm mv linear
    linalg_vecdot addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell
    rnn_relu_cell _thnn_fused_lstm_cell _thnn_fused_gru_cell scaled_dot_product_attention
    _scaled_dot_product_flash_attention""".split()
IN_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan softplus
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar layer_norm native_layer_norm rms_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity dist pdist cdist renorm
    logsumexp poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div
    l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss
    soft_margin_loss triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa""".split()
TO_FLOAT32 = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum sum sum.dim_IntList
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord""".split()
IN_THE_WIDEST = """
    addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add""".split()

_UNKNOWN = (
    "torch turns off an autocast for CUDA that is made where there is no GPU, and one was made "
    "outside of the forward. The plan presumes that it is {}. To be sure, make it in the forward, "
    'or make it for "cpu", which a plan takes for CUDA\'s.'
)
_NO_EFFECT = (
    "an autocast for CUDA had no effect on these tensors, so the memory is that of their own "
    'precision. Pass device="cuda", or the name of a GPU, to plan with it.'
)

# Each weight's cast, which autocast keeps until the outermost block ends. One plan runs at a time.
_casts: dict[int, tuple[Tensor, Tensor]] = {}


def forget_casts() -> None:
    _casts.clear()
    torch.clear_autocast_cache()


def autocast_kernels() -> Iterator[tuple[str, Callable[..., Any]]]:
    """A kernel for each operator that CUDA's autocast or the CPU's has a rule for."""
    rules: dict[str, Callable[..., Any]] = dict.fromkeys(cpu_autocast_operators(), _as_it_is)
    rules |= dict.fromkeys(IN_HALF, _in_half)
    rules |= dict.fromkeys(IN_FLOAT32, _in_float32)
    rules |= dict.fromkeys(TO_FLOAT32, _to_float32)
    rules |= dict.fromkeys(IN_THE_WIDEST, _in_the_widest)
    for name, rule in rules.items():
        if (op := find_operator(name)) is not None:
            yield name, partial(_kernel, op, rule)


def _kernel(op: Any, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_autocast_enabled("cpu"):
        rule = _as_it_is
    elif rule is _as_it_is and (composite := composite_kernel(op)):
        return composite(*args, **kwargs)  # the operators in it have rules of their own
    with without_autocast():
        args, kwargs = rule(op, args, kwargs)
        return op(*args, **kwargs)


def _as_it_is(_op: Any, args: Any, kwargs: Any) -> Any:
    return args, kwargs


def _in_half(_op: Any, args: Any, kwargs: Any) -> Any:
    return map_tensors(_half, (args, kwargs))


def _in_float32(_op: Any, args: Any, kwargs: Any) -> Any:
    return map_tensors(partial(_cast, torch.float32), (args, kwargs))


def _to_float32(op: Any, args: Any, kwargs: Any) -> Any:
    """The kernel itself widens the values, unless the call names a dtype."""
    at = argument_names(op).index("dtype")
    if kwargs.get("dtype") or any(args[at : at + 1]) or not _is_eligible(args[0]):
        return args, kwargs
    return args[:at], {**kwargs, "dtype": torch.float32}


def _in_the_widest(op: Any, args: Any, kwargs: Any) -> Any:
    has_float32 = any(tensor.dtype is torch.float32 for tensor in tensors_in(args))
    return (_in_float32 if has_float32 else _in_half)(op, args, kwargs)


def _is_eligible(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype is not torch.float64


def _cast(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    return tensor.to(dtype) if _is_eligible(tensor) else tensor


def _half(tensor: Tensor) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu")
    is_weight = tensor.requires_grad and tensor.is_leaf and view_base(tensor) is None
    if not (is_weight and tensor.dtype is torch.float32 and torch.is_autocast_cache_enabled()):
        return _cast(dtype, tensor)
    if id(tensor) not in _casts:
        with torch.enable_grad():  # a later use may need the gradient that this one does not
            _casts[id(tensor)] = tensor, tensor.to(dtype)
    return _casts[id(tensor)][1]


class CudaAutocasts:
    """The handlers for ``torch.autocast``. A plan enters each one for CUDA as one for the CPU."""

    def __init__(self, is_plan: bool, is_on_cuda: bool) -> None:
        self._is_plan, self._is_on_cuda = is_plan, is_on_cuda
        self._asked: Any = weakref.WeakKeyDictionary()  # ``enabled``, before torch overrules it
        self._entered: Any = weakref.WeakKeyDictionary()
        self._messages: dict[str, None] = {}

    def around_the_call(self) -> AbstractContextManager[Any]:
        """What stands in a plan for an autocast that our caller is in."""
        is_on = torch.is_autocast_enabled("cuda")
        if not (is_on or torch.is_autocast_enabled("cpu") or torch.cuda.is_available()):
            is_on = autocast_depth() > 0
            if is_on and self._is_plan:
                self._messages[_UNKNOWN.format("on")] = None
        if is_on and not (self._is_plan or self._is_on_cuda):
            self._messages[_NO_EFFECT] = None
        if is_on and self._is_plan:
            return torch.autocast("cpu", torch.get_autocast_dtype("cuda"))
        return nullcontext()

    def make_autocast(
        self,
        original: Any,
        autocast: torch.autocast,
        device_type: str,
        dtype: torch.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self._asked[autocast] = enabled
        if self._is_plan and dtype is None and device_type in ("cpu", "cuda"):
            dtype = torch.get_autocast_dtype("cpu" if torch.is_autocast_enabled("cpu") else "cuda")
        original(autocast, device_type, dtype, enabled, cache_enabled)

    def enter_autocast(self, original: Any, autocast: torch.autocast) -> Any:
        device, dtype, is_on, caches = autocast_settings(autocast)
        entered = autocast
        if device == "cuda" and not self._is_on_cuda:
            if autocast in self._asked:
                is_on = self._asked[autocast]
            elif not torch.cuda.is_available():  # nobody names a dtype to turn it off
                is_on = dtype is torch.bfloat16
                unknown = _UNKNOWN.format("on" if is_on else "off")
                self._messages[unknown if self._is_plan else _NO_EFFECT] = None
            if self._is_plan:
                entered = torch.autocast("cpu", dtype, is_on, caches)
            elif is_on:
                self._messages[_NO_EFFECT] = None
        if entered is not autocast:
            self._entered.setdefault(autocast, []).append(entered)
        with without_function_modes():
            original(entered)
        return autocast

    def exit_autocast(self, original: Any, autocast: torch.autocast, *error: Any) -> Any:
        stand_ins = self._entered.get(autocast)
        with without_function_modes():
            result = original(stand_ins.pop() if stand_ins else autocast, *error)
        if _casts and not autocast_depth():
            forget_casts()
        return result

    def notes(self) -> list[Note]:
        return [Note("autocast", "", message) for message in self._messages]
