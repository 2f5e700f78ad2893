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
        tensor = dataless(Placeholder, *spec, nbytes)
        storage = tensor.untyped_storage()
        if (nbytes := storage.nbytes()) > self._largest_bytes:
            self.largest, self._largest_bytes = spec, nbytes
        self.set(storage, recipe, product, is_placeholder=True)
        return tensor

    def set(
        self, storage: UntypedStorage, recipe: Recipe, product: int, is_placeholder: bool
    ) -> None:
        entry = self.missing.get(storage._cdata)
        if entry is None:
            entry = self.missing[storage._cdata] = Entry(storage, self._forget_missing)
            entry.key, entry.is_placeholder = storage._cdata, is_placeholder
        entry.recipe, entry.product = recipe, product

    def source(self, tensor: Tensor, key: int) -> Source:
        entry = self.missing.get(key) or self._given.get(key) or self._give(tensor, key)
        return Source(entry.recipe, entry.product, tensor.storage_offset())  # type: ignore[arg-type]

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
        for recipe in ancestry(recipes):
            if recipe.products is not None:
                continue
            signature, made_up = recipe.signature, recipe.made_up
            if made_up and made_up.make is None:
                return "weights on the meta device have no values"
            given = (made_up.spec,) if made_up else ()
            for spec in (*signature.inputs, *signature.created) if signature else given:
                if reason := too_large(spec):
                    return reason
        return None

    def recipes_of(self, tensors: Iterable[Tensor]) -> list[Recipe]:
        entries = (self.missing.get(storage_id(tensor)) for tensor in tensors)
        return [entry.recipe for entry in entries if entry is not None]

    def values(self, tensor: Tensor) -> Tensor:
        """A real tensor with the values that this one would have. It must not be written to."""
        entry = self.missing.get(storage_id(tensor))
        if entry is None:
            return tensor
        self.compute(entry.recipe)
        source = Source(entry.recipe, entry.product, tensor.storage_offset())  # type: ignore[arg-type]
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
    if nbytes < 2**24 or nbytes * TENSORS_AT_ONCE <= device_memory(spec.device):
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
