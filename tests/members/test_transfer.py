import io
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from nets import CustomTeam, Holder, ensemble, mlp, normed, observations, team, team_sac, team_specs
from oracles import mlp_params, snapshot
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torchrl.modules import MLP
from zoo import ZOO

from vmapinfo import assign, extract


@given(team_specs)
def test_a_member_computes_what_its_agent_computes(spec):
    net, x = spec.build(), spec.input()
    for agent in range(spec.agents):
        member = extract(net, agent)
        assert_close(member(spec.seen_by(agent, x)), net(x)[:, agent])
        assert list(member.state_dict()) == list(spec.twin().agent_networks[0].state_dict())


def test_a_member_is_independent_and_trains():
    net, x, names = CustomTeam(normed), torch.randn(4, 6), set(normed().state_dict())
    before = snapshot(net)
    member = extract(net, 1)
    assert set(member.state_dict()) == names
    member(x).sum().backward()
    torch.optim.SGD(member.parameters(), 1).step()
    assert member[1].bias.any()
    assert snapshot(net) == before


def test_a_member_saves_at_its_own_size_and_loads_without_vmapinfo(tmp_path):
    member, buffer = extract(team(100, 10, agents=20, cells=[200]), 7), io.BytesIO()
    torch.save(member, buffer)
    assert len(buffer.getvalue()) < 1.2 * 4 * mlp_params(100, 200, 10)
    (tmp_path / "agent.pt").write_bytes(buffer.getvalue())
    code = "import sys, torch; sys.modules['vmapinfo'] = None\n"
    code += "print(torch.load('agent.pt', weights_only=False)(torch.ones(100)).sum().item())"
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True
    ).stdout
    assert float(printed) == pytest.approx(member(torch.ones(100)).sum().item())


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoderLayer(6, 2, 8, dropout=0),
        lambda: nn.utils.weight_norm(nn.Linear(6, 2)),
    ],
)
def test_members_that_hold_functions_or_computed_weights_save_too(build):
    net, x = CustomTeam(build), torch.randn(4, 3, 6)
    with sdpa_kernel(SDPBackend.MATH):
        expected = net(x)[:, 1]
    assert_close(pickle.loads(pickle.dumps(extract(net, 1)))(x[:, 1]), expected)


def test_nested_stacks():
    model, data = ensemble(team(), 2), observations(4, 3)
    with torch.no_grad():
        for weight in model.params_td.parameters():
            weight.normal_()
    expected = model(data.clone())["out"]
    assert_close(extract(model, 1)(data.clone())["out"], expected[1])
    for index, path in (
        ((1, 2), None),
        ((1, 2), "module.*.module.agent_networks"),
        (2, "module.1"),
    ):
        assert_close(extract(model, index, path=path)(data["observation"][:, 2]), expected[1, :, 2])
    assign(model, 0, extract(model, 1))
    assert_close(model(data.clone())["out"][0], expected[1])


def test_a_critic_comes_from_the_stack_that_trains():
    loss = team_sac()
    stacked = loss.qvalue_network_params["module", "params", "0", "weight"]
    assert_close(extract(loss, (1, 2), path="qvalue_network")[0].weight, stacked[1, 2])


@pytest.mark.parametrize(
    ("build", "index", "path", "error", "clue"),
    [
        (team, 3, None, IndexError, "0 to 2"),
        (team, 1.0, None, TypeError, "whole number"),
        (team, (0, 0), None, ValueError, "too many"),
        (team, 0, "agents", KeyError, "agent_networks"),
        (lambda: team(None), 0, None, ValueError, "run it once"),
        (lambda: mlp(2, 2), 0, None, ValueError, "no stack"),
        (lambda: Holder(a=team(), b=team()), 0, None, ValueError, "team=: 'a', 'b"),
        (team_sac, 0, "qvalue_network.*.module.agent_networks", ValueError, "tuple"),
    ],
)
def test_errors_say_what_to_do(build, index, path, error, clue):
    with pytest.raises(error, match=clue):
        extract(build(), index, path=path)
    with pytest.raises(error, match=clue):
        assign(build(), index, {}, path=path)


