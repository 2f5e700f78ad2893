"""One spelling for a call, however the user has written it and whatever the version of torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from functools import lru_cache
from itertools import groupby
from numbers import Real
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmapinfo._compat.containers import contents
from vmapinfo._compat.functions import REQUIRED, Parameter, overloads
from vmapinfo._resolve.describe import key_text

Source = Callable[[Tensor], str]
Arguments = tuple[tuple[str, ...], tuple[str, ...]]  # the tensors' sources, and the constants

_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift".split()
_SYNONYMS = dict(
    pair.split(":")
    for pair in """view:reshape view_as:reshape_as concat:cat concatenate:cat clip:clamp truediv:div
    divide:div true_divide:div multiply:mul subtract:sub negative:neg absolute:abs getitem:index
    floordiv:floor_divide mod:remainder and:bitwise_and or:bitwise_or xor:bitwise_xor
    invert:bitwise_not swapaxes:transpose swapdims:transpose moveaxis:movedim data:detach
    special_expit:sigmoid special_erf:erf special_softmax:softmax greater:gt less:lt""".split()
)
_PARAMETER_NAMES = {
    "self": "input",
    "axis": "dim",
    "keepdims": "keepdim",
    "shape": "size",
    "train": "training",
    **dict.fromkeys(("split_size_or_sections", "split_sizes"), "split_size"),
}
# These say where and how a result is stored, and not what it is.
_STORAGE = frozenset(
    """device requires_grad non_blocking memory_format layout pin_memory out inplace generator copy
    _stacklevel""".split()
)
_CASTS = frozenset(
    """to cpu cuda contiguous clone type type_as float double half bfloat16 long int short char byte
    bool pin_memory requires_grad""".split()
)
_OBVIOUS = ("other", "exponent")  # the names of an operator's right side
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_LIMITS = {
    getattr(torch.finfo(dtype), name): name for dtype in _FLOATS for name in ("min", "max", "tiny")
}
_MOST_ITEMS = 16


class Function(NamedTuple):
    """One of torch's functions."""

    name: str
    signatures: list[list[Parameter]]
    is_reflected: bool = False  # as in ``1 - x``
    is_in_place: bool = False
    is_cast: bool = False


@lru_cache(maxsize=2048)
def function_for(func: Any) -> Function:
    written = getattr(func, "__name__", type(func).__name__).partition(".")[0]
    if written in ("__get__", "__set__"):  # of a property, such as ``T``
        written = getattr(func.__self__, "__name__", "") or func.__self__.fget.__name__
    name, is_dunder = written.strip("_"), written.endswith("__")
    prefix = name[:1] if is_dunder and name[1:] in _OPERATORS else ""
    name = name.removeprefix(prefix)
    synonym = _SYNONYMS.get(name, name)
    in_python = inspect.isfunction(func) and not is_dunder and name not in _OPERATORS
    signatures = (in_python and _in_python(func)) or overloads(synonym)
    is_in_place = prefix == "i" or name == "setitem" or (written[-1] == "_" and not is_dunder)
    if name in ("getitem", "setitem"):
        signatures = []
    return Function(
        synonym,
        [list(map(_renamed, s)) for s in signatures],
        prefix == "r",
        is_in_place,
        name in _CASTS,
    )


def forward_signature(forward: Any) -> list[list[Parameter]]:
    return _of_method(forward.__func__) if type(forward) is MethodType else _in_python(forward)


@lru_cache(maxsize=2048)
def _of_method(function: Any) -> list[list[Parameter]]:
    return [parameters[1:] for parameters in _in_python(function)]


