"""Picks the model's weights out of all else that a training checkpoint holds."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.checkpoint.folders import BATCH_SIZE
from vmapinfo.compat.containers import contents
from vmapinfo.compat.tensordicts import is_tensordict
from vmapinfo.errors import UnfitError
from vmapinfo.layer import Shape, join_path

_WEIGHT_NAME = re.compile(r"(^|\.|__|proj_)(weight|bias)")
_NOT_THE_MODEL = re.compile(
    r"(^|[_.])(optim|optimi[sz]ers?|schedulers?|replay|buffers?|env_state|rng)([_.]|$)",
    re.IGNORECASE,
)
_MAX_DEPTH = 100


@dataclass
class Entries:
    """Tensors and TensorDict batch sizes by dotted name, and what was left out."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    batch_sizes: dict[str, Shape] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    found_under: str = ""


def entries_of(content: Any) -> Entries:
    is_pair = isinstance(content, tuple) and len(content) == 2
    if is_pair and all(isinstance(part, dict) and _is_flat(part) for part in content):
        content = {**content[0], **content[1]}  # from stack_module_state
    entries = Entries()
    found = dict(_state_dicts(content, "", entries.left_out, 0))
    models = {path: part for path, part in found.items() if _has_weights(part)}
    entries.left_out += [path for path in found if models and path not in models]
    kept = models or found
    for path, part in kept.items():
        is_whole = len(kept) == 1 and not isinstance(part, Tensor) and not path.isdecimal()
        entries.found_under = path if is_whole else ""
        _collect(part, "" if is_whole else path, entries, 0)
    return entries


def _state_dicts(
    value: Any, path: str, left_out: list[str], depth: int
) -> Iterator[tuple[str, Any]]:
    """Searches a training checkpoint, which holds state dicts beside other things."""
    parts = {name: part for name, part in _items(value) if _names_in(part)}
    if isinstance(value, Mapping) and "param_groups" in value:
        left_out.append(path)
        return
    own_weights = any(isinstance(p, Tensor) and _WEIGHT_NAME.search(n) for n, p in parts.items())
    is_tensordict = BATCH_SIZE in dict(_items(value)) and not any(map(_NOT_THE_MODEL.search, parts))
    if own_weights or is_tensordict or _is_flat(parts) or depth > _MAX_DEPTH:
        yield from [(path, value)] if parts else ()
        return
    has_loss = any(name.startswith("loss") and _has_weights(part) for name, part in parts.items())
    for name, part in parts.items():
        here = join_path(path, name)
        if isinstance(part, nn.Parameter):
            yield here, part
        elif (
            isinstance(part, Tensor)
            or (has_loss and name in ("collector", "policy"))  # copies of the loss's actor
            or (_NOT_THE_MODEL.search(name) and not _has_weights(part))
        ):
            left_out.append(here)
        else:
            yield from _state_dicts(part, here, left_out, depth + 1)


def _is_flat(parts: Mapping[str, Any]) -> bool:
    return all(isinstance(part, Tensor) or "_extra_state" in str(n) for n, part in parts.items())


def _names_in(value: Any) -> list[str]:
    entries = Entries()
    _collect(value, "", entries, 0)
    return list(entries.tensors)


def _has_weights(value: Any) -> bool:
    return isinstance(value, nn.Parameter) or any(map(_WEIGHT_NAME.search, _names_in(value)))


def _items(value: Any) -> Iterator[tuple[str, Any]]:
    if is_tensordict(value):
        yield BATCH_SIZE, value.batch_size
    for key, item in contents(value) or ():
        if not isinstance(item, (int, float)):
            yield ".".join(map(str, key)) if isinstance(key, tuple) else str(key), item


def _collect(value: Any, path: str, entries: Entries, depth: int) -> None:
    if depth + path.count(".") > 2 * _MAX_DEPTH or path.count(".") > _MAX_DEPTH:
        raise UnfitError(
            f"the checkpoint is nested deeper than {_MAX_DEPTH} levels; save a part of it"
        )
    if isinstance(value, Tensor):
        entries.tensors[path] = value
    elif path.rpartition(".")[2] == BATCH_SIZE and isinstance(value, torch.Size):
        entries.batch_sizes[path.rpartition(".")[0]] = tuple(value)
    elif not path.endswith("_extra_state"):
        # Newer tensordict keeps its batch sizes in the state dict's metadata.
        for name, about in _items(getattr(value, "_metadata", None)):
            if isinstance(about, dict) and isinstance(about.get("batch_size"), torch.Size):
                entries.batch_sizes[join_path(path, name).rstrip(".")] = tuple(about["batch_size"])
        for name, item in _items(value):
            _collect(item, join_path(path, name), entries, depth + 1)
