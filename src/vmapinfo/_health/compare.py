"""``compare_members``: the agents, critics or ensemble members of a model, side by side."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._api.freeze import Measurements, freeze
from vmapinfo._base.errors import InvalidInputError, VmapinfoError
from vmapinfo._base.words import plural
from vmapinfo._compat.tensordicts import is_tensordict
from vmapinfo._health import distances
from vmapinfo._health.activations import ActivationRecorder
from vmapinfo._health.behaviour import Behaviour, BehaviourProbe, CannotCompare
from vmapinfo._health.running import Call, IsolatedRun
from vmapinfo._integrations import require_whole
from vmapinfo._isolate.plain import PlainCopy
from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._members import health
from vmapinfo._members.find.finder import find_teams
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve import resolve
from vmapinfo._resolve.models import with_a_forward
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.comparison import Figures, Matrix, TeamComparison
from vmapinfo._summary.layer import ALL_MEMBERS, Note, Stats
from vmapinfo._summary.members import Members
from vmapinfo._summary.paths import follow
from vmapinfo._summary.report import Team
from vmapinfo._summary.summary import Summary
from vmapinfo._trace import trace
from vmapinfo._trace.inputs import parse_inputs
from vmapinfo._trace.result import Trace
from vmapinfo._values.blocks import has_values
from vmapinfo._values.progress import Advance, progress, scaled
from vmapinfo._values.stats import stats_of

_DRAWN_OBSERVATIONS = 64
# For the progress bar: the usual shares of the time for the runs, and for their outputs' distances.
_RUNNING, _PAIRING = 0.8, 0.15
_ONLY_COPIES = "these layers ran only with copies of the weights, so their units are not counted."


def compare_members(
    model: nn.Module | Callable[..., Any] | str | os.PathLike[str],
    *inputs: Any,
    env: Any = None,
    path: str | None = None,
    input_kwargs: Mapping[str, Any] | None = None,
    members: int | None = None,
    team: Team | str | None = None,
    params: Any = None,
) -> Members:
    """Each member's health, and the distances between members in weights and in behaviour.

    The model, the inputs and the random generators are left as they were.

    Args:
        model: a module with agents, critics or an ensemble in it, one of its methods, or the
            path of a checkpoint.
        inputs: the forward's positional arguments: a real batch. Without any, the result has
            what the weights and their gradients alone can tell.
        env: a TorchRL environment, from whose specs random observations are drawn instead.
        path: looks only at the teams at or below this layer, which may be any list of modules.
        input_kwargs: the forward's keyword arguments.
        members: how many members weights such as [E, in, out] have, where no run shows it.
        team: looks only at this one of ``Summary.teams``, or at the team of this name.
        params: stacked weights to run ``model`` with, as for ``summarize``.

    Raises:
        ValueError: the model has no members, or their weights have no values.
        KeyError: ``path`` names no layer.
        TraceError: the forward failed, and no NaN explains it.

    Example:
        >>> import torch
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> members = compare_members(net, torch.randn(32, 3, 6))
        >>> members.output_distance[0][1] > 0
        True
    """
    if isinstance(model, (str, os.PathLike)):
        if inputs or any(option is not None for option in (env, input_kwargs, params)):
            raise InvalidInputError(
                "a checkpoint cannot be run; load it into its model, or give no inputs or params"
            )
        return _from_file(model, path, members, team)
    with sandbox():
        plain = PlainCopy(require_whole(model, params))
        module = with_a_forward(plain.model)
        given = parse_inputs(plain.translate(inputs), None, None, input_kwargs, env, module)
        if given is None:
            return _compare(_teams_at(resolve(module).root, None, path, members, team))
        args = given.args if env is None else (drawn_steps(env, given.args[0]),)
        for attempt in _input_variants(args):
            run = trace(module, replace(given, args=attempt))
            try:
                teams = _teams_at(run.resolved.root, run, path, members, team)
                return _compare(teams, Call(module, attempt, given.kwargs, run.with_grad))
            except _ForwardFailed as failure:
                error = failure.__cause__
            except InvalidInputError as failure:
                if not run.failure:  # or else the run may have stopped short of the members
                    raise
                error = failure
        run = trace(module, replace(given, args=args), compute=True)
        if run.failure:  # a trace says where, and why
            summary = Summary(freeze(run.resolved.root, Measurements(run)), tuple(run.notes))
            run.failure.throw(summary)
    raise VmapinfoError(f"the forward failed. {type(error).__name__}: {error}") from error


def _input_variants(args: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """The inputs, and then a rollout as a flat batch: a recurrent policy may take only that."""
    yield args
    if len(args) == 1 and is_tensordict(args[0]) and args[0].batch_dims > 1:
        yield (args[0].reshape(-1),)


def _from_file(
    file: str | os.PathLike[str], path: str | None, members: int | None, team: Team | str | None
) -> Members:
    from vmapinfo._checkpoint.open import open_saved

    with sandbox():
        root = open_saved(file).root
        try:
            teams = _teams_at(root, None, path, members, team)
        except InvalidInputError as error:
            if members is None:
                raise
            try:  # the members may be modules, such as a key for each agent
                teams = _teams_at(open_saved(file, members).root, None, path, None, team)
            except InvalidInputError:
                raise error from None
        return _compare(teams)


def drawn_steps(env: Any, step: Any) -> Any:
    """Copies of a made-up step, each with other observations."""
    steps = []
    for _ in range(math.ceil(_DRAWN_OBSERVATIONS / max(step.numel(), 1))):
        drawn = env.observation_spec.rand().filter_non_tensor_data()
        floats = [key for key, value in drawn.items(True, True) if value.is_floating_point()]
        steps.append(step.clone().update(drawn.select(*floats)))
    return torch.cat(steps) if step.batch_dims else torch.stack(steps)


def _teams_at(
    root: Node, run: Trace | None, path: str | None, members: int | None, team: Team | str | None
) -> list[LiveTeam]:
    top, steps = follow(root, "" if path is None else path, lambda node: node.first or node)
    if any(node.stack and name != ALL_MEMBERS for node, name in steps):
        raise InvalidInputError(f"{path!r} picks one member; use {top.path!r} to compare them all")
    found = find_teams(root, run, members, team, None if path is None else top).teams
    if not found and path is None:  # the model itself may be a list of members
        found = [t for t in find_teams(root, run, members, team, root).teams if t.is_alike]
    teams = [part for live in found if (part := _part_below(live, top)).params]
    if not teams:
        cure = (
            f"The teams are: {', '.join(repr(live.name) for live in found)}"
            if found
            else "For weights [E, in, out], give inputs or members=E; for a list of modules, path="
        )
        raise InvalidInputError(
            f"{repr(path) if path else 'the model'} has no members to compare. {cure}"
        )
    if not all(has_values(s) for live in teams for _, parts in live.params for s in parts):
        raise InvalidInputError(
            "the members' weights have no values: they are on the meta device, or still lazy. "
            "Load the weights, or run the model once"
        )
    return teams


def _part_below(live: LiveTeam, top: Node) -> LiveTeam:
    below = set(top.walk())
    paths = {node.path for node in below}
    return replace(
        live,
        holders=[node for node in live.holders if node in below] or live.holders,
        weights=[w for w in live.weights if all(slot.node.path in paths for slot in w[1])],
    )


def _compare(teams: list[LiveTeam], call: Call | None = None) -> Members:
    """Must be called inside the sandbox. Without a ``call``, only the weights are read."""
    with progress("comparing members", len(teams)) as advance:
        results = [_compare_team(live, call, advance) for live in teams]
    notes = tuple(note for _, found in results for note in found)
    return Members(tuple(team for team, _ in results), notes)


class _ForwardFailed(Exception):
    """The model's forward raised, and no NaN explains it."""


