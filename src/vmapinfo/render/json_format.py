"""Summaries as strict JSON. docs/formats.md describes the format, whose keys are field names."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any, Literal, NoReturn

from vmapinfo.errors import UnfitError
from vmapinfo.layer import ALL_MEMBERS, Layer, Stats, join_path
from vmapinfo.report import Report

FORMAT = "vmapinfo-summary"
VERSION = 1
MAX_BYTES = 256 * 2**20
_MAX_DEPTH = 110
_MAX_NUMBER = 10**40
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_TOTALS = ("params", "trainable_params", "target_params", "buffers", "param_bytes", "macs")


def dumps(report: Report) -> str:
    totals = {name: getattr(report, name) for name in _TOTALS}
    document = {"format": FORMAT, "version": VERSION, "totals": totals, **_encode(report)}
    return json.dumps(document, allow_nan=False, separators=(",", ":")) + "\n"


def _encode(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if dataclasses.is_dataclass(value):
        pairs = ((f, getattr(value, f.name)) for f in dataclasses.fields(value) if f.init)
        return {f.name: _encode(item) for f, item in pairs if item != f.default}
    return value


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise UnfitError(
            f"this is too large for a summary: {size / 2**20:,.0f} MiB, and the limit is "
            f"{MAX_BYTES // 2**20} MiB. Summarize a part of the model, or leave out stats."
        )


def loads(text: str | bytes) -> Report:
    document = _parse(text)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise UnfitError(
            f'this JSON is not a vmapinfo summary: it lacks "format": "{FORMAT}". '
            "Write one with Summary.to_json() or save('name.json')."
        )
    version = document.get("version")
    if type(version) is not int or version < 1:
        _damaged("version", "is not a format version")
    if version > VERSION:
        raise UnfitError(
            f"this summary has format version {version}, which is newer than version {VERSION} "
            "that this vmapinfo reads. Upgrade vmapinfo."
        )
    body = {
        key: item for key, item in document.items() if key not in ("format", "version", "totals")
    }
    report: Report = _decode(Report, body, "summary", 0)
    _check(report)
    if document.get("totals") != {name: getattr(report, name) for name in _TOTALS}:
        _damaged("totals", "are not the sums of the layers")
    return report


def _parse(text: str | bytes) -> Any:
    if not isinstance(text, (str, bytes, bytearray)):
        raise TypeError(
            f"from_json takes JSON text, not {type(text).__name__}; read the file first"
        )
    check_size(len(text))
    try:
        if not isinstance(text, str):
            text = text.decode(json.detect_encoding(text))
        text = text.removeprefix("\ufeff")
        return json.loads(text, parse_constant=lambda word: _damaged(word, "is not strict JSON"))
    except UnicodeDecodeError:
        raise UnfitError(
            "this is not a JSON summary: it is not Unicode text. Save it as UTF-8."
        ) from None
    except RecursionError:
        raise UnfitError("this JSON is nested too deeply to be a vmapinfo summary") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise UnfitError("the summary is empty; save it again") from None
        if not error.doc.lstrip().startswith("{"):
            raise UnfitError(
                "this is not JSON. Pass the text of a file that to_json() or save() wrote."
            ) from None
        raise UnfitError(
            f"the JSON is truncated or damaged at line {error.lineno}, column {error.colno} "
            f"({error.msg}). Save the summary again."
        ) from None


def _damaged(where: str, problem: str) -> NoReturn:
    where = where if len(where) < 120 else f"…{where[-100:]}"
    raise UnfitError(f"the summary is damaged: {where} {problem}. Save it again.")


@functools.cache
def _schema(cls: Any) -> dict[str, tuple[Any, bool]]:
    hints = typing.get_type_hints(cls)
    fields = (field for field in dataclasses.fields(cls) if field.init)
    return {f.name: (hints[f.name], f.default is dataclasses.MISSING) for f in fields}


def _decode(kind: Any, value: Any, where: str, depth: int) -> Any:
    if kind in (str, bool):
        return value if type(value) is kind else _damaged(where, f"is not a {kind.__name__}")
    if kind is int:  # -1 is the ragged side of a nested tensor
        fits = type(value) is int and -1 <= value < _MAX_NUMBER
        return value if fits else _damaged(where, "is not a count")
    if kind is float:
        if type(value) is float or (type(value) is int and abs(value) < _MAX_NUMBER):
            return float(value)
        return (
            _NON_FINITE[value]
            if value in tuple(_NON_FINITE)
            else _damaged(where, "is not a number")
        )
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(parts[0], value, where, depth)
    if origin is Literal:
        return value if value in parts else _damaged(where, f"is not one of {parts}")
    if origin is tuple:
        if type(value) is not list or (parts[-1] is not ... and len(value) != len(parts)):
            _damaged(where, "is not a list of the right length")
        kinds = parts[:1] * len(value) if parts[-1] is ... else parts
        return tuple([_decode(k, item, where, depth) for k, item in zip(kinds, value, strict=True)])
    if depth > _MAX_DEPTH:
        _damaged("the tree", "is nested too deeply")
    if type(value) is not dict:
        _damaged(where, "is not an object")
    schema = _schema(kind)
    for name in value.keys() - schema.keys():
        _damaged(where, f"has an unknown key {name!r}")
    decoded = {}
    for name, (hint, required) in schema.items():
        if name in value:
            decoded[name] = _decode(hint, value[name], f"{where}.{name}", depth + 1)
        elif required:
            _damaged(where, f"lacks {name!r}")
    return kind(**decoded)


def _check(report: Report) -> None:
    """What the renderers rely on, beyond types."""
    layers = {layer.path: layer for layer in report.root.walk()}
    for layer in report.root.walk():
        first = layer if layer.same_as is None else layers.get(layer.same_as)
        if not _is_consistent(layer) or first is None or first.same_as is not None:
            _damaged(f"the layer {layer.path!r}", "contradicts itself or its children")
    if report.root.stacks or report.root.path:
        _damaged("the root", "is not the top of a model")
    if flow := report.flow:
        ends = [end for edge in flow.edges for end in (edge.source, edge.target)]
        if not all(0 <= end < len(flow.vertices) for end in ends) or not all(
            v.path in layers for v in flow.vertices
        ):
            _damaged("the flow", "refers to something that is not there")


def _is_consistent(layer: Layer) -> bool:
    members = math.prod(stack.size for stack in layer.stacks)
    columns = [
        getattr(weight.stats, field.name)
        for weight in layer.weights
        if weight.stats
        for field in dataclasses.fields(Stats)
    ]
    return (
        (
            not layer.stack
            or (layer.stack.size >= 0 and [c.name for c in layer.children] == [ALL_MEMBERS])
        )
        and all(
            c.stacks == layer.all_stacks and c.path == join_path(layer.path, c.name)
            for c in layer.children
        )
        and all(
            len(w.stored) == len(layer.stacks) and min(w.count, w.nbytes) >= 0
            for w in layer.weights
        )
        and all(column is None or len(column) == members for column in columns)
    )
