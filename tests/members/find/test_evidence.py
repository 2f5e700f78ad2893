"""Ways to write an ensemble that hide a part of its members, and models that only look like one."""

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from nets import BatchedLinear, Holder, mlp, team
from oracles import snapshot
from torch import nn
from torch.testing import assert_close
from zoo import World

from vmapinfo import assign, compare_members, extract, summarize, summarize_checkpoint, watch
from vmapinfo._base.errors import InvalidInputError
from vmapinfo._cli import main


def weight(*shape):
    return nn.Parameter(torch.randn(*shape))


def three(build, *sizes):
    return (nn.ParameterList if build is weight else nn.ModuleList)(build(*sizes) for _ in range(3))


def figures(summary):
    return [(found.size, found.params_each, *found.doubts) for found in summary.teams]


def two_layers(run, **others):
    """Three members of 30 + 5 + 10 params."""
    return Holder(run, **{"w": weight(3, 6, 5), "b": weight(3, 5), "v": weight(3, 5, 2)} | others)


def hidden(self, x):
    return (x @ self.w + self.b[:, None]).tanh()


def plain(self, x):
    return hidden(self, x) @ self.v


def filled(self, x):
    h = torch.empty(len(x), 3, 5)
    for i in range(3):
        h[:, i] = x @ self.w[i]
    return (h + self.b).transpose(0, 1).tanh() @ self.v


def over_time(self, x):
    states = torch.zeros(3, len(x), 2, 2)
    for step in range(2):
        states[:, :, step] = plain(self, x + step)
    return states * self.s[:, None, None]


def added_to(self, x):
    h = x @ self.w
    for i in range(3):
        h[i] += self.b[i]
    return h.tanh() @ self.v


def normed(self, x):
    return torch.stack([n(h) for n, h in zip(self.n, hidden(self, x), strict=True)]) @ self.v


def batch_normed(self, x):
    return self.n(hidden(self, x).transpose(0, 1)).transpose(0, 1) @ self.v


def recurrent(self, x):
    return torch.stack([net(x)[0] for net in self.nets])


def tempered(self, x):
    return torch.stack([net(x) * self.t[i] for i, net in enumerate(self.nets)])


def scaled(self, x):
    return plain(self, x) * torch.stack(list(self.s))[:, None]


def in_rows():
    rows = torch.randn(3, 45)
    w, b, v = rows.split([30, 5, 10], 1)
    views = {"w": w.view(3, 6, 5), "b": b, "v": v.view(3, 5, 2)}
    return Holder(plain, **{name: nn.Parameter(view) for name, view in views.items()})


TEAMS = {
    "results written into a tensor": (lambda: two_layers(filled), 45),
    "steps written into a tensor": (lambda: two_layers(over_time, s=weight(3, 2)), 47),
    "biases added in place": (lambda: two_layers(added_to), 45),
    "a list of norms": (lambda: two_layers(normed, n=three(nn.LayerNorm, 5)), 55),
    "a batch norm": (lambda: two_layers(batch_normed, n=nn.BatchNorm1d(3)).eval(), 47),
    "LSTMs": (lambda: Holder(recurrent, nets=three(nn.LSTM, 6, 5)), 4 * (30 + 25 + 10)),
    "as many GRUs as gates": (lambda: Holder(recurrent, nets=three(nn.GRU, 6, 5)), 3 * 65),
    "a number for each": (lambda: Holder(tempered, nets=three(mlp, 6, 5, 2), t=weight(3)), 48),
    "a list of scales": (lambda: two_layers(scaled, s=three(weight, 2)), 47),
    "views of a row for each": (in_rows, 45),
}


@pytest.mark.parametrize(("build", "each"), TEAMS.values(), ids=TEAMS)
def test_whole_members_change_places(build, each):
    torch.manual_seed(0)
    model, x = build(), torch.randn(4, 6)
    for parameter in model.parameters():
        parameter.data.normal_()
    summary, before = summarize(model, x), model(x)
    assert figures(summary) == [(3, each)]
    (found,) = summary.teams
    for at, member in enumerate([extract(model, old, team=found) for old in (1, 2, 0)]):
        assign(model, at, member, team=found)
    assert_close(model(x), before[[1, 2, 0]])


@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize(("name", "each"), [("a list of norms", 55), ("a batch norm", 47)])
def test_extract_has_the_whole_member_without_a_team(name, each, members):
    member = extract(TEAMS[name][0](), 1, members=members)
    assert sum(parameter.numel() for parameter in member.parameters()) == each


def test_elites_picked_by_a_list():
    def run(self, x):
        return (x @ self.w[[2, 0]] + self.b[[2, 0], None]).tanh() @ self.v[[2, 0]]

    assert figures(summarize(two_layers(run), input_size=(4, 6))) == [(3, 45)]


