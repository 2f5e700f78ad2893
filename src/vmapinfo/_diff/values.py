"""Finds the members whose values changed, and how far each of their layers moved."""

from __future__ import annotations

import math
import operator
import re
import struct
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from vmapinfo._base.words import listed
from vmapinfo._diff.changes import Change, WeightPair
from vmapinfo._summary.layer import Stack, Stats, Weight, sizes_of
from vmapinfo._summary.member_names import member_name
from vmapinfo._summary.paths import member_path

if TYPE_CHECKING:
    from vmapinfo._resolve.tree import Slot
    from vmapinfo._values.progress import Advance

Batched = Mapping[str, tuple[Stack, int]]  # each weight's members and their dimension, by its path

_UNQUANTIZED = re.compile(r"b?float(16|32|64)|complex")
_EXACT, _ESTIMATE, _AT_LEAST = range(3)  # how a distance is known, from best to worst
_MARKS = {_EXACT: "", _ESTIMATE: "≈ ", _AT_LEAST: "≥ "}


class _Move(NamedTuple):
    """How far one weight of one member went."""

    weight: Weight
    distance: float
    method: int
    old_norm: float
    non_finite: tuple[int, int]
    members: list[str]  # those along one of its own axes that have moved


def value_changes(
    pairs: Iterable[WeightPair], old_slots: list[Slot], new_slots: list[Slot], batched: Batched
) -> list[Change]:
    """One change for each member and layer, the largest first.

    Distances are exact where both sides have slots, as models and checkpoints do. ``batched`` has
    the members along the axes of a live model's weights, which its summary lacks without inputs.
    """
    moved = [pair for pair in pairs if pair.has_moved]
    exact = _exact_distances(old_slots, new_slots, moved) if old_slots and new_slots else {}
    moves = defaultdict(list)
    slots = [{slot.path: slot for slot in side} for side in (old_slots, new_slots)]
    for pair in moved:
        both, (layer, weight) = pair.stats(), pair.new
        assert both is not None
        old, new = both
        measured, sizes = exact.get(pair.new.path), sizes_of(layer)
        stack, has_moved = _inner_moves(pair, slots, batched)
        for at, checksum in enumerate(new.checksum):
            if checksum != old.checksum[at]:
                found = (measured[at], _EXACT) if measured else _estimate(old, new, at, weight)
                own = has_moved[at * stack.size : (at + 1) * stack.size]
                names = [member_name([stack], inner) for inner, yes in enumerate(own) if yes]
                non_finite = old.non_finite[at], new.non_finite[at]
                move = _Move(weight, *found, old.norm[at], non_finite, names)
                moves[member_path(layer.path, sizes, at)].append(move)
    changes = [_change(path, found) for path, found in moves.items()]
    return sorted(changes, key=lambda change: -(change.distance or 0))


def _inner_moves(
    pair: WeightPair, slots: list[dict[str, Slot]], batched: Batched
) -> tuple[Stack, list[bool]]:
    """The members along a weight's own axis, and whether each has moved, in each of its copies."""
    one, other = pair.old.weight, pair.new.weight
    if other.batched and (one.batched, one.batched_dim) == (other.batched, other.batched_dim):
        if one.batched_stats and other.batched_stats:
            sums = one.batched_stats.checksum, other.batched_stats.checksum
            return other.batched, list(map(operator.ne, *sums))
    found = batched.get(pair.new.path) or batched.get(pair.old.path)
    if not (found and pair.old.path in slots[0] and pair.new.path in slots[1]):
        return Stack(0), []
    from vmapinfo._members.find.slices import Sliced
    from vmapinfo._values.stats import stats_of

    sides = (Sliced(*found).apply(own[side.path]) for own, side in zip(slots, pair, strict=True))
    return found[0], list(map(operator.ne, *(stats_of(slot).checksum for slot in sides)))


