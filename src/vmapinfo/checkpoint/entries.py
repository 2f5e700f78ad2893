"""Picks the model's weights out of all else that a training checkpoint holds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vmapinfo import internals
from vmapinfo.checkpoint.readers import BATCH_SIZE
from vmapinfo.errors import UnfitError
from vmapinfo.layer import Shape, join_path

_WEIGHT_NAME = re.compile(r"weight|bias")
_NOT_THE_MODEL = re.compile(r"optim|scheduler|replay|^buffer_|^env_state|rng", re.IGNORECASE)
_MAX_DEPTH = 100


@dataclass
class Entries:
    """Tensors and TensorDict batch sizes by dotted name, and what was left out."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    batch_sizes: dict[str, Shape] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    found_under: str = ""


def entries_of(content: Any) -> Entries:
    entries = Entries()
    if (
        isinstance(content, tuple)
        and len(content) == 2
        and all(isinstance(part, dict) for part in content)
    ):
        content = {**content[0], **content[1]}  # the pair from stack_module_state
    parts = dict(_items(content))
    if _is_state_dict(parts):
        _collect(content, "", entries, 0)
        return entries
    chosen = {}
    for name, part in parts.items():
        inner = Entries()
        _collect(part, name, inner, 0)
        is_optimizer = isinstance(part, Mapping) and "param_groups" in part
        # A collector's policy is a copy of the actor in the loss.
        is_copy = name == "collector" and any(other.startswith("loss") for other in parts)
        if inner.tensors and (
            isinstance(part, Tensor) or is_optimizer or is_copy or _NOT_THE_MODEL.search(name)
        ):
            entries.left_out.append(name)
        elif inner.tensors:
            chosen[name] = (part, inner)
    named = {
        name: pair
        for name, pair in chosen.items()
        if any(map(_WEIGHT_NAME.search, pair[1].tensors))
    }
    entries.left_out += [name for name in chosen if named and name not in named]
    kept = named or chosen
    for name, (part, _) in kept.items():
        entries.found_under = name if len(kept) == 1 and not name.isdecimal() else ""
        _collect(part, "" if entries.found_under else name, entries, 0)
    return entries


def _is_state_dict(parts: dict[str, Any]) -> bool:
    """As opposed to a training checkpoint, which holds state dicts beside other things."""
    if BATCH_SIZE in parts and not any(map(_NOT_THE_MODEL.search, parts)):
        return True
    nested = [
        v
        for k, v in parts.items()
        if isinstance(v, (Mapping, list)) and not k.endswith("_extra_state")
    ]
    return not nested or any(
        isinstance(v, Tensor) and _WEIGHT_NAME.search(k) for k, v in parts.items()
    )


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    if internals.is_tensordict(value):
        yield BATCH_SIZE, value.batch_size
        yield from internals.tensordict_items(value)
    elif isinstance(value, Mapping):
        yield from (
            (".".join(map(str, k)) if isinstance(k, tuple) else str(k), v) for k, v in value.items()
        )
    elif isinstance(value, (list, tuple)):
        yield from (
            (str(at), item) for at, item in enumerate(value) if not isinstance(item, (int, float))
        )


def _collect(value: Any, path: str, entries: Entries, depth: int) -> None:
    if depth + path.count(".") > 2 * _MAX_DEPTH or path.count(".") > _MAX_DEPTH:
        raise UnfitError(
            f"the checkpoint is nested deeper than {_MAX_DEPTH} levels; save a part of it"
        )
    if isinstance(value, Tensor):
        entries.tensors[path] = value
    elif path.rpartition(".")[2] == BATCH_SIZE and isinstance(value, torch.Size):
        entries.batch_sizes[path.rpartition(".")[0]] = tuple(value)
    elif not path.endswith("_extra_state") and not (
        isinstance(value, Mapping) and "param_groups" in value
    ):
        # Newer tensordict keeps its batch sizes in the state dict's metadata.
        for name, about in _items(getattr(value, "_metadata", None)):
            if isinstance(about, dict) and isinstance(about.get("batch_size"), torch.Size):
                entries.batch_sizes[join_path(path, name).rstrip(".")] = tuple(about["batch_size"])
        for name, item in _items(value):
            _collect(item, join_path(path, name), entries, depth + 1)
