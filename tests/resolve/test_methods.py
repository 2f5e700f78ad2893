"""A bound method in place of a model."""

import copy
import functools
import pickle

import pytest
import torch
from nets import mlp, observations, policy, team
from oracles import mlp_macs, mlp_params, snapshot
from tensordict.nn import TensorDictModule
from torch import nn

import vmapinfo
from vmapinfo import TraceError, diff, summarize, unstack
from vmapinfo._cli import main

MEMBER, MACS = mlp_params(6, 8, 2), mlp_macs(6, 8, 2)


def unnamed(method):
    return lambda *args: method(*args)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.team, self.calls = nn.Linear(6, 6), team(), []
        self.again = self.twice

    def forward(self, x):
        return self.body(x)

    def act(self, x):
        self.calls.append(x)
        self.last = x
        return self.team(x)

    def twice(self, x):
        return self(self(x))

    def directly(self, x, steps=3):
        for _ in range(steps):
            x = self.forward(x)
        return x

    def through_an_attribute(self, x):
        return self.again(x)

    @torch.no_grad()
    def decorated(self, x):
        return self.twice(x)

    @unnamed
    def hidden(self, x):
        return self.twice(x)


def test_the_tree_is_the_modules():
    agent, x = Agent(), torch.randn(4, 3, 6)
    before = snapshot(agent)
    summary = summarize(agent.act, x)
    assert (summary.root.type, summary.params, summary.macs) == (
        "Agent",
        42 + 3 * MEMBER,
        12 * MACS,
    )
    assert summary.root.output_shapes == ((4, 3, 2),)
    assert summarize(agent.act).to_json() == summarize(agent).to_json()
    assert not diff(agent.act, agent)
    assert snapshot(agent) == before
    assert not agent.calls
    assert vars(agent).keys() == vars(Agent()).keys()


@pytest.mark.parametrize(
    ("name", "calls"),
    {
        "forward": 1,
        "__call__": 1,
        "twice": 2,
        "directly": 3,
        "through_an_attribute": 2,
        "decorated": 2,
        "hidden": 2,
    }.items(),
)
def test_a_method_may_call_its_module(name, calls):
    summary = summarize(getattr(Agent(), name), input_size=(4, 6))
    assert (summary.macs, summary["body"].calls, summary.root.calls) == (calls * 144, calls, 1)


def test_hooks_run_only_where_the_method_calls_its_module():
    agent, x = Agent(), torch.randn(4, 6)
    agent.register_forward_pre_hook(lambda _, args: args[0].repeat(2, 1))
    assert summarize(agent.directly, x).macs == 3 * 4 * 36
    assert summarize(agent.twice, x).macs == (8 + 16) * 36


def test_methods_serve_with_other_options():
    agent, x = Agent(), torch.randn(4, 6)
    assert summarize(agent.directly, x, input_kwargs={"steps": 5}).macs == 5 * 144
    assert summarize({"a": agent.twice, "b": agent.directly}, x).macs == 5 * 144
    assert summarize(torch.compile(agent.twice, backend="eager"), x).macs == 2 * 144
    step = summarize(agent.twice, x, backward=True, optimizer=torch.optim.Adam(agent.parameters()))
    assert step.backward_macs == 3 * 144
    del agent.team
    assert summarize(agent.twice, x, params=torch.randn(7, 42)).macs == 7 * 2 * 144


def test_every_door_runs_the_method(tmp_path):
    agent, x = Agent(), torch.randn(4, 3, 6)
    right = agent.team(x).detach()
    batch = vmapinfo.largest_batch(agent.act, x, memory="1 MB")
    assert summarize(agent.act, input_size=(batch + 1, 3, 6)).memory.peak > 10**6
    assert vmapinfo.compare_members(agent.act, x).output_distance[0][1] > 0
    saved = torch.export.load(vmapinfo.export_torch(agent.twice, x, to=tmp_path / "a.pt2"))
    torch.testing.assert_close(saved.module()({"input": x})["output"], agent.twice(x))
    del agent.again
    looped = unstack(agent.act)
    for each in (copy.deepcopy(looped), pickle.loads(pickle.dumps(looped)), looped):
        torch.testing.assert_close(each(x), right)
    assert not agent.calls


def test_a_tensordict_modules_method_takes_what_its_signature_says():
    class Encoder(TensorDictModule):
        def encode(self, x):
            return self.module(x)

    encoder, actor = Encoder(mlp(6, 8, 2), ["observation"], ["code"]), policy(mlp(6, 8, 4))
    summary = summarize(encoder.encode, input_size=(4, 6))
    assert (summary.macs, summary.root.output_shapes) == (4 * MACS, ((4, 2),))
    assert summarize(actor.get_dist, input_size=(4, 6)).macs == 4 * mlp_macs(6, 8, 4)
    assert summarize(actor.get_dist, observations(4)).macs == 4 * mlp_macs(6, 8, 4)


def test_the_command_takes_a_method(tmp_path, capsys):
    (tmp_path / "world.py").write_text(
        "from torch import nn\n"
        "class World(nn.ModuleDict):\n"
        "    def score(self, x): return self['head'](x)\n"
        "    def part(self): return self['head']\n"
        "world = World({'head': nn.Linear(6, 2)})\n"
    )
    for name, root in (("score", "World"), ("part", "Linear")):
        assert main([f"{tmp_path}/world.py:world.{name}", "--input-size", "4,6"]) == 0
        assert root in capsys.readouterr().out


@pytest.mark.parametrize(
    ("model", "clue"),
    [
        (lambda x: x, "the forward of a module"),
        (functools.partial(nn.ReLU().forward), "input_kwargs="),
    ],
)
def test_what_is_no_module_gets_its_cure(model, clue):
    with pytest.raises(TypeError, match=clue):
        summarize(model)


def test_errors_point_at_the_method():
    with pytest.raises(TraceError, match="Pass the method"):
        summarize(nn.Module(), torch.ones(1))
    with pytest.raises(TraceError, match="an argument of its own"):
        summarize(Agent().directly, input_kwargs={"steps": 1})
