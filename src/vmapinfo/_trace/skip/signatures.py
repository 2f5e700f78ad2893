"""What an operator does for arguments of certain shapes, worked out once and without running it.

Meta kernels know nearly every operator, but most are slow Python that first imports torch._dynamo.
So they are the last resort, after a rule, a real run on a miniature, and torch's own C++ code.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.containers import ATOMS, map_tensors, tensors_in
from vmapinfo._compat.dispatch import named_arguments
from vmapinfo._compat.native_shapes import meta_result
from vmapinfo._compat.operators import BATCH_NORMS, Operator
from vmapinfo._compat.tensors import HALVES, is_dense
from vmapinfo._trace.macs import count_macs, formula_for, macs_go_by_shapes
from vmapinfo._trace.placeholder import Given, Placeholder, Spec, contiguous, packed, spec_of
from vmapinfo._trace.skip.operators import (
    CHECKING,
    ELEMENTWISE,
    FACTORIES,
    FUSED_OPTIMIZERS,
    INDEXING,
    REDUCTIONS,
    base_name,
    ignores_values,
    reduced_dims,
    selects_by_mask,
    sides_worked_on,
)
from vmapinfo._trace.skip.recipes import Signature
from vmapinfo._trace.skip.recurrent import RECURRENT_RULES
from vmapinfo._trace.skip.shapes import (
    RULES,
    Unpredictable,
    broadcast,
    is_channels_last,
    require,
)

_META, _CPU = torch.device("meta"), torch.device("cpu")
_FLOATS = (torch.float32, torch.float64, *HALVES)
# Where meta kernels and real ones disagree: on a channels-last layout, and on integer inputs.
_LOSES_LAYOUT = ("pixel_", "channel_shuffle", "reflection_pad", "replication_pad")
_FLOATS_ONLY = ("norm", "pool", "upsample", "attention", "rnn", "loss", "glu", "sigmoid")
# Some kernels' scalar result keeps the storage of the losses that it was reduced from, and some
# lay the gradient out otherwise than their meta kernel does.
_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")
# These may start from a storage of their input's size. Each has a call whose result is smaller.
_SHRINKING_CALLS = {
    "im2col": ([1, 1, 2, 2], [1, 1], [1, 1], [0, 0], [2, 2]),
    "col2im": ([1, 4, 4], [3, 3], [2, 2], [1, 1], [0, 0], [1, 1]),
}
_MAX_MINIATURE = 2**22  # elements, where some sides cannot be cut
# What kernels raise for arguments that they do not take.
_REFUSALS = (RuntimeError, ValueError, TypeError, IndexError, AssertionError, ArithmeticError)

# A prediction depends on its key alone, so it cannot go stale.
_KNOWN: dict[Any, Signature | None] = {}
_MAX_KNOWN = 10_000


def predict(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
) -> Signature | None:
    """What the operator returns for arguments like these, or None if in doubt."""
    try:
        if kwargs and (device := kwargs.get("device")) and device != _CPU and device.index is None:
            # "cuda" means the current card, and its tensors name that.
            kwargs = {**kwargs, "device": _run(torch.empty, [0], {"device": device}).device}
        options = (*kwargs, *_key(kwargs.values())) if kwargs else ()
        key = (operator, _key(args), options, torch.get_default_dtype(), torch.is_grad_enabled())
    except Unpredictable:
        return None
    if (known := _KNOWN.get(key)) is not None:
        return known
    if key not in _KNOWN:
        if len(_KNOWN) > _MAX_KNOWN:
            _KNOWN.clear()
        try:
            _KNOWN[key] = _signature(operator, args, kwargs, tensors)
        except Unpredictable:
            _KNOWN[key] = None
    return _KNOWN[key]


def _key(values: Any) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind in ATOMS:
            parts += kind, value  # 1, 1.0 and True are equal, but lead to other dtypes
        elif kind is Placeholder or (isinstance(value, Tensor) and is_dense(value)):
            # A device is slow to make, to hash and to compare.
            parts += value.dtype, value.shape, value.stride(), value.is_cpu or value.device
        elif kind is list or kind is tuple:
            parts.append(tuple(value) if value and type(value[0]) is int else _key(value))
        else:
            raise Unpredictable
    return tuple(parts)


def _signature(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
) -> Signature:
    targets = operator.written(args, kwargs) if operator.writes else []
    written = _written_positions(operator, args, kwargs) if targets else ()
    result = _result(operator, args, kwargs, tensors)
    created = _specs_in(result)
    if operator.writes and operator.name not in BATCH_NORMS and created:
        # It returns what it writes to, and a write cannot resize a placeholder.
        require([spec.shape for spec in created] == [target.shape for target in targets])
        given = tuple(map(Given, written))
        result, created = given[0] if type(result) is Spec else given, []
    nbytes = _kept_bytes(operator, args, kwargs, created[0]) if created else None
    args, kwargs = map_tensors(on_meta, (args, kwargs))
    inputs = tuple(map(spec_of, tensors))
    macs = None
    if macs_go_by_shapes(operator):
        out = on_meta(targets[0]) if targets and not created else _as_meta(result)
        macs = count_macs(operator, args, kwargs, [], out)
    return Signature(
        operator=operator,
        args=args,
        kwargs=kwargs,
        inputs=inputs,
        written=written,
        result=result,
        created=tuple(created),
        nbytes=nbytes,
        macs=macs,
        with_grad=torch.is_grad_enabled(),
        elements=max([prod(spec.shape) for spec in (*inputs, *created)], default=0),
        is_plain=not (written or base_name(operator) in CHECKING | FACTORIES),
        ignores_values=ignores_values(operator),
    )


def _kept_bytes(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Spec
) -> int | None:
    """The size of a result's storage, if the kernel keeps a larger one. A small call tells."""
    if operator.name in _LOSSES:
        small = _run(operator.overload, *map_tensors(_miniature, (args, kwargs)))
        elements = prod(broadcast(args[0].shape, args[1].shape))
    elif operator.name in _SHRINKING_CALLS:
        shape, *options = _SHRINKING_CALLS[operator.name]
        source = torch.ones(shape, dtype=result.dtype, device=result.device)
        small = _run(operator.overload, (source, *options), {})
        elements = max(args[0].numel(), prod(result.shape))
    else:
        return None
    return elements * small.itemsize if small.untyped_storage().nbytes() > small.nbytes else None


