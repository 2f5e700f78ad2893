"""Stable-Baselines3: an archive of ``torch.save`` files. Its pickled settings are not read."""

from __future__ import annotations

from typing import Any

from vmapinfo.checkpoint.readers import FOLDER_READERS, read_file
from vmapinfo.checkpoint.sources import Folder
from vmapinfo.layer import Note


def read_archive(folder: Folder, notes: list[Note]) -> Any:
    if not folder.file("_stable_baselines3_version"):
        return NotImplemented
    names = [name for name in folder.names() if name.endswith(".pth")]
    return {name.removesuffix(".pth"): read_file(folder.require(name), notes) for name in names}


FOLDER_READERS.append(read_archive)
