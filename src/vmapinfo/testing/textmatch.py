"""Matches an expected tree, with optional counts and skipped lines, against a printed one."""

from __future__ import annotations

import difflib
import re
from typing import NamedTuple

_SKIPS = ("...", "…")
_COMMENT = re.compile(r"(?<=[()])\s*#\s*(?=[^()]*(?:\([^()]*\)[^()]*)*$)")
_CHILD = re.compile(r"\((.+?)\): ")
_MAX_DIFF_LINES = 30


class _Line(NamedTuple):
    code: str
    comment: str

    def __str__(self) -> str:
        return f"{self.code}  # {self.comment}" if self.comment else self.code

    def accepts(self, found: _Line) -> bool:
        return self.code == found.code and self.comment in ("", found.comment)


def _lines(text: str) -> list[_Line]:
    lines = [" ".join(line.split()) for line in text.removeprefix("\ufeff").splitlines()]
    return [_Line(*[*_COMMENT.split(line, 1), ""][:2]) for line in lines if line]


def mismatch(expected_text: str, found_text: str) -> str | None:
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
        starts = (
            [0]
            if number == 0
            else [max(at, len(found) - len(block))]
            if is_last
            else range(at, len(found) + 1)
        )
        # The first start at which the block fits, or else the one at which it comes closest.
        start = max(
            starts,
            key=lambda start, block=block: _closeness(block, found[start : start + len(block)]),
        )
        window = found[start:] if is_last else found[start : start + len(block)]
        if len(window) != len(block) or not all(map(_Line.accepts, block, window)):
            return _report(block, window, start, found_text)
        at = start + len(block)
    return None


def _closeness(block: list[_Line], window: list[_Line]) -> tuple[int, int]:
    pairs = list(zip(block, window, strict=False))
    same_name = sum(a.code.partition(":")[0] == b.code.partition(":")[0] for a, b in pairs)
    return sum(a.accepts(b) for a, b in pairs), same_name


def _report(block: list[_Line], window: list[_Line], start: int, found_text: str) -> str:
    pairs = zip(block, window, strict=False)
    at = next(
        (at for at, (a, b) in enumerate(pairs) if not a.accepts(b)), min(len(block), len(window))
    )
    counted = {line.code for line in block if line.comment}
    shown = [str(line) if line.code in counted else line.code for line in window]
    wanted, got = (side[at] if at < len(side) else "nothing more" for side in (block, shown))
    lines = list(
        difflib.unified_diff([*map(str, block)], shown, "expected", "found", n=2, lineterm="")
    )
    return "\n".join([
        f"structure differs at {_path_of(found_text, start + at)}",
        f"  expected: {wanted}",
        f"  found:    {got}",
        *lines[:_MAX_DIFF_LINES],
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
