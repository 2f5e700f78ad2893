"""A table as a collapsible HTML tree, with a plot of the memory over a training step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import jinja2

from vmapinfo._base.words import at_least, bytes_text, plural, printable
from vmapinfo._summary.layer import Stack
from vmapinfo._summary.member_names import stacks_text
from vmapinfo._summary.render.columns import cells_of
from vmapinfo._summary.render.grid import longest_line
from vmapinfo._summary.render.labels import essential_config, functions_text
from vmapinfo._summary.render.rows import Row
from vmapinfo._summary.render.stats import STATS_HEADERS
from vmapinfo._summary.render.table import WIDTH, Overview, Table, full_table
from vmapinfo._summary.report import Memory, Moment, Report

# Levels start open for as long as the open rows stay under this number.
_OPEN_ROWS = 60
_FOOTER_ROOM = 120
_WITH_BARS = {key: key for key in ("params", "macs", "backward_macs", "saved_bytes")}
_WITH_BARS |= {"time": "nanoseconds", "backward_time": "backward_nanoseconds"}
_PLOT_WIDTH, _PLOT_HEIGHT = 640, 120
_LETTER_WIDTH = 7


@functools.cache
def template(name: str) -> jinja2.Template:
    """One of ``templates/``. It escapes all text that it is given."""
    loader = jinja2.PackageLoader("vmapinfo._summary.render")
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
    top = table.top
    rows = [top]
    for row in rows:
        rows += row.children
    cells = [cells_of(column, rows, report, one_line=is_overview).texts for column in table.columns]

    def share(row: Row, key: str) -> float:
        """In percent, for the columns that have bars."""
        whole = getattr(report.root.totals, _WITH_BARS[key]) if key in _WITH_BARS else 0
        return 100 * getattr(row.totals, _WITH_BARS[key]) / whole if whole else 0

    return template("summary.html").render(
        table._asdict(),
        title=top.what,
        widths=list(map(longest_line, cells)),
        cells={row: [texts[at] for texts in cells] for at, row in enumerate(rows, start=1)},
        share=share,
        kind=_kind,
        config=lambda row: essential_config(row.type, row.config) if is_overview else row.config,
        functions=functions_text,
        badges=_badges,
        open_levels=len(rows) if is_overview else _open_levels(top),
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


def _plot(memory: Memory | None) -> dict[str, Any] | None:
    """What the template needs to draw the memory over a step, with a bar for each moment."""
    if memory is None or len(memory.timeline) < 2 or not memory.peak:
        return None
    moments = memory.timeline
    step = _PLOT_WIDTH / len(moments)
    peak_at = max(range(len(moments)), key=lambda at: moments[at].nbytes)
    phases = []  # where each starts, and its name if there is room for that
    for phase, run in groupby(range(len(moments)), lambda at: moments[at].phase):
        bars = list(run)
        has_room = len(bars) * step > _LETTER_WIDTH * len(phase) or bars[-1] == len(moments) - 1
        phases.append((bars[0] * step, phase if has_room else ""))
    return {
        "width": _PLOT_WIDTH,
        "height": _PLOT_HEIGHT,
        "step": step,
        "bars": [(m.phase, _PLOT_HEIGHT * m.nbytes / memory.peak, _tooltip(m)) for m in moments],
        "phases": phases,
        "peak_at": peak_at,
        "peak": f"peak {at_least(not memory.exact)}{_tooltip(moments[peak_at])}",
        "top": bytes_text(memory.peak),
    }


def _tooltip(moment: Moment) -> str:
    text = f"{bytes_text(moment.nbytes)} in {moment.phase}"
    return f"{text}, at {printable(moment.path)}" if moment.path else text
