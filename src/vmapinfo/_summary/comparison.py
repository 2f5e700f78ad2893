"""What ``compare_members`` found about one team, as frozen data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import isfinite, nan, prod

from vmapinfo._base.pickles import public
from vmapinfo._summary.layer import Stack

PerMember = tuple[float, ...]
Matrix = tuple[PerMember, ...]


@public
@dataclass(frozen=True)
class Figures:
    """One value for each member, the outermost stack first; None where it cannot be known."""

    weight_norm: PerMember
    """The Euclidean norm of the params."""
    grad_norm: PerMember | None = None
    """The same of their gradients; None before a backward pass."""
    dormant: PerMember | None = None
    """The share of units whose mean absolute output is at most 2.5% of their layer's."""
    saturated: PerMember | None = None
    """The share of tanh and sigmoid units that are within 1% of a bound on 90% of the inputs."""

    def columns(self) -> Iterator[tuple[str, PerMember]]:
        """The figures that are known, by name."""
        return ((name, column) for name, column in vars(self).items() if column is not None)


@public
@dataclass(frozen=True, repr=False)
class TeamComparison:
    """The figures of members that do one job: a group of agents, some critics, or an ensemble."""

    path: str
    """The lowest layer that holds all of their weights."""
    stacks: tuple[Stack, ...]
    """What they are and how many, outermost first."""
    keys: tuple[str, ...]
    """What each member is called in ``scalars()``."""
    figures: Figures
    """Over all of a member's layers."""
    layers: tuple[tuple[str, Figures], ...]
    """The same for each layer with weights, by its path. Units count for the layer before them."""
    weight_distance: Matrix | None = None
    """Euclidean, over all of a member's params."""
    output_distance: Matrix | None = None
    """The mean distance between two members' outputs, when both are shown each observation."""
    spread: PerMember | None = None
    """The standard deviation of a member's outputs over its own observations."""
    compared: str = ""
    """Which outputs were compared, by what measure, and on how many observations."""
    sampled: bool = False
    """Whether ``output_distance`` is estimated from a sample of the observations."""
    collapsed: tuple[tuple[int, ...], ...] = ()
    """The groups of members that have become one."""
    flagged: tuple[int, ...] = ()
    """The members that a note is about."""
    name: str = ""
    """As in ``Summary.teams``: its group of agents, such as "red", or a layer's path."""
    is_presumed: bool = False
    """As in ``Summary.teams``."""

    def __repr__(self) -> str:
        return f"Team(path={self.path!r}, members={self.size})"

    @property
    def size(self) -> int:
        """How many members are stored. A net that agents share is one."""
        return prod(stack.size for stack in self.stacks)

    @property
    def diversity(self) -> float | None:
        """The mean of ``output_distance`` over the pairs where it is finite."""
        if self.output_distance is None:
            return None
        rows = enumerate(self.output_distance)
        pairs = [value for at, row in rows for value in row[:at] if isfinite(value)]
        if pairs:
            return sum(pairs) / len(pairs)
        return 0.0 if self.size == 1 else nan

    @property
    def nearest(self) -> tuple[tuple[int, float] | None, ...]:
        """Each member's nearest neighbour and its distance: in behaviour, or else in weights."""
        distances = self.output_distance or self.weight_distance
        if distances is None:
            return (None,) * self.size
        return tuple(_nearest(row, at) for at, row in enumerate(distances))


def _nearest(row: PerMember, own: int) -> tuple[int, float] | None:
    others = [at for at, value in enumerate(row) if at != own and isfinite(value)]
    best = min(others, key=row.__getitem__, default=None)
    return None if best is None else (best, row[best])
