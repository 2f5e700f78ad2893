"""A loss given only env= costs what it does on a real batch of the same size."""

import pytest
import torch
from nets import Holder, policy, ready, team
from oracles import real_step, snapshot, torch_macs
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl import modules, objectives
from torchrl.envs import InitTracker, PendulumEnv, TransformedEnv, VmasEnv
from torchrl.objectives.multiagent import QMixerLoss

from vmapinfo import TraceError, largest_batch, summarize
from vmapinfo._trace.inputs import parse_inputs

pytest.importorskip("vmas")
pytestmark = pytest.mark.filterwarnings("ignore::Warning:(torchrl|vmas|benchmarl|gym)")

OBSERVATION, ACTION, REWARD = (("agents", name) for name in ("observation", "action", "reward"))
FLAGS = {name: ("agents", name) for name in ("done", "terminated")}
VALUE, CHOSEN = ("agents", "value"), ("agents", "chosen_action_value")


def vmas(continuous=True, **options):
    return VmasEnv("balance", num_envs=5, n_agents=3, continuous_actions=continuous, **options)


def critic(key=VALUE):
    return modules.ValueOperator(team(18, 1, central=True), [OBSERVATION, ACTION], [key])


def ppo(env, kind=objectives.ClipPPOLoss, **options):
    if env.full_action_spec[ACTION].dtype.is_floating_point:
        actor = policy(team(16, 4), key=OBSERVATION, out_key=ACTION)
    else:
        actor = modules.ProbabilisticActor(
            TensorDictModule(team(16, 9), [OBSERVATION], ["logits"]),
            ["logits"],
            [ACTION],
            distribution_class=torch.distributions.Categorical,
            return_log_prob=True,
        )
    value = modules.ValueOperator(team(16, 1, central=True), [OBSERVATION], [VALUE])
    loss = kind(actor, value, **options)
    loss.set_keys(action=ACTION, value=VALUE, sample_log_prob=actor.out_keys[-1])
    loss.set_keys(reward=REWARD, **FLAGS)
    return loss, actor


def sac(env):
    actor = policy(team(16, 4), key=OBSERVATION, out_key=ACTION)
    loss = objectives.SACLoss(actor, critic(), target_entropy=-2.0)
    loss.set_keys(action=ACTION, state_action_value=VALUE, reward=REWARD, **FLAGS)
    return loss, actor


def ddpg(env):
    actor = TensorDictModule(nn.Sequential(team(16, 2), nn.Tanh()), [OBSERVATION], [ACTION])
    loss = objectives.DDPGLoss(actor, critic(), delay_value=True)
    loss.set_keys(state_action_value=VALUE, reward=REWARD, **FLAGS)
    return loss, actor


def td3(env):
    actor = TensorDictModule(nn.Sequential(team(16, 2), nn.Tanh()), [OBSERVATION], [ACTION])
    loss = objectives.TD3Loss(actor, critic(), bounds=(-1.0, 1.0))
    loss.set_keys(action=ACTION, state_action_value=VALUE, reward=REWARD, **FLAGS)
    return loss, actor


def q_network(env):
    values = ("agents", "action_value")
    choose = modules.QValueModule(
        action_value_key=values,
        out_keys=[ACTION, values, CHOSEN],
        action_space="categorical" if env.categorical_actions else "one_hot",
    )
    return TensorDictSequential(TensorDictModule(team(16, 9), [OBSERVATION], [values]), choose)


def dqn(env):
    net = q_network(env)
    loss = objectives.DQNLoss(net, action_space=net[1].action_space, delay_value=True)
    loss.set_keys(action_value=("agents", "action_value"))
    loss.set_keys(action=ACTION, value=CHOSEN, reward=REWARD, **FLAGS)
    return loss, net


def qmix(env):
    net, mixer = q_network(env), modules.QMixer((3, 16), 8, 3, "cpu")
    mix = TensorDictModule(mixer, [CHOSEN, OBSERVATION], ["chosen_action_value"])
    return QMixerLoss(net, mix, action_space=net[1].action_space, delay_value=True), net


def real_batch(env, loss, actor):
    """One step of each environment, prepared as in TorchRL's multi-agent examples."""
    with torch.no_grad():
        data = env.rollout(1, actor)
        if isinstance(loss, QMixerLoss):
            data["next", "reward"] = data["next", REWARD].mean(-2)
        for name, key in FLAGS.items():
            data["next", key] = data["next", name].unsqueeze(-2).expand(5, 1, 3, 1)
        if isinstance(loss, (objectives.PPOLoss, objectives.A2CLoss)):
            loss.value_estimator(data, params=loss.critic_network_params)
    return data.reshape(-1)


