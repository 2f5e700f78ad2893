"""Slices one agent out of a team: finds the outputs that are its own, and the inputs it needs."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

from vmapinfo._base.errors import InvalidInputError, OutOfRangeError
from vmapinfo._export.agent_axis import NOBODY, AgentAxis, AgentIndex, Parts
from vmapinfo._export.errors import layer_of
from vmapinfo._export.program import FlatModel, Program, Sample
from vmapinfo._export.slicing.graph import ProgramBuilder, SlicePlan, TeamGraph
from vmapinfo._export.slicing.layout import AgentLayout, find_layout
from vmapinfo._export.slicing.members import Ownership, TeamWeights
from vmapinfo._integrations.torchrl.exporting import NEXT, actions_among, is_reset_flag
from vmapinfo._summary.report import Team


class AgentChoice(NamedTuple):
    """The agent that the user asked for. ``group`` is a prefix of keys, or a team's name."""

    group: str | None
    number: int
    team: Team | None = None  # if it was given as one of a summary's


def parse_agent(agent: Any, team: Any) -> AgentChoice | None:
    name = team.name if isinstance(team, Team) else team
    if not isinstance(name, (str, type(None))):
        raise TypeError(f"team must be one of Summary.teams, or its name, not {team!r}")
    if agent is None:
        if team is not None:
            raise InvalidInputError("team= says which team agent= is from; pass agent= too")
        return None
    group, number = agent if isinstance(agent, (tuple, list)) and len(agent) == 2 else (None, agent)
    is_number = hasattr(number, "__index__") and not isinstance(number, bool)
    if not (is_number and isinstance(group, (str, type(None)))):
        raise TypeError(f"agent must be a number or a pair such as ('red', 1), not {agent!r}")
    if None not in (group, name) and group != name:
        raise InvalidInputError(
            f"agent= names {group!r} and team= names {name!r}; pass one of them"
        )
    found = team if isinstance(team, Team) else None
    return AgentChoice(name if group is None else group, operator.index(number), found)


def slice_agent(
    agent: AgentChoice,
    flat: FlatModel,
    teams: list[TeamWeights],
    step: Sample,
    named: list[str],
    batch: int | None,
) -> tuple[Program, list[str]]:
    """The agent's program, and the warnings for the user, who may have ``named`` the outputs."""
    groups = actions_among(flat.model, step.inputs, step.outputs, flat.example.actions) or {
        name: name.rpartition(".")[0] for name in step.outputs if not name.startswith(NEXT)
    }

    def group_of(name: str) -> str:
        key = name.removeprefix(NEXT)
        return max((g for g in groups.values() if key.startswith(f"{g}.")), key=len, default="")

    graph, main = None, named or list(groups)
    own = [t for t in teams if t.name == agent.group] or [t for t in teams if t.path == agent.group]
    if is_by_team := bool(own) and agent.group not in groups.values():
        graph, teams, agent = TeamGraph(flat, step, batch), own, agent._replace(group=None)
        main = _computed_by(graph, own[0], main, [] if named else list(step.outputs))
    group = _choose_group(agent, map(group_of, main), groups.values(), teams)
    main = named or [name for name in main if group_of(name) == group]
    states = [name for name in step.outputs if name.startswith(NEXT) and group_of(name) == group]
    graph = graph or TeamGraph(flat, step, batch)
    layout = find_layout(graph, teams, None if is_by_team else group, main, agent.number)
    count = layout.index.agents
    if not -count <= agent.number < count:
        raise OutOfRangeError(
            f"agent {agent.number} is out of range: {repr(group) if group else layout.title} has "
            f"{count} {layout.noun}, so use 0 to {count - 1}"
        )
    # The inputs and outputs that are no other group's.
    in_reach = {name for name in (*step.inputs, *step.outputs) if group_of(name) in (group, "")}

    def agent_axis(name: str) -> AgentAxis | None:
        """The dimension of an input or output that indexes the group's agents, if any."""
        return layout.axis_of(name) if name in in_reach else None

    chosen = [name for name in main if named or name not in layout.not_own] + states
    outputs = {name: agent_axis(name) for name in chosen}
    if count == 1:
        # Every dimension of size 1 would pass for the agents', so this only drops the other groups.
        plan = SlicePlan(graph, NOBODY, dict.fromkeys(chosen))
        plan.agent, plan.outputs = layout.index, outputs
        inputs = {name: agent_axis(name) for name in plan.inputs}
    else:
        plan = _closed_plan(graph, layout.index, outputs)
        inputs = dict(plan.inputs)
    if all(graph.batch_axes[name] is None for name in inputs):
        raise InvalidInputError(
            f"{chosen} do not depend on any input, so there is nothing to export"
        )
    whole = [name for name, axis in inputs.items() if axis is None]
    others = [name for name in whole if agent_axis(name) or name not in in_reach]
    if others:
        # All inputs then keep their agent dimension, except for the agent's own state.
        inputs |= dict.fromkeys(inputs.keys() - step.states)
    # A control loop sends the reset flag whether or not this policy has a use for it.
    inputs = {name: agent_axis(name) for name in in_reach if is_reset_flag(name)} | inputs
    inputs = {name: inputs[name] for name in step.inputs if name in inputs}
    return ProgramBuilder(plan).build(inputs), _warnings(plan, layout, others)


