"""Shape rules for fused recurrent layers, which each device has its own of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.operators import Operator
from vmapinfo._trace.placeholder import Given, Spec, contiguous, packed
from vmapinfo._trace.skip.shapes import require


def _like(tensor: Tensor, *shape: int) -> Spec:
    return contiguous(shape or tensor.shape, tensor.dtype, tensor.device)


# oneDNN's LSTM, whose meta kernel leaves out what is kept for the backward.

_PAGE = 4096
_PROBE = (3, 50, 40, 24)  # steps, rows, inputs and width


def _lstm_outputs(source: Tensor, weight: Tensor, *rest: Any) -> tuple[Spec, Spec, Spec]:
    _state_weight, _bias, _state_bias, hidden, cell = rest[:5]
    require(source.dim() == 3 and source.shape[2] == weight.shape[1])
    return _like(source, *source.shape[:2], hidden.shape[-1]), _like(hidden), _like(cell)


def _lstm(source: Tensor, *rest: Any) -> tuple[Spec | None, ...]:
    out, hidden, cell = _lstm_outputs(source, *rest)
    if not torch.is_grad_enabled():
        return out, hidden, cell, None
    require((spare := _spare_arrays(source.dtype)) is not None)
    nbytes = _kept_bytes((*source.shape, out.shape[-1]), source.dtype, spare or 0)
    return out, hidden, cell, contiguous([nbytes], torch.uint8, source.device)


def _kept_bytes(sizes: tuple[int, ...], dtype: torch.dtype, spare: int) -> int:
    """One block of arrays with padded rows: the gates, the states, and room for their gradients."""
    (steps, rows, inputs, width), size = sizes, dtype.itemsize

    def padded(columns: int, size: int) -> int:
        aligned = -(-columns * size // 64) * 64
        return aligned + (64 if aligned % (256 * size) == 0 else 0)

    states, widest = 2 * (steps + 1) * rows, max(inputs, width)
    arrays = (
        steps * rows * padded(4 * width, size),
        steps * rows * padded(width, size),
        states * width * size,
        states * width * 4,
        *[states * padded(widest, size)] * (1 + spare),
        *[states * padded(widest, 4)] * 2,
    )
    return sum(-(-nbytes // _PAGE) * _PAGE for nbytes in arrays)


@functools.cache
def _spare_arrays(dtype: torch.dtype) -> int | None:
    """Releases of oneDNN differ in this number. None if no number explains a small real run."""
    steps, rows, inputs, width = _PROBE
    zeros = functools.partial(torch.zeros, dtype=dtype, device="cpu")
    weights = zeros(4 * width, inputs), zeros(4 * width, width), zeros(4 * width), zeros(4 * width)
    states = zeros(rows, width), zeros(rows, width)
    options: Any = False, [], 2, width, 1, True, False, False, True
    source = zeros(steps, rows, inputs)
    *_, kept = torch.ops.aten.mkldnn_rnn_layer(source, *weights, *states, *options)
    return next((n for n in range(3) if _kept_bytes(_PROBE, dtype, n) == kept.nbytes), None)


def _lstm_backward(*arguments: Any) -> tuple[Spec, ...]:
    """The gradients of the input, two weights, two biases and two states."""
    require(arguments[3].dim() == 1)  # without biases, releases of torch return other shapes
    return tuple(contiguous(t.shape, torch.float32, t.device) for t in arguments[:7])


# The cells of any accelerator, which get both products and keep a workspace for the backward.


def _check_cell(
    gates: int, of_input: Tensor, of_state: Tensor, state: Tensor, *biases: Any
) -> None:
    require(state.dim() == 2 and of_input.shape == (len(state), gates * state.shape[1]))
    require(of_state.shape == of_input.shape)
    require(all(bias is None or bias.shape == of_input.shape[1:] for bias in biases))


def _gru_cell(of_input: Tensor, of_state: Tensor, state: Tensor, *biases: Any) -> tuple[Spec, ...]:
    _check_cell(3, of_input, of_state, state, *biases)
    return _like(state), _like(state, len(state), 5 * state.shape[1])


def _gru_cell_backward(grad: Tensor, _workspace: Tensor, has_bias: bool) -> tuple[Spec | None, ...]:
    rows, width = grad.shape
    gates, bias = _like(grad, rows, 3 * width), _like(grad, 3 * width) if has_bias else None
    return gates, gates, _like(grad), bias, bias


def _lstm_cell(of_input: Tensor, of_state: Tensor, cell: Tensor, *biases: Any) -> tuple[Spec, ...]:
    _check_cell(4, of_input, of_state, cell, *biases)
    return _like(cell), _like(cell), _like(of_input)


def _lstm_cell_backward(*arguments: Any) -> tuple[Spec | None, ...]:
    of_state, of_cell, cell, _, gates, has_bias = arguments
    if of_state is None and of_cell is None:
        return None, None, None
    return _like(gates), _like(cell), _like(gates, gates.shape[1]) if has_bias else None


# cuDNN. Only it can tell how large a reserve it keeps for the backward, so that is left empty.
# It refuses a backward with that, which ends in a real run.

_GATES = (1, 1, 4, 3)  # by mode: RNNs with ReLU and with tanh, LSTM, GRU


def _time_first(source: Tensor, width: int, batch_first: bool) -> Spec:
    """Whatever its shape, a sequence lies in memory step by step."""
    shape = (*source.shape[:-1], width)
    if batch_first and source.dim() == 3:
        return packed(shape, (2, 0, 1), source.dtype, source.device)
    return _like(source, *shape)


def _cudnn(source: Tensor, weights: Sequence[Tensor], *rest: Any) -> tuple[Spec | Given, ...]:
    _stride, flat, state, cell, mode, width, projected, layers, batch_first = rest[:9]
    _dropout, _train, bidirectional, batch_sizes, _dropout_state = rest[9:]
    directions, shown = 1 + bidirectional, projected or width
    require(source.dim() == (2 if batch_sizes else 3))
    require(weights[0].numel() == _GATES[mode] * width * source.shape[-1])  # autocast flattens it
    rows = batch_sizes[0] if batch_sizes else source.shape[0 if batch_first else 1]
    for given, size in ((state, shown), (cell, width)):
        require(given is None or given.shape == (layers * directions, rows, size))
        require(given is None or given.is_contiguous())
    return (
        _time_first(source, directions * shown, batch_first),
        _like(state),
        _like(state, 0) if cell is None else _like(cell),
        contiguous([0], torch.uint8, source.device),
        _like(source, sum(prod(w.shape) for w in weights))
        if flat is None
        else Given(1 + len(weights)),
    )


def _cudnn_backward(source: Tensor, weights: Sequence[Tensor], *rest: Any) -> tuple[Any, ...]:
    _stride, _flat, state, cell = rest[:4]
    batch_first, _dropout, train, *_, wanted = rest[-8:]
    require(train)
    return (
        _time_first(source, source.shape[-1], batch_first),
        _like(state),
        None if cell is None else _like(cell),
        [_like(weight) for weight in weights] if wanted[3] else [],
    )


RECURRENT_RULES: dict[str, Callable[..., Any]] = {
    "mkldnn_rnn_layer": _lstm,
    "mkldnn_rnn_layer_backward": _lstm_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_cudnn_rnn": _cudnn,
    "_cudnn_rnn_backward": _cudnn_backward,
}


def lacks_reserve(operator: Operator, args: Sequence[Any]) -> bool:
    """Whether a call returns a reserve that its rule leaves out. A plan's rule estimates it."""
    return operator.name == "_cudnn_rnn" and bool(args[-4]) and not operator.rule
