"""Sees every operator of a run: guards the user's memory, counts, and skips what it can."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from vmapinfo import internals
from vmapinfo.trace.calls import Recorder
from vmapinfo.trace.operators import Operator, describe, tensors_in
from vmapinfo.trace.placeholder import Placeholder
from vmapinfo.trace.skipping import Skipper
from vmapinfo.trace.twin import Twin


class Guard(internals.OperatorMode):
    """Runs operators so that none of them writes to the user's tensors."""

    def __init__(self, twin: Twin) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.twin = twin

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operator = describe(op)
        if operator.is_view:  # most operators are views, and these take one tensor
            tensors = [args[0]]
        else:
            tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        # Tensors made in inference mode bypass the stage that takes such operators apart.
        if operator.composite and tensors and all(map(_is_ordinary, tensors)):
            with self:
                return operator.composite(*args, **kwargs)
        if operator.name == "cond" and operator.is_higher_order:
            with self:
                return (args[1] if args[0] else args[2])(*args[3])
        return self.handle(op, operator, args, kwargs, tensors)

    def handle(
        self,
        op: Any,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> Any:
        twin = self.twin
        if operator.writes:
            for target in operator.written(args, kwargs):
                twin.before_write(internals.storage_id(target), target)
        if twin.moved and not operator.rearranges:
            if any(internals.storage_id(tensor) in twin.moved for tensor in tensors):
                args = twin.redirect(args)
                kwargs = {name: twin.redirect(value) for name, value in kwargs.items()}
        return op(*args, **kwargs)


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) is Placeholder or internals.is_dense(tensor)


class Tracer(Guard):
    def __init__(self, twin: Twin, recorder: Recorder, skipper: Skipper | None) -> None:
        super().__init__(twin)
        self.recorder = recorder
        self.skipper = skipper
        self.used: set[int] = set()  # storages that operators have read
        self.parameters: dict[int, Tensor] = {}

    def handle(
        self,
        op: Any,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
    ) -> Any:
        if operator.is_view and type(source := args[0]) is Tensor and not self.twin.moved:
            out = op(*args, **kwargs)  # the commonest operator by far, under vmap
            self.used.add(internals.storage_id(source))
            self.recorder.operator(operator, args, kwargs, tensors, out)
            return out
        storages = []
        for tensor in tensors:
            if type(tensor) is not Placeholder:
                storages.append(internals.storage_id(tensor))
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
