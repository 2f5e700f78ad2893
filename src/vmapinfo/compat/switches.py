"""Switches of torch's global state, each as a context manager that puts it back."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_C: Any = torch._C


def eager() -> AbstractContextManager[Any]:
    """Runs compiled code as plain Python. Nothing is compiled before dynamo is imported."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
    return nullcontext()


def unoptimized_scripts() -> AbstractContextManager[Any]:
    """TorchScript would profile and fuse operators on its first runs."""
    return torch.jit.optimized_execution(False)  # type: ignore[attr-defined]


@contextmanager
def closing_vmap_levels() -> Iterator[None]:
    """A failed export can leave a vmap level open, which breaks every later vmap."""
    depth = _C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


@contextmanager
def unvalidated_distributions() -> Iterator[None]:
    """Argument checks branch on values, which an export cannot follow."""
    distribution = torch.distributions.Distribution
    before = distribution._validate_args
    distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        distribution.set_default_validate_args(before)
