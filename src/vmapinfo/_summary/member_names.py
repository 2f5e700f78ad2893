"""What stacks and their members are called in every format."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from vmapinfo._base.words import plural, printable
from vmapinfo._summary.layer import AGENT_NETWORKS, ALL_MEMBERS, Stack

_NOT_IN_KEYS = (ALL_MEMBERS, AGENT_NETWORKS, "module", "_orig_mod")


def stacks_text(stacks: Sequence[Sequence[Stack]], most: int = 2) -> str:
    """Several stacks by name, or by their range of sizes if more than ``most`` differ."""
    names = list(dict.fromkeys(stack_text(one, "") for one in stacks))
    if len(names) <= most:
        return " and ".join(f"a net {n}" if n.startswith("shared") else n for n in names)
    sizes = [one[-1].shared_by or one[-1].size for one in stacks]
    nouns = {one[-1].noun for one in stacks}
    low, high = min(sizes), max(sizes)
    span = f"{low:,} to {high:,}" if low < high else f"{high:,}"
    noun = printable(nouns.pop()) if len(nouns) == 1 else "members"
    return f"{plural(len(stacks), 'stacks')} of {span} {noun}"


def stack_text(stacks: Sequence[Stack], what: str) -> str:
    """``2 critics × 3 agents × MLP``, or ``MLP shared by 3 agents``."""
    words, shared = [], ""
    for stack in stacks:
        if stack.shared_by is None:
            words.append(plural(stack.size, printable(stack.noun)))
        else:
            shared = f" shared by {plural(stack.shared_by, printable(stack.noun))}"
    return (" × ".join([*words, what] if what else words) + shared).lstrip()


def member_name(stacks: Sequence[Stack], position: int) -> str:
    """Such as "agent 1" or "critic 0, agent 1"; empty for a net that is shared, or in no stack."""
    names = []
    for stack in reversed(stacks):
        position, index = divmod(position, stack.size)
        if stack.shared_by is None:
            own = stack.names and printable(stack.names[index])
            names.append(own or f"{stack.noun.removesuffix('s')} {index}")
    return ", ".join(reversed(names))


def key_for(path: str, weight: str, group: str = "") -> str:
    """A team's key in logs: its path, without what shifts when a layer or a wrapper is inserted.

    ``weight`` is the path of one of its weights, which tells a multi-agent net.
    """
    names = [name for name in path.split(".") if not (name.isdecimal() or name in _NOT_IN_KEYS)]
    return ".".join(names) or group or (AGENT_NETWORKS if AGENT_NETWORKS in weight else "")


def member_keys(key: str, stacks: Sequence[Stack]) -> tuple[str, ...]:
    """Each member's key in logs, such as ``qvalue_network/critic_1/agent_2``."""

    def names(stack: Stack) -> Sequence[str]:
        noun = stack.noun.removesuffix("s")
        return stack.names or [f"{noun}_{at}" for at in range(stack.size)]

    levels = (["shared"] if stack.shared_by else names(stack) for stack in stacks)
    return tuple("/".join(filter(None, (key, *index))) for index in product(*levels))
