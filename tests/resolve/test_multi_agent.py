import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import CustomTeam, normed, team, team_specs
from oracles import codes, mlp_params, snapshot, torch_macs
from torchrl.modules import MultiAgentConvNet

from vmapinfo import summarize


@given(team_specs, st.booleans())
def test_a_net_reads_as_its_hand_built_twin(spec, lazy):
    twin, x = spec.twin(), spec.input()
    summary = summarize(spec.build(lazy and spec.td_params), x)
    assert summary.params == sum(p.numel() for p in twin.parameters())
    assert summary.macs == torch_macs(twin, x)
    assert summary.tree(counts=False) == repr(twin)
    for path, module in twin.named_modules():
        assert summary[path].type == type(module).__name__
        assert summary[path].params == sum(p.numel() for p in module.parameters())
    member = twin.agent_networks[0]
    if not spec.share:
        assert summary["agent_networks.0"].output_shapes == (member(spec.seen_by(0, x)).shape,)


def test_a_lazy_net_shows_its_layers_and_says_what_is_unknown():
    summary = summarize(MultiAgentConvNet(2, centralised=True, share_params=True))
    layers = summary["agent_networks.0"].children
    assert [layer.type for layer in layers] == [
        "LazyConv2d",
        "ELU",
        "Conv2d",
        "ELU",
        "Conv2d",
        "ELU",
        "SquashDims",
    ]
    assert [weight.shape for weight in layers[0].weights] == [None, None]
    assert codes(summary) == ["lazy"]
    text = str(summary)
    assert "ConvNet shared by 2 agents" in text
    assert next(line for line in text.splitlines() if "LazyConv2d" in line).endswith("?")
    assert f"≥ {2 * (32 * 32 * 25 + 32):,}" in text


def test_an_input_resolves_a_lazy_net_without_initializing_it():
    net = MultiAgentConvNet(64, False, False)
    before = snapshot(net)
    summary = summarize(net, input_size=(2, 64, 4, 84, 84))
    assert summary["agent_networks.*.0"].weights[0].shape == (32, 4, 5, 5)
    assert summary.notes == ()
    assert snapshot(net) == before
    assert net(torch.randn(1, 64, 3, 32, 32)).shape == (1, 64, 32)


def test_the_tree_does_not_grow_with_the_agents():
    small, large = summarize(team(agents=2)), summarize(team(agents=300))
    assert [layer.path for layer in large.layers()] == [layer.path for layer in small.layers()]
    assert large.params == 300 * mlp_params(6, 8, 2)


def test_paths_name_all_members_or_one():
    summary = summarize(team())
    everyone, one = summary["agent_networks.*.0"], summary["agent_networks.2.0"]
    assert (everyone.copies, everyone.params_each, everyone.params) == (3, 56, 168)
    assert (one.path, one.copies, one.params_each, one.params) == ("agent_networks.2.0", 1, 56, 56)
    assert [(w.name, w.shape, w.dtype, w.trainable) for w in one.weights] == [
        ("weight", (8, 6), "float32", True),
        ("bias", (8,), "float32", True),
    ]


@pytest.mark.parametrize(
    ("share", "path", "clue"),
    [
        (False, "agent_networks.3", "0 to 2"),
        (True, "agent_networks.1", "one member"),
        (False, "agent_network", "'agent_networks'"),
    ],
)
def test_an_unknown_path_names_the_nearest(share, path, clue):
    with pytest.raises(KeyError, match=clue):
        summarize(team(share=share))[path]


def test_buffers_and_frozen_weights_are_told_apart():
    net = CustomTeam(normed)
    net.params["0", "weight"].requires_grad_(False)
    summary = summarize(net)
    assert (summary.params, summary.trainable_params, summary.buffers) == (3 * 36, 3 * 12, 3 * 9)
    assert "12 of 36 trainable (33.3%)" in summary.tree()
