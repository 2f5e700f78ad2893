"""Multi-agent PPO on VMAS, for tests and benchmarks that need a real training run."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.envs import VmasEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss

from vmapinfo import compare_members, summarize, watch

OBSERVATION, VALUE, LOG_PROB = (("agents", name) for name in ("observation", "value", "log_prob"))
ENDINGS = {name: ("agents", name) for name in ("done", "terminated")}


def gaussian_policy(net, observation, action):
    keys = {name: ("agents", name) for name in ("loc", "scale")}
    head = nn.Sequential(net, NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(head, [observation], list(keys.values())),
        in_keys=keys,
        out_keys=[action],
        distribution_class=TanhNormal,
        return_log_prob=True,
        log_prob_key=LOG_PROB,
    )


class Mappo:
    def __init__(self, seed=0, agents=3, envs=16, cells=64, shared_critic=True):
        torch.manual_seed(seed)
        self.env = env = VmasEnv(
            "navigation", num_envs=envs, n_agents=agents, max_steps=50, seed=seed
        )
        width, sizes = env.observation_spec[OBSERVATION].shape[-1], {"depth": 2, "num_cells": cells}
        acting = MultiAgentMLP(width, 4, agents, centralized=False, share_params=False, **sizes)
        judging = MultiAgentMLP(
            width, 1, agents, centralized=True, share_params=shared_critic, **sizes
        )
        self.policy = gaussian_policy(acting, OBSERVATION, env.action_key)
        critic = TensorDictModule(judging, [OBSERVATION], [VALUE])
        self.loss = ClipPPOLoss(self.policy, critic, normalize_advantage=False)
        keys = {"reward": env.reward_key, "action": env.action_key, "sample_log_prob": LOG_PROB}
        self.loss.set_keys(value=VALUE, **keys, **ENDINGS)
        self.loss.make_value_estimator(gamma=0.99, lmbda=0.9)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), 3e-4)

    @torch.no_grad()
    def collect(self, steps):
        batch = self.env.rollout(steps, self.policy, break_when_any_done=False)
        reward = batch["next", self.env.reward_key]
        for name, key in ENDINGS.items():
            batch["next", key] = batch["next", name].unsqueeze(-1).expand_as(reward)
        return self.loss.value_estimator(batch).reshape(-1)

    def update(self, batch):
        terms = self.loss(batch)
        self.optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
        nn.utils.clip_grad_norm_(self.loss.parameters(), 1.0)
        self.optimizer.step()


def notes_after_training(seed, iterations):
    """All that is said about one run. Seeds take turns at team sizes and at sharing the critic."""
    run, notes = Mappo(seed, agents=2 + seed % 3, shared_critic=seed % 2 == 0), []
    with watch(run.loss, run.optimizer, log=lambda *_: None):
        for _ in range(iterations):
            batch = run.collect(20)
            for _ in range(8):
                run.update(batch)
    notes += compare_members(run.policy, batch).notes
    notes += compare_members(run.loss, batch).notes
    return [*notes, *summarize(run.loss, stats=True).notes]
