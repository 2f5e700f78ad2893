"""A table as a collapsible HTML tree, with a plot of the memory over a training step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import jinja2

from vmapinfo.layer import Stack
from vmapinfo.render.columns import one_line_cells
from vmapinfo.render.grid import longest_line
from vmapinfo.render.labels import essential_config
from vmapinfo.render.rows import Row
from vmapinfo.render.stats import STATS_HEADERS
from vmapinfo.render.table import WIDTH, Overview, Table, full_table
from vmapinfo.report import Memory, Report
from vmapinfo.words import at_least, bytes_text, plural, printable, stacks_text

# Levels start open for as long as the open rows stay under this number.
_OPEN_ROWS = 60
_FOOTER_ROOM = 120
_PLOT_WIDTH, _PLOT_HEIGHT = 640, 120
_LETTER_WIDTH = 7


@functools.cache
def template(name: str) -> jinja2.Template:
    """One of ``templates/``. It escapes all text that it is given."""
    loader = jinja2.PackageLoader("vmapinfo.render")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template(name)


def to_html(
    report: Report, depth: int | None, keys: Sequence[str] | None, expand: bool, compact: bool
) -> str:
    """The overview keeps the rows that its text has no room for, collapsed."""
    if compact and not expand:
        return _fragment(report, _overview(report, depth, keys, "see to_html() or table()"), True)
    return _fragment(report, full_table(report, depth, keys, expand, _FOOTER_ROOM), False)


def to_page(report: Report, depth: int | None, keys: Sequence[str] | None, expand: bool) -> str:
    """The overview, above the full table, which opens on a click."""
    full = full_table(report, depth, keys, expand, _FOOTER_ROOM)
    if expand:
        return _fragment(report, full, False, page=True)
    overview = _overview(report, depth, keys, "see the full table below")
    below = _fragment(report, full, False, is_nested=True)
    return _fragment(report, overview, True, page=True, full_table=below)


def _fragment(report: Report, table: Table, is_overview: bool, **options: object) -> str:
    top, columns = table.top, table.columns
    rows = [top]
    for row in rows:
        rows += row.children
    by_column = [
        one_line_cells(column, rows, report)
        if is_overview
        else [column.cell(r, report) for r in rows]
        for column in columns
    ]
    cells = {row: [texts[at] for texts in by_column] for at, row in enumerate(rows)}
    widths = [
        longest_line([column.header, *texts])
        for column, texts in zip(columns, by_column, strict=True)
    ]
    open_levels = len(rows) if is_overview else _open_levels(top)

    def share(row: Row, key: str) -> float:
        part, whole = {
            "params": (row.totals.params, report.params),
            "macs": (row.totals.macs, report.macs),
            "backward_macs": (row.totals.backward_macs, report.backward_macs),
            "saved_bytes": (row.totals.saved_bytes, report.root.saved_bytes),
        }.get(key, (0, 0))
        return 100 * part / whole if whole else 0

    return template("summary.html").render(
        table._asdict(),
        title=top.what,
        widths=widths,
        cells=cells,
        share=share,
        kind=_kind,
        config=lambda row: essential_config(row.type, row.config) if is_overview else row.config,
        badges=_badges,
        open_levels=open_levels,
        stats_headers=STATS_HEADERS,
        plot=_plot(report.memory) if report.backward_macs is not None else None,
        **options,
    )


def _overview(
    report: Report, depth: int | None, keys: Sequence[str] | None, how_to_open: str
) -> Table:
    overview = Overview(report, depth, keys, WIDTH)
    table = overview.table(overview.row_lines, how_to_open)
    return overview.with_stats(table, len(table.top.flat()), how_to_open)


def _kind(row: Row) -> str:
    if row.keys_replace_type:
        return ""
    return row.type if row.stacks else row.what


def _badges(row: Row) -> list[tuple[str, str]]:
    """Each badge's style and text."""
    badges = [_stack_badge(stack) for stack in row.stacks]
    if row.stacks and row.run > 1:
        badges.append(("tag", f"{row.run:,} in a row"))
    if row.stacks_inside:
        badges.append(("stack", f"with {stacks_text(row.stacks_inside)}"))
    if row.totals.params and not row.totals.trainable:
        badges.append(("tag", "frozen"))
    return badges + [("tag", tag) for tag in (row.distribution, *row.tags) if tag]


def _stack_badge(stack: Stack) -> tuple[str, str]:
    if stack.shared_by is None:
        return "stack", f"× {plural(stack.size, stack.noun)}"
    return "shared", f"shared by {plural(stack.shared_by, stack.noun)}"


def _open_levels(top: Row) -> int:
    level, shown, levels = top.children, 1 + len(top.children), 1
    while level:
        level = [child for row in level for child in row.children]
        shown += len(level)
        if shown > _OPEN_ROWS:
            break
        levels += 1
    return levels


class Bar(NamedTuple):
    """One moment of the step, in the plot's pixels."""

    x: float
    width: float
    height: float
    phase: str
    tooltip: str
    is_peak: bool


class Plot(NamedTuple):
    """What the HTML template needs to draw the memory over a step."""

    bars: list[Bar]
    phases: list[tuple[float, str]]
    """Where each phase starts, and its name if there is room for that."""
    peak: str
    """The peak in words, with its moment."""
    top: str
    """The label at the top of the axis."""
    width: int = _PLOT_WIDTH
    height: int = _PLOT_HEIGHT


def _plot(memory: Memory | None) -> Plot | None:
    if memory is None or len(memory.timeline) < 2 or not memory.peak:
        return None
    width = _PLOT_WIDTH / len(memory.timeline)
    peak_at = max(range(len(memory.timeline)), key=lambda at: memory.timeline[at].nbytes)
    bars = [
        Bar(
            at * width,
            width,
            _PLOT_HEIGHT * moment.nbytes / memory.peak,
            moment.phase,
            f"{bytes_text(moment.nbytes)} in {moment.phase}"
            + (f", at {printable(moment.path)}" if moment.path else ""),
            at == peak_at,
        )
        for at, moment in enumerate(memory.timeline)
    ]
    starts = [(next(run).x, phase) for phase, run in groupby(bars, key=lambda bar: bar.phase)]
    ends = [x for x, _ in starts[1:]] + [float("inf")]
    phases = [
        (x, name if end - x > _LETTER_WIDTH * len(name) else "")
        for (x, name), end in zip(starts, ends, strict=True)
    ]
    peak = f"peak {at_least(not memory.exact)}{bars[peak_at].tooltip}"
    return Plot(bars, phases, peak, bytes_text(memory.peak))
