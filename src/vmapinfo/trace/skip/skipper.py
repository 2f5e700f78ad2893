"""Decides, operator by operator, between computing a result and making a placeholder for it.

A skipped result is computed after all, from its recipe, when an operator needs its values.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo.compat.containers import map_tensors, tensors_in
from vmapinfo.compat.dispatch import without_dispatch
from vmapinfo.compat.operators import Operator
from vmapinfo.compat.tensors import inner_tensors, on_storage, storage_id
from vmapinfo.trace.macs import formula_for
from vmapinfo.trace.skip.bounds import Bounds
from vmapinfo.trace.skip.checks import CHECKING, INDEX_DTYPES, Demand, demands, selects_by_mask
from vmapinfo.trace.skip.contents import Contents
from vmapinfo.trace.skip.placeholder import Placeholder
from vmapinfo.trace.skip.recipes import MadeUp, Recipe, Signature, Source
from vmapinfo.trace.skip.shapes import predict
from vmapinfo.trace.skip.skippable import (
    FACTORIES,
    LOOKUPS,
    base_name,
    has_static_shapes,
    ignores_values,
    is_skippable,
)
from vmapinfo.trace.skip.specs import Spec
from vmapinfo.trace.skip.verifier import Verifier

# Below this many elements, computing costs about as much as skipping.
LARGE = 2**14
_CHEAP_MACS = 2**18
_LARGE_PRODUCT = 2**22
_ASSERTIONS = frozenset({"_is_all_true", "_assert_async", "_linalg_check_errors"})

Compute = Callable[[Operator, Sequence[Any], dict[str, Any]], Any]


class Skipper:
    """Skips the large operators of one run."""

    def __init__(self, allocated: Collection[int], borrowed: Collection[int]) -> None:
        self.contents = Contents(allocated)
        self.verifier = Verifier(self.contents)
        self.borrowed = borrowed  # the user's storages, which the guard copies before a write
        self._has_skipped_a_write = False
        self.initializing = False  # a lazy layer needs real memory, but no values in it
        self.guesses_scalars = False  # set while the scalars that are read cannot steer

    def made_up(
        self, spec: Spec, make: Callable[[], Tensor] | None = None, bounds: Bounds | None = None
    ) -> Tensor:
        """A placeholder that ``make`` can fill. Without ``make``, it never has values."""
        recipe = Recipe()
        recipe.made_up = MadeUp(spec, make, bounds)
        return self.contents.make(spec, recipe)

    @property
    def has_skipped(self) -> bool:
        return self._has_skipped_a_write or self.contents.largest is not None

    def run(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        keys: list[int],
        compute: Compute,
    ) -> Any:
        """The operator's result. ``keys`` are the storages of ``tensors``."""
        is_unknown = not self.contents.missing.keys().isdisjoint(keys)
        if (is_unknown or _may_be_large(operator, args, tensors)) and is_skippable(operator):
            signature = predict(operator, args, kwargs, tensors)
            if signature and (is_unknown or signature.elements > LARGE):
                if signature.is_plain or self._may_skip(signature, args, kwargs, tensors, keys):
                    return self._skip(signature, tensors, keys)
        if is_unknown or Placeholder in map(type, tensors):
            return self._run_on_values(operator, args, kwargs, tensors, keys, compute)
        if operator.writes:
            self._before_real_writes(operator.written(args, kwargs))
        return compute(operator, args, kwargs)

    def _may_skip(
        self,
        signature: Signature,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        keys: list[int],
    ) -> bool:
        operator, name = signature.operator, base_name(signature.operator)
        if name in FACTORIES:
            return not self.initializing and prod(signature.created[0].shape) > LARGE
        for at in signature.written:
            target = tensors[at]
            if type(target) is not Placeholder and keys[at] not in self.contents.missing:
                # NumPy may share its memory, and some kernels read lengths behind our back.
                is_shared = keys[at] in self.contents.allocated
                is_shared = is_shared and not target.untyped_storage().resizable()
                if is_shared or (
                    target.dtype in INDEX_DTYPES and self.verifier.can_compute(tensors)
                ):
                    return False
            may_overlap = 0 in signature.inputs[at].strides or keys.count(keys[at]) > 1
            if may_overlap and _overlaps(target, tensors):
                return False
        if name in CHECKING:
            if selects_by_mask(name, args):
                return name != "index" and args[2].numel() == 1  # x[mask] = 0
            asked = list(demands(operator, args, kwargs))
            if name in LOOKUPS and any(d.tensor.dtype not in INDEX_DTYPES for d in asked):
                return False
            return all(self.verifier.meets(demand, operator.label) for demand in asked)
        return True

    def _skip(self, signature: Signature, tensors: list[Tensor], keys: list[int]) -> Any:
        contents = self.contents
        if ignores_values(signature.operator):
            sources = [Source(_blank(spec), 0, 0) for spec in signature.inputs]
        else:
            sources = contents.read(tensors, keys)
        recipe = Recipe(signature, sources)
        for product, at in enumerate(signature.written):
            contents.rewrite(tensors[at].untyped_storage(), recipe, product)
            self._has_skipped_a_write = True
        result = signature.result
        if type(result) is Spec:
            return contents.make(result, recipe, len(signature.written), signature.nbytes)
        if type(result) is int:
            return tensors[result]
        if result is None:
            return None
        if signature.written and not signature.created:
            return tuple(tensors[at] for at in result)
        products = iter(range(len(signature.written), len(signature.written) + len(result)))
        return type(result)(
            contents.make(part, recipe, next(products)) if type(part) is Spec else part
            for part in result
        )

    def _run_on_values(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        keys: list[int],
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
            if self.guesses_scalars:
                return torch.ones((), dtype=args[0].dtype).item()
            if (verdict := self.verifier.verdict(args[0])) is not None:
                return verdict
            label = "reading a value"
        if not self.verifier.can_compute(tensors):
            is_static = has_static_shapes(operator) and not is_skippable(operator)
            signature = predict(operator, args, kwargs, tensors) if is_static else None
            if signature or name in _ASSERTIONS:  # torch's word for its shapes is all there is
                self.verifier.unchecked.append(label)
                return signature and self._skip(signature, tensors, keys)
        targets = operator.written(args, kwargs) if operator.writes else []
        self._before_real_writes(targets)
        real = {id(tensor): self.verifier.values(tensor, label) for tensor in tensors}
        renewed = self._writable_values(targets, tensors, real, name)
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
        lacking = [target for target in targets if storage_id(target) in self.contents.missing]
        if lacking and name.startswith("resize"):
            self.verifier.give_up("the forward resizes a skipped result")
        copies: dict[int, torch.UntypedStorage] = {}
        for target in lacking:
            if (key := storage_id(target)) not in copies:
                copies[key] = real[id(target)].untyped_storage().clone()
                recipe = Recipe(products=[copies[key]])
                self.contents.rewrite(target.untyped_storage(), recipe, 0)
        for tensor in tensors:
            if (key := storage_id(tensor)) in copies:
                real[id(tensor)] = on_storage(tensor, copies[key])
        return lacking

    def _before_real_writes(self, targets: list[Tensor]) -> None:
        for key in map(storage_id, targets):
            self.contents.before_real_write(key, key in self.borrowed)


def _blank(spec: Spec) -> Recipe:
    recipe = Recipe()
    make = partial(torch.empty_strided, *spec[:2], dtype=spec.dtype, device=spec.device)
    recipe.made_up = MadeUp(spec, make, None)
    return recipe


def _overlaps(target: Tensor, tensors: list[Tensor]) -> bool:
    """Kernels refuse to write to a tensor that overlaps itself, or partly overlaps an input."""
    if 0 in target.stride() and any(
        size > 1 and not stride for size, stride in zip(target.shape, target.stride(), strict=True)
    ):
        return True
    if len(tensors) > 4:  # an optimizer's lists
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
