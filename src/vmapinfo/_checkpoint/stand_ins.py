"""Inert stand-ins for a pickled model's modules, which the walk over live models can read.

A stand-in has the saved attributes and the name of its class, but none of its code.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from vmapinfo._base.words import shape_text
from vmapinfo._checkpoint.tensors import is_quantized, storages_of
from vmapinfo._checkpoint.unpickle import Decoder, Record, Skipped, module_state
from vmapinfo._compat.containers import ATOMS, contents, tree_leaves
from vmapinfo._compat.modules import (
    MODULE_TABLES,
    loose_attributes,
    packed_weights,
    registered_modules,
)
from vmapinfo._compat.tensordicts import SavedLoss, SavedTensorDict, SavedTensorDictModule
from vmapinfo._compat.tensors import is_lazy
from vmapinfo._resolve.tree import is_trained_kind
from vmapinfo._summary.layer import join_path

SCRIPT_PREFIX = "__torch__."
_TABLES = {"_parameters": Tensor, "_buffers": Tensor, "_modules": nn.Module}


class _Store(SavedTensorDict):
    _param_td: Any

    @property
    def batch_size(self) -> Any:
        return self._param_td.batch_size


class _KeyedModule(SavedTensorDictModule):
    @property
    def in_keys(self) -> Any:
        return vars(self).get("_in_keys", vars(self).get("in_keys"))

    @property
    def out_keys(self) -> Any:
        state, names = vars(self), ("_out_keys_apparent", "_out_keys", "out_keys")
        keys: Any = next((state[name] for name in names if name in state), [])
        more = state.get("_log_prob_keys") if state.get("return_log_prob") else None
        return [*keys, *(key for key in more or () if key not in keys)]


class _Packed:
    _unpacked: tuple[Tensor, Tensor | None]

    def _weight_bias(self) -> tuple[Tensor, Tensor | None]:
        return self._unpacked


class _Traced:
    """Tracing forgets a layer's options, so its weights' shapes describe it."""

    _parameters: dict[str, Tensor | None]

    def extra_repr(self) -> str:
        weights = self._parameters.items()
        return ", ".join(f"{name} {shape_text(t.shape)}" for name, t in weights if t is not None)


# A file does not name a class's bases. Each of these is told by an attribute that only it has.
_BASES = {
    "_param_td": _Store,
    "_has_update_associated": SavedLoss,
    "_in_keys": _KeyedModule,
    "in_keys": _KeyedModule,
    "_unpacked": _Packed,
}


def stand_in(found: Record, decode: Decoder) -> nn.Module:
    """The module that a record describes."""
    state = module_state(found) or {}
    if unpacked := _unpack(state.get("_packed_params") if state else found, decode):
        state = {**state, "_packed_params": None, "_unpacked": None}
    bases = dict.fromkeys(base for mark, base in _BASES.items() if mark in state)
    module: nn.Module = object.__new__(_class_for(found.name, tuple(bases)))
    nn.Module.__init__(module)
    decode.remember(found, module)  # its layers may point back at it
    own = vars(module)
    for name, value in state.items():
        if name not in MODULE_TABLES and not callable(getattr(type(module), name, None)):
            own[name] = _attribute(value, decode)
    for table, kind in _TABLES.items():
        for name, value in (decode(state.get(table)) or {}).items():
            if value is None or isinstance(value, kind):
                own[table][str(name)] = value
            else:
                is_known = isinstance(value, Skipped)
                own[str(name)] = Skipped(value.what if is_known else table, may_be_weights=True)
    # Weight norm and pruning leave the weight that they compute, which a file has as a leaf.
    for source in [name for name in module._parameters if name.endswith(("_v", "_orig"))]:
        if isinstance(computed := own.get(name := source.rpartition("_")[0]), Tensor):
            own[name] = computed.detach()
    try:
        module.extra_repr()
    except Exception:  # one of torch's layers, without the options that this version expects
        module.__class__ = _class_for(type(module).__name__, ())
    if unpacked:
        own["_unpacked"] = unpacked
    elif not state:
        own["state"] = Skipped(found.name, may_be_weights=True)
    return module


@lru_cache(maxsize=1024)
def _class_for(name: str, bases: tuple[type, ...]) -> Any:
    """torch.nn's own layers keep their class, which prints their options. None is ever built."""
    where, _, title = name.rpartition(".")
    if where.startswith("torch.nn.modules.") and where in sys.modules:
        known = vars(sys.modules[where]).get(title)
        if isinstance(known, type) and issubclass(known, nn.Module):
            return known
    if name.startswith(SCRIPT_PREFIX):
        bases = (*bases, _Traced)
    return type(title, (*bases, nn.Module), {"__module__": where})


def _attribute(saved: Any, decode: Decoder) -> Any:
    value = decode(saved)
    if not isinstance(value, Skipped):
        return value
    if value.what == "types.SimpleNamespace" and value.attributes:
        return SimpleNamespace(**value.attributes)
    return saved if isinstance(saved, type) else value  # such as an activation, shown by its name


def _unpack(packed: Any, decode: Decoder) -> tuple[Tensor, Tensor | None] | None:
    """torch.ao saves a packed layer as nested tuples, in which the bias follows the weight."""
    if not isinstance(packed, Record) or not isinstance(packed.state, tuple):
        return None
    items: list[Any] = [*tree_leaves(decode(packed.state)), None]
    places = [at for at, t in enumerate(items) if isinstance(t, Tensor) and is_quantized(t)]
    if len(places) != 1:
        return None
    weight, bias = items[places[0] : places[0] + 2]
    return weight, bias if isinstance(bias, Tensor) else None


@dataclass(eq=False)
class SavedModel:
    """A whole model in a file, with every tensor and unopened object that it holds."""

    module: nn.Module
    tensors: list[Tensor] = field(default_factory=list)
    skipped: dict[str, Skipped] = field(default_factory=dict)

    def __post_init__(self) -> None:
        seen: set[int] = set()
        pending: list[tuple[str, Any]] = [("", self.module)]
        for path, value in pending:
            if type(value) in ATOMS or id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                self.tensors.append(value)
            elif isinstance(value, Skipped):
                self.skipped[path] = value
            else:
                pending += [(join_path(path, str(key)), part) for key, part in _parts(value)]

    @property
    def weights(self) -> list[Tensor]:
        return [t for t in self.tensors if is_trained_kind(t) or is_quantized(t)]

    def is_within(self, storages: set[int]) -> bool:
        """Whether all its weights lie in these storages."""
        return storages_of(self.weights) <= storages

    def registered_params(self) -> dict[str, Tensor]:
        """The params that its state dict would have, by their keys."""
        return {
            prefix + name: tensor
            for prefix, layer in registered_modules(self.module)
            if not prefix.endswith("_packed_params.")  # its layer has these weights too
            for name, tensor in (packed_weights(layer) or layer._parameters).items()
            if tensor is not None and not is_lazy(tensor)
        }


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if not isinstance(value, nn.Module):
        return list(contents(value) or ())
    registered = (item for table in _TABLES for item in vars(value)[table].items())
    return [*registered, *loose_attributes(value)]
