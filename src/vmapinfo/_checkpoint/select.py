"""Picks the model's weights out of all else that a training checkpoint holds."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.words import listed
from vmapinfo._checkpoint.io import MAX_DEPTH, too_deep
from vmapinfo._checkpoint.models import has_params_only_in
from vmapinfo._checkpoint.optimizer import SavedOptimizer, take_optimizers
from vmapinfo._checkpoint.quantized import join_parts
from vmapinfo._checkpoint.stand_ins import SavedModel
from vmapinfo._checkpoint.tensors import storages_of
from vmapinfo._checkpoint.unpickle import Skipped
from vmapinfo._compat.containers import ATOMS, contents
from vmapinfo._compat.modules import is_layer
from vmapinfo._compat.tensors import is_lazy
from vmapinfo._resolve.torchrl import copies_of_the_actor
from vmapinfo._summary.layer import Note, Shape, free_name, join_path

BATCH_SIZE = "__batch_size"
"""The key under which a reader puts the leading dimensions that a dict's tensors share."""

_WEIGHT_NAME = re.compile(r"(^|\.|__|proj_)(weight|bias)(?!_decay)")
NOT_THE_MODEL = re.compile(
    r"(^|[_.])(optim|optimi[sz]ers?|schedulers?|replay|buffers?|(env|opt)_state|rng)([_.]|$)",
    re.IGNORECASE,
)
# These are no weights whatever they hold, even in a flat file, where a model's parts are keys too.
_TRAINING_STATE = re.compile(
    r"(.*?\.)??(opt_state|replay_buffer|optimi[sz]er\w*(?=.*\.(exp_avg\w*|mu|nu)\b))(?=\.)"
)
_SAYS_NO_ROLE = {"state", "dict", "dicts", "sd", "model", "net", "weights", "params", "checkpoint"}
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")
# What Lightning saves beside its "state_dict", which has the averaged weights if there are any.
_LIGHTNINGS_COPIES = ("current_model_state", "callbacks", "hyper_parameters")

Tree = dict[str, Any]  # of tensors, batch sizes, whole models and trees


