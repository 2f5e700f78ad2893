"""Chooses what a table holds, for every format: the full table, or the overview.

The overview is what ``print`` and ``compact=True`` give. It fits any model on one screen.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from vmapinfo._base.words import plural, printable
from vmapinfo._summary.layer import FAULTS, Note
from vmapinfo._summary.render.columns import (
    Column,
    check_columns,
    choose_columns,
    legend,
    wanted_keys,
    with_one_size,
)
from vmapinfo._summary.render.fold import OverviewRows, full_rows
from vmapinfo._summary.render.footer import note_lines, paths_text, total_lines
from vmapinfo._summary.render.grid import FRAME_LINES, Entry, clip, width_of, wrap
from vmapinfo._summary.render.rows import Row, check_depth
from vmapinfo._summary.render.stats import StatsRow, ranked_stats_rows, stats_rows
from vmapinfo._summary.report import Report

WIDTH, _LINES = 100, 60
FOOTER_INDENT = len("Optimizer  ")
_NOTE_LINES, _LINES_PER_NOTE, _LONGEST_CODE = 12, 4, 24
_FAULT_LINES, _CHECKED_LINES, _FEWEST_NOTE_LINES = 22, 8, 4
_CHECKED, LEGEND = "checked", "Legend"
_LEGEND_LINES = 4
_ROOM_FOR_REST = 70  # of the sentence that counts the notes that are left out
_STATS_FRAME = 3  # a blank line, the header, and what was left out
_HEALTHY_SAMPLE = 8
# Healthy models have these, and only because `params` may differ from `parameters()`.
_BOOKKEEPING = ("tied", "unused-template", "target")


class Table(NamedTuple):
    """The parts of a table, from top to bottom."""

    top: Row
    columns: list[Column]
    totals: list[Entry]
    stats: list[StatsRow]
    stats_left_out: str
    """A line about the weights whose statistics have no row."""
    notes: list[Entry]
    """By their codes."""


def full_table(
    report: Report, depth: int | None, keys: Sequence[str] | None, expand: bool, footer_room: int
) -> Table:
    """Every row and figure. Each total and note is one line, for the format to wrap."""
    check_depth(depth)
    check_columns(keys)
    shown = wanted_keys(report) if keys is None else keys
    top = full_rows(report, depth, shown, expand)
    columns = choose_columns(top.flat(), shown, by_default=keys is None)
    totals = [(label, [text]) for label, text in total_lines(report, footer_room, False)]
    totals += legend_entries(shown, None)
    in_order = sorted(report.notes, key=lambda n: (n.code not in FAULTS, n.code == _CHECKED))
    notes = note_lines(in_order, "more like these, in summary.notes.")
    return Table(top, columns, totals, stats_rows(report), "", [(c, [text]) for c, text in notes])


def legend_entries(keys: Sequence[str], room: int | None) -> list[Entry]:
    """The legend of these columns, if they need one. Without ``room`` it is one line."""
    text = legend(keys)
    return [(LEGEND, wrap(text, room or len(text), _LEGEND_LINES))] if text else []


class Overview:
    """Totals and notes take their lines first. Rows and statistics share what is left."""

    def __init__(
        self, report: Report, depth: int | None, keys: Sequence[str] | None, width: int
    ) -> None:
        check_depth(depth)
        check_columns(keys)
        self._by_default = keys is None
        self._keys = wanted_keys(report, is_overview=True) if keys is None else keys
        self._rows = OverviewRows(report, depth, self._keys)
        self._room = room = max(width - FOOTER_INDENT, 20)
        self._totals = [(x, wrap(text, room, 2)) for x, text in total_lines(report, room, True)]
        self._totals += legend_entries(self._keys, room)
        self._notes = _short_notes(_warnings_by_code(report), width) if report.notes else []
        self._ranked = ranked = ranked_stats_rows(report)
        self._folded_lines = 1 if width >= WIDTH else 2
        # One line is for the columns that a format may have to leave out.
        left = _LINES - FRAME_LINES - _lines(self._totals) - self._folded_lines - 1
        self._left = left = left - 1 - _lines(self._notes) if self._notes else left
        self.row_lines = left - min(len(ranked) + _STATS_FRAME, left // 3) if ranked else left
        """How many lines the rows may take."""

    def table(self, most_rows: int, how_to_open: str) -> Table:
        """A format in which rows take several lines asks for fewer than ``row_lines`` of them."""
        top, hidden = self._rows.within(most_rows)
        rows, totals = top.flat(), list(self._totals)
        if any(hidden.values()):
            what = ", ".join([plural(number, kind) for kind, number in hidden.items() if number])
            lines = wrap(f"{what}; {how_to_open}", self._room, self._folded_lines)
            totals.append(("Not shown", lines))
        columns = choose_columns(rows, self._keys, self._by_default)
        if self._by_default:
            columns = with_one_size(columns)
        return Table(top, columns, totals, [], "", self._notes)

    def with_stats(self, table: Table, row_lines: int, how_to_open: str) -> Table:
        """Gives the weights' statistics the lines that the rows did not take."""
        if not self._ranked:
            return table
        most = max(self._left - row_lines - _STATS_FRAME, 0)
        stats, left_out = _short_stats(self._ranked, most, how_to_open)
        return table._replace(stats=stats, stats_left_out=left_out)


