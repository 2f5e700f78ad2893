"""Measures vmapinfo beside other tools, and prints the tables of docs/performance.md.

python benchmarks/run.py [summaries] [speed] [steps] [plans] [members] [checkpoints]
"""

import compileall
import os
import platform
import sys
import sysconfig
from functools import partial
from pathlib import Path

import checkpoints
import models
import plans
import speed
import team
import tools
import torch
import training
from measuring import alone, best, ms, table, with_peak

CONV_TEAM = "MultiAgentConvNet, 64 agents, batch 32 of 4×84×84"
WORK = {
    CONV_TEAM: partial(models.conv_team, 64, 32),
    "ResNet-50, batch 1": partial(models.resnet50, 1),
    "ResNet-50, batch 32": partial(models.resnet50, 32),
    "MultiAgentMLP, 3 agents, batch 1": models.mlp_team,
    "MultiAgentMLP, 3 agents of 5-16-2, batch 1": models.tiny_team,
    "Three tiny MLPs in a list": partial(models.tiny_team, is_plain=True),
    "Transformer, 6 × 512, batch 8 of 128": models.transformer,
    "GRU, 200 steps, batch 32": models.gru,
    "TanhNormal policy, 3 agents, batch 16,384": models.tanh_normal_policy,
    "Categorical policy, 8 agents, batch 16,384": models.categorical_policy,
    "SAC loss, 2 critics × 3 agents, batch 1,024": models.sac_loss,
}
TOOLS = {
    "vmapinfo": tools.ours,
    "compute=True": partial(tools.ours, compute=True),
    "torchinfo": tools.torchinfo,
    "fvcore": tools.fvcore,
    "FlopCounterMode": tools.flop_counter,
}


def verdict(work, params, macs):
    wrong = [
        f"{what} {100 * (got - right) / right:+.3g}%"
        for what, got, right in (("params", params, work.params), ("MACs", macs, work.macs))
        if got is not None and got != right
    ]
    return ", ".join(wrong) or "right"


def compare(name):
    work = WORK[name]()
    calls = {
        tool: partial(run, work)
        for tool, run in list(TOOLS.items())[: 2 if work.twin is None else None]
    }
    first = {tool: with_peak(call) for tool, call in calls.items()}
    seconds = dict(zip(calls, best(*calls.values()), strict=True))
    results = {
        tool: (seconds[tool], peak, verdict(work, *figures))
        for tool, (figures, peak) in first.items()
    }
    return results, tools.fallback_reason(work)


def growth(build, small, large):
    works = build(small), build(large)
    for work in works:
        assert verdict(work, *tools.ours(work)) == "right"
    return best(*(partial(tools.ours, work) for work in works))


def peak_at_1024_agents():
    return with_peak(partial(tools.ours, models.conv_team(1024, 32, with_twin=False)))[1]


def summaries():
    found = {name: alone(compare, name) for name in WORK}
    others = list(TOOLS)[1:]

    def cells(results, tool_names, text):
        return [text(*results[tool]) if tool in results else "" for tool in tool_names]

    table(
        ["Work", "vmapinfo", *(f"÷ {tool}" for tool in others), "Falls back"],
        [
            [
                name,
                ms(ours := r["vmapinfo"][0]),
                *cells(r, others, lambda s, *_, ours=ours: f"{ours / s:.2g}×"),
                reason or "no",
            ]
            for name, (r, reason) in found.items()
        ],
    )
    table(
        ["Work", *TOOLS],
        [
            [name, *cells(r, TOOLS, lambda _, peak, right: f"{peak:,.0f} MB, {right}")]
            for name, (r, _) in found.items()
        ],
    )
    rows = []
    for label, build, small, large in (
        (
            "1,024 agents against 8, with inputs",
            partial(models.conv_team, rows=32, with_twin=False),
            8,
            1024,
        ),
        (
            "1,024 agents against 8, without inputs",
            partial(models.conv_team, rows=None, with_twin=False),
            8,
            1024,
        ),
        ("A replay list of 100,000 entries against none", models.with_replay_list, 0, 100_000),
        ("20,000 layers against 2,000", models.long_chain, 2000, 20_000),
    ):
        few, many = alone(growth, build, small, large)
        rows.append([label, f"{many / few:.2f}× ({ms(many)} against {ms(few)})"])
    rows.append(["Extra peak memory at 1,024 agents", f"{alone(peak_at_1024_agents):.0f} MB"])
    table(["Work", "Measured"], rows)


def steps():
    table(training.HEADERS, [alone(training.estimates, name) for name in training.STEPS])
    table(["Work", "Measured"], training.rows())


PARTS = {
    "summaries": summaries,
    "speed": lambda: table(speed.HEADERS, speed.rows()),
    "steps": steps,
    "plans": lambda: table(plans.HEADERS, plans.rows()),
    "members": lambda: table(["Work", "Measured"], team.rows()),
    "checkpoints": lambda: table(["Work", "Measured"], checkpoints.rows()),
}

if __name__ == "__main__":
    # As pip does: compiling on import would count toward each tool's first call.
    for folder in (Path(__file__).parents[1] / "src", sysconfig.get_path("purelib")):
        compileall.compile_dir(folder, quiet=2, workers=0)
    print(f"{os.cpu_count()} cores, {platform.machine()}, torch {torch.__version__}\n")
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
