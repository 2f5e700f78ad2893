"""Members that own whole weights and modules, models that only look like teams, and names."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from nets import BatchedLinear, Holder, mlp, team
from oracles import codes, mlp_params, snapshot
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

from vmapinfo import (
    Summary,
    assign,
    compare_members,
    diff,
    extract,
    summarize,
    summarize_checkpoint,
    watch,
)
from vmapinfo._trace.axes import AxisFollower
from vmapinfo.testing import assert_params

NAMES = ["target", "expert", "agent", "critic", "net"]
COLOURS = ["red", "green", "blue"]


def weight(*shape):
    return nn.Parameter(torch.randn(*shape))


def three(*widths):
    return nn.ModuleList(mlp(*widths) for _ in range(3))


def figures(summary):
    return [(t.size, t.params_each, t.is_presumed, *t.doubts) for t in summary.teams]


def each(run):
    return lambda m, x: torch.stack([run(m, x, at) for at in range(3)])


def for_all(x):
    return x[:, None].expand(-1, 3, -1)


def filled(m, x):
    inputs = torch.empty(len(x), 3, 6)
    for at, name in enumerate(COLOURS):
        inputs[:, at] = getattr(m, name)(x)
    return m.net(inputs).transpose(0, 1)


def batch_ensemble(m, x):
    rows = x.repeat(3, 1) * m.r.repeat_interleave(len(x), 0)
    return (m.shared(rows) * m.s.repeat_interleave(len(x), 0)).view(3, len(x), 2)


def behind(encoder):
    return nn.ModuleList(nn.Sequential(encoder, nn.Linear(8, 2)) for _ in range(3))


def colours(*widths):
    return {name: mlp(*widths) for name in COLOURS}


WHOLE = {
    "a row beside each module": (
        lambda: Holder(
            each(lambda m, x, i: m.nets[i](x) * m.s[i]), nets=three(6, 2), s=weight(3, 2)
        ),
        16,
    ),
    "a number in an attribute for each": (
        lambda: Holder(
            each(lambda m, x, i: m.nets[i](x) * getattr(m, f"t{i}")),
            nets=three(6, 2),
            **{f"t{i}": nn.Parameter(torch.randn(())) for i in range(3)},
        ),
        15,
    ),
    "heads in the reverse order": (
        lambda: Holder(each(lambda m, x, i: m.b[2 - i](m.a[i](x))), a=three(6, 4), b=three(4, 2)),
        28 + 10,
    ),
    "heads in a Sequential": (
        lambda: Holder(
            each(lambda m, x, i: m.b[i](m.net(for_all(x))[:, i])),
            net=team(),
            b=nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))),
        ),
        74 + 6,
    ),
    "encoders before a stack": (
        lambda: Holder(
            lambda m, x: m.net(torch.stack([getattr(m, n)(x) for n in COLOURS], 1)).transpose(0, 1),
            net=team(),
            **colours(6, 6),
        ),
        74 + 42,
    ),
    "encoders that fill a tensor": (lambda: Holder(filled, net=team(), **colours(6, 6)), 74 + 42),
    "one wide layer beside a list": (
        lambda: Holder(
            each(lambda m, x, i: m.nets[i](x) + m.wide(x).view(-1, 3, 2)[:, i]),
            nets=three(6, 2),
            wide=nn.Linear(6, 6),
        ),
        14 + 14,
    ),
    "one wide layer before a stack": (
        lambda: Holder(
            lambda m, x: m.net(m.wide(x).view(-1, 3, 6)).transpose(0, 1),
            net=team(),
            wide=nn.Linear(6, 18),
        ),
        74 + 42,
    ),
    "a row beside each numbered module": (
        lambda: Holder(
            each(lambda m, x, i: getattr(m, f"q{i}")(x) * m.s[i]),
            s=weight(3, 2),
            **{f"q{i}": mlp(6, 2) for i in range(3)},
        ),
        16,
    ),
    "a row that is looked up for each": (
        lambda: Holder(
            each(lambda m, x, i: m.nets[i](x + m.ids(torch.tensor(i)))),
            nets=three(6, 2),
            ids=nn.Embedding(3, 6),
        ),
        14 + 6,
    ),
    "a list whose weights the forward stacks": (
        lambda: Holder(
            lambda m, x: x @ torch.stack([net.weight.T for net in m.nets]),
            nets=nn.ModuleList(nn.Linear(6, 2, bias=False) for _ in range(3)),
        ),
        12,
    ),
    "one encoder that was given to each": (
        lambda: Holder(each(lambda m, x, i: m.nets[i](x)), nets=behind(nn.Linear(6, 8))),
        18,
    ),
    "attention in each": (
        lambda: Holder(
            each(lambda m, x, i: m.nets[i](x, x + 1, x + 2)[0]),
            nets=nn.ModuleList(nn.MultiheadAttention(6, 2) for _ in range(3)),
        ),
        4 * 42,
    ),
    "BatchEnsemble in the batch's dimension": (
        lambda: Holder(batch_ensemble, r=weight(3, 6), s=weight(3, 2), shared=nn.Linear(6, 2)),
        8,
    ),
}


PRESUMED_SHARED = {"one wide layer beside a list", "one encoder that was given to each"}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("build", "params"), WHOLE.values(), ids=WHOLE)
def test_a_whole_member_is_written_or_nothing(build, params, name):
    model, x = Holder(lambda m, x: getattr(m, name)(x), **{name: build()}), torch.randn(5, 6)
    summary, before = summarize(model, x), model(x)
    assert figures(summary) == [(3, params, False)]
    for options in ({}, {"members": 3}, {"team": summary.teams[0]}):
        twin = copy.deepcopy(model)
        with warnings.catch_warnings(record=True) as doubts:
            warnings.simplefilter("always")
            member = extract(twin, 0, **options)
        if doubts:
            assert "team" not in options
            with pytest.raises(ValueError, match="Nothing was written"):
                assign(twin, 1, member, **options)
        else:
            assign(twin, 1, member, **options)
        assert_close(twin(x), before if doubts else before[[0, 0, 2]])


@pytest.mark.parametrize("name", sorted(WHOLE.keys() - PRESUMED_SHARED))
def test_without_a_run_the_rest_of_a_member_is_in_doubt(name):
    model = WHOLE[name][0]()
    model.n_agents = 3
    for found in summarize(model).teams:
        assert found.doubts or found.params == sum(p.numel() for p in model.parameters())


def test_only_a_lone_layer_of_torchs_own_is_presumed_shared():
    assert figures(summarize(Holder(trunk=mlp(6, 6, 6, 6), net=team()))) == [(3, 74, False)]
    grouped = Holder(trunk=nn.Conv1d(6, 6, 1, groups=3, bias=False), net=team(), gain=weight(2))
    assert figures(summarize(grouped)) == [(3, 74, False, "gain", "trunk.weight")]


def test_what_some_members_share_is_in_doubt_after_a_run():
    def run(m, x, at):
        return m.nets[at](m.pair(x) if at else x)

    summary = summarize(
        Holder(each(run), nets=three(6, 2), pair=nn.Linear(6, 6)), input_size=(5, 6)
    )
    assert figures(summary) == [(3, 14, False, "pair.weight", "pair.bias")]


def test_a_layer_that_is_presumed_shared_is_tried_before_a_write():
    model, x = WHOLE["one wide layer beside a list"][0](), torch.randn(5, 6)
    model.n_agents, before = 3, model(x)
    assign(model, 1, extract(model, 0))
    assert_close(model(x), before[[0, 0, 2]])


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: [Normal(torch.stack([net(x) for net in m.nets], 1), m.s.exp())],
        lambda m, x: [Normal(net(x), s.exp()) for net, s in zip(m.nets, m.s, strict=True)],
        lambda m, x: (list(m.s.exp()), [net(x) for net in m.nets]),
    ],
)
def test_a_scale_that_is_returned_with_its_mean_is_the_members_own(run):
    model = Holder(run, nets=three(6, 2), s=weight(3, 2))
    assert figures(summarize(model, input_size=(5, 6))) == [(3, 16, False)]
    before = model.s.detach().clone()
    assign(model, 1, extract(model, 0))
    assert_close(model.s.detach(), before[[0, 0, 2]])


@pytest.mark.parametrize(
    ("rows", "pick"),
    [
        (3, lambda table: table.flip(0)),
        (3, lambda table: table.roll(1, 0)),
        (4, lambda table: F.embedding(torch.arange(3) + 1, table)),
        (3, lambda table: torch.eye(3) @ table),
    ],
)
def test_rows_that_are_picked_in_another_way_stay_in_doubt(rows, pick):
    model = Holder(lambda m, x: m.net(for_all(x) + pick(m.t)), net=team(), t=weight(rows, 6))
    assert figures(summarize(model, input_size=(5, 6))) == [(3, 74, False, "t")]
    with pytest.raises(ValueError, match="Nothing was written"):
        assign(model, 1, extract(model, 0, path="net"))


def test_twins_that_are_returned_own_their_pieces_of_other_weights():
    def twins(m, x):
        first, second = m.wide(x).chunk(2, -1)
        return m.q1(first) * m.rows[0] * m.gain, m.q2(second) * m.rows[1] * m.gain

    model = Holder(twins, q1=mlp(6, 8, 3), q2=mlp(6, 8, 3), wide=nn.Linear(6, 12))
    model.rows, model.gain, x = weight(2, 3), weight(3), torch.randn(5, 6)
    assert figures(summarize(model, x)) == [(2, mlp_params(6, 8, 3) + 42 + 3, False)]
    assign(model, 1, extract(model, 0))
    assert_close(*model(x))


def test_a_layer_that_mixes_all_results_is_nobodys():
    model = Holder(lambda m, x: m.mix(torch.cat([net(x) for net in m.agents], -1)))
    model.agents, model.mix, model.n_agents = three(6, 4, 2), nn.Linear(6, 1), 3
    assert figures(summarize(model, input_size=(5, 6))) == [(3, 38, False)]


def batched(reorder):
    def run(m, x):
        return m.b(reorder(m.a(x.expand(3, -1, -1))))

    return Holder(run, a=BatchedLinear(6, 8, 3), b=BatchedLinear(8, 2, 3))


UNPLACED = {
    "rows from the second on": (
        lambda: Holder(
            each(lambda m, x, i: m.nets[i](x) * m.s[i + 1]), nets=three(6, 2), s=weight(4, 2)
        ),
        "s",
    ),
    "uneven pieces of a layer": (
        lambda: Holder(
            each(lambda m, x, i: m.nets[i](m.wide(x)[:, 2 + 6 * i : 8 + 6 * i])),
            nets=three(6, 2),
            wide=nn.Linear(6, 20),
        ),
        "wide.weight",
    ),
    "a returned vector that fits two dimensions": (
        lambda: Holder(
            lambda m, x: (torch.stack([net(x) for net in m.nets]), m.s.exp()),
            nets=three(6, 3),
            s=weight(3),
        ),
        "s",
    ),
    "results that are flipped": (lambda: batched(lambda h: h.flip(0)), "a.weight"),
    "results that are permuted": (lambda: batched(lambda h: h[[2, 0, 1]]), "a.weight"),
}


@pytest.mark.parametrize(("build", "path"), UNPLACED.values(), ids=UNPLACED)
def test_what_a_run_cannot_place_is_not_written(build, path):
    (found,) = summarize(model := build(), input_size=(5, 6)).teams
    assert path in found.doubts
    with pytest.warns(UserWarning, match="only presumed"):
        member = extract(model, 0, team=found)
    with pytest.raises(ValueError, match="Nothing was written"):
        assign(model, 1, member, team=found)


def test_a_message_from_a_neighbour_leaves_the_members_as_they_are():
    model = batched(lambda h: h + h.roll(1, 0))
    assert figures(summarize(model, input_size=(5, 6))) == [(3, 56 + 18, False)]


def test_the_gates_of_a_shared_cell_are_no_pieces_for_three_members():
    model = Holder(each(lambda m, x, i: m.nets[i](m.cell(x))), nets=three(4, 2))
    model.cell = nn.GRUCell(6, 4)
    assert figures(summarize(model, input_size=(5, 6))) == [(3, 10, False)]


@pytest.mark.parametrize(
    "beside",
    [lambda: {"ids": nn.Embedding(3, 6)}, lambda: colours(6, 6), lambda: {"wide": mlp(6, 18)}],
)
def test_a_file_warns_of_layers_that_may_have_a_part_for_each(beside, tmp_path):
    torch.save(Holder(net=team(), **beside()).state_dict(), file := tmp_path / "model.pt")
    with pytest.warns(UserWarning, match="only presumed"):
        extract(file, 1)


def test_the_parts_of_one_agent_in_a_file_are_no_agents(tmp_path):
    model = Holder(agent=Holder(mean=mlp(6, 2), std=mlp(6, 2)))
    torch.save(model.state_dict(), file := tmp_path / "model.pt")
    assert summarize_checkpoint(file).teams == ()


def test_lists_that_reuse_one_module_at_every_level():
    model = nn.Linear(2, 2)
    for _ in range(30):
        model = nn.ModuleList([model, model])
    summary = summarize(Holder(lambda m, x: x + 1, lists=model), input_size=(5, 2))
    assert (summary.params, summary.teams) == (6, ())


def test_each_part_of_a_long_team_is_compared_with_one_other(monkeypatch):
    asked = []
    monkeypatch.setattr("vmapinfo._members.find.joining._have_two_jobs", asked.append)
    model = nn.Sequential(*(BatchedLinear(6, 6, 3) for _ in range(40)))
    assert figures(summarize(model, input_size=(3, 5, 6))) == [(3, 40 * 42, False)]
    assert len(asked) == 39


def test_twin_critics_in_numbered_layers():
    """As TD3's authors wrote them."""

    def twins(m, x):
        return m.l2(m.l1(x).relu()), m.l4(m.l3(x).relu())

    layers = {f"l{at}": nn.Linear(*((6, 8) if at % 2 else (8, 1))) for at in range(1, 5)}
    model, x = Holder(twins, **layers), torch.randn(5, 6)
    assert figures(summarize(model, x)) == [(2, mlp_params(6, 8, 1), False)]
    assign(model, 1, extract(model, 0))
    assert_close(*model(x))


