"""Tells the user's code from that of libraries, whose insides change with their versions."""

from __future__ import annotations

from functools import lru_cache, partial
from inspect import unwrap
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

_LIBRARIES = ("torch.", "tensordict.", "torchrl.", "vmapinfo.")
_ONLY_BUILDING = frozenset({"__init__", "reset_parameters", "extra_repr", "__repr__"})
# In eval mode these take a fused path, unless a mode watches the functions.
_FUSING = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


# What the calls that some code makes are to a wiring. An Enum's members are slow to read.
USER = "user"  # steps
RELAY = "relay"  # those of the code that called it
PLUMBING = "plumbing"  # nothing: their results stand for their inputs
LIBRARY = "library"  # all together one step, such as ``rsample``
CONSTRUCTOR = "constructor"  # plumbing, but for one step that names the class, such as ``Normal``
OURS = "ours"  # nothing at all
# The first that a module's name starts with counts.
_KINDS = {
    RELAY: """torch.overrides. torch.nn.functional. torch.functional. torch._tensor. torch._ops.
        torch._jit_internal. torch.utils._device. torch.nn.modules.module. vmapinfo._compat.methods.
        vmapinfo._isolate.sandbox.""",
    USER: "torch.nn.modules.",  # as ``super().forward(x)`` reaches them
    OURS: "vmapinfo.",
    PLUMBING: "tensordict. torch._ torch.func. torch.utils. torch.autograd. torch.amp.",
    LIBRARY: "torch. torchrl.",
}
_NO_GRAD: Any = torch.no_grad.__enter__
Site = tuple[int, ...]  # a place in the user's code, which is the same in each turn of a loop


class _Kinds(dict[str | None, str]):
    def __missing__(self, module: str | None) -> str:
        found = (k for k, names in _KINDS.items() if f"{module}.".startswith(tuple(names.split())))
        return self.setdefault(module, next(found, USER))


_kinds = _Kinds()


def caller_at(frame: FrameType | None, outermost: CodeType) -> tuple[str, Site, str]:
    """The kind of code that makes a call, the user's part in it, and the function that this calls.

    ``outermost`` has called the forward.
    """
    kind, function = USER, ""
    site: Site = ()
    while frame is not None and (code := frame.f_code) is not outermost:
        its = _kinds[frame.f_globals.get("__name__")]
        if its is USER:
            site += (id(code), frame.f_lasti)
        elif its is not RELAY and not site and kind is not OURS:
            # The tracer's own one_hot makes other calls for a skipped tensor than for a real one.
            kind, function = (LIBRARY if code.co_name == "one_hot" else its), code.co_name
            if kind is LIBRARY and function == "__init__":
                kind, function = CONSTRUCTOR, _class_of(frame)
            elif function == "wrapper" and frame.f_globals["__name__"].startswith("torch.optim."):
                function = "step"  # which torch wraps
        frame = frame.f_back
    if kind is not OURS and (not site or function.startswith(("_", "<"))):
        kind = PLUMBING  # such as a lazy property
    return kind, site, function


def _class_of(constructor: FrameType) -> str:
    classes = (value for value in constructor.f_globals.values() if isinstance(value, type))
    codes = ((cls, getattr(vars(cls).get("__init__"), "__code__", None)) for cls in classes)
    return next((cls.__name__ for cls, code in codes if code is constructor.f_code), "_")


def asks_for_grad_mode(frame: FrameType | None, outermost: CodeType) -> bool:
    """Whether the user's code around a call does. No function mode sees that question."""
    while frame is not None and frame.f_code is not outermost:
        if _kinds[frame.f_globals.get("__name__")] is USER:
            if "is_grad_enabled" in frame.f_code.co_names:
                return True
        frame = frame.f_back
    return False


def enters_no_grad(frame: FrameType | None) -> bool:
    """Whether this is the start of the user's own ``with torch.no_grad()``, and no library's."""
    while frame is not None and frame.f_globals is _NO_GRAD.__globals__:
        code, frame = frame.f_code, frame.f_back
        if code is _NO_GRAD.__code__:
            return frame is not None and _kinds[frame.f_globals.get("__name__")] is USER
    return False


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
    value = unwrap(value)
    return not _is_library(value.func if isinstance(value, partial) else value)


def _is_library(value: Any) -> bool:
    return f"{getattr(value, '__module__', 'torch')}.".startswith(_LIBRARIES)