def test_a_layer_that_mixes_the_members_is_not_theirs():
    model = two_layers(
        lambda m, x: m.mix(plain(m, x).transpose(0, 1).flatten(1)), mix=nn.Linear(6, 4)
    )
    assert figures(summarize(model, input_size=(4, 6))) == [(3, 45)]


def test_heads_are_members_while_their_results_stay_apart():
    def mixed(self, x):
        return self.mix(plain(self, x).transpose(0, 1).flatten(1))

    x, block = torch.randn(4, 6), two_layers(mixed, mix=nn.Linear(6, 4), n_heads=3)
    assert figures(summarize(two_layers(plain, n_heads=3), x)) == [(3, 45)]  # Bootstrapped DQN
    assert figures(summarize(block, x)) == []
    assert figures(summarize(block, x, members=3)) == [(3, 45)]


def test_weights_for_each_feature_are_no_second_team():
    def run(self, x):
        features = torch.einsum("bfi,fio->bfo", (x[..., None] * self.f).sin(), self.e).flatten(1)
        return self.shared(features * self.r[:, None]) @ self.v

    own = {"r": weight(3, 12), "v": weight(3, 5, 2)}
    model = Holder(run, f=weight(6, 4), e=weight(6, 4, 2), shared=nn.Linear(12, 5), **own)
    assert figures(summarize(model, input_size=(4, 6))) == [(3, 22)]


@pytest.mark.parametrize("has_members", [False, True])
def test_embedded_features_beside_others_are_no_team(has_members):
    """As TabM's periodic embeddings, which are joined with its categorical features."""

    def run(self, x):
        embedded = torch.einsum("bfi,fio->bfo", (x[..., None] * self.f).sin(), self.e)
        features = torch.cat([embedded.flatten(1), x[:, :1]], 1)
        return self.shared(features * self.r[:, None] if has_members else features)

    model = Holder(run, f=weight(6, 4), e=weight(6, 4, 2), r=weight(3, 13), shared=nn.Linear(13, 5))
    assert figures(summarize(model, input_size=(4, 6))) == [(3, 13)] * has_members


def test_a_weight_that_a_run_does_not_place_is_in_doubt():
    returned = two_layers(lambda m, x: (plain(m, x), m.s.exp()), s=weight(3, 2))
    assert figures(summarize(returned, input_size=(4, 6))) == [(3, 45, "s")]
    before = snapshot(returned)
    with pytest.warns(UserWarning, match="presumed"), pytest.raises(ValueError, match="part of s"):
        assign(returned, 0, extract(returned, 1))
    assert snapshot(returned) == before


def test_a_chain_after_an_embedding_is_no_team():
    def run(self, ids):
        h = self.table(ids)
        for block in self.blocks:
            h = h + block(h) + block(self.positions)
        return h

    model = Holder(run, table=nn.Embedding(9, 6), blocks=three(mlp, 6, 8, 6), positions=weight(6))
    assert summarize(model, torch.tensor([[4, 1]])).teams == ()


def test_blocks_of_a_residual_stream_are_no_team():
    def run(self, x):
        h = self.first(x)
        blocks = F.gelu(h.view(-1, 3, 2).transpose(0, 1) @ self.up) @ self.down
        h = h + blocks.transpose(0, 1).flatten(1)
        return h + self.last(h)

    layers = {"first": nn.Linear(6, 6), "last": nn.Linear(6, 6)}
    model = Holder(run, up=weight(3, 2, 4), down=weight(3, 4, 2), **layers)
    assert summarize(model, input_size=(4, 6)).teams == ()


def test_a_list_that_agents_share_is_logged_as_a_layer():
    model = Holder(nets=nn.ModuleList([mlp(6, 2)]), n_agents=3, share_params=True)
    optimizer, logged = torch.optim.SGD(model.parameters(), 0.1), {}
    with watch(model, optimizer, log=lambda values, *_, **__: logged.update(values), every=1):
        optimizer.step()
    assert "nets/weight_norm" in logged


def test_a_file_has_scales_and_heads_in_one_team(tmp_path, capsys):
    head = Holder(weight=weight(7, 5, 2), bias=weight(7, 2))
    model = Holder(first=BatchedLinear(4, 6), trunk=nn.Linear(6, 5), head=head)
    torch.save(model.state_dict(), file := tmp_path / "model.pt")
    assert figures(summarize_checkpoint(file, members=7)) == [(7, 30 + 12)]
    main([str(file), "--members", "7"])
    assert "7 members × 42" in capsys.readouterr().out


