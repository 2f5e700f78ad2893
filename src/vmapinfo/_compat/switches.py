"""Switches of torch's global state, and the ways to put them back."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.machinery import ModuleSpec
from operator import methodcaller
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import _disable_current_modes

_C: Any = torch._C


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set for each backend, and has no one value
        return None


def _default_device() -> torch.device | None:
    """None if there is none, where get_default_device says "cpu"."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


def _set_default_device(device: torch.device | None) -> None:
    torch.set_default_device(device)
    if device is None:  # torch 2.7 leaves a None there, on which get_default_device fails
        del torch._GLOBAL_DEVICE_CONTEXT.device_context


def autocast_depth() -> int:
    """How many autocasts are entered, also disabled ones. The last to leave drops the casts."""
    steps = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
    _, depth = map(methodcaller("__call__"), steps)  # all in C, so Ctrl-C cannot come between
    return int(depth)


def _leave_autocasts(depth: int) -> None:
    while autocast_depth() > depth:
        torch.autocast_decrement_nesting()


def _leave_transforms(depth: int) -> None:
    functorch = _C._functorch
    while (now := functorch.get_dynamic_layer_stack_depth()) > depth:
        if functorch.peek_interpreter_stack().key() == functorch.TransformType.Vmap:
            functorch._vmap_decrement_nesting()  # the general way fails on a vmap in torch 2.7
        else:
            functorch.pop_dynamic_layer_stack_and_undo_to_depth(now - 1)


def _set_dispatch_modes(modes: list[Any]) -> None:
    # The list keeps them alive. torch 2.7 crashes if it pops a mode that nothing else holds.
    for _ in _python_dispatch._get_current_dispatch_mode_stack():
        _C._pop_torch_dispatch_stack(None)
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)


def _set_function_modes(modes: list[Any]) -> None:
    for _ in _get_current_function_mode_stack():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def _set_mode_flag(name: str, value: bool) -> None:
    setattr(_python_dispatch, name, value)
    if name == "_is_in_any_mode_without_ignore_compile_internals":  # C++ has a copy of this one
        tell = vars(_python_dispatch).get("set_is_in_mode_without_ignore_compile_internals", bool)
        tell(value)


_MODE_FLAGS = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]
_FLAGS = ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled")
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_CUDA, _MHA = torch.backends.cuda, torch.backends.mha
# What a forward or an interrupt is known to leave changed: how to read each, and to set it.
_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (_python_dispatch._get_current_dispatch_mode_stack, _set_dispatch_modes),
    *[
        (partial(getattr, _python_dispatch, name), partial(_set_mode_flag, name))
        for name in _MODE_FLAGS
    ],
    (_default_device, _set_default_device),  # before the function modes, of which it is one
    (_get_current_function_mode_stack, _set_function_modes),
    (_C._get_torch_function_state, _C._set_torch_function_state),
    (_C._functorch.get_dynamic_layer_stack_depth, _leave_transforms),
    (_C._get_graph_executor_optimize, _C._set_graph_executor_optimize),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    *[(getattr(_C, f"_get_{flag}"), getattr(_C, f"_set_{flag}")) for flag in _FLAGS],
    *[
        (getattr(_CUDA, f"{kernel}_sdp_enabled"), getattr(_CUDA, f"enable_{kernel}_sdp"))
        for kernel in _ATTENTION_KERNELS
    ],
    (_MHA.get_fastpath_enabled, _MHA.set_fastpath_enabled),
    (_matmul_precision, lambda old: torch.set_float32_matmul_precision(old) if old else None),
    (partial(torch.is_autocast_enabled, "cpu"), partial(torch.set_autocast_enabled, "cpu")),
    (partial(torch.get_autocast_dtype, "cpu"), partial(torch.set_autocast_dtype, "cpu")),
    (autocast_depth, _leave_autocasts),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (
        torch.get_deterministic_debug_mode,  # 0 is off, 1 warns and 2 raises
        lambda old: torch.use_deterministic_algorithms(old > 0, warn_only=old == 1),
    ),
)


