"""``summarize``: resolve, trace if there are inputs, and freeze the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from vmapinfo.analysis.freeze import freeze
from vmapinfo.analysis.health import health_notes
from vmapinfo.analysis.optimizer import inspect_optimizer
from vmapinfo.analysis.stats import measure
from vmapinfo.errors import TraceError
from vmapinfo.integrations import require_model
from vmapinfo.isolate.sandbox import sandbox
from vmapinfo.resolve import resolve
from vmapinfo.resolve.loose import LooseStack
from vmapinfo.resolve.node import Resolved
from vmapinfo.summary import Summary
from vmapinfo.trace import Trace, trace
from vmapinfo.trace.inputs import Inputs, parse_inputs

InputSize = Sequence[int] | Sequence[Sequence[int]] | Mapping[Any, Sequence[int]]
Dtypes = torch.dtype | Sequence[torch.dtype | None] | Mapping[Any, torch.dtype]


def summarize(
    model: nn.Module,
    *inputs: Any,
    input_size: InputSize | None = None,
    dtypes: Dtypes | None = None,
    input_kwargs: Mapping[str, Any] | None = None,
    env: Any = None,
    params: Any = None,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    stats: bool = False,
    compute: bool = False,
) -> Summary:
    """The layers of a model with their counts; given inputs, also their shapes and MACs.

    The model, the inputs and the random generators are left as they were.

    Args:
        model: any module, with or without stacked weights.
        inputs: the forward's positional arguments.
        input_size: shapes to make inputs from instead, batch included: one shape, a list of
            shapes, or a dict of shapes by TensorDict key or keyword.
        dtypes: the dtypes of those inputs, where the model's own would be wrong.
        input_kwargs: the forward's keyword arguments.
        env: a TorchRL environment, from whose specs the input is made.
        params: stacked weights to run ``model`` with, as their template: a TensorDict, a dict,
            or the pair from ``torch.func.stack_module_state``.
        optimizer: adds the size of its state, and notes trainable weights that it lacks.
        stats: reads the weights, and adds each member's statistics.
        compute: does all the arithmetic, instead of skipping large operators.

    Raises:
        TraceError: the forward failed.
    """
    model = require_model(model)
    if params is not None:
        model = LooseStack(model, params)
    with sandbox():
        given = parse_inputs(inputs, input_size, dtypes, input_kwargs, env)
        return _summarize(model, given, optimizer, stats, compute)


def settle(model: nn.Module, given: Inputs, compute: bool) -> tuple[Resolved, Trace]:
    """The model's tree and its trace, once the trace no longer contradicts the tree."""
    resolved = resolve(model)
    while (run := trace(model, resolved, given, compute)).refuted:
        resolved = resolve(model, [*resolved.in_use, *run.refuted])
    return resolved, run


def _summarize(
    model: nn.Module, given: Inputs | None, optimizer: Any, stats: bool, compute: bool
) -> Summary:
    resolved, run = settle(model, given, compute) if given else (resolve(model), None)
    state, optimizer_notes = inspect_optimizer(optimizer, resolved)
    measured = measure(resolved.slots) if stats else {}
    shown = resolve(*run.grown) if run and run.grown else resolved
    root = freeze(shown.root, run.records if run else None, run.idle if run else (), measured)
    health = health_notes(root) if stats else ()
    notes = (*health, *shown.notes, *(run.notes if run else ()), *optimizer_notes)
    summary = Summary(root, notes, run.flow if run else None, state)
    if run and run.failure:
        error = TraceError(run.failure.message)
        error.path, error.summary = run.failure.path, summary
        raise error from run.failure.error
    resolved.release()
    return summary
