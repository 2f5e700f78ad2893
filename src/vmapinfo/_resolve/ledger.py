"""Counts each stored element once, however many tensors view it. Reads metadata only."""

from __future__ import annotations

from collections import defaultdict
from math import gcd, prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo._base.hooks import Hook
from vmapinfo._compat.tensors import (
    FLOAT4_PAIRS,
    has_inner_tensors,
    inner_bytes,
    is_dense,
    is_lazy,
    storage_id,
)
from vmapinfo._resolve.tree import Encoding, Slot, dtype_name

_PLAIN = (Tensor, nn.Parameter)
_ROLE_ORDER = {"param": 0, "target": 1, "buffer": 2}


class _Extent(NamedTuple):
    """The bytes that a slot's tensor lies in. ``solid`` says that it fills them exactly once."""

    start: int
    end: int
    order: int
    solid: bool
    slot: Slot


# (tensor, the layer that holds it): the real shape, dtype and bytes of a tensor subclass.
encoding_of: Hook[[Tensor, nn.Module | None], Encoding | None] = Hook(None)


def count(slots: list[Slot]) -> None:
    """Fills in what each slot counts for, and what it is tied to."""
    spaces: dict[object, list[_Extent]] = defaultdict(list)
    opaque: dict[int, Slot] = {}
    for order, slot in enumerate(slots):
        tensor = slot.tensor
        if type(tensor) not in _PLAIN or tensor.dtype is FLOAT4_PAIRS:
            slot.encoding = slot.encoding or _encoding_of(tensor, slot.node.module)
        dense = is_dense(tensor)
        if slot.axes:
            slot.stored = _stored_copies(slot, dense)
        if not dense:
            _count_opaque(slot, opaque)
        elif tensor.numel():
            space, address = _memory_of(tensor)
            spaces[space].append(_extent(slot, address, order))
    for extents in spaces.values():
        for cluster in _overlapping(extents):
            for part in _by_columns(cluster):
                _count_cluster(part)
    for slot in slots:
        if slot.encoding and slot.count:
            counted, whole = slot.count, slot.tensor.numel()
            values = slot.encoding.stored_values
            slot.count = prod(slot.encoding.shape) * counted // whole if values is None else values
            slot.nbytes = slot.encoding.nbytes * counted // whole


def _encoding_of(tensor: Tensor, layer: nn.Module | None) -> Encoding | None:
    encoding = encoding_of(tensor, layer)
    if encoding is None and tensor.dtype is FLOAT4_PAIRS:
        *rows, pairs = tensor.shape or (1,)
        return Encoding((*rows, 2 * pairs), dtype_name(tensor.dtype), tensor.numel())
    return encoding


def _overlapping(extents: list[_Extent]) -> list[list[_Extent]]:
    clusters: list[list[_Extent]] = []
    end = 0
    for extent in sorted(extents):
        if not clusters or extent.start >= end:
            clusters.append([])
        clusters[-1].append(extent)
        end = max(end, extent.end)
    return clusters


def _by_columns(cluster: list[_Extent]) -> list[list[_Extent]]:
    """Parts the views of different columns of one matrix, which interleave but share nothing."""
    if len(cluster) == 1:
        return [cluster]
    first_rows, row_bytes = [], set()
    for extent in cluster:
        tensor = extent.slot.tensor
        stride, rows = max(_real_dims(tensor), default=(0, 1))
        row_bytes.add(step := stride * tensor.element_size())
        first_rows.append(extent._replace(end=extent.end - step * (rows - 1)))
    width = max(row.end for row in first_rows) - cluster[0].start
    if len(row_bytes) > 1 or width > row_bytes.pop():
        return [cluster]
    whole = {extent.order: extent for extent in cluster}
    return [[whole[row.order] for row in rows] for rows in _overlapping(first_rows)]


def _memory_of(tensor: Tensor) -> tuple[object, int]:
    """The memory that a tensor's storage lies in, and where in it the storage starts.

    That memory is the storage itself, except where storages have real addresses: there two of them
    may wrap the same bytes, as from NumPy. Elsewhere a pointer is a handle, or zero.
    """
    if (tensor.is_cpu or tensor.is_cuda) and (address := tensor.untyped_storage().data_ptr()):
        return tensor.device, address
    return storage_id(tensor), 0


def _stored_copies(slot: Slot, dense: bool) -> tuple[int, ...]:
    """A stack dimension that was made by ``expand`` has stride 0, and so only one copy."""
    strides = iter(slot.tensor.stride() if dense else [1] * len(slot.axes))
    stored = []
    for stack, present in zip(slot.node.stacks, slot.axes, strict=True):
        stored.append(stack.size if present and next(strides) else 1)
    return tuple(stored)


