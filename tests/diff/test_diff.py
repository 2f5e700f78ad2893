import copy
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import Holder, mlp, team
from torch import nn

from vmapinfo import Summary, diff, summarize


def listed(difference):
    return [(change.kind, change.path) for change in difference.changes]


def test_equal_models():
    difference = diff(team(), summarize(team(), input_size=(2, 3, 6)))
    assert not difference
    assert str(difference).splitlines() == [
        "Values were not compared: that takes stats=True on both sides.",
        "No differences.",
        "Wiring was not compared: that takes summaries with inputs on both sides.",
    ]


@given(
    st.lists(st.sampled_from([nn.ReLU, nn.Tanh, lambda: nn.Linear(4, 4)]), min_size=1, max_size=9),
    st.integers(0, 8),
)
def test_one_inserted_layer_is_one_change(builders, position):
    longer = [build() for build in builders]
    shorter = longer[: position % len(longer)] + longer[position % len(longer) + 1 :]
    assert [kind for kind, _ in listed(diff(nn.Sequential(*shorter), nn.Sequential(*longer)))] == [
        "added"
    ]
    assert [kind for kind, _ in listed(diff(nn.Sequential(*longer), nn.Sequential(*shorter)))] == [
        "removed"
    ]


def tied(first=0):
    net = mlp(4, 4, 4, 4)
    net[4].weight = net[first].weight
    return net


@pytest.mark.parametrize(
    ("a", "b", "path", "aspects"),
    [
        (team(), team(activation_class=nn.ReLU), "agent_networks.*.1", {"type"}),
        (nn.Dropout(0.1), nn.Dropout(0.2), "", {"config"}),
        (team(), team(n_out=3), "agent_networks.*.2", {"config", "shape"}),
        (mlp(2, 2), mlp(2, 2).half(), "0", {"dtype"}),
        (team(), team(agents=4), "agent_networks", {"copies"}),
        (team(), team(share=True), "agent_networks", {"copies", "sharing"}),
        (mlp(4, 4, 4, 4), tied(), "4", {"sharing"}),
        (tied(0), tied(2), "4", {"sharing"}),
        (nn.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 4), "", {"config"}),
        (mlp(2, 2), mlp(2, 2).requires_grad_(False), "0", {"trainability"}),
    ],
)
def test_each_aspect(a, b, path, aspects):
    (change,) = diff(a, b).changes
    assert (change.kind, change.path, {aspect for aspect, _ in change.details}) == (
        "changed",
        path,
        aspects,
    )


def test_the_text_has_the_changes_and_the_totals():
    text = str(diff(Holder(a=mlp(2, 2)), Holder(b=nn.Linear(3, 3))))
    assert text.splitlines()[1:4] == [
        "- a: Sequential(), 6 params",
        "+ b: Linear(in_features=3, out_features=3, bias=True), 12 params",
        "params: 6 → 12 (+6)",
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "edit",
    [
        lambda w: w.copy_(w.flip(0)),
        lambda w: w.neg_(),
        lambda w: w[0, 0].copy_(torch.nextafter(w[0, 0], w[0, 0] + 1)),
    ],
)
def test_exactly_the_changed_members_are_listed(dtype, edit):
    net = team(agents=5).to(dtype)
    before = summarize(net, stats=True)
    assert not diff(before, summarize(copy.deepcopy(net), stats=True))
    edit(net.params["2", "weight"].data[3])
    assert listed(diff(before, summarize(net, stats=True))) == [("changed", "agent_networks.3.2")]
    assert "not compared" in str(diff(before, net))


def test_macs_that_are_a_lower_bound_say_so():
    model = Holder(lambda _, x: torch.linalg.solve(x, x) @ x)
    text = str(diff(summarize(model, torch.eye(2)), summarize(model, torch.eye(3))))
    assert text.splitlines()[-1] == "macs: ≥ 8 → ≥ 27"


def test_edits_at_both_ends_leave_the_middle_paired():
    middle = [nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 6)]
    difference = diff(nn.Sequential(nn.Flatten(), *middle), nn.Sequential(*middle, nn.Softmax(1)))
    assert listed(difference) == [("removed", "0"), ("added", "3")]


def test_behaviour_differs_only_where_both_sides_know_it():
    def behaving(behaviour):
        return Summary(replace(summarize(nn.Tanh()).root, behaviour=behaviour))

    narrow, wide = behaving(("low=[-1, -1]", "high=1")), behaving(("low=[-2, -1]", "high=1"))
    (change,) = diff(narrow, wide).changes
    assert change.details == (("config", "low=[-1, -1] → low=[-2, -1]"),)
    assert diff(narrow, behaving(()))
    assert not diff(narrow, behaving(None))
    assert not diff(behaving(None), wide)


def test_wrappers_are_one_change(tmp_path):
    net = team()
    inner = torch.compile(net, backend="eager")
    torch.save({f"module.{k}": v for k, v in inner.state_dict().items()}, tmp_path / "a.pt")
    for wrapped in (tmp_path / "a.pt", nn.DataParallel(inner)):
        (change,) = diff(net, wrapped, stats=True).changes
        assert str(change) == "~ (model): prefix none → module._orig_mod."
    other = copy.deepcopy(net)
    other.params["0", "bias"].data[1] += 1
    assert listed(diff(tmp_path / "a.pt", other, stats=True))[1:] == [
        ("changed", "agent_networks.1.0")
    ]
