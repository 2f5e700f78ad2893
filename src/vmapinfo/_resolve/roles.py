"""What only the whole tree shows: which stores are target copies, and which weights are unused.

Unused weights are left out by a second walk. Most models have none, and are walked once.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn

from vmapinfo._compat.tensors import is_blank, is_lazy, view_base
from vmapinfo._resolve.names import Shapes, is_pair, is_target, leading_dims, says_target
from vmapinfo._resolve.templates import swaps_weights
from vmapinfo._resolve.tree import Node, Slot, TemplateGuess, is_trained_kind
from vmapinfo._resolve.walk import Walk
from vmapinfo._summary.layer import RAW_WEIGHTS, TARGET, TEMPLATE


def mark_targets(nodes: list[Node]) -> None:
    """Gives the role of a target to stores that are named so, and that mirror other weights."""
    stores = [node for node in nodes if node.binding or (RAW_WEIGHTS in node.tags and node.slots)]
    named = [node for node in stores if _is_named_target(node)]
    # Trained stores first: a detached view of one does not tell its params from its buffers.
    stores.sort(key=lambda node: not any(map(is_trained_kind, _tensors(node).values())))
    online = {node: _shapes(node) for node in stores if named and node not in named}
    for node in named:
        binding, shapes = node.binding, _shapes(node)
        name = f"{node.path} {binding.store_name if binding else ''}"
        mirrored = next((n for n in online if is_target(name, shapes, [online[n]])), None)
        # A target may also mirror the working layer that it borrows as its template.
        mirrors_template = binding is not None and (
            is_pair(binding.store_name, node.name)
            or all(part is not binding.template for part in binding.replaced)
        )
        if mirrored is None and not mirrors_template:
            continue
        params = {key for key, t in _tensors(mirrored or node).items() if is_trained_kind(t)}
        node.tags += (TARGET,)
        for slot in node.all_slots():
            if slot.key is not None or not binding:
                is_copy = slot.role == "param" or (slot.key or slot.name) in params
                slot.role = "target" if is_copy else "buffer"


def _is_named_target(node: Node) -> bool:
    if node.parent is None or any(map(_has_target_name, node.ancestors())):
        return False
    if _has_target_name(node):
        return True
    # Under a module called "target", only weights that cannot be trained are target copies.
    return says_target(node.path) and not any(is_trained_kind(s.tensor) for s in node.all_slots())


def _has_target_name(node: Node) -> bool:
    if node.binding:
        return says_target(node.binding.store_name)
    return RAW_WEIGHTS in node.tags and says_target(node.name)


def _tensors(node: Node) -> dict[str, Tensor]:
    return node.binding.weights if node.binding else {s.name: s.tensor for s in node.slots}


def _shapes(node: Node) -> Shapes:
    return {key: () if is_lazy(t) else tuple(t.shape) for key, t in _tensors(node).items()}


class Omissions:
    """The paths that a second walk leaves out, and tags for the nodes that lose their weights.

    These are stores whose tensors are shown in a template, and templates' own weights.
    """

    def __init__(self, walk: Walk, nodes: list[Node]) -> None:
        self.paths: set[str] = set()
        self.tags: dict[str, tuple[str, ...]] = {}
        self._walk, self._nodes = walk, nodes
        if walk.stored or walk.replaced:
            self._omit_stored()
        self._omit_templates()

    def _omit_stored(self) -> None:
        """A stored tensor is shown in its template, not also where it is kept."""
        walk = self._walk
        owners = {node.parent for node in self._nodes if node.binding}
        for node in self._nodes:
            if not node.slots:
                continue
            is_store = _is_store(node)
            is_replaced = is_store and id(node.module) in walk.replaced and not node.binding
            may_keep = is_store or node in owners
            stored = [
                slot.path
                for slot in node.slots
                if is_replaced
                or (may_keep and slot.key is None and id(slot.tensor) in walk.stored)
                or (slot.tied_to and _is_split_into_stack(slot, slot.tied_to))
            ]
            self.paths.update(stored)
            if is_store and len(stored) == len(node.slots):
                self.paths.add(node.path)

    def _omit_templates(self) -> None:
        """Leaves out the own weights of layers that only ever run with other weights."""
        nodes = self._nodes
        bindings = (node.binding for node in reversed(nodes) if node.binding)
        stacked = {id(binding.template): binding for binding in bindings if binding.stack_shape}
        stale = {
            node
            for node in nodes
            if id(node.module) in stacked and not (node.scope or node.first or node.binding)
        }
        has_meta_and_real = (
            len({is_blank(slot.tensor) for node in nodes for slot in node.slots}) > 1
        )
        if not (stale or has_meta_and_real):
            return
        inside = {part for node in stale for part in node.walk()}
        working = {
            id(slot.tensor)
            for node in nodes
            if node not in inside
            for slot in (self._below(node.first) if node.first else self._own(node))
        }
        for node in nodes:
            if node in stale:
                # Such as a critic that a loss has made a stack from. The actor may share its trunk.
                slots = [slot for slot in self._below(node) if id(slot.tensor) not in working]
                binding, own = stacked[id(node.module)], [slot.tensor for slot in slots]
                guess = TemplateGuess(
                    node.path, binding.template, own, [*binding.weights.values()], True
                )
                if not own or self._walk.is_template(guess):
                    self._omit_template(node, slots)
            elif has_meta_and_real and all(is_blank(slot.tensor) for slot in self._below(node)):
                slots = list(self._below(node))
                if slots and node.parent and self._has_weights_for(node.parent, slots):
                    self._omit_template(node, slots)

    def _has_weights_for(self, owner: Node, slots: list[Slot]) -> bool:
        """Whether a meta layer's owner has a real store for it, or swaps weights in."""
        for store in filter(_is_store, owner.children):
            stored = self._own(store)
            if not stored or any(is_blank(slot.tensor) for slot in stored):
                continue
            if RAW_WEIGHTS in store.tags:
                return True
            if all(any(leading_dims(t.shape or (), s.shape or ()) for t in stored) for s in slots):
                self.tags[store.path] = (RAW_WEIGHTS,)
                return True
        return owner.module is not None and swaps_weights(owner.module)

    def _omit_template(self, node: Node, slots: list[Slot]) -> None:
        self.paths.update(slot.path for slot in slots)
        self.tags[node.path] = (TEMPLATE,)
        self._walk.template_weights += [(node, slot.tensor) for slot in slots]

    def _own(self, node: Node) -> list[Slot]:
        return [slot for slot in node.slots if slot.path not in self.paths]

    def _below(self, top: Node) -> Iterator[Slot]:
        return (slot for node in top.walk() for slot in self._own(node))


def _is_store(node: Node) -> bool:
    return RAW_WEIGHTS in node.tags or isinstance(node.module, (nn.ParameterDict, nn.ParameterList))


def _is_split_into_stack(slot: Slot, first: Slot) -> bool:
    """Whether a resolver has cut the whole tensor into a stack's weights."""
    return bool(first.key) and not slot.count and view_base(first.tensor) is slot.tensor
