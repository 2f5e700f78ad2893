"""The one answer to who a model's members are.

A team is several members that do one job side by side. The evidence is, the strongest first: a
stack with its template; a run; and the user's word or a convention, such as ``n_agents``. A team
that rests on a name alone is presumed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from vmapinfo._base.errors import InvalidInputError, require_count
from vmapinfo._compat.tensordicts import is_loss
from vmapinfo._members.find.doubts import doubts_about, slots_beside
from vmapinfo._members.find.experts import Routing
from vmapinfo._members.find.joining import Joiner, group_of, is_in_loss, joined
from vmapinfo._members.find.lists import listed_team, may_be_chain
from vmapinfo._members.find.owners import joined_members, owned_along, parts_of
from vmapinfo._members.find.slices import (
    Sliced,
    in_stacks,
    is_kept_apart,
    member_axes,
    slices_along,
    slices_by_shape,
)
from vmapinfo._members.find.taking import live_team, slices_of
from vmapinfo._members.find.targets import Mirror, find_mirrors, find_targets
from vmapinfo._members.team import LiveTeam, is_within
from vmapinfo._resolve.candidates import is_raw, network_of, stack_in_layer
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import TARGET, Note, Stack
from vmapinfo._summary.member_names import key_for
from vmapinfo._summary.report import Team, choose_team
from vmapinfo._trace import Trace
from vmapinfo._trace.axes import Followed, Use
from vmapinfo._trace.usage import Usage


class Found(NamedTuple):
    """The teams of a model, and what else their finder has learnt."""

    teams: list[LiveTeam]
    copies: list[LiveTeam]  # those of targets, and of stacks that only view another team's weights
    sliced: dict[Slot, Sliced]  # every weight that has members or experts along an axis
    routing: Routing
    mirrors: Callable[[], Iterable[Mirror]] = tuple  # pairs targets, also those without members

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
        asked_for: a node in which the user seeks members. It may be any list of modules.

    Raises:
        InvalidInputError: ``members`` or ``team`` fits nothing.
    """
    finder = _Finder(root, run)
    if isinstance(team, Team):
        return finder.take(team)
    found = finder.find(members, asked_for)
    return found if team is None else found._replace(teams=[choose_team(found.teams, team)])


