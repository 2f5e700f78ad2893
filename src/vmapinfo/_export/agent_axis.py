"""Where a team's tensor has its agents, and one agent's slice of it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from vmapinfo._compat.tensors import is_static, size_hint


class AgentAxis(NamedTuple):
    """Where a tensor has its agents: along ``dim``, each agent owns ``run`` consecutive entries.

    Where a reshape has merged dimensions, ``run`` is above 1, or the pattern repeats along ``dim``.
    """

    dim: int
    run: int = 1


Parts = dict[str, AgentAxis | None]  # where each tensor has the agents; None to take all of it


class AgentIndex(NamedTuple):
    """The number of the agent to export, and how many agents there are."""

    number: int
    agents: int

    def spans(self, size: Any, axis: AgentAxis) -> bool:
        """Whether a dimension of this size holds exactly one run for each agent."""
        return is_static(size) and size_hint(size) == self.agents * axis.run

    def take(self, tensor: Tensor, axis: AgentAxis | None) -> Tensor:
        if axis is None:
            return tensor
        return take(tensor, axis.dim, axis.run, self.number, self.agents)

    def own(self, tensor: Tensor, axis: AgentAxis | None) -> Tensor:
        """The slice as a file has it: without the agent dimension, unless that holds more."""
        part = self.take(tensor, axis)
        return part.squeeze(axis.dim) if axis and axis.run == 1 else part


NOBODY = AgentIndex(0, 0)  # no dimension has the size of this team, so nothing is sliced for it


def take(tensor: Tensor, dim: int, run: int, number: int, agents: int) -> Tensor:
    """``AgentIndex.take``, with plain arguments that a graph can hold."""
    if is_static(tensor.shape[dim]) and tensor.shape[dim] == agents * run:
        return tensor.narrow(dim, number * run, run)
    by_agent: Tensor = tensor.unflatten(dim, (-1, agents, run))
    return by_agent.select(dim + 1, number).flatten(dim, dim + 1)
