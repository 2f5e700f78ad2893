"""Where vmap keeps the dimensions that it hides from a function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_functorch: Any = torch._C._functorch


def hidden_dims_first(tensor: Tensor) -> tuple[Tensor, list[int]]:
    """The tensor with a leading dimension for each vmap over it, and those vmaps' levels."""
    levels: list[int] = []
    dims: list[int] = []
    while _functorch.is_functorch_wrapped_tensor(tensor):
        if _functorch.is_batchedtensor(tensor):
            dim = _functorch.maybe_get_bdim(tensor)
            dims = [dim, *(inner + (inner >= dim) for inner in dims)]
            levels.insert(0, _functorch.maybe_get_level(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.movedim(dims, list(range(len(dims)))), levels
