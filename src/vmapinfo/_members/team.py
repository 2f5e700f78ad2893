"""A team with its live weights: what the finder returns, and all that members are reached by."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
from math import prod
from typing import Literal

import torch

from vmapinfo._base.words import listed
from vmapinfo._resolve.candidates import is_unshared, slots_by_name
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import ALL_MEMBERS, Note, Stack, join_path
from vmapinfo._summary.member_names import member_keys
from vmapinfo._summary.report import Team, TeamWeight
from vmapinfo._trace.axes import Followed
from vmapinfo._trace.usage import Join

# Each member has: a slice of a store, a slice along an axis of some weights, a module, or a weight.
Kind = Literal["stack", "batched", "list", "weights"]
Parts = tuple[Slot, ...]  # one weight of all members: one stacked slot, or a slot for each


@dataclass(eq=False, repr=False)
class LiveTeam:
    """A ``Team`` with its live weights. It is joined from ``parts``, which have one holder each."""

    kind: Kind  # "stack" also where the parts are of several kinds
    stacks: tuple[Stack, ...]
    holders: list[Node]  # its stacks, and the layers that hold its lists and its other weights
    weights: list[tuple[str, Parts]]  # each with its layer's path; read them with ``by_member``
    link: Followed | None = None
    entries: Sequence[Node] = ()  # of a list: each member's module
    is_presumed: bool = False
    join: Join | None = None  # at which a run has shown it, and maybe other parts
    doubts: list[str] = field(default_factory=list)  # weights that may or may not be the members'
    presumed_shared: list[str] = field(default_factory=list)  # beside it, where there was no run
    name: str = ""
    key: str = ""
    parts: list[LiveTeam] = field(default_factory=list)

    @classmethod
    def of_modules(cls, entries: Sequence[Node], stack: Stack, link: Followed | None) -> LiveTeam:
        """A member that lacks a weight of the others has a zero in its place, which counts 0."""
        holder = common_ancestor([entry.parent or entry for entry in entries])
        members, weights = list(map(slots_by_name, entries)), []
        for name, slot in {n: s for own in members for n, s in own.items()}.items():
            column = tuple(
                own.get(name) or Slot(entry, name, torch.zeros(1, device="cpu"), slot.role, ())
                for entry, own in zip(entries, members, strict=True)
            )
            layer = name.removesuffix(slot.name).removesuffix(".")
            if is_unshared(column):
                weights.append((".".join(filter(None, (holder.path, ALL_MEMBERS, layer))), column))
        return cls("list", (stack,), [holder], weights, link, entries)

    @classmethod
    def of_weights(cls, column: Parts, stack: Stack, link: Followed | None) -> LiveTeam:
        holder = common_ancestor([slot.node for slot in column])
        return cls("weights", (stack,), [holder], [(holder.path, column)], link)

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

    @property
    def is_alike(self) -> bool:
        """Whether the weights of all members have the same shapes."""
        return all(slot.shape == parts[0].shape for _, parts in self.weights for slot in parts[1:])

    @property
    def entry_names(self) -> tuple[str, ...]:
        """Of a list or of weights: the way from the holder to each member's own."""
        own = self.entries if self.kind == "list" else self.weights[0][1]
        return tuple(relative_path(each.path, self.holders[0]) for each in own)

    def indices(self) -> Iterator[tuple[int, ...]]:
        return product(*(range(stack.size) for stack in self.stacks))

    def keys(self) -> tuple[str, ...]:
        """What each member is called in logs."""
        return member_keys(self.key, self.stacks)

    def frozen(self) -> Team:
        params = [parts for _, parts in self.params]
        stacked = sum(p[0].count // (prod(p[0].stored) or 1) for p in params if len(p) == 1)
        columns = zip(*(parts for parts in params if len(parts) > 1), strict=True)
        sizes = tuple(stacked + sum(slot.count for slot in own) for own in columns) or (stacked,)
        is_even = len(set(sizes)) == 1
        kept = self.weight_paths
        return Team(
            self.name,
            self.path,
            self.stacks,
            sizes[0] if is_even else None,
            sum(slot.count for parts in params for slot in parts),
            tuple(weight for part in self.parts for weight in part._frozen_weights(kept)),
            tuple(self.doubts),
            self.is_presumed,
            () if is_even else sizes,
            self.key,
        )

    def _frozen_weights(self, kept: set[str]) -> Iterator[TeamWeight]:
        names = self.entry_names if self.kind in ("list", "weights") else ()
        entries = () if names == tuple(map(str, range(len(names)))) else names
        for layer, (slot, *_) in self.weights:
            name = ALL_MEMBERS if self.kind == "weights" else slot.name.rpartition(".")[2]
            if slot.path in kept:
                path = join_path(layer, name if names else slot.name)
                yield TeamWeight(path, slot.member_dim, slot.role, entries)

    def doubt(self) -> Note | None:
        if not self.doubts:
            return None
        message = (
            f"shapes do not tell whether each of these {self.stacks[-1].noun} has its own part of "
            f"{listed(self.doubts, 3)}, so a member's size is presumed. An input that uses them "
            "settles it."
        )
        return Note("ambiguous-stack", self.path, message)


def common_ancestor(nodes: Sequence[Node]) -> Node:
    """The lowest node at or above all of these."""
    above = set.intersection(*({node, *node.ancestors()} for node in dict.fromkeys(nodes)))
    return max(above, key=lambda node: node.depth)


def is_within(node: Node, top: Node) -> bool:
    return node is top or top in node.ancestors()


def relative_path(path: str, node: Node) -> str:
    return path.removeprefix(f"{node.path}." if node.path else "")
