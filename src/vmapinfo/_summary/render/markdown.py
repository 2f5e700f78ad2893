"""The full table as GitHub-flavoured Markdown."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from vmapinfo._summary.render.labels import functions_text
from vmapinfo._summary.render.stats import STATS_HEADERS
from vmapinfo._summary.render.table import full_table
from vmapinfo._summary.report import Report

# An underscore inside a word is never markup. The last two stop bare links and mentions.
_MARKUP = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|@")
_FOOTER_ROOM = 160
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", text).translate(_ENTITIES)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def to_markdown(report: Report, depth: int | None, keys: Sequence[str] | None, expand: bool) -> str:
    table = full_table(report, depth, keys, expand, _FOOTER_ROOM)
    columns = table.columns
    lines = [
        _line(["Layer", *(column.header for column in columns)]),
        _line([":--", *("--:" if column.numeric else ":--" for column in columns)]),
    ]
    for row, prefix, _ in table.top.walk():
        title = ": ".join(filter(None, [row.name, row.what])) + row.bracketed(row.config)
        tags = f"({', '.join(row.tags)})" if row.tags else ""
        label = " ".join(filter(None, [title, tags, row.keys, functions_text(row)]))
        cells = [(column, column.cell(row, report).replace("\n", ", ")) for column in columns]
        figures = (_text(cell) if column.key == "dtype" else cell for column, cell in cells)
        lines.append(_line([prefix.replace(" ", "\u00a0") + _text(label), *figures]))
    lines.append("")
    for name, (text,) in table.totals:
        lines.append(f"- **{name}** {_text(text)}" if name else f"  {_text(text)}")
    lines += [f"- *{_text(code)}*: {_text(text)}" for code, (text,) in table.notes]
    if table.stats:
        lines += ["", _line(STATS_HEADERS), _line([":--"] * len(STATS_HEADERS))]
        lines += [_line(map(_text, row)) for row in table.stats]
    return "\n".join(lines) + "\n"
