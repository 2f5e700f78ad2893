"""What finding a model's stacks costs, and what data that is kept on a model adds.

python benchmarks/resolving.py
"""

import time
import timeit

import torch
from torchrl.modules import MultiAgentMLP

from vmapinfo import summarize
from vmapinfo.resolve import resolve

ENTRIES = {
    "tensors": lambda row: row,
    "tuples": lambda row: (row, 1, 0.5, row, False),
    "dicts": lambda row: {"observation": row, "action": 1, "next": row},
}


def seconds(work, number):
    return min(timeit.repeat(work, timer=time.process_time, number=number, repeat=7)) / number


def rows():
    net = MultiAgentMLP(18, 5, 3, centralized=False, share_params=False, depth=2, num_cells=64)

    def summary():
        return str(summarize(net, input_size=(1, 3, 18)))

    whole, part = seconds(summary, 50), seconds(lambda: resolve(net).release(), 200)
    found = [["Resolving 3 agents' MLPs", f"{part * 1e3:.2f} ms, {part / whole:.0%} of a summary"]]
    for name, entry in ENTRIES.items():
        net.replay = [entry(row) for row in torch.zeros(100_000, 18)]
        added = seconds(summary, 1) - whole
        found.append([f"A replay list of 100,000 {name} on it", f"adds {added * 1e3:.0f} ms"])
    return found


if __name__ == "__main__":
    for row in rows():
        print(*row, sep=": ")
