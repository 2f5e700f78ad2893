"""A traced training step, against arithmetic and against real steps."""

import copy
import functools
import subprocess
import sys
from dataclasses import replace
from importlib import import_module

import pytest
import torch
import torch.nn.functional as F
from nets import Holder, ensemble, mlp, observations, policy, q_value, sac, team, transitions
from oracles import LiveBytes, codes, real_step, snapshot, stored_bytes, torch_macs
from torch import nn
from torch.optim import SGD, Adam
from torch.utils.checkpoint import checkpoint
from torchrl.modules import MultiAgentConvNet
from tracing import fallback_reason

from vmapinfo import Summary, TraceError, summarize
from vmapinfo._trace.training import Training

OUTSIDE = nn.Linear(6, 6)


def objective(output):
    if hasattr(output, "batch_size"):
        terms = [value for key, value in output.items() if key.startswith("loss")]
        return sum(terms) if terms else output["out"].square().mean()
    return (output[0] if isinstance(output, tuple) else output).float().square().mean()


def tied():
    table, head = nn.Embedding(500, 64), nn.Linear(64, 500, bias=False)
    head.weight = table.weight
    return nn.Sequential(table, head), torch.randint(500, (64, 16))


def recomputed(reentrant):
    def run(m, x):
        x = m.first(x)
        for block in m.blocks:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    blocks = nn.ModuleList(mlp(64, 256, 64) for _ in range(3))
    return Holder(run, first=nn.Linear(64, 64), blocks=blocks), torch.randn(512, 64)


def autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m.net(x)


def written_step_by_step(m, x):
    out, hidden = x.new_zeros(*x.shape[:2], 64), x.new_zeros(len(x), 64)
    for step in range(x.shape[1]):
        out[:, step] = hidden = m.cell(x[:, step], hidden)
    return out


def conv_block():
    layers = nn.Conv2d(4, 8, 3, groups=2), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.ConvTranspose2d(8, 4, 3), nn.GroupNorm(2, 4), nn.Dropout())


STEPS = {
    "team": lambda: (team(cells=(64, 64)), torch.randn(512, 3, 6)),
    "shared team": lambda: (team(cells=(64,), share=True), torch.randn(512, 3, 6)),
    "conv team": lambda: (
        MultiAgentConvNet(3, False, False, in_features=2),
        torch.randn(8, 3, 2, 32, 32),
    ),
    "sac with targets": lambda: (
        sac(policy(team(6, 4, cells=(64,))), q_value(team(8, 1, central=True, cells=(64,)))),
        transitions(256, 3),
    ),
    "ensemble": lambda: (ensemble(mlp(6, 128, 2)), observations(512)),
    "frozen trunk": lambda: (
        nn.Sequential(mlp(64, 256, 64).requires_grad_(False), nn.Linear(64, 4)),
        torch.randn(512, 64),
    ),
    "tied": tied,
    "in place": lambda: (conv_block(), torch.randn(16, 4, 32, 32)),
    "autocast": lambda: (
        Holder(autocast, net=nn.Sequential(mlp(64, 256, 64), nn.LayerNorm(64))),
        torch.randn(512, 64),
    ),
    "group norm under autocast": lambda: (
        Holder(autocast, net=nn.Sequential(nn.Conv2d(3, 8, 1), nn.GroupNorm(2, 8))),
        torch.randn(8, 3, 32, 32),
    ),
    "folded patches": lambda: (
        nn.Sequential(nn.Conv1d(2, 18, 1), nn.Fold(32, 3), nn.Conv2d(2, 32, 1)),
        torch.randn(8, 2, 900),
    ),
    "checkpoint": lambda: recomputed(False),
    "reentrant checkpoint": lambda: recomputed(True),
    "gru": lambda: (nn.GRU(16, 64, 2), torch.randn(6, 128, 16)),
    "written step by step": lambda: (
        Holder(written_step_by_step, cell=nn.GRUCell(16, 64)),
        torch.randn(128, 5, 16),
    ),
    "classifier": lambda: (
        Holder(lambda m, x, y: F.cross_entropy(m.fc(x), y), fc=nn.Linear(64, 100)),
        torch.randn(512, 64),
        torch.randint(100, (512,)),
    ),
    "wide weights": lambda: (mlp(512, 512, 512), torch.randn(2, 512)),
}


