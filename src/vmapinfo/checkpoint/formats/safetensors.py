"""safetensors: the length of a JSON header, the header, and the data.

The library does not give the offsets, and refuses dtypes newer than itself.
"""

from __future__ import annotations

import sys
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo.checkpoint.readers import FILE_READERS
from vmapinfo.checkpoint.sources import Source, natural
from vmapinfo.checkpoint.tensors import dtype_named, encoded, nibbles, stored, without_values
from vmapinfo.layer import Note

_DTYPES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "BOOL": "bool",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
_FLOAT4 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def read_file(source: Source, notes: list[Note]) -> Any:
    head = source.read(0, 9)
    if head[4:] != b"\0\0\0\0{":
        return NotImplemented
    length = int.from_bytes(head[:8], "little")
    header = source.part(8, length).json()
    if "DCP_SHARDING_INFO" in (header.pop("__metadata__", None) or ()):
        message = f"{source.name} may hold only one rank's slices; consolidate the checkpoint."
        notes.append(Note("uncounted-weights", "", message))
    content = {}
    for name in sorted(header, key=natural):
        start, stop = header[name]["data_offsets"]
        data = source.part(8 + length + start, stop - start)
        content[name] = _tensor(data, header[name]["shape"], header[name]["dtype"])
    return content


def _tensor(data: Source, shape: list[int], dtype: str) -> Tensor:
    if dtype in _DTYPES:
        return stored(data, shape, dtype_named(_DTYPES[dtype]), sys.byteorder == "big")
    if dtype == "F4":
        pairs = stored(data, [(prod(shape) + 1) // 2], torch.uint8)
        values = nibbles(pairs, torch.tensor(_FLOAT4, device="cpu"), prod(shape), (0, 4))
        return encoded(values.view(shape), "float4_e2m1fn", data.size)
    name = dtype.lower().replace("f6_", "float6_")  # torch has neither these nor any newer one
    return encoded(without_values(shape, torch.float32), name, data.size)


FILE_READERS.append(read_file)
