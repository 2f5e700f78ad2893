"""The columns of a table, and which of them a report needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

from vmapinfo._base.words import (
    bytes_text,
    count_text,
    percent,
    range_text,
    rounded,
    shape_text,
    time_text,
)
from vmapinfo._summary.layer import Shape
from vmapinfo._summary.render.grid import Cells, clip
from vmapinfo._summary.render.rows import Row, time_of
from vmapinfo._summary.report import Report

_MAX_SHAPES = 4
_LONGEST_TEXT_CELL = 32


class Column(NamedTuple):
    """One column of a table."""

    key: str
    header: str
    figures: tuple[str, ...]
    """The row's attributes behind a cell. Cells are rounded, so rows fold where these are equal."""
    cell: Callable[[Row, Report], str]
    """A cell with several shapes has one line for each."""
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


def _inputs(row: Row, _: Report) -> str:
    return _shapes(row.input_shapes)


def _outputs(row: Row, _: Report) -> str:
    return _shapes(row.output_shapes)


def _params_each(row: Row, _: Report) -> str:
    is_one_of_many = row.each != row.totals.params or (row.layer and row.layer.all_stacks)
    return count_text(row.each, row.totals.params_uncounted) if is_one_of_many else ""


def _share(row: Row, report: Report) -> str:
    if not report.params_exact:
        return "?" if row.totals.params or row.totals.params_uncounted else ""
    return percent(row.totals.params, report.params) if row.totals.params else ""


def _macs_share(row: Row, report: Report) -> str:
    if not (row.totals.macs or row.totals.uncounted):
        return ""
    whole = report.root.totals
    if whole.uncounted:
        return "?"
    return percent(row.totals.macs, whole.macs)


def _time_share(row: Row, report: Report) -> str:
    return percent(time_of(row.totals), time_of(report.root.totals)) if time_of(row.totals) else ""


def _size(text: Callable[[int], str], row: Row, _: Report) -> str:
    """The params as members or repeats times one's size, such as ``3 × 3,232``."""
    params, bound = row.totals.params, "≥ " if row.totals.params_uncounted else ""
    if not params:
        return bound and "?"
    if (count := row.count) == 1:
        return bound + text(params)
    each = bound + text(row.each)
    if count * row.each == params:
        return f"{count:,} × {each}"
    return f"{each} each, in all {text(params)}"  # the members share some of them


def _total(key: str, header: str, text: Callable[[int], str], name: str, flag: str = "") -> Column:
    """The column of one of the ``Totals``, and of the flag that makes it a lower bound."""

    def cell(row: Row, _: Report) -> str:
        value = getattr(row.totals, name)
        if flag and getattr(row.totals, flag):
            return f"≥ {text(value)}" if value else "?"
        return text(value) if value else ""

    return Column(key, header, (f"totals.{name}", f"totals.{flag or name}"), cell)


def _trainable(row: Row, _: Report) -> str:
    return count_text(
        row.totals.trainable, row.totals.params_uncounted, "0" if row.totals.params else ""
    )


def _measured(key: str, header: str, name: str, text: Callable[[float], str]) -> Column:
    """The column of one of the ``OutputStats``: its range over members and alike layers."""

    def cell(row: Row, _: Report) -> str:
        values = [value for stats in row.measured for value in getattr(stats, name) or ()]
        span = range_text(values, text).replace("%…", "…").replace("…", "\N{EN DASH}")
        broken = {"NaN" if math.isnan(v) else "inf" for v in values if not math.isfinite(v)}
        return ", ".join(filter(None, [span, *sorted(broken)]))

    return Column(key, header, ("measured",), cell)


def _magnitude(value: float) -> str:
    if 10 <= value < 1000:
        return f"{value:.0f}"
    digits, _, exponent = f"{value:.1e}".partition("e")
    return f"{value:.2g}" if not value or 0.01 <= value < 10 else f"{digits}e{int(exponent)}"


def _whole_percent(share: float) -> str:
    """Never rounds a few units to none, or nearly all to all."""
    if 0 < share < 0.01:
        return "<1%"
    return ">99%" if 0.99 < share < 1 else f"{share:.0%}"


_MEASURED = (
    _measured("output_rms", "Output RMS", "rms", _magnitude),
    _measured("output_max", "Output max", "max", _magnitude),
    _measured("dormant", "Dormant", "dormant", _whole_percent),
    _measured("grad_rms", "Gradient RMS", "grad_rms", _magnitude),
)
MEASURED_KEYS = tuple(column.key for column in _MEASURED)
_EXACT = "{:,}".format
_PARAMS, _MACS = ("totals.params", "totals.params_uncounted"), ("totals.macs", "totals.uncounted")

