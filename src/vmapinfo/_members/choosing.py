"""Finds the member that an index, a path and a team mean, in a model's tree or a checkpoint's."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

from vmapinfo._base.errors import InvalidInputError, OutOfRangeError
from vmapinfo._base.words import listed
from vmapinfo._compat.tensors import is_lazy
from vmapinfo._members.find.finder import find_teams
from vmapinfo._members.find.joining import are_same_agents
from vmapinfo._members.find.likely import run_on_likely_input
from vmapinfo._members.team import LiveTeam, common_ancestor, is_within, relative_path
from vmapinfo._resolve import resolve
from vmapinfo._resolve.candidates import is_raw
from vmapinfo._resolve.tree import Node, Picks, Slot
from vmapinfo._summary.layer import AGENT_NETWORKS, ALL_MEMBERS, EXPERTS, Stack, join_path
from vmapinfo._summary.paths import follow
from vmapinfo._summary.report import Team
from vmapinfo._trace import Trace

_NUMBERING = "0123456789_."


class Part(NamedTuple):
    """What a member has in one stack or list, or its slices. Most members have only one part."""

    name: str  # the start of its weights' names in the member's state dict; "" for an only part
    node: Node
    picks: Picks
    one_of_sharing: int | None = None  # how many agents share it, if it was picked as one agent's
    others: tuple[Node, ...] = ()  # the other agents' modules in its list
    slices: dict[str, Slot] | None = None  # its weights by name, if it is no module

    def slots(self) -> Iterable[Slot]:
        return self.slices.values() if self.slices else self.node.all_slots()


class Member(NamedTuple):
    """The parts that were chosen, and the weights about which that rests on a presumption."""

    parts: list[Part]
    doubts: list[str]

    def numbers(self) -> list[tuple[int, ...]]:
        """Each part's picks, if they mean one member."""
        parts = self.parts
        names = {(part.name, *(part.slices or ())) for part in parts}
        if any(None in part.picks for part in parts) or len(names) < len(parts):
            raise InvalidInputError(
                "extract returns one member, so give its number; unstack returns them all"
            )
        return [tuple(pick for pick in part.picks if pick is not None) for part in parts]


class Wanted(NamedTuple):
    """The arguments that say which member is meant."""

    at: Any
    path: str | None
    members: int | None
    team: Team | str | None

    def in_tree(self, root: Node, run: Trace | None = None) -> Member:
        return _Chooser(root, self, run).member()

    def in_model(self, model: nn.Module) -> Member:
        """Where only a run can tell which weights are a member's, one is tried."""
        root = resolve(model).root
        try:
            chooser = _Chooser(root, self, None)
        except InvalidInputError:  # ``members`` or ``team`` may be about what only a run shows
            if isinstance(self.team, Team) or not (run := run_on_likely_input(model, root)):
                raise
            return self.in_tree(run.final_tree().root, run)
        if chooser.needs_a_run() and (run := run_on_likely_input(model, root, chooser.sizes())):
            return self.in_tree(run.final_tree().root, run)
        return chooser.member()


