"""torch.distributed: sharded weights become whole ones without values.

FullyShardedDataParallel keeps a slice of one flat tensor for all of a unit's weights. Tensor
parallelism and FSDP2 keep each weight as a DTensor.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.modules import MODULE_TABLES, hooks_from
from vmapinfo._compat.tensordicts import is_instance
from vmapinfo._compat.tensors import view_base
from vmapinfo._isolate.plain import UNDOING, PlainCopy, plain_tensor, wrap_like

_PLAIN = (nn.Parameter, Tensor)
_FLATTENED = "_fsdp_flattened"
_WRAPPED = "_fsdp_wrapped_module"
# Their hooks gather weights, and move inputs and outputs between the ranks.
_HOOK_PACKAGES = (
    "torch.distributed.tensor",
    "torch.distributed.fsdp",
    "torch.distributed._composable",
)


class FullyShardedDataParallel(nn.Module):
    """The wrapper's copy, which only passes calls and attributes on."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        wrapped = self.__dict__["_modules"][_WRAPPED]
        return wrapped if name in (_WRAPPED, "module") else getattr(wrapped, name)


def _is_wrapper(module: nn.Module) -> bool:
    return _WRAPPED in module._modules and is_instance(
        module, "torch.distributed.fsdp", "FullyShardedDataParallel"
    )


def _unwrap(wrapper: Any, plain: PlainCopy) -> None:
    if wrapper._handle is not None:
        wrapper._modules[_WRAPPED]._parameters.pop("_flat_param", None)
        _unflatten(wrapper._handle.flat_param, plain)
    for name in vars(wrapper).keys() - MODULE_TABLES:
        del vars(wrapper)[name]
    wrapper.__class__ = FullyShardedDataParallel


def _unflatten(flat: Any, plain: PlainCopy) -> None:
    """Gives each layer its weights back, without values."""
    width = flat.element_size()
    whole = sum(shape.numel() for shape in flat._shapes)
    plain.add_shard(whole * width, flat._sharded_size.numel() * width)
    originals = flat._params or [flat] * len(flat._shapes)  # what an optimizer holds
    for info, shape, original in zip(flat._param_infos, flat._shapes, originals, strict=True):
        empty = torch.empty(shape, dtype=flat.dtype, device="meta")
        weight = nn.Parameter(empty, original.requires_grad)
        _set_weight(plain.copy_of(info.module), info.param_name, weight)
        plain.parts[id(original)].append(weight)
    for tie in flat._shared_param_infos:
        weight = getattr(plain.copy_of(tie.prim_module), tie.prim_param_name)
        _set_weight(plain.copy_of(tie.module), tie.param_name, weight)


def _set_weight(layer: nn.Module, name: str, weight: nn.Parameter) -> None:
    vars(layer).pop(name, None)
    layer._parameters[name] = weight


def _has_flat_weights(module: nn.Module) -> bool:
    """Without use_orig_params, a layer has views of the flat tensor as plain attributes."""
    first = next(iter(module._parameters.values()), None)
    view = vars(module).get("weight")
    base = view_base(view) if isinstance(view, Tensor) else None
    return hasattr(first, _FLATTENED) or hasattr(base, _FLATTENED)


def _refuse_part(module: nn.Module, plain: PlainCopy) -> None:
    """Wrappers come before their layers, so these weights' wrapper lies outside the model."""
    raise InvalidInputError(
        f"this {type(module).__name__}'s weights are sharded by a FullyShardedDataParallel around "
        "it, which alone knows their shapes. Summarize that wrapper, and take summary[path]."
    )


def _is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def _whole_tensor(tensor: Any, plain: PlainCopy) -> Tensor | None:
    if not _is_dtensor(tensor):
        return None
    local = tensor._local_tensor
    if local.shape == tensor.shape and not any(how.is_partial() for how in tensor.placements):
        return wrap_like(tensor, local.detach())
    plain.add_shard(tensor.numel() * tensor.element_size(), local.numel() * local.element_size())
    return wrap_like(tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))


def _is_distributed(module: nn.Module) -> bool:
    for table in (module._parameters, module._buffers):
        for tensor in table.values():
            if type(tensor) not in _PLAIN and _is_dtensor(tensor):
                return True
    return bool(hooks_from(_HOOK_PACKAGES, module))


def _undistribute(module: nn.Module, plain: PlainCopy) -> None:
    for table, key in hooks_from(_HOOK_PACKAGES, module):
        if state := getattr(table.pop(key), "__self__", None):
            _reshard(state)
    state = vars(module)
    for name, value in list(state.items()):
        code = getattr(value, "__code__", None) if callable(value) else None
        if code and "_get_fsdp_state" in code.co_names:  # from register_fsdp_forward_method
            state[name] = value.__wrapped__


def _reshard(state: Any) -> None:
    """Between a forward and its backward, FSDP2 registers gathered weights in the shards' place."""
    known = getattr(state, "__dict__", {})
    for group in filter(None, known.get("_fsdp_param_groups") or [known.get("_fsdp_param_group")]):
        for weight in group.fsdp_params:
            info = weight._module_info
            layers = [info.module, *info.shared_modules]
            names = [info.param_name, *info.shared_param_names]
            for layer, name in zip(layers, names, strict=True):
                layer._parameters[name] = weight.sharded_param


def register() -> None:
    UNDOING.append((_is_wrapper, _unwrap))
    UNDOING.append((_has_flat_weights, _refuse_part))
    UNDOING.append((_is_distributed, _undistribute))
    plain_tensor.add(_whole_tensor)
