"""Records each layer's calls, with the shapes that go in and out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo._compat.modules import is_about_to_initialize
from vmapinfo._compat.tensordicts import is_tensor_collection
from vmapinfo._resolve.describe import tensordict_keys
from vmapinfo._summary.layer import Shape
from vmapinfo._trace.flow import Entry, FlowRecorder
from vmapinfo._trace.places import PlaceFinder
from vmapinfo._trace.position import Call, Position
from vmapinfo._trace.records import Records, Stage
from vmapinfo._trace.values import Named, survey
from vmapinfo._trace.wiring.callers import has_wiring
from vmapinfo._trace.wiring.recorder import WiringRecorder


class FailedCall(NamedTuple):
    """A call that an error came out of, with what the layer was given."""

    error: Exception
    call: Call
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first_argument(self) -> Any:
        return next(iter((*self.args, *self.kwargs.values())), None)


class Recorder:
    """Keeps the calls of one run, and the records of the layers that they belong to."""

    def __init__(
        self, places: PlaceFinder, position: Position, flow: FlowRecorder, records_wiring: bool
    ) -> None:
        self.places, self._position, self._flow = places, position, flow
        self._records_wiring = records_wiring
        self.records = Records()
        self.outermost: list[Call] = []
        self.failed: list[FailedCall] = []  # that the last error came out of, innermost first
        self.bug: Exception | None = None
        self._calls: list[Call] = []
        self._ran: set[int] = set()

    def release(self) -> None:
        """The calls go into the trace, which must not keep the copy alive."""
        self.failed = []
        del self.places
        for call in self._calls:
            del call.module

    def has_run(self, module: nn.Module | None) -> bool:
        return id(module) in self._ran

    def observe(
        self, module: nn.Module, run: Callable[..., Any], direct: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._ran.add(id(module))
        running = self._position.running()
        if running and running[-1].node.first is not None:  # a second place keeps no children
            call = running[-1]
            was_in_forward, outer = call.in_forward, call.module
            call.module, call.in_forward = module, direct
            try:
                return run(*args, **kwargs)
            finally:
                call.module, call.in_forward = outer, was_in_forward
        caller = running[-1].wiring if running else None
        if caller and not caller.pause():
            caller = None
        try:
            in_keys, out_keys = tensordict_keys(module)
            shapes, inputs = survey((args, kwargs) if kwargs else args, in_keys)
            entry = self._flow.enter(inputs)
            call = self._enter(module, running, shapes, direct)
        except Exception as bug:
            self.bug = self.bug or bug
            raise
        has_returned = False
        try:
            if direct and call.wiring:
                result = call.wiring.run(run, *args, **kwargs)
            else:
                result = run(*args, **kwargs)
            has_returned = True
            if self._position.stage is Stage.FORWARD:
                results = self._leave(call, result, out_keys, inputs, entry)
                if caller:
                    caller.layer(call, args, kwargs, results)
            return result
        except Exception as error:
            if has_returned:
                self.bug = self.bug or error
            elif (
                self._position.stage is Stage.FORWARD
            ):  # a checkpoint ends its recomputation with an error
                if self.failed and not _follows_from(error, self.failed[0].error):
                    self.failed.clear()  # the forward has caught that one
                self.failed.append(FailedCall(error, call, args, kwargs))
            raise
        finally:
            running.pop()
            self._position.mark_nodes(running)
            if call.wiring:
                self.bug, call.wiring = self.bug or call.wiring.bug, None
            if caller:
                caller.resume()

    def _enter(
        self, module: nn.Module, running: list[Call], shapes: tuple[Shape, ...], direct: bool
    ) -> Call:
        places = self.places.of_module[id(module)]
        node = places[0]
        if len(places) > 1:
            node = self.places.locate(module, ((c.node, c.turns) for c in reversed(running)))
        call = Call(node, module, self.records.at(node.path), shapes, direct)
        if self._position.stage is Stage.FORWARD:  # and no recomputation
            record = call.record
            if not record.calls:
                record.order, record.input_shapes = len(self.records) - 1, shapes
                if self._records_wiring and node.first is None and has_wiring(module):
                    call.wiring = WiringRecorder(call, self._position)
            record.calls += 1
            if self._position.is_training and torch.is_grad_enabled():
                record.had_grad = True
            (running[-1].inner if running else self.outermost).append(call)
        running.append(call)
        self._calls.append(call)
        self._position.mark_nodes(running)
        self._position.is_initializing = is_about_to_initialize(module)
        return call

    def _leave(
        self, call: Call, result: Any, out_keys: list[Any], inputs: Named, entry: Entry
    ) -> Named:
        """Returns the tensors that the call has made."""
        call.output_shapes, outputs = survey(result, out_keys)
        record, carried = call.record, set()
        if not isinstance(result, Tensor):
            carried = {id(t) for _, t in inputs}
            first = result[0] if type(result) is tuple and result else result
            if record.calls == 1 and not out_keys and is_tensor_collection(first):
                named = outputs if first is result else survey(first)[1]
                record.result_keys = tuple([key for key, t in named if id(t) not in carried])
        if not record.output_shapes:
            record.output_shapes = call.output_shapes
        made = [pair for pair in outputs if id(pair[1]) not in carried] if carried else outputs
        if call.inner:
            self._flow.leave(call.node.path, entry, [tensor for _, tensor in made])
        else:
            self._flow.layer(call.node.path, entry, [tensor for _, tensor in made], call.wrote)
        if out_keys:
            self._flow.name(outputs)
        return made


def _follows_from(error: BaseException | None, earlier: BaseException) -> bool:
    while error is not None and error is not earlier:
        error = error.__context__
    return error is earlier
