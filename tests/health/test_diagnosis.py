import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from nets import Holder, mlp, team, team_sac, transitions
from oracles import snapshot
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from zoo import ZOO

from vmapinfo import Summary, TraceError, diagnose, diff, summarize
from vmapinfo._summary.layer import FAULTS
from vmapinfo.testing import assert_causal, assert_decentralized, assert_healthy, assert_independent


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def faults(model, *inputs, **options):
    before = snapshot(model, inputs)
    notes = diagnose(model, *inputs, **options).notes
    assert snapshot(model, inputs) == before
    assert notes[-1].code == "checked"
    return [note for note in notes if note.code in FAULTS]


def only(model, *inputs, **options):
    (note,) = faults(model, *inputs, **options)
    return note.code, note.path, note.message


def applying(function):
    return Holder(lambda m, x: function(x))


def relu_team(**options):
    return team(activation_class=nn.ReLU, **options)


def test_the_figures_of_a_layer():
    model, x = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(64, 6)
    model[0].bias.data[:3] = -50
    hidden = model[:2](x)
    found = diagnose(model, x)["1"].output_stats
    assert found.rms == pytest.approx((hidden.square().mean().sqrt().item(),))
    assert found.max == pytest.approx((hidden.max().item(),))
    assert found.dormant == (3 / 8,)
    # The gradient of the outputs' sum is the sum of the head's rows.
    assert found.grad_rms == pytest.approx((model[2].weight.sum(0).square().mean().sqrt().item(),))


def test_the_figures_of_each_agent_and_each_channel():
    net, x = team(), torch.randn(64, 3, 6)
    expected = net(x).square().mean((0, 2)).sqrt().tolist()
    assert diagnose(net, x)["agent_networks.*.2"].output_stats.rms == pytest.approx(expected)
    conv = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU())
    conv[0].bias.data[:] = torch.tensor([-50, 1, 1, 1])
    assert diagnose(conv, torch.randn(2, 3, 5, 5))["1"].output_stats.dormant == (0.25,)


def test_the_result_is_an_ordinary_summary():
    net, x = team(), torch.randn(8, 3, 6)
    found = diagnose(net, x)
    assert Summary.from_json(found.to_json()) == pickle.loads(pickle.dumps(found)) == found
    assert not diff(found, summarize(net, x, backward=True))
    assert summarize(net, x).root.output_stats is None


def test_a_nan_is_traced_to_its_function():
    model = nn.Sequential(mlp(6, 6), applying(torch.log), mlp(6, 2))
    code, path, message = only(model, torch.randn(64, 6))
    assert (code, path) == ("non-finite", "1")
    assert "from log" in message


def test_a_nan_in_the_backward_pass_alone():
    model = nn.Sequential(mlp(6, 6), applying(lambda x: x * (x > 0)), applying(torch.sqrt))
    code, path, message = only(model, torch.randn(64, 6))
    assert (code, path) == ("non-finite", "2")
    assert "backward pass of sqrt" in message


@pytest.mark.parametrize("options", [{}, {"share": True}, {"central": True}])
def test_a_nan_in_one_agents_input(options):
    x = torch.randn(16, 3, 6)
    x[4, 1, 0] = math.nan
    code, _, message = only(team(**options), x)
    assert code == "non-finite"
    assert "the input of agent 1" in message


def test_a_nan_is_followed_through_a_function_with_several_results():
    x = torch.randn(16, 6)
    x[3, 0] = math.nan
    model = Holder(lambda m, x: -m.net(x).min(1).values, net=mlp(6, 2))
    assert "in the input" in only(model, x)[2]


def test_mixed_rows_beside_an_input_of_one_dimension():
    class Chosen(nn.Linear):
        def forward(self, x, action):
            return super().forward(x).softmax(0).gather(1, action[:, None])

    assert only(Chosen(6, 3), torch.randn(16, 6), torch.randint(3, (16,)))[0] == "mixed-rows"


def test_a_mask_is_no_fault():
    def attend(m, x):
        return m.net(x).masked_fill(torch.arange(4) > 1, -math.inf).softmax(-1) * x[:, :4]

    assert faults(Holder(attend, net=mlp(6, 4)), torch.randn(16, 6)) == []


