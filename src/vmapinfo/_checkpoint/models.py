"""The tree of the whole models in a file, which is laid out as a live model's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from vmapinfo._base.words import listed
from vmapinfo._checkpoint.stand_ins import SavedModel
from vmapinfo._checkpoint.tensors import saved_encoding, storages_of
from vmapinfo._compat.modules import is_registered_store
from vmapinfo._compat.tensors import is_blank
from vmapinfo._resolve import resolve
from vmapinfo._resolve.models import Models
from vmapinfo._resolve.notes import guess_notes
from vmapinfo._resolve.tree import Node, Resolved, Slot
from vmapinfo._summary.layer import Note, free_name, join_path


def resolve_models(
    models: Mapping[str, SavedModel],
) -> tuple[Node | None, dict[Node, str], list[Note]]:
    """The root, each node's prefix in the keys that a state dict would have, and the notes."""
    if not models:
        return None, {}, []
    resolved = _resolve(models[""].module if list(models) == [""] else _side_by_side(models))
    keys: dict[Node, str] = {}
    for node in resolved.nodes:
        if (parent := node.parent) is None or parent.stack:
            keys[node] = keys[parent] if parent else ""
        else:
            step = node.binding.store_name if node.binding else node.name
            keys[node] = join_path(keys[parent], step).removesuffix(".")
        for slot in node.slots:
            slot.key = join_path(keys[node], slot.name)
            slot.count, slot.nbytes, slot.tied_to = 0, 0, None  # counted again with all the file
    loose = [slot for slot in resolved.slots if _may_be_activation(slot)]
    places = {("unregistered", slot.node.path) for slot in loose}
    notes = [note for note in resolved.notes if (note.code, note.path) not in places]
    notes += [*guess_notes(resolved.guesses, None), *_doubts(resolved.slots, loose)]
    return resolved.root, keys, notes


def has_params_only_in(model: SavedModel, storages: set[int]) -> bool:
    """Unlike ``is_within``, it resolves the model, and so knows a frozen stack for params."""
    slots = _resolve(model.module).slots
    return storages_of(slot.tensor for slot in slots if slot.role == "param") <= storages


def _resolve(model: nn.Module) -> Resolved:
    """With no code to go by, a layer is presumed to be the template of a TensorDict beside it."""
    first = resolve(model)
    modules = (node.module for node in first.nodes if node.module is not None)
    owners = (m for m in modules if any(map(is_registered_store, m._modules.values())))
    beside = {id(child) for owner in owners for child in owner._modules.values()}
    guesses = [g for g in first.guesses if g.is_noted and not g.is_template]
    presumed = [g._replace(is_template=True) for g in guesses if id(g.layer) in beside]
    if not presumed:
        return first
    resolved = resolve(model, {guess.path: True for guess in presumed})
    resolved.guesses += presumed
    return resolved


def _may_be_activation(slot: Slot) -> bool:
    """A file keeps that a tensor requires grad, but not whether a forward pass computed it."""
    node, tensor = slot.node, slot.tensor
    is_registered = node.module is not None and slot.name in node.module._parameters
    is_known = is_registered or slot.packed or node.scope or isinstance(tensor, nn.Parameter)
    return slot.role == "param" and tensor.requires_grad and not is_known


def _doubts(slots: list[Slot], loose: list[Slot]) -> Iterator[Note]:
    if loose:
        message = (
            f"{sum(slot.tensor.numel() for slot in loose):,} unregistered values count as params, "
            f"but may be results that a forward pass kept: {listed([s.path for s in loose])}."
        )
        yield Note("presumed-params", "", message)
    params = [slot for slot in slots if slot.role == "param"]
    if packed := [slot.path for slot in params if slot.tensor.dtype is torch.uint8]:
        message = f"each byte of {listed(packed, 2)} may pack several weights, and counts as one."
        yield Note("uncounted-weights", "", message)
    blank = [s.path for s in params if is_blank(s.tensor) and not saved_encoding(s.tensor)]
    if 0 < len(blank) < len(params):
        message = f"saved without values, as a template is, but counted: {listed(blank)}."
        yield Note("presumed-params", "", message)


def _side_by_side(models: Mapping[str, SavedModel]) -> nn.Module:
    root = Models({}, "dict")
    for path, model in models.items():
        *steps, name = path.split(".")
        holder: nn.Module = root
        for step in steps:
            if not isinstance(inner := holder._modules.get(step), Models):
                inner = holder._modules[free_name(step, holder._modules)] = Models({}, "dict")
            holder = inner
        holder._modules[free_name(name or "_", holder._modules)] = model.module
    return root
