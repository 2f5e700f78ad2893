"""Real runs of an isolated copy, and the comparison of their values."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo._compat.tensordicts import deterministic
from vmapinfo._compat.tensors import physical, storage_id
from vmapinfo._isolate.isolation import Isolation
from vmapinfo._isolate.protection import protected
from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._trace.values import run_to_the_end, survey

# Takes a layer's forward and its arguments, calls it, and returns its result.
ForwardWrapper = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


class Call(NamedTuple):
    """A model, and how it is called."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    with_grad: bool  # whether its forward needs a graph


class StopRun(Exception):
    """A wrapper raises this to end the run."""


class IsolatedRun:
    """One real forward of an isolated copy of a model, whose weights and layers can be changed.

    Each run has a sandbox of its own inside the caller's. That restores the random generators, so
    that every run draws the same numbers.
    """

    def __init__(self, call: Call) -> None:
        gc.collect(0)  # frees the previous run's copy, since the sandbox pauses the collector
        self._call, self._isolation = call, Isolation()
        self._model = self._isolation.copy_model(call.model)
        self.result: Any = None
        self.drawn: Tensor | None = None  # the state of torch's generator after the forward
        self._next_step: set[int] = set()  # storages that only the inputs' "next" entries have

    def module(self, node: Node) -> nn.Module | None:
        """The copy of a node's module; None for a scripted one, which cannot be wrapped."""
        found = None if node.module is None else self._isolation.copier.copy_of(node.module)
        return None if isinstance(found, torch.jit.ScriptModule) else found

    def weight(self, slot: Slot) -> Tensor | None:
        """The copy's own tensor. Its ``data`` may be replaced, but not written to."""
        found: Tensor | None = self._isolation.copier.copy_of(slot.tensor)
        return None if found is slot.tensor else found

    def copy(self, value: Any) -> Any:
        """The value with the copy's modules and weights in place of the model's."""
        return self._isolation.copier.copy(value)

    def wrap_forward(self, node: Node, wrapper: ForwardWrapper) -> None:
        self._isolation.wrap(
            node.module, lambda forward, /, *args, **kwargs: wrapper(forward, args, kwargs)
        )

    def is_next_step(self, arguments: Any) -> bool:
        """Whether a layer's arguments come from the batch's next step, as a TD target's do."""
        tensors = survey(arguments)[1] if self._next_step else []
        now = (tensor for name, tensor in tensors if not name.startswith("next."))
        return any(storage_id(physical(tensor)) in self._next_step for tensor in now)

    def forward(self, then: Callable[[Any], None] | None = None) -> Exception | None:
        """Runs the copy, once, and ``then`` on its result. Returns the error, if there was one."""
        _, args, kwargs, with_grad = self._call
        args, kwargs = self.copy((args, kwargs))
        named = [(name.startswith("next."), storage_id(t)) for name, t in survey(args)[1]]
        self._next_step = {key for is_next, key in named if is_next and (False, key) not in named}
        # Exploration noise is not part of a member's behaviour.
        quiet = deterministic() if "tensordict.nn" in sys.modules else nullcontext()
        try:
            with sandbox(), quiet, torch.set_grad_enabled(with_grad), protected(self._isolation):
                self.result = run_to_the_end(self._model(*args, **kwargs))[0]
                self.drawn = torch.get_rng_state()
                if then:
                    then(self.result)
        except StopRun:
            pass
        except Exception as error:
            return error
        finally:
            self._isolation.release()
        return None


def differing(baseline: Tensor, other: Tensor) -> Tensor | None:
    """Which elements differ by more than rounding; None if the shapes do."""
    if baseline.shape != other.shape:
        return None
    rounding = rounding_of(baseline)
    return ~torch.isclose(baseline, other, rtol=rounding, atol=rounding / 10, equal_nan=True)


def is_surely_finite(values: Tensor) -> bool:
    """A sum is many times quicker than ``isfinite``. It may overflow, so False proves nothing."""
    return bool(values.sum(dtype=None if values.element_size() >= 4 else torch.float32).isfinite())


def rounding_of(values: Tensor) -> float:
    """Kernels round differently at another address, and at another place in one tensor."""
    return 100 * torch.finfo(values.dtype).eps if values.element_size() > 2 else 0.02
