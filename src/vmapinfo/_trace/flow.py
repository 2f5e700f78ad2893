"""Follows tensors from layer to layer, by marking each with where it last came from."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.tensors import physical, view_base
from vmapinfo._summary.flow import RawEdge, RawVertex, VertexKind
from vmapinfo._summary.layer import Shape
from vmapinfo._summary.report import Flow, recorded_flow
from vmapinfo._trace.macs import formula_for
from vmapinfo._trace.placeholder import Placeholder
from vmapinfo._trace.values import Named, shape_of

_MARK = "_vmapinfo_sender"


class Sender(NamedTuple):
    """The vertex that a tensor last came from, and the key that it travels under."""

    vertex: int
    key: str = ""


Arrivals = list[tuple[Sender, Shape]]


def sender_of(tensor: Tensor) -> Sender | None:
    return physical(tensor).__dict__.get(_MARK)


def unmark(tensor: Tensor) -> None:
    tensor.__dict__.pop(_MARK, None)


def arrivals(tensors: Named) -> Arrivals:
    return [(sender, shape_of(t)) for _, t in tensors if (sender := sender_of(t))]


class FlowRecorder:
    """Builds the ``Flow`` of one run from its inputs, layers, operators and outputs."""

    def __init__(self) -> None:
        self._vertices: list[RawVertex] = []
        self._layers: dict[str, int] = {}
        self._edges: dict[RawEdge, None] = {}
        self._marked: list[weakref.ref[Tensor]] = []

    def _vertex(self, kind: VertexKind, path: str, label: str) -> int:
        self._vertices.append((kind, path, label))
        return len(self._vertices) - 1

    def _connect(self, sources: Arrivals, target: int) -> None:
        for (source, key), shape in sources:
            self._edges[source, target, shape, key] = None

    def mark(self, tensor: Tensor, sender: Sender) -> None:
        tensor = physical(tensor)
        tensor.__dict__[_MARK] = sender
        if type(tensor) is not Placeholder:
            self._marked.append(weakref.ref(tensor))

    def inputs(self, tensors: Named) -> None:
        for position, (name, tensor) in enumerate(tensors):
            vertex = self._vertex("input", "", name or _numbered("input", position, tensors))
            self.mark(tensor, Sender(vertex, name))

    def outputs(self, tensors: Named) -> None:
        for position, (name, tensor) in enumerate(tensors):
            sources = arrivals([(name, tensor)])
            # A TensorDict carries its inputs through; those are not results.
            if sources and self._vertices[sources[0][0].vertex] != ("input", "", name):
                label = name or _numbered("output", position, tensors)
                self._connect(sources, self._vertex("output", "", label))

    def layer(self, path: str, sources: Arrivals, results: list[Tensor]) -> None:
        if path not in self._layers:
            self._layers[path] = self._vertex("layer", path, "")
        self._connect(sources, vertex := self._layers[path])
        for tensor in results:
            self.mark(tensor, Sender(vertex))

    def name(self, tensors: Named) -> None:
        for key, tensor in tensors:
            if key and (sender := sender_of(tensor)):
                self.mark(tensor, Sender(sender.vertex, key))

    def operator(
        self,
        path: str,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        out: Any,
    ) -> None:
        """An operator between layers. It gets a vertex if it joins paths or does real work."""
        results = tensors_in([out])
        if operator.writes:  # writing to a view changes the whole tensor
            written = operator.written(args, kwargs)
            bases = [b for t in written if (b := view_base(t)) is not None]
            tensors, results = tensors + bases, results + written + bases
        senders = [(sender, t) for t in tensors if (sender := t.__dict__.get(_MARK))]
        if not senders:
            return
        sender = senders[0][0]
        if formula_for(operator) or any(other.vertex != sender.vertex for other, _ in senders):
            sender = Sender(self._vertex("op", path, operator.name.strip("_")))
            self._connect([(source, shape_of(t)) for source, t in senders], sender.vertex)
        elif any(other.key != sender.key for other, _ in senders):
            sender = Sender(sender.vertex)
        for tensor in results:
            self.mark(tensor, sender)

    def finish(self) -> Flow:
        for reference in self._marked:  # a layer may have returned one of the user's own tensors
            if (tensor := reference()) is not None:
                unmark(tensor)
        return recorded_flow(self._vertices, list(self._edges))


def _numbered(word: str, position: int, tensors: Named) -> str:
    return f"{word} {position}" if len(tensors) > 1 else word
