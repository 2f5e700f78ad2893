"""Common mistakes get their cure, and harmless reads of values get no note."""

import inspect

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import PendulumEnv
from torchrl.modules import Actor, AdditiveGaussianModule, WorldModelWrapper
from torchrl.objectives import DreamerActorLoss, DreamerModelLoss, DreamerValueLoss
from versions import skip_on_torch_2_7

import vmapinfo
from vmapinfo import TraceError, diagnose, largest_batch, summarize


@pytest.mark.parametrize("function", [summarize, diagnose, largest_batch])
@pytest.mark.parametrize(
    ("keyword", "cure"),
    [
        ("depth", r"table\(depth=2\)"),
        ("input_data", "after the model"),
        ("input_sizes", "mean input_size="),
        ("mask", "input_kwargs={'mask'"),
    ],
)
def test_a_keyword_gets_its_cure(function, keyword, cure):
    with pytest.raises(TypeError, match=rf"{function.__name__}\(\).*'{keyword}'.*{cure}"):
        function(nn.Linear(2, 2), **{keyword: 1})


def test_each_of_torchinfos_keywords_has_a_cure():
    from vmapinfo.torchinfo import summary

    theirs, ours = (set(inspect.signature(f).parameters) for f in (summary, vmapinfo.summarize))
    for keyword in theirs - ours - {"kwargs"}:
        with pytest.raises(TypeError, match=r"torchinfo\.summary"):
            summarize(nn.Linear(2, 2), **{keyword: 1})


def test_the_item_that_is_no_module_is_named():
    net = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"model\[1\] is None"):
        summarize([net, None])
    with pytest.raises(TypeError, match=r"model\['b'\]\[1\] is of type int"):
        summarize({"a": net, "b": [net, 3]})
    with pytest.raises(TypeError, match=r"model\['opt'\] is an optimizer"):
        summarize({"a": net, "opt": torch.optim.SGD(net.parameters())})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "key"),
    [
        (lambda net: DreamerActorLoss(net, net, PendulumEnv()), "state, belief|belief, state"),
        (DreamerValueLoss, "lambda_target"),
        (
            lambda net: DreamerModelLoss(WorldModelWrapper(TensorDictSequential(net), net)),
            "prior_mean",
        ),
    ],
)
def test_a_dreamer_loss_names_the_key_that_env_lacks(make, key):
    if key == "prior_mean":
        skip_on_torch_2_7("comes with a TorchRL whose failing line does not name that key")
    net = TensorDictModule(nn.Linear(1, 1), ["action"], ["state_value"])
    with pytest.raises(TraceError, match=f"read ({key}).*pass a batch instead of env="):
        summarize(make(net), env=PendulumEnv())


def is_doubted(summary):
    return any(note.code == "value-dependent" for note in summary.notes)


class Gated(nn.Linear):
    def __init__(self, skips):
        super().__init__(1, 1)
        self.skips = skips

    def forward(self, x):
        return x if self.skips(x) else super().forward(x)


@pytest.mark.parametrize(
    ("skips", "doubted"),
    [
        (lambda _: torch.rand([]) < 0.0, False),
        (lambda _: torch.rand([]) >= 1, False),
        (lambda _: torch.rand([]) < 0.1, True),
        (lambda _: torch.randn([]) < 0.0, True),
        (lambda _: torch.rand([]).sub_(0.5) < 0.0, True),
        (lambda x: torch.rand([]) < x.sum(), True),
    ],
)
def test_a_draw_is_doubted_only_if_it_can_go_both_ways(skips, doubted):
    assert is_doubted(summarize(Gated(skips), torch.ones(2, 1))) == doubted


def test_clipping_an_action_is_no_doubt_but_branching_on_its_bounds_is():
    spec = PendulumEnv().action_spec
    safe = Actor(nn.Linear(1, 1), spec=spec, safe=True)
    noisy = TensorDictSequential(Actor(nn.Linear(1, 1)), AdditiveGaussianModule(spec))
    for policy in (safe, noisy):
        assert not is_doubted(summarize(policy, input_size={"observation": (2, 1)}))
    assert is_doubted(summarize(Gated(spec.is_in), input_size=(2, 1)))