def _as_meta(result: Any) -> Any:
    if type(result) is Spec:
        return torch.empty(result.shape, dtype=result.dtype, device=_META)
    return tuple(map(_as_meta, result)) if isinstance(result, (list, tuple)) else result


def _written_positions(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[int, ...]:
    """Where among all its tensors those stand that an operator writes to."""
    written = {label for argument in operator.writes for label in argument}
    labelled = (*enumerate(args), *kwargs.items())
    labels = [label for label, value in labelled for _ in tensors_in([value])]
    return tuple(at for at, label in enumerate(labels) if label in written)


def _specs_in(result: Any) -> list[Spec]:
    if type(result) is Spec:
        return [result]
    parts = result if isinstance(result, (list, tuple)) else ()
    return [spec for part in parts for spec in _specs_in(part)]


def _result(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
) -> Any:
    op, name = operator.overload, base_name(operator)
    device = next((t.device for t in tensors if t.dim()), tensors[0].device if tensors else None)
    # Scalars may come from the host, and so may the indices of x[indices].
    indices = set(map(id, args[1])) if name in INDEXING else ()
    strays = [t for t in tensors if t.device != device and t.dim()]
    require(name == "copy" or all(t.is_cpu and id(t) in indices for t in strays))
    require(not kwargs.get("pin_memory") and kwargs.get("layout") in (None, torch.strided))
    if name.startswith(FUSED_OPTIMIZERS) and operator.writes:  # not all have a meta kernel
        return None
    if name in FACTORIES:
        return _factory(op, args, kwargs, len(tensors))
    if name == "arange" and all(type(bound) is int for bound in args):
        like = _run(op, [0, 1, 1][: len(args)], kwargs)
        require(all(args[2:]) and (length := len(range(*args))))
        return contiguous([length], like.dtype, like.device)
    require(all(tensor.numel() for tensor in tensors) or name == "cat" or "backward" in name)
    is_elementwise = operator.is_pointwise or name in ELEMENTWISE
    if tensors and is_elementwise and (name != "normal" or operator.writes):
        shape = broadcast(*(t.shape for t in tensors))
        return _enlarged(op, args, kwargs, shape)
    if name.endswith("_backward") and name.removesuffix("_backward") in (*_LOSSES, "log_sigmoid"):
        return _enlarged(op, args, kwargs, args[1].shape)
    if name == "log_sigmoid_forward":  # only the CPU fills a buffer for the backward
        return _enlarged(op, args, kwargs, args[0].shape, [0])
    if name in ("native_batch_norm", "native_batch_norm_backward"):
        return _batch_norm(op, args, kwargs)
    if name in REDUCTIONS and len(tensors) == 1:
        return _reduction(op, args, kwargs)
    if name in ("cat", "stack") and tensors and not kwargs and all(t.numel() for t in tensors):
        return _joining(op, name, args)
    if name in ("index_put", "_index_put_impl"):
        _check_index_put(*args[:3])
    _check_what_meta_kernels_miss(name, operator, tensors)
    rule = operator.rule or RULES.get(operator.name) or RECURRENT_RULES.get(operator.name)
    if rule and not tensors_in(kwargs.values()):
        return rule(*args)
    if name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        return _attention(op, args, kwargs, name.endswith("_backward"))
    if (sides := sides_worked_on(name)) is not None and tensors:
        with suppress(_TooLarge):
            return _relabelled(op, args, kwargs, tensors, sides)
    result = _meta_result(op, args, kwargs, kwargs.get("device") or device or _CPU)
    return _as_the_real_kernel(name, result, args, tensors)


def _as_the_real_kernel(name: str, result: Any, args: Sequence[Any], tensors: list[Tensor]) -> Any:
    """A meta kernel's result, mended where it is known to differ."""
    if name == "_native_multi_head_attention" and not result[1].shape[0]:
        return result[0], None  # without need_weights, the real kernel returns no second tensor
    if name == "_scaled_dot_product_efficient_attention":  # its dropout's seed stays on the host
        return *result[:2], *(spec._replace(device=_CPU) for spec in result[2:])
    if name == "_scaled_dot_product_cudnn_attention" and not args[4]:  # no backward will follow
        return result[0], None, *result[2:]
    if name.endswith("_scatter") and 0 in result.strides:
        return contiguous(result.shape, tensors[0].dtype, result.device)
    if name == "_fused_rms_norm_backward":
        return tuple(spec and contiguous(spec.shape, spec.dtype, spec.device) for spec in result)
    return result


def _check_index_put(target: Tensor, indices: list[Tensor | None], values: Tensor) -> None:
    """The meta kernel checks nothing."""
    require(values.dtype == target.dtype)
    if selects_by_mask("index_put", (target, indices)):
        mask = indices[0]
        require(len(indices) == 1 and mask is not None and mask.shape == target.shape[: mask.dim()])
    else:
        chosen = _meta_result(
            torch.ops.aten.index.Tensor, (target, indices), {}, target.device
        ).shape
        require(broadcast(chosen, values.shape) == list(chosen))


def _check_what_meta_kernels_miss(name: str, operator: Operator, tensors: list[Tensor]) -> None:
    require(not (name.startswith(_LOSES_LAYOUT) and any(map(is_channels_last, tensors))))
    if not tensors or "backward" in name:  # a backward gets what its forward has accepted
        return
    first = tensors[0].dtype
    if (
        formula_for(operator)
        or name in RECURRENT_RULES
        or any(word in name for word in _FLOATS_ONLY)
    ):
        others = {first}
        if "norm" in name and first in HALVES:
            others.add(torch.float32)
        if name.startswith(("nll_loss", "_grouped_mm")) or "attention" in name:
            others |= {torch.int64, torch.int32, torch.bool}
        if name.endswith("_rnn"):
            others.add(torch.uint8)  # the state of its dropout
        require(first in _FLOATS and all(tensor.dtype in others for tensor in tensors))


def _run(op: Any, args: Any, kwargs: Any) -> Any:
    try:
        return op(*args, **kwargs)
    except _REFUSALS as refusal:
        raise Unpredictable from refusal


def on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _meta_result(op: Any, args: Sequence[Any], kwargs: dict[str, Any], device: Any) -> Any:
    args, options = map_tensors(on_meta, (args, kwargs))
    if "device" in kwargs or not tensors_in(args):
        options["device"] = _META
    out = _run(meta_result, (op, args, options), {})
    return map_tensors(lambda t: Spec(tuple(t.shape), t.stride(), t.dtype, device), out)


def _factory(op: Any, args: Sequence[Any], kwargs: dict[str, Any], at: int) -> Spec:
    """The shape is the argument at ``at``. An empty result settles the dtype and the device."""
    shape, has_strides = args[at], "strided" in op.name()
    require(all(size >= 0 for size in shape) and not kwargs.get("memory_format"))
    small = [*map(_miniature, args[:at]), [0] * len(shape), *args[at + 1 :]]
    like = _run(op, small, kwargs)
    spec = contiguous(shape, like.dtype, like.device)
    return spec._replace(strides=tuple(args[at + 1])) if has_strides else spec


def _miniature(tensor: Tensor) -> Tensor:
    """A real stand-in with sides of at most 2, so that the real kernel settles dtype and layout."""
    shape = [min(size, 2) for size in tensor.shape]
    require(sum(size > 1 for size in shape) <= 16)
    return _stand_in(tensor, shape, 1)


def _stand_in(tensor: Tensor, shape: list[int], value: int) -> Tensor:
    """A real tensor of this shape, with the dtype and the layout of the other."""
    strides = list(packed(shape, _order(tensor), tensor.dtype, tensor.device).strides)
    strides = [small if large else 0 for small, large in zip(strides, tensor.stride(), strict=True)]
    data = torch.full([prod(shape)], value, dtype=tensor.dtype, device=tensor.device)
    return data.as_strided(shape, strides)


def _order(tensor: Tensor) -> list[int]:
    strides, shape = tensor.stride(), tensor.shape
    return sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] > 1, -dim))