def test_a_member_of_one_attribute_is_that_module():
    model = Holder(lambda m, x: torch.minimum(m.q1(x), m.q2(x)), q1=mlp(6, 8, 1), q2=mlp(6, 8, 1))
    x = torch.randn(5, 6)
    assert figures(summarize(model, x)) == [(2, 65, True)]
    assert_close(extract(model, 1)(x), model.q2(x))


def test_parts_of_unequal_size(tmp_path):
    encoders = nn.ModuleList([mlp(6, 4), mlp(6, 3, 4), mlp(6, 5, 4)])
    model = Holder(each(lambda m, x, i: m.nets[i](m.encoders[i](x))), nets=three(4, 2))
    model.encoders, x = encoders, torch.randn(5, 6)
    sizes = tuple(10 + mlp_params(6, *hidden, 4) for hidden in ((), (3,), (5,)))
    summary = summarize(model, x, stats=True)
    (found,) = summary.teams
    assert (found.params_each, found.member_params, found.params) == (None, sizes, sum(sizes))
    assert f"3 members × {sizes[0]}…{sizes[2]}" in str(summary)
    assert Summary.from_json(summary.to_json()) == summary
    with pytest.raises(AssertionError, match="differ in size"):
        assert_params(summary, members=3, each=sizes[2])
    norms = [
        torch.cat([p.flatten() for part in own for p in part.parameters()]).norm().item()
        for own in zip(model.nets, encoders, strict=True)
    ]
    assert compare_members(model, x).teams[0].figures.weight_norm == pytest.approx(norms)
    assert summary.scalars()["member_1/weight_norm"] == pytest.approx(norms[1])
    assert logged_by(model, x, team=found)["member_0/weight_norm"] == pytest.approx(norms[0])
    torch.save(model.state_dict(), file := tmp_path / "model.pt")
    assert sum(map(torch.numel, extract(file, 2, team=found).values())) == sizes[2]
    before = snapshot(model)
    with pytest.raises(ValueError, match="Nothing was written"):
        assign(model, 1, extract(model, 2))
    assert snapshot(model) == before


