"""The weights and lists of a tree that could hold members, although no template says so."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence

from torch import nn

from vmapinfo._compat.modules import CONVOLUTIONS, RECURRENT_LAYERS
from vmapinfo._compat.tensordicts import is_loss
from vmapinfo._compat.tensors import is_lazy
from vmapinfo._resolve.models import Models
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import Shape

_NUMBER = re.compile(r"[0-9]+")
_LISTS = (nn.ModuleList, nn.ModuleDict, Models)
_OTHER_LAYERS = (*RECURRENT_LAYERS, nn.MultiheadAttention, nn.Bilinear)


def is_stock(node: Node) -> bool:
    """Whether a layer is one of torch's own, whose weights' dimensions mean what torch says."""
    if (usual := _usual_weight(node.module)) is None:
        return isinstance(node.module, _OTHER_LAYERS)
    return all(len(slot.shape or ()) <= len(usual) for slot in node.slots)


def is_raw(slot: Slot, dims: int) -> bool:
    """Whether a weight has at least ``dims`` dimensions, whose meaning torch does not define."""
    if slot.node.is_stock or slot.packed or is_lazy(slot.tensor):
        return False
    return slot.tensor.dim() - sum(slot.axes) >= dims


def has_a_row_for_each(slot: Slot, sizes: Container[int]) -> bool:
    """Whether a raw weight or an embedding begins with one of these sizes, after any 1s."""
    if not (is_raw(slot, 1) or isinstance(slot.node.module, nn.Embedding)):
        return False
    return next((side for side in slot.shape or () if side > 1), 0) in sizes


def _usual_weight(module: nn.Module | None) -> Shape | None:
    """The shape of the weight in one of torch's own layers; 0 stands for any size."""
    if isinstance(module, nn.Linear):
        return module.out_features, module.in_features
    if isinstance(module, CONVOLUTIONS):
        return (0, 0, *module.kernel_size)
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return module.num_embeddings, module.embedding_dim
    return tuple(module.normalized_shape) if isinstance(module, nn.LayerNorm) else None


def stack_in_layer(node: Node) -> int | None:
    """The size of the stack, if one of torch's own layers holds stacked weights as its own."""
    if node.is_stock or not node.slots or (usual := _usual_weight(node.module)) is None:
        return None
    shape = next((slot.shape for slot in node.slots if slot.name == "weight"), None) or ()
    if len(shape) != len(usual) + 1 or shape[0] < 2:
        return None
    fits = all(size in (0, found) for size, found in zip(usual, shape[1:], strict=True))
    return shape[0] if fits else None


def is_list(node: Node, least: int = 2) -> bool:
    """Whether a node only holds layers, or keeps a list of its layers, and at least so many."""
    if len(node.children) < least:
        return False
    if isinstance(node.module, Models) and node.module.is_object:
        return False
    return bool(node.container or node.picked) or isinstance(node.module, _LISTS)


def is_series(names: Sequence[Sequence[str]]) -> bool:
    """Whether several lists of paths differ only in numbers, as those of ``q1`` and ``q2`` do."""
    return len({tuple(_NUMBER.sub("", path) for path in paths) for paths in names}) == 1


def groups_of(slot: Slot) -> int:
    """The groups of a convolution, unless it is depthwise: those are filters, not nets."""
    layer = slot.node.module
    if isinstance(layer, CONVOLUTIONS) and layer.groups < layer.in_channels:
        return layer.groups
    return 1


def network_of(node: Node) -> Node:
    """The outermost layer around a node that is one network: a loss and a dict hold several."""
    while (above := node.parent) and not (is_loss(above.module) or type(above.module) is Models):
        node = above
    return node


def member_slots(node: Node) -> list[tuple[Slot, ...]] | None:
    """Each weight that the modules of a list have for themselves, as a slot for each module.

    None unless they have weights of the same names and shapes, and no stack.
    """
    first = slots_by_name(node.entries[0])
    if not first or any(slot.node.stacks != node.stacks for slot in first.values()):
        return None
    members, shapes = [first], [(name, slot.shape) for name, slot in first.items()]
    for child in node.entries[1:]:
        members.append(slots := slots_by_name(child))
        if [(name, slot.shape) for name, slot in slots.items()] != shapes:
            return None
    return list(filter(is_unshared, zip(*(slots.values() for slots in members), strict=True)))


def is_unshared(column: Sequence[Slot]) -> bool:
    return len({slot.tied_to or slot for slot in column}) == len(column)


def slots_by_name(top: Node) -> dict[str, Slot]:
    """The weights at and below a node, also in modules whose first place is elsewhere.

    A module that is used again below the node has only its first name.
    """
    found: dict[str, Slot] = {}
    seen, pending = set(), [("", top)]
    while pending:
        prefix, node = pending.pop()
        if node.first is not None and node.first not in node.ancestors():
            node = node.first
        if node not in seen:
            seen.add(node)
            for slot in node.slots:
                found[prefix + slot.name] = slot
            for child in reversed(node.children):
                pending.append((f"{prefix}{child.name}.", child))
    return found
