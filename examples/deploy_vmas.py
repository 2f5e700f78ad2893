"""Drives a VMAS episode from one ONNX file for each agent, and gets the team's own return.

    python examples/deploy_vmas.py [OUTPUT_FOLDER]

Needs vmas and the "onnx" extra. The policy is not trained here; see mappo_vmas.py for that.
"""

import sys
from pathlib import Path

import onnxruntime
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.envs import ExplorationType, ObservationNorm, VmasEnv, set_exploration_type
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal

from vmapinfo import export_onnx

AGENTS, STEPS = 3, 50
OBSERVATION, ACTION, LOC, SCALE = (
    ("agents", name) for name in ("observation", "action", "loc", "scale")
)

out = Path(sys.argv[1] if len(sys.argv) > 1 else "out")
out.mkdir(exist_ok=True)
torch.manual_seed(0)


def world():
    return VmasEnv("navigation", num_envs=1, n_agents=AGENTS)


def episode_return(env, policy):
    env.set_seed(0)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return env.rollout(STEPS, policy)["next", "agents", "reward"].sum().item()


# The team, as it is trained: behind a normalization, with bounded actions.
env = world().append_transform(ObservationNorm(0.1, 0.5, [OBSERVATION], standard_normal=True))
width = env.observation_spec[OBSERVATION].shape[-1]
bounds = env.full_action_spec_unbatched[ACTION].space
net = MultiAgentMLP(width, 4, AGENTS, centralized=False, share_params=False, depth=2, num_cells=64)
policy = ProbabilisticActor(
    TensorDictModule(nn.Sequential(net, NormalParamExtractor()), [OBSERVATION], [LOC, SCALE]),
    in_keys=[LOC, SCALE],
    out_keys=[ACTION],
    distribution_class=TanhNormal,
    distribution_kwargs={"low": bounds.low, "high": bounds.high},
)

# One file for each robot. The normalization goes in too, so the robots need no TorchRL.
files = [
    export_onnx(policy, env=env, agent=agent, transforms=True, to=out / f"agent_{agent}.onnx")
    for agent in range(AGENTS)
]
robots = [onnxruntime.InferenceSession(str(file)) for file in files]


def act(observations):
    """Each robot sees only its own raw observation."""
    actions = [
        robot.run(["agents.action"], {"agents.observation": seen.numpy()})[0]
        for robot, seen in zip(robots, observations.unbind(1), strict=True)
    ]
    return torch.stack([torch.from_numpy(action) for action in actions], 1)


team_return = episode_return(env, policy)
robots_return = episode_return(world(), TensorDictModule(act, [OBSERVATION], [ACTION]))
print(f"return of the team in TorchRL:        {team_return:.3f}")
print(f"return of {AGENTS} files run in onnxruntime: {robots_return:.3f}")