@pytest.mark.parametrize(
    "form",
    [
        lambda m: m,
        nn.Module.state_dict,
        lambda m: {k: v.double().numpy() for k, v in m.state_dict().items()},
    ],
)
def test_assign_writes_one_member_in_place(form):
    net, donor, x = team(), MLP(6, 2, num_cells=[8]), torch.randn(4, 3, 6)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    expected = net(x).detach().clone()
    expected[:, 1] = donor(x[:, 1]).detach()
    assign(net, 1, form(donor))
    assert_close(net(x), expected)
    net(x).sum().backward()
    optimizer.step()
    assert not torch.allclose(net(x)[:, 1], expected[:, 1])


@pytest.mark.parametrize(
    ("spoil", "clue"),
    [
        (lambda w: w.pop("2.bias"), "missing"),
        (lambda w: w.update({"2.bias": torch.full((2,), 1e60, dtype=torch.double)}), "too large"),
        (lambda w: w.update(extra=torch.zeros(1)), "unexpected"),
        (lambda w: w.update({"2.bias": torch.zeros(1)}), "shape"),
        (lambda w: w.update({"2.bias": "text"}), "numbers"),
        (lambda w: w.update({"2.bias": torch.zeros(2, device="meta")}), "no values"),
        (lambda w: w.update({"2.bias": torch.zeros(2, dtype=torch.cfloat)}), "complex"),
    ],
)
def test_assign_writes_all_or_nothing(spoil, clue):
    net, weights = team(), mlp(6, 8, 2).state_dict()
    spoil(weights)
    before = snapshot(net)
    with pytest.raises(ValueError, match=clue):
        assign(net, 0, weights)
    assert snapshot(net) == before


def test_a_shared_net_is_written_for_all_agents_or_not_at_all():
    net, donor, x = team(share=True), MLP(6, 2, num_cells=[8]), torch.randn(4, 3, 6)
    with pytest.raises(ValueError, match="share this net"):
        assign(net, 0, donor)
    assign(net, "*", donor)
    assert_close(net(x), donor(x))


def test_a_weight_that_members_share_cannot_be_set_for_one():
    loss = ZOO["loss_sac_with_aliased_trunk"](2).model
    critic = extract(loss, 0)
    assign(loss, 1, critic)
    nn.init.zeros_(critic[0].module.bias)
    with pytest.raises(ValueError, match="shared by all members"):
        assign(loss, 1, critic)


def stepped(kind, held):
    optimizer = kind([held])
    held.grad = torch.rand_like(held) + 1
    optimizer.step()
    return optimizer, optimizer.state[held]


def test_a_row_of_a_flat_population_loses_its_moments():
    template, population = mlp(6, 2), torch.randn(3, 14, requires_grad=True)
    optimizer, state = stepped(torch.optim.Adam, population)
    assign(template, 1, mlp(6, 2), params=population, optimizer=optimizer)
    assert state["exp_avg"].count_nonzero(1).tolist() == [14, 0, 14]


def test_a_factored_moment_needs_a_share_for_each_member():
    template, weights = nn.Linear(6, 2), {"weight": torch.ones(3, 2, 6), "bias": torch.ones(3, 2)}
    optimizer, state = stepped(torch.optim.Adafactor, weights["weight"])
    assign(template, 1, template, params=weights, optimizer=optimizer)
    assert state["col_var"].count_nonzero((1, 2)).tolist() == [6, 0, 6]
    optimizer, _ = stepped(torch.optim.Adafactor, weights["bias"])
    with pytest.raises(ValueError, match=r"'col_var' of .* has no share for each member"):
        assign(template, 2, template, params=weights, optimizer=optimizer)
    assert not torch.equal(weights["weight"][2], template.weight)
