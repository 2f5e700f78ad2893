"""Gives real values to the skipped results that outlive a run, in a hook's object or a cache."""

from __future__ import annotations

import gc
from collections.abc import Collection

import torch
from torch import Tensor

from vmapinfo.compat.tensors import become, live_tensors, storage_id
from vmapinfo.trace.flow import unmark
from vmapinfo.trace.skip.contents import Contents, Entry
from vmapinfo.trace.skip.placeholder import CannotSkip, Placeholder


def fill_escaped(contents: Contents, own: Collection[int]) -> bool:
    """Call it once nothing of ours holds the copy. False if some values could not be computed.

    ``own`` has the storages that the run made. The user's never get the writes that they missed.
    """

    def escaped() -> dict[int, Entry]:
        entries = list(contents.missing.items())
        return {key: entry for key, entry in entries if entry.is_placeholder or key in own}

    if escaped():
        gc.collect(0)  # the collector is paused, so all that the run has made is still young
    if not (entries := escaped()):
        return True
    tensors = [tensor for tensor in live_tensors(Placeholder) if storage_id(tensor) in entries]
    filled = {key: _computed(contents, entry) for key, entry in entries.items()}
    for key, entry in entries.items():
        if not entry.is_placeholder and filled[key] and (storage := entry()) is not None:
            storage.copy_(entry.recipe.products[entry.product])  # type: ignore[index]
    for tensor in tensors:
        if entries[key := storage_id(tensor)].is_placeholder:
            unmark(tensor)
            become(tensor, contents.values(tensor) if filled[key] else _blank(tensor))
    return all(filled.values()) or not tensors


def _computed(contents: Contents, entry: Entry) -> bool:
    if contents.obstacle([entry.recipe]):
        return False
    try:
        contents.compute(entry.recipe)
    except CannotSkip:
        return False
    return True


def _blank(like: Tensor) -> Tensor:
    value = torch.nan if like.is_floating_point() else 0
    return torch.full((), value, dtype=like.dtype, device=like.device).expand(like.shape)
