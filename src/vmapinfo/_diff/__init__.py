"""``diff``: what differs between two models, in their layers and in their members' values.

Stored summaries are compared without importing torch.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from vmapinfo._base.words import count_text, listed
from vmapinfo._diff.changes import Change, Diff, WeightPair
from vmapinfo._diff.structure import compare_layers
from vmapinfo._diff.values import Batched, may_be_rounding, value_changes
from vmapinfo._diff.weights import compare_weights
from vmapinfo._diff.wiring import WiringComparison
from vmapinfo._summary.summary import Summary

if TYPE_CHECKING:
    from torch import nn

    from vmapinfo._resolve.tree import Slot

    Subject = nn.Module | Summary | str | os.PathLike[str]

__all__ = ["Change", "Diff", "diff"]

_TOTALS = ("params", "trainable_params", "target_params", "buffers", "param_bytes", "macs")
_NO_VALUES = "Values were not compared: that takes stats=True on both sides."
_ONE_HAS_VALUES = "Values were not compared: take both summaries with stats=True."
_ROUNDED = "Values of {} agree within 1%: a model and a file round quantized weights differently."
_ONLY_WEIGHTS = "Only weights were compared, not layers: one side is a checkpoint."
_ONLY_SHAPES = "Only names, shapes and dtypes of weights were compared: one side is a checkpoint."


def diff(a: Subject, b: Subject, *, stats: bool = False, agents: int | None = None) -> Diff:
    """The layers added, removed and changed from ``a`` to ``b``. It is true when there are any.

    Where both sides have statistics, it also says how far each member's layers moved, the largest
    first: exactly between models and files, and as an estimate where a side is a summary.

    Args:
        a: a model, a summary, or the path of a checkpoint.
        b: likewise.
        stats: reads the values of models and checkpoints. A summary has its own, or none.
        agents: for checkpoints, as in ``summarize_checkpoint``.

    Example:
        >>> from torch import nn
        >>> (change,) = diff(nn.Sequential(nn.ReLU()), nn.Sequential(nn.Tanh())).changes
        >>> print(change)
        ~ 0: type ReLU → Tanh
    """
    if agents is not None and not any(isinstance(side, (str, os.PathLike)) for side in (a, b)):
        raise TypeError("agents= is only for a checkpoint given by its path")
    (old, old_slots, old_paths), (new, new_slots, new_paths) = (
        _side(subject, stats, agents) for subject in (a, b)
    )
    wiring = WiringComparison(old, new)
    if by_name := old.from_checkpoint or new.from_checkpoint:
        changes, pairs = compare_weights(old, new, old_paths or new_paths)
    else:
        changes, pairs = compare_layers(old.root, new.root, wiring)
    # A file cannot say what is frozen, so its totals differ from a model's without any change.
    footer = list(_totals(old, new)) if changes or not by_name else []
    # A sharded or meta model has no statistics even on request, which gets its own heading.
    asked = [s.has_stats or any(note.code == "no-stats" for note in s.notes) for s in (old, new)]
    if by_name:
        footer.append(_ONLY_WEIGHTS if all(asked) else _ONLY_SHAPES)
    else:
        footer += wiring.remarks()
    if not all(asked):
        reason = _ONE_HAS_VALUES if any(asked) else _NO_VALUES
        return Diff(tuple(changes), tuple(footer), (reason,))
    heading = list(_not_compared(pairs))
    if old.from_checkpoint != new.from_checkpoint:
        rounded = dict.fromkeys(pair.new.path for pair in pairs if may_be_rounding(pair))
        pairs = [pair for pair in pairs if pair.new.path not in rounded]
        if rounded:
            heading.append(_ROUNDED.format(listed(list(rounded), 3)))
    has_axes = any(pair.has_moved and len(pair.new.weight.shape or ()) > 2 for pair in pairs)
    batched = (_batched(b) or _batched(a)) if has_axes and old_slots and new_slots else {}
    changes += value_changes(pairs, old_slots, new_slots, batched)
    return Diff(tuple(changes), tuple(footer), tuple(heading))


def _side(
    subject: Subject, stats: bool, agents: int | None
) -> tuple[Summary, list[Slot], dict[str, str]]:
    """Its summary, its weights if they are still there, and a model's paths by saved name."""
    if isinstance(subject, Summary):
        return subject, [], {}
    if isinstance(subject, (str, os.PathLike)):
        from vmapinfo._api.saved import summarize_saved
        from vmapinfo._checkpoint.open import open_saved

        saved = open_saved(subject, agents)
        return summarize_saved(saved, stats), saved.slots, {}
    from vmapinfo._api import summarize
    from vmapinfo._compat.modules import registered_modules
    from vmapinfo._integrations import require_model
    from vmapinfo._isolate.plain import PlainCopy
    from vmapinfo._resolve import resolve

    summary, model = summarize(subject, stats=stats), PlainCopy(require_model(subject)).model
    slots = resolve(model).slots
    paths = {id(slot.tensor): slot.path for slot in reversed(slots)}
    by_name = {
        prefix + name: paths[id(tensor)]
        for prefix, module in registered_modules(model)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if id(tensor) in paths
    }
    return summary, slots, by_name


def _batched(subject: Subject) -> Batched:
    """The members along the axes of a live model's weights, if a likely input shows any."""
    if isinstance(subject, (Summary, str, os.PathLike)):
        return {}
    from vmapinfo._integrations import require_model
    from vmapinfo._isolate.plain import PlainCopy
    from vmapinfo._members.find.finder import find_teams
    from vmapinfo._members.find.likely import run_on_likely_input
    from vmapinfo._resolve import resolve
    from vmapinfo._resolve.candidates import is_raw

    root = resolve(model := PlainCopy(require_model(subject)).model).root
    has_raw = any(is_raw(slot, 3) for slot in root.all_slots())
    run = run_on_likely_input(model, root) if has_raw else None
    return find_teams(run.final_tree().root, run).batched if run else {}


def _not_compared(pairs: list[WeightPair]) -> Iterator[str]:
    left = defaultdict(list)
    for pair in pairs:
        one, other = pair.old.weight, pair.new.weight
        if not (one.count and other.count) or pair.stats():
            continue
        if not (one.stats and other.stats):
            reason = "a side has none that can be read, as when it is sharded or on the meta device"
        elif one.dtype != other.dtype:
            reason = "the dtypes differ, so cast one side first"
        else:
            reason = "a checkpoint's stacks need agents="
        left[reason].append(pair.new.path)
    for reason, paths in left.items():
        yield f"Values were not compared for {listed(paths, 3)}: {reason}."


def _totals(old: Summary, new: Summary) -> Iterator[str]:
    for name in _TOTALS:
        before, after = getattr(old, name), getattr(new, name)
        if before != after and None not in (before, after):
            bounds = [not (s.macs_exact if name == "macs" else s.params_exact) for s in (old, new)]
            delta = "" if any(bounds) else f" ({after - before:+,})"
            was, now = count_text(before, bounds[0], "0"), count_text(after, bounds[1], "0")
            yield f"{name}: {was} → {now}{delta}"
