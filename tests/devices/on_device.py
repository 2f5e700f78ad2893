"""Models on CUDA or the stand-in, held against the same on the CPU. test_devices.py runs these."""

import copy
import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from devices.stand_in import start
from nets import Holder, mlp, team
from oracles import codes, mlp_macs, real_step, snapshot
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close
from torchrl.envs import PendulumEnv
from zoo import ZOO

import vmapinfo as vi
from vmapinfo import summarize, testing
from vmapinfo.torchinfo import summary as torchinfo_summary

GPU = start(os.environ["STAND_IN"]) if "STAND_IN" in os.environ else torch.device("cuda", 0)
HUGE = 10**9  # rows, which no machine could compute
# DataParallel needs streams, which the stand-in lacks.
CPU_ONLY = ("dynamically_quantized", "compiled", "data_parallel")
# An accelerator runs these with other operators, which take other memory.
OTHER_KERNELS = (
    "attention",
    "transformer",
    "lstm",
    "gru",
    "recurrent",
    "rnn",
    "functional_with_buffers",
)


def figures(summary):
    return [(layer.path, layer.params, layer.macs, layer.copies) for layer in summary.layers()]


@pytest.mark.parametrize("name", [name for name in ZOO if name not in CPU_ONLY])
def test_the_zoo(name):
    rows = 2100  # so that some operators are skipped, and some are not
    host = ZOO[name](rows)
    with GPU:
        case = ZOO[name](rows)
    if name == "loss_qmix":  # it names the CPU
        case.model.to(GPU)
    before = snapshot(case.model, case.inputs)
    expected = summarize(host.model, *host.inputs)
    skipped = summarize(case.model, *case.inputs)
    computed = summarize(case.model, *case.inputs, compute=True)
    assert snapshot(case.model, case.inputs) == before
    assert (figures(skipped), skipped.teams) == (figures(expected), expected.teams)
    assert (codes(computed), computed.memory.device) == (codes(expected), GPU.type)
    if GPU.type == "cuda" and any(isinstance(m, nn.RNNBase) for m in case.model.modules()):
        assert figures(skipped) == figures(computed)
        assert skipped.memory.peak <= computed.memory.peak  # without cuDNN's reserve
        assert not skipped.memory.exact or skipped.memory == computed.memory
    else:
        assert skipped.to_json() == computed.to_json()
    if not any(word in name for word in OTHER_KERNELS):
        assert 0 <= expected.memory.peak - skipped.memory.peak <= 48  # the zoo's spec is the host's


@pytest.fixture
def twins():
    """A team and its batch on the CPU, and the same on the device."""
    net, x = team(), torch.randn(4, 3, 6)
    return (net, x), (copy.deepcopy(net).to(GPU), x.to(GPU))


def logged(net, x):
    optimizer, found = torch.optim.SGD(net.parameters(), 0.1), {}
    with vi.watch(net, optimizer, log=lambda scalars, _: found.update(scalars)):
        net(x).sum().backward()
        optimizer.step()
    return found


def assigned(net, x):
    vi.assign(net, 0, vi.extract(net, 2))
    return net(x).cpu()


def saved(net, _):
    torch.save(net.state_dict(), "net.pt")
    return vi.summarize_checkpoint("net.pt", stats=True).to_records()


def exported(net, x):
    vi.export_torch(net, x, agent=1, to="agent.pt2")
    return torch.export.load("agent.pt2").module()({"input": x[:, 1].cpu()})["output"]


def exported_to_onnx(net, x):
    runtime = pytest.importorskip("onnxruntime")
    vi.export_onnx(net, x, agent=1, to="agent.onnx")
    session = runtime.InferenceSession("agent.onnx")
    return torch.tensor(session.run(None, {"input": x[:, 1].cpu().numpy()})[0])


def asserted(net, x):
    testing.assert_params(net, total=3 * 74)
    testing.assert_cost(net, x, macs=4 * 3 * 64)


CALLS = {
    "summarize": lambda net, x: summarize(net, x, stats=True, backward=True).to_records(),
    "input_size": lambda net, _: figures(summarize(net, input_size=(HUGE, 3, 6))),
    "largest_batch": lambda net, x: vi.largest_batch(net, x, memory="1 GB", backward=True),
    "compare_members": lambda net, x: str(vi.compare_members(net, x)),
    "diff": lambda net, _: str(vi.diff(net, team().requires_grad_(False))),
    "unstack": lambda net, x: vi.unstack(net)(x).cpu(),
    "extract": lambda net, x: vi.extract(net, 1)(x[:, 1]).cpu(),
    "torchinfo": lambda net, x: str(torchinfo_summary(net, input_data=x, verbose=0)),
    **{f.__name__: f for f in (logged, assigned, saved, exported, exported_to_onnx, asserted)},
}


