import dataclasses

import pytest
import torch
from nets import Holder, mlp, observations, policy, q_value, team
from oracles import mlp_macs
from torch import nn
from torchrl.envs import PendulumEnv
from torchrl.modules import MLP

from vmapinfo import summarize
from vmapinfo._trace.inputs import parse_inputs


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: object


def test_every_output_shape_is_kept():
    def run(m, batch, label, *, repeats):
        y = m.fc(batch["pair"].first)
        return {
            "all": [y, (y.T, None)],
            label: Pair(y.repeat(repeats, 1), torch.distributions.Normal(y[0], 1)),
        }

    batch = {"pair": Pair(torch.randn(3, 6), 7)}
    summary = summarize(Holder(run, fc=nn.Linear(6, 2)), batch, "text", input_kwargs={"repeats": 2})
    assert summary.root.input_shapes == ((3, 6),)
    assert summary.root.output_shapes == ((3, 2), (2, 3), (6, 2), (2,))


def test_input_size_takes_the_models_dtype():
    assert summarize(mlp(6, 2).double(), input_size=(3, 6)).macs == 36
    assert summarize(mlp(6, 2).bfloat16(), input_size=torch.Size([3, 6])).macs == 36


def test_input_size_makes_ids_only_where_an_embedding_takes_them():
    table, fc = nn.Embedding(5, 6), nn.Linear(6, 2)
    assert summarize(nn.Sequential(table, fc), input_size=(3, 4)).macs == 144
    positions = Holder(lambda m, x: m.fc(x) + m.table.weight[0, :2], table=table, fc=fc)
    assert summarize(positions, input_size=(3, 6)).macs == 36
    second = Holder(lambda m, x, ids: m.fc(x) + m.fc(m.table(ids)), fc=fc, table=table)
    assert summarize(second, input_size=[(3, 6), (3,)]).macs == 72


def test_input_size_by_key():
    critic = q_value(MLP(8, 1, num_cells=[4]))
    for size in ({"action": (5, 2), "observation": (5, 6)}, [(5, 6), (5, 2)]):
        assert summarize(critic, input_size=size).macs == 5 * 36
    assert summarize(policy(team(6, 4)), input_size=(5, 3, 6)).macs == 15 * mlp_macs(6, 8, 4)
    assert (
        summarize(mlp(6, 2), input_size={"input": (5, 6)}, dtypes={"input": torch.float32}).macs
        == 60
    )


@pytest.mark.parametrize(
    ("options", "error", "clue"),
    [
        ({"input_size": 6}, TypeError, "shape"),
        ({"input_size": "3,6"}, TypeError, "shape"),
        ({"input_size": ()}, ValueError, "empty"),
        ({"input_size": (None, 6)}, TypeError, "whole numbers"),
        ({"input_size": (2.5, 6)}, TypeError, "whole numbers"),
        ({"input_size": (-1, 6)}, ValueError, "positive"),
        ({"input_size": (3, 6), "dtypes": "float"}, TypeError, "torch.dtype"),
        ({"input_size": (3, 6), "dtypes": [torch.half] * 2}, ValueError, "2 entries"),
        ({"dtypes": torch.half}, ValueError, "input_size"),
        ({"input_size": (3, 6), "env": object()}, ValueError, "only one"),
        ({"env": object()}, TypeError, "TorchRL environment"),
        ({"input_kwargs": [1]}, TypeError, "dict"),
        ({"params": 3}, TypeError, "TensorDict"),
        ({"optimizer": "adam"}, TypeError, "Optimizer"),
    ],
)
def test_bad_arguments(options, error, clue):
    with pytest.raises(error, match=clue):
        summarize(mlp(6, 2), **options)


@pytest.mark.parametrize(
    ("thing", "clue"),
    [
        (nn.Linear, "build one"),
        ({}, "params="),
        ("a.pt", "summarize_checkpoint"),
        (None, "NoneType"),
    ],
)
def test_something_that_is_not_a_model(thing, clue):
    with pytest.raises(TypeError, match=clue):
        summarize(thing)


