"""What a module keeps in its private tables, and the one walk over registered modules."""

from __future__ import annotations

from collections.abc import Container, Iterator
from itertools import filterfalse
from typing import Any

from torch import Tensor, nn

from vmapinfo._compat.containers import ATOMS
from vmapinfo._compat.tensors import is_lazy

CALL = "_call_impl"
COMPILED_CALL = "_compiled_call_impl"
MODULE_TABLES = frozenset(vars(nn.Module()))
RNN_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")  # they repeat an RNN's parameters
RECURRENT_LAYERS = (nn.RNNBase, nn.RNNCellBase)
CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


def shown_name(module: nn.Module) -> str:
    """The type name that ``print(module)`` shows, unless ``_get_name`` means something else."""
    try:
        name = module._get_name()
    except Exception:
        name = ""
    return name if isinstance(name, str) and name else type(module).__name__


def class_method(module: nn.Module, name: str) -> Any:
    """``module.name`` as its class alone would give it: bound, static or a plain callable."""
    for kind in type(module).__mro__:
        if (found := kind.__dict__.get(name)) is not None:
            return found.__get__(module, type(module)) if hasattr(found, "__get__") else found
    raise AttributeError(name)


def has_forward(module: nn.Module) -> bool:
    owners = (module, *type(module).__mro__)
    return any("forward" in vars(owner) for owner in owners if owner is not nn.Module)


def loose_attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """A module's attributes that could hold a tensor or a layer, without nn.Module's tables."""
    state = module.__dict__
    return [
        (name, value)
        for name in filterfalse(MODULE_TABLES.__contains__, state)
        if (kind := type(value := state[name])) not in ATOMS
        and not (kind is tuple and ATOMS.issuperset(map(type, value)))
    ]


def is_layer(value: object) -> bool:
    """A module other than TensorDictParams, which is a store."""
    return isinstance(value, nn.Module) and "_param_td" not in value.__dict__


def is_registered_store(child: nn.Module | None) -> bool:
    return child is not None and "_param_td" in child.__dict__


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


def registered_modules(
    root: nn.Module, skip: Container[int] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """Like named_modules, which users' attributes and TensorDictParams can break.

    A name ends in a dot. Modules whose ids are in ``skip`` are left out with all below them.
    """
    seen = {id(root)}
    yield "", root
    pending = [("", iter(root._modules.items()))]
    while pending:
        prefix, children = pending[-1]
        for name, child in children:
            if child is not None and id(child) not in seen and id(child) not in skip:
                seen.add(id(child))
                yield f"{prefix}{name}.", child
                pending.append((f"{prefix}{name}.", iter(child._modules.items())))
                break
        else:
            pending.pop()


def refresh_flat_weights(module: nn.Module) -> None:
    """An RNN keeps a second list of its weights, which has to follow when they are replaced."""
    if isinstance(module, nn.RNNBase):
        module._flat_weights = [getattr(module, name, None) for name in module._flat_weights_names]


def clear_forward_pre_hooks(module: nn.Module) -> None:
    module._forward_pre_hooks.clear()


def forward_hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The hooks that run before and after the forward, each by the id of its handle."""
    return [vars(module).get(name, {}) for name in ("_forward_pre_hooks", "_forward_hooks")]


def hooks_from(packages: tuple[str, ...], module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """The forward hooks that these packages have put on a module, each as its table and key."""
    if not (module._forward_pre_hooks or module._forward_hooks):
        return []
    return [
        (table, key)
        for table in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in table.items()
        if str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(packages)
    ]


def is_about_to_initialize(module: nn.Module) -> bool:
    """Whether a lazy layer's next call makes its weights."""
    if not module._forward_pre_hooks:
        return False
    tensors = (*module._parameters.values(), *module._buffers.values())
    return any(tensor is not None and is_lazy(tensor) for tensor in tensors)


def is_persistent(module: nn.Module | None, name: str) -> bool:
    """Whether a module's state dict has its tensor of this name."""
    return name not in getattr(module, "_non_persistent_buffers_set", ())
