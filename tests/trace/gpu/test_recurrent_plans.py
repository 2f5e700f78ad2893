"""Recurrent layers and cells in a plan, against the CPU's values and an H100's measurements."""

import pytest
import torch
from nets import Holder
from oracles import codes
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.optim import Adam

from vmapinfo import TraceError, largest_batch, summarize

STEP = {"backward": lambda out: out[0].square().mean(), "optimizer": Adam, "device": "H100"}
LAYERS = [
    (nn.RNN, {"nonlinearity": "relu", "bias": False}),
    (nn.RNN, {"num_layers": 2, "bidirectional": True}),
    (nn.GRU, {"num_layers": 2, "batch_first": True}),
    (nn.LSTM, {"bias": False, "bidirectional": True}),
    (nn.LSTM, {"num_layers": 2, "proj_size": 3, "bidirectional": True, "batch_first": True}),
]


def flat(result):
    out, states = result
    return [out.data, *(states if isinstance(states, tuple) else [states])]


@pytest.mark.parametrize(("kind", "options"), LAYERS)
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("has_cudnn", [False, True])
@pytest.mark.parametrize("width", [4, 96])  # the wide one is skipped, and computed when it is read
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_layer_has_the_cpus_values_and_macs(kind, options, is_packed, has_cudnn, width):
    def call(rnn, x):
        return rnn(pack_padded_sequence(x, [5, 5, 3, 2, 1], rnn.batch_first) if is_packed else x)

    rnn, x = kind(200, width, **options), torch.randn(5, 5, 200)
    expected = [part.flatten().tolist() for part in flat(call(rnn, x))]

    def run(m, x):
        with torch.backends.cudnn.flags(enabled=has_cudnn):
            out = call(m.rnn, x)
        for part, values in zip(flat(out), expected, strict=True):
            assert part.flatten().tolist() == pytest.approx(values, abs=1e-4)
        return out

    plan = summarize(Holder(run, rnn=rnn), x, backward=True, device="A100")
    products = sum(weight.numel() for weight in rnn.parameters() if weight.dim() == 2)
    assert plan.macs == (16 if is_packed else 25) * products
    assert (plan.memory.gradients, plan.memory.exact) == (4 * plan.params, True)
    assert ("estimate" in codes(plan)) == has_cudnn


@pytest.mark.parametrize(("kind", "outputs"), [(nn.RNN, 1), (nn.LSTM, 5), (nn.GRU, 6)])
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("compute", [False, True])
def test_a_layer_keeps_cudnns_reserve_and_its_output(kind, outputs, device, compute):
    rnn, x = kind(16, 16, device=device), torch.ones(100, 32, 16)
    saved = summarize(rnn, x, backward=True, device="A100", compute=compute).memory.saved
    assert saved == pytest.approx((outputs + 1) * x.nbytes, rel=0.02)


@pytest.mark.parametrize(
    ("kind", "size", "peak", "reserved"),
    [(nn.GRU, (256, 200, 64), 762e6, 900e6), (nn.LSTM, (4096, 20, 64), 1256e6, 1558e6)],
)
def test_a_plan_errs_high_of_what_an_h100_took(kind, size, peak, reserved):
    memory = summarize(kind(64, 256, batch_first=True), input_size=size, **STEP).memory
    assert peak < memory.peak < 1.3 * peak
    assert reserved < memory.reserved < 1.5 * reserved


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_one_step_has_room_for_the_largest_workspace_that_was_measured(kind):
    plan = summarize(kind(8, 256), input_size=(1, 10**5, 8), device="H100")
    assert plan.memory.peak > (1 + 64.5) * 4 * 256 * 10**5


def test_an_lstms_largest_batch_fits_by_what_an_h100_reserved_for_a_row():
    with pytest.warns(UserWarning, match="errs high"):
        rows = largest_batch(
            nn.LSTM(64, 256, batch_first=True), input_size=(4, 20, 64), memory="6 GB", **STEP
        )
    assert 0.6 < rows * 1558e6 / 4096 / (6e9 - 0.9e9) < 0.9


# Both products, the workspace and the states, as torch's derivatives.yaml lists them.
@pytest.mark.parametrize(
    ("kind", "kept"), [(nn.LSTMCell, 4 + 4 + 4 + 2), (nn.GRUCell, 3 + 3 + 5 + 1)]
)
@pytest.mark.parametrize("rows", [2, 1024])
@pytest.mark.parametrize("is_half", [False, True])
def test_a_cell_keeps_what_cudas_fused_one_does(kind, kept, rows, is_half):
    def run(m, x):
        state = None
        with torch.autocast("cpu", enabled=is_half):
            for step in x:
                state = m.cell(step, state)
        return state

    cell = kind(1, 16)
    short, long = (
        summarize(Holder(run, cell=cell), input_size=(steps, rows, 1), backward=True, device="A100")
        for steps in (3, 4)
    )
    step = 2 * rows * (kept * 16 + 1) if is_half else 4 * rows * kept * 16  # with the input's cast
    assert long.memory.saved - short.memory.saved == step
    assert (codes(long), long.macs) == ([], 4 * rows * len(cell.weight_ih) * 17)


@pytest.mark.parametrize("rows", [2, 1024])
def test_stacked_cells(rows):
    cells = [nn.GRUCell(4, 16) for _ in range(3)]
    params = torch.func.stack_module_state(cells)
    plan = summarize(cells[0], torch.ones(rows, 4), params=params, backward=True, device="A100")
    assert plan.macs == 3 * rows * 48 * 20
    assert plan.memory.saved >= 3 * rows * 16 * 4 * (3 + 3 + 5)


def test_a_layer_that_vmap_refuses_fails_in_a_plan_too():
    layers = [nn.GRU(4, 16) for _ in range(3)]
    params = torch.func.stack_module_state(layers)
    with pytest.raises(TraceError, match="Batching rule"):
        summarize(layers[0], torch.ones(5, 2, 4), params=params, device="A100")
