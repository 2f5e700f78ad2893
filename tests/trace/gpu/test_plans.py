"""Plans for a GPU: each of CUDA's choices against arithmetic."""

import re
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from nets import Holder, mlp, team, team_sac, transitions
from oracles import codes, snapshot
from tensordict import TensorDict
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.checkpoint import checkpoint

from vmapinfo import Summary, largest_batch, summarize
from vmapinfo._cli import main
from vmapinfo._trace.gpu import autocast
from vmapinfo.testing import assert_cost

ROWS = 4096
pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")


def planned(run, *size, device="A100", dtype=torch.float32, **options):
    """A step of ``run`` on a weight of this size."""
    model = Holder(
        lambda m, _: run(m.w), w=nn.Parameter(torch.empty(size, dtype=dtype, device="meta"))
    )
    return summarize(model, torch.ones(1), backward=True, device=device, **options)


def test_a_plan_is_an_estimate_with_the_same_macs():
    loss, batch = team_sac(), transitions(ROWS, 3)
    before, step = snapshot(loss, batch), {"backward": True, "optimizer": Adam}
    plain, plan = summarize(loss, batch, **step), summarize(loss, batch, device="H100", **step)
    assert (plan.macs, plan.backward_macs) == (plain.macs, plain.backward_macs)
    assert (plain.memory.reserved, plain.memory.estimated, plan.memory.estimated) == (
        None,
        False,
        True,
    )
    assert plan.memory.reserved >= plan.memory.peak == sum(dict(plan.memory.at_peak).values())
    assert re.search(r"≈ .* H100.*reserved: fits", str(plan), re.DOTALL)
    assert Summary.from_json(plan.to_json()) == plan
    assert snapshot(loss, batch) == before
    assert summarize(loss, batch, **step) == plain


@pytest.mark.parametrize(("device", "workspace"), [("A100", 8_519_680), ("H100", 2**25)])
def test_cublas_has_a_workspace_for_each_thread(device, workspace):
    # The weight, the input, the output and the loss, or their gradients, in blocks of 512 bytes.
    peak = summarize(nn.Linear(8, 8), torch.ones(2, 8), backward=True, device=device).memory.peak
    assert 0 < peak - 2 * workspace < 12 * 512


@pytest.mark.parametrize("under_vmap", [False, True])
def test_dropout_keeps_one_byte_an_element(under_vmap):
    run = torch.vmap(F.dropout, randomness="different") if under_vmap else F.dropout
    assert planned(run, 8, ROWS).memory.saved == 8 * ROWS
    assert planned(run, 8, ROWS, device=None).memory.saved == 4 * 8 * ROWS


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, **options)


