"""The columns of a table, and which of them a report needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from vmapinfo.layer import Shape
from vmapinfo.render.rows import Row, build_rows
from vmapinfo.render.words import bytes_text, count_text, macs_text, percent, shape_text
from vmapinfo.report import Report

_MAX_SHAPES = 4


class Column(NamedTuple):
    """A cell with several shapes has one line for each."""

    key: str
    header: str
    cell: Callable[[Row, Report], str]
    numeric: bool = True


def _shapes(shapes: tuple[Shape, ...]) -> str:
    if len(shapes) == 1:
        return shape_text(shapes[0])
    runs = [(shape_text(shape), len(list(run))) for shape, run in groupby(shapes)]
    lines = [text if count == 1 else f"{count} × {text}" for text, count in runs]
    if len(lines) > _MAX_SHAPES:
        rest = sum(count for _, count in runs[_MAX_SHAPES - 1 :])
        lines[_MAX_SHAPES - 1 :] = [f"+ {rest} more"]
    return "\n".join(lines)


def _params_each(row: Row, _: Report) -> str:
    is_one_of_many = (
        row.repeats > 1 or row.each != row.totals.params or bool(row.layer and row.layer.all_stacks)
    )
    return count_text(row.each, row.totals.lazy) if is_one_of_many else ""


def _share(row: Row, report: Report) -> str:
    if report.root.lazy:
        return "?" if row.totals.params or row.totals.lazy else ""
    return percent(row.totals.params, report.params) if row.totals.params else ""


def _dtypes(row: Row, _: Report) -> str:
    weights = [w for layer in row.layer.walk() for w in layer.weights] if row.layer else row.weights
    params = [weight for weight in weights if weight.role != "buffer"] or weights
    return ", ".join(dict.fromkeys(weight.dtype for weight in params))


def _lower_bound(text: str, value: int, is_bound: bool) -> str:
    if is_bound:
        return f"≥ {text}" if value else "?"
    return text if value else ""


def _bytes(row: Row, _: Report) -> str:
    return _lower_bound(bytes_text(row.totals.param_bytes), row.totals.param_bytes, row.totals.lazy)


def _macs(row: Row, _: Report) -> str:
    return _lower_bound(macs_text(row.totals.macs), row.totals.macs, row.totals.uncounted)


def _trainable(row: Row, _: Report) -> str:
    return count_text(row.totals.trainable, row.totals.lazy, "0" if row.totals.params else "")


def _kernel(row: Row, _: Report) -> str:
    return shape_text(row.layer.kernel_size) if row.layer and row.layer.kernel_size else ""


COLUMNS = {
    column.key: column
    for column in (
        Column(
            "input", "Input", lambda r, _: _shapes(r.layer.input_shapes) if r.layer else "", False
        ),
        Column(
            "output",
            "Output",
            lambda r, _: _shapes(r.layer.output_shapes) if r.layer else "",
            False,
        ),
        Column("params_each", "Params each", _params_each),
        Column("params", "Params", lambda row, _: count_text(row.totals.params, row.totals.lazy)),
        Column("share", "Share", _share),
        Column("trainable", "Trainable", _trainable),
        Column("targets", "Targets", lambda row, _: count_text(row.totals.targets)),
        Column("buffers", "Buffers", lambda row, _: count_text(row.totals.buffers)),
        Column("dtype", "Dtype", _dtypes, False),
        Column("bytes", "Bytes", _bytes),
        Column("kernel_size", "Kernel", _kernel, False),
        Column("macs", "MACs", _macs),
    )
}
_EACH_OR_ALL = {"input": "each", "output": "each", "params": "all", "macs": "all"}


def check_columns(keys: Sequence[str] | None) -> None:
    if keys is not None and (isinstance(keys, str) or not isinstance(keys, Sequence)):
        raise TypeError(f"columns must be a list of names, such as ['params']; got {keys!r}")
    if unknown := [key for key in keys or () if key not in COLUMNS]:
        raise ValueError(f"there is no column {unknown[0]!r}; choose from {', '.join(COLUMNS)}")


def rows_and_columns(
    report: Report, depth: int | None, keys: Sequence[str] | None, expand: bool
) -> tuple[Row, list[Column]]:
    check_columns(keys)
    top = build_rows(report.root, depth, expand, buffers="buffers" in (keys or ()))
    return top, _choose(report, top, keys)


def _choose(report: Report, top: Row, keys: Sequence[str] | None) -> list[Column]:
    rows = [row for row, _, _ in top.walk()]
    has_copies = any(row.layer and row.layer.copies > 1 for row in rows)
    if keys is None:
        wanted = {
            "output": report.macs is not None,
            "params_each": has_copies or any(row.repeats > 1 and row.each for row in rows),
            "params": True,
            "trainable": 0 < report.trainable_params < report.params,
            "targets": report.target_params > 0,
            "macs": report.macs is not None,
        }
        keys = [key for key, needed in wanted.items() if needed]
    columns = [COLUMNS[key] for key in keys]
    return [
        column._replace(header=f"{column.header} {_EACH_OR_ALL[column.key]}")
        if column.key in _EACH_OR_ALL and (has_copies or (column.numeric and "params_each" in keys))
        else column
        for column in columns
    ]
