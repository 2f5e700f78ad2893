"""A plain copy of a model whose weights are elsewhere: on other ranks, or offloaded.

Such a model fetches its weights as it runs, which blocks on the other ranks and changes its state.
The copy has ordinary tensors in their place and none of that machinery, so it reads like any model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from vmapinfo.compat.extensible import Extensible
from vmapinfo.compat.modules import registered_modules
from vmapinfo.isolate.copier import Copier
from vmapinfo.layer import Note

T = TypeVar("T")


class Rule(NamedTuple):
    """A library's way of keeping weights. ``undo`` gets the copy of each module that has it."""

    applies: Callable[[nn.Module], bool]
    undo: Callable[[nn.Module, PlainCopy], None]


RULES: list[Rule] = []


@Extensible
def plain_tensor(tensor: Tensor, plain: PlainCopy) -> list[Tensor]:
    """The one tensor that takes this one's place; empty where it stays."""
    return []


class PlainCopy:
    """``model`` is the plain copy, or the model itself where no rule applies to it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.notes: list[Note] = []
        self.stand_ins: dict[int, Tensor] = {}  # by the id of the tensor that each replaces
        self.whole_bytes = self.local_bytes = 0  # of the sharded weights
        modules = registered_modules(model) if RULES else ()
        self._is_copy = any(rule.applies(module) for _, module in modules for rule in RULES)
        if not self._is_copy:
            return
        self.model = Copier(self.stand_in).copy(model)
        for _, module in list(registered_modules(self.model)):
            for rule in RULES:
                if rule.applies(module):
                    rule.undo(module, self)
        if self.whole_bytes:
            message = (
                f"this rank holds {self.local_bytes:,} of the {self.whole_bytes:,} bytes of the "
                "sharded weights. The figures are the whole model's; those weights' values are "
                "not read."
            )
            self.notes.append(Note("sharded", "", message))

    def translate(self, value: T) -> T:
        """An optimizer or an input, with the copy's tensors in place of the model's."""
        return Copier(self.stand_in).copy(value) if self._is_copy else value

    def stand_in(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self.stand_ins and (found := plain_tensor(tensor, self)):
            self.stand_ins[id(tensor)] = found[0]
        return self.stand_ins.get(id(tensor), tensor)


def like(tensor: Tensor, data: Tensor) -> Tensor:
    """``data`` as a parameter if ``tensor`` is one, and as trainable."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(data, tensor.requires_grad)
    return data.detach().requires_grad_(tensor.requires_grad)


def without_values(shape: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def hooks_from(package: str, module: nn.Module) -> list[tuple[dict[int, Any], int]]:
    """The forward hooks that a package has put on a module, each as its table and key."""
    return [
        (table, key)
        for table in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in table.items()
        if str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(package)
    ]
