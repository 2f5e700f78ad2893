"""The installed torchinfo, after a check that its internals are the ones the hook knows."""

from __future__ import annotations

import inspect
from importlib import import_module
from types import ModuleType

from vmapinfo.errors import VmapinfoError

REPLACED = ("process_input", "forward_pass", "get_total_memory_used", "ModelStatistics")
_SIGNATURES = {
    "process_input": "input_data input_size batch_dim device dtypes",
    "forward_pass": "model x batch_dim cache_forward_pass device mode kwargs",
    "get_total_memory_used": "data",
    "ModelStatistics": "summary_list input_size total_input_size formatting",
    "apply_hooks": "model_name module input_data batch_dim",
    "add_missing_container_layers": "summary_list",
    "set_children_layers": "summary_list",
}


def stock_module() -> ModuleType:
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
