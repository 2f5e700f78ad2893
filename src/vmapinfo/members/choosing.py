"""Finds the member that an index and a path mean."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from vmapinfo.compat.tensors import is_lazy
from vmapinfo.errors import OutOfRangeError, UnfitError
from vmapinfo.layer import ALL_MEMBERS, TARGET
from vmapinfo.paths import follow
from vmapinfo.resolve.node import Node


class Member(NamedTuple):
    """``picks`` has an entry for each enclosing stack: None where every member is meant."""

    node: Node
    picks: tuple[int | None, ...]
    one_of_sharing: int | None  # how many agents share it, if it was picked as one agent's


def choose(root: Node, index: Any, path: str | None) -> Member:
    wanted = list(index) if isinstance(index, tuple) else [index]
    if not wanted:
        raise UnfitError("the index is empty; give a member's number, or one for each nested stack")
    node, steps = follow(root, "" if path is None else path, lambda node: node.first or node)
    picks: list[tuple[Node, Any]] = [
        (at, name if name == ALL_MEMBERS else int(name)) for at, name in steps if at.stack
    ]
    for position, (stack, pick) in enumerate(picks):
        if pick == ALL_MEMBERS and wanted:
            picks[position] = (stack, wanted.pop(0))
        elif pick == ALL_MEMBERS:
            raise UnfitError(f"{path!r} lies in nested stacks; give a tuple with an index for each")
    if node.stack and not wanted:
        raise UnfitError(f"{path!r} lies in nested stacks; give a tuple with an index for each")
    for pick in wanted:
        stack = _only_stack(node, nested=bool(picks))
        picks.append((stack, pick))
        node = stack.children[0]
    if node.stack:
        raise UnfitError(
            f"{node.path!r} has another stack dimension; give a tuple with an index for each"
        )
    if any(is_lazy(slot.tensor) for slot in node.all_slots()):
        raise UnfitError(
            "the net is lazy, so its members have no weights yet; run it once on an input first"
        )
    sharing = [s.stack.shared_by for s, pick in picks if s.stack and pick != ALL_MEMBERS]
    numbers = tuple(_position(stack, pick) for stack, pick in picks)
    return Member(node, numbers, next((count for count in sharing if count and count > 1), None))


def _outermost_stacks(node: Node) -> list[Node]:
    return (
        [node] if node.stack else [s for child in node.children for s in _outermost_stacks(child)]
    )


def _only_stack(node: Node, nested: bool) -> Node:
    stacks = _outermost_stacks(node)
    online = [stack for stack in stacks if TARGET not in stack.tags] or stacks
    if len(online) == 1:
        return online[0]
    where = repr(node.path) if node.path else "the model"
    if not stacks:
        cure = (
            "the index and the path give too many numbers"
            if nested
            else "its layers are ordinary submodules"
        )
        raise UnfitError(f"{where} has no stack of members: {cure}")
    paths = ", ".join(repr(stack.path) for stack in stacks)
    raise UnfitError(f"{where} has several stacks; choose one with path=: {paths}")


def _position(node: Node, pick: Any) -> int | None:
    stack = node.stack
    assert stack is not None
    if isinstance(pick, str) and pick == ALL_MEMBERS:
        return None
    if isinstance(pick, bool) or not hasattr(pick, "__index__"):
        raise TypeError(f"the index must be a whole number or a tuple of them, not {pick!r}")
    count, position = stack.shared_by or stack.size, operator.index(pick)
    if not -count <= position < count:
        raise OutOfRangeError(
            f"index {position} is out of range: {node.path!r} has {count} {stack.noun}, "
            f"so use 0 to {count - 1}"
        )
    return position % stack.size
