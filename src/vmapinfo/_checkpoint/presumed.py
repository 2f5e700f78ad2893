"""Notes on what a file's names leave in doubt: what counts as params, and what does not."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Mapping

from torch import Tensor

from vmapinfo._base.words import listed
from vmapinfo._checkpoint.select import NOT_THE_MODEL
from vmapinfo._checkpoint.tensors import storages_of
from vmapinfo._resolve.models import Models
from vmapinfo._resolve.names import says_critic, says_target
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import Note

_COPY = re.compile(
    r"(?<![a-z])(targs|tgts|ema|swa|avg|averaged?|shadow|slow|old|lagged|momentum|best)"
    r"(?![a-z])|EMA"
)
# A policy learns its log_std or std, so a std is a statistic only beside a mean.
_STATISTIC = re.compile(
    r"(^|_)(running|moving|mean|var|variance|count|ema|avg)(_|$)|^(min|max)_vals?$|^histogram$"
)
_LEARNT = re.compile(r"weight|bias|kernel|log")
_SPREAD = re.compile(r"(^|_)(std|stddev|sum|ssq|eps|epsilon)$")
_OBSERVER = re.compile(r"activation_post_process|fake_quant|observer")


def presumed_param_notes(nodes: list[Node]) -> Iterator[Note]:
    """A whole model says what its weights are, so only its place in the file is looked at."""
    by_name = [node for node in nodes if node.module is None and not node.scope]
    statistics = [slot for node in by_name for slot in _statistics(node)]
    params = (s for node in by_name for s in node.slots if s.role == "param" and s.count)
    training = [slot for slot in params if NOT_THE_MODEL.search(slot.path)]
    for slots, what in (
        (statistics, "running statistics or a quantizer's observers"),
        (training, "a buffer's or an optimizer's state"),
    ):
        if slots:
            count, paths = sum(s.count for s in slots), listed([s.path for s in slots])
            message = f"{count:,} values are named like {what}, but count as params: {paths}."
            yield Note("presumed-params", "", message)
    yield from _copies([n for n in nodes if not n.parent or _has_only_names(n.parent)])


def presumed_copy_notes(copies: Mapping[str, list[Tensor]], slots: list[Slot]) -> Iterator[Note]:
    """``copies`` are left out by their names. Those that view counted weights change no total."""
    known = storages_of(slot.tensor for slot in slots if slot.role != "target")
    if keys := [key for key, tensors in copies.items() if not storages_of(tensors) <= known]:
        message = (
            "not in the params, although only names and shapes say that these are targets, "
            f"templates or copies: {listed(keys, 8)}."
        )
        yield Note("presumed-copy", "", message)


def saved_twice_notes(state_dicts: list[Node]) -> Iterator[Note]:
    """One net that is both the actor and the critic may be saved as each, as skrl does."""
    nets = [n for n in state_dicts if not (says_target(n.name) or _COPY.search(n.name))]
    critics = [node for node in nets if says_critic(node.name)]
    others = (node for node in nets if critics and not says_critic(node.name))
    actors = {(node.parent, _layout(node)): node for node in others}
    for critic in critics:
        actor = actors.get((critic.parent, _layout(critic)))
        if actor and (count := min(_params(actor), _params(critic))):  # a tie counts once
            message = (
                f"has the names and shapes of {actor.path}, so it may be the same net, saved "
                f"twice. Its {count:,} weights count as params."
            )
            yield Note("presumed-params", critic.path, message)


def _params(node: Node) -> int:
    return sum(slot.count for slot in node.all_slots() if slot.role == "param")


def _layout(node: Node) -> frozenset[object]:
    return frozenset((slot.path[len(node.path) :], slot.shape) for slot in node.all_slots())


def _has_only_names(node: Node) -> bool:
    return isinstance(node.module, Models) or (node.module is None and not node.scope)


def _statistics(node: Node) -> list[Slot]:
    params = [s for s in node.slots if s.role == "param" and s.count and not _LEARNT.search(s.name)]
    if _OBSERVER.search(node.path):
        return params
    if not any(_STATISTIC.search(slot.name) for slot in params):
        return []
    return [slot for slot in params if _STATISTIC.search(slot.name) or _SPREAD.search(slot.name)]


def _copies(nodes: list[Node]) -> Iterator[Note]:
    """The layers that are named as a target or an average, and have another layer's shapes."""
    copies: list[Node] = []
    inside: set[Node] = set()
    for node in nodes:
        if node not in inside and (says_target(node.name) or _COPY.search(node.name)):
            copies.append(node)
            inside.update(node.walk())
    # The outermost layer is named, and the root only if no other fits.
    others = (node for node in (nodes[0], *nodes[:0:-1]) if node not in inside)
    originals = {_shapes(node, inside): node for node in others} if copies else {}
    for copy in copies:
        count = _params(copy)
        # A copy may have a wrapper, or lie in one part with the copies of other layers.
        parts = (_shapes(part) for part in (copy, *copy.children))
        if count and (alike := next(filter(None, map(originals.get, parts)), None)):
            message = (
                f"named like a target net or an averaged or best copy, and shaped like "
                f"{alike.path or 'the model'}. Its {count:,} weights count as params, although "
                "they may never be trained."
            )
            yield Note("presumed-params", copy.path, message)


def _shapes(node: Node, without: Container[Node] = ()) -> tuple[object, ...]:
    slots = (slot for slot in node.all_slots() if slot.node not in without)
    return tuple(slot.shape for slot in slots if slot.role == "param") or (node,)
