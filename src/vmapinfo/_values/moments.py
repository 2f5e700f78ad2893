"""Finds an optimizer's moments that are not finite, and the weights that they belong to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from vmapinfo._compat.tensors import is_dense
from vmapinfo._resolve.tree import Slot
from vmapinfo._values.blocks import is_readable, share_of, trained_tensor
from vmapinfo._values.stats import count_non_finite


class Moment(NamedTuple):
    """One tensor of an optimizer's state."""

    optimizer: str
    param: str  # the optimizer's name or number for the weight
    name: str
    tensor: Tensor
    owners: list[Slot]  # the weights that the param may be
    is_by_order: bool = False  # whether the owners rest on the order of a file's weights


def broken_live_moments(optimizers: Iterable[Optimizer], slots: list[Slot]) -> Iterator[Moment]:
    owners = defaultdict(list)
    for slot in slots:
        if not slot.tied_to:
            owners[id(trained_tensor(slot))].append(slot)
    for optimizer in dict.fromkeys(optimizers):
        params = (param for group in optimizer.param_groups for param in group["params"])
        for number, param in enumerate(params):
            for name, value in optimizer.state.get(param, {}).items():
                tensor = value.to_dense() if getattr(value, "is_sparse", False) else value
                if not (is_moment(tensor) and count_non_finite(tensor.detach(), 0)[0]):
                    continue
                moment = Moment(type(optimizer).__name__, str(number), name, tensor.detach(), [])
                shares = [(slot, share_of(slot, moment.tensor)) for slot in owners[id(param)]]
                known = [moment._replace(tensor=t, owners=[s]) for s, t in shares if t is not None]
                yield from known or [moment]


def is_moment(value: object) -> bool:
    """Whether an entry of an optimizer's state has values to check."""
    return isinstance(value, Tensor) and is_dense(value) and is_readable(value)
