"""The result of ``compare_members`` as text, scalars, CSV and JSON."""

from __future__ import annotations

import functools
import json
import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from statistics import median
from typing import Any

from vmapinfo._base.words import plural, printable, range_text
from vmapinfo._summary.comparison import Matrix, PerMember, TeamComparison
from vmapinfo._summary.layer import Note
from vmapinfo._summary.member_names import member_name, stack_text
from vmapinfo._summary.render.columns import DORMANT
from vmapinfo._summary.render.footer import note_lines
from vmapinfo._summary.render.grid import GAP, Cells, Grid, framed, plain, width_of
from vmapinfo._summary.render.records import csv_text
from vmapinfo._summary.render.stats import outliers
from vmapinfo._summary.render.table import FOOTER_INDENT, WIDTH

HEADERS = {
    "weight_norm": "Weight norm",
    "grad_norm": "Grad norm",
    "dormant": "Dormant",
    "saturated": "Saturated",
    "spread": "Output std",
}
SHARES = ("dormant", "saturated")
_MEANINGS = {
    "dormant": DORMANT,
    "saturated": "tanh or sigmoid units stuck at a bound",
    "spread": "how much a member's output varies with its input",
}
MORE_NOTES = "more, in members.notes."
_ALL_ROWS, _STANDOUTS = 16, 8
_SHARE_STANDS_OUT = 0.25  # above the team's median


def to_text(teams: Sequence[TeamComparison], notes: Sequence[Note], expand: bool) -> str:
    blocks = [_block(team, expand) for team in teams]
    remarks = note_lines(notes, MORE_NOTES)
    blocks.append([line for code, text in remarks for line in _wrap(f"[{code}]{GAP}", text)])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _block(team: TeamComparison, expand: bool) -> list[str]:
    names, *columns = zip(*member_rows(team, expand), strict=True)
    numeric = len(columns_of(team))  # the nearest member comes after the figures
    cells = [Cells(texts[0], texts, at < numeric) for at, texts in enumerate(columns)]
    header, *figures = Grid(len(names), cells).rows()
    body = [([(n, "name")], width_of(n), text) for n, text in zip(names[1:], figures, strict=True)]
    table = plain(framed("", header, body))
    below = [
        line for name, text in footer(team) for line in _wrap(f"{name:<{FOOTER_INDENT}}", text)
    ]
    if not below:
        table.pop()  # the closing rule
    return [*_wrap("", heading(team)), *table, *below]


def _wrap(label: str, text: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=label, subsequent_indent=" " * len(label))


def columns_of(team: TeamComparison) -> dict[str, PerMember]:
    return dict(team.figures.columns()) | ({"spread": team.spread} if team.spread else {})


def figure_text(name: str, value: float) -> str:
    if name in SHARES and math.isfinite(value):
        return f"{value:.0%}" if not 0 < value < 0.01 else "<1%"
    return f"{value:,.0f}" if 999.5 <= value < 1e6 else f"{value:.3g}"


def name_of(team: TeamComparison, member: int) -> str:
    return member_name(team.stacks, member) or "shared"


def heading(team: TeamComparison) -> str:
    parts = [plural(stack.size, stack.noun) for stack in team.stacks if stack.shared_by is None]
    parts += [f"one net, {stack_text([stack], '')}" for stack in team.stacks if stack.shared_by]
    counts = " × ".join(parts) + (" (presumed)" if team.is_presumed else "")
    title = team.path if team.name in ("", team.stacks[0].noun) else team.name
    return f"{printable(title)}: {counts}" if title else counts


