"""Each layer's figures over a run."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from vmapinfo._summary.layer import Shape
from vmapinfo._summary.report import Phase
from vmapinfo._summary.wiring import Wiring


class Stage(Enum):
    """The part of a step that is running."""

    FORWARD = ("forward", "forward", True)
    OBJECTIVE = ("objective", "forward", False)
    BACKWARD = ("backward pass", "backward", True)
    OPTIMIZER = ("optimizer step", "optimizer step", False)

    def __init__(self, title: str, phase: Phase, is_counted: bool) -> None:
        self.title = title  # as an error calls it
        self.phase = phase  # as the memory's timeline does
        self.is_counted = is_counted  # whether its MACs are the model's


@dataclass(slots=True, eq=False, repr=False)
class Record:
    """One layer's figures over a run. The shapes are those of its first call."""

    order: int | None = None
    calls: int = 0
    input_shapes: tuple[Shape, ...] = ()
    output_shapes: tuple[Shape, ...] = ()
    result_keys: tuple[str, ...] = ()
    macs: int = 0
    uncounted: tuple[str, ...] = ()
    backward_macs: int = 0
    uncounted_backward: tuple[str, ...] = ()
    saved_bytes: int = 0
    wiring: Wiring | None = None
    had_grad: bool = False  # whether autograd was on in a call of a training step
    reads_values: bool = False  # that vary, into Python or into a shape

    def add(self, stage: Stage, work: str, macs: int | None) -> None:
        """Without ``macs``, the work is listed as uncounted."""
        if stage is Stage.FORWARD:
            self.macs += macs or 0
            if macs is None and work not in self.uncounted:
                self.uncounted += (work,)
        else:
            self.backward_macs += macs or 0
            if macs is None and work not in self.uncounted_backward:
                self.uncounted_backward += (work,)


class Records(dict[str, Record]):
    """By the path of each layer that ran, in the order in which they began."""

    def at(self, path: str) -> Record:
        return self.get(path) or self.setdefault(path, Record())
