"""Sees every operator of a run: guards the user's memory, skips what it can, and keeps count."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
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
from vmapinfo.trace.steering import Steering, role_of
from vmapinfo.trace.unseen import Signs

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
                if operator.is_view:
                    return self._view(operator, args, kwargs, tensors)
                return self._operator(operator, args, kwargs, tensors)
            except Exception as error:
                if error is not self._kernel_error and not isinstance(error, CannotSkip):
                    self.bug = self.bug or error
                raise
            finally:
                self._kernel_error = None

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

    def _view(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        out = self._compute(operator, args, kwargs)
        source, recorder = args[0], self.recorder
        self.viewed.add(key := storage_id(source))
        if key not in self.expected and source.requires_grad and key not in self.meter.alive:
            self._meet(source, key, recorder.path())
        if operator.name == "lift_fresh" and key not in self.meter.alive and is_dense(source):
            self.signs.arrived(source, recorder.path(), is_literal=True)
            self._allocate(source, operator, recorder.path())
        recorder.operator(operator, args, kwargs, tensors, out)
        return out

    def _operator(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        recorder, alive, blank = self.recorder, self.meter.alive, self.signs.blank
        path, keys = recorder.path(), [storage_id(tensor) for tensor in tensors]
        written = list(map(storage_id, operator.written(args, kwargs))) if operator.writes else []
        for tensor, key in zip(tensors, keys, strict=True):
            if key in alive:
                if key in blank and role_of(operator) != "ignores":
                    if key in written or kwargs.get("beta") == 0:
                        del blank[key]
                    else:
                        self.signs.taken(key, path)
            elif key not in self.expected:
                self._meet(tensor, key, path)
        self.consumed.update(keys)
        if self.skipper is None:
            out = self._compute(operator, args, kwargs)
        else:
            out = self._skip_or_compute(self.skipper, operator, args, kwargs, tensors, keys)
        created = self._account(operator, tensors, keys, out, path)
        if recorder.places.has_rivals:
            recorder.places.follow(operator.name, keys, created)
        if self.steering.arbitrary or role_of(operator) == "draws":
            self.steering.operator(operator, args, keys, created + written, path)
        recorder.operator(operator, args, kwargs, tensors, out)
        return out

    def _skip_or_compute(
        self,
        skipper: Skipper,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        keys: list[int],
    ) -> Any:
        moved = self.isolation.moved
        if moved and not operator.rearranges and not moved.keys().isdisjoint(keys):
            args, kwargs = map_tensors(self.isolation.redirect, (args, kwargs))
            tensors = tensors_in((*args, *kwargs.values()))
            keys = list(map(storage_id, tensors))
        skipper.initializing = self.recorder.initializing
        return skipper.run(operator, args, kwargs, tensors, keys, partial(self._compute, operator))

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

    def _account(
        self, operator: Operator, tensors: list[Tensor], keys: list[int], out: Any, path: str
    ) -> list[int]:
        """Notes the storages that an operator has made or grown, and returns the new ones."""
        meter, created = self.meter, []
        has_grown, may_be_older = False, operator.writes or operator.name == "set_"
        for result in [out] if type(out) in (Tensor, Placeholder) else self._results(operator, out):
            if (key := storage_id(result)) in keys:
                has_grown = meter.follow_resize(result) or has_grown
            elif key in meter.alive or (may_be_older and self._is_known(key)):
                continue
            elif self.recorder.initializing:  # a lazy layer's weights
                self.expected.add(key)
            elif type(result) is not Tensor or result.layout is torch.strided:
                self._allocate(result, operator, path)
                created.append(key)
            else:
                for part in self._results(operator, [result]):
                    if storage_id(part) not in meter.alive:
                        self._allocate(part, operator, path)
        if created or has_grown:
            meter.moments.append((meter.live_bytes, self.recorder.phase, path))
        return created

    def _is_known(self, key: int) -> bool:
        return key in self.expected or key in self.isolation.borrowed or bool(self._moved_from(key))

    def _moved_from(self, key: int) -> int | None:
        """The user's storage that this one has replaced at a write."""
        return next((old for old, new in self.isolation.moved.items() if new._cdata == key), None)

    def _results(self, operator: Operator, out: Any) -> Iterator[Tensor]:
        for result in tensors_in([out]):
            if self.is_ordinary(result) or result.is_quantized:
                yield result
            elif (parts := inner_tensors(result)) is not None:
                yield from self._results(operator, parts)
            else:
                self.unmeasured.append(operator.label)

    def _allocate(self, tensor: Tensor, operator: Operator, path: str) -> None:
        storage = tensor.untyped_storage()
        self.meter.allocate(storage, path)
        key = storage._cdata  # an earlier storage may have had it
        self.steering.arbitrary.pop(key, None)
        self.signs.blank.pop(key, None)
        if operator.name in _BLANKS:
            self.signs.made(operator, tensor, key)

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
