"""Finds a summary's team again in the model or in its file, at its word and without a run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._members.find.joining import joined
from vmapinfo._members.find.slices import Sliced, in_stacks
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import ALL_MEMBERS, Stack, join_path
from vmapinfo._summary.report import Team, TeamWeight


def slices_of(team: Team, root: Node) -> dict[Slot, Sliced]:
    """The weights that have the team's members along an axis."""
    slots = _slots_by_path(root)
    found = ((slots.get(weight.path), weight.dim) for weight in team.weights)
    return {
        slot: Sliced(team.stacks[-1], dim)
        for slot, dim in found
        if slot and dim is not None and _divides(slot, dim, team.stacks)
    }


def live_team(
    team: Team,
    root: Node,
    sliced: dict[Slot, Sliced],
    stacks: list[LiveTeam],
    is_copy: Callable[[LiveTeam], bool],
) -> LiveTeam:
    """``stacks`` has a part for each stack in the tree, also for those of targets."""
    slots, nodes = _slots_by_path(root), {node.path: node for node in root.walk()}
    stack, parts, stacked = team.stacks[-1], [], set()
    for slot, along in sliced.items():
        own = (along.apply(in_stacks(slot, team.stacks[:-1])),)
        parts.append(LiveTeam("batched", team.stacks, [slot.node], [(slot.node.path, own)]))
    for holder, weight in _holders(team).items():
        paths = replace(weight, path=join_path(holder[0], ALL_MEMBERS)).paths(stack.size)
        if all(path in nodes for path in paths):
            part = LiveTeam.of_modules([nodes[path] for path in paths], stack, None)
            parts.append(part)
        elif all(path in slots for path in paths):
            parts.append(LiveTeam.of_weights(tuple(map(slots.__getitem__, paths)), stack, None))
        else:
            stacked.add(holder[0])
    # A file names a stack after its store, and a model after its template.
    owners = {path.rpartition(".")[0] for path in stacked}
    sizes = [stack.size for stack in team.stacks]
    found = [part for part in stacks if [stack.size for stack in part.stacks] == sizes]
    parts += [part for part in found if part.path in stacked] or [
        part for part in found if part.path.rpartition(".")[0] in owners and not is_copy(part)
    ]
    taken = replace(joined(parts), stacks=team.stacks) if parts else None
    buffers = {weight.path for weight in team.weights if weight.role == "buffer"}
    for path, column in taken.weights if taken and root.module is None else ():
        if join_path(path, column[0].name) in buffers:  # which a file cannot tell
            for slot in column:
                slot.role = "buffer"
    sizes_of = attrgetter("params_each", "member_params")
    if taken is None or sizes_of(taken.frozen()) != sizes_of(team):
        raise InvalidInputError(
            f"the team {team.name!r} is not in this model, or its members have another size. "
            "Take it from a summary of the same model. If you did, and this is the model's "
            "file, load the file into the model first"
        )
    taken.name, taken.doubts, taken.is_presumed = team.name, list(team.doubts), team.is_presumed
    taken.key = team.log_key
    return taken


def _slots_by_path(root: Node) -> dict[str | None, Slot]:
    """A file's weights also go by their keys."""
    slots = list(root.all_slots())
    by_key = {slot.key: slot for slot in slots if slot.node.module is None}
    return by_key | {slot.path: slot for slot in slots}


def _holders(team: Team) -> dict[tuple[str, tuple[str, ...]], TeamWeight]:
    """One weight of each innermost stack or list, by that one's path and its entries."""
    return {
        (f".{weight.path}.".rpartition(f".{ALL_MEMBERS}.")[0][1:], weight.entries): weight
        for weight in team.weights
        if weight.dim is None
    }


def _divides(slot: Slot, dim: int, stacks: tuple[Stack, ...]) -> bool:
    shape = in_stacks(slot, stacks[:-1]).shape or ()
    return dim < len(shape) and shape[dim] % stacks[-1].size == 0
