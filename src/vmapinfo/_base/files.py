"""Writes a file whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import stat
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
    if path.exists() and not _is_writable(path):
        raise PermissionError(
            errno.EACCES, "the file is read-only; make it writable, or choose another", str(path)
        )
    return path


def _is_writable(path: Path) -> bool:
    """Replacing a file asks only its folder's permission, and root may write to any file."""
    anyone = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
    return bool(path.stat().st_mode & anyone) and os.access(path, os.W_OK)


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
    except OSError as error:
        if error.errno is None:
            raise
        raise type(error)(error.errno, error.strerror, str(path)) from None  # not the draft's name
    finally:
        with contextlib.suppress(OSError):  # there is no draft, or no way to remove it
            draft.unlink()
