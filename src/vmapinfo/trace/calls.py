"""Records each layer's calls, and credits each operator to the layer that is running."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.compat.containers import tensors_in
from vmapinfo.compat.modules import CALL
from vmapinfo.compat.operators import Operator
from vmapinfo.compat.tensors import is_lazy, view_base
from vmapinfo.layer import Shape
from vmapinfo.resolve.describe import tensordict_keys
from vmapinfo.resolve.node import Node
from vmapinfo.trace.flow import Arrivals, FlowRecorder, arrivals
from vmapinfo.trace.macs import count_macs, formula_for
from vmapinfo.trace.placing import PlaceFinder
from vmapinfo.trace.values import Named, survey


@dataclass(slots=True)
class Record:
    """One place's share of a run. The shapes are those of its first call."""

    calls: int = 0
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    macs: int = 0
    uncounted: tuple[str, ...] = ()


@dataclass(slots=True)
class Call:
    node: Node
    module: nn.Module
    record: Record
    input_shapes: tuple[Shape, ...]
    in_forward: bool
    output_shapes: tuple[Shape, ...] = ()
    turns: dict[int, int] = field(default_factory=dict)
    inner: list[Call] = field(default_factory=list)
    wrote: bool = False


class _Forward:
    """Stands in for ``forward``, which some code calls directly or inspects."""

    def __init__(self, recorder: Recorder, module: nn.Module) -> None:
        self._recorder, self._module, self._own = recorder, module, vars(module).get("forward")

    @property
    def __wrapped__(self) -> Any:
        # Looked up each time, because a lazy layer changes its class.
        module = self._module
        return self._own or type(module).forward.__get__(module, type(module))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recorder, module = self._recorder, self._module
        running = recorder.running
        if running and running[-1].module is module and not running[-1].in_forward:
            running[-1].in_forward, recorder.initializing = True, False
            return self.__wrapped__(*args, **kwargs)
        return recorder.observe(module, self.__wrapped__, True, *args, **kwargs)


class Recorder:
    def __init__(self, places: PlaceFinder) -> None:
        self.places = places
        self.flow = FlowRecorder()
        self.records: dict[str, Record] = {}
        self.outermost: list[Call] = []
        self.running: list[Call] = []
        self.ran: set[int] = set()
        self.initializing = False
        self.failure: tuple[BaseException, Call] | None = None
        self.mode: AbstractContextManager[Any] = nullcontext()
        self._threads = {threading.get_ident()}
        self._one_thread_at_a_time = threading.Lock()
        for module in places.modules:
            state = module.__dict__
            call = getattr(type(module), CALL).__get__(module)
            state[CALL] = partial(self.observe, module, call, False)
            if not isinstance(module, torch.jit.ScriptModule):
                state["forward"] = _Forward(self, module)

    def detach(self) -> None:
        self.mode = nullcontext()
        for module in self.places.modules:
            del module.__dict__[CALL]
            module.__dict__.pop("forward", None)

    def observe(
        self, module: nn.Module, run: Callable[..., Any], direct: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        if threading.get_ident() not in self._threads:
            return self._observe_in_worker(module, run, direct, args, kwargs)
        self.ran.add(id(module))
        running = self.running
        if running and running[-1].node.first is not None:  # a second place keeps no children
            call = running[-1]
            was_in_forward, outer = call.in_forward, call.module
            call.module, call.in_forward = module, direct
            try:
                return run(*args, **kwargs)
            finally:
                call.module, call.in_forward = outer, was_in_forward
        places = self.places.of_module[id(module)]
        node = places[0]
        if len(places) > 1:
            node = self.places.locate(module, ((c.node, c.turns) for c in reversed(running)))
        in_keys, out_keys = tensordict_keys(module)
        shapes, inputs = survey((args, kwargs) if kwargs else args, in_keys)
        sources = arrivals(inputs)
        record = self.records.get(node.path) or self.records.setdefault(
            node.path, Record(0, shapes)
        )
        record.calls += 1
        call = Call(node, module, record, shapes, direct)
        (running[-1].inner if running else self.outermost).append(call)
        running.append(call)
        self.initializing = bool(module._forward_pre_hooks) and any(
            is_lazy(p)
            for p in (*module._parameters.values(), *module._buffers.values())
            if p is not None
        )
        try:
            return self._leave(call, run(*args, **kwargs), out_keys, inputs, sources)
        except Exception as error:
            if self.failure is None or not _follows_from(error, self.failure[0]):
                self.failure = (error, call)
            raise
        finally:
            running.pop()

    def _observe_in_worker(
        self, module: nn.Module, run: Any, direct: bool, args: Any, kwargs: Any
    ) -> Any:
        """A forward may hand layers to threads, where the mode has to be entered anew."""
        with self._one_thread_at_a_time, torch.no_grad(), self.mode:
            self._threads.add(threading.get_ident())
            try:
                return self.observe(module, run, direct, *args, **kwargs)
            finally:
                self._threads.remove(threading.get_ident())

    def _leave(
        self, call: Call, result: Any, out_keys: list[Any], inputs: Named, sources: Arrivals
    ) -> Any:
        passes_through = isinstance(result, Tensor) and id(result) in [id(t) for _, t in inputs]
        if passes_through and not (call.inner or call.wrote or result.is_nested):
            result = result[...] if result.layout is torch.strided else result  # a mark of its own
        call.output_shapes, outputs = survey(result, out_keys)
        if not call.record.output_shapes:
            call.record.output_shapes = call.output_shapes
        if not call.inner:
            carried = () if isinstance(result, Tensor) else {id(t) for _, t in inputs}
            self.flow.layer(
                call.node.path, sources, [t for _, t in outputs if id(t) not in carried]
            )
        if out_keys:
            self.flow.name(outputs)
        return result

    def operator(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        out: Any,
    ) -> None:
        if not self.running:
            return
        call = self.running[-1]
        if (macs := count_macs(operator, args, kwargs, tensors, out)) is not None:
            call.record.macs += macs
        elif operator.label not in call.record.uncounted:
            call.record.uncounted += (operator.label,)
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
