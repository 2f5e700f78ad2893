"""What a layer's own forward does in a run, as frozen data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from vmapinfo._base.pickles import public

RETURN, NO_GRAD = "return", "no_grad"
# These only rearrange a tensor or make a constant, which the shapes in a table already show.
QUIET = frozenset(
    """reshape flatten unflatten squeeze unsqueeze transpose permute movedim t T mT expand expand_as
    reshape_as index setitem select narrow chunk split unbind tensor as_tensor arange zeros ones
    full empty zeros_like ones_like full_like empty_like new_zeros new_ones new_full new_empty
    new_tensor no_grad""".split()
)


@public
@dataclass(frozen=True, slots=True)
class Step:
    """One call in a forward. A call in a loop is one step, with the arguments of its first turn."""

    name: str
    """A function of torch, such as ``"relu"``; the path of a layer, from the one that calls it; or
    ``"return"``. The layers of a list that one loop calls are ``"blocks.*"``."""
    inputs: tuple[str, ...] = ()
    """Where each tensor comes from: ``"input"``, a weight such as ``"self.scale"``, or an earlier
    step by its name. ``"relu#2"`` is the second step of that name, and ``"chunk[1]"`` a result."""
    constants: tuple[str, ...] = ()
    """Its other arguments, such as ``"dim=1"``, unless they have their default."""
    is_layer: bool = False
    """Whether it calls a layer."""
    turns: int = 1
    """How often it ran."""
    later: tuple[str, ...] = ()
    """The arguments of the next few turns that had others."""


@public
@dataclass(frozen=True, slots=True)
class Wiring:
    """The calls that a layer's forward made the first time that it ran, in order."""

    steps: tuple[Step, ...]
    """The last one returns."""
    takes: tuple[str, ...] = ()
    """What it was given: a word for each argument, such as ``"tensor"`` or ``"mask=None"``."""
    training: bool = True
    """Its mode."""
    reads: tuple[Literal["values", "device", "gradients"], ...] = ()
    """Why another run may take another way: it has read values that vary, or has found that its
    tensors are not on the CPU, or that they get gradients."""

    @property
    def functions(self) -> tuple[str, ...]:
        """The functions that compute something, each once, in order."""
        names = (step.name for step in self.steps[:-1] if not step.is_layer)
        return tuple(name for name in dict.fromkeys(names) if name not in QUIET)
