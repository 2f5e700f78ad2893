"""The one answer to who a model's members are.

A team is several members that do one job side by side. The evidence is, the strongest first: a
stack with its template; a run; and the user's word or a convention, such as ``n_agents``.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from vmapinfo._base.errors import InvalidInputError, require_count
from vmapinfo._compat.tensordicts import is_loss
from vmapinfo._members.find.experts import Routing, whole_numbers
from vmapinfo._members.find.joining import Joiner, group_of, is_in_loss, logged_groups
from vmapinfo._members.find.slices import (
    Sliced,
    member_axes,
    slices_along,
    slices_by_shape,
    work_side_by_side,
)
from vmapinfo._members.team import LiveTeam, Parts, holder_of, noun_in
from vmapinfo._resolve.candidates import (
    has_a_row_for_each,
    is_list,
    is_list_of_weights,
    is_raw,
    member_slots,
    stack_in_layer,
)
from vmapinfo._resolve.names import AGENT_LISTS
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import ALL_MEMBERS, TARGET, Note, Stack, join_path
from vmapinfo._summary.report import Team, choose_team
from vmapinfo._trace import Trace
from vmapinfo._trace.axes import Use
from vmapinfo._trace.usage import Usage

_CHAIN_NAMES = ("layers", "blocks")


class Found(NamedTuple):
    """The teams of a model, without its targets, and what else their finder has learnt."""

    teams: list[LiveTeam]
    sliced: dict[Slot, Sliced]  # every weight that has members or experts along an axis
    lists: dict[Node, Stack]  # every list whose modules are members
    copies: set[Node]  # targets, and stacks that only view another team's weights
    routing: Routing

    @property
    def batched(self) -> dict[str, tuple[Stack, int]]:
        """The stack of each such weight and its dimension, by the weight's path."""
        return {slot.path: (sliced.stack, sliced.dim) for slot, sliced in self.sliced.items()}

    @property
    def inactive_params(self) -> int | None:
        return self.routing.inactive_params({slot: s.stack for slot, s in self.sliced.items()})

    def member_slots(self, slots: list[Slot]) -> list[Slot]:
        """Those of these weights that have members along an axis, with that as one more stack."""
        by_path = {slot.path: sliced for slot, sliced in self.sliced.items()}
        return [by_path[slot.path].apply(slot) for slot in slots if slot.path in by_path]

    def notes(self) -> list[Note]:
        return [note for team in self.teams if (note := team.doubt())]


def find_teams(
    root: Node,
    run: Trace | None = None,
    members: int | None = None,
    team: Team | str | None = None,
    asked_for: Node | None = None,
) -> Found:
    """The teams in a model's tree or a file's.

    Args:
        root: the tree; with a ``run``, that of ``run.final_tree()``.
        run: a trace of the model, if it has inputs.
        members: the user's word that so many members lie along an axis of some weights.
        team: leaves only this team. One of a summary's is taken at its word, without a run.
        asked_for: a node that the user's ``path=`` names. It may be any list of alike modules.

    Raises:
        InvalidInputError: ``members`` or ``team`` fits nothing.
    """
    finder = _Finder(root, run)
    if isinstance(team, Team):
        return finder.take(team)
    finder.find_lists(asked_for)
    finder.find_slices(members)
    teams = finder.teams()
    return finder.found(teams if team is None else [choose_team(teams, team)])


