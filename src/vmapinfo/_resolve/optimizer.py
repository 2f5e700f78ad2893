"""Compares an optimizer with a model: the size of its state, and the weights that it misses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.tensors import is_dense, span, storage_id, view_base
from vmapinfo._resolve.tree import Node, Resolved, Slot
from vmapinfo._summary.layer import Note
from vmapinfo._summary.report import OptimizerState


def inspect_optimizer(
    given: Sequence[Optimizer] | None, resolved: Resolved
) -> tuple[OptimizerState | None, list[Note]]:
    if not given:
        return None, []
    optimizers = list({id(optimizer): optimizer for optimizer in given}.values())
    held: dict[int, list[Tensor]] = defaultdict(list)  # by storage
    for group in (group for optimizer in optimizers for group in optimizer.param_groups):
        for tensor in group["params"]:
            held[_storage_key(tensor)].append(tensor)
    state = [
        t for o in optimizers for entry in o.state.values() for t in tensors_in(entry.values())
    ]
    size = OptimizerState(
        " + ".join(type(optimizer).__name__ for optimizer in optimizers),
        sum(tensor.numel() for tensor in state),
        sum(tensor.numel() * tensor.element_size() for tensor in state),
    )
    lacking: dict[Slot, int] = {}  # how many of a weight's values no optimizer holds
    for slot in resolved.slots:
        first, count = slot.tied_to or slot, _unoptimized_count(slot, held)
        lacking[first] = min(lacking.get(first, count), count)
    missed = {slot: count for slot, count in lacking.items() if slot.trainable and count}
    covered = {slot for slot, count in lacking.items() if count < slot.count}
    return size, _notes(missed, covered)


def _storage_key(tensor: Tensor) -> int:
    return storage_id(tensor) if is_dense(tensor) else id(tensor)


def _unoptimized_count(slot: Slot, held: dict[int, list[Tensor]]) -> int:
    """How many values no optimizer holds, as the weight, as its base or as slices of it."""
    weight = slot.tensor
    sharing = held.get(_storage_key(weight), ())
    if any(tensor is weight or tensor is view_base(weight) for tensor in sharing):
        return 0
    # A slice gets its gradient by hand. A second leaf on the whole weight would get none.
    slices = [t for t in sharing if t.dtype == weight.dtype and t.numel() < weight.numel()]
    start, end = span(weight) if slices else (0, 0)
    slices = [t for t in slices if start <= span(t)[0] and span(t)[1] <= end]
    if not slices:
        return slot.count
    lacks = torch.ones(end - start, dtype=torch.bool, device="cpu")

    def marks(tensor: Tensor) -> Tensor:
        return lacks.as_strided(tensor.shape, tensor.stride(), span(tensor)[0] - start)

    for tensor in slices:
        marks(tensor).fill_(False)
    return slot.count * int(marks(weight).count_nonzero()) // weight.numel()


def _notes(missed: dict[Slot, int], covered: set[Slot]) -> list[Note]:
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
        for above in slot.node.ancestors():
            if above in touched or above.parent is None:
                break
            part = above
        parts[part].append(slot)
    notes = []
    for part, slots in parts.items():
        which = f" ({', '.join(slot.name for slot in slots)})" if part in touched else ""
        message = (
            f"{sum(missed[slot] for slot in slots):,} trainable params{which} are not in the "
            "optimizer. Add them with add_param_group, or freeze them."
        )
        notes.append(Note("not-optimized", part.path, message))
    return notes