def assert_like_a_real_step(model, inputs, optimizer=Adam, backward_macs=None):
    before = snapshot(model, inputs)
    summary = summarize(model, *inputs, backward=objective, optimizer=optimizer)
    assert snapshot(model, inputs) == before
    assert all(weight.grad is None for weight in model.parameters())
    macs, peak = real_step(model, inputs, objective, optimizer)
    assert summary.backward_macs == (backward_macs or macs)
    assert summary.memory.peak == pytest.approx(peak, rel=0.005)
    assert sum(nbytes for _, nbytes in summary.memory.at_peak) == summary.memory.peak
    assert max(moment.nbytes for moment in summary.memory.timeline) == summary.memory.peak
    assert summary.root.saved_bytes == summary.memory.saved
    assert summary.memory.exact
    return summary


@pytest.mark.parametrize("name", STEPS)
def test_steps_against_real_ones(name):
    model, *inputs = STEPS[name]()
    forward = summarize(model, *inputs)
    summary = assert_like_a_real_step(model, inputs)
    assert summary.macs == forward.macs
    assert [layer.calls for layer in summary.layers()] == [x.calls for x in forward.layers()]
    assert Summary.from_json(summary.to_json()) == summary


@pytest.mark.parametrize("name", STEPS)
def test_skipping_gives_the_figures_of_a_computed_step(name):
    model, *inputs = STEPS[name]()
    step = functools.partial(summarize, model, *inputs, backward=objective, optimizer=Adam)
    skipped, computed = step(), step(compute=True)
    assert skipped.root == computed.root
    assert replace(skipped.memory, timeline=()) == replace(computed.memory, timeline=())
    assert fallback_reason(model, *inputs, training=Training(objective, (Adam,))) is None


WRITES_TO_VIEWS = {
    "activation": lambda y, h: y.relu_() + h,
    "residual": lambda y, h: y.add_(h),
    "transposed": lambda y, h: y.transpose(0, 1).relu_().transpose(0, 1) + h,
    "sliced": lambda y, h: y[..., :1].mul_(2) + h,
    "viewed afterwards": lambda y, h: y.mul_(2).view_as(h) + h,
    "through another view": lambda y, h: (y[0].zero_(), y)[1] + h,
}


@pytest.mark.parametrize("name", WRITES_TO_VIEWS)
def test_the_peak_after_a_write_to_a_view(name):
    def run(m, x):
        h = m.first(x)
        return m.head(WRITES_TO_VIEWS[name](m.second(h), h))  # on a sequence, Linear gives a view

    net = Holder(run, first=nn.Linear(64, 64), second=nn.Linear(64, 64), head=nn.Linear(64, 4))
    x = torch.randn(100, 50, 64)
    assert fallback_reason(net, x, training=Training()) is None
    peak = real_step(copy.deepcopy(net), [x], torch.sum)[1]
    assert summarize(net, x, backward=True).memory.peak == peak


def test_a_kernel_that_asks_whether_its_argument_requires_grad():
    """Told no, this one keeps no indices, and its backward crashes the process."""
    model = Holder(lambda m, x, edges: torch.sparse.mm(edges, m.fc(x), "amax"), fc=mlp(64, 64))
    inputs = torch.randn(500, 64), torch.eye(500).to_sparse_csr()
    assert "_sparse_mm_reduce_impl" in fallback_reason(model, *inputs)
    step = functools.partial(summarize, model, *inputs, backward=True)
    assert step().memory == step(compute=True).memory


def test_an_import_in_the_middle_of_a_step_does_not_raise_its_peak(tmp_path, monkeypatch):
    def lazily(_, x):
        import_module("holds_its_frame")
        return x * 2

    source = "import sys\ndef look():\n    frame = sys._getframe()\nlook()\n"
    (tmp_path / "holds_its_frame.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    model, x = nn.Sequential(mlp(64, 64), Holder(lazily), mlp(64, 256, 64)), torch.randn(512, 64)
    first = summarize(model, x, backward=objective)
    assert first.memory.peak == real_step(model, [x], objective)[1]


@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True}, {"bias": False}])
@pytest.mark.parametrize("width", [37, 256])
def test_a_fused_lstm(options, width):
    model, x = nn.LSTM(20, width, **options), torch.randn(7, 130, 20)
    weights = sum(weight.numel() for weight in model.parameters() if weight.dim() == 2)
    assert_like_a_real_step(model, [x], backward_macs=2 * 7 * 130 * weights)
    if model.bias:
        assert fallback_reason(model, x, training=Training(objective)) is None


