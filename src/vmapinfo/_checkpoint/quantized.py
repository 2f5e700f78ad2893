"""Quantized weights. Each library's parts are joined into one weight that reads as float32."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from math import prod
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from vmapinfo._base.words import listed
from vmapinfo._checkpoint.tensors import Box, computed, encoded, saved_encoding, without_values
from vmapinfo._compat.containers import tensors_in
from vmapinfo._resolve.tree import Encoding, dtype_name
from vmapinfo._summary.layer import Note
from vmapinfo._values.blocks import fetch, is_readable

_BITSANDBYTES_MARK = ".quant_state.bitsandbytes__"
_BITSANDBYTES_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_QUANTO_SCALES = {"input_scale", "output_scale"}
_TORCHAO_4BIT = re.compile(r"NF4|NVFP4|Int4")  # only the class says that these are packed
_TORCHAO_AFFINE = ("Int8Tensor", "Float8Tensor", "IntxUnpackedToInt8Tensor")
_PACKED = re.compile(r"(^|\.)(qweight|weight_packed|\w+_proj_blocks|W_q)$")
_SCALE = re.compile(r"weight_(global_)?scale(_inv|_2)?|weight_shape|weight_zero_point")


def join_parts(state: dict[str, Any], notes: list[Note]) -> None:
    """Rewrites a state dict in place, so that each quantized weight is one entry."""
    # GPTQ, AWQ, HQQ, MXFP4 and compressed-tensors keep their bit widths outside of the weights.
    if found := [key for key in state if _PACKED.search(key)]:
        message = f"each element of {listed(found, 2)} packs several weights, and counts as one."
        notes.append(Note("uncounted-weights", "", message))
    _join_bitsandbytes(state)
    _join_quanto(state)
    _rename_packed_params(state)
    _join_torchao(state, notes)


def is_scale(name: str, tensor: Tensor, siblings: dict[str, Tensor]) -> bool:
    """Whether a quantizer saved this tensor beside the other tensors of its layer."""
    weight = siblings.get("weight")
    if name == "scale":  # torch.ao
        return "zero_point" in siblings or (weight is not None and bool(saved_encoding(weight)))
    if _SCALE.fullmatch(name):
        return "weight_packed" in siblings or (weight is not None and weight.element_size() == 1)
    return (
        (name in ("scales", "qzeros") and "qweight" in siblings)
        or (name == "input_scale" and "weight_scale" in siblings)
        or (name in _QUANTO_SCALES and siblings.keys() >= _QUANTO_SCALES and not tensor.dim())
    )


def dequantized(
    data: Tensor, scale: Tensor, zero: Tensor | None = None, block: Sequence[int] = ()
) -> Tensor:
    """``(data - zero) * scale``, where one scale serves each ``block`` of the data."""
    if scale.numel() == 1:
        scale = scale.view([1] * data.dim())
        zero = None if zero is None else zero.view(scale.shape)
    parts = [data, scale] if zero is None else [data, scale, zero]
    if scale.dim() != data.dim() or not all(map(is_readable, parts)):
        return without_values(data.shape, torch.float32)
    block = block or [-(-n // max(m, 1)) for n, m in zip(data.shape, scale.shape, strict=True)]

    def spread(coarse: Tensor, box: Box) -> Tensor:
        sides = list(zip(box, block, strict=True))
        values = fetch(coarse[tuple(slice(s.start // b, -(-s.stop // b)) for s, b in sides)])
        for dim, (side, size) in enumerate(sides):
            if values.shape[dim] > 1 and size > 1:
                values = values.float().repeat_interleave(size, dim)
                values = values.narrow(dim, side.start % size, side.stop - side.start)
        return values.float()

    def read(box: Box) -> Tensor:
        values = fetch(data[box]).float()
        return (values if zero is None else values - spread(zero, box)) * spread(scale, box)

    return computed(data.shape, torch.float32, read)


def unpack_4bit(data: Tensor, table: Tensor, count: int, shifts: tuple[int, int]) -> Tensor:
    """``count`` values from a table of 16, whose indices lie two to a byte, at these shifts."""

    def read(box: Box) -> Tensor:
        start, stop = box[0].start, box[0].stop
        pairs = fetch(data[start // 2 : (stop + 1) // 2])
        indices = torch.stack([(pairs >> shift) & 15 for shift in shifts], 1).flatten()
        return fetch(table)[indices[start % 2 :][: stop - start].int()]

    return computed((count,), torch.float32, read)


def _mapped(tensor: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    return computed(tensor.shape, torch.float32, lambda box: change(fetch(tensor[box])))


def _join_bitsandbytes(state: dict[str, Any]) -> None:
    """bitsandbytes: a weight's bytes, with its scales and its real shape under keys beside it."""
    for key in list(state):
        name, is_4bit, _ = key.partition(_BITSANDBYTES_MARK)
        if is_4bit and {name, f"{name}.absmax", f"{name}.quant_map"} <= state.keys():
            settings = json.loads(bytes(fetch(state.pop(key)).tolist()))
            parts = {part: state.pop(f"{name}.{part}", None) for part in _BITSANDBYTES_PARTS}
            state[name] = _bitsandbytes_4bit(state[name], settings, parts)
        elif key.rpartition(".")[2] == "SCB" and (name := f"{key[:-3]}weight") in state:
            state.pop(f"{name}_format", None)
            data, largest = state[name], state.pop(key)
            weight = dequantized(data, _mapped(largest, lambda values: values / 127)[:, None])
            state[name] = encoded(weight, "int8", data.nbytes + largest.nbytes)


