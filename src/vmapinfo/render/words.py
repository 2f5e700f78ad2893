"""How numbers, shapes, stacks and users' text read in every format."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from vmapinfo.layer import Shape, Stack

_ARGUMENT_BREAK = re.compile(r", (?![^(\[]*[)\]])")
_is_narrow = re.compile(r"[\x00-\xff├└│─→…≥]*").fullmatch


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot steer a terminal or break a row."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def width_of(text: str) -> int:
    return len(text) if text.isascii() or _is_narrow(text) else sum(map(_cell_width, text))


def _cell_width(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def arguments(config: str) -> list[str]:
    return _ARGUMENT_BREAK.split(config)


def shape_text(shape: Shape) -> str:
    return str(list(shape))


def count_text(count: int, lower_bound: bool = False, zero: str = "") -> str:
    if lower_bound:
        return f"≥ {count:,}" if count else "?"
    return f"{count:,}" if count else zero


def scaled(value: int, units: Sequence[str]) -> str:
    size = float(value)
    for unit in units[:-1]:
        if size < 999.95:
            return f"{size:.1f} {unit}" if value >= 1000 else f"{value} {unit}".rstrip()
        size /= 1000
    return f"{size:,.1f} {units[-1]}"


def bytes_text(value: int) -> str:
    return scaled(value, ("B", "kB", "MB", "GB", "TB"))


def macs_text(value: int) -> str:
    return f"{value:,}" if value < 10**6 else scaled(value, ("", "k", "M", "G", "T", "P"))


def percent(part: int, whole: int) -> str:
    """Never rounds a little to none, or nearly all to all."""
    text = f"{100 * part / whole:.1f}%"
    if text == "0.0%" and part:
        return "<0.1%"
    return ">99.9%" if text == "100.0%" and part < whole else text


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun.removesuffix('s') if count == 1 else noun}"


def trainability(trainable: int, params: int) -> str:
    if trainable in (0, params):
        return "trainable" if trainable else "frozen"
    return f"{trainable:,} of {params:,} trainable ({percent(trainable, params)})"


def stack_text(stacks: Sequence[Stack], what: str) -> str:
    """``2 critics × 3 agents × MLP``, or ``MLP shared by 3 agents``."""
    words = [plural(stack.size, stack.noun) for stack in stacks if stack.shared_by is None]
    last = stacks[-1]
    shared = "" if last.shared_by is None else f" shared by {plural(last.shared_by, last.noun)}"
    return " × ".join([*words, what]) + shared


def keys_text(in_keys: Sequence[str], out_keys: Sequence[str]) -> str:
    return (
        printable(f"{', '.join(in_keys)} → {', '.join(out_keys)}".strip())
        if in_keys or out_keys
        else ""
    )


_ASCII = str.maketrans(
    {"├": "|", "└": "`", "│": "|", "─": "-", "×": "x", "→": ">", "…": "~", "≥": ">", "·": "-"}
)


def encodable(text: str, encoding: str | None) -> str:
    """The text for a console that may lack UTF-8. Stand-ins keep the columns aligned."""
    try:
        text.encode(encoding or "utf-8")
    except UnicodeEncodeError:
        text = text.replace("≥ ", ">=").translate(_ASCII)
        return text.encode(encoding or "ascii", "replace").decode(encoding or "ascii")
    return text
