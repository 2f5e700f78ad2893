"""``torch.save``, and Stable-Baselines3's archive of such files.

It is a pickle that refers to storages, which lie in a zip archive or, before 1.6, after the pickle.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._checkpoint.formats import Format, Reader
from vmapinfo._checkpoint.io import Folder, Source
from vmapinfo._checkpoint.quantized import dequantized, torchao_weight
from vmapinfo._checkpoint.stand_ins import stand_in
from vmapinfo._checkpoint.tensors import dtype_named, encoded, stored, without_values
from vmapinfo._checkpoint.unpickle import (
    ANY_MODULE,
    Decoder,
    Record,
    Skipped,
    ignore_setting,
    load_records,
    skipped,
)
from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.tensors import negated_view
from vmapinfo._summary.layer import Note

_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_STORAGE_DTYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8",
    "Bool": "bool", "ComplexDouble": "complex128", "ComplexFloat": "complex64", "Untyped": "uint8",
    "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip
_QTENSOR_BITS = {"quint4x2": 4, "quint2x4": 2}
_ONE_RANK = (
    "the figures are the whole model's, but this file has only one rank's slices, so their "
    "values are not read. torch.distributed.checkpoint saves all of them."
)


class _Storage(Record):
    """A storage that the pickle refers to. It gets its tensor once its bytes are found."""

    name = "a storage"
    tensor: Tensor

    def __init__(self, kind: str, length: int) -> None:
        self.kind, self.length = kind, length
        self.dtype = dtype_named(_STORAGE_DTYPES.get(kind, kind))


class _Storages(dict[str, _Storage]):
    def refer(self, reference: Any) -> Any:
        if reference[0] == "module":  # the old format keeps a class's source beside it
            return reference[1]
        _, kind, key, _, length, *_ = reference
        kind = kind.name.rpartition(".")[2].removesuffix("Storage")
        return self.setdefault(key, _Storage(kind, length))


def _read_archive(folder: Folder, reader: Reader) -> Any:
    if folder.file("archive_format"):
        raise InvalidInputError(
            f"{folder.path.parent} is an exported program, not a state dict. If you trust it, use "
            "summarize(torch.export.load(file).module())."
        )
    if not folder.file("data.pkl"):
        return NotImplemented
    return reader.decode(load_archived(folder, "data"))


def load_archived(folder: Folder, name: str) -> Any:
    """The records of one pickle in an archive."""
    order = folder.file("byteorder")
    swap = (order.read().decode() if order else "little") != sys.byteorder
    storages = _Storages()
    content = load_records(folder.require(f"{name}.pkl").stream(), storages.refer)
    for key, storage in storages.items():
        data = folder.require(f"{name}/{key}")
        storage.tensor = stored(data, [storage.length], storage.dtype, swap)
    return content


def _read_legacy(source: Source, reader: Reader) -> Any:
    if not (head := source.read(0, 32)).startswith(b"\x80") or _LEGACY_MAGIC not in head:
        return NotImplemented
    storages, stream = _Storages(), source.stream()
    _magic, _version, _system, content, keys = (
        load_records(stream, storages.refer) for _ in range(5)
    )
    position = stream.tell()
    for storage in (storages[key] for key in keys):
        size = storage.length * storage.dtype.itemsize
        data = source.part(position + 8, size)  # its length comes first
        storage.tensor = stored(data, [storage.length], storage.dtype, sys.byteorder == "big")
        position += 8 + size
    return reader.decode(content)


def _view_of(storage: Tensor, offset: int, shape: Any, strides: Any) -> Tensor:
    last = offset + sum(step * (size - 1) for step, size in zip(strides, shape, strict=True))
    if all(shape) and last >= storage.numel():
        raise ValueError("a tensor reaches past its data")
    return storage.as_strided(shape, strides, offset)


def _tensor(found: Record, decode: Decoder) -> Tensor:
    storage, offset, shape, strides = map(decode, found.args[:4])
    if found.name.endswith("v3"):
        dtype = dtype_named(found.args[6].name)
        storage = storage.view(dtype) if len(storage) else without_values((0,), dtype)
    tensor = _view_of(storage, offset, shape, strides)
    flags = found.args[-1] if isinstance(found.args[-1], dict) else {}
    tensor = tensor.conj() if flags.get("conj") else tensor
    tensor = negated_view(tensor) if flags.get("neg") else tensor
    return tensor.detach().requires_grad_() if found.args[4:5] == (True,) else tensor


def _qtensor(found: Record, decode: Decoder) -> Tensor:
    storage, offset, shape, strides, (_, scale, zero, *axis) = map(decode, found.args[:5])
    dtype = found.args[0].kind.lower()
    if bits := _QTENSOR_BITS.get(dtype):
        weight = without_values(shape, torch.float32)
        return encoded(weight, dtype, weight.numel() * bits // 8)
    data = _view_of(storage, offset, shape, strides)
    scale, zero = (
        part if isinstance(part, Tensor) else torch.tensor(part, device="cpu")
        for part in (scale, zero)
    )
    along = [size if [dim] == axis else 1 for dim, size in enumerate(shape)]
    return encoded(dequantized(data, scale.view(along), zero.view(along)), dtype, data.nbytes)


def _parameter(found: Record, decode: Decoder) -> Any:
    data = decode(found.args[0])
    return nn.Parameter(data, found.args[1] is True) if isinstance(data, Tensor) else data


def _lazy(found: Record, decode: Decoder) -> Tensor:
    is_buffer = found.name.endswith("Buffer")
    return nn.UninitializedBuffer() if is_buffer else nn.UninitializedParameter()


def _meta(found: Record, decode: Decoder) -> Tensor:
    dtype, shape, _, requires_grad = map(decode, found.args[:4])
    return without_values(shape, dtype).requires_grad_(requires_grad)


def _script_object(found: Record, decode: Decoder) -> Skipped:
    return Skipped("packed weights", may_be_weights=True)


def first_argument(found: Record, decode: Decoder) -> Any:
    """For a nested tensor, which has no single shape, that is the flat buffer of its elements."""
    return decode(found.args[0])


def _jagged(found: Record, decode: Decoder) -> Any:
    return decode(found.args[0]["values"])


def _sparse(found: Record, decode: Decoder) -> Tensor:
    parts = decode(found.args[1])
    values = tensors_in(parts)[-1]
    shape = next(part for part in parts if isinstance(part, tuple))
    note = Note("sparse", "", "only the stored values of a sparse weight are counted.")
    claimed = without_values(shape, values.dtype)
    return encoded(claimed, values.dtype, values.nbytes, stored_values=values.numel(), note=note)


def _subclass(found: Record, decode: Decoder) -> Any:
    rebuild, kind, args, state = found.args
    if rebuild.name != "torch._utils._rebuild_wrapper_subclass":
        data = decode(rebuild(*args))
        return data if isinstance(data, Tensor) else skipped(found, decode)
    claimed = without_values(decode(args[2]), decode(args[1]))
    parts = decode(state)
    parts = parts if isinstance(parts, tuple) else (parts,)  # a __dict__, and perhaps __slots__
    attributes = {k: v for part in parts if isinstance(part, dict) for k, v in part.items()}
    inner = tensors_in(attributes.values())
    if kind.name.startswith("torchao.") and inner:
        return torchao_weight(kind.name, claimed, attributes)
    if kind.name.endswith(".DTensor"):  # a rank has all values only of what is replicated
        if (local := attributes["_local_tensor"]).shape == claimed.shape:
            return local
        return encoded(claimed, claimed.dtype, claimed.nbytes, note=Note("sharded", "", _ONE_RANK))
    message = f"a {kind.name} counts with the shape that it claims; its values are not read."
    note = Note("tensor-subclass", "", message)
    return encoded(claimed, claimed.dtype, sum(part.nbytes for part in inner), note=note)


def _read_stable_baselines3(folder: Folder, reader: Reader) -> Any:
    """An archive of ``torch.save`` files. Its pickled settings are not read."""
    is_early = folder.file("data") and folder.file("policy.pth")  # before it saved its version
    if not (is_early or folder.file("_stable_baselines3_version")):
        return NotImplemented
    names = [name for name in folder.names() if name.endswith(".pth")]
    return {name.removesuffix(".pth"): reader.read_file(folder.require(name)) for name in names}


TORCH_SAVE = Format(
    read_folder=_read_archive,
    read_file=_read_legacy,
    rebuilds={
        ANY_MODULE: stand_in,
        _Storage.name: lambda found, _: vars(found)["tensor"],
        "torch._utils._rebuild_tensor": _tensor,
        "torch._utils._rebuild_tensor_v2": _tensor,
        "torch._utils._rebuild_tensor_v3": _tensor,
        "torch._utils._rebuild_qtensor": _qtensor,
        "torch.nn.parameter.Parameter": _parameter,  # as torch 0.4 saved it
        "torch._utils._rebuild_parameter": _parameter,
        "torch._utils._rebuild_parameter_with_state": _parameter,
        "torch._utils._rebuild_meta_tensor_no_storage": _meta,
        "torch._utils._rebuild_device_tensor_from_cpu_tensor": first_argument,
        "torch._utils._rebuild_nested_tensor": first_argument,
        "torch._utils._rebuild_sparse_tensor": _sparse,
        "torch._tensor._rebuild_from_type": _subclass,
        "torch._tensor._rebuild_from_type_v2": _subclass,
        "torch.nested._internal.nested_tensor._rebuild_njt": _jagged,
        "torch.nn.parameter.UninitializedParameter": _lazy,
        "torch.nn.parameter.UninitializedBuffer": _lazy,
        "tensordict.utils._BatchedUninitializedParameter": _lazy,
        "tensordict.utils._BatchedUninitializedBuffer": _lazy,
        "torch.ScriptObject": _script_object,
        "torch._C.ScriptObject": _script_object,
        "torch.Size": lambda found, _: torch.Size(*found.args),
        "torch.device": ignore_setting,
    },
)
STABLE_BASELINES3 = Format(read_folder=_read_stable_baselines3)
