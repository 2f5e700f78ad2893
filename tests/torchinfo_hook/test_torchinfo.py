"""Stock torchinfo is the oracle: on plain models, and on hand-written twins."""

import inspect
from enum import Enum
from functools import partial

import pytest
import torch
import torchinfo
from hypothesis import given
from hypothesis import strategies as st
from nets import CustomTeam, Holder, ensemble, mlp, observations, team, team_specs
from oracles import snapshot
from torch import nn
from torch.nn.utils import prune
from torchinfo import summary as stock
from torchrl.modules import MultiAgentConvNet
from zoo import ZOO

from vmapinfo import VmapinfoError
from vmapinfo.torchinfo import install, summary

COLUMNS = [column.value for column in torchinfo.ColumnSettings]
settings = st.fixed_dictionaries(
    {
        "col_names": st.lists(st.sampled_from(COLUMNS), min_size=1, unique=True),
        "row_settings": st.lists(
            st.sampled_from([row.value for row in torchinfo.RowSettings]), unique=True
        ),
        "depth": st.integers(0, 4),
        "verbose": st.integers(0, 2),
        "mode": st.sampled_from([None, "train", "eval"]),
    }
)
PLAIN = [
    "tied_weights",
    "reused_block",
    "layers_in_plain_containers",
    "parametrized_and_pruned",
    "grouped_and_transposed_convolutions",
    "attention_module",
    "bidirectional_lstm",
    "writes_to_weights_and_inputs",
    "data_parallel",
    "matmul_and_einsum",
]


def test_it_takes_the_same_arguments():
    ours, theirs = (inspect.signature(f).parameters.values() for f in (summary, stock))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@given(st.sampled_from(PLAIN), settings)
def test_plain_models_read_exactly_as_in_stock(name, options):
    case = ZOO[name](3)
    before = snapshot(case.model, case.inputs)
    ours = summary(case.model, input_data=case.inputs, **options), summary(case.model, verbose=0)
    assert snapshot(case.model, case.inputs) == before
    assert type(ours[0]) is torchinfo.ModelStatistics
    assert str(ours[1]) == str(stock(case.model, verbose=0))
    assert str(ours[0]) == str(stock(case.model, input_data=case.inputs, **options))


@given(team_specs, settings, st.booleans())
def test_stacked_models_read_as_their_twins(spec, options, lazy):
    size = spec.input().shape
    assert str(summary(spec.build(lazy and spec.td_params), size, **options)) == str(
        stock(spec.twin(), size, **options)
    )
    assert str(summary(spec.build(), verbose=0)) == str(stock(spec.twin(), verbose=0))


def test_mult_adds_of_an_ensemble_include_biases():
    assert summary(ensemble(), input_data=observations(5), verbose=0).total_mult_adds == 4 * 5 * 74
    case = ZOO["functional_child_and_dict"](5)
    assert summary(case.model, input_data=case.inputs, verbose=0).total_mult_adds == 4 * 5 * 74


@pytest.mark.parametrize(
    "model", [team(), team(None, agents=2), nn.Sequential(nn.LazyLinear(3), nn.Linear(4, 1))]
)
def test_a_failing_forward_leaves_the_model_alone(model):
    before = snapshot(model)
    with pytest.raises(RuntimeError, match="Failed to run torchinfo"):
        summary(model, (2, 3, 7), verbose=0)
    assert snapshot(model) == before


@pytest.mark.parametrize("share", [False, True])
def test_a_shared_net_counts_for_each_agent_in_a_table_from_a_trace(share):
    mlps = team(share=share)
    convs = MultiAgentConvNet(3, False, share, in_features=1, num_cells=[2], kernel_sizes=3)
    by_hand = ZOO["functional_child_and_dict"](5)  # cannot run un-stacked

    def forward(m, x, images):
        return m.by_hand(*by_hand.inputs), m.mlps(x), m.convs(images)

    model = Holder(forward, by_hand=by_hand.model, mlps=mlps, convs=convs)
    inputs = [torch.zeros(2, 3, 6), torch.zeros(2, 3, 1, 3, 3)]
    right = 4 * 5 * 74 + 2 * 3 * 74 + 2 * 3 * 20
    assert summary(model, input_data=inputs, verbose=0).total_mult_adds == right


