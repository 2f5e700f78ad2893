"""Finds the largest batch whose memory stays within a limit, from a few traces."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import isqrt
from typing import NamedTuple

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.words import bytes_text
from vmapinfo._summary.failure import TraceError
from vmapinfo._summary.report import Memory, Report
from vmapinfo._trace.gpu import CONTEXT_BYTES, Gpu

_FIRST_PROBES = (2, 64)  # a BatchNorm cannot train on one row
_GROWTH = 64  # while the peak is that of the optimizer's step, which ignores the batch
_MAX_BATCH = 2**40
_PROBES_BEFORE_HALVING = 10
_SMALL_UNITS = range(1, 17)  # that a batch may have to be a multiple of, whatever the example
_FRAGMENTATION = 0.05  # of a card, for a loop that splits its cache otherwise than the plan does
_UNSHARDED = "This is for the whole model on one device: its sharding is not planned."


class Budget(NamedTuple):
    """The bytes that a run may take: of tensors, or on a GPU of the allocator's segments."""

    limit: int
    gpu: Gpu | None = None

    @classmethod
    def of(cls, memory: int | None, gpu: Gpu | None) -> Budget:
        if gpu and memory:
            gpu = gpu._replace(capacity=memory)
        if gpu and gpu.room is not None:
            if gpu.room <= 0:
                raise InvalidInputError(
                    f"memory is the whole card's, and {bytes_text(memory or 0)} do not hold its "
                    f"context of {bytes_text(CONTEXT_BYTES)}. Pass more, or leave memory out"
                )
            return cls(int(gpu.room * (1 - _FRAGMENTATION)), gpu)
        if memory is None:
            raise TypeError(
                'largest_batch needs memory=, such as "24 GB", or the name of a GPU as device='
            )
        return cls(memory)

    def fit(self, summary_at: Callable[[int], Report], example: int) -> tuple[int, str]:
        """The largest batch, and what to warn of. It and the next size that runs are traced."""
        summaries: dict[int, Report] = {}

        def memory_at(batch: int) -> Memory:
            if batch not in summaries:
                summaries[batch] = summary_at(batch)
            return _memory_of(summaries[batch])

        batch = _fit_in_units(memory_at, self.limit, example)
        summary = summaries[batch or min(summaries)]
        is_sharded = any(note.code == "sharded" for note in summary.notes)
        if not batch:
            raise InvalidInputError(self._why_nothing_fits(min(summaries), summary, is_sharded))
        caveats = [_UNSHARDED] if is_sharded else []
        if self.gpu:
            reserved = bytes_text(_memory_of(summary).reserved or 0)
            caveats.append(
                f"An estimate: {batch:,} rows reserve about {reserved} of {self._text()}."
            )
        codes = ("estimate", "autocast")
        caveats += [f"Note that {note.message}" for note in summary.notes if note.code in codes]
        if not _memory_of(summary).exact:
            caveats.append(
                "Here the peak is a lower bound, so this batch may not fit; "
                "a summary's notes say why."
            )
        return batch, " ".join(caveats)

    def _text(self) -> str:
        if self.gpu is None or self.gpu.room is None:
            return bytes_text(self.limit)
        return (
            f"the {bytes_text(self.limit)} that {self.gpu.name} has after "
            f"{bytes_text(CONTEXT_BYTES)} for the context and "
            f"{bytes_text(self.gpu.room - self.limit)} for fragmentation"
        )

    def _why_nothing_fits(self, batch: int, summary: Report, is_sharded: bool) -> str:
        memory = _memory_of(summary)
        if memory.weights > self.limit:
            why = f"the weights alone take {bytes_text(memory.weights)}, more than {self._text()}."
            cure = "Use a smaller dtype, or a larger device"
        else:
            parts = ", ".join(f"{name} {bytes_text(nbytes)}" for name, nbytes in memory.at_peak)
            why = (
                f"no batch fits into {self._text()}: a batch of {batch} already takes "
                f"{bytes_text(memory.peak)} ({parts})."
            )
            cure = "Freeze weights, or use an optimizer with less state"
        return f"{why} {_UNSHARDED if is_sharded else cure}"


def _memory_of(summary: Report) -> Memory:
    assert summary.memory is not None
    return summary.memory


def _fit_in_units(memory_at: Callable[[int], Memory], limit: int, example: int) -> int:
    """A model may need a batch that some number divides. This takes the least that never fails."""
    divisors = [n for n in range(1, isqrt(example) + 1) if example % n == 0]
    failures: dict[int, TraceError] = {}

    def memory_of(unit: int, count: int) -> Memory:
        try:
            return memory_at(unit * count)
        except TraceError as failure:
            failures[unit * count] = failure
            raise

    for unit in sorted({*_SMALL_UNITS, *divisors, *(example // n for n in divisors)}):
        if all(batch % unit for batch in failures):
            with suppress(TraceError):
                return unit * fit_batch(partial(memory_of, unit), limit)
    raise next(iter(failures.values()))


def fit_batch(memory_at: Callable[[int], Memory], limit: int) -> int:
    """The largest batch that fits; 0 if none does.

    The bytes are mostly a few straight pieces, so the line through the last two probes finds it.
    """
    probes: dict[int, int] = {}
    fits, too_large, ceiling = 0, None, _MAX_BATCH
    while too_large != fits + 1:
        batch = _next_probe(probes, limit, fits, too_large)
        batch = max(min(batch, ceiling), fits + 1)
        try:
            memory = memory_at(batch)
        except TraceError:
            if batch > 1:
                raise
            break  # two rows do not fit, and one does not run
        probes[batch] = memory.reserved or memory.peak
        if probes[batch] <= limit:
            fits = batch
            # What the forward keeps grows from the first row on, so no far larger batch can fit.
            # A probe out there might need values that cannot be computed.
            if kept := memory.inputs + memory.saved:
                ceiling = batch * limit // kept + 1
        else:
            too_large = batch
    return fits


def _next_probe(probes: dict[int, int], limit: int, fits: int, too_large: int | None) -> int:
    if len(probes) < len(_FIRST_PROBES):
        guess = _FIRST_PROBES[len(probes)]
    elif too_large and len(probes) >= _PROBES_BEFORE_HALVING:
        guess = (fits + too_large) // 2
    else:
        (a, at_a), (b, at_b) = list(probes.items())[-2:]
        if (at_b - at_a) * (b - a) > 0:
            guess = b + (limit - at_b) * (b - a) // (at_b - at_a)
        else:
            guess = (fits + too_large) // 2 if too_large else fits * _GROWTH
    if too_large is None and fits >= _MAX_BATCH:
        raise InvalidInputError(
            f"the peak hardly grows with the batch: {fits:,} rows still fit. Check that the "
            "first dimension of the inputs is the batch"
        )
    return min(max(guess, fits + 1), too_large - 1 if too_large else _MAX_BATCH)
