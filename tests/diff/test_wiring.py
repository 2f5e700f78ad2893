import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from nets import Holder, mlp
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Categorical
from wired import LAYERS, WIDTH, edits
from zoo import ZOO

from vmapinfo import Step, Summary, diff, summarize
from vmapinfo.testing import assert_same_structure, assert_snapshot

X = torch.linspace(-1, 1, 20).view(5, 4)
STORED = Path(__file__).parents[1] / "data" / "wiring"


def block(forward):
    return Holder(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def changes(first, second, x=X, other=None):
    found = diff(
        summarize(block(first), x), summarize(block(second), x if other is None else other)
    )
    return [how for change in found.changes for aspect, how in change.details if aspect == "wiring"]


def outcome(model, x):
    torch.manual_seed(0)
    with torch.no_grad():
        return model(x.clone())


def test_the_steps_of_a_forward():
    def forward(m, x):
        left, right = m.a(x).chunk(2, dim=1)
        return torch.cat([left.relu() * 0.5, F.relu(right)], 1) + m.b.bias

    assert summarize(block(forward), X).root.wiring.steps == (
        Step("a", ("input",), is_layer=True),
        Step("chunk", ("a",), ("chunks=2", "dim=1")),
        Step("relu", ("chunk[0]",)),
        Step("mul", ("relu",), ("0.5",)),
        Step("relu", ("chunk[1]",)),
        Step("cat", ("[mul, relu#2]",), ("dim=1",)),
        Step("add", ("cat", "self.b.bias")),
        Step("return", ("add",)),
    )


def test_no_grad_is_a_step():
    def frozen(m, x):
        with torch.no_grad():
            return m.a(x)

    assert changes(lambda m, x: m.a(x), frozen) == ["no_grad added"]


def test_how_often_a_tensor_is_joined_counts():
    assert changes(lambda m, x: torch.cat([x, x, -x]), lambda m, x: torch.cat([x, -x]))


def test_a_loop_is_stored_once():
    def forward(m, x):
        for _ in range(300):
            x = m.a(x).tanh()
        return x

    assert summarize(block(forward), X).root.wiring.steps[:-1] == (
        Step("a", ("input",), is_layer=True, turns=300, later=("tanh",)),
        Step("tanh", ("a",), turns=300),
    )


def test_torchs_own_layers_have_none():
    assert {layer.wiring for layer in summarize(mlp(4, 8, 2), X).root.walk()} == {None}


@pytest.mark.parametrize("kind", LAYERS)
def test_every_edit_that_changes_the_result_is_a_difference(kind, monkeypatch):
    torch.manual_seed(0)
    model, x = kind(), torch.randn(3, 4, WIDTH)
    expected, before, tried = outcome(model, x), summarize(model, x), 0
    for forward, edit in list(edits(kind)):
        monkeypatch.setattr(kind, "forward", forward)
        try:
            result = outcome(model, x)
            if result.shape == expected.shape and torch.allclose(result, expected, atol=1e-6):
                continue
        except Exception:  # most edits give no working model
            continue
        tried += 1
        assert "wiring" in str(diff(before, summarize(model, x)).changes), edit
    assert tried >= 10


@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        (lambda m, x: m.a(x) + x, lambda m, x: m.a(x), "add removed"),
        (lambda m, x: m.a(x).relu(), lambda m, x: F.gelu(m.a(x)), "relu → gelu"),
        (lambda m, x: m.b(m.a(x)), lambda m, x: m.b(m.a(x).data), "detach added"),
        (lambda m, x: m.b(m.a(x)), lambda m, x: m.a(m.b(x)), "order (a, b) → (b, a)"),
        (lambda m, x: x.softmax(1), lambda m, x: x.softmax(0), "softmax(dim=1) → softmax(dim=0)"),
        (lambda m, x: 1 - x, lambda m, x: x - 1, "sub(other=input) → sub(input)"),
        (lambda m, x: x * 2, lambda m, x: x.long() * 2, "to added"),
        (lambda m, x: x[:, :2], lambda m, x: x[:, 2:], "index([:, :2]) → index([:, 2:])"),
    ],
)
def test_a_change_is_told_in_the_users_words(first, second, text):
    assert changes(first, second) == [text]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda m, x: F.relu(m.a(x), inplace=True), lambda m, x: m.a(input=x).relu()),
        (lambda m, x: 2 * x + m.a(x), lambda m, x: torch.add(x.mul(2.0), m.a(x), alpha=1)),
        (lambda m, x: F.softmax(x, 1), lambda m, x: torch.softmax(input=x, axis=1)),
        (lambda m, x: x.view(-1, 2), lambda m, x: torch.reshape(x.contiguous(), (-1, 2))),
        (lambda m, x: x.sum(1, True), lambda m, x: torch.sum(x, dim=(1,), keepdim=True)),
        (lambda m, x: x.clamp(0, 1), lambda m, x: torch.clip(x, max=1, min=0)),
        (lambda m, x: x @ m.a.weight / 2, lambda m, x: torch.matmul(x, m.a.weight).div(2)),
        (lambda m, x: x**2, lambda m, x: torch.pow(x.to("cpu", torch.float32), exponent=2)),
        (lambda m, x: x.split(2, 1)[0], lambda m, x: torch.split(x, 2, dim=1)[0]),
        (lambda m, x: F.gelu(x), lambda m, x: nn.GELU()(x)),
    ],
)
def test_another_spelling_is_no_difference(first, second):
    assert changes(first, second) == []


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    "options",
    [
        {"input_size": (1, 4, WIDTH)},
        {"input_size": (7, 9, WIDTH)},
        {"input_size": (3001, 4, WIDTH)},
        {"input_size": (3001, 4, WIDTH), "compute": True},
        {"input_size": (3, 4, WIDTH), "backward": True},
        {"input_size": (3001, 4, WIDTH), "backward": True, "device": "A100"},
    ],
)
def test_another_run_is_no_difference(kind, options):
    stored = Summary.from_json(summarize(kind(), torch.randn(3, 4, WIDTH)).to_json())
    found = diff(stored, summarize(kind(), **options))
    assert "wiring" not in str(found).lower()


