"""Reads the names, shapes and dtypes in a saved file, and none of its values."""

from __future__ import annotations

import pickle
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from vmapinfo.checkpoint.folders import damaged, natural, read_folder, read_trainer, stand_in
from vmapinfo.errors import UnfitError

_KINDS = "a torch.save state dict, a safetensors file or a saved TensorDict folder"
_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_SAFETENSORS_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "BOOL": "bool",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2",
}  # fmt: skip
# Settings and counters that training checkpoints carry. They are replaced, never built.
_BYSTANDERS = re.compile(
    r"argparse\.Namespace|types\.SimpleNamespace|typing\.Any|builtins\.(dict|list|int|float|str)"
    r"|(numpy|omegaconf|pathlib|datetime)\..*|torch\.torch_version\.TorchVersion"
)
_CONTAINERS: dict[str, Any] = {
    "collections.defaultdict": lambda *_: {},
    "collections.deque": lambda *_: [],
}


class _Ignored:
    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read(path: Path) -> Any:
    """The file's content as nested dicts, with tensors that need not have values."""
    if path.is_dir():
        return read_folder(path)
    if not path.exists():
        raise FileNotFoundError(f"there is no file {path}")
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        raise UnfitError(f"{path} is empty; save or copy it again")
    if head.startswith(b"PK\x03\x04"):
        return _read_archive(path)
    if head.startswith(b"\x80") and _LEGACY_MAGIC in head:
        return _load(path, map_location="cpu")
    if head[8:9] == b"{" and head[5:8] == b"\0\0\0":
        return _read_safetensors(path)
    hint = ""
    if head.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{"):
        hint = " It looks like JSON: a saved summary opens with Summary.from_json."
    elif head.startswith(b"version https://git-lfs"):
        hint = " It is a Git LFS pointer: run git lfs pull."
    elif head.startswith(b"\x80"):
        hint = " It looks like a plain pickle, which is never opened: use torch.save."
    raise UnfitError(f"{path} is not a checkpoint, that is, {_KINDS}.{hint}")


def _read_archive(path: Path) -> Any:
    try:
        with zipfile.ZipFile(path) as archive:
            if "manifest.json" in archive.namelist():
                return read_trainer(zipfile.Path(archive))
            names = [name.rpartition("/")[2] for name in archive.namelist()]
    except zipfile.BadZipFile:
        raise damaged(path, "its zip directory is missing") from None
    if "constants.pkl" in names:
        raise UnfitError(
            f"{path} is a TorchScript program, not a state dict. If you trust it, use "
            "summarize(torch.jit.load(file))."
        )
    if "data.pkl" not in names:
        raise UnfitError(f"{path} is a zip archive, but not a checkpoint, that is, {_KINDS}")
    try:
        foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    except Exception as error:
        raise (_unsafe(path) if "operand" in str(error) else damaged(path, error)) from None
    allowed: list[Any] = []
    for name in sorted(foreign):
        if name.startswith("torch.nn.parameter.Uninitialized"):
            allowed.append(getattr(torch.nn.parameter, name.rpartition(".")[2], _Ignored))
        elif name in _CONTAINERS or _BYSTANDERS.fullmatch(name):
            allowed.append((_CONTAINERS.get(name, _Ignored), name))
        else:
            raise _pickled(path, name)
    with torch.serialization.safe_globals(allowed):
        return _load(path, map_location="cpu", mmap=True)  # mapped, and never touched


def _load(path: Path, **options: Any) -> Any:
    try:
        return torch.load(path, weights_only=True, **options)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise _pickled(path, named[1]) from None
        if "zipfile format" in str(error):
            raise UnfitError(
                f"{path} is in torch's pre-1.6 format, which this torch no longer reads safely. "
                "If you trust it, load it and save it again."
            ) from None
        raise _unsafe(path) from None
    except Exception as error:
        raise damaged(path, error) from None


def _unsafe(path: Path) -> UnfitError:
    return UnfitError(
        f"{path} cannot be read safely: it uses another pickle_protocol, holds more than plain "
        "data, or is damaged. Save model.state_dict() with torch.save's default settings."
    )


def _pickled(path: Path, name: str) -> UnfitError:
    return UnfitError(
        f"{path} holds a pickled model or other object ({name}), which is not opened, because "
        "that could run code. Save model.state_dict() instead; or, if you trust the file, load it "
        "yourself and call summarize on the model."
    )


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="pt") as file:  # type: ignore[no-untyped-call, unused-ignore]
            parts = {name: file.get_slice(name) for name in sorted(file.keys(), key=natural)}
            return {
                name: stand_in(
                    part.get_shape(), _SAFETENSORS_DTYPES.get(part.get_dtype(), part.get_dtype())
                )
                for name, part in parts.items()
            }
    except (SafetensorError, ValueError) as error:
        raise damaged(path, error) from None
