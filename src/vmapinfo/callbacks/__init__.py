"""Callbacks that print a model's overview when training starts, and then watch its members."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from vmapinfo.callbacks.benchmarl import BenchMARLCallback
    from vmapinfo.callbacks.lightning import LightningCallback

__all__ = ["BenchMARLCallback", "LightningCallback"]

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Each class derives from its library's, which is imported only when it is asked for."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f"{__name__}.{name.removesuffix('Callback').lower()}"), name)