class _Chooser:
    """Follows the path, and then takes each index from the teams that are found there."""

    def __init__(self, root: Node, wanted: Wanted, run: Trace | None) -> None:
        self._root, self._wanted = root, wanted
        path = "" if wanted.path is None else wanted.path
        self._node, self._steps = follow(root, path, _first_place)
        self._found = find_teams(root, run, wanted.members, wanted.team)
        if wanted.team is None and (wanted.path is not None or not self._found.teams):
            self._found = find_teams(root, run, wanted.members, None, self._node)
        self._team = None if wanted.team is None else self._found.teams[0]
        self._chosen: list[LiveTeam] = []
        if self._team and wanted.path is None:  # go into the stacks that are around the team's own
            around = [node for node in self._team.top.ancestors() if node.stack][::-1]
            for node in around[: len(self._team.stacks) - 1]:
                self._node, self._steps = follow(root, node.children[0].path, _first_place)

    def sizes(self) -> list[int]:
        return [team.stacks[-1].size for team in self._found.teams if team.size > 1]

    def needs_a_run(self) -> bool:
        if isinstance(self._wanted.team, Team):
            return False
        teams = _teams_in(self._node, self._found.teams + self._found.copies)
        if not (teams or self._node.stacks) or self._doubts(teams):
            return True
        if any(self._near(team.presumed_shared) for team in teams):
            return True
        # Shapes do not show all that has a part for each member, and a name may be wrong.
        is_by_shape = self._wanted.members and any(team.kind != "list" for team in teams)
        return bool(is_by_shape) or any(team.is_presumed for team in teams)

    def member(self) -> Member:
        """With ``"*"`` as the index, each module of a list is a part."""
        index, path = self._indices(), self._wanted.path
        parts = [Part("", self._root, ())]
        for node, name in self._steps:
            if node.stack:
                if name == ALL_MEMBERS and not index:
                    raise InvalidInputError(
                        f"{path!r} lies in nested stacks; give a tuple with an index for each"
                    )
                pick = index.pop(0) if name == ALL_MEMBERS else int(name)
                parts = list(_enter(parts[0], node, node.stack, pick))
        parts = [parts[0]._replace(node=self._node)]
        while index:
            if len(parts) > 1:
                raise InvalidInputError(
                    "the index gives too many numbers for an agent with several parts"
                )
            parts = self._pick(parts[0], index.pop(0), is_last=not index)
        for part in parts:
            _require_one_layer(part)
        return Member(parts, self._doubts(self._chosen))

    def _indices(self) -> list[Any]:
        at, team = self._wanted.at, self._team
        if at == ():
            raise InvalidInputError(
                "the index is empty; give a member's number, or one for each nested stack"
            )
        if isinstance(at, tuple) or not (team and len(team.stacks) > 1):
            return list(at) if isinstance(at, tuple) else [at]
        # A team in nested stacks numbers its members as compare_members does.
        number = _position(team.top, Stack(team.size, team.stacks[0].noun), at)
        return [at] * len(team.stacks) if number is None else [*[*team.indices()][number]]

    def _pick(self, outer: Part, pick: Any, is_last: bool) -> list[Part]:
        """The parts that one index picks. Of nested stacks, it picks from the outermost."""
        top = outer.node
        self._chosen += (teams := self._choose(outer))
        sources: dict[Node | LiveTeam, Stack] = {}
        for part in (part for team in teams for part in team.parts if _lies_in(part, top)):
            # A file may have been read as a stack where the team has members along another axis.
            is_outer = part.kind == "stack" or len(part.stacks) > len(outer.picks) + 1
            if is_outer and (stack := _outermost_stack(part, top)) and stack.stack:
                sources[stack] = stack.stack
            else:
                sources[part] = part.stacks[-1]
        named = next((team.stacks[-1] for team in teams if team.stacks[-1].names), None)
        if named and (number := _position(top, named, pick)) is not None:
            pick = number
        slices = [s for s in sources if isinstance(s, LiveTeam) and s.kind == "batched"]
        others = [source for source in sources if source not in slices]
        parts: list[Part] = []
        for name, source in _by_name(others, top, has_slices=bool(slices)).items():
            own = pick
            if named and len(teams) > 1 and sorted(sources[source].names) == sorted(named.names):
                own = pick if pick == ALL_MEMBERS else named.names[pick]  # in any order
            parts += _enter(outer._replace(name=name), source, sources[source], own)
        if slices and not is_last:
            raise _no_members(outer._replace(picks=(*outer.picks, 0)))
        if slices:
            order = {slot.path: at for at, slot in enumerate(top.all_slots())}
            slots = sorted(
                (s for p in slices for _, (s,) in p.weights), key=lambda s: order[s.path]
            )
            at = _position(top, sources[slices[0]], pick)
            by_name = {relative_path(slot.path, top): slot for slot in slots}
            parts.append(outer._replace(picks=(*outer.picks, at), slices=by_name))
        return parts

    def _choose(self, outer: Part) -> list[LiveTeam]:
        """The teams whose member is meant. Targets count where there is nothing else."""
        top, members = outer.node, self._wanted.members
        teams = _teams_in(top, self._found.teams) or _teams_in(top, self._found.copies)
        if not teams:
            raise _no_members(outer)
        teams = [team for team in teams if team.stacks[-1].noun != EXPERTS] or teams
        teams = [team for team in teams if team.stacks[-1].size == members] or teams
        around = {_outermost_stack(part, top) for team in teams for part in team.parts}
        are_one = len(teams) == 1 or (len(around) == 1 and None not in around)
        sizes = {team.stacks[-1].size for team in teams}
        # The layers of a file's ensemble, or a model's experts, are not known to feed each other.
        are_slices = all(team.kind == "batched" and not team.link for team in teams)
        if are_one or (are_slices and len(sizes) == 1) or are_same_agents(teams):
            return teams
        if are_slices:
            raise InvalidInputError(
                f"{_where(top)} has stacks of {sorted(sizes)} members; "
                "choose with members= or path="
            )
        choices = ", ".join(repr(team.name or team.path) for team in teams)
        raise InvalidInputError(
            f"{_where(top)} has several stacks; choose one with path=, or with team=: {choices}"
        )

    def _doubts(self, teams: list[LiveTeam]) -> list[str]:
        return self._near([path for team in dict.fromkeys(teams) for path in team.doubts])

    def _near(self, paths: list[str]) -> list[str]:
        """Those of these weights that lie where the member is sought."""
        near = {slot.path for slot in self._node.all_slots()} if paths else set()
        return [path for path in paths if path in near]


def _teams_in(top: Node, teams: list[LiveTeam]) -> list[LiveTeam]:
    return [team for team in teams if any(_lies_in(part, top) for part in team.parts)]


def _lies_in(part: LiveTeam, top: Node) -> bool:
    return is_within(part.holders[0], top)


