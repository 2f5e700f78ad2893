"""Makes up a batch from an environment: one step, and what a training loop adds for a loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.modules import registered_modules
from vmapinfo._compat.tensordicts import is_instance, is_loss, tensordict_leaves
from vmapinfo._resolve.describe import key_text, tensordict_keys

Key = tuple[str, ...]


def is_env(value: object) -> bool:
    return hasattr(type(value), "fake_tensordict")


def env_batch(env: Any, model: nn.Module | None) -> Any:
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
    return step if model is None else _add_loss_keys(model, env, step)


def _add_loss_keys(model: nn.Module, env: Any, step: Any) -> Any:
    losses = [module for _, module in registered_modules(model) if is_loss(module)]
    if not losses:
        return step
    actions = env.full_action_spec
    step.update(actions.rand())  # zero may be out of bounds, and is not one-hot
    if not step.batch_dims:
        step = step.unsqueeze(0).clone()
    for loss in losses:
        _LossKeys(loss, env, step).add_all()
    # Inside a loss, recurrent modules take the last dimension for time, so that gets size 1.
    return step.unsqueeze(-1) if any(map(_is_recurrent, losses)) else step


def _is_recurrent(loss: nn.Module) -> bool:
    networks = [loss, *(value for value in vars(loss).values() if isinstance(value, nn.Module))]
    return any(
        is_instance(module, "torchrl.modules", name)
        for network in networks
        for _, module in registered_modules(network)
        for name in ("GRUModule", "LSTMModule")
    )


class _LossKeys:
    """Adds the entries that one loss reads to a step, under the keys that the loss is set to."""

    def __init__(self, loss: nn.Module, env: Any, step: Any) -> None:
        self.loss, self.env, self.step = loss, env, step
        self.given = [name for name, _ in tensordict_leaves(step)]

    def keys(self, role: str) -> list[Key]:
        """The keys that ``set_keys`` knows as ``role``. A composite action has several."""
        named = getattr(vars(self.loss).get("_tensor_keys"), role, None) or []
        return [_flat(key) for key in (named if isinstance(named, list) else [named])]

    def add_all(self) -> None:
        for key in self.keys("action"):
            if self.step.get(key, None) is None:
                raise self._cannot_make_up("action", key)
        for key in self.keys("reward")[:1]:
            reward = self._reward(("next", *key))
            for role in ("done", "terminated"):  # one for each reward, so for each agent
                for flag in self.keys(role):
                    self._add(role, ("next", *flag), torch.zeros_like(reward, dtype=torch.bool))
            if self.keys("advantage") and self.keys("sample_log_prob"):
                self._add_on_policy_keys(reward)

    def _reward(self, key: Key) -> Any:
        """Adds a team's reward if the step has only each agent's, or the other way round."""
        zeros = torch.zeros(*self._holder("reward", key).batch_size, 1, device=self.step.device)
        return self.step.setdefault(key, zeros)

    def _add_on_policy_keys(self, reward: Tensor) -> None:
        """The collector adds the log-probability, and the value estimator the rest."""
        for role in ("advantage", "value_target", "value"):
            for key in self.keys(role):
                self._add(role, key, torch.zeros_like(reward))
        for key in self.keys("sample_log_prob"):
            self._add("sample_log_prob", key, reward.new_zeros(reward.shape[:-1]))
        if is_instance(self.loss, "torchrl.objectives", "KLPENPPOLoss"):
            self._add_distribution()

    def _add_distribution(self) -> None:
        """The parameters of the policy that collected the step. A failed run names any others."""
        action_key = self.keys("action")[0]
        action = self.step.get(action_key)
        actor: Any = self.loss.actor_network
        for _, module in registered_modules(actor):
            names = vars(module).get("dist_keys", ())
            for name, key in zip(names, tensordict_keys(module)[0], strict=False):
                if name in ("loc", "scale"):
                    standard = torch.full_like(action, 1 if name == "scale" else 0)
                    self._add(name, _flat(key), standard)
                elif name in ("logits", "probs"):
                    count = self.env.full_action_spec[action_key].space.n
                    rows = self.step.get(self.keys("sample_log_prob")[0]).shape
                    uniform = torch.full((*rows, count), 1 / count, device=action.device)
                    self._add(name, _flat(key), uniform)

    def _add(self, role: str, key: Key, value: Tensor) -> None:
        batch = self._holder(role, key).batch_size
        if value.shape[: len(batch)] != batch:  # each agent's, beside a reward for the team
            raise self._cannot_make_up("reward", key)
        self.step.set(key, value)

    def _holder(self, role: str, key: Key) -> Any:
        holder = self.step.get(key[:-1], None) if key[:-1] else self.step
        if holder is None:
            raise self._cannot_make_up(role, key)
        return holder

    def _cannot_make_up(self, role: str, key: Key) -> InvalidInputError:
        known = ", ".join(self.given)
        what = "the agents' reward" if role == "reward" else "the right key"
        return InvalidInputError(
            f"{type(self.loss).__name__} reads {key_text(key)}, which cannot be made up from the "
            f"environment's step ({known}). Name {what} with loss.set_keys({role}=...), or "
            "pass a batch instead of env="
        )


def _flat(key: Any) -> Key:
    return (key,) if isinstance(key, str) else tuple(name for part in key for name in _flat(part))
