"""Finds which dimension of each input is the batch, from what sequence layers get in a run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice, product
from math import prod
from typing import NamedTuple

from torch import nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.modules import RECURRENT_LAYERS
from vmapinfo._resolve import resolve
from vmapinfo._summary.layer import Shape
from vmapinfo._trace import Trace
from vmapinfo._trace.inputs import BatchDims, Inputs
from vmapinfo._trace.position import Call

_MAX_CHOICES = 4096  # of one size, to put in order
_MAX_TRIALS = 32  # of one size, to run


class _Sequences(NamedTuple):
    """What one call of a layer got."""

    path: str
    steps: int
    rows: int


def find_batch_dims(
    model: nn.Module, example: Inputs, run: Callable[[Inputs], Trace]
) -> BatchDims | None:
    """The outermost dimensions whose growth gives sequence layers more rows, and no more steps.

    None if the model fails on the example itself.
    """
    layers = (node.module for node in resolve(model).nodes)
    if example.declares_its_batch or not any(map(_takes_sequences, layers)):
        return example.usual_batch_dims()

    def seen(inputs: Inputs) -> list[_Sequences] | None:
        result = run(inputs)
        return None if result.failure else list(_sequences_in(result.calls))

    if not (given := seen(example)):
        return None if given is None else example.usual_batch_dims()
    shapes, untouched = example.batch_shapes(), []
    for size, dims in _choices(shapes):
        # Both runs repeat one row, so that packed sequences have the same lengths in them.
        more = seen(example.at_batch(2 * size, dims))
        if more is None or (fewer := seen(example.at_batch(size, dims))) is None:
            continue
        if [call[:2] for call in more] == [call[:2] for call in fewer]:
            if more != fewer:
                return dims
            untouched.append(dims)
    if (first := (0,) * len(shapes)) in untouched:  # these layers do not work on the batch
        return first
    path, steps, rows = given[0]
    raise InvalidInputError(
        f"cannot tell the batch dimension of the inputs ({', '.join(str(list(s)) for s in shapes)}"
        f"): {path or 'the model'} gets {rows:,} sequence(s) of {steps:,} step(s), and no "
        "dimension gives it more sequences of that length. Give an example that has a batch "
        "dimension, or wrap the model in a module whose inputs all have the batch first"
    )


def _choices(shapes: list[Shape]) -> Iterator[tuple[int, BatchDims]]:
    """For each size, the ways to choose a dimension of it in each input, or to leave that input."""
    for size in dict.fromkeys(size for shape in shapes for size in shape if size):
        options = [[*(d for d, n in enumerate(shape) if n == size), None] for shape in shapes]
        # Most inputs have their batch in the same place.
        alike = [tuple(d if d in own else own[0] for own in options) for d in (0, 1)]
        ways = dict.fromkeys([*alike, *islice(product(*options), _MAX_CHOICES)])
        for dims in sorted(ways, key=lambda dims: dims.count(None))[:_MAX_TRIALS]:
            if dims.count(None) < len(dims):
                yield size, dims


def _takes_sequences(layer: nn.Module | None) -> bool:
    if isinstance(layer, (*RECURRENT_LAYERS, nn.MultiheadAttention)):
        return True
    return layer is not None and vars(layer).get("batch_first") is False


def _sequences_in(calls: list[Call]) -> Iterator[_Sequences]:
    """The innermost layers count, since an outer one may reorder its inputs for them."""
    for call in calls:
        if inner := list(_sequences_in(call.inner)):
            yield from inner
        elif _takes_sequences(call.node.module) and call.input_shapes and call.output_shapes:
            yield _Sequences(call.node.path, *_steps_and_rows(call))


def _steps_and_rows(call: Call) -> tuple[int, int]:
    layer, shape, outputs = call.node.module, call.input_shapes[0], call.output_shapes
    if isinstance(layer, nn.RNNCellBase):
        return 1, prod(outputs[0][:-1])
    if isinstance(layer, nn.RNNBase) and len(outputs[0]) == 2:  # packed, or without a batch
        rows = outputs[-1][1] if len(outputs[-1]) == 3 else 1
        return outputs[0][0] // rows, rows
    if isinstance(layer, (nn.RNNBase, nn.MultiheadAttention)):
        shape = outputs[0][:-1]  # its arguments may come by keyword, in any order
    first, second = (*shape, 1, 1)[:2]
    is_batch_first = len(shape) > 1 and vars(layer).get("batch_first")
    return (second, first) if is_batch_first else (first, second)
