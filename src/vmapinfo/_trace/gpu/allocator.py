"""Replays a step's allocations by the rules of CUDA's caching allocator, with default settings."""

from __future__ import annotations

import bisect
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace

from vmapinfo._summary.report import Memory
from vmapinfo._trace.gpu import Gpu
from vmapinfo._trace.memory import Allocation, Meter, Steady

_MIB = 2**20
_ROUNDING = 512
_SMALL, _MEDIUM = _MIB, 10 * _MIB  # the largest requests that share a segment of each size
_SMALL_SEGMENT, _MEDIUM_SEGMENT, _LARGE_ROUNDING = 2 * _MIB, 20 * _MIB, 2 * _MIB
_STEPS = 3  # the first makes the optimizer's state, and the cache settles in the next two


class _OutOfMemory(Exception):
    """The card has no room for a segment, even with the cache emptied."""


@dataclass(slots=True, eq=False)
class _Block:
    """A stretch of a segment, between its neighbours in it."""

    address: int
    size: int
    is_small: bool
    is_free: bool = True
    before: _Block | None = None
    after: _Block | None = None


class CachingAllocator:
    """Takes the smallest free block that fits, or else a new segment from the card."""

    def __init__(self, room: int | None = None) -> None:
        self.most_allocated = self.most_reserved = 0
        self._room = room
        self._allocated = self._reserved = self._end = 0
        self._pools: dict[bool, list[tuple[int, int, _Block]]] = {True: [], False: []}

    def allocate(self, nbytes: int) -> _Block:
        size = _rounded_up(max(nbytes, 1), _ROUNDING)
        pool = self._pools[size <= _SMALL]
        at = bisect.bisect_left(pool, (size,))
        block = pool.pop(at)[2] if at < len(pool) else self._new_segment(size)
        spare = block.size - size
        if spare >= _ROUNDING if block.is_small else spare > _SMALL:
            rest = _Block(block.address + size, spare, block.is_small, True, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            self._cache(rest)
        block.is_free = False
        self._allocated += block.size
        self.most_allocated = max(self.most_allocated, self._allocated)
        return block

    def free(self, block: _Block) -> None:
        self._allocated -= block.size
        if (before := block.before) and before.is_free:
            self._uncache(before)
            block.address, block.size = before.address, before.size + block.size
            block.before = before.before
            if block.before:
                block.before.after = block
        if (after := block.after) and after.is_free:
            self._uncache(after)
            block.size, block.after = block.size + after.size, after.after
            if block.after:
                block.after.before = block
        block.is_free = True
        self._cache(block)

    def _cache(self, block: _Block) -> None:
        bisect.insort(self._pools[block.is_small], (block.size, block.address, block))

    def _uncache(self, block: _Block) -> None:
        pool = self._pools[block.is_small]
        del pool[bisect.bisect_left(pool, (block.size, block.address))]

    def _new_segment(self, request: int) -> _Block:
        size = _rounded_up(request, _LARGE_ROUNDING)
        if request < _MEDIUM:
            size = _SMALL_SEGMENT if request <= _SMALL else _MEDIUM_SEGMENT
        if self._room is not None and self._reserved + size > self._room:
            self._empty_cache()
            if self._reserved + size > self._room:
                raise _OutOfMemory
        self._reserved += size
        self._end += size
        self.most_reserved = max(self.most_reserved, self._reserved)
        return _Block(self._end - size, size, request <= _SMALL)

    def _empty_cache(self) -> None:
        """Only segments that are free as a whole can go back."""
        for pool in self._pools.values():
            for *_, block in list(pool):
                if block.before is None and block.after is None:
                    self._uncache(block)
                    self._reserved -= block.size


def _rounded_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


def estimate(memory: Memory, meter: Meter, steady: Steady, held: list[int], gpu: Gpu) -> Memory:
    """``memory`` as the card's allocator would report it in a steady loop.

    ``held`` has the bytes of each weight. A step that does not fit gets the figures that it would
    have on a larger card.
    """
    given = memory.optimizer - sum(made.nbytes for made in steady.state)  # a built optimizer's
    held = [*held, memory.weights - sum(held), given, memory.inputs]
    allocator = _replay(meter, steady, held, gpu, None)
    if gpu.room is not None and allocator.most_allocated <= gpu.room < allocator.most_reserved:
        with suppress(_OutOfMemory):
            allocator = _replay(meter, steady, held, gpu, gpu.room)
    peak = max(allocator.most_allocated, memory.peak)
    return replace(
        memory,
        peak=peak,
        at_peak=(*memory.at_peak, ("workspace", peak - memory.peak)),
        when=memory.when and replace(memory.when, nbytes=peak),
        device="cuda",
        reserved=max(allocator.most_reserved, peak),
        estimated=True,
        gpu=gpu.name,
        room=gpu.room,
    )


def _replay(
    meter: Meter, steady: Steady, held: list[int], gpu: Gpu, room: int | None
) -> CachingAllocator:
    allocator, lasting = CachingAllocator(room), {*steady.state, *steady.gradients}
    born: dict[int, list[Allocation]] = defaultdict(list)
    died: dict[int, list[Allocation]] = defaultdict(list)
    for made in meter.allocations:
        if made.nbytes and (made in lasting or made.born not in steady.first_step_only):
            born[made.born].append(made)
            if made not in lasting:  # what is left at the end goes before the next step
                died[meter.now + 1 if made.died is None else max(made.died, made.born + 1)].append(
                    made
                )
    for nbytes in held:
        if nbytes > 0:
            allocator.allocate(nbytes)
    # The backward pass has a thread of its own, and so a second workspace.
    workspaces = [meter.first_moment_of(phase) for phase in ("forward", "backward")]
    blocks: dict[Allocation, _Block] = {}
    for step in range(_STEPS):
        for moment in range(meter.now + 2):
            for made in died.get(moment, ()):
                allocator.free(blocks.pop(made))
            for made in born.get(moment, ()):
                if made not in blocks:
                    blocks[made] = allocator.allocate(made.nbytes)
            if step == 0 and moment in workspaces:
                allocator.allocate(gpu.cublas_workspace)
    return allocator
