"""All that is known about one model, as plain data. Renderers read this."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from vmapinfo.layer import Layer, Note, Shape
from vmapinfo.paths import find


@dataclass(frozen=True, slots=True)
class Vertex:
    """A place that data flows through: a layer, an input, an output, or operators in a layer."""

    kind: Literal["layer", "input", "output", "op"]
    path: str
    label: str = ""


@dataclass(frozen=True, slots=True)
class Edge:
    """A tensor on its way between two vertices, given by their positions in ``Flow.vertices``."""

    source: int
    target: int
    shape: Shape
    key: str = ""


@dataclass(frozen=True, slots=True)
class Flow:
    vertices: tuple[Vertex, ...]
    edges: tuple[Edge, ...]


@dataclass(frozen=True, slots=True)
class OptimizerState:
    """The tensors that an optimizer keeps beside the weights."""

    type: str
    count: int
    nbytes: int


@dataclass(frozen=True, repr=False)
class Report:
    root: Layer
    notes: tuple[Note, ...] = ()
    flow: Flow | None = None
    optimizer: OptimizerState | None = None

    @property
    def params(self) -> int:
        """Distinct stored elements of the weights; a lower bound while some are lazy."""
        return self.root.params

    @property
    def trainable_params(self) -> int:
        return self.root.trainable_params

    @property
    def target_params(self) -> int:
        return self.root.target_params

    @property
    def buffers(self) -> int:
        return self.root.buffers

    @property
    def param_bytes(self) -> int:
        return self.root.param_bytes

    @property
    def macs(self) -> int | None:
        """Multiplications in one forward pass; None without inputs."""
        return self.root.macs

    @property
    def has_stats(self) -> bool:
        return any(weight.stats for layer in self.root.walk() for weight in layer.weights)

    @property
    def from_checkpoint(self) -> bool:
        """Whether this was read from saved weights, which say nothing of layer types."""
        return any(note.code == "checkpoint" for note in self.notes)

    def layers(self) -> tuple[Layer, ...]:
        """Every layer, the root first. A stack's members are listed once, as ``*``."""
        return tuple(self.root.walk())

    def __getitem__(self, path: str) -> Layer:
        return find(self.root, path)

    def __contains__(self, path: str) -> bool:
        try:
            self[path]
        except KeyError:
            return False
        return True


def macs_are_partial(report: Report) -> bool:
    """Whether the MACs are a lower bound: an operator has no formula, or the forward failed."""
    return report.root.totals.uncounted or any(note.code == "incomplete" for note in report.notes)
