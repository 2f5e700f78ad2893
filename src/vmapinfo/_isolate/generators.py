"""Puts back the process's random generators."""

from __future__ import annotations

import random
import sys
import threading
from typing import Any

import torch
from torch import Tensor

from vmapinfo._base.restoring import Restoring


class generators_restored(Restoring):
    """Restores the generators of torch, its accelerator, NumPy and ``random`` on the way out.

    That also rewinds what other threads drew meanwhile. So if all of the block's operators are
    ``guarded``, and the guard saw none that draws, torch's generators are left to those threads.
    """

    draws = 0  # how many operators that may draw have passed a guard
    rnn_seedings = 0  # how many of them have seeded cuDNN's dropout

    def __init__(self, guarded: bool = False) -> None:
        super().__init__()
        self._guarded = guarded

    def __enter__(self) -> generators_restored:
        self._draws, self._alone = generators_restored.draws, threading.active_count() == 1
        self._torch, self._seed = torch.get_rng_state(), torch.initial_seed()
        self._devices = [module.get_rng_state(index) for module, index in _started_devices()]
        self._seedings = generators_restored.rnn_seedings
        self._python = random.getstate()
        numpy_random = sys.modules.get("numpy.random")
        self._numpy = _NumpyState(numpy_random) if numpy_random else None
        self.is_python_restored = False
        self.undo.append(self._restore_all)
        return self

    def restore_python(self) -> bool:
        """Puts back the generators of ``random`` and NumPy early, and tells whether one had moved.

        Reading their states is slow, so the end of the block does not read them again.
        """
        has_numpy_moved = self._numpy is not None and self._numpy.restore()
        if has_moved := random.getstate() != self._python:
            random.setstate(self._python)
        self.is_python_restored = True
        return has_moved or has_numpy_moved

    def _restore_all(self) -> None:
        if self._alone or not self._guarded or self._draws != self.draws or self._was_seeded():
            torch.set_rng_state(self._torch)
            _restore_devices(self._devices, has_seeded_rnn=self._seedings != self.rnn_seedings)
        if not self.is_python_restored:
            self.restore_python()

    def _was_seeded(self) -> bool:
        """Whether the block called ``torch.manual_seed``, which no guard sees."""
        seed, state = torch.initial_seed(), torch.get_rng_state()
        fresh = torch.Generator().manual_seed(seed).get_state()
        return seed != self._seed or (state.equal(fresh) and not state.equal(self._torch))


def _started_devices() -> list[tuple[Any, int]]:
    """Each device of the accelerator, with its torch module. Never starts an accelerator."""
    accelerator = torch.accelerator.current_accelerator()
    module: Any = accelerator and getattr(torch, accelerator.type, None)
    if not hasattr(module, "get_rng_state"):
        return []
    is_started = getattr(module, "is_initialized", module.is_available)  # MPS needs no start
    return [(module, index) for index in range(module.device_count())] if is_started() else []


def _restore_devices(states: list[Tensor], has_seeded_rnn: bool) -> None:
    """Setting a CUDA generator's state makes cuDNN's next recurrent layer seed its dropout anew.

    That changes later training, unless the block has used up a seeding that was due.
    """
    for module, index in _started_devices():
        if not states:  # the run started the accelerator, so nothing had been drawn before
            generator = module.default_generators[index]
            generator.manual_seed(generator.initial_seed())
        elif module.get_rng_state(index).equal(states[index]):
            continue
        elif module is torch.cuda and not has_seeded_rnn:
            # A second generator on the same state, with a flag for cuDNN of its own.
            module.default_generators[index].graphsafe_get_state().set_state(states[index])
        else:
            module.set_rng_state(states[index], index)


class _NumpyState:
    """The state of NumPy's global generator when this was made."""

    def __init__(self, numpy_random: Any) -> None:
        self._random, self._bits = numpy_random, numpy_random.get_bit_generator()
        self._state = numpy_random.get_state(legacy=False)

    def restore(self) -> bool:
        """Returns whether the generator had moved."""
        is_same = self._random.get_bit_generator() is self._bits
        if is_same and _is_same_state(self._random.get_state(legacy=False), self._state):
            return False
        self._random.set_bit_generator(self._bits)
        self._random.set_state(self._state)
        return True


def _is_same_state(first: Any, second: Any) -> bool:
    """A state is nested dicts of numbers and arrays."""
    if isinstance(first, dict):
        return all(_is_same_state(value, second[key]) for key, value in first.items())
    if hasattr(first, "tobytes"):
        return bool(first.tobytes() == second.tobytes())
    return bool(first == second)
