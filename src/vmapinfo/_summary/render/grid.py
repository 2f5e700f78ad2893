"""Measures, cuts and aligns text. Every text table is laid out with this."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, zip_longest
from operator import itemgetter
from typing import NamedTuple

GAP = "  "
FRAME_LINES = 3  # the header, and two rules
# Pieces of text, each with the name of its style.
Line = list[tuple[str, str]]
# A label, and the lines of text beside it.
Entry = tuple[str, list[str]]

_UP_TO_A_JOINT = re.compile(r".+(?:[._]|[a-z](?=[A-Z]))")
_TEXT, _WIDTH = itemgetter(0), itemgetter(1)
# Latin-1 and the tables' own symbols take one column each, so most output needs no rich.
_is_narrow = re.compile(r"[\x00-\xff├└│─→…≥≈]*").fullmatch


class Cells(NamedTuple):
    """One column of a grid."""

    key: str
    texts: Sequence[str]
    """The header, and then a cell for each row. A cell may have several lines."""
    align_right: bool = True


class Grid:
    """The columns of figures to the right of a table's labels, each after a gap."""

    def __init__(self, height: int, columns: Iterable[Cells]) -> None:
        self.height = height
        self.columns = list(columns)
        self._sizes = {column.key: longest_line(column.texts) for column in self.columns}

    @property
    def width(self) -> int:
        return sum([len(GAP) + self._sizes[column.key] for column in self.columns])

    def replace(self, new: Cells) -> None:
        """Puts it in the place of the column with its key."""
        self.columns = [new if column.key == new.key else column for column in self.columns]
        self._sizes[new.key] = longest_line(new.texts)

    def drop(self, key: str) -> None:
        self.columns = [column for column in self.columns if column.key != key]

    def rows(self) -> list[str]:
        """Each row's aligned cells, the header first. Where a cell has several lines, so has it."""
        fields = [f"%{'' if c.align_right else '-'}{self._sizes[c.key]}s" for c in self.columns]
        pattern = GAP + GAP.join(fields)
        rows = []
        for cells in zip(*[column.texts for column in self.columns], strict=True):
            text = pattern % cells
            if "\n" in text:
                lines = zip_longest(*[cell.split("\n") for cell in cells], fillvalue="")
                text = "\n".join(pattern % line for line in lines)
            rows.append(text)
        return rows or [""] * self.height


def longest_line(cells: Iterable[str]) -> int:
    """Cells hold figures, whose characters take one column each."""
    return max(map(len, "\n".join(cells).split("\n")))


def framed(title: str, header: str, body: Sequence[tuple[Line, int, str]]) -> list[Line]:
    """The header, and between two rules each label, which comes with its width and its figures."""
    width = max(len(title), *map(_WIDTH, body))
    rule = [("─" * (width + len(header)), "lines")]
    lines = [[*label, (" " * (width - used) + text, "figures")] for label, used, text in body]
    return [[(title.ljust(width) + header, "header")], rule, *lines, rule]


def hanging(entries: Sequence[Entry], style: str) -> Iterator[Line]:
    """The entries' lines, indented past the longest label."""
    indent = max([len(label) for label, _ in entries]) + len(GAP)
    for label, lines in entries:
        for at, line in enumerate(lines):
            yield [(("" if at else label).ljust(indent), style), (line, "plain")]


def plain(lines: Iterable[Line]) -> list[str]:
    return ["".join(map(_TEXT, line)).rstrip() for line in lines]


def width_of(text: str) -> int:
    """How many columns of a terminal the text takes."""
    if text.isascii() or _is_narrow(text):
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def pad(text: str, width: int) -> str:
    return text + " " * (width - width_of(text))


def clip(text: str, room: int) -> str:
    """The start of the text, with an ellipsis if it takes more than ``room`` columns."""
    if width_of(text) <= room:
        return text
    return _start(text, room - 1).rstrip() + "…" if room > 0 else ""


def short_path(path: str, room: int) -> str:
    """Leaves out levels in the middle, then at the start, and then letters."""
    if width_of(path) <= room:
        return path
    first, *rest = path.split(".")
    for start, fewest in ((f"{first}.**.", 2), (f"{first}.**.", 1), ("**.", 1)):
        for kept in range(min(len(rest), room // 2), fewest - 1, -1):
            if width_of(text := start + ".".join(rest[-kept:])) <= room:
                return text
    end = _start(path[::-1], room // 3)[::-1]
    return clip(path, room - width_of(end)) + end


def short_paths(paths: Sequence[str], room: int) -> list[str]:
    """Like ``short_path`` for each, but different paths never get the same name."""
    first = {path: short_path(path, room) for path in paths}
    names = {}
    for path, name in first.items():
        rivals = [other for other in first if first[other] == name and other != path]
        names[path] = _set_apart(path, rivals, room) if rivals and name != path else name
    uses = Counter(names.values())
    for at, path in enumerate([path for path in names if uses[names[path]] > 1], start=1):
        names[path] = f"{short_path(path, room - len(f' #{at}'))} #{at}"
    return [names[path] for path in paths]


def _set_apart(path: str, rivals: list[str], room: int) -> str:
    """Keeps the level at which each rival parts from the path, and as much of its end as fits."""
    levels = path.split(".")
    forks = set()
    for rival in rivals:
        pairs = enumerate(zip(levels, rival.split("."), strict=False))
        forks.add(next((at for at, (own, other) in pairs if own != other), len(levels) - 1))
    for end in range(1, len(levels)):
        runs = groupby(enumerate(levels), lambda level: level[0] in forks or level[0] >= end)  # noqa: B023
        text = ".".join(".".join(n for _, n in run) if kept else "**" for kept, run in runs)
        if width_of(text) <= room:
            return text
    return short_path(".".join(levels[min(forks) :]), room)


def wrap(text: str, room: int, most_lines: int) -> list[str]:
    """Breaks at spaces where it can, and clips the last line."""
    if width_of(text) <= room:
        return [text]
    lines: list[str] = []
    while len(lines) < most_lines - 1 and width_of(text) > room:
        start = _start(text, room + 1)
        line = start.rpartition(" ")[0] or _whole_parts(_start(text, room))
        lines.append(line)
        text = text[len(line) :].lstrip()
    return [*lines, clip(text, room)]


def _whole_parts(word: str) -> str:
    """The start of a long name, up to its last dot, underscore or inner capital."""
    found = _UP_TO_A_JOINT.match(word)
    return found[0] if found else word


def _start(text: str, room: int) -> str:
    """The longest start of the text that fits."""
    if _is_narrow(text):
        return text[: max(room, 0)]
    length = bisect_right(range(len(text)), room, key=lambda last: width_of(text[: last + 1]))
    return text[:length]
