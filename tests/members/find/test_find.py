"""Who the members are: one answer in every call, however the ensemble is written."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from ensembles import KEYS, STYLES, ensemble
from nets import BatchedLinear, Holder, mlp, team, team_sac
from oracles import codes, mlp_params, snapshot
from tensordict import TensorDict, from_modules
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

from vmapinfo import Summary, TraceError, assign, extract, summarize, summarize_checkpoint
from vmapinfo.testing import assert_params

every_ensemble = pytest.mark.parametrize(
    ("style", "seed"), [(style, seed) for style in STYLES for seed in range(6)]
)


def weight(*shape):
    return nn.Parameter(torch.randn(*shape))


def figures(summary):
    return [(found.size, found.params_each) for found in summary.teams]


def values(member):
    state = member if isinstance(member, dict) else member.state_dict()
    return torch.cat([tensor.flatten() for tensor in state.values()]).sort().values


def rows_of(found):
    """Each member's row in the output. A dict has its members in its own order."""
    return [KEYS.index(name) for name in found.stacks[0].names] or list(range(found.size))


@every_ensemble
def test_every_call_has_the_same_members(style, seed, tmp_path):
    case = ensemble(style, seed)
    size, each = case.vectors.shape
    assert_close(case.model(case.x), case.outputs)
    summary = summarize(case.model, case.x)
    assert (figures(summary), codes(summary)) == ([(size, each)], [])
    assert f"{size} members × {each}" in str(summary)
    assert_params(summary, members=size, each=each)
    assert Summary.from_json(summary.to_json()) == pickle.loads(pickle.dumps(summary)) == summary
    torch.save(case.model.state_dict(), file := tmp_path / "model.pt")
    right = case.vectors[rows_of(summary.teams[0])[1]].sort()[0]
    for source in (case.model, file):
        assert_close(values(extract(source, 1, team=summary.teams[0])), right)


@every_ensemble
def test_permuting_the_members_permutes_the_outputs(style, seed):
    case = ensemble(style, seed)
    (found,) = summarize(case.model, case.x).teams
    order = [*range(1, found.size), 0]
    for at, member in enumerate([extract(case.model, old, team=found) for old in order]):
        assign(case.model, at, member, team=found)
    rows = rows_of(found)
    assert_close(case.model(case.x)[rows], case.outputs[rows][order])


@every_ensemble
def test_a_nan_in_one_member_reaches_its_output_alone(style, seed):
    case = ensemble(style, seed)
    (found,) = summarize(case.model, case.x).teams
    healthy = extract(case.model, 1, team=found).state_dict()
    for name, tensor in healthy.items():
        assign(case.model, 1, healthy | {name: tensor * torch.nan}, team=found)
        is_broken = case.model(case.x).isnan().flatten(1).any(1)
        assert is_broken.tolist() == [at == rows_of(found)[1] for at in range(found.size)]


@every_ensemble
@pytest.mark.filterwarnings("ignore:it is only presumed")
def test_without_inputs_assign_writes_one_whole_member_or_nothing(style, seed):
    case = ensemble(style, seed)
    size, expected = len(case.members), case.outputs
    rows = rows_of(summarize(case.model, case.x).teams[0])
    try:
        assign(case.model, 0, extract(case.model, 1, members=size), members=size)
        expected[rows[0]] = expected[rows[1]]
    except ValueError:
        assert style != "template"
    assert_close(case.model(case.x), expected)


def scaled(self, x):
    return ((x[:, None] * self.r) @ self.w).tanh() @ self.v


@pytest.mark.parametrize("width", [4, 9])
def test_scales_around_shared_matrices(width):
    model = Holder(scaled, r=weight(4, 6), w=weight(6, width), v=weight(width, 2))
    assert figures(summarize(model, input_size=(4, 6))) == [(4, 6)]


