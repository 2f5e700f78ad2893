"""Decides, operator by operator, between computing a result and making a placeholder for it.

A skipped result is computed after all, from its recipe, when an operator needs its values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.containers import map_tensors, tensors_in
from vmapinfo._compat.dispatch import without_dispatch
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.tensors import inner_tensors, on_storage, storage_id
from vmapinfo._trace.macs import formula_for
from vmapinfo._trace.placeholder import Given, Placeholder, Spec
from vmapinfo._trace.skip.bounds import Bounds
from vmapinfo._trace.skip.operators import (
    CHECKING,
    FACTORIES,
    INDEX_DTYPES,
    LOOKUPS,
    Demand,
    base_name,
    demands,
    has_static_shapes,
    is_skippable,
    selects_by_mask,
)
from vmapinfo._trace.skip.recipes import MadeUp, Recipe, Signature, Source
from vmapinfo._trace.skip.recurrent import lacks_reserve
from vmapinfo._trace.skip.replay import Replay
from vmapinfo._trace.skip.signatures import on_meta, predict
from vmapinfo._trace.skip.verifier import Verifier
from vmapinfo._trace.storages import Origin, Storage, Storages

# Below this many elements, computing costs about as much as skipping.
LARGE = 2**14
_CHEAP_MACS = 2**18
_LARGE_PRODUCT = 2**22
_ASSERTIONS = frozenset({"_is_all_true", "_assert_async", "_linalg_check_errors"})
_FEW_ARGUMENTS = 4  # more are an optimizer's lists, which do not overlap

Compute = Callable[[Operator, Sequence[Any], dict[str, Any]], Any]


class Skipper:
    """Skips the large operators of one run. ``given`` are always the storages of ``tensors``."""

    def __init__(self, storages: Storages, borrowed: Collection[int]) -> None:
        self.replay = Replay(storages)
        self.verifier = Verifier(self.replay)
        self.unmeasured: list[str] = []  # skipped operators that keep a reserve of unknown size
        self._storages, self._lacking = storages, self.replay.lacking.keys()
        self._borrowed = borrowed  # the user's storages, which the guard copies before a write
        self._guesses_scalars = False

    def made_up(
        self, spec: Spec, make: Callable[[], Tensor] | None = None, bounds: Bounds | None = None
    ) -> Tensor:
        """A placeholder that ``make`` can fill. Without ``make``, it never has values."""
        return self.replay.placeholder(spec, Recipe(made_up=MadeUp(spec, make, bounds)))

    @property
    def has_skipped(self) -> bool:
        return self.replay.has_skipped

    def lacks_data(self, storage: Storage) -> bool:
        return storage in self._lacking

    @contextmanager
    def guessing_scalars(self) -> Iterator[None]:
        """For code that no scalar can steer: each skipped one reads as 1."""
        self._guesses_scalars = True
        try:
            yield
        finally:
            self._guesses_scalars = False

    def plan(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        given: list[Storage],
        needs_memory: bool,
    ) -> Signature | None:
        """The call's signature if it is to be skipped. A lazy layer ``needs_memory`` to fill."""
        lacks_data = not self._lacking.isdisjoint(given)
        if not ((lacks_data or _may_be_large(operator, args, tensors)) and is_skippable(operator)):
            return None
        signature = predict(operator, args, kwargs, tensors)
        if signature is None or not (lacks_data or signature.elements > LARGE):
            return None
        if signature.is_plain:
            return signature
        if (name := base_name(operator)) in FACTORIES:
            may_skip = not needs_memory and prod(signature.created[0].shape) > LARGE
        else:
            may_skip = self._may_skip_writes(signature, tensors, given)
            may_skip = may_skip and (name not in CHECKING or self._passes(operator, args, kwargs))
        return signature if may_skip else None

    def _may_skip_writes(
        self, signature: Signature, tensors: list[Tensor], given: list[Storage]
    ) -> bool:
        for at in signature.written:
            target, storage = tensors[at], given[at]
            if type(target) is not Placeholder and storage not in self._lacking:
                if storage.origin is Origin.MADE and not target.untyped_storage().resizable():
                    return False  # NumPy shares its memory
                if target.dtype in INDEX_DTYPES and self.verifier.can_compute(tensors):
                    return False  # some kernels read lengths behind our back
            is_given_twice = len(given) <= _FEW_ARGUMENTS and given.count(storage) > 1
            if (is_given_twice or 0 in signature.inputs[at].strides) and _overlaps(target, tensors):
                return False
        return True

    def _passes(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Whether the values would pass the checks of an operator's kernel."""
        if selects_by_mask(name := base_name(operator), args):
            return name != "index" and args[2].numel() == 1  # x[mask] = 0
        asked = list(demands(operator, args, kwargs))
        if name in LOOKUPS and any(demand.tensor.dtype not in INDEX_DTYPES for demand in asked):
            return False
        return all(self.verifier.meets(demand, operator.label) for demand in asked)

    def skip(self, signature: Signature, tensors: list[Tensor], given: list[Storage]) -> Any:
        """The call's result, with a placeholder for each new tensor."""
        replay, result, written = self.replay, signature.result, signature.written
        if signature.ignores_values:
            sources = [Source(_blank(spec), 0, 0) for spec in signature.inputs]
        else:
            sources = replay.read(tensors, given)
        recipe = Recipe(signature, sources)
        for product, at in enumerate(written):
            replay.set_recipe(given[at], recipe, product)
        if type(result) is Spec:
            return replay.placeholder(result, recipe, len(written), signature.nbytes)
        if type(result) is Given:
            return tensors[result.at]
        if lacks_reserve(signature.operator, signature.args):
            self.unmeasured.append(signature.operator.label)
        return self._filled_in(result, tensors, recipe, count(len(written)))

    def _filled_in(
        self, result: Any, tensors: list[Tensor], recipe: Recipe, products: Iterator[int]
    ) -> Any:
        kind = type(result)
        if kind is Spec:
            return self.replay.placeholder(result, recipe, next(products))
        if kind is list or kind is tuple:
            return kind([self._filled_in(part, tensors, recipe, products) for part in result])
        return tensors[result.at] if kind is Given else result

    def compute(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        given: list[Storage],
        compute: Compute,
    ) -> Any:
        """The result of a call that is not to be skipped."""
        if Placeholder in map(type, tensors) or not self._lacking.isdisjoint(given):
            return self._run_on_values(operator, args, kwargs, tensors, given, compute)
        if operator.writes:
            self.before_real_writes(operator.written(args, kwargs))
        return compute(operator, args, kwargs)

    def _run_on_values(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        given: list[Storage],
        compute: Compute,
    ) -> Any:
        """An operator that cannot be skipped, some of whose arguments were."""
        name, label = operator.name, operator.label
        if operator.rearranges or name in ("set_", "is_same_size", "is_pinned"):  # reads no data
            with without_dispatch():
                return compute(operator, args, kwargs)
        if name in FACTORIES:  # a small one, which takes only its dtype and device from a tensor
            like = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            return compute(operator, (like, *args[1:]), kwargs)
        if name == "_is_all_true" and self.verifier.meets(Demand(args[0], 1, 1), label):
            return torch.ones((), dtype=torch.bool, device=args[0].device)
        if name == "_local_scalar_dense":
            if self._guesses_scalars:
                return torch.ones((), dtype=args[0].dtype).item()
            if (flag := self.verifier.proved_flag(args[0])) is not None:
                return flag
            label = "reading a value"
        if not self.verifier.can_compute(tensors):
            is_static = has_static_shapes(operator) and not is_skippable(operator)
            signature = predict(operator, args, kwargs, tensors) if is_static else None
            if signature or name in _ASSERTIONS:  # torch's word for its shapes is all there is
                self.verifier.take_on_trust(label)
                return signature and self.skip(signature, tensors, given)
            if is_skippable(operator) and base_name(operator) not in CHECKING:
                with suppress(NotImplementedError):  # any other error is the input's fault
                    compute(operator, *map_tensors(on_meta, (args, kwargs)))
        targets = operator.written(args, kwargs) if operator.writes else []
        self.before_real_writes(targets)
        real = {id(tensor): self.verifier.values(tensor, label) for tensor in tensors}
        renewed = self._writable_values(targets, tensors, real, name)
        for tensor in tensors:  # some kernels fill in what their backward reads only if so
            if tensor.requires_grad and real[id(tensor)] is not tensor:
                real[id(tensor)].requires_grad_()
        out = compute(operator, *map_tensors(lambda tensor: real[id(tensor)], (args, kwargs)))
        if any(real[id(target)].shape != target.shape for target in renewed):
            self.verifier.give_up(f"{label} resizes a skipped result")
        originals = {id(real[id(target)]): target for target in renewed}
        out = map_tensors(lambda result: originals.get(id(result), result), out)
        stand_ins = {storage_id(real[id(t)]) for t in tensors if real[id(t)] is not t}
        results = [
            part for result in tensors_in([out]) for part in inner_tensors(result) or [result]
        ]
        if not stand_ins.isdisjoint(map(storage_id, results)):
            self.verifier.give_up(f"the result of {label} shares the memory of a skipped one")
        return out

    def _writable_values(
        self, targets: list[Tensor], tensors: list[Tensor], real: dict[int, Tensor], name: str
    ) -> list[Tensor]:
        """Gives each target that lacks its data a real storage of its own, to be its contents."""
        storage_of = self._storages.of
        lacking = [target for target in targets if storage_of(target) in self._lacking]
        if lacking and name.startswith("resize"):
            self.verifier.give_up("the forward resizes a skipped result")
        copies: dict[Storage, torch.UntypedStorage] = {}
        for target in lacking:
            if (storage := storage_of(target)) not in copies:
                copies[storage] = real[id(target)].untyped_storage().clone()
                self.replay.set_recipe(storage, Recipe(products=[copies[storage]]), 0)
        for tensor in tensors:
            if (storage := storage_of(tensor)) in copies:
                real[id(tensor)] = on_storage(tensor, copies[storage])
        return lacking

    def before_real_writes(self, targets: list[Tensor]) -> None:
        for target in targets:
            is_copied_first = storage_id(target) in self._borrowed
            self.replay.before_real_write(self._storages.of(target), is_copied_first)


def _blank(spec: Spec) -> Recipe:
    make = partial(torch.empty_strided, *spec[:2], dtype=spec.dtype, device=spec.device)
    return Recipe(made_up=MadeUp(spec, make, None))


def _overlaps(target: Tensor, tensors: list[Tensor]) -> bool:
    """Kernels refuse to write to a tensor that overlaps itself, or partly overlaps an input."""
    if 0 in target.stride() and any(
        size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True)
    ):
        return True
    if len(tensors) > _FEW_ARGUMENTS:
        return False
    key, start = storage_id(target), target.storage_offset()
    return any(
        other is not target
        and storage_id(other) == key
        and target.is_contiguous()
        and other.is_contiguous()
        and -other.numel() < other.storage_offset() - start < target.numel()
        and (other.storage_offset(), other.numel()) != (start, target.numel())
        for other in tensors
    )


def _may_be_large(operator: Operator, args: Sequence[Any], tensors: list[Tensor]) -> bool:
    """A quick test that spares small operators a prediction."""
    name = operator.name
    if name in FACTORIES:
        return bool(prod(args[len(tensors)]) > LARGE)
    if not tensors:
        return any(type(value) in (int, float) and abs(value) > LARGE for value in args)
    if name in ("mm", "bmm", "addmm"):  # a few rows through a mid-sized layer are cheap
        left, right = tensors[-2:]
        if right.dim() > 1 and left.numel() * right.shape[-1] <= _CHEAP_MACS:
            return False
    sizes = sorted([tensor.numel() for tensor in tensors])
    if sizes[-1] > LARGE:
        return True
    if name in ("repeat", "select_backward", "slice_backward"):
        return bool((sizes[0] if name == "repeat" else 1) * prod(args[1]) > LARGE)
    # Two small tensors can still make a large product.
    return (
        len(sizes) > 1
        and sizes[-1] * sizes[-2] > _LARGE_PRODUCT
        and bool(formula_for(operator) or any(t.shape != tensors[0].shape for t in tensors))
    )
