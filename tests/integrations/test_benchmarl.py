"""BenchMARL pins an older torchrl, so these run in an environment of their own."""

from contextlib import nullcontext
from itertools import product

import pytest
import torch
from exported import OnnxFile, act
from oracles import snapshot, torch_macs
from torch.testing import assert_close
from torchrl.data import Composite, Unbounded
from torchrl.envs import step_mdp

from vmapinfo import assign, diff, export_onnx, extract, summarize, summarize_checkpoint, unstack

benchmarl = pytest.importorskip("benchmarl")


def count(model):
    return sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(
    ("kind", "central"),
    [*product(["mlp", "cnn", "gru", "lstm"], [False, True]), ("deepsets", True)],
)
def test_models(kind, share, central):
    shape = (12, 12, 3) if kind == "cnn" else (7,)
    inputs = Composite(agents=Composite(observation=Unbounded(shape=(3, *shape)), shape=(3,)))
    per_agent = Composite(agents=Composite(out=Unbounded(shape=(3, 2)), shape=(3,)))
    outputs = Composite(out=Unbounded(shape=(2,))) if share and central else per_agent
    config = benchmarl.models.model_config_registry[kind].get_from_yaml()
    model = config.get_model(inputs, outputs, "agents", True, 3, central, share, "cpu", None)
    data = inputs.rand((4, 2)).set("is_init", torch.zeros(4, 2, 1, dtype=torch.bool))
    before = snapshot(model, data)
    summary, unstacked = summarize(model, data), unstack(model)
    assert snapshot(model, data) == before
    assert (summary.params, summary.notes) == (count(model), ())
    assert summary.macs == torch_macs(model, data.clone())
    assert all(layer.copies == (1 if share else 3) for layer in summary.layers() if layer.stack)
    assert_close(unstacked(data.clone())[model.out_key], model(data.clone())[model.out_key])


def model_config(kinds):
    """One of BenchMARL's models, or several in a row, as in "gnn+mlp"."""
    if "gnn" in kinds:
        pytest.importorskip("torch_geometric")
    models = [benchmarl.models.model_config_registry[k].get_from_yaml() for k in kinds.split("+")]
    return benchmarl.models.SequenceModelConfig(models, [8]) if models[1:] else models[0]


def make_experiment(tmp_path, algorithm, kind, share=False, task="BALANCE"):
    config = benchmarl.experiment.ExperimentConfig.get_from_yaml()
    vars(config).update(
        max_n_iters=1,
        evaluation=False,
        render=False,
        loggers=[],
        create_json=False,
        save_folder=str(tmp_path),
        checkpoint_at_end=True,
        share_policy_params=share,
        on_policy_collected_frames_per_batch=20,
        on_policy_n_envs_per_worker=2,
        on_policy_n_minibatch_iters=1,
        on_policy_minibatch_size=20,
        off_policy_collected_frames_per_batch=20,
        off_policy_n_envs_per_worker=2,
        off_policy_n_optimizer_steps=1,
        off_policy_train_batch_size=4,
        off_policy_memory_size=40,
    )
    return benchmarl.experiment.Experiment(
        task=benchmarl.environments.VmasTask[task].get_from_yaml(),
        algorithm_config=benchmarl.algorithms.algorithm_config_registry[algorithm].get_from_yaml(),
        model_config=model_config(kind),
        critic_model_config=model_config("gru" if kind == "gru" else "mlp"),
        seed=0,
        config=config,
    )


