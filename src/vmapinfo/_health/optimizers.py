"""What ``watch`` needs from optimizers: their wrappers, their counts, and signs of a successor."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from vmapinfo._compat.dispatch import runs_step_hooks

_MOVES, _PASSES = 10, 1000  # without a step, before an optimizer counts as replaced

# In a compiled training step, dynamo would make a graph of every few lines of a hook.
uncompiled: Callable[..., Callable[..., Any]] = torch.compiler.disable


class Nest:
    """An optimizer and those that it wraps. A step is that of the outermost one that is called.

    Lookahead moves the weights after the inner step. SAM's ``second_step`` calls only that step.
    """

    def __init__(self, outermost: Optimizer) -> None:
        self.layers = _layers(outermost)
        self.hooked = [layer for layer in self.layers if runs_step_hooks(layer)]
        self.steps = self.first_step = self.steps_taken()
        self.depth = 0  # of the steps that run hooks; a subclass's step may call its parent's
        self.is_in_wrapper = False  # in a step that runs no hooks
        self.has_stepped = False  # in that step: a wrapper may only accumulate
        self.was_skipped = False  # by a GradScaler, which is routine

    def held(self) -> set[int]:
        return _held_by(self.hooked[0])

    def steps_taken(self) -> int:
        """By the optimizers' own count, which a checkpoint restores. 0 if they keep none."""
        entries = (e for layer in self.hooked for e in (*layer.state.values(), *layer.param_groups))
        counts = (entry.get("step") for entry in entries if isinstance(entry, dict))
        numbers = (c.item() if isinstance(c, Tensor) and c.numel() == 1 else c for c in counts)
        return max((int(n) for n in numbers if isinstance(n, (int, float))), default=0)


def nests_of(optimizers: Iterable[Optimizer]) -> list[Nest]:
    """An optimizer that is given beside its own wrapper counts once."""
    by_innermost: dict[int, Nest] = {}
    for nest in sorted(map(Nest, optimizers), key=lambda nest: len(nest.layers)):
        by_innermost[id(nest.layers[-1])] = nest
    return list(by_innermost.values())


def _layers(optimizer: Optimizer) -> list[Optimizer]:
    inner = _optimizers_in(optimizer)
    if runs_step_hooks(optimizer):
        inner = {each for each in inner if _held_by(each) == _held_by(optimizer)}
        # One that refers back to its wrapper would lead in a circle.
        inner = {each for each in inner if optimizer not in _optimizers_in(each)}
        if len(inner) != 1:
            return [optimizer]
    elif len(inner) != 1:
        raise TypeError(
            f"the step of {type(optimizer).__name__} runs no hooks, since it has not called "
            "Optimizer.__init__. Pass the torch optimizers that it wraps."
        )
    return [optimizer, *_layers(inner.pop())]


def _optimizers_in(optimizer: Optimizer) -> set[Optimizer]:
    return {value for value in vars(optimizer).values() if isinstance(value, Optimizer)}


def _held_by(optimizer: Optimizer) -> set[int]:
    return {id(weight) for group in optimizer.param_groups for weight in group["params"]}


class StepPatch:
    """Hooks around the step of a wrapper that runs none. ``after`` is told if the step returned.

    Like torch's schedulers, it sets ``step`` on the instance. That is a bound method, so that
    copies, pickles and later schedulers each get the step of their own optimizer.
    """

    def __init__(
        self, wrapper: Optimizer, before: Callable[[], bool], after: Callable[[bool], None]
    ) -> None:
        self._wrapper, self._replaced = wrapper, vars(wrapper).get("step")
        self._is_active = True
        address, original = id(wrapper), wrapper.step

        def step(own: Any, *args: Any, **kwargs: Any) -> Any:
            if id(own) != address:
                return type(own).step(own, *args, **kwargs)
            if not (self._is_active and before()):
                return original(*args, **kwargs)
            has_returned = False
            try:
                result = original(*args, **kwargs)
                has_returned = True
            finally:
                after(has_returned)
            return result

        patched = wraps(original, ("__name__", "__doc__"))(uncompiled(step, recursive=False))
        del patched.__wrapped__  # a signature would lose its first argument twice
        self._step = vars(wrapper)["step"] = MethodType(patched, wrapper)

    def remove(self) -> None:
        """Where the step has been wrapped again since, it only passes calls on from now."""
        self._is_active, state = False, vars(self._wrapper)
        if state.get("step") is self._step:
            del state["step"]
            if self._replaced is not None:
                state["step"] = self._replaced


class Idleness:
    """Tells from one weight's backward passes that training goes on without its optimizer.

    Gradients alone say little, since they may be accumulated. A weight that keeps moving does.
    """

    def __init__(self, nest: Nest, nests: list[Nest]) -> None:
        self._nest, self._nests = nest, nests
        self._own_steps = self._all_steps = -1
        self._moves = self._passes = 0
        self._size: float | None = None

    def is_abandoned(self, weight: Tensor) -> bool:
        """Call it after each backward pass. The first one after a step reads no values."""
        nest = self._nest
        if nest.steps != self._own_steps:
            self._own_steps, self._moves, self._passes, self._size = nest.steps, 0, 0, None
            return False
        if nest.depth or nest.is_in_wrapper:  # L-BFGS moves the weights many times in one step
            return False
        all_steps = sum(each.steps for each in self._nests)
        self._passes = self._passes + 1 if all_steps == self._all_steps else 1
        size = weight.detach().abs().sum(dtype=torch.float32).nan_to_num().item()
        self._moves += self._size not in (None, size)
        self._all_steps, self._size = all_steps, size
        return self._moves >= _MOVES or self._passes >= _PASSES