def test_convolutions_under_vmap():
    def one(x, w, b, v):
        return F.conv2d(F.conv2d(x, w, b).relu(), v)

    def run(self, x):
        return torch.vmap(one, (None, 0, 0, 0))(x, self.w, self.b, self.v)

    model = Holder(run, w=weight(4, 4, 3, 3, 3), b=weight(4, 4), v=weight(4, 2, 4, 1, 1))
    assert figures(summarize(model, input_size=(4, 3, 40, 40))) == [(4, 108 + 4 + 8)]


def test_members_packed_end_to_end():
    def run(self, x):
        return torch.einsum("bki,koi->bko", x.view(-1, 4, 6), self.w).flatten(1) + self.b

    model = Holder(run, w=weight(4, 3, 6), b=weight(12))
    (found,) = summarize(model, input_size=(5, 24)).teams
    assert_close(extract(model, 2, team=found).b, model.b[6:9])
    assert found.params_each == 21


def test_an_embedding_with_a_row_for_each_member():
    def run(self, x):
        return self.net(x + self.ids(torch.arange(7))[:, None])

    model = Holder(run, ids=nn.Embedding(7, 5), net=BatchedLinear(5, 2))
    assert figures(summarize(model, input_size=(4, 5))) == [(7, 5 + 12)]


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 2) for _ in range(3))

    def forward(self, x):
        return (self.q(x) @ self.k(x).mT).softmax(-1) @ self.v(x)


def per_head(self, x):
    q, k, v = (torch.einsum("btd,hdk->bhtk", x, w) for w in (self.q, self.k, self.v))
    return (F.scaled_dot_product_attention(q, k, v) @ self.o).sum(1)


def residual(self, x):
    for net in self.agents:
        x = x + net(x)
    return x


def cell(self, x):
    i, f, g, o = (x @ self.w[gate] + x.tanh() @ self.u[gate] for gate in range(4))
    return o.sigmoid() * (f.sigmoid() * x + i.sigmoid() * g.tanh())


NO_TEAMS = {
    "a list of heads": lambda: Holder(
        lambda m, x: m.out(torch.cat([head(x) for head in m.parts], -1)),
        parts=nn.ModuleList(Head() for _ in range(4)),
        out=nn.Linear(8, 8),
    ),
    "weights for each head": lambda: Holder(
        per_head, **{name: weight(4, 8, 2) for name in "qkv"}, o=weight(4, 2, 8)
    ),
    "a chain, whatever its name": lambda: Holder(
        residual, agents=nn.ModuleList(mlp(8, 8, 8) for _ in range(4))
    ),
    "the gates of a cell": lambda: Holder(cell, w=weight(4, 8, 8), u=weight(4, 8, 8)),
    "the taps of a filter": lambda: Holder(
        lambda m, x: sum(x.roll(tap, 1) @ m.w[tap] for tap in range(4)), w=weight(4, 8, 8)
    ),
    "positions": lambda: Holder(lambda m, x: m.net(x + m.p), p=weight(4, 8), net=mlp(8, 8, 8)),
    "blocks of a matrix": lambda: Holder(
        lambda m, x: m.out(torch.einsum("btgi,gio->btgo", x.unflatten(2, (4, 2)), m.w).flatten(2)),
        w=weight(4, 2, 2),
        out=nn.Linear(8, 8),
    ),
    "a transformer": lambda: nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 4, 8, batch_first=True), 4
    ),
}


@pytest.mark.parametrize("build", NO_TEAMS.values(), ids=NO_TEAMS)
def test_what_is_no_team(build):
    assert summarize(build(), input_size=(4, 4, 8)).teams == ()


def test_an_ensemble_with_attention_is_a_team():
    def run(self, x):
        h = x[None] @ self.w[:, None]
        return F.scaled_dot_product_attention(h, h, h) @ self.o[:, None]

    model = Holder(run, w=weight(3, 8, 4), o=weight(3, 4, 2))
    assert figures(summarize(model, input_size=(5, 6, 8))) == [(3, 40)]


