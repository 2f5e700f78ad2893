"""The probe: changes some entries of the inputs, runs again, and sees which outputs move.

That finds leaks through a detach, integers and masks, which no gradient shows.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import combinations, count, islice
from math import comb, inf
from typing import NamedTuple

import torch
from torch import Tensor

from vmapinfo._compat.tensordicts import is_tensor_collection
from vmapinfo._compat.tensors import hidden_dims_first, is_dense
from vmapinfo._health.diagnosis.following import Follower, Subject
from vmapinfo._health.running import IsolatedRun, rounding_of
from vmapinfo._resolve.tree import Node
from vmapinfo._trace.values import Named, survey
from vmapinfo._values.progress import progress

Prepare = Callable[[IsolatedRun], None]
_WIDEST = 100  # times the median magnitude; a larger value is no measure of the others' rounding
_FINE = 1e-5  # about the rounding of float32
_MASKED = -1e4  # the least that a mask adds to shut a score out


class Point(NamedTuple):
    """One tensor that goes into a layer or comes out of it."""

    node: Node
    maker: Node | None  # whose own code has had it last: the layer, or for an input its caller
    is_output: bool
    call: int
    position: int
    name: str


Values = dict[Point, Tensor]


class CannotProbe(Exception):
    """The probe can show nothing. The text says why."""


class _Capture(Follower):
    sees_functions = False

    def __init__(self, subject: Subject, is_watched: Callable[[Node], bool]) -> None:
        super().__init__(subject)
        self._is_watched, self._calls = is_watched, Counter[tuple[Node, bool]]()
        self.values: Values = {}

    def enter(self, node: Node, inputs: Named) -> None:
        if self.running and self._is_watched(node):
            self.keep(node, self.running[-1], False, inputs)

    def leave(self, node: Node, inputs: Named, results: Named) -> None:
        if self.running and self._is_watched(node):
            self.keep(node, node, True, results)

    def keep(self, node: Node, maker: Node, is_output: bool, tensors: Named) -> None:
        self._calls[node, is_output] += 1
        for position, (name, tensor) in enumerate(tensors):
            point = Point(node, maker, is_output, self._calls[node, is_output], position, name)
            self.values[point] = hidden_dims_first(tensor)[0].detach().clone()


class Runs:
    """Runs of one model that start from the same state and the same random numbers."""

    def __init__(
        self,
        subject: Subject,
        prepare: Prepare | None = None,
        watched: Sequence[Node] | None = (),
        most_rounding: float = inf,
    ) -> None:
        """Besides the model's outputs they keep the tensors of ``watched``; None is every layer."""
        self.subject, self.prepare, self._watched = subject, prepare, watched
        self._most_rounding = most_rounding
        self._drawn: Tensor | None = None
        self.baseline = self._values(subject, prepare)

    def _values(self, subject: Subject, prepare: Prepare | None) -> Values:
        watched = None if self._watched is None else set(self._watched)
        capture = _Capture(subject, lambda node: watched is None or node in watched)
        if prepare:
            prepare(capture.run)
        if error := capture.follow():
            raise CannotProbe(f"the forward raised {type(error).__name__}: {error}") from error
        capture.keep(root := subject.tree.root, root, True, capture.results)
        drawn = capture.run.drawn
        if prepare is self.prepare and drawn is not None:
            self._drawn = drawn if self._drawn is None else self._drawn
            if not drawn.equal(self._drawn):
                raise CannotProbe("how many random numbers it draws depends on its inputs")
        return capture.values

    def moved(
        self, change: Callable[[Tensor], Tensor] | None = None, prepare: Prepare | None = None
    ) -> Values:
        """Which elements differ in a run with each input changed, or with the copy prepared."""
        subject = self.subject.changed(change) if change else self.subject
        values = self._values(subject, prepare or self.prepare)
        pairs = ((point, was, values.get(point)) for point, was in self.baseline.items())
        return {
            point: _moved(was, now, self._most_rounding)
            for point, was, now in pairs
            if now is not None and now.shape == was.shape
        }


def _moved(was: Tensor, now: Tensor, most_rounding: float) -> Tensor:
    if not was.is_floating_point():
        return was != now
    # Sums round by their largest term, and kernels differ with the shapes that a router gives.
    # Values that stay, or that are huge as a mask's are, must not hide the moves of the others.
    sizes = torch.minimum(was.abs(), now.abs())[was != now]
    sizes = sizes[(sizes > 0) & sizes.isfinite()]
    scale = min(float(sizes.max()), _WIDEST * float(sizes.median())) if sizes.numel() else 0.0
    rounding = min(rounding_of(was), most_rounding)
    return ~torch.isclose(now, was, rtol=rounding, atol=rounding * scale, equal_nan=True)


