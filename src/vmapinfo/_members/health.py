"""The one judge of health: who is not finite, who gets no gradient, and who is a copy.

Summaries, files, ``compare_members`` and ``watch`` differ only in the evidence that they bring.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import hypot, inf, isnan, prod
from typing import NamedTuple

import torch
from torch import Tensor

from vmapinfo._base.words import listed, plural
from vmapinfo._compat.methods import method_of
from vmapinfo._compat.tensordicts import is_loss
from vmapinfo._members.find.targets import find_targets
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import (
    ALL_MEMBERS,
    TARGET,
    Layer,
    Note,
    Role,
    Stack,
    Stats,
    join_path,
    may_be_mask,
)
from vmapinfo._summary.member_names import member_name
from vmapinfo._summary.paths import member_path
from vmapinfo._trace import Trace
from vmapinfo._values.blocks import by_member
from vmapinfo._values.moments import Moment
from vmapinfo._values.stats import count_non_finite, side_by_side

_MAX_NOTES = 20  # of one kind, for one team or optimizer
# Two members have collapsed if their distance is below the first share of their own size. Close
# weights do not count if the outputs are further apart than the second share.
_COLLAPSED, _ALIKE = 0.01, 0.1
_CAUSES = ("weights", "input", "activations", "gradient")  # of a member's NaNs, likeliest first
_OUTLIER_CURE = "Check its weights, its rewards and its learning rate"
_NO_STATS = (
    "weights without values (on the meta device, sharded, or still lazy) have no statistics."
)


class Reading(NamedTuple):
    """One weight of a team, with each member's statistics."""

    path: str  # of its layer
    name: str
    role: Role
    stats: Stats


class Fault(NamedTuple):
    """A layer where one member's values are not finite."""

    member: int
    path: str
    what: str  # one of _CAUSES
    counts: str = ""