def _compare_team(
    live: LiveTeam, call: Call | None, advance: Advance
) -> tuple[TeamComparison, list[Note]]:
    nbytes = sum(slot.nbytes for _, parts in live.weights for slot in parts)
    reading = 1 if call is None else 1 - _RUNNING - _PAIRING
    has_read = scaled(advance, reading / max(2 * nbytes, 1))  # for the norms, and the distances
    readings = health.readings_of(
        live, lambda s: stats_of(s, has_read, fingerprints=False) if has_values(s) else None
    )
    faults = health.faults_in(readings)
    has_distances = live.size <= distances.MAX_MEMBERS and live.is_alike
    caveats = [doubt] if (doubt := live.doubt()) else []
    activations = behaviour = None
    if call and live.stacks[-1].noun == "experts":
        caveats.append(_not_compared(live, "a router decides what each of them sees"))
    elif call:
        probe = BehaviourProbe(live, call, scaled(advance, _RUNNING))
        try:
            behaviour = probe.measure() if has_distances else None
        except CannotCompare as reason:
            caveats.append(_not_compared(live, str(reason)))
        activations, error = _record(live, IsolatedRun(call))
        if activations.ambiguous:  # as when a batch has as many rows as there are members
            perturbed = _record(live, probe.perturbed(len(live.stacks) - 1, 0))[0].ambiguous
            activations, error = _record(live, IsolatedRun(call), perturbed)
        has_broken_weights = any(fault.what == "weights" for fault in faults)
        if error and not (activations.faults or activations.broken_inputs or has_broken_weights):
            raise _ForwardFailed from error
        if activations.had_own_weights == {False}:
            caveats.append(Note("incomplete", live.path, _ONLY_COPIES))

    def figures(params: list[Stats], layer: str | None) -> Figures:
        norms = health.combined(stats.norm for stats in params)
        grad_norms = health.combined(stats.grad_norm for stats in params) or None
        return Figures(norms, grad_norms, **(activations.shares(layer) if activations else {}))

    by_layer = health.params_by_layer(readings)
    layers = tuple((layer, figures(params, layer)) for layer, params in by_layer.items())
    whole = figures([stats for params in by_layer.values() for stats in params], None)
    team = TeamComparison(live.path, live.stacks, live.keys(), whole, layers, name=live.name)
    team = replace(team, is_presumed=live.is_presumed)
    if has_distances:
        in_weights = distances.weight_distances(live, has_read)
        team = _with_distances(team, in_weights, behaviour, scaled(advance, _PAIRING))
    else:
        who = f"more than {distances.MAX_MEMBERS:,} members"
        who = who if live.is_alike else "members that differ in shape"
        message = f"distances are left out for {who}."
        caveats.append(Note("incomplete", team.path, message))
    if team.sampled:
        message = f"distances in behaviour are estimates: {team.compared}."
        caveats.append(Note("sampled", team.path, message))
    notes, flagged = _judged(team, health.Judge.of(live), readings, faults, activations)
    return replace(team, flagged=tuple(sorted(flagged))), [*notes, *caveats]


