"""Picks out the members to point at, and words their indices."""

from __future__ import annotations

import math
from collections.abc import Sequence

from vmapinfo.layer import Layer, Stack, Weight
from vmapinfo.paths import member_path

# A member stands out by this many robust deviations from the median, and by a factor as well.
# A few members say little about their spread, so among them it takes a larger factor.
_DEVIATIONS, _FACTOR, _FACTOR_AMONG_FEW, _FEW = 6.0, 1.5, 5.0, 20


def sizes_of(layer: Layer) -> list[int]:
    return [stack.size for stack in layer.stacks]


def index_text(sizes: Sequence[int], position: int) -> str:
    index = member_path(".".join("*" * len(sizes)), sizes, position)
    return f"({index.replace('.', ', ')})" if len(sizes) > 1 else index


def member_name(stacks: Sequence[Stack], position: int) -> str:
    """Such as "agent 1" or "critic 0, agent 1"; empty for a net that is shared, or in no stack."""
    names = []
    for stack in reversed(stacks):
        position, index = divmod(position, stack.size)
        if stack.shared_by is None:
            names.append(f"{stack.noun.removesuffix('s')} {index}")
    return ", ".join(reversed(names))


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
