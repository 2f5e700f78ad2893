"""Reads an amount of memory as people write it."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from numbers import Real

from vmapinfo.errors import UnfitError

_AMOUNT = re.compile(r"(\d+(?:_\d+)*\.?\d*(?:e\d{1,2})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_bytes(amount: int | float | str) -> int:
    """Bytes, from a number or from text such as ``"24 GB"`` (10⁹) or ``"16 GiB"`` (2³⁰)."""
    if isinstance(amount, bool) or not isinstance(amount, (str, Real)):
        raise TypeError(f'memory must be bytes, or text such as "24 GB", not {amount!r}')
    nbytes: Fraction | float = 0
    if not isinstance(amount, str):
        nbytes = amount
    elif found := _AMOUNT.fullmatch(amount.strip()):
        power = "kmgt".index(found[2].lower()) + 1 if found[2] else 0
        nbytes = Fraction(found[1].replace("_", "")) * (1024 if found[3] else 1000) ** power
    if not 1 <= nbytes < math.inf:
        raise UnfitError(
            f'cannot read {amount!r} as memory; give bytes, or text such as "24 GB" or "1.5 GiB"'
        )
    return int(nbytes)
