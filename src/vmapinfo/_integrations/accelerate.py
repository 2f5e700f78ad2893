"""accelerate: its wrapper of optimizers, and its offloading, which loads a layer for each call."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._compat.modules import registered_modules
from vmapinfo._integrations import hooks
from vmapinfo._isolate.plain import UNDOING, PlainCopy, wrap_like
from vmapinfo._summary.layer import Note

_SAMPLES = 32


def _offloading_hooks(hook: Any) -> Iterator[Any]:
    """Those of a layer's hook, and of the hooks chained in it, that load weights."""
    if getattr(hook, "offload", None) is True:
        yield hook
    for part in getattr(hook, "hooks", ()):
        yield from _offloading_hooks(part)


def _loaders(model: nn.Module) -> list[tuple[nn.Module, Any]]:
    layers = (layer for _, layer in registered_modules(model) if "_hf_hook" in vars(layer))
    return [(layer, hook) for layer in layers for hook in _offloading_hooks(layer._hf_hook)]


def _is_offloaded(module: nn.Module) -> bool:
    return "_hf_hook" in vars(module) and bool(_loaders(module))


def _undo_offloading(model: nn.Module, plain: PlainCopy) -> None:
    offloaded = {name for name, weight in model.named_parameters() if weight.is_meta}
    loaders = _loaders(model)
    uses_disk = any(hasattr(_source(hook.weights_map, "")[0], "index") for _, hook in loaders)
    for layer, hook in loaders:
        if hook.offload:  # layers may share a hook
            _put_back(layer, hook, plain)
    if uses_disk:
        _restore_ties(model, plain)
        _note_lost_ties(model, offloaded, plain)


def _put_back(module: nn.Module, hook: Any, plain: PlainCopy) -> None:
    """The hook stays, to move inputs between devices, but no longer loads anything."""
    weights, hook.weights_map, hook.offload = hook.weights_map, None, False
    loaded = []
    for prefix, layer in registered_modules(module) if hook.place_submodules else [("", module)]:
        tables: list[dict[str, Any]] = [layer._parameters, layer._buffers]
        for table in tables:
            for name, empty in table.items():
                if empty is not None and empty.is_meta:
                    table[name] = _loaded(empty, weights, prefix + name, plain)
                    loaded.append(prefix + name)
    if hook.execution_device is not None and torch.device(hook.execution_device).type != "cpu":
        state, device = vars(module), torch.device(hook.execution_device)
        state["_old_forward"] = partial(_on_device, module, loaded, device, state["_old_forward"])


def _on_device(
    module: nn.Module, names: list[str], device: Any, forward: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Has the weights on the device for the time of the call, as accelerate does."""
    with ExitStack() as restore:
        for path, _, name in (name.rpartition(".") for name in names):
            layer: Any = module.get_submodule(path)
            table = layer._parameters if name in layer._parameters else layer._buffers
            restore.callback(table.update, {name: table[name]})
            table[name] = table[name].to(device)
        return forward(*args, **kwargs)


def _loaded(empty: Tensor, weights: Any, name: str, plain: PlainCopy) -> Tensor:
    if plain.stand_in(empty) is empty:
        values = _mapped(weights, name, plain)
        fits = (values.shape, values.dtype) == (empty.shape, empty.dtype)
        # A conversion would read the whole model into memory.
        plain.stand_ins[id(empty)] = wrap_like(empty, values.detach()) if fits else empty
    return plain.stand_ins[id(empty)]


def _source(weights: Any, name: str) -> tuple[Any, str]:
    """The whole model's offloaded weights, and the full name of a layer's weight among them."""
    while hasattr(weights, "dataset"):
        weights, name = weights.dataset, weights.prefix + name
    return weights, name


def _mapped(weights: Any, name: str, plain: PlainCopy) -> Tensor:
    """An offloaded weight. One on disk is mapped, so that only what is computed with is read."""
    weights, name = _source(weights, name)
    entry = getattr(weights, "index", {}).get(name)
    if entry is None or name in weights.state_dict:
        return torch.as_tensor(weights[name])
    if file := entry.get("safetensors_file"):
        from safetensors import safe_open

        if file not in plain.files:  # tied weights then share a storage
            plain.files[file] = safe_open(file, framework="pt")
        return torch.as_tensor(plain.files[file].get_tensor(entry.get("weight_name", name)))
    file, shape = os.path.join(weights.save_folder, f"{name}.dat"), entry["shape"]
    dtype = getattr(torch, entry["dtype"])
    return torch.from_file(file, shared=False, size=prod(shape), dtype=dtype).view(shape)


def _sample(weight: Tensor) -> tuple[float, ...]:
    """A few values from all over a weight, so that only a few pages of its file are read."""
    if weight.is_meta or type(weight) is not nn.Parameter:
        return ()
    return tuple(weight.detach().reshape(-1)[:: weight.numel() // _SAMPLES + 1].tolist())


def _restore_ties(model: nn.Module, plain: PlainCopy) -> None:
    """The disk has a file for each name of a tied weight. transformers' models list their ties."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    for prefix, owner in registered_modules(model):
        for name, first_name in (vars(owner).get("all_tied_weights_keys") or {}).items():
            second, first = weights.get(prefix + name), weights.get(prefix + first_name)
            if second is None or first is None or second.shape != first.shape:
                continue
            if _sample(second) == _sample(first):  # or else the user has untied them
                path, _, attribute = name.rpartition(".")
                owner.get_submodule(path)._parameters[attribute] = first
                plain.stand_ins |= {key: first for key, t in plain.stand_ins.items() if t is second}


def _note_lost_ties(model: nn.Module, offloaded: set[str], plain: PlainCopy) -> None:
    """Notes weights that look equal and so may have been tied. Constant ones are ignored."""
    first_names: dict[object, str] = {}
    repeats = []
    for name, weight in model.named_parameters():
        if len(set(sample := _sample(weight))) > 1:
            first = first_names.setdefault((weight.shape, sample), name)
            if first != name and offloaded & {first, name}:
                repeats.append((name, first, weight.numel()))
    if repeats:
        name, first, _ = repeats[0]
        message = (
            f"offloading to disk forgets ties, and {name} looks equal to {first}. If such weights "
            f"were tied, {sum(count for *_, count in repeats):,} params are counted twice."
        )
        plain.notes.append(Note("tied", "", message))


def _inner_optimizer(given: Any) -> Any:
    is_wrapper = any(kind.__name__ == "AcceleratedOptimizer" for kind in type(given).__mro__)
    return given.optimizer if is_wrapper else None


def register() -> None:
    hooks.inner_optimizer.add(_inner_optimizer)
    UNDOING.append((_is_offloaded, _undo_offloading))
