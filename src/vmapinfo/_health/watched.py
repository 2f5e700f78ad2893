"""The teams that ``watch`` follows, and their members' norms at the steps that it logs."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.words import listed
from vmapinfo._compat.tensors import is_lazy
from vmapinfo._members.find.finder import find_teams
from vmapinfo._members.find.likely import run_on_likely_input
from vmapinfo._members.find.targets import Mirror
from vmapinfo._members.health import member_rows, members_in
from vmapinfo._members.team import Parts
from vmapinfo._resolve import resolve
from vmapinfo._resolve.candidates import slots_by_name
from vmapinfo._resolve.tree import Slot
from vmapinfo._summary.layer import Stack
from vmapinfo._summary.report import Team
from vmapinfo._values.blocks import trained_tensor

_FIGURES = ("weight_norm", "grad_norm", "update_norm", "target_distance")
_UNMEASURED = -1.0  # NaN would not do, since a norm may be that


class Targets:
    """The target's copy of each weight that has one."""

    def __init__(self, model: nn.Module, mirrors: Iterable[Mirror], held: set[int]) -> None:
        self._model, self._held = model, held
        self._pair(mirrors)

    def by_path(self) -> dict[str, Tensor]:
        """A hard update may have put a new copy of the online module in its target's place."""
        if any(getattr(owner, name, None) is not module for owner, name, module in self._places):
            self._pair(find_teams(resolve(self._model).root).mirrors())
        return self._copies

    def _pair(self, mirrors: Iterable[Mirror]) -> None:
        self._copies: dict[str, Tensor] = {}
        self._places: list[tuple[nn.Module, str, nn.Module]] = []
        for target, online, is_sure in mirrors:
            copies = slots_by_name(target)
            if not is_sure and any(id(trained_tensor(s)) in self._held for s in copies.values()):
                continue  # only its name says "target", and it is trained
            owner = target.parent.module if target.parent else None
            if owner is not None and isinstance(
                now := getattr(owner, target.name, None), nn.Module
            ):
                self._places.append((owner, target.name, now))
            for name, slot in slots_by_name(online).items():
                copy = copies[name]
                for own in filter(None, (slot, slot.tied_to)):
                    if _has_norm(copy) and copy.tensor.shape == own.tensor.shape:
                        self._copies.setdefault(own.path, copy.tensor)


class WatchedTeam:
    """The params of one team, or of one part of the model that lies in no stack."""

    def __init__(
        self,
        name: str,
        stacks: tuple[Stack, ...],
        keys: tuple[str, ...],
        own: list[Parts],
        targets: Targets,
    ) -> None:
        self.name, self.stacks, self.keys, self._targets = name, stacks, keys, targets
        readable = [parts for parts in own if all(map(_has_norm, parts))]
        self.weights = [parts for parts in readable if parts[0].role == "param"]
        self.buffers = [parts for parts in readable if parts[0].role == "buffer"]
        # Each one's place in a table of [weights, members].
        self.slots = {
            slot: (row, slice(first, first + members_in(slot)))
            for row, parts in enumerate(self.weights)
            for first, slot in enumerate(parts)
        }
        shape = (len(_FIGURES), len(self.weights), len(self.keys))
        self._norms = torch.full(shape, _UNMEASURED, dtype=torch.float64, device="cpu")

    def slots_in(self, held: set[int]) -> list[Slot]:
        return [slot for slot in self.slots if id(trained_tensor(slot)) in held]

    def measure(self, figure: str, tensors: Mapping[Slot, Tensor | None], scale: float = 1) -> bool:
        """Keeps the members' norms, with None as zeros. Returns whether all are finite."""
        table = self._norms[_FIGURES.index(figure)]
        for slot, tensor in tensors.items():
            table[self.slots[slot]] = _member_norms(slot, tensor)[0] / scale
        return bool(table.isfinite().all())

    def measure_weights(self) -> bool:
        """Keeps their norms and distances to targets. Returns whether all norms are finite."""
        norms, distances = (
            self._norms[_FIGURES.index(f)] for f in ("weight_norm", "target_distance")
        )
        copies = self._targets.by_path()
        for slot, place in self.slots.items():
            weight = slot.tensor.detach()
            if (copy := copies.get(slot.path)) is None:
                norms[place] = _member_norms(slot, weight)[0]
                continue
            lag = weight - copy.detach().to(weight.device)
            norms[place], distances[place] = _member_norms(slot, weight, lag)
        # Where a target covers only a part of a member, the rest adds nothing.
        is_unmeasured = distances == _UNMEASURED
        distances[is_unmeasured & ~is_unmeasured.all(0)] = 0
        return bool(norms.isfinite().all())

    def take_complete(self, held: set[int]) -> dict[str, float]:
        """The figures of the members whose ``held`` weights have all stepped since the last time.

        Several optimizers may share out the members, or the weights of each.
        """
        is_held = torch.zeros(self._norms.shape[1:], dtype=torch.bool, device="cpu")
        for slot in self.slots_in(held):
            is_held[self.slots[slot]] = True
        is_known = ((self._norms != _UNMEASURED) | ~is_held).all(1) & is_held.any(0)
        has_stepped = is_known[_FIGURES.index("update_norm")]
        totals = self._norms.clamp(min=0).square().sum(1).sqrt().tolist()
        self._norms[..., has_stepped] = _UNMEASURED
        return {
            f"{self.keys[member]}/{_FIGURES[at]}": totals[at][member]
            for at, member in (is_known & has_stepped).nonzero().tolist()
        }


