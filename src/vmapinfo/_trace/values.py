"""Finds the tensors in whatever a forward takes or returns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from types import CoroutineType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from vmapinfo._compat.containers import ATOMS, attributes_of, contents
from vmapinfo._compat.tensordicts import is_lazy_stack, is_tensor_collection, tensordict_items
from vmapinfo._compat.tensors import is_lazy
from vmapinfo._resolve.describe import key_text
from vmapinfo._summary.layer import Shape, join_path
from vmapinfo._trace.placeholder import Placeholder

Named = list[tuple[str, Tensor]]

_MAX_NESTING = 16
_MAX_YIELDS = 1000
_PLAIN = (Tensor, Placeholder)
Distribution = torch.distributions.Distribution


def run_to_the_end(output: Any) -> tuple[Any, bool]:
    """What a model's call has returned, and whether all of its work is done by now."""
    if isinstance(output, Iterator):  # a generator works only as it is asked to
        output = list(islice(output, _MAX_YIELDS + 1))
        return output, len(output) <= _MAX_YIELDS
    if isinstance(output, CoroutineType):  # none of which has run
        output.close()
        return output, False
    return output, True


def survey(value: Any, keys: Sequence[Any] = ()) -> tuple[tuple[Shape, ...], Named]:
    """The shapes in a value, and its tensors by name. ``keys`` picks entries of a TensorDict."""
    only = value[0] if type(value) is tuple and len(value) == 1 else value
    if type(only) in _PLAIN and not only.is_nested:  # nearly every call
        return (tuple(only.shape),), [("", only)]
    shapes: list[Shape] = []
    tensors: Named = []
    _visit(value, "", keys, shapes, tensors, ())
    return tuple(shapes), tensors


def _visit(
    value: Any,
    name: str,
    keys: Sequence[Any],
    shapes: list[Shape],
    tensors: Named,
    above: tuple[int, ...],
) -> None:
    if isinstance(value, Tensor):
        if not is_lazy(value):
            shapes.append(shape_of(value))
            tensors.append((name, value))
        return
    if type(value) in ATOMS or id(value) in above or len(above) > _MAX_NESTING:
        return
    if isinstance(value, Distribution):
        with suppress(AttributeError):  # a subclass that skipped Distribution.__init__
            shapes.append((*value.batch_shape, *value.event_shape))
        shapes = []  # its parameters carry the data flow, but it is one output
    for key, part in _parts(value, keys):
        inner_keys = keys if isinstance(value, (tuple, list)) else ()
        _visit(
            part,
            join_path(name, key) if key else name,
            inner_keys,
            shapes,
            tensors,
            (*above, id(value)),
        )


def _parts(value: Any, keys: Sequence[Any]) -> Iterable[tuple[str, Any]]:
    if isinstance(value, PackedSequence):
        return [("", value.data)]
    if keys and is_tensor_collection(value):
        return [(key_text(key), _entry(value, key)) for key in keys]
    if isinstance(value, Distribution):
        return [("", part) for part in vars(value).values()]
    if (parts := contents(value)) is not None:
        return [("" if isinstance(value, Sequence) else key_text(key), part) for key, part in parts]
    if isinstance(value, torch.nn.Module) or callable(value):
        return ()
    return [(name, part) for name, part in attributes_of(value).items() if name[:1] != "_"]


def _entry(td: Any, key: Any) -> Any:
    for step in key if isinstance(key, tuple) else (key,):
        if is_lazy_stack(td):
            return [_entry(part, key) for part in td.tensordicts]
        if not is_tensor_collection(td):
            return None
        td, key = dict(tensordict_items(td)).get(step), key[1:]
    return td


def shape_of(tensor: Tensor) -> Shape:
    """A nested tensor's ragged dimension reads -1."""
    if not tensor.is_nested:
        return tuple(tensor.shape)
    sizes = []
    for dim in range(tensor.dim()):
        size: Any = None
        with suppress(RuntimeError):
            size = tensor.size(dim)
        sizes.append(size if type(size) is int else -1)
    return tuple(sizes)