def attention(m, x):
    h = x @ m.w
    return ((h @ m.a + (h @ m.a).mT).softmax(-1) @ h).mean(0)


def capsules(m, x):
    votes = torch.einsum("bci,ocdi->bocd", x.view(-1, 2, 3), m.w)
    agreement = (votes * votes.mean(2, keepdim=True)).sum(-1, keepdim=True)
    return (agreement.softmax(1) * votes).sum(2)


LOOK_ALIKES = {
    "graph attention": lambda: Holder(attention, w=weight(3, 6, 8), a=weight(3, 8, 1)),
    "capsules": lambda: Holder(capsules, w=weight(4, 2, 5, 3)),
    "maxout": lambda: Holder(lambda m, x: (x @ m.w).amax(0), w=weight(3, 6, 8)),
    "maxout in a list": lambda: Holder(
        lambda m, x: torch.stack([f(x) for f in m.fs]).amax(0), fs=three(6, 8)
    ),
    "queries": lambda: Holder(lambda m, x: m.f(x[:, None] + m.t), t=weight(3, 6), f=mlp(6, 8, 2)),
    "a Gaussian's heads": lambda: Holder(
        lambda m, x: (m.mu(x), m.log_std(x)), mu=mlp(6, 8, 2), log_std=mlp(6, 8, 2)
    ),
    "a VAE's heads": lambda: Holder(
        lambda m, x: (m.fc21(x), m.fc22(x)), fc21=nn.Linear(6, 2), fc22=nn.Linear(6, 2)
    ),
    "branches": lambda: Holder(
        lambda m, x: m.f(torch.cat([m.b1(x), m.b2(x)], 1)), b1=mlp(6, 4), b2=mlp(6, 4), f=mlp(8, 2)
    ),
    "a ResNeXt block": lambda: Holder(
        lambda m, x: m.f(x[..., None]),
        f=nn.Sequential(*(nn.Conv1d(6, 6, 1, groups=groups) for groups in (1, 3, 3, 1))),
    ),
    "a depthwise filter": lambda: Holder(
        lambda m, x: m.f(F.pad(x[..., None], (1, 1))), f=nn.Conv1d(6, 6, 3, groups=6)
    ),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("build", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_look_alike_is_never_shown_as_a_team_for_a_fact(build, name):
    model = Holder(lambda m, x: getattr(m, name)(x), **{name: build()})
    summary = summarize(model, input_size=(5, 6))
    assert all(found.is_presumed for found in summary.teams)
    assert ("(presumed)" in str(summary)) is bool(summary.teams)


def test_a_name_alone_makes_a_presumed_team_and_a_run_settles_it():
    model = Holder(each(lambda m, x, i: m.critics[i](x)), critics=three(6, 2))
    assert "3 critics × 14 (presumed)" in str(summarize(model))
    assert "3 critics (presumed)" in str(compare_members(model))
    assert "presumed" not in str(summarize(model, input_size=(5, 6)))
    chain = Holder(lambda m, x: nn.Sequential(*m.agents)(x), agents=three(6, 6))
    assert summarize(chain, input_size=(5, 6)).teams == ()


@pytest.mark.parametrize("kind", [dict, nn.ModuleDict])
def test_agents_keep_their_names(kind):
    agents, x = kind(colours(6, 8, 2)), torch.randn(5, 6)
    summary = summarize(agents, x)
    assert (summary.macs, summary.teams[0].stacks[0].names) == (3 * 5 * 64, tuple(COLOURS))
    members = compare_members(agents, x)
    assert "green/spread" in members.scalars() and "\ngreen " in str(members)
    assign(agents, "blue", extract(agents, "green"))
    assert_close(agents["blue"](x), agents["green"](x))
    with pytest.raises(ValueError, match="'red', 'green', 'blue'"):
        extract(agents, "pink")


def test_a_module_list_runs_each_module_on_its_own_input():
    nets, inputs = nn.ModuleList([mlp(6, 2), mlp(3, 2)]), {0: torch.ones(4, 6), 1: torch.ones(4, 3)}
    assert summarize(nets, inputs).macs == 4 * (12 + 6)
    assert_close(extract(nets, 1)(inputs[1]), nets[1](inputs[1]))


def test_two_dicts_are_paired_by_their_keys():
    heads = nn.ModuleDict({name: mlp(8, 2) for name in COLOURS[::-1]})
    model = Holder(encoders=nn.ModuleDict(colours(6, 8)), heads=heads, n_agents=3)
    assert_close(extract(model, "red")["heads"][0].weight, heads["red"][0].weight)


@pytest.mark.parametrize("build", [lambda: three(6, 2), lambda: BatchedLinear(6, 2, 3)])
def test_a_hand_made_target_is_no_team(build):
    def run(m, x):
        if isinstance(m.critics, nn.ModuleList):
            return [torch.stack([net(x) for net in nets]) for nets in (m.critics, m.target_critics)]
        return [nets(x.expand(3, -1, -1)) for nets in (m.critics, m.target_critics)]

    model = Holder(run, critics=build(), target_critics=build())
    summary = summarize(model, input_size=(5, 6))
    assert ([found.path for found in summary.teams], summary.params) == (["critics"], 84)
    assert summarize({"q": mlp(6, 2), "q_target": mlp(6, 2)}, input_size=(5, 6)).teams == ()


def logged_by(model, x, **options):
    optimizer, logged = torch.optim.SGD(model.parameters(), 0.0), {}
    with watch(model, optimizer, log=lambda scalars, _: logged.update(scalars), **options):
        model(x).sum().backward()
        optimizer.step()
    return logged


@pytest.mark.parametrize("before", [[], [nn.LayerNorm(6)], [nn.Tanh(), nn.Linear(6, 6)]])
def test_every_call_has_the_same_keys_whatever_is_inserted(before):
    model, x = nn.Sequential(*before, team()), torch.randn(4, 3, 6)
    key = "agent_networks/agent_1/weight_norm"
    right = torch.cat([p[1].flatten() for p in model[-1].parameters()]).norm().item()
    for scalars in (
        logged_by(model, x),
        compare_members(model, x).scalars(),
        summarize(model, stats=True).scalars(),
    ):
        assert scalars[key] == pytest.approx(right)


def test_watch_has_the_whole_member():
    model = WHOLE["a row beside each module"][0]()
    model.n_agents = 3
    right = torch.cat([model.s[1], *(p.flatten() for p in model.nets[1].parameters())]).norm()
    assert logged_by(model, torch.randn(5, 6))["agent_1/weight_norm"] == pytest.approx(right.item())


def test_spread_leaves_out_the_sampling_noise():
    def sampling():
        return Holder(lambda m, x: m.mean(x) + torch.randn(len(x), 2), mean=nn.Linear(6, 2))

    nets, x = nn.ModuleList(sampling() for _ in range(3)), torch.randn(64, 3, 6)
    nn.init.zeros_(nets[1].mean.weight)
    model = Holder(each(lambda m, x, i: m.agents[i](x[:, i])), agents=nets)
    right = [net.mean(x[:, i]).var(0, False).mean().sqrt().item() for i, net in enumerate(nets)]
    assert compare_members(model, x).teams[0].spread == pytest.approx(right, abs=1e-5)


def test_diff_names_the_member_of_a_batched_weight():
    old, x = nn.Sequential(BatchedLinear(6, 2, 4)), torch.randn(4, 5, 6)
    new = copy.deepcopy(old)
    new[0].weight.data[2] += 1
    for sides in ((old, new), [summarize(model, x, stats=True) for model in (old, new)]):
        (change,) = diff(*sides, stats=True).changes
        assert change.details == (("values", "of weight in member 2"),)


def test_twin_critics_in_a_file_are_not_the_agents(tmp_path):
    widths = {"actors": 5, "critics_1": 9, "critics_2": 9}
    saved = {name: [mlp(n, 2).state_dict() for _ in range(2)] for name, n in widths.items()}
    torch.save(saved, file := tmp_path / "model.pt")
    found = extract(file, 1, agents=2)
    assert_close(
        [found[f"{n}.0.weight"] for n in saved], [s[1]["0.weight"] for s in saved.values()]
    )
    assert len(summarize_checkpoint(file, agents=2).teams) == 3


@pytest.mark.parametrize(
    "broken", ["vmapinfo._trace.axes.AxisFollower.operator", "vmapinfo._api.find_teams"]
)
def test_a_fault_in_the_finder_does_not_cost_the_summary(broken, monkeypatch):
    monkeypatch.setattr(broken, lambda *_: 1 / 0)
    summary = summarize(BatchedLinear(6, 2, 3), input_size=(3, 5, 6))
    assert (summary.params, summary.macs, codes(summary)) == (42, 180, ["teams-unknown"])
    assert "ZeroDivisionError" in str(summary)


def test_a_product_with_an_out_argument():
    model = Holder(lambda m, x: torch.dot(m.w[0, :, 0], x, out=x.new_empty(())), w=weight(5, 4, 2))
    summary = summarize(model.requires_grad_(False), torch.ones(4))
    assert (summary.macs, codes(summary)) == (4, [])


def test_a_plain_chain_is_run_once_and_its_axes_are_not_followed(monkeypatch):
    monkeypatch.setattr(AxisFollower, "operator", pytest.fail)
    model = Holder(lambda m, x: m.fc2(m.fc1(x)) + x, fc1=mlp(6, 6), fc2=mlp(6, 6))
    assert codes(summarize(model, input_size=(5, 6))) == []