ACTIVATIONS = (
    "SiLU Mish GELU ELU SELU CELU Softplus Hardswish LogSigmoid Softmax LogSoftmax GLU PReLU"
)


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_the_peak_in_an_activations_backward(name):
    activation = getattr(nn, name)(*[-1] * ("max" in name))
    assert_like_a_real_step(nn.Sequential(nn.Linear(4, 512), activation), [torch.randn(256, 4)])


@pytest.mark.parametrize("name", ["mse_loss", "smooth_l1_loss", "huber_loss", "l1_loss"])
def test_the_peak_in_a_loss_function(name):
    model = Holder(lambda m, x, y: getattr(F, name)(m.fc(x), y), fc=nn.Linear(4, 512))
    assert_like_a_real_step(model, [torch.randn(256, 4), torch.randn(256, 512)])


@pytest.mark.parametrize(
    "name", ["mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"]
)
def test_a_loss_on_transposed_values_lays_out_its_gradient_as_for_real(name):
    def run(m, x, y):
        return getattr(F, name)((m.fc(x) / 100 + 0.5).permute(1, 2, 0), y.permute(1, 2, 0))

    model, x, y = Holder(run, fc=nn.Linear(4, 64)), torch.randn(32, 16, 4), torch.rand(32, 16, 64)
    assert summarize(model, x, y, backward=True) == summarize(
        model, x, y, backward=True, compute=True
    )


def test_attention_counts_twice_its_forward():
    model = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    tokens = 16 * 32
    forward = tokens * (4 * 64 * 64 + 2 * 64 * 128 + 2 * 32 * 64)
    unneeded = tokens * 3 * 64 * 64  # the input's gradient
    assert_like_a_real_step(model, [torch.randn(16, 32, 64)], backward_macs=2 * forward - unneeded)


class Averaging(torch.optim.Optimizer):
    """Its later steps need more memory than its first."""

    def __init__(self, weights):
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            mean = self.state[weight].get("mean")
            self.state[weight]["mean"] = (
                weight.grad.clone() if mean is None else (mean + weight.grad) / 2
            )


