"""Where a team's inputs and outputs have its agents.

An environment's group says so by its batch size. Else the members' weights show it. Agents that
share all their weights, or that end in a shared layer, lie in a dimension after the batch.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.tensors import is_static
from vmapinfo._export.agent_axis import AgentAxis, AgentIndex, Parts
from vmapinfo._export.program import FlatModel, Sample
from vmapinfo._export.slicing.graph import SlicePlan, TeamGraph
from vmapinfo._export.slicing.members import Ownership, TeamWeights
from vmapinfo._export.slicing.operators import shape_of
from vmapinfo._integrations.torchrl.exporting import NEXT, is_reset_flag
from vmapinfo._members.find.experts import whole_numbers


@dataclass
class AgentLayout:
    """``dim`` is the agent dimension of all tensors that have one; an ensemble has only parts."""

    index: AgentIndex
    step: Sample
    dim: int | None
    ownership: Ownership | None = None
    parts: Parts = field(default_factory=dict)  # of the outputs, as the weights show them
    not_own: list[str] = field(default_factory=list)  # other members' outputs, and pooled ones

    @property
    def noun(self) -> str:
        return self.ownership.teams[0].noun if self.ownership else "agents"

    @property
    def title(self) -> str:
        return repr(self.ownership.teams[0].name) if self.ownership else "the team"

    def axis_of(self, name: str) -> AgentAxis | None:
        if name in self.parts or self.dim is None:
            return self.parts.get(name)
        shape = {**self.step.inputs, **self.step.outputs}[name].shape
        fits = len(shape) > self.dim + is_reset_flag(name) and shape[self.dim] == self.index.agents
        return AgentAxis(self.dim) if fits else None


def find_layout(
    graph: TeamGraph, teams: list[TeamWeights], group: str | None, outputs: list[str], number: int
) -> AgentLayout:
    """The layout of these outputs. Raises if they have no part for each agent.

    ``group`` is the prefix of their keys, or None if the user has chosen the one team in ``teams``.
    """
    step, example = graph.step, graph.flat.example
    shape, batch_dims = step.outputs[outputs[0]].shape, example.arguments.tensordict.batch_dims
    if batch_dims.get((group,), 0) > (dim := batch_dims.get((), 1)) and dim < len(shape):
        return AgentLayout(AgentIndex(number % shape[dim], shape[dim]), step, dim)
    at_work = []
    kinds = defaultdict(list)  # as for extract(), a member has its part of each team of its kind
    for team in teams:
        kinds[len(team.weights), team.noun == "agents"].append(team)
    for alike in kinds.values():
        ownership = Ownership(graph, alike, number)
        if any(any(ownership.needed_for(name)) for name in outputs):
            at_work.append(ownership)
    found = [x for owners in at_work if (x := _team_layout(owners, outputs))]
    found = [layout for layout in found if layout.noun == "agents"] or found
    if len(found) > 1:
        titles = [layout.title for layout in found]
        raise InvalidInputError(
            f"the outputs come from the teams {', '.join(titles)}; choose one, as in "
            f"team={titles[0]}"
        )
    if found:
        return found[0]
    if (group or not at_work) and (dim := _plain_agent_dim(graph.flat, step, outputs[0])):
        return AgentLayout(AgentIndex(number % shape[dim], shape[dim]), step, dim)
    if pooled := next((owners for owners in at_work if owners.has_others), None):
        raise InvalidInputError(
            f"the outputs of the {pooled.index.agents} {pooled.teams[0].noun} are pooled in "
            f"{outputs[0]!r}, as by a mean, a minimum or a reordering, so no dimension of it lists "
            "them in order. Export the module or the method that returns each member's output, or "
            "leave agent= out to export all of them."
        )
    raise InvalidInputError(
        f"agent= needs a team, but {outputs[0]!r} has no dimension of agents after the batch: "
        f"each row has shape {list(shape[1:])}. If it pools an ensemble's outputs, export the "
        "module or the method that returns each member's. Else leave agent= out."
    )


def _team_layout(ownership: Ownership, outputs: list[str]) -> AgentLayout | None:
    graph, index = ownership.graph, ownership.index
    step, shape = graph.step, shape_of(graph.outputs[outputs[0]])
    acts_as_agents = ownership.teams[0].noun == "agents" or not ownership.has_others

    def is_agent_dim(dim: int) -> bool:
        """Features come last, so an input's dimension of the team's size elsewhere is no chance."""
        return (dim > 0 and acts_as_agents) or any(
            x.shape[dim:-1][:1] == (index.agents,) and dim != graph.batch_axes[name]
            for name, x in step.inputs.items()
        )

    states = [name for name in step.outputs if name.startswith(NEXT)]
    parts = ownership.own_parts([*outputs, *states])
    if own := [parts[name] for name in outputs if name in parts]:
        if own[0] and own[0].run == 1 and is_agent_dim(own[0].dim):
            return AgentLayout(index, step, own[0].dim, ownership, parts)
        not_own = [n for n in outputs if n not in parts and ownership.needed_for(n).others]
        return AgentLayout(index, step, None, ownership, parts, not_own)
    dims = [dim for dim, size in enumerate(shape) if index.spans(size, AgentAxis(dim))]
    if index.agents == 1 and dims[:1] == [0] and not all(map(is_static, shape)):  # before the batch
        return AgentLayout(index, step, None, ownership, {outputs[0]: AgentAxis(0)})
    dims = list(filter(is_agent_dim, dims))
    if len(dims) > 1:  # the true agent dimension is the one that lets most be pruned
        dims.sort(key=lambda dim: len(SlicePlan(graph, index, {outputs[0]: AgentAxis(dim)}).calls))
    return AgentLayout(index, step, dims[0], ownership) if dims else None


def _plain_agent_dim(flat: FlatModel, step: Sample, output: str) -> int:
    """Where one plain net for all agents has them: where ``n_agents`` fits, or second. Else 0."""
    shape, example = step.outputs[output].shape, flat.example
    if len(shape) < 2 or shape[0] != example.rows(step.inputs):
        return 0
    if declared := {n for layer in flat.modules() for n in whole_numbers(layer, ["n_agents"])}:
        return next((dim for dim in range(1, len(shape)) if shape[dim] in declared), 0)
    has_two_batch_dims = example.arguments.tensordict.batch_dims.get((), 1) > 1
    is_one_for_each = any(x.dim() == 3 and x.shape[:2] == shape for x in step.inputs.values())
    return int(len(shape) > 2 or has_two_batch_dims or is_one_for_each)
