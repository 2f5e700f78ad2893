"""The operators that may be skipped, and what they demand of values. Any other is computed.

Each returns only tensors, whose shapes cannot depend on values. Whether it succeeds does not depend
on values either, apart from its ``demands``, which skipping must not hide. A sweep in the tests
holds each against its real kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmapinfo._compat.dispatch import returns_only_tensors
from vmapinfo._compat.operators import Operator
from vmapinfo._trace.skip.recurrent import RECURRENT_RULES


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The first argument that is no tensor gives the result's shape.
FACTORIES = _names(
    "empty zeros ones full rand randn new_empty new_zeros new_ones new_full "
    "empty_strided new_empty_strided"
)
# The result has the shape to which the arguments broadcast, as for torch's "pointwise" tag.
ELEMENTWISE = _names(
    "_to_copy clone copy fill zero masked_fill native_dropout uniform normal bernoulli "
    "exponential relu where hardtanh hardswish hardsigmoid elu celu leaky_relu gelu silu softplus "
    "mish threshold hardshrink softshrink floor_divide _prelu_kernel "
    "empty_like zeros_like ones_like full_like rand_like randn_like "
    "_softmax _log_softmax _safe_softmax cumsum cumprod logcumsumexp tril triu flip "
    "elu_backward gelu_backward hardtanh_backward hardswish_backward hardsigmoid_backward "
    "leaky_relu_backward softplus_backward mish_backward silu_backward native_dropout_backward "
    "threshold_backward _softmax_backward_data _log_softmax_backward_data"
)
REDUCTIONS = _names(
    "sum nansum mean prod amax amin max min argmax argmin all any var std var_mean std_mean "
    "logsumexp linalg_vector_norm"
)
LOOKUPS = _names(
    "embedding embedding_dense_backward gather index index_select index_add index_copy index_fill "
    "index_put _index_put_impl scatter scatter_add scatter_reduce "
    "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward"
)
_OTHERS = _names(
    "mm addmm bmm baddbmm mv addmv dot _grouped_mm cat stack repeat roll constant_pad_nd "
    "linalg_solve_triangular "
    "sort topk searchsorted bucketize histc multinomial arange linspace eye "
    "select_backward slice_backward select_scatter slice_scatter diagonal_backward unfold_backward "
    "diag_embed glu glu_backward log_sigmoid_forward log_sigmoid_backward _prelu_kernel_backward "
    "convolution convolution_backward im2col col2im "
    "native_batch_norm native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward "
    "native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward "
    "_fused_rms_norm _fused_rms_norm_backward _weight_norm_interface "
    "_weight_norm_interface_backward "
    "mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss "
    "huber_loss_backward binary_cross_entropy binary_cross_entropy_backward "
    "binary_cross_entropy_with_logits "
    "_native_multi_head_attention linear_backward pixel_shuffle pixel_unshuffle channel_shuffle"
)
_FAMILIES = (
    "_foreach_",
    "_scaled_dot_product_",
    "avg_pool",
    "max_pool",
    "_adaptive_avg_pool",
    "adaptive_max_pool",
    "upsample_",
    "_upsample_",
    "reflection_pad",
    "replication_pad",
)
# Only a device's own kernel knows the results of these, and of their backward. Each works on so
# many of the last dimensions, and passes the sizes of the others on as they are.
_SIDES = {
    name: sides
    for sides, names in (
        (0, "_prelu_kernel _weight_norm_interface mv dot roll normal nll_loss2d mse_loss"),
        (0, "smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"),
        (2, "_adaptive_avg_pool2d reflection_pad2d replication_pad2d col2im"),
        (3, "_adaptive_avg_pool3d max_pool3d_with_indices replication_pad3d"),
    )
    for name in names.split()
}
# These change their lists in place, and return nothing.
FUSED_OPTIMIZERS = ("_fused_adam", "_fused_sgd", "_fused_adagrad")
_ALL = FACTORIES | ELEMENTWISE | REDUCTIONS | LOOKUPS | _OTHERS | RECURRENT_RULES.keys()


@functools.cache
def base_name(operator: Operator) -> str:
    """The name without the mark of an in-place variant."""
    return operator.name.removesuffix("_") if operator.writes else operator.name


@functools.cache
def is_skippable(operator: Operator) -> bool:
    if operator.namespace != "aten":
        return False
    name = base_name(operator)
    if name == "index":  # tagged as dynamic for its boolean masks, which ``checks`` refuses
        return True
    is_listed = name in _ALL or name.startswith((*_FAMILIES, *FUSED_OPTIMIZERS))
    return (is_listed or operator.is_pointwise) and has_static_shapes(operator)


@functools.cache
def ignores_values(operator: Operator) -> bool:
    """Whether it takes only a shape, a dtype or a device from its tensor."""
    return not operator.writes and (
        operator.name.endswith("_like") or operator.name.startswith("new_")
    )


def sides_worked_on(name: str) -> int | None:
    return _SIDES.get(name.removesuffix("_backward").removesuffix("_forward"))


def has_static_shapes(operator: Operator) -> bool:
    """Whether, by torch's own account, it returns only tensors whose shapes ignore values."""
    if operator.is_higher_order or operator.name.startswith(("resize", "set")):
        return False
    dynamic = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    is_attention = operator.name.startswith("_scaled_dot_product_")  # also returns its lengths
    return dynamic.isdisjoint(operator.overload.tags) and (
        is_attention or returns_only_tensors(operator.overload)
    )