def _bitsandbytes_4bit(data: Tensor, settings: dict[str, Any], parts: dict[str, Any]) -> Tensor:
    largest = parts["absmax"]
    if parts["nested_absmax"] is not None:  # the scales are quantized too
        codes = _mapped(largest, lambda indices: fetch(parts["nested_quant_map"])[indices.int()])
        centred = dequantized(codes, parts["nested_absmax"], block=[settings["nested_blocksize"]])
        largest = _mapped(centred, lambda values: values + settings["nested_offset"])
    count = prod(settings["shape"])
    values = unpack_4bit(data.flatten().view(torch.uint8), parts["quant_map"], count, (4, 0))
    weight = dequantized(values, largest, block=[settings["blocksize"]]).view(settings["shape"])
    nbytes = sum(part.nbytes for part in (data, *parts.values()) if part is not None)
    return encoded(weight, settings["quant_type"], nbytes)


def _join_quanto(state: dict[str, Any]) -> None:
    """optimum-quanto: weight._data with its _scale, and below 8 bits a _shift."""
    for name in [key.removesuffix("._scale") for key in state if key.endswith("weight._scale")]:
        if f"{name}._data" in state:
            data, scale = state.pop(f"{name}._data"), state.pop(f"{name}._scale")
            state[name] = encoded(dequantized(data, scale), data.dtype, data.nbytes + scale.nbytes)
        elif {f"{name}._data._data", f"{name}._shift"} <= state.keys():
            parts = [state.pop(f"{name}.{part}") for part in ("_data._data", "_scale", "_shift")]
            state[name] = _quanto_packed(parts, state.get(f"{name.removesuffix('weight')}bias"))


def _quanto_packed(parts: list[Tensor], bias: Tensor | None) -> Tensor:
    """Each row is a group with one scale. The first rows lie in the low bits, and so on up."""
    data, scale, shift = parts
    bits = 4 if len(data) == (len(scale) + 1) // 2 else 2

    def read(box: Box) -> Tensor:
        rows, found = box[0], []
        for level in range(rows.start // len(data), (rows.stop - 1) // len(data) + 1):
            first = level * len(data)
            own = slice(max(rows.start - first, 0), rows.stop - first)
            found.append((fetch(data[(own, *box[1:])]) >> bits * level) & (2**bits - 1))
        values, step, zero = torch.cat(found).float(), fetch(scale[rows]), fetch(shift[rows])
        return values * step - zero if zero.is_floating_point() else (values - zero) * step

    weight = computed((len(scale), *data.shape[1:]), torch.float32, read)
    if bias is not None and len(bias) != len(weight):  # only the bias tells the groups' layout
        weight = weight.view(len(bias), -1)
    return encoded(weight, f"int{bits}", sum(part.nbytes for part in parts))


def _rename_packed_params(state: dict[str, Any]) -> None:
    """torch.ao: gives a packed layer's weight and bias their usual names."""
    if not any("_packed_params." in key for key in state):
        return
    for key in list(state):  # each is put back, to keep their order
        value = state.pop(key)
        layer, _, rest = key.partition("_packed_params.")
        if rest == "_packed_params" and isinstance(value, tuple):
            state[f"{layer}weight"], state[f"{layer}bias"] = value
        else:
            state[f"{layer}weight" if rest == "_packed_weight" else key] = value


def torchao_weight(kind: str, claimed: Tensor, attributes: dict[str, Any]) -> Tensor:
    """torchao pickles a tensor subclass that holds the quantized data and its scales."""
    # Tied weights are saved as two wrappers around the same data.
    data = tensors_in(attributes.values())[0]
    made: WeakValueDictionary[object, Tensor] = vars(data.untyped_storage()).setdefault(
        "_vmapinfo_wrappers", WeakValueDictionary()
    )
    key = (data.storage_offset(), data.stride(), claimed.shape)
    weight = _from_parts(attributes, claimed, kind.endswith(_TORCHAO_AFFINE), kind)
    return made.setdefault(key, weight)


def _from_parts(parts: dict[str, Any], claimed: Tensor, is_affine: bool, kind: str = "") -> Tensor:
    sizes = [
        saved_encoding(part) or Encoding(part.shape, dtype_name(part.dtype), part.nbytes)
        for part in tensors_in(parts.values())
    ]
    largest = max(sizes, key=lambda size: size.nbytes)
    data, scale, zero = (parts.get(name) for name in ("qdata", "scale", "zero_point"))
    weight = without_values(claimed.shape, torch.float32)
    if is_affine and data is not None and scale is not None and data.shape == claimed.shape:
        weight = dequantized(data, scale, zero)
    dtype = narrow[0].lower() if (narrow := _TORCHAO_4BIT.search(kind)) else largest.dtype
    return encoded(weight, dtype, sum(size.nbytes for size in sizes))


def _join_torchao(state: dict[str, Any], notes: list[Note]) -> None:
    """In safetensors, the parts of ``weight`` are ``_weight_qdata``, ``_weight_scale``, …."""
    for key in [key for key in state if key.endswith("_qdata")]:
        start = key.removesuffix("qdata")
        layer, dot, name = start.rpartition(".")
        if not name.startswith("_"):
            continue
        parts = {k[len(start) :]: state.pop(k) for k in list(state) if k.startswith(start)}
        data, path = parts["qdata"], layer + dot + name[1:-1]
        is_plain = data.element_size() == 1 and data.dtype.is_signed
        state[path] = _from_parts(parts, data, is_plain)
        if not is_plain:
            message = "it may pack several values into an element, which counts as one."
            notes.append(Note("uncounted-weights", "", f"{path}: {message}"))