@pytest.mark.parametrize("length", [8, 1024])  # the short one is computed
@pytest.mark.parametrize("device", ["V100", "A100"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("under_vmap", [False, True])
def test_attention_with_dropout_keeps_no_scores(length, device, dtype, under_vmap):
    run = torch.vmap(attend, randomness="different") if under_vmap else attend
    size = (*[3] * under_vmap, 2, 4, length, 16)
    summary, rows = planned(run, *size, device=device, dtype=dtype), torch.Size(size[:-1]).numel()
    assert summary.macs == 2 * rows * length * 16
    assert summary.backward_macs == 2 * summary.macs
    # The output, and a float32 for each row, which one kernel pads to 32 rows.
    assert 0 <= summary.memory.saved - rows * (16 * dtype.itemsize + 4) <= 4 * 32 * 24


def test_attention_that_no_fused_kernel_takes_keeps_its_scores():
    assert planned(attend, 2, 4, 1024, 16, dtype=torch.float64).memory.saved > 8 * 8 * 1024**2
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert planned(attend, 2, 4, 1024, 16).memory.saved > 4 * 8 * 1024**2


def test_heads_that_the_kernel_pads_count_at_their_own_width():
    assert planned(attend, 1, 2, 512, 20, dtype=torch.float16).macs == 2 * 2 * 512 * 512 * 20


def test_members_may_share_a_mask():
    def run(x):
        return attend(x, attn_mask=torch.ones(8, 8, dtype=torch.bool).tril())

    assert planned(torch.vmap(run, randomness="different"), 3, 2, 4, 8, 16).macs == 2 * 192 * 8 * 16


def test_a_forward_may_read_the_values_of_attention():
    def run(_, x):
        out = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        torch.testing.assert_close(out[0, 0, 0].tolist(), x[0, 0, 0].tolist())
        return out

    assert summarize(Holder(run), torch.randn(2, 4, 256, 16), device="A100").memory.estimated


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the lists are of 2.13")
def test_the_autocast_lists_are_torchs_own():
    header = Path(torch.__file__).parent / "include/ATen/autocast_mode.h"
    text = header.read_text().replace("\\\n", " ")
    ours = {
        "LOWER_PRECISION_FP": autocast.IN_HALF,
        "FP32": autocast.IN_FLOAT32,
        "FP32_SET_OPT_DTYPE": autocast.TO_FLOAT32,
        "PROMOTE": autocast.IN_THE_WIDEST,
    }
    for policy, names in ours.items():
        line = re.search(rf"AT_FORALL_{policy}\(_\)(.*)", text)[1]
        listed = {".".join(filter(None, m)) for m in re.findall(r"_\((\w+)(?:, (\w+))?\)", line)}
        assert listed == set(names)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [2, ROWS])
def test_cudas_autocast(dtype, rows):
    def run(m, x):
        with torch.autocast("cuda", dtype):
            y = m.fc(x)
            wide = [y.softmax(-1), y.exp(), y.sum(-1), F.layer_norm(y, [8])]
            narrow = [y, torch.cat([y, y]), F.avg_pool3d(y[None, None, None].float(), 1).to(dtype)]
            with torch.autocast(x.device.type, enabled=False):
                wide.append(m.fc(x))
        assert {t.dtype for t in wide} == {torch.float32} and {t.dtype for t in narrow} == {dtype}
        return wide

    model, x = Holder(run, fc=nn.Linear(8, 8)), torch.ones(rows, 8)
    assert codes(summarize(model, x, backward=True, device="A100")) == []
    assert not torch.is_autocast_enabled("cpu")


def test_autocast_casts_a_weight_once():
    def run(m, x):
        with torch.autocast("cuda"):
            return m.fc(m.fc(m.fc(x)))

    model, x = Holder(run, fc=nn.Linear(256, 256, bias=False)), torch.ones(ROWS, 256)
    saved = summarize(model, x, backward=True, device="cuda").memory.saved
    assert saved == 2 * (256 * 256 + 3 * ROWS * 256)


def test_a_weight_that_is_first_cast_without_grad_still_trains():
    def run(m, x):
        with torch.autocast("cuda"):
            with torch.no_grad():
                target = m.fc(x)
            return m.fc(x) - target

    model = Holder(run, fc=nn.Linear(8, 8, bias=False))
    assert summarize(model, torch.ones(2, 8), backward=True, device="A100").memory.gradients == 256


def test_an_autocast_for_the_inputs_device_has_cudas_default_dtype():
    def run(m, x):
        with torch.autocast(x.device.type):
            out = m.fc(x)
        assert out.dtype is torch.float16
        return out

    assert summarize(Holder(run, fc=nn.Linear(8, 8)), torch.ones(2, 8), device="T4").macs == 128


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("rows", [2, 512])
def test_recurrent_layers_run_in_half_under_autocast(kind, rows):
    def run(m, x):
        with torch.autocast("cuda"):
            out = m.rnn(x)[0]
        assert out.dtype is torch.float16
        return out

    model, x = Holder(run, rnn=kind(32, 32, 2)), torch.ones(5, rows, 32)
    plan = summarize(model, x, backward=True, device="A100")
    assert plan.macs == summarize(model.rnn, x).macs


def test_an_lstm_keeps_its_gates_cells_and_outputs():
    steps, rows, width = 50, 256, 64
    x = torch.ones(steps, rows, width)
    saved = summarize(nn.LSTM(width, width), x, backward=True, device="A100").memory.saved
    assert saved == pytest.approx((4 + 1 + 1) * x.nbytes, rel=0.02)


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine without a GPU")
def test_an_autocast_that_has_no_effect_or_is_presumed_gets_a_note():
    def run(m, x, enabled=True):
        with torch.autocast("cuda", enabled=enabled):
            return m.fc(x)

    model, x = Holder(run, fc=nn.Linear(8, 8)), torch.ones(ROWS, 8)
    assert (codes(summarize(model, x)), codes(summarize(model, x, False))) == (["autocast"], [])
    decorated = Holder(torch.autocast("cuda")(lambda m, x: m.fc(x)), fc=model.fc)
    assert codes(summarize(decorated, x)) == ["autocast"]
    with torch.autocast("cuda"):
        plan = summarize(model.fc, x, backward=True, device="cuda")
    assert (codes(plan), plan.memory.saved) == (["autocast"], 2 * ROWS * 8)


def test_a_checkpoint_recomputes_with_the_same_kernels():
    def run(x):
        with torch.autocast("cuda"):
            return checkpoint(lambda y: F.dropout(attend(y).softmax(-1)), x, use_reentrant=False)

    assert planned(run, 2, 4, 512, 16).backward_macs == 3 * 2 * 8 * 512 * 512 * 16


def test_a_forward_that_moves_its_tensors_to_cuda():
    def run(m, x):
        x = TensorDict(x=x + torch.ones(6, pin_memory=True)).to("cuda").cuda()["x"]
        return m.fc(x.cuda() + torch.ones(6, device="cuda") + x.to("cuda:0").to(device=0))

    assert summarize(Holder(run, fc=nn.Linear(6, 2)), torch.ones(4, 6), device="T4").macs == 48


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="needs that")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_move_its_tensors_again(reentrant):
    def run(x):
        return checkpoint(lambda y: (y.cuda() @ y).tanh(), x, use_reentrant=reentrant)

    assert planned(run, 256, 256).backward_macs == 3 * 256**3


