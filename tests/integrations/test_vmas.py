"""Policies and losses wired to a real VMAS environment."""

import mappo
import pytest
from nets import policy, ready, team
from oracles import mlp_macs, mlp_params, snapshot
from torchrl.envs import VmasEnv
from torchrl.modules import ValueOperator
from torchrl.objectives import ClipPPOLoss

from vmapinfo import compare_members, export_onnx, summarize

pytest.importorskip("vmas")

OBSERVATION = ("agents", "observation")


@pytest.fixture(scope="module")
def env():
    return VmasEnv("balance", num_envs=5, n_agents=3, seed=0)


def actor(env):
    return policy(team(16, 4), key=OBSERVATION, out_key=env.action_key)


def test_a_policy_takes_its_input_from_the_environment(env):
    model = actor(env)
    env.reset()
    state = [agent.state.pos for agent in env._env.agents]
    before = snapshot(model, state)
    assert summarize(model, env=env).macs == 5 * 3 * mlp_macs(16, 8, 4)
    assert snapshot(model, [agent.state.pos for agent in env._env.agents]) == before


def test_a_loss_on_a_rollout(env):
    model = actor(env)
    critic = ValueOperator(
        team(16, 1, central=True, share=True), [OBSERVATION], [("agents", "value")]
    )
    loss = ClipPPOLoss(model, critic)
    done = {name: ("agents", name) for name in ("done", "terminated")}
    loss.set_keys(
        reward=env.reward_key,
        action=env.action_key,
        value=("agents", "value"),
        sample_log_prob=model.out_keys[-1],
        **done,
    )
    data = env.rollout(4, model).detach()
    for name, key in done.items():
        data["next", key] = data["next", name].unsqueeze(-2).expand(5, 4, 3, 1)
    summary = summarize(ready(loss), data)
    assert summary.params == 3 * mlp_params(16, 8, 4) + mlp_params(48, 8, 1)
    assert summary["actor_network"].macs == 20 * 3 * mlp_macs(16, 8, 4)


def test_export_from_the_environment(env, tmp_path):
    graph = (
        pytest.importorskip("onnx")
        .load(export_onnx(actor(env), env=env, to=tmp_path / "a.onnx"))
        .graph
    )
    assert [entry.name for entry in graph.input] == ["agents.observation"]
    assert "agents.action" in [entry.name for entry in graph.output]


@pytest.mark.parametrize("seed", range(3))
def test_healthy_training_gets_no_note(seed):
    assert mappo.notes_after_training(seed, iterations=2) == []


def test_members_are_compared_on_observations_drawn_from_the_specs(env):
    model = actor(env)
    before = snapshot([agent.state.pos for agent in env._env.agents])
    (agents,) = compare_members(model, env=env).teams
    assert snapshot([agent.state.pos for agent in env._env.agents]) == before
    assert min(agents.spread) > 0
