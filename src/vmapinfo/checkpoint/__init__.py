"""Summaries of saved weights, without the code that made them."""

from __future__ import annotations

import os
import warnings
from numbers import Integral
from pathlib import Path

from vmapinfo.analysis.freeze import freeze
from vmapinfo.checkpoint.entries import entries_of
from vmapinfo.checkpoint.readers import read
from vmapinfo.checkpoint.tree import TreeBuilder
from vmapinfo.errors import UnfitError
from vmapinfo.layer import Note
from vmapinfo.resolve import ledger
from vmapinfo.resolve.notes import lazy_notes, tie_notes
from vmapinfo.summary import Summary

_LIMITS = (
    "a file does not tell weights from buffers or frozen from trainable. Buffers are known here "
    "by name and dtype; the rest counts as trainable params. Layers without weights are not in it."
)


def summarize_checkpoint(file: str | os.PathLike[str], *, agents: int | None = None) -> Summary:
    """The layers, shapes, counts and stacks in a saved file, from its metadata alone.

    ``file`` is a ``torch.save`` state dict, also inside a training checkpoint, a safetensors
    file, or a saved TensorDict folder. ``agents`` says how many agents its nets are for.
    """
    if not isinstance(file, (str, os.PathLike)):
        raise TypeError(f"the checkpoint must be given as a path, not as {type(file).__name__}")
    if agents is not None and (not isinstance(agents, Integral) or isinstance(agents, bool)):
        raise TypeError(f"agents must be a whole number, not {agents!r}")
    if agents is not None and agents < 1:
        raise UnfitError(f"agents must be 1 or more, not {agents}")
    path = Path(file).expanduser()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        entries = entries_of(read(path))
    if not entries.tensors:
        raise UnfitError(f"{path} holds no named weights; save model.state_dict()")
    builder = TreeBuilder(entries, agents and int(agents))
    root = builder.build()
    nodes, slots = list(root.walk()), list(root.all_slots())
    if agents is not None and not builder.used_agents:
        sizes = sorted({node.stack.size for node in nodes if node.stack})
        found = f"its stacks have the sizes {sizes}" if sizes else "it has no stack"
        raise UnfitError(
            f"agents={agents} fits nothing in {path}: {found}. Leave agents out, or correct it."
        )
    ledger.count(slots)
    notes = [Note("checkpoint", "", _LIMITS), *builder.notes, *lazy_notes(slots), *tie_notes(nodes)]
    if entries.left_out:
        source = f"read from {entries.found_under!r}; " if entries.found_under else ""
        message = (
            f"{source}not counted, as no part of the model: {', '.join(entries.left_out[:8])}."
        )
        notes.append(Note("left-out", "", message))
    return Summary(freeze(root, None, (), {}), tuple(notes))
