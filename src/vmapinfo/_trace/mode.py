"""Sees every operator of a run: guards the user's memory, skips what it can, and keeps count."""

from __future__ import annotations

import gc
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._compat.containers import map_tensors, tensors_in
from vmapinfo._compat.dispatch import running_node
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.tensors import inner_tensors, is_dense
from vmapinfo._isolate.guard import Guard
from vmapinfo._trace.calls import Recorder
from vmapinfo._trace.copying import RunCopy
from vmapinfo._trace.doubts import BLANKS, Steering, UnseenWork
from vmapinfo._trace.flow import FlowRecorder
from vmapinfo._trace.gpu import Gpu
from vmapinfo._trace.macs import count_macs
from vmapinfo._trace.placeholder import CannotSkip, Placeholder, view_of_placeholder
from vmapinfo._trace.places import PlaceFinder
from vmapinfo._trace.position import Position
from vmapinfo._trace.records import Stage
from vmapinfo._trace.skip.recipes import Signature
from vmapinfo._trace.skip.verifier import fail_on_the_host
from vmapinfo._trace.storages import Origin, Storage
from vmapinfo._trace.usage import UsageWatcher

_STRIDED, _FORWARD = torch.strided, Stage.FORWARD


@dataclass(eq=False, repr=False)
class Outside:
    """The tensors that a run has used, which are no counted weight, no input and no result."""

    nbytes: Counter[torch.device] = field(default_factory=Counter)
    params: int = 0  # the elements of the parameters among them
    takes_gradients: bool = False  # some require grad, and are the user's own


