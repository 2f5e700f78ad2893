"""Reads the JSON that describes a saved TensorDict, or a checkpoint of TorchRL's trainer."""

from __future__ import annotations

import json
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import torch

from vmapinfo.errors import UnfitError

BATCH_SIZE = "__batch_size"

_MAX_META_BYTES = 64 * 2**20
_MAX_FOLDER_DEPTH = 100


def damaged(path: object, detail: object) -> UnfitError:
    reason = str(detail).strip().partition("\n")[0][:200]
    return UnfitError(f"{path} is truncated or damaged ({reason}); save or copy it again")


def stand_in(shape: Any, dtype_name: str) -> torch.Tensor:
    dtype = getattr(torch, dtype_name.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"unknown dtype {dtype_name}")
    return torch.empty(shape, dtype=dtype, device="meta")


def natural(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def read_folder(folder: Path) -> Any:
    if (folder / "manifest.json").is_file():
        return read_trainer(folder)
    if _is_component(folder):
        return _read_component(folder)
    if (folder / "meta.json").is_file():
        return _read_tensordict(folder, 0)
    # The trainer's memmap backend writes one TensorDict for each of its parts.
    parts = sorted(meta.parent for meta in folder.glob("*/meta.json"))
    if not parts:
        raise UnfitError(
            f"the folder {folder} is not a saved TensorDict: it has no meta.json. "
            "Give the checkpoint file itself."
        )
    return {part.name: _read_tensordict(part, 0) for part in parts}


def _read_tensordict(folder: Path, depth: int) -> dict[str, Any]:
    with _reading(folder / "meta.json") as meta:
        if depth > _MAX_FOLDER_DEPTH:
            raise ValueError("it is nested too deeply")
        if not isinstance(meta, dict) or "_type" not in meta:
            raise ValueError("it does not describe a TensorDict")
        if "NonTensor" in meta["_type"]:
            return {}
        content: dict[str, Any] = {}
        if isinstance(meta.get("shape"), list):
            content[BATCH_SIZE] = torch.Size(meta["shape"])
        subfolders = {
            path.name: path for path in folder.iterdir() if (path / "meta.json").is_file()
        }
        for name, entry in meta.items():
            if isinstance(entry, dict) and "dtype" in entry:
                content[name] = stand_in(entry["shape"], entry["dtype"])
                _check_data(folder, name, content[name])
            elif isinstance(entry, dict) and name in subfolders:
                content[name] = _read_tensordict(subfolders.pop(name), depth + 1)
            elif isinstance(entry, dict) and re.fullmatch(r"\w+", name):
                raise ValueError(f"its part {name!r} is missing")
        for name in sorted(subfolders, key=natural):
            content[unquote(name)] = _read_tensordict(subfolders[name], depth + 1)
        return content


def _check_data(folder: Path, name: str, tensor: torch.Tensor) -> None:
    data = folder / f"{name}.memmap"
    if (
        re.fullmatch(r"\w+", name)
        and tensor.numel()
        and (not data.is_file() or data.stat().st_size < tensor.nbytes)
    ):
        raise damaged(data, "it is missing or too short")


@contextmanager
def _reading(file: Path | zipfile.Path) -> Iterator[Any]:
    """The file's JSON. Whatever is wrong with its content is reported as damage to the file."""
    try:
        with file.open("rb") as stream:
            text = stream.read(_MAX_META_BYTES + 1)
        if len(text) > _MAX_META_BYTES:
            raise ValueError("it is too large")
        yield json.loads(text)
    except UnfitError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OSError) as error:
        raise damaged(file, error) from None


def read_trainer(root: Path | zipfile.Path) -> dict[str, Any]:
    """The state dicts in a ``torchrl.checkpoint`` folder or archive, by component."""
    with _reading(root / "manifest.json") as manifest:
        parts = {name: root / part["path"] for name, part in manifest["components"].items()}
    return {name: _read_component(part) for name, part in parts.items() if _is_component(part)}


def _is_component(folder: Path | zipfile.Path) -> bool:
    return (folder / "state.json").exists() and (folder / "state" / "meta.json").exists()


def _read_component(folder: Path | zipfile.Path) -> Any:
    """state.json has the names, and refers to tensors that are saved under numbers."""

    def decode(node: dict[str, Any]) -> Any:
        if node["kind"] == "tensor":
            return stand_in(tensors[node["key"]]["shape"], tensors[node["key"]]["dtype"])
        if node["kind"] == "torch_size":
            return torch.Size(node["items"])
        if not node["kind"].endswith("dict") or "items" not in node:
            return node.get("value")
        state = OrderedDict((str(decode(key)), decode(item)) for key, item in node["items"])
        vars(state)["_metadata"] = node.get("metadata") and decode(node["metadata"])
        return state

    with (
        _reading(folder / "state" / "meta.json") as tensors,
        _reading(folder / "state.json") as top,
    ):
        return decode(top)