def _enlarged(op: Any, args: Any, kwargs: Any, *shapes: Sequence[int]) -> Any:
    """The results of a run on miniatures, each with the one of ``shapes`` that it stands for."""
    by_miniature = {tuple(min(size, 2) for size in shape): shape for shape in shapes}

    def enlarge(small: Tensor) -> Spec:
        require(small.shape in by_miniature)
        return packed(by_miniature[small.shape], _order(small), small.dtype, small.device)

    return map_tensors(enlarge, _run(op, *map_tensors(_miniature, (args, kwargs))))


class _TooLarge(Exception):
    """Even a miniature would take longer than the meta kernel's imports."""


def _relabelled(op: Any, args: Any, kwargs: Any, tensors: list[Tensor], sides: int) -> Any:
    """The results of a real run in which a small size stands for each that is only passed on.

    Those are all but the last ``sides``. Equal sizes stay equal, so the kernel's checks still hold.
    """
    leading = tensors[0].dim() - sides if sides else max(tensor.dim() for tensor in tensors)
    require(leading >= 0)
    sizes = sorted({0, 1}.union(*(tensor.shape[:leading] for tensor in tensors)))

    def shrink(tensor: Tensor) -> Tensor:
        shape = [*map(sizes.index, tensor.shape[:leading]), *tensor.shape[leading:]]
        if prod(shape) > _MAX_MINIATURE:
            raise _TooLarge
        return _stand_in(tensor, shape, 0)  # 0 is a valid index and a valid probability

    def enlarge(small: Tensor) -> Spec:
        require(all(label < len(sizes) for label in small.shape[:leading]))
        shape = [*(sizes[label] for label in small.shape[:leading]), *small.shape[leading:]]
        return packed(shape, _order(small), small.dtype, small.device)

    return map_tensors(enlarge, _run(op, *map_tensors(shrink, (args, kwargs))))