def settings_now() -> Callable[[], None]:
    """A function that puts back those of torch's settings and modes that differ from now."""
    before = [read() for read, _ in _SETTINGS]

    def restore() -> None:
        for (read, write), old in zip(_SETTINGS, before, strict=True):
            if read() != old:
                write(old)

    return restore


def outside_inference_mode() -> Any:
    """Its ``__exit__`` puts back the grad mode and the thread's dispatch keys as well. That is one
    call into C++, which does nothing unless the guard is entered."""
    return _C._InferenceMode(False)


class eager:
    """Runs compiled code as plain Python.

    The switch is dynamo's, which takes over a second to import. If it is not imported yet, this
    waits among the import system's finders: torch.cond, for one, imports it inside a forward.
    """

    _stance: Any = None  # dynamo's before the switch

    def start(self) -> None:
        if "torch._dynamo" in sys.modules:
            self._switch()
        else:  # a new list, since another thread may be going through the old one
            sys.meta_path = [self, *sys.meta_path]

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        if self._stance is not None:
            torch._dynamo.eval_frame._set_stance(self._stance)

    def _switch(self) -> None:
        self._stance = torch._dynamo.eval_frame._stance
        torch.compiler.set_stance("force_eager")

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        finders = sys.meta_path
        if name != "torch._dynamo" or self not in finders:
            return None
        later = [one for one in finders[finders.index(self) + 1 :] if hasattr(one, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)))
        loader = spec.loader

        def load_and_switch(module: ModuleType) -> None:
            spec.loader = module.__loader__ = loader
            with _disable_current_modes():  # the import's own operators are not the model's
                loader.exec_module(module)
            vars(torch)["_dynamo"] = module  # or torch's lazy attribute would import it again
            if self in sys.meta_path:
                self._switch()

        spec.loader = SimpleNamespace(create_module=lambda _: None, exec_module=load_and_switch)
        found: ModuleSpec = spec
        return found


@contextmanager
def outside_the_run() -> Iterator[None]:
    """For our own work in the middle of a forward: no mode, vmap or autograd sees it."""
    with (
        _disable_current_modes(),
        _C._DisableFuncTorch(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def is_inside_vmap() -> bool:
    """Also true inside torch.func's other transforms, such as grad."""
    return bool(_C._functorch.get_dynamic_layer_stack_depth())


def is_inside_compile() -> bool:
    """Also true in the parts of a compiled function that dynamo leaves to Python."""
    callback = getattr(_C._dynamo.eval_frame, "get_eval_frame_callback", lambda: None)
    return torch.compiler.is_dynamo_compiling() or bool(callback())


def is_capturing_graph() -> bool:
    """While CUDA captures a graph, reading any value from the device is an error."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def stop_optimizing_scripts() -> None:
    """TorchScript would profile and fuse operators on its first runs."""
    _C._set_graph_executor_optimize(False)


@contextmanager
def closing_vmap_levels() -> Iterator[None]:
    """A failed export can leave a vmap level open, which breaks every later vmap."""
    depth = _C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        _leave_transforms(depth)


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


def is_inside_another_step() -> bool:
    """For an optimizer's step hook to call: whether this step was started by another.

    torch runs the hooks from a wrapper around each class's ``step``, so twice for a subclass that
    calls its parent's. Only the stack tells: no hook runs when a step raises.
    """
    wrapper = torch.optim.Optimizer.profile_hook_step(print).__code__
    return sum(frame.f_code is wrapper for frame, _ in traceback.walk_stack(sys._getframe())) > 1


def is_saving_on_cpu() -> bool:
    """Whether ``save_on_cpu`` is entered. Older releases cannot say."""
    innermost = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
    pack, _ = (innermost and innermost(True)) or (None, None)
    return getattr(pack, "__qualname__", "").startswith("save_on_cpu.")
