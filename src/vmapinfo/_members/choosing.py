"""Finds the member that an index, a path and a team mean, in a model's tree or a checkpoint's."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from itertools import combinations, product
from typing import Any, NamedTuple

from torch import nn

from vmapinfo._base.errors import InvalidInputError, OutOfRangeError
from vmapinfo._compat.tensors import is_lazy
from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._members.find.finder import find_teams
from vmapinfo._members.find.joining import are_separate_models
from vmapinfo._members.team import LiveTeam, common_ancestor
from vmapinfo._resolve import resolve
from vmapinfo._resolve.candidates import is_raw, slots_by_name
from vmapinfo._resolve.names import is_target, says_target
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import AGENT_NETWORKS, ALL_MEMBERS, Stack, join_path
from vmapinfo._summary.paths import follow
from vmapinfo._summary.report import Team
from vmapinfo._trace import Trace, trace
from vmapinfo._trace.inputs import Inputs

Picks = tuple[int | None, ...]  # a number for each enclosing stack; None where all are meant


class Part(NamedTuple):
    """What a member has in one stack or list, or its slices. Most members have only one part."""

    name: str  # the start of its weights' names in the member's state dict; "" for an only part
    node: Node
    picks: Picks
    one_of_sharing: int | None = None  # how many agents share it, if it was picked as one agent's
    others: tuple[Node, ...] = ()  # the other agents' modules in its list
    slices: dict[str, Slot] | None = None  # its weights, if it lies along an axis of each

    def slots(self) -> Iterable[Slot]:
        return self.slices.values() if self.slices else self.node.all_slots()


class Member(NamedTuple):
    """The parts that were chosen, and the weights about which that rests on a presumption."""

    parts: list[Part]
    doubts: list[str]

    def numbers(self) -> list[tuple[int, ...]]:
        """Each part's picks, if they mean one member."""
        parts = self.parts
        if any(None in part.picks for part in parts) or len({p.name for p in parts}) < len(parts):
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
        chooser = _Chooser(root, self, None)
        if chooser.needs_a_run() and (run := _run_on_likely_input(model, root)):
            return self.in_tree(run.final_tree().root, run)
        return chooser.member()


