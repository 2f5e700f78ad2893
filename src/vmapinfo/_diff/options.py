"""Compares what two layers' reprs leave out: their options, and the order of a Sequential."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

from vmapinfo._base.words import arguments
from vmapinfo._diff.changes import Aspect
from vmapinfo._summary.layer import IN_ORDER, OTHERS_UNKNOWN, UNREADABLE, Layer

_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]\d+)?")
_ROUNDING = {"float16": 2**-10, "bfloat16": 2**-7}


def option_aspects(old: Layer, new: Layer) -> Iterator[Aspect]:
    if old.behaviour is None or new.behaviour is None or old.behaviour == new.behaviour:
        return
    before, after = _options(old), _options(new)
    # These have been compared already.
    shown = [*old.settings, *new.settings, *arguments(old.config), *arguments(new.config)]
    names_shown = {text.partition("=")[0] for text in shown}
    for name in before | after:
        sides = before.get(name, ""), after.get(name, "")
        is_unknown = UNREADABLE in sides or not (all(sides) or _both_tell(name, old, new))
        is_shown = name in names_shown and (old.config, old.settings) != (new.config, new.settings)
        if not (is_unknown or is_shown or _is_rounding(name, old, new, *sides)):
            was, now = (f"{name}={side}" if side else f"default {name}" for side in sides)
            yield Aspect("config", was, now)


def _options(layer: Layer) -> dict[str, str]:
    texts = (text for text in layer.behaviour or () if text not in (IN_ORDER, OTHERS_UNKNOWN))
    return {name: value or "''" for name, _, value in (text.partition("=") for text in texts)}


def _both_tell(name: str, *sides: Layer) -> bool:
    """Whether an option that one side lacks is at its default there.

    Older releases stored only some options, and those even at their default. Where they stored
    any, they had each entry of a dict such as ``distribution_kwargs``.
    """
    stored = [side.behaviour or () for side in sides]
    return all(OTHERS_UNKNOWN not in texts or ("." in name and len(texts) > 1) for texts in stored)


def _is_rounding(name: str, old: Layer, new: Layer, was: str, now: str) -> bool:
    """Whether a setting that is kept in a buffer differs only because one side was cast."""
    dtypes = {w.dtype for side in (old, new) for w in side.weights if w.name == name}
    if len(dtypes) < 2 or _NUMBER.sub("0", was) != _NUMBER.sub("0", now):
        return False
    error = max(_ROUNDING.get(dtype, 1e-6) for dtype in dtypes)
    pairs = zip(_NUMBER.findall(was), _NUMBER.findall(now), strict=True)
    return all(math.isclose(float(a), float(b), rel_tol=error) for a, b in pairs)


def order_aspects(old: Layer, new: Layer) -> Iterator[Aspect]:
    """The stretch in which the layers that both sides have run in another order."""
    if IN_ORDER not in (*(old.behaviour or ()), *(new.behaviour or ())):
        return
    before, after = _names_in_order(old), _names_in_order(new)
    common = set(before) & set(after)
    before, after = ([name for name in side if name in common] for side in (before, after))
    if moved := [at for at, name in enumerate(before) if name != after[at]]:
        was, now = (", ".join(side[moved[0] : moved[-1] + 1]) for side in (before, after))
        yield Aspect("order", was, now)


def _names_in_order(layer: Layer) -> list[str]:
    """A TensorDictSequential keeps its layers in a ModuleDict."""
    holders = [c for c in layer.children if (c.name, c.type) == ("module", "ModuleDict")]
    return [child.name for child in (holders[0] if holders else layer).children]
