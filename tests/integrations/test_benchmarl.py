"""BenchMARL pins an older torchrl, so these run in an environment of their own."""

from itertools import product

import pytest
import torch
from oracles import snapshot, torch_macs
from torch.testing import assert_close
from torchrl.data import Composite, Unbounded

from vmapinfo import diff, export_onnx, summarize, summarize_checkpoint, unstack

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


@pytest.mark.parametrize(
    ("algorithm", "kind"), [("mappo", "gru"), ("masac", "mlp"), ("qmix", "mlp")]
)
def test_a_short_run(tmp_path, algorithm, kind):
    config = benchmarl.experiment.ExperimentConfig.get_from_yaml()
    vars(config).update(
        max_n_iters=1,
        evaluation=False,
        render=False,
        loggers=[],
        create_json=False,
        save_folder=str(tmp_path),
        checkpoint_at_end=True,
        share_policy_params=False,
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
    experiment = benchmarl.experiment.Experiment(
        task=benchmarl.environments.VmasTask.BALANCE.get_from_yaml(),
        algorithm_config=benchmarl.algorithms.algorithm_config_registry[algorithm].get_from_yaml(),
        model_config=benchmarl.models.model_config_registry[kind].get_from_yaml(),
        seed=0,
        config=config,
    )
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
    if algorithm != "qmix":  # its policy explores at random
        assert export_onnx(policy, env=env, to=tmp_path / "policy.onnx").exists()
