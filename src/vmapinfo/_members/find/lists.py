"""Which lists have a module for each member: by a run, by their owner, or presumably by name."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from dataclasses import replace

from torch import nn

from vmapinfo._members.find.experts import Routing, whole_numbers
from vmapinfo._members.find.slices import is_kept_apart, work_side_by_side
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve.candidates import is_list, is_raw, is_series, member_slots
from vmapinfo._resolve.names import AGENT_LISTS
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.layer import Stack
from vmapinfo._trace import Trace
from vmapinfo._trace.axes import Use

_CHAIN_NAMES = ("layers", "blocks")
_NOUNS = {
    "agents": "agent|(?<![a-z])actors|policies",
    "critics": "critics",
    "members": "members|ensemble",
}


def listed_team(
    node: Node, run: Trace | None, routing: Routing, targets: Container[Node], is_asked_for: bool
) -> LiveTeam | None:
    """The members that a node's modules are, if they are any."""
    served = _agents_served(node)
    if node.stack or node.stacks or not (served or is_list(node)):
        return None
    usage = run.usage if run else None
    entries = [entry for entry in node.entries if entry not in targets]
    link = usage.links.get(node.path) if usage and len(entries) == len(node.entries) else None
    noun = None if node.picked else "agents" if served else _noun_in(node.name)
    if noun == "members" and any(is_raw(slot, 3) for slot in node.entries[0].all_slots()):
        noun = None  # such as "ensemble_layers", each of which holds all members
    elif not served and node.name.endswith("agent") and not node.entries[0].name.isdecimal():
        noun = None  # the parts of one
    has_run = False
    if run and link and link.is_all_sliced and work_side_by_side(link, is_batched=False):
        records = [run.records.get(entry.path) for entry in entries]
        has_one_job = len({record and record.input_shapes for record in records}) == 1
        has_run = has_one_job and not routing.is_routed(node)
    elif link and link.all_uses & {Use.BATCH, Use.KEPT}:  # the forward has stacked their weights
        has_run = is_kept_apart(link) and work_side_by_side(link, is_batched=True)
    if not (is_asked_for or noun or has_run) or len(entries) < (1 if served else 2):
        return None
    if any(slot.node.stacks for entry in entries for slot in entry.all_slots()):
        return None
    team = LiveTeam.of_modules(entries, stack_for(node, entries, noun), link)
    if not is_asked_for and run and _is_chain(node, team, run):
        return None
    # Modules that differ are as often the parts of one net, or of one agent.
    is_said = is_asked_for and (node.module is not None or node.parent is not None)
    if not (team.is_alike or is_said or (node.name.endswith("s") and not may_be_chain(team))):
        return None
    if len(entries) == 1 or not team.weights:  # one module, or the same one for all
        if not served or member_slots(node) is None:
            return None
        team = LiveTeam.of_modules(entries[:1], Stack(1, "agents", shared_by=served), None)
        return replace(team, holders=[node], entries=entries)
    if not all(any(slots[at].count for _, slots in team.params) for at in range(len(entries))):
        return None
    owner = node.parent and node.parent.module
    is_declared = owner is None or "share_params" in vars(owner) or not may_be_chain(team)
    is_sure = is_asked_for or (has_run and is_kept_apart(link)) or (served and is_declared)
    team.is_presumed = not is_sure
    return team


def stack_for(holder: Node, entries: Sequence[Node], noun: str | None = None) -> Stack:
    """The keys of a dict are the members' names. So are attributes, unless they are numbered."""
    names = tuple(entry.name for entry in entries)
    is_dict = isinstance(holder.module, nn.ModuleDict) or "dict" in (
        holder.container,
        getattr(holder.module, "__dict__", {}).get("kind"),
    )
    are_numbers = all(map(str.isdecimal, names)) or len(set(names)) < len(names)
    is_named = not are_numbers and (is_dict or not is_series([[name] for name in names]))
    noun = noun or (is_list(holder) and not holder.picked and _noun_in(holder.name)) or "members"
    return Stack(len(entries), noun, names=names if is_named else ())


def may_be_chain(team: LiveTeam) -> bool:
    """Whether a list's first module gives what the next one takes, to go by their matrices."""
    matrices = [slots for _, slots in team.params if len(slots[0].shape or ()) > 1]
    if not matrices or len(matrices[0]) < 2:
        return True
    return (matrices[-1][0].shape or ())[:1] == (matrices[0][1].shape or ())[1:2]


def _is_chain(node: Node, team: LiveTeam, run: Trace) -> bool:
    assert run.usage is not None
    if node.path in run.usage.links or len(team.entries) < 2:
        return run.usage.is_chain(node.path)
    first, *others = ({slot.path for slot in entry.all_slots()} for entry in team.entries)
    return not run.usage.lineage.fed_by(first).isdisjoint(set().union(*others))


def _agents_served(node: Node) -> int:
    """How many agents a list serves, if its owner or its file says that each has a module."""
    size, owner = len(node.entries), node.parent and node.parent.module
    if node.listed_agents or (node.module is None and node.name in AGENT_LISTS):
        return size
    agents = next(whole_numbers(owner, ["n_agents"]), 0)
    if not agents or not is_list(node, least=1) or node.name.endswith(_CHAIN_NAMES):
        return 0
    return agents if size == (1 if vars(owner).get("share_params") else agents) else 0


def _noun_in(name: str) -> str | None:
    """What a list's name says that its modules are."""
    return next((noun for noun, words in _NOUNS.items() if re.search(words, name.lower())), None)