def test_a_shared_chain_is_not_dealt_out():
    model = Holder(fcs=nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), net=team())
    assert figures(summarize(model)) == [(3, 74)]


def test_an_actor_and_its_critic_are_two_teams():
    model = Holder(
        lambda self, x: self.critic(self.actor(x)),
        actor=nn.Sequential(BatchedLinear(5, 4), BatchedLinear(4, 2)),
        critic=BatchedLinear(2, 1),
    )
    teams = summarize(model, input_size=(7, 3, 5)).teams
    assert [(t.name, t.params_each) for t in teams] == [("actor", 24 + 10), ("critic", 3)]
    assert [(t.name, t.size) for t in summarize(team_sac()).teams] == [
        ("actor_network", 3),
        ("qvalue_network", 6),
    ]


def test_a_run_joins_stacks_that_feed_each_other():
    parts = {"a": team(6, 6), "b": team(6, 6)}
    in_a_row = Holder(lambda self, x: self.b(self.a(x)), **parts)
    side_by_side = Holder(lambda self, x: (self.a(x), self.b(x)), **parts)
    each = mlp_params(6, 8, 6)
    assert figures(summarize(in_a_row, input_size=(4, 3, 6))) == [(3, 2 * each)]
    assert figures(summarize(side_by_side, input_size=(4, 3, 6))) == [(3, each)] * 2


def test_groups_go_by_their_names():
    nets = {"red": team(), "blue": team()}
    model = TensorDictSequential(
        *(TensorDictModule(net, [(name, "obs")], [(name, "action")]) for name, net in nets.items())
    )
    assert [found.name for found in summarize(model).teams] == ["red", "blue"]
    assert_close(extract(model, 1, team="blue")[0].bias, nets["blue"].params["0", "bias"][1])
    assert_params(model, team="red", members=3, each=74)
    with pytest.raises(ValueError, match="'red', 'blue'"):
        extract(model, 1, team="green")
    with pytest.raises(ValueError, match="team=: 'red', 'blue'"):
        assert_params(model, members=3)
    with pytest.raises(AssertionError, match="members: expected 4, found 3"):
        assert_params(model, team="red", members=4)


def test_a_nested_team_numbers_its_members_in_one_row():
    loss = team_sac()
    flat, nested = (extract(loss, at, team="qvalue_network") for at in (5, (1, 2)))
    stored = loss.qvalue_network_params["module", "params", "0", "weight"]
    assert_close([flat[0].weight, nested[0].weight], [stored[1, 2]] * 2)


def test_a_team_of_another_model_is_refused():
    (found,) = summarize(team(6, 4)).teams
    with pytest.raises(ValueError, match="not in this model"):
        assign(team(), 0, mlp(6, 8, 2), team=found)


def test_stacked_weights_put_into_their_template():
    stack = from_modules(mlp(6, 8, 2), mlp(6, 8, 2), as_module=True)
    stack.to_module(net := mlp(6, 8, 2))
    with pytest.raises(TraceError, match=r"weights of 2 members.*params="):
        summarize(net, x := torch.randn(4, 6))
    assert figures(summarize(net)) == figures(summarize(net, x, params=stack)) == [(2, 74)]


def test_a_row_for_each_agent_beside_a_net():
    model = Holder(lambda m, x: m.net(x) * m.log_std.exp(), net=team(), log_std=weight(3, 2))
    still = summarize(model)
    assert "3 agents × 74 (presumed)" in str(still)
    assert (still.teams[0].doubts, codes(still)) == (("log_std",), ["ambiguous-stack"])
    x = torch.randn(4, 1, 6).expand(-1, 3, -1)
    (found,) = summarize(model, x).teams
    assign(model, 0, extract(model, 1))  # a likely input runs
    assert (found.params_each, found.doubts) == (76, ())
    assert_close(model(x)[:, 0], model(x)[:, 1])