def test_a_detached_twin_is_no_second_team(tmp_path):
    torch.save((world := World()).state_dict(), file := tmp_path / "world.pt")
    assert figures(summarize(world)) == figures(summarize_checkpoint(file)) == [(4, 74)]
    for source, at in ((world, 1), (file, 2)):
        assign(world, 0, extract(source, at))
        q = world.Q(torch.randn(3, 6))
        assert_close(q[0], q[at])


def test_twins_that_a_plain_list_holds_once_more(tmp_path):
    """As in Stable-Baselines3's critic."""

    def run(self, x):
        return torch.stack([net(self.trunk(x)) for net in self.nets])

    model = Holder(run, trunk=nn.Linear(6, 6), qf0=mlp(6, 8, 2), qf1=mlp(6, 8, 2))
    model.nets, x = [model.qf0, model.qf1], torch.randn(4, 6)
    summary, before = summarize(model, x), model(x)
    assert (figures(summary), summary["qf1"].params) == ([(2, 74)], 74)
    assert "2 members × 74" in str(summary)
    apart = compare_members(model, x).output_distance[0][1]
    assert apart == pytest.approx((before[0] - before[1]).norm(dim=1).mean().item(), 1e-4)
    torch.save(model.state_dict(), file := tmp_path / "model.pt")
    for at in range(2):
        assign(model, at, extract(file, 1 - at, team=summary.teams[0]), team=summary.teams[0])
    assert_close(model(x), before.flip(0))


def test_a_files_heads_are_in_doubt_beside_a_stack_of_another_size(tmp_path):
    def stack(size):
        return Holder(weight=weight(size, 5, 2), bias=weight(size, 2))

    model = Holder(features=stack(6), scales=Holder(r=weight(7, 12), s=weight(4)), head=stack(7))
    torch.save(model.state_dict(), file := tmp_path / "model.pt")
    assert figures(summarize_checkpoint(file))[-1] == (7, 12, "scales.r", "scales.s")


def test_members_as_many_as_a_files_layer_is_wide(tmp_path):
    torch.save({"weight": torch.randn(7, 7, 5), "bias": torch.randn(7, 7)}, file := tmp_path / "a")
    assert figures(summarize_checkpoint(file, members=7)) == [(7, 42)]


def batched(*widths, members=5):
    first, last = BatchedLinear(*widths[:2], members), BatchedLinear(*widths[1:], members)
    return nn.Sequential(first, nn.Tanh(), last)


def with_heads(self, x, _):
    return torch.stack([head(h) for head, h in zip(self.heads, self.net(x).unbind(1), strict=True)])


def with_encoders(self, x, _):
    return torch.stack([self.actors[i](self.encoders[i](x[:, i])) for i in range(3)])


def with_norms(self, x, _):
    h = self.first(x.transpose(0, 1))
    return self.last(torch.stack([norm(h[i]) for i, norm in enumerate(self.norms)]))


def with_one_long_norm(self, x, _):
    h = self.norm(self.first(x.transpose(0, 1)).transpose(0, 1).flatten(1))
    return self.last(h.view(-1, 3, 8).transpose(0, 1))


def around(run, **norms):
    return Holder(run, first=BatchedLinear(6, 8, 3), **norms, last=BatchedLinear(8, 2, 3)).eval()


@pytest.mark.parametrize(
    "build, members, params",
    [
        (lambda: Holder(with_heads, net=team(6, 6), heads=three(nn.Linear, 6, 2)), None, 110 + 14),
        (
            lambda: Holder(
                with_encoders, encoders=three(nn.Linear, 6, 6), actors=three(mlp, 6, 8, 2)
            ),
            None,
            42 + 74,
        ),
        (
            lambda: Holder(
                lambda self, x, _: (self.net(x) * self.log_std.exp()).transpose(0, 1),
                net=team(),
                log_std=weight(1, 3, 2),
            ),
            None,
            74 + 2,
        ),
        (
            lambda: Holder(
                lambda self, x, _: self.net(x + self.ids(torch.arange(3))).transpose(0, 1),
                net=team(),
                ids=nn.Embedding(3, 6),
            ),
            None,
            74 + 6,
        ),
        (lambda: around(with_norms, norms=three(nn.LayerNorm, 8)), 3, 74 + 16),
        (lambda: around(with_one_long_norm, norm=nn.BatchNorm1d(24)), 3, 74 + 16),
    ],
    ids=["heads", "encoders", "log_std", "ids", "norms", "one_long_norm"],
)
def test_what_may_be_a_members_own_is_in_doubt_until_a_run(build, members, params):
    """The forwards take two inputs, so that no likely input runs."""
    model, inputs = build(), (torch.randn(4, 1, 6).repeat(1, 3, 1), torch.ones(1))
    for parameter in model.parameters():
        parameter.data.normal_()
    before = snapshot(model)
    with pytest.warns(UserWarning, match="presumed"):
        member = extract(model, 1, members=members)
    with pytest.raises(InvalidInputError, match="Nothing was written"):
        assign(model, 0, member, members=members)
    assert snapshot(model) == before
    summary = summarize(model, *inputs)
    assert figures(summary) == [(3, params)]
    assign(model, 0, extract(model, 1, team=summary.teams[0]), team=summary.teams[0])
    assert_close(*model(*inputs)[:2])


