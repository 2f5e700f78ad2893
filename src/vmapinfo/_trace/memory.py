"""The bytes that are alive at each moment of a run, and from them its peak."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from vmapinfo._compat.tensors import storage_id
from vmapinfo._summary.report import Memory, Moment, Phase

Kind = Literal["saved", "gradients", "optimizer", "temporary"]

_MAX_MOMENTS = 200


@dataclass(slots=True, eq=False, repr=False)
class Allocation:
    """Memory that an operator took. It is alive from moment ``born`` until before ``died``."""

    nbytes: int
    path: str  # of the layer that made it
    device: torch.device
    born: int
    died: int | None = None
    kind: Kind = "temporary"

    def is_alive_at(self, moment: int) -> bool:
        return self.born <= moment and (self.died is None or moment < self.died)


@dataclass(eq=False, repr=False)
class Steady:
    """How a later step of a training loop differs from the one that was run."""

    first_step_only: range = range(0)  # the moments that it does not have
    # What was made on the way, but is there from its start:
    state: list[Allocation] = field(default_factory=list)  # the optimizer's
    gradients: list[Allocation] = field(default_factory=list)  # those that are accumulated

    def on(self, device: torch.device) -> Steady:
        kept = ([m for m in made if m.device == device] for made in (self.state, self.gradients))
        return Steady(self.first_step_only, *kept)


class Meter:
    """Keeps every allocation of a run. A moment is the end of an operator that made some."""

    def __init__(self) -> None:
        self.allocations: list[Allocation] = []
        self._live_bytes = 0
        self._moments: list[tuple[int, Phase, str]] = []

    @property
    def now(self) -> int:
        return len(self._moments)

    @property
    def most_bytes(self) -> int:
        return max(self._moments, default=(0,))[0]

    def first_moment_of(self, phase: Phase) -> int | None:
        return next((at for at, moment in enumerate(self._moments) if moment[1] == phase), None)

    def alive(self) -> list[Allocation]:
        return [made for made in self.allocations if made.died is None]

    def allocate(self, nbytes: int, path: str, device: torch.device) -> Allocation:
        self.allocations.append(made := Allocation(nbytes, path, device, len(self._moments)))
        self._live_bytes += nbytes
        return made

    def free(self, made: Allocation) -> None:
        self._live_bytes -= made.nbytes
        made.died = len(self._moments)

    def end_moment(self, phase: Phase, path: str) -> None:
        self._moments.append((self._live_bytes, phase, path))

    def on(self, device: torch.device) -> Meter:
        """The same moments, with only one device's allocations."""
        part, changes = Meter(), Counter[int | None]()
        part.allocations = [made for made in self.allocations if made.device == device]
        for made in part.allocations:
            changes[made.born] += made.nbytes
            changes[made.died] -= made.nbytes
        for moment, (_, phase, path) in enumerate(self._moments):
            part._live_bytes += changes[moment]
            part.end_moment(phase, path)
        return part

    def report(self, known: Memory, steady: Steady) -> Memory:
        """``known`` with its peak, what that is made of, and the timeline, in a steady loop."""
        carried = sum(made.nbytes for made in steady.gradients)
        before, born = known.weights + known.inputs + known.optimizer + carried, Counter[int]()
        for made in (*steady.state, *steady.gradients):
            born[made.born] += made.nbytes
        absent = {made.born for made in steady.state}.union(steady.first_step_only)
        totals = {}  # by moment
        for moment, (live, _, _) in enumerate(self._moments):
            before -= born.get(moment, 0)
            if moment not in absent:
                totals[moment] = before + live
        shown = list(totals)
        if (step := -(-len(shown) // _MAX_MOMENTS)) > 1:
            spans = (shown[at : at + step] for at in range(0, len(shown), step))
            shown = [max(span, key=totals.__getitem__) for span in spans]
        timeline = {at: Moment(*self._moments[at][1:], totals[at]) for at in shown}
        timeline = timeline or {-1: Moment("forward", "", before)}
        peak = max(timeline, key=lambda at: timeline[at].nbytes)
        parts = Counter({"weights": known.weights, "inputs": known.inputs})
        for made in self.allocations:
            if made.kind in ("saved", "gradients") and made.is_alive_at(peak):
                parts[made.kind] += made.nbytes
        parts["gradients"] += sum(m.nbytes for m in steady.gradients if m.born > peak)
        parts["optimizer"] = known.optimizer
        parts["temporary"] = timeline[peak].nbytes - parts.total()
        return replace(
            known,
            peak=timeline[peak].nbytes,
            at_peak=tuple((+parts).items()),
            when=timeline[peak],
            timeline=tuple(timeline.values()),
        )


def held_bytes(tensors: Iterable[Tensor]) -> Counter[torch.device]:
    """The memory of some dense tensors. A slice of a larger storage counts at its own size."""
    viewed, stored, held = Counter[int](), {}, Counter[torch.device]()
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        viewed[key := storage_id(tensor)] += tensor.nbytes
        stored[key] = tensor.device, tensor.untyped_storage().nbytes() or tensor.nbytes
    for key, (device, nbytes) in stored.items():
        held[device] += min(nbytes, viewed[key])
    return held
