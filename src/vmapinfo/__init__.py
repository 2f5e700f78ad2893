"""Shows what is inside a PyTorch model whose weights are stacked and run under vmap."""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from vmapinfo._base.garbage import collection_paused as _collection_paused
from vmapinfo._base.pickles import serve_old_modules as _serve_old_modules

if _TYPE_CHECKING:
    from vmapinfo._api import largest_batch, summarize
    from vmapinfo._api.saved import summarize_checkpoint
    from vmapinfo._base.errors import VmapinfoError
    from vmapinfo._diff import diff
    from vmapinfo._diff.changes import Change, Diff
    from vmapinfo._export import export_onnx, export_torch
    from vmapinfo._health.compare import compare_members
    from vmapinfo._health.diagnosis import diagnose
    from vmapinfo._health.watch import Watch, watch
    from vmapinfo._members.assign import assign
    from vmapinfo._members.extract import extract
    from vmapinfo._members.unstack import unstack
    from vmapinfo._resolve.matching import register_resolver
    from vmapinfo._summary.comparison import Figures, TeamComparison
    from vmapinfo._summary.failure import TraceError
    from vmapinfo._summary.layer import Layer, Note, OutputStats, Stack, Stats, Totals, Weight
    from vmapinfo._summary.members import Members
    from vmapinfo._summary.report import (
        Edge,
        Flow,
        Memory,
        Moment,
        OptimizerState,
        Team,
        TeamWeight,
        Vertex,
    )
    from vmapinfo._summary.summary import Summary
    from vmapinfo._summary.wiring import Step, Wiring

__version__ = "0.3.0"

__all__ = [
    "Change",
    "Diff",
    "Edge",
    "Figures",
    "Flow",
    "Layer",
    "Members",
    "Memory",
    "Moment",
    "Note",
    "OptimizerState",
    "OutputStats",
    "Stack",
    "Stats",
    "Step",
    "Summary",
    "Team",
    "TeamComparison",
    "TeamWeight",
    "Totals",
    "TraceError",
    "Vertex",
    "VmapinfoError",
    "Watch",
    "Weight",
    "Wiring",
    "assign",
    "compare_members",
    "diagnose",
    "diff",
    "export_onnx",
    "export_torch",
    "extract",
    "largest_batch",
    "register_resolver",
    "summarize",
    "summarize_checkpoint",
    "unstack",
    "watch",
]

# Names load on first use, so that the command line and saved summaries work without torch.
_NAMES = {
    "_health.diagnosis": "diagnose",
    "_api": "largest_batch summarize",
    "_api.saved": "summarize_checkpoint",
    "_base.errors": "VmapinfoError",
    "_diff": "diff",
    "_diff.changes": "Change Diff",
    "_export": "export_onnx export_torch",
    "_health.compare": "compare_members",
    "_health.watch": "Watch watch",
    "_members.assign": "assign",
    "_members.extract": "extract",
    "_members.unstack": "unstack WriteThrough",  # the latter only for pickles
    "_resolve.matching": "register_resolver",
    "_summary.comparison": "Figures TeamComparison",
    "_summary.failure": "TraceError",
    "_summary.layer": "Layer Note OutputStats Stack Stats Totals Weight",
    "_summary.members": "Members",
    "_summary.report": "Edge Flow Memory Moment OptimizerState Team TeamWeight Vertex",
    "_summary.summary": "Summary",
    "_summary.wiring": "Step Wiring",
    # The parts of un-stacked models, which their pickles name. Programs have no use for them.
    "_compat.methods": "MethodForward",
    "_integrations.benchmarl": "RecurrentAgentLoop",
    "_integrations.tensordict": "EnsembleLoop",
    "_integrations.torchrl.calling": "AgentLoop QEnsembleLoop SharedCall",
    "_isolate.adapters": "Unrunnable UnstackedParams new_unstacked",
    "_isolate.isolation": "call_child",
    "_resolve.models": "Models",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("callbacks", "testing", "torchinfo"):
            return _import_module(f"{__name__}.{name}")
        if name == "summary":  # ``from vmapinfo import`` would swallow an AttributeError
            raise ImportError(
                "vmapinfo has no 'summary'. Use summarize(model, x), or "
                "vmapinfo.torchinfo.summary for torchinfo's arguments and table."
            )
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*(name for name in globals() if name not in _HOMES), *__all__})

    _serve_old_modules()
    if "torch" in _sys.modules:  # then waiting saves nothing, and would slow the first call
        with _collection_paused():
            __getattr__("summarize")
