"""Settles what can be told only from the whole tree: emptied stores, orphan templates, targets."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor, nn

from vmapinfo.compat.tensors import is_lazy, view_base
from vmapinfo.layer import RAW_WEIGHTS, TARGET, TEMPLATE
from vmapinfo.resolve.evidence import swaps_weights
from vmapinfo.resolve.node import Node, Slot, is_trained_kind
from vmapinfo.resolve.stores import says_target
from vmapinfo.resolve.walk import Walk

_Signature = frozenset[tuple[str, tuple[int, ...] | None]]


def settle(walk: Walk, root: Node) -> None:
    nodes = list(root.walk())
    if walk.plugged or walk.replaced:
        _drop_plugged(walk, nodes)
    if walk.displaced:
        _drop_stale_templates(walk, nodes)
    if any(slot.tensor.is_meta for node in nodes for slot in node.slots):
        for store in [node for node in nodes if node.slots and _is_store(node)]:
            _drop_orphan_templates(walk, store)
        _drop_meta_templates(walk, nodes)
    _mark_targets(
        [node for node in nodes if node.binding or (RAW_WEIGHTS in node.tags and node.slots)]
    )


def _is_store(node: Node) -> bool:
    return RAW_WEIGHTS in node.tags or isinstance(node.module, (nn.ParameterDict, nn.ParameterList))


def _drop_plugged(walk: Walk, nodes: list[Node]) -> None:
    """A stored tensor is shown in its template, not also where it is kept."""
    for node in nodes:
        is_store = _is_store(node)
        if not (is_store or any(child.binding for child in node.children)):
            continue
        kept = [s for s in node.slots if s.key is not None or id(s.tensor) not in walk.plugged]
        if is_store and id(node.module) in walk.replaced and not node.binding:
            kept = []
        emptied = len(kept) < len(node.slots) and not kept
        node.slots = kept
        if is_store and emptied and node.parent:
            node.parent.children.remove(node)


def drop_viewed(slots: list[Slot]) -> list[Slot]:
    """Leaves out a tensor that a resolver has carved, whole, into a stack's weights."""
    kept = []
    for slot in slots:
        first = slot.tied_to
        if first and first.key and not slot.count and view_base(first.tensor) is slot.tensor:
            slot.node.slots.remove(slot)
        else:
            kept.append(slot)
    return kept


def _drop_orphan_templates(walk: Walk, store: Node) -> None:
    """Meta layers beside a real store that they do not fit are still templates, not weights."""
    owner = store.parent
    if owner is None or any(slot.tensor.is_meta for slot in store.slots):
        return
    shapes = [slot.shape or () for slot in store.slots]

    def is_stacked_there(slot: Slot) -> bool:
        own = slot.shape or ()
        return any(
            len(shape) > len(own) and shape[len(shape) - len(own) :] == own for shape in shapes
        )

    for sibling in owner.children:
        if not all(slot.tensor.is_meta for slot in sibling.all_slots()):
            continue
        slots = list(sibling.all_slots())
        if slots and (RAW_WEIGHTS in store.tags or all(map(is_stacked_there, slots))):
            _empty(walk, sibling, {id(slot.tensor) for slot in slots})
            if RAW_WEIGHTS not in store.tags:
                store.tags += (RAW_WEIGHTS,)


def _empty(walk: Walk, template: Node, stale: Collection[int]) -> None:
    for node in template.walk():
        walk.displaced += [(template, s.tensor) for s in node.slots if id(s.tensor) in stale]
        node.slots = [slot for slot in node.slots if id(slot.tensor) not in stale]
    template.tags += (TEMPLATE,)


def _drop_stale_templates(walk: Walk, nodes: list[Node]) -> None:
    """A model may keep, beside its loss, the critic that the loss has stacked copies of."""
    stacked = {id(n.binding.template) for n in nodes if n.binding and n.binding.stack_shape}
    kept = [
        n
        for n in nodes
        if id(n.module) in stacked and n.scope is None and n.first is None and not n.binding
    ]
    if not kept:
        return
    inside = {part for node in kept for part in node.walk()}
    # A trunk that it shares with the actor is alive.
    alive = {
        id(s.tensor)
        for n in nodes
        if n not in inside
        for s in (n.first.all_slots() if n.first else n.slots)
    }
    for node in kept:
        stale = {id(s.tensor): s.tensor for s in node.all_slots() if id(s.tensor) not in alive}
        if walk.presume_unused(stale.values()):
            _empty(walk, node, stale)


def _drop_meta_templates(walk: Walk, nodes: list[Node]) -> None:
    """Among real weights, a meta layer whose owner swaps weights in gets them from elsewhere."""
    if all(slot.tensor.is_meta for node in nodes for slot in node.slots):
        return
    for node in nodes:
        owner = node.parent.module if node.parent else None
        if owner is not None and all(slot.tensor.is_meta for slot in node.all_slots()):
            stale = {id(slot.tensor) for slot in node.all_slots()}
            if stale and swaps_weights(owner):
                _empty(walk, node, stale)


def _mark_targets(stores: list[Node]) -> None:
    """A target is named so, and has the names and shapes of an online store."""
    named = [node for node in stores if _is_named_target(node)]
    if not named:
        return
    online = {_signature(node): node for node in reversed(stores) if node not in named}
    for node in named:
        mirrored = online.get(_signature(node))
        in_a_loss = node.binding and node.binding.store_name == f"{node.name}_params"
        of_a_layer = node.binding and all(
            p is not node.binding.template for p in node.binding.replaced
        )
        if mirrored is None and not (in_a_loss or of_a_layer):
            continue
        params = {
            key for key, tensor in _tensors(mirrored or node).items() if is_trained_kind(tensor)
        }
        node.tags += (TARGET,)
        for slot in _stored_slots(node):
            is_copy = slot.role == "param" or (slot.key or slot.name) in params
            slot.role = "target" if is_copy else "buffer"


def _is_named_target(node: Node) -> bool:
    if node.parent is None or any(
        TARGET in above.tags or _names_target(above) for above in node.ancestors()
    ):
        return False
    if _names_target(node):
        return True
    # Under a module called "target", only weights that cannot be trained are target copies.
    return says_target(node.path) and not any(is_trained_kind(s.tensor) for s in node.all_slots())


def _names_target(node: Node) -> bool:
    if node.binding:
        return says_target(node.binding.store_name)
    return RAW_WEIGHTS in node.tags and says_target(node.name)


def _stored_slots(node: Node) -> list[Slot]:
    return [slot for slot in node.all_slots() if slot.key is not None or not node.binding]


def _tensors(node: Node) -> dict[str, Tensor]:
    return node.binding.weights if node.binding else {s.name: s.tensor for s in node.slots}


def _signature(node: Node) -> _Signature:
    tensors = _tensors(node).items()
    return frozenset((key, None if is_lazy(t) else tuple(t.shape)) for key, t in tensors)
