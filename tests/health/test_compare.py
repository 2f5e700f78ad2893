"""compare_members, against arithmetic on the stacked weights and on members run by hand."""

import csv
import io
import json
import math
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from nets import (
    BatchedLinear,
    CustomTeam,
    Functional,
    Holder,
    as_child,
    ensemble,
    mlp,
    observations,
    policy,
    team,
    team_sac,
    transitions,
)
from oracles import codes, snapshot
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.data import Bounded, Unbounded
from torchrl.modules import MLP, AdditiveGaussianModule, MultiAgentConvNet, ValueOperator
from torchrl.objectives import REDQLoss

from vmapinfo import TraceError, assign, compare_members, extract, summarize, unstack
from vmapinfo._health import behaviour, distances
from vmapinfo._summary.render import teams_html
from vmapinfo._values import progress


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def close(got, right):
    torch.testing.assert_close(torch.tensor(got).double(), right.double(), atol=1e-5, rtol=1e-4)


def flat(parameters):
    return torch.cat([p.detach().flatten(1) for p in parameters], 1)


def pairwise(outputs, p=2):
    """From [members, observations, features]."""
    return (outputs[:, None] - outputs).detach().norm(p=p, dim=-1).mean(-1)


def each_on(net, inputs):
    return torch.stack([member(inputs) for member in unstack(net).agent_networks])


def messages(members, code):
    return [(note.path, note.message) for note in members.notes if note.code == code]


def test_weights_alone():
    net = team(agents=4)
    net(torch.randn(5, 4, 6)).square().sum().backward()
    members = compare_members(net)
    weights, (agents,) = flat(net.parameters()), members.teams
    close(members.weight_distance, pairwise(weights[:, None]))
    close(agents.figures.weight_norm, weights.norm(dim=1))
    close(agents.figures.grad_norm, flat(p.grad for p in net.parameters()).norm(dim=1))
    nearest = (pairwise(weights[:, None]) + 99 * torch.eye(4)).argmin(1).tolist()
    assert [pair[0] for pair in agents.nearest] == nearest
    assert (members.output_distance, members.diversity, members.notes) == (None, None, ())


@pytest.mark.parametrize("rows", [1, 3, 16])  # as many rows as agents must not confuse it
def test_a_gaussian_policy(rows):
    net, data = team(6, 4), observations(rows, 3)
    actor = policy(net)
    before = snapshot(actor, data)
    members = compare_members(actor, data)
    assert snapshot(actor, data) == before
    loc, scale = actor.module[0][0].module[1](each_on(net, data["observation"].flatten(0, 1)))
    right = pairwise(torch.cat([loc, scale], -1))
    close(members.output_distance, right)
    assert members.diversity == pytest.approx(right.sum().item() / 6, rel=1e-4)
    if rows > 1:
        own = actor(data)["loc"].detach()
        close(members.teams[0].spread, own.var(0, correction=0).mean(-1).sqrt())


def test_logits_are_compared_as_probabilities():
    net, data = team(6, 5), observations(8, 3)
    members = compare_members(TensorDictModule(net, ["observation"], ["logits"]), data)
    probs = each_on(net, data["observation"].flatten(0, 1)).softmax(-1)
    close(members.output_distance, pairwise(probs, p=1) / 2)


def test_a_returned_distribution():
    net, x = team(6, 5), torch.randn(8, 3, 6)
    model = Holder(lambda self, x: torch.distributions.Categorical(logits=self.net(x)), net=net)
    right = pairwise(each_on(net, x.flatten(0, 1)).softmax(-1), p=1) / 2
    close(compare_members(model, x).output_distance, right)


def test_centralized_agents_see_the_joint_observation():
    net, x = team(central=True), torch.randn(8, 3, 6)
    close(compare_members(net, x).output_distance, pairwise(each_on(net, x.flatten(1))))


