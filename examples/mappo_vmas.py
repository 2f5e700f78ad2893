"""Multi-agent PPO on VMAS for a few steps, with vmapinfo at each stage.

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
from torchrl.objectives import ClipPPOLoss, ValueEstimators

from vmapinfo import (
    assign,
    compare_members,
    diff,
    export_onnx,
    extract,
    summarize,
    summarize_checkpoint,
    watch,
)
from vmapinfo.testing import assert_layers, assert_params

AGENTS = 3
OBSERVATION, LOC, SCALE, VALUE, LOG_PROB = (
    ("agents", name) for name in ("observation", "loc", "scale", "value", "log_prob")
)
ENDINGS = {name: ("agents", name) for name in ("done", "terminated")}

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(exist_ok=True)
torch.manual_seed(0)
env = VmasEnv("navigation", num_envs=16, n_agents=AGENTS, max_steps=50, seed=0)
width = env.observation_spec[OBSERVATION].shape[-1]

# Each agent acts on its own; one critic sees them all.
acting = MultiAgentMLP(
    width, 4, AGENTS, centralized=False, share_params=False, depth=1, num_cells=64
)
judging = MultiAgentMLP(
    width, 1, AGENTS, centralized=True, share_params=True, depth=1, num_cells=64
)
policy = ProbabilisticActor(
    TensorDictModule(nn.Sequential(acting, NormalParamExtractor()), [OBSERVATION], [LOC, SCALE]),
    in_keys=[LOC, SCALE],
    out_keys=[env.action_key],
    distribution_class=TanhNormal,
    return_log_prob=True,
    log_prob_key=LOG_PROB,
)
critic = TensorDictModule(judging, [OBSERVATION], [VALUE])

# Look, and pin the architecture down.
print(summarize(policy, env=env), end="\n\n")
assert_params(policy, copies=AGENTS, each=(width + 1) * 64 + 65 * 4)
assert_layers(critic, [nn.Linear, nn.Tanh, nn.Linear])
summarize(TensorDictSequential({"actor": policy, "critic": critic}), env=env).save(
    out / "actor_critic.svg"
)

loss = ClipPPOLoss(policy, critic, normalize_advantage=False)
loss.set_keys(
    reward=env.reward_key, action=env.action_key, sample_log_prob=LOG_PROB, value=VALUE, **ENDINGS
)
loss.make_value_estimator(ValueEstimators.GAE, gamma=0.99, lmbda=0.9)
optimizer = torch.optim.Adam(loss.parameters(), 3e-4)
before = summarize(loss, stats=True)
logged = {}
watcher = watch(loss, optimizer, log=lambda scalars, step: logged.update(scalars), every=1)

for _ in range(3):
    with torch.no_grad():
        batch = env.rollout(20, policy, break_when_any_done=False)
        for name, key in ENDINGS.items():
            batch["next", key] = (
                batch["next", name].unsqueeze(-1).expand_as(batch["next", env.reward_key])
            )
        loss.value_estimator(
            batch,
            params=loss.critic_network_params,
            target_params=loss.target_critic_network_params,
        )
    terms = loss(batch.reshape(-1))
    optimizer.zero_grad()
    (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
    nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
    optimizer.step()

watcher.remove()
print(*(f"{key}: {value:.3g}" for key, value in logged.items() if "agent_1" in key), "", sep="\n")

# Did every agent learn, and are they all healthy?
after = summarize(loss, stats=True, optimizer=optimizer)
print(diff(before, after), end="\n\n")
print(after.table(depth=1), end="\n\n")
after.save(out / "loss.html")
print(compare_members(policy, batch), end="\n\n")

# Ship it: a checkpoint, one agent, and the whole policy.
torch.save({"loss": loss.state_dict(), "optimizer": optimizer.state_dict()}, out / "checkpoint.pt")
print(diff(loss, summarize_checkpoint(out / "checkpoint.pt", agents=AGENTS)))
torch.save(extract(policy, 0), out / "agent_0.pt")
export_onnx(policy, env=env, to=out / "policy.onnx")

# Plant two faults, and find them: agent 1's sensor fails once, and agent 2 becomes agent 0.
batch[OBSERVATION][5, 7, 1, 0] = torch.nan
assign(policy, 2, extract(policy, 0))
members = compare_members(policy, batch)
print(f"\nWith two planted faults:\n\n{members}")
members.save(out / "members.html")
print(f"\nWrote {', '.join(sorted(file.name for file in out.iterdir()))} to {out}")
