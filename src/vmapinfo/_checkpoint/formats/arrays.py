"""Files of named arrays without a pickle: safetensors, and ``numpy.savez``."""

from __future__ import annotations

import re
import sys
from math import prod
from typing import Any
from zipfile import ZipInfo

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from vmapinfo._checkpoint.formats import Format, Reader
from vmapinfo._checkpoint.io import Archive, Source, natural_key, parsing
from vmapinfo._checkpoint.quantized import unpack_4bit
from vmapinfo._checkpoint.tensors import dtype_named, encoded, find_dtype, stored, without_values
from vmapinfo._checkpoint.unpickle import Decoder, Record, Skipped
from vmapinfo._summary.layer import free_name

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "BOOL": "bool",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_FLOAT4 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def _read_safetensors(source: Source, reader: Reader) -> Any:
    """The length of a JSON header, the header, and the data.

    The library is not used: it does not give the offsets, and refuses dtypes newer than itself.
    """
    head = source.read(0, 9)
    if head[4:] != b"\0\0\0\0{":
        return NotImplemented
    length = int.from_bytes(head[:8], "little")
    header = source.part(8, length).json()
    if "DCP_SHARDING_INFO" in (header.pop("__metadata__", None) or ()):
        message = f"{source.name} may hold only one rank's slices; consolidate the checkpoint."
        reader.note("uncounted-weights", message)
    content = {}
    for name in sorted(header, key=natural_key):
        start, stop = header[name]["data_offsets"]
        data = source.part(8 + length + start, stop - start)
        content[name] = _safetensor(data, header[name]["shape"], header[name]["dtype"])
    return content


def _safetensor(data: Source, shape: list[int], dtype: str) -> Tensor:
    if dtype in _DTYPES:
        return stored(data, shape, dtype_named(_DTYPES[dtype]), sys.byteorder == "big")
    if dtype == "F4":
        pairs = stored(data, [(prod(shape) + 1) // 2], torch.uint8)
        values = unpack_4bit(pairs, torch.tensor(_FLOAT4, device="cpu"), prod(shape), (0, 4))
        return encoded(values.view(shape), "float4_e2m1fn", data.size)
    name = dtype.lower().replace("f6_", "float6_")  # torch has neither these nor any newer one
    return encoded(without_values(shape, torch.float32), name, data.size)


def _read_npz(archive: Archive, reader: Reader) -> Any:
    """A zip archive of arrays, each with a short header."""
    if not archive.files or not all(info.filename.endswith(".npy") for info in archive.files):
        return NotImplemented
    content: dict[str, Any] = {}
    for info in sorted(archive.files, key=lambda info: list(map(natural_key, _steps(info)))):
        key = free_name(".".join(_steps(info)) or "_", content)
        with parsing(f"{info.filename} in {archive.source.name}"):
            content[key] = _array(archive.member(info))
    return content


def _steps(info: ZipInfo) -> list[str]:
    """Slashes separate layers in the keys of JAX's libraries and of TensorFlow."""
    return re.findall(r"[^/\\.]+", info.filename.removesuffix(".npy"))


def _array(source: Source) -> Any:
    stream: Any = source.stream()
    header: Any = npy.read_array_header_2_0
    if npy.read_magic(stream) == (1, 0):
        header = npy.read_array_header_1_0
    shape, by_column, kind = header(stream)
    if (dtype := find_dtype(kind.name)) is None:
        return Skipped(f"an array of {kind}", may_be_weights=kind.kind in "OVf")
    data = source.part(stream.tell(), source.size - stream.tell())
    tensor = stored(data, shape[::-1] if by_column else shape, dtype, not kind.isnative)
    return tensor.permute(*reversed(range(len(shape)))) if by_column else tensor


def _scalar(found: Record, decode: Decoder) -> Any:
    """A layer's size is often a NumPy number, as a space gives it. Other scalars are dropped."""
    kind, data = found.args
    if not re.fullmatch(r"[biuf][1248]", code := str(kind.args[0])):
        return None
    if isinstance(data, Record):  # protocol 2 saves bytes as a text to encode
        data = data.args[0]
    data = data.encode("latin1") if isinstance(data, str) else data
    return np.frombuffer(data, np.dtype(code).newbyteorder(kind.state[1])).item()


SAFETENSORS = Format(read_file=_read_safetensors)
NUMPY = Format(
    read_archive=_read_npz,
    rebuilds={"numpy.core.multiarray.scalar": _scalar, "numpy._core.multiarray.scalar": _scalar},
)
