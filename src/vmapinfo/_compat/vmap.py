"""Runs ``torch.vmap`` as a loop, in which each member's operators are its own."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._functorch import apis

from vmapinfo._compat.containers import tree_map
from vmapinfo._compat.tensordicts import is_tensor_collection


@contextmanager
def vmap_as_loop(sizes: Collection[int]) -> Iterator[None]:
    """In this thread, a vmap over a dimension of one of these sizes is a loop."""
    owner: Any = apis
    vectorized, thread = owner.vmap_impl, threading.get_ident()

    def run(func: Any, in_dims: Any, out_dims: Any, *rest: Any, **kwargs: Any) -> Any:
        args = rest[2:]  # after the randomness and the chunk size
        dims = tuple(in_dims) if isinstance(in_dims, list) else in_dims
        found: list[Any] = []
        if threading.get_ident() == thread:
            _map(lambda dim, x: found.append(x.shape[dim]), dims, args)
        if not (found and isinstance(found[0], int) and found[0] in sizes):
            return vectorized(func, in_dims, out_dims, *rest, **kwargs)
        results = [
            func(*_map(lambda dim, x, at=at: _member(x, dim, at), dims, args), **kwargs)
            for at in range(found[0])
        ]
        return _map(lambda dim, *parts: torch.stack(parts, dim), out_dims, *results)

    owner.vmap_impl = run
    try:
        yield
    finally:
        owner.vmap_impl = vectorized


def _map(function: Any, dims: Any, *values: Any) -> Any:
    """Calls ``function`` with each dimension that is not None, and the tensors that it is for."""

    def below(dim: int | None, *parts: Any) -> Any:
        if dim is None:
            return parts[0]
        return tree_map(lambda *x: function(dim, *x), *parts, is_leaf=is_tensor_collection)

    if isinstance(dims, tuple) and len(dims) == 1 and not isinstance(values[0], tuple):
        dims = dims[0]
    return tree_map(below, dims, *values)


def _member(value: Any, dim: int, at: int) -> Any:
    return value[(*[slice(None)] * (dim % len(value.shape)), at)]
