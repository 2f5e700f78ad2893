"""The options of TorchRL's and tensordict's modules that change what a policy does."""

from __future__ import annotations

from typing import Any

from torch import nn

from vmapinfo.resolve.behaviour import options_of

# By the attribute that marks a kind of module, so that subclasses and look-alikes are served too.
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


@options_of.register
def _options(module: nn.Module) -> dict[str, Any] | None:
    state = vars(module)
    if state.keys().isdisjoint(_OPTIONS):
        return None
    known = {**state, **module._buffers, **module._modules}
    names = [name for mark, names in _OPTIONS.items() if mark in state for name in names]
    if "non_trivial" in state:
        names += module._buffers
    options = {name: known[name] for name in names if known.get(name) is not None}
    if type(mapping := options.get("scale_mapping")).__name__ == "biased_softplus":
        options |= {"scale_bias": vars(mapping)["bias"], "scale_min": vars(mapping)["min_val"]}
    if state.get("safe") is True:  # outputs are projected onto the spec
        options["safe"] = _bounds(state.get("_spec")) or True
    return options


def _bounds(spec: Any) -> dict[str, Any]:
    if hasattr(spec, "items"):
        return {key: bounds for key, part in spec.items() if (bounds := _bounds(part))}
    space = getattr(spec, "space", None)
    return {name: getattr(space, name) for name in ("low", "high") if hasattr(space, name)}
