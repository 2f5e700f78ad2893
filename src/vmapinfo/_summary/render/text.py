"""Lays a table out as text of a given width, plain or in colour."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from vmapinfo._base.garbage import collection_paused
from vmapinfo._base.words import SMALLEST_ROUNDED, encodable
from vmapinfo._summary.render import labels
from vmapinfo._summary.render.columns import MEASURED_KEYS, ROUNDED_SIZE, SIZE, cells_of
from vmapinfo._summary.render.grid import (
    FRAME_LINES,
    GAP,
    Cells,
    Entry,
    Grid,
    Line,
    clip,
    framed,
    hanging,
    pad,
    plain,
    short_paths,
    width_of,
)
from vmapinfo._summary.render.labels import GUIDE, SHORTEST_LINE, Label
from vmapinfo._summary.render.rows import Branch, Row
from vmapinfo._summary.render.stats import STATS_HEADERS, StatsRow
from vmapinfo._summary.render.table import (
    FOOTER_INDENT,
    LEGEND,
    WIDTH,
    Overview,
    Table,
    full_table,
    legend_entries,
)
from vmapinfo._summary.report import Report

# The columns that may be left out, in order. The shapes and the params always stay.
_DROPS = (
    "macs_share", "targets", "dtype", "backward_macs", "macs", "saved_bytes", "trainable",
    "output_max", "dormant", "grad_rms", "output_rms", "time_share", "backward_time", "time",
)  # fmt: skip
# The share of labels that may take a second line before such a column goes.
_WRAPPED, _WRAPPED_FOR_SHARE, _WRAPPED_FOR_LAST = 0.25, 0.1, 0.6
_SHORTEST_LABEL, _ROOMY_LABEL = 30, 40  # in the full table
_SHALLOW_INDENT = 6
_SEE_FULL, _NO_ROOM = "see table() or --full", "No room"
_SHORTEST_WEIGHT, _LONGEST_REMARK = 30, 36
_STYLES = {
    "header": "bold",
    "lines": "dim",
    "type": "cyan",
    "stack": "bold magenta",
    "config": "dim",
    "tag": "yellow",
    "keys": "green",
    "note": "yellow",
}


def to_text(
    report: Report, depth: int | None, keys: Sequence[str] | None, expand: bool, compact: bool
) -> str:
    with collection_paused():
        return "\n".join(plain(_lay_out(report, depth, keys, expand, compact, None)))


def show(
    report: Report, depth: int | None, keys: Sequence[str] | None, expand: bool, compact: bool
) -> None:
    from rich.console import Console
    from rich.text import Text

    console = Console(highlight=False)
    lines = []
    for line in _lay_out(report, depth, keys, expand, compact, console.width):
        # Text is never read as markup, so brackets in names stay as they are.
        texts = encodable("\0".join([text for text, _ in line]), console.encoding).split("\0")
        styles = [_STYLES.get(style, "") for _, style in line]
        lines.append(Text.assemble(*zip(texts, styles, strict=False)))
        lines[-1].rstrip()
    console.print(Text("\n").join(lines), soft_wrap=True)


def _lay_out(
    report: Report,
    depth: int | None,
    keys: Sequence[str] | None,
    expand: bool,
    compact: bool,
    terminal_width: int | None,
) -> list[Line]:
    width = terminal_width or WIDTH
    if compact and not expand:
        return _overview(report, depth, keys, min(width, WIDTH))
    table = full_table(report, depth, keys, expand, width - FOOTER_INDENT)
    lines = _full_layers(report, table, width, keys is None, may_drop=terminal_width is not None)
    lines += hanging(_wrapped(table.totals, width), "header")
    if table.stats:
        lines += [[], *_full_stats(table.stats, width)]
    if table.notes:
        lines += [[], *hanging(_wrapped(_bracketed(table.notes), width), "note")]
    return lines


def _overview(
    report: Report, depth: int | None, keys: Sequence[str] | None, width: int
) -> list[Line]:
    overview = Overview(report, depth, keys, width)
    most_rows = overview.row_lines
    while True:
        table = overview.table(most_rows, _SEE_FULL)
        lines = _overview_layers(report, table, width, by_default=keys is None)
        taken = len(lines) - FRAME_LINES
        if taken <= overview.row_lines or most_rows == 1:
            break
        # Some labels took several lines, so there is room for fewer rows.
        most_rows = max(len(table.top.flat()) * overview.row_lines // taken, 1)
    table = overview.with_stats(table, taken, _SEE_FULL)
    lines += hanging(table.totals, "header")
    if table.stats or table.stats_left_out:
        lines.append([])
    if table.stats:
        lines += _overview_stats(table.stats, width)
    if table.stats_left_out:
        lines.append([(clip(table.stats_left_out, width), "config")])
    if table.notes:
        lines += [[], *hanging(_bracketed(table.notes), "note")]
    return lines


def _overview_layers(report: Report, table: Table, width: int, by_default: bool) -> list[Line]:
    """The rows between their rules. Columns that had no room are named in the table's totals.

    To fit, it indents less, rounds the params, and leaves out columns. Labels then wrap.
    """
    tree = table.top.walk()
    rows = [row for row, _, _ in tree]
    one_liners = list(map(labels.one_line_label, rows))
    grid = Grid(1 + len(rows), [cells_of(c, rows, report, one_line=True) for c in table.columns])

    def too_wide() -> list[tuple[int, Row]]:
        room, pairs = width - grid.width, zip(tree, one_liners, strict=True)
        return [(len(p), row) for (row, p, _), (_, used) in pairs if len(p) + used > room]

    if too_wide():
        if _deepest_indent(tree) > _SHALLOW_INDENT:
            tree = table.top.walk(step=2)
        if by_default and report.params >= SMALLEST_ROUNDED and too_wide():
            grid.replace(cells_of(ROUNDED_SIZE, rows, report))
        if by_default and (cramped := too_wide()):
            needs = [indent + labels.needed_room(row) for indent, row in cramped]
            least = max([indent + labels.least_room(row) for indent, row in cramped])
            if left_out := _drop_columns(grid, width, needs, least):
                _name_lost_columns(table, grid, left_out, max(width - FOOTER_INDENT, SHORTEST_LINE))
    room = max(width - grid.width, SHORTEST_LINE)
    fitted = []
    for (row, prefix, _), (line, used) in zip(tree, one_liners, strict=True):
        fits = len(prefix) + used <= room and not row.is_closed
        left = room - len(prefix)
        label = [(line, used)] if fits else labels.overview_label(row, left)
        fitted.append(labels.with_functions(label, row, left) if row.functions else label)
    return _draw(tree, fitted, grid)


def _name_lost_columns(table: Table, grid: Grid, left_out: str, room: int | None) -> None:
    """The legend then explains only the columns that are left."""
    table.totals[:] = [
        *(entry for entry in table.totals if entry[0] != LEGEND),
        *legend_entries([column.key for column in grid.columns], room),
        (_NO_ROOM, [clip(left_out, room) if room else left_out]),
    ]


def _deepest_indent(tree: list[Branch]) -> int:
    return max([len(prefix) for _, prefix, _ in tree])


def _drop_columns(grid: Grid, width: int, needs: list[int], least: int) -> str:
    """Makes ``least`` room, and what most labels need. Says which columns went, if any."""
    headers = {column.key: column.texts[0] for column in grid.columns}
    spare, left_out = [key for key in _DROPS if key in headers], []
    for key in spare:
        tolerated = _WRAPPED_FOR_LAST if key in (spare[-1], *MEASURED_KEYS) else _WRAPPED
        if key == "macs_share":
            tolerated = _WRAPPED_FOR_SHARE
        elif key == "trainable":  # it is there only if a part trains, and then matters most
            tolerated = 1
        room = width - grid.width
        wrapped = sum([need > room for need in needs]) / (grid.height - 1)
        if wrapped > tolerated or room < least:
            grid.drop(key)
            left_out.append(headers[key].removesuffix(" all"))
    what = "the columns" if left_out[1:] else "the column"
    return f"for {what} {', '.join(left_out)}; see table()" if left_out else ""


def _draw(tree: list[Branch], fitted: list[Label], grid: Grid) -> list[Line]:
    """A row takes as many lines as its label or its cells need."""
    header, *figures = grid.rows()
    body: list[tuple[Line, int, str]] = []
    for (row, prefix, indent), label, cells in zip(tree, fitted, figures, strict=True):
        if len(label) == 1 and "\n" not in cells:
            ((line, used),) = label
            body.append(([(prefix, "lines"), *line], len(prefix) + used, cells))
            continue
        for part, text in zip_longest(label, cells.split("\n")):
            line, used = part or ([], 0)
            body.append(([(prefix, "lines"), *line], len(prefix) + used, text or ""))
            prefix = indent + (GUIDE if row.visible_children else "  ")
    return framed("Layer", header, body)


def _overview_stats(rows: list[StatsRow], width: int) -> Iterator[Line]:
    """Paths are shortened to make room, and then columns go, from the left."""
    paths, grid, remarks = _stats_columns(rows)
    longest = max(map(width_of, paths))
    room = width - min(max(map(len, remarks)), _LONGEST_REMARK, width // 3) - len(GAP)
    while grid.columns and room - grid.width < min(longest, _SHORTEST_WEIGHT):
        grid.drop(grid.columns[0].key)
    path_width = min(room - grid.width, longest)
    paths = short_paths(paths, path_width)
    for at, (path, figures, remark) in enumerate(zip(paths, grid.rows(), remarks, strict=True)):
        text = pad(path, path_width) + figures + GAP
        yield _stats_line(text, clip(remark, width - width_of(text)), is_header=at == 0)


def _full_layers(
    report: Report, table: Table, width: int, by_default: bool, may_drop: bool
) -> list[Line]:
    """Like ``_overview_layers``. No figure is rounded, and only a terminal loses columns."""
    tree = table.top.walk()
    rows = [row for row, _, _ in tree]
    grid = Grid(1 + len(rows), [cells_of(column, rows, report) for column in table.columns])
    if by_default and width - grid.width < _ROOMY_LABEL:
        grid.drop("params_each")
        grid.replace(cells_of(SIZE, rows, report))
        if may_drop and (left_out := _drop_columns(grid, width, [], _SHORTEST_LABEL)):
            _name_lost_columns(table, grid, left_out, None)
    room = max(width - grid.width, _SHORTEST_LABEL)
    if _deepest_indent(tree) + SHORTEST_LINE + 3 > room:
        tree = table.top.walk(step=2)
    room = max(room, SHORTEST_LINE + _deepest_indent(tree))
    return _draw(tree, [labels.full_label(row, room - len(p)) for row, p, _ in tree], grid)


def _full_stats(rows: list[StatsRow], width: int) -> Iterator[Line]:
    """Nothing is cut. Long paths become headings, and a long remark gets lines of its own."""
    paths, grid, remarks = _stats_columns(rows)
    headings = [""] * len(paths)
    if max(map(width_of, paths)) + grid.width + len(GAP + "stands out: 0") > width:
        parts = [path.rsplit(".", 2) for path in paths]
        headings = [part[0] if len(part) == 3 else "" for part in parts]
        paths = [f"  .{p[1]}.{p[2]}" if len(p) == 3 else ".".join(p) for p in parts]
    path_width = max(map(width_of, paths))
    for at, (path, figures, remark) in enumerate(zip(paths, grid.rows(), remarks, strict=True)):
        if headings[at] and headings[at] != headings[at - 1]:
            yield [(headings[at], "name")]
        text = pad(path, path_width) + figures
        if len(text + GAP + remark) <= width:
            yield _stats_line(text + GAP, remark, is_header=at == 0)
            continue
        yield _stats_line(text, "", is_header=at == 0)
        if at and remark:
            for part in textwrap.wrap(f"└─ stands out: {remark}", max(width, SHORTEST_LINE)):
                yield [(part, "note")]


def _stats_columns(rows: list[StatsRow]) -> tuple[Sequence[str], Grid, Sequence[str]]:
    """The paths, figures and remarks, each under its header. Empty columns are left out."""
    paths, *figures, remarks = zip(STATS_HEADERS, *rows, strict=True)
    grid = Grid(len(paths), [Cells(texts[0], texts) for texts in figures if any(texts[1:])])
    return paths, grid, remarks if any(remarks[1:]) else [""] * len(paths)


def _stats_line(text: str, remark: str, is_header: bool) -> Line:
    if is_header:
        return [(text, "header"), (remark, "header")]
    return [(text, "figures"), (remark, "note")]


def _bracketed(notes: list[Entry]) -> list[Entry]:
    return [(f"[{code}]", lines) for code, lines in notes]


def _wrapped(entries: list[Entry], width: int) -> list[Entry]:
    """Breaks each entry's one line at spaces, and loses none of it."""
    room = max(width - max(len(label) for label, _ in entries) - len(GAP), SHORTEST_LINE)
    wrapper = textwrap.TextWrapper(room, break_long_words=False, break_on_hyphens=False)
    return [
        (label, [text] if len(text) <= room else wrapper.wrap(text)) for label, (text,) in entries
    ]
