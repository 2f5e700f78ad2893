"""A report as flat data: a record for each layer, as dicts or CSV, and scalars for a logger."""

from __future__ import annotations

import csv
import io
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from vmapinfo._base.words import printable, shape_text
from vmapinfo._summary.layer import Layer, Stack, Stats, add_up
from vmapinfo._summary.paths import member_key
from vmapinfo._summary.report import Report, paths_with_uncounted_weights

_FORMULA_STARTS = ("=", "+", "-", "@")
_TOTALS = (
    "params", "trainable_params", "active_params", "target_params", "buffers", "param_bytes",
    "macs", "backward_macs",
)  # fmt: skip
_MEMORY = ("peak", "weights", "inputs", "saved", "gradients", "optimizer")


def to_records(report: Report) -> list[dict[str, Any]]:
    uncounted = paths_with_uncounted_weights(report)
    return [_record(layer, layer.path in uncounted) for layer in report.root.walk()]


def _record(layer: Layer, has_uncounted_weights: bool) -> dict[str, Any]:
    return {
        "path": layer.path,
        "type": layer.type,
        "config": layer.config,
        "depth": layer.path.count(".") + bool(layer.path),
        "copies": layer.copies,
        "params_each": layer.params_each,
        "params": layer.params,
        "own_params": add_up(layer.weights).params,
        "trainable_params": layer.trainable_params,
        "target_params": layer.target_params,
        "buffers": layer.buffers,
        "param_bytes": layer.param_bytes,
        "params_exact": not (layer.lazy or has_uncounted_weights),
        "macs": layer.macs,
        "own_macs": layer.own_macs,
        "macs_exact": None if layer.macs is None else not layer.totals.uncounted,
        "input_shapes": " ".join(map(shape_text, layer.input_shapes)),
        "output_shapes": " ".join(map(shape_text, layer.output_shapes)),
        "in_keys": ", ".join(layer.in_keys),
        "out_keys": ", ".join(layer.out_keys),
        "tags": ", ".join(layer.tags),
        "same_as": layer.same_as,
        "backward_macs": layer.backward_macs,
        "own_backward_macs": layer.own_backward_macs,
        "backward_macs_exact": None
        if layer.backward_macs is None
        else not layer.totals.backward_uncounted,
        "saved_bytes": layer.saved_bytes,
        "own_saved_bytes": layer.own_saved_bytes,
    }


def to_csv(report: Report) -> str:
    records = to_records(report)
    return csv_text(list(records[0]), records)


def csv_text(names: Sequence[str], records: Iterable[dict[str, Any]]) -> str:
    """A header line and the records, in which a missing value is left empty."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(names)
    writer.writerows([_inert(record.get(name)) for name in names] for record in records)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from reading text as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


def to_scalars(report: Report) -> dict[str, float]:
    figures = {name: getattr(report, name) for name in _TOTALS}
    if report.memory:
        figures |= {f"memory/{name}": getattr(report.memory, name) for name in _MEMORY}
    scalars = {name: float(value) for name, value in figures.items() if value is not None}
    norms: dict[str, list[float]] = defaultdict(list)
    for owner, name, norm in _norms(report.root, ()):
        norms[f"{owner}/{name}" if owner else name].append(norm)
    return scalars | {key: math.hypot(*parts) for key, parts in norms.items()}


def _norms(layer: Layer, members_at: tuple[str, ...]) -> Iterator[tuple[str, str, float]]:
    """Each weight's norms, once for the model and once for every member that they belong to.

    ``members_at`` is the path of the members of each stack around the layer. A tied weight has
    statistics only where it is counted.
    """
    for weight in layer.weights:
        if weight.role != "param" or weight.stats is None:
            continue
        for index, name, norm in _entries(weight.stats, layer.stacks):
            # A weight that members share is stored once, and counts once for what holds them.
            is_first = [at < stored for at, stored in zip(index, weight.stored, strict=True)]
            if all(is_first):
                yield "", name, norm
            for level, path in enumerate(members_at, start=1):
                if all(is_first[level:]):
                    yield member_key(path, layer.stacks[:level], index[:level]), name, norm
        if weight.batched and weight.batched_stats:
            stacks = (*layer.stacks, weight.batched)
            for index, name, norm in _entries(weight.batched_stats, stacks):
                yield member_key(layer.path, stacks, index), name, norm
    for child in layer.children:
        yield from _norms(child, (*members_at, child.path) if layer.stack else members_at)


def _entries(stats: Stats, stacks: Sequence[Stack]) -> Iterator[tuple[tuple[int, ...], str, float]]:
    for position, index in enumerate(product(*(range(stack.size) for stack in stacks))):
        yield index, "weight_norm", stats.norm[position]
        if stats.grad_norm is not None:
            yield index, "grad_norm", stats.grad_norm[position]
