"""What only a real CUDA device shows. All of these are skipped without one."""

import copy
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from nets import Holder, mlp, team
from oracles import codes, snapshot
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import vmapinfo as vi
from vmapinfo import summarize

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
HUGE = 10**8  # rows, which no card could hold
RECURRENT = [
    (nn.RNN, {}),
    (nn.GRU, {"batch_first": True}),
    (nn.GRU, {"num_layers": 2, "dropout": 0.5, "bias": False}),
    (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
    (nn.LSTM, {"proj_size": 16}),
]


def in_a_new_process(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("kind", "options"), RECURRENT)
@pytest.mark.parametrize("compute", [False, True])
def test_cudnns_recurrent_layers_keep_their_flat_weights(kind, options, compute):
    rnn, x = kind(32, 64, **options).cuda(), torch.randn(50, 50, 32, device="cuda")
    before = snapshot(rnn, x), [weight.data_ptr() for weight in rnn.parameters()]
    summary = summarize(rnn, x, backward=True, optimizer=torch.optim.Adam, compute=compute)
    assert (snapshot(rnn, x), [weight.data_ptr() for weight in rnn.parameters()]) == before
    macs = 50 * 50 * sum(weight.numel() for weight in rnn.parameters() if weight.dim() == 2)
    assert (summary.macs, summary.backward_macs) == (macs, 2 * macs)
    assert summary.params == sum(weight.numel() for weight in rnn.parameters())
    assert summary.memory.gradients == 4 * summary.params
    assert codes(summary) == ([] if compute else ["uncounted-memory"])


@pytest.mark.parametrize(("kind", "options"), RECURRENT)
@pytest.mark.parametrize("is_packed", [False, True])
def test_recurrent_layers_in_eval_are_skipped_exactly(kind, options, is_packed):
    rnn, x = kind(32, 64, **options).cuda().eval(), torch.randn(50, 50, 32, device="cuda")
    given = pack_padded_sequence(x, range(50, 0, -1), rnn.batch_first) if is_packed else x
    assert summarize(rnn, given) == summarize(rnn, given, compute=True)


@pytest.mark.parametrize(("kind", "options"), [*RECURRENT, (nn.LSTM, {"bias": False})])
@pytest.mark.parametrize(("rows", "compute"), [(50, True), (HUGE, False)])
def test_recurrent_layers_under_autocast(kind, options, rows, compute):
    rnn = kind(32, 64, **options).cuda()
    before = snapshot(rnn)
    with torch.autocast("cuda"):
        summary = summarize(rnn, input_size=(rows, 50, 32), backward=True, compute=compute)
    macs = rows * 50 * sum(weight.numel() for weight in rnn.parameters() if weight.dim() == 2)
    assert (summary.macs, summary.backward_macs) == (macs, 2 * macs)
    assert snapshot(rnn) == before


@pytest.mark.parametrize(("kind", "options"), RECURRENT[:4])
def test_a_plan_has_cudnns_reserve(kind, options):
    rnn, x = kind(32, 64, **options).cuda(), torch.randn(50, 50, 32, device="cuda")
    plan, real = (
        summarize(rnn, x, backward=True, device="cuda"),
        summarize(rnn, x, backward=True, compute=True),
    )
    assert plan.memory.saved == pytest.approx(real.memory.saved, rel=0.01)


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_recurrent_layers_values_are_computed_when_they_steer(device):
    def run(m, x):
        out = m.rnn(x)[0]
        return m.head(out) if out.abs().max() < 1.5 else out

    net = Holder(run, rnn=nn.LSTM(32, 64), head=nn.Linear(64, 2)).cuda()
    summary = summarize(net, input_size=(50, 50, 32), backward=True, device=device)
    assert summary.macs == 50 * 50 * (4 * 64 * (32 + 64) + 64 * 2)


def test_a_forward_that_flattens_its_weights_moves_none_of_the_users():
    def run(m, x):
        m.rnn.flatten_parameters()
        return m.rnn(x)[0]

    net, x = Holder(run, rnn=nn.LSTM(128, 256)).cuda(), torch.randn(9, 50, 128, device="cuda")
    before = snapshot(net), [weight.data_ptr() for weight in net.parameters()]
    for compute in (False, True):
        summary = summarize(net, x, backward=True, compute=compute)
        assert (snapshot(net), [weight.data_ptr() for weight in net.parameters()]) == before
        assert summary.macs == 9 * 50 * 4 * 256 * (128 + 256)
        assert summary.memory.gradients == 4 * summary.params


@pytest.mark.parametrize("at", [0, 1])
@pytest.mark.parametrize("compute", [False, True])
def test_looking_changes_no_later_dropout(at, compute):
    net = Holder(lambda m, x: F.dropout(m.rnn(x)[0]), rnn=nn.GRU(8, 8, 2, dropout=0.5)).cuda()
    x = torch.ones(5, 4, 8, device="cuda")

    def outputs(looks):
        torch.manual_seed(3)
        for step in range(3):
            if looks and step == at:
                summarize(net, x, backward=True, compute=compute)
            yield net(x)

    assert_close(list(outputs(looks=True)), list(outputs(looks=False)), rtol=0, atol=0)


@pytest.mark.parametrize("width", [64, 20])
@pytest.mark.parametrize(
    "kernel", [None, "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"]
)
def test_each_attention_kernel(kernel, width):
    if width % 8 and kernel in ("EFFICIENT_ATTENTION", "CUDNN_ATTENTION"):
        pytest.skip("it takes only aligned heads")

    def run(m, x):
        with sdpa_kernel(getattr(SDPBackend, kernel)) if kernel else nullcontext():
            return F.scaled_dot_product_attention(*[x * m.scale] * 3, dropout_p=0.125)

    net = Holder(run, scale=nn.Parameter(torch.ones(1))).cuda().half()
    x = torch.randn(4, 3, 200, width, device="cuda").half()
    summary, macs = summarize(net, x, backward=True), 4 * 3 * 200 * 200 * 2 * width
    assert (summary.macs, summary.backward_macs) == (macs, 2 * macs)
    assert summary.memory == summarize(net, x, backward=True, compute=True).memory
    assert summarize(net, x).memory == summarize(net, x, compute=True).memory


def test_skipping_takes_none_of_the_cards_memory():
    net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)).cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    summary = summarize(net, input_size=(HUGE, 3, 34, 34), backward=True)
    assert summary.macs == HUGE * 8 * 32 * 32 * 27
    assert torch.cuda.max_memory_allocated() - before < 10**6


