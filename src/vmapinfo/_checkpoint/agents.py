"""Finds the agents that ``agents=`` counts: as a stack, or with a key for each."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._resolve.names import says_target
from vmapinfo._resolve.tree import Node
from vmapinfo._resolve.walk import Walk
from vmapinfo._summary.layer import free_name, join_path

_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)")


def has_stack_of(agents: int, root: Node) -> bool:
    """In a whole model, any stack of that size counts."""
    return any(
        agents in (stack.size, stack.shared_by)
        for node in root.walk()
        if (stack := node.stack) and (stack.noun == "agents" or node.binding or node.scope)
    )


def mark_listed_agents(
    root: Node, agents: int, state_dicts: Collection[str], keys: dict[Node, str], file: object
) -> list[str]:
    """Sets ``listed_agents`` on the nodes that list them, and returns the agents' own keys."""

    def is_saved_apart(node: Node) -> bool:
        return any(f"{key}.".startswith(f"{node.path}.") for key in state_dicts)

    def evidence(members: list[Node]) -> tuple[bool, bool]:
        """The weaker lists are a chain of alike layers, in a trunk for example."""
        is_said = "agent" in members[0].path.lower() or all(map(is_saved_apart, members))
        return is_said, is_said or bool(members[0].children)

    def lists_agents(node: Node) -> bool:
        own = [child for child in node.children if child.path in state_dicts]
        is_list = [child.name for child in own] == list(map(str, range(agents)))
        return is_list and "agent" not in node.name.lower()

    lists, pending = [], [root]
    while pending:
        node = pending.pop()
        found = [
            members
            for members in _series(node, all(map(is_saved_apart, node.children)))
            if len(members) == agents and all(_shapes(m) == _shapes(members[0]) for m in members)
        ]
        # Of critics_1 and critics_2, each a list with a state dict for each agent, the lists count.
        found = [members for members in found if not any(map(lists_agents, members))]
        members = max(found, key=evidence, default=[])
        lists += [(node, members)] if members else []
        pending += [child for child in node.children if child not in members]
    if not lists:
        sizes = sorted({node.stack.size for node in root.walk() if node.stack})
        stacks = f"its stacks have the sizes {sizes}" if sizes else "it has no stack"
        raise InvalidInputError(
            f"agents={agents} fits nothing in {file}: {stacks}, and no {agents} entries with "
            "the same weights' names and shapes. Leave agents out, or correct it."
        )
    best = max(evidence(members) for _, members in lists)
    marked = []
    for node, members in lists:
        if evidence(members) == best:
            marked += [member.path for member in members]
            holder = node if len(node.children) == agents else _gather(node, members)
            holder.children, holder.listed_agents = members, agents
            keys.setdefault(holder, keys.get(node, ""))
    return marked


def _gather(node: Node, members: list[Node]) -> Node:
    """Gives the agents a node of their own, apart from a mixer or a shared critic beside them."""
    others = [child for child in node.children if child not in members]
    position = min(map(node.children.index, members))
    holder = Walk().add_node(node, free_name("agents", [child.name for child in others]))
    holder.container = "Module"
    node.children = [*others[:position], holder, *others[position:]]
    for member in members:
        member.parent = holder
        for part in member.walk():
            assert part.parent is not None
            part.path, part.depth = join_path(part.parent.path, part.name), part.depth + 1
    return holder


def _series(node: Node, are_saved_apart: bool) -> Iterator[list[Node]]:
    """Children that are numbered without a gap. Separate state dicts may have any names."""
    children = [child for child in node.children if not says_target(child.name)]
    numbered: dict[tuple[str, str], dict[int, Node]] = defaultdict(dict)
    for child in children:
        if match := _NUMBERED.fullmatch(child.name):
            numbered[match[1], match[3]][int(match[2])] = child
    for series in numbered.values():
        if max(series) - min(series) + 1 == len(series) > 1:
            yield [series[number] for number in sorted(series)]
    if are_saved_apart and len(children) > 1:
        yield children


def _shapes(node: Node) -> dict[str, object]:
    start = len(node.path)
    return {slot.path[start:]: slot.shape for slot in node.all_slots()}
