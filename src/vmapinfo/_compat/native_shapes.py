"""Asks torch's C++ code for an operator's shapes, past the Python meta kernels that hide it.

Most operators have a kernel for any device, which checks the arguments, allocates the results and
calls other operators to fill them. On meta tensors, and without that filling, it costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from vmapinfo._compat.dispatch import OperatorMode

_KEYS: Any = torch._C.DispatchKey
_FILLING = ("copy_", "fill_", "zero_", "_index_put_impl_")
_ALLOCATING = ("empty", "empty_strided")


def meta_result(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """An operator's result for meta tensors."""
    if op.namespace == "aten":  # another library's kernel for any device is its real one
        with suppress(NotImplementedError):
            return _native_result(op, args, kwargs)
    return op(*args, **kwargs)


def _native_result(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Raises NotImplementedError if only a device's kernel knows."""
    has_kernel = op.has_kernel_for_dispatch_key
    key = _KEYS.CompositeExplicitAutogradNonFunctional
    if not has_kernel(key):
        key = _KEYS.CompositeExplicitAutograd
        if not has_kernel(key) or has_kernel(_KEYS.CPU):  # the CPU's own may differ
            raise NotImplementedError
    with _WithoutFilling(op.overloadpacket.__name__.removesuffix("_")):
        return op._op_dk(key, *args, **kwargs)


class _WithoutFilling(OperatorMode):
    def __init__(self, name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._name = name

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in _FILLING:
            return args[0]
        if op.is_view or name in _ALLOCATING:
            return op(*args, **kwargs)
        outs = tuple(kwargs[each.name] for each in op._schema.arguments if each.is_out)
        if not outs:
            return _native_result(op, args, kwargs)
        if name != self._name or not all(out.numel() for out in outs):  # it would resize them
            raise NotImplementedError
        return outs if len(outs) > 1 else outs[0]
