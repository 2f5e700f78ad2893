"""Recurrent layers as CUDA runs them, and the one model of the memory that cuDNN takes for them.

cuDNN publishes no sizes. These are fitted to cuDNN 9.19 on an H100, and the workspace errs high.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vmapinfo._compat.containers import map_tensors
from vmapinfo._compat.dispatch import named_arguments
from vmapinfo._compat.operators import Operator
from vmapinfo._trace.placeholder import Given, Spec
from vmapinfo._trace.skip.recurrent import RECURRENT_RULES

aten: Any = torch.ops.aten

_MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in the order of cuDNN's numbers
_LSTM, _GRU = 2, 3
# By mode, how many times its output each layer takes.
_RESERVE = (1, 1, 5, 6)
_WORKSPACE = (16, 16, 6, 5)
_WORKSPACE_STEPS = 60  # outputs of one step, which it takes however short the sequence is

States = Sequence[Tensor]  # the hidden state, and an LSTM's cell


def recurrent_kernels() -> Iterator[tuple[str, Callable[..., Any]]]:
    """CUDA's choice for each layer and cell, by the operator's name."""
    for mode, name in enumerate(_MODES):
        yield f"{name}.input", partial(_padded, mode)
        yield f"{name}.data", partial(_packed, mode)
    yield "lstm_cell", _lstm_cell
    yield "gru_cell", _gru_cell


def _padded(mode: int, source: Tensor, states: Any, *rest: Any) -> Any:
    return _layers(mode, source, [], states, *rest)


def _packed(mode: int, source: Tensor, batch_sizes: Tensor, states: Any, *rest: Any) -> Any:
    return _layers(mode, source, batch_sizes.tolist(), states, *rest, False)


def _layers(mode: int, source: Tensor, sizes: list[int], states: Any, *rest: Any) -> Any:
    weights, _has_biases, layers, dropout, train, bidirectional, batch_first = rest
    states = [state.contiguous() for state in (states if mode == _LSTM else [states])]
    dropout, stride = dropout if train else 0.0, len(weights) // (layers * (1 + bidirectional))
    if not torch.backends.cudnn.enabled:
        layout = sizes, batch_first, bidirectional, dropout
        return _step_by_step(partial(_fused_step, mode), source, states, weights, stride, *layout)
    if torch.is_autocast_enabled("cpu"):  # each call makes its own copy of the weights
        dtype = torch.get_autocast_dtype("cpu")
        source, states, weights = map_tensors(lambda t: t.to(dtype), (source, states, weights))
    # Only a layer that trains has a backward pass, so a step is planned as if it did.
    takes_gradients = any(tensor.requires_grad for tensor in (source, *states, *weights))
    train = train or (torch.is_grad_enabled() and takes_gradients)
    width, shown = states[-1].shape[-1], states[0].shape[-1]
    flat = weights[0].detach()  # on a GPU, the weights are views of one buffer
    results = aten._cudnn_rnn(
        *(source, weights, stride, flat, states[0], states[1] if mode == _LSTM else None),
        *(mode, width, shown if shown != width else 0, layers, batch_first),
        *(dropout, train, bidirectional, sizes, None),
    )
    return results[: 1 + len(states)]


def _lstm_cell(source: Tensor, states: States, of_input: Tensor, of_state: Tensor, *b: Any) -> Any:
    products = F.linear(source, of_input), F.linear(states[0], of_state)
    return aten._thnn_fused_lstm_cell(*products, states[1], *b)[:2]


def _gru_cell(source: Tensor, state: Tensor, of_input: Tensor, of_state: Tensor, *b: Any) -> Any:
    products = F.linear(source, of_input), F.linear(state, of_state)
    return aten._thnn_fused_gru_cell(*products, state, *b)[0]


def _fused_step(mode: int, source: Tensor, states: States, weights: Sequence[Tensor]) -> States:
    if mode == _LSTM:
        return list(_lstm_cell(source, states, *weights))
    cell = _gru_cell if mode == _GRU else getattr(aten, f"{_MODES[mode]}_cell")
    return [cell(source, states[0], *weights)]


def _step_by_step(
    step: Callable[[Tensor, States, Sequence[Tensor]], States],
    source: Tensor,
    states: States,
    weights: Sequence[Tensor],
    stride: int,
    sizes: list[int],
    batch_first: bool,
    bidirectional: bool,
    dropout: float = 0.0,
) -> tuple[Tensor, ...]:
    """The output and the last states. Each layer and direction has ``stride`` of the weights."""
    directions, last = 1 + bidirectional, []
    source = source.transpose(0, 1) if batch_first else source
    for first in range(0, len(states[0]), directions):
        source = F.dropout(source, dropout) if first and dropout else source
        steps, sides = source.split(sizes) if sizes else source.unbind(), []
        for at in range(first, first + directions):
            own, now = weights[at * stride : (at + 1) * stride], [state[at] for state in states]
            order, outputs = -1 if at > first else 1, []
            for rows in steps[::order]:
                new = list(step(rows, [s[: len(rows)] for s in now], own[: stride - stride % 2]))
                if stride % 2:  # an LSTM's projection
                    new[0] = F.linear(new[0], own[-1])
                outputs.append(new[0])
                now = [  # the rows of shorter sequences wait
                    part if len(part) == len(old) else torch.cat([part, old[len(part) :]])
                    for part, old in zip(new, now, strict=True)
                ]
            sides.append((torch.cat if sizes else torch.stack)(outputs[::order]))
            last.append(now)
        source = torch.cat(sides, -1) if bidirectional else sides[0]
    ends = (torch.stack(parts) for parts in zip(*last, strict=True))
    return source.transpose(0, 1) if batch_first else source, *ends


# cuDNN's memory


def cudnn_results(*args: Any) -> tuple[Any, ...]:
    """With the reserve: what each layer keeps, and the outputs between the layers."""
    out, state, cell, reserve, flat = RECURRENT_RULES["_cudnn_rnn"](*args)
    mode, width, projected, layers, _, _, is_training = args[6:13]
    one_output = prod(out.shape) // (projected or width) * width * out.dtype.itemsize
    nbytes = one_output * (_RESERVE[mode] * layers + layers - 1) if is_training else 0
    return out, state, cell, reserve._replace(shape=(nbytes,)), flat


def cudnn_workspace(operator: Operator, args: Sequence[Any]) -> list[int]:
    """The copies that torch makes for one call, forward or backward, and then its workspace."""
    named = named_arguments(operator.overload, args, {})
    source, state, batch_first = named["input"], named["hx"], named["batch_first"]
    steps = len(named["batch_sizes"]) or source.shape[int(batch_first)]
    one_step = state.shape[0] * state.shape[1] * named["hidden_size"] * source.itemsize
    nbytes = one_step * (_WORKSPACE[named["mode"]] * steps + _WORKSPACE_STEPS)
    sequences = [source, named.get("grad_output")]
    copies = [
        s.nbytes for s in sequences if s is not None and not _lies_step_by_step(s, batch_first)
    ]
    return [*copies, nbytes + sum(weight.nbytes for weight in named["weight"])]


def _lies_step_by_step(sequence: Tensor, batch_first: bool) -> bool:
    meta = torch.empty_strided(sequence.shape, sequence.stride(), device="meta")
    return (meta.transpose(0, 1) if batch_first and meta.dim() == 3 else meta).is_contiguous()


# What the CPU computes in place of these kernels. Gradients steer nothing, and are zeros.


def compute_recurrent(op: Any, *args: Any) -> Any:
    """The results that the operator's rule describes. A forward's have their values."""
    name = op.overloadpacket.__name__
    rule = cudnn_results if name == "_cudnn_rnn" else RECURRENT_RULES[name]
    results = _zeros(rule(*args), flat=args[3] if name == "_cudnn_rnn" else None)
    if name in _VALUES and not args[0].is_meta:
        for result, value in zip(results, _VALUES[name](*args), strict=False):
            result.copy_(value)
    return results


def _zeros(result: Any, flat: Tensor | None) -> Any:
    if type(result) is Spec:
        made = torch.empty_strided(*result[:2], dtype=result.dtype, device=result.device)
        return made.zero_()
    if type(result) is Given:
        return flat
    return None if result is None else type(result)(_zeros(part, flat) for part in result)


def _lstm_values(of_input: Tensor, of_state: Tensor, cell: Tensor, *biases: Any) -> States:
    gates = sum((bias for bias in biases if bias is not None), of_input + of_state)
    admit, keep, proposal, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * proposal.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def _gru_values(
    of_input: Tensor, of_state: Tensor, state: Tensor, bias: Any = None, state_bias: Any = None
) -> States:
    if bias is not None:
        of_input, of_state = of_input + bias, of_state + state_bias
    reset, keep, _ = (of_input + of_state).sigmoid().chunk(3, 1)
    proposal = (of_input.chunk(3, 1)[2] + reset * of_state.chunk(3, 1)[2]).tanh()
    return [proposal.lerp(state, keep)]


def _cudnn_values(source: Tensor, weights: Sequence[Tensor], stride: int, *rest: Any) -> States:
    """Without dropout."""
    _flat, state, cell, mode, *_, batch_first, _, _, bidirectional, sizes, _ = rest

    def step(rows: Tensor, states: States, own: Sequence[Tensor]) -> States:
        products = rows @ own[0].T, states[0] @ own[1].T
        if mode in (_LSTM, _GRU):
            return (_lstm_values if mode == _LSTM else _gru_values)(*products, states[-1], *own[2:])
        return [(torch.tanh if mode else torch.relu)(sum(own[2:], products[0] + products[1]))]

    states = [state] if cell is None else [state, cell]
    return _step_by_step(step, source, states, weights, stride, sizes, batch_first, bidirectional)


_VALUES: dict[str, Callable[..., States]] = {
    "_cudnn_rnn": _cudnn_values,
    "_thnn_fused_lstm_cell": _lstm_values,
    "_thnn_fused_gru_cell": _gru_values,
}