def test_convolutions_have_channels_for_units():
    net = MultiAgentConvNet(
        3, False, False, in_features=2, num_cells=[4], kernel_sizes=3, activation_class=nn.ReLU
    )
    net.params["0", "bias"].data[:] = 1
    net.params["0", "bias"].data[1, 0] = -100
    x = torch.randn(5, 3, 2, 9, 9)
    members = compare_members(net, x)
    assert members.teams[0].figures.dormant == (0, 0.25, 0)
    close(members.output_distance, pairwise(each_on(net, x.flatten(0, 1))))


def test_an_agent_that_spans_two_stacks_is_one_member():
    first, second, x = team(6, 5), team(5, 2), torch.randn(8, 3, 6)
    members = compare_members(nn.Sequential(first, second), x)
    pairs = zip(unstack(first).agent_networks, unstack(second).agent_networks, strict=True)
    close(members.output_distance, pairwise(torch.stack([b(a(x.flatten(0, 1))) for a, b in pairs])))
    weights = flat([*first.parameters(), *second.parameters()])
    close(members.weight_distance, pairwise(weights[:, None]))


def test_groups_are_teams_of_their_own():
    nets = {"red": team(), "blue": team()}
    model = TensorDictSequential(
        {
            name: TensorDictModule(net, [(name, "obs")], [(name, "out")])
            for name, net in nets.items()
        }
    )
    data = TensorDict({(name, "obs"): torch.randn(8, 3, 6) for name in nets}, [8])
    members = compare_members(model, data)
    for name, net in nets.items():
        right = pairwise(each_on(net, data[name, "obs"].flatten(0, 1)))
        close(members[f"module.{name}"].output_distance, right)
    assert compare_members(model, data, path="**.blue").teams == members.teams[1:]
    assert compare_members(model, data, team="blue").teams == (members["blue"],)
    assert members[summarize(model).teams[0]] is members["red"]
    assert members.table().startswith("red: 3 agents")
    with pytest.raises(KeyError, match="'red', 'blue'"):
        members["module"]


def test_a_loss_has_its_actors_and_its_critics_but_no_targets():
    loss, data = team_sac(), transitions(8, 3)
    before = snapshot(loss, data)
    members = compare_members(loss, data)
    assert snapshot(loss, data) == before
    actors, critics = members.teams
    assert (actors.size, critics.size, members.notes) == (3, 6, ())
    weights = torch.cat([p.flatten(2) for p in loss.qvalue_network_params.values(True, True)], 2)
    close(critics.weight_distance, pairwise(weights.flatten(0, 1)[:, None]))
    alone = compare_members(loss.actor_network, data)
    close(actors.output_distance, torch.tensor(alone.output_distance))
    assert min(critics.output_distance[0][1:]) > 0
    assert len(critics.figures.dormant) == 6
    assert "critic 1, agent 2" in members.table()


def test_an_ensemble_module():
    model, data = ensemble(), observations(8)
    close(compare_members(model, data).output_distance, pairwise(model(data.clone())["out"]))


def test_an_ensemble_that_returns_its_mean():
    inner, x = Functional(as_child), torch.randn(8, 6)
    model = Holder(lambda self, x: self.inner(x).mean(0), inner=inner)
    close(compare_members(model, x).output_distance, pairwise(inner(x)))


@pytest.mark.parametrize("rows", [4, 7])
def test_batched_layers(rows):
    model = nn.Sequential(BatchedLinear(5, 8), nn.ReLU(), BatchedLinear(8, 2))
    model[0].bias.data[:] = 3
    model[0].bias.data[4, 0, :2] = -100
    x = torch.randn(7, rows, 5)
    members = compare_members(model, x)
    close(members.output_distance, pairwise(model(x.flatten(0, 1).expand(7, -1, -1))))
    close(members.weight_distance, pairwise(flat(model.parameters())[:, None]))
    assert members.teams[0].figures.dormant == (0, 0, 0, 0, 0.25, 0, 0)
    assert compare_members(model, members=7).weight_distance == members.weight_distance