def may_be_rounding(pair: WeightPair) -> bool:
    """Whether a weight is quantized, and moved no more than decoding it to bfloat16 would."""
    weight, both = pair.new.weight, pair.stats()
    if weight.role == "buffer" or _UNQUANTIZED.match(weight.dtype) or not both:
        return False
    return pair.has_moved and all(
        _estimate(*both, at, weight)[0] < 0.01 * norm for at, norm in enumerate(both[0].norm)
    )


def _exact_distances(
    old: list[Slot], new: list[Slot], pairs: list[WeightPair]
) -> dict[str, list[float]]:
    """Each member's distance, by the weight's path on the new side."""
    from vmapinfo._values.progress import progress  # stored summaries need no torch

    before, after = ({slot.path: slot for slot in slots} for slots in (old, new))
    pairs = [pair for pair in pairs if pair.old.path in before and pair.new.path in after]
    total = sum(after[pair.new.path].tensor.nbytes for pair in pairs)
    with progress("comparing", total) as advance:
        return {
            pair.new.path: _member_distances(before[pair.old.path], after[pair.new.path], advance)
            for pair in pairs
        }


def _member_distances(old: Slot, new: Slot, advance: Advance) -> list[float]:
    import torch

    from vmapinfo._values.blocks import member_blocks

    members = math.prod(stack.size for stack in new.node.stacks)
    squares = torch.zeros(members, dtype=torch.float64, device="cpu")
    for one, other in zip(member_blocks(old), member_blocks(new), strict=True):
        wide = torch.complex128 if one.values.is_complex() else torch.float64
        moved = other.values.to(wide, copy=True).sub_(one.values.to(wide))
        rows = slice(one.member, one.member + len(moved))
        squares[rows] += torch.linalg.vector_norm(moved, dim=1) ** 2
        advance(other.values.nbytes)
    return squares.sqrt().tolist()


def _estimate(old: Stats, new: Stats, at: int, weight: Weight) -> tuple[float, int]:
    """A member's distance from the sketches, or else a lower bound from its mean and spread."""
    size = math.prod(weight.shape or ())
    least = math.hypot(
        (new.mean[at] - old.mean[at]) * math.sqrt(size),
        (new.std[at] - old.std[at]) * math.sqrt(max(size - 1, 0)),
    )
    if old.sketch and new.sketch:
        one, other = _sketch_values(old.sketch[at]), _sketch_values(new.sketch[at])
        if len(one) == len(other) and math.isfinite(estimate := math.dist(one, other)):
            return min(max(estimate, least), old.norm[at] + new.norm[at]), _ESTIMATE
    return least if math.isfinite(least) else 0.0, _AT_LEAST


def _sketch_values(sketch: str) -> list[float]:
    return [number for (number,) in struct.iter_unpack("<f", b64decode(sketch))]


def _change(path: str, moves: list[_Move]) -> Change:
    what = f"of {', '.join(move.weight.name for move in moves)}"
    members = list(dict.fromkeys(name for move in moves for name in move.members))
    details = (("values", f"{what} in {listed(members)}" if members else what),)
    before, after = (sum(move.non_finite[side] for move in moves) for side in (0, 1))
    if before or after:
        text = f"{before:,} → {after:,} NaN or infinite"
        return Change(path, "changed", details, math.inf, True, text)
    moves = [move for move in moves if not _is_counter(move.weight)]
    if not moves:
        return Change(path, "changed", details)
    distance = math.hypot(*(move.distance for move in moves))
    norm, method = math.hypot(*(m.old_norm for m in moves)), max(m.method for m in moves)
    digits = ".3g" if method == _EXACT else ".2g"
    text = f"moved by {_MARKS[method]}{_rounded(distance, digits)}"
    if norm:
        text += f" ({_rounded(100 * distance / norm, '.2g')}% of their norm)"
    return Change(path, "changed", details, distance, method == _EXACT, text)


def _is_counter(weight: Weight) -> bool:
    return weight.role == "buffer" and weight.dtype.startswith(("int", "uint", "bool"))


def _rounded(value: float, digits: str) -> str:
    return f"{float(format(value, digits)):,g}"