def test_weights_that_no_path_reaches():
    model = Holder(lambda m, x: m.head(m.trunk(x).detach()), trunk=mlp(6, 8, 6), head=mlp(6, 2))
    assert only(model, torch.randn(16, 6))[:2] == ("no-gradient", "trunk")
    (note,) = summarize(model, input_size=(50_000, 6), backward=True).notes
    assert (note.code, note.path) == ("no-gradient", "trunk")
    assert f"{7 * 8 + 9 * 6} trainable params" in note.message


@pytest.mark.parametrize(
    ("agents", "path"), [([2], "agent_networks.2.0"), ([0, 1, 2], "agent_networks.*.0")]
)
def test_a_dead_layer_is_said_once(agents, path):
    net = relu_team()
    net.params["0", "bias"].data[agents] = -500
    assert only(net, torch.randn(64, 3, 6))[:2] == ("dead-layer", path)


def test_an_input_that_is_not_scaled():
    code, _, message = only(relu_team(), torch.randn(64, 3, 6) * torch.tensor([[1], [1], [1e4]]))
    assert code == "outlier"
    assert "the input of agent 2" in message


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_gradient_through_a_target(is_detached):
    def loss(m, x):
        goal = m.target_head(m.trunk(-x))
        return F.mse_loss(m.head(m.trunk(x)), goal.detach() if is_detached else goal)

    head = mlp(6, 1)
    target = copy.deepcopy(head).requires_grad_(False)
    model = Holder(loss, trunk=nn.Linear(6, 6), head=head, target_head=target)
    found = [(note.code, note.path) for note in faults(model, torch.randn(16, 6))]
    assert found == ([] if is_detached else [("target-gradient", "target_head")])


class Deaf(nn.Linear):
    def forward(self, observation, action):
        return super().forward(observation)


def test_an_input_that_nothing_depends_on():
    observation, action = torch.randn(16, 6), torch.randn(16, 2)
    code, _, message = only(Deaf(6, 1), observation, action)
    assert (code, "argument action" in message) == ("unused-input", True)
    critic = TensorDictModule(Deaf(6, 1), ["observation", "action"], ["value"])
    batch = TensorDict(observation=observation, action=action, batch_size=[16])
    model = Holder(lambda m, td: m.critic(td)["value"].mean(), critic=critic)
    assert only(model, batch)[:2] == ("unused-input", "critic")


def test_a_zeroed_head_hides_no_input():
    model = mlp(6, 8, 2)
    nn.init.zeros_(model[2].weight)
    assert faults(model, torch.randn(16, 6)) == []
    assert "Not checked: mixed rows" in diagnose(model, torch.randn(16, 6)).notes[-1].message


def test_mixed_rows_are_found_behind_a_batch_norm():
    layers = nn.Linear(6, 6), nn.BatchNorm1d(6)
    assert faults(nn.Sequential(*layers), torch.randn(16, 6)) == []
    assert only(nn.Sequential(*layers, nn.Softmax(0)), torch.randn(16, 6))[:2] == (
        "mixed-rows",
        "2",
    )


def test_mixed_agents():
    policy, x = nn.Sequential(nn.LayerNorm((3, 6)), team()), torch.randn(16, 3, 6)
    assert only(policy, x)[:2] == ("mixed-agents", "0")
    with pytest.raises(AssertionError, match=r"agent \d .* depends on agent \d .* 0 \(LayerNorm\)"):
        assert_decentralized(policy, x)
    assert_decentralized(policy[1], x)


def test_mixed_modes():
    model = nn.Sequential(mlp(6, 6), nn.Tanh(), nn.Dropout(0.5)).eval()
    model[1].train()
    assert faults(model, torch.randn(16, 6)) == []
    model[2].train()
    assert only(model, torch.randn(16, 6))[:2] == ("mixed-modes", "2")


REAL_FINDINGS = {
    "working_layer_beside_look_alike_weights": ["no-gradient"],  # its forward leaves out a bias
    "hypernetwork_with_a_meta_template": ["mixed-rows"],  # the weights come from the whole batch
    "branches_on_a_value": ["no-gradient"],
    "dynamically_quantized": ["mixed-rows"],  # one scale serves the whole batch
}


