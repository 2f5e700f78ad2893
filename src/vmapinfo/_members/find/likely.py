"""Runs a model on an input that it is likely to take, for calls that are given none."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import product

from torch import nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.modules import has_forward
from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._resolve.tree import Node
from vmapinfo._trace import Trace, trace
from vmapinfo._trace.inputs import Inputs

_MOST_WIDTHS = 8


def run_on_likely_input(model: nn.Module, root: Node, members: Iterable[int] = ()) -> Trace | None:
    """A run on what the model's first matrices would take, if the model takes that.

    ``members`` are the sizes of the teams that are known, whose members may have a row each.
    """
    matrices = [slot for slot in root.all_slots() if len(slot.shape or ()) > 1]
    if not matrices or not has_forward(model):
        return None
    shapes = [(*slot.stored, *(slot.shape or ())) for slot in matrices]
    stacked = next((shape for shape in shapes if len(shape) > 2), shapes[0])
    taken = (shape[1] for slot in matrices if slot.node.is_stock and (shape := slot.shape))
    widths = list(dict.fromkeys([*reversed((*stacked, *shapes[0])), *taken]))[:_MOST_WIDTHS]
    count = next(iter(members), stacked[0])
    rows = count + 1  # so that the batch cannot pass for the members
    batches = (rows,), (count, rows), (rows, count)  # more dimensions may fit by accident
    with sandbox():
        for batch, width in product(batches, widths):
            try:
                run = trace(model, Inputs(sizes=((*batch, width),), dtypes=(None,)))
            except InvalidInputError:  # it reads several keys
                break
            if not run.failure:
                return run
    return None
