"""Runs operators so that none of them writes to the user's tensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.containers import map_tensors, tensors_in, tree_leaves
from vmapinfo._compat.dispatch import OperatorMode, active_modes, current_mode, in_this_thread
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
        self._is_open = True

    def close(self) -> None:
        """From now on, threads that have outlived the run are left alone."""
        self._is_open = False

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

    def has_this_thread(self) -> bool:
        return self in active_modes()

    def joining(self, work: Callable[..., Any]) -> Callable[..., Any]:
        """``work``, to be run once by another thread as a part of this run."""
        contexts = self._for_another_thread()

        def joined(*args: Any, **kwargs: Any) -> Any:
            if not self._is_open or self.has_this_thread():
                return work(*args, **kwargs)
            with ExitStack() as membership:
                for context in (*contexts, in_this_thread(self)):
                    membership.enter_context(context)
                self._leave_after_the_run(membership)
                return work(*args, **kwargs)

        return joined

    def _for_another_thread(self) -> list[AbstractContextManager[None]]:
        """What a thread of the run has to be in, besides this mode."""
        return []

    def _leave_after_the_run(self, membership: ExitStack) -> None:
        """Work may outlast the run, and only its own thread can take the mode off that thread.

        So the thread checks at each call and return, unless a profiler already has that hook.
        """

        def check(*_: object) -> None:
            if not self._is_open and current_mode() is self:
                membership.close()

        if sys.getprofile() is None:
            membership.callback(sys.setprofile, None)
            sys.setprofile(check)
