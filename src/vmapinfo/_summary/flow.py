"""Simplifies the data flow that a run has recorded, to what a picture shows."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Literal

from vmapinfo._summary.layer import Shape

VertexKind = Literal["layer", "input", "output", "op"]
# The first fields of a Vertex, and those of an Edge.
RawVertex = tuple[VertexKind, str, str]
RawEdge = tuple[int, int, Shape, str]

_FEWEST_TURNS = 5  # a loss may call its actor four times, and that is no loop
_MOST_ALIKE = 12
_PERIODS_TRIED = 8


def simplify(
    vertices: list[RawVertex], edges: list[RawEdge], idle: Collection[int]
) -> tuple[list[tuple[VertexKind, str, str, int]], list[RawEdge]]:
    """The vertices that are left, each with its number of turns, and the edges between them."""
    vertices, edges = _fold_operators(vertices, *_bypass(edges, idle))
    first_turn = _first_turns(vertices)
    turns = Counter(first_turn)
    position = {at: index for index, at in enumerate(turns)}
    joined: dict[object, RawEdge] = {}
    for source, target, shape, key in edges:
        start, end = first_turn[source], first_turn[target]
        is_looped = turns[start] > 1 or turns[end] > 1  # a shape may grow with each turn
        edge = position[start], position[end], shape, key
        joined.setdefault((start, end, key) if is_looped else edge, edge)
    return [(*vertices[at], count) for at, count in turns.items()], list(joined.values())


def _bypass(edges: list[RawEdge], idle: Collection[int]) -> tuple[list[RawEdge], set[int]]:
    """Leaves out a call that handed back its input, where that was then read more than once.

    Nothing tells which readers took the call's result, and which its input.
    """
    readers = defaultdict(set)
    for source, target, _, _ in edges:
        readers[source].add(target)
    dropped = {at for at in idle if len(readers[at]) > 1}
    arriving: dict[int, list[RawEdge]] = defaultdict(list)
    kept: list[RawEdge] = []
    for edge in edges:
        source, target, _, key = edge
        for start, _, shape, earlier_key in arriving[source] if source in dropped else [edge]:
            into = arriving[target] if target in dropped else kept
            into.append((start, target, shape, key or earlier_key))
    return kept, dropped


def _fold_operators(
    vertices: list[RawVertex], edges: list[RawEdge], dropped: set[int]
) -> tuple[list[RawVertex], list[RawEdge]]:
    """Folds each chain of operators into its last one, and drops those that lead nowhere."""
    targets = defaultdict(set)
    for source, target, _, _ in edges:
        targets[source].add(target)
    stands_for: dict[int, int | None] = dict.fromkeys(dropped)
    labels = [[label] for _, _, label in vertices]
    for at, (kind, path, label) in reversed(list(enumerate(vertices))):
        reached = [end for end in {stands_for.get(t, t) for t in targets[at]} if end is not None]
        if kind in ("op", "input") and not reached:
            stands_for[at] = None
        elif kind == "op" and len(reached) == 1 and vertices[reached[0]][:2] == ("op", path):
            stands_for[at] = reached[0]
            labels[reached[0]].append(label)
    kept = [at for at in range(len(vertices)) if at not in stands_for]
    position = {at: index for index, at in enumerate(kept)}
    joined = [
        (position[source], position[end], shape, key)
        for source, target, shape, key in edges
        if source in position and (end := stands_for.get(target, target)) is not None
    ]
    named = [(*vertices[at][:2], ", ".join(dict.fromkeys(reversed(labels[at])))) for at in kept]
    return named, joined


def _first_turns(vertices: list[RawVertex]) -> list[int]:
    """For each vertex, the one that does the same in the first turn of its loops."""
    first = list(range(len(vertices)))
    left = list(first)
    while repeats := _repeats([vertices[at] for at in left]):  # inner loops first
        for later, earlier in repeats.items():
            first[left[later]] = left[earlier]
        left = [at for at in left if first[at] == at]
    # Where the turns differ, calls are alike if they follow the same layer.
    alike, last_layer = defaultdict(list), ""
    for at in left:
        alike[vertices[at], last_layer].append(at)
        last_layer = vertices[at][1] if vertices[at][0] == "layer" else last_layer
    for same in alike.values():
        for at in same if len(same) > _MOST_ALIKE else ():
            first[at] = same[0]
    for at in range(len(first)):
        while first[at] != first[first[at]]:
            first[at] = first[first[at]]
    return first


def _repeats(calls: list[RawVertex]) -> dict[int, int]:
    """Finds runs in which a sequence with a layer repeats. Maps later turns to the first."""
    following, last = {}, dict[RawVertex, int]()
    for at, call in enumerate(calls):
        if call in last:
            following[last[call]] = at
        last[call] = at
    found: dict[int, int] = {}
    for start in range(len(calls)):
        second = start
        for _ in range(0 if start in found or calls[start][0] != "layer" else _PERIODS_TRIED):
            if not (second := following.get(second, 0)):
                break
            period, begin, end = second - start, start, second
            while begin and begin not in found and calls[begin - 1] == calls[begin + period - 1]:
                begin -= 1
            if begin in found:  # an outer loop, which waits until all its inner ones are folded
                break
            while end < len(calls) and calls[end] == calls[end - period]:
                end += 1
            if end - begin >= _FEWEST_TURNS * period:
                found.update(
                    {at: begin + (at - begin) % period for at in range(begin + period, end)}
                )
                turn = range(begin, begin + period)
                found.update(_odd_turn(calls, turn, range(begin - 1, -1, -1)[:period]))
                found.update(_odd_turn(calls, turn, range(end, len(calls))[:period]))
                break
    return found


def _odd_turn(calls: list[RawVertex], turn: range, beside: range) -> dict[int, int]:
    """The first and the last turn may lack operators, as on a state that is zero or not used."""
    counts = Counter(calls[at] for at in turn)
    places = {calls[at]: at for at in turn if counts[calls[at]] == 1}
    found = {}
    for at in beside:
        if calls[at] in places:
            found[at] = places.pop(calls[at])
        elif calls[at][0] == "layer":
            break
    return found
