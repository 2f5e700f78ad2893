"""Matches an expected tree, with optional counts and skipped lines, against a printed one."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_SKIPS = ("...", "…")
_COMMENT = re.compile(r"(?<=[()])\s*#\s*(?=[^()]*(?:\([^()]*\)[^()]*)*$)")
_CHILD = re.compile(r"\((.+?)\): ")
_MAX_DIFF_LINES = 30


class _Line(NamedTuple):
    code: str
    comment: str = ""

    def __str__(self) -> str:
        return f"{self.code}  # {self.comment}" if self.comment else self.code

    def accepts(self, found: _Line) -> bool:
        return self.code == found.code and self.comment in ("", found.comment)


def _lines(text: str) -> list[_Line]:
    lines = [" ".join(line.split()) for line in text.removeprefix("\ufeff").splitlines()]
    return [_Line(*_COMMENT.split(line, maxsplit=1)) for line in lines if line]


def tree_mismatch(expected_text: str, found_text: str) -> str | None:
    """Says where and how the two differ, or None if they match."""
    expected, found = _lines(expected_text), _lines(found_text)
    blocks: list[list[_Line]] = [[]]
    for line in expected:
        if line.code in _SKIPS:
            blocks.append([])
        else:
            blocks[-1].append(line)
    at = 0
    for number, block in enumerate(blocks):
        is_last = number == len(blocks) - 1
        if number == 0:
            start = 0
        elif is_last:
            start = max(at, len(found) - len(block))
        else:
            start = _best_start(block, found, at)
        window = found[start:] if is_last else found[start : start + len(block)]
        if len(window) != len(block) or not all(map(_Line.accepts, block, window)):
            return _report(block, window, start, found_text)
        at = start + len(block)
    return None


def _best_start(block: list[_Line], found: list[_Line], earliest: int) -> int:
    """The first start at which the block fits, or else the one at which it comes closest."""

    def closeness(start: int) -> tuple[int, int]:
        pairs = list(zip(block, found[start : start + len(block)], strict=False))
        same_name = sum(a.code.partition(":")[0] == b.code.partition(":")[0] for a, b in pairs)
        return sum(a.accepts(b) for a, b in pairs), same_name

    return max(range(earliest, len(found) + 1), key=closeness)


def count_matching(
    expected: Sequence[T], found: Sequence[T], matches: Callable[[T, T], bool]
) -> int:
    """How many items match before the first difference."""
    return sum(takewhile(bool, map(matches, expected, found)))


def diff_lines(expected: list[str], found: list[str]) -> list[str]:
    lines = difflib.unified_diff(expected, found, "expected", "found", n=2, lineterm="")
    return list(lines)[:_MAX_DIFF_LINES]


def _report(block: list[_Line], window: list[_Line], start: int, found_text: str) -> str:
    at = count_matching(block, window, _Line.accepts)
    counted = {line.code for line in block if line.comment}
    shown = [str(line) if line.code in counted else line.code for line in window]
    wanted, got = (side[at] if at < len(side) else "nothing more" for side in (block, shown))
    return "\n".join([
        f"structure differs at {_path_of(found_text, start + at)}",
        f"  expected: {wanted}",
        f"  found:    {got}",
        *diff_lines([*map(str, block)], shown),
    ])  # fmt: skip


def _path_of(tree: str, number: int) -> str:
    names: list[str] = []
    for line in [line for line in tree.splitlines() if line.strip()][: number + 1]:
        level = (len(line) - len(line.lstrip())) // 2
        child = _CHILD.match(line.lstrip())
        del names[level - 1 if child else level :]
        if child:
            names.append("*" if re.fullmatch(r"0-\d+", child[1]) else child[1])
    return ".".join(names) or "the model"
