"""Decides, operator by operator, between computing a result and making up a placeholder for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo import internals
from vmapinfo.trace.operators import BATCH_NORMS, Operator
from vmapinfo.trace.placeholder import CannotSkip, Placeholder, Spec, placeholder
from vmapinfo.trace.shapes import predict

# Below this many elements, computing costs about as much as skipping, and keeps the values.
LARGE = 2**14
# Masks and integers often steer the forward, so they are computed up to this size.
HUGE = 2**22
INDEX_DTYPES = (torch.int64, torch.int32)
_FACTORIES = frozenset(
    "empty empty_strided zeros ones full rand randn new_empty new_zeros new_ones new_full".split()
)


_PREDICTIONS: dict[Any, Any] = {}
_MAX_PREDICTIONS = 10_000


def is_worth_skipping(size: int, dtype: torch.dtype) -> bool:
    return size > (LARGE if dtype.is_floating_point else HUGE) and dtype not in INDEX_DTYPES


class Skipper:
    def __init__(self) -> None:
        self.largest_bytes = 0
        self._defaults = (torch.get_default_dtype(), torch.get_default_device())
        if len(_PREDICTIONS) > _MAX_PREDICTIONS:
            _PREDICTIONS.clear()
        self._stale: dict[int, Tensor] = {}  # real storages whose update was skipped

    def make(self, spec: Spec) -> Tensor:
        self.largest_bytes = max(self.largest_bytes, prod(spec.shape) * spec.dtype.itemsize)
        return placeholder(spec)

    def skip(
        self,
        op: Any,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        storages: list[int],
        initializing: bool,
    ) -> Any:
        """The operator's result, or NotImplemented if it is to be computed.

        ``storages`` belong to the real ones among ``tensors``. A lazy layer that is
        ``initializing`` needs real memory, but no values in it.
        """
        unknown = len(storages) < len(tensors)
        if operator.rearranges:
            with internals.without_dispatch():
                return op(*args, **kwargs) if unknown else NotImplemented
        unknown = unknown or (bool(self._stale) and any(key in self._stale for key in storages))
        if not unknown and not _may_be_large(operator, args, tensors, initializing):
            return NotImplemented
        targets = operator.written(args, kwargs) if operator.writes else ()
        real_targets = [target for target in targets if type(target) is not Placeholder]
        if real_targets and not (initializing or operator.name in BATCH_NORMS):
            return _give_up(unknown, operator, tensors)
        result = self._predict(op, operator, args, kwargs, tensors)
        if result is None or not _indices_fit(operator, args, self._stale):
            return _give_up(unknown, operator, tensors)
        if not unknown and not _pays_off(tensors, result):
            return NotImplemented
        for target in real_targets:
            self._stale[internals.storage_id(target)] = target
        return args[0] if targets and targets[0] is args[0] else self._build(result)

    def _predict(
        self,
        op: Any,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> Any:
        if not all(type(t) is Placeholder or internals.is_dense(t) for t in tensors):
            return None
        try:
            key = (
                id(op),
                _signature(args),
                _signature(kwargs.items()) if kwargs else (),
                self._defaults,
            )
            if key not in _PREDICTIONS:
                _PREDICTIONS[key] = predict(op, operator, args, kwargs)
            return _PREDICTIONS[key]
        except Exception:  # whatever is wrong, the real kernel says it best
            return None

    def _build(self, result: Any) -> Any:
        if type(result) is Spec:
            return self.make(result)
        return (
            type(result)(map(self._build, result)) if isinstance(result, (list, tuple)) else result
        )


def _give_up(unknown: bool, operator: Operator, tensors: list[Tensor]) -> Any:
    if not unknown:
        return NotImplemented
    given = ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors[:4])
    if operator.name == "_local_scalar_dense":
        raise CannotSkip("the forward reads a tensor's values")
    raise CannotSkip(f"{operator.label} needs real values, or does not take {given}")


def _signature(values: Any) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            parts.append(tuple(value) if value and type(value[0]) is int else _signature(value))
        elif kind in internals.ATOMS:
            parts.append((kind, value))  # 1, 1.0 and True are equal, but lead to other dtypes
        else:
            parts.append((value.shape, value.stride(), value.dtype, value.device))
    return tuple(parts)


def _may_be_large(
    operator: Operator, args: Sequence[Any], tensors: list[Tensor], initializing: bool
) -> bool:
    if operator.name in _FACTORIES:
        shape = args[len(tensors)]
        return not initializing and prod(shape) > LARGE
    if not tensors or operator.is_higher_order:
        return False
    sizes = sorted([tensor.numel() for tensor in tensors])
    if sizes[-1] > LARGE:
        return True
    if operator.name == "repeat":
        return bool(sizes[0] * prod(args[1]) > LARGE)
    # Two small tensors can still make a large product.
    return len(sizes) > 1 and sizes[-1] * sizes[-2] > HUGE and not _same_shapes(operator, tensors)


def _same_shapes(operator: Operator, tensors: list[Tensor]) -> bool:
    return not operator.formula and all(tensor.shape == tensors[0].shape for tensor in tensors)


def _pays_off(tensors: list[Tensor], result: Any) -> bool:
    specs = [result] if type(result) is Spec else [spec for spec in result if type(spec) is Spec]
    if all(spec.dtype in INDEX_DTYPES for spec in specs):
        return False
    sizes = [(prod(spec.shape), spec.dtype) for spec in specs]
    return any(is_worth_skipping(*pair) for pair in sizes + [(t.numel(), t.dtype) for t in tensors])


def _indices_fit(operator: Operator, args: Sequence[Any], stale: dict[int, Tensor]) -> bool:
    """A skipped look-up must still fail on an index that is out of range."""
    for index, lowest, size in _lookups(operator.name, args):
        if type(index) is Placeholder or index.dtype not in INDEX_DTYPES:
            return False
        if internals.storage_id(index) in stale:
            return False
        if index.numel() and not index.is_meta:
            distinct = index[
                tuple(slice(None) if stride else slice(1) for stride in index.stride())
            ]
            if distinct.min() < lowest or distinct.max() >= size:
                return False
    return True


def _lookups(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    if name == "embedding":
        yield args[1], 0, args[0].shape[0]
    elif name in ("gather", "index_select"):
        yield args[2], 0, args[0].shape[args[1]]
    elif name == "index":
        pairs = zip(args[1], args[0].shape, strict=False)
        yield from ((index, -size, size) for index, size in pairs if index is not None)
