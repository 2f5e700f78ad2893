"""Multi-agent nets: TorchRL's MultiAgentNetBase, BenchMARL's recurrent nets and look-alikes."""

from __future__ import annotations

from numbers import Integral

from torch import nn

from vmapinfo.layer import CENTRALIZED, DECENTRALIZED, Stack
from vmapinfo.resolve.node import Binding
from vmapinfo.resolve.stores import says_target

AGENT_NETWORKS = "agent_networks"


def name_agents(owner: nn.Module, bindings: list[Binding]) -> None:
    """Calls the members agents where the owner says that this is what they are."""
    state = vars(owner)
    agents = state.get("n_agents")
    if not isinstance(agents, Integral):
        return
    has_name = AGENT_NETWORKS in owner._modules or "share_params" not in state
    for binding in bindings:
        if binding.stack_shape == (int(agents),) and binding.stacks[0].noun == "members":
            binding.stacks = (Stack(int(agents), "agents"),)
        elif not binding.stack_shape and state.get("share_params"):
            binding.stacks = (Stack(1, "agents", shared_by=int(agents)),)
        else:
            continue
        if not has_name and not says_target(binding.store_name):
            binding.name, has_name = AGENT_NETWORKS, True
            centralized = state.get("centralized", state.get("centralised"))
            if centralized is not None:
                binding.owner_tags = (CENTRALIZED if centralized else DECENTRALIZED,)
