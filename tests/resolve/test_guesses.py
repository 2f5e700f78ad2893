"""A layer with real weights, beside stacked ones that fit it: a template or a working layer?"""

import functools
import types

import pytest
import torch
from nets import Holder, ensemble, mlp, normed
from oracles import codes, mlp_macs, mlp_params
from torch import nn
from torch.func import functional_call as run_with
from torch.func import stack_module_state
from zoo import ZOO

from vmapinfo import summarize

MEMBER = mlp_params(6, 8, 2)
X = torch.zeros(3, 6)
with_ties = functools.partial(run_with, tie_weights=True)
library = types.ModuleType("library")
library.apply = run_with
HIDDEN = {"swap": run_with}  # out of sight of anything but a run


def model_with(swap, build=lambda: mlp(6, 8, 2)):
    def run(m, x):
        return torch.vmap(lambda one: swap(m.base, one, (x,)))({**m.weights, **m.statistics})

    weights, statistics = stack_module_state([build() for _ in range(4)])
    return Holder(run, base=build(), weights=weights, statistics=statistics).eval()


def guesses(summary):
    return [(note.path, note.message) for note in summary.notes if note.code == "ambiguous-stack"]


@pytest.mark.parametrize(
    "swap",
    [
        run_with,
        lambda *args: run_with(*args),
        lambda *args: with_ties(*args),
        lambda *args: library.apply(*args),
    ],
)
def test_functional_call_is_seen_under_any_name(swap):
    summary = summarize(model_with(swap))
    ((path, message),) = guesses(summary)
    assert (summary.params, path) == (4 * MEMBER, "base")
    assert f"presumed to be only a template, so its own {MEMBER} weights" in message
    assert guesses(summarize(model_with(swap), X)) == []


def test_a_run_confirms_a_template_that_the_code_did_not_show():
    model = model_with(lambda *args: HIDDEN["swap"](*args))
    still, traced = summarize(model), summarize(model, X)
    assert still.params == 5 * MEMBER
    assert "rejected" in guesses(still)[0][1]
    assert (traced.params, traced["base.*.0"].copies) == (4 * MEMBER, 4)
    assert (traced.macs, guesses(traced)) == (3 * 4 * mlp_macs(6, 8, 2), [])


def test_a_confirmed_template_takes_its_stacked_buffers_too():
    summary = summarize(model_with(lambda *args: HIDDEN["swap"](*args), normed), X)
    assert (summary.params, summary.buffers) == (4 * 36, 4 * 9)


def test_of_two_layers_that_fit_the_run_picks_the_template():
    model = model_with(lambda *args: HIDDEN["swap"](*args))
    inner, model.head = model.run, mlp(6, 8, 2)
    model.run = lambda m, x: inner(m, x) + m.head(x)
    summary = summarize(model, X)
    assert (summary.params, summary["head"].copies, summary["base"].copies) == (5 * MEMBER, 1, 4)


def test_a_run_clears_a_working_layer():
    case = ZOO["working_layer_beside_look_alike_weights"](2)
    assert [path for path, _ in guesses(summarize(case.model))] == ["fc"]
    assert summarize(case.model, *case.inputs).notes == ()


@pytest.mark.parametrize(("swap", "params"), [(run_with, 4 * MEMBER), (None, 5 * MEMBER)])
def test_a_run_that_leaves_the_layer_out_settles_nothing(swap, params):
    model = model_with(swap)
    inner = model.run
    model.run = lambda m, x: inner(m, x) if x.dim() > 2 else x + m.weights["2.bias"].sum()
    summary = summarize(model, X)
    assert summary.params == params
    assert "did not settle" in guesses(summary)[0][1]


def test_nothing_is_guessed_about_a_known_class_or_a_meta_template():
    assert "ambiguous-stack" not in codes(summarize(ensemble()))
    assert "ambiguous-stack" not in codes(summarize(ZOO["functional_child_and_dict"](1).model))
    assert summarize(nn.Sequential(mlp(6, 8, 2))).notes == ()


def test_a_layer_with_a_norm_inside_raises_no_doubt():
    layer = nn.Linear(6, 2, bias=False)
    layer.norm = nn.RMSNorm(6)
    assert (summarize(layer).params, summarize(layer).notes) == (18, ())
