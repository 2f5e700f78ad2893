"""Reads the members' statistics: who is not finite, who is identical, and who stands out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from vmapinfo.layer import Layer, Note, Weight
from vmapinfo.paths import member_path
from vmapinfo.render.standouts import index_text, is_sound_buffer, listed, sizes_of

_MAX_NOTES_PER_LAYER = 20


def health_notes(root: Layer) -> Iterator[Note]:
    for layer in root.walk():
        yield from _non_finite(layer)
    for layer in root.walk():
        if layer.stack and layer.stack.size > 1:
            yield from _identical(layer)
    if any(
        w.count and w.shape is not None and not w.stats
        for layer in root.walk()
        for w in layer.weights
    ):
        yield Note(
            "no-stats",
            "",
            "weights without values (on the meta device, or still lazy) have no statistics.",
        )


def _non_finite(layer: Layer) -> Iterator[Note]:
    found = defaultdict(list)
    for weight in layer.weights:
        if weight.stats is None or is_sound_buffer(weight):
            continue
        columns = (
            (weight.name, weight.stats.non_finite),
            (f"the gradient of {weight.name}", weight.stats.grad_non_finite or ()),
        )
        for what, counts in columns:
            for position, count in enumerate(counts):
                if count:
                    found[position].append(f"{count:,} in {what}")
    positions = sorted(found)
    for position in positions[:_MAX_NOTES_PER_LAYER]:
        path = member_path(layer.path, sizes_of(layer), position)
        yield Note("non-finite", path, f"NaN or infinite values: {', '.join(found[position])}.")
    if (rest := len(positions) - _MAX_NOTES_PER_LAYER) > 0:
        yield Note("non-finite", layer.path, f"NaN or infinite values in {rest:,} more members.")


def _identical(stack: Layer) -> Iterator[Note]:
    """Members whose params all agree. Single layers may, such as biases that start at zero."""
    level, members = len(stack.stacks), stack.copies
    weights: list[Weight] = [
        weight
        for layer in stack.walk()
        for weight in layer.weights
        if weight.role == "param" and weight.stats and weight.stored[level] > 1
    ]
    groups = defaultdict(list)
    for position in range(members if weights else 0):
        key = []
        for sums in (weight.stats.checksum for weight in weights if weight.stats):
            inner = len(sums) // members
            key.append(sums[position * inner : (position + 1) * inner])
        groups[(position // stack.all_stacks[-1].size, *key)].append(position)
    sizes = [each.size for each in stack.all_stacks]
    same = [[index_text(sizes, at) for at in group] for group in groups.values() if len(group) > 1]
    if same:
        shown = "; ".join(listed(group) for group in same[:3]) + ("; …" if len(same) > 3 else "")
        noun = stack.all_stacks[-1].noun
        yield Note(
            "identical-members", stack.path, f"separate {noun} hold identical weights: {shown}."
        )