def _outermost_stack(part: LiveTeam, top: Node) -> Node | None:
    """The first stack on the way from a node down to a team's part."""
    way = (part.holders[0], *part.holders[0].ancestors())
    return next((node for node in way[::-1] if node.stack and is_within(node, top)), None)


def _by_name(
    sources: list[Node | LiveTeam], top: Node, has_slices: bool
) -> dict[str, Node | LiveTeam]:
    """The names of a member's parts, which are the same for every member."""
    holders = [source if isinstance(source, Node) else source.holders[0] for source in sources]
    is_bare = any(isinstance(source, LiveTeam) and source.kind == "weights" for source in sources)
    if len(sources) == 1 and not (has_slices or is_bare):
        return {"": sources[0]}
    if not (has_slices or is_bare or not sources):
        top = common_ancestor(holders)
    names = []
    for source, holder in zip(sources, holders, strict=True):
        # A multi-agent net's stack goes by the net's name.
        if holder.name == AGENT_NETWORKS and holder.parent and holder.parent is not top:
            holder = holder.parent
        path = "" if holder is top else relative_path(holder.path, top)
        if isinstance(source, Node) or (path and _is_all_of(source, holder)):
            names.append((path, path))
        else:  # "head" for head_0 and head_1, or else the first member's
            first, *others = source.entry_names
            stem = first.rstrip(_NUMBERING)
            stem = stem if stem and all(n.rstrip(_NUMBERING) == stem for n in others) else first
            names.append((join_path(path, stem), join_path(path, first)))
    counts = Counter(stem for stem, _ in names)
    unique = (stem if counts[stem] == 1 else first for stem, first in names)
    return dict(zip(unique, sources, strict=True))


def _is_all_of(part: LiveTeam, holder: Node) -> bool:
    return len(part.entry_names) == len(holder.children) + len(holder.slots)


def _first_place(node: Node) -> Node:
    return node.first or node


def _where(node: Node) -> str:
    return repr(node.path) if node.path else "the model"


def _no_members(outer: Part) -> InvalidInputError:
    lacks = f"{_where(outer.node)} has no stack of members"
    if first := next((slot for slot in outer.node.all_slots() if is_raw(slot, 3)), None):
        shape = first.shape or (0,)
        return InvalidInputError(
            f"{lacks} that can be told without a run. If the first dimension of {first.path!r}, "
            f"{list(shape)}, lists its members, pass members={shape[0]}."
        )
    if outer.picks:
        return InvalidInputError(f"{lacks}: the index and the path give too many numbers")
    return InvalidInputError(
        f"{lacks}: its layers are ordinary submodules. For a list of members, give its path="
    )


def _require_one_layer(part: Part) -> None:
    if part.node.stack and part.slices is None:
        raise InvalidInputError(
            f"{part.node.path!r} has another stack dimension; give a tuple with an index for each"
        )
    if any(is_lazy(slot.tensor) for slot in part.slots()):
        raise InvalidInputError(
            "the net is lazy, so its members have no weights yet; run it once on an input first"
        )


def _enter(outer: Part, source: Node | LiveTeam, stack: Stack, pick: Any) -> Iterator[Part]:
    """The parts that an index picks from a stack, a list, or a weight for each member."""
    node = source if isinstance(source, Node) else source.holders[0]
    if stack.shared_by == 1 and node.module is None and not node.stack:  # a file's shared list
        pick = 0
    at = _position(node, stack, pick)
    if at is not None and (stack.shared_by or 1) > 1:
        outer = outer._replace(one_of_sharing=stack.shared_by)
    if isinstance(source, Node):
        yield outer._replace(node=node.children[0], picks=(*outer.picks, at))
    elif source.kind == "weights":
        column = source.weights[0][1]
        for slot in column if at is None else [column[at]]:
            yield outer._replace(name="", node=node, slices={outer.name: slot})
    elif at is None:
        yield from (outer._replace(node=_first_place(child)) for child in source.entries)
    else:
        members = list(map(_first_place, source.entries))
        yield outer._replace(node=members.pop(at), others=tuple(members))


def _position(node: Node, stack: Stack, pick: Any) -> int | None:
    """Which stored member an index or a name means, or None for all."""
    if isinstance(pick, str) and pick == ALL_MEMBERS:
        return None
    if isinstance(pick, str) and stack.names:
        if pick not in stack.names:
            names = listed(list(map(repr, stack.names)), 12)
            raise InvalidInputError(f"no member is called {pick!r}. The members are: {names}")
        return stack.names.index(pick)
    if isinstance(pick, bool) or not hasattr(pick, "__index__"):
        raise TypeError(f"the index must be a whole number or a tuple of them, not {pick!r}")
    count, number = stack.shared_by or stack.size, operator.index(pick)
    if not -count <= number < count:
        raise OutOfRangeError(
            f"index {number} is out of range: {_where(node)} has {count} {stack.noun}, "
            f"so use 0 to {count - 1}"
        )
    return number % (count if stack.size > 1 else 1)
