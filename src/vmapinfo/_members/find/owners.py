"""Members that own whole weights and modules, wherever these are kept, as a run shows them.

A weight that only one member's result depends on is that member's own.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence

from torch import nn

from vmapinfo._members.find.lists import stack_for
from vmapinfo._members.find.slices import is_kept_apart, slices_along, work_side_by_side
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve.candidates import is_list, is_series
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import Stack
from vmapinfo._trace.axes import APART, Followed, Use
from vmapinfo._trace.usage import Join, Usage

Owned = Sequence[Sequence[Slot]]  # each member's, in the order of their first use


def owned_along(
    link: Followed, usage: Usage, free: Mapping[str, Slot]
) -> tuple[list[list[Slot]], list[Slot]]:
    """Of the ``free`` weights: each member's own, and those that only some members share."""
    owned: list[list[Slot]] = [[] for _ in range(link.size)]
    partly = []
    for path, users in usage.lineage.users(link.uses, link.size).items():
        if path in free and users.bit_count() == 1:
            owned[users.bit_length() - 1].append(free[path])
        elif path in free and users.bit_count() < link.size:
            partly.append(free[path])
    return owned, partly


def parts_of(owned: Owned, link: Followed | None, used: Container[str]) -> list[LiveTeam]:
    """The members' weights as lists of modules where they fill these, and else one by one.

    Empty unless each member has a counterpart for each. ``used`` are all weights that the run read.
    """
    units = [_units(slots, used) for slots in owned]
    if len({tuple(map(type, own)) for own in units}) > 1:
        return []
    parts = []
    for column in zip(*units, strict=True):
        if modules := [unit for unit in column if isinstance(unit, Node)]:
            part = LiveTeam.of_modules(modules, Stack(len(column)), link)
            part.stacks = (stack_for(part.holders[0], modules),)
        else:
            weights = tuple(unit for unit in column if isinstance(unit, Slot))
            part = LiveTeam.of_weights(weights, Stack(len(column)), link)
        parts.append(part)
    return parts


def _units(slots: Sequence[Slot], used: Container[str]) -> list[Node | Slot]:
    """The largest modules in which the run has read only these weights, and the other weights."""
    own, units = set(slots), dict[Node | Slot, None]()
    whole: dict[Node, bool] = {}

    def is_whole(node: Node) -> bool:
        if node not in whole:
            whole[node] = all(s in own or s.path not in used for s in node.all_slots())
        return whole[node]

    for slot in slots:
        unit: Node | Slot = slot
        for node in (slot.node, *slot.node.ancestors()):
            if not is_whole(node):
                break
            unit = unit if node.module is None else node
        units[unit] = None
    return list(units)


def joined_members(
    join: Join, usage: Usage, free: Mapping[str, Slot], slots: dict[str, Slot]
) -> list[LiveTeam]:
    """The members whose results these are; empty if they are none, or are known already.

    The two heads of a Gaussian policy are joined too. So alike parts are members where they are
    stacked, or else where they are numbered or listed. Parts that differ need both.
    """
    if not all(path in free for paths in join.weights for path in paths):
        return []
    link = usage.links.get(join.axis.owner) if join.axis else None
    owned: Owned = [[free[path] for path in paths] for paths in join.weights]
    if link:
        owned = owned_along(link, usage, free)[0]
    is_sliced = link and slices_along(link, slots)[0]
    listed = (part for part in parts_of(owned, link, usage.first_time) if is_list(part.holders[0]))
    if not is_sliced and (first := next((p for p in listed if p.kind == "list"), None)):
        # A list numbers its members, in whatever order their results are joined.
        order = {node: at for at, node in enumerate(first.holders[0].walk())}
        owned = [
            owned[at] for at in sorted(range(len(owned)), key=lambda at: order[first.entries[at]])
        ]
    depth = min(sum(map(_is_matrix, own)) for own in owned)
    if not depth or not (parts := parts_of(owned, link, usage.first_time)):
        return []
    is_alike = all(part.is_alike for part in parts)
    is_listed = all(map(_is_listed, parts))
    if link and join.how != "return":
        is_weights = bool(link.all_uses & {*APART, Use.KEPT})  # which were joined before their use
        link.uses[next(iter(link.uses))] |= (
            {Use.INTO_OWN_WEIGHTS} if depth > 1 and not is_weights else set()
        )
        has_met_data = usage.lineage.fed_by().issuperset(join.weights[0])
        if not (has_met_data and work_side_by_side(link, is_batched=Use.BATCH in link.all_uses)):
            return []
        is_stacked = join.how == "stack"
        is_team = (is_stacked or is_listed) if is_alike else is_stacked and is_listed
    else:
        is_team = is_alike and is_listed and depth > 1 and join.how != "cat"
    for part in parts:
        part.join = join
        part.is_presumed = join.how != "return" and not is_kept_apart(link)
    return parts if is_team else []


def _is_matrix(slot: Slot) -> bool:
    is_table = isinstance(slot.node.module, (nn.Embedding, nn.EmbeddingBag))
    return slot.role == "param" and len(slot.shape or ()) > 1 and not is_table


def _is_listed(part: LiveTeam) -> bool:
    holder = part.holders[0]
    is_container = is_list(holder) or isinstance(holder.module, nn.ParameterDict)
    return is_container or is_series([[name] for name in part.entry_names])