class Critics(nn.Module):
    """Five critics, whose values [5, *batch] have no dimension of features."""

    def __init__(self, style):
        super().__init__()
        self.style, self.q = (
            style,
            nn.Sequential(BatchedLinear(6, 8, 5), nn.Tanh(), BatchedLinear(8, 1, 5)),
        )
        if style == "list":
            self.q = nn.ModuleList(mlp(6, 8, 1) for _ in range(5))

    def forward(self, seen, action):
        x = torch.cat([seen["observation"], action], -1)
        if self.style == "list":
            return torch.stack([q(x).squeeze(-1) for q in self.q])
        if self.style == "batch norm":
            x = F.batch_norm(x.view(-1, 6), None, None, training=True).view_as(x)
        rows = 12 if self.style == "fixed batch" else -1
        values = self.q(x.reshape(rows, 6).expand(5, -1, -1))
        return values.flatten() if self.style == "flat" else values.view(5, *x.shape[:-1])


@pytest.mark.parametrize(
    ("style", "batch"),
    [
        *[(style, (12,)) for style in ("batched", "list", "batch norm", "fixed batch", "flat")],
        *[("batched", batch) for batch in ((5,), (2,), (3, 4), (4, 4))],
    ],
)
@pytest.mark.parametrize("container", [dict, TensorDict])
def test_values_without_a_dimension_of_features(style, batch, container):
    model, seen = Critics(style), {"observation": torch.randn(*batch, 4)}
    inputs = (seen if container is dict else TensorDict(seen, batch), torch.randn(*batch, 2))
    (found,), values = compare_members(model, *inputs).teams, model(*inputs).view(5, -1, 1)
    close(found.output_distance, pairwise(values))
    close(found.spread, values.detach().std((1, 2), correction=0))
    assert found.compared.endswith(f"on {math.prod(batch)} observations")


@pytest.mark.parametrize("shape", [(6,), (3, 6), (3, 3, 6)])
def test_as_many_features_as_rows(shape):
    run = lambda self, x: torch.stack([net(x) for net in self.critics])  # noqa: E731
    model, x = (
        Holder(run, critics=nn.ModuleList(mlp(6, 8, 3) for _ in range(4))),
        torch.randn(shape),
    )
    close(compare_members(model, x).output_distance, pairwise(model(x).view(4, -1, 3)))


@pytest.mark.parametrize(
    "use",
    [
        lambda y, x: y.retain_grad() or y,
        lambda y, x: y.register_hook(torch.neg) and y,
        lambda y, x: y.sum().backward() or y,
        lambda y, x: torch.autograd.grad(y.sum(), x)[0],
    ],
    ids=["retain_grad", "register_hook", "backward", "grad"],
)
def test_a_forward_that_needs_a_graph(use):
    def run(self, x):
        x = x.expand(7, -1, -1).clone().requires_grad_()
        return use(self.net(x), x)

    net = nn.Sequential(BatchedLinear(6, 8), nn.Tanh(), BatchedLinear(8, 2))
    model, x = Holder(run, net=net), torch.randn(4, 6)
    found = compare_members(model, x)
    assert all(weight.grad is None for weight in model.parameters())
    close(found.output_distance, pairwise(model(x)))


def test_a_list_of_modules():
    net, x = team(), torch.randn(8, 3, 6)
    stacked, listed = compare_members(net, x).teams[0], compare_members(unstack(net), x).teams[0]
    close(listed.output_distance, torch.tensor(stacked.output_distance))
    close(listed.weight_distance, torch.tensor(stacked.weight_distance))
    assert listed.figures.dormant == stacked.figures.dormant


