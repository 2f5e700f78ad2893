"""The rows of the weights' statistics: one for each weight, however many members hold it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from vmapinfo._base.words import index_text, listed, printable, range_text
from vmapinfo._summary.layer import Layer, Stats, Weight, is_sound_buffer, join_path, sizes_of
from vmapinfo._summary.report import Report

STATS_HEADERS = ("Weight", "Mean", "Std", "Norm", "Grad norm", "Stands out")

# A member stands out by this many robust deviations from the median, and by a factor as well.
# A few members say little about their spread, so among them it takes a larger factor.
_DEVIATIONS, _FACTOR, _FACTOR_AMONG_FEW, _FEW = 6.0, 1.5, 5.0, 20


class StatsRow(NamedTuple):
    """One weight's cells. A figure is a range where members differ."""

    path: str
    mean: str
    std: str
    norm: str
    grad_norm: str
    remark: str
    """Which members are broken or far from the rest."""


def stats_rows(report: Report) -> list[StatsRow]:
    return [row for row, _ in _rows(report)]


def ranked_stats_rows(report: Report) -> list[tuple[int, StatsRow]]:
    """Each row with its position: first the broken, then those that stand out, then the largest."""
    rows = _rows(report)

    def rank(position: int) -> tuple[bool, bool, bool, int]:
        row, weight = rows[position]
        stats = weight.batched_stats or weight.stats
        is_broken = stats is not None and any((*stats.non_finite, *(stats.grad_non_finite or ())))
        return not is_broken, not row.remark, weight.role != "param", -weight.count

    return [(at, rows[at][0]) for at in sorted(range(len(rows)), key=rank)]


def _rows(report: Report) -> list[tuple[StatsRow, Weight]]:
    """Buffers show only when broken."""
    return [
        (_row(layer, weight, weight.batched_stats or weight.stats), weight)
        for layer in report.root.walk()
        for weight in layer.weights
        if weight.stats and not is_sound_buffer(weight)
    ]


def _row(layer: Layer, weight: Weight, stats: Stats) -> StatsRow:
    sizes = sizes_of(layer)
    if weight.batched and weight.batched_stats:
        sizes = [*sizes, weight.batched.size]
    return StatsRow(
        printable(join_path(layer.path, weight.name)),
        _cell(stats.mean),
        _cell(stats.std),
        _cell(stats.norm),
        _cell(stats.grad_norm or ()),
        _standing_out(stats, sizes),
    )


def _cell(values: Sequence[float]) -> str:
    return (range_text(values, _number) or _number(values[0])) if values else ""


def _number(value: float) -> str:
    return f"{value:.2g}" if abs(value) < 10 else f"{value:.3g}"


def _standing_out(stats: Stats, sizes: list[int]) -> str:
    broken = {
        "non-finite": [at for at, count in enumerate(stats.non_finite) if count],
        "non-finite grad": [at for at, count in enumerate(stats.grad_non_finite or ()) if count],
        "norm": outliers(stats.norm),
        "grad": outliers(stats.grad_norm or ()),
    }
    return "; ".join(
        f"{what}: {_members(sizes, positions)}" if sizes else what
        for what, positions in broken.items()
        if positions
    )


def _members(sizes: list[int], positions: list[int]) -> str:
    noun = "members" if positions[1:] else "member"
    return f"{noun} {listed([index_text(sizes, at) for at in positions], 3)}"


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
