"""The one result of a trace."""

from __future__ import annotations

from collections import defaultdict
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.words import bytes_text
from vmapinfo._resolve import resolve
from vmapinfo._resolve.tree import Node, Resolved, SettledGuesses
from vmapinfo._summary.layer import Note, Shape
from vmapinfo._summary.report import Flow, Memory, OptimizerState
from vmapinfo._trace.errors import Failure
from vmapinfo._trace.placeholder import Spec
from vmapinfo._trace.position import Call
from vmapinfo._trace.records import Record
from vmapinfo._trace.skip.replay import device_memory
from vmapinfo._trace.usage import Usage


class Retry(Enum):
    """Why a run is not the last word."""

    WRONG_TEMPLATE = auto()  # the tree took a working layer for a template, or the reverse
    NEEDS_GRAD = auto()  # the forward differentiates something itself
    NEEDS_A_GPU = auto()  # a plan failed after telling the forward that it is on one
    NEEDS_VALUES = auto()  # it failed after skipping, and a real run may end otherwise
    NEEDS_AXES = auto()  # it joined what may be members, whose axes were not being followed


class Trace(NamedTuple):
    """The figures and notes of one run, for a summary. It holds no tensor that the run made."""

    resolved: Resolved  # the tree that the paths refer to
    records: dict[str, Record]  # by the path of each layer that ran
    calls: list[Call]  # the outermost calls, each with those that it made
    flow: Flow
    idle: set[str]  # paths of the layers whose weights got no use
    notes: list[Note]
    failure: Failure | None
    specs: list[Spec]  # of the inputs that were made up
    batch_size: Shape | None
    device: torch.device  # of the weights, or else of the inputs
    memory: Memory | None  # None if the run failed
    is_training: bool  # whether the records have the figures of a backward pass
    optimizer: OptimizerState | None  # after its step
    usage: Usage | None  # for the team finder; None if the run failed
    settled: SettledGuesses  # on the layers that were guessed to be templates, or not to be
    grown: nn.Module | None  # the copy, if the run gave it weights, as it does a lazy layer
    unreached: frozenset[str]  # paths of the trainable weights that the backward pass missed
    takes_outside_gradients: bool  # of weights that are the user's own, and must not get them
    retry: Retry | None = None
    fallback_reason: str | None = None  # why something large was computed after all
    with_grad: bool = False  # whether autograd was on, as a forward may need

    def places_in_order(self, tree: Resolved) -> dict[int, list[Node]]:
        """By each module's id: the place of each of its calls, for a real run that repeats this.

        A module may have several places, as a template has.
        """
        places, nodes = defaultdict(list), {node.path: node for node in tree.nodes}
        pending = self.calls[::-1]
        while pending:
            pending += (call := pending.pop()).inner[::-1]
            if node := nodes.get(call.node.path):
                places[id(node.module)].append(node)
        return places

    def require_a_real_run(self, purpose: str) -> None:
        """Refuses a run without skipping that has no values, or that could not fit."""
        if any(slot.tensor.is_meta for slot in self.resolved.slots):
            raise InvalidInputError(
                f"{purpose} runs the model for real, so load its meta weights first"
            )
        memory = self.memory
        needed = memory.peak - memory.weights - memory.optimizer if memory else 0
        if needed > device_memory(self.device):
            raise InvalidInputError(
                f"{purpose} runs the model for real, which would take over {bytes_text(needed)} on "
                f"{self.device}. Use a smaller batch"
            )

    def final_tree(self) -> Resolved:
        """The tree with any weights that the run has made."""
        return self.resolved if self.grown is None else resolve(self.grown, self.settled)
