"""A run that skips arithmetic must be indistinguishable from a real one."""

import contextlib
import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from nets import Holder, mlp, observations, team, team_specs
from tensordict.nn import InteractionType, TensorDictModule
from torch import nn
from torch.distributions import Categorical
from torchrl.modules import MultiAgentConvNet, OneHotCategorical, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from tracing import fallback_reason

from vmapinfo import TraceError, summarize
from vmapinfo._trace.placeholder import Placeholder
from vmapinfo._trace.skip import signatures
from vmapinfo._trace.skip.shapes import RULES


def outcome(model, *inputs, **options):
    try:
        return summarize(model, *inputs, **options).to_json()
    except TraceError as error:
        return error.path, str(error)


def assert_same(model, *inputs):
    skipped = outcome(model, *inputs)
    assert skipped == outcome(model, *inputs, compute=True)
    return skipped


small = st.integers(1, 3)
channels = st.sampled_from([4, 4, 4, 4, 2])  # now and then, one that does not fit
layers = st.one_of(
    st.builds(
        nn.Conv2d,
        channels,
        st.just(4),
        small,
        small,
        st.integers(0, 2),
        small,
        st.sampled_from([1, 2]),
    ),
    st.builds(
        nn.ConvTranspose2d,
        channels,
        st.just(4),
        small,
        st.integers(1, 2),
        st.integers(0, 1),
        st.integers(0, 1),
    ),
    st.builds(
        nn.MaxPool2d, small, small, st.integers(0, 1), st.integers(1, 2), ceil_mode=st.booleans()
    ),
    st.builds(nn.AvgPool2d, small),
    st.builds(nn.AdaptiveAvgPool2d, st.sampled_from([1, 5])),
    st.builds(lambda n, train: nn.BatchNorm2d(n).train(train), channels, st.booleans()),
    st.builds(nn.GroupNorm, st.just(2), channels),
    st.builds(nn.ReLU, st.booleans()),
    st.builds(nn.Dropout),
    st.builds(nn.LayerNorm, st.just(21)),
    st.builds(nn.Softmax, st.just(1)),
    st.builds(nn.LazyLinear, st.just(9)),
    st.sampled_from(
        [
            lambda _, x: x.transpose(2, 3),
            lambda _, x: x.view(len(x), -1).view(x.shape),
            lambda _, x: x + x.mean((2, 3), keepdim=True),
            lambda _, x: torch.cat([x[:, :2], x[:, 2:] * 2], 1),
            lambda _, x: x.masked_fill(x > 0, 1).contiguous(),
            lambda _, x: torch.stack([x, x], 2).flatten(2, 3),
            lambda _, x: torch.cat([x, x.transpose(2, 3)], -1),
            lambda _, x: x.double(),
        ]
    ).map(Holder),
)


@settings(max_examples=150)
@given(st.lists(layers, min_size=1, max_size=5), st.booleans(), st.integers(20, 23))
def test_random_networks_right_and_wrong(chosen, channels_last, side):
    x = torch.randn(24, side, 21, 4).permute(0, 3, 1, 2)
    net, x = nn.Sequential(*chosen), x if channels_last else x.contiguous()
    if isinstance(assert_same(net, x), str):
        assert fallback_reason(net, x) is None


@given(team_specs)
def test_multi_agent_nets(spec):
    assert isinstance(assert_same(spec.build(), spec.input(200 if spec.conv else 4000)), str)


