"""DTensor, tensor parallelism and FSDP2, whose weights are DTensors too."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from vmapinfo.compat.tensordicts import is_instance
from vmapinfo.isolate.plain import (
    RULES,
    PlainCopy,
    Rule,
    hooks_from,
    like,
    plain_tensor,
    without_values,
)

# Their hooks gather weights, and move inputs and outputs between the ranks.
_HOOKS = ("torch.distributed.tensor", "torch.distributed.fsdp", "torch.distributed._composable")


def _is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


@plain_tensor.register
def _whole_tensor(tensor: Any, plain: PlainCopy) -> Tensor | None:
    if not _is_dtensor(tensor):
        return None
    local = tensor._local_tensor
    if local.shape == tensor.shape and not any(how.is_partial() for how in tensor.placements):
        return like(tensor, local.detach())
    plain.add_shard(tensor.numel() * tensor.element_size(), local.numel() * local.element_size())
    return like(tensor, without_values(tensor.shape, tensor.dtype))


def _is_distributed(module: nn.Module) -> bool:
    for table in (module._parameters, module._buffers):
        for tensor in table.values():
            if (
                type(tensor) is not nn.Parameter
                and type(tensor) is not Tensor
                and _is_dtensor(tensor)
            ):
                return True
    has_hooks = module._forward_pre_hooks or module._forward_hooks
    return bool(has_hooks and hooks_from(_HOOKS, module))


def _undistribute(module: nn.Module, plain: PlainCopy) -> None:
    for table, key in hooks_from(_HOOKS, module):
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
            for layer, name in zip(
                layers, [info.param_name, *info.shared_param_names], strict=True
            ):
                layer._parameters[name] = weight.sharded_param


RULES.append(Rule(_is_distributed, _undistribute))