@dataclass
class Entries:
    """Tensors, whole models and batch sizes by dotted name, and what else a checkpoint holds."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    models: dict[str, SavedModel] = field(default_factory=dict)
    batch_sizes: dict[str, Shape] = field(default_factory=dict)
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    skipped: dict[str, Skipped] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    presumed_copies: dict[str, list[Tensor]] = field(default_factory=dict)
    """The weights that are left out because their key says that they repeat others."""
    found_under: str = ""
    """The key of the one state dict that the model was found in."""
    state_dicts: list[str] = field(default_factory=list)
    """The keys of the state dicts, if there are several."""
    notes: list[Note] = field(default_factory=list)

    @property
    def has_weights(self) -> bool:
        return _has_weights(self.tensors) or _has_weights(self.models)

    def storages(self) -> set[int]:
        held = (tensor for model in self.models.values() for tensor in model.tensors)
        return storages_of((*self.tensors.values(), *held))


def select_model(content: Any) -> Entries:
    is_pair = isinstance(content, tuple) and len(content) == 2
    if is_pair and all(isinstance(part, dict) and _is_flat(part) for part in content):
        if content[0].keys().isdisjoint(content[1]):  # from stack_module_state, not two agents
            content = {**content[0], **content[1]}
    entries = Entries()
    tree = _opened(content, "", entries, 0)
    is_model = isinstance(tree, SavedModel)
    found = {"": tree} if is_model else _by_path(_state_dicts(tree, "", entries))
    models = {path: part for path, part in found.items() if _has_weights(part)}
    models = _without_repeats(models, entries)
    entries.left_out += [path for path in found if models and path not in models]
    kept = models or found
    entries.state_dicts = list(kept) if len(kept) > 1 else []
    for path, part in kept.items():
        is_whole = len(kept) == 1 and not isinstance(part, Tensor) and not path.isdecimal()
        entries.found_under = path if is_whole else ""
        for key, leaf in _leaves(part, "" if is_whole else path):
            if isinstance(leaf, Tensor) and (state := _TRAINING_STATE.match(key)):
                entries.left_out.append(join_path(entries.found_under, state[0]))
            elif isinstance(leaf, Tensor):
                entries.tensors[free_name(key, entries.tensors)] = leaf
            elif isinstance(leaf, SavedModel):
                entries.models[free_name(key, entries.models)] = leaf
            else:
                entries.batch_sizes[key.rpartition(".")[0]] = tuple(leaf)
    entries.left_out = list(dict.fromkeys(entries.left_out))
    return entries


def _by_path(items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, item in items:
        name = ".".join(map(str, key)) if isinstance(key, tuple) else str(key)
        found[free_name(name, found)] = item
    return found


def _without_repeats(parts: dict[str, Any], entries: Entries) -> dict[str, Any]:
    """Drops a whole model that was saved beside its own state dict."""
    whole = {path: part for path, part in parts.items() if isinstance(part, SavedModel)}
    states = {key: state for key, part in parts.items() if whole and (state := _state_of(part))}
    if not states:
        return parts
    named = storages_of(t for state in states.values() for t in state.values())
    repeats = {p for p, m in whole.items() if m.is_within(named) and has_params_only_in(m, named)}
    taken = storages_of(t for path in repeats for t in whole[path].weights)
    params = {path: model.registered_params() for path, model in whole.items()}
    layouts = {path: _layout(own) for path, own in params.items() if own}
    for key, state in states.items():
        if not taken.isdisjoint(storages_of(state.values())):
            continue
        layout = _layout(state)
        alike = [path for path, own in layouts.items() if own <= layout and path not in repeats]
        # "state_dict" or "actor_state" is the actor's own, but "critic_2" is another net's.
        own = next((path for path in alike if _words(key) - _SAYS_NO_ROLE <= _words(path)), None)
        # A state dict lacks a stack that the model has not registered.
        if own is not None and has_params_only_in(whole[own], storages_of(params[own].values())):
            repeats.add(own)
            entries.presumed_copies[own] = list(params[own].values())
            message = f"presumed by names and shapes to be the state dict of {own}: {key}."
            entries.notes.append(Note("left-out", "", message))
        elif alike:
            message = f"{key} may be the state dict of {own or alike[0]}, but both count as params."
            entries.notes.append(Note("presumed-params", "", message))
    return {path: part for path, part in parts.items() if path not in repeats}


def _state_of(part: Any) -> dict[str, Tensor]:
    return {key: t for key, t in _leaves(part, "") if isinstance(t, Tensor) and not is_lazy(t)}


def _layout(state: dict[str, Tensor]) -> set[tuple[str, Shape]]:
    return {(_WRAPPERS.sub("", key), tensor.shape) for key, tensor in state.items()}


def _words(path: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+|\d+", path.lower()))


def _opened(value: Any, path: str, entries: Entries, depth: int) -> Any:
    """The tree or the whole model in a value. Optimizers and skipped objects go to ``entries``."""
    if is_layer(value):
        model = SavedModel(value)
        if not path or model.tensors or any(map(_may_hold_weights, model.skipped.values())):
            return model
        value = Skipped(f"{type(value).__module__}.{type(value).__name__}")
    if isinstance(value, Skipped):
        if not value.attributes:
            entries.skipped[free_name(path, entries.skipped)] = value
        value = value.attributes
    return _tensor_tree(value, path, entries, depth) if contents(value) else {}


def _may_hold_weights(skipped: Skipped) -> bool:
    return bool(skipped.may_be_weights or skipped.weights or skipped.modules)


def _tensor_tree(value: Any, path: str, entries: Entries, depth: int) -> Tree:
    items = contents(value) or ()
    if not isinstance(value, dict):  # such as a long history of losses
        items = [(at, item) for at, item in items if type(item) not in ATOMS]
    state = _by_path(items)
    if depth + max((key.count(".") for key in state), default=0) > MAX_DEPTH:
        raise too_deep()
    for optimizer in take_optimizers(state, path):
        entries.optimizers.append(optimizer)
        entries.left_out.append(optimizer.path)
    join_parts(state, entries.notes)
    tree: Tree = {}
    # Newer tensordict keeps its batch sizes in the state dict's metadata.
    for key, about in contents(getattr(value, "_metadata", None)) or ():
        if isinstance(about, dict) and isinstance(about.get("batch_size"), torch.Size):
            tree[join_path(str(key).rstrip("."), BATCH_SIZE)] = about["batch_size"]
    for key, item in state.items():
        if isinstance(item, Tensor) or (isinstance(item, torch.Size) and key.endswith(BATCH_SIZE)):
            tree[key] = item
        elif not key.endswith("_extra_state"):
            here = join_path(path, key)
            if below := _opened(item, here, entries, depth + 1 + key.count(".")):
                tree[key] = below
    return tree


def _state_dicts(tree: Tree, path: str, entries: Entries) -> Iterator[tuple[str, Any]]:
    """Searches a training checkpoint, which holds state dicts beside other things."""
    parts = {name: part for name, part in tree.items() if any(True for _ in _names_in(part))}
    own_weights = any(isinstance(p, Tensor) and _WEIGHT_NAME.search(n) for n, p in parts.items())
    is_tensordict = BATCH_SIZE in tree and not any(map(NOT_THE_MODEL.search, parts))
    if own_weights or is_tensordict or _is_flat(parts):
        if parts:
            yield path, tree
        if strays := [] if is_tensordict else [join_path(path, name) for name in _strays(parts)]:
            message = f"counted, but may be other data saved beside the model: {listed(strays)}."
            entries.notes.append(Note("presumed-params", "", message))
        return
    models = [name for name, part in parts.items() if _has_weights(part)]
    for name, part in parts.items():
        here = join_path(path, name)
        if isinstance(part, (nn.Parameter, SavedModel)):
            yield here, part
        elif (
            isinstance(part, Tensor)
            or (name in _LIGHTNINGS_COPIES and "state_dict" in models)
            or name in copies_of_the_actor(models)
            or (NOT_THE_MODEL.search(name) and not (name in models and _has_layers(part)))
        ):
            entries.left_out.append(here)
            # "collector" is a key of TorchRL's trainer, but anyone may call a net "policy".
            if name == "policy" and name in models:
                entries.presumed_copies[here] = list(_state_of(part).values())
        else:
            yield from _state_dicts(part, here, entries)


def _strays(parts: Tree) -> list[str]:
    """What counts only because it lies in one dict with a tensor that is named like a weight."""
    has_inner_model = any(_has_weights(p) for p in parts.values() if not isinstance(p, Tensor))
    is_wrapper = has_inner_model and not any("." in name for name in parts)
    return [
        name
        for name, part in parts.items()
        if (isinstance(part, dict) or (is_wrapper and isinstance(part, Tensor)))
        and not (_has_weights(part) or _TRAINING_STATE.match(f"{name}."))
    ]


def _has_layers(part: Tree) -> bool:
    """A prioritized buffer has weights too, but one for each sample."""
    return not all(
        isinstance(leaf, Tensor) and "bias" not in name and sum(n > 1 for n in leaf.shape) < 2
        for name, leaf in _leaves(part, "")
        if isinstance(leaf, SavedModel) or (_WEIGHT_NAME.search(name) and not is_lazy(leaf))
    )


def _is_flat(parts: Mapping[str, Any]) -> bool:
    return all(isinstance(part, Tensor) for part in parts.values())


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, join_path(path, key))
    else:
        yield path, value


def _names_in(value: Any) -> Iterator[str]:
    for name, leaf in _leaves(value, ""):
        if isinstance(leaf, Tensor):
            yield name
        elif isinstance(leaf, SavedModel):
            yield "weight" if leaf.weights else name


def _has_weights(value: Any) -> bool:
    return isinstance(value, nn.Parameter) or any(map(_WEIGHT_NAME.search, _names_in(value)))
