"""Replacements for four steps of ``torchinfo.summary``. They run a copy, and handle stacks."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from traceback import walk_tb
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError, VmapinfoError
from vmapinfo._compat.containers import CLOSURES, captured, contents
from vmapinfo._compat.modules import forward_hook_tables, registered_modules
from vmapinfo._compat.tensordicts import is_tensor_collection, is_tensordict
from vmapinfo._compat.tensors import is_lazy
from vmapinfo._isolate.adapters import CannotRunError, Unrunnable, UnstackedParams
from vmapinfo._isolate.copier import Copier
from vmapinfo._isolate.generators import generators_restored
from vmapinfo._isolate.isolation import Isolation
from vmapinfo._isolate.protection import protected
from vmapinfo._isolate.sandbox import require_plain_call, sandbox
from vmapinfo._members.unstack import Unstacker
from vmapinfo._resolve import resolve
from vmapinfo._resolve.describe import is_tensordict_module, tensordict_keys
from vmapinfo._resolve.tree import Resolved
from vmapinfo._trace import trace
from vmapinfo._trace.inputs import Inputs
from vmapinfo._trace.values import survey
from vmapinfo.torchinfo._playback import Playback

REPLACED = ("process_input", "forward_pass", "get_total_memory_used", "ModelStatistics")
_FAILED = "Failed to run torchinfo. See above stack traces for more details."


class _Layers(list[Any]):
    """torchinfo's list of layers, with totals that count ties once and leave targets out."""

    params: tuple[int, int] | None = None


def replacements_for(module: ModuleType) -> dict[str, Any]:
    """Our steps by torchinfo's names. Each is given ``stock``, which has the module's own."""
    stock = SimpleNamespace(**vars(module))
    steps: Any = (_process_input, _forward_pass, _memory_used, _statistics)
    # The stock signatures let an installed torchinfo still be recognised.
    return {
        name: functools.wraps(vars(module)[name], updated=())(functools.partial(step, stock))
        for name, step in zip(REPLACED, steps, strict=True)
    }


def _process_input(stock: Any, input_data: Any, input_size: Any, *rest: Any) -> Any:
    if _has_tensordict(input_data):
        x = [input_data] if is_tensor_collection(input_data) else input_data
        return x, [torch.Size(shape) for shape in survey(input_data)[0]]
    is_random = input_size is not None  # torchinfo draws the inputs
    with generators_restored() if is_random else nullcontext():
        return stock.process_input(input_data, input_size, *rest)


def _memory_used(stock: Any, data: Any) -> Any:
    tensors = [tensor for _, tensor in survey(data)[1]] if _has_tensordict(data) else data
    return stock.get_total_memory_used(tensors)


def _statistics(stock: Any, summary_list: Any, *rest: Any) -> Any:
    statistics = stock.ModelStatistics(summary_list, *rest)
    if params := getattr(summary_list, "params", None):
        statistics.total_params, statistics.trainable_params = params
    return statistics


def _forward_pass(stock: Any, model: nn.Module, x: Any, /, *options: Any, **kwargs: Any) -> Any:
    batch_dim, _cache, device, mode = options
    if x is not None:
        require_plain_call()
    with sandbox(restore_generators=x is not None):
        isolation = Isolation()
        copy = isolation.copy_model(model)
        hooks = _hooks_by_id(isolation.copier.original_modules)
        x, kwargs = Copier(isolation.copy_tensor).copy((x, kwargs))
        resolved = _resolve_unless_plain(copy, (x, kwargs))
        if resolved is None:
            _restore_hooks(isolation.copier.modules, hooks)
            with protected(isolation):
                return stock.forward_pass(copy, x, *options, **kwargs)
        if x is None:
            unstacked = Unstacker(plain_stores=True).build(resolved.root)
            return _layers(stock, unstacked, resolved, None, batch_dim)
        _set_mode(isolation.copier.modules, str(getattr(mode, "value", mode)))
        args, kwargs = ((), {**x, **kwargs}) if isinstance(x, dict) else (tuple(x), kwargs)
        inputs = _on_device(Inputs(args, kwargs), resolved) if device else Inputs(args, kwargs)
        layers, loop_error = _run(stock, copy, inputs, batch_dim, hooks)
    if loop_error:  # out here, since the sandbox silences warnings
        warnings.warn(
            f"the model ran, but not member by member ({loop_error!r}). The table is made from "
            "a trace instead.",
            stacklevel=3,
        )
    return layers


def _run(
    stock: Any, model: nn.Module, inputs: Inputs, batch_dim: Any, hooks: dict[int, Any]
) -> tuple[_Layers, Exception | None]:
    """The layers, and the error of the un-stacked model if it should have run but did not."""
    # The model's own forward says whether the input fits, and gives lazy weights their shapes.
    run = trace(model, inputs)
    if run.failure:
        raise RuntimeError(f"{_FAILED} In short, {run.failure.message}") from run.failure.error
    resolved, shown = run.resolved, run.final_tree()
    loop_error = None
    if not any(node.container == "TensorDictParams" for node in resolved.nodes):
        isolation = Isolation()
        unstacked = isolation.copy_model(Unstacker(always_per_agent=True).build(resolved.root))
        if not any(isinstance(module, Unrunnable) for module in isolation.copier.modules):
            _restore_hooks(isolation.copier.modules, hooks)
            args, kwargs = Copier(isolation.copy_tensor).copy((inputs.args, inputs.kwargs))
            loop = functools.partial(unstacked, *args, **kwargs)
            try:
                with protected(isolation):
                    return _layers(stock, unstacked, shown, loop, batch_dim), None
            except Exception as error:  # the user's code may raise anything
                if _is_our_bug(error):
                    raise
                loop_error = None if isinstance(error, CannotRunError) else error
    playback = Playback(shown.root, run.calls)
    return _layers(stock, playback.model, shown, playback.play, batch_dim), loop_error


