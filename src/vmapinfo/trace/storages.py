"""One record for each storage that a run meets. It goes when the storage does.

A later storage may get the address of a freed one, so nothing else in a trace is keyed by address.
"""

from __future__ import annotations

import weakref
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

from torch import Tensor

from vmapinfo.trace.memory import Allocation, Meter

if TYPE_CHECKING:
    from vmapinfo.trace.axes import Layout
    from vmapinfo.trace.doubts import Blank, Cause
    from vmapinfo.trace.skip.recipes import Recipe


class Origin(Enum):
    COUNTED = auto()  # a weight in the tree, or an input
    MADE = auto()  # by an operator of the run
    OTHER = auto()  # anything else that was there before


class Storage(weakref.ref[Any]):
    """All that a run knows about one storage. Each group of fields has one writer, named above it.

    Calling it gives torch's storage, or the tensor itself where that has none.
    """

    # Storages
    key: int
    allocation: Allocation | None = None
    # Whoever meets it first
    origin: Origin | None = None
    # RunCopy
    is_in_copy = False  # a tensor of the copied model or inputs lies in it
    replaces: Storage | None = None  # the user's storage, which was moved here before a write
    # Tracer
    is_read = False  # an operator computed with it
    is_viewed = False
    # PlaceFinder
    copy_of: frozenset[Storage] = frozenset()
    # Steering
    arbitrary: Cause | None = None  # why its values could as well be others
    # UnseenWork
    blank: Blank | None = None  # set while no operator has written to it
    exported_in: str | None = None  # the layer in which its memory left torch
    # AxisFollower
    layouts: tuple[Layout, ...] = ()
    # Replay
    recipe: Recipe | None = None  # set while it lacks its data
    product = 0  # which of the recipe's products it holds
    is_placeholder = False  # it has no memory at all; a real storage may have missed a write
    snapshot: Recipe | None = None  # its real values, as recipes have read them

    __hash__ = object.__hash__  # a weak reference goes by its target, which may be gone
    __eq__ = object.__eq__


class Storages:
    """The records of one run's live storages. It tells the meter when the run's own are freed."""

    def __init__(self) -> None:
        self.meter = Meter()
        self._alive: dict[int, Storage] = {}

    def of(self, tensor: Tensor) -> Storage:
        try:
            memory: Any = tensor.untyped_storage()
        except (RuntimeError, ValueError):
            memory = tensor
        # torch keeps a storage's Python object for as long as the storage.
        storage = self._alive.get(key := id(memory))
        if storage is None:
            storage = self._alive[key] = Storage(memory, self._forget)
            storage.key = key
        return storage

    def alive(self) -> list[Storage]:
        return list(self._alive.values())

    def allocate(self, storage: Storage, path: str) -> int:
        """Measures a storage that the run has made or resized. Returns its bytes."""
        if storage.allocation:
            self.write_off(storage)
        memory: Any = storage()
        storage.origin = Origin.MADE
        storage.allocation = made = self.meter.allocate(memory.nbytes(), path, memory.device)
        return made.nbytes

    def write_off(self, storage: Storage) -> None:
        """Counts a storage's memory as freed."""
        if storage.allocation is not None:
            self.meter.free(storage.allocation)
            storage.allocation = None

    def _forget(self, storage: Storage) -> None:
        if self._alive.pop(storage.key, None) is not None and storage.allocation:
            self.meter.free(storage.allocation)

    def close(self) -> None:
        """Breaks the cycles through the callbacks."""
        self._alive.clear()
