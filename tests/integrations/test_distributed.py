"""Sharded models: one rank looks alone, sees the whole model, and leaves training as it was."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracles import codes, mlp_macs, mlp_params
from sharding import FORMS, model
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from vmapinfo import diff, extract, summarize, unstack

PARAMS, MACS = mlp_params(6, 8, 4), mlp_macs(6, 8, 4)
CPU = torch.device("cpu")


@pytest.fixture
def mesh():
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield dist.init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def state_of(net):
    weights = [(id(p), type(p), p.shape) for p in net.parameters()]
    return weights, [(type(m), sorted(vars(m)), len(m._forward_pre_hooks)) for m in net.modules()]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("rows", [5, 5000])
def test_the_figures_are_the_whole_models(mesh, form, steps, rows):
    net = FORMS[form](model(), mesh)
    optimizer = torch.optim.SGD(net.parameters(), foreach=False)
    for _ in range(steps):
        net(torch.randn(5, 6)).sum().backward()
    before = state_of(net)
    summary = summarize(net, torch.randn(rows, 6), stats=True, optimizer=optimizer)
    assert (summary.params, summary.trainable_params) == (PARAMS, PARAMS)
    assert (summary.param_bytes, summary.macs) == (4 * PARAMS, rows * MACS)
    assert set(codes(summary)) - {"no-stats"} == {"sharded"}
    assert state_of(net) == before
    assert summarize(net, input_size=(rows, 6)).root.output_shapes == ((rows, 4),)


@pytest.mark.parametrize("form", ["fsdp2", "flat", "flat, original params"])
def test_the_note_gives_this_ranks_bytes(mesh, form):
    (note,) = summarize(FORMS[form](model(), mesh)).notes
    assert f"holds {2 * PARAMS} of the {4 * PARAMS} bytes" in note.message


@pytest.mark.parametrize("form", FORMS)
def test_diff_says_that_sharded_values_were_not_compared(mesh, form):
    whole = model()
    sharded = FORMS[form](copy.deepcopy(whole), mesh)
    difference = diff(whole, sharded, stats=True)
    first_line = str(difference).splitlines()[0]
    assert first_line.startswith("Values were not compared for ")
    assert "sharded" in first_line
    if form.startswith("flat"):
        assert [aspect for c in difference.changes for aspect, _ in c.details] == ["prefix"]


def test_between_forward_and_backward_fsdp2_is_still_sharded(mesh):
    net = FORMS["fsdp2"](model(), mesh)
    optimizer = torch.optim.SGD(net.parameters())
    loss = net(torch.randn(5, 6)).sum()
    (note,) = summarize(net, optimizer=optimizer).notes
    assert f"holds {2 * PARAMS} of" in note.message
    loss.backward()


@pytest.mark.parametrize("shard", ["flat", "fsdp2"])
def test_ties_and_frozen_weights_survive(mesh, shard):
    net = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 9))
    net[1].weight = net[0].weight
    net[1].bias.requires_grad = False
    if shard == "flat":
        net = FullyShardedDataParallel(net, device_id=CPU, use_orig_params=True)
    else:
        fully_shard(net, mesh=mesh)
    summary = summarize(net, input_size=(2, 3))
    assert (summary.params, summary.trainable_params, summary.macs) == (63, 54, 6 * 54)


def test_replicated_weights_keep_their_values(mesh):
    net = nn.Linear(6, 4)
    plain = copy.deepcopy(net)
    net.bias = nn.Parameter(distribute_tensor(net.bias.detach(), mesh, [Replicate()]))
    net.weight = nn.Parameter(distribute_tensor(net.weight.detach(), mesh, [Shard(0)]))
    weight, bias = summarize(net, stats=True).root.weights
    assert weight.stats is None
    assert bias.stats.mean[0] == pytest.approx(plain.bias.mean().item())
    assert not diff(summarize(net), summarize(plain))


@pytest.mark.parametrize("form", ["flat", "flat, original params"])
def test_a_part_of_a_flat_shard_is_refused(mesh, form):
    net = FORMS[form](model(), mesh)
    with pytest.raises(ValueError, match="Summarize that wrapper"):
        summarize(net.module[2])


@pytest.mark.parametrize("job", [unstack, lambda net: extract(net, 0)])
def test_jobs_that_need_the_values_refuse_a_shard(mesh, job):
    with pytest.raises(ValueError, match="sharded"):
        job(FORMS["flat"](model(), mesh))


@pytest.mark.skipif(not dist.is_gloo_available(), reason="no gloo")
def test_rank_zero_looks_alone_and_training_goes_on_bit_for_bit(tmp_path):
    script = Path(__file__).parents[1] / "sharding.py"
    ranks = [
        subprocess.Popen(
            [sys.executable, script, str(rank), tmp_path / "store"],
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        printed = [rank.communicate(timeout=180)[0].splitlines() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert printed[0] == [f"{form}: same, {[(PARAMS, 5 * MACS)] * 6}" for form in FORMS]
    assert printed[1] == [f"{form}: same, []" for form in FORMS]


@pytest.mark.parametrize("form", FORMS)
def test_a_training_step_is_that_of_the_unsharded_model(mesh, form):
    def step(net):
        optimizer = torch.optim.Adam(net.parameters(), foreach=False)
        summary = summarize(net, input_size=(5, 6), backward=True, optimizer=optimizer)
        return summary.backward_macs, summary.memory.gradients, summary.memory.optimizer

    assert step(FORMS[form](model(), mesh)) == step(model())
