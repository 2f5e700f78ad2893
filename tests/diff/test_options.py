import inspect
import json
from collections import OrderedDict
from dataclasses import replace
from functools import partial

import pytest
import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn
from torch.nn.utils import prune
from torchrl import modules, objectives
from torchrl.data import OneHot
from versions import skip_on_torch_2_7

from vmapinfo import Summary, diff, summarize
from vmapinfo.testing import assert_same_structure


def lines(a, b):
    return [str(change) for change in diff(a, b).changes]


def ppo(kind=objectives.ClipPPOLoss, gamma=0.995, **options):
    net = nn.Sequential(nn.Linear(6, 4), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=modules.TanhNormal,
        return_log_prob=True,
    )
    loss = kind(actor, modules.ValueOperator(nn.Linear(6, 1), ["observation"]), **options)
    loss.make_value_estimator(gamma=gamma)
    return loss


ENTROPY = next(
    name
    for name in ("entropy_coeff", "entropy_coef")
    if name in inspect.signature(objectives.ClipPPOLoss.__init__).parameters
)


@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        (partial(nn.RNN, 4, 4), "nonlinearity", "relu"),
        (partial(nn.Upsample, 4, mode="bilinear"), "align_corners", True),
        (partial(nn.AvgPool2d, 3), "count_include_pad", False),
        (partial(nn.MaxPool2d, 3), "return_indices", True),
        (partial(nn.MultiheadAttention, 8, 2), "add_zero_attn", True),
        (partial(nn.MultiheadAttention, 8, 2), "batch_first", True),
        (partial(nn.Conv2d, 2, 2, 3), "dilation", 2),
        (partial(nn.EmbeddingBag, 4, 2), "include_last_offset", True),
        (nn.CrossEntropyLoss, "label_smoothing", 0.1),
        (nn.MSELoss, "reduction", "sum"),
        (type("Mine", (nn.HuberLoss,), {}), "delta", 2.0),
        (ppo, "clip_epsilon", 0.3),
        (ppo, ENTROPY, 0.02),
        (ppo, "loss_critic_type", "l2"),
        (ppo, "gamma", 0.9),
        (partial(ppo, objectives.KLPENPPOLoss), "beta", 2.0),
    ],
)
def test_an_option_is_one_change_that_is_said_once(build, name, value):
    (change,) = diff(
        Summary.from_json(summarize(build()).to_json()), build(**{name: value})
    ).changes
    ((aspect, how),) = change.details
    assert aspect == "config"
    assert f"{name}=" in how
    assert not diff(build(**{name: value}), build(**{name: value}))


def test_options_at_their_default_are_not_stored():
    layers = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.CrossEntropyLoss(), nn.ReLU6())
    prune.identity(layers[0], "bias")
    assert {layer.behaviour for layer in summarize(layers).layers()} == {()}


@pytest.mark.parametrize("to", [torch.float64, torch.float16, torch.bfloat16, "meta"])
def test_a_dtype_or_a_device_changes_no_setting(to):
    if to == "meta":
        skip_on_torch_2_7("comes with a TorchRL whose value estimator drops its settings there")

    def moved(**options):
        return ppo(**options).to(to)

    assert_same_structure(ppo(), moved())
    assert_same_structure(ppo(clip_epsilon=0.12345), moved(clip_epsilon=0.12345))
    assert ("clip_epsilon=0.3" in str(diff(ppo(), moved(clip_epsilon=0.3)))) == (to != "meta")


def test_a_scheduled_value_is_no_setting():
    adapted, explorer = ppo(objectives.KLPENPPOLoss), modules.EGreedyModule(OneHot(2))
    adapted.beta.data *= 2
    explorer.step(100)
    assert not diff(ppo(objectives.KLPENPPOLoss), adapted)
    assert not diff(modules.EGreedyModule(OneHot(2)), explorer)


def test_the_way_a_net_was_built_is_no_option():
    lazy = modules.MLP(out_features=2, depth=1, num_cells=8)
    lazy(torch.zeros(1, 6))
    assert not diff(lazy, modules.MLP(6, 2, num_cells=[8]))


def test_an_older_file_lacks_options():
    document = json.loads(summarize(nn.HuberLoss()).to_json())
    older = Summary.from_json(json.dumps(document | {"version": 3}))
    for stored in (older, Summary.from_json(older.to_json())):
        assert not diff(stored, nn.HuberLoss(delta=2.0))
        assert not diff(nn.HuberLoss(delta=2.0), stored)


def test_a_norm_that_prints_its_bias_is_the_same_norm():
    root, config = summarize(nn.LayerNorm(4)).root, "(4,), eps=1e-05, elementwise_affine=True"
    older, newer = (Summary(replace(root, config=c)) for c in (config, f"{config}, bias=True"))
    assert not diff(older, newer)
    assert diff(older, nn.LayerNorm(4, bias=False))


def named(kind, names):
    return kind(OrderedDict((name, nn.Tanh()) for name in names))


def keyed(layers):
    return TensorDictSequential({k: TensorDictModule(v, ["x"], ["x"]) for k, v in layers.items()})


@pytest.mark.parametrize("kind", [nn.Sequential, type("Block", (nn.Sequential,), {}), keyed])
def test_the_order_of_a_sequential_is_one_line(kind):
    assert lines(named(kind, "abcd"), named(kind, "acbd")) == ["~ (model): order b, c → c, b"]
    assert [c.kind for c in diff(named(kind, "ac"), named(kind, "abc")).changes] == ["added"]


def test_the_order_of_other_containers_is_no_difference():
    assert not diff(named(nn.ModuleDict, "ab"), named(nn.ModuleDict, "ba"))
