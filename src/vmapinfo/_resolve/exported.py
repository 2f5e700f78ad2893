"""torch.export: an ExportedProgram reads as the modules that it was exported from."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import nn

from vmapinfo._base.errors import VmapinfoError
from vmapinfo._compat.modules import registered_modules


def unflatten(program: object) -> nn.Module | None:
    if not isinstance(program, torch.export.ExportedProgram):
        return None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            model = torch.export.unflatten(program)
        except RuntimeError as error:
            raise VmapinfoError(
                f"torch cannot recover this program's modules ({error}). "
                "Export it with strict=False, or summarize program.module()."
            ) from error
    classes = {
        path: str(getattr(kind, "__name__", kind)).rpartition(".")[2]
        for node in program.graph.nodes
        for path, kind in node.meta.get("nn_module_stack", {}).values()
    }
    for prefix, module in registered_modules(model):
        vars(module)["_exported_from"] = classes.get(prefix[:-1].partition("@")[0], "Module")
    return model


def original_class(module: nn.Module) -> str | None:
    return vars(module).get("_exported_from")


def example_of(program: object) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    return program.example_inputs if isinstance(program, torch.export.ExportedProgram) else None