@pytest.mark.parametrize("call", CALLS)
def test_every_public_call(twins, call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = []
    for net, x in twins:
        torch.manual_seed(1)
        results.append(CALLS[call](net, x))
    if torch.is_tensor(results[0]) or (call, GPU.type) == ("logged", "cuda"):  # it rounds otherwise
        assert_close(*results)
    else:
        assert results[0] == results[1]


def test_a_training_step_leaves_the_optimizers_counters_on_the_host():
    net, x = mlp(60, 800, 2), torch.randn(500, 60)
    _, peak = real_step(copy.deepcopy(net), [x], torch.sum, torch.optim.SGD)
    options = {"backward": True, "optimizer": torch.optim.SGD}
    assert summarize(net.to(GPU), x.to(GPU), **options).memory.peak == peak
    summary = summarize(net, x.to(GPU), backward=True, optimizer=torch.optim.Adam)
    assert (summary.memory.optimizer, codes(summary)) == (2 * 4 * summary.params, [])


@pytest.mark.parametrize("compute", [False, True])
def test_the_hosts_memory_is_not_the_devices(compute):
    table, head = nn.Embedding(10_000, 64), nn.Linear(64, 4).to(GPU)
    net = Holder(lambda m, ids: m.head(m.table(ids).to(GPU)), table=table, head=head)
    ids = torch.zeros(500, dtype=torch.long)
    summary = summarize(net, ids, compute=compute)
    memory = summary.memory
    assert (memory.device, memory.weights, memory.inputs) == (GPU.type, 4 * 260, 0)
    assert memory.peak == 4 * (260 + 500 * 64 + 500 * 4)
    assert codes(summary) == ["other-devices"]
    assert "2.7 MB on cpu" in summary.notes[0].message
    memory = summarize(net, ids, backward=True, optimizer=torch.optim.Adam, compute=compute).memory
    assert (memory.gradients, memory.optimizer) == (4 * 260, 8 * 260)
    assert memory.saved == 4 * 500 * 64
    assert min(dict(memory.at_peak).values()) > 0


@pytest.mark.parametrize("make", [torch.arange, torch.eye, torch.ones])
def test_a_device_without_an_index_is_the_current_one(make):
    net = Holder(lambda m, x: make(20_000, device=GPU.type) * m.fc(x), fc=nn.Linear(6, 1).to(GPU))
    summary = summarize(net, torch.ones(1, 6, device=GPU))
    assert (summary.memory.weights, summary.memory.inputs, codes(summary)) == (28, 24, [])
    assert summary.memory.peak > 2 * 4 * 20_000


def test_meta_weights_follow_the_inputs():
    net, x = mlp(6, 8, 2), torch.randn(4, 6)
    expected = replace(summarize(net, x).memory, device=GPU.type)
    assert summarize(net.to("meta"), x.to(GPU)).memory == expected


@pytest.mark.parametrize(("of_env", "of_model"), [("cpu", GPU), (GPU, "cpu")])
def test_an_environments_step_goes_to_the_model(of_env, of_model):
    layer = Holder(lambda m, th: m.fc(th[..., None]), fc=nn.Linear(1, 5).to(of_model))
    policy, env = TensorDictModule(layer, ["th"], ["action"]), PendulumEnv().to(of_env)
    assert summarize(policy, env=env).macs == 5
    assert vi.largest_batch(policy, env=env, memory="1 GB") > 10**6


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("kind", "gates"), [(nn.GRUCell, 3), (nn.LSTMCell, 4)])
def test_fused_cells_are_skipped(kind, gates, bias):
    cell = kind(6, 8, bias).to(GPU)
    summary = summarize(cell, input_size=(HUGE, 6), backward=True)
    assert (summary.macs, codes(summary)) == (HUGE * gates * 8 * (6 + 8), [])
    options = {"input_size": (3000, 6), "backward": True}
    assert summarize(cell, **options) == summarize(cell, **options, compute=True)


def test_indices_from_the_host_are_skipped():
    def greedy(m, x):
        values, rows = m.fc(x), torch.arange(len(x))
        values[rows, 0] = values[rows, 1]
        return values[rows, values.argmax(1)]

    net = Holder(greedy, fc=nn.Linear(6, 4).to(GPU))
    summary = summarize(net, input_size=(HUGE, 6), backward=True)
    assert (summary.macs, summary.backward_macs) == (HUGE * 24, HUGE * 24)
    assert codes(summary) == ["other-devices"]


@pytest.mark.parametrize("compute", [False, True])
@pytest.mark.parametrize("everything", [False, True])
def test_offloaded_weights_come_to_the_device_one_layer_at_a_time(everything, compute, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    monkeypatch.setattr("accelerate.utils.modeling.clear_device_cache", lambda *_, **__: None)
    net = mlp(100, 100, 100)
    expected = summarize(net, stats=True)
    if everything:
        accelerate.cpu_offload(net, execution_device=GPU)
    else:
        accelerate.dispatch_model(net, {"0": 0, "1": 0, "2": "cpu"})
    before = snapshot(net)
    summary = summarize(net, torch.ones(4, 100), stats=True, compute=compute)
    assert snapshot(net) == before
    assert (summary.macs, codes(summary)) == (4 * mlp_macs(100, 100, 100), ["other-devices"])
    assert summary.memory.peak // (4 * 10_100) == (1 if everything else 2)
    assert [w.stats for w in summary["2"].weights] == [w.stats for w in expected["2"].weights]


@pytest.fixture
def rank_0_of_2():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


class NormThenRelu(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize("kind", [nn.SyncBatchNorm, NormThenRelu])
def test_a_synchronized_norm_runs_alone(rank_0_of_2, kind):
    """The stand-in has no kernel for the synchronized path."""
    net, x = nn.Sequential(nn.Linear(6, 2048), kind(2048)).to(GPU), torch.randn(4, 6).to(GPU)
    before = snapshot(net)
    summary = summarize(net, x, backward=True, compute=True)
    assert (summary.macs, summary["1"].type) == (4 * 6 * 2048, kind.__name__)
    assert snapshot(net) == before


def test_statistics_that_a_kernel_gathers_go_to_a_copy():
    def run(m, x):
        counts = x.new_full((2,), 8)
        return torch.batch_norm_gather_stats_with_counts(x, x, x, m.mean, None, 0.1, 1e-5, counts)

    net, x = Holder(run, mean=torch.zeros(2048, device=GPU)), torch.ones(2, 2048, device=GPU)
    summarize(net, x)
    assert not net.mean.cpu().any()
    net(x)
    assert net.mean.cpu().all()
