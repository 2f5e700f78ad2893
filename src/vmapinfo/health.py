"""Reads the members' statistics: who is not finite, who is identical, and who stands out."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from vmapinfo.layer import Layer, Note, Weight
from vmapinfo.paths import member_path

_MAX_NOTES_PER_LAYER = 20
# A member stands out by this many robust deviations from the median, and by a factor as well.
# A few members say little about their spread, so among them it takes a larger factor.
_DEVIATIONS, _FACTOR, _FACTOR_AMONG_FEW, _FEW = 6.0, 1.5, 5.0, 20


def sizes_of(layer: Layer) -> list[int]:
    return [stack.size for stack in layer.stacks]


def index_text(sizes: Sequence[int], position: int) -> str:
    index = member_path(".".join("*" * len(sizes)), sizes, position)
    return f"({index.replace('.', ', ')})" if len(sizes) > 1 else index


def listed(names: Sequence[str], most: int = 5) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def outliers(values: Sequence[float]) -> list[int]:
    """Positions of the finite norms that lie far from the rest, the farthest first."""
    from statistics import median  # slow to import, and needed only with stats

    finite = [value for value in values if math.isfinite(value)]
    if len(finite) < 3:
        return []
    middle = median(finite)
    deviation = 1.4826 * median(abs(value - middle) for value in finite)
    factor = _FACTOR_AMONG_FEW if len(finite) < _FEW else _FACTOR
    low = min(middle - _DEVIATIONS * deviation, middle / factor)
    high = max(middle + _DEVIATIONS * deviation, middle * factor)
    far = [
        at for at, value in enumerate(values) if math.isfinite(value) and not low <= value <= high
    ]
    return sorted(far, key=lambda at: -abs(values[at] - middle))


def is_sound_buffer(weight: Weight) -> bool:
    """Masks hold infinities on purpose, so only NaN or broken running statistics count."""
    if weight.role != "buffer" or weight.stats is None:
        return False
    is_statistic = weight.name.startswith("running_") and any(weight.stats.non_finite)
    return not (is_statistic or any(map(math.isnan, weight.stats.norm)))


def health_notes(root: Layer) -> Iterator[Note]:
    for layer in root.walk():
        yield from _non_finite(layer)
    for layer in root.walk():
        if layer.stack and layer.stack.size > 1:
            yield from _identical(layer)
    if any(
        w.count and w.shape is not None and not w.stats
        for layer in root.walk()
        for w in layer.weights
    ):
        yield Note(
            "no-stats",
            "",
            "weights without values (on the meta device, or still lazy) have no statistics.",
        )


def _non_finite(layer: Layer) -> Iterator[Note]:
    found = defaultdict(list)
    for weight in layer.weights:
        if weight.stats is None or is_sound_buffer(weight):
            continue
        columns = (
            (weight.name, weight.stats.non_finite),
            (f"the gradient of {weight.name}", weight.stats.grad_non_finite or ()),
        )
        for what, counts in columns:
            for position, count in enumerate(counts):
                if count:
                    found[position].append(f"{count:,} in {what}")
    positions = sorted(found)
    for position in positions[:_MAX_NOTES_PER_LAYER]:
        path = member_path(layer.path, sizes_of(layer), position)
        yield Note("non-finite", path, f"NaN or infinite values: {', '.join(found[position])}.")
    if (rest := len(positions) - _MAX_NOTES_PER_LAYER) > 0:
        yield Note("non-finite", layer.path, f"NaN or infinite values in {rest:,} more members.")


def _identical(stack: Layer) -> Iterator[Note]:
    """Members whose params all agree. Single layers may, such as biases that start at zero."""
    level, members = len(stack.stacks), stack.copies
    weights: list[Weight] = [
        weight
        for layer in stack.walk()
        for weight in layer.weights
        if weight.role == "param" and weight.stats and weight.stored[level] > 1
    ]
    groups = defaultdict(list)
    for position in range(members if weights else 0):
        key = []
        for sums in (weight.stats.checksum for weight in weights if weight.stats):
            inner = len(sums) // members
            key.append(sums[position * inner : (position + 1) * inner])
        groups[(position // stack.all_stacks[-1].size, *key)].append(position)
    sizes = [each.size for each in stack.all_stacks]
    same = [[index_text(sizes, at) for at in group] for group in groups.values() if len(group) > 1]
    if same:
        shown = "; ".join(listed(group) for group in same[:3]) + ("; …" if len(same) > 3 else "")
        noun = stack.all_stacks[-1].noun
        yield Note(
            "identical-members", stack.path, f"separate {noun} hold identical weights: {shown}."
        )
