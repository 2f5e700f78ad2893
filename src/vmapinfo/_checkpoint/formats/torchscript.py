"""TorchScript archives: a pickle as ``torch.save`` writes it, beside the source of its classes.

The source is only searched, for the lines that declare a class's params, buffers and constants.
"""

from __future__ import annotations

import ast
import re
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._checkpoint.formats import Format, Reader
from vmapinfo._checkpoint.formats.torch_save import first_argument, load_archived
from vmapinfo._checkpoint.io import Folder
from vmapinfo._checkpoint.stand_ins import SCRIPT_PREFIX, SavedModel
from vmapinfo._checkpoint.unpickle import Record, Skipped

_MANGLED = re.compile(r"___torch_mangle_\d+\.")
_MODULE_CLASS = re.compile(r"^class (\w+)\(Module\):\n((?:  .*\n)*)", re.MULTILINE)
_DECLARED = re.compile(r"^  (\w+)(?: : Final\[.*?\])? = (.*)$", re.MULTILINE)
_FROZEN = (
    "freezing or tracing turned the weights into nameless constants, and may have merged some. All "
    "count as frozen params, although some may be buffers."
)


def _read_archive(folder: Folder, reader: Reader) -> Any:
    if not folder.file("constants.pkl"):
        return NotImplemented
    root = load_archived(folder, "data")
    _Layout(folder).as_module(root)
    module = reader.decode(root)
    if isinstance(module, nn.Module):
        constants = reader.decode(load_archived(folder, "constants"))
        is_frozen = isinstance(root.state, dict) and "training" not in root.state
        # Beside named weights, a constant is as likely a table as a weight from outside.
        are_weights = is_frozen or not SavedModel(module).weights
        for name, value in ((f"c{at}", value) for at, value in enumerate(constants)):
            if isinstance(value, Skipped):
                vars(module)[name] = Skipped(value.what, may_be_weights=True)
            elif not _may_be_weight(value):
                continue
            elif are_weights:
                module._parameters[name] = nn.Parameter(value, requires_grad=False)
                reader.note("presumed-params", _FROZEN)
            else:
                vars(module)[name] = Skipped("a constant of the script", may_be_weights=True)
    return module


def _may_be_weight(constant: Any) -> bool:
    """Tracing also makes constants of masks, of indices and of Python's numbers."""
    if not isinstance(constant, Tensor) or constant.dtype in (torch.bool, torch.int64):
        return False
    return constant.dim() > 0 or constant.dtype is not torch.float64


class _Layout:
    """Rewrites the records of scripted modules as ``nn.Module`` would have been pickled."""

    def __init__(self, folder: Folder) -> None:
        self._classes_in = cache(partial(_module_classes, folder))
        self._done: set[int] = set()

    def as_module(self, found: Any) -> bool:
        """Returns whether the record is a module's."""
        if id(found) in self._done:
            return True
        if not (isinstance(found, Record) and found.name.startswith(SCRIPT_PREFIX)):
            return False
        where, _, title = found.name.rpartition(".")
        if (declared := self._classes_in(where).get(title)) is None:
            return False
        self._done.add(id(found))
        constants = {name: value for name, value in declared.items() if not name.startswith("__")}
        found.name = _MANGLED.sub("", found.name)
        if not isinstance(found.state, dict):  # its own __getstate__ has packed it
            packed = Record()
            packed.state, found.state = found.state, {"training": True, "_packed_params": packed}
        elif constants:  # with which one of torch's own layers can print its options
            found.name = found.name.removeprefix(SCRIPT_PREFIX)
        state = found.state
        tables = {
            "_parameters": declared.get("__parameters__", ()),
            "_buffers": declared.get("__buffers__", ()),
            "_modules": [name for name, value in state.items() if self.as_module(value)],
        }
        for table, names in tables.items():
            state[table] = {name: state.pop(name) for name in names if name in state}
        state.update(constants)
        return True


def _module_classes(folder: Folder, where: str) -> dict[str, dict[str, Any]]:
    """What each module class in one file of source declares."""
    source = folder.file(f"code/{where.replace('.', '/')}.py")
    classes: dict[str, dict[str, Any]] = {}
    for title, body in _MODULE_CLASS.findall(source.read().decode()) if source else ():
        declared = classes[title] = {}
        for name, text in _DECLARED.findall(body):
            with suppress(ValueError, SyntaxError, MemoryError):
                declared[name] = ast.literal_eval(text)
    return classes


_TYPED = "restore_type_tag build_intlist build_doublelist build_boollist build_tensorlist"
TORCHSCRIPT = Format(
    read_folder=_read_archive,
    rebuilds={f"torch.jit._pickle.{name}": first_argument for name in _TYPED.split()},
)