def _computed_by(graph: TeamGraph, team: TeamWeights, *choices: list[str]) -> list[str]:
    """The outputs that depend on a team, from the first of the lists that has any."""
    ownership = Ownership(graph, [team], 0)
    for names in choices:
        if found := [name for name in names if any(ownership.needed_for(name))]:
            return found
    raise InvalidInputError(
        f"the team {team.name!r} has no part in {choices[0]}. Export the module or the method "
        "that runs it."
    )


def _warnings(plan: SlicePlan, layout: AgentLayout, others_inputs: list[str]) -> list[str]:
    number = layout.index.number
    layer = next(filter(None, map(layer_of, plan.unsliceable)), "")
    where = f" The {layout.noun} cannot be kept apart in {layer!r}." if layer else ""
    if others_inputs:
        return [
            f"agent {number} needs the other agents' {', '.join(map(repr, others_inputs))}, so the "
            f"file takes the whole team's inputs, with their agent dimension.{where}"
        ]
    if layout.ownership and (weights := layout.ownership.needs(plan).others):
        return [f"the file also holds {weights:,} weights of the other {layout.noun}.{where}"]
    return []


def _choose_group(
    agent: AgentChoice, wanted: Iterable[str], known: Iterable[str], teams: list[TeamWeights]
) -> str:
    """``wanted`` has the groups of the wanted outputs, and ``known`` those of all."""
    groups = [group for group in dict.fromkeys(known if agent.group else wanted) if group]
    if agent.group is None and len(groups) > 1:
        raise InvalidInputError(
            f"the policy acts for the groups {groups}; choose one, as in team={groups[0]!r} or "
            f"agent=({groups[0]!r}, {agent.number})"
        )
    if agent.group is not None and agent.group not in groups:
        names = list(dict.fromkeys([*groups, *(team.name for team in teams)]))
        cure = f"choose from {names}" if names else f"pass only agent={agent.number}"
        raise InvalidInputError(f"the model has no team or group {agent.group!r}; {cure}")
    return agent.group or next(iter(groups), "")


def _closed_plan(graph: TeamGraph, index: AgentIndex, outputs: Parts) -> SlicePlan:
    """A plan that outputs each state in the form in which it reads it, for a closed loop."""
    while True:
        plan = SlicePlan(graph, index, outputs)
        read = {NEXT + n: plan.inputs[n] for n in graph.step.states if n in plan.inputs}
        if read.items() <= outputs.items():
            return plan
        outputs = outputs | read
