"""What TorchRL's modules say about themselves: their agents and their bounds.

These go by attributes and names, not classes, so they also serve look-alikes and saved files.
"""

from __future__ import annotations

from collections.abc import Collection
from numbers import Integral
from typing import Any

from torch import nn

from vmapinfo._resolve.names import as_agents, says_target
from vmapinfo._resolve.tree import Binding
from vmapinfo._summary.layer import AGENT_NETWORKS, CENTRALIZED, DECENTRALIZED


def name_agents(owner: nn.Module, bindings: list[Binding]) -> None:
    """Names a stack's members agents if their number is the owner's ``n_agents``."""
    state = vars(owner)
    agents = state.get("n_agents")
    if not isinstance(agents, Integral):
        return
    has_name = AGENT_NETWORKS in owner._modules or "share_params" not in state
    for binding in bindings:
        stacks = as_agents(binding.stacks, int(agents), bool(state.get("share_params")))
        if stacks is None or len(stacks) > 1:
            continue
        binding.stacks = stacks
        if not has_name and not says_target(binding.store_name):
            binding.name, has_name = AGENT_NETWORKS, True
            centralized = state.get("centralized", state.get("centralised"))
            if centralized is not None:
                binding.owner_tags = (CENTRALIZED if centralized else DECENTRALIZED,)


def only_builds_layers(module: nn.Module) -> bool:
    """Whether it is a net such as MLP, whose options show in its layers, however they are put."""
    homes = (str(kind.__module__) for kind in type(module).__mro__)
    return bool(module._modules) and any(h.startswith("torchrl.modules.models.") for h in homes)


def bounds_of(module: nn.Module) -> dict[str, Any]:
    """The bounds that a module takes from a spec, and so keeps under no parameter's name."""
    state = vars(module)
    if "non_trivial" in state:  # TanhModule
        return dict(module._buffers)
    if state.get("safe") is True:  # outputs are projected onto the spec
        return {"safe": _bounds(state.get("_spec")) or True}
    return {}


def _bounds(spec: Any) -> dict[str, Any]:
    if hasattr(spec, "items"):
        return {key: bounds for key, part in spec.items() if (bounds := _bounds(part))}
    space = getattr(spec, "space", None)
    return {name: getattr(space, name) for name in ("low", "high") if hasattr(space, name)}


def copies_of_the_actor(models: Collection[str]) -> tuple[str, ...]:
    """The names under which TorchRL's trainer and BenchMARL save a loss's actor a second time."""
    return ("collector", "policy") if any(name.startswith("loss") for name in models) else ()


def always_swaps_weights(module: nn.Module) -> bool:
    """Whether a module always runs its template with stacked weights, which needs no guess."""
    return type(module).__module__ == "tensordict.nn.ensemble"