def _batch_norm(op: Any, args: Any, kwargs: Any) -> Any:
    """Devices differ in the layout, and in whether eval mode returns statistics."""
    named = named_arguments(op, args, kwargs)
    source = named["input"]
    per_channel = tensors_in([named[name] for name in named.keys() - {"input", "grad_out"}])
    require(source.dim() > 1 and source.is_floating_point())
    require(all(tensor.numel() in (source.shape[1], 0) for tensor in per_channel))
    is_training = named.get("training") or named.get("train")
    require(is_training or (named["running_mean"] is not None and named["running_var"] is not None))
    return _enlarged(op, args, kwargs, source.shape, source.shape[1:2], [0])


def _attention(op: Any, args: Any, kwargs: Any, is_backward: bool) -> tuple[Spec, ...]:
    """Its sizes cannot be relabelled, since the keys' heads must divide those of the queries."""
    query, key, value = args[1:4] if is_backward else args[:3]
    require(query.shape[-1] == key.shape[-1] == value.shape[-1])
    shapes = (
        (query.shape, key.shape, value.shape) if is_backward else (query.shape, query.shape[:-1])
    )
    results = zip(shapes, _run(op, *map_tensors(_miniature, (args, kwargs))), strict=True)
    return tuple(packed(shape, _order(t), t.dtype, t.device) for shape, t in results)


def _reduction(op: Any, args: Any, kwargs: Any) -> Any:
    named = named_arguments(op, args, kwargs)
    dims, sizes = reduced_dims(named.get("dim"), args[0].dim()), enumerate(args[0].shape)
    shape = [1 if d in dims else n for d, n in sizes if named.get("keepdim") or d not in dims]
    return _enlarged(op, args, kwargs, shape)


def _joining(op: Any, name: str, args: Any) -> Any:
    parts, shape = args[0], list(args[0][0].shape)
    require(shape or name == "stack")
    dim = (args[1] if len(args) > 1 else 0) % (len(shape) + (name == "stack"))
    if name == "stack":
        require(all(list(part.shape) == shape for part in parts))
        shape.insert(dim, len(parts))
    else:
        require(all(part.dim() == len(shape) for part in parts))
        require(len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) == 1)
        shape[dim] = sum(part.shape[dim] for part in parts)
    small = _run(op, map_tensors(_miniature, args), {})
    return packed(shape, _order(small), small.dtype, small.device)
