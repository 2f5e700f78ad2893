"""The table as a collapsible HTML tree."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.resources import files

import jinja2

from vmapinfo.layer import Stack
from vmapinfo.render import footer
from vmapinfo.render.columns import rows_and_columns
from vmapinfo.render.rows import Row
from vmapinfo.render.words import plural, printable
from vmapinfo.report import Report

# Levels start open for as long as the open rows stay under this number.
_OPEN_ROWS = 60


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(files(__package__).joinpath("summary.html").read_text("utf-8"))


def to_html(
    report: Report, depth: int | None, keys: Sequence[str] | None, expand: bool, page: bool = False
) -> str:
    top, columns = rows_and_columns(report, depth, keys, expand)
    rows = [row for row, _, _ in top.walk()]
    cells = {id(row): [column.cell(row, report) for column in columns] for row in rows}
    widths = [
        max(
            len(line)
            for text in (column.header, *(row[at] for row in cells.values()))
            for line in text.split("\n")
        )
        for at, column in enumerate(columns)
    ]

    def share(row: Row, key: str) -> float:
        part, whole = {
            "params": (row.totals.params, report.params),
            "macs": (row.totals.macs, report.macs),
        }.get(key, (0, 0))
        return 100 * part / whole if whole else 0

    return _template().render(
        page=page,
        top=top,
        columns=columns,
        widths=widths,
        cells=lambda row: cells[id(row)],
        share=share,
        kind=_kind,
        badges=_badges,
        open_levels=_open_levels(top),
        totals=list(footer.totals(report)),
        notes=list(footer.notes(report)),
        health=footer.health(report),
        health_headers=footer.HEALTH_HEADERS,
    )


def _kind(row: Row) -> str:
    if not (row.stacks and row.layer):
        return row.what
    return printable(row.layer.type)


def _badges(row: Row) -> list[tuple[str, str]]:
    """Each badge's style and text."""
    badges = [_stack_badge(stack) for stack in row.stacks]
    if row.stacks and row.run > 1:
        badges.append(("tag", f"{row.run:,} in a row"))
    if row.totals.params and not row.totals.trainable:
        badges.append(("tag", "frozen"))
    return badges + [("tag", tag) for tag in row.tags]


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