OPTIMIZERS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
} | {
    "our own": Averaging,
    "momentum": lambda weights: SGD(weights, 0.1, momentum=0.9),
    "foreach": lambda weights: Adam(weights, foreach=True, amsgrad=True),
    "fused": lambda weights: Adam(weights, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer(name):
    model = nn.Sequential(nn.Linear(256, 300, bias=False), nn.Linear(300, 128, bias=False))
    with torch.device("meta"):
        empty = nn.Sequential(nn.Linear(256, 300, bias=False), nn.Linear(300, 128, bias=False))
    x = torch.randn(2, 256)
    summary = assert_like_a_real_step(model, [x], OPTIMIZERS[name])
    assert (
        summarize(empty, x, backward=objective, optimizer=OPTIMIZERS[name]).memory == summary.memory
    )


def test_sparse_gradients():
    model, ids = nn.Embedding(2000, 64, sparse=True), torch.randint(2000, (512,))
    summary = summarize(model, ids, backward=objective, optimizer=torch.optim.SparseAdam)
    assert summary.memory.optimizer == 2 * 2000 * 64 * 4
    peak = real_step(model, [ids], objective, torch.optim.SparseAdam)[1]
    assert summary.memory.peak == pytest.approx(peak, rel=0.02)


def test_an_optimizer_that_runs_the_model_again_gives_a_lower_bound():
    summary = summarize(mlp(6, 8, 2), torch.randn(4, 6), backward=True, optimizer=torch.optim.LBFGS)
    assert (summary.memory.exact, codes(summary)) == (False, ["uncounted-memory"])


@pytest.mark.parametrize("steps", [0, 1])
def test_an_instance_is_like_its_class_and_stays_as_it_was(steps):
    model, x, calls = mlp(200, 200, 2), torch.randn(100, 200), []
    optimizer = Adam(model.parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in range(steps):
        model(x).sum().backward()
        optimizer.step()
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    model[0].weight.register_hook(calls.append)

    def state():
        grads = [weight.grad for weight in model.parameters()]
        return snapshot(model, grads, dict(vars(optimizer), state=list(optimizer.state.values())))

    before = state()
    summary = summarize(model, x, backward=True, optimizer={"all": optimizer})
    assert (state(), calls) == (before, [])
    assert summary.memory == summarize(model, x, backward=True, optimizer=Adam).memory
    assert summary.optimizer.nbytes == 2 * summary.param_bytes + 4 * 4


def test_the_parts_and_the_layers_by_arithmetic():
    model = nn.Sequential(nn.Linear(100, 200), nn.GELU(), nn.Linear(200, 10))
    summary = summarize(model, input_size=(1000, 100), backward=True, optimizer=Adam)
    hidden, weights, memory = 1000 * 200 * 4, 4 * (101 * 200 + 201 * 10), summary.memory
    assert [layer.backward_macs for layer in summary.root.children] == [2 * 10**7, 0, 4 * 10**6]
    by_layer = (
        [0, hidden, hidden]
        if hasattr(torch._C._autograd.SavedTensor, "data")
        else [hidden, hidden, 0]
    )
    assert [layer.saved_bytes for layer in summary.root.children] == by_layer
    assert (memory.weights, memory.gradients, memory.inputs) == (weights, weights, 400_000)
    assert (memory.saved, memory.optimizer) == (2 * hidden, 2 * weights + 4 * 4)
    assert (memory.when.phase, memory.device) == ("backward", "cpu")


def test_a_target_has_no_backward_and_each_agent_its_share():
    summary = summarize(
        sac(policy(team(6, 4)), q_value(team(8, 1))), transitions(4, 3), backward=True
    )
    assert summary["target_qvalue_network"].backward_macs == 0
    # The critics run twice: for their own loss, and frozen for the gradient of the action.
    assert summary["qvalue_network"].backward_macs == 2 * 3 * 4 * ((64 + 2 * 8) + (64 + 8))


def test_any_trace_gives_the_inference_peak():
    model, x = conv_block().eval(), torch.randn(16, 4, 32, 32)
    with torch.no_grad(), LiveBytes() as meter:
        model(x)
    summary = summarize(model, x)
    assert summary.memory.peak == stored_bytes(model.state_dict(), x) + meter.peak
    assert (summary.backward_macs, summary.root.saved_bytes, summarize(model).memory) == (None,) * 3


def test_a_batch_cut_from_a_replay_buffer_counts_at_its_own_size():
    assert summarize(mlp(6, 2), torch.randn(50_000, 6)[:4000]).memory.inputs == 4000 * 6 * 4


def test_autocast_around_the_call():
    model, x = STEPS["autocast"]()
    inside = summarize(model, x, backward=objective)
    with torch.autocast("cpu", torch.bfloat16):
        around = summarize(model.net, x, backward=objective)
        assert model.net(x).isfinite().all()
    assert (around.memory.peak, around.notes) == (inside.memory.peak, ())


def test_a_step_far_too_large_to_run():
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Linear(10**5, 10**5, bias=False), nn.Linear(10**5, 10**5, bias=False)
        )
    summary = summarize(model, input_size=(10**6, 10**5), backward=True, optimizer=SGD)
    assert (summary.backward_macs, summary.memory.gradients) == (3 * 10**16, 8 * 10**10)
    assert (summary.memory.saved, summary.notes) == (4 * 10**11, ())


def test_a_step_that_cannot_be_skipped_and_would_not_fit_is_refused():
    model = Holder(lambda m, x: m.fc(x[x.sum(1) > 0]), fc=nn.Linear(6, 2))
    with pytest.raises(TraceError, match=r"index needs values.*GB.*smaller batch"):
        summarize(model, input_size=(10**11, 6), backward=True)


@pytest.mark.parametrize(
    ("wrap", "products"),
    [
        (lambda a, b: (a, [b, torch.ones(2, dtype=torch.long)]), 2),
        (lambda a, b: {"loss": a.sum(), "logits": b}, 1),
        (lambda a, b: type("Output", (), {"loss": a.sum(), "logits": b})(), 1),
        (lambda a, b: observations(1).update({"loss_a": a, "entropy": b}), 1),
    ],
)
def test_what_true_adds_up(wrap, products):
    model = Holder(lambda m, x: wrap(m.a(x), m.b(x)), a=nn.Linear(6, 2), b=nn.Linear(6, 2))
    assert summarize(model, torch.randn(1, 6), backward=True).backward_macs == 12 * products


def test_loose_stacks_and_lazy_layers():
    members = [mlp(6, 8, 2) for _ in range(5)]
    stacked = torch.func.stack_module_state(members)
    loose = summarize(members[0], torch.randn(4, 6), params=stacked, backward=True, optimizer=Adam)
    assert (loose.backward_macs, loose.memory.gradients) == (5 * 4 * (48 + 32), 5 * 74 * 4)
    lazy, x = nn.Sequential(nn.LazyLinear(300), nn.LazyLinear(2)), torch.randn(64, 100)
    built = copy.deepcopy(lazy)
    built(x)
    memories = [summarize(m, x, backward=True, optimizer=Adam).memory for m in (lazy, built)]
    assert memories[0] == memories[1]


def test_a_lazy_models_gradients_are_not_kept():
    lazy = nn.Sequential(nn.LazyLinear(300), nn.LazyLinear(2))
    assert not codes(summarize(lazy, input_size=(10**9, 100), backward=True, optimizer=Adam))


def test_no_gradient_reaches_the_users_weights():
    model = mlp(6, 2)
    decayed = summarize(
        model, torch.randn(3, 6), backward=lambda y: y.sum() + model[0].weight.norm()
    )
    assert (decayed.backward_macs, decayed.notes, model[0].weight.grad) == (36, (), None)

    class Borrower(nn.Linear):
        def forward(self, x):
            return OUTSIDE(super().forward(x))

    borrowed = summarize(Borrower(6, 6), torch.randn(3, 6), backward=True)
    assert (OUTSIDE.weight.grad, borrowed.root.totals.backward_uncounted) == (None, True)


def test_an_unknown_operator_makes_the_figures_lower_bounds():
    model = Holder(lambda m, x: torch.linalg.solve(m.fc(x), x), fc=nn.Linear(3, 3))
    summary = summarize(model, torch.eye(3), backward=True)
    assert summary.root.totals.backward_uncounted
    assert not summary.memory.exact


def test_a_failing_backward_names_its_layer():
    model = nn.Sequential(nn.Linear(6, 6), nn.Sigmoid(), nn.ReLU(inplace=True))
    with pytest.raises(
        TraceError, match=r"backward pass failed after reaching 2.*inplace"
    ) as caught:
        summarize(model, torch.randn(4000, 6), backward=True)
    assert caught.value.summary.macs == 4000 * 36


@pytest.mark.parametrize(
    ("options", "error", "clue"),
    [
        ({"backward": True, "input_size": None}, ValueError, "needs a batch"),
        ({"backward": "yes"}, TypeError, "backward must be True"),
        ({"backward": lambda y: y}, ValueError, r"scalar.*shape \[3, 2\]"),
        ({"backward": lambda y: y.sum().detach()}, ValueError, "requires grad"),
        ({"optimizer": Adam}, TypeError, "backward=True"),
        ({"backward": True, "optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"backward": True, "optimizer": len}, ValueError, "must return a torch Optimizer"),
    ],
)
def test_bad_arguments(options, error, clue):
    with pytest.raises(error, match=clue):
        summarize(mlp(6, 2), **{"input_size": (3, 6), **options})


def test_a_frozen_model_has_nothing_to_train():
    with pytest.raises(ValueError, match="Unfreeze"):
        summarize(mlp(6, 2).requires_grad_(False), input_size=(3, 6), backward=True)


@pytest.mark.parametrize("kind", ["Llama", "GPT2"])
def test_a_transformers_model_real_and_on_meta(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 300}
    config = getattr(transformers, f"{kind}Config")(**sizes, intermediate_size=128, use_cache=False)

    def build():
        net = transformers.AutoModelForCausalLM.from_config(config)
        return Holder(lambda m, ids: m.net(ids, labels=ids).loss, net=net)

    model, ids = build(), torch.randint(300, (8, 64))
    with torch.device("meta"):
        empty = build()
    real, planned = (summarize(m, ids, backward=objective, optimizer=Adam) for m in (model, empty))
    assert (planned.memory, planned.backward_macs) == (real.memory, real.backward_macs)
    # Older releases work out the rotary angles with a product, which has no backward.
    tables = [module for module in model.modules() if "Rotary" in type(module).__name__]
    rotary = sum(torch_macs(table, torch.ones(1), torch.arange(64)[None]) for table in tables)
    assert real.backward_macs == 2 * (real.macs - rotary)
    assert real.memory.peak == pytest.approx(real_step(model, [ids], objective, Adam)[1], rel=0.005)


def test_routed_experts_at_a_batch_too_large_to_compute():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 4}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_hidden_layers=1)
    block = transformers.MixtralModel(config).layers[0].mlp
    summary = summarize(block, input_size=(10**8, 16, 64), backward=True)
    assert (summary.macs, summary.notes) == (16 * 10**8 * (8 * 64 + 2 * 3 * 64 * 128), ())


def test_a_template_that_takes_memory_counts_among_the_weights():
    model = ensemble(mlp(6, 128, 2), copies=4)
    assert summarize(model, observations(2)).memory.weights == 5 * 4 * (7 * 128 + 129 * 2)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"optimizer": SGD}])