def test_a_likely_input_settles_heads_beside_a_stack():
    heads = three(nn.Linear, 6, 2)
    model = Holder(lambda self, x: with_heads(self, x, None), net=team(6, 6), heads=heads)
    assign(model, 0, extract(model, 1))
    assert_close(*model(torch.randn(4, 1, 6).repeat(1, 3, 1))[:2])


def test_each_members_choice_of_features_is_written():
    model = Holder(lambda self, x: self.net(x[:, self.seen].transpose(0, 1)), net=batched(3, 8, 2))
    model.register_buffer("seen", (torch.arange(5)[:, None] + torch.arange(3)) % 6)
    assign(model, 0, extract(model, 1, members=5), members=5)
    assert_close(*model(torch.randn(7, 6))[:2])


def test_members_leaves_a_target_alone():
    target = batched(6, 8, 2).requires_grad_(False)
    model = Holder(lambda self, x: self.critic(x), critic=batched(6, 8, 2), critic_target=target)
    x, before = torch.randn(7, 6).expand(5, 7, 6), snapshot(target)
    assign(model, 0, extract(model, 1, members=5), members=5)
    assert_close(*model(x)[:2])
    assert snapshot(target) == before


@pytest.mark.parametrize("widths", [(8, 8, 2), (8, 8, 8)])
def test_a_head_that_predicts_targets_is_the_members(widths):
    model = nn.ModuleDict({"trunk": BatchedLinear(8, 8, 5), "target_head": batched(*widths)})
    assert len(extract(model, 1, members=5).state_dict()) == len(model.state_dict())


def test_a_teams_order_holds_in_a_file_that_sorts_its_keys(tmp_path):
    policies = nn.ModuleDict({name: mlp(6, 8, 2) for name in ("scout", "medic", "tank")})
    model = Holder(
        lambda self, x: torch.stack([net(x) for net in self.policies.values()]), policies=policies
    )
    safetensors.torch.save_file(model.state_dict(), file := tmp_path / "model.safetensors")
    (found,) = summarize(model, input_size=(4, 6)).teams
    assert_close(extract(file, 0, team=found)["0.weight"], policies["scout"][0].weight)


def test_a_team_with_buffers_is_found_in_its_file(tmp_path):
    model = Holder(lambda self, x: self.net(x - self.mean), net=batched(6, 8, 2))
    model.register_buffer("mean", torch.randn(5, 1, 6))
    torch.save(model.state_dict(), file := tmp_path / "model.pt")
    (found,) = summarize(model, input_size=(7, 6)).teams
    assert_close(extract(file, 1, team=found)["mean"], model.mean[1])


def test_names_alone_make_no_team_of_a_chain():
    assert summarize(Holder(feature_extractors=three(nn.Linear, 6, 6))).teams == ()
    assert summarize(Holder(ensemble_layers=three(BatchedLinear, 6, 6, 5))).teams == ()
    assert "(presumed)" in str(summarize(Holder(fcs=three(nn.Linear, 6, 6), n_agents=3)))


def test_the_modes_of_a_spectral_convolution_are_no_members():
    def run(self, x):
        return torch.fft.irfft(torch.einsum("bix,iox->box", torch.fft.rfft(x)[..., :4], self.w), 16)

    model = Holder(run, w=nn.Parameter(torch.randn(3, 3, 4, dtype=torch.cfloat)))
    assert summarize(model, input_size=(2, 3, 16)).teams == ()


@pytest.mark.parametrize(
    "build, keys",
    [
        (
            lambda: Holder(actors=three(mlp, 6, 2), critics=three(mlp, 24, 1), n_agents=3),
            ["actors/agent_0", "critics/agent_0"],
        ),
        (
            lambda: Holder(a=team(6, 6), mu=team(), sd=team()),
            ["agent_networks/agent_0"],
        ),
    ],
)
def test_a_member_has_one_key_for_all_its_parts(build, keys):
    optimizer, logged = torch.optim.SGD((model := build()).parameters(), 0.1), {}
    with watch(model, optimizer, log=lambda values, *_, **__: logged.update(values)):
        optimizer.step()
    assert [key for key in logged if key.endswith("0/weight_norm")] == [
        f"{key}/weight_norm" for key in keys
    ]
