"""The operators that are known to be free of matrix products. Any other is doubted."""

from __future__ import annotations

import re

from vmapinfo._compat.operators import Operator

_NAMESPACES = frozenset(
    """prim profiler c10d _c10d_functional _c10d_functional_autograd _dtensor fsdp
    quantized_decomposed""".split()
)
_QUANTIZED_NAMESPACES = frozenset({"quantized", "_quantized", "onednn"})

# What a name may have around its stem: a backend, a variant, or a stage of autograd.
_AFFIXES = re.compile(
    r"^_*((foreach|native|cudnn|miopen|mkldnn|quantized|fused|unsafe|functional|safe|use)_)*"
    r"|(_(backward|forward|jvp|data|grad|copy|like|functional|helper|impl|out|scalar)|\dd)*_*$"
)
_STEMS = frozenset(
    """
    abs acos acosh add add_relu addcdiv addcmul angle asin asinh atan atan2 atanh ceil clamp
    clamp_max clamp_min complex conj conj_physical copysign cos cosh deg2rad digamma div eq erf
    erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac frexp gcd ge gt heaviside
    hypot i0 igamma igammac ilshift irshift isfinite isin isinf isnan isneginf isposinf lcm ldexp
    le lerp lgamma log log10 log1p log2 logaddexp logaddexp2 logit lshift lt maximum minimum mul
    mul_relu mvlgamma nan_to_num ne neg nextafter polar polygamma pow rad2deg reciprocal remainder
    round rshift rsqrt rsub sgn sign signbit sin sinc sinh sqrt square sub tan trunc where xlogy
    add_scalar_relu mul_scalar_relu qadd qadd_relu qmul

    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish prelu
    prelu_kernel relu relu6 rrelu_with_noise sigmoid silu softplus softshrink tanh threshold
    dropout log_softmax softmax thnn_fused_gru_cell thnn_fused_lstm_cell transform_bias_rescale_qkv

    all amax amin aminmax any argmax argmin bincount bucketize count_nonzero cummax cummin cumprod
    cumsum dist histc histogram is_all_true is_any_true kthvalue linalg__powsum linalg_cross
    linalg_vector_norm logcumsumexp logsumexp max mean median min mode nanmedian nansum nonzero
    nonzero_static norm powsum prod renorm searchsorted segment_reduce sort std std_mean sum topk
    trace var var_mean hash_tensor

    alias block_diag cat cat_relu channel_shuffle chunk chunk_cat clone col2im contiguous copy
    copy_from copy_from_and_resize detach diag_embed diagonal diagonal_scatter expand fill flatten
    flip gather im2col lazy_clone lift narrow permute pin_memory pixel_shuffle pixel_unshuffle put
    repeat repeat_interleave reshape resize resize_as resize_output roll rot90 select
    select_scatter set slice slice_scatter split split_with_sizes squeeze stack t take to
    transpose tril triu unbind unflatten unfold unsqueeze view zero as_strided_scatter
    pack_padded_sequence rnn_flatten_weight

    bernoulli binomial cauchy dirichlet exponential geometric log_normal multinomial normal poisson
    rand randint randn random sample_dirichlet standard_gamma uniform empty full ones zeros
    linspace logspace empty_quantized empty_per_channel_affine_quantized record_stream

    adagrad adam adamw sgd coalesce coalesced dequantize int_repr moving_avg_obs_fq
    copy_sparse_to_sparse resize_as_sparse spdiags q_per_channel_scales q_per_channel_zero_points
    """.split()
)
_FAMILIES = re.compile(
    r"^(amp|assert|bitwise|embedding|fake_quantize|grid_sampler|histogramdd|index|logical|make|masked"
    r"|nested|new|philox|quantize|scatter|special|to|unique|upsample|convert|jagged|padded)(_|2?$)"
    r"|(^|_)(q?batch_norm|group_norm|instance_norm|layer_norm|rms_norm|weight_norm)"
    r"|(^|_)((un)?pool|pad|loss|cross_entropy|prepack|unpack|pack|reorder)(\dd)?(_|$)"
    r"|^sparse_(.*softmax|sum|csr|mask|resize|broadcast|coo_tensor|compressed_tensor)"
)


def is_free_of_products(operator: Operator) -> bool:
    namespace = operator.namespace
    if namespace == "prims":  # torch's primitives, which forward-mode gradients reach
        return not operator.name.startswith(("svd", "fft"))
    if namespace != "aten" and namespace not in _QUANTIZED_NAMESPACES:
        return namespace in _NAMESPACES
    if operator.is_view or operator.rearranges or operator.is_pointwise or operator.is_view_copy:
        return True
    if not operator.takes_tensor and namespace == "aten":  # a factory
        return True
    if not (operator.returns_tensor or operator.writes):  # a question, such as size or item
        return True
    stem = _AFFIXES.sub("", operator.name)
    return stem in _STEMS or bool(_FAMILIES.search(stem))