INDEX_DTYPES = (torch.int64, torch.int32)
INDEXING = ("index", "index_put", "_index_put_impl")
_DIVISIONS = frozenset({"div", "floor_divide", "remainder", "fmod"})
CHECKING_ON_CUDA = LOOKUPS | {"multinomial", "normal", "bernoulli", "binary_cross_entropy"}
CHECKING = CHECKING_ON_CUDA | _DIVISIONS  # CUDA divides by zero without a check


class Demand(NamedTuple):
    """All values of ``tensor`` lie from ``low`` to ``high``, or equal ``exempt``."""

    tensor: Tensor
    low: float
    high: float
    exempt: int | None = None


def demands(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Demand]:
    name = base_name(operator)
    if name == "embedding":
        yield Demand(args[1], 0, len(args[0]) - 1)
    elif name.startswith("nll_loss") and name.endswith("forward"):
        yield Demand(args[1], 0, args[0].shape[min(1, args[0].dim() - 1)] - 1, args[4])
    elif name in INDEXING:
        pairs = zip(args[1], args[0].shape, strict=False)
        yield from (Demand(index, -n, n - 1) for index, n in pairs if index is not None)
    elif name in LOOKUPS and "backward" not in name:
        yield Demand(args[2], 0, (args[0].shape[args[1]] if args[0].dim() else 1) - 1)
    elif name == "multinomial":
        yield Demand(args[0], 0, math.inf)
    elif name == "normal" and len(args) > 1 and isinstance(args[1], Tensor):
        yield Demand(args[1], 0, math.inf)
    elif name == "binary_cross_entropy":
        yield from (Demand(tensor, 0, 1) for tensor in args[:2])
    elif name == "bernoulli" and isinstance(args[-1], Tensor) and len(args) > bool(operator.writes):
        yield Demand(args[-1], 0, 1)
    elif name in _DIVISIONS and isinstance(args[1], Tensor):
        is_whole = not any(torch.is_tensor(a) and a.is_floating_point() for a in args[:2])
        if is_whole and (name != "div" or kwargs.get("rounding_mode")):
            yield Demand(args[1], 1, math.inf)


def reduced_dims(dim: int | Sequence[int] | None, rank: int) -> set[int]:
    """The dimensions that a reduction's ``dim`` argument stands for."""
    return {at % max(rank, 1) for at in ([dim] if isinstance(dim, int) else dim or range(rank))}


def selects_by_mask(name: str, args: Sequence[Any]) -> bool:
    """Indexing with a mask gives, or takes, as many values as the mask has set."""
    if name not in INDEXING:
        return False
    return any(index is not None and index.dtype not in INDEX_DTYPES for index in args[1])