def test_modules_whose_outputs_are_only_averaged():
    nets, x = [mlp(6, 8, 2) for _ in range(4)], torch.randn(4, 6)
    right = pairwise(torch.stack([net(x) for net in nets]))
    model = Holder(lambda self, x: sum(net(x) for net in self.nets) / 4, nets=nn.ModuleList(nets))
    close(compare_members(model, x, path="nets").output_distance, right)
    close(compare_members(nets, x).output_distance, right)


def test_batched_layers_whose_outputs_are_only_averaged():
    layers, x = {"a": BatchedLinear(5, 8), "b": BatchedLinear(8, 2)}, torch.randn(7, 4, 5)
    model = Holder(lambda self, x: self.b(self.a(x).relu()).mean(0), **layers)
    every = model.b(model.a(x.flatten(0, 1).expand(7, -1, -1)).relu())
    close(compare_members(model, x).output_distance, pairwise(every))


def test_keys_tell_an_agents_parts_from_its_critic():
    model = TensorDictSequential(
        TensorDictModule(team(6, 5), ["observation"], ["hidden"]),
        TensorDictModule(nn.ReLU(), ["hidden"], ["features"]),
        TensorDictModule(team(5, 2), ["features"], [("agents", "action")]),
        TensorDictModule(team(2, 1), [("agents", "action")], [("agents", "worth")]),
    )
    assert [len(each.layers) for each in compare_members(model).teams] == [4, 2]


def test_exploration_is_no_behaviour():
    actor, data = TensorDictModule(team(), ["observation"], ["action"]), observations(8, 3)
    noise = AdditiveGaussianModule(Unbounded((3, 2)), sigma_init=5.0, sigma_end=1.0)
    noisy = compare_members(TensorDictSequential(actor, noise), data)
    assert noisy.teams[0].spread == compare_members(actor, data).teams[0].spread


def test_a_shared_net_says_so():
    members = compare_members(team(share=True), torch.randn(8, 3, 6))
    assert "one net, shared by 3 agents" in members.table()
    assert (members.diversity, members.notes, members.teams[0].figures.saturated) == (0, (), (0,))


def test_agents_that_talk_cannot_be_run_by_themselves():
    talk = Holder(lambda _, x: x + x.mean(-2, keepdim=True))
    parts, keys = (team(6, 5), talk, team(5, 2)), [["observation"], ["a"], ["b"], ["logits"]]
    keyed = TensorDictSequential(*map(TensorDictModule, parts, keys, keys[1:]))
    for model in (nn.Sequential(*parts), nn.Sequential(team(), talk), keyed):
        data = observations(8, 3)
        members = compare_members(model, data if model is keyed else data["observation"])
        assert (members.output_distance, codes(members)) == (None, ["incomplete"])
        assert "cannot be run by themselves" in members.notes[0].message
        assert members.weight_distance and members.teams[0].figures.dormant


def test_dropout_and_running_statistics_stay_as_they_were():
    net = CustomTeam(lambda: nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Dropout()))
    assign(net, 1, extract(net, 0))
    x = torch.randn(8, 3, 6)
    before = snapshot(net, x)
    assert compare_members(net, x).output_distance[0][1] == 0
    assert snapshot(net, x) == before


def test_dormant_and_saturated_units():
    def build():
        run = lambda self, x: self.c(F.relu(self.b(self.a(x).tanh())))  # noqa: E731
        return Holder(run, a=nn.Linear(6, 8), b=nn.Linear(8, 4), c=nn.Linear(4, 2))

    net = CustomTeam(build)
    net.params["b", "bias"].data[:] = 3
    net.params["b", "bias"].data[2, :3] = -100
    net.params["a", "bias"].data[1, :2] = torch.tensor([50, -50])
    (agents,) = compare_members(net, torch.randn(32, 3, 6)).teams
    assert (agents.figures.dormant, agents.figures.saturated) == ((0, 0, 3 / 12), (0, 2 / 8, 0))
    assert dict(agents.layers)["agent_networks.*.b"].dormant == (0, 0, 3 / 4)


