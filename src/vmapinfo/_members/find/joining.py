"""Tells which stacks, lists and batched layers are parts of the same members."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from torch import nn

from vmapinfo._compat.tensordicts import is_loss
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve.candidates import is_list
from vmapinfo._resolve.describe import key_text, tensordict_keys
from vmapinfo._resolve.models import Models
from vmapinfo._resolve.names import says_critic
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.layer import AGENT_NETWORKS
from vmapinfo._trace.usage import Usage

_ACTOR = re.compile(r"actor|policy", re.IGNORECASE)


class _Fork(NamedTuple):
    """The lowest node at or above two others, and the ways from it down to each."""

    above: Node
    left: list[Node]
    right: list[Node]

    @classmethod
    def of(cls, first: Node, second: Node) -> _Fork:
        ways = [[node, *node.ancestors()][::-1] for node in (first, second)]
        shared = sum(a is b for a, b in zip(*ways, strict=False))
        return cls(ways[0][shared - 1], ways[0][shared:], ways[1][shared:])


class _Growing(NamedTuple):
    parts: list[LiveTeam]
    jobs: dict[Node | None, Node]  # one holder stands for all that have the same job


class Joiner:
    """Parts that feed each other are one team, unless one is an actor and the other its critic."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._fed: dict[LiveTeam, set[str]] = {}

    def join(self, parts: list[LiveTeam]) -> list[list[LiveTeam]]:
        if len(parts) < 2:
            return [parts] if parts else []
        teams: list[_Growing] = []
        for part in parts:
            grown = _Growing([part], {_job_of(part.holders[0]): part.holders[0]})
            for at, team in reversed(list(enumerate(teams))):
                if _sizes(team.parts[0]) == _sizes(part) and self._belong_together(team, grown):
                    team.parts.extend(grown.parts)
                    team.jobs.update(grown.jobs)
                    grown = teams.pop(at)
            teams.append(grown)
        order = {part: at for at, part in enumerate(parts)}
        return sorted((team.parts for team in teams), key=lambda team: order[team[0]])

    def _belong_together(self, earlier: _Growing, later: _Growing) -> bool:
        if not any(self._feeds(part, later.parts[-1]) for part in reversed(earlier.parts)):
            return False
        forks = (_Fork.of(a, b) for a in earlier.jobs.values() for b in later.jobs.values())
        return not any(map(_have_two_jobs, forks))

    def _feeds(self, earlier: LiveTeam, later: LiveTeam) -> bool:
        fork = above, left, right = _Fork.of(earlier.holders[0], later.holders[0])
        if "experts" in (earlier.stacks[-1].noun, later.stacks[-1].noun):
            is_one_layer = max(len(left), len(right)) <= 1 and not is_list(above)
            return is_one_layer and earlier.stacks == later.stacks
        if earlier.link is not None and earlier.link is later.link:
            return True
        if earlier.join is not None and earlier.join is later.join:
            return True
        pair = earlier, later
        if not ((left and right) or (earlier.link and later.link)):
            return earlier.kind == later.kind == "batched"
        if _keys(left)[1] and _keys(right)[0]:
            return bool(_keys_passed(fork))
        if not any(part.weight_paths.isdisjoint(self._usage.first_time) for part in pair):
            return any(
                not self._fed_by(a).isdisjoint(b.weight_paths) for a, b in (pair, pair[::-1])
            )
        if are_separate_models(earlier.holders[0], later.holders[0]):
            return False
        # In a file, a layer whose weights all begin with the members' axis reads as a stack.
        kinds = {earlier.kind, later.kind}
        if kinds == {"batched"} or (kinds == {"batched", "stack"} and above.module is None):
            return True
        is_one_model = isinstance(above.module, nn.Sequential) or any(_keys([above]))
        return is_one_model or _widths_fit(earlier, later)

    def _fed_by(self, part: LiveTeam) -> set[str]:
        if part not in self._fed:
            self._fed[part] = self._usage.lineage.fed_by(part.weight_paths)
        return self._fed[part]


def _in_order_of(names: tuple[str, ...], part: LiveTeam) -> LiveTeam:
    """Where no run has paired the entries of two dicts, their keys do."""
    own = part.stacks[-1].names
    if part.link or part.kind != "list" or own == names or sorted(own) != sorted(names):
        return part
    entries = [part.entries[own.index(name)] for name in names]
    ordered = LiveTeam.of_modules(entries, replace(part.stacks[-1], names=names), None)
    return replace(ordered, is_presumed=part.is_presumed)


