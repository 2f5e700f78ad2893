"""``numpy.savez``: an archive of arrays, each with a short header."""

from __future__ import annotations

from typing import Any

import torch
from numpy.lib import format as npy

from vmapinfo.checkpoint.pickles import Skipped, plain_setting, rebuilds
from vmapinfo.checkpoint.readers import FOLDER_READERS
from vmapinfo.checkpoint.sources import Folder, Source
from vmapinfo.checkpoint.tensors import stored
from vmapinfo.layer import Note, join_path


def read_archive(folder: Folder, notes: list[Note]) -> Any:
    if folder.path.is_dir() or folder.file("data.pkl"):
        return NotImplemented
    files = _files(folder, folder.path.name if folder.path.parent.is_file() else "")
    if not files or not all(name.endswith(".npy") for name in files):
        return NotImplemented
    return {name.removesuffix(".npy"): _array(source) for name, source in files.items()}


def _files(folder: Folder, prefix: str) -> dict[str, Source]:
    """Keys with slashes, as JAX's libraries write them, make folders."""
    found: dict[str, Source] = {}
    for name in folder.names():
        path, source = join_path(prefix, name), folder.file(name)
        found |= {path: source} if source else _files(folder.folder(name), path)
    return found


def _array(source: Source) -> Any:
    stream: Any = source.stream()
    header: Any = npy.read_array_header_2_0
    if npy.read_magic(stream) == (1, 0):
        header = npy.read_array_header_1_0
    shape, by_column, kind = header(stream)
    dtype = vars(torch).get(kind.name)
    if not isinstance(dtype, torch.dtype):
        return Skipped(f"an array of {kind}", may_be_weights=kind.kind in "OVf")
    data = source.part(stream.tell(), source.size - stream.tell())
    tensor = stored(data, shape[::-1] if by_column else shape, dtype, not kind.isnative)
    return tensor.permute(*reversed(range(len(shape)))) if by_column else tensor


FOLDER_READERS.append(read_archive)
rebuilds("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")(plain_setting)
