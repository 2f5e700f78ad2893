"""Ways of sharding a model. As a script, one of two ranks that train with and without looks."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from vmapinfo import summarize


def model():
    return nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.2), nn.Linear(8, 4))


def flat(net, **options):
    net[0] = FullyShardedDataParallel(net[0], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(net, device_id=torch.device("cpu"), **options)


def fsdp2(net, mesh):
    fully_shard(net[0], mesh=mesh)
    return fully_shard(net, mesh=mesh)


FORMS = {
    "fsdp2": fsdp2,
    "flat": lambda net, _: flat(net),
    "flat, original params": lambda net, _: flat(net, use_orig_params=True),
    "tensor parallel": lambda net, mesh: parallelize_module(
        net, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ),
}


def train(shard, mesh, look):
    torch.manual_seed(0)
    net, seen = shard(model(), mesh), []
    optimizer = torch.optim.Adam(net.parameters(), foreach=False)

    def summarize_here():
        if look:
            summary = summarize(net, x, stats=True, optimizer=optimizer)
            seen.append((summary.params, summary.macs))

    for _ in range(3):
        x = torch.randn(5, 6)
        summarize_here()
        loss = net(x).square().sum()
        summarize_here()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    local = [p.to_local() if isinstance(p, DTensor) else p for p in net.parameters()]
    return torch.cat([p.detach().flatten() for p in local]), seen


def main(rank, store):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=60), world_size=2, rank=rank
    )
    mesh = dist.init_device_mesh("cpu", (2,))
    for form, shard in FORMS.items():
        expected, _ = train(shard, mesh, look=False)
        weights, seen = train(shard, mesh, look=rank == 0)
        print(f"{form}: {'same' if torch.equal(weights, expected) else 'changed'}, {seen}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