def _lines(entries: list[Entry]) -> int:
    return sum([len(lines) for _, lines in entries])


def _short_stats(
    ranked: list[tuple[int, StatsRow]], most: int, how_to_open: str
) -> tuple[list[StatsRow], str]:
    """The rows that there is room for, in the model's order, and a line about the others."""
    if len(ranked) <= most:
        return [row for _, row in sorted(ranked)], ""
    striking = sum(bool(row.remark) for _, row in ranked)
    kept = min(most, max(striking, _HEALTHY_SAMPLE))  # more healthy weights would say no more
    unseen = max(striking - kept, 0)
    verdict = f"{unseen:,} stand out" if unseen > 1 else f"{unseen or 'none'} stands out"
    others = f"and {plural(len(ranked) - kept, 'more weights')}, of which {verdict}; {how_to_open}"
    return [row for _, row in sorted(ranked[:kept])], others


def _short_notes(by_code: dict[str, list[Note]], width: int) -> list[Entry]:
    """One entry for each code: first the faults, each with its cure, and last what was checked."""
    room = max(width - min(max(map(len, by_code), default=0), _LONGEST_CODE) - len("[]  "), 20)
    entries: list[Entry] = []
    rest: list[str] = []
    for code in [code for code in by_code if code in FAULTS]:
        lines = wrap(
            _joined_notes(by_code[code], (room - 10) * _LINES_PER_NOTE), room, _FAULT_LINES
        )
        if _lines(entries) + len(lines) <= _FAULT_LINES:
            entries.append((code, lines))
        else:
            rest.append(code)
    most = max(_NOTE_LINES - _lines(entries), _FEWEST_NOTE_LINES)
    codes = [code for code in by_code if code not in FAULTS and code != _CHECKED]
    if len(codes) + bool(rest) > most:
        codes, rest = codes[: most - 1], rest + codes[most - 1 :]
    end = _lines(entries) + most - bool(rest)
    for at, code in enumerate(codes):
        share = min((end - _lines(entries)) // (len(codes) - at), _LINES_PER_NOTE)
        text = _joined_notes(by_code[code], (room - 10) * share)
        entries.append((clip(code, _LONGEST_CODE), wrap(text, room, share)))
    if rest:
        entries.append(("…", [clip(f"more in summary.notes: {', '.join(rest)}", room)]))
    if _CHECKED in by_code:
        text = _joined_notes(by_code[_CHECKED], (room - 10) * _CHECKED_LINES)
        entries.append((_CHECKED, wrap(text, room, _CHECKED_LINES)))
    return entries


def _warnings_by_code(report: Report) -> dict[str, list[Note]]:
    """The notes that may need the reader to act. The footer has a few words for the others."""
    ties = {
        layer.path
        for layer in report.root.walk()
        if layer.same_as is not None or any(weight.tied_to for weight in layer.weights)
    }
    by_code = defaultdict(list)
    for note in report.notes:
        # Members that were expanded from one copy are "tied" too, and that may be a mistake.
        if note.code not in _BOOKKEEPING or (note.code == "tied" and note.path not in ties):
            by_code[printable(note.code)].append(note)
    return by_code


def _joined_notes(notes: Sequence[Note], room: int) -> str:
    """Notes of one kind in about ``room`` columns. Equal messages are given once."""
    paths = defaultdict(list)
    for note in notes:
        paths[note.message].append(note.path)
    parts: list[str] = []
    for message, places in paths.items():
        part = printable(f"{paths_text(places)}: {message}" if any(places) else message)
        reserved = _ROOM_FOR_REST if len(paths) > len(parts) + 1 else 0
        if parts and width_of(" ".join([*parts, part])) + reserved > room:
            break
        parts.append(part)
    if rest := [path for places in list(paths.values())[len(parts) :] for path in places]:
        parts.append(f"See summary.notes for {len(rest):,} more, in {paths_text(rest, 30)}.")
    return " ".join(parts)
