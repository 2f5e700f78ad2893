"""The private parts of tensordict, read without importing it: a model that uses it has."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


class SavedTensorDict:
    """What stands for a TensorDict in a file, whose library is never imported."""


class SavedTensorDictModule:
    """Likewise for a module with in_keys and out_keys."""


class SavedLoss:
    """Likewise for TorchRL's losses."""


_SAVED = {
    "TensorDictBase": SavedTensorDict,
    "TensorDictModuleBase": SavedTensorDictModule,
    "LossModule": SavedLoss,
}


def is_instance(value: object, module: str, name: str) -> bool:
    """isinstance against a class of a package that may not have been imported."""
    bases = type(value).__mro__
    return getattr(sys.modules.get(module), name, None) in bases or _SAVED.get(name) in bases


def is_tensordict(value: object) -> bool:
    return is_instance(value, "tensordict", "TensorDictBase")


def is_tensor_collection(value: object) -> bool:
    """A TensorDict or a tensorclass."""
    return is_tensordict(value) or getattr(type(value), "_is_tensorclass", False) is True


def is_lazy_stack(value: object) -> bool:
    return is_instance(value, "tensordict", "LazyStackedTensorDict")


def is_loss(value: object) -> bool:
    """A TorchRL loss, which holds networks but is not one."""
    return is_instance(value, "torchrl.objectives", "LossModule")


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


def drop_caches(original: object, state: dict[str, Any]) -> None:
    """Empties, in the ``__dict__`` of a copy, the caches that point at the original's tensors."""
    if "_cache" not in state and "_last_op" not in state:
        return
    if is_tensordict(original):
        fresh: dict[str, Any] = {"_cache": None, "_last_op": None, "__lock_parents_weakrefs": []}
        state.update({name: value for name, value in fresh.items() if name in state})
    elif is_loss(original):  # it caches views of its TensorDicts
        state["_cache"] = {}


def unlock_store(module: object) -> None:
    """Lets torch swap the nested weights of a TensorDictParams, which must be a copy."""
    if (weights := vars(module).get("_param_td")) is not None:
        weights.unlock_()


@contextmanager
def deterministic() -> Iterator[None]:
    """Makes probabilistic policies give their deterministic action."""
    from tensordict.nn import InteractionType, set_interaction_type

    with set_interaction_type(InteractionType.DETERMINISTIC):
        yield
