"""Lays the compact table out as text, with one line for each row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from vmapinfo.layer import Shape
from vmapinfo.render import health
from vmapinfo.render.columns import Column
from vmapinfo.render.labels import Label
from vmapinfo.render.overview import Entry, Overview, overview
from vmapinfo.render.rows import Row
from vmapinfo.render.words import Line, clip, shape_text, short_path, width_of
from vmapinfo.report import Report

_GAP = "  "
_HOW_TO_OPEN = "see table() or --full"
_LONGEST_TEXT_CELL = 22
# In this order, a column goes if it leaves the most indented label less room than this.
_DISPENSABLE = (
    ("params_each", 32), ("output", 26), ("dtype", 24), ("trainable", 24), ("backward_macs", 20),
    ("saved_bytes", 16), ("macs", 12),
)  # fmt: skip
_SHALLOW, _RUNS_ON = 9, 36
_SHORTEST_LABEL, _SHORTEST_WEIGHT, _LONGEST_REMARK = 20, 30, 36


def lay_out(
    report: Report, depth: int | None, keys: Sequence[str] | None, width: int
) -> Iterator[Line]:
    parts = overview(report, depth, keys, width, _HOW_TO_OPEN)
    yield from _table(report, parts, width, may_drop=keys is None)
    yield from _hanging(parts.totals, "header")
    if parts.health or parts.health_left_out:
        yield []
        yield from _health(parts.health, width) if parts.health else ()
        yield from [[(clip(parts.health_left_out, width), "config")]] * bool(parts.health_left_out)
    if parts.notes:
        yield []
        yield from _hanging([(f"[{code}]", lines) for code, lines in parts.notes], "note")


def _shapes(shapes: tuple[Shape, ...]) -> str:
    if len(shapes) <= 1:
        return shape_text(shapes[0]) if shapes else ""
    first = shape_text(shapes[0])
    return f"{len(shapes)} × {first}" if len(set(shapes)) == 1 else f"{first}, …"


def one_line_cells(column: Column, rows: list[Row], report: Report) -> list[str]:
    if column.numeric:
        return [column.cell(row, report) for row in rows]
    if column.key in ("input", "output"):
        texts = [_shapes(column.figure(row)) for row in rows]  # type: ignore[arg-type]
    else:
        texts = [column.cell(row, report) for row in rows]
    return [clip(text, _LONGEST_TEXT_CELL) for text in texts]


def _table(report: Report, parts: Overview, width: int, may_drop: bool) -> Iterator[Line]:
    rows, prefixes, _ = map(list, zip(*parts.top.walk(), strict=True))
    labels = [Label(row, parts.top) for row in rows]
    columns = {column.key: _justified(column, rows, report) for column in parts.columns}
    room = width - sum([len(cells[0]) for cells in columns.values()])
    if _widest(labels, prefixes) > room and max(map(len, prefixes)) > _SHALLOW:
        prefixes = [prefix for _, prefix, _ in parts.top.walk(step=2)]
    if may_drop and (widest := _widest(labels, prefixes)) > room:
        for key, least in _DISPENSABLE:
            is_needed = key == "params_each" and any(row.stacks for row in rows)
            is_tight = room < min(widest, max(map(len, prefixes)) + least)
            if key in columns and is_tight and not is_needed:
                room += len(columns.pop(key)[0])
    room = max(room, _SHORTEST_LABEL)
    header, *figures = map("".join, zip([""] * (len(rows) + 1), *columns.values(), strict=True))
    # A label may run on into empty cells. At need it takes the place of the output's shape, and
    # keys that of "Params each" too, which the stack below them repeats.
    output, each = (len(columns.get(key, [""])[0]) * may_drop for key in ("output", "params_each"))

    lines, label_width = [], len("Layer") + len(_GAP)
    for label, prefix, text in zip(labels, prefixes, figures, strict=True):
        blank, own = _blank_start(text), room - len(prefix)
        pieces, size = label.whole, label.width
        kept = text
        if size > own + blank:
            spare = output + each * (label.row.is_told_by_keys and "dtype" not in columns)
            pieces, size = label.fitted(own + blank, own + _blank_start(_blanked(text, spare)))
            if size > own + blank:
                kept = _blanked(text, output)
            if size > own + _blank_start(kept):
                kept = _blanked(text, spare)
        end = len(prefix) + size
        label_width = max(label_width, min(end, room))
        lines.append((prefix, pieces, end, kept))

    rule = [("─" * (label_width + len(header)), "lines")]
    yield [("Layer".ljust(label_width) + header, "header")]
    yield rule
    for prefix, pieces, end, text in lines:
        yield [(prefix, "lines"), *pieces, ((" " * label_width + text)[end:], "figures")]
    yield rule


def _justified(column: Column, rows: list[Row], report: Report) -> list[str]:
    """The header and the cells at one width, each after a gap."""
    cells = [column.header, *one_line_cells(column, rows, report)]
    size = max(map(len, cells))
    justify = str.rjust if column.numeric else str.ljust
    return [_GAP + justify(cell, size) for cell in cells]


def _widest(labels: list[Label], prefixes: list[str]) -> int:
    """The room that labels want. Those with keys or tags can run on, or be shortened."""
    pairs = zip(labels, prefixes, strict=True)
    return max(
        [len(p) + (min(x.width, _RUNS_ON) if x.keys or x.tags else x.width) for x, p in pairs]
    )


def _blanked(figures: str, width: int) -> str:
    return " " * width + figures[width:]


def _blank_start(figures: str) -> int:
    """How much of the cells' space is free for the label."""
    rest = figures.lstrip()
    return max(len(figures) - len(rest) - len(_GAP) * bool(rest), 0)


def _hanging(entries: list[Entry], style: str) -> Iterator[Line]:
    indent = max([len(label) for label, _ in entries]) + len(_GAP)
    for label, lines in entries:
        for at, line in enumerate(lines):
            yield [(("" if at else label).ljust(indent), style), (line, "plain")]


def _health(rows: list[health.HealthRow], width: int) -> Iterator[Line]:
    """Paths are shortened to make room, and then the mean and the deviation go."""
    names, *columns, remarks = zip(health.HEADERS, *rows, strict=True)
    columns = [column for column in columns if any(column[1:])]
    remarks = remarks if any(remarks[1:]) else ("",) * len(names)
    longest = max(map(width_of, names))
    remark_room = min(max(map(len, remarks)), _LONGEST_REMARK, width // 3)

    def room() -> int:
        return width - remark_room - sum(max(map(len, c)) + len(_GAP) for c in columns) - len(_GAP)

    while columns and room() < min(longest, _SHORTEST_WEIGHT):
        del columns[0]
    name_room = min(room(), longest)
    for at, (name, remark) in enumerate(zip(names, remarks, strict=True)):
        text = short_path(name, name_room)
        text += " " * (name_room - width_of(text))
        text += "".join(_GAP + c[at].rjust(max(map(len, c))) for c in columns) + _GAP
        left = width - width_of(text)
        yield [
            (text, "figures" if at else "header"),
            (clip(remark, left), "note" if at else "header"),
        ]
