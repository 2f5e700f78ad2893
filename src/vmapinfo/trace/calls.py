"""Records each layer's calls, and credits each operator to the layer that it belongs to."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo.compat.containers import tensors_in
from vmapinfo.compat.dispatch import next_node_number, running_node_number
from vmapinfo.compat.modules import CALL, class_method, is_about_to_initialize
from vmapinfo.compat.operators import Operator
from vmapinfo.compat.tensordicts import is_tensor_collection
from vmapinfo.compat.tensors import view_base
from vmapinfo.layer import Shape
from vmapinfo.report import Flow, Phase
from vmapinfo.resolve.describe import tensordict_keys
from vmapinfo.resolve.tree import Node
from vmapinfo.trace.flow import Arrivals, FlowRecorder, arrivals
from vmapinfo.trace.macs import formula_for
from vmapinfo.trace.places import PlaceFinder
from vmapinfo.trace.usage import UsageWatcher
from vmapinfo.trace.values import Named, survey


class Stage(Enum):
    """The part of a step that is running."""

    FORWARD = ("forward", "forward", True)
    OBJECTIVE = ("objective", "forward", False)
    BACKWARD = ("backward pass", "backward", True)
    OPTIMIZER = ("optimizer step", "optimizer step", False)

    def __init__(self, title: str, phase: Phase, is_counted: bool) -> None:
        self.title = title  # as an error calls it
        self.phase = phase  # as the memory's timeline does
        self.is_counted = is_counted  # whether its MACs are the model's


@dataclass(slots=True)
class Record:
    """One layer's figures over a run. The shapes are those of its first call."""

    order: int | None = None
    calls: int = 0
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    result_keys: tuple[str, ...] = ()
    macs: int = 0
    uncounted: tuple[str, ...] = ()
    backward_macs: int = 0
    uncounted_backward: tuple[str, ...] = ()
    saved_bytes: int = 0

    def add(self, stage: Stage, work: str, macs: int | None) -> None:
        """Without ``macs``, the work is listed as uncounted."""
        if stage is Stage.FORWARD:
            self.macs += macs or 0
            if macs is None and work not in self.uncounted:
                self.uncounted += (work,)
        else:
            self.backward_macs += macs or 0
            if macs is None and work not in self.uncounted_backward:
                self.uncounted_backward += (work,)


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """One call of a layer. ``module`` is the copy that ran, until the recorder lets go of it."""

    node: Node
    module: nn.Module
    record: Record
    input_shapes: tuple[Shape, ...]
    in_forward: bool  # past its pre-hooks
    output_shapes: tuple[Shape, ...] = ()
    turns: dict[int, int] = field(default_factory=dict)  # calls of each module with several places
    inner: list[Call] = field(default_factory=list)
    wrote: bool = False


class FailedCall(NamedTuple):
    """A call that an error came out of, with what the layer was given."""

    error: Exception
    call: Call
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def first_argument(self) -> Any:
        return next(iter((*self.args, *self.kwargs.values())), None)


