"""Writes a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path


def writable_path(file: str | os.PathLike[str]) -> Path:
    if not isinstance(file, (str, os.PathLike)):
        raise TypeError(f"the file must be given as a path, not as {type(file).__name__}")
    path = Path(file).expanduser()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist; create it first")
    return path


def write_whole(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        path.write_bytes(content)
        return
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
