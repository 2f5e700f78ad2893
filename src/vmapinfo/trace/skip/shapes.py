"""What an operator would return, without running it.

Meta kernels know nearly every operator, but most are slow Python that first imports torch._dynamo.
The rules here cover what common networks need. Each checks what the real kernel checks,
and a doubt ends in a real run, which then raises torch's own error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vmapinfo.compat.containers import ATOMS, map_tensors, tensors_in
from vmapinfo.compat.operators import BATCH_NORMS, Operator
from vmapinfo.compat.tensors import is_dense
from vmapinfo.trace.macs import formula_for
from vmapinfo.trace.skip.placeholder import Placeholder
from vmapinfo.trace.skip.specs import Spec, contiguous, packed, spec_of

_META = torch.device("meta")
_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_ELEMENTWISE = frozenset(
    "_to_copy clone copy fill zero masked_fill native_dropout uniform normal bernoulli relu where "
    "hardtanh hardswish hardsigmoid elu leaky_relu gelu silu softplus mish empty_like zeros_like "
    "ones_like full_like rand_like randn_like _softmax _log_softmax".split()
)
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_MIXES_DTYPES = frozenset("cat stack embedding gather index index_select nll_loss_forward".split())
# Where meta kernels and real ones disagree: on errors, on results, or on a channels-last layout.
_UNRELIABLE = ("linalg", "_linalg", "_assert", "resize", "set")
_LOSES_LAYOUT = ("pixel_", "channel_shuffle", "reflection_pad", "replication_pad")
_FLOATS_ONLY = ("softmax", "norm", "pool", "upsample", "attention", "rnn")

_KNOWN: dict[Any, Any] = {}
_MAX_KNOWN = 10_000


class Doubt(Exception):
    """No rule vouches for these arguments."""


def _require(condition: object) -> None:
    if not condition:
        raise Doubt


def predict(
    op: Any, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
) -> Any:
    """The operator's result with a Spec in place of each tensor, or None if in doubt."""
    for tensor in tensors:
        if type(tensor) is not Placeholder and not is_dense(tensor):
            return None
    try:
        options = _signature(kwargs.items()) if kwargs else ()
        key = (id(op), _signature(args), options, torch.get_default_dtype())
        if (result := _KNOWN.get(key)) is None:
            if len(_KNOWN) > _MAX_KNOWN:
                _KNOWN.clear()
            result = _KNOWN[key] = _predict(op, operator, args, kwargs, tensors)
        return result
    except Exception:  # whatever is wrong, the real kernel says it best
        return None


def _signature(values: Any) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            parts.append(tuple(value) if value and type(value[0]) is int else _signature(value))
        elif kind in ATOMS:
            parts.append((kind, value))  # 1, 1.0 and True are equal, but lead to other dtypes
        else:
            parts.append((value.shape, value.stride(), value.dtype, value.device))
    return tuple(parts)


def _predict(
    op: Any, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
) -> Any:
    name = operator.name.removesuffix("_") if operator.writes else operator.name
    _require(
        operator.namespace == "aten"
        and (name == "linalg_vector_norm" or not name.startswith(_UNRELIABLE))
    )
    device = next((t.device for t in tensors if t.dim()), tensors[0].device if tensors else None)
    _require(name == "copy" or all(t.device == device or not t.dim() for t in tensors))
    if operator.is_view:
        view = torch.ops.aten.view.default if name == "_unsafe_view" else op
        return _on_meta(view, args, kwargs, device)
    if operator.is_pointwise or name in _ELEMENTWISE:
        result = _elementwise(op, name, args, kwargs, tensors)
    elif name in ("sum", "mean") and len(args) > 1 and args[1] and "out" not in kwargs:
        result = _reduction(op, args, kwargs)
    elif name in ("cat", "stack") and not kwargs and all(tensor.numel() for tensor in tensors):
        result = _joining(op, name, args)
    else:
        _check_what_meta_kernels_miss(name, operator, tensors)
        rule = _RULES.get(operator.name) if "out" not in kwargs else None
        result = rule(*args) if rule else _on_meta(op, args, kwargs, kwargs.get("device") or device)
    if operator.writes and name not in BATCH_NORMS:  # a write cannot resize a placeholder
        (target,) = operator.written(args, kwargs)
        _require(result.shape == tuple(target.shape))
    if name == "_native_multi_head_attention" and not result[1].shape[0]:
        return result[0], None  # without need_weights, the real kernel returns no second tensor
    return result