class _Finder:
    def __init__(self, root: Node, run: Trace | None) -> None:
        usage = run.usage if run and run.usage and not run.usage.error else None
        self._root, self._run, self._usage = root, run if usage else None, usage or Usage()
        self._nodes = list(root.walk())
        self._slots = [slot for node in self._nodes for slot in node.slots]
        self._routing = Routing(self._nodes, usage)
        self._targets = dict(find_targets(self._nodes, usage))  # and whether each surely is one
        self._mirrors = partial(find_mirrors, self._nodes, self._targets)
        self._sliced: dict[Slot, Sliced] = {}
        self._listed: list[LiveTeam] = []  # the parts in which each member has modules or weights
        self._doubts: dict[Slot, int] = {}  # each with the size of the team that may own it

    def find(self, members: int | None, asked_for: Node | None) -> Found:
        if members is not None:
            members = require_count("members", members, least=2)
        targets = {node for node, is_sure in self._targets.items() if is_sure}
        for node in filter(lambda node: node.children, self._nodes):
            if part := listed_team(node, self._run, self._routing, targets, node is asked_for):
                self._listed.append(part)
        self._sliced.update({slot: Sliced(stack) for slot, stack in self._routing.experts.items()})
        if self._run:
            self._slices_in_run(members)
            self._drop_sliced_lists()
            self._find_owners()
        self._slices_without_run(members)
        self._drop_sliced_lists()
        if members is not None:
            self._require_members(members)
        parts = list(self._parts())
        for part in parts:
            part.is_presumed &= part.size != members
        teams = self._teams([part for part in parts if not self._is_copy(part)])
        copies = self._teams([part for part in parts if self._is_copy(part)])
        teams = [team for team in teams if team.params]
        _name(teams)
        self._add_doubts(teams, parts)
        return Found(teams, copies, self._sliced, self._routing, self._mirrors)

    # Weights with members along an axis

    def _drop_sliced_lists(self) -> None:
        """A list of layers that each hold all members has no module for each."""
        sliced = {slot.path for slot in self._sliced}
        self._listed = [part for part in self._listed if sliced.isdisjoint(part.weight_paths)]

    def _slices_without_run(self, members: int | None) -> None:
        for node in self._nodes:  # stacked weights that were put into their template
            if (size := stack_in_layer(node)) and node.slots[0] not in self._sliced:
                self._slices_by_shape(size)
        if members is not None:
            self._slices_by_shape(members)
        for slot in self._slots:
            if (tie := slot.tied_to) and tie in self._sliced and tie.shape == slot.shape:
                self._sliced[slot] = self._sliced[tie]

    def _slices_in_run(self, members: int | None) -> None:
        by_path, links = {slot.path: slot for slot in self._slots}, self._usage.links
        axes = [(links[n.path], n.stack) for n in self._nodes if n.stack and n.path in links]
        axes += [(part.link, part.stacks[-1]) for part in self._listed if part.link]
        for followed, stack in axes:
            self._slice_along(followed, stack, by_path)
        for followed in member_axes(self._usage.axes, by_path, members):
            self._slice_along(followed, Stack(followed.size), by_path)

    def _slice_along(self, followed: Followed, stack: Stack, by_path: dict[str, Slot]) -> None:
        dims, interleaved = slices_along(followed, by_path)
        if experts := next((self._sliced[s] for s in dims if s in self._sliced), None):
            if experts.link is None:  # their norms are theirs too, but not their router
                norms = [slot for slot in dims if is_raw(slot, 3) and not dims[slot]]
                self._sliced = dict.fromkeys(norms, experts) | self._sliced
            return
        self._sliced.update({slot: Sliced(stack, dim, followed) for slot, dim in dims.items()})
        self._doubts.update(dict.fromkeys(interleaved, stack.size))

    def _slices_by_shape(self, size: int) -> None:
        """Where the run has shown such members, only for the weights that it did not use."""
        was_seen = any(s.link and s.stack.size == size for s in self._sliced.values())
        was_seen = was_seen or any(part.link and part.size == size for part in self._listed)
        sure = (part for part in self._listed if part.size == size and part.link)
        taken = {path for part in sure for path in part.weight_paths}
        taken.update(self._usage.first_time if was_seen else ())
        open_slots = [s for s in self._slots if not (s.path in taken or s in self._sliced)]
        own, doubts = slices_by_shape([s for s in open_slots if not _is_saved_stack(s, size)], size)
        self._sliced.update(dict.fromkeys(own, Sliced(Stack(size))))
        if own:
            layers = [slot.node for slot in doubts if stack_in_layer(slot.node)]
            self._doubts.update({slot: size for slot in doubts if slot.node not in layers})

    def _require_members(self, members: int) -> None:
        known = {stack.size for part in self._parts() for stack in part.stacks}
        if members not in known:
            known.update((slot.shape or (1,))[0] for slot in self._slots if is_raw(slot, 2))
            sizes = ", ".join(map(str, sorted(known - {1})))
            raise InvalidInputError(
                f"members={members}, but no weight has a first dimension of {members} that could "
                f"list members. {f'These sizes could: {sizes}' if sizes else 'Leave members out'}"
            )

    # Whole weights that only one member's result depends on

    def _find_owners(self) -> None:
        seeds = {id(p.link): p for p in self._parts() if p.link and p.stacks[-1].noun != "experts"}
        if not (seeds or self._usage.joins):
            return
        by_path = {slot.path: slot for slot in self._slots}
        apart = {s.path for node in self._targets for s in node.all_slots()}
        apart |= {
            s.path
            for node in self._nodes
            if self._routing.is_routed(node)
            for s in node.all_slots()
        }
        whole = {p: s for p, s in by_path.items() if not (s.node.stacks or p in apart)}
        for seed in seeds.values():
            if seed.kind != "list" or seed in self._listed:
                self._add_owned(seed, whole)
        for join in sorted(self._usage.joins, key=lambda join: join.axis is None):
            link = self._usage.links.get(join.axis.owner) if join.axis else None
            if link and any(part.link is link for part in self._parts()):
                continue
            # Lists whose results are stacked in another order are taken apart, and put in that.
            free = self._free(whole, [p for p in self._listed if not link or is_kept_apart(p.link)])
            self._add_listed(parts := joined_members(join, self._usage, free, by_path))
            if parts and link:
                self._slice_along(link, parts[0].stacks[-1], by_path)

    def _add_listed(self, parts: list[LiveTeam]) -> None:
        paths = {path for part in parts for path in part.weight_paths}
        self._listed = [part for part in self._listed if paths.isdisjoint(part.weight_paths)]
        self._listed += parts

    def _free(self, slots: dict[str, Slot], listed: list[LiveTeam]) -> dict[str, Slot]:
        taken = {path for part in listed for path in part.weight_paths}
        return {p: slot for p, slot in slots.items() if not (p in taken or slot in self._sliced)}

    def _add_owned(self, seed: LiveTeam, whole: dict[str, Slot]) -> None:
        """Another list may be the same members', also in another order."""
        assert seed.link is not None
        linked = [part for part in self._listed if part.link is seed.link]
        if not (free := self._free(whole, linked)):
            return
        owned, partly = owned_along(seed.link, self._usage, free)
        parts = parts_of(owned, seed.link, self._usage.first_time)
        self._add_listed([replace(part, is_presumed=True) for part in parts])  # the seed decides
        unplaced = [*partly, *(slot for slots in owned for slot in slots if not parts)]
        self._doubts.update(dict.fromkeys(unplaced, seed.link.size))

    # Teams

    def _parts(self) -> Iterator[LiveTeam]:
        """A team for each stack, each list, and each layer with members along an axis."""
        if not (self._sliced or self._listed or any(node.stack for node in self._nodes)):
            return
        listed: dict[Node, list[LiveTeam]] = {}
        for part in self._listed:
            listed.setdefault(part.holders[0], []).append(part)
        for node in self._nodes:
            if node.stack and self._has_own_weights(node.children[0]):
                stacks, link = node.children[0].stacks, self._usage.links.get(node.path)
                weights = [(s.node.path, (in_stacks(s, stacks),)) for s in node.all_slots()]
                yield LiveTeam("stack", stacks, [node], list(weights), link)
            yield from listed.get(node, ())
            by_stack: dict[tuple[Stack, int], LiveTeam] = {}
            for slot in node.slots:
                if sliced := self._sliced.get(slot):
                    stacks, link = (*node.stacks, sliced.stack), sliced.link
                    part = LiveTeam("batched", stacks, [node], [], link)
                    part.is_presumed = link is not None and not is_kept_apart(link)
                    part = by_stack.setdefault((sliced.stack, id(link)), part)
                    part.weights.append((node.path, (sliced.apply(slot),)))
            yield from by_stack.values()

    def _has_own_weights(self, node: Node) -> bool:
        """Whether a template has params or targets that belong to no stack within it."""
        if node.stack:
            return False
        is_own = any(slot.role != "buffer" and slot not in self._sliced for slot in node.slots)
        return is_own or any(map(self._has_own_weights, node.children))

    def _is_copy(self, part: LiveTeam) -> bool:
        around = (part.holders[0], *part.holders[0].ancestors())
        return any(TARGET in n.tags or n in self._targets or _is_view(n) for n in around)

    def _teams(self, parts: list[LiveTeam]) -> list[LiveTeam]:
        return list(map(joined, Joiner(self._usage).join(parts)))

    def _add_doubts(self, teams: list[LiveTeam], parts: list[LiveTeam]) -> None:
        placed = {path for part in parts for path in part.weight_paths}
        placed |= {slot.path for node in self._targets for slot in node.all_slots()}
        for team in teams:
            if team.stacks[-1].size == 1 or team.stacks[-1].noun == "experts":
                continue
            size, network = team.stacks[-1].size, network_of(team.top)
            doubts = {
                s for s, n in self._doubts.items() if n == size and is_within(s.node, network)
            }
            doubts = {slot for slot in doubts if slot.path not in placed or slot in self._sliced}
            params = (slot for slot in slots_beside(team, teams) if slot.role == "param")
            beside = [slot for slot in params if slot.path not in placed]
            team.presumed_shared = [] if self._run else [slot.path for slot in beside]
            doubts.update(doubts_about(team, beside, self._usage))
            for node, is_sure in self._targets.items():  # it may as well be a layer of the members
                if not is_sure and node.parent and is_within(team.top, node.parent):
                    doubts.update(node.all_slots())
            for part in team.parts if len(team.parts) > 1 else ():
                if part.kind == "list" and part.is_presumed and not part.link:
                    if may_be_chain(part):  # whose layers all members would share
                        doubts.update(slot for _, slots in part.params for slot in slots)
                elif part.link and Use.MOVED in part.link.all_uses:  # and so are paired otherwise
                    if any(other.link and other.link is not part.link for other in team.parts):
                        doubts.update(slot for _, slots in part.params for slot in slots)
            paths = {slot.path for slot in doubts}
            team.doubts = [slot.path for slot in self._slots if slot.path in paths] if paths else []

    def take(self, team: Team) -> Found:
        self._sliced = slices_of(team, self._root)
        stacks = [part for part in self._parts() if part.kind == "stack"]
        taken = live_team(team, self._root, self._sliced, stacks, self._is_copy)
        return Found([taken], [], self._sliced, self._routing, self._mirrors)


def _is_view(node: Node) -> bool:
    """Whether an outermost stack has only another's weights, as a detached twin does."""
    ties = [slot.tied_to for slot in node.all_slots()] if node.stack and not node.stacks else []
    return bool(ties) and all(tie and tie.node.stacks for tie in ties)


def _is_saved_stack(slot: Slot, size: int) -> bool:
    """Whether a file's weight has been read as that of so many members already."""
    return slot.node.module is None and any(stack.size == size for stack in slot.node.stacks)


def _name(teams: list[LiveTeam]) -> None:
    """A team goes by its group of agents, or else by the outermost layer that is all its own."""
    groups = {team: "" if is_in_loss(team.top) else group_of(team.holders[-1]) for team in teams}
    for team, group in groups.items():
        if group and list(groups.values()).count(group) == 1:
            team.name = group
        else:
            team.name = _outermost(team).path.removesuffix(".*") or team.stacks[0].noun
    counts, keys = Counter(team.name for team in teams), Counter[str]()
    for team in teams:
        if counts[team.name] > 1:
            team.name = team.path or team.name
        key = key_for(team.path, team.weights[0][0], groups[team])
        keys[key] += 1
        team.key = key if keys[key] == 1 else f"{key or 'team'}_{keys[key]}"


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
