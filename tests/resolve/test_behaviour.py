import functools

import pytest
import torch
from tensordict.nn import InteractionType, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import modules
from torchrl.data import Bounded, OneHot

from vmapinfo import diff, summarize


def actor(scale="biased_softplus_1.0", scale_lb=1e-4, bounds=None, **options):
    net = nn.Sequential(nn.Linear(6, 4), NormalParamExtractor(scale, scale_lb))
    options = {"distribution_class": modules.TanhNormal, **options}
    return modules.ProbabilisticActor(
        TensorDictModule(net, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_kwargs={"low": -1.0, "high": 1.0, **(bounds or {})},
        **options,
    )


def long_bound(last):
    return actor(bounds={"high": torch.cat([torch.arange(500.0), torch.tensor([last])])})


def test_a_policy_says_its_distribution_bounds_and_scale():
    summary = summarize(actor(bounds={"high": torch.tensor([0.1, 2.0])}))
    assert {
        "distribution_class=TanhNormal",
        "distribution_kwargs.low=-1",
        "distribution_kwargs.high=[0.1, 2]",
    } <= set(summary["module.1"].behaviour)
    assert summarize(NormalParamExtractor("exp", 0.1)).root.behaviour == (
        "scale_lb=0.1",
        "scale_mapping=exp",
    )
    assert summary["module.0.module.0"].behaviour == ()


@pytest.mark.parametrize(
    ("build", "one", "other"),
    [
        (lambda kind: actor(distribution_class=kind), modules.TanhNormal, modules.TruncatedNormal),
        (lambda high: actor(bounds={"high": torch.tensor([1.0, high])}), 2.0, 2.001),
        (long_bound, 1.0, 2.0),
        (actor, "biased_softplus_1.0", "biased_softplus_2.0"),
        (actor, "exp", "softplus"),
        (lambda least: actor(scale_lb=least), 0.1, 0.2),
        (lambda kind: actor(default_interaction_type=kind), InteractionType.RANDOM, "mode"),
        (lambda high: actor(safe=True, spec=Bounded(-1, high, (2,))), 1, 2),
        (
            lambda up: actor(distribution_class=functools.partial(modules.TanhNormal, upscale=up)),
            1,
            2,
        ),
        (lambda high: modules.TanhModule(["action"], low=-1, high=high), 1, 2),
        (lambda end: modules.EGreedyModule(OneHot(2), eps_end=end), 0.1, 0.2),
    ],
)
def test_diff_sees_each_option(build, one, other):
    assert diff(build(one), build(other))
    assert not diff(build(one), build(one))


def test_the_way_a_bound_is_written_is_no_difference():
    assert not diff(actor(bounds={"high": 0.1}), actor(bounds={"high": torch.full((2,), 0.1)}))
