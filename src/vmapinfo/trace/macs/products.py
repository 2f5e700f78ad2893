"""Matrix products: dense, sparse, grouped and trilinear."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo.trace.macs.attention import Args, Keywords

_FLOAT4 = getattr(torch, "float4_e2m1fn_x2", None)  # two values in each element
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_SPARSE = (torch.sparse_coo, *_COMPRESSED)


def product(left: Tensor, right: Any, out: Tensor) -> int | None:
    """Each output element is a sum over the last dimension of ``left``. ``right`` may be packed."""
    if left.layout in _SPARSE or getattr(right, "layout", None) in _SPARSE:
        return _sparse_product(left, right, out)
    return out.numel() * left.size(-1) * (2 if left.dtype is _FLOAT4 else 1)


def _sparse_product(left: Tensor, right: Tensor, out: Tensor) -> int | None:
    """Only stored values are multiplied. The meta device stores none."""
    if left.is_meta or not left.numel() * right.numel():
        return None if left.is_meta else 0
    if left.layout in _SPARSE and right.layout in _SPARSE:
        return int((_stored_along(left, 1) * _stored_along(right, 0)).sum())
    sparse = left if left.layout in _SPARSE else right
    return out.numel() * left.size(-1) * stored(sparse) // sparse.numel()


def stored(sparse: Tensor) -> int:
    return (sparse._values() if sparse.is_sparse else sparse.values()).numel()


def _stored_along(matrix: Tensor, dim: int) -> Tensor:
    indices: Tensor = matrix.detach().to_sparse_coo().coalesce().indices()
    return indices[dim].bincount(minlength=matrix.shape[dim])


def grouped_product(left: Tensor, right: Tensor, ends: Tensor | None) -> int:
    """``ends`` cuts the rows, the columns or the inner dimension into groups."""
    rows, inner, columns = left.shape[-2], left.shape[-1], right.shape[-1]
    values = 2 if left.dtype is _FLOAT4 else 1
    if left.dim() == right.dim() == 3:
        return left.shape[0] * rows * inner * values * columns
    sizes = {"rows": rows, "inner": inner * values, "columns": columns}
    if type(ends) is Tensor and ends.numel() and not ends.is_meta:  # the rest is left out
        cut = "rows" if right.dim() == 3 else "columns" if left.dim() == 3 else "inner"
        sizes[cut] = min(sizes[cut], int(ends[-1]))
    return prod(sizes.values())


def trilinear(args: Args, _kwargs: Keywords, _out: Any) -> int:
    """nn.Bilinear and its gradients: the first tensor times the second, then that times the third.

    The kernel loops over one dimension. A step that sums over no other is elementwise.
    """
    summed, looped = set(args[6]), args[7] if len(args) > 7 else 1
    dims = range(args[0].dim() + len(args[3]))
    first, second, third = (
        dict(zip((dim for dim in dims if dim not in absent), tensor.shape, strict=True))
        for tensor, absent in zip(args[:3], args[3:6], strict=True)
    )
    both = first | second
    early = summed - {looped} - third.keys()
    late = summed - {looped} - early
    rest = {dim: size for dim, size in both.items() if dim not in early} | third
    return int(bool(early) * prod(both.values()) + bool(late) * prod(rest.values()))
