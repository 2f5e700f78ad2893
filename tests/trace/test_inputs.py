import dataclasses

import pytest
import torch
from nets import Holder, mlp, policy, q_value, team
from oracles import mlp_macs
from torch import nn
from torchrl.modules import MLP

from vmapinfo import summarize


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
