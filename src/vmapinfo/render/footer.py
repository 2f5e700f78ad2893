"""What follows the rows: totals, the members' health, and notes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from vmapinfo.layer import Layer, Stats, join_path
from vmapinfo.render.rows import innermost
from vmapinfo.render.standouts import index_text, is_sound_buffer, listed, outliers, sizes_of
from vmapinfo.render.words import (
    bytes_text,
    plural,
    printable,
    shape_text,
    stack_text,
    trainability,
)
from vmapinfo.report import Report, macs_are_partial

_NOTES_PER_CODE = 5
_INPUTS_SHOWN = 3
HEALTH_HEADERS = ("Weight", "Mean", "Std", "Norm", "Grad norm", "Stands out")


def totals(report: Report) -> Iterator[tuple[str, str]]:
    yield "Params", _params(report)
    if report.target_params:
        yield "Targets", f"{report.target_params:,}, not in params"
    if report.buffers:
        yield "Buffers", f"{report.buffers:,}"
    if report.macs is not None:
        partial = macs_are_partial(report)
        shapes = [shape_text(shape) for shape in report.root.input_shapes]
        given = f" for input {listed(shapes, _INPUTS_SHOWN)}" if shapes else ""
        yield "MACs", f"{'≥ ' * partial}{report.macs:,}{given}"
    if state := report.optimizer:
        size = f"{state.count:,} values of state, {bytes_text(state.nbytes)}"
        yield "Optimizer", f"{printable(state.type)}: {size if state.count else 'no state yet'}"


def _params(report: Report) -> str:
    bound = "≥ " * (report.root.lazy or any(n.code == "uncounted-weights" for n in report.notes))
    text = f"{bound}{report.params:,}"
    if not report.params:
        return text
    stack = _only_stack(report.root)
    if stack and (member := innermost(stack)).copies * member.params_each == report.params:
        if member.copies > 1:
            text += " = " + stack_text(member.stacks, f"{bound}{member.params_each:,}")
        elif shared_by := member.stacks[-1].shared_by:
            text += f" shared by {plural(shared_by, member.stacks[-1].noun)}"
    state = trainability(report.trainable_params, report.params)
    state = "" if report.from_checkpoint else f", {state}" if " " in state else f", all {state}"
    return f"{text}{state}, {bound}{bytes_text(report.param_bytes)}"


def _only_stack(layer: Layer | None) -> Layer | None:
    while layer is not None and not layer.stack:
        params = layer.params
        layer = next((child for child in layer.children if child.params == params), None)
    return layer


def notes(report: Report) -> Iterator[tuple[str, str]]:
    """Each note's code and text. ``summary.notes`` has the ones that a long list leaves out."""
    total, shown = Counter(note.code for note in report.notes), Counter[str]()
    for note in report.notes:
        shown[note.code] += 1
        if shown[note.code] <= _NOTES_PER_CODE:
            text = f"{note.path}: {note.message}" if note.path else note.message
            yield printable(note.code), printable(text)
        elif shown[note.code] == total[note.code]:
            rest = total[note.code] - _NOTES_PER_CODE
            yield printable(note.code), f"and {rest:,} more like these, in summary.notes."


def health(report: Report) -> list[tuple[str, ...]]:
    """One row for each weight, however many members hold it. Buffers show only when broken."""
    return [
        (
            printable(join_path(layer.path, weight.name)),
            *map(_range, (stats.mean, stats.std, stats.norm, stats.grad_norm or ())),
            _standing_out(stats, sizes_of(layer)),
        )
        for layer in report.root.walk()
        for weight in layer.weights
        if (stats := weight.stats) and not is_sound_buffer(weight)
    ]


def _range(values: Sequence[float]) -> str:
    finite = [value for value in values if math.isfinite(value)] or values[:1]
    if not finite:
        return ""
    low, high = (
        f"{value:.2g}" if abs(value) < 10 else f"{value:.3g}"
        for value in (min(finite), max(finite))
    )
    return low if low == high else f"{low}…{high}"


def _standing_out(stats: Stats, sizes: list[int]) -> str:
    broken = {
        "non-finite": [at for at, count in enumerate(stats.non_finite) if count],
        "non-finite grad": [at for at, count in enumerate(stats.grad_non_finite or ()) if count],
        "norm": outliers(stats.norm),
        "grad": outliers(stats.grad_norm or ()),
    }
    return "; ".join(
        f"{what}: {listed([index_text(sizes, at) for at in positions], 3)}" if sizes else what
        for what, positions in broken.items()
        if positions
    )
