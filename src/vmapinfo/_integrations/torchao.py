"""torchao, whose weights are tensor subclasses that report the dtype they were quantized from."""

from __future__ import annotations

import re
from typing import Any

from torch import Tensor, nn

from vmapinfo._compat.tensors import inner_bytes, innermost_tensors
from vmapinfo._resolve.ledger import encoding_of
from vmapinfo._resolve.tree import Encoding, dtype_name

# Classes that pack several values into an element of another dtype say so only in their names.
_PACKED = re.compile(r"NF4|NVFP4|Int4")


def _encoding(tensor: Any, layer: nn.Module | None) -> Encoding | None:
    kind = type(tensor)
    if not (kind.__module__.startswith("torchao.") and hasattr(kind, "__tensor_flatten__")):
        return None
    inner = getattr(tensor, "original_weight_tensor", tensor)  # under quantized activations
    values = max(innermost_tensors(tensor), key=Tensor.numel)
    packed = _PACKED.search(type(inner).__name__)
    dtype = packed[0].lower() if packed else getattr(inner, "elem_dtype", values.dtype)
    decode = getattr(inner, "get_original_weight", inner.dequantize)
    has_decoder = (
        hasattr(inner, "get_original_weight") or type(inner).dequantize is not Tensor.dequantize
    )
    return Encoding(
        tuple(tensor.shape), dtype_name(dtype), inner_bytes(tensor), decode if has_decoder else None
    )


def register() -> None:
    encoding_of.add(_encoding)
