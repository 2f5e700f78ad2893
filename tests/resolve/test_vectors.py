"""A population as one tensor, with a member's parameters in each row."""

import pytest
import torch
from nets import mlp, team
from oracles import codes, mlp_macs, mlp_params
from torch import nn
from torch.nn.utils import parameters_to_vector

from vmapinfo import summarize
from vmapinfo._integrations import require_model
from vmapinfo._resolve import ledger

MEMBER, MACS = mlp_params(6, 8, 2), mlp_macs(6, 8, 2)
LAYOUTS = {
    "rows": lambda rows: rows,
    "columns": lambda rows: rows.T.contiguous().T,
    "part of a wider tensor": lambda rows: torch.cat([rows, rows], 1)[:, MEMBER:],
    "trained": nn.Parameter,
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("size", [1, 5, MEMBER])
def test_rows_are_members(layout, size, monkeypatch):
    monkeypatch.delattr(ledger, "_count_by_marking")  # its cost follows the weights' size
    members, x = [mlp(6, 8, 2) for _ in range(size)], torch.randn(4, 6)
    rows = torch.stack([parameters_to_vector(m.parameters()).detach() for m in members])
    rows = LAYOUTS[layout](rows)
    summary = summarize(mlp(6, 8, 2), x, params=rows, stats=True)
    assert (summary.params, summary.macs) == (size * MEMBER, size * 4 * MACS)
    assert (summary.param_bytes, codes(summary)) == (4 * size * MEMBER, [])
    views = require_model(mlp(6, 8, 2), rows).store
    for name, weight in members[-1].named_parameters():
        assert torch.equal(views[name][-1], weight)
        views[name].detach()[0] = 7
    assert (rows[0] == 7).all()


def test_ties_scalars_and_buffers_are_as_in_parameters():
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).eval()
    net[2].weight, net.scale = net[0].weight, nn.Parameter(torch.ones(()))
    summary = summarize(net, torch.randn(4, 3), params=torch.randn(2, 5, 22))
    assert (summary.params, summary.macs) == (10 * 22, 10 * 4 * 18)


@pytest.mark.parametrize("share", [False, True])
def test_a_population_of_teams(share):
    net, each = team(share=share), MEMBER * (1 if share else 3)
    summary = summarize(net, torch.randn(4, 3, 6), params=torch.randn(5, each))
    assert (summary.params, summary.macs, codes(summary)) == (5 * each, 5 * 12 * MACS, [])


def test_a_training_step_is_that_of_separate_tensors():
    rows, x = nn.Parameter(torch.randn(5, MEMBER)), torch.randn(4, 6)
    apart = torch.func.stack_module_state([mlp(6, 8, 2) for _ in range(5)])[0]
    flat, right = (
        summarize(mlp(6, 8, 2), x, params=params, backward=True, optimizer=torch.optim.Adam)
        for params in (rows, apart)
    )
    assert (flat.backward_macs, flat.optimizer) == (right.backward_macs, right.optimizer)
    assert not codes(summarize(mlp(6, 8, 2), params=rows, optimizer=torch.optim.Adam([rows])))


@pytest.mark.parametrize(
    ("template", "shape", "clue"),
    [
        (mlp(6, 8, 2), (5, 70), r"\[5, 70\], but the template has 74 params"),
        (mlp(6, 8, 2), (), "has 74 params"),
        (nn.LazyLinear(2), (5, 14), "run it once"),
    ],
)
def test_a_misfit_is_named(template, shape, clue):
    with pytest.raises(ValueError, match=clue):
        summarize(template, params=torch.zeros(shape))
