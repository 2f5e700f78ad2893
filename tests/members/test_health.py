import pytest
import torch
from nets import BatchedLinear, CustomTeam, Holder, mlp, team, team_sac
from oracles import codes
from torch import nn

from vmapinfo import (
    Summary,
    assign,
    compare_members,
    extract,
    summarize,
    summarize_checkpoint,
    watch,
)


@pytest.mark.parametrize(("agents", "width"), [(3, 8), (40, 2000), (2, 50_000)])
def test_statistics_match_each_members_own(agents, width):
    net = team(agents=agents, cells=[width])
    net(torch.randn(2, agents, 6)).sum().backward()
    stacked = net.params["0", "weight"]
    stacked.data += 100
    stats = summarize(net, stats=True)["agent_networks.*.0"].weights[0].stats
    members = stacked.double().unbind()
    assert stats.mean == pytest.approx([member.mean().item() for member in members])
    assert stats.std == pytest.approx([member.std().item() for member in members])
    assert stats.norm == pytest.approx([member.norm().item() for member in members])
    assert stats.grad_norm == pytest.approx([grad.double().norm().item() for grad in stacked.grad])


def test_a_non_finite_value_is_traced_to_its_member():
    net = team()
    net.params["0", "weight"].data[1, 0, :2] = torch.tensor([torch.nan, torch.inf])
    net.params["2", "bias"].grad = torch.tensor([[0, 0], [0, 0], [torch.nan, 0]])
    summary = summarize(net, stats=True)
    assert [(note.code, note.path) for note in summary.notes] == [
        ("non-finite", "agent_networks.1.0"),
        ("non-finite", "agent_networks.2.2"),
    ]
    assert summary["agent_networks.1.0"].weights[0].stats.non_finite == (2,)
    assert Summary.from_json(summary.to_json()) == summary


def test_an_infinite_mask_is_no_fault_but_infinite_running_statistics_are():
    norm = nn.BatchNorm1d(2)
    norm.register_buffer("mask", torch.tensor([0, -torch.inf]))
    assert summarize(norm, stats=True).notes == ()
    norm.running_var[0] = torch.inf
    assert codes(summarize(norm, stats=True)) == ["non-finite"]


def test_in_nested_stacks_too():
    loss = team_sac()
    loss.qvalue_network_params["module", "params", "2", "bias"].data[1, 0] = torch.nan
    notes = [note.path for note in summarize(loss, stats=True).notes if note.code == "non-finite"]
    assert notes == ["qvalue_network.1.module.agent_networks.0.2"]


def test_the_table_stays_compact_and_names_who_stands_out():
    net = team(agents=1000)
    net.params["0", "weight"].data[617] *= 50
    lines = str(summarize(net, stats=True)).splitlines()
    assert len(lines) < 25
    assert max(map(len, lines)) <= 100
    assert "norm: member 617" in next(line for line in lines if "0.weight" in line)


def test_identical_members():
    net = team()
    nn.init.zeros_(net.params["0", "bias"])
    assert summarize(net, stats=True).notes == summarize(team(share=True), stats=True).notes == ()
    assign(net, 2, extract(net, 0))
    (note,) = summarize(net, stats=True).notes
    assert (note.code, note.path) == ("identical-members", "agent_networks")
    assert note.message.startswith("agent 0 and agent 2 have collapsed")


def test_weights_without_values_say_so():
    assert "no-stats" in codes(summarize(mlp(2, 2).to("meta"), stats=True))
    assert "no-stats" in codes(summarize(team(None), input_size=(1, 3, 6), stats=True))


def test_optimizer_state_and_what_it_misses():
    model = Holder(actor=team(), critic=team(), frozen=mlp(2, 2).requires_grad_(False))
    optimizer = torch.optim.Adam(model.actor.parameters())
    model.actor(torch.randn(1, 3, 6)).sum().backward()
    optimizer.step()
    summary = summarize(model, optimizer=optimizer)
    assert summary.optimizer.nbytes == 4 * (2 * 222 + 4)  # two moments, and a step for each tensor
    assert [(note.code, note.path) for note in summary.notes] == [("not-optimized", "critic")]
    assert (
        summarize(model, optimizer=[optimizer, torch.optim.SGD(model.critic.parameters(), 1)]).notes
        == ()
    )


def test_an_optimizer_over_a_stale_template_holds_nothing_that_trains():
    loss = team_sac()
    summary = summarize(loss, optimizer=torch.optim.SGD(loss.qvalue_network.parameters(), 1))
    assert "qvalue_network" in [note.path for note in summary.notes if note.code == "not-optimized"]


def test_one_of_two_agents_gets_no_gradient():
    net = team(agents=2)
    net(torch.randn(16, 2, 6))[:, 0].sum().backward()
    (note,) = summarize(net, stats=True).notes
    assert (note.code, note.path) == ("no-gradient", "agent_networks.1.0")
    assert "agent 1 gets no gradient in any layer" in note.message


def test_dead_units_cut_off_the_layers_before_them():
    net = team(cells=(8, 8), activation_class=nn.ReLU)
    net.params["2", "bias"].data[2] = -100
    net(torch.randn(16, 3, 6)).sum().backward()
    (note,) = summarize(net, stats=True).notes
    assert note.path == "agent_networks.2.0"
    assert "agent 2 gets no gradient in this layer and 1 more" in note.message