def _member_norms(slot: Slot, tensor: Tensor | None, *others: Tensor) -> Tensor:
    """[tensors, members], in float64 on the CPU. They leave their device together."""
    if tensor is None:
        return torch.zeros(1, members_in(slot), dtype=torch.float64, device="cpu")
    tables, found = [member_rows(slot, each) for each in (tensor, *others)], []
    for rows in tables:
        wide = None if rows.element_size() >= 4 else torch.float32  # half precision would overflow
        found.append(torch.linalg.vector_norm(rows, dim=1, dtype=wide))
    norms = torch.stack(found).cpu().double()
    for at, member in norms.isinf().nonzero().tolist():  # squares overflow before values do
        norms[at, member] = tables[at][member].abs().cpu().double().norm()
    return norms


def watched_teams(
    model: nn.Module,
    members: int | None,
    wanted: Team | str | Sequence[Team | str] | None,
    held: set[int],
) -> list[WatchedTeam] | None:
    """The teams, and the params outside any; None while the model is lazy.

    ``held`` has the ids of the weights that the optimizers hold.
    """
    resolved = resolve(model)
    if any(is_lazy(slot.tensor) for slot in resolved.slots):
        return None
    found = find_teams(resolved.root, None, members)
    several: Any = wanted if isinstance(wanted, (list, tuple)) else [wanted]
    root, run = resolved.root, None
    is_open = any(team.doubts or team.presumed_shared for team in found.teams)
    if is_open and not any(isinstance(team, Team) for team in several):
        if run := run_on_likely_input(model, root, (team.size for team in found.teams)):
            resolved = run.final_tree()
            found = find_teams(root := resolved.root, run, members)
    # The one module in a list that all agents share is logged as any other layer.
    teams = every = [team for team in found.teams if team.size > 1 or team.kind != "list"]
    if wanted is not None:
        teams = [team for each in several for team in find_teams(root, run, members, each).teams]
    watched, targets = [], Targets(model, found.mirrors(), held)
    for team in teams:
        name = team.path if team.name == team.stacks[0].noun else team.name
        own = [slots for _, slots in team.weights]
        watched.append(WatchedTeam(name, team.stacks, team.keys(), own, targets))
        if doubt := team.doubt():
            warnings.warn(f"{doubt.message} Pass that summary's team as team=.", stacklevel=5)
    if unread := [s.path for s in resolved.slots if s.role == "param" and not _has_norm(s)]:
        message = f"the norms leave out quantized and offloaded weights: {listed(unread, 3)}"
        warnings.warn(message, stacklevel=5)
    covered = {path for team in every + teams for path in team.weight_paths}
    watched += _outside_teams(resolved.slots, covered, targets)
    return [team for team in watched if team.weights]


def _has_norm(slot: Slot) -> bool:
    """False for quantized and offloaded weights, which would have to be unpacked or fetched."""
    tensor = slot.tensor
    is_in_memory = slot.encoding is None and not tensor.is_meta
    return is_in_memory and (tensor.is_floating_point() or tensor.is_complex())


def _outside_teams(slots: list[Slot], covered: set[str], targets: Targets) -> Iterator[WatchedTeam]:
    """For each child of the model, its params outside any team, as a team of one."""
    by_child: dict[str, list[Parts]] = defaultdict(list)
    for slot in slots:
        if slot.count and not (slot.node.stacks or slot.path in covered):
            by_child[slot.path.partition(".")[0]].append((slot,))
    with_stacks = {path.partition(".")[0] for path in covered}
    for name, weights in by_child.items():
        key = f"{name}/unstacked" if name in with_stacks else name
        yield WatchedTeam(name, (), (key,), weights, targets)
