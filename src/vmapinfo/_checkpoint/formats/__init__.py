"""What a format is, and the reader that tries formats in turn. ``checkpoint.open`` lists them all.

No format imports the library that writes it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.words import listed
from vmapinfo._checkpoint.io import ZIP_MAGIC, Archive, Folder, Source, on_disk, parsing, unzipped
from vmapinfo._checkpoint.unpickle import Decoder, Rebuild
from vmapinfo._summary.layer import Note

_KINDS = (
    "a torch.save, TorchScript, safetensors, .npz or Stable-Baselines3 file, a Hugging Face "
    "folder, a saved TensorDict, or what torch.distributed.checkpoint or torchrl.checkpoint wrote"
)
_HINTS = {
    b"{": "It looks like JSON: a saved summary opens with Summary.from_json.",
    b"version https://git-lfs": "It is a Git LFS pointer: run git lfs pull.",
    b"\x80": "It looks like a plain pickle, which is never opened: use torch.save.",
    b"\x1f\x8b": "It is compressed with gzip: unpack it first.",
    b"\x93NUMPY": "It is one array without a name: use numpy.savez.",
}


@dataclass(frozen=True)
class Format:
    """All that one format contributes. Every part is optional.

    The readers return nested dicts of saved tensors, or NotImplemented for another format.
    """

    read_archive: Callable[[Archive, Reader], Any] | None = None
    """Reads a zip archive whose members' names are keys, and no paths."""
    read_folder: Callable[[Folder, Reader], Any] | None = None
    """Reads a folder or a zip archive."""
    read_file: Callable[[Source, Reader], Any] | None = None
    """Reads any other file."""
    read_in_folder: Callable[[Folder, str, Reader], Any] | None = None
    """Sees the file that the user named before ``read_file``: it may be an index or a shard."""
    rebuilds: Mapping[str, Rebuild] = field(default_factory=dict)
    """What to make of a pickle's classes and functions, by their names."""


class Reader:
    """Reads one checkpoint by asking the formats in order, and collects their notes."""

    def __init__(self, formats: Sequence[Format]) -> None:
        self.notes: list[Note] = []
        self._formats = formats
        self._rebuilds = {name: make for f in formats for name, make in f.rebuilds.items()}

    def read(self, path: Path) -> Any:
        """The content of a file or folder, as nested dicts of saved tensors."""
        if path.is_dir():
            return self._read_folder(Folder(path))
        if not path.exists():
            raise FileNotFoundError(f"there is no file {path}")
        if not path.is_file():
            raise InvalidInputError(
                f"{path} is a pipe or a device; save the checkpoint to a file first"
            )
        readers = (f.read_in_folder for f in self._formats)
        content = self._first(readers, path, Folder(path.parent), path.name)
        return self.read_file(on_disk(path)) if content is NotImplemented else content

    def read_file(self, source: Source) -> Any:
        head = source.read(0, 32)
        if not head:
            raise InvalidInputError(f"{source.name} is empty; save or copy it again")
        if head.startswith(ZIP_MAGIC):
            return self._read_archive(Archive(source))
        content = self._first((f.read_file for f in self._formats), source.name, source)
        if content is NotImplemented:
            start = head.lstrip(b"\xef\xbb\xbf \r\n")
            hint = "".join(f" {hint}" for mark, hint in _HINTS.items() if start.startswith(mark))
            raise InvalidInputError(f"{source.name} is not a checkpoint, that is, {_KINDS}.{hint}")
        return content

    def decode(self, records: Any) -> Any:
        return Decoder(self._rebuilds)(records)

    def note(self, code: str, message: str) -> None:
        self.notes.append(Note(code, "", message))

    def _read_archive(self, archive: Archive) -> Any:
        name = archive.source.name
        content = self._first((f.read_archive for f in self._formats), name, archive)
        if content is NotImplemented:
            content = self._first((f.read_folder for f in self._formats), name, unzipped(archive))
        if content is NotImplemented:
            held = listed([info.filename for info in archive.files]) or "nothing"
            raise InvalidInputError(
                f"{name} is a zip archive, but not a checkpoint, that is, {_KINDS}. It holds "
                f"{held}. If the checkpoint is in there, unpack it first, and give that file."
            )
        return content

    def _read_folder(self, folder: Folder) -> Any:
        content = self._first((f.read_folder for f in self._formats), folder.path, folder)
        if content is NotImplemented:
            held = f"It holds {listed(folder.names())}" if folder.names() else "It is empty"
            raise InvalidInputError(
                f"the folder {folder.path} is not a checkpoint: it has no model.safetensors, "
                f"index, meta.json, manifest.json or .metadata. {held}. Give the checkpoint itself."
            )
        return content

    def _first(self, readers: Iterable[Any], name: object, *arguments: Any) -> Any:
        with parsing(name):
            for read in filter(None, readers):
                if (content := read(*arguments, self)) is not NotImplemented:
                    return content
        return NotImplemented
