"""Shows what is inside a PyTorch model whose weights are stacked and run under vmap."""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from vmapinfo.api import largest_batch, summarize
    from vmapinfo.callbacks.watching import watch
    from vmapinfo.checkpoint import summarize_checkpoint
    from vmapinfo.checkpoint.members import extract
    from vmapinfo.compare import Diff, diff
    from vmapinfo.compare.members import Members, compare_members
    from vmapinfo.errors import TraceError, VmapinfoError
    from vmapinfo.export import export_onnx, export_torch
    from vmapinfo.layer import Layer, Note
    from vmapinfo.members.transfer import assign
    from vmapinfo.members.unstack import unstack
    from vmapinfo.resolve.registry import register_resolver
    from vmapinfo.summary import Summary

__version__ = "0.1.0"

__all__ = [
    "Diff",
    "Layer",
    "Members",
    "Note",
    "Summary",
    "TraceError",
    "VmapinfoError",
    "assign",
    "compare_members",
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
_HOMES = {
    "Diff": "compare",
    "Layer": "layer",
    "Members": "compare.members",
    "Note": "layer",
    "Summary": "summary",
    "TraceError": "errors",
    "VmapinfoError": "errors",
    "assign": "members.transfer",
    "compare_members": "compare.members",
    "diff": "compare",
    "export_onnx": "export",
    "export_torch": "export",
    "extract": "checkpoint.members",
    "largest_batch": "api",
    "register_resolver": "resolve.registry",
    "summarize": "api",
    "summarize_checkpoint": "checkpoint",
    "unstack": "members.unstack",
    "watch": "callbacks.watching",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("callbacks", "testing", "torchinfo"):
            return _import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

    if "torch" in _sys.modules:  # then waiting saves nothing, and would slow the first call
        with _import_module(f"{__name__}.garbage").collection_paused():
            __getattr__("summarize")