class _Finder:
    def __init__(self, root: Node, run: Trace | None) -> None:
        self._root, self._run = root, run if run and run.usage else None  # not a failed one
        self._nodes = list(root.walk())
        self._slots = [slot for node in self._nodes for slot in node.slots]
        self._usage = (run and run.usage) or Usage()
        self._axes, self._links = self._usage.axes, self._usage.links
        self._lost = {
            (axis.owner, axis.size)
            for found in self._axes
            if Use.LOST in found.all_uses
            for axis in found.uses
        }
        self._routing = Routing(self._nodes, run.usage if run else None)
        self._member_slots = cache(member_slots)
        self._sliced: dict[Slot, Sliced] = {}
        self._lists: dict[Node, Stack] = {}
        self._copies: set[Node] = set()
        self._doubts: dict[Slot, int] = {}  # each with the size of the team that may own it

    def found(self, teams: list[LiveTeam]) -> Found:
        return Found(teams, self._sliced, self._lists, self._copies, self._routing)

    # Lists of modules

    def find_lists(self, asked_for: Node | None) -> None:
        for node in self._nodes:
            if node.stack or not node.children:
                continue
            if stack := self._listed(node, node is asked_for):
                self._lists[node] = stack

    def _listed(self, node: Node, is_asked_for: bool) -> Stack | None:
        size, served = len(node.entries), _agents_served(node)
        if not served and not is_list(node):
            return None
        noun = None if node.picked else "agents" if served else noun_in(node.name)
        if noun == "members" and any(is_raw(slot, 3) for slot in node.entries[0].all_slots()):
            noun = None  # such as "ensemble_layers", each of which holds all members
        is_shown = not self._usage.is_chain(node.path) and (noun or self._ran_side_by_side(node))
        if not (is_asked_for or is_shown) or (own := self._member_slots(node)) is None:
            return None
        if size == 1 or not own:
            return Stack(1, "agents", shared_by=served) if served else None
        return Stack(size, noun or "members")

    def _ran_side_by_side(self, node: Node) -> bool:
        if not (self._run and (link := self._links.get(node.path))):
            return False
        records = [self._run.records.get(child.path) for child in node.entries]
        has_one_job = len({record and record.input_shapes for record in records}) == 1
        is_team = has_one_job and link.is_all_sliced and work_side_by_side(link, is_batched=False)
        return is_team and not self._routing.is_list_of_experts(node)

    # Weights with members along an axis

    def find_slices(self, members: int | None) -> None:
        if members is not None:
            members = require_count("members", members, least=2)
        self._sliced.update({slot: Sliced(stack) for slot, stack in self._routing.experts.items()})
        if self._axes:
            self._slices_in_run(members)
        for node in self._nodes:  # stacked weights that were put into their template
            if (size := stack_in_layer(node)) and node.slots[0] not in self._sliced:
                self._slices_by_shape(size)
        if members is not None:
            self._slices_by_shape(members)
            self._require_members(members)
        for slot in self._slots:
            if (tie := slot.tied_to) and tie in self._sliced and tie.shape == slot.shape:
                self._sliced[slot] = self._sliced[tie]
        for node in list(self._lists) if self._sliced else ():
            if any(slot in self._sliced for slot in node.all_slots()):
                del self._lists[node]

    def _slices_in_run(self, members: int | None) -> None:
        by_path = {slot.path: slot for slot in self._slots}
        linked = {node.path: node for node in self._nodes if node.path in self._links}
        known = [(node, node.stack or self._lists.get(node)) for node in linked.values()]
        axes = [(self._links[node.path], stack) for node, stack in known if stack]
        axes += [(found, Stack(found.size)) for found in member_axes(self._axes, by_path, members)]
        for followed, stack in axes:
            dims, interleaved = slices_along(followed, by_path)
            if experts := next((self._sliced[s] for s in dims if s in self._sliced), None):
                if experts.link is None:  # their norms are theirs too, but not their router
                    norms = [slot for slot in dims if is_raw(slot, 3) and not dims[slot]]
                    self._sliced = dict.fromkeys(norms, experts) | self._sliced
                continue
            self._sliced.update({slot: Sliced(stack, dim, followed) for slot, dim in dims.items()})
            self._doubts.update(dict.fromkeys(interleaved, stack.size))
            if Use.CHAINED not in followed.all_uses:
                for node in (linked[a.owner] for a in followed.uses if a.dim is None):
                    if is_list(node) and not node.stack:  # such as a norm for each member
                        self._lists.setdefault(node, stack)

    def _slices_by_shape(self, size: int) -> None:
        """Where the run has shown such members, only for the weights that it did not use."""
        was_seen = any(s.link and s.stack.size == size for s in self._sliced.values())
        open_slots = [slot for slot in self._slots if not (was_seen and self._was_read(slot))]
        open_slots = [s for s in open_slots if not (s in self._sliced or _is_saved_stack(s, size))]
        own, doubts = slices_by_shape(open_slots, size)
        self._sliced.update(dict.fromkeys(own, Sliced(Stack(size))))
        if own:
            layers = [slot.node for slot in doubts if stack_in_layer(slot.node)]
            self._doubts.update({slot: size for slot in doubts if slot.node not in layers})

    def _was_read(self, slot: Slot) -> bool:
        return slot.path in self._usage.first_time

    def _require_members(self, members: int) -> None:
        stacks = [*(node.stack for node in self._nodes), *self._lists.values()]
        known = {s.size for s in (*stacks, *(found.stack for found in self._sliced.values())) if s}
        if members not in known:
            known.update((slot.shape or (1,))[0] for slot in self._slots if is_raw(slot, 2))
            sizes = ", ".join(map(str, sorted(known - {1})))
            raise InvalidInputError(
                f"members={members}, but no weight has a first dimension of {members} that could "
                f"list members. {f'These sizes could: {sizes}' if sizes else 'Leave members out'}"
            )

    # Teams

    def teams(self) -> list[LiveTeam]:
        parts = list(self._parts())
        teams = list(map(_joined, Joiner(self._run.flow if self._run else None).join(parts)))
        teams = [team for team in teams if team.params]
        _name(teams)
        for team in teams:
            team.doubts = self._doubts_about(team, teams)
        return teams

    def _parts(self) -> Iterator[LiveTeam]:
        """A team for each stack, each list, and each layer with members along an axis."""
        if not (self._sliced or self._lists or any(node.stack for node in self._nodes)):
            return
        for node in self._nodes:
            if TARGET in node.tags or node.parent in self._copies or _is_view(node):
                self._copies.add(node)
                continue
            link = self._links.get(node.path)
            if node.stack and self._has_own_params(node.children[0]):
                stacks = node.children[0].stacks
                weights = [(s.node.path, (_in_stacks(s, stacks),)) for s in node.all_slots()]
                yield LiveTeam("stack", stacks, [node], list(weights), link)
            elif node in self._lists and not node.stacks:
                yield LiveTeam("list", (self._lists[node],), [node], self._list_weights(node), link)
            by_stack: dict[tuple[Stack, int], LiveTeam] = {}
            for slot in node.slots:
                if sliced := self._sliced.get(slot):
                    part = LiveTeam(
                        "batched", (*node.stacks, sliced.stack), [node], [], sliced.link
                    )
                    part = by_stack.setdefault((sliced.stack, id(sliced.link)), part)
                    part.weights.append((node.path, (sliced.apply(slot),)))
            yield from by_stack.values()

    def _list_weights(self, node: Node) -> list[tuple[str, Parts]]:
        every, first = join_path(node.path, ALL_MEMBERS), node.entries[0]
        columns = self._member_slots(node) or [(slot,) for slot in first.all_slots()]
        return [(every + parts[0].node.path.removeprefix(first.path), parts) for parts in columns]

    def _has_own_params(self, node: Node) -> bool:
        """Whether a template has params that belong to no stack within it."""
        if node.stack:
            return False
        is_own = any(slot.role == "param" and slot not in self._sliced for slot in node.slots)
        return is_own or any(map(self._has_own_params, node.children))

    def _doubts_about(self, team: LiveTeam, teams: list[LiveTeam]) -> list[str]:
        """The params near a team that its members may own a part of, for all that is known."""
        size, near = team.stacks[-1].size, team.top
        if size == 1 or team.stacks[-1].noun == "experts":
            return []
        own = team.weight_paths
        rivals = [t for t in teams if t is not team]
        if self._root.module is None:  # a file may show one layer of an ensemble as its stack
            rivals = [t for t in rivals if t.stacks[-1].size == size]
        others = {node for t in rivals for node in (t.top, *t.top.ancestors())}
        while near.parent and near.parent not in others:
            near = near.parent
        was_followed = team.link is not None and Use.LOST not in team.link.all_uses
        inside = set(team.top.all_slots())
        end_to_end = {size * side for _, (slot, *_) in team.params for side in slot.shape or ()}
        nodes = list(near.walk())
        lists = {n for n in nodes if len(n.slots) == size and is_list_of_weights(n)}
        in_open_lists = {s for n in nodes if self._is_open_list(n, size) for s in n.all_slots()}

        def is_in_doubt(slot: Slot) -> bool:
            if slot.role != "param" or slot.node.stacks or slot in self._sliced:
                return False
            if slot in in_open_lists or slot.path in own:
                return slot in in_open_lists
            is_settled = was_followed and self._was_read(slot)
            if slot.node in lists:  # a member cannot be given an entry of a ParameterList
                return not is_settled or self._links.get(slot.node.path) is team.link
            if is_settled and (slot.path, size) not in self._lost:
                return False
            shape = slot.shape or (0,)
            if team.kind == "batched" and slot in inside:  # a norm may have all members' features
                is_norm = len(shape) == 1 and all(s.shape == shape for s in slot.node.slots[:2])
                if is_norm and shape[0] in end_to_end and not was_followed:
                    return True
                return size in shape and is_raw(slot, 1)
            return team.kind != "batched" and has_a_row_for_each(slot, {size})

        slots = (slot for node in nodes for slot in node.slots)
        return [slot.path for slot in slots if self._doubts.get(slot) == size or is_in_doubt(slot)]

    def _is_open_list(self, node: Node, size: int) -> bool:
        """Whether only a run can tell if a list has a module for each member, or is a chain."""
        if not is_list(node) or node.stack or node.stacks or len(node.entries) != size:
            return False
        if not (own := self._member_slots(node)):
            return False
        link = self._links.get(node.path)
        if (link and link.all_uses) or any(slots[0] in self._sliced for slots in own):
            return False
        if node not in self._lists:
            return not node.name.endswith(_CHAIN_NAMES) and not self._routing.is_list_of_experts(
                node
            )
        # Beside n_agents, square layers may as well follow each other.
        owner, shape = node.parent and node.parent.module, own[0][0].shape or ()
        is_square = len(own) <= 2 and len(shape) > 1 and shape[0] == shape[1]
        is_named = noun_in(node.name) or "share_params" in getattr(owner, "__dict__", {})
        return is_square and owner is not None and bool(_agents_served(node)) and not is_named

    def take(self, team: Team) -> Found:
        """A team that a summary of this model has found, also where this is the model's file."""
        by_name = {slot.key: slot for slot in self._slots if slot.node.module is None}
        by_name |= {slot.path: slot for slot in self._slots}
        parts = []
        for weight in team.weights:
            slot = by_name.get(weight.path)
            if weight.dim is not None and slot and _divides(slot, weight.dim, team.stacks):
                sliced = Sliced(team.stacks[-1], weight.dim)
                self._sliced[slot] = sliced
                weights = [(slot.node.path, (sliced.apply(_in_stacks(slot, team.stacks[:-1])),))]
                parts.append(LiveTeam("batched", team.stacks, [slot.node], list(weights)))
        holders = {holder_of(w.path): w.entries for w in team.weights if w.dim is None}
        for node in self._nodes:
            if node.path in holders and not node.stack and node.children:
                # A file does not say which children were in a list, nor in which order.
                children = {child.name: child for child in node.children}
                names = holders[node.path] or list(map(str, range(team.stacks[-1].size)))
                if node.module is None and children.keys() >= set(names):
                    node.picked = [children[name] for name in names]
                if self._member_slots(node) is not None:
                    self._lists[node] = team.stacks[-1]
        # A file names a stack after its store, and a model after its template.
        owners = {path.rpartition(".")[0] for path in holders}
        sizes = [stack.size for stack in team.stacks]
        found = [
            part
            for part in self._parts()
            if part.kind != "batched" and [stack.size for stack in part.stacks] == sizes
        ]
        parts += [part for part in found if part.path in holders] or [
            part for part in found if part.path.rpartition(".")[0] in owners
        ]
        taken = replace(_joined(parts), stacks=team.stacks) if parts else None
        buffers = {weight.path for weight in team.weights if weight.role == "buffer"}
        for path, slots in taken.weights if taken and self._root.module is None else ():
            if join_path(path, slots[0].name) in buffers:  # which a file cannot tell
                for slot in slots:
                    slot.role = "buffer"
        if taken is None or taken.frozen().params_each != team.params_each:
            raise InvalidInputError(
                f"the team {team.name!r} is not in this model, or its members have another size. "
                "Take it from a summary of the same model. If you did, and this is the model's "
                "file, load the file into the model first"
            )
        taken.name, taken.doubts = team.name, list(team.doubts)
        return self.found([taken])


