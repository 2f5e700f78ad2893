"""Shows the figures of a run to the judge, member by member."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from vmapinfo._health.diagnosis.figures import FigureRecorder, Sizes
from vmapinfo._members import health
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve.tree import Slot
from vmapinfo._summary.layer import Note, Stack, Stats
from vmapinfo._values.stats import stats_of

# How many times the others' size an outlier has. A few outputs, or a gradient, vary more by chance.
_INPUT_RATIO, _WIDE_RATIO, _NARROW_RATIO = 50, 100, 1000
_WIDE = 8  # units


def member_notes(figures: FigureRecorder, teams: list[LiveTeam]) -> list[Note]:
    """Outliers, dead layers and members without a gradient. Each member gets only its first."""
    notes, blamed = [], set[tuple[str, int]]()  # by the noun of the innermost stack
    for stack, sizes in figures.agent_inputs.items():
        judge = health.Judge(stack.path, (Stack(len(sizes.rms), "agents"),))
        for agent, note in judge.outliers(stack.path, "input", sizes.rms, _INPUT_RATIO).items():
            notes += [] if ("agents", agent) in blamed else [note]
            blamed.add(("agents", agent))
    dead = _dead_layers(figures, blamed)
    dead_places = {note.path for note in dead}
    dead_paths = {node.path for (node, *_), members in figures.dead.items() if members}
    for team in teams:
        noun, size = team.stacks[-1].noun, team.stacks[-1].size
        if noun == "experts" or team.size < 2 or (blamed and noun != "agents"):
            continue
        judge, readings = health.Judge.of(team), _readings(team, figures)
        found: dict[int, Note] = {}
        for path, what, values, ratio in _sizes(team, figures):
            found = judge.outliers(path, what, values, ratio) | found
        if dead_paths.isdisjoint(slot.node.path for _, parts in team.params for slot in parts):
            norms = health.combined(reading.stats.grad_norm for reading in readings)
            found = judge.outliers(team.path, "gradient", norms, _NARROW_RATIO) | found
            found = judge.without_gradient(readings) | found
        own = [note for member, note in found.items() if (noun, member % size) not in blamed]
        # The bias that kills a layer also makes its outputs large.
        notes += health.capped([n for n in own if n.path not in dead_places], team.path)
    return notes + dead


def _dead_layers(figures: FigureRecorder, blamed: set[tuple[str, int]]) -> list[Note]:
    notes = []
    for (node, function, stacks), members in figures.dead.items():
        inner = stacks[-1] if stacks else Stack(1)
        own = [at for at in sorted(members) if (inner.noun, at % inner.size) not in blamed]
        found = dict.fromkeys(own, (node.path, function))
        notes += health.Judge(node.path, stacks).dead(found, prod(s.size for s in stacks))
    return notes


def _sizes(
    team: LiveTeam, figures: FigureRecorder
) -> Iterator[tuple[str, str, Sequence[float], float]]:
    """The input of the layer that runs first, and then each layer's outputs."""
    order = {path: at for at, path in enumerate(figures.member_outputs)}
    layers = {path: parts for path, parts in team.params if parts[0].node.path in order}
    for at, path in enumerate(sorted(layers, key=lambda path: order[layers[path][0].node.path])):
        for what, table in (
            ("input", figures.member_inputs),
            ("activations", figures.member_outputs),
        ):
            found: list[Sizes] = [table[s.node.path] for s in layers[path] if s.node.path in table]
            values = [value for sizes in found if sizes.width for value in sizes.rms]
            if len(values) == team.size and (what != "input" or at == 0):
                wide = _WIDE_RATIO if found[0].width >= _WIDE else _NARROW_RATIO
                yield path, what, values, _INPUT_RATIO if what == "input" else wide


def _readings(team: LiveTeam, figures: FigureRecorder) -> list[health.Reading]:
    def with_gradient(slot: Slot) -> Stats | None:
        gradient = figures.gradients.get(slot.path)
        if gradient is None or gradient.shape != slot.tensor.shape or gradient.is_sparse:
            return None
        stats = stats_of(replace(slot, tensor=gradient), fingerprints=False)
        return replace(stats, grad_norm=stats.norm)

    return health.readings_of(team, with_gradient)