def _count_opaque(slot: Slot, seen: dict[int, Slot]) -> None:
    """Lazy, quantized, sparse and wrapper tensors, which can be tied only by being the same."""
    tensor = slot.tensor
    first = seen.setdefault(id(tensor), slot)
    if first is not slot:
        slot.tied_to = first
    elif not is_lazy(tensor):
        if tensor.layout is torch.sparse_coo:
            tensor = tensor.detach().coalesce().values()
        elif "sparse" in str(tensor.layout):
            tensor = tensor.detach().values()
        slot.count = tensor.numel()
        bits = {torch.quint4x2: 4, torch.quint2x4: 2}.get(tensor.dtype, 8 * tensor.element_size())
        slot.nbytes = slot.count * bits // 8
        if has_inner_tensors(tensor):
            slot.nbytes = inner_bytes(tensor)


def _real_dims(tensor: Tensor) -> list[tuple[int, int]]:
    """Stride and size of the dimensions that move through memory, innermost first."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return sorted((stride, size) for stride, size in pairs if stride and size > 1)


def _extent(slot: Slot, address: int, order: int) -> _Extent:
    tensor = slot.tensor
    width = tensor.element_size()
    start = address + int(tensor.storage_offset()) * width
    if tensor.is_contiguous():
        return _Extent(start, start + tensor.numel() * width, order, True, slot)
    span, solid = 1, True
    for stride, size in _real_dims(tensor):
        solid = solid and stride == span
        span += stride * (size - 1)
    return _Extent(start, start + span * width, order, solid, slot)


def _distinct_elements(extent: _Extent) -> int | None:
    """How many elements a tensor has in memory, or None if it may overlap itself."""
    tensor = extent.slot.tensor
    if extent.solid:
        return (extent.end - extent.start) // tensor.element_size()
    span = 1
    for stride, size in (dims := _real_dims(tensor)):
        if stride < span:
            return None
        span += stride * (size - 1)
    return prod(size for _, size in dims)


def _set_count(slot: Slot, elements: int) -> None:
    slot.count, slot.nbytes = elements, elements * slot.tensor.element_size()


def _precedence(extent: _Extent) -> tuple[object, ...]:
    """Shared elements are counted for a trainable slot, else a stacked one, else the first."""
    slot = extent.slot
    unstacked = prod(slot.stored) == 1
    size = extent.end - extent.start
    return _ROLE_ORDER[slot.role], not slot.trainable, unstacked, -size, extent.order


def _count_cluster(cluster: list[_Extent]) -> None:
    """Counts extents that overlap. Usually one covers the others, which are then tied to it."""
    if len(cluster) == 1 and (alone := cluster[0]).solid:
        alone.slot.nbytes = alone.end - alone.start
        alone.slot.count = alone.slot.nbytes // alone.slot.tensor.element_size()
        return
    cluster.sort(key=_precedence)
    first, *others = cluster
    elements = _distinct_elements(first)
    if elements is None or not all(_covers(first, other) for other in others):
        _count_by_marking(cluster)
        return
    _set_count(first.slot, elements)
    for other in others:
        other.slot.tied_to = first.slot


def _covers(outer: _Extent, inner: _Extent) -> bool:
    if outer.solid:
        return outer.start <= inner.start and inner.end <= outer.end
    same_dims = _real_dims(outer.slot.tensor) == _real_dims(inner.slot.tensor)
    return outer[:2] == inner[:2] and same_dims


def _count_by_marking(cluster: list[_Extent]) -> None:
    """Views that overlap in part or interleave: marks the counted elements in a mask."""
    start = min(extent.start for extent in cluster)
    unit = gcd(*(n for e in cluster for n in (e.slot.tensor.element_size(), e.start - start)))
    length = (max(extent.end for extent in cluster) - start) // unit
    taken = torch.zeros(length, dtype=torch.bool, device="cpu")
    for position, extent in enumerate(cluster):
        slot = extent.slot
        width = slot.tensor.element_size() // unit
        dims = [(1, width), *((stride * width, size) for stride, size in _real_dims(slot.tensor))]
        strides, sizes = zip(*dims, strict=True)
        region = taken[(extent.start - start) // unit : (extent.end - start) // unit]
        marks = region.as_strided(sizes, strides)
        overlaps, before = bool(marks.any()), int(region.count_nonzero())
        marks.fill_(True)
        _set_count(slot, (int(region.count_nonzero()) - before) // width)
        if overlaps:
            earlier = cluster[:position]
            slot.tied_to = next(
                e.slot for e in earlier if e.start < extent.end and extent.start < e.end
            )
