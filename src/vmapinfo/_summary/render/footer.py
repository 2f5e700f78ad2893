"""The totals and the notes under a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from vmapinfo._base.words import (
    at_least,
    bytes_text,
    listed,
    percent,
    plural,
    printable,
    range_text,
    shape_text,
    time_text,
    trainability,
)
from vmapinfo._summary.layer import Note
from vmapinfo._summary.member_names import stack_text
from vmapinfo._summary.render.grid import short_path, width_of
from vmapinfo._summary.report import (
    Memory,
    Report,
    Team,
    has_only_names,
)

_PRESUMED = "(presumed)"
_MACS_ARE = " (multiply-adds)"
_INPUTS_SHOWN = 3
_TEAMS_SHOWN, _TEAM_NAME_ROOM = 4, 40
_NOTES_PER_CODE = 5
_PATHS_LISTED, _PATHS_ROOM = 4, 60


def total_lines(report: Report, room: int, is_overview: bool) -> Iterator[tuple[str, str]]:
    """Each line's label and text. A line with no label continues the one before."""
    whole = report.root.totals
    bound = at_least(not report.params_exact)
    teams = [team for team in report.teams if team.params and team.stacks[-1].noun != "experts"]
    equation = _equation(teams[0], whole.params, bound) if len(teams) == 1 else None
    total = f"{bound}{whole.params:,}"
    if report.notes and _has_presumed_template(report):
        total += f" {_PRESUMED}"
    yield "Params", f"{total}{equation or ''}{_trainable_and_size(report, bound)}"
    if teams and equation is None:
        yield from _team_lines(report, teams, room)
    if report.inactive_params:
        active = report.params - report.inactive_params
        share = percent(active, report.params)
        yield "Active", f"{bound}{active:,} params for each token ({share})"
    if is_overview:
        if besides := list(_besides(report)):
            yield "Also has", "; ".join(besides)
    else:
        if report.target_params:
            yield "Targets", f"{_targets(report)}, not counted above"
        if report.buffers:
            yield "Buffers", f"{report.buffers:,}"
    if report.macs is not None:
        text = _macs(report, teams, room)
        yield "MACs", text + _MACS_ARE if len(text + _MACS_ARE) <= room else text
    if report.root.own_nanoseconds is not None:
        text = time_text(whole.nanoseconds)
        if report.root.own_backward_nanoseconds is not None:
            text += f" forward + {time_text(whole.backward_nanoseconds)} backward"
        yield "Time", f"{text}, measured on this machine after a warm-up"
    if report.memory:
        first, *rest = _memory_lines(report.memory, report.backward_macs is not None, room)
        yield "Memory", first
        yield from (("", line) for line in rest)
    if (state := report.optimizer) and not (is_overview and report.backward_macs is not None):
        size = f"{state.count:,} values of state, {bytes_text(state.nbytes)}"
        yield "Optimizer", f"{printable(state.type)}: {size if state.count else 'no state yet'}"


def _has_presumed_template(report: Report) -> bool:
    """Whether the total rests on a guess about a template. A doubted team does not change it."""
    if any(note.code == "presumed-copy" for note in report.notes):  # a file's, by its name
        return True
    doubted = {team.path for team in report.teams if team.doubts}
    guesses = (note for note in report.notes if note.code == "ambiguous-stack")
    return not has_only_names(report) and any(note.path not in doubted for note in guesses)


def _equation(team: Team, params: int, bound: str) -> str | None:
    """What follows the total, where that is made of one team."""
    if _is_partly_shared(team) or (rest := params - team.params) > params / 10:
        return None
    if team.size != 1:
        members = _members_text(team, bound)
        return f" = {members} + {rest:,}" if rest else f" = {members}"
    if rest:
        return None
    return f" {stack_text(team.stacks, '')}" if team.stacks[-1].shared_by else ""


def _members_text(team: Team, bound: str) -> str:
    each = range_text(team.member_params or [team.params_each or 0], "{:,}".format)
    text = stack_text(team.stacks, f"{bound}{each}")
    return f"{text} {_PRESUMED}" if team.doubts or team.is_presumed else text


def _is_partly_shared(team: Team) -> bool:
    return team.params_each is not None and team.size * team.params_each != team.params


def _trainable_and_size(report: Report, bound: str) -> str:
    whole = report.root.totals
    trainable, params = whole.trainable, whole.params
    if not params:
        return ""
    size = f"{bound}{bytes_text(whole.param_bytes)}"
    if has_only_names(report):
        return f", stored in {size}"
    if trainable in (0, params):
        return f", all {trainability(trainable, params)}, {size}"
    return f", of which {trainable:,} trainable ({percent(trainable, params)}), {size}"


def _team_lines(report: Report, teams: list[Team], room: int) -> Iterator[tuple[str, str]]:
    """As many teams on a line as fit."""
    lines: list[str] = []
    for at, team in enumerate(teams):
        text = _members_text(
            team, at_least(not (report.params_exact or report[team.path].params_exact))
        )
        if _is_partly_shared(team):
            text += ", partly shared"
        if team.name != team.stacks[0].noun or len(teams) > 1:
            text = f"{short_path(printable(team.name), _TEAM_NAME_ROOM)}: {text}"
        if lines and len(lines[-1]) + len(text) + 2 <= room:
            lines[-1] += f"; {text}"
        elif len(lines) < _TEAMS_SHOWN or at == len(teams) - 1:
            lines.append(text)
        else:
            lines.append(f"and {plural(len(teams) - at, 'other teams')}")
            break
    for at, line in enumerate(lines):
        yield "" if at else "Members", line