class _CallImpl(partial[Any]):
    """Stands in for a module's ``_call_impl``. Its first argument is the module."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _plain(CALL, self.args[0], memo)


def _plain(method: str, module: nn.Module, memo: dict[int, Any]) -> Any:
    """A forward may copy its own layers, as MAML does. Those copies are not recorded."""
    return class_method(memo.get(id(module), module), method)


class _Forward:
    """Stands in for ``forward``, which some code calls directly or inspects."""

    def __init__(self, recorder: Recorder, observe: Callable[..., Any], module: nn.Module) -> None:
        self._recorder, self._observe = recorder, observe
        self._module, self._own = module, vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        # Looked up each time, because a lazy layer changes its class.
        return self._own or class_method(self._module, "forward")

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self._own, memo) if self._own else _plain("forward", self._module, memo)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._recorder.enter_forward(self._module):
            return self.__wrapped__(*args, **kwargs)
        return self._observe(self._module, self.__wrapped__, True, *args, **kwargs)


class Recorder:
    """Keeps the calls and records of one run, and knows which layer and stage are running."""

    def __init__(
        self, places: PlaceFinder, watcher: UsageWatcher | None, is_training: bool
    ) -> None:
        self.places, self.watcher = places, watcher
        self.is_training = is_training
        self.stage = Stage.FORWARD
        self.flow = FlowRecorder()
        self.records: dict[str, Record] = {}
        self.outermost: list[Call] = []
        self.is_initializing = False  # while a lazy layer makes its weights
        self.failed: list[FailedCall] = []  # that the last error came out of, innermost first
        self.bug: Exception | None = None
        self.backward_path = ""  # the layer that the backward pass has reached
        self._calls: list[Call] = []
        self._main: list[Call] = []
        self._running = {threading.get_ident(): self._main}  # in each thread of the run
        self._ran: set[int] = set()
        # In a backward pass no layer is running. The number of a node tells which one made it.
        self._first_nodes: list[int] = [0]
        self._node_owners: list[str] = [""]

    def attach(self, observe: Callable[..., Any]) -> None:
        """Sends every call of the copy's layers through ``observe``, which ends in our own."""
        for module in self.places.modules:
            state = module.__dict__
            state[CALL] = _CallImpl(
                observe, module, getattr(type(module), CALL).__get__(module), False
            )
            if not isinstance(module, torch.jit.ScriptModule):
                state["forward"] = _Forward(self, observe, module)

    def detach(self) -> Flow:
        """Ends the recording, and returns the way that the data took."""
        self._running.clear()
        for module in self.places.modules:
            module.__dict__.pop(CALL, None)
            if type(forward := module.__dict__.pop("forward", None)) is _Forward and forward._own:
                module.__dict__["forward"] = forward._own
        return self.flow.finish()

    def release(self) -> None:
        """The calls go into the trace, which must not keep the copy alive."""
        self.failed, self.watcher = [], None
        del self.places
        for call in self._calls:
            del call.module

    def has_this_thread(self) -> bool:
        return threading.get_ident() in self._running

    @contextmanager
    def adding_this_thread(self, callers: list[Call]) -> Iterator[None]:
        self._running[thread := threading.get_ident()] = list(callers)
        try:
            yield
        finally:
            self._running.pop(thread, None)

    def running(self) -> list[Call]:
        """This thread's calls that have not returned, outermost first."""
        return self._running.get(threading.get_ident(), self._main)

    def has_run(self, module: nn.Module | None) -> bool:
        return id(module) in self._ran

    def path(self) -> str:
        """The layer that the present operator belongs to."""
        if running := self._main if len(self._running) == 1 else self.running():
            return running[-1].node.path
        if self.stage is not Stage.BACKWARD:
            return ""
        self.backward_path = self.owner_of(running_node_number())
        return self.backward_path

    def enter_forward(self, module: nn.Module) -> bool:
        """Whether this forward belongs to a call that is being recorded, and is not one itself."""
        running = self._running.get(threading.get_ident())
        if running and running[-1].module is module and not running[-1].in_forward:
            running[-1].in_forward, self.is_initializing = True, False
            return True
        return False

    def owner_of(self, node_number: int | None) -> str:
        if node_number is None or node_number >= next_node_number():  # a gradient's accumulator
            return ""
        return self._node_owners[bisect.bisect_right(self._first_nodes, node_number) - 1]

    def record_at(self, path: str) -> Record:
        return self.records.get(path) or self.records.setdefault(path, Record())

    def observe(
        self, module: nn.Module, run: Callable[..., Any], direct: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._ran.add(id(module))
        running = self.running()
        if running and running[-1].node.first is not None:  # a second place keeps no children
            call = running[-1]
            was_in_forward, outer = call.in_forward, call.module
            call.module, call.in_forward = module, direct
            try:
                return run(*args, **kwargs)
            finally:
                call.module, call.in_forward = outer, was_in_forward
        try:
            in_keys, out_keys = tensordict_keys(module)
            shapes, inputs = survey((args, kwargs) if kwargs else args, in_keys)
            sources = arrivals(inputs)
            call = self._enter(module, running, shapes, direct)
        except Exception as bug:
            self.bug = self.bug or bug
            raise
        has_returned = False
        try:
            result = run(*args, **kwargs)
            has_returned = True
            return self._leave(call, result, out_keys, inputs, sources)
        except Exception as error:
            if has_returned:
                self.bug = self.bug or error
            elif self.stage is Stage.FORWARD:  # a checkpoint ends its recomputation with an error
                if self.failed and not _follows_from(error, self.failed[0].error):
                    self.failed.clear()  # the forward has caught that one
                self.failed.append(FailedCall(error, call, args, kwargs))
            raise
        finally:
            running.pop()
            if self.is_training:
                self._mark_nodes(running)

    def _enter(
        self, module: nn.Module, running: list[Call], shapes: tuple[Shape, ...], direct: bool
    ) -> Call:
        places = self.places.of_module[id(module)]
        node = places[0]
        if len(places) > 1:
            node = self.places.locate(module, ((c.node, c.turns) for c in reversed(running)))
        call = Call(node, module, self.record_at(node.path), shapes, direct)
        if self.stage is Stage.FORWARD:  # and no recomputation
            record = call.record
            if not record.calls:
                record.order, record.input_shapes = len(self.records) - 1, shapes
            record.calls += 1
            (running[-1].inner if running else self.outermost).append(call)
        running.append(call)
        self._calls.append(call)
        if self.is_training:
            self._mark_nodes(running)
        self.is_initializing = is_about_to_initialize(module)
        return call

    def _mark_nodes(self, running: list[Call]) -> None:
        if running is self._main:  # each thread numbers its own nodes
            self._first_nodes.append(next_node_number())
            self._node_owners.append(running[-1].node.path if running else "")

    def _leave(
        self, call: Call, result: Any, out_keys: list[Any], inputs: Named, sources: Arrivals
    ) -> Any:
        if self.stage is not Stage.FORWARD:
            return result
        passes_through = isinstance(result, Tensor) and id(result) in [id(t) for _, t in inputs]
        # So that the flow can tell the result from the input, it becomes a view.
        if passes_through and not (call.inner or call.wrote or result.is_nested):
            result = result[...] if result.layout is torch.strided else result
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
        if not call.inner:
            self.flow.layer(
                call.node.path, sources, [t for _, t in outputs if id(t) not in carried]
            )
        if out_keys:
            self.flow.name(outputs)
        return result

    def count(self, label: str, macs: int | None) -> None:
        """Credits an operator's MACs to the running layer. None means that they are not known."""
        if self.stage.is_counted:
            self.record_at(self.path()).add(self.stage, label, macs)

    def follow(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        out: Any,
    ) -> None:
        """Shows an operator of the forward to what follows the data."""
        running = self._main if len(self._running) == 1 else self.running()
        if not running or self.stage is not Stage.FORWARD:
            return
        call = running[-1]
        if self.watcher:
            self.watcher.operator(call.node.path, operator, args, kwargs, tensors, out)
        if operator.writes:
            call.wrote = True
        if call.node.children or call.inner:
            results = tensors_in([out])
            if operator.writes:  # writing to a view changes the whole tensor
                written = operator.written(args, kwargs)
                bases = [b for t in written if (b := view_base(t)) is not None]
                tensors, results = tensors + bases, results + written + bases
            self.flow.operator(
                call.node.path, operator.name, bool(formula_for(operator)), tensors, results
            )


def _follows_from(error: BaseException | None, earlier: BaseException) -> bool:
    while error is not None and error is not earlier:
        error = error.__context__
    return error is earlier
