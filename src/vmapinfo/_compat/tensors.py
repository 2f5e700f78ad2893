"""What torch keeps private about a tensor: its storage, its class and vmap's wrappers."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_C: Any = torch._C
_STRIDED = torch.strided
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
FILE_READER = "_vmapinfo_reader"  # on the meta storage of a weight whose values are in a file
HALVES = (torch.float16, torch.bfloat16)
FLOAT4_PAIRS = getattr(torch, "float4_e2m1fn_x2", None)  # two values in each element
_functorch = _C._functorch
_is_wrapped = _functorch.is_functorch_wrapped_tensor


def physical(tensor: Tensor) -> Tensor:
    """The tensor under vmap's wrappers, which holds all members."""
    while _is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def hidden_dims_first(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The tensor with a leading dimension for each vmap over it, and those vmaps' levels."""
    whole, dims, levels = hidden_dims(tensor)
    return whole.movedim(dims, list(range(len(dims)))), levels


def hidden_dims(tensor: Tensor) -> tuple[Tensor, list[int], list[int]]:
    """The physical tensor, and the dimension and the level of each vmap, outermost first."""
    levels: list[int] = []
    dims: list[int] = []
    while _is_wrapped(tensor):
        if _functorch.is_batchedtensor(tensor):
            dim = _functorch.maybe_get_bdim(tensor)
            dims = [dim, *(inner + (inner >= dim) for inner in dims)]
            levels.insert(0, _functorch.maybe_get_level(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, dims, levels


def without_vmap(tensor: Tensor) -> Tensor:
    """An empty stand-in for a tensor that an earlier vmap left behind, and that is unusable."""
    if not _is_wrapped(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def is_lazy(tensor: Tensor) -> bool:
    return issubclass(type(tensor), _LAZY)  # isinstance would run Parameter's Python metaclass


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor is plain strided memory, so that its storage tells what it holds."""
    kind = type(tensor)
    if kind is not Tensor and kind is not nn.Parameter:
        own_dispatch = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        if own_dispatch or is_lazy(tensor):
            return False
    return tensor.layout is _STRIDED and not (
        tensor.is_quantized or tensor.is_nested or _is_wrapped(tensor)
    )


def is_implicit_zero(tensor: Tensor) -> bool:
    """Whether it is a tangent that forward-mode autograd knows to be zero, and gives no memory."""
    return tensor._is_zerotensor()


def is_blank(tensor: Tensor) -> bool:
    """Whether it is a meta tensor that has no values anywhere, not even in a file."""
    return tensor.is_meta and not (
        is_dense(tensor) and hasattr(tensor.untyped_storage(), FILE_READER)
    )


def storage_id(tensor: Tensor) -> int:
    """Tells storages apart, also on the meta device. A tensor without one stands for itself."""
    try:
        return tensor.untyped_storage()._cdata  # type: ignore[no-any-return]
    except (RuntimeError, ValueError):
        return id(tensor)


def on_storage(like: Tensor, storage: torch.UntypedStorage) -> Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


def span(tensor: Tensor) -> tuple[int, int]:
    """Where in its storage a tensor starts and ends, in elements."""
    start = int(tensor.storage_offset())
    if tensor.is_contiguous():
        return start, start + tensor.numel()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return start, start + 1 + sum((size - 1) * stride for size, stride in steps)


def alias(tensor: Tensor) -> Tensor:
    """A view that may require grad and, unlike detach(), has a version counter of its own."""
    return on_storage(tensor, tensor.untyped_storage()) if tensor.is_inference() else tensor.data


def view_base(tensor: Tensor) -> Tensor | None:
    return None if is_lazy(tensor) else tensor._base


def count_of_writes(tensor: Tensor) -> int:
    return tensor._version


def negated_view(tensor: Tensor) -> Tensor:
    """A view of the same data whose ``is_neg()`` is flipped."""
    return tensor._neg_view()


def retype(data: Tensor, like: Tensor) -> Tensor:
    """``data`` as a new leaf with the class and requires_grad of ``like``."""
    return Tensor._make_subclass(type(like), data, like.requires_grad)


def mark_as_parameter(tensor: Tensor) -> None:
    """Makes a tensor of a subclass pass for an nn.Parameter, as torch does."""
    tensor._is_param = True


def stored_values(sparse: Tensor) -> Tensor:
    return sparse._values() if sparse.is_sparse else sparse.values()


def dataless(
    cls: type[Tensor],
    shape: Any,
    strides: Any,
    dtype: torch.dtype,
    device: torch.device,
    nbytes: int | None,
) -> Tensor:
    """A tensor whose storage has a size, by default just enough, but no memory."""
    return Tensor._make_wrapper_subclass(
        cls, shape, strides, dtype=dtype, device=device, storage_size=nbytes
    )


def as_class(tensor: Tensor, cls: type[Tensor]) -> Tensor:
    """An alias of another class, whose operators then go to that class."""
    return Tensor._make_subclass(cls, tensor)


def become(tensor: Tensor, real: Tensor) -> None:
    """Turns an object of any tensor class into ``real``, wherever it is referred to."""
    is_parameter = isinstance(tensor, nn.Parameter)
    _C._swap_tensor_impl(
        tensor, real.detach().requires_grad_(is_parameter and tensor.requires_grad)
    )
    tensor.__dict__.pop("_is_param", None)
    tensor.__class__ = nn.Parameter if is_parameter else Tensor


def live_tensors(*subclasses: type[Tensor]) -> list[Tensor]:
    """Every plain tensor and parameter in the process, and every tensor of these classes."""
    kinds = {Tensor, nn.Parameter, *subclasses}
    found = [value for value in gc.get_objects() if type(value) in kinds]
    for tensor in found:
        tensor._fix_weakref()  # older torch frees an object that only C++ knew to be in use
    return found


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """The plain tensors in which a sparse tensor or a wrapper keeps its data; None if unknown."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if hasattr(tensor, "__tensor_flatten__"):
        parts = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        return [part for part in parts if isinstance(part, Tensor)]
    return None


def has_inner_tensors(tensor: Tensor) -> bool:
    """Whether it is of a subclass that lists the tensors it wraps, as torch.compile asks it to."""
    return hasattr(type(tensor), "__tensor_flatten__")


def with_inner_tensors(wrapper: Any, change: Callable[[Tensor], Tensor]) -> Tensor:
    """A wrapper like this one, around changed inner tensors."""
    names, context = wrapper.__tensor_flatten__()
    parts = {name: getattr(wrapper, name) for name in names}
    parts |= {name: change(part) for name, part in parts.items() if isinstance(part, Tensor)}
    changed: Tensor = wrapper.__tensor_unflatten__(parts, context, wrapper.shape, wrapper.stride())
    return changed


def innermost_tensors(tensor: Tensor) -> list[Tensor]:
    """The plain tensors in such a subclass, at any depth. Any other tensor gives itself."""
    if not has_inner_tensors(tensor):
        return [tensor]
    return [plain for part in inner_tensors(tensor) or () for plain in innermost_tensors(part)]


def inner_bytes(tensor: Tensor) -> int:
    return sum(part.numel() * part.element_size() for part in innermost_tensors(tensor))


def lazy_copy(tensor: Tensor) -> Tensor:
    """A copy of an uninitialized parameter or buffer, which refuses ``clone()``."""
    duplicate = retype(torch.empty(0, dtype=tensor.dtype, device=tensor.device), tensor)
    duplicate.__dict__.update(tensor.__dict__)
    return duplicate


def is_static(size: Any) -> bool:
    """Whether a size in a trace is a constant."""
    return isinstance(size, int) or bool(size.node.expr.is_number)


def size_hint(size: Any) -> Any:
    """A symbolic number's value for the traced example, or None if it depends on data."""
    return size.node.hint if hasattr(size, "node") else size


def size_ratio(size: Any, unit: Any) -> int | None:
    """The quotient of two symbolic sizes, if it is a whole constant."""
    ratio = size.node.expr / unit.node.expr
    return int(ratio) if ratio.is_Integer else None