COLUMNS = {
    column.key: column
    for column in (
        Column("input", "Input", ("input_shapes",), _inputs, False),
        Column("output", "Output", ("output_shapes",), _outputs, False),
        Column("params_each", "Params each", _PARAMS, _params_each),
        _total("params", "Params", _EXACT, "params", "params_uncounted"),
        Column("share", "Share", _PARAMS, _share),
        Column("trainable", "Trainable", _PARAMS, _trainable),
        _total("targets", "Targets", _EXACT, "targets"),
        _total("buffers", "Buffers", _EXACT, "buffers"),
        Column("dtype", "Dtype", ("dtypes",), lambda row, _: row.dtypes, False),
        _total("bytes", "Bytes", bytes_text, "param_bytes", "params_uncounted"),
        Column("kernel_size", "Kernel", ("kernel",), lambda row, _: row.kernel, False),
        _total("macs", "MACs", rounded, "macs", "uncounted"),
        Column("macs_share", "% MACs", _MACS, _macs_share),
        _total("backward_macs", "Backward", rounded, "backward_macs", "backward_uncounted"),
        _total("saved_bytes", "Saved", bytes_text, "saved_bytes"),
        # No two layers take the same time, so it keeps none from folding.
        _total("time", "Time", time_text, "nanoseconds")._replace(figures=()),
        _total("backward_time", "Backward time", time_text, "backward_nanoseconds")._replace(
            figures=()
        ),
        Column("time_share", "% Time", (), _time_share),
        *_MEASURED,
    )
}
# One column that says what "params_each" and "params" say, with exact or with shorter figures.
SIZE = Column("params", "Params", _PARAMS, functools.partial(_size, _EXACT))
ROUNDED_SIZE = SIZE._replace(cell=functools.partial(_size, rounded))


DORMANT = "units that barely respond"
_MEANINGS = {
    "backward_macs": "Backward = MACs of the backward pass",
    "saved_bytes": "Saved = activations kept for the backward pass",
    "output_rms": "RMS = root mean square",
    "grad_rms": "RMS = root mean square",
    "dormant": f"Dormant = {DORMANT}",
}


def legend(keys: Sequence[str]) -> str:
    """What the headers mean that do not say it themselves."""
    return "; ".join(dict.fromkeys(_MEANINGS[key] for key in keys if key in _MEANINGS))


def _saying(word: str, *keys: str) -> dict[str, Column]:
    return {key: COLUMNS[key]._replace(header=f"{COLUMNS[key].header} {word}") for key in keys}


_OF_ALL = COLUMNS | _saying("all", "params", "macs")
_OF_COPIES = _OF_ALL | _saying("each", "input", "output")


@functools.lru_cache(maxsize=1024)
def _shapes_on_one_line(shapes: tuple[Shape, ...]) -> str:
    text = shape_text(shapes[0]) if shapes else ""
    if len(shapes) > 1:
        text = f"{len(shapes)} × {text}" if len(set(shapes)) == 1 else f"{text}, …"
    return clip(text, _LONGEST_TEXT_CELL)


def cells_of(column: Column, rows: list[Row], report: Report, one_line: bool = False) -> Cells:
    """With ``one_line``, they are as the overview has them."""
    if column.numeric or not one_line:
        texts = [column.cell(row, report) for row in rows]
    elif column.key in ("input", "output"):
        texts = [_shapes_on_one_line(getattr(row, column.figures[0])) for row in rows]
    else:
        texts = [clip(column.cell(row, report), _LONGEST_TEXT_CELL) for row in rows]
    return Cells(column.key, [column.header, *texts], column.numeric)


def check_columns(keys: Sequence[str] | None) -> None:
    if keys is not None and (isinstance(keys, str) or not isinstance(keys, Sequence)):
        raise TypeError(f"columns must be a list of names, such as ['params']; got {keys!r}")
    if unknown := [key for key in keys or () if key not in COLUMNS]:
        raise ValueError(f"there is no column {unknown[0]!r}; choose from {', '.join(COLUMNS)}")


def wanted_keys(report: Report, is_overview: bool = False) -> list[str]:
    """The columns that can say something about this report."""
    totals, is_traced = report.root.totals, report.root.own_macs is not None
    is_step = report.root.own_backward_macs is not None
    is_timed = report.root.own_nanoseconds is not None
    measured = [layer.output_stats for layer in report.root.walk() if layer.output_stats]
    is_wanted = {
        "output": is_traced,
        "dtype": report.from_checkpoint,
        "params_each": True,
        "params": True,
        "trainable": 0 < totals.trainable < totals.params,
        "targets": not is_overview and totals.targets > 0,
        "macs": is_traced,
        "macs_share": bool(totals.macs)
        and not (is_step or totals.uncounted or measured or is_timed),
        "backward_macs": is_step,
        "saved_bytes": is_step,
        "time": is_timed,
        "backward_time": is_timed and is_step,
        "time_share": is_timed,
        "output_rms": bool(measured),
        "output_max": bool(measured) and not is_overview,
        "dormant": bool(measured),
        "grad_rms": any(stats.grad_rms for stats in measured),
    }
    return [key for key, wanted in is_wanted.items() if wanted]


def choose_columns(rows: list[Row], keys: Sequence[str], by_default: bool) -> list[Column]:
    """Where a row stands for several, headers say whether a figure is of each or of all."""
    has_copies = any(row.layer and row.layer.copies > 1 for row in rows if row.stacks)
    has_each = has_copies or any(row.each and row.each != row.totals.params for row in rows)
    if by_default and not has_each:
        keys = [key for key in keys if key != "params_each"]
    # A stack without a template runs as one layer, so its shapes are not one member's.
    columns = _OF_COPIES if has_copies else _OF_ALL if "params_each" in keys else COLUMNS
    return [columns[key] for key in keys]


def with_one_size(columns: list[Column]) -> list[Column]:
    """The columns with ``SIZE`` in place of the two for params."""
    return [SIZE if c.key == "params" else c for c in columns if c.key != "params_each"]