@pytest.mark.parametrize(
    ("algorithm", "kind"), [("mappo", "gru"), ("masac", "mlp"), ("qmix", "mlp")]
)
def test_a_short_run(tmp_path, algorithm, kind):
    experiment = make_experiment(tmp_path, algorithm, kind)
    experiment.run()
    policy, loss, env = experiment.policy, experiment.losses["agents"], experiment.test_env
    summary = summarize(policy, env=env)
    assert (summary.params, summary.macs) == (count(policy), torch_macs(policy, env.reset()))
    assert summarize(loss).params == count(loss)
    saved = summarize_checkpoint(next(tmp_path.rglob("checkpoint_*.pt")), agents=4)
    targets = [
        v for k, v in loss.state_dict().items() if k.startswith("target_") and torch.is_tensor(v)
    ]
    assert (saved.params, saved.target_params) == (count(loss), sum(t.numel() for t in targets))
    assert not diff(loss, saved)
    assert export_onnx(policy, env=env, to=tmp_path / "policy.onnx").exists()
    assert_close(
        extract(loss, 2, path=ACTORS[algorithm]).state_dict(), extract(policy, 2).state_dict()
    )


ACTORS = {"mappo": "actor_network", "masac": "actor_network", "qmix": "local_value_network"}


@pytest.mark.parametrize(
    ("algorithm", "kind", "share", "task", "group"),
    [
        ("mappo", "gru", False, "BALANCE", "agents"),
        ("mappo", "gnn+mlp", False, "BALANCE", "agents"),
        ("maddpg", "mlp", False, "SIMPLE_TAG", "adversary"),
        ("masac", "gnn", True, "BALANCE", "agents"),
        ("iql", "lstm", True, "BALANCE", "agents"),
        ("qmix", "mlp", False, "BALANCE", "agents"),
    ],
)
def test_an_agents_file_follows_a_rollout(tmp_path, algorithm, kind, share, task, group):
    experiment = make_experiment(tmp_path, algorithm, kind, share, task)
    policy, env, talks = experiment.policy, experiment.test_env, "gnn" in kind
    with pytest.warns(UserWarning, match="team's inputs") if talks else nullcontext():
        file = OnnxFile(export_onnx(policy, env=env, agent=(group, 2), to=tmp_path / "a.onnx"))
    own = sum(map(torch.numel, extract(policy, 2, path="module.0").parameters()))
    assert own <= file.weights < own + 20  # and its bounds
    data, state = env.reset(), {}
    for _ in range(4):
        feed = {name: data[tuple(name.split("."))] for name in file.inputs}
        feed = {name: x if talks or name == "is_init" else x[:, 2] for name, x in feed.items()}
        got, right = file(feed | state), act(policy, data)
        assert_close(got.pop(f"{group}.action"), right[group, "action"][:, 2], atol=1e-4, rtol=1e-3)
        state = {name.removeprefix("next."): x for name, x in got.items()}
        assert len(state) == {"gru": 1, "lstm": 2}.get(kind, 0)
        data = step_mdp(env.step(right))


@pytest.mark.parametrize("share", [False, True])
def test_a_cnn_agent(tmp_path, share):
    seen = Composite(
        image=Unbounded(shape=(3, 12, 12, 3)), speed=Unbounded(shape=(3, 2)), shape=(3,)
    )
    outputs = Composite(agents=Composite(action=Unbounded(shape=(3, 2)), shape=(3,)))
    inputs = Composite(agents=seen)
    model = model_config("cnn").get_model(
        inputs, outputs, "agents", True, 3, False, share, "cpu", None
    )
    file = OnnxFile(export_onnx(model, inputs.rand((2,)), agent=1, to=tmp_path / "a.onnx"))
    data = inputs.rand((4,))
    got = file({f"agents.{key}": value[:, 1] for key, value in data["agents"].items()})
    assert_close(got["agents.action"], act(model, data)["agents", "action"][:, 1])
    assert file.weights == count(extract(model, 1)) == count(model) // (1 if share else 3)


@pytest.mark.parametrize("kind", ["gru", "gnn+mlp", "gnn"])
def test_an_agent_moves_with_all_of_its_parts(tmp_path, kind):
    policy, donor = (make_experiment(tmp_path, "mappo", kind).policy for _ in range(2))
    with torch.no_grad():
        for weight in donor.parameters():
            weight.normal_()
    assert 4 * count(extract(policy, 1)) == count(policy)
    for agent in range(4):
        assign(policy, agent, extract(donor, agent))
    assert_close(list(policy.parameters()), list(donor.parameters()))
