"""Holds plans against CUDA's real allocator, on the GPU that is present.

python benchmarks/gpu.py

Each step is planned from its model on the CPU, and then run on the GPU in a new process. The
largest batch for 6 GB is then run with the allocator limited to that. Without a GPU, only the plans
are printed.
"""

from functools import partial

import models
import torch
import training
from measuring import alone, table

from vmapinfo import largest_batch, summarize
from vmapinfo._trace.gpu import CONTEXT_BYTES

HEADERS = ["Step", "Real peak", "Plan ÷ real", "Real reserved", "Plan ÷ real", "Largest batch"]
STEPS = {
    "3 agents' MLPs, batch 65,536": partial(models.mlp_team, 65_536),
    "8 agents' ConvNets, batch 256": partial(models.conv_team, 8, 256, with_twin=False),
    "SAC loss, 2 critics × 3 agents, batch 16,384": partial(models.sac_loss, 16_384),
    "GRU, 200 steps, batch 256": partial(models.gru, 256),
    "LSTM, 20 steps, batch 4,096": partial(models.lstm, 4096, 20),
    "ResNet-50, batch 32": partial(models.resnet50, 32),
    "Transformer, 6 × 512, batch 16 of 512": partial(models.transformer, 16, 512),
}
REAL_STEPS = 5
CARD_BYTES = 6 * 10**9


def planned(name):
    work = training.from_work(STEPS[name])
    step = {"backward": training.objective, "optimizer": torch.optim.Adam, "device": "cuda"}
    memory = summarize(*work, **step).memory
    return memory.peak, memory.reserved, largest_batch(*work, **step, memory=CARD_BYTES)


def measured(name, rows=None):
    model, batch = training.from_work(STEPS[name])
    if rows:
        batch = batch[torch.arange(rows) % len(batch)]
    model, batch = model.to("cuda"), batch.to("cuda")
    optimizer = training.adam(model)
    for _ in range(REAL_STEPS):
        training.step(model, batch, optimizer)
    return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()


def fits(name, rows):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(min((CARD_BYTES - CONTEXT_BYTES) / total, 1.0))
    try:
        measured(name, rows)
    except torch.OutOfMemoryError:
        return False
    return True


def row(name):
    *plans, rows = alone(planned, name)
    if not torch.cuda.is_available():
        cells = [cell for plan in plans for cell in ("not run", f"{plan / 1e6:,.0f} MB ÷ ?")]
        return [name, *cells, f"{rows:,}"]
    cells = [name]
    for plan, real in zip(plans, alone(measured, name), strict=True):
        cells += [f"{real / 1e6:,.0f} MB", f"{plan / real:.3f}×"]
    return [*cells, f"{rows:,}: {'fits' if alone(fits, name, rows) else 'out of memory'}"]


if __name__ == "__main__":
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"{card}, torch {torch.__version__}\n")
    table(HEADERS, map(row, STEPS))