@pytest.mark.parametrize("name", ZOO)
def test_the_zoo_is_wired_alike_at_any_batch_size(name):
    small, large = (summarize(case.model, *case.inputs) for case in map(ZOO[name], (4, 37)))
    assert "wiring" not in str(diff(small, large).changes)


@pytest.mark.parametrize("kind", LAYERS)
def test_wiring_is_the_same_in_every_version_of_torch(kind):
    """``make test-versions`` runs this against the same files."""
    summary = summarize(kind(), input_size=(3, 4, WIDTH))
    assert_snapshot(summary, file := STORED / f"{kind.__name__}.json")
    assert Summary.from_json(file.read_text("utf-8")).root.wiring == summary.root.wiring


def test_a_constant_still_counts_at_another_batch_size():
    other = torch.ones(64, 4)
    assert changes(lambda m, x: x * 0.5, lambda m, x: x * 0.25, other=other)
    assert changes(lambda m, x: x * 2, lambda m, x: x * 3, other=other)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x / len(x) ** 0.5 + 1 / len(x) - len(x) * (len(x) - 1),
        lambda m, x: x[: len(x) // 2].sum(0) + x[len(x) - 1],
        lambda m, x: torch.stack([m.a(row) for row in x]),
        lambda m, x: torch.cat(x.split(2)),
        lambda m, x: x[torch.arange(len(x)), [0] * len(x)],
        lambda m, x: torch.tensor(list(range(len(x)))),
    ],
)
@pytest.mark.parametrize("rows", [2, 8, 33])
def test_sizes_that_follow_the_batch_are_no_constants(forward, rows):
    assert changes(forward, forward, other=torch.ones(rows, 4)) == []


@pytest.mark.parametrize(
    "choose",
    [
        lambda x: x.sum() > 0,
        lambda x: x.tolist()[0][0] > 0,
        lambda x: len(x[x > 0]),
        lambda x: torch.rand(()) < 0.5,
        lambda x: random.random() < 0.5,
    ],
)
def test_a_layer_that_reads_values_is_passed_over(choose):
    model = nn.Sequential(block(lambda m, x: m.a(x).relu() if choose(x) else m.a(x)))
    text = str(diff(summarize(model, torch.ones(5, 4)), summarize(model, -torch.ones(5, 4))))
    assert "Wiring was not compared for 0: the forward reads values" in text
    assert "No differences." in text


def test_only_the_layer_that_reads_values_is_passed_over():
    def model(function):
        reader = block(lambda m, x: x * x.max().item())
        return summarize(Holder(lambda m, x: function(m.reader(x)), reader=reader), X)

    assert [change.path for change in diff(model(F.relu), model(F.gelu)).changes] == [""]


def test_values_that_cannot_vary_or_are_only_checked_do_not_count():
    def forward(function):
        return lambda m, x: function(x) * torch.tensor(2.0).item() + Categorical(logits=x).probs

    assert changes(forward(F.relu), forward(F.gelu)) == ["relu → gelu"]


def test_different_modes_are_not_compared():
    model = block(lambda m, x: x.relu() if m.training else x)
    found = diff(summarize(model, X), summarize(model.eval(), X))
    assert not found
    assert "training mode" in str(found)


def test_a_branch_for_the_gpu_is_not_compared():
    model = block(lambda m, x: m.a(x).relu() if x.is_cuda else m.a(x))
    found = diff(summarize(model, X), summarize(model, X, device="A100"))
    assert not found
    assert "asks for the device" in str(found)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.a(x).relu() if torch.is_grad_enabled() else m.a(x),
        lambda m, x: y.relu() if (y := m.a(x)).requires_grad else y,
    ],
)
def test_a_branch_for_training_is_not_compared(forward):
    found = diff(summarize(block(forward), X), summarize(block(forward), X, backward=True))
    assert not found
    assert "whether there are gradients" in str(found)


def test_a_function_in_a_tensordict_module_has_wiring():
    def summary(function, **more):
        batch = TensorDict({"x": X, **more}, [5])
        inner = TensorDictModule(lambda x: function(x), ["x"], ["y"])
        return summarize(Holder(lambda m, td: m.inner(td)["y"] + td["x"], inner=inner), batch)

    assert_same_structure(summary(F.relu), summary(F.relu, reward=X + 1))
    with pytest.raises(AssertionError, match="inner: wiring relu → tanh"):
        assert_same_structure(summary(F.relu), summary(torch.tanh))


def test_an_added_layer_is_one_change():
    longer = Holder(lambda m, x: m.b(m.a(x)), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    found = diff(summarize(Holder(lambda m, x: m.a(x), a=longer.a), X), summarize(longer, X))
    assert [(change.kind, change.path) for change in found.changes] == [("added", "b")]


def test_attention_keeps_its_fused_path(monkeypatch):
    fused, calls = torch._native_multi_head_attention, []
    monkeypatch.setattr(torch, fused.__name__, lambda *args: calls.append(1) or fused(*args))
    attention = nn.MultiheadAttention(4, 2, batch_first=True)
    model = Holder(lambda m, x: m.attention(x, x, x)[0] + x, attention=attention).eval()
    assert summarize(model, X[None]).root.wiring.functions == ("add",)
    assert calls
