"""Follows the bytes of every storage that a run makes, from its operator until it is freed."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from torch import Tensor, UntypedStorage

from vmapinfo.compat.tensors import storage_id
from vmapinfo.report import Memory, Moment, Phase

Kind = Literal["saved", "gradients", "optimizer", "temporary"]

_MAX_MOMENTS = 200
_NEVER = 2**62


class Allocation(weakref.ref[UntypedStorage]):
    """One storage. It is alive at the moments from ``born`` up to, but without, ``died``."""

    __slots__ = ("born", "died", "key", "kind", "nbytes", "path")
    key: int
    nbytes: int
    born: int
    died: int
    path: str  # of the layer that made it
    kind: Kind

    __hash__ = object.__hash__  # a weak reference goes by its target, which may be gone
    __eq__ = object.__eq__


class Meter:
    """A moment is the end of an operator that allocated something."""

    def __init__(self) -> None:
        self.alive: dict[int, Allocation] = {}
        self.live_bytes = self.allocated_bytes = 0
        self.history: list[Allocation] = []
        self.moments: list[tuple[int, Phase, str]] = []

    def allocate(self, storage: UntypedStorage, path: str) -> int:
        """Returns the storage's key."""
        made = Allocation(storage, self._freed)
        made.key, made.nbytes, made.path = storage._cdata, storage.nbytes(), path
        made.born, made.died, made.kind = len(self.moments), _NEVER, "temporary"
        self.alive[made.key] = made
        self.history.append(made)
        self.live_bytes += made.nbytes
        self.allocated_bytes += made.nbytes
        return int(made.key)

    def _freed(self, made: Allocation) -> None:
        if self.alive.get(made.key) is made:
            del self.alive[made.key]
            self.live_bytes -= made.nbytes
            made.died = len(self.moments)

    def follow_resize(self, storage: UntypedStorage) -> None:
        """A write may grow its target, as ``out=`` does."""
        made = self.alive.get(storage._cdata)
        if made is not None and storage.nbytes() != made.nbytes:
            self._freed(made)
            self.allocate(storage, made.path)

    def label(self, tensors: Iterable[Tensor], kind: Kind) -> int:
        """Says what the run's storages under these tensors are for, and returns their bytes."""
        found = {key: self.alive[key] for key in map(storage_id, tensors) if key in self.alive}
        for made in found.values():
            made.kind = kind
        return sum(made.nbytes for made in found.values())

    def close(self) -> None:
        """Breaks the cycles through the callbacks."""
        self.alive.clear()
        self.history.clear()

    def report(self, known: Memory, rehearsal: range, state: list[Allocation]) -> Memory:
        """``known`` with its peak, what that is made of, and the timeline.

        The moments of the ``rehearsal`` are left out. The optimizer's ``state`` was made on the
        way, but in a later step it is there from the start.
        """
        before, born = known.weights + known.inputs + known.optimizer, Counter[int]()
        for made in state:
            born[made.born] += made.nbytes
        timeline: list[tuple[int, Phase, str, int]] = []
        for at, (live, phase, path) in enumerate(self.moments):
            before -= born.get(at, 0)
            if at not in rehearsal and at not in born:
                timeline.append((before + live, phase, path, at))
        timeline = timeline or [(before, "forward", "", -1)]
        peak, phase, path, at = max(timeline, key=_bytes)
        parts = Counter({"weights": known.weights, "inputs": known.inputs})
        for made in self.history:
            if made.born <= at < made.died and made.kind in ("saved", "gradients"):
                parts[made.kind] += made.nbytes
        parts["optimizer"] = known.optimizer
        parts["temporary"] = peak - parts.total()
        step = -(-len(timeline) // _MAX_MOMENTS)
        if step > 1:
            timeline = [
                max(timeline[i : i + step], key=_bytes) for i in range(0, len(timeline), step)
            ]
        return Memory(
            peak,
            known.weights,
            known.inputs,
            known.saved,
            known.gradients,
            known.optimizer,
            tuple((+parts).items()),
            Moment(phase, path, peak),
            tuple([Moment(phase, path, nbytes) for nbytes, phase, path, _ in timeline]),
            known.device,
            known.exact,
        )


def _bytes(moment: tuple[int, Phase, str, int]) -> int:
    return moment[0]


def held_bytes(tensors: Iterable[Tensor]) -> int:
    """The memory of some dense tensors. A slice of a larger storage counts at its own size."""
    viewed, stored = Counter[int](), {}
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        storage = tensor.untyped_storage()
        viewed[storage._cdata] += tensor.nbytes
        stored[storage._cdata] = storage.nbytes() or tensor.nbytes
    return sum(min(nbytes, stored[key]) for key, nbytes in viewed.items())
