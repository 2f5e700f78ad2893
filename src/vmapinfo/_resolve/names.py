"""What names and shapes say about stacks, templates and targets, in a model or in a file.

A store holds the weights of all members. A template is the module that runs with them. The names
of stores are those that TorchRL made customary, and they hold for any model.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from vmapinfo._summary.layer import AGENT_NETWORKS, AGENTS_STORE, Shape, Stack

Shapes = Mapping[str, Shape]

AGENT_LISTS = ("gnns",)  # plain lists with a module for each agent, or one that all share

_TARGET = re.compile(r"(?<![a-z])(targets?|targ|tgt)(?![a-z])|Target")
_CRITIC = re.compile(r"critic|value|(?<![a-z])qs?(?![a-z])|qnet", re.IGNORECASE)
_STORE = re.compile(r"(.*_)?params(_td)?|_empty_net")


def says_critic(name: str) -> bool:
    return _CRITIC.search(name) is not None


def says_target(name: str) -> bool:
    return _TARGET.search(name) is not None


def is_target(name: str, shapes: Shapes, online: Iterable[Shapes]) -> bool:
    """Whether a store is named as a target, and has the keys and shapes of an online store."""
    return says_target(name) and any(other == shapes for other in online)


def leading_dims(stored: Shape, own: Shape) -> Shape | None:
    """What a stored weight has in front of the template's shape; None if it ends otherwise."""
    extra = len(stored) - len(own)
    return stored[:extra] if extra >= 0 and stored[extra:] == own else None


def stacks_for(name: str, stack_shape: Shape) -> tuple[Stack, ...]:
    """A Stack for each stack dimension. The name tells whether the members are critics."""
    noun = "critics" if says_critic(name) else "members"
    return tuple(
        Stack(size, noun if level == 0 else "members") for level, size in enumerate(stack_shape)
    )


def as_agents(stacks: tuple[Stack, ...], agents: int, shared: bool) -> tuple[Stack, ...] | None:
    """The stacks with the innermost renamed to agents, or None if its size is not ``agents``."""
    if stacks and stacks[-1] == Stack(agents):
        return (*stacks[:-1], Stack(agents, "agents"))
    return (Stack(1, "agents", shared_by=agents),) if shared and not stacks else None


def is_pair(store: str, template: str) -> bool:
    """Whether the names alone say that this store is that template's."""
    in_a_loss = store in (f"{template}_params", f"target_{template}_params")
    return in_a_loss or (store == AGENTS_STORE and template.startswith("_empty"))


def shared_words(store: str, template: str) -> set[str]:
    return set(store.split("_")) & set(template.split("_")) - {""}


def stack_name(store: str) -> str:
    """What a stack is called where its template's name is taken or unknown."""
    return store.removesuffix("_params")


# The rest is for files, which have no classes to go by.


def is_store(name: str) -> bool:
    return _STORE.fullmatch(name) is not None


def says_detached(store: str) -> bool:
    return "detach" in store


def agents_name(store: str) -> str | None:
    """What the stack is called, if a store of this name is a multi-agent net's."""
    return AGENT_NETWORKS if store in (AGENTS_STORE, "_empty_net") else None


def is_usually_stacked(store: str) -> bool:
    """A loss keeps several Q-networks unless it is told otherwise."""
    return "qvalue" in store
