"""Shape rules for oneDNN's LSTM, whose meta kernel leaves out what is kept for the backward."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vmapinfo.trace.skip.rules import require
from vmapinfo.trace.skip.specs import Spec, contiguous

_PAGE = 4096
_PROBE = (3, 50, 40, 24)  # steps, rows, inputs and width


def _layer(source: Tensor, *rest: Any) -> tuple[Spec | None, ...]:
    weight, hidden, cell = rest[0], rest[4], rest[5]
    require(source.dim() == 3 and source.shape[2] == weight.shape[1])
    kept = None
    if torch.is_grad_enabled():
        sizes, spare = (*source.shape, hidden.shape[-1]), _spare_arrays(source.dtype)
        require(spare is not None)
        kept = contiguous(
            [_kept_bytes(sizes, source.dtype, spare or 0)], torch.uint8, source.device
        )
    return (
        contiguous((*source.shape[:2], hidden.shape[-1]), source.dtype, source.device),
        contiguous(hidden.shape, hidden.dtype, source.device),
        contiguous(cell.shape, cell.dtype, source.device),
        kept,
    )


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
    kept = torch.ops.aten.mkldnn_rnn_layer(zeros(steps, rows, inputs), *weights, *states, *options)[
        3
    ]
    return next((n for n in range(3) if _kept_bytes(_PROBE, dtype, n) == kept.nbytes), None)


def _layer_backward(*arguments: Any) -> tuple[Spec, ...]:
    """The gradients of the input, two weights, two biases and two states."""
    require(arguments[3].dim() == 1)  # without biases, releases of torch return other shapes
    return tuple(contiguous(t.shape, torch.float32, t.device) for t in arguments[:7])


LSTM_RULES: dict[str, Callable[..., Any]] = {
    "mkldnn_rnn_layer": _layer,
    "mkldnn_rnn_layer_backward": _layer_backward,
}