@pytest.mark.parametrize("options", [{}, {"central": True}, {"share": True}])
def test_a_nan_in_one_agents_input(options):
    data = observations(8, 3)
    data["observation"][2, 1, 0] = torch.nan
    members = compare_members(policy(team(6, 4, **options)), data)
    ((path, message),) = messages(members, "non-finite")
    assert "input of agent 1" in message
    assert path.endswith("agent_networks.0.0" if "share" in options else "agent_networks.1.0")
    assert math.isfinite(members.diversity)


def test_the_first_layer_that_overflows_or_holds_a_nan():
    net = team(cells=(8, 8), activation_class=nn.ReLU)
    net.params["0", "bias"].data[2] = 1e30
    net.params["2", "weight"].data[2] = 1e30
    net.params["4", "bias"].data[0, 0] = torch.nan
    first, second = messages(compare_members(net, torch.randn(8, 3, 6)), "non-finite")
    assert first[0] == "agent_networks.0.4" and "weights of agent 0" in first[1]
    assert second[0] == "agent_networks.2.2" and "activations of agent 2" in second[1]


def test_one_of_two_agents_gets_no_gradient():
    net = team(agents=2)
    net(torch.randn(16, 2, 6))[:, 0].sum().backward()
    assert compare_members(net).notes == summarize(net, stats=True).notes != ()


def test_members_that_have_collapsed():
    net, x = team(agents=4), torch.randn(16, 4, 6)
    for weight in net.parameters():
        weight.data[2] = weight.data[0] + 1e-4 * torch.randn_like(weight[0])
    ((_, message),) = messages(compare_members(net), "identical-members")
    assert message.startswith("agent 0 and agent 2 have collapsed")
    for key in (("0", "weight"), ("0", "bias"), ("2", "weight")):  # tanh is odd
        net.params[key].data[2] *= -1
    assert compare_members(net).notes == ()
    assert compare_members(net, x).teams[0].collapsed == ((0, 2),)


def test_a_large_team_prints_its_range_and_who_stands_out():
    net = team(agents=40)
    net.params["0", "weight"].data[17] *= 50
    members = compare_members(net, torch.randn(8, 40, 6))
    lines = members.table().splitlines()
    assert len(lines) < 20 and max(map(len, lines)) <= 100
    assert [line for line in lines if line.startswith("all 40")]
    assert [line for line in lines if line.startswith("agent 17")]
    assert len(members.table(expand=True).splitlines()) > 40
    assert members.to_html().count("data:image/png") == 5


def test_sampling_is_announced_and_close(monkeypatch):
    net, x = team(), torch.randn(2000, 3, 6)
    exact = compare_members(net, x)
    monkeypatch.setattr(behaviour, "_MAX_VALUES", 3000)
    members = compare_members(net, x)
    assert (codes(exact), codes(members)) == ([], ["sampled"])
    assert "a sample of 500 of 6,000" in members.notes[0].message
    assert members.diversity == pytest.approx(exact.diversity, rel=0.1)


def test_a_checkpoint(tmp_path):
    net = team()
    torch.save(net.state_dict(), tmp_path / "net.pt")
    close(
        compare_members(tmp_path / "net.pt").weight_distance,
        pairwise(flat(net.parameters())[:, None]),
    )
    with pytest.raises(ValueError, match="cannot be run"):
        compare_members(tmp_path / "net.pt", torch.randn(1, 3, 6))


def test_scalars_share_their_keys_with_a_summarys():
    loss = team_sac()
    ours, theirs = compare_members(loss).scalars(), summarize(loss, stats=True).scalars()
    norms = {key: value for key, value in ours.items() if key.endswith("weight_norm")}
    assert len(norms) == 3 + 6
    assert norms == pytest.approx({key: theirs[key] for key in norms})


