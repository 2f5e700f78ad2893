"""A plain copy of a model whose weights are on other ranks, offloaded or quantized.

Such a model fetches or repacks its weights as it runs, which changes its state and may block on
the other ranks. The copy has none of that machinery, so it reads like any model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from vmapinfo._base.hooks import Hook
from vmapinfo._compat.containers import contents
from vmapinfo._compat.methods import with_own_forward
from vmapinfo._compat.modules import registered_modules
from vmapinfo._isolate.copier import Copier
from vmapinfo._summary.layer import Note

T = TypeVar("T")

# Tests of whether a module is sharded, offloaded or quantized, each with what makes its copy plain.
# A module may be several of these, so PlainCopy applies every one that fits, in this order.
UNDOING: list[tuple[Callable[[nn.Module], bool], Callable[[nn.Module, PlainCopy], None]]] = []
# What replaces a tensor in that plain copy.
plain_tensor: Hook[[Tensor, PlainCopy], Tensor | None] = Hook(None)


class PlainCopy:
    """``model`` is the plain copy, or the model itself if it is plain already."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.notes: list[Note] = []
        self.stand_ins: dict[int, Tensor] = {}  # by the id of the tensor that each replaces
        self.parts: dict[int, list[Tensor]] = defaultdict(list)  # the same, for flattened weights
        self.files: dict[str, Any] = {}  # that offloaded weights are mapped from
        self._whole_bytes = self._local_bytes = 0  # of the sharded weights
        self._is_copy = _needs_copy(model)
        if not self._is_copy:
            return
        self._copier = Copier(self.stand_in)
        self.model = self._copier.copy(model)
        for _, module in list(registered_modules(self.model)):
            for applies, undo in UNDOING:
                if applies(module):
                    with with_own_forward(module):
                        undo(module, self)
        if self.is_sharded:
            message = (
                f"this rank holds {self._local_bytes:,} of the {self._whole_bytes:,} bytes of the "
                "sharded weights. The figures are the whole model's; those weights' values are "
                "not read."
            )
            self.notes.append(Note("sharded", "", message))

    @property
    def is_sharded(self) -> bool:
        return self._whole_bytes > 0

    def copy_of(self, module: nn.Module) -> nn.Module:
        return self._copier.copy(module)

    def add_shard(self, whole_bytes: int, local_bytes: int) -> None:
        self._whole_bytes += whole_bytes
        self._local_bytes += local_bytes

    def translate(self, value: T) -> T:
        """An optimizer or an input, with the copy's tensors in place of the model's."""
        if not self._is_copy:
            return value
        duplicate = Copier(self.stand_in).copy(value)
        self._unflatten(duplicate)
        return duplicate

    def _unflatten(self, value: Any) -> None:
        if isinstance(value, torch.optim.Optimizer):
            for group in value.param_groups:
                group["params"] = [p for t in group["params"] for p in self.parts.get(id(t), [t])]
        elif self.parts:
            for _, part in contents(value) or ():
                self._unflatten(part)

    def stand_in(self, tensor: Tensor) -> Tensor:
        """The tensor that the copy has in place of one of the model's."""
        if id(tensor) not in self.stand_ins:
            plain = plain_tensor(tensor, self)
            self.stand_ins[id(tensor)] = tensor if plain is None else plain
        return self.stand_ins[id(tensor)]


def _needs_copy(model: nn.Module) -> bool:
    if not (tests := [applies for applies, _ in UNDOING]):
        return False
    return any(applies(part) for _, part in registered_modules(model) for applies in tests)


def wrap_like(tensor: Tensor, data: Tensor) -> Tensor:
    """``data`` as a parameter if ``tensor`` is one, and with its requires_grad."""
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(data, tensor.requires_grad)
    return data.detach().requires_grad_(tensor.requires_grad)
