"""torchinfo's tables for stacked models, from the real torchinfo package."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from vmapinfo.integrations import require_model
from vmapinfo.torchinfo.replacements import Replacements
from vmapinfo.torchinfo.stock import stock_module

if TYPE_CHECKING:
    from torchinfo import ModelStatistics

__all__ = ["install", "summary"]

_lock = threading.Lock()
_installations: list[_Installation] = []
_stock: dict[str, Any] = {}  # torchinfo's own functions, while ours stand in their place


def summary(
    model: nn.Module,
    input_size: Any = None,
    input_data: Any = None,
    batch_dim: int | None = None,
    cache_forward_pass: bool | None = None,
    col_names: Iterable[str] | None = None,
    col_width: int = 25,
    depth: int = 3,
    device: torch.device | str | None = None,
    dtypes: list[torch.dtype] | None = None,
    mode: str | None = None,
    row_settings: Iterable[str] | None = None,
    verbose: int | None = None,
    **kwargs: Any,
) -> ModelStatistics:
    """``torchinfo.summary``, with all its arguments, for any model. The model is not changed.

    A stacked model gets the table of its un-stacked form.
    """
    module = stock_module()
    stock = module.summary
    with _lock:
        # torchinfo's own code with our steps in its scope, so that nothing global is patched.
        scope = {**vars(module), **({} if _installations else Replacements(module).by_name())}
    hooked = FunctionType(
        stock.__code__, scope, stock.__name__, stock.__defaults__, stock.__closure__
    )
    if mode is None:  # later releases have a default of their own, and reject None
        mode = inspect.signature(stock).parameters["mode"].default
    statistics: ModelStatistics = hooked(
        require_model(model), input_size, input_data, batch_dim, cache_forward_pass, col_names,
        col_width, depth, device, dtypes, mode, row_settings, verbose, **kwargs,
    )  # fmt: skip
    return statistics


class _Installation:
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def remove(self) -> None:
        """Undoes this installation. torchinfo is its own again once all are removed."""
        with _lock:
            if self in _installations:
                _installations.remove(self)
                if not _installations:
                    vars(self._module).update(_stock)

    def __enter__(self) -> _Installation:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def install() -> _Installation:
    """Makes stock ``torchinfo.summary`` act as ours, also under a name imported earlier.

    Use the result as a context manager, or call its ``remove()``.
    """
    module = stock_module()
    with _lock:
        if not _installations:
            replacements = Replacements(module)
            _stock.update(replacements.stock)
            vars(module).update(replacements.by_name())
        _installations.append(_Installation(module))
        return _installations[-1]
