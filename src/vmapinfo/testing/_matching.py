"""Matches expected text against a layer, or a tree with optional counts and skipped lines."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple, TypeVar

from vmapinfo._summary.layer import Layer
from vmapinfo._summary.render.labels import essential_config

T = TypeVar("T")
U = TypeVar("U")

_SKIPS = ("...", "…")
_COMMENT = re.compile(r"(?<=[()])\s*#\s*(?=[^()]*(?:\([^()]*\)[^()]*)*$)")
_CHILD = re.compile(r"\((.+?)\): ")
_MAX_DIFF_LINES = 30
_PYTEST_MARGIN = "E "  # before each line of a failure, and so of a text that is pasted back


class _Line(NamedTuple):
    code: str
    comment: str = ""

    def __str__(self) -> str:
        return f"{self.code}  # {self.comment}" if self.comment else self.code

    def accepts(self, found: _Line) -> bool:
        return self.code == found.code and self.comment in ("", found.comment)


class _Part(NamedTuple):
    """The expected lines between two skips, and the found ones that they are held against."""

    block: list[_Line]
    window: list[_Line]
    start: int

    def fits(self) -> bool:
        is_as_long = len(self.block) == len(self.window)
        return is_as_long and all(map(_Line.accepts, self.block, self.window))


def _lines(text: str) -> list[_Line]:
    lines = [" ".join(line.split()) for line in text.removeprefix("\ufeff").splitlines()]
    lines = [line.removeprefix(_PYTEST_MARGIN) for line in lines]
    return [_Line(*_COMMENT.split(line, maxsplit=1)) for line in lines if line]


def _parts(expected_text: str, found_text: str) -> Iterator[_Part]:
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
        yield _Part(block, found[start:] if is_last else found[start : start + len(block)], start)
        at = min(start + len(block), len(found))


def matches(expected_text: str, found_text: str) -> bool:
    return all(part.fits() for part in _parts(expected_text, found_text))


def closest_form(expected_text: str, forms: Iterable[str]) -> str:
    """The first of the trees that have most of the expected lines, and then the fewest others."""
    expected = Counter(line.code for line in _lines(expected_text))
    has_skips = any(skip in expected for skip in _SKIPS)

    def distance(form: str) -> tuple[int, int]:
        found = Counter(line.code for line in _lines(form))
        return (expected - found).total(), 0 if has_skips else (found - expected).total()

    return min(forms, key=distance)


def tree_mismatch(expected_text: str, found_text: str) -> str:
    """Says where and how two trees differ that do not match.

    A changed layer changes the counts of all around it, so the counts are looked at last.
    """
    parts, paths = list(_parts(expected_text, found_text)), _paths(found_text)
    for part in parts:
        at = count_matching(part.block, part.window, lambda a, b: a.code == b.code)
        if at < max(len(part.block), len(part.window)):
            return _report(part, at, paths[min(part.start + at, len(paths) - 1)])
    miscounted = [
        (part, at, paths[part.start + at])
        for part in parts
        for at, line in enumerate(part.block)
        if not line.accepts(part.window[at])
    ]
    return _report(*max(miscounted, key=lambda place: len(place[2])))


def _best_start(block: list[_Line], found: list[_Line], earliest: int) -> int:
    """The first start at which the block fits, or else the one at which it comes closest."""

    def closeness(start: int) -> tuple[int, int]:
        pairs = list(zip(block, found[start : start + len(block)], strict=False))
        same_name = sum(a.code.partition(":")[0] == b.code.partition(":")[0] for a, b in pairs)
        return sum(a.accepts(b) for a, b in pairs), same_name

    return max(range(earliest, len(found) + 1), key=closeness)


def count_matching(expected: Sequence[T], found: Sequence[U], agree: Callable[[T, U], bool]) -> int:
    """How many items match before the first difference."""
    return sum(takewhile(bool, map(agree, expected, found)))


def diff_lines(expected: list[str], found: list[str]) -> list[str]:
    lines = difflib.unified_diff(expected, found, "expected", "found", n=2, lineterm="")
    return list(lines)[:_MAX_DIFF_LINES]


def _report(part: _Part, at: int, path: list[str]) -> str:
    counted = {line.code for line in part.block if line.comment}
    bare = {line.code for line in part.block} - counted
    shown = [str(line) if counted and line.code not in bare else line.code for line in part.window]
    wanted, got = (side[at] if at < len(side) else "nothing more" for side in (part.block, shown))
    return "\n".join([
        f"structure differs at {'.'.join(path) or 'the model'}",
        f"  expected: {wanted}",
        f"  found:    {got}",
        *diff_lines([*map(str, part.block)], shown),
    ])  # fmt: skip


def _paths(tree: str) -> list[list[str]]:
    """For each line, the names that lead to its layer."""
    paths: list[list[str]] = [[]]
    for line in filter(str.strip, tree.splitlines()):
        level = (len(line) - len(line.lstrip())) // 2
        if child := _CHILD.match(line.lstrip()):
            name = "*" if re.fullmatch(r"0-\d+", child[1]) else child[1]
            paths.append([*paths[-1][: level - 1], name])
        else:
            paths.append(paths[-1][:level])
    return paths[1:]


def overview_text(layer: Layer) -> str:
    config = essential_config(layer.type, layer.config)
    return f"{layer.type}({config})" if config else layer.type


def describes(text: str, layer: Layer) -> bool:
    """Whether this is the layer's class, or the layer as the overview or its repr prints it."""
    if text == layer.type:
        return True
    if not (text.startswith(f"{layer.type}(") and text.endswith(")")):
        return False
    given = _arguments(text[len(layer.type) + 1 : -1])
    forms = map(_arguments, (essential_config(layer.type, layer.config), layer.config))
    if given[-1] not in _SKIPS:
        return given in forms
    # A narrow overview leaves out some options.
    return any(all(argument in rest for argument in given[:-1]) for rest in map(iter, forms))


def _arguments(config: str) -> list[str]:
    """A console without UTF-8 prints a kernel as 3x3."""
    return "".join(config.split()).replace("×", "x").split(",")
