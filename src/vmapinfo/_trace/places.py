"""Tells which place in the tree a call belongs to, for modules that have several."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch import nn

from vmapinfo._compat.operators import Operator
from vmapinfo._compat.tensors import is_lazy, physical
from vmapinfo._isolate.copier import Copier
from vmapinfo._resolve.templates import find_tensor
from vmapinfo._resolve.tree import Node, Scope
from vmapinfo._summary.layer import Note
from vmapinfo._trace.storages import Storage, Storages

_COPYING = frozenset({"cat", "stack", "clone", "index", "index_select", "gather", "_to_copy"})
# How well the weights in a template match a stack's.
_UNKNOWN, _OWN, _COPIED, _SAME = range(4)


class PlaceFinder:
    """Knows the places in the tree of each module of the copy."""

    def __init__(self, nodes: list[Node], copier: Copier, storages: Storages) -> None:
        self._copier, self._storages = copier, storages
        self.of_module: dict[int, list[Node]] = defaultdict(list)
        self.modules: list[nn.Module] = []
        for node in nodes:
            duplicate = None if node.module is None else copier.copy_of(node.module)
            if duplicate is not None:
                if id(duplicate) not in self.of_module:
                    self.modules.append(duplicate)
                self.of_module[id(duplicate)].append(node)
        self._originals: dict[Storage, frozenset[Storage]] = storages.table()  # of each copy
        self._undecided: dict[str, list[str]] = {}  # stacks that were credited, and their rivals
        # Places below each ancestor, by scope. Only the nearest ones can be called from there.
        self._below: dict[tuple[Node | None, int], dict[Scope | None, list[Node]]] = {}
        for key, places in self.of_module.items():
            for place in places if len(places) > 1 else ():
                self._index(key, place)
        self.has_rivals = any(len(by_scope) > 1 for by_scope in self._below.values())

    def _index(self, key: int, place: Node) -> None:
        ancestor: Node | None = place
        while ancestor is not None:
            ancestor = ancestor.parent
            peers = self._below.setdefault((ancestor, key), {}).setdefault(place.scope, [])
            if peers and place.depth < peers[0].depth:
                peers.clear()
            if not peers or place.depth == peers[0].depth:
                peers.append(place)

    def locate(self, module: nn.Module, callers: Iterable[tuple[Node, dict[int, int]]]) -> Node:
        """``callers`` are the running layers, innermost first, each with its count of turns."""
        key = id(module)
        for caller, turns in (*callers, (None, {})):
            if by_scope := self._below.get((caller, key)):
                scope = self._running_scope(by_scope) if len(by_scope) > 1 else next(iter(by_scope))
                turns[key] = turn = turns.get(key, -1) + 1
                return by_scope[scope][turn % len(by_scope[scope])]
        raise AssertionError("every place is indexed under None")

    def _running_scope(self, by_scope: dict[Scope | None, list[Node]]) -> Scope | None:
        """A template serves its online and its target stack: the weights in it tell which runs."""
        scores = {scope: self._score(scope) for scope in by_scope}
        best = max(scores.values())
        chosen = [scope for scope, score in scores.items() if score == best]
        if best in (_UNKNOWN, _COPIED):
            first, *others = dict.fromkeys(_stack_path(by_scope[scope][0]) for scope in chosen)
            self._undecided.update({first: others} if others else {})
        return chosen[0]

    def _score(self, scope: Scope | None) -> int:
        if scope is None:
            return _OWN
        if scope.parent is not None:
            return self._score(scope.parent)
        template = self._copier.copy_of(scope.binding.template)
        weights, score = list(scope.binding.weights.items()), _SAME
        for name, stored in weights[:1] + weights[-1:]:
            inside = None if template is None else find_tensor(template, name)
            duplicate = self._copier.copy_of(stored)
            if not inside or duplicate is None or is_lazy(duplicate) or is_lazy(inside.tensor):
                return _UNKNOWN
            found, wanted = map(self._storages.of, (physical(inside.tensor), duplicate))
            if found is not wanted:
                is_copy = wanted in self._originals.get(found, ())
                score = min(score, _COPIED if is_copy else _UNKNOWN)
        return score

    def follow(self, operator: Operator, given: list[Storage], created: list[Storage]) -> None:
        """Remembers which storages an operator's results are copies of."""
        if operator.name in _COPYING:
            originals = frozenset(given).union(*(self._originals.get(s, ()) for s in given))
            self._originals.update(dict.fromkeys(created, originals))

    def notes(self) -> Iterator[Note]:
        for path, others in self._undecided.items():
            yield Note(
                "mixed-call",
                path,
                f"it ran with weights that were copied or joined first, so its MACs may include "
                f"those of {', '.join(others)}. The totals are right.",
            )


def _stack_path(place: Node) -> str:
    """The path of the outermost stack or store that a place lies in."""
    bound = [node for node in (place, *place.ancestors()) if node.binding]
    return bound[-1].path if bound else place.path