class _Chooser:
    def __init__(self, root: Node, wanted: Wanted, run: Trace | None) -> None:
        self._root, self._wanted = root, wanted
        path = "" if wanted.path is None else wanted.path
        self._node, self._steps = follow(root, path, _first_place)
        asked_for = None if wanted.path is None else self._node
        self._found = find_teams(root, run, wanted.members, wanted.team, asked_for)
        self._team = None if wanted.team is None else self._found.teams[0]
        # The teams whose members have slices besides their modules.
        self._mixed = [t for t in self._found.teams if 0 < len(_slices_of(t)) < len(t.weights)]
        if self._team and wanted.path is None:  # go into the stacks that are around the team's own
            around = [node for node in self._team.top.ancestors() if node.stack][::-1]
            for node in around[: len(self._team.stacks) - 1]:
                self._node, self._steps = follow(root, node.children[0].path, _first_place)

    def needs_a_run(self) -> bool:
        wanted, slots = self._wanted, list(self._node.all_slots())
        if isinstance(wanted.team, Team):
            return False
        paths = {slot.path for slot in slots}
        if any(paths.intersection(team.doubts) for team in self._found.teams):
            return True
        if any(slot in self._found.sliced for slot in slots):
            return bool(wanted.members)  # shapes do not show all that has a part for each
        has_members = self._groups_in(self._node) and not wanted.members
        return not has_members and any(is_raw(slot, 3) for slot in slots)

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
        return Member(parts, self._doubts(parts))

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
        groups = self._groups_in(outer.node)
        slices = self._slices(outer, pick, bool(groups)) if is_last else []
        if slices and not (self._team or self._mixed):
            return slices
        named = self._by_name(groups, outer, has_slices=bool(slices))
        entered = (
            _enter(outer._replace(name=name), node, groups[node], pick)
            for name, node in named.items()
        )
        return [*(part for parts in entered for part in parts), *slices]

    def _groups_in(self, node: Node) -> dict[Node, Stack]:
        """The outermost stacks and lists of members. Copies count where there is nothing else."""
        groups = dict(self._outermost(node))
        if team := self._team:
            whole = (slots[0].node for _, slots in team.weights if slots[0].member_dim is None)
            around = {above for layer in whole for above in layer.ancestors()}
            return {node: stack for node, stack in groups.items() if node in around}
        return {n: stack for n, stack in groups.items() if n not in self._found.copies} or groups

    def _outermost(self, node: Node) -> Iterator[tuple[Node, Stack]]:
        if stack := node.stack or self._found.lists.get(node):
            yield node, stack
        for child in node.children:
            if not stack or (node.picked and child not in node.picked):
                yield from self._outermost(child)

    def _slices(self, outer: Part, pick: Any, has_groups: bool) -> list[Part]:
        """The part that lies along the axes of the weights below a node, if that is meant."""
        node, members = outer.node, self._wanted.members
        if self._team:
            slots = _slices_of(self._team)
        elif has_groups and members is None:
            slots = [slot for team in self._mixed for slot in _slices_of(team)]
        else:
            slots = [sliced.apply(slot) for slot, sliced in self._found.sliced.items()]
        order = {slot.path: at for at, slot in enumerate(node.all_slots())}
        slots = [s for s in slots if s.path in order and len(s.axes) == len(outer.picks) + 1]
        slots = [slot for slot in slots if members in (None, slot.node.stacks[-1].size)]
        if not self._team:
            targets = {slot.path for layer in _targets_below(node) for slot in layer.all_slots()}
            slots = [slot for slot in slots if slot.path not in targets] or slots
        sizes = sorted({slot.node.stacks[-1].size for slot in slots})
        if len(sizes) > 1:
            raise InvalidInputError(
                f"{_where(node)} has stacks of {sizes} members; choose with members= or path="
            )
        if not slots:
            return []
        slots.sort(key=lambda slot: order[slot.path])
        named = {_relative(slot.path, node): slot for slot in slots}
        at = _position(node, slots[0].node.stacks[-1], pick)
        return [outer._replace(picks=(*outer.picks, at), slices=named)]

    def _by_name(self, groups: dict[Node, Stack], outer: Part, has_slices: bool) -> dict[str, Node]:
        """The stacks and lists that one index picks from, by the names of their parts."""
        nodes = list(groups)
        if has_slices or (len(nodes) > 1 and self._have_the_same_agents(groups)):
            top = outer.node if has_slices else common_ancestor(nodes)
            # A multi-agent net's stack goes by the net's name.
            owners = [
                n.parent if n.name == AGENT_NETWORKS and n.parent is not top else n for n in nodes
            ]
            return {_relative((o or n).path, top): n for o, n in zip(owners, nodes, strict=True)}
        if len(chosen := [node for node in nodes if node.stack] or nodes) == 1:
            return {"": chosen[0]}
        if not groups:
            raise _no_members(outer)
        teams = [t for t in self._found.teams if outer.node in (t.top, *t.top.ancestors())]
        choices = ", ".join(repr(team.name) for team in teams)
        paths = ", ".join(repr(node.path) for node in nodes)
        cure = f"path=, or with team=: {choices}" if len(teams) > 1 else f"path=: {paths}"
        raise InvalidInputError(f"{_where(outer.node)} has several stacks; choose one with {cure}")

    def _have_the_same_agents(self, groups: dict[Node, Stack]) -> bool:
        """An agent may have a part in several teams, such as its actor and its critic."""
        if any(groups.keys() <= set(team.holders) for team in self._found.teams):
            return True
        # A shared list in a file does not say how many agents share it.
        known = (
            s for node, s in groups.items() if node.module is not None or node.stack or s.size > 1
        )
        shapes = {tuple((s.name, s.shape) for s in node.all_slots()) for node in groups}
        return (
            all(stack.noun == "agents" or n.name == AGENT_NETWORKS for n, stack in groups.items())
            and len({stack.shared_by or stack.size for stack in known}) <= 1
            and not any(are_separate_models(*pair) for pair in combinations(groups, 2))
            and len(shapes) > 1  # alike nets that do not feed each other are two groups of agents
        )

    def _doubts(self, parts: list[Part]) -> list[str]:
        chosen = {slot.path for part in parts for slot in part.slots()}
        near = {slot.path for slot in self._node.all_slots()}
        teams = (team for team in self._found.teams if not chosen.isdisjoint(team.weight_paths))
        return [path for team in teams for path in team.doubts if path in near]


