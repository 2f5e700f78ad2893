"""Bugs in their less usual forms, and correct models that look like them."""

import copy

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import GRUModule, set_recurrent_mode
from zoo import ZOO

from vmapinfo import diagnose
from vmapinfo._health.running import IsolatedRun
from vmapinfo._summary.layer import FAULTS
from vmapinfo.testing import assert_causal, assert_decentralized, assert_healthy, assert_independent


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Of(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.body(self, *inputs)


class Batched(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(0.3 * torch.randn(3, inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(3, 1, outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Trainer:
    def __init__(self):
        self.trunk, self.q = nn.Linear(6, 6), mlp()
        self.q_target = copy.deepcopy(self.q)
        self.optimizer = torch.optim.Adam(self.q.parameters())

    def update(self, x):
        loss = (self.q(self.trunk(x)) - self.q_target(self.trunk(-x))).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def mlp():
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 2))


def ensemble():
    return nn.Sequential(Batched(6, 16), nn.ReLU(inplace=True), Batched(16, 2))


def faults(model, *inputs, **options):
    return [note for note in diagnose(model, *inputs, **options).notes if note.code in FAULTS]


def with_nan(shape, at):
    x = torch.randn(shape)
    x[at] = torch.nan
    return x


def test_nan_in_the_input_of_a_batched_member():
    (note,) = faults(ensemble(), with_nan((3, 16, 6), (1, 4, 2)))
    assert note.path == "0"
    assert "input of member 1: first at [1, 4, 2]" in note.message


def test_nan_in_the_input_of_a_loss_names_the_agent():
    case = ZOO["loss_sac_of_teams"](16)
    case.inputs[0]["observation"][2, 1, 0] = torch.nan
    (note,) = faults(case.model, case.inputs[0])
    assert "agent_networks" in note.path
    assert "input of agent 1: in observation" in note.message


@pytest.mark.parametrize(
    "build", [lambda: Of(lambda m, x: m.net(x).argmax(-1), net=mlp()), lambda: Trainer().update]
)
def test_nan_that_no_returned_tensor_shows(build):
    (note,) = faults(build(), with_nan((16, 6), (3, 2)))
    assert "in the input: first at [3, 2]" in note.message


@pytest.mark.parametrize("name", ["log", "sqrt"])
def test_nan_in_the_objective(name):
    (note,) = faults(mlp(), torch.randn(64, 6), backward=lambda y: getattr(y - 9, name)().mean())
    assert f"from {name} in the objective" in note.message


def test_a_harmless_infinity_is_not_blamed_for_a_gradient():
    model = Of(lambda m, x: (m.net(x) * 0).sqrt().sum() + (1 / (x * 0)).sigmoid().sum(), net=mlp())
    (note,) = faults(model, torch.randn(16, 6))
    assert "backward pass of sqrt" in note.message


def test_the_log_of_flags_is_a_mask():
    model = Of(lambda m, x, allowed: m.net(x) + allowed.log(), net=mlp())
    assert faults(model, torch.randn(16, 6), torch.tensor([1.0, 0.0]).repeat(16, 1)) == []


def test_target_gradient_in_a_method_that_runs_its_own_backward():
    (note,) = faults(Trainer().update, torch.randn(16, 6))
    assert (note.code, note.path) == ("target-gradient", "q_target")


def test_an_unread_key_is_not_said_again_of_the_target():
    case = ZOO["loss_ddpg"](16)
    case.model.value_network.module.forward = lambda observation, action: observation[..., :1] * 2
    unused = [n.path for n in faults(case.model, case.inputs[0]) if n.code == "unused-input"]
    assert unused == ["value_network"]


def test_a_huge_bias_makes_no_input_unused():
    model = mlp()
    model[2].bias.data[:] = 1e6
    assert faults(model, torch.randn(64, 6)) == []


def test_the_keys_of_a_dict_are_said_to_be_unchecked():
    summary = diagnose(Of(lambda m, d: m.net(d["x"]), net=mlp()), {"x": torch.randn(16, 6)})
    assert "Not checked: unused inputs" in summary.notes[-1].message


def test_an_idle_part_with_its_own_optimizer_is_trained_elsewhere():
    model, x = Of(lambda m, x: m.actor(x), actor=mlp(), critic=mlp()), torch.randn(16, 6)
    assert [note.path for note in faults(model, x)] == ["critic"]
    model.critic.optimizer = torch.optim.Adam(model.critic.parameters())
    assert faults(model, x) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_leak_in_half_precision_is_named_where_it_begins(dtype):
    model = Of(lambda m, x: m.net(x - x.mean(0)), net=mlp()).to(dtype)
    (note,) = faults(model, torch.randn(64, 6).to(dtype))
    assert (note.code, note.path) == ("mixed-rows", "")


@pytest.mark.parametrize("shape", [(16, 6), (16, 3, 6)])
def test_gradient_before_an_in_place_activation(shape):
    model, x = nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True)), torch.randn(shape)
    share_passed = (model[0](x) > 0).float().mean().item()
    assert diagnose(model, x)["0"].output_stats.grad_rms == pytest.approx([share_passed**0.5])


@pytest.mark.parametrize(
    "body",
    [
        lambda _, x, flags: torch.cat([1e6 * x, x - x.mean(0)], -1),
        lambda _, x, flags: x.softmax(0).masked_fill(x > 1, -1e9),
        lambda _, x, flags: x.softmax(0).transpose(0, 1),
        lambda _, x, flags: x * ~flags.roll(1, 0),
    ],
    ids=["beside huge values", "beside a mask", "in a transposed output", "through flags"],
)
@pytest.mark.parametrize("flags", [[False] * 8, [True, False, False, True] * 2])
def test_hidden_leaks(body, flags):
    with pytest.raises(AssertionError, match="depends on entry"):
        assert_independent(Of(body), torch.randn(8, 3, 6), torch.tensor(flags).view(8, 1, 1))


def test_a_state_that_has_the_size_of_the_entries_by_chance():
    assert_independent(nn.GRU(6, 4, 2, batch_first=True), torch.randn(2, 7, 6))
    assert_causal(nn.GRU(6, 4, batch_first=True), torch.randn(5, 5, 6), dim=1)
    with pytest.raises(AssertionError, match="depends on step"):
        assert_causal(nn.GRU(6, 4, bidirectional=True), torch.randn(2, 5, 6), dim=0)


def test_an_input_that_has_the_size_of_the_entries_by_chance():
    assert_independent(Of(lambda _, x, scale: x * scale), torch.randn(6, 6), torch.randn(6))


@pytest.mark.parametrize("is_bool", [False, True])
def test_an_attention_mask_is_no_step(is_bool):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(5, 5, 8)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    assert_causal(layer, x, mask.isinf() if is_bool else mask, dim=1)
    assert_independent(layer, x, mask.isinf() if is_bool else mask)
    with pytest.raises(AssertionError, match="self_attn"):
        assert_causal(layer, x, mask.T.isinf() if is_bool else mask.T, dim=1)


def test_members_in_the_first_dimension():
    assert_decentralized(ensemble(), torch.randn(3, 16, 6))


def test_ignoring_nans_shows_nothing():
    with pytest.raises(AssertionError, match="nothing was shown"):
        assert_healthy(mlp(), with_nan((16, 6), (0, 0)), ignore="non-finite")


def test_a_state_is_not_unused_for_being_reset():
    reset = Of(lambda m, x, state, is_init: m.net(x + state * ~is_init), net=mlp())
    policy = TensorDictModule(reset, ["x", "state", "is_init"], ["action"])
    batch = TensorDict(x=torch.randn(16, 6), state=torch.randn(16, 6), batch_size=[16])
    assert faults(policy, batch.set("is_init", torch.ones(16, 1, dtype=torch.bool))) == []


def test_a_recurrent_policy_is_causal():
    policy = GRUModule(input_size=6, hidden_size=8, in_key="x", out_key="y")
    is_init = (torch.arange(5) == 0).repeat(4, 1)[..., None]
    with set_recurrent_mode(True):
        batch = TensorDict(x=torch.randn(4, 5, 6), is_init=is_init, batch_size=[4, 5])
        assert_causal(policy, batch, dim=1)


@pytest.mark.skipif("torchscript" not in ZOO, reason="this torch cannot script")
def test_a_scripted_batch_norm_is_no_fault():
    case = ZOO["torchscript"](16)
    notes = diagnose(case.model, *case.inputs).notes
    assert not [note for note in notes if note.code in FAULTS]
    assert "scripted BatchNorm" in notes[-1].message


def test_a_thousand_entries_take_thirteen_probes(monkeypatch):
    runs, forward = [], IsolatedRun.forward
    monkeypatch.setattr(IsolatedRun, "forward", lambda *args: runs.append(1) or forward(*args))
    assert_independent(mlp(), torch.randn(2, 1000, 6), dim=1)
    assert len(runs) == 1 + 13  # 13 choose 6 is the first that reaches 1,000