def other_values(tensor: Tensor, dim: int, flips_flags: bool = True) -> Tensor:
    """Each entry gets its neighbour's values, which the model is known to accept.

    Where those are its own, it gets new ones. A model may refuse that of flags.
    """
    values = tensor.detach()
    other = values.roll(1, dim)
    if values.is_floating_point():
        is_same = (other == values).movedim(dim, 0).reshape(values.shape[dim], -1).all(1)
        noise = torch.rand(values.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        shifted = values * 0.5 + (0.1 + 0.4 * noise).to(values)
        return torch.where(_along(is_same, dim, values), shifted, other)
    if values.is_complex():
        return other
    if values.dtype is torch.bool or int(values.max()) < 2:
        return (values == 0).to(values) if flips_flags and other.equal(values) else other
    return torch.where(other == values, (values + 1) % max(int(values.max()) + 1, 2), other)


def _along(flags: Tensor, dim: int, tensor: Tensor) -> Tensor:
    shape = [-1 if at == dim % tensor.dim() else 1 for at in range(tensor.dim())]
    return flags.to(tensor.device).view(shape)


class Axis(NamedTuple):
    """The entries that are to stay apart: rows, agents or steps in time."""

    size: int
    dim_in: Callable[[Tensor], int | None]  # where an input has them
    is_causal: bool = False
    is_declared: bool = False  # so that outputs of the inputs' rank have them there too


class Leak(NamedTuple):
    """An output's entry that depends on another entry of the inputs."""

    entry: int
    on: list[int]
    output: Point
    through: Node | None  # None if the entries were only moved, as by a wrong reshape


class Probe:
    """Looks for leaks along one axis, in the model's outputs or in those of ``watched``."""

    def __init__(self, runs: Runs, axis: Axis) -> None:
        self._runs, self._axis = runs, axis
        call, size = runs.subject.call, axis.size
        given = [t for _, t in survey((call.args, call.kwargs))[1] if is_dense(t) and t.numel()]
        given[1:] = [tensor for tensor in given[1:] if not _is_pair_mask(tensor, size)]
        if axis.is_causal and any(map(is_tensor_collection, call.args)):
            # Its flags cut it into episodes, and TorchRL keeps a state only at each one's end.
            given = [tensor for tensor in given if tensor.dtype is not torch.bool]
        self._inputs = {id(t): (t, dim) for t in given if (dim := axis.dim_in(t)) is not None}
        if not self._inputs:
            raise CannotProbe(f"no input has {size} entries there")
        self._rank = max(tensor.dim() for tensor, _ in self._inputs.values())
        self._others: dict[int, Tensor] = {}
        self._shorter: dict[Point, torch.Size] = {}  # the outputs' shapes with one entry less

    def find_leak(self) -> Leak | None:
        """Raises CannotProbe where the lack of one would prove nothing."""
        if self._axis.size < 2:
            raise CannotProbe("there is only one entry")
        entries = self._leaking_entries()
        if entries is not None and self._tell_dimensions_apart():
            entries = self._leaking_entries()
        return None if entries is None else self._explain(list(entries))

    def _tell_dimensions_apart(self) -> bool:
        """A dimension may have the entries' size by chance. A run with one entry less shows which
        inputs must shrink, and where the outputs do. False if the model takes no such run."""
        if any(map(is_tensor_collection, self._runs.subject.call.args)):
            return False  # its batch size is declared
        first, *rest = keys = list(self._inputs)
        but_one = (tuple(key for key in keys if key != left) for left in rest)
        for shrunk in dict.fromkeys([tuple(keys), *but_one, (first,)]):
            inputs = {key: self._inputs[key] for key in shrunk}
            try:
                subject = self._runs.subject.changed(partial(_without_last_entry, inputs))
                outputs = Runs(subject, self._runs.prepare).baseline
            except CannotProbe:
                continue
            self._inputs, self._shorter = inputs, {at: t.shape for at, t in outputs.items()}
            return True
        return False

    def _leaking_entries(self) -> Sequence[int] | None:
        try:
            return self._search(flips_flags=True)
        except CannotProbe:
            if all(tensor.is_floating_point() for tensor, _ in self._inputs.values()):
                raise
            return self._search(flips_flags=False)

    def _search(self, flips_flags: bool) -> Sequence[int] | None:
        size, baseline = self._axis.size, self._runs.baseline
        if not any(at.is_output and self._dims(at, values) for at, values in baseline.items()):
            raise CannotProbe(f"no output has {size} entries")
        self._others = {key: other_values(*at, flips_flags) for key, at in self._inputs.items()}
        sets = _later_entries(size) if self._axis.is_causal else _separating_sets(size)
        has_moved = False
        with progress("probing", len(sets)) as advance:
            for entries in sets:
                moved = self._moved(self._runs, entries)
                if self._leak_in(moved, entries):
                    return entries
                has_moved = has_moved or any(
                    point.is_output and self._dims(point, mask) and bool(mask.any())
                    for point, mask in moved.items()
                )
                advance(1)
        if not has_moved:
            raise CannotProbe(
                "no output moves with the inputs, as behind a zeroed head or an argmax"
            )
        return None

    def _flags(self, entries: Sequence[int]) -> Tensor:
        flags = torch.zeros(self._axis.size, dtype=torch.bool, device="cpu")
        flags[list(entries)] = True
        return flags

    def _moved(self, runs: Runs, entries: Sequence[int]) -> Values:
        flags = self._flags(entries)

        def change(tensor: Tensor) -> Tensor:
            if id(tensor) not in self._others:
                return tensor
            other, (_, dim) = self._others[id(tensor)], self._inputs[id(tensor)]
            return torch.where(_along(flags, dim, other), other, tensor.detach())

        return runs.moved(change)

    def _dims(self, point: Point, values: Tensor) -> list[int]:
        """The dimensions that could list the entries."""
        dims = [dim for dim, length in enumerate(values.shape) if length == self._axis.size]
        if len(shorter := self._shorter.get(point, ())) == values.dim():
            dims = [dim for dim in dims if shorter[dim] != self._axis.size]
        is_result = point.node is self._runs.subject.tree.root
        if is_result and self._axis.is_declared and values.dim() == self._rank:
            declared = self._axis.dim_in(values)
            if declared is not None and declared % self._rank in dims:
                return [declared]
        return dims

    def _stray(self, point: Point, moved: Tensor, entries: Sequence[int]) -> int | None:
        """The first entry that has moved, but must not. If several dimensions could list the
        entries, an element is excused by any of them."""
        dims = self._dims(point, moved)
        fixed = ~self._flags(
            range(min(entries), self._axis.size) if self._axis.is_causal else entries
        )
        for dim in dims:
            moved = moved & _along(fixed, dim, moved)
        return int(moved.nonzero()[0, dims[0]]) if dims and moved.any() else None

    def _leak_in(self, moved: Values, entries: Sequence[int]) -> tuple[int, Point] | None:
        for point, mask in moved.items():
            if (entry := self._stray(point, mask, entries)) is None:
                continue
            # What a loss passes to a network, it may have mixed on purpose.
            return (entry, point) if point.is_output else None
        return None

    def _explain(self, entries: list[int]) -> Leak:
        """Halves the changed entries while the leak stays, and then looks into every layer."""
        found = self._leak_in(self._moved(self._runs, entries), entries)
        if found is None:
            raise CannotProbe("two runs on the same inputs differ")
        while len(entries) > 1:
            halves = entries[: len(entries) // 2], entries[len(entries) // 2 :]
            tried = ((h, self._leak_in(self._moved(self._runs, h), h)) for h in halves)
            half, leak = next(((h, leak) for h, leak in tried if leak), (entries, None))
            if leak is None:
                break
            entries, found = half, leak
        # In half precision a leak may begin below the rounding, and grow in later layers.
        runs = Runs(self._runs.subject, self._runs.prepare, watched=None, most_rounding=_FINE)
        if any(bool(mask.any()) for mask in runs.moved().values()):
            raise CannotProbe("two runs on the same inputs differ")
        return Leak(found[0], entries, found[1], self._mixer(runs, found[0], entries))

    def _mixer(self, runs: Runs, entry: int, others: list[int]) -> Node | None:
        """The first layer with an element that moves for both, or that looks ahead."""
        theirs = self._moved(runs, others)
        own = {} if self._axis.is_causal else self._moved(runs, [entry])
        for point, mask in theirs.items():
            if self._axis.is_causal and self._stray(point, mask, others) is not None:
                return point.maker
            if point in own and bool((mask & own[point]).any()):
                is_total = point.maker is runs.subject.tree.root and not mask.dim()
                return None if is_total else point.maker
        return None


def _is_pair_mask(tensor: Tensor, size: int) -> bool:
    """Whether it says which entry may attend to which, and so is no entry's own."""
    if tensor.shape[-2:] != (size, size) or tensor.is_complex():
        return False
    return tensor.dtype is torch.bool or bool(((tensor == 0) | (tensor <= _MASKED)).all())


def _without_last_entry(inputs: dict[int, tuple[Tensor, int]], tensor: Tensor) -> Tensor:
    if id(tensor) not in inputs:
        return tensor
    dim = inputs[id(tensor)][1]
    return tensor.detach().narrow(dim, 0, tensor.shape[dim] - 1).contiguous()


def _separating_sets(size: int) -> list[Sequence[int]]:
    """For any two entries, some set has the first and not the second.

    Each entry is in half of the sets, and no two in the same half. So 13 sets serve 1,000 entries.
    """
    runs = next(runs for runs in count(2) if comb(runs, runs // 2) >= size)
    halves = list(islice(combinations(range(runs), runs // 2), size))
    sets = ([at for at, half in enumerate(halves) if run in half] for run in range(runs))
    return [entries for entries in sets if 0 < len(entries) < size]


def _later_entries(size: int) -> list[Sequence[int]]:
    """An entry may depend on all earlier ones, so each boundary takes a run of its own."""
    return [range(start, size) for start in range(1, size)]