def _check_what_meta_kernels_miss(name: str, operator: Operator, tensors: list[Tensor]) -> None:
    if name in _MIXES_DTYPES or not tensors:
        return
    dtype = tensors[0].dtype
    has_mask = "attention" in name
    _require(all(t.dtype is dtype or (has_mask and t.dtype is torch.bool) for t in tensors))
    _require(
        dtype in _FLOATS or not (formula_for(operator) or any(w in name for w in _FLOATS_ONLY))
    )
    _require(all(tensor.numel() for tensor in tensors))
    _require(not (name.startswith(_LOSES_LAYOUT) and _is_channels_last(tensors[0])))


def _on_meta(op: Any, args: Sequence[Any], kwargs: dict[str, Any], device: Any) -> Any:
    def meta(t: Tensor) -> Tensor:
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=_META)

    options = (
        {**map_tensors(meta, kwargs), "device": _META}
        if "device" in kwargs
        else map_tensors(meta, kwargs)
    )
    out = op(*map_tensors(meta, args), **options)
    _require(device and tensors_in([out]))
    return map_tensors(lambda t: Spec(tuple(t.shape), t.stride(), t.dtype, device), out)


def _miniature(tensor: Tensor) -> Tensor:
    """A real stand-in with sides of at most 2, so that the real kernel settles dtype and layout."""
    shape = [min(size, 2) for size in tensor.shape]
    strides = list(packed(shape, _order(tensor), tensor.dtype, tensor.device).strides)
    strides = [small if large else 0 for small, large in zip(strides, tensor.stride(), strict=True)]
    device = "cpu" if tensor.is_meta else tensor.device
    return torch.ones(2 ** len(shape), dtype=tensor.dtype, device=device).as_strided(shape, strides)


def _order(tensor: Tensor) -> list[int]:
    strides, shape = tensor.stride(), tensor.shape
    return sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] > 1, -dim))


def _enlarged(op: Any, args: Any, kwargs: Any, shape: Sequence[int], like: Tensor) -> Any:
    def enlarge(small: Tensor) -> Spec:
        return packed(shape, _order(small), small.dtype, kwargs.get("device") or like.device)

    return map_tensors(
        enlarge, op(*map_tensors(_miniature, args), **map_tensors(_miniature, kwargs))
    )


def _broadcast(*shapes: Sequence[int]) -> list[int]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            _require(size in (1, result[dim]) or result[dim] == 1)
            result[dim] = result[dim] if size == 1 else size
    return result


def _elementwise(op: Any, name: str, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
    is_float = any(tensor.is_floating_point() for tensor in tensors)
    _require(name not in _DIVISIONS or len(tensors) == 1 or is_float)  # a divisor may be 0
    shape = _broadcast(*(t.shape for t in tensors))
    return _enlarged(op, args, kwargs, shape, max(tensors, key=Tensor.dim))


def _reduction(op: Any, args: Any, kwargs: Any) -> Any:
    source, keep = args[0], len(args) > 2 and args[2]
    dims = {dim % source.dim() for dim in args[1]}
    shape = [
        1 if d in dims else size for d, size in enumerate(source.shape) if keep or d not in dims
    ]
    return _enlarged(op, args, kwargs, shape, source)


def _joining(op: Any, name: str, args: Any) -> Any:
    parts, shape = args[0], list(args[0][0].shape)
    dim = (args[1] if len(args) > 1 else 0) % (len(shape) + (name == "stack"))
    if name == "stack":
        _require(all(list(part.shape) == shape for part in parts))
        shape.insert(dim, len(parts))
    else:
        _require(len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) == 1)
        shape[dim] = sum(part.shape[dim] for part in parts)
    return _enlarged(op, args, {}, shape, parts[0])


def _layer_norm(source: Tensor, sides: list[int], *affine_and_eps: Any) -> tuple[Spec, ...]:
    _require(sides and list(source.shape[-len(sides) :]) == list(sides))
    _require(all(t is None or list(t.shape) == list(sides) for t in affine_and_eps[:2]))
    moments = (*source.shape[: -len(sides)], *[1] * len(sides))
    return tuple(
        contiguous(s, source.dtype, source.device) for s in (source.shape, moments, moments)
    )


