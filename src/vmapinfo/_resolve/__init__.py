"""From a model to its tree of layers and counted weights, without reading any values."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor, nn

from vmapinfo._compat.modules import registered_modules
from vmapinfo._resolve import ledger
from vmapinfo._resolve.candidates import is_stock
from vmapinfo._resolve.followers import find_followers
from vmapinfo._resolve.matching import Followers, bindings_of
from vmapinfo._resolve.models import LooseStack
from vmapinfo._resolve.notes import counting_notes, left_out_notes
from vmapinfo._resolve.roles import Omissions, mark_targets
from vmapinfo._resolve.tree import Node, Resolved, SettledGuesses
from vmapinfo._resolve.walk import MAX_MODULES, Walk, add_unregistered, too_many_modules


def resolve(model: nn.Module, settled: SettledGuesses | None = None) -> Resolved:
    """The model's tree, as if each stack were a ModuleList, with every weight counted once."""
    registered = registered_parameters(model)
    settled = settled or {}
    listed = len(registered)
    walk, nodes = _lay_out(model, settled)
    followers, guesses = find_followers(walk)
    if followers:
        walk, nodes = _lay_out(model, settled, followers)
    omissions = Omissions(walk, nodes)
    if omissions.paths:
        nodes = _lay_out(model, settled, followers, omissions.paths)[1]
    for node in nodes:
        node.tags += omissions.tags.get(node.path, ())
        node.is_stock = bool(node.slots) and is_stock(node)
    slots = [slot for node in nodes for slot in node.slots]
    shown = {id(slot.tensor) for slot in slots}
    # Templates' own weights, each with the first node that has it.
    unused = {id(t): (n, t) for n, t in reversed(walk.template_weights) if id(t) not in shown}
    if isinstance(model, LooseStack):
        # The caller holds these weights, and knows that the template's own are not used.
        registered, unused = {id(s.tensor): s.tensor for s in slots if s.role == "param"}, {}
    notes = counting_notes(nodes, slots, registered, list(reversed(unused.values())))
    notes += left_out_notes(walk.left_out)
    return Resolved(nodes[0], nodes, slots, notes, listed, walk.guesses + guesses, settled)


def _lay_out(
    model: nn.Module,
    settled: SettledGuesses,
    followers: Followers | None = None,
    omitted: Collection[str] = (),
) -> tuple[Walk, list[Node]]:
    walk = Walk(settled, omitted, followers)
    if isinstance(model, LooseStack):
        root = walk.add_binding(None, *bindings_of(model, []))
    else:
        root = walk.add_node(None, "", model)
        walk.visit(root)
    add_unregistered(walk, root)
    nodes = list(root.walk())
    mark_targets(nodes)
    ledger.count([slot for node in nodes for slot in node.slots])
    return walk, nodes


def registered_parameters(model: nn.Module) -> dict[int, Tensor]:
    """What ``model.parameters()`` lists. Also refuses an oversized model before any real work."""
    found: dict[int, Tensor] = {}
    for count, (_, module) in enumerate(registered_modules(model)):
        if count == MAX_MODULES:
            raise too_many_modules()
        for parameter in module._parameters.values():
            if parameter is not None:
                found[id(parameter)] = parameter
    return found
