"""Adds the layers and weights that a model keeps where ``parameters()`` does not look."""

from __future__ import annotations

from torch import Tensor, nn

from vmapinfo.compat.modules import is_layer, loose_attributes, packed_weights, registered_modules
from vmapinfo.compat.tensordicts import is_tensordict, tensordict_leaves
from vmapinfo.layer import UNREGISTERED
from vmapinfo.resolve.attributes import Attribute, search_attributes
from vmapinfo.resolve.node import Node, is_trained_kind
from vmapinfo.resolve.template import ModuleTensor, own_tensors
from vmapinfo.resolve.walk import Walk


def add_unregistered(walk: Walk, root: Node) -> None:
    """Runs after the registered tree, so that a mere second reference to a layer adds nothing."""
    if not walk.unexplored:
        return
    tensors = (slot.tensor for slot in root.all_slots())
    finder = _Finder(walk, root, has_real_weights=not all(t.is_meta for t in tensors))
    while walk.unexplored:
        node, attributes = walk.unexplored.popleft()
        for item in attributes:
            if finder.is_new(item):
                finder.add(node, item, top=True)


class _Finder:
    """Tells which attributes hold weights that the tree lacks, and adds them."""

    def __init__(self, walk: Walk, root: Node, has_real_weights: bool) -> None:
        self.walk = walk
        self.root = root
        self.has_real_weights = has_real_weights
        self.dismissed: set[int] = set()

    def is_new(self, item: Attribute) -> bool:
        value = item.value
        if id(value) in self.walk.replaced:
            return False
        if item.parts:
            return any(map(self.is_new, item.parts))
        if is_layer(value):
            return self._has_new_weights(value)
        return any(self._is_new_weight(tensor) for tensor in _tensors(value).values())

    def _is_new_weight(self, tensor: Tensor) -> bool:
        return is_trained_kind(tensor) and self._is_unseen(tensor)

    def _is_unseen(self, tensor: Tensor) -> bool:
        is_template = tensor.is_meta and self.has_real_weights
        return id(tensor) not in self.walk.seen_tensors and not is_template

    def _has_new_weights(self, module: nn.Module) -> bool:
        if id(module) in self.walk.visited or id(module) in self.dismissed:
            return False
        if any(part is self.root.module for _, part in registered_modules(module)):
            self.dismissed.add(id(module))  # the model's own parent
            return False
        visited, seen, searched = self.walk.visited, set[int](), set[int]()
        pending = [module]
        while pending:
            for _, part in registered_modules(pending.pop(), visited):
                if id(part) in seen:
                    continue
                seen.add(id(part))
                attributes = search_attributes(part, loose_attributes(part), searched)
                loose = [item.value for top in attributes for item in top.walk() if not item.parts]
                if (
                    any(self._is_unseen(own.tensor) for own in own_tensors(part))
                    or any(self._is_new_weight(t) for v in loose for t in _tensors(v).values())
                    or packed_weights(part)
                ):
                    return True
                layers = (v for v in loose if isinstance(v, nn.Module))
                pending += [v for v in layers if id(v) not in visited and id(v) not in seen]
        self.dismissed |= seen
        return False

    def add(self, parent: Node, item: Attribute, top: bool = False) -> None:
        value, name = item.value, item.names[-1]
        if isinstance(value, Tensor):
            if self._is_new_weight(value):
                holder = nn.Module() if parent.module is None else parent.module
                self.walk.add_slot(parent, ModuleTensor(holder, name, value, "param"))
            return
        name = name.replace(".", "_") or "_"
        if top or not name.isdecimal():
            taken = {child.name for child in parent.children}
            while name in taken:
                name += "_"
        if self.walk.is_omitted(parent, name):
            return
        node = self.walk.add_node(parent, name, value if is_layer(value) else None)
        node.tags += (UNREGISTERED,) if top else ()
        if node.module is not None:
            self.walk.visit(node)
            return
        node.container = type(value).__name__
        if not item.parts or (isinstance(value, dict) and _holds_only_tensors(item)):
            tensors = item.leaves() if item.parts else _tensors(value)
            self.walk.add_raw_weights(
                node, {k: t for k, t in tensors.items() if self._is_unseen(t)}
            )
            return
        for part in item.parts:
            weightless = is_layer(part.value) and not any(
                own_tensors(module) for _, module in registered_modules(part.value)
            )
            if self.is_new(part) or weightless or id(part.value) in self.walk.visited:
                self.add(node, part)


def _tensors(value: object) -> dict[str, Tensor]:
    if isinstance(value, Tensor):
        return {"": value}
    return dict(tensordict_leaves(value)) if is_tensordict(value) else {}


def _holds_only_tensors(item: Attribute) -> bool:
    return all(part.parts or isinstance(part.value, Tensor) for part in item.walk())