def _agents_served(node: Node) -> int:
    """How many agents a list serves, if its owner or its file says that each has a module."""
    size, owner = len(node.entries), node.parent and node.parent.module
    if node.listed_agents or (node.module is None and node.name in AGENT_LISTS):
        return size
    agents = next(whole_numbers(owner, ["n_agents"]), 0)
    if not agents or not is_list(node, least=1) or node.name.endswith(_CHAIN_NAMES):
        return 0
    return agents if size == (1 if vars(owner).get("share_params") else agents) else 0


def _is_view(node: Node) -> bool:
    """Whether an outermost stack has only another's weights, as a detached twin does."""
    ties = [slot.tied_to for slot in node.all_slots()] if node.stack and not node.stacks else []
    return bool(ties) and all(tie and tie.node.stacks for tie in ties)


def _is_saved_stack(slot: Slot, size: int) -> bool:
    """Whether a file's weight has been read as that of so many members already."""
    return slot.node.module is None and any(stack.size == size for stack in slot.node.stacks)


def _in_stacks(slot: Slot, stacks: tuple[Stack, ...]) -> Slot:
    """A weight as the members of its outer stacks hold it: with any inner stack's dimension."""
    if (levels := len(stacks)) == len(slot.axes):
        return slot
    node = replace(slot.node, stacks=stacks)
    return replace(slot, node=node, axes=slot.axes[:levels], stored=slot.stored[:levels])


