"""One agent's share of a team's tensor.

A share keeps the agent dimension, at size 1, so that an operator's ``dim`` arguments stay valid.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, fx
from torch.fx.node import map_aggregate


class Cut(NamedTuple):
    """Where a tensor has its agents: along ``dim``, taking turns in runs of ``run`` entries.

    A run is longer than 1, or the turns repeat, where a reshape has merged dimensions.
    """

    dim: int
    run: int = 1


Place = int | None  # in a node's tuple of results, or None for its only result
Cuts = dict[Place, Cut]


class Seat(NamedTuple):
    """Our agent's number, and how many agents there are."""

    number: int
    agents: int

    def has_one_turn(self, size: Any, cut: Cut) -> bool:
        """Whether each agent has one turn in a dimension of this size."""
        return is_static(size) and traced(size) == self.agents * cut.run

    def take(self, tensor: Tensor, cut: Cut | None) -> Tensor:
        return tensor if cut is None else take(tensor, *cut, *self)


@dataclass(frozen=True)
class Share:
    """A node's value as an argument: the agent's share of it, or all of it if ``cut`` is None."""

    node: fx.Node
    cut: Cut | None = None


class Call(NamedTuple):
    """An operator, with a Share in the place of each node among its arguments."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Any

    def shares(self) -> list[Share]:
        found: list[Any] = []
        map_aggregate((self.args, self.kwargs), found.append)
        return [value for value in found if isinstance(value, Share)]

    def bind(self, value_of: Any) -> Any:
        """The arguments and keywords, with ``value_of(share)`` for each Share."""
        return map_aggregate(
            (self.args, self.kwargs), lambda x: value_of(x) if isinstance(x, Share) else x
        )


def take(tensor: Tensor, dim: int, run: int, number: int, agents: int) -> Tensor:
    """Seat.take, in plain arguments that a graph can hold."""
    if is_static(tensor.shape[dim]) and tensor.shape[dim] == agents * run:
        return tensor.narrow(dim, number * run, run)
    turns: Tensor = tensor.unflatten(dim, (-1, agents, run))
    return turns.select(dim + 1, number).flatten(dim, dim + 1)


def is_static(size: Any) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)


def shape_of(node: fx.Node) -> Any:
    return node.meta["val"].shape


def traced(size: Any) -> Any:
    """A symbolic number's value in the traced run, or None if it depends on data."""
    return size.node.hint if hasattr(size, "node") else size
