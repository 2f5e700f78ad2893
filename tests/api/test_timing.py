"""A clock that only the layers advance stands in for the real one, so no test depends on speed."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from nets import Holder, mlp, team, team_sac, transitions
from oracles import snapshot
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode
from torch.utils.checkpoint import checkpoint

from vmapinfo import Summary, diff, summarize
from vmapinfo._api import stopwatch, timing
from vmapinfo._cli import main

X = torch.ones(2, 4)


@pytest.fixture
def spend(monkeypatch):
    """The clock lives on a module, which no copy takes along."""
    monkeypatch.setattr(timing, "clock", 0, raising=False)
    for module in (timing, stopwatch):
        monkeypatch.setattr(module, "perf_counter_ns", lambda: timing.clock)


def advance(milliseconds):
    timing.clock += milliseconds * 10**6


class Slow(nn.Module):
    def __init__(self, forward=30, backward=0):
        super().__init__()
        self.takes = forward, backward

    def forward(self, x):
        advance(self.takes[0])
        y = x * 2
        if y.requires_grad:
            y.grad_fn.register_prehook(lambda _: advance(self.takes[1]))
        return y


@pytest.mark.usefixtures("spend")
def test_time_belongs_to_the_layer_that_took_it():
    model = nn.Sequential(nn.Linear(4, 4), Slow(40, 20), nn.Sequential(Slow(10, 60), nn.ReLU()))
    summary = summarize(model, X, backward=True, time=True)
    found = {x.path: (x.seconds, x.backward_seconds) for x in summary.layers()}
    assert found == {
        "": (0.05, 0.08),
        "1": (0.04, 0.02),
        "2": (0.01, 0.06),
        "2.0": (0.01, 0.06),
        "0": (0, 0),
        "2.1": (0, 0),
    }
    assert "≈ 50 ms forward + ≈ 80 ms backward" in str(summary)
    assert summary.scalars()["seconds"] == summary.to_records()[0]["seconds"] == 0.05
    assert Summary.from_json(summary.to_json()) == summary
    assert not diff(summary, summarize(model, X, backward=True))


@pytest.mark.usefixtures("spend")
def test_time_inside_a_stack_and_over_several_calls():
    net = team(activation_class=Slow)
    model = Holder(lambda m, x: m.net(x) + m.net(x), net=net)
    summary = summarize(model, input_size=(4, 3, 6), time=True)
    assert summary["net.agent_networks.*.1"].seconds == summary.root.seconds == 0.06
    assert summary.root.backward_seconds is None


@pytest.mark.usefixtures("spend")
def test_the_overview_keeps_the_slow_layer():
    layers = [nn.Linear(4 + at, 5 + at) for at in range(90)]
    summary = summarize(nn.Sequential(*layers[:40], Slow(), *layers[40:]), X, time=True)
    assert "40: Slow" in str(summary)


def milliseconds(summary, figure="seconds"):
    return {layer.path: round(1000 * getattr(layer, figure)) for layer in summary.layers()}


def yielding(m, x):
    yield m.a(x)
    yield m.b(x)


def by_signature(m, x):
    return m.b(m.a(x)) if "x" in inspect.signature(m.a.forward).parameters else x


@pytest.mark.usefixtures("spend")
@pytest.mark.parametrize(
    "forward", [yielding, by_signature, lambda m, x: m.b.forward(m.a.forward(x))]
)
def test_ways_to_call_layers(forward):
    summary = summarize(Holder(forward, a=Slow(10), b=Slow(20)), X, time=True)
    assert milliseconds(summary) == {"": 30, "a": 10, "b": 20}


@pytest.mark.usefixtures("spend")
def test_a_layers_hooks_are_its_own_time():
    model = nn.Sequential(Slow(10), Slow(20))
    model[0].register_forward_pre_hook(lambda *_: advance(1))
    model[0].register_forward_hook(lambda *_: advance(2))
    assert milliseconds(summarize(model, X, time=True)) == {"": 33, "0": 13, "1": 20}
    direct = Holder(lambda m, x: m.a.forward(x), a=model[0])
    assert milliseconds(summarize(direct, X, time=True)) == {"": 10, "a": 10}


@pytest.mark.usefixtures("spend")
def test_work_in_another_thread_is_noted():
    def forward(m, x):
        with ThreadPoolExecutor(1) as pool:
            return m.b(pool.submit(m.a, x).result())

    model, x = Holder(forward, a=Slow(10, 7), b=Slow(20, 1)), torch.ones(2, requires_grad=True)
    summary = summarize(model, x, backward=True, time=True)
    assert milliseconds(summary) == {"": 30, "a": 0, "b": 20}
    assert summary.root.backward_seconds == 0.008
    assert [(note.code, note.message[:5]) for note in summary.notes] == [("timing", "a ran")]


@pytest.mark.usefixtures("spend")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_spends_the_forward_again(reentrant):
    def forward(m, x):
        return checkpoint(m.block, m.fc(x), use_reentrant=reentrant)

    block = nn.Sequential(Slow(10, 1), Slow(20, 2), nn.Tanh())
    model = Holder(forward, fc=nn.Linear(4, 4), block=block)
    found = milliseconds(summarize(model, X, backward=True, time=True), "backward_seconds")
    assert found == {"": 33, "fc": 0, "block": 33, "block.0": 11, "block.1": 22, "block.2": 0}


@pytest.mark.usefixtures("spend")
def test_a_state_is_that_after_one_step():
    def forward(m, x):
        m.seen.append(1)
        advance(len(m.seen))
        if m.table is None:
            m.table = m.build(x)
        return x + m.table

    model = Holder(forward, seen=[], table=None, build=Slow(50))
    summary = summarize(model, X, time=True)
    assert milliseconds(summary) == {"": 2, "build": 0}
    assert [(n.code, n.message.split()[0]) for n in summary.notes] == [("timing", "build")]


@pytest.mark.usefixtures("spend")
@pytest.mark.parametrize("size", [100, 10_000])
def test_a_buffer_does_not_drift(size):
    model = Holder(lambda m, x: advance(int(m.count.add_(1)[0])) or x + 1)
    model.register_buffer("count", torch.zeros(size))
    assert milliseconds(summarize(model, X, time=True)) == {"": 2}


@pytest.mark.usefixtures("spend")
def test_a_layer_that_runs_from_the_second_step_on():
    def forward(m, x):
        m.steps += 1
        return m.later(x) if m.steps > 1 else x + 1

    summary = summarize(Holder(forward, steps=0, later=Slow(30)), X, time=True)
    assert milliseconds(summary) == {"": 30, "later": 30}
    assert [(n.code, n.message.split()[0]) for n in summary.notes] == [("timing", "later")]


@pytest.mark.usefixtures("spend")
def test_the_layers_that_are_timed_are_those_that_were_drawn():
    def forward(m, x):
        return [layer(x) for layer in m.layers if torch.rand([]) < 0.5]

    model = Holder(forward, layers=nn.ModuleList(Slow(1) for _ in range(20)))
    layers = summarize(model, X, time=True)["layers"].children
    assert {(layer.calls, layer.seconds) for layer in layers} == {(0, 0), (1, 0.001)}


@pytest.mark.usefixtures("spend")
def test_a_block_that_is_used_twice_has_its_time_in_both_places():
    block = nn.Sequential(nn.Linear(4, 4), Slow(10))
    found = milliseconds(summarize(nn.Sequential(block, block), X, time=True))
    assert found == {"": 20, "0": 10, "0.0": 0, "0.1": 10, "1": 10}


@pytest.mark.usefixtures("spend")
def test_a_shared_layer_is_recomputed_in_its_place():
    def forward(m, x):
        return checkpoint(m.q, checkpoint(m.p, m.fc(x), use_reentrant=True), use_reentrant=True)

    shared = Slow(10, 1)
    model = Holder(forward, fc=nn.Linear(4, 4), p=nn.Sequential(shared), q=nn.Sequential(shared))
    found = milliseconds(summarize(model, X, backward=True, time=True), "backward_seconds")
    assert (found["p"], found["q"]) == (11, 11)


@pytest.mark.usefixtures("spend")
def test_the_first_step_is_timed_where_a_second_fails():
    def forward(m, x):
        m.hidden = m.slow(m.fc(x + m.hidden))  # its graph is gone after one backward pass
        return m.hidden

    model = Holder(forward, fc=nn.Linear(4, 4), slow=Slow(10, 5), hidden=torch.zeros(4))
    summary = summarize(model, X, backward=True, time=True)
    assert (summary.root.seconds, summary.root.backward_seconds) == (0.01, 0.005)
    assert "so the first is timed" in summary.notes[0].message


@pytest.mark.usefixtures("spend")
def test_the_backward_of_a_branch():
    model = Holder(
        lambda m, x: torch.cond(x.sum() > 0, m.a, m.b, (x,)),
        a=nn.Sequential(nn.Linear(4, 4), Slow(10, 5)),
        b=nn.Linear(4, 4),
    )
    assert summarize(model, X, backward=True, time=True)["a"].backward_seconds == 0.005


def test_the_timed_runs_have_no_tracer(monkeypatch):
    monkeypatch.setattr(timing, "modes", [], raising=False)
    model = Holder(lambda m, x: timing.modes.append(_get_current_dispatch_mode() is None) or x + 1)
    summarize(model, X, time=True)
    assert timing.modes[:2] == [False, False]  # the trace, and the warm-up
    assert set(timing.modes[2:]) == {True}


def test_a_write_in_a_later_run_does_not_reach_the_model():
    def forward(m, x):
        m.runs += 1
        if m.runs > 1:
            m.net[0].weight.data.zero_()
        return F.dropout(m.net(x.mul_(2)))

    model, x = Holder(forward, net=mlp(64, 64, 2), runs=0), torch.ones(200, 64)
    before = snapshot(model, x)
    assert summarize(model, x, backward=True, time=True).root.seconds > 0
    assert snapshot(model, x) == before


def test_a_loss_and_its_targets():
    summary = summarize(team_sac(), transitions(8, 3), backward=True, time=True)
    online, target = summary["qvalue_network"], summary["target_qvalue_network"]
    assert min(online.seconds, online.backward_seconds, target.seconds) > 0
    assert target.backward_seconds == 0


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (mlp(4, 2), {"input_size": (2, 4), "device": "A100"}, "only plans"),
        (mlp(4, 2), {}, "needs a batch"),
        (mlp(4, 2).to("meta"), {"input_size": (2, 4)}, "meta weights"),
        (mlp(4, 2), {"input_size": (10**12, 4)}, "Use a smaller batch"),
    ],
)
def test_what_cannot_be_timed(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        summarize(model, time=True, **options)


def test_the_command(capsys):
    assert main(["torch.nn:ReLU", "--input-size", "2,4", "--time"]) == 0
    assert "measured on this machine" in capsys.readouterr().out