def joined(parts: list[LiveTeam]) -> LiveTeam:
    """The one team that these parts make."""
    # The attributes that hold some of a stack's or a list's parts do not name its members.
    naming = (p for p in parts if p.stacks[-1].names and (len(parts) == 1 or is_list(p.holders[0])))
    names = next((part.stacks[-1].names for part in naming), ())
    parts = [_in_order_of(names, part) for part in parts]
    weights = [weight for part in parts for weight in part.weights]
    own = {slots[0].path for _, slots in weights}
    # A weight that is tied within a member counts once.
    weights = [
        (p, slots) for p, slots in weights if not (tie := slots[0].tied_to) or tie.path not in own
    ]
    is_one_kind = len(parts) == 1 or all(part.kind == "batched" for part in parts)
    stacks = max((part.stacks for part in parts), key=lambda stacks: stacks[-1].noun != "members")
    return LiveTeam(
        parts[0].kind if is_one_kind else "stack",
        (*stacks[:-1], replace(stacks[-1], names=names)),
        list(dict.fromkeys(node for part in parts for node in part.holders)),
        weights,
        next((part.link for part in parts if part.link), None),
        parts[0].entries if len(parts) == 1 else (),
        all(part.is_presumed for part in parts),
        parts=parts,
    )


def _sizes(part: LiveTeam) -> list[tuple[int, int | None]]:
    return [(stack.size, stack.shared_by) for stack in part.stacks]


def _job_of(holder: Node) -> Node | None:
    """The nearest layer that says what a part is for, by its name, its keys or its loss."""
    for node in (holder, *holder.ancestors()):
        is_named = _ACTOR.search(node.name) or says_critic(node.name)
        if is_named or any(_keys([node])) or (node.parent and is_loss(node.parent.module)):
            return node
    return None


def _have_two_jobs(fork: _Fork) -> bool:
    if not (fork.left and fork.right):
        return False
    first, second = fork.left[0].name, fork.right[0].name
    if is_loss(fork.above.module):
        return True
    if any(_ACTOR.search(a) and says_critic(b) for a, b in ((first, second), (second, first))):
        return True
    groups = {group_of(fork.left[-1]), group_of(fork.right[-1])} - {""}
    return len(groups) > 1 or "action" in _keys_passed(fork)


def are_same_agents(teams: list[LiveTeam]) -> bool:
    """Whether one agent has a part in each of these teams, such as its actor and its critic."""
    stacks = [(team.stacks[-1], team) for team in teams]
    # A shared list in a file does not say how many agents share it.
    known = (
        s for s, team in stacks if s.size > 1 or team.kind != "list" or team.top.module is not None
    )
    shapes = {tuple((s.name, s.shape) for _, (s, *_) in team.weights) for team in teams}
    return (
        all(s.noun == "agents" or team.holders[0].name == AGENT_NETWORKS for s, team in stacks)
        and len({stack.shared_by or stack.size for stack in known}) <= 1
        and not any(are_separate_models(a.top, b.top) for a, b in combinations(teams, 2))
        and len(shapes) > 1  # alike nets that do not feed each other are two groups of agents
    )


def are_separate_models(first: Node, second: Node) -> bool:
    """Whether two layers are the entries of a dict or of a loss, or serve different groups."""
    above, left, right = _Fork.of(first, second)
    if isinstance(above.module, (nn.ModuleDict, Models)) or is_loss(above.module):
        return True
    # A file shows a loss only by the names of its networks.
    if any(node.module is None and node.name.endswith("_network") for node in (*left, *right)):
        return True
    return len({group_of(first), group_of(second)} - {""}) > 1


def _widths_fit(earlier: LiveTeam, later: LiveTeam) -> bool:
    """Whether the last matrix of one gives what the first of the other takes, and no twin."""
    gives, takes = (
        [shape for _, parts in part.params if len(shape := parts[0].shape or ()) > 1]
        for part in (earlier, later)
    )
    return bool(gives and takes) and gives != takes and takes[0][1] == gives[-1][0]


def _keys(way: Iterable[Node]) -> tuple[set[object], set[object]]:
    """What the first TensorDict module among these reads and writes."""
    for node in way:
        if node.module is not None and any(keys := tensordict_keys(node.module)):
            return set(keys[0]), set(keys[1])
    return set(), set()


def _keys_passed(fork: _Fork) -> set[str]:
    """The last names of the keys that one module reads of another's, also by way of others."""
    written, read = _keys(fork.left)[1], _keys(fork.right)[0]
    if written and read:
        siblings = fork.above.children
        for between in siblings[siblings.index(fork.left[0]) + 1 : siblings.index(fork.right[0])]:
            reads, writes = _keys([between])
            if written & reads:
                written |= writes
    return {key_text(key).rpartition(".")[2] for key in written & read}


def group_of(node: Node) -> str:
    """The "red" of ("red", "action"), if the nearest TensorDict module writes to one group."""
    written = _keys((node, *node.ancestors()))[1]
    nested = [key[1:] if key[0] == "next" else key for key in written if isinstance(key, tuple)]
    groups = {str(key[0]) for key in nested if len(key) > 1}
    return groups.pop() if len(groups) == 1 else ""


def is_in_loss(node: Node) -> bool:
    return any(is_loss(above.module) for above in node.ancestors())
