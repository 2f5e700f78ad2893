"""Sees every operator of a run: guards the user's memory, counts, and skips what it can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from vmapinfo.compat.operators import Operator
from vmapinfo.compat.tensors import is_dense, storage_id
from vmapinfo.isolate.guard import Guard
from vmapinfo.isolate.isolation import Isolation
from vmapinfo.trace.calls import Recorder
from vmapinfo.trace.skip.placeholder import Placeholder
from vmapinfo.trace.skip.skipper import Skipper


class Tracer(Guard):
    def __init__(self, isolation: Isolation, recorder: Recorder, skipper: Skipper | None) -> None:
        super().__init__(isolation)
        self.recorder = recorder
        self.skipper = skipper
        self.used: set[int] = set()  # storages that operators have read
        self.parameters: dict[int, Tensor] = {}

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
        if operator.is_view and type(source := args[0]) is Tensor and not self.isolation.moved:
            out = op(*args, **kwargs)  # the commonest operator by far, under vmap
            self.used.add(storage_id(source))
            self.recorder.operator(operator, args, kwargs, tensors, out)
            return out
        storages = []
        for tensor in tensors:
            if type(tensor) is not Placeholder:
                storages.append(storage_id(tensor))
                if type(tensor) is nn.Parameter:
                    self.parameters[storages[-1]] = tensor
        self.used.update(storages)
        out = NotImplemented
        is_real_view = operator.is_view and len(storages) == len(tensors)
        if self.skipper and not is_real_view:
            initializing = self.recorder.initializing
            out = self.skipper.skip(op, operator, args, kwargs, tensors, storages, initializing)
        if out is NotImplemented:
            out = super().handle(op, operator, args, kwargs, tensors)
            if self.skipper and not is_real_view:
                self.skipper.computed(operator, storages, out)
        self.recorder.operator(operator, args, kwargs, tensors, out)
        return out
