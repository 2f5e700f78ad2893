"""Layers that may be templates or working layers: guessed from the code, settled by a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from vmapinfo.compat.modules import registered_modules
from vmapinfo.compat.tensors import is_lazy
from vmapinfo.layer import Note

# Whether a run has shown the layer at each path to be a template.
Verdicts = Mapping[str, bool]


class Guess(NamedTuple):
    """A layer with real weights of its own, which stacked weights fit as well."""

    path: str
    layer: nn.Module
    own: Sequence[Tensor]
    stored: Sequence[Tensor]
    is_template: bool

    def verdict(
        self, has_read: Callable[[Tensor], bool], has_run: Callable[[nn.Module], bool]
    ) -> bool | None:
        """A template runs, and computes with the stacked weights in place of its own."""
        if any(map(has_read, self.own)):
            return False
        ran = any(has_run(part) for _, part in registered_modules(self.layer))
        return True if ran and any(map(has_read, self.stored)) else None


def guess_notes(guesses: Iterable[Guess], verdicts: Verdicts | None) -> Iterator[Note]:
    """Says what was guessed and is still open. ``verdicts`` is None if there was no run."""
    cure = "An input settles it." if verdicts is None else "This input did not settle it."
    for guess in {guess.path: guess for guess in guesses}.values():
        if guess.path in (verdicts or ()):
            continue
        count = sum(tensor.numel() for tensor in guess.own if not is_lazy(tensor))
        if guess.is_template:
            said = f"presumed to be only a template, so its own {count:,} weights are not counted."
        else:
            said = (
                "stacked weights beside it fit it, but it was rejected as their template, as no "
                f"code was seen to swap them in. Its own {count:,} weights are counted."
            )
        yield Note("ambiguous-stack", guess.path, f"{said} {cure}")
