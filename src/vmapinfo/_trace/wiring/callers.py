"""Tells the user's code from that of libraries, whose insides change with their versions."""

from __future__ import annotations

from enum import Enum, auto
from functools import cache, lru_cache, partial
from inspect import unwrap
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

_LIBRARIES = ("torch.", "tensordict.", "torchrl.", "vmapinfo.")
_ONLY_BUILDING = frozenset({"__init__", "reset_parameters", "extra_repr", "__repr__"})
# In eval mode these take a fused path, unless a mode watches the functions.
_FUSING = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class Code(Enum):
    """What the calls that some code makes are to a wiring."""

    USER = auto()  # steps
    RELAY = auto()  # those of the code that called it
    PLUMBING = auto()  # nothing: their results stand for their inputs
    LIBRARY = auto()  # all together one step, such as ``rsample``
    OURS = auto()  # nothing at all


# The first that a module's name starts with counts.
_KINDS = {
    Code.RELAY: """torch.overrides. torch.nn.functional. torch.functional. torch._tensor.
        torch._ops. torch._jit_internal. torch.utils._device. torch.nn.modules.module.
        vmapinfo._compat.methods. vmapinfo._isolate.sandbox. vmapinfo._trace.taps.
        vmapinfo._trace.calls.""",
    Code.USER: "torch.nn.modules.",  # as ``super().forward(x)`` reaches them
    Code.OURS: "vmapinfo.",
    Code.PLUMBING: "tensordict. torch._ torch.func. torch.utils. torch.autograd. torch.amp.",
    Code.LIBRARY: "torch. torchrl.",
}


@cache
def _kind_of(module: str | None) -> Code:
    found = (kind for kind, its in _KINDS.items() if f"{module}.".startswith(tuple(its.split())))
    return next(found, Code.USER)


class Caller(NamedTuple):
    """Where a call comes from."""

    kind: Code
    site: tuple[int, ...]  # the same in each turn of a loop
    function: str = ""  # of the library, which the user has called


def caller_at(frame: FrameType | None, outermost: CodeType) -> Caller:
    """``outermost`` has called the forward."""
    kind, function = Code.USER, ""
    site: list[int] = []
    while frame is not None and (code := frame.f_code) is not outermost:
        its = _kind_of(frame.f_globals.get("__name__"))
        if its is Code.USER:
            site += (id(code), frame.f_lasti)
        elif its is not Code.RELAY and not site and kind is not Code.OURS:
            # The tracer's own one_hot makes other calls for a skipped tensor than for a real one.
            kind, function = (Code.LIBRARY if code.co_name == "one_hot" else its), code.co_name
        frame = frame.f_back
    if kind is not Code.OURS and (not site or (kind is Code.LIBRARY and function[0] in "_<")):
        kind = Code.PLUMBING  # such as a constructor, or a lazy property
    return Caller(kind, tuple(site), function)


def has_wiring(module: nn.Module) -> bool:
    """Whether code of the user's runs in its forward. The options of other layers say it all."""
    kind: Any = type(module)
    if _is_by_user(kind):
        if module.training or not isinstance(module, _FUSING):
            return True
        forward = unwrap(kind.forward)
        return not (_is_library(forward) or "super" in forward.__code__.co_names)
    state = module.__dict__
    if (own := getattr(state.get("forward"), "own", None)) is not None:
        return _is_users_function(own)
    return kind.__module__.startswith("tensordict.") and any(
        map(_is_users_function, state.values())
    )


@lru_cache(maxsize=1024)
def _is_by_user(kind: type) -> bool:
    if issubclass(kind, torch.jit.ScriptModule):
        return False
    methods = (
        name
        for base in kind.__mro__[:-1]
        if not _is_library(base) or issubclass(base, torch.fx.GraphModule)
        for name, value in vars(base).items()
        if callable(value) or hasattr(value, "__get__")
    )
    return any(name not in _ONLY_BUILDING and not name.endswith("__") for name in methods)


def _is_users_function(value: Any) -> bool:
    if not callable(value) or isinstance(value, (nn.Module, type)):
        return False
    return not _is_library(unwrap(value.func if isinstance(value, partial) else value))


def _is_library(value: Any) -> bool:
    return f"{getattr(value, '__module__', 'torch')}.".startswith(_LIBRARIES)
