"""The callbacks, in real short runs."""

import csv
import subprocess
import sys
import warnings

import pytest
import torch
from nets import mlp, team

from vmapinfo import callbacks, compare_members

# The trainers warn about their own dependencies, and about this machine's cores.
pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_package_imports_no_trainer():
    code = (
        "import sys, vmapinfo.callbacks;"
        "assert not {'benchmarl', 'lightning', 'pytorch_lightning'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_lightning(tmp_path, capsys):
    lightning = pytest.importorskip("lightning")

    class Agents(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.example_input_array = team(), torch.zeros(2, 3, 6)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.5)

    def fit(*watching):
        torch.manual_seed(0)
        model, logger = Agents(), lightning.pytorch.loggers.CSVLogger(tmp_path, version=0)
        quiet = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        options = {"max_epochs": 1, "accelerator": "cpu", **dict.fromkeys(quiet, False)}
        trainer = lightning.Trainer(logger=logger, callbacks=list(watching), **options)
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(20, 3, 6), batch_size=4))
        return list(model.parameters())

    assert all(map(torch.equal, fit(), fit(callbacks.LightningCallback(every=2))))
    assert "3 agents" in capsys.readouterr().out
    header, *rows = (line.split(",") for line in next(tmp_path.rglob("*.csv")).read_text().split())
    columns = {name: [float(row[at]) for row in rows] for at, name in enumerate(header)}
    agent = "members/net/agent_1"
    assert columns["step"] == [0, 2, 4]
    halves = [norm / 2 for norm in columns[f"{agent}/grad_norm"]]
    assert columns[f"{agent}/update_norm"] == pytest.approx(halves, rel=1e-3)


def fit(*watching, epochs=1, logger=False, resume=None, **methods):
    """Four batches an epoch. A ``training_step`` among the methods steps by hand."""
    lightning = pytest.importorskip("lightning")
    usual = {"training_step": lambda self, x: self.net(x).sum()}
    module = type("Module", (lightning.LightningModule,), usual | methods)()
    module.net, module.automatic_optimization = mlp(6, 8, 2), "training_step" not in methods
    quiet = ("enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    options = {"accelerator": "cpu", "log_every_n_steps": 1, **dict.fromkeys(quiet, False)}
    trainer = lightning.Trainer(logger=logger, callbacks=[*watching], max_epochs=epochs, **options)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(8, 6), 2), ckpt_path=resume)
    return trainer


def test_lightning_with_two_optimizers_and_a_resume(tmp_path):
    loggers = pytest.importorskip("lightning.pytorch.loggers")

    def training_step(self, x):
        for optimizer in self.optimizers():
            self.manual_backward(loss := self.net(x).sum())
            optimizer.step()
        self.log("loss", loss)

    def two(self):
        return [torch.optim.SGD(self.net[at].parameters()) for at in (0, 2)]

    methods = {"training_step": training_step, "configure_optimizers": two}
    own = []
    first = fit(callbacks.LightningCallback(1, lambda _, at: own.append(at)), **methods)
    assert own == [0, 1, 2, 3]  # one row for both halves of the net
    first.save_checkpoint(file := tmp_path / "first.ckpt")
    logger = loggers.CSVLogger(tmp_path)
    fit(callbacks.LightningCallback(every=1), epochs=2, logger=logger, resume=file, **methods)
    rows = list(csv.DictReader(next(tmp_path.rglob("*.csv")).read_text().splitlines()))
    for key in ("loss", "members/net/weight_norm"):
        assert {int(row["step"]) for row in rows if row[key]} == {4, 5, 6, 7}


@pytest.mark.parametrize("outside", [False, True])
def test_lightning_goes_on_when_no_optimizer_holds_the_weights(outside, capsys):
    pytest.importorskip("lightning")
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)]) if outside else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = fit(callbacks.LightningCallback(), configure_optimizers=lambda _: optimizer)
    assert trainer.current_epoch == 1 and "Linear(6, 8)" in capsys.readouterr().out
    assert any("not watched" in str(each.message) for each in caught) == outside


def test_benchmarl(tmp_path, capsys):
    benchmarl = pytest.importorskip("benchmarl")
    config = benchmarl.experiment.ExperimentConfig.get_from_yaml()
    vars(config).update(
        max_n_iters=2,
        evaluation=False,
        render=False,
        loggers=["csv"],
        create_json=False,
        save_folder=str(tmp_path),
        share_policy_params=False,
        on_policy_collected_frames_per_batch=20,
        on_policy_n_envs_per_worker=2,
        on_policy_n_minibatch_iters=1,
        on_policy_minibatch_size=20,
    )
    experiment = benchmarl.experiment.Experiment(
        task=benchmarl.environments.VmasTask.SIMPLE_TAG.get_from_yaml(),
        algorithm_config=benchmarl.algorithms.MappoConfig.get_from_yaml(),
        model_config=benchmarl.models.GruConfig.get_from_yaml(),
        critic_model_config=benchmarl.models.MlpConfig.get_from_yaml(),
        seed=0,
        config=config,
        callbacks=[callbacks.BenchMARLCallback(every=1)],
    )
    printed = capsys.readouterr().out
    assert printed.count("\nParams ") == printed.count("\nMACs ") == 1
    assert "≥" not in printed
    assert all(part in printed for part in ("3 agents", "1 agent", "actor_net", "critic_net"))
    members = compare_members(experiment.policy, experiment.test_env.rollout(5, experiment.policy))
    assert [(each.size, each.output_distance is None) for each in members.teams] == [
        (3, False),
        (1, False),
    ]
    replaced = experiment.optimizers["adversary"]
    replaced |= {name: torch.optim.Adam(old.param_groups) for name, old in replaced.items()}
    experiment.run()
    (logger,) = experiment.logger.loggers
    assert not any("members_" in name.rpartition("/")[2] for name in logger.experiment.files)
    (file,) = tmp_path.rglob("members_adversary_actor*agent_2_weight_norm.csv")
    steps, norms = zip(*(line.split(",") for line in file.read_text().split()), strict=True)
    weights = experiment.losses["adversary"].actor_network_params.values(True, True)
    right = torch.cat([weight[2].flatten() for weight in weights]).norm().item()
    assert (steps, float(norms[1])) == (("0", "1"), pytest.approx(right))


@pytest.mark.parametrize("by_module", [False, True])
def test_lightnings_own_summary_gives_way(by_module):
    lightning = pytest.importorskip("lightning")

    class Agents(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.example_input_array = team(), torch.zeros(2, 3, 6)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            return self(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def configure_callbacks(self):
            return [callbacks.LightningCallback()] if by_module else []

    given = [] if by_module else [callbacks.LightningCallback()]
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", callbacks=given, **quiet)
    trainer.fit(Agents(), torch.utils.data.DataLoader(torch.zeros(2, 3, 6), 2))
    assert trainer.global_step == 1


def test_lightning_with_new_optimizers_in_each_epoch():
    pytest.importorskip("lightning")
    steps = []
    fit(
        callbacks.LightningCallback(1, lambda _, at: steps.append(at)),
        epochs=2,
        configure_optimizers=lambda self: torch.optim.SGD(self.parameters()),
        on_train_epoch_start=lambda self: self.trainer.strategy.setup_optimizers(self.trainer),
    )
    assert steps == list(range(8))
