"""Real tensors that missed a write because it was skipped."""

from __future__ import annotations

import threading
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from vmapinfo.compat.tensors import storage_id
from vmapinfo.trace.skip.placeholder import CannotSkip


class StaleStorages:
    """Real storages whose update was skipped. Operators that read them count as unknown."""

    _UNSEEN_READS = ("numpy", "tolist")

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._restore = ExitStack()

    def add(self, tensor: Tensor) -> None:
        if not self._tensors:
            for name in self._UNSEEN_READS:
                self._watch(name)
        self._tensors[storage_id(tensor)] = tensor

    def holds_any(self, storages: list[int]) -> bool:
        return bool(self._tensors) and not self._tensors.keys().isdisjoint(storages)

    def _watch(self, name: str) -> None:
        """These methods bypass operators, so until ``close`` they are wrapped for all tensors."""
        read, thread = getattr(Tensor, name), threading.get_ident()

        def watched(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread and storage_id(tensor) in self._tensors:
                raise CannotSkip("the forward reads a tensor's values")
            return read(tensor, *args, **kwargs)

        if name in vars(Tensor):
            self._restore.callback(setattr, Tensor, name, read)
        else:
            self._restore.callback(delattr, Tensor, name)
        setattr(Tensor, name, watched)

    def close(self) -> None:
        self._restore.close()