BIG = torch.randn(400, 100)
WRONG = {
    "dtype": (mlp(100, 4), BIG.double()),
    "integers": (mlp(100, 4), BIG.long()),
    "width": (mlp(99, 4), BIG),
    "conv dtype": (nn.Conv1d(400, 2, 3), BIG.half()),
    "norm dtype": (nn.LayerNorm(100), BIG.double()),
    "id out of range": (nn.Embedding(400, 100), torch.tensor([3, 400])),
    "float ids": (nn.Embedding(400, 100), torch.tensor([3.0])),
    "index out of range": (Holder(lambda _, x: x[torch.tensor([400])]), BIG),
    "view of a transpose": (Holder(lambda _, x: (x.T + 1).view(-1)), BIG),
    "in-place promotion": (Holder(lambda _, x: (x > 0).add_(0.5)), BIG),
    "in-place on an expansion": (Holder(lambda _, x: x[:1].expand(400, 100).add_(1)), BIG),
    "negative scale": (
        Holder(lambda _, x: torch.distributions.Normal(x, x, validate_args=True)),
        BIG,
    ),
    "integer softmax": (Holder(lambda _, x: x.int().softmax(-1)), BIG),
    "maximum of nothing": (Holder(lambda _, x: (x + 1)[:, :0].max(1)), BIG),
    "negative deviation": (Holder(lambda _, x: torch.normal(x, x + 1)), BIG),
    "computed index": (Holder(lambda _, x: x.gather(1, (x * 0 + 100).long())), BIG),
    "layout after padding": (
        Holder(
            lambda _, x: F.pad(x.view(2, 50, 100, 4).permute(0, 3, 1, 2), [1] * 4, "reflect").view(
                2, -1
            )
        ),
        BIG,
    ),
    "overlapping write": (Holder(lambda _, x: (y := x + 1)[1:].add_(y[:-1])), BIG),
    "computed class": (Holder(lambda _, x: F.one_hot((x * 0 + 9).long(), 9)), BIG),
    "label out of range": (Holder(lambda _, x: F.cross_entropy(x, torch.full((400,), 100))), BIG),
    "division by zero": (Holder(lambda _, x: x.long() // (x * 0).long()), BIG),
    "recurrent dtype": (nn.LSTM(100, 4), BIG.double()),
}


@pytest.mark.parametrize("name", WRONG)
def test_wrong_inputs_fail_alike(name):
    assert isinstance(assert_same(*WRONG[name]), tuple)


def swallowing(x):
    try:
        return int(x.max())
    except Exception:
        return 1


def through_a_small_tensor(x):
    kept = torch.zeros(1)
    kept[0] = x.max()
    return int(kept.tolist()[0])


@pytest.mark.parametrize(
    "read",
    [
        lambda x: int(x.max()),
        lambda x: int(x.numpy().max()),
        lambda x: int(x.tolist()[0][0]),
        lambda x: len(x[x > 0]) // 8000,
        swallowing,
        through_a_small_tensor,
    ],
)
def test_a_forward_that_reads_values_gets_the_real_ones(read):
    model = Holder(lambda _, x: x[: read(x + 2)])
    assert summarize(model, torch.full((400, 100), 3.0)).root.output_shapes == ((5, 100),)


def test_a_batch_that_would_not_fit_in_memory():
    rows = 10**8
    summary = summarize(MultiAgentConvNet(8, False, False), input_size=(rows, 8, 4, 84, 84))
    assert summary.macs == rows * 8 * 32 * 25 * (4 * 1600 + 32 * 324 + 32 * 49)
    tokens = summarize(
        nn.Sequential(nn.Embedding(9, 64), nn.TransformerEncoderLayer(64, 2, 64, batch_first=True)),
        input_size=(rows, 128),
    )
    assert tokens.macs == rows * 128 * (6 * 64 * 64 + 2 * 128 * 64)


def test_checks_on_values_are_skipped_with_a_note_only_at_such_a_batch():
    def run(m, x):
        choice = torch.distributions.Normal(x, m.fc(x).square() + 1 - x.mean(), validate_args=True)
        return choice.sample()

    model = Holder(run, fc=nn.Linear(6, 6))
    summary = summarize(model, input_size=(10**11, 6))
    assert (summary.macs, [note.code for note in summary.notes]) == (36 * 10**11, ["unchecked"])
    assert summarize(model, input_size=(10**4, 6)).notes == ()


def test_what_a_forward_caches_outside_the_model_is_real():
    @functools.cache
    def mask(size):
        return torch.ones(size, size).triu_(1) * 2

    model = Holder(lambda _, x: mask(len(x)) @ x)
    summarize(model, BIG)
    assert model(torch.ones(400, 1))[0] == 2 * 399
    assert {"numpy", "tolist"}.isdisjoint(vars(torch.Tensor))


def test_such_a_batch_is_not_run_for_real_when_the_input_is_wrong():
    with pytest.raises(TraceError, match="smaller batch") as caught:
        summarize(mlp(6, 8, 2), input_size=(10**12, 7))
    assert caught.value.path == "0"


def test_without_the_private_interfaces_the_run_is_real(monkeypatch):
    class Spy(nn.Linear):
        def forward(self, x):
            kinds.append(type(super().forward(x)))

    kinds = []
    summarize(Spy(100, 50), BIG)
    summarize(Spy(100, 50), BIG, compute=True)
    monkeypatch.setattr("vmapinfo._trace.CAN_SKIP", False)
    assert summarize(Spy(100, 50), BIG).macs == 2_000_000
    assert kinds == [Placeholder, torch.Tensor, torch.Tensor]


@pytest.mark.parametrize("rule", ["max_pool2d_with_indices", "_batch_norm", "convolution"])
def test_a_bug_in_a_rule_is_raised_as_it_is(rule, monkeypatch):
    def swallowing(m, x):
        with contextlib.suppress(Exception):
            return m.net(x)

    net = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.MaxPool2d(2))
    x = torch.randn(16, 3, 32, 32)
    assert fallback_reason(net, x) is None
    monkeypatch.setattr("vmapinfo._trace.skip.signatures._KNOWN", {})
    monkeypatch.setitem(RULES if rule in RULES else vars(signatures), rule, lambda *_: undefined)  # noqa: F821
    with pytest.raises(NameError):
        summarize(Holder(swallowing, net=net), x)


def running_normalizer(m, x):
    m.spread.data = 0.5 * m.spread + 0.5 * (x + 1).mean(0)
    return int(m.spread[0])


def through_an_earlier_numpy_view(_, x):
    kept = torch.zeros(100)
    view = kept.numpy()
    kept += (x + 2).mean(0)
    return int(view[0])


def in_a_loop_of_writes(_, x):
    total, before = x * 0, []
    for _ in range(5):
        before.append(total + 0)
        total += 1
    return int(total[0, 0] + before[1][0, 0]) - 1


def with_a_weight_changed_in_between(m, x):
    m.spread.fill_(5)
    early = x * m.spread
    m.spread.fill_(100)
    return int(early[0, 0]) // 3


WAYS_TO_THE_DATA = {
    "data": lambda m, x: running_normalizer(m, x) + 3,
    "equal": lambda _, x: 5 if not torch.equal(x, x + 1) and torch.equal(x + 1, 1 + x) else 1,
    "allclose": lambda _, x: 1 if torch.allclose(x, x + 1) else 5,
    "apply_": lambda _, x: int((x + 1)[0].apply_(lambda value: value + 1)[0]),
    "dlpack": lambda _, x: int(torch.from_dlpack(x + 2)[0, 0]),
    "capsule": lambda _, x: int(torch.from_dlpack(torch.utils.dlpack.to_dlpack(x + 2))[0, 0]),
    "pickle": lambda _, x: int(pickle.loads(pickle.dumps(x + 2))[0, 0]),
    "deepcopy": lambda _, x: int(copy.deepcopy(x + 2)[0, 0]),
    "storage": lambda _, x: int(torch.empty(0).set_((x + 2).untyped_storage())[0]),
    "numpy view": through_an_earlier_numpy_view,
    "writes": in_a_loop_of_writes,
    "changed weight": with_a_weight_changed_in_between,
    "unique": lambda _, x: int((x + 2).unique()[0]),
    "format": lambda _, x: int(f"{(x + 2).mean():.0f}"),
}


@pytest.mark.parametrize("name", WAYS_TO_THE_DATA)
def test_every_way_to_a_skipped_results_data_finds_the_real_values(name):
    model = Holder(lambda m, x: x[: WAYS_TO_THE_DATA[name](m, x)])
    model.register_buffer("spread", torch.ones(100))
    assert summarize(model, torch.full((400, 100), 3.0)).root.output_shapes == ((5, 100),)
    assert model.spread.eq(1).all()


def test_only_what_a_value_needs_is_computed_and_the_forward_runs_once():
    class Gated(nn.Linear):
        def forward(self, x):
            runs.append((x * 2).max().item())
            print(super().forward(x))
            return x[:1].expand(10**11, -1) @ self.weight.T

    runs = []
    assert summarize(Gated(100, 50), BIG).macs == 5000 * (400 + 10**11)
    assert runs == [2 * BIG.max().item()]


@pytest.mark.parametrize("kind", [Categorical, OneHotCategorical])
def test_a_discrete_policy_is_not_computed(kind):
    head = TensorDictModule(team(6, 5, agents=8), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        head, ["logits"], distribution_class=kind, return_log_prob=True,
        default_interaction_type=InteractionType.RANDOM,
    )  # fmt: skip
    assert fallback_reason(actor, observations(4096, 8)) is None
    huge = summarize(actor, input_size=(10**10, 8, 6))
    assert (huge.macs, huge.notes) == (10**10 * 8 * 88, ())


def test_sampling_from_broken_weights_fails_alike():
    model = Holder(lambda m, x: m.fc(x).softmax(-1).multinomial(1), fc=nn.Linear(100, 50))
    assert fallback_reason(model, BIG) is None
    model.fc.weight.data[3, 3] = torch.nan
    assert isinstance(assert_same(model, BIG), tuple)


def test_a_real_run_is_judged_by_the_memory_of_its_device(monkeypatch):
    asked = []
    monkeypatch.setattr(
        "vmapinfo._trace.skip.replay.device_memory", lambda device: asked.append(device) or 10**6
    )
    with pytest.raises(TraceError, match="GB on cpu"):
        summarize(Holder(lambda _, x: x.sum().item()), input_size=(10**5, 100))
    assert set(asked) == {torch.device("cpu")}


@pytest.mark.parametrize("is_sound", [lambda y: y.isfinite().all(), lambda y: not y.isnan().any()])
def test_a_test_for_nan_is_computed_unless_the_batch_is_too_large(is_sound):
    model = Holder(lambda m, x: m.fc(x) if is_sound(m.fc(x).log()) else x, fc=nn.Linear(100, 50))
    assert summarize(model, BIG).macs == 400 * 5000  # the logarithm of a negative value is NaN
    huge = summarize(model, input_size=(10**11, 100))
    assert (huge.macs, huge.notes[0].code) == (2 * 10**11 * 5000, "unchecked")


def test_a_discrete_ppo_loss_is_not_computed():
    head = TensorDictModule(nn.Linear(6, 5), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        head, ["logits"], distribution_class=Categorical, return_log_prob=True
    )
    loss = ClipPPOLoss(actor, ValueOperator(nn.Linear(6, 1), ["observation"]))
    with torch.no_grad():
        data = actor(observations(20_000))
    data["advantage"], data["value_target"] = torch.randn(2, 20_000, 1)
    assert fallback_reason(loss, data) is None
