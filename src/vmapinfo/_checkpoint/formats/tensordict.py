"""TensorDict's memmap folders, consolidated files and pickles, and ``torchrl.checkpoint``."""

from __future__ import annotations

import sys
from collections import OrderedDict
from typing import Any
from urllib.parse import unquote

import torch
from torch import Tensor

from vmapinfo._checkpoint.formats import Format, Reader
from vmapinfo._checkpoint.io import MAX_DEPTH, Folder, Source, damaged, parsing, too_deep
from vmapinfo._checkpoint.select import BATCH_SIZE
from vmapinfo._checkpoint.stand_ins import stand_in
from vmapinfo._checkpoint.tensors import dtype_named, stored, without_values
from vmapinfo._checkpoint.unpickle import Decoder, Record, Skipped
from vmapinfo._compat.tensordicts import SavedTensorDict
from vmapinfo._values.blocks import fetch

_CONSOLIDATED_FIELDS = ("cls", "non_tensors", "leaves", "cls_metadata", "size")


def _read_memmap_folder(folder: Folder, reader: Reader) -> Any:
    if _is_tensordict(folder):
        return _read_memmap(folder)
    # The memmap backend of TorchRL's trainer writes one TensorDict for each of its parts.
    parts = [name for name in folder.names() if _is_tensordict(folder.folder(name))]
    return {name: _read_memmap(folder.folder(name)) for name in parts} or NotImplemented


def _is_tensordict(folder: Folder) -> bool:
    """Other tools write a meta.json too."""
    if (source := folder.file("meta.json")) is None:
        return False
    meta = source.json()
    has_data = any(name.endswith(".memmap") for name in folder.names())
    return has_data or (isinstance(meta, dict) and "_type" in meta)


def _read_memmap(folder: Folder, depth: int = 0) -> Any:
    source = folder.require("meta.json")
    with parsing(source.name):
        meta = source.json()
        if depth > MAX_DEPTH:
            raise too_deep()
        if not isinstance(meta, dict) or "_type" not in meta:
            raise ValueError("it does not describe a TensorDict")
        if "NonTensor" in meta["_type"]:
            return Skipped("a pickled object") if folder.file("other.pickle") else {}
        content: dict[str, Any] = {}
        if isinstance(meta.get("shape"), list):
            content[BATCH_SIZE] = torch.Size(meta["shape"])
        # Newer versions escape the characters in a key that a file name cannot have.
        names = folder.names()
        files = {unquote(n, "latin1"): n for n in names} | {unquote(n): n for n in names}
        files |= {name: name for name in names}
        below = [name for name in names if folder.folder(name).file("meta.json")]
        for key, entry in meta.items():
            if isinstance(entry, dict) and "dtype" in entry:
                content[key] = _memmap_tensor(folder, files, key, entry)
            elif isinstance(entry, dict) and files.get(key) in below:
                below.remove(files[key])
                content[key] = _read_memmap(folder.folder(files[key]), depth + 1)
            elif isinstance(entry, dict) and (key.isidentifier() or key.isdecimal()):
                raise ValueError(f"its part {key!r} is missing")
        for name in below:
            content[unquote(name)] = _read_memmap(folder.folder(name), depth + 1)
        return content.get("_tensordict", content)  # a tensorclass keeps its fields there


def _memmap_tensor(
    folder: Folder, files: dict[str, str], key: str, entry: dict[str, Any]
) -> Tensor:
    def data(ending: str) -> Source:
        return folder.require(files.get(key + ending, key + ending))

    shape, dtype = entry["shape"], dtype_named(entry["dtype"])
    if entry.get("is_nested"):  # the shape is then that of the table of its parts' shapes
        shape = [int(fetch(stored(data(".shape.memmap"), shape, torch.int64)).prod(-1).sum())]
    return stored(data(".memmap"), shape, dtype) if all(shape) else without_values(shape, dtype)


def _read_meta_json(folder: Folder, name: str, reader: Reader) -> Any:
    return _read_memmap_folder(folder, reader) if name == "meta.json" else NotImplemented


