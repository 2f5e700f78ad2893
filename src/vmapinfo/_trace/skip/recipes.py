"""How to compute a skipped result after all, should the run or the user come to need it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from vmapinfo._compat.containers import map_tensors, tensors_in
from vmapinfo._compat.operators import Operator
from vmapinfo._trace.placeholder import Given, Spec

_serials = itertools.count()


@dataclass(slots=True, eq=False, repr=False)
class Signature:
    """An operator with arguments of certain shapes, and what it returns for them."""

    operator: Operator
    args: Any  # with a meta tensor in place of each tensor
    kwargs: dict[str, Any]
    inputs: tuple[Spec, ...]  # of those tensors, in order
    written: tuple[int, ...]  # the positions among them of those that it writes to
    result: Any  # with a Spec for each new tensor, and a Given for each that it was given
    created: tuple[Spec, ...]  # of the new tensors
    nbytes: int | None  # of the one new storage, where it is larger than its tensor
    macs: int | None  # None where they must be counted for each call
    with_grad: bool
    elements: int  # of its largest tensor
    is_plain: bool  # it writes to nothing, checks no values and is no factory
    ignores_values: bool  # it takes only a shape, a dtype or a device from its tensor


class MadeUp(NamedTuple):
    """A made-up input, or a meta weight. Without ``make`` it never has values."""

    spec: Spec
    make: Callable[[], Tensor] | None
    bounds: tuple[float, float] | None


class Recipe:
    """One skipped call, or one given storage. Its products are the storages that the call writes
    to, and then those that it creates."""

    __slots__ = ("made_up", "products", "readers", "serial", "signature", "sources")

    def __init__(
        self,
        signature: Signature | None = None,
        sources: Iterable[Source] = (),
        products: list[UntypedStorage] | None = None,
        made_up: MadeUp | None = None,
    ) -> None:
        self.serial = next(_serials)
        self.signature = signature
        self.sources = sources
        self.products = products
        self.readers = 0  # the recipes that read a product, and have not been computed
        self.made_up = made_up


class Source(NamedTuple):
    """Where a tensor's values come from: a recipe's product, from ``offset`` on."""

    recipe: Recipe
    product: int
    offset: int


def ancestry(recipes: Iterable[Recipe]) -> list[Recipe]:
    """These recipes and all that they are made from, oldest first."""
    found = set(recipes)
    pending = list(found)
    while pending:
        for source in pending.pop().sources:
            if source.recipe not in found:
                found.add(source.recipe)
                pending.append(source.recipe)
    return sorted(found, key=lambda recipe: recipe.serial)


def compute(recipes: list[Recipe]) -> None:
    """Computes an ancestry. It is emptied on the way, so that results are freed as in a run."""
    recipes.reverse()
    while recipes:
        recipe = recipes.pop()
        if recipe.products is None:
            recipe.products = _products(recipe)
            recipe.sources = ()


def tensor_from(source: Source, spec: Spec) -> Tensor:
    assert source.recipe.products is not None
    return _on(source.recipe.products[source.product], source.offset, spec)


def _on(storage: UntypedStorage, offset: int, spec: Spec) -> Tensor:
    empty = torch.empty(0, dtype=spec.dtype, device=spec.device)
    return empty.set_(storage, offset, spec.shape, spec.strides)


def _products(recipe: Recipe) -> list[UntypedStorage]:
    if recipe.made_up and recipe.made_up.make:
        return [_laid_out(recipe.made_up.make(), recipe.made_up.spec)]
    signature, sources = recipe.signature, list(recipe.sources)
    assert signature is not None
    for source in sources:
        source.recipe.readers -= 1
    targets = {sources[at][:2]: _writable(sources[at]) for at in signature.written}
    tensors = (
        _on(targets[source[:2]], source.offset, spec)
        if source[:2] in targets
        else tensor_from(source, spec)
        for source, spec in zip(sources, signature.inputs, strict=True)
    )
    args, kwargs = map_tensors(lambda _: next(tensors), (signature.args, signature.kwargs))
    with torch.set_grad_enabled(signature.with_grad):  # some kernels keep more for a backward
        out = signature.operator.overload(*args, **kwargs)
    if type(signature.result) is tuple:
        out = [
            part for part, its in zip(out, signature.result, strict=True) if type(its) is not Given
        ]
    results = tensors_in([out]) if signature.created else []
    written = [targets[sources[at][:2]] for at in signature.written]
    return written + [_laid_out(*pair) for pair in zip(results, signature.created, strict=True)]


def _writable(source: Source) -> UntypedStorage:
    """The storage itself if nothing else will read it, so that a loop of writes stays linear."""
    recipe = source.recipe
    assert recipe.products is not None
    storage = recipe.products[source.product]
    return storage.clone() if recipe.readers or recipe.signature is None else storage


def _laid_out(result: Tensor, spec: Spec) -> UntypedStorage:
    """Views of the placeholder were made for its strides, which the real result must follow."""
    if result.stride() != spec.strides or result.storage_offset():
        result = torch.empty_strided(
            spec.shape, spec.strides, dtype=spec.dtype, device=spec.device
        ).copy_(result)
    return result.untyped_storage()
