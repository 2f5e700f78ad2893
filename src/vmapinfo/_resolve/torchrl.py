"""What TorchRL's modules say about themselves: their agents and their options.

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

# The options that change what a policy does, by an attribute that only that kind of module has.
_OPTIONS = {
    "distribution_class": (
        "distribution_class",
        "distribution_kwargs",
        "default_interaction_type",
        "return_log_prob",
        "n_empirical_estimate",
        "num_samples",
    ),
    "scale_lb": ("scale_mapping", "scale_lb"),
    "non_trivial": ("clamp",),  # TanhModule, whose bounds are its buffers
    "method_kwargs": ("method", "method_kwargs"),
    "action_value_func": ("action_space",),
    "annealing_num_steps": (
        "eps_init",
        "eps_end",
        "sigma_init",
        "sigma_end",
        "annealing_num_steps",
    ),
    "safe": (),
}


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


def options_of(module: nn.Module) -> dict[str, Any] | None:
    state = vars(module)
    if state.keys().isdisjoint(_OPTIONS):
        return None
    known = {**state, **module._buffers, **module._modules}
    names = [name for mark, names in _OPTIONS.items() if mark in state for name in names]
    if "non_trivial" in state:
        names += module._buffers
    found = {name: known[name] for name in names if known.get(name) is not None}
    if type(mapping := found.get("scale_mapping")).__name__ == "biased_softplus":
        found |= {"scale_bias": vars(mapping)["bias"], "scale_min": vars(mapping)["min_val"]}
    if state.get("safe") is True:  # outputs are projected onto the spec
        found["safe"] = _bounds(state.get("_spec")) or True
    return found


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