def _divides(slot: Slot, dim: int, stacks: tuple[Stack, ...]) -> bool:
    shape = _in_stacks(slot, stacks[:-1]).shape or ()
    return dim < len(shape) and shape[dim] % stacks[-1].size == 0


def as_logged(team: LiveTeam) -> list[LiveTeam]:
    """Users' dashboards rest on the keys, so some of a team's parts keep their own."""
    groups = logged_groups(team.parts)
    return [team] if len(groups) < 2 else [_joined(group, team.name) for group in groups]


def _joined(parts: list[LiveTeam], name: str = "") -> LiveTeam:
    weights = [weight for part in parts for weight in part.weights]
    own = {slots[0].path for _, slots in weights}
    # A weight that is tied within a member counts once.
    weights = [
        (p, slots) for p, slots in weights if not (tie := slots[0].tied_to) or tie.path not in own
    ]
    is_one_kind = len(parts) == 1 or all(part.kind == "batched" for part in parts)
    return LiveTeam(
        parts[0].kind if is_one_kind else "stack",
        max((part.stacks for part in parts), key=lambda stacks: stacks[-1].noun != "members"),
        list(dict.fromkeys(node for part in parts for node in part.holders)),
        weights,
        next((part.link for part in parts if part.link), None),
        name=name,
        parts=parts,
    )


def _name(teams: list[LiveTeam]) -> None:
    """A team goes by its group of agents, or else by the outermost layer that is all its own."""
    groups = {team: "" if is_in_loss(team.top) else group_of(team.holders[-1]) for team in teams}
    for team, group in groups.items():
        if group and list(groups.values()).count(group) == 1:
            team.name = group
        else:
            team.name = _outermost(team).path.removesuffix(".*") or team.stacks[0].noun
    counts = Counter(team.name for team in teams)
    for team in teams:
        if counts[team.name] > 1:
            team.name = team.path or team.name


def _outermost(team: LiveTeam) -> Node:
    node = team.top
    while (above := node.parent) and not is_loss(above.module):
        others = (
            slot for child in above.children if child is not node for slot in child.all_slots()
        )
        if any(slot.role == "param" and slot.count for slot in (*above.slots, *others)):
            break
        node = above
    return node