def _in_python(function: Any) -> list[list[Parameter]]:
    """Its signature, unless that takes any number of arguments."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    if any(p.kind is p.VAR_POSITIONAL for p in parameters):
        return []
    named = (p for p in parameters if p.kind is not p.VAR_KEYWORD)
    return [[Parameter(p.name, REQUIRED if p.default is p.empty else p.default) for p in named]]


def _renamed(parameter: Parameter) -> Parameter:
    return parameter._replace(name=_PARAMETER_NAMES.get(parameter.name, parameter.name))


def function_arguments(
    function: Function, args: Sequence[Any], kwargs: dict[str, Any], source: Source
) -> Arguments:
    if function.is_reflected:
        args = args[::-1]
    is_commutative = function.name in ("add", "mul") and len(args) == 2
    if is_commutative and not kwargs and not isinstance(args[0], Tensor):
        args = args[::-1]
    if kwargs:
        kwargs = {_PARAMETER_NAMES.get(k, k): v for k, v in kwargs.items() if k not in _STORAGE}
    inputs, constants = arguments(function.signatures, args, kwargs, source, _STORAGE)
    return (tuple(sorted(inputs)) if is_commutative and not constants else inputs), constants


def arguments(
    signatures: list[list[Parameter]],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    source: Source,
    ignored: frozenset[str] = frozenset(),
) -> Arguments:
    """A tensor goes by its place, unless another argument or a gap comes before it."""
    if not kwargs and all(isinstance(value, Tensor) for value in args):
        return tuple(map(source, args)), ()
    inputs: list[str] = []
    constants = []
    for place, (name, default, *_), value in bound(signatures, args, kwargs):
        if name in ignored or (type(value) is torch.dtype and value.is_floating_point):
            continue
        speller = Speller(source)
        text = speller.text(value)
        if speller.has_tensors:
            inputs.append(text if place == len(inputs) or not name else f"{name}={text}")
        elif not _is_default(value, text, default):
            constants.append(f"{name}={text}" if name and name not in _OBVIOUS else text)
    return tuple(inputs), tuple(constants)


def bound(
    signatures: list[list[Parameter]], args: Sequence[Any], kwargs: dict[str, Any]
) -> Iterator[tuple[int, Parameter, Any]]:
    """The arguments in the order of the first signature that takes them, each with its place."""
    for parameters in signatures:
        if (given := _fit(parameters, args, kwargs)) is not None:
            for place, parameter in enumerate(parameters):
                if parameter.name in given:
                    yield place, parameter, given.pop(parameter.name)
            args, kwargs = (), given
            break
    for place, value in enumerate(args):
        yield place, Parameter(""), value
    for name in sorted(kwargs):
        yield -1, Parameter(name, None), kwargs[name]


def _fit(
    parameters: list[Parameter], args: Sequence[Any], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    positional = [p for p in parameters if not p.is_keyword_only]
    if len(args) > (count := len(positional)):
        if not count or positional[-1].kind != "List[int]":
            return None
        args = (*args[: count - 1], args[count - 1 :])  # as in ``x.view(2, 3)``
    given = {p.name: value for p, value in zip(positional, args, strict=False)} | kwargs
    is_schema = bool(parameters and parameters[0].kind)
    if is_schema and not kwargs.keys() <= {p.name for p in parameters}:
        return None
    for name, default, kind, _ in parameters if is_schema else ():
        if not (_is_of(kind, given[name]) if name in given else _may_lack(default, kind)):
            return None
    return given


def _may_lack(default: Any, kind: str) -> bool:
    return default is not REQUIRED or kind.startswith("Optional")


def _is_of(kind: str, value: Any) -> bool:
    if value is None:
        return kind.startswith("Optional")
    if isinstance(value, Tensor):
        return "Tensor" in kind
    return ("str" in kind) == isinstance(value, str) and ("bool" in kind) == isinstance(value, bool)


def _is_default(value: Any, text: str, default: Any) -> bool:
    if default is REQUIRED:
        return False
    if type(default) is list and len(set(default)) == 1:  # as a stride of [1, 1], which 1 means too
        return default[0] == value or (type(value) in (tuple, list) and list(value) == default)
    return text == Speller(lambda _: "").text(default)


class Speller:
    """Writes down one argument."""

    def __init__(self, source: Source) -> None:
        self._source, self.has_tensors = source, False

    def text(self, value: Any, depth: int = 0) -> str:
        kind = type(value)
        if kind is int or kind is bool or value is None:
            return str(value)
        if isinstance(value, Tensor):
            self.has_tensors = True
            return self._source(value)
        if isinstance(value, Enum):
            return value.name
        if isinstance(value, str):
            return repr(value)
        if isinstance(value, Real):
            return _LIMITS.get(number := float(value)) or f"{number:.12g}"
        if kind is slice:
            start, stop, step = value.start or None, value.stop, value.step
            ends = (start, stop) if step in (None, 1) else (start, stop, step)
            return ":".join(["" if end is None else self.text(end) for end in ends])
        if kind is torch.dtype:
            return "float" if value.is_floating_point else str(value).removeprefix("torch.")
        if value is ...:
            return "..."
        if depth < 4 and isinstance(value, (tuple, list)):
            return self._items(value, depth + 1)
        if depth < 4 and (entries := contents(value)) is not None:
            return self._entries(entries, depth + 1)
        return kind.__name__

    def _items(self, items: Sequence[Any], depth: int) -> str:
        texts = [self.text(item, depth) for item in items]
        if self.has_tensors and all(isinstance(item, Tensor) for item in items):
            runs = ((text, len(list(run))) for text, run in groupby(texts))  # as a loop leaves
            texts = [text if count == 1 else f"{text} × {count}" for text, count in runs]
        if len(texts) > _MOST_ITEMS:
            texts[_MOST_ITEMS - 1 : -1] = ["…"]
        return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"

    def _entries(self, entries: Any, depth: int) -> str:
        """A batch carries entries along that are no business of this call."""
        self.has_tensors, texts = True, []
        for key, value in entries:
            name, text = key_text(key), self.text(value, depth)
            is_carried = text.startswith("input") and text.endswith((f"[{name}]", f".{name}]"))
            if not (is_carried or text in ("tensor", "None", "{}")):
                texts.append(f"{name}: {text}")
        return f"{{{', '.join(sorted(texts))}}}"
