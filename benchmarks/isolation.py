"""What a trace pays for data that its forward never touches: python benchmarks/isolation.py"""

import time

import torch
from torch import nn

from vmapinfo import summarize

ENTRIES = 100_000


def milliseconds(model):
    times = []
    for _ in range(5):
        start = time.process_time()
        summarize(model, input_size=(1, 18))
        times.append(time.process_time() - start)
    return 1000 * min(times)


def rows():
    model = nn.Sequential(nn.Linear(18, 32), nn.Tanh(), nn.Linear(32, 4))
    without = milliseconds(model)
    model.replay = [(torch.ones(18), 1, 0.5, torch.ones(18)) for _ in range(ENTRIES)]
    label = f"A small MLP that keeps a replay list of {ENTRIES:,} transitions"
    return [[label, f"{milliseconds(model):.0f} ms, against {without:.1f} ms without the list"]]


if __name__ == "__main__":
    for row in rows():
        print(*row, sep=": ")