def _read_consolidated(source: Source, reader: Reader) -> Any:
    """The data, a JSON description, and the description's length."""
    length = int.from_bytes(source.read(max(source.size - 8, 0)), sys.byteorder)
    start = source.size - 8 - length
    if start < 0 or not length or not source.read(start, 8).startswith(b'{"cls"'):
        if source.name.endswith(".tdc"):
            raise damaged(source.name, "the description at its end is missing")
        return NotImplemented
    return _consolidated(source.part(start, length).json(), stored(source, [start], torch.uint8))


def _consolidated(meta: dict[str, Any], data: Tensor) -> dict[str, Any]:
    content: dict[str, Any] = {}
    if "batch_size" in meta["cls_metadata"]:
        content[BATCH_SIZE] = torch.Size(meta["cls_metadata"]["batch_size"])
    for key, (dtype, shape, start, stop, *_) in meta["leaves"].items():
        if not key.startswith(("<NJT_OFFSETS>", "<NJT_LENGTHS>")):
            tensor = without_values(shape, dtype_named(dtype))
            if tensor.numel():
                tensor = data[start:stop][: tensor.nbytes].view(tensor.dtype).view(shape)
            content[key.removeprefix("<NJT_VALUES>")] = tensor
    below = {key: part for key, part in meta.items() if key not in _CONSOLIDATED_FIELDS}
    return content | {key: _consolidated(part, data) for key, part in below.items()}


class _TensorDict(dict[str, Any], SavedTensorDict):
    """A state dict where it stands alone, and a store where a pickled model holds it."""

    @property
    def batch_size(self) -> Any:
        return self.get(BATCH_SIZE, ())


def _pickled(found: Record, decode: Decoder) -> Any:
    if found.name.endswith("_consolidated"):
        return _consolidated(*map(decode, found.args))
    state = found.state or found.args[1]
    if "_param_td" in state:
        return stand_in(found, decode)
    entries = state.get("_tensordict") or dict(enumerate(state.get("tensordicts", ())))
    is_lazy_stack = "tensordicts" in state
    batch_size = {} if is_lazy_stack else {BATCH_SIZE: decode(state["_batch_size"])}
    return _TensorDict({**batch_size, **decode(entries)})


TENSORDICT = Format(
    read_folder=_read_memmap_folder,
    read_in_folder=_read_meta_json,
    rebuilds={
        "tensordict._td.TensorDict": _pickled,
        "tensordict._lazy.LazyStackedTensorDict": _pickled,
        "tensordict.nn.params.TensorDictParams": _pickled,
        "tensordict._reductions._make_td": _pickled,
        "tensordict._reductions._rebuild_tensordict_files_consolidated": _pickled,
    },
)
CONSOLIDATED_TENSORDICT = Format(read_file=_read_consolidated)


def _read_torchrl(folder: Folder, reader: Reader) -> Any:
    """A manifest of components, each in a folder of its own; or one such folder."""
    if folder.file("state.json") and {"state", "state.tdz", "state.tdc"} & set(folder.names()):
        return _state_dict(folder, reader)
    source = folder.file("manifest.json")
    if source is None or not isinstance(manifest := source.json(), dict):
        return NotImplemented
    if manifest.get("format") != "torchrl.checkpoint":
        return NotImplemented
    with parsing(source.name):
        return {
            name: _component(folder.folder(part["path"]), part, reader)
            for name, part in manifest["components"].items()
        }


def _component(folder: Folder, part: dict[str, Any], reader: Reader) -> Any:
    if part["adapter"] == "torchrl.state_dict":
        return _state_dict(folder, reader)
    if folder.file("meta.json"):
        return _read_memmap(folder)
    if all(name.endswith(".json") for name in part["files"]):
        return None
    if "buffer_metadata.json" in part["files"]:
        return Skipped("a replay buffer")
    return Skipped(f"saved by the adapter {part['adapter']}", may_be_weights=True)


def _state_dict(folder: Folder, reader: Reader) -> Any:
    """state.json has the names, and refers to tensors that are saved under numbers."""
    if pickled := folder.file("state.pt"):
        return reader.read_file(pickled)
    payload = folder.file("state.tdz") or folder.file("state.tdc")
    tensors = reader.read_file(payload) if payload else _read_memmap(folder.folder("state"))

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


def _read_manifest_json(folder: Folder, name: str, reader: Reader) -> Any:
    return _read_torchrl(folder, reader) if name == "manifest.json" else NotImplemented


TORCHRL = Format(read_folder=_read_torchrl, read_in_folder=_read_manifest_json)
