"""Which weights beside a team its members may own a part of, for all that is known.

A run settles every weight that it has followed. Of the others, only a lone, ungrouped layer of
torch's own is presumed to be shared.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import cache

from torch import nn

from vmapinfo._compat.modules import CONVOLUTIONS
from vmapinfo._members.team import LiveTeam, is_within
from vmapinfo._resolve.candidates import (
    has_a_row_for_each,
    is_list,
    is_series,
    network_of,
    slots_by_name,
)
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._trace.axes import Use
from vmapinfo._trace.usage import Usage

_IN_TORCHS_LAYERS = ("weight", "bias", "in_proj_", "running_", "num_batches_")


def doubts_about(team: LiveTeam, beside: list[Slot], usage: Usage) -> Iterator[Slot]:
    """Of the params ``beside`` a team, which belong to no team and to no target."""
    size = team.stacks[-1].size
    if not beside:
        return
    links = [part.link for part in team.parts if part.link]
    was_followed = bool(links) and not any(Use.LOST in link.all_uses for link in links)
    lost = {
        a.owner for f in usage.axes if f.size == size and Use.LOST in f.all_uses for a in f.uses
    }
    parted = (pair for f in usage.axes if f.size == size for pair in f.uses.items())
    lost.update(axis.owner for axis, uses in parted if Use.PARTED in uses and axis.length == size)
    in_pieces = (f for f in usage.axes if f.pieces == size and f not in links)
    cut = {axis.owner for f in in_pieces for axis, own in f.uses.items() if Use.SUMMED not in own}
    met = usage.lineage.fed_by()
    widths = {size * side for _, (slot, *_) in team.params for side in slot.shape or ()}
    common, wide = _held_by_all(team), set(_too_wide(team, beside))
    kinds = cache(lambda parent: Counter(map(_kind, parent.children)))
    shapes = cache(lambda layer: [slot.tensor.shape for slot in layer.all_slots()])

    def is_lone(node: Node) -> bool:
        """Whether neither it nor a layer around it is one of as many alike as there are members."""
        for layer in (node, *node.ancestors()):
            if (parent := layer.parent) is None or is_within(team.top, layer):
                break
            is_chain = isinstance(parent.module, nn.Sequential) and len(kinds(parent)) > 1
            count = len(parent.children) if is_list(parent) else kinds(parent)[_kind(layer)]
            if (
                count >= size
                and not is_chain
                and (layer.module is not None or is_saved_series(layer))
            ):
                return False
        return True

    def is_saved_series(layer: Node) -> bool:
        """A file has no classes, so there it takes exactly as many: numbered, or of one shape."""
        assert layer.parent is not None
        siblings = layer.parent.children
        alike = [n for n in siblings if is_series([[n.name], [layer.name]])]
        if len(alike) == 1 and is_within(team.top, layer.parent):
            alike = [n for n in siblings if shapes(n) == shapes(layer)]
        return len(alike) == size and _has_no_gap(alike)

    for slot in beside:
        shape = slot.shape or ()
        has_rows = has_a_row_for_each(slot, {size})
        path = (slot.tied_to or slot).path
        is_suspect = has_rows or _is_raw(slot, size) or slot.node in wide
        if path in met and path not in lost and path not in cut:
            # Without an axis, as after a minimum of two, only whole weights were followed.
            if was_followed or not (links or is_suspect or team.kind == "batched"):
                continue
        is_spread = len(shape) == 1 and team.kind == "batched" and shape[0] in {size, *widths}
        if (
            _is_raw(slot, size)
            or not ((slot.tied_to or slot) in common or is_lone(slot.node))
            or (is_spread and _is_norm(slot))
            or (has_rows and (slot.node.module is not None or len(slot.node.slots) == 1))
            or slot.node in wide
            or path in cut
        ):
            yield slot


def slots_beside(team: LiveTeam, teams: list[LiveTeam]) -> Iterator[Slot]:
    """The weights in a team's network, but for those in a layer that is all another team's."""
    around, size = {team.top, *team.top.ancestors()}, team.stacks[-1].size
    rivals = [other for other in teams if other is not team]
    if team.top.module is None and not team.top.binding:  # a file's layer may pass for a stack
        rivals = [other for other in rivals if other.stacks[-1].size == size]
    taken = {node for other in rivals for node in (other.top, *other.top.ancestors())} - around
    top = network_of(team.top)
    # A file shows a loss only by the names of its networks.
    saved = (node for node in around if node.module is None and node.name.endswith("_network"))
    pending = [max([top, *saved], key=lambda node: node.depth)]
    while pending:
        if (node := pending.pop()) not in taken and not node.stack:
            yield from node.slots
            pending += node.children[::-1]


def _held_by_all(team: LiveTeam) -> set[Slot]:
    """The weights that every module of a list has, as where one encoder was given to each."""
    held = (
        [{slot.tied_to or slot for slot in slots_by_name(entry).values()} for entry in part.entries]
        for part in team.parts
    )
    return {slot for each in held if each for slot in set.intersection(*each)}


def _too_wide(team: LiveTeam, beside: list[Slot]) -> Iterator[Node]:
    """The layers that give more than a member or another layer takes, but a piece for each."""
    first = next((slot for _, (slot, *_) in team.params if len(slot.shape or ()) > 1), None)
    takes = (first.shape or ())[1 if first.node.is_stock else 0 : 2] if first else ()
    matrices = {slot: shape for slot in beside if len(shape := slot.shape or ()) > 1}
    taken = {*takes, *(shape[1] for shape in matrices.values())}
    for slot, (gives, *_) in matrices.items():
        piece, rest = divmod(gives, team.stacks[-1].size)
        if slot.name == "weight" and not (rest or isinstance(slot.node.module, nn.Embedding)):
            if gives not in taken and any(piece <= width < gives for width in takes):
                yield slot.node


def _is_raw(slot: Slot, size: int) -> bool:
    """Whether torch does not say how the weight is used. One number cannot be divided."""
    node, layer = slot.node, slot.node.module
    if slot.tensor.dim() == 0 and sum(not other.tensor.dim() for other in node.slots) < size:
        return False
    if layer is None:
        return not all(other.name.startswith(_IN_TORCHS_LAYERS) for other in node.slots)
    if isinstance(layer, CONVOLUTIONS) and node.is_stock:
        return layer.groups % size == 0
    is_torchs = type(layer).__module__.startswith(("torch.nn.", "torch.ao."))
    is_container = isinstance(layer, (nn.ParameterList, nn.ParameterDict)) or is_list(node, 0)
    return not (node.is_stock or (is_torchs and not is_container and not node.children))


def _kind(node: Node) -> object:
    return type(node.module) if next(node.all_slots(), None) else None


def _is_norm(slot: Slot) -> bool:
    return all(other.shape == slot.shape for other in slot.node.slots[:2])


def _has_no_gap(nodes: list[Node]) -> bool:
    """A Sequential's numbers have gaps where its activations are."""
    numbers = sorted(int(node.name) for node in nodes if node.name.isdecimal())
    return numbers == list(range(len(numbers)))