def test_a_presumed_template_is_said_beside_the_total():
    def run(self, x):
        return torch.vmap(lambda w: torch.func.functional_call(self.net, w, (x,)))(self.stacked)

    stacked = torch.func.stack_module_state([mlp(6, 8, 2) for _ in range(3)])[0]
    model = Holder(run, net=mlp(6, 8, 2), stacked=stacked)
    assert "222 (presumed)" in str(summarize(model))
    assert "presumed" not in str(summarize(model, input_size=(4, 6)))


def test_a_file_by_the_size_of_its_ensemble(tmp_path):
    model = nn.Sequential(BatchedLinear(5, 8), nn.Tanh(), BatchedLinear(8, 2))
    model[2].weight.data[4, 0, 0] = torch.nan
    torch.save(model.state_dict(), tmp_path / "model.pt")
    summary = summarize_checkpoint(tmp_path / "model.pt", members=7, stats=True)
    assert figures(summary) == [(7, mlp_params(5, 8, 2))]
    assert "member 4" in summary.notes[0].message


def test_lists_by_convention_and_by_path():
    counted = Holder(nets=nn.ModuleList(mlp(6, 8, 2) for _ in range(3)), n_agents=3)
    assert "3 agents × 74" in str(summarize(counted))
    unnamed = Holder(nets=counted.nets)
    assert summarize(unnamed).teams == ()
    assert_close(values(extract(unnamed, 1, path="nets")), values(counted.nets[1]))


def test_a_trunk_that_listed_members_share_is_not_their_own():
    trunk = mlp(6, 6, 6)
    nets = nn.ModuleList(nn.Sequential(trunk, mlp(6, 8, 2)) for _ in range(3))
    model = Holder(lambda self, x: [net(x) for net in self.nets], nets=nets)
    assert figures(summarize(model, input_size=(4, 6))) == [(3, 74)]


@pytest.mark.parametrize("form", ["pair", "tensordict", "flat"])
def test_loose_weights(form):
    members, x = [mlp(6, 8, 2) for _ in range(3)], torch.randn(4, 6)
    params = torch.func.stack_module_state(members)
    if form == "tensordict":
        params = TensorDict.from_modules(*members)
    elif form == "flat":
        params = torch.cat([tensor.detach().flatten(1) for tensor in params[0].values()], 1)
    assign(mlp(6, 8, 2), 0, members[2], params=params)
    got = [extract(mlp(6, 8, 2), at, params=params)(x) for at in range(3)]
    assert_close(got, [members[at](x) for at in (2, 1, 2)])


@pytest.mark.parametrize("style", ["template", "einsum", "list"])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.RMSprop])
def test_a_member_is_revived_with_its_moments(style, kind):
    case = ensemble(style, 0)
    (found,) = summarize(case.model, case.x).teams
    own, healthy = case.model[1].parameters(), extract(case.model, 1, team=found)
    optimizer, poison = kind(own), torch.ones(found.size, 1, 1)

    def step():
        optimizer.zero_grad()
        (case.model(case.x) * poison).sum().backward()
        optimizer.step()
        moments = (t for state in optimizer.state.values() for t in state.values() if t.dim())
        return torch.cat([moment.flatten() for moment in moments])

    poison[1] = torch.nan
    before = step()
    assign(case.model, 1, healthy, team=found, optimizer=optimizer)
    after = [t.flatten() for state in optimizer.state.values() for t in state.values() if t.dim()]
    assert_close(torch.cat(after), before.nan_to_num(0))
    poison[1] = 1
    assert step().isfinite().all()


def test_an_optimizer_of_other_weights_is_refused():
    net, other = team(), team()
    before = snapshot(net)
    with pytest.raises(ValueError, match="holds none"):
        assign(net, 0, extract(other, 0), optimizer=torch.optim.Adam(other.parameters()))
    assert snapshot(net) == before
