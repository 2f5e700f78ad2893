"""One record for each storage that a run meets. It goes when the storage does.

A later storage may get the address of a freed one, so nothing else in a trace is keyed by address.
"""

from __future__ import annotations

import weakref
from enum import Enum, auto
from typing import Any

from torch import Tensor

from vmapinfo._trace.memory import Allocation, Meter


class Origin(Enum):
    COUNTED = auto()  # a weight in the tree, or an input
    MADE = auto()  # by an operator of the run
    OTHER = auto()  # anything else that was there before


class Storage(weakref.ref[Any]):
    """Stands for one storage in the tables of a run's parts, and has what the meter needs.

    Calling it gives torch's storage, or the tensor itself where that has none.
    """

    __slots__ = ("allocation", "key", "origin")
    key: int
    allocation: Allocation | None
    origin: Origin | None  # set by whoever meets it first

    __hash__ = object.__hash__  # a weak reference goes by its target, which may be gone
    __eq__ = object.__eq__


class Storages:
    """The records of one run's live storages. It tells the meter when the run's own are freed."""

    def __init__(self) -> None:
        self.meter = Meter()
        self._alive: dict[int, Storage] = {}
        self._tables: list[dict[Storage, Any]] = []

    def table(self) -> dict[Storage, Any]:
        """A dict whose entries go when their storages do, for facts that hold on to memory."""
        self._tables.append({})
        return self._tables[-1]

    def of(self, tensor: Tensor) -> Storage:
        try:
            memory: Any = tensor.untyped_storage()
        except (RuntimeError, ValueError):
            memory = tensor
        # torch keeps a storage's Python object for as long as the storage.
        storage = self._alive.get(key := id(memory))
        if storage is None:
            storage = self._alive[key] = Storage(memory, self._forget)
            storage.key, storage.allocation, storage.origin = key, None, None
        return storage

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

    def start_over(self, kept: set[Allocation]) -> None:
        """Begins another step on a new meter. Of the last step's memory, it has only ``kept``."""
        self.meter = Meter()
        for storage in list(self._alive.values()):
            made, storage.allocation = storage.allocation, None
            if made in kept and made is not None:
                storage.allocation = self.meter.allocate(made.nbytes, made.path, made.device)

    def _forget(self, storage: Storage) -> None:
        key = getattr(storage, "key", 0)  # Ctrl-C may have come before it was set
        if self._alive.pop(key, None) is not None:
            if storage.allocation:
                self.meter.free(storage.allocation)
            for table in self._tables:
                if storage in table:
                    del table[storage]

    def close(self) -> None:
        """Breaks the cycles through the callbacks."""
        self._alive.clear()
        for table in self._tables:
            table.clear()