def test_a_peak_is_the_allocators():
    net, x = team(64, 8, cells=(256, 256)).cuda(), torch.randn(8192, 3, 64, device="cuda")
    peak = summarize(net, x, backward=True).memory
    net(x).sum().backward()  # cuBLAS takes its workspace
    net.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    net(x).sum().backward()
    added = torch.cuda.max_memory_allocated() - before
    assert peak.peak - peak.weights - peak.inputs == pytest.approx(added, rel=0.03)


def test_a_model_on_the_cpu_does_not_start_cuda():
    in_a_new_process(
        "import torch, vmapinfo\n"
        "for device in (None, 'H100'):\n"
        "    options = dict(backward=True, optimizer=torch.optim.Adam, device=device)\n"
        "    vmapinfo.summarize(torch.nn.Linear(4, 4), input_size=(2, 4), **options)\n"
        "    assert not torch.cuda.is_initialized(), device"
    )


def test_a_bad_index_is_an_error_that_the_gpu_survives():
    """After a kernel's failed assertion, the process can use its GPU no more."""
    in_a_new_process("""if True:
        import pytest, torch, vmapinfo
        from torch import nn

        def on_gpu(*values):
            return torch.tensor(values, device="cuda")

        for model, *inputs in [
            (nn.Embedding(10, 4).cuda(), on_gpu(3, 10)),
            (nn.Embedding(10, 4).cuda(), on_gpu(3, -1).repeat(50_000)),
            (nn.CrossEntropyLoss(), on_gpu([0.0, 1.0]), on_gpu(2)),
            (nn.BCELoss(), on_gpu(1.5), on_gpu(1.0)),
        ]:
            for compute in (False, True):
                with pytest.raises(vmapinfo.TraceError):
                    vmapinfo.summarize(model, *inputs, compute=compute)
        torch.cuda.synchronize()
    """)


