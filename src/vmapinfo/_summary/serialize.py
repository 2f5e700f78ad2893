"""Summaries as strict JSON. docs/json.md describes the format, whose keys are field names."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import types
import typing
from typing import Any, Literal, NoReturn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._summary import layer as layer_module
from vmapinfo._summary import report as report_module
from vmapinfo._summary import wiring as wiring_module
from vmapinfo._summary.layer import (
    ALL_MEMBERS,
    OTHERS_UNKNOWN,
    Layer,
    OutputStats,
    Stack,
    Stats,
    Weight,
    join_path,
)
from vmapinfo._summary.report import Memory, Report, teams_of_stacks
from vmapinfo._summary.wiring import Wiring

FORMAT = "vmapinfo-summary"
VERSION = 4
MAX_BYTES = 256 * 2**20
_MAX_DEPTH = 110
_MAX_NUMBER = 10**40
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_TOTALS = ("params", "trainable_params", "target_params", "buffers", "param_bytes", "macs")
_TOTALS_SINCE_VERSION_2 = ("backward_macs", "active_params")


def dumps(report: Report) -> str:
    return json.dumps(to_document(report), allow_nan=False, separators=(",", ":")) + "\n"


def to_document(report: Report) -> dict[str, Any]:
    totals = _totals(report, VERSION)
    return {"format": FORMAT, "version": VERSION, "totals": totals, **_encode(report, {})}


def _totals(report: Report, version: int) -> dict[str, int | None]:
    names = _TOTALS + _TOTALS_SINCE_VERSION_2 if version >= 2 else _TOTALS
    return {name: getattr(report, name) for name in names}


def _encode(value: Any, wirings: dict[Wiring, str]) -> Any:
    """``wirings`` has the first layer with each wiring. Alike layers give only that one's path."""
    if isinstance(value, tuple):
        return [_encode(item, wirings) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if not dataclasses.is_dataclass(value):
        return value
    pairs = ((f, getattr(value, f.name)) for f in dataclasses.fields(value) if f.init)
    parts = {f.name: item for f, item in pairs if item != f.default}
    if isinstance(value, Layer) and value.wiring:
        if (first := wirings.setdefault(value.wiring, value.path)) != value.path:
            parts["wiring"] = first
    return {name: _encode(item, wirings) for name, item in parts.items()}


def _share_wirings(root: Any) -> None:
    """Gives each layer that names another's wiring that wiring, before any is decoded."""
    wirings: dict[str, Any] = {}
    pending = [root]
    while pending:
        if type(layer := pending.pop()) is not dict:
            continue
        if type(wiring := layer.get("wiring")) is str:
            layer["wiring"] = wirings.get(wiring, wiring)
        elif type(path := layer.get("path")) is str:
            wirings[path] = wiring
        if type(children := layer.get("children")) is list:
            pending += children[::-1]


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InvalidInputError(
            f"this is too large for a summary: {size / 2**20:,.0f} MiB, and the limit is "
            f"{MAX_BYTES // 2**20} MiB. Summarize a part of the model, or leave out stats."
        )


def loads(text: str | bytes) -> Report:
    document = _parse(text)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidInputError(
            f'this JSON is not a vmapinfo summary: it lacks "format": "{FORMAT}". '
            "Write one with Summary.to_json() or save('name.json')."
        )
    version = document.get("version")
    if type(version) is not int or version < 1:
        _damaged("version", "is not a format version")
    if version > VERSION:
        raise InvalidInputError(
            f"this summary has format version {version}, which is newer than version {VERSION} "
            "that this vmapinfo reads. Upgrade vmapinfo."
        )
    body = {
        key: item for key, item in document.items() if key not in ("format", "version", "totals")
    }
    _share_wirings(body.get("root"))
    report: Report = _decode(Report, body, "summary", 0)
    _check(report)
    if document.get("totals") != _totals(report, version):
        _damaged("totals", "are not the sums of the layers")
    if version < 4:
        report = dataclasses.replace(report, root=_with_some_options(report.root))
    if version < 3:
        return dataclasses.replace(report, teams=teams_of_stacks(report.root))
    return report


def _with_some_options(layer: Layer) -> Layer:
    known = None if layer.behaviour is None else (*layer.behaviour, OTHERS_UNKNOWN)
    children = tuple(map(_with_some_options, layer.children))
    return dataclasses.replace(layer, behaviour=known, children=children)


def _parse(text: str | bytes) -> Any:
    if not isinstance(text, (str, bytes, bytearray)):
        raise TypeError(
            f"from_json takes JSON text, not {type(text).__name__}; read the file first"
        )
    check_size(len(text))
    if isinstance(text, str):
        text = text.removeprefix("\ufeff")  # json skips a byte order mark only in bytes
    try:
        return json.loads(text, parse_constant=lambda word: _damaged(word, "is not strict JSON"))
    except UnicodeDecodeError:
        raise InvalidInputError(
            "this is not a JSON summary: it is not Unicode text. Save it as UTF-8."
        ) from None
    except RecursionError:
        raise InvalidInputError("this JSON is nested too deeply to be a vmapinfo summary") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise InvalidInputError("the summary is empty; save it again") from None
        if not error.doc.lstrip().startswith("{"):
            raise InvalidInputError(
                "this is not JSON. Pass the text of a file that to_json() or save() wrote."
            ) from None
        raise InvalidInputError(
            f"the JSON is truncated or damaged at line {error.lineno}, column {error.colno} "
            f"({error.msg}). Save the summary again."
        ) from None


def _damaged(where: str, problem: str) -> NoReturn:
    where = where if len(where) < 120 else f"…{where[-100:]}"
    raise InvalidInputError(f"the summary is damaged: {where} {problem}. Save it again.")


@functools.cache
def _schema(cls: Any) -> dict[str, tuple[Any, bool]]:
    # A public class is not in the module that it names, where its hints would be looked up.
    hints = typing.get_type_hints(
        cls, vars(layer_module) | vars(report_module) | vars(wiring_module)
    )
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
        is_named = type(value) is str and value in _NON_FINITE
        return _NON_FINITE[value] if is_named else _damaged(where, "is not a number")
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
    if unknown := value.keys() - schema.keys():
        _damaged(where, f"has an unknown key {min(unknown)!r}")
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
    for team in report.teams:
        is_sound = team.stacks and all(map(_is_sound, team.stacks))
        sizes = team.member_params or (-1 if team.params_each is None else team.params_each,)
        is_sound = is_sound and min(sizes) >= 0
        if not (is_sound and team.path in layers and 0 <= team.params <= report.params):
            _damaged("a team", "is not a part of the model")
    if not 0 <= (report.inactive_params or 0) <= report.params:
        _damaged("inactive_params", "is not a part of the params")
    if report.memory and not _is_possible(report.memory):
        _damaged("the memory", "has a part that is negative or above its peak")


def _is_possible(memory: Memory) -> bool:
    parts = (memory.weights, memory.inputs, memory.saved, memory.gradients, memory.optimizer)
    alive = [nbytes for _, nbytes in memory.at_peak] + [at.nbytes for at in memory.timeline]
    if memory.reserved is not None and memory.reserved < memory.peak:
        return False
    return min(memory.peak, *parts, *alive) >= 0 and max(alive, default=0) <= memory.peak


def _is_consistent(layer: Layer) -> bool:
    stack = layer.stack
    if stack and not (_is_sound(stack) and [c.name for c in layer.children] == [ALL_MEMBERS]):
        return False
    if not _has_entries(layer.output_stats, math.prod(around.size for around in layer.stacks)):
        return False
    return all(_fits(weight, layer.stacks) for weight in layer.weights) and all(
        child.stacks == layer.all_stacks and child.path == join_path(layer.path, child.name)
        for child in layer.children
    )


def _is_sound(stack: Stack) -> bool:
    return 0 <= (stack.active or 0) <= stack.size and len(stack.names) in (0, stack.size)


def _fits(weight: Weight, stacks: tuple[Stack, ...]) -> bool:
    batched = weight.batched
    if batched and not (_is_sound(batched) and batched.size):
        return False
    if batched and not 0 <= weight.batched_dim < len(weight.shape or ()):
        return False
    members = math.prod(stack.size for stack in stacks)
    return (
        len(weight.stored) == len(stacks)
        and min(weight.count, weight.nbytes, *weight.stored) >= 0
        and _has_entries(weight.stats, members)
        and _has_entries(weight.batched_stats, members * batched.size if batched else None)
    )


def _has_entries(stats: Stats | OutputStats | None, members: int | None) -> bool:
    columns = [getattr(stats, field.name) for field in dataclasses.fields(stats)] if stats else []
    return all(column is None or len(column) == members for column in columns)