@pytest.mark.parametrize("key", ["agents.observation", ("agents", "observation")])
def test_nested_keys_may_be_dotted(key):
    actor = policy(team(6, 4), key=("agents", "observation"))
    options = {"input_size": {key: (5, 3, 6)}, "dtypes": {"agents.observation": torch.float32}}
    for model in (actor, Holder(lambda m, data: m.actor(data), actor=actor)):
        assert summarize(model, **options).macs == 15 * mlp_macs(6, 8, 4)


def test_a_key_with_a_dot_in_its_name_stays_whole():
    assert summarize(policy(mlp(6, 4), key="arm.pos"), input_size={"arm.pos": (5, 6)}).macs == 120


def test_complex_weights_take_complex_or_real_inputs():
    layer = nn.Linear(6, 2, dtype=torch.complex128)
    assert summarize(layer, input_size=(3, 6)).macs == 36
    takes_real = Holder(lambda m, x: m.fc(torch.polar(x, x)), fc=layer)
    assert summarize(takes_real, input_size=(3, 6)).macs == 36
    gain_first = Holder(lambda m, x: m.fc(x) * m.gain, fc=layer)
    gain_first.gain = nn.Parameter(torch.ones(2).double())
    assert summarize(gain_first, input_size=(3, 6)).macs == 36


def given(*args, input_size=None, model=None, **kwargs):
    return parse_inputs(args, input_size, None, kwargs or None, None, model)


def at_batch(inputs, batch):
    return inputs.at_batch(batch, inputs.usual_batch_dims())


def test_given_inputs_at_another_batch_take_no_memory():
    x, data = torch.randn(4, 6), observations(4, 3)
    shared, scale = torch.ones(1, 6), torch.tensor(2.0)
    inputs = given(Pair(x, [data, "text"]), shared, scale=scale)
    large = at_batch(inputs, 10**12)
    pair = large.args[0]
    assert (pair.first.shape, inputs.made_up, large.expanded) == ((10**12, 6), False, True)
    assert torch.equal(pair.first[-1], x[0])
    assert pair.second[0]["observation"].shape == (10**12, 3, 6)
    assert (pair.second[1], large.args[1].shape, large.kwargs["scale"].shape) == (
        "text",
        (1, 6),
        (),
    )
    assert (inputs.args[0].first.shape, data.batch_size) == ((4, 6), (4,))


def test_sizes_at_another_batch():
    inputs = at_batch(given(input_size=[(4, 6), (4,)], mask=torch.ones(4, 2)), 9)
    assert (inputs.sizes, inputs.kwargs["mask"].shape) == (((9, 6), (9,)), (9, 2))
    assert inputs.made_up


def test_a_sequence_first_layer_has_its_batch_second():
    inputs = at_batch(given(torch.ones(7, 4, 3), torch.ones(1, 4, 5), model=nn.GRU(3, 5)), 9)
    assert [x.shape for x in inputs.args] == [(7, 9, 3), (1, 9, 5)]


def test_a_lone_step_gains_a_batch():
    inputs = parse_inputs((), None, None, None, PendulumEnv())
    assert (inputs.made_up, at_batch(inputs, 9).args[0].shape) == (True, (9,))


@pytest.mark.parametrize(
    ("args", "clue"),
    [
        ((torch.ones(4, 6), torch.ones(6, 6)), r"\[4, 6\], \[6, 6\]"),
        (("text", torch.tensor(1.0)), "no tensor"),
        ((torch.eye(3).to_sparse(),), "sparse"),
    ],
)
def test_a_batch_that_cannot_be_told(args, clue):
    with pytest.raises(ValueError, match=clue):
        at_batch(given(*args), 2)


@pytest.mark.parametrize("rows", [8, 2**15])  # the larger inputs are made only when they are read
def test_made_up_inputs_of_one_shape_differ(rows):
    def run(m, position, goal):
        return position if torch.equal(position, goal) else m.fc(goal - position)

    assert summarize(Holder(run, fc=nn.Linear(2, 2)), input_size=[(rows, 2)] * 2).macs == 4 * rows
