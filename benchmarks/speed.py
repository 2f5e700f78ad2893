"""The first call of a process, how time grows with a model, and calls that are hard to beat."""

import subprocess
import sys
import time
from functools import partial
from statistics import median

import models
import tools
import torch
from measuring import alone, best, ms, timed
from torch import nn

HEADERS = ["Work", "Against", "Ratio", "Times"]
FRESH_PROCESSES = 3  # for each model and tool
TURNS = 15


def _small(size, *layers):
    net = nn.Sequential(*layers).eval()
    return models.Work(net, net, 0, None, size)


def _image_net(*layers):
    return _small((1, 3, 64, 64), nn.Conv2d(3, 16, 3), *layers)


FIRST_CALLS = {
    "an MLP": lambda: _small((32, 18), nn.Linear(18, 256), nn.Tanh(), nn.Linear(256, 4)),
    "a ConvNet": lambda: _image_net(nn.ReLU(), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(7)),
    "a U-Net block": lambda: _image_net(nn.GroupNorm(4, 16), nn.SiLU(), nn.Upsample(128)),
    "a Transformer": partial(models.transformer, 2, 128, 128),
    "an LSTM": partial(models.lstm, 8, 20),
    "ResNet-50": partial(models.resnet50, 1),
}


def from_start_to_text(name):
    """Both tools get the same time for what comes before their import, which varies the most."""
    before, own = [], {"ours": [], "torchinfo": []}
    for tool in [*own] * FRESH_PROCESSES:
        started = time.time()
        printed = subprocess.check_output([sys.executable, "-W", "ignore", __file__, name, tool])
        built, done = map(float, printed.split())
        before.append(built - started)
        own[tool].append(done - built)
    return [min(before) + min(times) for times in own.values()]


class Listed(nn.ModuleList):
    def forward(self, x):
        return torch.stack([member(x) for member in self])


class BatchedLinear(nn.Module):
    def __init__(self, members=5, width=8):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(members, width, width) / width)
        self.bias = nn.Parameter(torch.zeros(members, 1, width))

    def forward(self, x):
        return torch.baddbmm(self.bias, x, self.weight)


def listed_members():
    from vmapinfo import compare_members

    def comparing(size):
        nets = (nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)) for _ in range(size))
        return partial(compare_members, Listed(nets), torch.randn(32, 8))

    return best(comparing(200), comparing(20))


def batched_layers():
    works = [_small((5, 32, 8), *(BatchedLinear() for _ in range(size))) for size in (400, 40)]
    return best(*(partial(tools.ours, work) for work in works))


def warm(build):
    work = build()
    return best(partial(tools.ours, work), partial(tools.torchinfo, work))


def narrow_gru():
    net = nn.GRU(8, 16)
    return models.Work(net, net, 0, None, (1000, 4, 8))


def measured_time(build):
    """The medians of ``time=True``'s totals and of plain runs, which take turns."""
    from vmapinfo import summarize

    work, ours, plain = build(), [], []
    x = torch.rand(work.size)
    for _ in range(TURNS):
        ours.append(summarize(work.model, x, time=True).root.seconds)
        with torch.no_grad():
            plain += [timed(partial(work.model, x)) for _ in range(TURNS)]
    return median(ours), median(plain)


def diagnosis():
    from vmapinfo import diagnose

    net, x = models.resnet18(), torch.randn(8, 3, 224, 224)
    return best(lambda: str(diagnose(net, x)), lambda: net(x).sum().backward())


def rows():
    cold = {name: from_start_to_text(name) for name in FIRST_CALLS}
    resnet = cold.pop("ResNet-50")
    worst = max(cold, key=lambda name: cold[name][0] / cold[name][1])
    start, plain_twin = "From the start of a process to the text", partial(models.tiny_team, True)
    resnet50 = FIRST_CALLS["ResNet-50"]
    found = (
        (f"{start}, the worst of {len(cold)} small models ({worst})", "torchinfo", cold[worst]),
        ("The same for ResNet-50", "torchinfo", resnet),
        ("`compare_members`, 200 modules on one input", "20 modules", alone(listed_members)),
        ("A traced summary of 400 batched layers", "40 layers", alone(batched_layers)),
        ("ResNet-50, batch 1, warm", "torchinfo", alone(warm, resnet50)),
        ("Three tiny MLPs in a list, warm", "torchinfo", alone(warm, plain_twin)),
        ("GRU, 200 steps, warm", "torchinfo", alone(warm, models.gru)),
        ("A GRU of width 16, 1,000 steps, warm", "torchinfo", alone(warm, narrow_gru)),
        ("`time=True`'s total, ResNet-50", "a plain run", alone(measured_time, resnet50)),
        ("The same for three tiny MLPs", "a plain run", alone(measured_time, plain_twin)),
        ("`diagnose`, ResNet-18, batch 8", "a forward and backward pass", alone(diagnosis)),
    )
    return [
        [work, against, f"{ours / other:.2f}×", f"{ms(ours)} against {ms(other)}"]
        for work, against, (ours, other) in found
    ]


if __name__ == "__main__":
    work = FIRST_CALLS[sys.argv[1]]()
    print(time.time())
    getattr(tools, sys.argv[2])(work)
    print(time.time())