def test_keyword_inputs_reach_the_forward():
    model = Holder(lambda m, x, scale: m.net(x) * scale, net=team())
    assert summary(model, (2, 3, 6), scale=2, verbose=0).total_mult_adds == 2 * 3 * 74


def test_install_nests_and_serves_a_name_imported_earlier():
    own = dict(vars(torchinfo.torchinfo))
    outer = install()
    with install():
        assert stock(ensemble(), input_data=observations(2), verbose=0).total_params == 4 * 74
        assert summary(team(), verbose=0).total_params == 222
    assert stock(team(), (2, 3, 6), verbose=0).total_params == 222
    outer.remove()
    outer.remove()
    assert all(vars(torchinfo.torchinfo)[name] is value for name, value in own.items())


@pytest.mark.parametrize("name", ["forward_pass", "apply_hooks"])
def test_unknown_internals_get_a_clear_error(monkeypatch, name):
    monkeypatch.setattr(torchinfo.torchinfo, name, lambda other: None)
    for call in (install, lambda: summary(mlp(2, 2))):
        with pytest.raises(VmapinfoError, match=name):
            call()


class Recorder:
    def __init__(self):
        self.seen = []

    def hook(self, _module, _inputs, output):
        self.seen.append(output.shape)

    __call__ = hook


def test_hooks_act_on_their_own_variables():
    net, count, by_method, by_call, kept = mlp(6, 2), 0, Recorder(), Recorder(), []

    def before(*_):
        nonlocal count
        count += 1
        net.touched = True

    net[0].register_forward_pre_hook(before)
    for hook in (by_method.hook, by_call, partial(lambda into, *_: into.append(1), kept)):
        net[0].register_forward_hook(hook)
    prune.identity(net[0], "weight")
    state = snapshot(net)
    summary(net, (3, 6), verbose=0)
    assert (count, by_method.seen, by_call.seen, kept) == (1, [(3, 2)], [(3, 2)], [1])
    assert snapshot(net) == state


def test_a_hook_on_a_stacked_model_fires_once():
    net, recorder = team(), Recorder()
    net.register_forward_hook(recorder.hook)
    summary(net, (2, 3, 6), verbose=0)
    assert recorder.seen == [(2, 3, 2)]


@pytest.mark.parametrize("device", ["meta", "cpu"])
@pytest.mark.parametrize("build", [team, lambda: team(share=True), lambda: mlp(6, 2)])
def test_another_device_gives_the_same_table(build, device):
    net = build()
    before, expected = snapshot(net), str(summary(net, (2, 3, 6), verbose=0))
    assert str(summary(net, (2, 3, 6), device=device, verbose=0)) == expected
    assert snapshot(net) == before


def test_a_release_whose_mode_defaults_to_same(monkeypatch):
    """The installed torchinfo's summary(), with the mode handling of its development branch."""
    module = torchinfo.torchinfo
    source = inspect.getsource(module.summary).replace("mode: str | None = None", 'mode = "same"')
    scope = {
        **vars(module),
        "Mode": Enum("Mode", {m.upper(): m for m in ("train", "eval", "same")}),
    }
    exec("from __future__ import annotations\n" + source.replace("mode is None", "False"), scope)
    monkeypatch.setattr(module, "summary", scope["summary"])
    monkeypatch.setattr(module, "Mode", scope["Mode"])
    model = Holder(lambda m, x: m.net(x)[: 1 + m.training], net=team())
    for training in (True, False):
        root = summary(model.train(training), (2, 3, 6), verbose=0).summary_list[0]
        assert root.output_size == [1 + training, 3, 2]


def test_a_bug_of_ours_is_not_blamed_on_the_loop(monkeypatch):
    monkeypatch.setattr("vmapinfo.torchinfo._replacements.tensordict_keys", None)
    monkeypatch.setattr("vmapinfo.torchinfo._replacements.Playback", pytest.fail)
    with pytest.raises(TypeError, match="not callable"):
        summary(team(), (2, 3, 6), verbose=0)


def test_a_loop_that_fails_is_not_hidden():
    layers = (nn.Flatten(1), nn.Linear(18, 6), nn.Unflatten(1, (3, 2)))  # it mixes the agents
    net = CustomTeam(lambda: nn.Sequential(*layers), share=True)
    with pytest.warns(UserWarning, match="not member by member"):
        found = summary(net, (2, 3, 6), verbose=0)
    assert (found.total_params, found.total_mult_adds) == (114, 2 * 114)
