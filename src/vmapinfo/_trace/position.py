"""Where a run is: in which stage, and in which layer in each of its threads."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from vmapinfo._compat.dispatch import next_node_number, running_node_number
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.layer import Shape
from vmapinfo._trace.records import Record, Stage


@dataclass(slots=True, eq=False, repr=False)
class Call:
    """One call of a layer. ``module`` is the copy that ran, until the recorder lets go of it."""

    node: Node
    module: nn.Module
    record: Record
    input_shapes: tuple[Shape, ...]
    in_forward: bool  # past its pre-hooks
    output_shapes: tuple[Shape, ...] = ()
    turns: dict[int, int] = field(default_factory=dict)  # calls of each module with several places
    inner: list[Call] = field(default_factory=list)
    wrote: bool = False
    wiring: Any = None  # its recorder, during the first call of a layer that has wiring


class Position:
    """Tells the layer that an operator belongs to."""

    def __init__(self, is_training: bool) -> None:
        self.is_training = is_training
        self.stage = Stage.FORWARD
        self.is_initializing = False  # while a lazy layer makes its weights
        self.function = ""  # of torch, in the user's word, while a forward that is wired calls it
        self.backward_path = ""  # the layer that the backward pass has reached
        self._main: list[Call] = []
        self._running = {threading.get_ident(): self._main}  # in each thread of the run
        # In a backward pass no layer is running. The number of a node tells which one made it.
        self._first_nodes: list[int] = [0]
        self._node_owners: list[str] = [""]

    def close(self) -> None:
        self._running.clear()

    def has_this_thread(self) -> bool:
        return threading.get_ident() in self._running

    @contextmanager
    def adding_this_thread(self, callers: list[Call]) -> Iterator[None]:
        self._running[thread := threading.get_ident()] = list(callers)
        try:
            yield
        finally:
            self._running.pop(thread, None)

    def running(self) -> list[Call]:
        """This thread's calls that have not returned, outermost first."""
        if len(self._running) == 1:
            return self._main
        return self._running.get(threading.get_ident(), self._main)

    def path(self) -> str:
        """The layer that the present operator belongs to."""
        if running := self.running():
            return running[-1].node.path
        if self.stage is not Stage.BACKWARD:
            return ""
        self.backward_path = self.owner_of(running_node_number())
        return self.backward_path

    def enter_forward(self, module: nn.Module) -> Call | None:
        """The recorded call that this forward belongs to, unless it is a call itself."""
        running = self._running.get(threading.get_ident())
        if running and running[-1].module is module and not running[-1].in_forward:
            running[-1].in_forward, self.is_initializing = True, False
            return running[-1]
        return None

    def mark_nodes(self, running: list[Call]) -> None:
        """The autograd nodes that are made from now on belong to the last of these calls."""
        if self.is_training and running is self._main:  # each thread numbers its own nodes
            self._first_nodes.append(next_node_number())
            self._node_owners.append(running[-1].node.path if running else "")

    def owner_of(self, node_number: int | None) -> str:
        if node_number is None or node_number >= next_node_number():  # a gradient's accumulator
            return ""
        return self._node_owners[bisect.bisect_right(self._first_nodes, node_number) - 1]
