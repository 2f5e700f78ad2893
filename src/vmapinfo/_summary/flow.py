"""Simplifies the data flow that a run has recorded, to what a picture shows."""

from __future__ import annotations

from collections import defaultdict
from typing import Literal

from vmapinfo._summary.layer import Shape

VertexKind = Literal["layer", "input", "output", "op"]
# The fields of a Vertex and of an Edge.
RawVertex = tuple[VertexKind, str, str]
RawEdge = tuple[int, int, Shape, str]


def fold_operators(
    vertices: list[RawVertex], edges: list[RawEdge]
) -> tuple[list[RawVertex], list[RawEdge]]:
    """Folds each chain of operators into its last one, and drops those that lead nowhere."""
    targets = defaultdict(set)
    for source, target, _, _ in edges:
        targets[source].add(target)
    stands_for: dict[int, int | None] = {}
    labels = [[label] for _, _, label in vertices]
    for at, (kind, path, label) in reversed(list(enumerate(vertices))):
        reached = [end for end in {stands_for.get(t, t) for t in targets[at]} if end is not None]
        if (kind == "op" and not reached) or (kind == "input" and not targets[at]):
            stands_for[at] = None
        elif kind == "op" and len(reached) == 1 and vertices[reached[0]][:2] == ("op", path):
            stands_for[at] = reached[0]
            labels[reached[0]].append(label)
    kept = [at for at in range(len(vertices)) if at not in stands_for]
    position = {at: index for index, at in enumerate(kept)}
    joined = dict.fromkeys(
        (position[source], position[end], shape, key)
        for source, target, shape, key in edges
        if source in position and (end := stands_for.get(target, target)) is not None
    )
    named = [(*vertices[at][:2], ", ".join(dict.fromkeys(reversed(labels[at])))) for at in kept]
    return named, list(joined)
