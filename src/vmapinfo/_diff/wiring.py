"""Compares what the forwards of two models have done."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from itertools import product

from vmapinfo._base.words import listed
from vmapinfo._summary.layer import Layer
from vmapinfo._summary.summary import Summary
from vmapinfo._summary.wiring import Step, Wiring

Sizes = set[tuple[int, int]]  # those of the inputs that differ, each as it was and as it is

_NUMBER = re.compile(r"(?<![\w.#])(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)(?![\w.]|-d)")
_NUMBERS = re.compile(r"\[[-+\d.e, …]+\]")
_REPEATS = re.compile(r" × \d+")
_PIECE = re.compile(r"\w+(?:#\d+)?\[\d+\]")
_MOST_SAID = 3
_SHORT_DECIMAL = 4  # digits. A longer number was computed, and not typed.
_NO_RUN = "Wiring was not compared: that takes summaries with inputs on both sides."
_TOO_OLD = "a side was stored by an older release, or its forward did not return"
_READS = "the forward reads values, so another batch may take another way"
_ASKS = {
    "device": "the forward asks for the device, and the devices differ",
    "gradients": "the forward asks whether there are gradients, and only one side has them",
}
_MODES = "one side is in training mode and the other in eval mode"
_ARGUMENTS = "the two sides were called with different kinds of arguments"


class WiringComparison:
    """Compares pairs of layers, and remembers those that it had to pass over."""

    def __init__(self, old: Summary, new: Summary) -> None:
        self._has_runs = None not in (old.macs, new.macs)
        self._sizes = _other_sizes(old.root, new.root)
        self._passed_over: dict[str, list[str]] = defaultdict(list)

    def change(self, old: Layer, new: Layer) -> str:
        """How the wiring differs, if it does."""
        was, now = old.wiring, new.wiring
        if not (self._has_runs and old.calls and new.calls and (was or now)):
            return ""
        sizes, text = self._sizes | _other_sizes(old, new), ""
        if not (was and now):
            reason = _TOO_OLD
        elif not (reason := _obstacle(was, now, sizes)):
            text = _step_changes(was.steps, now.steps, sizes) if was != now else ""
            if text and (asked := {*was.reads} ^ {*now.reads}):
                reason, text = _ASKS[min(asked)], ""
        if reason:
            self._passed_over[reason].append(new.path or "the model")
        return text

    def remarks(self) -> list[str]:
        return [_NO_RUN] * (not self._has_runs) + [
            f"Wiring was not compared for {listed(paths, 3)}: {reason}."
            for reason, paths in self._passed_over.items()
        ]


def _other_sizes(old: Layer, new: Layer) -> Sizes:
    if old.input_shapes == new.input_shapes:
        return set()
    shapes = zip(old.input_shapes, new.input_shapes, strict=False)
    pairs = (pair for was, now in shapes for pair in zip(was[::-1], now[::-1], strict=False))
    return {(was, now) for was, now in pairs if was != now}


def _obstacle(was: Wiring, now: Wiring, sizes: Sizes) -> str:
    if "values" in (*was.reads, *now.reads):
        return _READS
    if was.training != now.training:
        return _MODES
    return "" if _are_alike(", ".join(was.takes), ", ".join(now.takes), sizes) else _ARGUMENTS


def _step_changes(before: Sequence[Step], after: Sequence[Step], sizes: Sizes) -> str:
    """One new step renames what feeds later ones, so arguments count only if the names agree."""
    names = [[step.name for step in steps] for steps in (before, after)]
    if names[0] != names[1]:
        found = list(_name_changes(*names))
    else:
        pairs = zip(before, after, strict=True)
        found = [text for was, now in pairs if (text := _argument_change(was, now, sizes))]
    found = list(dict.fromkeys(found))
    more = [f"and {len(found) - _MOST_SAID} more"] * (len(found) > _MOST_SAID)
    return ", ".join(found[:_MOST_SAID] + more)


def _name_changes(before: list[str], after: list[str]) -> Iterator[str]:
    if Counter(before) == Counter(after):
        moved = [at for at, name in enumerate(before) if name != after[at]]
        was, now = (listed(side[moved[0] : moved[-1] + 1], 6) for side in (before, after))
        yield f"order ({was}) → ({now})"
        return
    for kind, i, j, k, m in SequenceMatcher(None, before, after, autojunk=False).get_opcodes():
        was, now = listed(before[i:j], 4), listed(after[k:m], 4)
        if kind != "equal":
            yield f"{was} → {now}" if was and now else f"{was} removed" if was else f"{now} added"


def _argument_change(was: Step, now: Step, sizes: Sizes) -> str:
    if was == now:
        return ""
    if sizes:  # a loop may run over the batch, or over time
        shortest = min(len(was.later), len(now.later), 1)
        was, now = (replace(step, later=step.later[:shortest], turns=1) for step in (was, now))
    for one, other in ((was.inputs, now.inputs), (was.constants, now.constants)):
        if not _are_alike(", ".join(one), ", ".join(other), sizes):
            return f"{was.name}({', '.join(one)}) → {now.name}({', '.join(other)})"
    for first, second in zip(was.later, now.later, strict=False):
        if not _are_alike(first, second, sizes):
            return f"{was.name}({first}) → {now.name}({second}) in a later turn"
    if was.turns != now.turns:
        return f"{was.name} runs {was.turns} → {now.turns} times"
    return "" if was.later == now.later or sizes else f"{was.name} differs in a later turn"


def _are_alike(was: str, now: str, sizes: Sizes) -> bool:
    """Whether two texts are equal but for numbers that follow the sizes of the inputs."""
    if was == now or not sizes:
        return was == now
    was, now = _REPEATS.sub("", was), _REPEATS.sub("", now)
    if _PIECE.search(was) and _without_pieces(was) == _without_pieces(now):
        return True  # those of a batch that was taken apart are as many as it is long
    before, after = _NUMBER.split(was), _NUMBER.split(now)
    if before[::2] != after[::2]:  # a list may have a number for each row
        return len({_NUMBER.sub("0", _NUMBERS.sub("0", text)) for text in (was, now)}) == 1
    triples = zip(before[::2], before[1::2], after[1::2], strict=False)
    return all(
        a == b or (not lead.endswith("dim=") and _follows(a, b, sizes)) for lead, a, b in triples
    )


def _without_pieces(text: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"[^\W\d][\w.#]*", text)))


def _follows(was: str, now: str, sizes: Sizes) -> bool:
    a, b = float(was), float(now)
    if a.is_integer() and b.is_integer():
        if len(sizes) > 1:
            return True
        ((p, q),) = sizes
        # A polynomial of the size, or a part of it such as ``n // 2``.
        is_part = abs(abs(a) * q - abs(b) * p) < max(p, q) and abs(a) <= p and abs(b) <= q
        if (a - b) % (p - q) == 0 or is_part:
            return True
    elif any(len(re.sub(r"e.*|\D", "", text).strip("0")) > _SHORT_DECIMAL for text in (was, now)):
        return True
    ratios = [p / q for p, q in sizes if p > 0 < q]
    powers = product([*ratios, math.prod(ratios)], (1, -1, 0.5, -0.5, 2, -2))
    return any(math.isclose(a, b * ratio**power) for ratio, power in powers)
