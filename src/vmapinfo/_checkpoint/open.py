"""Opens a checkpoint as the same counted tree that a live model resolves to. Lists every format."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from vmapinfo._base.errors import InvalidInputError, require_count
from vmapinfo._base.garbage import collection_paused
from vmapinfo._base.words import listed
from vmapinfo._checkpoint.agents import has_stack_of, mark_listed_agents
from vmapinfo._checkpoint.formats import Reader
from vmapinfo._checkpoint.formats.arrays import NUMPY, SAFETENSORS
from vmapinfo._checkpoint.formats.huggingface import HUGGING_FACE
from vmapinfo._checkpoint.formats.tensordict import CONSOLIDATED_TENSORDICT, TENSORDICT, TORCHRL
from vmapinfo._checkpoint.formats.torch_distributed import TORCH_DISTRIBUTED
from vmapinfo._checkpoint.formats.torch_save import STABLE_BASELINES3, TORCH_SAVE
from vmapinfo._checkpoint.formats.torchscript import TORCHSCRIPT
from vmapinfo._checkpoint.io import parsing
from vmapinfo._checkpoint.models import resolve_models
from vmapinfo._checkpoint.optimizer import SavedOptimizer
from vmapinfo._checkpoint.presumed import (
    presumed_copy_notes,
    presumed_param_notes,
    saved_twice_notes,
)
from vmapinfo._checkpoint.select import Entries, select_model
from vmapinfo._checkpoint.stand_ins import SavedModel
from vmapinfo._checkpoint.tensors import saved_encoding
from vmapinfo._checkpoint.tree import TreeBuilder
from vmapinfo._checkpoint.unpickle import Skipped
from vmapinfo._compat.tensors import storage_id
from vmapinfo._integrations import load_integrations
from vmapinfo._resolve import ledger
from vmapinfo._resolve.notes import lazy_notes, tie_notes
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import Note, join_path

# The first format that recognizes a file or folder reads it.
FORMATS = (
    TORCHRL,  # before TENSORDICT, which would take a component's folder for a TensorDict's parent
    TORCH_DISTRIBUTED,  # other formats may lie in its folder, and hold less
    HUGGING_FACE,
    SAFETENSORS,
    NUMPY,
    TORCHSCRIPT,
    STABLE_BASELINES3,
    TENSORDICT,
    TORCH_SAVE,
    CONSOLIDATED_TENSORDICT,  # the last to read files, since it has no mark at its start
)

_LIMITS = (
    "a file does not tell weights from buffers or frozen from trainable. Buffers are known here "
    "by name and dtype; the rest counts as trainable params. Layers without weights are not in it."
)
_LIMITS_OF_MODELS = (
    "read without the model's code, so only torch.nn's own layers show their options."
)


@dataclass(frozen=True)
class Saved:
    """A checkpoint's model. Its slots hold meta tensors, which ``values.blocks`` can read."""

    path: Path
    root: Node
    slots: list[Slot]
    notes: list[Note]
    optimizers: list[SavedOptimizer]
    keys: dict[Node, str]
    """Each node's prefix in the file's keys."""
    state_dicts: list[str]
    """The keys of the models that were saved side by side, other than agents' own."""


@collection_paused()
def open_saved(file: str | os.PathLike[str], agents: int | None = None) -> Saved:
    if not isinstance(file, (str, os.PathLike)):
        raise TypeError(f"the checkpoint must be given as a path, not as {type(file).__name__}")
    agents = None if agents is None else require_count("agents", agents)
    path, reader = Path(file).expanduser(), Reader(FORMATS)
    content = reader.read(path)
    load_integrations()
    with parsing(path):
        entries = select_model(content)
        _require_a_model(entries, path)
        models, keys, model_notes = resolve_models(entries.models)
    builder = TreeBuilder(entries, agents)
    root = builder.build(models)
    keys = keys | builder.keys
    state_dicts = entries.state_dicts
    if agents is not None and not has_stack_of(agents, root):
        own = tuple(f"{key}." for key in mark_listed_agents(root, agents, state_dicts, keys, path))
        state_dicts = [key for key in state_dicts if not f"{key}.".startswith(own)]
    nodes, slots = list(root.walk()), list(root.all_slots())
    for slot in slots:
        slot.encoding = saved_encoding(slot.tensor)
    ledger.count(slots)
    limits = _LIMITS if entries.tensors else _LIMITS_OF_MODELS
    notes = [Note("checkpoint", "", limits), *reader.notes, *entries.notes]
    notes += [*builder.notes, *model_notes]
    notes += [*lazy_notes(slots), *tie_notes(nodes), *presumed_param_notes(nodes)]
    notes += presumed_copy_notes(entries.presumed_copies | builder.presumed_copies, slots)
    apart = set(entries.state_dicts)
    notes += saved_twice_notes([node for node in nodes if builder.keys.get(node) in apart])
    notes += [slot.encoding.note for slot in slots if slot.encoding and slot.encoding.note]
    notes += _left_out_notes(entries)
    notes = list(dict.fromkeys(notes))
    return Saved(path, root, slots, notes, entries.optimizers, keys, state_dicts)


def _require_a_model(entries: Entries, path: Path) -> None:
    is_empty = not (entries.tensors or entries.models)
    objects = sorted(entries.skipped.values(), key=lambda skipped: not skipped.weights)
    if objects and (is_empty or (objects[0].weights and not entries.has_weights)):
        raise InvalidInputError(
            f"{path} holds no named weights, only a pickled object ({objects[0].what}), which is "
            "not opened, because that could run code. Save model.state_dict() instead; or, if "
            "you trust the file, load it yourself and call summarize on the model."
        )
    if is_empty:
        only = ", only an optimizer's state" if entries.optimizers else ""
        raise InvalidInputError(f"{path} holds no named weights{only}; save model.state_dict()")


def _left_out_notes(entries: Entries) -> list[Note]:
    counted = entries.storages()
    is_counted = cache(lambda module: SavedModel(module).is_within(counted))

    def hides_weights(skipped: Skipped) -> bool:
        unseen = any(storage_id(weight) not in counted for weight in skipped.weights)
        return skipped.may_be_weights or unseen or not all(map(is_counted, skipped.modules))

    hidden, others = list[str](), list[str]()
    for key, skipped in entries.skipped.items():
        is_hidden = key.rpartition(".")[2] in ("weight", "bias") or hides_weights(skipped)
        (hidden if is_hidden else others).append(f"{key} ({skipped.what})")
    for path, model in entries.models.items():  # their options are not worth a note
        inside = model.skipped.items()
        hidden += [f"{join_path(path, key)} ({s.what})" for key, s in inside if hides_weights(s)]
    source = f"read from {entries.found_under!r}; " if entries.found_under else ""
    lists = (
        ("uncounted-weights", "not opened, and may hold weights", hidden),
        ("left-out", f"{source}not counted, as no part of the model", entries.left_out),
        ("left-out", "skipped, and never opened", others),
    )
    return [Note(code, "", f"{why}: {listed(names, 8)}.") for code, why, names in lists if names]
