"""torchinfo's tables for stacked models, from the real torchinfo package."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterable
from importlib import import_module
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from vmapinfo._base.errors import VmapinfoError
from vmapinfo._integrations import require_model
from vmapinfo.torchinfo._replacements import REPLACED, replacements_for

if TYPE_CHECKING:
    from torchinfo import ModelStatistics

__all__ = ["install", "summary"]

# The internals of torchinfo that are relied on, with their parameters.
_SIGNATURES = {
    "process_input": "input_data input_size batch_dim device dtypes",
    "forward_pass": "model x batch_dim cache_forward_pass device mode kwargs",
    "get_total_memory_used": "data",
    "ModelStatistics": "summary_list input_size total_input_size formatting",
    "apply_hooks": "model_name module input_data batch_dim",
    "add_missing_container_layers": "summary_list",
    "set_children_layers": "summary_list",
}

_lock = threading.Lock()
_installations: list[_Installation] = []
_stock: dict[str, Any] = {}  # torchinfo's own functions, while ours are installed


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

    Example:
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> summary(net, input_size=(4, 3, 6), verbose=0).total_params
        222
    """
    module = _stock_module()
    stock = module.summary
    with _lock:
        # Runs torchinfo's own code with our steps among its globals, so that nothing is patched.
        scope = dict(vars(module))
        if not _installations:
            scope |= replacements_for(module)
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
        """Undoes this installation. Removing the last one restores stock torchinfo."""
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

    Example:
        >>> import torchinfo
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> with install():
        ...     torchinfo.summary(net, verbose=0).total_params
        222
    """
    module = _stock_module()
    with _lock:
        if not _installations:
            _stock.update({name: vars(module)[name] for name in REPLACED})
            vars(module).update(replacements_for(module))
        _installations.append(_Installation(module))
        return _installations[-1]


def _stock_module() -> ModuleType:
    """The installed torchinfo, after a check that its internals are the expected ones."""
    module = import_module("torchinfo.torchinfo")
    for name, expected in _SIGNATURES.items():
        part = getattr(module, name, None)
        if not callable(part) or list(inspect.signature(part).parameters) != expected.split():
            raise _unrecognised(f"its {name} is missing or takes other arguments")
    code = getattr(getattr(module, "summary", None), "__code__", None)
    if code is None or not set(REPLACED) <= set(code.co_names):
        raise _unrecognised("its summary() works in another way")
    return module


def _unrecognised(detail: str) -> VmapinfoError:
    version = getattr(import_module("torchinfo"), "__version__", "of unknown version")
    return VmapinfoError(
        f"the internals of torchinfo {version} are not the ones that vmapinfo knows: {detail}. "
        "Install torchinfo 1.8, or use vmapinfo.summarize."
    )
