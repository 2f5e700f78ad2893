"""Finds routed experts, and how many of them one token uses: from a run, or from attributes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from math import lcm

from vmapinfo._resolve.candidates import is_list, is_raw, member_slots
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import Note, Stack
from vmapinfo._summary.paths import is_at_or_below
from vmapinfo._trace.axes import APART, SPARSE, Use
from vmapinfo._trace.usage import Choice, Usage

Share = tuple[int, int]  # a token uses so many of so many. ``fractions`` is slow to import.

_EXPERT_WORDS = re.compile(r"(?i:expert|router)|Mo[Ee]|MOE|(^|_)moe")
_GATE_WORDS = re.compile("gate|gating|router")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "n_experts")
# A model's config also has a top_k, which is for sampling text.
_ACTIVE_IN_CONFIG = (
    *("num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts"),
    *("moe_topk", "moe_top_k", "moe_k", "n_activated_experts", "num_selected_experts"),
)
_ACTIVE = ("top_k", "topk", *_ACTIVE_IN_CONFIG)
_LEVELS_TO_ROUTER = 3
_IN_A_PRODUCT = APART | {Use.KEPT, Use.SUMMED}


class Routing:
    """The experts of one model, as weights [E, in, out] or as lists of modules."""

    def __init__(self, nodes: list[Node], usage: Usage | None) -> None:
        self._nodes, self._has_run = nodes, usage is not None
        self._usage = usage or Usage()
        self._uses: dict[str, set[Use]] = defaultdict(set)  # of each weight's first dimension
        self._all_sliced: set[str] = set()
        for followed in self._usage.axes:
            for axis, uses in followed.uses.items():
                if axis.dim == 0 and axis.size == axis.length:
                    self._uses[axis.owner] = uses & _IN_A_PRODUCT
                    self._all_sliced.update([axis.owner] if followed.is_all_sliced else [])
        slots = (slot for node in nodes for slot in node.slots)
        self._matrices = [slot for slot in slots if is_raw(slot, 3) and _size(slot) > 1]
        gates = (node for node in nodes if self._matrices and _GATE_WORDS.search(node.name))
        self._gated = {node.parent for node in gates}  # layers with a router, to go by its name
        self._is_unknown = False  # whether something may be routed in a way that was not seen
        self._shares: dict[Slot, Share] = {}  # of the weights in lists of experts
        self.experts = self._find_matrices()  # the weights whose first dimension lists experts
        self._lists = [node for node in nodes if is_list(node) and self._add_list(node)]

    def is_routed(self, node: Node) -> bool:
        """Whether a list's modules are experts. Where all of them ran on all rows, they are not."""
        usage = self._usage
        return node in self._lists or (_says_experts(node) and usage.selects_by_value)

    def without_idle_experts(self, notes: list[Note]) -> list[Note]:
        """An expert that no token was routed to is healthy."""
        routed = {node.path for node in self._lists}
        idle = ("not-run", "no-gradient")
        return [n for n in notes if n.code not in idle or n.path.rpartition(".")[0] not in routed]

    def inactive_params(self, stacks: Mapping[Slot, Stack]) -> int | None:
        """``stacks`` has every weight with members or experts along an axis."""
        unseen = (s for s in self._matrices if s.role == "param" and s.count and s not in stacks)
        if self._is_unknown or (not self._has_run and any(unseen)):
            return None
        for node in self._nodes:  # such a layer may keep all of its experts in one matrix
            if node.name == "experts" and not is_list(node) and (slots := list(node.all_slots())):
                if not any(slot in stacks or slot in self._shares for slot in slots):
                    return None
        shares = dict(self._shares)
        for slot, stack in stacks.items():
            if stack.active:
                _narrow(shares, slot, stack.active, stack.size)
        whole = lcm(*(size for _, size in shares.values()))
        idle = (
            slot.count * (size - active) * (whole // size)
            for slot, (active, size) in shares.items()
            if slot.role == "param"
        )
        return sum(idle) // whole

    def _find_matrices(self) -> dict[Slot, Stack]:
        layers = {slot.node.path for slot in self._matrices if self._uses[slot.path]}
        found: dict[Slot, Stack] = {}
        for slot in self._matrices:
            is_sparse = bool(self._uses[slot.path] & SPARSE)
            if stack := (self._sparse if is_sparse else self._dense)(slot, layers):
                found[slot] = stack
        for slot, stack in list(found.items()):
            for other in slot.node.slots:  # their biases, but not a router's own weight [E, in]
                if is_raw(other, 2) and _size(other) == stack.size and other not in found:
                    is_read = other.path in self._usage.first_time
                    is_bias = not self._uses[other.path] if is_read else "bias" in other.name
                    if is_bias or is_raw(other, 3):
                        found[other] = stack
        return found

    def _choices_before(self, slot: Slot, layers: set[str]) -> list[Choice]:
        choices = _choices_for(slot.node, _size(slot), self._usage, layers)
        return [c for c in choices if c.time < self._usage.first_time.get(slot.path, 0)]

    def _sparse(self, slot: Slot, layers: set[str]) -> Stack | None:
        """For a weight of which only some slices may compute."""
        node, size, uses = slot.node, _size(slot), self._uses[slot.path]
        choices = self._choices_before(slot, layers)
        is_routed = bool(choices) or _declares_experts(node, size) or Use.GROUPS in uses
        if is_routed and (active := _active_count(node, size, choices)):
            return Stack(size, "experts", active=active)
        is_dense = slot.path in self._all_sliced or uses == {Use.BATCH, Use.SLICED}  # in chunks
        is_sparse = not is_dense or self._usage.selects_by_value
        if is_routed or (is_sparse and is_among_experts(node)):
            self._is_unknown |= is_sparse
            return Stack(size, "experts")
        self._is_unknown |= Use.GATHERED in uses
        return None

    def _dense(self, slot: Slot, layers: set[str]) -> Stack | None:
        """All slices compute. An argmax over as many actions must not make them experts."""
        node, size, uses = slot.node, _size(slot), self._uses[slot.path]
        is_declared = _declares_experts(node, size)
        if not (uses or is_declared):
            return None
        is_named = is_declared or is_among_experts(node)
        choices = self._choices_before(slot, layers)
        has_gate = not self._gated.isdisjoint(_nearby(node)[:2])
        if not choices and (is_named or has_gate):  # it may mask their outputs afterwards
            choices = _choices_for(node, size, self._usage, layers)
            choices = [choice for choice in choices if choice.operator == "topk"][:1]
        if not is_named and not any(choice.operator == "topk" for choice in choices):
            return None
        active = _active_count(node, size, choices)
        self._is_unknown |= active is None and (bool(choices) or not uses)
        is_stacked = active or is_declared or (choices and Use.BATCH in uses)
        return Stack(size, "experts", active=active) if is_stacked else None

    def _add_list(self, node: Node) -> bool:
        """Whether a list holds routed experts. If so, their weights' shares are noted."""
        size, usage = len(node.entries), self._usage
        is_named = _says_experts(node) or _says_experts(node.entries[0])
        if is_named:  # unless it is a list of blocks that hold experts
            parts = (part for child in node.entries for part in child.walk())
            is_named = not any(is_list(part) and _says_experts(part) for part in parts)
            is_named = is_named and not any(slot in self.experts for slot in node.all_slots())
        if not (is_named or usage.choices):
            return False
        inner = {part.path for child in node.entries for part in child.walk()}
        choices = [c for c in _choices_for(node, size, usage, ()) if c.path not in inner]
        start = min((usage.first_time[p] for p in inner if p in usage.first_time), default=0)
        before = [choice for choice in choices if choice.time < start]
        has_idle = any(
            all(part.path not in usage.first_time for part in child.walk())
            for child in node.entries
        )
        if is_named:
            before = before or [choice for choice in choices if choice.operator == "topk"][:1]
        elif not before or usage.is_chain(node.path):
            return False
        elif member_slots(node) is None:  # the run has not followed modules that differ
            self._is_unknown |= has_idle or usage.selects_by_value
            return False
        elif not (has_idle or usage.selects_by_value or before[-1].operator == "topk"):
            return False
        active = _active_count(node, size, before)
        if active is None:
            self._is_unknown |= has_idle or bool(before) or usage.selects_by_value
            return False
        shared = {slot.tied_to for slot in node.all_slots()}
        own = [[s for s in child.all_slots() if s not in shared] for child in node.entries]
        self._is_unknown |= len({sum(slot.count for slot in slots) for slots in own}) > 1
        for slot in (slot for slots in own for slot in slots):
            _narrow(self._shares, slot, active, size)
        return True


def _narrow(shares: dict[Slot, Share], slot: Slot, active: int, size: int) -> None:
    before = shares.get(slot, (1, 1))
    shares[slot] = before[0] * active, before[1] * size


def _size(slot: Slot) -> int:
    return (slot.shape or (0,))[0]


def _nearby(node: Node) -> list[Node]:
    return [node, *node.ancestors()][:_LEVELS_TO_ROUTER]


def _says_experts(node: Node) -> bool:
    """Whether a layer's name or class says that it has to do with experts."""
    return bool(_EXPERT_WORDS.search(f"{node.name}_{type(node.module).__name__}"))


def is_among_experts(node: Node) -> bool:
    return any(map(_says_experts, _nearby(node)))


def whole_numbers(holder: object, names: Collection[str]) -> Iterator[int]:
    """The attributes of these names. Properties are not read: they are the user's code."""
    state = getattr(holder, "__dict__", {})
    return (state[name] for name in names if type(state.get(name)) is int)


def _config(node: Node) -> object:
    return getattr(node.module, "__dict__", {}).get("config")


def _declares_experts(node: Node, size: int) -> bool:
    """Whether a layer, or the module around it, says that it has this many experts."""
    holders: list[object] = [near.module for near in _nearby(node)[:2]]
    holders += [_config(near) for near in _nearby(node)[:2] if _says_experts(near)]
    return any(size in whole_numbers(holder, _EXPERT_COUNTS) for holder in holders)


def _declared_active(node: Node, size: int) -> int | None:
    """The experts for each token, as the layer, its router or a config above it has them."""
    found: list[int] = []
    for near in _nearby(node):
        for holder in (near, *near.children):
            found += whole_numbers(holder.module, _ACTIVE)
    for above in (node, *node.ancestors()):
        found += whole_numbers(_config(above), _ACTIVE_IN_CONFIG)
    return next((active for active in found if 0 < active <= size), None)


def _choices_for(node: Node, size: int, usage: Usage, others: Collection[str]) -> list[Choice]:
    """The nearest choices among ``size`` scores, but for those beside the ``others``' layers."""
    choices = [choice for choice in usage.choices if choice.among == size]
    for near in _nearby(node) if choices else ():
        taken = [
            child.path
            for child in near.children
            if not is_at_or_below(node.path, child.path)
            and any(is_at_or_below(other, child.path) for other in others)
        ]
        found = [
            choice
            for choice in choices
            if is_at_or_below(choice.path, near.path)
            and not any(is_at_or_below(choice.path, path) for path in taken)
        ]
        if found:
            return found
    return []


def _active_count(node: Node, size: int, choices: list[Choice]) -> int | None:
    """A router may narrow its choice in steps, so the last top-k counts. Maxima add up."""
    if top := [choice for choice in choices if choice.operator == "topk"]:
        return top[-1].picked
    picked = sum(choice.picked or 0 for choice in choices)
    return _declared_active(node, size) or (picked if 0 < picked <= size else None)
