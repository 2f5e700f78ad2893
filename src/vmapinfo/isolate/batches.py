"""Makes up a batch from an environment. Integrations add the keys that their losses read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vmapinfo.compat.tensordicts import tensordict_leaves

# Takes a model, an environment and a made-up step, which it may change. Returns the model's batch.
Completer = Callable[[nn.Module, Any, Any], Any]

COMPLETERS: list[Completer] = []


def is_env(value: object) -> bool:
    return hasattr(type(value), "fake_tensordict")


def step_of(env: Any) -> Any:
    """One step's data, made from the specs: the environment is neither reset nor stepped."""
    if not is_env(env):
        if callable(env) and not isinstance(env, nn.Module):
            raise TypeError("env must be a TorchRL environment, not what makes one; call it first")
        raise TypeError(
            f"env must be a TorchRL environment, not {type(env).__name__}; "
            "wrap a Gym one in torchrl.envs.GymWrapper"
        )
    step = env.fake_tensordict().clone()
    for key, tensor in tensordict_leaves(step):
        if tensor.dtype is torch.bool and "mask" in key:
            tensor.fill_(True)  # a policy cannot choose among no actions
    return step


def complete_batch(model: nn.Module, env: Any, step: Any) -> Any:
    for complete in COMPLETERS:
        step = complete(model, env, step)
    return step
