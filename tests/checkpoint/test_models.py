"""A whole pickled model reads as the live one does, without its code."""

import os
import pickle
import subprocess
import sys
import types
from collections import namedtuple
from copy import deepcopy
from functools import partial
from types import FunctionType

import numpy as np
import pytest
import torch
from nets import Holder, mlp, normed, team
from oracles import codes
from tensordict import TensorDict
from torch import nn
from zoo import ZOO

from vmapinfo import assign, diff, extract, summarize, summarize_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")
scripts = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="no TorchScript")

UNLIKE_LIVE = {
    # torch refuses to pickle these.
    "torchscript",
    "parametrized_and_pruned",
    # Only their code has the template, or tells what is one.
    "layer_in_a_closure",
    "functional_closure_and_parameter_list",
    "functional_real_template",
    "hypernetwork_with_a_meta_template",
    # Its layers print another name than their classes'.
    "dynamically_quantized",
}


class WithoutFunctions(pickle.Pickler):
    """Most of the zoo holds a local function, which pickle refuses."""

    def reducer_override(self, value):
        is_local = isinstance(value, FunctionType) and "<" in value.__qualname__
        is_wrapped = isinstance(value, FunctionType) and hasattr(value, "__wrapped__")
        return (int, ()) if is_local or is_wrapped else NotImplemented


def saved(content, folder, **options):
    module = types.SimpleNamespace(Pickler=WithoutFunctions, dump=pickle.dump, __name__="pickle")
    torch.save(content, folder / "a.pt", pickle_module=module, **options)
    return folder / "a.pt"


def layout(summary):
    def keys(layer):  # an estimator's code works them out
        return () if layer.type.endswith("Estimator") else (layer.in_keys, layer.out_keys)

    return [
        (layer.path, layer.type, layer.stack, layer.tags, layer.same_as, layer.weights, keys(layer))
        for layer in summary.layers()
    ]


def figures(summary):
    return summary.params, summary.trainable_params, summary.buffers


@pytest.mark.parametrize("name", sorted(ZOO.keys() - UNLIKE_LIVE))
def test_the_zoo_reads_as_it_does_live(name, tmp_path):
    model = ZOO[name](1).model
    live = summarize(model, stats=True)
    found = summarize_checkpoint(saved(model, tmp_path), stats=True)
    assert layout(found) == layout(live)
    assert found.teams == live.teams
    doubts = {"ensemble_module": "ambiguous-stack", "layers_in_plain_containers": "presumed-params"}
    assert set(codes(found)) == {"checkpoint", *codes(live), doubts.get(name, "checkpoint")}


@pytest.mark.parametrize(
    ("name", "params", "code"),
    [
        ("functional_real_template", 5 * 74, "ambiguous-stack"),
        ("hypernetwork_with_a_meta_template", 84 + 12, "presumed-params"),
        ("dynamically_quantized", 74, "quantized"),
    ],
)
def test_what_only_code_could_tell_is_noted(name, params, code, tmp_path):
    summary = summarize_checkpoint(saved(ZOO[name](1).model, tmp_path))
    assert (summary.params, code in codes(summary)) == (params, True)


def test_it_prints_as_the_live_model_does(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Conv2d(3, 4, 3).requires_grad_(False)), normed())
    summary = summarize_checkpoint(saved({"epoch": 3, "model": model}, tmp_path))
    assert summary.tree() == summarize(model).tree()
    assert "36 trainable" in str(summary)
    assert str(diff(model, tmp_path / "a.pt", stats=True)).startswith("No differences.")


@pytest.mark.parametrize("name", ["tdmpc2_world_model", "loss_sac_of_teams", "team_with_buffers"])
def test_it_differs_from_its_state_dict_as_the_live_model_does(name, tmp_path):
    model = ZOO[name](1).model
    model.register_buffer("table", torch.ones(3), persistent=False)
    torch.save(model.state_dict(), state := tmp_path / "state.pt")
    assert diff(saved(model, tmp_path), state).changes == diff(model, state).changes


@pytest.mark.parametrize("protocol", [2, 5])
def test_sizes_from_numpy_and_missing_options(tmp_path, protocol):
    model = nn.Sequential(nn.Linear(np.prod((2, 3)), 8), nn.Linear(8, 2))
    del model[1].in_features
    summary = summarize_checkpoint(saved(model, tmp_path, pickle_protocol=protocol))
    assert summary["0"].config == "in_features=6, out_features=8, bias=True"
    assert (summary["1"].type, summary.params) == ("Linear", 74)


