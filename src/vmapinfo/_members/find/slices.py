"""Which weights are the members' own along one of their axes: by a run, or else by their shapes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from vmapinfo._members.find.experts import is_among_experts, whole_numbers
from vmapinfo._resolve.candidates import groups_of, is_raw
from vmapinfo._resolve.tree import Slot
from vmapinfo._summary.layer import Stack
from vmapinfo._trace.axes import APART, Followed, Use

_HEAD_COUNTS = ("num_heads", "n_heads", "n_head", "nhead", "heads", "num_attention_heads")
_COMBINED = {Use.MERGED, Use.ADDED, Use.FOLDED, Use.ATTENDED}


class Sliced(NamedTuple):
    """Member ``i`` of ``stack`` owns the ``i``-th of the equal parts of a weight along ``dim``."""

    stack: Stack
    dim: int = 0
    link: Followed | None = None  # the run's evidence, which all weights of these members share

    def apply(self, slot: Slot) -> Slot:
        """The weight with these members as one more stack, the innermost."""
        return replace(
            slot,
            node=replace(slot.node, stacks=(*slot.node.stacks, self.stack)),
            axes=(*slot.axes, True),
            stored=(*slot.stored, self.stack.size),
            member_dim=self.dim,
        )


def in_stacks(slot: Slot, stacks: tuple[Stack, ...]) -> Slot:
    """A weight as the members of its outer stacks hold it: with any inner stack's dimension."""
    if (levels := len(stacks)) == len(slot.axes):
        return slot
    node = replace(slot.node, stacks=stacks)
    return replace(slot, node=node, axes=slot.axes[:levels], stored=slot.stored[:levels])


def work_side_by_side(followed: Followed, is_batched: bool) -> bool:
    """Whether the indices of an axis are members, given that each has weights in some product.

    Attention heads and the gates of a cell also have, but their results are only parts of one.
    """
    uses = followed.all_uses
    if Use.CHAINED in uses and not is_batched:
        return False
    if Use.ATTENDED in uses and uses & {Use.MERGED, Use.ADDED, Use.FOLDED}:
        return False
    if {Use.MERGED, Use.FOLDED} <= uses:  # blocks of the features, which other layers mix
        return False
    is_combined = Use.MERGED in uses or (Use.ADDED in uses and not is_batched)
    # One product after a scale for each index is how a table's features are embedded.
    products = sum(bool(own & {*APART, Use.KEPT}) for own in followed.uses.values())
    is_deep = Use.INTO_OWN_WEIGHTS in uses and (
        products > 1 or Use.BROADCAST in uses or not is_batched
    )
    return is_deep or not is_combined


def is_kept_apart(followed: Followed | None) -> bool:
    """Whether an output has a result for each index. Pooled members look like maxout or heads."""
    uses = followed.all_uses if followed else set()
    return Use.RETURNED in uses and Use.COUPLED not in uses


