"""A report as flat data: a record for each layer, as dicts or CSV, and scalars for a logger."""

from __future__ import annotations

import csv
import io
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from vmapinfo._base.words import printable, shape_text
from vmapinfo._summary.layer import Layer, OutputStats, Stats, add_up, join_path
from vmapinfo._summary.report import Report

_FORMULA_STARTS = ("=", "+", "-", "@")
_OF_WEIGHTS = "params trainable_params active_params target_params buffers param_bytes".split()
_MEMORY = ("peak", "weights", "inputs", "saved", "gradients", "optimizer")


def to_records(report: Report) -> list[dict[str, Any]]:
    layers = list(report.root.walk())
    records = list(map(_record, layers))
    has_stats = any(layer.output_stats for layer in layers)
    for layer, record in zip(layers, records, strict=True):
        if has_stats:
            record |= _measured(layer.output_stats)
        if report.root.seconds is not None:
            record |= {"seconds": layer.seconds, "backward_seconds": layer.backward_seconds}
    return records


def _measured(stats: OutputStats | None) -> dict[str, float | None]:
    """Over the members. One member's NaN makes both ends NaN."""

    def end(name: str, pick: Callable[[Sequence[float]], float]) -> float | None:
        values: Sequence[float] | None = getattr(stats, name, None)
        if not values:
            return None
        return math.nan if any(map(math.isnan, values)) else pick(values)

    return {
        "output_rms_min": end("rms", min),
        "output_rms_max": end("rms", max),
        "output_max": end("max", max),
        "dormant_min": end("dormant", min),
        "dormant_max": end("dormant", max),
        "grad_rms_min": end("grad_rms", min),
        "grad_rms_max": end("grad_rms", max),
    }


def _record(layer: Layer) -> dict[str, Any]:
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
        "params_exact": layer.params_exact,
        "macs": layer.macs,
        "own_macs": layer.own_macs,
        "macs_exact": layer.macs_exact,
        "input_shapes": " ".join(map(shape_text, layer.input_shapes)),
        "output_shapes": " ".join(map(shape_text, layer.output_shapes)),
        "in_keys": ", ".join(layer.in_keys),
        "out_keys": ", ".join(layer.out_keys),
        "tags": ", ".join(layer.tags),
        "same_as": layer.same_as,
        "backward_macs": layer.backward_macs,
        "own_backward_macs": layer.own_backward_macs,
        "backward_macs_exact": layer.backward_macs_exact,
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
    """A lower bound has a key of its own, so that no dashboard plots it as the figure."""
    figures: list[tuple[str, float | None, bool]] = [
        (name, getattr(report, name), report.params_exact) for name in _OF_WEIGHTS
    ]
    figures += [
        ("macs", report.macs, bool(report.macs_exact)),
        ("backward_macs", report.backward_macs, bool(report.backward_macs_exact)),
        ("seconds", report.root.seconds, True),
        ("backward_seconds", report.root.backward_seconds, True),
    ]
    if memory := report.memory:
        for name in _MEMORY:
            is_exact = (
                memory.exact or name == "inputs" or (name == "weights" and report.params_exact)
            )
            figures.append((f"memory/{name}", getattr(memory, name), is_exact))
    scalars = {
        name if is_exact else f"{name}_at_least": float(value)
        for name, value, is_exact in figures
        if value is not None
    }
    norms: dict[str, list[float]] = defaultdict(list)
    for key, norm in _norms(report):
        norms[key].append(norm)
    return scalars | {key: math.hypot(*parts) for key, parts in norms.items()}


def _norms(report: Report) -> Iterator[tuple[str, float]]:
    """Each param's norms, once for the model and once for the member that they belong to."""
    by_path = {}
    for layer in report.root.walk():
        for weight in layer.weights:
            if weight.role == "param" and weight.stats:  # a tied one has them where it is counted
                by_path[join_path(layer.path, weight.name)] = weight
                # A weight that members share is stored once, and counts once for the model.
                indices = product(*(range(stack.size) for stack in layer.stacks))
                for position, index in enumerate(indices):
                    if all(map(operator.lt, index, weight.stored)):
                        yield from _entries(weight.stats, position, "")
    for team in report.teams if by_path else ():
        keys = team.member_keys()
        for own in team.weights:
            paths = [own.path] if own.path in by_path else own.paths(team.size)
            for first, path in enumerate(paths):
                found = by_path.get(path)
                if stats := found and (found.stats if own.dim is None else found.batched_stats):
                    inner = len(stats.norm) * len(paths) // team.size  # a member may hold stacks
                    for position in range(len(stats.norm)):
                        key = keys[first + position // inner]
                        for level in range(len(team.stacks)):  # a critic of agents has theirs too
                            yield from _entries(stats, position, f"{key.rsplit('/', level)[0]}/")


def _entries(stats: Stats, position: int, prefix: str) -> Iterator[tuple[str, float]]:
    yield f"{prefix}weight_norm", stats.norm[position]
    if stats.grad_norm is not None:
        yield f"{prefix}grad_norm", stats.grad_norm[position]
