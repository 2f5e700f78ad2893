"""How numbers, shapes and users' text read in every format."""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from numbers import Real

from vmapinfo._base.errors import InvalidInputError

SMALLEST_ROUNDED = 10**6

_AMOUNT = r"(\d+(?:_\d+)*\.?\d*(?:e\d{1,2})?)\s*(?:([kmgt])(i?))?b?"
_ARGUMENT_BREAK = re.compile(r", (?![^(\[]*[)\]])")
_STAND_INS = {
    "├": "+", "└": "`", "│": "|", "─": "-", "×": "x", "·": "-", "\N{MICRO SIGN}": "u", "→": "->",
    "≈": "~", "≥ ": ">=", "≥": ">=", " … ": "...", ", …": "...", "…": "..", "\N{EN DASH}": "..",
}  # fmt: skip
_SYMBOL_OR_GAP = re.compile(r"≥ | … |, …|\w…$|[^\x00-\x7f]| {2,}(?!…)")


def printable(text: str) -> str:
    """Spells out control characters, so that a name cannot steer a terminal or break a row."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def arguments(config: str) -> list[str]:
    """Splits a layer's config at the commas that are outside of brackets."""
    return _ARGUMENT_BREAK.split(config)


@functools.lru_cache(maxsize=1024)
def shape_text(shape: tuple[int, ...]) -> str:
    return str(list(shape))


def count_text(count: int, lower_bound: bool = False, zero: str = "") -> str:
    if lower_bound:
        return f"≥ {count:,}" if count else "?"
    return f"{count:,}" if count else zero


def at_least(is_lower_bound: bool) -> str:
    """What goes before a figure."""
    return "≥ " if is_lower_bound else ""


def range_text(values: Iterable[float], text_of: Callable[[float], str]) -> str:
    """The span of the finite values, such as "0.1…2"; empty if there are none."""
    finite = [value for value in values if math.isfinite(value)]
    if not finite:
        return ""
    low, high = text_of(min(finite)), text_of(max(finite))
    return low if low == high else f"{low}…{high}"


def _in_units(value: int, units: Sequence[str]) -> str:
    size = float(value)
    for unit in units[:-1]:
        if size < 999.95:
            return f"{size:.1f} {unit}" if value >= 1000 else f"{value} {unit}".rstrip()
        size /= 1000
    return f"{size:,.1f} {units[-1]}"


def bytes_text(value: int) -> str:
    return _in_units(value, ("B", "kB", "MB", "GB", "TB"))


def time_text(nanoseconds: int) -> str:
    """A measured time, to two digits below 100 of its unit."""
    size, unit = next(
        u for u in ((1e9, "s"), (1e6, "ms"), (1e3, "µs")) if nanoseconds >= u[0] or u[0] == 1e3
    )
    amount = nanoseconds / size
    return f"≈ {amount:.1f} {unit}" if amount < 9.95 else f"≈ {amount:.0f} {unit}"


def parse_bytes(amount: int | float | str) -> int:
    """Bytes, from a number or from text such as ``"24 GB"`` (10⁹) or ``"16 GiB"`` (2³⁰)."""
    from fractions import Fraction  # slow to import

    if isinstance(amount, bool) or not isinstance(amount, (str, Real)):
        raise TypeError(f'memory must be bytes, or text such as "24 GB", not {amount!r}')
    nbytes: Fraction | float = 0
    if not isinstance(amount, str):
        nbytes = amount
    elif found := re.fullmatch(_AMOUNT, amount.strip(), re.IGNORECASE):
        power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
        nbytes = Fraction(found[1].replace("_", "")) * (1024 if found[3] else 1000) ** power
    if not 1 <= nbytes < math.inf:
        raise InvalidInputError(
            f'cannot read {amount!r} as memory; give bytes, or text such as "24 GB" or "1.5 GiB"'
        )
    return int(nbytes)


@functools.lru_cache(maxsize=1024)
def rounded(value: int) -> str:
    """A count, exact below a million."""
    if value < SMALLEST_ROUNDED:
        return f"{value:,}"
    return _in_units(value, ("", "k", "M", "G", "T", "P"))


@functools.lru_cache(maxsize=1024)
def percent(part: int, whole: int) -> str:
    """Never rounds a little to none, or nearly all to all."""
    text = f"{100 * part / whole:.1f}%"
    if text == "0.0%" and part:
        return "<0.1%"
    return ">99.9%" if text == "100.0%" and part < whole else text


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun.removesuffix('s') if count == 1 else noun}"


def listed(names: Sequence[str], most: int = 5) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def trainability(trainable: int, params: int) -> str:
    if trainable in (0, params):
        return "trainable" if trainable else "frozen"
    return f"{trainable:,} of {params:,} trainable ({percent(trainable, params)})"


def index_text(sizes: Sequence[int], position: int) -> str:
    """A flat position in stacks of these sizes, such as "4" or "(1, 2)"."""
    index: list[str] = []
    for size in reversed(sizes):
        position, at = divmod(position, size)
        index.insert(0, str(at))
    return f"({', '.join(index)})" if len(index) > 1 else "".join(index)


def keys_text(in_keys: Sequence[str], out_keys: Sequence[str]) -> str:
    if not (in_keys or out_keys):
        return ""
    return printable(f"{', '.join(in_keys)} → {', '.join(out_keys)}".strip())


def encodable(text: str, encoding: str | None) -> str:
    """The text for a console that may lack UTF-8. No symbol becomes "?", which means unknown."""
    if _can_encode(text, encoding or "utf-8"):
        return text
    return "\n".join(_with_stand_ins(line, encoding or "utf-8") for line in text.split("\n"))


def for_stdout(text: str) -> str:
    """The text in a form that ``print`` can write."""
    return encodable(text, getattr(sys.stdout, "encoding", None))


def _can_encode(text: str, encoding: str) -> bool:
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return False
    return True


def _with_stand_ins(line: str, encoding: str) -> str:
    """A longer stand-in takes its room from the gaps after it, so that columns stay aligned."""
    excess = 0

    def replace(found: re.Match[str]) -> str:
        nonlocal excess
        old = found[0]
        if not old.strip(" "):
            new = " " * max(len(old) - excess, 1)
        elif _can_encode(old, encoding):
            new = old
        elif old not in _STAND_INS and old.endswith("…"):  # a line that was cut to its room
            new = _STAND_INS["…"]
        else:
            new = _STAND_INS.get(old) or old.encode("ascii", "backslashreplace").decode()
        excess += len(new) - len(old)
        return new

    return _SYMBOL_OR_GAP.sub(replace, line)