@pytest.mark.skipif(not hasattr(torch.ops.aten, "_fused_rms_norm"), reason="it is fused since 2.9")
def test_rms_norm_keeps_only_its_input():
    assert planned(lambda x: F.rms_norm(x, [64]), ROWS, 64).memory.saved == 0


def test_a_gradient_penalty_passes_through_rms_norm():
    def run(m, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(F.rms_norm(m.fc(x), [8]).sum(), x, create_graph=True)[0]

    model, x = Holder(run, fc=nn.Linear(8, 8)), torch.ones(2, 8)
    plain, plan = (summarize(model, x, backward=True, device=d) for d in (None, "A100"))
    assert plan.backward_macs == plain.backward_macs


def test_optimizers_update_all_weights_at_once():
    model, x = (
        nn.Sequential(*(nn.Linear(1024, 1024, device="meta") for _ in range(8))),
        torch.ones(1, 1024),
    )

    def temporary(optimizer):
        memory = summarize(model, x, backward=True, optimizer=optimizer, device="A100").memory
        return dict(memory.at_peak).get("temporary", 0) / memory.weights

    assert temporary(Adam) == pytest.approx(1, abs=0.01)  # the roots of all second moments
    assert temporary(lambda weights: Adam(weights, foreach=False)) < 0.5
    assert temporary(partial(Adam, fused=False)) < 0.5  # any choice turns off the default
    assert temporary(partial(Adam, lr=torch.tensor(0.1), capturable=True)) == temporary(Adam)
    assert temporary(partial(SGD, momentum=0.9, fused=True)) < 0.01


@pytest.mark.parametrize("device", [None, "A100"])
def test_accumulated_gradients_are_alive_all_through(device):
    model, x = mlp(256, 256, 256, 256), torch.ones(ROWS, 256)
    step = {"backward": True, "optimizer": SGD, "device": device}
    one, several = (summarize(model, x, accumulate=n, **step) for n in (1, 4))
    assert (several.macs, several.backward_macs) == (one.macs, one.backward_macs)
    assert dict(several.memory.at_peak)["gradients"] >= one.memory.gradients == 4 * one.params
    later = one.memory.gradients - dict(one.memory.at_peak)["gradients"]  # than the peak
    assert several.memory.peak - one.memory.peak == pytest.approx(later, abs=4 * 256 * 257)
    assert several.memory.peak > one.memory.peak


def test_other_threads_keep_the_cpus_kernels():
    seen, asked, answered = [], threading.Event(), threading.Event()

    def bystander():
        asked.wait(60)
        with torch.autocast("cpu"):
            x = torch.ones(4, 4, requires_grad=True)
            seen.extend([(x @ x).exp().dtype, F.dropout(x).grad_fn.name()])
        answered.set()

    class Waiting(nn.Module):
        signals = asked, answered  # a copy of the module shares its class's attributes

        def forward(self, x):
            self.signals[0].set()
            self.signals[1].wait(60)
            return x

    thread = threading.Thread(target=bystander)
    thread.start()
    summarize(Waiting(), torch.ones(1), device="A100")
    thread.join()
    assert seen == [torch.bfloat16, "MulBackward0"]


def test_notes_name_what_a_plan_leaves_out():
    def said(model, *size):
        return " ".join(n.message for n in summarize(model, input_size=size, device="A100").notes)

    assert "convolutions" in said(nn.Conv2d(3, 4, 3), 2, 3, 8, 8)
    assert "recurrent" in said(nn.GRU(3, 4), 2, 3)
    assert said(team(), 2, 3, 6) == ""
    assert said(mlp(6, 2), 2, 6) == ""


def test_the_footer_names_small_gradients():
    plan = summarize(
        mlp(1024, 1024, 1024), input_size=(1, 1024), backward=True, optimizer=Adam, device="H100"
    )
    assert re.search(r"8\.4 MB gradients.* other", str(plan))


def test_a_run_on_meta_tensors_alone_is_planned_too():
    skipped, on_meta = (planned(F.dropout, 8, ROWS, compute=c).memory for c in (False, True))
    assert on_meta.estimated and (on_meta.peak, on_meta.saved) == (skipped.peak, skipped.saved)


def test_a_step_that_does_not_fit_says_so():
    assert "does not fit" in str(planned(torch.tanh, 2**31, device="NVIDIA GeForce RTX 3080"))


def test_the_largest_batch_leaves_room():
    model, step = mlp(256, 1024, 256), {"backward": True, "device": "RTX 4090"}
    with pytest.warns(UserWarning, match=r"900\.0 MB for the context and 1\.2 GB for fragm"):
        batch = largest_batch(model, input_size=(2, 256), **step)
    limit = 0.95 * (23.5 * 2**30 - 0.9e9)
    at, over = (summarize(model, input_size=(n, 256), **step).memory for n in (batch, batch + 1))
    assert at.reserved <= limit < over.reserved


@pytest.mark.parametrize(
    ("options", "error", "clue"),
    [
        ({"device": "A1000"}, ValueError, "RTX 4090"),
        ({"device": 0}, TypeError, "name of a GPU"),
        ({"accumulate": 2}, ValueError, "backward=True"),
        ({"accumulate": 0.5, "backward": True}, TypeError, "whole number"),
    ],
)
def test_bad_arguments(options, error, clue):
    with pytest.raises(error, match=clue):
        summarize(mlp(6, 2), input_size=(2, 6), **options)


def test_the_command_and_assert_cost(capsys):
    layer = "torch.nn:Linear --arg in_features=4 --arg out_features=2 --input-size 8,4".split()
    assert main([*layer, "--device", "A100", "--accumulate", "4"]) == 0
    assert re.search(
        r"estimate for A100.*Largest batch .* A100", capsys.readouterr().out, re.DOTALL
    )
    step = {"input_size": (8, 4), "backward": True, "accumulate": 2, "memory": "1 MB"}
    assert_cost(nn.Linear(4, 2), **step)
    with pytest.raises(AssertionError, match="memory"):
        assert_cost(nn.Linear(4, 2), device="A100", **step)


def offloaded(w):
    with torch.autograd.graph.save_on_cpu():
        return w.exp().exp()


@pytest.mark.parametrize("run", [lambda w: w.exp().cpu(), lambda w: w.exp().to("cpu"), offloaded])
def test_what_is_moved_to_the_cpu_gets_a_note(run):
    if run is offloaded and not hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        pytest.skip("this torch cannot say which hooks are entered")
    assert "moved to the CPU" in str(planned(run, 64, ROWS).notes)
    assert planned(lambda w: w.exp().to(w.device).sum().cpu(), 64, ROWS).notes == ()


@pytest.mark.parametrize("mask", [None, torch.ones(1024, 1024, dtype=torch.bool)])
def test_cudnns_attention_keeps_no_scores(mask):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        summary = planned(partial(attend, attn_mask=mask), 2, 4, 1024, 16, dtype=torch.float16)
    assert summary.memory.saved < 2 * 8 * 1024**2 / 4
    assert "cuDNN's attention" in str(summary)


def test_pooling_that_the_cpu_lacks_in_half_precision():
    summary = planned(lambda w: F.local_response_norm(w, 5), 2, 8, 4, 4, dtype=torch.float16)
    assert summary.memory.gradients == 2 * 2 * 8 * 4 * 4


def test_cuda_takes_a_memory_format():
    def run(w):
        return w.cuda(memory_format=torch.channels_last).permute(0, 2, 3, 1).view(-1, 3)

    assert planned(run, 2, 3, 4, 4).root.output_shapes == ((32, 3),)


def test_less_memory_than_the_context():
    with pytest.raises(ValueError, match=r"500.0 MB do not hold its context of 900.0 MB"):
        largest_batch(mlp(6, 2), input_size=(2, 6), device="A100", memory="500 MB")
