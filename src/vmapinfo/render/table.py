"""Lays the rows out as plain text of a given width."""

from __future__ import annotations

import functools
import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from vmapinfo.garbage import collection_paused
from vmapinfo.render import footer
from vmapinfo.render.columns import rows_and_columns
from vmapinfo.render.rows import Row
from vmapinfo.render.words import arguments, width_of
from vmapinfo.report import Report

WIDTH = 100
_GAP = "  "
_MIN_LABEL = 30
_MIN_TEXT = 20
_DISPENSABLE = ("params_each", "trainable", "targets", "output")
_OBVIOUS_NAMES = re.compile(r"\b(?:in|out)_features=")

# A line is pieces of text, each with the name of its style.
Line = list[tuple[str, str]]


def to_text(report: Report, depth: int | None, columns: Sequence[str] | None, expand: bool) -> str:
    lines = lay_out(report, depth, columns, expand, WIDTH)
    with collection_paused():
        return "\n".join(["".join([text for text, _ in line]).rstrip() for line in lines])


def lay_out(
    report: Report, depth: int | None, keys: Sequence[str] | None, expand: bool, width: int
) -> Iterator[Line]:
    top, columns = rows_and_columns(report, depth, keys, expand)
    rows = list(top.walk())
    cells = [[column.cell(row, report) for column in columns] for row, _, _ in rows]
    widths = [
        max(map(len, "\n".join([column.header, *(row[at] for row in cells)]).split("\n")))
        for at, column in enumerate(columns)
    ]
    for key in _DISPENSABLE if keys is None and width < WIDTH else ():  # a narrow terminal
        at = next((at for at, column in enumerate(columns) if column.key == key), None)
        if at is not None and sum(widths) + len(_GAP) * len(widths) + _MIN_LABEL > width:
            del columns[at], widths[at]
            cells = [row[:at] + row[at + 1 :] for row in cells]
    room = max(width - sum(widths) - len(_GAP) * len(widths), _MIN_LABEL)
    if any(len(prefix) + _MIN_TEXT + 3 > room for _, prefix, _ in rows):  # deep, so indent less
        rows = list(top.walk(step=2))
    labels = [_label(row, prefix, lead, room) for row, prefix, lead in rows]
    used = [[width_of("".join([text for text, _ in line])) for line in label] for label in labels]
    label_width = max(len("Layer"), *(size for sizes in used for size in sizes))
    pattern = "".join(
        f"{_GAP}{{:{'>' if c.numeric else '<'}{w}}}" for c, w in zip(columns, widths, strict=True)
    )
    rule = "─" * (label_width + len(pattern.format(*[""] * len(columns))))

    yield [("Layer".ljust(label_width) + pattern.format(*(c.header for c in columns)), "header")]
    yield [(rule, "lines")]
    for (row, _, lead), label, sizes, texts in zip(rows, labels, used, cells, strict=True):
        if len(label) == 1 and "\n" not in (figures := pattern.format(*texts)):  # most rows
            yield [*label[0], (" " * (label_width - sizes[0]) + figures, "figures")]
            continue
        stacked = list(zip_longest(*[text.split("\n") for text in texts], fillvalue=""))
        for at in range(max(len(label), len(stacked))):
            guide = _guide(row, lead) if at >= len(label) else ""
            line, size = (
                (label[at], sizes[at]) if at < len(label) else ([(guide, "lines")], len(guide))
            )
            if at < len(stacked):
                line.append((" " * (label_width - size) + pattern.format(*stacked[at]), "figures"))
            yield line
    yield [(rule, "lines")]
    yield from _hanging(list(footer.totals(report)), width, "header")
    if health := footer.health(report):
        yield []
        yield from _grid([footer.HEALTH_HEADERS, *health], width)
    if report.notes:
        yield []
        yield from _hanging(
            [(f"[{code}]", text) for code, text in footer.notes(report)], width, "note"
        )


def _guide(row: Row, lead: str) -> str:
    return lead + ("│ " if row.children else "  ")


