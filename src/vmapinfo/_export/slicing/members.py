"""Finds where a graph's outputs have a team's members, from whose weights each slice needs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from vmapinfo._compat.tensors import is_dense, is_static, size_hint, storage_id
from vmapinfo._export.agent_axis import AgentAxis, AgentIndex, Parts
from vmapinfo._export.slicing.graph import SlicePlan, TeamGraph
from vmapinfo._export.slicing.operators import shape_of
from vmapinfo._members.find.finder import find_teams
from vmapinfo._members.team import LiveTeam
from vmapinfo._summary.report import Team
from vmapinfo._trace import Trace

_OWN, _OTHERS = 1, 2


class TeamWeights(NamedTuple):
    """A team, as the export needs it."""

    name: str
    path: str
    noun: str  # such as "agents" or "critics"
    weights: Sequence[Sequence[Tensor]]  # each member's, as views of the model's


def find_members(run: Trace, team: Team | None) -> list[TeamWeights]:
    """The finder's teams, or only ``team``. A forward that fails is reported by a later step."""
    found = find_teams(run.final_tree().root, None if run.failure else run, team=team)
    return list(map(_members_of, found.teams))


def _members_of(team: LiveTeam) -> TeamWeights:
    """Of nested stacks, ``agent=`` chooses from that of the agents, or else from the outermost."""
    level = next((at for at, stack in enumerate(team.stacks) if stack.noun == "agents"), 0)
    stack = team.stacks[level]
    weights: list[list[Tensor]] = [[] for _ in range(stack.shared_by or stack.size)]
    for _, slots in team.params:
        if all(is_dense(slot.tensor) and not slot.encoding for slot in slots):
            for at, (own, slot) in enumerate(zip(weights, cycle(slots), strict=False)):
                own.append(slot.share(slot.tensor, (*[None] * level, at)))
    return TeamWeights(team.name, team.path, stack.noun, weights)


class Needs(NamedTuple):
    """How many of a plan's weights are the chosen member's, and how many the other members'."""

    own: int
    others: int


class Ownership:
    """Marks whose each weight is by its place in memory, since a graph has other names for it."""

    def __init__(self, graph: TeamGraph, teams: Sequence[TeamWeights], number: int) -> None:
        """The ``teams`` have one size."""
        count = len(teams[0].weights)
        self.graph, self.teams, self.index = graph, teams, AgentIndex(number % count, count)
        self._marks: dict[int, Tensor] = {}
        for team in teams:
            self._mark((weight for member in team.weights for weight in member), _OTHERS)
            self._mark(team.weights[self.index.number], _OWN)
        self.has_others = any((marks == _OTHERS).any() for marks in self._marks.values())

    def needs(self, plan: SlicePlan) -> Needs:
        own = others = 0
        for node, (_, weight) in self.graph.weights.items():
            if node in plan.calls and (marks := self._marks_of(weight)) is not None:
                marks = plan.agent.take(marks, plan.axes.get(node))
                own += int((marks == _OWN).sum())
                others += int((marks == _OTHERS).sum())
        return Needs(own, others)

    def needed_for(self, output: str, axis: AgentAxis | None = None) -> Needs:
        return self.needs(SlicePlan(self.graph, self.index, {output: axis}))

    def own_parts(self, outputs: Iterable[str]) -> Parts:
        """The outputs that have a part for the member: along an axis, or None for all of one.

        Along the members' axis, a slice sheds the others' weights and none of the member's own.
        That tells it from a dimension that only happens to have the team's size.
        """
        parts: Parts = {}
        for name in outputs:
            whole = self.needed_for(name)
            if whole.own and not whole.others and self.has_others:
                parts[name] = None
            fewest = whole.others
            for axis in self._axes(name):
                part = self.needed_for(name, axis) if fewest else whole
                if part.others < fewest and part.own == whole.own > 0:
                    parts[name], fewest = axis, part.others
        return parts

    def _axes(self, output: str) -> list[AgentAxis]:
        """A dimension may also hold the members' results end to end."""
        shape, count = shape_of(self.graph.outputs[output]), self.index.agents
        sizes = [size_hint(size) if is_static(size) else 0 for size in shape]
        axes = [AgentAxis(dim, n // count) for dim, n in enumerate(sizes) if n and not n % count]
        return sorted(axes, key=lambda axis: axis.run)

    def _mark(self, weights: Iterable[Tensor], mark: int) -> None:
        for weight in weights:
            if (key := storage_id(weight)) not in self._marks:
                size = weight.untyped_storage().nbytes() // weight.element_size()
                self._marks[key] = torch.zeros(size, dtype=torch.int8)
            self._view(weight).fill_(mark)

    def _marks_of(self, weight: object) -> Tensor | None:
        if isinstance(weight, Tensor) and is_dense(weight) and storage_id(weight) in self._marks:
            return self._view(weight)
        return None

    def _view(self, weight: Tensor) -> Tensor:
        marks = self._marks[storage_id(weight)]
        return marks.as_strided(weight.shape, weight.stride(), weight.storage_offset())
