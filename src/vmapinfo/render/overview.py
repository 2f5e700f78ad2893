"""Chooses what the compact table shows, so that any model fits on one screen."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from vmapinfo.layer import Note
from vmapinfo.render import budget, footer, health, notes, wrappers
from vmapinfo.render.columns import COLUMNS, Column, check_columns, choose_columns, wanted_keys
from vmapinfo.render.keys import say_keys_once
from vmapinfo.render.repeats import fold_repeats
from vmapinfo.render.rows import Row, build_rows, check_depth, tag_calls
from vmapinfo.render.words import clip, plural, wrap
from vmapinfo.report import Report

LINES = 60
_HEADER_AND_RULES = 3
_LABEL_ROOM = len("Optimizer  ")
_NOTE_LINES, _LINES_PER_NOTE, _LONGEST_CODE = 12, 4, 24
_HEALTH_FRAME = 3  # a blank line, the header, and what was left out
_HEALTHY_SAMPLE = 8
_DEEPEST = 12

# A label, and the lines of text beside it.
Entry = tuple[str, list[str]]


class Overview(NamedTuple):
    """The parts of the compact table, from top to bottom."""

    top: Row
    columns: list[Column]
    totals: list[Entry]
    health: list[health.HealthRow]
    health_left_out: str
    notes: list[Entry]


def overview(
    report: Report, depth: int | None, keys: Sequence[str] | None, width: int, how_to_open: str
) -> Overview:
    check_depth(depth)
    check_columns(keys)
    shown = [key for key in wanted_keys(report) if key != "targets"] if keys is None else keys
    room = max(width - _LABEL_ROOM, 20)
    totals = [(label, wrap(text, room, 2)) for label, text in footer.totals(report, room, True)]
    remarks = _notes(notes.warnings_by_code(report), width) if report.notes else []
    folded_lines = 1 if width >= 100 else 2
    left = (
        LINES - _HEADER_AND_RULES - folded_lines - _lines(totals) - _lines(remarks) - bool(remarks)
    )
    ranked = health.most_telling(report)
    most_rows = left - min(len(ranked) + _HEALTH_FRAME, left // 3) if ranked else left

    top, folded = _rows(report, depth, shown, most_rows)
    rows = top.flat()
    if keys is None and "saved_bytes" in shown and not any(row.stacks for row in rows):
        shown = [key for key in shown if key != "params_each"]  # a step has columns enough
    if folded:
        what = ", ".join(plural(count, kind) for kind, count in folded.items())
        totals.append(("Folded", wrap(f"{what}; {how_to_open}", room, folded_lines)))
    kept = ranked[: max(left - len(rows) - _HEALTH_FRAME, 0)]
    if len(kept) < len(ranked):  # a longer sample of healthy weights would say no more
        kept = [entry for at, entry in enumerate(kept) if at < _HEALTHY_SAMPLE or entry[1][-1]]
    return Overview(
        top,
        choose_columns(rows, shown, keys is None),
        totals,
        [row for _, row in sorted(kept)],
        _left_out([row for _, row in ranked[len(kept) :]], how_to_open),
        remarks,
    )


def _rows(
    report: Report, depth: int | None, keys: Sequence[str], most_rows: int
) -> tuple[Row, Counter[str]]:
    """The rows, and how many layers of each kind have none."""
    for every_weightless in (False, True):
        folded = Counter({wrappers.WRAPPERS: 0})
        top = build_rows(report, None, expand=False, buffers="buffers" in keys)
        say_keys_once(top)
        wrappers.prune(top, folded, every_weightless, buffers="buffers" in keys)
        fold_repeats(top, [COLUMNS[key].figure for key in keys], cycles=True)
        wrappers.sort_by_run(top)
        wrappers.merge_wrappers(top, folded)
        tag_calls(top)
        folded["deeper layers"] = budget.cut_at(
            top, _DEEPEST if depth is None else min(depth, _DEEPEST)
        )
        if len(top.flat()) <= most_rows:
            break
    else:
        folded["smaller layers"] = budget.fit(top, most_rows)
    return top, +folded


def _lines(entries: list[Entry]) -> int:
    return sum([len(lines) for _, lines in entries])


def _notes(by_code: dict[str, list[Note]], width: int) -> list[Entry]:
    codes = list(by_code)
    if not codes:
        return []
    rest = codes[_NOTE_LINES - 1 :] if len(codes) > _NOTE_LINES else []
    codes = codes[: len(codes) - len(rest)]
    room = max(width - min(max(map(len, codes)), _LONGEST_CODE) - len("[]  "), 20)
    entries: list[Entry] = []
    for at, code in enumerate(codes):
        left = _NOTE_LINES - bool(rest) - _lines(entries)
        lines = min(left // (len(codes) - at), _LINES_PER_NOTE)
        text = notes.as_one(by_code[code], (room - 10) * lines)
        entries.append((clip(code, _LONGEST_CODE), wrap(text, room, lines)))
    if rest:
        entries.append(("…", [clip(f"more in summary.notes: {', '.join(rest)}", room)]))
    return entries


def _left_out(rows: list[health.HealthRow], how_to_open: str) -> str:
    if not rows:
        return ""
    striking = sum(bool(row[-1]) for row in rows)
    verdict = f"{striking:,} stand out" if striking > 1 else f"{striking or 'none'} stands out"
    return f"and {plural(len(rows), 'more weights')}, of which {verdict}; {how_to_open}"
