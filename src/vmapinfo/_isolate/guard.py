"""Runs operators so that none of them writes to the user's tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.containers import map_tensors, tensors_in, tree_leaves
from vmapinfo._compat.dispatch import OperatorMode
from vmapinfo._compat.operators import SEEDS_RNN_DROPOUT, Operator, describe
from vmapinfo._compat.tensors import is_dense
from vmapinfo._isolate.generators import generators_restored
from vmapinfo._isolate.isolation import Isolation

_IS_ALONE = ContextVar("is_alone", default=False)


@contextmanager
def on_one_rank() -> Iterator[None]:
    """Has guards refuse collectives, which the other ranks would never join."""
    distributed = torch.distributed
    is_started = distributed.is_available() and distributed.is_initialized()
    token = _IS_ALONE.set(is_started and distributed.get_world_size() > 1)
    try:
        yield
    finally:
        _IS_ALONE.reset(token)


class Guard(OperatorMode):
    """A dispatch mode that moves borrowed memory to a copy before an operator writes to it."""

    def __init__(self, isolation: Isolation) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.isolation, self._is_alone = isolation, _IS_ALONE.get()
        self._dropout_states: dict[torch.device, Tensor] = {}  # our copies of cuDNN's

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        operator = describe(op)
        if self._is_alone and "c10d" in operator.namespace:
            raise RuntimeError(f"{operator.label} would wait for ranks that do not run the model")
        if operator.dropout_state is not None:
            args = self._with_own_dropout_state(args, operator.dropout_state)
        if operator.is_view:  # most operators are views, and these take one tensor
            tensors = [args[0]]
        elif operator.is_higher_order:  # its tuples may mix sizes with tensors
            tensors = tensors_in(tree_leaves((args, kwargs)))
        else:
            tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        # Tensors made in inference mode bypass the stage that takes such operators apart.
        if operator.composite and tensors and all(map(self.is_ordinary, tensors)):
            with self:
                return operator.composite(*args, **kwargs)
        if operator.may_draw:
            generators_restored.draws += 1
            generators_restored.rnn_seedings += operator.name == SEEDS_RNN_DROPOUT
        return self.handle(operator, args, kwargs, tensors)

    def _with_own_dropout_state(self, args: Sequence[Any], at: int) -> Sequence[Any]:
        """torch keeps one for the whole process, so a call would change later training's masks."""
        if at >= len(args) or not isinstance(state := args[at], Tensor):
            return args
        if state.device not in self._dropout_states:
            self._dropout_states[state.device] = state.clone()
        return (*args[:at], self._dropout_states[state.device], *args[at + 1 :])

    def is_ordinary(self, tensor: Tensor) -> bool:
        """Whether the tensor leaves its operators to torch's own kernels."""
        return is_dense(tensor)

    def handle(
        self, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> Any:
        isolation = self.isolation
        if operator.writes:
            for target in operator.written(args, kwargs):
                isolation.before_write(target)
        if isolation.moved and isolation.needs_redirect(operator, tensors):
            args, kwargs = map_tensors(isolation.redirect, (args, kwargs))
        return operator.overload(*args, **kwargs)