def test_steps_within_the_backward_get_a_lower_bound_that_holds(options):
    def step(weight):
        weight.data.add_(weight.grad, alpha=-0.1)
        weight.grad = None

    model, x = mlp(*[256] * 9), torch.randn(2, 256)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    summary = summarize(model, x, backward=True, **options)
    assert (codes(summary), summary.memory.exact) == (["uncounted-memory"], False)
    weights, one_gradient = 8 * 257 * 256 * 4, 256 * 256 * 4
    assert summary.memory.gradients == weights
    assert weights + one_gradient < summary.memory.peak < weights + 2 * one_gradient


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.parametrize(("rows", "is_traced"), [(4, False), (500, False), (500, True)])
def test_a_scripted_part_is_trained_like_any_other(rows, is_traced):
    first, last, x = mlp(64, 256, 32), nn.Linear(32, 4), torch.randn(rows, 64)
    model = nn.Sequential(torch.jit.trace(first, x) if is_traced else torch.jit.script(first), last)
    before = snapshot(first, last)
    summary = summarize(model, x, backward=True, optimizer=Adam(model.parameters()))
    assert summary.backward_macs == rows * (64 * 256 + 2 * 256 * 32 + 2 * 32 * 4)
    assert summary.memory.gradients == 4 * summary.params
    assert summary.optimizer.nbytes == 8 * summary.params + 6 * 4
    assert snapshot(first, last) == before
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(("kind", "states"), [(SGD, 0), (Adam, 2), (torch.optim.Adagrad, 1)])
def test_fused_optimizers_on_meta_weights(kind, states):
    model = nn.Linear(256, 256, device="meta")
    fused = functools.partial(kind, fused=True)
    summary = summarize(model, input_size=(8, 256), backward=True, optimizer=fused)
    assert summary.memory.optimizer == (states and states * 4 * 257 * 256 + 2 * 4)
    assert summary.notes == ()