def test_saving(tmp_path):
    model, x = nn.ModuleDict({"=<b>": team()}), torch.randn(8, 3, 6)
    model["=<b>"].params["0", "bias"].data[1] = torch.nan
    members = compare_members(Holder(lambda self, x: self.m["=<b>"](x), m=model), x)
    for name in ("a.txt", "a.html", "a.csv", "a.json"):
        members.save(tmp_path / name)
    text = {file.suffix: file.read_text("utf-8") for file in tmp_path.iterdir()}
    assert text[".txt"] == f"{members}\n"
    assert "=&lt;b&gt;" in text[".html"] and "<b>" not in text[".html"]
    rows = list(csv.DictReader(text[".csv"].splitlines()))
    assert [row["nearest"] for row in rows] == ["agent 2", "", "agent 0"]
    distances = json.loads(text[".json"])["teams"][0]["output_distance"]
    assert distances[0] == [0, None, members.output_distance[0][2]]
    assert str(pickle.loads(pickle.dumps(members))) == str(members)
    with pytest.raises(ValueError, match=r"\.html"):
        members.save(tmp_path / "a.doc")


def test_what_cannot_be_compared():
    with pytest.raises(ValueError, match="no members"):
        compare_members(mlp(2, 3, 2))
    with pytest.raises(ValueError, match="lazy"):
        compare_members(team(None))
    with pytest.raises(ValueError, match="picks one member"):
        compare_members(team_sac(), path="qvalue_network.1")
    with pytest.raises(KeyError):
        compare_members(team(), path="critic")
    with pytest.raises(TraceError):
        compare_members(team(), torch.randn(4, 3, 5))


def test_an_outlier_shows_in_a_large_heat_map():
    net = team(agents=100)
    net.params["0", "weight"].data[17] *= 50
    (heat_map,) = teams_html._distance_maps(compare_members(net).teams[0], [""] * 100)
    others = [shade for at, shade in enumerate(heat_map.shades[0]) if at not in (0, 17)]
    assert heat_map.shades[0][17] > 1.5 * max(others)
    assert min(others) > heat_map.shades[0][17] / 4


def test_an_observation_that_members_share_counts_once():
    assert "on 8 observations" in compare_members(ensemble(), observations(8)).table()
    x = torch.randn(8, 3, 6)
    assert "on 8 observations" in compare_members(team(central=True), x).table()
    net = team()
    net.params["0", "weight"].data[0] = 0  # to agent 0, all observations are the same
    members = compare_members(net, x)
    assert "on 24 observations" in members.table()
    close(members.output_distance, pairwise(each_on(net, x.flatten(0, 1))))


def test_a_team_is_found_by_a_path_with_any_levels():
    members = compare_members(team_sac())
    assert members["qvalue_network.**.agent_networks"].size == 6
    for path in ("**.agent_networks", "qvalue", "**.networks"):
        with pytest.raises(KeyError, match="The teams are"):
            members[path]


def test_a_shared_input_counts_once_whatever_the_rounding():
    run = lambda self, x: 1 - F.softplus(1 - self.a(x.expand(7, -1, -1))[..., 2:])  # noqa: E731
    for _ in range(4):
        model = Holder(run, a=BatchedLinear(6, 4))
        assert "on 20 observations" in compare_members(model, torch.randn(20, 6)).table()


@pytest.mark.parametrize("delay", [True, False])
def test_critics_that_run_in_one_vmap_with_their_targets(delay):
    critic = ValueOperator(MLP(8, 1, num_cells=[8]), ["observation", "action"])
    options = {"num_qvalue_nets": 4, "delay_qvalue": delay, "action_spec": Bounded(-1, 1, (2,))}
    loss, data = REDQLoss(policy(mlp(6, 4)), critic, **options), transitions(8)
    values = []
    for weights in loss.qvalue_network_params.data.unbind(0):
        with weights.to_module(loss.qvalue_network):
            values.append(loss.qvalue_network(data.clone())["state_action_value"])
    close(compare_members(loss, data).output_distance, pairwise(torch.stack(values)))


