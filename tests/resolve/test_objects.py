"""An object that is no module but holds some, such as the algorithm of an RL library."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import vmapinfo as vi
import vmapinfo.testing
from vmapinfo._cli import main

ACTOR, CRITIC = 6 * 2 + 2, 8 * 1 + 1


class Trainer:
    def __init__(self):
        self.actor, self.critic = nn.Linear(6, 2), nn.Linear(8, 1)
        self.helper = SimpleNamespace(norms=[nn.BatchNorm1d(6, affine=False)], log=[])
        self.log_alpha = torch.zeros(1, requires_grad=True)
        self.saved = {"actor": self.actor, "weights": list(self.critic.parameters())}
        self.optimizer = torch.optim.Adam([*self.actor.parameters(), self.log_alpha])
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1)
        self.updates, self.scale = 0, torch.ones(6)

    def loss(self, x):
        self.updates += 1
        x = self.helper.norms[0](x * self.scale.mul_(2))
        return (self.critic(torch.cat([x, self.actor(x)], 1)) * self.log_alpha.exp()).mean()

    def update(self, x):
        self.optimizer.zero_grad()
        loss = self.loss(x)
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        self.helper.log.append(loss.item())

    def state(self):
        modules = self.actor, self.critic, *self.helper.norms
        tensors = [t for module in modules for t in module.state_dict().values()]
        tensors += [self.log_alpha, self.scale]
        tensors += [p.grad for m in modules for p in m.parameters() if p.grad is not None]
        tensors += [t for state in self.optimizer.state.values() for t in state.values()]
        rate = self.optimizer.param_groups[0]["lr"]
        return [t.tolist() for t in tensors], self.updates, list(self.helper.log), rate


def test_it_reads_as_the_dict_of_its_modules():
    summary = vi.summarize(Trainer())
    assert summary.root.type == "Trainer"
    assert [layer.name for layer in summary.root.children] == ["actor", "critic", "helper"]
    assert summary["helper.norms.0"].type == "BatchNorm1d"
    assert (summary["critic"].params, summary.root.params) == (CRITIC, ACTOR + CRITIC + 1)


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(("name", "backward"), [("loss", False), ("loss", True), ("update", False)])
def test_a_method_runs_on_a_copy(name, backward, steps):
    trainer, x = Trainer(), torch.randn(5, 6)
    for _ in range(steps):
        trainer.update(x)
    before = trainer.state()
    summary = vi.summarize(getattr(trainer, name), x, backward=backward)
    assert trainer.state() == before
    assert summary.root.type == "Trainer"
    assert summary["critic"].macs == 5 * 8
    assert "cat" in str(summary.root.wiring)


def test_a_replay_buffer_is_copied_only_if_it_is_used():
    copied = []

    class Counted(enumerate):
        __module__ = "itertools"

        def __reduce__(self):
            copied.append(self)
            return iter, ([],)

    class Storing(Trainer):
        def store(self, x):
            self.replay.append(x)
            return self.actor(x)

    trainer = Storing()
    trainer.replay = [Counted([]), *range(5000)]
    vi.summarize(trainer.loss, torch.randn(5, 6))
    assert not copied
    vi.summarize(trainer.store, torch.randn(5, 6))
    assert copied
    assert len(trainer.replay) == 5001


@dataclass(slots=True)
class Agent:
    actor: nn.Module
    runner: object = None

    def act(self, x):
        return self.actor(x)


def test_a_list_of_agents_is_a_team_even_if_they_know_each_other():
    runner = SimpleNamespace()
    runner.agents = agents = [Agent(nn.Linear(6, 2), runner) for _ in range(3)]
    assert [layer.params for layer in vi.summarize(agents).root.children] == [ACTOR] * 3
    assert vi.summarize([a.act for a in agents], torch.randn(5, 6)).root.macs == 3 * 5 * 12
    for model in (agents, runner):
        assert len(vi.compare_members(model).weight_distance) == 3
    vi.assign(agents, 0, vi.extract(agents, 2))
    assert torch.equal(agents[0].actor.weight, agents[2].actor.weight)


def test_targets_are_read_as_in_a_module():
    holder, module = SimpleNamespace(), nn.Module()
    for name in ("q1", "q2"):
        net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
        target = copy.deepcopy(net).requires_grad_(False)
        for owner in (holder, module):
            setattr(owner, name, net)
            setattr(owner, f"{name}_target", target)
    ours, theirs = vi.summarize(holder), vi.summarize(module)
    assert ours.root.children == theirs.root.children
    assert ours.teams == theirs.teams


def test_alike_attributes_are_no_team():
    class Both(SimpleNamespace):
        def run(self, x):
            return self.actor(x) + self.critic(x)

    assert (
        vi.summarize(
            Both(actor=nn.Linear(6, 1), critic=nn.Linear(6, 1)).run, torch.randn(5, 6)
        ).teams
        == ()
    )


def test_an_optimizers_step_is_named_in_the_wiring():
    assert "step" in str(vi.summarize(Trainer().update, torch.randn(5, 6)).root.wiring)


def test_watch_sees_the_live_weights():
    agents, rows = [Agent(nn.Linear(6, 2)) for _ in range(3)], []
    optimizer = torch.optim.SGD([p for agent in agents for p in agent.actor.parameters()], 0.1)
    with vi.watch(agents, optimizer, log=lambda scalars, _: rows.append(scalars), every=1):
        sum(agent.actor.bias.sum() for agent in agents).backward()
        optimizer.step()
    norms = [value for key, value in rows[0].items() if key.endswith("grad_norm")]
    assert norms == pytest.approx([2**0.5] * 3)


def test_the_assertions_take_it():
    trainer = Trainer()
    with pytest.raises(AssertionError):
        vi.testing.assert_params(trainer, total=ACTOR + CRITIC)
    vi.testing.assert_params(trainer, total=ACTOR + CRITIC + 1)


def test_diff_and_largest_batch():
    trainer = Trainer()
    assert not vi.diff(trainer, copy.deepcopy(trainer))
    before = trainer.state()
    assert vi.largest_batch(trainer.loss, torch.randn(5, 6), memory="1 MB")
    assert trainer.state() == before


def test_the_command_runs_a_method(tmp_path, capsys):
    (file := tmp_path / "algo.py").write_text(
        "import torch\n"
        "class Algo:\n"
        "    def __init__(self): self.actor = torch.nn.Linear(6, 2)\n"
        "    def act(self, x): return self.actor(x)\n"
        "algo = Algo()\n"
    )
    assert main([f"{file}:algo.act", "--input-size", "5,6"]) == 0
    assert "[5, 2]" in capsys.readouterr().out


@pytest.mark.parametrize(
    "model", [Agent(None), Agent(None).act, Agent(nn.Parameter(torch.ones(1)))]
)
def test_an_object_without_a_module_is_refused(model):
    with pytest.raises(TypeError, match="holds no"):
        vi.summarize(model)
