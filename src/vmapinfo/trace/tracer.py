"""Sees every operator of a run: guards the user's memory, skips what it can, and keeps count."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.compat.containers import map_tensors, tensors_in
from vmapinfo.compat.dispatch import in_this_thread
from vmapinfo.compat.operators import Operator
from vmapinfo.compat.tensors import inner_tensors, is_dense, storage_id
from vmapinfo.isolate.guard import Guard
from vmapinfo.trace.calls import Recorder
from vmapinfo.trace.copying import RunCopy
from vmapinfo.trace.memory import Meter
from vmapinfo.trace.skip.placeholder import CannotSkip, Placeholder, view_of_placeholder
from vmapinfo.trace.skip.skipper import Skipper
from vmapinfo.trace.steering import Steering
from vmapinfo.trace.unseen import Signs

_STRIDED = torch.strided
_BLANKS = frozenset(
    "empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros".split()
)


class Tracer(Guard):
    """The dispatch mode of one run. It sits below vmap, so its tensors hold all members."""

    def __init__(
        self, isolation: RunCopy, recorder: Recorder, meter: Meter, skipper: Skipper | None
    ) -> None:
        super().__init__(isolation)
        self.copied = isolation.storages
        self.recorder, self.meter, self.skipper = recorder, meter, skipper
        self.signs, self.steering = Signs(), Steering()
        self.viewed: set[int] = set()  # storages that were looked at through a view
        self.consumed: set[int] = set()  # storages that an operator computed with
        self.expected: set[int] = set()  # storages of the counted weights and of the inputs
        self.others: dict[int, int] = {}  # bytes of any other storage that was there before
        self.uncounted_weights: dict[int, int] = {}  # elements of the parameters among those
        self.has_foreign_leaves = False  # whether gradients could flow out of the copy
        self.unmeasured: list[str] = []  # operators whose results' memory is not known
        self.bug: Exception | None = None  # raised by our own code, not by the forward
        self.is_open = True
        self._kernel_error: Exception | None = None
        self.lock = threading.RLock()

    def is_ordinary(self, tensor: Tensor) -> bool:
        return type(tensor) is Placeholder or is_dense(tensor)

    def handle(
        self,
        op: Any,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> Any:
        with self.lock:
            if not self.is_open:  # a thread that has outlived the run
                return op(*args, **kwargs)
            try:
                if not operator.is_view:
                    return self._operator(operator, args, kwargs, tensors)
                out = self._compute(operator, args, kwargs)
                self.viewed.add(key := storage_id(args[0]))
                if key not in self.expected and key not in self.meter.alive:
                    self._meet_view(operator, args[0], key)
                self.recorder.operator(operator, args, kwargs, tensors, out)
                return out
            except Exception as error:
                if error is not self._kernel_error and not isinstance(error, CannotSkip):
                    self.bug = self.bug or error
                self._kernel_error = None
                raise

    def _compute(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            if operator.is_view and type(args[0]) is Placeholder:
                return view_of_placeholder(operator.overload, args, kwargs)
            if not (operator.writes or self.isolation.moved):
                return operator.overload(*args, **kwargs)
            tensors = tensors_in((*args, *kwargs.values()))
            return super().handle(operator.overload, operator, args, kwargs, tensors)
        except Exception as error:
            self._kernel_error = error
            raise

    def _meet_view(self, operator: Operator, source: Tensor, key: int) -> None:
        if operator.name == "lift_fresh" and is_dense(source):  # torch.tensor, or from_numpy
            self.signs.arrived(source, self.recorder.path(), is_literal=True)
            self._allocate(source.untyped_storage(), self.recorder.path())
        elif source.requires_grad:
            self._meet(source, key, self.recorder.path())

    def _operator(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        recorder, skipper, alive = self.recorder, self.skipper, self.meter.alive
        path, keys = recorder.path(), list(map(storage_id, tensors))
        written = list(map(storage_id, operator.written(args, kwargs))) if operator.writes else []
        for key in keys:
            if key not in alive and key not in self.expected:
                self._meet(tensors[keys.index(key)], key, path)
        if self.signs.blank:
            self.signs.operator(
                operator, kwargs, [key for key in keys if key in alive], written, path
            )
        self.consumed.update(keys)
        if skipper is None:
            out = self._compute(operator, args, kwargs)
        elif self.isolation.moved and not operator.rearranges:
            out = self._run_redirected(skipper, operator, args, kwargs, tensors, keys)
        else:
            skipper.initializing = recorder.initializing
            out = skipper.run(operator, args, kwargs, tensors, keys, self._compute)
        created = self._account(operator, keys, out, path)
        if recorder.places.has_rivals:
            recorder.places.follow(operator.name, keys, created)
        self.steering.operator(operator, args, keys, created + written, path)
        recorder.operator(operator, args, kwargs, tensors, out)
        return out

    def _run_redirected(
        self,
        skipper: Skipper,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        keys: list[int],
    ) -> Any:
        """Recipes must read a weight that was written to from its copy."""
        if not self.isolation.moved.keys().isdisjoint(keys):
            args, kwargs = map_tensors(self.isolation.redirect, (args, kwargs))
            tensors = tensors_in((*args, *kwargs.values()))
            keys = list(map(storage_id, tensors))
        skipper.initializing = self.recorder.initializing
        return skipper.run(operator, args, kwargs, tensors, keys, self._compute)

    def _meet(self, tensor: Tensor, key: int, path: str) -> None:
        """A storage that the run did not make, and that is no counted weight and no input."""
        self.expected.add(key)
        if (original := self._moved_from(key)) is not None:
            self.consumed.add(original)
        if self.recorder.initializing or original is not None:
            return
        if key not in self.copied and tensor.requires_grad:
            self.has_foreign_leaves = True
        if isinstance(tensor, nn.Parameter) and self.recorder.is_counting and not tensor.is_meta:
            self.uncounted_weights[key] = tensor.numel()
        if self.is_ordinary(tensor) and self.recorder.phase != "optimizer step":
            self.others[key] = min(tensor.untyped_storage().nbytes(), tensor.nbytes)
            if key not in self.copied:
                self.signs.arrived(tensor, path, is_literal=False)

    def _account(self, operator: Operator, keys: list[int], out: Any, path: str) -> list[int]:
        """Notes the storages that an operator has made or grown, and returns the new ones."""
        meter, created, before = self.meter, [], self.meter.allocated_bytes
        is_plain = type(out) is Placeholder or (type(out) is Tensor and out.layout is _STRIDED)
        for result in (out,) if is_plain else self._results(operator, out):
            storage = result.untyped_storage()
            if (key := storage._cdata) in keys:
                meter.follow_resize(storage)
            elif key in meter.alive or self._is_older(operator, key):
                continue
            elif self.recorder.initializing:  # a lazy layer's weights
                self.expected.add(key)
            else:
                self._allocate(storage, path)
                created.append(key)
                if operator.name in _BLANKS:
                    self.signs.made(operator, result, key)
        if meter.allocated_bytes > before:
            meter.moments.append((meter.live_bytes, self.recorder.phase, path))
        return created

    def _is_older(self, operator: Operator, key: int) -> bool:
        """Whether a result's storage was there before, although no argument had it."""
        # Only here may ``expected`` be asked: a new storage can have the key of one since freed.
        if operator.name == "set_" and key in self.expected:
            return True
        may_be_older = bool(operator.writes) or operator.name == "set_"
        return may_be_older and (key in self.isolation.borrowed or bool(self._moved_from(key)))

    def _moved_from(self, key: int) -> int | None:
        """The user's storage that this one has replaced at a write."""
        return next((old for old, new in self.isolation.moved.items() if new._cdata == key), None)

    def _results(self, operator: Operator, out: Any) -> Iterator[Tensor]:
        for result in tensors_in([out]):
            if type(result) is Placeholder or is_dense(result) or result.is_quantized:
                yield result
            elif (parts := inner_tensors(result)) is not None:
                yield from self._results(operator, parts)
            else:
                self.unmeasured.append(operator.label)

    def _allocate(self, storage: torch.UntypedStorage, path: str) -> None:
        key = self.meter.allocate(storage, path)
        self.steering.arbitrary.pop(key, None)  # an earlier storage may have had this key
        self.signs.blank.pop(key, None)

    def returned(self, tensors: list[Tensor]) -> None:
        """The forward's results, which count as used."""
        for tensor in tensors:
            self.consumed.add(key := storage_id(tensor))
            if key in self.signs.blank and key in self.meter.alive:
                self.signs.taken(key, self.meter.alive[key].path)
            elif key not in self.meter.alive and key not in self.expected:
                self._meet(tensor, key, "")
        if self.signs.has_left and not tensors:
            self.signs.certain.add("")

    def joining(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """``work``, to be run by another thread as a part of this run."""
        stacks = self.recorder.stacks
        callers, with_grad = list(self.recorder.running()), self.recorder.is_training

        def joined(*args: Any, **kwargs: Any) -> Any:
            if not self.is_open or (thread := threading.get_ident()) in stacks:
                return work(*args, **kwargs)
            stacks[thread] = list(callers)
            try:
                with torch.set_grad_enabled(with_grad), in_this_thread(self):
                    return work(*args, **kwargs)
            finally:
                stacks.pop(thread, None)

        return joined

    def observe(self, *args: Any, **kwargs: Any) -> Any:
        """Records a layer's call, also from a thread that was running before the forward."""
        if threading.get_ident() in self.recorder.stacks:
            return self.recorder.observe(*args, **kwargs)
        return self.joining(self.recorder.observe)(*args, **kwargs)
