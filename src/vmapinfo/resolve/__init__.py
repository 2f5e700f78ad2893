"""From a model to its nominal tree, by metadata alone."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor, nn

from vmapinfo.resolve import ledger
from vmapinfo.resolve.loose import LooseStack
from vmapinfo.resolve.node import Resolved
from vmapinfo.resolve.notes import counting_notes
from vmapinfo.resolve.registry import bindings_of
from vmapinfo.resolve.roles import drop_viewed, settle
from vmapinfo.resolve.unregistered import add_unregistered
from vmapinfo.resolve.walk import MAX_MODULES, Walk, too_many_modules


def resolve(model: nn.Module, in_use: Sequence[Tensor] = ()) -> Resolved:
    registered = registered_parameters(model)
    listed = len(registered)
    walk = Walk({id(tensor) for tensor in in_use})
    if isinstance(model, LooseStack):
        (binding,) = bindings_of(model, [])
        root = walk.add_binding(None, binding)
        # The caller holds these weights, and knows that the template's own are not used.
        registered = {id(s.tensor): s.tensor for s in root.all_slots() if s.role == "param"}
    else:
        root = walk.add_node(None, "", model)
        walk.visit(root)
    add_unregistered(walk, root)
    settle(walk, root)
    nodes = list(root.walk())
    slots = [slot for node in nodes for slot in node.slots]
    ledger.count(slots)
    shown = {id(slot.tensor) for slot in slots}
    if walk.plugged:
        slots = drop_viewed(slots)
    unused = {id(t): (node, t) for node, t in reversed(walk.displaced) if id(t) not in shown}
    displaced = list(reversed(unused.values()))
    notes = counting_notes(nodes, slots, registered, [] if root.binding else displaced)
    return Resolved(root, nodes, slots, notes, listed, walk.presumed_unused, in_use)


def registered_parameters(model: nn.Module) -> dict[int, Tensor]:
    """What ``model.parameters()`` lists. Also refuses an oversized model before any real work."""
    found: dict[int, Tensor] = {}
    seen = {id(model)}
    pending = [model]
    while pending:
        module = pending.pop()
        for parameter in module._parameters.values():
            if parameter is not None:
                found[id(parameter)] = parameter
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
        if len(seen) > MAX_MODULES:
            raise too_many_modules()
    return found