def test_what_only_the_cpu_refuses_or_only_we_doubt_still_runs():
    def run(_, x, index):
        return x.index_fill(0, index - 1, 0), index // index

    x, index = torch.ones(3, device="cuda"), torch.zeros(1, dtype=torch.long, device="cuda")
    assert summarize(Holder(run), x, index).root.output_shapes == ((3,), (1,))


def test_a_graph_is_never_replayed():
    x = torch.randn(4, 3, 6, device="cuda")
    norm = torch.cuda.make_graphed_callables(nn.BatchNorm1d(3).cuda(), (x.clone(),))
    net = nn.Sequential(norm, team().cuda())
    before = snapshot(net)
    assert "uncounted-op" in codes(summarize(net, x))
    with pytest.raises(vi.VmapinfoError, match="CUDA graph"):
        vi.compare_members(net, x)
    assert snapshot(net) == before


def test_work_in_cupy_is_marked_and_writes_to_a_copy():
    cupy = pytest.importorskip("cupy")

    def run(m, x):
        cupy.asarray(m.fc.bias.detach())[:] = 7
        return torch.as_tensor(cupy.asarray(m.fc(x).detach()) * 2, device="cuda")

    net = Holder(run, fc=nn.Linear(200, 200).cuda())
    before = snapshot(net)
    assert codes(summarize(net, torch.ones(200, 200, device="cuda"))) == ["uncounted-op"]
    assert snapshot(net) == before


def test_watch_lets_a_graph_be_captured():
    net, x = team().cuda(), torch.ones(2, 3, 6, device="cuda")
    twin = copy.deepcopy(net)
    optimizer, graph = torch.optim.SGD(net.parameters(), 0.1), torch.cuda.CUDAGraph()

    def step(net, optimizer):
        optimizer.zero_grad()
        net(x).sum().backward()
        optimizer.step()

    with vi.watch(net, optimizer, log=lambda *_: None, every=1):
        with torch.cuda.stream(torch.cuda.Stream()):
            step(net, optimizer)
        torch.cuda.synchronize()
        with pytest.warns(UserWarning, match="CUDA graph"), torch.cuda.graph(graph):
            step(net, optimizer)
        graph.replay()
    for _ in range(2):
        step(twin, torch.optim.SGD(twin.parameters(), 0.1))
    assert_close(net(x), twin(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_plan_saves_what_cuda_saves_under_autocast(dtype):
    def run(m, x):
        with torch.autocast("cuda", dtype):
            return F.dropout(m.norm(m.net(x))).softmax(-1)

    net, x = Holder(run, net=mlp(64, 256, 128), norm=nn.LayerNorm(128)), torch.randn(999, 64)
    plan = summarize(net, x, backward=True, device="cuda")
    real = summarize(net.cuda(), x.cuda(), backward=True, compute=True)
    assert plan.memory.saved == real.memory.saved


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}])
def test_a_built_optimizer_keeps_its_state(options):
    net, x = mlp(200, 300, 2).cuda(), torch.randn(99, 200, device="cuda")
    optimizer = torch.optim.Adam(net.parameters(), **options)
    net(x).sum().backward()
    optimizer.step()
    before = snapshot(net, list(optimizer.state.values()))
    step = {"backward": True, "optimizer": optimizer}
    assert summarize(net, x, **step) == summarize(net, x, **step, compute=True)
    assert snapshot(net, list(optimizer.state.values())) == before


@pytest.mark.filterwarnings("error:RNN module weights")
def test_a_recurrent_agent_is_shipped_from_the_gpu(tmp_path):
    def run(m, x):
        return torch.stack([gru(x[:, at])[0] for at, gru in enumerate(m.agents)], 1)

    agents = nn.ModuleList(nn.GRU(6, 8, batch_first=True) for _ in range(3))
    net, x = Holder(run, agents=agents).cuda(), torch.randn(4, 3, 5, 6, device="cuda")
    assert_close(vi.extract(net, 1)(x[:, 1])[0], net(x)[:, 1])
    vi.assign(net, 0, vi.extract(net, 1))
    assert_close(agents[0].state_dict(), agents[1].state_dict())
    torch.save(net.state_dict(), tmp_path / "net.pt")
    stored = vi.summarize_checkpoint(tmp_path / "net.pt")
    assert stored.params == summarize(net).params == 3 * 3 * 8 * (6 + 8 + 2)
