"""Keeps a recipe for each storage that lacks its data, and computes the values on demand."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.tensors import become, dataless, is_implicit_zero, live_tensors
from vmapinfo._trace.placeholder import CannotSkip, Placeholder, Spec, spec_of, storage_bytes
from vmapinfo._trace.skip.recipes import Recipe, Source, ancestry, compute, tensor_from
from vmapinfo._trace.storages import Origin, Storage, Storages

_TENSORS_AT_ONCE = 6  # computing holds several tensors as large as its largest
_SURELY_FITS = 2**24


class Replay:
    """The recipes of one run: of its placeholders, and of real storages that missed a write."""

    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        # For each storage that lacks its data: its recipe, and which of the products it holds.
        self.lacking: dict[Storage, tuple[Recipe, int]] = storages.table()
        self._placeholders: set[Storage] = set()  # the others are real, and have missed a write
        self._snapshots: dict[Storage, Recipe] = storages.table()  # real values, as they were read
        self.has_skipped = False
        self._largest: Spec | None = None
        self._largest_bytes = 0

    def placeholder(
        self, spec: Spec, recipe: Recipe, product: int = 0, nbytes: int | None = None
    ) -> Tensor:
        """A tensor that stands for one of a recipe's products."""
        if 0 in spec.shape:  # such as the statistics that a BatchNorm in eval mode does not save
            return torch.empty_strided(spec[0], spec[1], dtype=spec.dtype, device=spec.device)
        tensor = dataless(Placeholder, *spec, nbytes)
        storage: Any = self._storages.of(tensor)
        if (nbytes := storage().nbytes()) > self._largest_bytes:
            self._largest, self._largest_bytes = spec, nbytes
        self._placeholders.add(storage)
        self.set_recipe(storage, recipe, product)
        return tensor

    def set_recipe(self, storage: Storage, recipe: Recipe, product: int) -> None:
        """From now on, the storage's values are that product of the recipe."""
        self.lacking[storage], self.has_skipped = (recipe, product), True

    def read(self, tensors: list[Tensor], given: list[Storage]) -> list[Source]:
        """Where these tensors' values come from, for a recipe that will read them."""
        sources = []
        for at, storage in enumerate(given):
            recipe, product = self.lacking.get(storage) or (self._snapshot(tensors[at], storage), 0)
            recipe.readers += 1
            fields = recipe, product, tensors[at].storage_offset()
            sources.append(tuple.__new__(Source, fields))  # twice as quick as Source(*fields)
        return sources

    def _snapshot(self, tensor: Tensor, storage: Storage) -> Recipe:
        if known := self._snapshots.get(storage):
            return known
        # Holding on to one of the run's own storages would change what is alive, and so the peak.
        memory, is_own = tensor.untyped_storage(), storage.origin is Origin.MADE
        if is_implicit_zero(tensor):
            zeros = torch.zeros(memory.nbytes(), dtype=torch.uint8, device=tensor.device)
            memory = zeros.untyped_storage()
        snapshot = Recipe(products=[memory.clone() if is_own else memory])
        if memory.resizable() or not is_own:  # else NumPy shares it, and may write to it unseen
            self._snapshots[storage] = snapshot
        return snapshot

    def before_real_write(self, storage: Storage, is_copied_first: bool) -> None:
        """Recipes must keep the values that they have read."""
        snapshot = self._snapshots.pop(storage, None)
        if snapshot and storage.origin is not Origin.MADE and not is_copied_first:
            snapshot.products = [memory.clone() for memory in snapshot.products or ()]

    def source(self, tensor: Tensor) -> Source | None:
        """Where a tensor's values come from; None if it has them."""
        found = self.lacking.get(self._storages.of(tensor))
        return None if found is None else Source(*found, int(tensor.storage_offset()))

    def values(self, tensor: Tensor) -> Tensor:
        """A real tensor with the values that this one would have. It must not be written to."""
        if (source := self.source(tensor)) is None:
            return tensor
        _compute(source.recipe)
        return tensor_from(source, spec_of(tensor))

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
                if reason := _too_large(spec):
                    return reason
                device = spec.device
            sizes[recipe] = sum(map(storage_bytes, made))
        if sum(sizes.values()) < _SURELY_FITS:
            return None
        # What the run still holds, as for its backward pass, stays in memory once it is computed.
        alive = {recipe for recipe, _ in list(self.lacking.values())}
        if 2 * (held := sum(sizes.get(recipe, 0) for recipe in alive)) > device_memory(device):
            return f"computing it would need over {held / 1e9:,.1f} GB on {device}"
        return None

    def obstacle_to_real_run(self, device: torch.device) -> str | None:
        """Why the same run cannot be made without skipping, or None if it can."""
        if self._largest is None:
            return None
        if reason := _too_large(self._largest):
            return reason
        if (most := self._storages.meter.most_bytes) > device_memory(device):
            return f"it would need over {most / 1e9:,.1f} GB on {device}"
        return None

    def fill_escaped(self) -> bool:
        """Gives real values to the results that outlive the run, in a hook's object or a cache.

        Call it once nothing of ours holds the copy. False if some could not be computed.
        """
        if self._escaped():
            gc.collect(1)  # the collector is paused, so nothing that the run has made is older
        if not (escaped := self._escaped()):
            return True
        tensors = [t for t in live_tensors(Placeholder) if self._storages.of(t) in escaped]
        filled = {storage: self._try_computing(made[0]) for storage, made in escaped.items()}
        for storage, (recipe, product) in escaped.items():
            if filled[storage] and storage not in self._placeholders:
                if (memory := storage()) is not None:
                    memory.copy_((recipe.products or [])[product])
        for tensor in tensors:
            if (storage := self._storages.of(tensor)) in self._placeholders:
                become(tensor, self.values(tensor) if filled[storage] else _blank(tensor))
        return all(filled.values()) or not tensors

    def _escaped(self) -> dict[Storage, tuple[Recipe, int]]:
        """The user's own storages never get the writes that they missed."""
        return {
            storage: made
            for storage, made in list(self.lacking.items())
            if storage in self._placeholders or storage.origin is Origin.MADE
        }

    def _try_computing(self, recipe: Recipe) -> bool:
        if self.obstacle([recipe]):
            return False
        try:
            _compute(recipe)
        except CannotSkip:
            return False
        return True


def _compute(recipe: Recipe) -> None:
    try:
        compute(ancestry([recipe]))
    except (RuntimeError, IndexError, ValueError) as error:
        raise CannotSkip(f"a skipped operator fails on its values: {error}") from error


def _blank(like: Tensor) -> Tensor:
    value = torch.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=like.device).expand(like.shape)


def _too_large(spec: Spec) -> str | None:
    """Says so if computing with a tensor like this would not fit into its device's memory."""
    nbytes = storage_bytes(spec)
    if nbytes < _SURELY_FITS or nbytes * _TENSORS_AT_ONCE <= device_memory(spec.device):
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
