"""CUDA's and MPS's own operators, called on the CPU. Being skipped, they need no kernel."""

from types import SimpleNamespace

import pytest
import torch
from nets import Holder, team
from oracles import codes
from torch import nn

from vmapinfo import summarize, watch
from vmapinfo._isolate.sandbox import sandbox

aten = torch.ops.aten
STEPS, ROWS = 7, 10**9


def cudnn(rnn, x, states, flat=None, dropout_state=None, weights=None):
    weights, mode = weights or list(rnn.parameters()), {"LSTM": 2, "GRU": 3}[rnn.mode]
    sizes = mode, rnn.hidden_size, rnn.proj_size, rnn.num_layers
    options = rnn.batch_first, 0.0, rnn.training, rnn.bidirectional, [], dropout_state
    per_layer, states = len(rnn.all_weights[0]), [*states, None][:2]
    return aten._cudnn_rnn(x, weights, per_layer, flat, *states, *sizes, *options)


def run_by(kernel, rnn):
    def run(m, x):
        rows, layers = x.shape[not rnn.batch_first], rnn.num_layers * (1 + rnn.bidirectional)
        widths = [rnn.proj_size or rnn.hidden_size, rnn.hidden_size][: 1 + (rnn.mode == "LSTM")]
        return kernel(m.rnn, x, [x.new_zeros(layers, rows, width) for width in widths])[0]

    return Holder(run, rnn=rnn)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.GRU, {}),
        (nn.LSTM, {"proj_size": 3, "num_layers": 2}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True}),
    ],
)
def test_recurrent_layers_are_skipped(kind, options, batch_first):
    """Autograd checks the shape of each gradient."""
    rnn = kind(6, 8, batch_first=batch_first, **options)
    shape = (ROWS, STEPS, 6) if batch_first else (STEPS, ROWS, 6)
    summary = summarize(run_by(cudnn, rnn), input_size=shape, backward=True)
    macs = STEPS * ROWS * sum(weight.numel() for weight in rnn.parameters() if weight.dim() == 2)
    assert (summary.macs, summary.backward_macs) == (macs, 2 * macs)
    assert summary.root.output_shapes == (
        (*shape[:2], (rnn.proj_size or 8) * (1 + rnn.bidirectional)),
    )
    assert summary.memory.gradients == 4 * summary.params
    assert not summary.memory.exact
    assert codes(summary) == ["uncounted-memory"]


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"proj_size": 3, "num_layers": 2}])
def test_biases_are_no_products_where_autocast_makes_columns_of_all_weights(options):
    def kernel(rnn, x, states):
        return cudnn(rnn, x, states, weights=[weight.view(-1, 1) for weight in rnn.parameters()])

    rnn = nn.LSTM(6, 8, **options)
    summary = summarize(run_by(kernel, rnn), input_size=(STEPS, ROWS, 6), backward=True)
    macs = STEPS * ROWS * sum(weight.numel() for weight in rnn.parameters() if weight.dim() == 2)
    assert (summary.macs, summary.backward_macs) == (macs, 2 * macs)


@pytest.mark.parametrize(
    ("kind", "layers", "outputs"), [(nn.GRU, 1, 6), (nn.GRU, 3, 20), (nn.LSTM, 3, 17)]
)
def test_a_plan_has_the_reserve_that_an_h100_keeps(kind, layers, outputs):
    net, size = run_by(cudnn, kind(6, 8, layers)), (STEPS, ROWS, 6)
    bare = summarize(net, input_size=size, backward=True).memory
    plan = summarize(net, input_size=size, backward=True, device="H100")
    assert plan.memory.saved - bare.saved == outputs * 4 * STEPS * ROWS * 8
    assert "uncounted-memory" not in codes(plan)


def test_cudnn_keeps_nothing_in_eval_and_returns_the_flat_weights_that_it_got():
    def kernel(rnn, x, states):
        flat = torch.zeros(10**6)
        out = cudnn(rnn, x, states, flat, torch.zeros(8, dtype=torch.uint8))
        assert out[0].transpose(0, 1).is_contiguous()
        return out

    net = run_by(kernel, nn.GRU(6, 8, batch_first=True)).eval()
    memory = summarize(net, input_size=(ROWS, STEPS, 6)).memory
    made = 4 * (ROWS * (STEPS + 2) * 8 + 10**6) + 8
    assert memory.exact
    assert 0 <= memory.peak - (memory.weights + memory.inputs + made) <= 8


def test_mps_backward_operators_are_skipped():
    def run(m, x):
        pooled = torch.max_pool2d(x, 2)
        x = aten.max_pool2d_backward(pooled, x, [2, 2])
        return aten.linear_backward(x, m.fc(x), m.fc.weight, [True, True, True])[0]

    summary = summarize(Holder(run, fc=nn.Linear(6, 5)), input_size=(ROWS, 1, 4, 6))
    assert (summary.macs, codes(summary)) == (3 * ROWS * 4 * 30, [])


@pytest.fixture
def cuda(monkeypatch):
    """A generator that, like CUDA's, has cuDNN seed its dropout anew once its state is set."""
    device = SimpleNamespace(state=torch.zeros(1), is_seeding_due=False)

    def set_rng_state(state, _):
        device.state, device.is_seeding_due = state, True

    twin = SimpleNamespace(set_state=lambda state: setattr(device, "state", state))
    for name, value in {
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "get_rng_state": lambda _: device.state,
        "set_rng_state": set_rng_state,
        "default_generators": [SimpleNamespace(graphsafe_get_state=lambda: twin)],
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    return device


@pytest.mark.parametrize("draws", [0, 1])
def test_restoring_cudas_generator_does_not_seed_cudnns_dropout(cuda, draws):
    with sandbox():
        cuda.state = cuda.state + draws
    assert (cuda.state.item(), cuda.is_seeding_due) == (0, False)


def test_a_seeding_that_a_run_has_used_up_is_due_again(cuda):
    def seed(*_, **__):
        cuda.state = torch.ones(1)
        return torch.zeros(8, dtype=torch.uint8)

    def run(_, x):
        aten._cudnn_init_dropout_state(0.5, True, 0, dtype=torch.uint8, device="cpu")
        return x

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_init_dropout_state", seed, "CPU")
        summarize(Holder(run), torch.ones(2))
    assert (cuda.state.item(), cuda.is_seeding_due) == (0, True)


def test_watch_reads_no_value_while_a_graph_is_captured(monkeypatch):
    net, logged = team(), []
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with watch(net, optimizer, log=lambda _, step: logged.append(step), every=1):
        with monkeypatch.context() as patch, pytest.warns(UserWarning, match="CUDA graph"):
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            for name in ("item", "tolist", "cpu"):
                patch.setattr(torch.Tensor, name, None)
            net(torch.ones(2, 3, 6)).sum().backward()
            optimizer.step()
        optimizer.step()
    assert logged == [1]


def test_cudnns_dropout_state_does_not_advance():
    class Torch:  # a class, so that the model's copy shares it
        dropout_state = torch.zeros(8, dtype=torch.uint8)

    def draw(x, *rest):
        rest[-1].add_(1)
        return tuple(x.clone() for _ in range(5))

    def kernel(rnn, x, states):
        return cudnn(rnn, x, states, dropout_state=Torch.dropout_state)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_rnn", draw, "CPU")
        summarize(run_by(kernel, nn.GRU(6, 6)), torch.ones(2, 2, 6))
    assert not Torch.dropout_state.any()
