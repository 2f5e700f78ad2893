"""Trains a team on VMAS for a few steps, then plants nine bugs that raise no error, and finds them.

    python examples/mappo_vmas.py [OUTPUT_FOLDER]

Needs vmas and the "all" extra.
"""

import sys
from pathlib import Path

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import VmasEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss, DDPGLoss, SoftUpdate, ValueEstimators

from vmapinfo import compare_members, diagnose, summarize, watch
from vmapinfo.testing import assert_decentralized, assert_healthy

AGENTS = 3
OBSERVATION, EMBEDDING, LOC, SCALE, VALUE, LOG_PROB = (
    ("agents", name) for name in ("observation", "embedding", "loc", "scale", "value", "log_prob")
)
ENDINGS = {name: ("agents", name) for name in ("done", "terminated")}

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(exist_ok=True)
torch.manual_seed(0)
env = VmasEnv("navigation", num_envs=16, n_agents=AGENTS, max_steps=50, seed=0)
width = env.observation_spec[OBSERVATION].shape[-1]


def net(inputs, outputs, centralized=False, share=False):
    options = {"depth": 1, "num_cells": 64, "activation_class": nn.ReLU}
    return MultiAgentMLP(
        inputs, outputs, AGENTS, centralized=centralized, share_params=share, **options
    )


def make_policy(between=None, reads=EMBEDDING):
    """Each agent encodes its own observation, and acts on that."""
    encoder = nn.Sequential(net(width, width), between or nn.Identity())
    head = nn.Sequential(net(width, 4), NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictSequential(
            {
                "encoder": TensorDictModule(encoder, [OBSERVATION], [EMBEDDING]),
                "head": TensorDictModule(head, [reads], [LOC, SCALE]),
            }
        ),
        in_keys=[LOC, SCALE],
        out_keys=[env.action_key],
        distribution_class=TanhNormal,
        return_log_prob=True,
        log_prob_key=LOG_PROB,
    )


def make_loss(policy):
    """MAPPO: one critic sees all agents."""
    critic = TensorDictModule(net(width, 1, centralized=True, share=True), [OBSERVATION], [VALUE])
    loss = ClipPPOLoss(policy, critic, normalize_advantage=False)
    loss.set_keys(
        reward=env.reward_key,
        action=env.action_key,
        sample_log_prob=LOG_PROB,
        value=VALUE,
        **ENDINGS,
    )
    loss.make_value_estimator(ValueEstimators.GAE, gamma=0.99, lmbda=0.9)
    return loss


@torch.no_grad()
def collect(policy, loss=None):
    batch = env.rollout(20, policy, break_when_any_done=False)
    for name, key in ENDINGS.items():
        ending = batch["next", name].unsqueeze(-1)
        batch["next", key] = ending.expand_as(batch["next", env.reward_key])
    if loss is not None:
        params = loss.critic_network_params
        loss.value_estimator(batch, params=params, target_params=loss.target_critic_network_params)
    return batch.reshape(-1)


def train(loss, optimizer, batch):
    optimizer.zero_grad()
    sum(term for key, term in loss(batch.clone()).items() if key.startswith("loss")).backward()
    optimizer.step()


def show(bug, model, batch):
    note = diagnose(model, batch).notes[0]
    print(f"{bug}\n  [{note.code}] {note.path or 'the model'}: {note.message}\n")


# A healthy team: look at it, train it a little, and check it.
policy = make_policy()
loss = make_loss(policy)
print(summarize(policy, env=env), end="\n\n")
optimizer = torch.optim.Adam(loss.parameters(), 3e-4)
for _ in range(3):
    train(loss, optimizer, batch := collect(policy, loss))
print(healthy := diagnose(loss, batch), end="\n\n")
healthy.save(out / "loss.html")
print(compare_members(policy, batch), end="\n\n")
assert_healthy(loss, batch)
assert_healthy(policy, batch)
assert_decentralized(policy, batch)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def agents_first_and_back(x):
    """The way there is a reshape, where a transpose was meant."""
    return x.reshape(AGENTS, -1, width).transpose(0, 1)


show("1. A detached encoder", make_loss(make_policy(Apply(torch.detach))), batch)
show("2. A key that nobody reads", make_loss(make_policy(reads=OBSERVATION)), batch)
show(
    "3. A reshape that mixes the batch", make_loss(make_policy(Apply(agents_first_and_back))), batch
)
show("4. A norm over the agents", make_policy(nn.LayerNorm((AGENTS, width))), batch)

broken = make_loss(make_policy())
broken.critic_network.module.params["0", "bias"].data[:] = -50
show("5. A dead layer in the shared critic", broken, batch)

broken = make_policy()
broken.module[0]["encoder"].module[0].params["0", "bias"].data[2] = -50
show("6. One agent's dead layer", make_loss(broken), batch)

faulty = batch.clone()
faulty[OBSERVATION][5, 1, 0] = torch.nan
show("7. A NaN in one agent's input", loss, faulty)

faulty = batch.clone()
faulty[OBSERVATION][:, 0] *= 1000
show("8. One agent's unscaled input", loss, faulty)


class Joined(nn.Sequential):
    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1))


# One batch cannot show a target that is never updated, so this one takes a run of MADDPG.
print("9. A stale target: how far agent 0's critic is from its target")
for is_updated in (True, False):
    actor = TensorDictModule(net(width, 2), [OBSERVATION], [env.action_key])
    critic = Joined(net(width + 2, 1, centralized=True))
    loss = DDPGLoss(actor, TensorDictModule(critic, [OBSERVATION, env.action_key], [VALUE]))
    loss.set_keys(state_action_value=VALUE, reward=env.reward_key, **ENDINGS)
    updater, optimizer = SoftUpdate(loss, tau=0.5), torch.optim.Adam(loss.parameters(), 3e-4)
    rows = []
    with watch(loss, optimizer, log=lambda scalars, _, rows=rows: rows.append(scalars), every=40):
        for _ in range(201):
            train(loss, optimizer, batch)
            if is_updated:
                updater.step()
    lags = (f"{row['value_network/agent_0/target_distance']:.2f}" for row in rows)
    print("  with the update:   " if is_updated else "  without the update:", *lags)