LOSSES = {
    "ppo": (ppo, {}),
    "ppo, clipped values": (lambda env: ppo(env, clip_value=0.2), {}),
    "ppo, discrete": (ppo, {"continuous": False}),
    "ppo, penalty": (lambda env: ppo(env, objectives.KLPENPPOLoss), {}),
    "ppo, discrete penalty": (lambda e: ppo(e, objectives.KLPENPPOLoss), {"continuous": False}),
    "sac": (sac, {}),
    "ddpg": (ddpg, {}),
    "td3": (td3, {}),
    "dqn": (dqn, {"continuous": False}),
    "dqn, one-hot": (dqn, {"continuous": False, "categorical_actions": False}),
    "qmix": (qmix, {"continuous": False}),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_needs_no_batch(name):
    build, options = LOSSES[name]
    env = vmas(**options)
    loss, actor = build(env)
    ready(loss)
    positions = [agent.state.pos for agent in env._env.agents]
    before = snapshot(loss, positions)
    summary = summarize(loss, env=env)
    assert snapshot(loss, [agent.state.pos for agent in env._env.agents]) == before
    assert summary.macs == torch_macs(loss, real_batch(env, loss, actor)) > 0


@pytest.mark.parametrize("name", ["ppo", "ppo, discrete", "sac", "ddpg", "td3", "dqn", "qmix"])
def test_the_largest_batch_of_a_loss_fits_a_real_step(name):
    build, options = LOSSES[name]
    env = vmas(**options)
    loss, actor = build(env)
    step = {"env": env, "backward": True, "optimizer": torch.optim.Adam}
    rows = largest_batch(ready(loss), memory="4 MB", **step)
    made_up = parse_inputs((), None, None, None, env, loss).args[0].keys(True, True)
    batch = real_batch(env, loss, actor).select(*made_up, strict=False)[torch.arange(rows) % 5]

    def total(output):
        return sum(value for key, value in output.items() if key.startswith("loss"))

    assert real_step(loss, [batch], total, torch.optim.Adam)[1] == pytest.approx(4e6, rel=0.02)


@pytest.mark.parametrize(("kind", "gates"), [(modules.GRUModule, 3), (modules.LSTMModule, 4)])
def test_the_rows_of_a_recurrent_loss_are_sequences_of_one_step(kind, gates):
    memory = kind(1, 8, in_key="action", out_key="features")
    value = modules.ValueOperator(nn.Linear(1, 1), ["action"])
    loss = objectives.ClipPPOLoss(policy(nn.Linear(8, 2), memory, key="features"), value)
    summary = summarize(loss, env=TransformedEnv(PendulumEnv(), InitTracker()))
    assert summary.batch_size == (1, 1)
    assert summary.macs == gates * (1 + 8) * 8 + 8 * 2 + 1


def test_an_environment_without_a_batch_gives_one_row():
    actor = policy(nn.Linear(1, 2), key="th")
    value = modules.ValueOperator(nn.Linear(1, 1), ["action"], ["state_value"])
    actor[0][0].module.insert(0, nn.Unflatten(0, (1, 1)))
    loss = ready(objectives.ClipPPOLoss(actor, value))
    assert summarize(loss, env=PendulumEnv()).macs == 2 + 1


def test_a_loss_inside_another_module():
    env = vmas()
    loss = ready(sac(env)[0])
    trainer = Holder(lambda m, batch: m.loss(batch), loss=loss)
    assert summarize(trainer, env=env).macs == summarize(loss, env=env).macs


@pytest.mark.parametrize(
    ("keys", "clue"),
    [
        ({"action": "action"}, r"reads action, .*agents\.action.*set_keys\(action="),
        ({"reward": ("team", "reward")}, r"reads next\.team\.reward, .*set_keys\(reward="),
        (
            {"reward": "reward"},
            r"agents\.done, .*next\.terminated\).*set_keys\(reward=",
        ),
    ],
)
def test_a_key_that_cannot_be_made_up_is_named(keys, clue):
    env = vmas()
    loss = ready(sac(env)[0])
    loss.set_keys(**keys)
    with pytest.raises(ValueError, match=clue):
        summarize(loss, env=env)


def test_a_key_that_only_a_network_reads_is_named():
    env = vmas()
    actor = ddpg(env)[1]
    value = modules.ValueOperator(team(18, 1), ["state", ACTION], [VALUE])
    loss = objectives.DDPGLoss(actor, value)
    loss.set_keys(state_action_value=VALUE, reward=REWARD, **FLAGS)
    with pytest.raises(TraceError, match=r"reads state, .*cannot be made up"):
        summarize(ready(loss), env=env)


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [*((name, "mlp") for name in "mappo ippo masac maddpg iql qmix vdn".split()), ("mappo", "gru")],
)
def test_benchmarls_losses(tmp_path, algorithm, kind):
    benchmarl = pytest.importorskip("benchmarl")
    config = benchmarl.experiment.ExperimentConfig.get_from_yaml()
    vars(config).update(loggers=[], create_json=False, save_folder=tmp_path, evaluation_episodes=5)
    vars(config).update(off_policy_memory_size=100)
    models = benchmarl.models.model_config_registry
    experiment = benchmarl.experiment.Experiment(
        benchmarl.environments.VmasTask.BALANCE.get_from_yaml(),
        benchmarl.algorithms.algorithm_config_registry[algorithm].get_from_yaml(),
        models[kind].get_from_yaml(),
        0,
        config,
        models["mlp"].get_from_yaml(),
    )
    env, loss = experiment.test_env, experiment.losses["agents"]
    macs = summarize(loss, env=env).macs
    with torch.no_grad():
        batch = experiment.algorithm.process_batch("agents", env.rollout(1, experiment.policy))
    assert macs == torch_macs(loss, batch.reshape(-1)) > 0
    experiment.close()
