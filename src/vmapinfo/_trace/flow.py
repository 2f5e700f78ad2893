"""Follows tensors from call to call, in a table of where each last came from."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.tensors import physical, view_base
from vmapinfo._summary.flow import RawEdge, RawVertex, VertexKind
from vmapinfo._summary.layer import Shape
from vmapinfo._summary.report import Flow, recorded_flow
from vmapinfo._summary.wiring import QUIET
from vmapinfo._trace.values import Named, shape_of

# Operators that compute nothing, and are no views.
_COPIES = frozenset({"clone", "_to_copy", "copy_"})
_MOST_NUMBERED = 8


class Sender(NamedTuple):
    """The vertex that a tensor last came from, its shape there, and the key it travels under."""

    vertex: int
    shape: Shape
    key: str = ""


class Entry(NamedTuple):
    """How a call began."""

    first_vertex: int  # that it may make
    senders: dict[int, Sender]  # of its tensors, by their ids


class FlowRecorder:
    """Builds the ``Flow`` of one run from its inputs, layers, operators and outputs."""

    def __init__(self) -> None:
        self._vertices: list[RawVertex] = []
        self._edges: list[RawEdge] = []
        self._idle: set[int] = set()  # the calls that handed back their input
        # By id, which a later tensor may get. The reference tells, and keeps nothing alive.
        self._senders: dict[int, tuple[weakref.ref[Tensor], Sender]] = {}

    def _vertex(
        self, kind: VertexKind, path: str, label: str, sources: Iterable[Sender] = ()
    ) -> int:
        vertex = len(self._vertices)
        self._vertices.append((kind, path, label))
        for source, shape, key in sources:
            self._edges.append((source, vertex, shape, key))
        return vertex

    def _send(self, tensor: Tensor, sender: Sender) -> None:
        self._senders[id(tensor)] = weakref.ref(tensor), sender

    def _sender(self, tensor: Tensor) -> Sender | None:
        known = self._senders.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        return None if (base := view_base(tensor)) is None else self._sender(base)

    def _seen(self, tensor: Tensor) -> Sender | None:
        """The sender of a tensor that a layer takes or returns."""
        sender = self._sender(whole := physical(tensor))
        if sender and whole is not tensor and self._vertices[sender.vertex][0] == "op":
            # Operators see all members at once, and only a layer tells one member's shape.
            self._send(whole, sender := Sender(sender.vertex, shape_of(tensor), sender.key))
        return sender

    def inputs(self, tensors: Named) -> None:
        for position, (name, tensor) in enumerate(tensors):
            vertex = self._vertex("input", "", name or _numbered("input", position, tensors))
            self._send(physical(tensor), Sender(vertex, shape_of(tensor), name))

    def outputs(self, tensors: Named) -> None:
        for position, (name, tensor) in enumerate(tensors):
            sender = self._seen(tensor)
            # A TensorDict carries its inputs through; those are not results.
            if sender and self._vertices[sender.vertex] != ("input", "", name):
                self._vertex("output", "", name or _numbered("output", position, tensors), [sender])

    def enter(self, tensors: Named) -> Entry:
        senders = {id(t): sender for _, t in tensors if (sender := self._seen(t))}
        return Entry(len(self._vertices), senders)

    def layer(self, path: str, entry: Entry, results: list[Tensor], wrote: bool) -> None:
        """A call in which no other layer ran."""
        vertex = self._vertex("layer", path, "", entry.senders.values())
        for tensor in results:
            whole, before = physical(tensor), entry.senders.get(id(tensor))
            if before and not wrote and before == self._sender(whole):
                self._idle.add(vertex)
            self._send(whole, Sender(vertex, shape_of(tensor)))

    def leave(self, path: str, entry: Entry, results: list[Tensor]) -> None:
        """A call of other layers. What it has only cut from its input must not pass it by."""
        for tensor in results:
            sender, shape = self._seen(tensor), shape_of(tensor)
            if sender and sender.vertex < entry.first_vertex and sender.shape != shape:
                if id(tensor) not in entry.senders:
                    vertex = self._vertex("op", path, "view", [sender])
                    self._send(physical(tensor), Sender(vertex, shape))

    def name(self, tensors: Named) -> None:
        for key, tensor in tensors:
            if key and (sender := self._sender(whole := physical(tensor))):
                self._send(whole, Sender(sender.vertex, sender.shape, key))

    def operator(
        self,
        path: str,
        function: str,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        out: Any,
    ) -> None:
        """An operator between layers, which ``function`` has called if the wiring tells.

        It gets a vertex if it computes or joins paths.
        """
        results = [out] if isinstance(out, Tensor) else tensors_in([out])
        if operator.writes:  # writing to a view changes the whole tensor
            written = operator.written(args, kwargs)
            bases = [b for t in written if (b := view_base(t)) is not None]
            tensors, results = tensors + bases, results + written + bases
        senders = [sender for t in tensors if (sender := self._sender(t))]
        if not senders:
            return
        first, word = senders[0], function or operator.name.strip("_")
        only_moves = operator.is_view or operator.rearranges or operator.name in _COPIES
        is_quiet = word in QUIET or (only_moves and not function)
        if is_quiet and all(other.vertex == first.vertex for other in senders):
            for tensor in results:
                self._send(tensor, first)
            return
        vertex = self._vertex("op", path, word, senders)
        for tensor in results:
            self._send(tensor, Sender(vertex, shape_of(tensor)))

    def finish(self) -> Flow:
        self._senders.clear()
        return recorded_flow(self._vertices, self._edges, self._idle)


def _numbered(word: str, position: int, tensors: Named) -> str:
    return f"{word} {position}" if 1 < len(tensors) <= _MOST_NUMBERED else word
