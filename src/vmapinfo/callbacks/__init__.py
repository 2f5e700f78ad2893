"""Callbacks that print a model's overview when training starts, and then watch its members."""

import sys as _sys
from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

if _TYPE_CHECKING:
    from vmapinfo._summary.summary import Summary
    from vmapinfo.callbacks._benchmarl import BenchMARLCallback
    from vmapinfo.callbacks._lightning import LightningCallback

__all__ = ["BenchMARLCallback", "LightningCallback"]


def _print_overview(model: _Any, **options: _Any) -> "Summary":
    """If the forward fails on made-up inputs, prints what was known by then: training goes on."""
    from vmapinfo import TraceError, summarize  # only now, since it imports torch
    from vmapinfo._base.words import encodable

    try:
        summary = summarize(model, **options)
    except TraceError as error:
        summary = error.summary
    print(encodable(str(summary), getattr(_sys.stdout, "encoding", None)), end="\n\n")
    return summary


if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Each class derives from its library's, which is imported only when it is asked for."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f"{__name__}._{name.removesuffix('Callback').lower()}"), name)
