"""``torch.ao.quantization``: quantized tensors, and layers that save them packed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from vmapinfo.checkpoint.entries import BUFFER_RULES, STATE_RULES
from vmapinfo.checkpoint.formats.torch_save import view_of
from vmapinfo.checkpoint.pickles import Decode, Record, Skipped, rebuilds
from vmapinfo.checkpoint.tensors import encoded, saved_encoding, scaled, without_values
from vmapinfo.layer import Note

_NARROW_BITS = {"quint4x2": 4, "quint2x4": 2}


@rebuilds("torch._utils._rebuild_qtensor")
def _quantized(found: Record, decode: Decode) -> Tensor:
    storage, offset, shape, strides, (_, scale, zero, *axis) = map(decode, found.args[:5])
    dtype = found.args[0].args[0].lower()
    if bits := _NARROW_BITS.get(dtype):
        weight = without_values(shape, torch.float32)
        return encoded(weight, dtype, weight.numel() * bits // 8)
    data = view_of(storage, offset, shape, strides)
    scale, zero = (
        part if isinstance(part, Tensor) else torch.tensor(part, device="cpu")
        for part in (scale, zero)
    )
    along = [size if [dim] == axis else 1 for dim, size in enumerate(shape)]
    return encoded(scaled(data, scale.view(along), zero.view(along)), dtype, data.nbytes)


@rebuilds("torch.ScriptObject", "torch._C.ScriptObject")
def _script_object(found: Record, decode: Decode) -> Skipped:
    return Skipped("packed weights of a recurrent layer", may_be_weights=True)


def unpack(state: dict[str, Any], notes: list[Note]) -> None:
    """Gives a packed layer's weight and bias their usual names."""
    if not any("_packed_params." in key for key in state):
        return
    for key in list(state):  # each is put back, to keep their order
        value = state.pop(key)
        layer, _, rest = key.partition("_packed_params.")
        if rest == "_packed_params" and isinstance(value, tuple):
            state[f"{layer}weight"], state[f"{layer}bias"] = value
        else:
            state[f"{layer}weight" if rest == "_packed_weight" else key] = value


def is_output_scale(name: str, tensor: Tensor, siblings: dict[str, Tensor]) -> bool:
    weight = siblings.get("weight")
    is_quantized = "zero_point" in siblings or (weight is not None and saved_encoding(weight))
    return name == "scale" and bool(is_quantized)


STATE_RULES.append(unpack)
BUFFER_RULES.append(is_output_scale)
