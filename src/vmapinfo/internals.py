"""The private parts of torch and tensordict that vmapinfo leans on, beyond nn.Module's own tables.

tensordict is never imported here: a model that uses it has imported it already.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C

# Immutable values that hold no module or tensor.
ATOMS = frozenset(
    {type(None), bool, int, float, complex, str, bytes, type, range, slice}
    | {torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format}
)
CALL = "_call_impl"
COMPILED_CALL = "_compiled_call_impl"
MODULE_TABLES = frozenset(vars(nn.Module()))
# Attributes that mirror weights kept elsewhere: an RNN's flat list, a loss's memo of its stores.
MIRRORS = frozenset({"_flat_weights", "_flat_weight_refs", "_cache", "_param_maps"})

CAN_SKIP = hasattr(Tensor, "_make_wrapper_subclass") and hasattr(_C, "_DisableTorchDispatch")
no_torch_function = _C._disabled_torch_function_impl
_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
_is_wrapped = _C._functorch.is_functorch_wrapped_tensor


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes over a second


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """A module's attributes without nn.Module's tables, which are most of them."""
    state = module.__dict__.copy()
    deque(map(state.pop, MODULE_TABLES, repeat(None)), 0)  # a loop that runs in C
    return state


def is_instance(value: object, module: str, name: str) -> bool:
    """isinstance against a class of a package that may not have been imported."""
    return getattr(sys.modules.get(module), name, None) in type(value).__mro__


def is_tensordict(value: object) -> bool:
    return is_instance(value, "tensordict", "TensorDictBase")


def is_tensor_collection(value: object) -> bool:
    """A TensorDict or a tensorclass."""
    return is_tensordict(value) or getattr(type(value), "_is_tensorclass", False) is True


def is_lazy_stack(value: object) -> bool:
    return is_instance(value, "tensordict", "LazyStackedTensorDict")


def tensordict_items(td: Any) -> list[tuple[str, Any]]:
    """One level of entries, without filling a cache or stacking a lazy stack."""
    state = vars(td)
    if "_param_td" in state:
        return tensordict_items(state["_param_td"])
    if is_lazy_stack(td):
        return [(str(index), part) for index, part in enumerate(td.tensordicts)]
    entries = state.get("_tensordict", td)
    if entries is not td and is_tensordict(entries):
        return tensordict_items(entries)
    return list(entries.items())


def tensordict_leaves(td: Any, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in tensordict_items(td):
        if isinstance(value, Tensor):
            yield prefix + key, value
        elif is_tensor_collection(value):
            yield from tensordict_leaves(value, f"{prefix}{key}.")


def tensordict_resets(value: object) -> dict[str, Any]:
    """Fresh values for the caches of a TensorDict or a loss, which a copy must not inherit."""
    if is_instance(value, "torchrl.objectives", "LossModule"):
        return {"_cache": {}}
    state = vars(value) if is_tensordict(value) else {}
    fresh: dict[str, Any] = {"_cache": None, "_last_op": None, "__lock_parents_weakrefs": []}
    return {name: value for name, value in fresh.items() if name in state}


def physical(tensor: Tensor) -> Tensor:
    """The tensor under vmap's wrappers, which holds all members."""
    while _is_wrapped(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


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
    return tensor.layout is torch.strided and not (
        tensor.is_quantized or tensor.is_nested or _is_wrapped(tensor)
    )


def storage_id(tensor: Tensor) -> int:
    """Tells storages apart, also on the meta device. A tensor without one stands for itself."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, ValueError):
        return id(tensor)


def on_storage(like: Tensor, storage: torch.UntypedStorage) -> Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=like.device)
    return tensor.set_(storage, like.storage_offset(), like.shape, like.stride())


def alias(tensor: Tensor) -> Tensor:
    """A view that may require grad and, unlike detach(), has a version counter of its own."""
    return on_storage(tensor, tensor.untyped_storage()) if tensor.is_inference() else tensor.data


def view_base(tensor: Tensor) -> Tensor | None:
    return None if is_lazy(tensor) else tensor._base


def retype(data: Tensor, like: Tensor) -> Tensor:
    """``data`` as a new leaf with the class and requires_grad of ``like``."""
    return Tensor._make_subclass(type(like), data, like.requires_grad)


def dataless(
    cls: type[Tensor], shape: Any, strides: Any, dtype: torch.dtype, device: torch.device
) -> Tensor:
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def lazy_copy(tensor: Tensor) -> Tensor:
    twin = retype(torch.empty(0, dtype=tensor.dtype, device=tensor.device), tensor)
    twin.__dict__.update(tensor.__dict__)
    return twin


def without_dispatch() -> AbstractContextManager[None]:
    return _C._DisableTorchDispatch()  # type: ignore[no-any-return]


def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """Position and name of the arguments that an operator declares it writes to."""
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def is_higher_order(op: Any) -> bool:
    return not hasattr(op, "_schema")


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The kernel that spells an operator as other operators, if it has one."""
    key = _C.DispatchKey.CompositeImplicitAutograd
    name = op.name()
    if _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key):
        return lambda *args, **kwargs: op._op_dk(key, *args, **kwargs)
    return None


def eager() -> AbstractContextManager[Any]:
    """Runs compiled code as plain Python. Nothing is compiled before dynamo is imported."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return nullcontext()


def unoptimized_scripts() -> AbstractContextManager[Any]:
    """TorchScript would profile and fuse operators on its first runs."""
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


def vmap_in_dims(function: Any) -> Any:
    """The in_dims that torch.vmap made this function with, or None."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return next((cell.cell_contents for name, cell in cells if name == "in_dims"), None)


@contextmanager
def closing_vmap_levels() -> Iterator[None]:
    """A failed export can leave a vmap level open, which breaks every later vmap."""
    depth = _C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


@contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """Argument checks branch on values, which an export cannot follow."""
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)


def uncompiled(function: Any) -> Any:
    """The function that torch.compile wrapped, or None."""
    state = function.__dict__
    is_wrapper = function.__code__.co_filename.endswith("eval_frame.py")
    return state.get("_torchdynamo_orig_callable") if is_wrapper else None


def wrapped_child(module: nn.Module) -> str | None:
    """The child that does all the work of a torch.compile or DistributedDataParallel wrapper."""
    if "_orig_mod" in module._modules and "dynamo_ctx" in vars(module):
        return "_orig_mod"
    return "module" if isinstance(module, nn.parallel.DistributedDataParallel) else None


def packed_weights(module: nn.Module) -> dict[str, Tensor] | None:
    """The weights that a quantized layer keeps packed, or None for any other module."""
    layer: Any = module
    if hasattr(type(layer), "_weight_bias"):
        unpacked = layer._weight_bias()
        if isinstance(unpacked, dict):  # recurrent layers
            named = {**unpacked["weight"], **unpacked["bias"]}
        else:
            named = dict(zip(("weight", "bias"), unpacked, strict=False))
    elif "_packed_params" in module._modules:
        packed = layer._packed_params
        if hasattr(type(packed), "_weight"):  # embeddings
            return {"weight": packed._weight()}
        return packed_weights(packed)
    else:
        return None
    return {name: tensor for name, tensor in named.items() if tensor is not None}