def _judged(
    team: TeamComparison,
    judge: health.Judge,
    readings: list[health.Reading],
    faults: list[health.Fault],
    activations: ActivationRecorder | None,
) -> tuple[list[Note], set[int]]:
    """The notes on health, and the members that they are about."""
    notes, flagged = [], set(judge.without_gradient(readings))
    if activations:
        first_layer, broken = team.layers[0][0], sorted(activations.broken_inputs)
        # Broken inputs explain the first layer's faults.
        faults += [f for f in activations.faults.values() if not broken or f.path != first_layer]
        notes += judge.broken_inputs(broken, first_layer)
        if team.size == team.stacks[-1].size > 1:  # each agent is one member
            flagged.update(broken)
    faults = health.likeliest_causes(faults)
    matrices = {"weights": team.weight_distance, "behaviour": team.output_distance}
    notes += judge.non_finite(faults) + judge.no_gradient(readings)
    notes += judge.collapsed(team.collapsed, {what: m for what, m in matrices.items() if m})
    return notes, flagged.union([fault.member for fault in faults], *team.collapsed)


def _record(
    live: LiveTeam, run: IsolatedRun, perturbed: Sequence[Tensor] = ()
) -> tuple[ActivationRecorder, Exception | None]:
    with (recorder := ActivationRecorder(live, run, perturbed)):
        return recorder, run.forward()


def _matrix(values: Tensor) -> Matrix:
    return tuple(map(tuple, values.tolist()))


def _not_compared(live: LiveTeam, reason: str) -> Note:
    message = f"these {live.stacks[-1].noun} cannot be run by themselves, because {reason}"
    return Note("incomplete", live.path, f"{message}. Their behaviour is not compared.")


def _with_distances(
    team: TeamComparison, in_weights: Tensor, behaviour: Behaviour | None, advance: Advance
) -> TeamComparison:
    in_outputs = ranges = None
    if behaviour:
        outputs, measure, seen = behaviour.outputs, behaviour.measure, len(behaviour.outputs)
        in_outputs = distances.output_distances(outputs, measure, advance)
        ranges = distances.output_ranges(outputs, measure)
        sampled = seen < behaviour.observations and team.size > 1
        names = " and ".join(dict.fromkeys(behaviour.names))
        count = plural(behaviour.observations, "observations")
        if sampled:
            count = f"a sample of {seen:,} of {count}"
        team = replace(
            team,
            output_distance=_matrix(in_outputs),
            spread=None if behaviour.spread is None else tuple(behaviour.spread.tolist()),
            compared=f"{measure} distance of {names}, on {count}",
            sampled=sampled,
        )
    norms = torch.tensor(team.figures.weight_norm, dtype=torch.float64, device="cpu")
    collapsed = health.close_groups(in_weights, norms, in_outputs, ranges)
    return replace(team, weight_distance=_matrix(in_weights), collapsed=collapsed)
