"""Finds hand-made targets, which are named so, and the part beside it that any target mirrors."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from vmapinfo._resolve.candidates import slots_by_name
from vmapinfo._resolve.names import says_target
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.layer import TARGET
from vmapinfo._trace.usage import Usage

_NOT_OF_THE_NAME = re.compile(r"targets?|targ|tgt|_", re.IGNORECASE)


class Mirror(NamedTuple):
    """A target, and the online part whose weights have the same names and shapes."""

    target: Node
    online: Node
    is_sure: bool


def find_targets(nodes: list[Node], usage: Usage | None) -> Iterator[tuple[Node, bool]]:
    """Each target, and whether it is sure to be one. A name alone never overrides a run."""
    for node in nodes:
        mirrored = _alike_siblings(node) if says_target(node.name) else []
        if not mirrored or (usage and any(_is_chained(node, one, usage) for one in mirrored)):
            continue
        is_frozen = not any(slot.trainable for slot in node.all_slots())
        is_its_twin = _stem(node) in map(_stem, mirrored)
        if is_frozen or is_its_twin:
            yield node, True
        elif usage is None or _paths(node).isdisjoint(usage.first_time):
            yield node, False


def find_mirrors(nodes: list[Node], targets: dict[Node, bool]) -> Iterator[Mirror]:
    """Of stored targets and of these hand-made ones. Among alike siblings, only a name decides."""
    for node in nodes:
        if TARGET in node.tags or node in targets:
            alike = _alike_siblings(node)
            twins = [other for other in alike if _stem(other) == _stem(node)] or alike
            if len(twins) == 1:
                yield Mirror(node, twins[0], TARGET in node.tags or targets[node])


def _alike_siblings(node: Node) -> list[Node]:
    if not (node.parent and (shapes := _shapes(node))):
        return []
    online = (n for n in node.parent.children if not (says_target(n.name) or TARGET in n.tags))
    return [other for other in online if _shapes(other) == shapes]


def _shapes(node: Node) -> dict[str, object]:
    return {name: slot.shape for name, slot in slots_by_name(node).items()}


def _paths(node: Node) -> set[str]:
    return {slot.path for slot in node.all_slots()}


def _stem(node: Node) -> str:
    return _NOT_OF_THE_NAME.sub("", node.name)


def _is_chained(first: Node, second: Node, usage: Usage) -> bool:
    """Whether one takes the other's results. A target that takes an online net's actions does
    so too, but is called after it."""
    if _stem(first) == _stem(second):
        return False
    ours, theirs = _paths(first), _paths(second)
    return bool(usage.lineage.fed_by(ours) & theirs or usage.lineage.fed_by(theirs) & ours)
