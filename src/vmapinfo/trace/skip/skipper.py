"""Decides, operator by operator, between computing a result and making up a placeholder for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo.compat.containers import tensors_in
from vmapinfo.compat.dispatch import without_dispatch
from vmapinfo.compat.operators import Operator
from vmapinfo.compat.tensors import storage_id
from vmapinfo.trace.macs import formula_for
from vmapinfo.trace.skip.placeholder import CannotSkip, Placeholder, placeholder
from vmapinfo.trace.skip.shapes import predict
from vmapinfo.trace.skip.specs import Spec
from vmapinfo.trace.skip.stale import StaleStorages

# Below this many elements, computing costs about as much as skipping, and keeps the values.
LARGE = 2**14
# Integers and masks often steer the forward, and constants may be cached beyond the run, where a
# placeholder would break the model. Both are computed up to this size.
HUGE = 2**24

_CHEAP_MACS = 2**18
_INDEX_DTYPES = (torch.int64, torch.int32)
_FACTORIES = frozenset(
    "empty empty_strided zeros ones full rand randn new_empty new_zeros new_ones new_full".split()
)
# Whether these succeed depends on the values that they get.
_CHECK_VALUES = frozenset(
    "multinomial poisson normal bernoulli binary_cross_entropy nll_loss_forward".split()
)


def _is_worth_skipping(size: int, dtype: torch.dtype) -> bool:
    return size > (LARGE if dtype.is_floating_point else HUGE)


class Skipper:
    """``unchecked`` lists the checks on values that were taken to pass."""

    def __init__(self) -> None:
        self.largest_bytes = 0
        self.unchecked: list[str] = []
        self.stale = StaleStorages()
        self._variables: set[int] = set()  # storages that depend on an input or a param

    def make(self, spec: Spec) -> Tensor:
        self.largest_bytes = max(self.largest_bytes, prod(spec.shape) * spec.dtype.itemsize)
        return placeholder(spec)

    def add_variables(self, tensors: Iterable[Tensor]) -> None:
        self._variables.update(map(storage_id, tensors))

    def computed(self, operator: Operator, storages: list[int], out: Any) -> None:
        results = map(storage_id, tensors_in([out]))
        if self._is_constant(operator, storages):
            self._variables.difference_update(results)  # ids are reused
        else:
            self._variables.update(results)

    def _is_constant(self, operator: Operator, storages: list[int]) -> bool:
        return operator.name in _FACTORIES or self._variables.isdisjoint(storages)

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
        if operator.is_view:  # of a placeholder; it neither writes nor checks values
            return self._build(
                predict(op, operator, args, kwargs, tensors) or _fail(operator, tensors)
            )
        if operator.rearranges:
            with without_dispatch():
                return op(*args, **kwargs) if unknown else NotImplemented
        if operator.name in _FACTORIES:
            if not initializing and prod(args[len(tensors)]) > HUGE:
                return self._build(
                    predict(op, operator, args, kwargs, tensors) or _fail(operator, tensors)
                )
            return _small_like(operator, args, kwargs) if unknown else NotImplemented
        unknown = unknown or self.stale.holds_any(storages)
        if not unknown and not _may_be_large(operator, args, tensors):
            return NotImplemented
        if operator.name == "_is_all_true" and unknown:  # a distribution validates its arguments
            self.unchecked.append(operator.label)
            return torch.ones((), dtype=torch.bool)
        targets = operator.written(args, kwargs) if operator.writes else ()
        real_targets = [target for target in targets if type(target) is not Placeholder]
        result = predict(op, operator, args, kwargs, tensors)
        # Kernels read some integer tensors, such as lengths, in ways that cannot be watched.
        if result is None or any(target.dtype in _INDEX_DTYPES for target in real_targets):
            return _fail(operator, tensors) if unknown else NotImplemented
        is_constant = not initializing and self._is_constant(operator, storages)
        if not unknown and not _pays_off(tensors, result, is_constant):
            return NotImplemented
        self._check_values(operator, args, tensors)
        for target in real_targets:
            self.stale.add(target)
        return targets[0] if targets and type(result) is Spec else self._build(result)

    def _build(self, result: Any) -> Any:
        if type(result) is Spec:
            return self.make(result)
        if isinstance(result, (list, tuple)):
            return type(result)(map(self._build, result))
        return result

    def _check_values(self, operator: Operator, args: Sequence[Any], tensors: list[Tensor]) -> None:
        """A skipped look-up must still fail on an index that is out of range."""
        if operator.name in _CHECK_VALUES:
            self.unchecked.append(operator.label)
        for index, lowest, size in _lookups(operator.name, args):
            if index.dtype not in _INDEX_DTYPES:
                _fail(operator, tensors)
            if type(index) is Placeholder:
                self.unchecked.append(operator.label)
            elif index.numel() and not index.is_meta:
                distinct = index[tuple(slice(None if step else 1) for step in index.stride())]
                if distinct.min() < lowest or distinct.max() >= size:
                    _fail(operator, tensors)


def _fail(operator: Operator, tensors: list[Tensor]) -> Any:
    if operator.name == "_local_scalar_dense":
        raise CannotSkip("the forward reads a tensor's values")
    given = ", ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors[:4])
    raise CannotSkip(f"{operator.label} needs real values, or does not take {given}")


def _small_like(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    """``placeholder.new_zeros(size)`` needs only the placeholder's dtype and device."""
    real = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
    made: Tensor = getattr(torch.ops.aten, operator.name)(real, *args[1:], **kwargs)
    return made


def _may_be_large(operator: Operator, args: Sequence[Any], tensors: list[Tensor]) -> bool:
    if not tensors or operator.is_higher_order:
        return False
    if operator.name in ("mm", "bmm", "addmm"):  # a few rows through a mid-sized layer are cheap
        left, right = tensors[-2:]
        if right.dim() > 1 and left.numel() * right.shape[-1] <= _CHEAP_MACS:
            return False
    sizes = sorted([tensor.numel() for tensor in tensors])
    if sizes[-1] > LARGE:
        return True
    if operator.name == "repeat":
        return bool(sizes[0] * prod(args[1]) > LARGE)
    # Two small tensors can still make a large product.
    expands = formula_for(operator) or any(tensor.shape != tensors[0].shape for tensor in tensors)
    return bool(expands) and len(sizes) > 1 and sizes[-1] * sizes[-2] > HUGE // 4


def _pays_off(tensors: list[Tensor], result: Any, is_constant: bool) -> bool:
    specs = [result] if type(result) is Spec else [spec for spec in result if type(spec) is Spec]
    sizes = [(prod(spec.shape), spec.dtype) for spec in specs]
    if is_constant or all(spec.dtype in _INDEX_DTYPES for spec in specs):
        return any(size > HUGE for size, _ in sizes)
    return any(
        _is_worth_skipping(*pair) for pair in sizes + [(t.numel(), t.dtype) for t in tensors]
    )


def _lookups(name: str, args: Sequence[Any]) -> Iterator[tuple[Tensor, int, int]]:
    if name == "embedding":
        yield args[1], 0, args[0].shape[0]
    elif name in ("gather", "index_select"):
        yield args[2], 0, args[0].shape[args[1]]
    elif name == "index":
        pairs = zip(args[1], args[0].shape, strict=False)
        yield from ((index, -size, size) for index, size in pairs if index is not None)
