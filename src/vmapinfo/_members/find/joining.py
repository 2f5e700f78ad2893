"""Tells which stacks, lists and batched layers are parts of the same members."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from torch import nn

from vmapinfo._compat.tensordicts import is_loss
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve.candidates import is_list
from vmapinfo._resolve.describe import key_text, tensordict_keys
from vmapinfo._resolve.models import Models
from vmapinfo._resolve.names import says_critic, says_target
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.report import Flow

_ACTOR = re.compile(r"actor|policy", re.IGNORECASE)
_TRUNKS = re.compile(r"gru|lstm|rnn|cnn|conv|enc|trunk|torso|backbone", re.IGNORECASE)
_HEADS = re.compile(r"mlp|head|dec|gru|lstm|rnn", re.IGNORECASE)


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


class Joiner:
    """Parts that feed each other are one team, unless one is an actor and the other its critic."""

    def __init__(self, flow: Flow | None) -> None:
        self._flow = flow
        self._downstream: dict[Node, set[int]] = {}

    def join(self, parts: list[LiveTeam]) -> list[list[LiveTeam]]:
        teams: list[list[LiveTeam]] = []
        for part in parts:
            joined = [part]
            for team in teams[::-1]:
                if _sizes(team[0]) == _sizes(part) and self._belong_together(team, joined):
                    joined = team + joined
                    teams.remove(team)
            teams.append(joined)
        return sorted(teams, key=lambda team: parts.index(team[0]))

    def _belong_together(self, earlier: list[LiveTeam], later: list[LiveTeam]) -> bool:
        if not any(self._feeds(part, later[-1]) for part in reversed(earlier)):
            return False
        forks = (_Fork.of(a.holders[0], b.holders[0]) for a in earlier for b in later)
        return not any(map(_have_two_jobs, forks))

    def _feeds(self, earlier: LiveTeam, later: LiveTeam) -> bool:
        fork = above, left, right = _Fork.of(earlier.holders[0], later.holders[0])
        if "experts" in (earlier.stacks[-1].noun, later.stacks[-1].noun):
            is_one_layer = max(len(left), len(right)) <= 1 and not is_list(above)
            return is_one_layer and earlier.stacks == later.stacks
        if earlier.link is not None and earlier.link is later.link:
            return True
        if not (left and right):
            return earlier.kind == later.kind == "batched" and not (earlier.link and later.link)
        if _keys(left)[1] and _keys(right)[0]:
            return bool(_keys_passed(fork))
        if self._flow and self._reached(earlier.holders[0]) and self._inside(later.holders[0]):
            pair = earlier.holders[0], later.holders[0]
            return any(self._reached(a) & self._inside(b) for a, b in (pair, pair[::-1]))
        if are_separate_models(earlier.holders[0], later.holders[0]):
            return False
        # In a file, a layer whose weights all begin with the members' axis reads as a stack.
        kinds = {earlier.kind, later.kind}
        if kinds == {"batched"} or (kinds == {"batched", "stack"} and above.module is None):
            return True
        is_one_model = isinstance(above.module, nn.Sequential) or any(_keys([above]))
        return is_one_model or _widths_fit(earlier, later)

    def _inside(self, node: Node) -> set[int]:
        vertices = enumerate(self._flow.vertices if self._flow else ())
        return {at for at, v in vertices if f"{v.path}.".startswith(f"{node.path}.")}

    def _reached(self, node: Node) -> set[int]:
        """The vertices of the flow that lie in a node, or that its results go on to."""
        if node not in self._downstream:
            reached = self._downstream[node] = self._inside(node)
            for edge in sorted(self._flow.edges if self._flow else (), key=lambda e: e.target):
                if edge.source in reached and edge.source < edge.target:
                    reached.add(edge.target)
        return self._downstream[node]


def _sizes(part: LiveTeam) -> list[tuple[int, int | None]]:
    return [(stack.size, stack.shared_by) for stack in part.stacks]


def _have_two_jobs(fork: _Fork) -> bool:
    if not (fork.left and fork.right):
        return False
    first, second = fork.left[0].name, fork.right[0].name
    if is_loss(fork.above.module) or says_target(first) != says_target(second):
        return True
    if any(_ACTOR.search(a) and says_critic(b) for a, b in ((first, second), (second, first))):
        return True
    groups = {group_of(fork.left[-1]), group_of(fork.right[-1])} - {""}
    return len(groups) > 1 or "action" in _keys_passed(fork)


def logged_groups(parts: list[LiveTeam]) -> list[list[LiveTeam]]:
    """The parts of one team that share their keys in logs, as in every release."""
    groups: list[list[LiveTeam]] = []
    for part in parts:
        if group := next((g for g in reversed(groups) if _share_keys(g[-1], part)), None):
            group.append(part)
        else:
            groups.append([part])
    return groups


def _share_keys(earlier: LiveTeam, later: LiveTeam) -> bool:
    if earlier.kind != later.kind or later.kind == "list":
        return False
    above, left, right = _Fork.of(earlier.holders[-1], later.holders[0])
    if later.kind == "batched" or not (left and right) or (_keys(left)[1] and _keys(right)[0]):
        return True
    is_head = _TRUNKS.search(left[0].name) and _HEADS.search(right[0].name)
    return bool(is_head) or isinstance(above.module, nn.Sequential) or any(_keys([above]))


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
