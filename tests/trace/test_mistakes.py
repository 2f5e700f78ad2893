"""A mistake gets its cause and its cure, on plain and stacked nets alike."""

import pytest
import torch
from nets import Holder, mlp, policy, team, team_sac, transitions
from tensordict import TensorDict
from torch import nn
from torchrl.envs import PendulumEnv
from torchrl.modules import GRUModule, MultiAgentConvNet

from vmapinfo import TraceError, summarize

X = torch.ones(4, 3, 6)


def message(*args, **kwargs):
    with pytest.raises(TraceError) as caught:
        summarize(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize("rows", [4, 4000])
@pytest.mark.parametrize("build", [team, lambda: team(share=True), lambda: mlp(6, 2)])
def test_a_wrong_size_or_dtype(build, rows):
    text = message(build(), torch.ones(rows, 3, 7))
    assert "takes 6 features in the last dimension, but got 7" in text
    assert "batch2" not in text
    text = message(build(), torch.ones(rows, 3, 6).double())
    assert "weights are float32, but it got float64" in text
    assert "weights are float64, but it got float32" in message(build().double(), X)


@pytest.mark.parametrize(
    ("model", "x", "clue"),
    [
        (MultiAgentConvNet(3, False, False, in_features=2), torch.ones(4, 3, 5, 40, 40), "2 chan"),
        (nn.GRU(5, 2), X, "takes 5 features"),
        (nn.LayerNorm(5), X, "takes 5 features"),
        (nn.BatchNorm1d(5), X, "takes 5 channels in dimension 1, but got 3"),
        (nn.Embedding(5, 2), torch.tensor([5]), "ids from 0 to 4"),
        (policy(team(6, 4)), {"observation": X}, "takes a TensorDict, not a dict"),
        (nn.Embedding(5, 2), X, "integer ids, but got float32"),
    ],
)
def test_other_layers_that_do_not_fit(model, x, clue):
    assert clue in message(model, x)


def test_a_layer_with_a_forward_of_its_own_keeps_its_error():
    class Flattening(nn.Linear):
        def forward(self, x):
            raise ValueError("not today")

    assert "ValueError: not today" in message(Flattening(18, 2), X)


def test_a_missing_key_is_named_beside_the_given_ones():
    actor = policy(team(6, 4), key=("agents", "observation"))
    given = TensorDict({"pixels": X, "agents": {"position": X}}, [4])
    text = message(actor, given)
    assert "reads agents.observation, but was given only pixels, agents.position" in text
    assert "given only obs." in message(actor, input_size={"obs": (4, 3, 6)})


@pytest.mark.parametrize("key", ["action", ("next", "reward")])
def test_a_key_that_a_loss_lacks(key):
    text = message(team_sac(), transitions(4, 3).exclude(key))
    assert f"reads {key if isinstance(key, str) else 'next.reward'}, but was given only" in text


@pytest.mark.parametrize("build", [team, lambda: policy(team(6, 4)), lambda: mlp(6, 2)])
@pytest.mark.parametrize("args", [((4, 3, 6),), ([4, 3, 6],), (4, 3, 6), ({"x": (4, 3, 6)},)])
def test_a_shape_passed_as_the_input(build, args):
    assert f"input_size={args[0] if len(args) == 1 else args}" in message(build(), *args)


def test_an_array_passed_as_the_input():
    assert "torch.as_tensor" in message(mlp(6, 2), X.numpy())


def test_a_call_from_inside_vmap():
    net = mlp(6, 2)
    with pytest.raises(ValueError, match=r"inside torch\.vmap.*params="):
        torch.vmap(lambda x: x * summarize(net, x).macs)(X)
    assert torch.vmap(lambda x: x * summarize(net).params)(X).eq(14).all()


def test_a_call_from_inside_another_summary():
    assert "inside another summary" in message(Holder(lambda m, x: summarize(m, x)), X)
    counts = Holder(lambda m, x: m.fc(x) * summarize(m.fc).params, fc=nn.Linear(6, 2))
    assert summarize(counts, X).macs == 144


@pytest.mark.filterwarnings("ignore")  # dynamo warns of what it cannot trace
def test_a_call_from_inside_compile():
    net = mlp(6, 2)
    with pytest.raises(ValueError, match=r"inside torch\.compile.*disable"):
        torch.compile(lambda x: x * summarize(net, x).macs, backend="eager")(X)
    outside = torch.compiler.disable(summarize)
    assert torch.compile(lambda x: x * outside(net, x).macs, backend="eager")(X).eq(144).all()


def test_an_optional_key_is_not_blamed_for_another_error():
    data = TensorDict(
        x=torch.ones(2, 7), is_init=torch.zeros(2, 1, dtype=torch.bool), batch_size=[2]
    )
    text = message(GRUModule(6, 8, in_key="x", out_key="y", python_based=True), data)
    assert "reads" not in text


def _insists(_, x):
    if x.dim() != 3:
        raise AssertionError


@pytest.mark.parametrize(
    ("model", "given", "clue"),
    [
        (nn.Linear(2, 2), PendulumEnv, "Pass an environment as env="),
        (nn.Linear(2, 2), lambda: TensorDict(x=torch.ones(2)), "takes tensors, not a TensorDict"),
        (team(), lambda: TensorDict(x=torch.ones(3, 6)), "takes tensors, not a TensorDict"),
        (team(), lambda: torch.Size([3, 6]), r"input_size=\(3, 6\)"),
        (nn.Bilinear(2, 2, 2), lambda: (torch.ones(2),) * 2, "argument of its own"),
        (nn.Linear(2, 2), lambda: [torch.ones(2)] * 9, r"given (\[2\],? ){4}and 5 more\."),
        (Holder(_insists), lambda: torch.ones(2), "`raise AssertionError` at test_mistakes.py:"),
    ],
)
def test_another_kind_of_input_is_explained(model, given, clue):
    with pytest.raises(TraceError, match=clue):
        summarize(model, given())


def test_what_makes_an_environment_is_not_one():
    with pytest.raises(TypeError, match="call it first"):
        summarize(nn.Linear(2, 2), env=PendulumEnv)


@pytest.mark.parametrize("rows", [2, 100_000])
def test_an_interrupt_inside_a_stack_is_no_failure(rows):
    class Interrupted(nn.Module):
        def forward(self, x):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        summarize(team(activation_class=Interrupted), input_size=(rows, 3, 6))


def test_a_failure_while_the_caller_handles_an_interrupt_is_one():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(TraceError, match="takes 6 features"):
            summarize(team(), input_size=(2, 3, 7))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_script_that_fails_is_a_trace_error():
    with pytest.raises(TraceError, match="the forward failed"):
        summarize(torch.jit.script(nn.Linear(6, 2)), torch.ones(4, 5))