@pytest.mark.parametrize("name", ZOO)
def test_no_false_alarm_in_the_zoo(name):
    case = ZOO[name](16)
    assert [note.code for note in faults(case.model, *case.inputs)] == REAL_FINDINGS.get(name, [])


def test_assert_healthy():
    assert_healthy(team_sac(), transitions(16, 3))
    model, x = nn.Sequential(mlp(6, 6), nn.Softmax(0)), torch.randn(16, 6)
    with pytest.raises(AssertionError, match=r"\[mixed-rows\] 1: row"):
        assert_healthy(model, x)
    assert_healthy(model, x, ignore=["mixed-rows"])
    with pytest.raises(ValueError, match="not 'mixed_rows'"):
        assert_healthy(model, x, ignore=["mixed_rows"])


@pytest.mark.parametrize(("source", "sink"), [(0, 1), (6, 2), (3, 12), (12, 11)])
def test_any_one_leak_is_found(source, sink):
    def leak(x):
        y = x.clone()
        y[sink] += x[source].detach()
        return y

    with pytest.raises(
        AssertionError, match=f"entry {sink} of the output depends on entry {source} "
    ):
        assert_independent(applying(leak), torch.randn(13, 4))


def test_a_thousand_agents_take_few_runs(monkeypatch):
    from vmapinfo._health.running import IsolatedRun

    runs, forward = [], IsolatedRun.forward
    monkeypatch.setattr(IsolatedRun, "forward", lambda *args: runs.append(1) or forward(*args))
    assert_decentralized(team(agents=1000), torch.randn(2, 1000, 6))
    assert math.log2(1000) < len(runs) < 2 * math.log2(1000)


@pytest.mark.parametrize("shift", [0, 1])
def test_a_causal_mask(shift):
    def attend(m, ids):
        x = m.tokens(ids)
        return F.scaled_dot_product_attention(x, x, x, torch.ones(9, 9).tril(shift).bool())

    model, ids = Holder(attend, tokens=nn.Embedding(20, 4)), torch.randint(20, (2, 9))
    if shift:
        with pytest.raises(AssertionError, match=r"step 0 .* depends on step 1 "):
            assert_causal(model, ids, dim=1)
    else:
        assert_causal(model, ids, dim=1)


@pytest.mark.parametrize(
    ("function", "rows"), [(torch.zeros_like, 8), (torch.sum, 8), (torch.relu, 1)]
)
def test_no_assertion_passes_without_evidence(function, rows):
    with pytest.raises(AssertionError, match="nothing was shown"):
        assert_independent(applying(function), torch.randn(rows, 4))


def test_a_diagnosis_takes_time_as_a_summary_does():
    root = diagnose(mlp(6, 2), torch.randn(4, 6), time=True).root
    assert min(root.seconds, root.backward_seconds, root.output_stats.rms[0]) > 0


def test_bad_input():
    with pytest.raises(ValueError, match="needs a batch"):
        diagnose(mlp(6, 2))
    with pytest.raises(ValueError, match="meta weights"):
        diagnose(mlp(6, 2).to("meta"), input_size=(4, 6))
    with pytest.raises(TraceError):
        diagnose(mlp(6, 2), torch.randn(4, 5))
    with pytest.raises(TypeError, match="depth"):
        diagnose(mlp(6, 2), torch.randn(4, 6), depth=2)


def test_a_compiled_model_and_a_generator_are_followed():
    def forward(m, x):
        yield m.fc(x)

    fc, x = nn.Linear(4, 3), torch.randn(16, 4)
    right = pytest.approx(fc(x).square().mean().sqrt().item())
    compiled = torch.compile(Holder(lambda m, x: m.fc(x), fc=fc), backend="eager")
    assert diagnose(compiled, x)["_orig_mod.fc"].output_stats.rms == (right,)
    assert diagnose(Holder(forward, fc=fc), x)["fc"].output_stats.rms == (right,)


def test_a_batch_that_cannot_fit_is_refused():
    with pytest.raises(ValueError, match="Use a smaller batch"):
        diagnose(nn.Linear(4, 3), input_size=(10**12, 4))
