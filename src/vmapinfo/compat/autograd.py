"""Autograd's graph: the order of its nodes, and the tensors that they have saved."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C

next_node_number = _C._autograd._get_sequence_nr


def running_node_number() -> int | None:
    """The number of the node whose backward is running. Nodes are numbered as they are made."""
    node = _C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


def saved_tensors(outputs: list[Tensor]) -> Iterator[tuple[int, Tensor]]:
    """What the graph behind these tensors has saved, with the number of the node that did."""
    pending = [tensor.grad_fn for tensor in outputs if tensor.grad_fn is not None]
    seen = set(pending)
    while pending:
        node: Any = pending.pop()
        for name in _saved_names(node.__class__):
            saved = getattr(node, name)
            # The raw form, since unpacking would make a checkpoint recompute.
            for raw in saved if isinstance(saved, tuple) else (saved,):
                if isinstance(data := getattr(raw, "data", None), Tensor):
                    yield node._sequence_nr(), data
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)


@functools.lru_cache(maxsize=1024)
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
