"""Knows which storages lack their data, and has a recipe for each."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from vmapinfo.compat.tensors import dataless, storage_id
from vmapinfo.trace.skip.placeholder import CannotSkip, Placeholder
from vmapinfo.trace.skip.recipes import Recipe, Source, ancestry, compute, tensor_from
from vmapinfo.trace.skip.specs import Spec, spec_of, storage_bytes

# Computing holds several tensors as large as its largest.
TENSORS_AT_ONCE = 6
_SURELY_FITS = 2**24
_new_tuple = tuple.__new__  # several times faster than a NamedTuple's own constructor


class Entry(weakref.ref[UntypedStorage]):
    """What a storage would hold by now. It lasts for as long as the storage does."""

    __slots__ = ("is_placeholder", "key", "product", "recipe")
    key: int
    recipe: Recipe
    product: int
    is_placeholder: bool


class Contents:
    """``missing`` has the storages of placeholders, and real ones that missed a skipped write.

    ``allocated`` has the storages that the run has made, as opposed to the model's and the inputs'.
    """

    def __init__(self, allocated: Collection[int]) -> None:
        self.allocated = allocated
        self.missing: dict[int, Entry] = {}
        self.largest: Spec | None = None
        self._largest_bytes = 0
        self._given: dict[int, Entry] = {}  # real storages that recipes read
        self._forget_missing = functools.partial(_forget, self.missing)
        self._forget_given = functools.partial(_forget, self._given)

    def make(
        self, spec: Spec, recipe: Recipe, product: int = 0, nbytes: int | None = None
    ) -> Tensor:
        if 0 in spec.shape:  # such as the statistics that a BatchNorm in eval mode does not save
            return torch.empty_strided(spec[0], spec[1], dtype=spec.dtype, device=spec.device)
        tensor = dataless(Placeholder, *spec, nbytes)
        storage = tensor.untyped_storage()
        if (nbytes := storage.nbytes()) > self._largest_bytes:
            self.largest, self._largest_bytes = spec, nbytes
        entry = Entry(storage, self._forget_missing)
        entry.key = key = storage._cdata
        entry.recipe, entry.product, entry.is_placeholder = recipe, product, True
        self.missing[key] = entry
        return tensor

    def rewrite(self, storage: UntypedStorage, recipe: Recipe, product: int) -> None:
        """A write to a storage was skipped."""
        entry = self.missing.get(storage._cdata)
        if entry is None:
            entry = self.missing[storage._cdata] = Entry(storage, self._forget_missing)
            entry.key, entry.is_placeholder = storage._cdata, False
        entry.recipe, entry.product = recipe, product

    def read(self, tensors: list[Tensor], keys: list[int]) -> list[Source]:
        """Where these tensors' values come from, for a recipe that will read them."""
        sources = []
        for tensor, key in zip(tensors, keys, strict=True):
            entry = self.missing.get(key) or self._given.get(key) or self._give(tensor, key)
            entry.recipe.readers += 1
            sources.append(
                _new_tuple(Source, (entry.recipe, entry.product, tensor.storage_offset()))
            )
        return sources

    def source(self, tensor: Tensor) -> Source:
        """For a tensor that lacks its data."""
        entry = self.missing[storage_id(tensor)]
        return Source(entry.recipe, entry.product, int(tensor.storage_offset()))

    def _give(self, tensor: Tensor, key: int) -> Entry:
        storage = tensor.untyped_storage()
        entry = Entry(storage, self._forget_given)
        # Holding on to one of the run's own storages would change what is alive, and so the peak.
        is_own = key in self.allocated
        kept = storage.clone() if is_own else storage
        entry.key, entry.recipe, entry.product = key, Recipe(products=[kept]), 0
        if storage.resizable() or not is_own:  # else NumPy shares it, and may write to it unseen
            self._given[key] = entry
        return entry

    def before_real_write(self, key: int, is_copied_first: bool) -> None:
        """Recipes must keep the values that they have read."""
        entry = self._given.pop(key, None)
        if entry is not None and key not in self.allocated and not is_copied_first:
            entry.recipe.products = [storage.clone() for storage in entry.recipe.products or ()]

    def obstacle(self, recipes: Iterable[Recipe]) -> str | None:
        """Why these recipes cannot be computed, or None if they can."""
        sizes: dict[Recipe, int] = {}
        for recipe in ancestry(recipes):
            if recipe.products is not None:
                continue
            signature, made_up = recipe.signature, recipe.made_up
            if made_up and made_up.make is None:
                return "weights on the meta device have no values"
            made = signature.created if signature else (made_up.spec,) if made_up else ()
            for spec in (*(signature.inputs if signature else ()), *made):
                if reason := too_large(spec):
                    return reason
                device = spec.device
            sizes[recipe] = sum(map(storage_bytes, made))
        if sum(sizes.values()) < _SURELY_FITS:
            return None
        # What the run still holds, as for its backward pass, stays in memory once it is computed.
        alive = {entry.recipe for entry in list(self.missing.values())}
        if 2 * (held := sum(sizes.get(recipe, 0) for recipe in alive)) > device_memory(device):
            return f"computing it would need over {held / 1e9:,.1f} GB on {device}"
        return None

    def recipes_of(self, tensors: Iterable[Tensor]) -> list[Recipe]:
        entries = (self.missing.get(storage_id(tensor)) for tensor in tensors)
        return [entry.recipe for entry in entries if entry is not None]

    def values(self, tensor: Tensor) -> Tensor:
        """A real tensor with the values that this one would have. It must not be written to."""
        if storage_id(tensor) not in self.missing:
            return tensor
        self.compute((source := self.source(tensor)).recipe)
        return tensor_from(source, spec_of(tensor))

    def compute(self, recipe: Recipe) -> None:
        try:
            compute(ancestry([recipe]))
        except (RuntimeError, IndexError, ValueError) as error:
            raise CannotSkip(f"a skipped operator fails on its values: {error}") from error


def _forget(entries: dict[int, Entry], entry: Entry) -> None:
    if entries.get(entry.key) is entry:
        del entries[entry.key]


def too_large(spec: Spec) -> str | None:
    """Says so if computing with a tensor like this would not fit into its device's memory."""
    nbytes = storage_bytes(spec)
    if nbytes < _SURELY_FITS or nbytes * TENSORS_AT_ONCE <= device_memory(spec.device):
        return None
    return f"computing it would need {nbytes / 1e9:,.1f} GB on {spec.device} for one tensor alone"


def device_memory(device: torch.device) -> int:
    """The bytes that a real run could use on a device."""
    module: Any = getattr(torch, device.type, None)
    if device.type != "cpu" and hasattr(module, "mem_get_info"):
        cached = module.memory_reserved(device) - module.memory_allocated(device)
        return int(module.mem_get_info(device)[0] + cached)
    try:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows
        return 16 * 10**9
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.is_file() else ""
    return min(physical, int(limit)) if limit.isdecimal() else physical