def _targets(report: Report) -> str:
    return f"{plural(report.target_params, 'params')} in target networks"


def _besides(report: Report) -> Iterator[str]:
    """What the model holds that is not in its params. The full table has a note on each."""
    if report.target_params:
        yield _targets(report)
    if report.buffers:
        yield plural(report.buffers, "buffer values")
    # Every loss keeps a template, which is no news. A file's weights are never left out silently.
    templates = [note.path for note in report.notes if note.code == "unused-template"]
    if templates and report.from_checkpoint:
        yield f"an unused template in {paths_text(templates, 36)}"
    if ties := [note.path for note in report.notes if note.code == "tied"]:
        yield f"tied weights in {paths_text(ties, 36)}, counted once"


def _macs(report: Report, teams: list[Team], room: int) -> str:
    text = f"{at_least(not report.macs_exact)}{report.macs:,}"
    if report.backward_macs is not None:
        backward = f"{at_least(not report.backward_macs_exact)}{report.backward_macs:,}"
        text += f" forward + {backward} backward"
    shapes, batch = report.root.input_shapes, report.batch_size
    inputs = listed([shape_text(shape) for shape in shapes], _INPUTS_SHOWN)
    # The inputs of an ensemble without a template begin with its members, not with the batch.
    if not batch or any(
        batch == (team.size,) and team.weights[0].dim is not None for team in teams if team.weights
    ):
        return f"{text} for input {inputs}" if shapes else text
    text += f" for a batch of {f'{batch[0]:,}' if len(batch) == 1 else shape_text(batch)}"
    with_inputs = f"{text}, input {inputs}"
    return with_inputs if 0 < len(shapes) <= _INPUTS_SHOWN and len(with_inputs) <= room else text


def _memory_lines(memory: Memory, is_step: bool, room: int) -> list[str]:
    """The peak and what it assumes; for a training step, also when it comes and of what."""
    peak = f"{at_least(not memory.exact)}{bytes_text(memory.peak)}"
    basis = f"({printable(memory.device)} kernels; excludes workspace, allocator cache)"
    fit = []
    if memory.estimated:
        peak = f"≈ {peak}" if memory.exact else f"{peak}, roughly,"
        basis, fit = f"(an estimate for {printable(memory.gpu or memory.device)})", [_fit(memory)]
    if not is_step:
        work = "training" if memory.has_backward else "inference"
        return [f"{peak} at peak in {work} {basis}", *fit]
    when = memory.when
    first = f"{peak} at peak" + (f", in {when.phase}" if when else "")
    parts = _parts_text(memory, room)
    left = room - len(parts) - len(", at ")
    if parts and when and when.path and left >= min(len(when.path), 24):
        parts += f", at {short_path(printable(when.path), left)}"
    return list(filter(None, [f"{first} {basis}", parts, *fit]))


def _fit(memory: Memory) -> str:
    reserved = f"≈ {bytes_text(memory.reserved or 0)} reserved"
    if memory.room is None:
        return f"{reserved}, besides what CUDA itself takes"
    verdict = "does not fit"
    if (memory.reserved or 0) <= memory.room:
        verdict = "fits" if memory.exact else "may fit"
    return f"{reserved}: {verdict} into the {bytes_text(memory.room)} that CUDA leaves free"


def _parts_text(memory: Memory, room: int) -> str:
    """The largest parts and the gradients by name, and the rest as one."""
    parts = sorted((part for part in memory.at_peak if part[1]), key=lambda part: -part[1])
    text = ""
    for named in range(len(parts), 0, -1):
        shown = [part for at, part in enumerate(parts) if at < named or part[0] == "gradients"]
        if rest := sum(part[1] for part in parts if part not in shown):
            shown.append(("other", rest))
        text = "= " + " + ".join(f"{bytes_text(n)} {_part_name(name)}" for name, n in shown)
        if len(text) <= room:
            break
    return text


def _part_name(name: str) -> str:
    return "saved activations" if name == "saved" else printable(name)


def note_lines(notes: Sequence[Note], more: str) -> Iterator[tuple[str, str]]:
    """The code and text of the first few notes of each code. ``more`` follows the rest's number."""
    total, shown = Counter(note.code for note in notes), Counter[str]()
    for note in notes:
        shown[note.code] += 1
        if shown[note.code] <= _NOTES_PER_CODE:
            text = f"{note.path}: {note.message}" if note.path else note.message
            yield printable(note.code), printable(text)
        elif shown[note.code] == total[note.code]:
            yield printable(note.code), f"and {total[note.code] - _NOTES_PER_CODE:,} {more}"


def paths_text(paths: Sequence[str], room: int = _PATHS_ROOM) -> str:
    """As many of the paths as fit, and the number of the others."""
    names = [printable(path) or "the model" for path in dict.fromkeys(paths)]
    names[0] = short_path(names[0], room)
    too_wide = (n for n in range(1, _PATHS_LISTED) if width_of(", ".join(names[: n + 1])) > room)
    return listed(names, next(too_wide, _PATHS_LISTED))