def test_numpy_in_a_backward_leaves_the_forward_exact():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda _, x: 2 * x)
        backward = staticmethod(lambda _, grad: torch.from_numpy(2 * grad.numpy()))

    model = Holder(lambda m, x: Doubled.apply(m.fc(x)), fc=nn.Linear(6, 2))
    totals = summarize(model, torch.randn(3, 6), backward=True).root.totals
    assert (totals.uncounted, totals.backward_uncounted) == (False, True)


def test_values_are_not_computed_if_what_the_step_holds_would_not_fit(monkeypatch):
    monkeypatch.setattr("vmapinfo._trace.skip.replay.device_memory", lambda _: 10**8)
    net = nn.Sequential(nn.Linear(100, 100), *[nn.Tanh() for _ in range(30)])
    model = Holder(lambda m, x: (y := m.net(x)) * y.sum().item(), net=net)
    assert summarize(model, input_size=(10**4, 100)).macs == 10**8
    with pytest.raises(TraceError, match=r"over 0\.1 GB"):
        summarize(model, input_size=(10**4, 100), backward=True)


def test_a_result_at_the_address_of_a_freed_storage_is_counted():
    class Wasteful(nn.LazyLinear):
        cls_to_become = None

        def initialize_parameters(self, x):
            super().initialize_parameters(x)
            self.weight.data += sum([torch.zeros(1) for _ in range(500)])

    model = nn.Sequential(Wasteful(8), *(nn.BatchNorm1d(8).eval() for _ in range(20)))
    timeline = summarize(model, torch.randn(16, 4)).memory.timeline
    assert {moment.path for moment in timeline} == set(map(str, range(21)))


DEEP_GRAPH = """
import threading, torch, vmapinfo

def summarize():
    x = torch.ones(4000, 1, 2)
    print(vmapinfo.summarize(torch.nn.RNN(2, 2), x, backward=True).macs)

threading.stack_size(2**19)
threading.Thread(target=summarize).start()
"""


def test_a_deep_graph_does_not_overflow_the_stack():
    # Alone, since a failure ends the process. On a small stack a short sequence is enough.
    done = subprocess.run([sys.executable, "-c", DEEP_GRAPH], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, str(4000 * 2 * 4))