@pytest.mark.parametrize("delay", [True, False])
def test_units_of_critics_that_run_in_one_vmap_with_their_targets(delay):
    net = MLP(8, 1, num_cells=[8], activation_class=nn.ReLU)
    options = {"num_qvalue_nets": 4, "delay_qvalue": delay, "action_spec": Bounded(-1, 1, (2,))}
    loss = REDQLoss(policy(mlp(6, 4)), ValueOperator(net, ["observation", "action"]), **options)
    data, first = transitions(8), loss.qvalue_network_params["module", "0"].data
    for critic in range(4):
        first["bias"][critic, : 2 * critic] = -100
    inputs = torch.cat([data["observation"], data["action"]], 1)
    units = (inputs @ first["weight"].mT + first["bias"][:, None]).relu().mean(1)
    dormant = (units <= 0.025 * units.mean(1, keepdim=True)).double().mean(1)
    close(compare_members(loss, data).teams[0].figures.dormant, dormant)
    first["bias"][1, 0] = torch.nan
    found = compare_members(loss, data).teams[0]
    close(found.figures.dormant[2:], dormant[2:])
    assert found.flagged == (1,)


def test_a_note_says_why_units_are_not_counted():
    template = mlp(6, 2)

    def run(self, x):
        halved = {name: weight / 2 for name, weight in self.stacked.items()}
        call = lambda weights: torch.func.functional_call(self.net, weights, (x,))  # noqa: E731
        return torch.vmap(call)(halved)

    stacked = {n: nn.Parameter(torch.randn(3, *w.shape)) for n, w in template.named_parameters()}
    members = compare_members(Holder(run, net=template, stacked=stacked), torch.randn(8, 6))
    assert members.teams[0].figures.dormant is None
    ((_, message),) = messages(members, "incomplete")
    assert "ran only with copies" in message


@pytest.mark.parametrize("rows", [5, 32])  # as many rows as members must not confuse it
def test_members_along_another_axis_or_end_to_end(tmp_path, rows):
    def run(self, x):
        hidden = (torch.einsum("bi,ieh->beh", x, self.a).flatten(1) + self.b).view(-1, 5, 4)
        return torch.einsum("beh,eho->ebo", hidden.relu(), self.c)

    a, b, c, x = (
        torch.randn(6, 5, 4),
        torch.ones(20),
        torch.randn(5, 4, 2),
        torch.rand(rows, 6) / 20,
    )
    b[13] = -100
    model = Holder(run, a=nn.Parameter(a), b=nn.Parameter(b), c=nn.Parameter(c))
    members = compare_members(model, x)
    close(members.output_distance, pairwise(model(x)))
    close(members.weight_distance, pairwise(flat([a.movedim(1, 0), b.view(5, 4), c])[:, None]))
    assert members.teams[0].figures.dormant == (0, 0, 0, 0.25, 0)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    saved = compare_members(tmp_path / "a.pt", team=summarize(model, x).teams[0])
    assert saved.weight_distance == members.weight_distance


def test_members_whose_outputs_lie_end_to_end():
    run = lambda self, x: torch.einsum("bi,eio->beo", x, self.a).flatten(1)  # noqa: E731
    model, x = Holder(run, a=nn.Parameter(torch.randn(4, 6, 3))), torch.randn(8, 6)
    close(compare_members(model, x, members=4).output_distance, pairwise(x @ model.a))