def _label(row: Row, prefix: str, lead: str, room: int) -> list[Line]:
    """The name is never cut. The config gives way first, then keys and tags move to new lines."""
    style = "stack" if row.stacks else "type"
    name = f"{row.name}: " if row.name else ""
    line = [(prefix, "lines"), (name, "name"), (row.what, style)]
    left = room - len(prefix) - width_of(name + row.what)
    lines = [line]
    guide = _guide(row, lead)
    span = max(room - len(guide), _MIN_TEXT)
    if left < 0 and name:
        line.pop()
        first, *rest = (
            textwrap.wrap(row.what, span, break_long_words=False)
            if width_of(row.what) > span
            else [row.what]
        )
        lines += [[(guide, "lines"), (part, style)] for part in (first, *rest)]
        left = span - width_of(lines[-1][-1][0])
    tags = f"({', '.join(row.tags)})" if row.tags else ""
    if row.config and not (row.stacks and row.stacks[-1].shared_by):
        config = shorten(row.config, left - 2)
        lines[-1].append((config and f"({config})", "config"))
        left -= width_of(config) + 2
    for text, kind in ((tags, "tag"), (row.keys, "keys")) if tags or row.keys else ():
        gap = _GAP if kind == "keys" else " "
        if text and width_of(gap + text) <= left:
            lines[-1].append((gap + text, kind))
            left -= width_of(gap + text)
        elif text:
            parts = _wrap(text, span)
            lines += [[(guide, "lines"), (part, kind)] for part in parts]
            left = 0
    return lines


def _wrap(text: str, room: int) -> list[str]:
    """Keeps a path whole if it fits on a line, and else breaks it after a dot."""
    words = [word.replace(".", ".\0 ") if len(word) > room else word for word in text.split(" ")]
    parts = textwrap.wrap(" ".join(words), room, break_on_hyphens=False)
    return [part.replace("\0 ", "").replace("\0", "") for part in parts]


@functools.lru_cache(maxsize=1024)
def shorten(config: str, room: int) -> str:
    """Drops arguments from the end until the rest fits."""
    if width_of(config) <= room:
        return config
    config = _OBVIOUS_NAMES.sub("", config)
    if width_of(config) <= room:
        return config
    kept = ""
    for argument in arguments(config[: max(room, 0) + 40]):
        if width_of(f"{kept}{argument}, ") >= room:
            break
        kept += f"{argument}, "
    return f"{kept}…" if room > 0 else ""


def _hanging(entries: list[tuple[str, str]], width: int, style: str) -> Iterator[Line]:
    indent = max(len(label) for label, _ in entries) + len(_GAP)
    room = max(width - indent, _MIN_TEXT)
    for label, text in entries:
        parts = (
            [text]
            if len(text) <= room
            else textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
        )
        for at, part in enumerate(parts):
            yield [(("" if at else label).ljust(indent), style), (part, "plain")]


def _grid(rows: list[tuple[str, ...]], width: int) -> Iterator[Line]:
    """Empty columns are left out. A last cell that does not fit goes on a line of its own."""
    *columns, remarks = zip(*rows, strict=True)
    columns = [column for column in columns if any(column[1:])]
    widths = [max(map(width_of, column)) for column in columns]
    figures = sum(widths[1:]) + len(_GAP) * len(widths)
    groups = [""] * len(rows)
    if widths[0] + figures + len("stands out: 0") > width:  # long paths become headings
        parts = [name.rsplit(".", 2) for name in columns[0]]
        groups = [part[0] if len(part) == 3 else "" for part in parts]
        columns[0] = tuple(f"  .{p[1]}.{p[2]}" if len(p) == 3 else ".".join(p) for p in parts)
        widths[0] = max(map(width_of, columns[0]))
    for at, (name, *cells) in enumerate(zip(*columns, strict=True)):
        style = "figures" if at else "header"
        if groups[at] and groups[at] != groups[at - 1]:
            yield [(groups[at], "name")]
        text = name + " " * (widths[0] - width_of(name))
        text += "".join(
            _GAP + cell.rjust(size) for cell, size in zip(cells, widths[1:], strict=True)
        )
        remark = remarks[at] if any(remarks[1:]) else ""
        if len(text + _GAP + remark) <= width:
            yield [(text + _GAP, style), (remark, "note" if at else style)]
            continue
        yield [(text, style)]
        for part in (
            textwrap.wrap(f"└─ stands out: {remark}", max(width, _MIN_TEXT))
            if at and remark
            else ()
        ):
            yield [(part, "note")]
