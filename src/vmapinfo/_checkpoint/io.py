"""Lazy reading of bytes and folders, on disk or inside a zip archive.

No file stays open, and none is mapped: mapped pages count as the process's memory, and kill it if
a training run rewrites the file.
"""

from __future__ import annotations

import io
import json
import os
import re
import shutil
import struct
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PureWindowsPath
from tokenize import TokenError
from typing import IO, Any

from vmapinfo._base.errors import InvalidInputError

ZIP_MAGIC = b"PK\x03\x04"
MAX_DEPTH = 100
_MAX_JSON_BYTES = 2**28
_SMALL_BYTES = 2**16
_MAC = "__MACOSX/"  # what the Finder adds to an archive
_MALFORMED = (
    ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError, EOFError,
    SyntaxError, TokenError,  # NumPy parses an array's header as Python
    struct.error, zlib.error, zipfile.BadZipFile,
)  # fmt: skip


def damaged(name: object, detail: object) -> InvalidInputError:
    reason = str(detail).strip().partition("\n")[0][:200]
    return InvalidInputError(f"{name} is truncated or damaged ({reason}); save or copy it again")


def too_deep() -> InvalidInputError:
    return InvalidInputError(
        f"the checkpoint is nested deeper than {MAX_DEPTH} levels; save a part of it"
    )


@contextmanager
def parsing(name: object) -> Iterator[None]:
    """Reports the errors that malformed content causes as damage to the file ``name``."""
    try:
        yield
    except InvalidInputError:
        raise
    except RecursionError:
        raise too_deep() from None
    except _MALFORMED as error:
        raise damaged(name, f"no {error}" if type(error) is KeyError else error) from error


def natural_key(name: str) -> list[Any]:
    """Sorts layer 2 before layer 10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d{1,18})", name))]


@dataclass(frozen=True)
class Source:
    """A file, or a range of one. ``fill(offset, buffer)`` copies its bytes into the buffer."""

    name: str
    size: int
    fill: Callable[[int, memoryview], None]

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        buffer = bytearray(self.size - start if size is None else min(size, self.size - start))
        self.fill(start, memoryview(buffer))
        return bytes(buffer)

    def part(self, start: int, size: int, name: str = "") -> Source:
        if not 0 <= start <= start + size <= self.size:
            raise damaged(self.name, f"it has {self.size:,} bytes, and needs {start + size:,}")
        return Source(name or self.name, size, lambda at, buffer: self.fill(start + at, buffer))

    def stream(self) -> IO[bytes]:
        return io.BufferedReader(_Stream(self))

    def json(self) -> Any:
        with parsing(self.name):
            if self.size > _MAX_JSON_BYTES:
                raise ValueError("it is too large")
            return json.loads(self.read())  # given bytes, it accepts a BOM, UTF-16 and UTF-32


class _Stream(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._source.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = memoryview(buffer)[: max(0, self._source.size - self._position)]
        self._source.fill(self._position, wanted)
        self._position += len(wanted)
        return len(wanted)


def on_disk(path: Path) -> Source:
    first = path.stat()
    version = (first.st_mtime_ns, first.st_size)

    def fill(offset: int, buffer: memoryview) -> None:
        with path.open("rb") as file:
            file.seek(offset)
            count, now = file.readinto(buffer), os.fstat(file.fileno())
        if count < len(buffer) or (now.st_mtime_ns, now.st_size) != version:
            raise InvalidInputError(
                f"{path} changed while it was read; wait until it has been saved"
            )

    return Source(str(path), first.st_size, fill)


@dataclass
class Folder:
    """A folder on disk. File names come from untrusted content, so none may lead out of it."""

    path: Path

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path), key=natural_key) if os.path.isdir(self.path) else []

    def folder(self, name: str) -> Folder:
        return replace(self, path=self._inside(name))

    def file(self, name: str) -> Source | None:
        path = self._inside(name)
        return on_disk(path) if os.path.isfile(path) else None

    def require(self, name: str) -> Source:
        if (source := self.file(name)) is None:
            raise damaged(self.path, f"{name} is missing")
        return source

    def _inside(self, name: str) -> Path:
        as_on_windows = PureWindowsPath(name)  # which knows both separators, and drives
        if as_on_windows.anchor or ".." in as_on_windows.parts:
            raise InvalidInputError(
                f"{self.path} refers to {name!r}, outside of its folder, which is never read. "
                "Put that file into the folder, and name it so."
            )
        return self.path.joinpath(*as_on_windows.parts)


class Archive:
    """A zip file's members. Compressed ones are unpacked on demand, into one temporary file."""

    def __init__(self, source: Source) -> None:
        self.source, self.root = source, Path(source.name)
        try:
            self.zip = zipfile.ZipFile(source.stream())
        except _MALFORMED:
            raise damaged(source.name, "its zip directory is missing") from None
        listed = self.zip.infolist()
        self.files = [info for info in listed if not (info.is_dir() or _MAC in info.filename)]
        # In a truncated file, zipfile may find the directory of an archive that is inside it.
        if min((info.header_offset for info in listed), default=0) != 0:
            raise damaged(source.name, "its zip directory is missing")
        self.members = {self.root / info.filename: info for info in self.files}
        self.listing: dict[Path, set[str]] = {}
        for path in self.members:
            while path != self.root and path != path.parent:
                self.listing.setdefault(path.parent, set()).add(path.name)
                path = path.parent
        self._unpacked_at: dict[zipfile.ZipInfo, int] = {}

    def member(self, info: zipfile.ZipInfo) -> Source:
        path = self.root / info.filename
        if info.flag_bits & 1:
            raise InvalidInputError(f"{self.source.name} is encrypted; unpack it first")
        if info.compress_type != zipfile.ZIP_STORED:
            return Source(str(path), info.file_size, lambda at, into: self._unpack(info, at, into))
        header = self.source.part(info.header_offset, 30).read()
        if not header.startswith(ZIP_MAGIC):
            raise damaged(path, "it is not where the zip directory says")
        start = info.header_offset + len(header) + sum(struct.unpack("<HH", header[26:]))
        return self.source.part(start, info.file_size, str(path))

    @cached_property
    def _spool(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def _unpack(self, info: zipfile.ZipInfo, offset: int, buffer: memoryview) -> None:
        with parsing(self.root / info.filename):
            if info not in self._unpacked_at:
                with self.zip.open(info) as packed:
                    if offset + len(buffer) <= _SMALL_BYTES:
                        buffer[:] = packed.read(offset + len(buffer))[offset:]
                        return
                    start = self._spool.seek(0, os.SEEK_END)
                    shutil.copyfileobj(packed, self._spool)
                    self._unpacked_at[info] = start
            self._spool.seek(self._unpacked_at[info] + offset)
            buffer[:] = self._spool.read(len(buffer))


@dataclass
class _ZipFolder(Folder):
    archive: Archive

    def names(self) -> list[str]:
        return sorted(self.archive.listing.get(self.path, ()), key=natural_key)

    def file(self, name: str) -> Source | None:
        info = self.archive.members.get(self._inside(name))
        return self.archive.member(info) if info else None


def unzipped(archive: Archive) -> Folder:
    """The archive's content; if that is one folder, as torch.save writes it, then that folder."""
    top = _ZipFolder(archive.root, archive)
    names = top.names()
    return top.folder(names[0]) if len(names) == 1 and top.folder(names[0]).names() else top