def test_loose_weights_and_a_method():
    nets, x = [mlp(6, 8, 2) for _ in range(3)], torch.randn(8, 6)
    right = pairwise(torch.stack([net(x) for net in nets]))
    vectors = torch.stack([nn.utils.parameters_to_vector(net.parameters()) for net in nets])
    for params in (torch.func.stack_module_state(nets), vectors.detach()):
        members = compare_members(mlp(6, 8, 2), x, params=params)
        close(members.output_distance, right)
        close(members.weight_distance, pairwise(vectors[:, None]))

    class World(nn.Module):
        def values(self, x):
            return torch.stack([net(x) for net in self.nets])

    world = World()
    world.nets = nn.ModuleList(nets)
    close(compare_members(world.values, x).output_distance, right)


def test_a_doubt_is_a_note():
    model = Holder(a=nn.Parameter(torch.randn(4, 6, 3)), b=nn.Parameter(torch.randn(12)))
    assert codes(compare_members(model, members=4)) == ["ambiguous-stack"]


def test_a_file_with_a_key_for_each_member(tmp_path):
    nets = {name: mlp(6, 2) for name in ("agent_0", "agent_1", "agent_2")}
    nets["agent_1"][0].bias.data[0] = torch.nan
    torch.save({name: net.state_dict() for name, net in nets.items()}, tmp_path / "a.pt")
    ((path, _),) = messages(compare_members(tmp_path / "a.pt", members=3), "non-finite")
    assert path == "agent_1.0"


def test_a_nan_in_an_input_that_all_members_share():
    model = Holder(lambda self, x: x @ self.a, a=nn.Parameter(torch.randn(3, 6, 2)))
    x = torch.randn(3, 6)
    x[1, 0] = torch.nan
    found = [message for _, message in messages(compare_members(model, x, members=3), "non-finite")]
    assert found == [f"NaN or infinite values in the input of member {at}." for at in range(3)]


@pytest.mark.parametrize(
    ("measure", "p", "factor"), [("Euclidean", 2, 1), ("total variation", 1, 0.5)]
)
def test_distances_over_several_blocks_are_those_of_cdist(measure, p, factor, monkeypatch):
    monkeypatch.setattr(distances, "_CACHED_ELEMENTS", 1)
    outputs, shares = torch.randn(40, 5, 3, dtype=torch.float64), []
    found = distances.output_distances(outputs, measure, shares.append)
    torch.testing.assert_close(found, factor * torch.cdist(outputs, outputs, p=p).mean(0))
    assert shares == [0.4, 0.4, 0.2]


@pytest.mark.parametrize(("is_terminal", "tick"), [(True, 0.3), (True, 0), (False, 0.3)])
def test_a_terminal_shows_progress_after_a_second(is_terminal, tick, monkeypatch):
    screen, clock = io.StringIO(), (tick * count for count in range(10**6))
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "monotonic", clock.__next__)
    monkeypatch.setenv("TERM", "xterm")
    compare_members(team(), torch.randn(8, 3, 6))
    shown = [text in screen.getvalue() for text in ("comparing members", "100%")]
    assert shown == [is_terminal and tick > 0] * 2 and sys.stderr is screen


@pytest.mark.parametrize("is_shared", [True, False])
def test_a_list_runs_once_for_each_member_only_if_their_inputs_differ(is_shared, monkeypatch):
    class Listed(nn.Module):
        def __init__(self):
            super().__init__()
            self.nets = nn.ModuleList(nn.Linear(4, 2) for _ in range(12))

        def forward(self, x):
            # The first and the last member's inputs are equal either way.
            return torch.stack(
                [net(x + (at == 5 and not is_shared)) for at, net in enumerate(self.nets)]
            )

    runs, run_as = [], behaviour.BehaviourProbe._all_as_member
    monkeypatch.setattr(
        behaviour.BehaviourProbe, "_all_as_member", lambda *a: runs.append(1) or run_as(*a)
    )
    model, x = Listed(), torch.randn(8, 4)
    seen = x if is_shared else torch.cat([x] * 11 + [x + 1])
    right = pairwise(torch.stack([net(seen) for net in model.nets]))
    close(compare_members(model, x).output_distance, right)
    assert len(runs) == (2 if is_shared else 12)