def _layers(
    stock: Any, model: nn.Module, resolved: Resolved, run: Callable[[], Any] | None, batch_dim: Any
) -> _Layers:
    found, _, hooks = stock.apply_hooks(type(model).__name__, model, run, batch_dim)
    if run is not None:
        for _, handle in hooks.values():
            table = handle.hooks_dict_ref()
            table[handle.id] = functools.partial(_with_sizable_values, table[handle.id])
        run()
        stock.add_missing_container_layers(found)
    stock.set_children_layers(found)
    layers = _Layers(found)
    if resolved.has_stores:
        params = [slot for slot in resolved.slots if slot.role == "param"]
        layers.params = sum(s.count for s in params), sum(s.count for s in params if s.trainable)
    return layers


def _is_our_bug(error: Exception) -> bool:
    """Whether a line of ours raised this, neither on purpose nor in a torch function."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    *_, frame = (frame for frame in frames if frame.f_code.co_name != "__torch_function__")
    is_ours = str(frame.f_globals.get("__name__")).startswith("vmapinfo.")
    reads_a_store = frame.f_code is UnstackedParams.__getattr__.__code__
    return is_ours and not (reads_a_store or isinstance(error, (VmapinfoError, RuntimeError)))


def _on_device(inputs: Inputs, resolved: Resolved) -> Inputs:
    """torchinfo would move the model to the inputs. Moving the inputs gives the same table."""
    device = next((slot.tensor.device for slot in resolved.slots), None)
    if device is None:
        return inputs

    def move(tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            return tensor
        has_values = not tensor.is_meta
        return tensor.to(device) if has_values else torch.zeros_like(tensor, device=device)

    return Inputs(*Copier(move).copy((inputs.args, inputs.kwargs)))


def _set_mode(modules: list[nn.Module], mode: str) -> None:
    """Also reaches templates that are not registered, which ``train()`` would miss."""
    if mode in ("train", "eval"):
        for module in modules:
            module.training = mode == "train"


def _resolve_unless_plain(model: nn.Module, inputs: Any) -> Resolved | None:
    """The model's tree, unless stock torchinfo can handle both it and its inputs."""
    modules = [module for _, module in registered_modules(model)]
    try:
        resolved = resolve(model)
    except InvalidInputError:
        if any(map(is_tensordict, modules)):
            raise
        return None
    uses_tensordicts = _has_tensordict(inputs) or any(map(is_tensordict_module, modules))
    return resolved if resolved.has_stores or uses_tensordicts else None


def _has_tensordict(value: Any) -> bool:
    parts = contents(value) or ()
    return is_tensor_collection(value) or any(_has_tensordict(part) for _, part in parts)


def _with_sizable_values(hook: Any, module: nn.Module, inputs: Any, outputs: Any) -> None:
    in_keys, out_keys = tensordict_keys(module)
    hook(module, _sizable(inputs, in_keys), _sizable(outputs, out_keys))


def _sizable(value: Any, keys: list[Any]) -> Any:
    """torchinfo sizes tensors and containers of them. Anything else gives its first tensor."""
    if (
        value is None
        or isinstance(value, Tensor)
        or (isinstance(value, (list, tuple, dict)) and not _has_tensordict(value))
    ):
        return value
    return next((tensor for _, tensor in survey(value, keys)[1]), None)


def _hooks_by_id(modules: Iterable[nn.Module]) -> dict[int, Any]:
    """The hooks by their handles' ids, which are unique in the process and survive copying."""
    tables = (table for module in modules for table in forward_hook_tables(module))
    return {handle: hook for table in tables for handle, hook in table.items()}


def _restore_hooks(copies: Iterable[nn.Module], own: dict[int, Any]) -> None:
    """Puts the user's hooks back, so that they write to the user's variables as in torchinfo."""
    for module in copies:
        for table in forward_hook_tables(module):
            for handle in table.keys() & own.keys():
                table[handle] = _restored_hook(own[handle], table[handle])


def _restored_hook(own: Any, copied: Any) -> Any:
    """The user's hook, except that any part of a model in it is the copy's."""
    if not isinstance(own, CLOSURES):
        is_torchs = type(own).__module__.startswith("torch.")  # pruning, say: a part of the layer
        return copied if is_torchs or isinstance(own, nn.Module) else own
    parts = {name for name, value in captured(own) if _is_part_of_a_model(value)}
    if not parts:
        return own
    if not isinstance(own, FunctionType) or copied.__code__ is not own.__code__:
        return copied
    cells = zip(
        own.__code__.co_freevars, own.__closure__ or (), copied.__closure__ or (), strict=True
    )
    closure = tuple(of_copy if name in parts else of_user for name, of_user, of_copy in cells)
    hook = FunctionType(own.__code__, own.__globals__, None, copied.__defaults__, closure or None)
    hook.__kwdefaults__ = copied.__kwdefaults__
    return hook


def _is_part_of_a_model(value: Any) -> bool:
    owner = value.__self__ if isinstance(value, MethodType) else value
    return isinstance(owner, (nn.Module, nn.Parameter))