class Tracer(Guard):
    """The dispatch mode of one run. It sits below vmap, so its tensors hold all members."""

    def __init__(
        self,
        copy: RunCopy,
        is_training: bool,
        gpu: Gpu | None,
        follows_all: bool,
        earlier: Tracer | None,
    ) -> None:
        """``earlier`` has traced the step before on the same copy."""
        super().__init__(copy)
        self.storages, self.skipper, self._copy = copy.storages, copy.skipper, copy
        self.position = Position(is_training)
        self.flow = FlowRecorder()
        places = PlaceFinder(copy.resolved.nodes, copy.copier, copy.storages)
        self.recorder = Recorder(places, self.position, self.flow, records_wiring=not earlier)
        self.watcher = None if earlier else UsageWatcher(copy, follows_all)
        self.unseen = UnseenWork(self.position)
        self.steering = Steering(self.position, copy.storages)
        self.read: set[Storage] = set()  # that an operator has computed with
        self.viewed: set[Storage] = set()
        self.is_on_cuda = copy.device.type == "cuda"
        self.plan = None
        if gpu:
            from vmapinfo._trace.gpu.plan import Plan

            self.plan = Plan(gpu, emulates_cuda=not self.is_on_cuda)
        self.outside: Outside = earlier.outside if earlier else Outside()
        self.may_lack_a_gradient = False  # of a frozen convolution, which a CPU kernel makes anyway
        self.has_backward = False  # inside the forward
        self.unmeasured: list[str] = []  # operators whose results' memory is not known
        self.bug: Exception | None = None  # raised by our own code, not by the forward
        self.lock = threading.RLock()
        self._kernel_error: Exception | None = None
        self._imported = len(sys.modules)

    def close(self) -> None:
        with self.lock:
            super().close()
        self.position.close()

    def release(self) -> None:
        self.recorder.release()
        self.watcher = None

    def is_ordinary(self, tensor: Tensor) -> bool:
        return type(tensor) is Placeholder or is_dense(tensor)

    def handle(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        with self.lock:
            if not self._is_open:
                return operator.overload(*args, **kwargs)
            try:
                if operator.is_view:
                    return self._view(operator, args, kwargs, tensors)
                return self._operator(operator, args, kwargs, tensors)
            except Exception as error:
                if error is not self._kernel_error and not isinstance(error, CannotSkip):
                    self.bug = self.bug or error
                self._kernel_error = None
                raise

    def _compute(self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            if operator.is_view and type(args[0]) is Placeholder:
                return view_of_placeholder(operator.overload, args, kwargs)
            if self.is_on_cuda:
                fail_on_the_host(operator, args, kwargs)
            if not (operator.writes or self.isolation.moved):
                return operator.overload(*args, **kwargs)
            return super().handle(operator, args, kwargs, tensors_in((*args, *kwargs.values())))
        except Exception as error:
            self._kernel_error = error
            raise

    def _view(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        out = self._compute(operator, args, kwargs)
        storage = self.storages.of(source := args[0])
        self.viewed.add(storage)
        if storage.origin is None:
            if operator.name == "lift_fresh" and is_dense(source):  # torch.tensor, or from_numpy
                self.unseen.arrived(source, is_literal=True)
                self.steering.fixed[storage] = None
                self.storages.allocate(storage, self.position.path())
            elif source.requires_grad:
                self._meet(source, storage)
        self._follow(operator, args, kwargs, tensors, [storage], out)
        return out

    def _operator(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        recorder, storage_of = self.recorder, self.storages.of
        if self._imported != len(sys.modules):
            # An import leaves cycles that hold the callers' frames, and so their tensors.
            gc.collect(0)
            self._imported = len(sys.modules)
        if self.plan:
            operator = self.plan.operator_for(operator)
        given = list(map(storage_of, tensors))
        written = given[:1] if operator.is_in_place else []
        if operator.writes and not written:
            written = list(map(storage_of, operator.written(args, kwargs)))
        self.read.update(given)
        for at, storage in enumerate(given):
            if storage.origin is None:
                self._meet(tensors[at], storage)
            elif storage in self.unseen.blanks:
                self.unseen.follow(operator, kwargs, storage, storage in written)
        out, signature = self._run(operator, args, kwargs, tensors, given)
        # A skipped write makes no storage, and grows none.
        created = [] if signature and not signature.created else self._measure(operator, given, out)
        if signature and operator.name == "convolution_backward" and args[0].is_cpu:
            _, for_weight, for_bias = args[-1]
            self.may_lack_a_gradient |= for_bias and not (for_weight or self.plan)
        if self.plan:
            self.plan.follow(operator, args, self.storages.meter, self.position)
        if recorder.places.has_rivals:
            recorder.places.follow(operator, given, created)
        self.steering.follow(operator, args, given, created, written)
        macs = signature.macs if signature else None
        if macs is None:
            macs = count_macs(operator, args, kwargs, tensors, out)
        if macs != 0 and (stage := self.position.stage).is_counted:
            recorder.records.at(self.position.path()).add(stage, operator.label, macs)
        self._follow(operator, args, kwargs, tensors, given, out)
        return out

    def _follow(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        given: list[Storage],
        out: Any,
    ) -> None:
        """Shows an operator of the forward to what follows the data."""
        if not (running := self.position.running()) or self.position.stage is not _FORWARD:
            return
        call = running[-1]
        if running_node() is not None:
            self.has_backward = True
        if self.watcher:
            self.watcher.operator(call.node.path, operator, args, kwargs, tensors, given, out)
        if operator.writes:
            call.wrote = True
        if call.node.children or call.inner:
            function = self.position.function
            self.flow.operator(call.node.path, function, operator, args, kwargs, tensors, out)

    def _run(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        given: list[Storage],
    ) -> tuple[Any, Signature | None]:
        """The operator's result, and its signature if it was skipped."""
        skipper = self.skipper
        if skipper is None:
            return self._compute(operator, args, kwargs), None
        if self.isolation.moved and self.isolation.needs_redirect(operator, tensors):
            # Recipes must read a weight that was written to from its copy.
            args, kwargs = map_tensors(self.isolation.redirect, (args, kwargs))
            tensors = tensors_in((*args, *kwargs.values()))
            given = list(map(self.storages.of, tensors))
        needs_memory = self.position.is_initializing
        if signature := skipper.plan(operator, args, kwargs, tensors, given, needs_memory):
            return skipper.skip(signature, tensors, given), signature
        return skipper.compute(operator, args, kwargs, tensors, given, self._compute), None

    def on_its_device(self) -> AbstractContextManager[None]:
        """For each thread of the run."""
        return self.plan.on_its_device() if self.plan else nullcontext()

    def _meet(self, tensor: Tensor, storage: Storage) -> None:
        """The first use of a storage that the run did not make, and that is not counted."""
        storage.origin = Origin.OTHER
        if (original := self._copy.moved_from.get(storage)) is not None:
            self.read.add(original)
            return
        if self.position.is_initializing:
            return
        outside, stage = self.outside, self.position.stage
        if tensor.requires_grad and storage not in self._copy.own:
            outside.takes_gradients = True
        if isinstance(tensor, nn.Parameter) and stage.is_counted and not tensor.is_meta:
            outside.params += tensor.numel()
        if self.is_ordinary(tensor) and stage is not Stage.OPTIMIZER:
            outside.nbytes[tensor.device] += min(tensor.untyped_storage().nbytes(), tensor.nbytes)
            if storage not in self._copy.own:
                self.unseen.arrived(tensor, is_literal=False)

    def _measure(self, operator: Operator, given: list[Storage], out: Any) -> list[Storage]:
        """Measures the storages that an operator has made or grown, and returns the new ones."""
        storages, path, created, nbytes = self.storages, self.position.path(), [], 0
        is_plain = type(out) is Placeholder or (type(out) is Tensor and out.layout is _STRIDED)
        for result in (out,) if is_plain else self._results(operator, out):
            storage = storages.of(result)
            if made := storage.allocation:
                # A write may grow its target, as ``out=`` does.
                if storage in given and result.untyped_storage().nbytes() != made.nbytes:
                    nbytes += storages.allocate(storage, made.path)
            elif storage.origin or storage in self._copy.own or storage in self._copy.moved_from:
                continue
            elif self.position.is_initializing or operator.name == "_efficientzerotensor":
                # A lazy layer's weights, or a tangent that has no memory.
                storage.origin = Origin.COUNTED
            else:
                nbytes += storages.allocate(storage, path)
                created.append(storage)
                if operator.name in BLANKS:
                    self.unseen.made(result, storage, BLANKS[operator.name])
        if nbytes:
            storages.meter.end_moment(self.position.stage.phase, path)
        return created

    def _results(self, operator: Operator, out: Any) -> Iterator[Tensor]:
        for result in tensors_in([out]):
            if self.is_ordinary(result) or result.is_quantized:
                yield result
            elif (parts := inner_tensors(result)) is not None:
                yield from self._results(operator, parts)
            else:
                self.unmeasured.append(operator.label)

    def returned(self, tensors: list[Tensor]) -> None:
        """The forward's results, which count as read."""
        results = list(map(self.storages.of, tensors))
        self.read.update(results)
        for tensor, storage in zip(tensors, results, strict=True):
            if storage.origin is None:
                self._meet(tensor, storage)
        self.unseen.returned(results)
        if self.watcher:
            self.watcher.returned([tensor for tensor in tensors if self.is_ordinary(tensor)])

    def has_this_thread(self) -> bool:
        return self.position.has_this_thread()

    def _for_another_thread(self) -> list[AbstractContextManager[None]]:
        callers = list(self.position.running())
        return [self.position.adding_this_thread(callers), self.on_its_device()]

    def observe(self, *args: Any, **kwargs: Any) -> Any:
        """Records a layer's call, also from a thread that was running before the forward."""
        if self.position.has_this_thread():
            return self.recorder.observe(*args, **kwargs)
        return self.joining(self.recorder.observe)(*args, **kwargs)