def test_zeroed_gradients_are_no_fault():
    net = team()
    net(torch.randn(4, 3, 6)).sum().backward()
    net.zero_grad(set_to_none=False)
    assert summarize(net, stats=True).notes == ()


def normed_team():
    def build():
        net = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
        net.register_buffer("mask", torch.tensor([0, -torch.inf]))
        return net

    return CustomTeam(build)


def watched(net):
    """The scalars of one step that changes nothing."""
    optimizer, logged = torch.optim.SGD(net.parameters(), 0.0), {}
    with watch(net, optimizer, log=lambda scalars, step: logged.update(scalars)):
        optimizer.step()
    return logged


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (("0", "weight"), torch.inf),
        (("1", "running_mean"), torch.nan),
        (("1", "running_var"), torch.inf),
        ("mask", torch.nan),
    ],
)
def test_every_call_finds_the_same_fault(tmp_path, key, value):
    net = normed_team()
    net.params[key].data[1].view(-1)[0] = value
    torch.save(net.state_dict(), tmp_path / "a.pt")
    (note,) = summarize(net, stats=True).notes
    assert "in the weights of agent 1" in note.message
    assert compare_members(net).notes == (note,)
    for saved in (
        summarize_checkpoint(tmp_path / "a.pt", agents=3, stats=True),
        compare_members(tmp_path / "a.pt", members=3),
    ):
        assert [n.path for n in saved.notes if n.code == "non-finite"] == [note.path]
    with pytest.warns(RuntimeWarning, match="in the weights of agent 1 of"):
        watched(net)


@pytest.mark.parametrize("value", [1e20, 1e38])
def test_large_values_and_masks_are_finite_in_every_call(value):
    net = normed_team()
    weight = net.params["0", "weight"]
    weight.data[1, 0] = value
    weight.grad = weight.detach().clone()
    members = compare_members(net)
    assert summarize(net, stats=True).notes == members.notes == ()
    for scalars in (watched(net), members.scalars()):
        for name in ("weight_norm", "grad_norm"):
            assert scalars[f"agent_networks/agent_1/{name}"] == pytest.approx(value * 6**0.5)


def test_a_live_optimizers_moments_read_as_its_files(tmp_path):
    net = team()
    optimizer = torch.optim.Adam(net.named_parameters())
    net(torch.randn(4, 3, 6)).sum().backward()
    net.params["2", "bias"].grad[1, 0] = 1e30  # its square overflows
    optimizer.step()
    (note,) = summarize(net, stats=True, optimizer=optimizer).notes
    assert (note.code, note.path) == ("non-finite", "agent_networks.1.2")
    assert note.message.endswith("(Adam) of agent 1: 1 in exp_avg_sq of bias.")
    assert summarize(net, optimizer=optimizer).notes == ()
    torch.save({"model": net.state_dict(), "Adam": optimizer.state_dict()}, tmp_path / "a.pt")
    assert note in summarize_checkpoint(tmp_path / "a.pt", agents=3, stats=True).notes


def test_members_that_start_at_zero_have_not_collapsed():
    net, x = team(), torch.randn(8, 3, 6)
    net.params["2", "weight"].data.zero_()
    net.params["2", "bias"].data.fill_(0.3)
    assert compare_members(net, x).notes == ()
    assign(net, 2, extract(net, 0))
    assert compare_members(net, x).teams[0].collapsed == ((0, 2),)
    net.params.data.zero_()
    assert compare_members(net, x).notes == summarize(net, stats=True).notes == ()


def test_one_cap_leaves_no_member_out_for_anothers_layers():
    net = team(agents=30)
    net.params.data[:15].apply_(lambda weight: weight * torch.nan)
    notes = [note for note in summarize(net, stats=True).notes if note.code == "non-finite"]
    assert [note.path for note in notes[:15]] == [f"agent_networks.{at}.0" for at in range(15)]
    assert (len(notes), notes[-1].message) == (21, "10 more such notes are left out.")


def test_a_list_of_agents_is_judged_as_a_stack_is():
    model = Holder(agents=nn.ModuleList(mlp(6, 8, 2) for _ in range(3)))
    model.agents[2].load_state_dict(model.agents[0].state_dict())
    sum(net(torch.randn(4, 6)).sum() for net in model.agents[::2]).backward()
    right = [("no-gradient", "agents.1.0"), ("identical-members", "agents")]
    for result in (summarize(model, stats=True), compare_members(model)):
        assert [(note.code, note.path) for note in result.notes] == right


def test_moments_name_the_member_of_batched_and_flat_weights():
    layer, population = BatchedLinear(5, 2), torch.randn(7, 12, requires_grad=True)
    for model, weight, options in [
        (layer, layer.weight, {"members": 7}),
        (nn.Linear(5, 2), population, {"params": population}),
    ]:
        optimizer = torch.optim.Adam([weight])
        weight.grad = torch.ones_like(weight)
        weight.grad[4].view(-1)[0] = 1e30
        optimizer.step()
        notes = summarize(model, stats=True, optimizer=optimizer, **options).notes
        (note,) = [note for note in notes if note.code == "non-finite"]
        assert note.message.endswith("of member 4: 1 in exp_avg_sq of weight.")