class Judge(NamedTuple):
    """Writes the notes about one team. Weights in no stack are a team of one."""

    path: str
    stacks: tuple[Stack, ...]
    listed_paths: Mapping[str, Sequence[str]] = {}  # of a layer in each module of a list or dict

    @classmethod
    def of(cls, team: LiveTeam) -> Judge:
        paths = {at: [s.node.path for s in parts] for at, parts in team.weights if len(parts) > 1}
        return cls(team.path, team.stacks, paths)

    def path_in(self, member: int, path: str) -> str:
        """A layer's path in one member. A stack without a template has no index in it."""
        if path in self.listed_paths:
            return self.listed_paths[path][member]
        sizes = [stack.size for stack in self.stacks]
        stars = path.split(".").count(ALL_MEMBERS)
        for size in sizes[stars:]:
            member //= size
        return member_path(path, sizes[:stars], member)

    def non_finite(self, faults: Iterable[Fault]) -> list[Note]:
        notes = []
        for member, path, what, counts in faults:
            message = non_finite_text(what, member_name(self.stacks, member), counts)
            notes.append(Note("non-finite", self.path_in(member, path), message))
        return capped(notes, self.path)

    def broken_inputs(self, agents: Iterable[int], path: str) -> list[Note]:
        """Agents have their own inputs also where they share one net, or lie in several critics."""
        notes = []
        for agent in agents:
            where = self.path_in(agent, path) if len(self.stacks) == 1 else path
            notes.append(Note("non-finite", where, non_finite_text("input", f"agent {agent}")))
        return capped(notes, self.path)

    def dead(self, found: Mapping[int, tuple[str, str]], members: int) -> list[Note]:
        """``found`` has each member's first dead activation: the layer before it, and its name."""
        is_everyone = len(found) == members > 1 and len(set(found.values())) == 1
        notes = []
        for member, (path, function) in list(found.items())[: 1 if is_everyone else None]:
            name = member_name(self.stacks, member)
            where = " in every member" if is_everyone else name and f" in {name}"
            message = (
                f"the {function} after it gives the same for every row{where}, so nothing before "
                "it counts or learns. Check this layer's bias, its inputs and the learning rate."
            )
            notes.append(
                Note("dead-layer", path if is_everyone else self.path_in(member, path), message)
            )
        return capped(notes, self.path)

    def outliers(
        self, path: str, what: str, sizes: Sequence[float], ratio: float
    ) -> dict[int, Note]:
        """The members whose ``what`` is ``ratio`` times the others', or for inputs that part."""
        usual = sorted(size for size in sizes if 0 < size < inf)
        if len(usual) < 2:
            return {}
        median, notes = usual[(len(usual) - 1) // 2], {}
        cure = "Bring its observations to the same scale" if what == "input" else _OUTLIER_CURE
        for member, size in enumerate(sizes):
            if inf > size >= ratio * median or (what == "input" and 0 < size * ratio <= median):
                whose = f"the {what} of {member_name(self.stacks, member)}"
                message = f"the size of {whose} is {size:.3g}, and the others' about {median:.3g}."
                notes[member] = Note("outlier", self.path_in(member, path), f"{message} {cure}.")
        return notes

    def without_gradient(self, readings: Iterable[Reading]) -> dict[int, Note]:
        """The members whose gradient is exactly zero in a layer where another's is not."""
        if not self.stacks or self.stacks[-1].noun == "experts":  # a batch need not reach them all
            return {}
        learning, idle = 0, defaultdict(list)
        for path, params in params_by_layer(readings).items():
            norms = combined(stats.grad_norm for stats in params)
            if any(norm > 0 for norm in norms):
                learning += 1
                for member in (at for at, norm in enumerate(norms) if norm == 0):
                    idle[member].append(path)
        notes = {}
        for member, (path, *more) in sorted(idle.items()):
            where, cure = "in any layer", "Check that its output reaches the loss"
            if 1 + len(more) < learning:
                where = f"in this layer and {len(more)} more" if more else "in this layer"
                cure = "Check for dead or saturated units, and for inputs that are all zero"
            name = member_name(self.stacks, member)
            message = f"{name} gets no gradient {where}, while others do. {cure}."
            notes[member] = Note("no-gradient", self.path_in(member, path), message)
        return notes

    def no_gradient(self, readings: Iterable[Reading]) -> list[Note]:
        return capped(list(self.without_gradient(readings).values()), self.path)

    def collapsed(
        self, groups: Iterable[Sequence[int]], distances: Mapping[str, Sequence[Sequence[float]]]
    ) -> list[Note]:
        """``distances`` has the matrices that were measured; without any, the groups are equal."""
        notes = []
        for group in groups:
            names = [member_name(self.stacks, member) for member in group]
            names = [f"({name})" if "," in name else name for name in names]
            who, which = " and ".join(names), "they"
            if len(group) > 2:
                who, which = listed(names), "the first two"
            apart = " and ".join(
                f"{rows[group[0]][group[1]]:.2g} in {what}" for what, rows in distances.items()
            )
            how = f"{which} are apart by {apart}" if apart else "their weights are equal"
            message = f"{who} have collapsed into one: {how}."
            notes.append(Note("identical-members", self.path, message))
        return capped(notes, self.path)


def capped(notes: list[Note], path: str) -> list[Note]:
    if len(notes) <= _MAX_NOTES:
        return notes
    rest = Note(notes[0].code, path, f"{len(notes) - _MAX_NOTES:,} more such notes are left out.")
    return [*notes[:_MAX_NOTES], rest]


def non_finite_text(what: str, who: str, counts: str = "") -> str:
    where = f"the {what} of {who}" if who else f"the {what}"
    return f"NaN or infinite values in {where}{counts and f': {counts}'}."


def readings_of(team: LiveTeam, stats_of: Callable[[Slot], Stats | None]) -> list[Reading]:
    readings = []
    for path, parts in team.weights:
        found = [stats for slot in parts if (stats := stats_of(slot))]
        if sum(len(stats.norm) for stats in found) == team.size:
            readings.append(Reading(path, parts[0].name, parts[0].role, side_by_side(found)))
    return readings


def params_by_layer(readings: Iterable[Reading]) -> dict[str, list[Stats]]:
    by_layer = defaultdict(list)
    for path, _, role, stats in readings:
        if role == "param":
            by_layer[path].append(stats)
    return by_layer


def combined(norms: Iterable[Sequence[float] | None]) -> tuple[float, ...]:
    """Each member's norm over those of several weights that have one."""
    return tuple(hypot(*own) for own in zip(*filter(None, norms), strict=True))


def faults_in(readings: Iterable[Reading]) -> list[Fault]:
    """Goes by counts, since a finite weight may have an infinite norm."""
    found: dict[tuple[str, int], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path, name, role, stats in readings:
        for member, count in enumerate(stats.non_finite):
            if count and (isnan(stats.norm[member]) or not may_be_mask(name, role)):
                found[path, member]["weights"].append(f"{count:,} in {name}")
        for member, count in enumerate(stats.grad_non_finite or ()):
            if count:
                found[path, member]["gradient"].append(f"{count:,} in {name}")
    faults = []
    for (path, member), counts in found.items():
        what = min(counts, key=_CAUSES.index)
        also = f"; in the gradient, {listed(counts['gradient'])}" if len(counts) > 1 else ""
        faults.append(Fault(member, path, what, listed(counts[what]) + also))
    return faults


def members_in(slot: Slot) -> int:
    return prod(stack.size for stack in slot.node.stacks)


def member_rows(slot: Slot, tensor: Tensor) -> Tensor:
    """A weight or its gradient as [members, elements]."""
    return by_member(slot, tensor.detach().to_dense()).reshape(members_in(slot), -1)


def broken_members(slot: Slot, tensor: Tensor) -> list[int]:
    """The rule of ``faults_in``, for a weight or its gradient, on the tensor's own device."""
    rows = member_rows(slot, tensor)
    broken = rows.isnan() if may_be_mask(slot.name, slot.role) else ~rows.isfinite()
    return list(broken.any(1).nonzero()[:, 0].tolist())


def likeliest_causes(faults: Iterable[Fault]) -> list[Fault]:
    """For each member, the first layer with the likeliest cause of its NaNs."""
    ranked = sorted(faults, key=lambda fault: _CAUSES.index(fault.what))
    return sorted({fault.member: fault for fault in reversed(ranked)}.values())


def equal_groups(readings: Iterable[Reading], members: int, side_by_side: int) -> list[list[int]]:
    """Among each ``side_by_side`` members, those whose params are all equal, but not all zero."""
    params = [reading.stats for reading in readings if reading.role == "param"]
    groups = defaultdict(list)
    for member in range(members):
        own = [(s, len(s.norm) // members) for s in params]  # a member may hold inner stacks
        spans = [(s, slice(member * inner, (member + 1) * inner)) for s, inner in own]
        if any(any(stats.norm[span]) for stats, span in spans):
            sums = tuple(stats.checksum[span] for stats, span in spans)
            groups[member // side_by_side, sums].append(member)
    return [group for group in groups.values() if len(group) > 1]


def close_groups(
    weights: Tensor, norms: Tensor, outputs: Tensor | None, ranges: Tensor | None
) -> tuple[tuple[int, ...], ...]:
    """Members whose distance is tiny compared with their norms, or with their outputs' ranges.

    Nothing is tiny compared with zero, so heads that start at zero have not collapsed.
    """
    close = weights < _COLLAPSED * torch.minimum(norms[:, None], norms)
    if outputs is not None and ranges is not None:
        scale = torch.minimum(ranges[:, None], ranges)
        differ = (outputs > _ALIKE * scale) & (scale > 0)
        close = (outputs < _COLLAPSED * scale) | (close & ~differ)
    close &= weights.isfinite()
    close.fill_diagonal_(False)
    groups: list[tuple[int, ...]] = []
    taken: set[int] = set()
    for first in close.any(1).nonzero()[:, 0].tolist():
        others = [at for at in close[first].nonzero()[:, 0].tolist() if at not in taken]
        if first not in taken and others:
            groups.append((first, *others))
            taken.update(groups[-1])
    return tuple(groups)


def health_notes(root: Layer, teams: Sequence[LiveTeam]) -> Iterator[Note]:
    """The notes of a summary with ``stats=True``."""
    layers = list(root.walk())
    weights = {join_path(at.path, w.name): (at, w) for at in layers for w in at.weights if w.stats}

    def take(slot: Slot) -> Stats | None:
        _, weight = weights.get(slot.path, (None, None))
        stats = (weight.batched_stats or weight.stats) if weight else None
        if stats is None or len(stats.norm) != members_in(slot):
            return None  # it belongs to a team within this one
        del weights[slot.path]
        return stats

    judged = [(Judge.of(team), readings_of(team, take)) for team in teams]
    others = defaultdict(list)  # targets, and weights in no stack
    for layer, weight in weights.values():
        assert weight.stats is not None
        reading = Reading(layer.path, weight.name, weight.role, weight.stats)
        others[layer.path.rpartition(ALL_MEMBERS)[0].rstrip("."), layer.stacks].append(reading)
    for judge, readings in [*judged, *((Judge(*key), found) for key, found in others.items())]:
        faults = faults_in(readings)
        yield from judge.non_finite(dict.fromkeys([*likeliest_causes(faults), *faults]))
        yield from judge.no_gradient(readings)
    for team, (judge, readings) in zip(teams, judged, strict=True):
        groups = equal_groups(readings, team.size, team.stacks[-1].size)
        yield from judge._replace(path=team.holders[0].path).collapsed(groups, {})
    holders = {node.path for team in teams for node in team.holders if node.stack}
    for top in layers:  # such as critics that are teams of agents themselves
        if top.stack and top.path not in holders:
            own = [
                Reading(layer.path, weight.name, weight.role, weight.stats)
                for layer in top.walk()
                for weight in layer.weights
                if weight.stats and weight.stored[len(top.stacks)] > 1
            ]
            groups = equal_groups(own, top.copies, top.stack.size)
            yield from Judge(top.path, top.all_stacks).collapsed(groups, {})
    if any(w.count and w.shape is not None and not w.stats for at in layers for w in at.weights):
        yield Note("no-stats", "", _NO_STATS)


def target_nodes(root: Node, run: Trace) -> list[Node]:
    """The layers of targets, TorchRL's and hand-made ones."""
    nodes = list(root.walk())
    made = [node for node, is_sure in find_targets(nodes, run.usage) if is_sure]
    return [*(node for node in nodes if TARGET in node.tags), *made]


def nodes_in_targets(root: Node, run: Trace) -> set[Node]:
    return {node for target in target_nodes(root, run) for node in target.walk()}


def unreached_notes(root: Node, run: Trace) -> list[Note]:
    """The largest parts to whose trainable weights no path leads from the loss."""
    excused = nodes_in_targets(root, run)
    # A loss or a method is one part of training, and may only consult what others train.
    is_partial = root.module is not None and (is_loss(root.module) or method_of(root.module))

    def has_run(node: Node) -> bool:
        return any(n.path in run.records for n in node.walk())

    def had_grad(node: Node) -> bool:
        return any(run.records[n.path].had_grad for n in node.walk() if n.path in run.records)

    def notes(node: Node) -> Iterator[Note]:
        if node is not root and _has_own_optimizer(node) and not has_run(node):
            return  # another step trains it
        slots = [s for s in node.all_slots() if s.role == "param" and s.trainable and s.count]
        missed = [s for s in slots if s.path in run.unreached and s.node not in excused]
        if len(missed) == len(slots) > 0 and node is not root:
            if not is_partial or had_grad(node):
                yield Note("no-gradient", node.path, _unreached_text(missed, "its", has_run(node)))
        elif missed:
            if (own := [s for s in missed if s.node is node]) and not is_partial:
                names = f"{listed([slot.name for slot in own], 3)}:"
                yield Note("no-gradient", node.path, _unreached_text(own, names, True))
            for child in node.children:
                yield from notes(child)

    return capped(list(notes(root)), "")


def _has_own_optimizer(node: Node) -> bool:
    attributes = getattr(node.module, "__dict__", {}).values()
    return any(isinstance(value, torch.optim.Optimizer) for value in attributes)


def _unreached_text(slots: list[Slot], whose: str, has_run: bool) -> str:
    params = plural(sum(slot.count for slot in slots), "trainable params")
    cure = "Look for a detach, a no_grad or a result that nothing reads" if has_run else "Call it"
    return f"no path leads from the loss to {whose} {params}. {cure}, or freeze them."


def moment_notes(moments: Iterable[Moment], sliced: Iterable[Slot]) -> list[Note]:
    """Traces the NaNs in optimizers' moments, live or saved, to the members that they belong to.

    ``sliced`` has the weights with members along an axis, as stacks.
    """
    stacked = {slot.path: slot for slot in sliced}
    found: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for moment in moments:
        owners = [stacked.get(slot.path, slot) for slot in moment.owners]
        what = f"optimizer's state ({moment.optimizer})"
        caveat = ", if it has its params in the file's order" if moment.is_by_order else ""
        for path, who, count, weight in _located(moment._replace(owners=owners)):
            found[what, path, who].append(f"{count:,} in {moment.name} of {weight}{caveat}")
    notes = [
        Note("non-finite", path, non_finite_text(what, who, listed(counts)))
        for (what, path, who), counts in found.items()
    ]
    return capped(notes, "")


def _located(moment: Moment) -> Iterator[tuple[str, str, int, str]]:
    """The layer, the member, the count and the weight, as far as they are known."""
    owners = [slot for slot in moment.owners if slot.tensor.shape == moment.tensor.shape]
    if len({(slot.axes, slot.stored) for slot in owners}) != 1:
        which = " or ".join(slot.path for slot in (owners or moment.owners)[:3])
        yield "", "", count_non_finite(moment.tensor, 0)[0], which or f"param {moment.param}"
        return
    first = owners[0]
    judge = Judge("", first.node.stacks)
    counts = count_non_finite(by_member(first, moment.tensor), len(judge.stacks))
    for member, count in ((at, count) for at, count in enumerate(counts) if count):
        who = member_name(judge.stacks, member)
        if len(owners) == 1:
            yield judge.path_in(member, first.node.path), who, count, first.name
        else:
            paths = [judge.path_in(member, slot.path) for slot in owners]
            yield "", who, count, f"one of {listed(paths, 3)}"
