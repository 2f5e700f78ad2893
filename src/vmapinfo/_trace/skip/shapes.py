"""Shape rules for common operators, whose meta kernels are slow, missing or unlike the real ones.

Each checks what the real kernel checks. Other arguments end in computing, which raises the error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vmapinfo._trace.placeholder import Spec, contiguous, packed


class Unpredictable(Exception):
    """No rule vouches for these arguments."""


def require(condition: object) -> None:
    if not condition:
        raise Unpredictable


def broadcast(*shapes: Sequence[int]) -> list[int]:
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(result) - len(shape)):
            require(size in (1, result[dim]) or result[dim] == 1)
            result[dim] = result[dim] if size == 1 else size
    return result


def _moment_dtype(source: Tensor, *weights: Tensor | None) -> torch.dtype:
    """A norm keeps its statistics in float32, unless all that a CPU gets is of half precision."""
    is_mixed = any(weight is not None and weight.dtype != source.dtype for weight in weights)
    is_wide = is_mixed or source.device.type != "cpu"
    return torch.promote_types(source.dtype, torch.float32) if is_wide else source.dtype


def _layer_norm(source: Tensor, sides: list[int], *affine_and_eps: Any) -> tuple[Spec, ...]:
    require(sides and list(source.shape[-len(sides) :]) == list(sides))
    require(all(t is None or list(t.shape) == list(sides) for t in affine_and_eps[:2]))
    moments = (*source.shape[: -len(sides)], *[1] * len(sides))
    saved = contiguous(moments, _moment_dtype(source, *affine_and_eps[:2]), source.device)
    return _contiguous_like(source), saved, saved


def _layer_norm_backward(_: Tensor, source: Tensor, *rest: Any) -> tuple[Spec | None, ...]:
    *_statistics, weight, bias, wanted = rest
    specs = [None if like is None else _contiguous_like(like) for like in (source, weight, bias)]
    return _only_wanted(specs, wanted)


def _group_norm(source: Tensor, weight: Any, bias: Any, *options: Any) -> tuple[Spec, ...]:
    rows, channels, _, groups, _ = options
    require(source.shape[:2] == (rows, channels) and groups > 0 and channels % groups == 0)
    require(all(t is None or t.shape == (channels,) for t in (weight, bias)))
    like = next(tensor for tensor in (weight, bias, source) if tensor is not None)
    saved = contiguous((rows, groups), like.dtype, source.device)
    return _in_its_format(source), saved, saved


def _group_norm_backward(_: Tensor, source: Tensor, *rest: Any) -> tuple[Spec | None, ...]:
    weight, wanted = rest[2], rest[-1]
    require(weight is not None or not any(wanted[1:]))  # the kernel fails on a lone bias
    dtype = (source if weight is None else weight).dtype
    per_channel = contiguous(source.shape[1:2], dtype, source.device)
    return _only_wanted((_in_its_format(source), per_channel, per_channel), wanted)


def _in_its_format(source: Tensor) -> Spec:
    if not is_channels_last(source):
        return _contiguous_like(source)
    order = (1, *range(source.dim() - 1, 1, -1), 0)
    return packed(source.shape, order, source.dtype, source.device)


def _contiguous_like(tensor: Tensor) -> Spec:
    return contiguous(tensor.shape, tensor.dtype, tensor.device)


def _embedding(table: Tensor, ids: Tensor, *_: Any) -> Spec:
    require(table.dim() == 2)
    return contiguous((*ids.shape, table.shape[1]), table.dtype, table.device)


def _matrix_product(rank: int) -> Callable[..., Spec]:
    def rule(*tensors: Tensor) -> Spec:
        require(isinstance(tensors[-1], Tensor))  # the overloads with out_dtype
        *bias, left, right = tensors
        require(left.dim() == right.dim() == rank and left.shape[:-2] == right.shape[:-2])
        require(left.shape[-1] == right.shape[-2])
        shape = [*left.shape[:-1], right.shape[-1]]
        require(not bias or broadcast(bias[0].shape, shape) == shape)
        return contiguous(shape, left.dtype, left.device)

    return rule


def is_channels_last(tensor: Tensor) -> bool:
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
    if any(map(is_channels_last, sources)):
        require(len(shape) == 4)
        return packed(shape, (1, 3, 2, 0), dtype, device)
    return contiguous(shape, dtype, device)


def _per_side(option: Sequence[int], sides: int) -> Sequence[int]:
    require(len(option) in (1, sides))
    return list(option) * sides if len(option) == 1 else option


def _convolution(source: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Spec:
    stride, padding, dilation, transposed, extra, groups = options
    require(source.dim() == weight.dim() > 2 and groups > 0 and weight.shape[0] % groups == 0)
    if weight.dim() == 3 and min(weight.shape[1:]) > 1:
        require(weight.stride(1) >= weight.stride(2))  # else kernels take it for channels-last
    channels = (weight.shape[1] * groups, weight.shape[0])
    taken, made = reversed(channels) if transposed else channels
    require(source.shape[1] == taken and (bias is None or bias.shape == (made,)))
    sides = []
    per_side = (
        _per_side(option, source.dim() - 2) for option in (stride, padding, dilation, extra)
    )
    for size, kernel, step, pad, gap, more in zip(
        source.shape[2:], weight.shape[2:], *per_side, strict=True
    ):
        span = gap * (kernel - 1) + 1
        require(min(step, gap) > 0 and pad >= 0 and 0 <= more < max(step, gap))
        grown = (size - 1) * step - 2 * pad + span + more
        sides.append(grown if transposed else (size + 2 * pad - span) // step + 1)
    require(min(sides) > 0)
    return _image((source.shape[0], made, *sides), source, weight)


def _only_wanted(specs: Sequence[Spec | None], wanted: list[bool]) -> tuple[Spec | None, ...]:
    return tuple(spec if needed else None for spec, needed in zip(specs, wanted, strict=True))


def _max_pool(
    source: Tensor,
    kernel: Any,
    stride: Any = (),
    padding: Any = (0,),
    dilation: Any = (1,),
    ceil: bool = False,
) -> tuple[Spec, Spec]:
    require(source.dim() in (3, 4))
    sides = []
    per_side = (_per_side(option, 2) for option in (kernel, stride or kernel, padding, dilation))
    for size, width, step, pad, gap in zip(source.shape[-2:], *per_side, strict=True):
        require(min(width, step, gap) > 0 and 0 <= pad <= width // 2)
        side = (size + 2 * pad - gap * (width - 1) - 1 + (step - 1 if ceil else 0)) // step + 1
        sides.append(side - (ceil and (side - 1) * step >= size + pad))
    require(min(sides) > 0)
    out = _image((*source.shape[:-2], *sides), source)
    return out, out._replace(dtype=torch.int64)


def _patches(source: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Spec:
    options = kernel, stride, padding, dilation
    require(source.dim() in (3, 4) and source.is_floating_point())
    require(all(len(option) == 2 for option in options))
    places = 1
    for size, width, step, pad, gap in zip(source.shape[-2:], *options, strict=True):
        room = size + 2 * pad - gap * (width - 1) - 1
        require(min(width, step, gap) > 0 and min(pad, room) >= 0)
        places *= room // step + 1
    shape = (*source.shape[:-3], source.shape[-3] * kernel[0] * kernel[1], places)
    return contiguous(shape, source.dtype, source.device)


def _channel_shuffle(source: Tensor, groups: int) -> Spec:
    require(source.dim() > 2 and groups > 0 and source.shape[1] % groups == 0)
    return _contiguous_like(source)


def _repeat(source: Tensor, times: list[int]) -> Spec:
    require(len(times) >= source.dim() and min(times, default=0) >= 0)
    sizes = [1] * (len(times) - source.dim()) + list(source.shape)
    shape = [size * count for size, count in zip(sizes, times, strict=True)]
    return contiguous(shape, source.dtype, source.device)


def _convolution_backward(grad: Tensor, source: Tensor, weight: Tensor, *options: Any) -> Any:
    specs = (
        _image(source.shape, source, weight),
        _image(weight.shape, source, weight),
        contiguous(grad.shape[1:2], grad.dtype, grad.device),
    )
    return _only_wanted(specs, options[-1])


def _grouped_product(
    left: Tensor, right: Tensor, offsets: Tensor | None = None, *rest: Any
) -> Spec:
    """The forward and the two gradients of a mixture of experts. Groups end at ``offsets``."""
    require(offsets is not None and offsets.dtype is torch.int32 and not rest)
    assert offsets is not None
    require(left.dim() == 2 and right.dim() in (2, 3) and left.shape[1] == right.shape[-2])
    require(right.dim() == 2 or right.shape[:1] == offsets.shape)
    require(all(t.shape[-1] * t.element_size() % 16 == 0 for t in (left, right)))
    groups = offsets.shape if right.dim() == 2 else ()
    return contiguous((*groups, left.shape[0], right.shape[-1]), left.dtype, left.device)


def _multinomial(weights: Tensor, samples: int, replacement: bool = False) -> Spec:
    require(weights.dim() in (1, 2) and weights.is_floating_point() and samples > 0)
    require(weights.shape[-1] <= 2**24 and (replacement or samples <= weights.shape[-1]))
    return contiguous((*weights.shape[:-1], samples), torch.int64, weights.device)


def _gather(source: Tensor, dim: int, index: Tensor) -> Spec:
    require(source.dim() == index.dim() and -source.dim() <= dim < source.dim())
    others = [at for at in range(source.dim()) if at != dim % source.dim()]
    require(index.dtype is torch.int64 and all(index.shape[d] <= source.shape[d] for d in others))
    return contiguous(index.shape, source.dtype, source.device)


RULES: dict[str, Callable[..., Any]] = {
    "mm": _matrix_product(2),
    "addmm": _matrix_product(2),
    "bmm": _matrix_product(3),
    "baddbmm": _matrix_product(3),
    "convolution": _convolution,
    "native_layer_norm": _layer_norm,
    "native_layer_norm_backward": _layer_norm_backward,
    "native_group_norm": _group_norm,
    "native_group_norm_backward": _group_norm_backward,
    "glu_backward": lambda _, source, *__: _contiguous_like(source),
    "embedding": _embedding,
    "max_pool2d_with_indices": _max_pool,
    "max_pool2d_backward": lambda _, source, *__: _image(source.shape, source),  # MPS
    "convolution_backward": _convolution_backward,
    "repeat": _repeat,
    "im2col": _patches,
    "channel_shuffle": _channel_shuffle,
    "unfold_backward": lambda grad, shape, *_: contiguous(shape, grad.dtype, grad.device),
    "_grouped_mm": _grouped_product,
    "multinomial": _multinomial,
    "gather": _gather,
}
