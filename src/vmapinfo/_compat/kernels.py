"""Kernels that only some threads reach, and the private state of autocast.

They are registered for two dispatch keys that torch never sets by itself, one above vmap and one
beside its own autocast. A thread reaches them only while it includes those keys.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend

_C: Any = torch._C
_ABOVE_VMAP, _BELOW_VMAP = "TESTING_ONLY_GenericMode", "AutocastIPU"
_libraries: list[torch.library.Library] = []  # a library's kernels go when it does

PARSE_TO = _C._nn._parse_to  # reads the arguments of a module's ``to``, and of a TensorDict's

Kernels = Mapping[str, Callable[..., Any]]


def register_for_threads(above_vmap: Kernels, below_vmap: Kernels) -> None:
    """Call it once. The kernels are for operators of aten, by name."""
    for key, kernels in ((_ABOVE_VMAP, above_vmap), (_BELOW_VMAP, below_vmap)):
        others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        others.fallback(torch.library.fallthrough_kernel, key)
        for name, kernel in kernels.items():
            own.impl(name, kernel, key)
        _libraries.extend((others, own))


@contextmanager
def with_thread_kernels() -> Iterator[None]:
    above, below = map(_C._parse_dispatch_key, (_ABOVE_VMAP, _BELOW_VMAP))
    with (
        _C._IncludeDispatchKeyGuard(above),
        _C._IncludeDispatchKeyGuard(below),
        _C._SetExcludeDispatchKeyGuard(below, False),  # autocast's keys are excluded by default
    ):
        yield


def without_autocast() -> AbstractContextManager[None]:
    """Without the CPU's autocast, and without the kernels beside it."""
    keys = _C.DispatchKeySet(_C.DispatchKey.AutocastCPU).add(_C._parse_dispatch_key(_BELOW_VMAP))
    return _C._ExcludeDispatchKeyGuard(keys)  # type: ignore[no-any-return]


def without_function_modes() -> AbstractContextManager[None]:
    return _C.DisableTorchFunction()  # type: ignore[no-any-return]


def find_operator(name: str) -> Any:
    """The overload of a name such as "sum.dim_IntList"; None if this torch has none."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def attention_priority() -> list[SDPBackend]:
    """The order in which CUDA tries its attention kernels. torch 2.7 lists one twice."""
    return [SDPBackend(number) for number in dict.fromkeys(_C._get_sdp_priority_order())]


def cpu_autocast_operators() -> list[str]:
    names = _C._dispatch_get_registrations_for_dispatch_key("AutocastCPU")
    return [name.removeprefix("aten::") for name in names if name.startswith("aten::")]


def autocast_settings(autocast: torch.autocast) -> tuple[str, torch.dtype, bool, bool]:
    """Its device and dtype, whether it is enabled, and whether it caches casts."""
    return autocast.device, autocast.fast_dtype, autocast._enabled, autocast._cache_enabled