def _embedding(table: Tensor, ids: Tensor, *_: Any) -> Spec:
    _require(table.dim() == 2)
    return contiguous((*ids.shape, table.shape[1]), table.dtype, table.device)


def _matrix_product(rank: int) -> Callable[..., Spec]:
    def rule(*tensors: Tensor) -> Spec:
        *bias, left, right = tensors
        _require(left.dim() == right.dim() == rank and left.shape[:-2] == right.shape[:-2])
        _require(left.shape[-1] == right.shape[-2])
        shape = [*left.shape[:-1], right.shape[-1]]
        _require(not bias or _broadcast(bias[0].shape, shape) == shape)
        return contiguous(shape, left.dtype, left.device)

    return rule


def _is_channels_last(tensor: Tensor) -> bool:
    if tensor.dim() not in (4, 5) or not tensor.stride(1):
        return False
    reach = tensor.stride(1)
    for dim in (1, *range(tensor.dim() - 1, 1, -1), 0):
        if tensor.stride(dim) < reach or (dim == 0 and reach == tensor.stride(1)):
            return False
        reach = tensor.stride(dim) * tensor.shape[dim]
    return True


def _image(shape: Sequence[int], *sources: Tensor) -> Spec:
    """Kernels keep a channels-last layout, and a later .view() depends on it."""
    dtype, device = sources[0].dtype, sources[0].device
    if any(map(_is_channels_last, sources)):
        _require(len(shape) == 4)
        return packed(shape, (1, 3, 2, 0), dtype, device)
    return contiguous(shape, dtype, device)


def _per_side(option: Sequence[int], sides: int) -> Sequence[int]:
    return list(option) * sides if len(option) == 1 else option


def _convolution(source: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Spec:
    stride, padding, dilation, transposed, extra, groups = options
    _require(source.dim() == weight.dim() and groups > 0 and weight.shape[0] % groups == 0)
    channels = (weight.shape[1] * groups, weight.shape[0])
    taken, made = reversed(channels) if transposed else channels
    _require(source.shape[1] == taken and (bias is None or bias.shape == (made,)))
    sides = []
    per_side = (
        _per_side(option, source.dim() - 2) for option in (stride, padding, dilation, extra)
    )
    for size, kernel, step, pad, gap, more in zip(
        source.shape[2:], weight.shape[2:], *per_side, strict=True
    ):
        span = gap * (kernel - 1) + 1
        _require(min(step, gap) > 0 and pad >= 0 and 0 <= more < max(step, gap))
        grown = (size - 1) * step - 2 * pad + span + more
        sides.append(grown if transposed else (size + 2 * pad - span) // step + 1)
    _require(min(sides) > 0)
    return _image((source.shape[0], made, *sides), source, weight)


def _batch_norm(source: Tensor, *rest: Any) -> tuple[Spec, ...]:
    per_channel, training = rest[:4], rest[4]
    _require(all(t is None or t.numel() == source.shape[1] for t in per_channel))
    _require(training or per_channel[2] is not None)
    saved = contiguous((source.shape[1] if training else 0,), source.dtype, source.device)
    out = spec_of(source) if source.is_contiguous() else _image(source.shape, source)
    return out, saved, saved


def _max_pool(
    source: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil: bool = False,
) -> tuple[Spec, Spec]:
    _require(source.dim() in (3, 4))
    sides = []
    per_side = (_per_side(option, 2) for option in (kernel, stride or kernel, padding, dilation))
    for size, width, step, pad, gap in zip(source.shape[-2:], *per_side, strict=True):
        _require(min(width, step, gap) > 0 and 0 <= pad <= width // 2)
        side = (size + 2 * pad - gap * (width - 1) - 1 + (step - 1 if ceil else 0)) // step + 1
        sides.append(side - (ceil and (side - 1) * step >= size + pad))
    _require(min(sides) > 0)
    out = _image((*source.shape[:-2], *sides), source)
    return out, out._replace(dtype=torch.int64)


_RULES: dict[str, Callable[..., Any]] = {
    "mm": _matrix_product(2),
    "addmm": _matrix_product(2),
    "bmm": _matrix_product(3),
    "baddbmm": _matrix_product(3),
    "convolution": _convolution,
    "native_batch_norm": _batch_norm,
    "native_layer_norm": _layer_norm,
    "embedding": _embedding,
    "max_pool2d_with_indices": _max_pool,
}
