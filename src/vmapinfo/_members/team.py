"""A team with its live weights: what the finder returns, and all that members are reached by."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from math import prod
from typing import Literal

from vmapinfo._base.words import listed
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import ALL_MEMBERS, Note, Stack, join_path
from vmapinfo._summary.paths import member_key
from vmapinfo._summary.report import Team, TeamWeight
from vmapinfo._trace.axes import Followed

Kind = Literal["stack", "batched", "list"]
Parts = tuple[Slot, ...]  # one weight of all members: one stacked slot, or a slot for each

_LIST_NOUNS = {
    "agents": "agent|(?<![a-z])actors|policies",
    "critics": "critics",
    "members": "members|ensemble",
}


@dataclass(eq=False)
class LiveTeam:
    """A ``Team`` with its live weights. A member may span several stacks, lists and layers."""

    kind: Kind  # "stack" also where the holders are of several kinds
    stacks: tuple[Stack, ...]
    holders: list[Node]  # its stacks, its lists, and the layers of its batched weights
    weights: list[tuple[str, Parts]]  # each with its layer's path; read them with ``by_member``
    link: Followed | None = None
    doubts: list[str] = field(default_factory=list)  # weights that may or may not be the members'
    name: str = ""
    parts: list[LiveTeam] = field(default_factory=list)  # that it was joined from

    @property
    def top(self) -> Node:
        """The lowest node that holds all of its weights."""
        return common_ancestor(self.holders)

    @property
    def path(self) -> str:
        return self.top.path

    @property
    def size(self) -> int:
        return prod(stack.size for stack in self.stacks)

    @property
    def params(self) -> list[tuple[str, Parts]]:
        return [(path, parts) for path, parts in self.weights if parts[0].role == "param"]

    @property
    def weight_paths(self) -> set[str]:
        return {slot.path for _, parts in self.weights for slot in parts}

    def indices(self) -> Iterator[tuple[int, ...]]:
        return product(*(range(stack.size) for stack in self.stacks))

    def keys(self) -> tuple[str, ...]:
        """What each member is called in logs."""
        path, stacks = self.path, self.stacks
        if self.kind == "list" and (noun := noun_in(self.top.name)):  # each agent's critic, say
            stacks = (replace(stacks[0], noun=noun),)
        return tuple(member_key(path, stacks, index) for index in self.indices())

    def frozen(self) -> Team:
        params = [parts for _, parts in self.params]
        return Team(
            self.name,
            self.path,
            self.stacks,
            sum(parts[0].count // (prod(parts[0].stored) or 1) for parts in params),
            sum(slot.count for parts in params for slot in parts),
            tuple(self._frozen_weights()),
            tuple(self.doubts),
        )

    def _frozen_weights(self) -> Iterator[TeamWeight]:
        named = {}  # by the path of each list: its modules' names, unless they are their numbers
        for node in self.holders:
            names = tuple(entry.name for entry in node.entries)
            if not node.stack and names != tuple(map(str, range(len(names)))):
                named[node.path] = names
        for path, (slot, *others) in self.weights:
            entries = named.get(holder_of(path), ()) if others else ()
            yield TeamWeight(join_path(path, slot.name), slot.member_dim, slot.role, entries)

    def doubt(self) -> Note | None:
        if not self.doubts:
            return None
        message = (
            f"shapes do not tell whether each of these {self.stacks[-1].noun} has its own part of "
            f"{listed(self.doubts, 3)}, so a member's size is presumed. An input that uses them "
            "settles it."
        )
        return Note("ambiguous-stack", self.path, message)


def noun_in(name: str) -> str | None:
    """What a list's name says that its modules are."""
    return next((n for n, words in _LIST_NOUNS.items() if re.search(words, name.lower())), None)


def holder_of(path: str) -> str:
    """The innermost stack or list in a path."""
    return f".{path}.".rpartition(f".{ALL_MEMBERS}.")[0][1:]


def common_ancestor(nodes: Sequence[Node]) -> Node:
    """The lowest node at or above all of these."""
    above = set.intersection(*({node, *node.ancestors()} for node in nodes))
    return max(above, key=lambda node: node.depth)