def member_axes(
    axes: list[Followed], slots: dict[str, Slot], members: int | None
) -> Iterator[Followed]:
    """The axes along which a run shows members in raw weights, the surest first.

    A packed weight's reshape looks like that of attention heads, so it takes ``members`` too.
    """
    surest: list[Followed] = []
    mixed: list[Followed] = []  # a layer combines their results, as it would those of features
    others: list[Followed] = []
    uses_of = {axis: uses for followed in axes for axis, uses in followed.uses.items()}
    dotted = {
        a for followed in axes if Use.SUMMED_WITH_DATA in followed.all_uses for a in followed.uses
    }
    kept = {(a.owner, a.dim) for a, uses in uses_of.items() if Use.KEPT in uses and a not in dotted}
    for followed in axes:
        size, all_uses = followed.size, followed.all_uses
        whole = [
            (slots[a.owner], a.dim) for a in followed.uses if a.dim is not None and a.length == size
        ]
        matrices = [(slot, dim) for slot, dim in whole if is_raw(slot, 3)]
        if _are_grouped_nets(followed, slots):
            surest.append(followed)
            continue
        are_heads = any(size in whole_numbers(s.node.module, _HEAD_COUNTS) for s, _ in matrices)
        if are_heads and all_uses & _COMBINED and size != members:
            continue
        is_batched = bool(all_uses & {Use.BATCH, Use.GATHERED})
        if is_batched or followed.is_all_sliced:
            # Attention slices its one weight too, into those of queries, keys and values.
            owners = (slots[axis.owner] for axis in followed.uses if axis.dim is not None)
            if size == members and (is_batched or not all(s.node.is_stock for s in owners)):
                surest.append(followed)
            elif matrices and work_side_by_side(followed, is_batched):
                (mixed if Use.MERGED in all_uses else surest).append(followed)
        elif not all_uses & {*_COMBINED, Use.SLICED}:
            # BatchEnsemble scales a shared layer's input, and also its output.
            scales = sum(Use.SCALED in uses for uses in followed.uses.values())
            is_fanned = Use.ROWS in all_uses and (Use.BROADCAST in all_uses or scales > 1)
            is_fanned = is_fanned and any(is_raw(slot, 2) for slot, _ in whole)
            if is_fanned or any(_has_outputs_after(s, dim, kept) for s, dim in matrices):
                others.append(followed)
    # One weight has one axis of members, so weaker evidence counts only in the other weights.
    yield from surest
    taken = {axis.owner for followed in surest for axis in followed.uses}
    for followed in (*mixed, *others):
        if taken.isdisjoint(paths := {axis.owner for axis in followed.uses}):
            taken |= paths
            yield followed


def _are_grouped_nets(followed: Followed, slots: dict[str, Slot]) -> bool:
    """Whether the groups of torch's own convolutions stay apart, unlike those of a ResNeXt."""
    batched = (slots.get(axis.owner) for axis, uses in followed.uses.items() if Use.BATCH in uses)
    layers = sum(slot is not None and groups_of(slot) == followed.size for slot in batched)
    uses = followed.all_uses
    return layers > (0 if Use.UNFOLDED in uses else 1) and not uses & {Use.MERGED, Use.CHAINED}


def _has_outputs_after(slot: Slot, dim: int, kept: set[tuple[str, int | None]]) -> bool:
    """Whether a plain product kept this dimension, and a later one for the outputs."""
    later = list(enumerate(slot.shape or ()))[dim + 1 :]
    has_outputs = any(size == 1 or (slot.path, at) in kept for at, size in later)
    return has_outputs and (slot.path, dim) in kept


def slices_along(followed: Followed, slots: dict[str, Slot]) -> tuple[dict[Slot, int], list[Slot]]:
    """The dimension of each weight that has this axis, and the weights that it cannot cut up."""
    dims: dict[Slot, int] = {}
    interleaved = []
    for axis, uses in followed.uses.items():
        is_mixer = (
            Use.SUMMED in uses and Use.BATCH not in uses and axis.run
        )  # of all members' results
        if axis.dim is not None and not is_mixer:
            slot = slots[axis.owner]
            if axis.size * axis.run != axis.length or dims.setdefault(slot, axis.dim) != axis.dim:
                interleaved.append(slot)
    return {slot: dim for slot, dim in dims.items() if slot not in interleaved}, interleaved


def slices_by_shape(slots: Iterable[Slot], size: int) -> tuple[list[Slot], list[Slot]]:
    """The raw weights that begin with ``size``, and the weights about which shapes leave doubt."""
    raw = [slot for slot in slots if is_raw(slot, 1)]
    shapes = {slot: slot.shape or () for slot in raw}
    own = [slot for slot in raw if len(shapes[slot]) > 1 and shapes[slot][0] == size]
    own = [s for s in own if len(shapes[s]) > 2 or not is_among_experts(s.node)]  # no router
    layers, is_a_width = {slot.node for slot in own}, any(size in shapes[s][1:] for s in raw)
    doubts = []
    for slot, shape in shapes.items():
        if slot not in own:  # members on another axis, or end to end
            is_doubtful = size in shape or (slot.node in layers and shape[0] % size == 0)
        else:  # a shared matrix, or members on another axis
            is_doubtful = (len(shape) == 2 and is_a_width) or size in shape[1:]
        if is_doubtful and slot.role == "param":
            doubts.append(slot)
    return own, doubts