def member_rows(team: TeamComparison, expand: bool = False) -> list[list[str]]:
    """The headers, and a row for each member; for a large team, the range and the outliers."""
    columns, nearest = columns_of(team), team.nearest
    measure = "behaviour" if team.output_distance else "weights"
    rows = [["", *(HEADERS[name] for name in columns), f"Nearest in {measure}"]]
    shown, rest = list(range(team.size)), 0
    if team.size > _ALL_ROWS and not expand:
        striking = _standing_out(team)
        shown, rest = sorted(striking[:_STANDOUTS]), len(striking) - _STANDOUTS
        spans = [_span(name, column) for name, column in columns.items()]
        rows.append([f"all {team.size:,}", *spans, _span("", [p[1] for p in nearest if p])])
    for at in shown:
        figures = [figure_text(name, column[at]) for name, column in columns.items()]
        pair = nearest[at]
        neighbour = f"{name_of(team, pair[0])} at {figure_text('', pair[1])}" if pair else ""
        rows.append([name_of(team, at), *figures, neighbour])
    if rest > 0:
        rows.append([f"and {rest:,} more", *[""] * (len(rows[0]) - 1)])
    return rows if any(nearest) else [row[:-1] for row in rows]


def _standing_out(team: TeamComparison) -> list[int]:
    """Those that a note names, and then those that lie far from the rest in any column."""
    found = list(team.flagged)
    for name, column in columns_of(team).items():
        finite = [value for value in column if math.isfinite(value)]
        if name not in SHARES:
            found += outliers(column)
        elif finite:
            limit = median(finite) + _SHARE_STANDS_OUT
            found += [at for at, value in enumerate(column) if value > limit]
    found += outliers([pair[1] if pair else math.nan for pair in team.nearest])
    return list(dict.fromkeys(found))


def _span(name: str, values: Sequence[float]) -> str:
    return range_text(values, functools.partial(figure_text, name)) or "nan"


def footer(team: TeamComparison) -> Iterator[tuple[str, str]]:
    if team.size > 1:
        yield from _distances(team)
    if explained := [name for name in columns_of(team) if name in _MEANINGS]:
        yield "Legend", "; ".join(f"{HEADERS[name]} = {_MEANINGS[name]}" for name in explained)


def _distances(team: TeamComparison) -> Iterator[tuple[str, str]]:
    if team.weight_distance:
        yield "Weights", f"{_span('', _pairs(team.weight_distance))} apart"
    if team.output_distance and (diversity := team.diversity) is not None:
        apart = _span("", _pairs(team.output_distance))
        yield "Behaviour", f"{apart} apart: {printable(team.compared)}"
        yield "Diversity", f"{figure_text('', diversity)}, the mean distance in behaviour"


def _pairs(matrix: Matrix) -> list[float]:
    return [value for at, row in enumerate(matrix) for value in row[:at]]


def to_scalars(teams: Sequence[TeamComparison]) -> dict[str, float]:
    scalars: dict[str, float] = {}
    for team in teams:
        for key, figures in zip(team.keys, _member_scalars(team), strict=True):
            scalars |= {f"{key}/{name}": value for name, value in figures.items()}
        if team.size > 1 and (diversity := team.diversity) is not None:
            start = team.keys[0].split("/")[: -len(team.stacks)]
            scalars["/".join([*start, "diversity"])] = diversity
    return scalars


def _member_scalars(team: TeamComparison) -> list[dict[str, float]]:
    columns = columns_of(team)
    return [
        {name: column[at] for name, column in columns.items()}
        | ({"nearest_distance": pair[1]} if pair else {})
        for at, pair in enumerate(team.nearest)
    ]


def to_csv(teams: Sequence[TeamComparison]) -> str:
    records = []
    for team in teams:
        rows = zip(_member_scalars(team), team.nearest, strict=True)
        for at, (figures, pair) in enumerate(rows):
            who = {"team": team.path, "member": name_of(team, at)}
            records.append({**who, **figures, "nearest": pair and name_of(team, pair[0])})
    return csv_text(["team", "member", *HEADERS, "nearest", "nearest_distance"], records)


def to_json(teams: Sequence[TeamComparison], notes: Sequence[Note]) -> str:
    data = [{**vars(team), "diversity": team.diversity} for team in teams]
    return json.dumps(_strict({"teams": data, "notes": notes}), allow_nan=False)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become null."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, (tuple, list)):
        return list(map(_strict, value))
    if isinstance(value, dict):
        return {key: _strict(part) for key, part in value.items()}
    return _strict(asdict(value)) if hasattr(value, "__dataclass_fields__") else value