def test_no_library_is_imported(tmp_path):
    file = saved(ZOO["loss_sac_of_teams"](1).model, tmp_path)
    code = (
        "import sys, vmapinfo; print(vmapinfo.summarize_checkpoint(sys.argv[1], stats=True));"
        "assert not {'torchrl', 'tensordict', 'nets'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, file], capture_output=True, check=True)
    assert b"2 critics" in done.stdout


def test_a_saved_attribute_or_hook_is_never_called(tmp_path):
    layer = nn.Linear(6, 2)
    layer.extra_repr = layer._get_name = partial(os.mkdir, str(tmp_path / "ran"))
    layer.register_forward_hook(layer.extra_repr)
    assert "Linear(6" in str(summarize_checkpoint(saved(layer, tmp_path), stats=True))
    assert not (tmp_path / "ran").exists()


def test_classes_that_were_saved_by_value(tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")

    class Local(nn.Sequential):
        pass

    torch.save(Local(nn.Linear(6, 2)), tmp_path / "a.pt", pickle_module=cloudpickle)
    summary = summarize_checkpoint(tmp_path / "a.pt")
    assert (summary.root.type, summary.params) == ("Local", 14)


class Agent:
    def __init__(self, **parts):
        vars(self).update(parts)


@pytest.mark.parametrize(
    ("wrap", "params", "path"),
    [
        (lambda net: {"model": net, "loss": torch.ones(()), "criterion": nn.MSELoss()}, 74, "0"),
        (lambda net: {"model": net, "state_dict": net.state_dict()}, 74, "0"),
        (lambda net: {"actor": net, "critic": mlp(6, 1)}, 81, "critic.0"),
        (lambda net: {"a": {"actor": net, "critic": mlp(6, 1).state_dict()}}, 81, "a.critic.0"),
        (lambda net: {"model": net, "best": net}, 74, "model.0"),
        (lambda net: Agent(net=net, optimizer=torch.optim.Adam(net.parameters())), 74, "0"),
        (lambda net: Agent(net=net, log_alpha=nn.Parameter(torch.zeros(1))), 75, "net.0"),
        (lambda net: torch.fx.symbolic_trace(net), 74, "0"),
    ],
)
def test_models_are_found_among_other_things(tmp_path, wrap, params, path):
    summary = summarize_checkpoint(saved(wrap(mlp(6, 8, 2)), tmp_path))
    assert (summary.params, "uncounted-weights" in codes(summary)) == (params, False)
    assert summary[path].weights
    assert len({layer.path for layer in summary.layers()}) == len(summary.layers())


def test_weights_in_an_unknown_object_make_a_lower_bound(tmp_path):
    net = mlp(6, 8, 2)
    net.helper = Agent(model=net, first=net[0].weight)
    assert "≥" not in str(summarize_checkpoint(saved(net, tmp_path)))
    net.helper.shadow = mlp(6, 8, 2)
    assert "≥ 74" in str(summarize_checkpoint(saved(net, tmp_path)))


def test_members_come_out_of_a_whole_model(tmp_path):
    net, other, x = team(), team(agents=5), torch.randn(4, 1, 6)
    assign(other, 4, extract(saved(net, tmp_path), 1, agents=3))
    torch.testing.assert_close(other(x.expand(4, 5, 6))[:, 4], net(x.expand(4, 3, 6))[:, 1])
    listed = [mlp(6, 8, 2) for _ in range(3)]
    member = extract(saved(listed, tmp_path), 2, agents=3)
    torch.testing.assert_close(member, listed[2].state_dict())


@scripts
@pytest.mark.parametrize("traced", [False, True])
def test_torchscript(tmp_path, traced):
    net = nn.Sequential(normed(), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)).eval()
    net[2].bias = net[0][0].bias
    script = torch.jit.trace(net, torch.randn(2, 6)) if traced else torch.jit.script(net)
    script.save(str(tmp_path / "a.pt"))
    summary = summarize_checkpoint(tmp_path / "a.pt", stats=True)
    assert figures(summary) == (36 + 20 + 16, 36 + 16, 9)
    assert layout(summary) == layout(summarize(net, stats=True))
    assert ("weight [4, 6]" if traced else "in_features=6") in summary["0.0"].config


@scripts
def test_frozen_and_quantized_scripts(tmp_path):
    net = mlp(6, 8, 2).eval()
    quantized = torch.ao.quantization.quantize_dynamic(net, {nn.Linear})
    for script, code in (
        (torch.jit.freeze(torch.jit.script(net)), "presumed-params"),
        (torch.jit.script(quantized), "quantized"),
    ):
        script.save(str(tmp_path / "a.pt"))
        summary = summarize_checkpoint(tmp_path / "a.pt")
        assert (figures(summary), set(codes(summary))) == ((74, 0, 0), {"checkpoint", code})


@scripts
def test_a_packed_convolution(tmp_path):
    net = nn.Sequential(torch.ao.nn.quantized.Conv2d(3, 4, 3))
    torch.jit.script(net).save(str(tmp_path / "script.pt"))
    for file in (tmp_path / "script.pt", saved(net, tmp_path)):
        summary = summarize_checkpoint(file)
        assert (summary.params, set(codes(summary))) == (112, {"checkpoint", "quantized"})


class Around(nn.Linear):
    def forward(self, x):
        return self.after(super().forward(x))


@scripts
@pytest.mark.filterwarnings("ignore:torch.tensor results")
def test_the_constants_of_a_script_are_counted_or_named(tmp_path):
    def figures_of(script):
        script.save(str(tmp_path / "a.pt"))
        summary = summarize_checkpoint(tmp_path / "a.pt")
        return summary.params, set(codes(summary)) - {"checkpoint"}

    net, outer, x = mlp(6, 8, 2).eval().requires_grad_(False), Around(6, 6), torch.ones(2, 6)
    assert figures_of(torch.jit.trace(lambda x: net(x) * 0.5, x)) == (74, {"presumed-params"})
    frozen = torch.jit.freeze(torch.jit.script(net), preserved_attrs=["training"])
    assert figures_of(frozen) == (74, {"presumed-params"})
    outer.after = lambda x: x @ net[0].weight.T
    assert figures_of(torch.jit.trace(outer, x)) == (42, {"uncounted-weights"})
    outer.after = lambda x: x[:, torch.tensor([0, 2])] * 0.5 + 1
    assert figures_of(torch.jit.trace(outer, x, check_trace=False)) == (42, set())


@pytest.mark.parametrize(("make", "each"), [(partial(mlp, 6, 8, 2), 74), (team, 222)])
@pytest.mark.parametrize(
    ("models", "states", "copies", "code"),
    [
        ("model", "state_dict", 1, "left-out"),
        ("q1 q2", "q2_state_dict q1_state_dict", 2, "left-out"),
        ("q1 q2", "state_dict", 2, "left-out"),
        ("q1", "q2", 2, "presumed-params"),
        ("", "model best_model", 2, "presumed-params"),
        ("q1 q2", "", 2, None),
        ("", "q1 q2", 2, None),
    ],
)
def test_a_model_beside_a_copy_of_its_state(tmp_path, make, each, models, states, copies, code):
    content = {key: make() for key in models.split()}
    content |= {key: deepcopy(make().state_dict()) for key in states.split()}
    summary = summarize_checkpoint(saved(content, tmp_path))
    assert summary.params == copies * each
    assert {"left-out", "presumed-params"} & set(codes(summary)) == {code} - {None}


@pytest.mark.parametrize("name", ["tdmpc2_world_model", "functional_list_item_and_mangled_names"])
def test_stacks_count_once_beside_a_copy_of_their_state(tmp_path, name):
    model = ZOO[name](1).model
    file = saved({"model": model, "state_dict": deepcopy(model.state_dict())}, tmp_path)
    assert summarize_checkpoint(file).params == summarize(model).params


@pytest.mark.parametrize("copy", [deepcopy, lambda state: state])
@pytest.mark.parametrize("trains", [True, False])
def test_a_state_dict_does_not_replace_a_stack_that_it_lacks(tmp_path, copy, trains):
    model = Holder(base=mlp(6, 8, 2).to("meta"))
    model.stack = TensorDict.from_modules(*(mlp(6, 8, 2) for _ in range(4))).data
    model.stack.requires_grad_(trains)
    file = saved({"model": model, "state_dict": copy(model.state_dict())}, tmp_path)
    summary = summarize_checkpoint(file)
    assert summary.params >= 4 * 74
    assert "state_dict may be the state dict of model" in str(summary.notes)


@pytest.mark.parametrize("keep", [lambda y: y, lambda y: [y], lambda y: {"last": y}])
def test_a_kept_activation_is_only_presumed_to_be_params(tmp_path, keep):
    net = nn.Linear(6, 2)
    net.attn = keep(net(torch.ones(200, 6)))
    notes = summarize_checkpoint(saved(net, tmp_path)).notes
    (message,) = (note.message for note in notes if note.code == "presumed-params")
    assert message.startswith("400 unregistered values")
    assert "nn.Parameter" not in str(notes)


Nets = namedtuple("Nets", "actor critic")


@pytest.mark.parametrize("form", [lambda net: net, nn.Module.state_dict])
def test_a_named_tuple_reads_as_a_plain_one(tmp_path, form):
    nets = Nets(form(mlp(6, 8, 2)), form(mlp(6, 1)))
    named = summarize_checkpoint(saved(nets, tmp_path))
    assert named.params == 81
    assert layout(named) == layout(summarize_checkpoint(saved(tuple(nets), tmp_path)))
