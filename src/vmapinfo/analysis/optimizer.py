"""Holds an optimizer against a model: the size of its state, and the weights that it misses."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from vmapinfo.compat.containers import tensors_in
from vmapinfo.compat.tensors import view_base
from vmapinfo.layer import Note
from vmapinfo.report import OptimizerState
from vmapinfo.resolve.node import Node, Resolved, Slot


def inspect_optimizer(given: Any, resolved: Resolved) -> tuple[OptimizerState | None, list[Note]]:
    if given is None:
        return None, []
    optimizers = list(given) if isinstance(given, (list, tuple)) else [given]
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise TypeError(
            f"optimizer must be a torch Optimizer or a list of them, not {type(given).__name__}"
        )
    held = {id(p) for o in optimizers for group in o.param_groups for p in group["params"]}
    state = [
        t for o in optimizers for entry in o.state.values() for t in tensors_in(entry.values())
    ]
    size = OptimizerState(
        " + ".join(type(optimizer).__name__ for optimizer in optimizers),
        sum(tensor.numel() for tensor in state),
        sum(tensor.numel() * tensor.element_size() for tensor in state),
    )

    def is_held(tensor: Tensor) -> bool:
        return id(tensor) in held or id(view_base(tensor)) in held

    covered = {slot.tied_to or slot for slot in resolved.slots if is_held(slot.tensor)}
    missed = [s for s in resolved.slots if s.trainable and not s.tied_to and s not in covered]
    return size, _notes(missed, covered)


def _notes(missed: list[Slot], covered: set[Slot]) -> list[Note]:
    """One note for each largest part in which the optimizer holds nothing."""
    touched: set[Node] = set()
    for slot in covered:
        node: Node | None = slot.node
        while node is not None and node not in touched:
            touched.add(node)
            node = node.parent
    parts = defaultdict(list)
    for slot in missed:
        part = slot.node
        while (
            part.parent is not None
            and part.parent not in touched
            and part.parent.parent is not None
        ):
            part = part.parent
        parts[part].append(slot)
    notes = []
    for part, slots in parts.items():
        which = f" ({', '.join(slot.name for slot in slots)})" if part in touched else ""
        message = (
            f"{sum(slot.count for slot in slots):,} trainable params{which} are not in the "
            "optimizer. Add them with add_param_group, or freeze them."
        )
        notes.append(Note("not-optimized", part.path, message))
    return notes