def _first_place(node: Node) -> Node:
    return node.first or node


def _where(node: Node) -> str:
    return repr(node.path) if node.path else "the model"


def _relative(path: str, node: Node) -> str:
    return path.removeprefix(join_path(node.path, "") if node.path else "")


def _slices_of(team: LiveTeam) -> list[Slot]:
    return [slots[0] for _, slots in team.weights if slots[0].member_dim is not None]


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


def _enter(outer: Part, node: Node, stack: Stack, pick: Any) -> Iterator[Part]:
    if stack.shared_by == 1 and node.module is None and not node.stack:  # a file's shared list
        pick = 0
    at = _position(node, stack, pick)
    if at is not None and (stack.shared_by or 1) > 1:
        outer = outer._replace(one_of_sharing=stack.shared_by)
    if node.stack:
        yield outer._replace(node=node.children[0], picks=(*outer.picks, at))
    elif at is None:
        yield from (outer._replace(node=_first_place(child)) for child in node.entries)
    else:
        members = list(map(_first_place, node.entries))
        yield outer._replace(node=members.pop(at), others=tuple(members))


def _position(node: Node, stack: Stack, pick: Any) -> int | None:
    """Which stored member an index means, or None for all."""
    if isinstance(pick, str) and pick == ALL_MEMBERS:
        return None
    if isinstance(pick, bool) or not hasattr(pick, "__index__"):
        raise TypeError(f"the index must be a whole number or a tuple of them, not {pick!r}")
    count, number = stack.shared_by or stack.size, operator.index(pick)
    if not -count <= number < count:
        raise OutOfRangeError(
            f"index {number} is out of range: {_where(node)} has {count} {stack.noun}, "
            f"so use 0 to {count - 1}"
        )
    return number % (count if stack.size > 1 else 1)


def _targets_below(node: Node) -> Iterator[Node]:
    """The layers that are named as targets, and are alike to another layer beside them."""
    for parent in node.walk():
        if any(says_target(child.name) for child in parent.children):
            shapes = {
                child: {name: slot.shape or () for name, slot in slots_by_name(child).items()}
                for child in parent.children
            }
            online = [own for child, own in shapes.items() if not says_target(child.name)]
            yield from (c for c, own in shapes.items() if is_target(c.name, own, online))


def _run_on_likely_input(model: nn.Module, root: Node) -> Trace | None:
    """A run on what the model's first matrices would take, if the model takes that."""
    matrices = [slot for slot in root.all_slots() if len(slot.shape or ()) > 1]
    shapes = [(*slot.stored, *(slot.shape or ())) for slot in matrices]
    stacked = next((shape for shape in shapes if len(shape) > 2), shapes[0])
    widths = dict.fromkeys(reversed((*stacked, *shapes[0])))
    count, rows = stacked[0], stacked[0] + 1  # so that the batch cannot pass for the members
    batches = (rows,), (count, rows), (rows, count)  # more dimensions may fit by accident
    with sandbox():
        for batch, width in product(batches, widths):
            try:
                run = trace(model, Inputs(sizes=((*batch, width),), dtypes=(None,)))
            except InvalidInputError:  # it reads several keys
                break
            if not run.failure:
                return run
    return None
