"""Answers a forward that asks where it runs as a GPU would, so that it takes the GPU's branch.

Only the model's own code gets these answers, and only in a plan's threads. torch and its libraries
would go on to call the driver, so they are told the truth.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import getattr_static
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._isolate.on_cpu import StayOnCpu
from vmapinfo._trace.gpu import Event, Gpu

_CARD = torch.device("cuda", 0)
_SMALL_BYTES = 10**5
_TOLD_THE_TRUTH = frozenset({"torch", "tensordict", "torchrl", "vmapinfo"})
_CUSTOM_FWD = ("decorate_fwd", "_cast")  # torch.amp's functions that ask on the model's behalf
_TENSOR: Any = Tensor
_OF_TENSORS = {
    _TENSOR.is_cuda.__get__: True,
    _TENSOR.is_cpu.__get__: False,
    _TENSOR.device.__get__: _CARD,
    _TENSOR.get_device: 0,
}
_ASKING_FUNCTIONS = (torch.cuda.is_available, torch.cuda.device_count)
_thread = threading.local()  # has ``plan`` while it is one of a plan's


class AsOnGpu(StayOnCpu):
    """Tensors say that they lie on the GPU. Those that are moved to the host are noticed."""

    def __init__(self, gpu: Gpu, events: set[str]) -> None:
        super().__init__()
        self.gpu, self.events = gpu, events

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OF_TENSORS and self.answers(sys._getframe(1)):
            return _OF_TENSORS[func]
        if func is Tensor.cpu or func is Tensor.to:
            # A torch.device may be that of another tensor, so only the word means the host.
            words = [value for value in (*args, *(kwargs or {}).values()) if type(value) is str]
            if (func is Tensor.cpu or "cpu" in words) and args[0].nbytes > _SMALL_BYTES:
                self.events.add(Event.MOVE_TO_HOST)
        return super().__torch_function__(func, types, args, kwargs)

    def answers(self, frame: FrameType) -> bool:
        """Whether the code that asks in this frame is told what a GPU would tell it."""
        while frame.f_code.co_name == "__torch_function__" and frame.f_back:
            frame = frame.f_back
        module = str(frame.f_globals.get("__name__"))
        is_custom_fwd = module == "torch.amp.autocast_mode" and frame.f_code.co_name in _CUSTOM_FWD
        if module.partition(".")[0] in _TOLD_THE_TRUTH and not is_custom_fwd:
            return False
        answers = self.gpu.takes_its_branches and not _keeps_the_answer(frame)
        self.events.add(Event.GPU_BRANCH if answers else Event.CPU_BRANCH)
        return answers


def _keeps_the_answer(frame: FrameType | None) -> bool:
    """A cached function, or a module that is being imported, would keep it after the plan."""
    while frame:
        name = frame.f_code.co_name
        if str(frame.f_globals.get("__name__")).startswith("vmapinfo._trace."):
            break  # the rest called the plan
        if name == "<module>" or "cache_info" in dir(type(frame.f_globals.get(name))):
            return True
        frame = frame.f_back
    return False


def _about_autocast(name: str) -> Callable[..., Any]:
    """In a plan, the CPU's autocast stands for CUDA's."""
    ask = getattr(torch, name)
    return lambda _, device_type="cuda": ask("cpu" if device_type == "cuda" else device_type)


def _always(answer: Any) -> Callable[..., Any]:
    return lambda *_, **__: answer


# What stands in for the functions of each module. It gets the card, and then their arguments.
_OF_MODULES: dict[ModuleType, dict[str, Callable[..., Any]]] = {
    torch: {
        "is_autocast_enabled": _about_autocast("is_autocast_enabled"),
        "get_autocast_dtype": _about_autocast("get_autocast_dtype"),
        "get_autocast_gpu_dtype": _about_autocast("get_autocast_dtype"),
    },
    torch.cuda: {
        "is_available": _always(True),
        "device_count": _always(1),
        "current_device": _always(0),
        "is_current_stream_capturing": _always(False),
        "synchronize": _always(None),
        "get_device_name": lambda gpu, *_, **__: gpu.name,
        "get_device_capability": lambda gpu, *_, **__: divmod(gpu.capability, 10),
        "is_bf16_supported": lambda gpu, including_emulation=True: (
            including_emulation or gpu.has_flash_attention
        ),
    },
    torch.accelerator: {
        "is_available": _always(True),
        "current_accelerator": _always(torch.device("cuda")),
        "synchronize": _always(None),
    },
}


class _AnsweringModule(ModuleType):
    """The class of those modules during a plan. Their contents stay as they are, so that a library
    that is imported meanwhile cannot keep a stand-in."""

    def __getattribute__(self, name: str) -> Any:
        if stand_in := _OF_MODULES[self].get(name):
            plan = getattr(_thread, "plan", None)
            if plan and plan.answers(sys._getframe(1)):
                return partial(_in_a_plan, stand_in, ModuleType.__getattribute__(self, name))
        return ModuleType.__getattribute__(self, name)


def _in_a_plan(stand_in: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The forward may keep the function for longer than the plan."""
    plan = getattr(_thread, "plan", None)
    return stand_in(plan.gpu, *args, **kwargs) if plan else original(*args, **kwargs)


@contextmanager
def answering_as(gpu: Gpu, events: set[str]) -> Iterator[None]:
    """For each thread of a plan. The first one changes the modules' class, and puts it back."""
    plain = [module for module in _OF_MODULES if type(module) is ModuleType]
    try:
        _thread.plan = AsOnGpu(gpu, events)
        for module in plain:
            module.__class__ = _AnsweringModule
        with _thread.plan:
            yield
    finally:
        _thread.plan = None
        for module in plain:
            module.__class__ = ModuleType


def has_its_own_answer(layers: Iterable[nn.Module], was_answered: bool) -> bool:
    """Whether a forward seems to branch on an answer that a plan cannot give: one from before the
    call, such as ``self.use_cuda``, a TensorDict's device, or one that TorchScript finds."""
    for layer in layers:
        if isinstance(layer, torch.jit.ScriptModule):
            with suppress(AttributeError, RuntimeError):  # it may have no forward
                if "cuda" in layer.code:
                    return True
        elif code := getattr(forward := getattr(type(layer), "forward", None), "__code__", None):
            known = getattr(forward, "__globals__", {})
            if str(known.get("__name__")).partition(".")[0] not in _TOLD_THE_TRUTH:
                if (
                    not was_answered
                    and "cuda" in code.co_consts
                    and {"device", "type"} <= {*code.co_names}
                ):
                    return True
                values = {
                    name: getattr_static(layer, name, known.get(name)) for name in code.co_names
                }
                if any(_says_cpu(*pair, "cuda" in code.co_consts) for pair in values.items()):
                    return True
    return False


def _says_cpu(name: str, value: Any, is_compared: bool) -> bool:
    if value is False:
        return "cuda" in name.lower() or "gpu" in name.lower()
    if type(value) in (str, torch.device):
        return is_compared and str(value) == "cpu"
    return any(value is function for function in _ASKING_FUNCTIONS)
