"""accelerate's offloading, which leaves meta tensors in a layer, and loads it for each call."""

from __future__ import annotations

import os
from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.compat.modules import registered_modules
from vmapinfo.isolate.plain import RULES, PlainCopy, Rule, like


def _offloading_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [h for h in _parts(hook) if getattr(h, "offload", None) is True] if hook else []


def _parts(hook: Any) -> Iterator[Any]:
    yield hook
    for part in getattr(hook, "hooks", ()):
        yield from _parts(part)


def _put_back(module: nn.Module, plain: PlainCopy) -> None:
    """The hooks stay, to move inputs between devices, but no longer load anything."""
    for hook in _offloading_hooks(module):
        weights, hook.weights_map, hook.offload = hook.weights_map, None, False
        if torch.device(hook.execution_device or "cpu").type != "cpu":
            continue  # the values are on another device than the run, so the meta tensors stay
        for prefix, layer in (
            registered_modules(module) if hook.place_submodules else [("", module)]
        ):
            tables: list[dict[str, Any]] = [layer._parameters, layer._buffers]
            for table in tables:
                for name, empty in table.items():
                    if empty is not None and empty.is_meta:
                        table[name] = _loaded(empty, weights, prefix + name, plain)


def _loaded(empty: Tensor, weights: Any, name: str, plain: PlainCopy) -> Tensor:
    if plain.stand_in(empty) is empty:
        values = _mapped(weights, name, plain)
        fits = (values.shape, values.dtype) == (empty.shape, empty.dtype)
        # A conversion would read the whole model into memory.
        plain.stand_ins[id(empty)] = like(empty, values.detach()) if fits else empty
    return plain.stand_ins[id(empty)]


def _mapped(weights: Any, name: str, plain: PlainCopy) -> Tensor:
    """An offloaded weight. One on disk is mapped, so that only what is computed with is read."""
    while hasattr(weights, "dataset"):
        weights, name = weights.dataset, weights.prefix + name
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


RULES.append(Rule(lambda module: bool(_offloading_hooks(module)), _put_back))
