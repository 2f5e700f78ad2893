"""``torchrl.checkpoint``: a manifest of components, each in a folder of its own."""

from __future__ import annotations

from collections import OrderedDict
from typing import Any

import torch

from vmapinfo.checkpoint.formats.tensordict import read_memmap
from vmapinfo.checkpoint.pickles import Skipped
from vmapinfo.checkpoint.readers import FOLDER_READERS, NEIGHBOUR_READERS, read_file
from vmapinfo.checkpoint.sources import Folder, parsing
from vmapinfo.layer import Note


def read_folder(folder: Folder, notes: list[Note]) -> Any:
    if folder.file("state.json") and {"state", "state.tdz", "state.tdc"} & set(folder.names()):
        return _state_dict(folder, notes)
    source = folder.file("manifest.json")
    if source is None or not isinstance(manifest := source.json(), dict):
        return NotImplemented
    if manifest.get("format") != "torchrl.checkpoint":
        return NotImplemented
    with parsing(source.name):
        return {
            name: _component(folder.folder(part["path"]), part, notes)
            for name, part in manifest["components"].items()
        }


def _component(folder: Folder, part: dict[str, Any], notes: list[Note]) -> Any:
    if part["adapter"] == "torchrl.state_dict":
        return _state_dict(folder, notes)
    if folder.file("meta.json"):
        return read_memmap(folder)
    if all(name.endswith(".json") for name in part["files"]):
        return None
    if "buffer_metadata.json" in part["files"]:
        return Skipped("a replay buffer")
    return Skipped(f"saved by the adapter {part['adapter']}", may_be_weights=True)


def _state_dict(folder: Folder, notes: list[Note]) -> Any:
    """state.json has the names, and refers to tensors that are saved under numbers."""
    if pickled := folder.file("state.pt"):
        return read_file(pickled, notes)
    payload = folder.file("state.tdz") or folder.file("state.tdc")
    tensors = read_file(payload, notes) if payload else read_memmap(folder.folder("state"))

    def decode(node: dict[str, Any]) -> Any:
        if node["kind"] in ("tensor", "numpy"):
            return tensors[node["key"]]
        if node["kind"] == "torch_size":
            return torch.Size(node["items"])
        if node["kind"] in ("list", "tuple"):
            return tuple(map(decode, node["items"]))
        if not node["kind"].endswith("dict"):
            return node.get("value")
        state = OrderedDict((decode(key), decode(item)) for key, item in node["items"])
        vars(state)["_metadata"] = node.get("metadata") and decode(node["metadata"])
        return state

    schema = folder.require("state.json")
    with parsing(schema.name):
        return decode(schema.json())


def read_description(folder: Folder, name: str, notes: list[Note]) -> Any:
    return read_folder(folder, notes) if name == "manifest.json" else NotImplemented


FOLDER_READERS.insert(0, read_folder)  # a component's folder would pass for a TensorDict's parent
NEIGHBOUR_READERS.append(read_description)
