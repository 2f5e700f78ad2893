"""A tensor with a shape, strides, dtype and device, but no data."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor

from vmapinfo.compat.dispatch import no_torch_function
from vmapinfo.compat.tensors import dataless
from vmapinfo.trace.skip.specs import Spec


class CannotSkip(Exception):
    """The run needs what was skipped. ``raised`` remembers this even if a forward catches it."""

    raised: list[str] = []  # noqa: RUF012  (runs hold a process-wide lock)

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        CannotSkip.raised.append(reason)


class Placeholder(Tensor):
    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise CannotSkip(
            "this tensor has no data: vmapinfo skipped computing it, and the model kept it, "
            "perhaps in a global cache. Clear that cache, and summarize with compute=True"
        )

    def _needs_values(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CannotSkip("the forward reads a tensor's values")

    numpy = tolist = data_ptr = __array__ = __dlpack__ = __reduce_ex__ = _needs_values

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size={tuple(self.shape)})"


def placeholder(spec: Spec) -> Tensor:
    return dataless(Placeholder, *spec)
