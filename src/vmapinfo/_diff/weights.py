"""Compares stored tensors by name, which is all that a checkpoint allows."""

from __future__ import annotations

from collections import defaultdict

from vmapinfo._base.words import shape_text
from vmapinfo._diff.changes import (
    Aspect,
    Change,
    PlacedWeight,
    WeightPair,
    differing,
    prefix_changes,
)
from vmapinfo._summary.layer import AGENT_NETWORKS, AGENTS_STORE, ALL_MEMBERS
from vmapinfo._summary.report import has_only_names
from vmapinfo._summary.summary import Summary

Key = tuple[str, ...]
Weights = dict[Key, PlacedWeight]

_WRAPPER_NAMES = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# Where a file shows no stack, its summary keeps the store's name. Stored summaries have both.
_SAME_PLACE = {AGENTS_STORE: AGENT_NETWORKS}
_STORE_NAMES = (AGENT_NETWORKS, "params_td")  # as they are in a key
# What version 0.1 called the weights of torch.ao's packed layers in a file.
_FORMER_ENDINGS: dict[Key, Key] = {
    ("_packed", "_packed", "0"): ("weight",),
    ("_packed", "_packed", "1"): ("bias",),
}


def compare_weights(
    old: Summary, new: Summary, paths: dict[str, str]
) -> tuple[list[Change], list[WeightPair]]:
    """The differences, whichever way a checkpoint's stacks were read, and the weights in both.

    Where a side is a model, ``paths`` has its weights' paths by the names that it saves them under.
    """
    before, after = _by_key(old), _by_key(new)
    # A whole model in a file has a live model's paths and buffers.
    old_is_named, new_is_named = has_only_names(old), has_only_names(new)
    if old_is_named and not new_is_named:
        before = _with_live_keys(before, after, paths)
    elif new_is_named and not old_is_named:
        after = _with_live_keys(after, before, paths)
    renamed = _unambiguous_pairs(
        {key: _without_wrappers(key) for key in before.keys() - after.keys()},
        {key: _without_wrappers(key) for key in after.keys() - before.keys()},
    )
    changes = prefix_changes([_prefixes(key, renamed[key]) for key in before if key in renamed])
    before = {renamed.get(key, key): placed for key, placed in before.items()}
    before, after = _by_first_names(before, after, new), _by_first_names(after, before, old)
    pairs = []
    for key in {**before, **after}:
        placed = after.get(key) or before[key]
        weight = placed.weight
        if key in before and key in after:
            earlier = before[key]
            shapes = Aspect("shape", _stored_shape(earlier), _stored_shape(placed))
            if details := differing([shapes, Aspect("dtype", earlier.weight.dtype, weight.dtype)]):
                changes.append(Change(placed.path, "changed", details))
            if shapes.old == shapes.new:
                pairs.append(WeightPair(earlier, placed))
            continue
        # A file lacks non-persistent buffers, repeats ties, and has scalars that a run has added.
        in_a_file = old_is_named == new_is_named or new_is_named == (key in after)
        if not weight.tied_to and (weight.role != "buffer" or (in_a_file and weight.shape)):
            details = (("weight", weight.dtype + _stored_shape(placed)),)
            changes.append(Change(placed.path, "added" if key in after else "removed", details))
    return changes, pairs


def _by_first_names(side: Weights, other: Weights, summary: Summary) -> Weights:
    """A file may keep a tied weight under any one of its names. ``summary`` has them all.

    Such a weight gets the key under which ``other``, the weights of that summary, counts it.
    """
    keys = {placed.path: key for key, placed in other.items()}
    layers = summary.root.walk()
    repeats = {_key(x.path): _key(x.same_as) for x in layers if x.same_as and not x.children}
    found = dict(side)
    for key, placed in side.items():
        if key in other:
            first = keys.get(other[key].weight.tied_to or "")
        else:
            heads = (key[:length] for length in range(len(key)) if key[:length] in repeats)
            first = next((repeats[head] + key[len(head) :] for head in heads), None)
        if first in other and first not in found:
            if _stored_shape(other[first]) == _stored_shape(placed):
                found[first] = found.pop(key)
    return found


def _by_key(summary: Summary) -> Weights:
    placed = (
        PlacedWeight(layer, weight) for layer in summary.root.walk() for weight in layer.weights
    )
    return {_key(each.path): each for each in placed}


def _key(path: str) -> Key:
    key = tuple(_SAME_PLACE.get(name, name) for name in path.split(".") if name != ALL_MEMBERS)
    return key[:-3] + _FORMER_ENDINGS.get(key[-3:], key[-3:])


def _stored_shape(placed: PlacedWeight) -> str:
    sizes = [stack.size for stack in placed.layer.stacks if stack.shared_by is None]
    return "?" if placed.weight.shape is None else shape_text((*sizes, *placed.weight.shape))


def _with_live_keys(saved: Weights, live: Weights, paths: dict[str, str]) -> Weights:
    """A model's stack goes by its template's name. A file may hold only the store."""
    moved = _unambiguous_pairs(
        {key: _without_stores(key) for key in saved.keys() - live.keys()},
        {
            key: _without_stores(_without_stack(live[key].path))
            for key in live.keys() - saved.keys()
        },
    )
    for name, path in paths.items():
        if _key(name) not in live and _key(path) not in saved:
            moved[_key(name)] = _key(path)
    return {moved.get(key, key): placed for key, placed in saved.items()}


def _without_stack(path: str) -> Key:
    owner, stack, inside = path.partition(f".{ALL_MEMBERS}.")
    return _key(f"{owner.rpartition('.')[0]}.{inside}".lstrip(".") if stack else owner)


def _without_stores(key: Key) -> Key:
    return tuple(name.removesuffix("_params") for name in key if name not in _STORE_NAMES)


def _without_wrappers(key: Key) -> Key:
    return tuple(name for name in key if name not in _WRAPPER_NAMES)


def _unambiguous_pairs(*sides: dict[Key, Key]) -> dict[Key, Key]:
    """Given each key's short form on two sides, pairs the keys that are alone in having theirs."""
    alike: dict[Key, tuple[list[Key], list[Key]]] = defaultdict(lambda: ([], []))
    for side, short_forms in enumerate(sides):
        for key, short in short_forms.items():
            alike[short][side].append(key)
    return {one[0]: other[0] for one, other in alike.values() if len(one) == len(other) == 1}


def _prefixes(old: Key, new: Key) -> tuple[list[str], list[str]]:
    """The wrappers' names that each side has and the other lacks."""
    one, other = ([name for name in key if name in _WRAPPER_NAMES] for key in (old, new))
    while one and other and one[-1] == other[-1] and one != other:
        del one[-1], other[-1]
    # The same names in other places still make a difference.
    return (one, other) if one != other else (list(old[:-1]), list(new[:-1]))
