"""Marks the stores that are target copies of other weights."""

from __future__ import annotations

from torch import Tensor

from vmapinfo.compat.tensors import is_lazy
from vmapinfo.layer import RAW_WEIGHTS, TARGET
from vmapinfo.resolve.node import Node, is_trained_kind
from vmapinfo.resolve.rules import Shapes, is_pair, is_target, says_target


def mark_targets(nodes: list[Node]) -> None:
    stores = [node for node in nodes if node.binding or (RAW_WEIGHTS in node.tags and node.slots)]
    named = [node for node in stores if _is_named_target(node)]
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
