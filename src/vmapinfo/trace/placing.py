"""Tells which place in the tree a call belongs to, for modules that have several."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from torch import nn

from vmapinfo.compat.tensors import is_lazy, physical, storage_id
from vmapinfo.isolate.copier import Copier
from vmapinfo.resolve.node import Node, Scope
from vmapinfo.resolve.template import find_tensor


class PlaceFinder:
    """Knows the places in the tree of each module of the copy."""

    def __init__(self, nodes: list[Node], copier: Copier) -> None:
        self.copier = copier
        self.of_module: dict[int, list[Node]] = defaultdict(list)
        self.modules: list[nn.Module] = []
        for node in nodes:
            duplicate = None if node.module is None else copier.copy_of(node.module)
            if duplicate is not None:
                if id(duplicate) not in self.of_module:
                    self.modules.append(duplicate)
                self.of_module[id(duplicate)].append(node)
        self.undecided: dict[str, list[str]] = {}  # stacks that were credited, and their rivals
        # Places below each ancestor, by scope. Only the nearest ones can be called from there.
        self._below: dict[tuple[Node | None, int], dict[Scope | None, list[Node]]] = {}
        for key, places in self.of_module.items():
            for place in places if len(places) > 1 else ():
                self._index(key, place)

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
        scores = {scope: self._score(scope) for scope in by_scope}
        best = max(scores, key=scores.__getitem__)
        if scores[best] < 0:
            first, *others = dict.fromkeys(_stack_path(nodes[0]) for nodes in by_scope.values())
            self.undecided.update({first: others} if others else {})
        return best

    def _score(self, scope: Scope | None) -> int:
        """A template serves its online and its target stack: the weights in it tell which runs."""
        if scope is None:
            return 0
        if scope.parent is not None:
            return self._score(scope.parent)
        template = self.copier.copy_of(scope.binding.template)
        weights = list(scope.binding.weights.items())
        for key, stored in weights[:1] + weights[-1:]:
            inside = None if template is None else find_tensor(template, key)
            duplicate = self.copier.copy_of(stored)
            if not inside or duplicate is None or is_lazy(duplicate) or is_lazy(inside.tensor):
                return -1
            if storage_id(physical(inside.tensor)) != storage_id(duplicate):
                return -1
        return 1


def _stack_path(place: Node) -> str:
    """The path of the outermost stack or store that a place lies in."""
    bound = [node for node in (place, *place.ancestors()) if node.binding]
    return bound[-1].path if bound else place.path
