"""BenchMARL: how its recurrent nets call their stacks."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from vmapinfo._base.pickles import public
from vmapinfo._integrations import hooks
from vmapinfo._integrations.torchrl.calling import AgentLoop, loop, multi_agent_net
from vmapinfo._isolate.adapters import Adapter, Unstacked


@public
class RecurrentAgentLoop(AgentLoop):
    """BenchMARL's GRU and LSTM, which run a shared net under a vmap over the data."""

    def run_net(self, *inputs: Tensor) -> Any:
        net: Any = self
        if not net.share_params or net.centralised:
            return super().run_net(*inputs)  # type: ignore[misc]
        states = (-3,) * (len(inputs) - 2)
        return loop([*net.agent_networks] * net.n_agents, inputs, (-2, -2, *states), (-2, *states))


def _recurrent_net(copy: Unstacked) -> type[Adapter] | None:
    is_recurrent = copy.inherits("benchmarl", "run_net") and multi_agent_net(copy)
    return RecurrentAgentLoop if is_recurrent else None


def register() -> None:
    hooks.adapter_for.add(_recurrent_net)
