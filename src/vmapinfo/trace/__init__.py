"""Runs a model's real forward on an isolated copy, and returns what it saw as one plain result."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from vmapinfo.layer import Note
from vmapinfo.report import Flow
from vmapinfo.resolve.node import Resolved
from vmapinfo.trace.attempt import best_attempt
from vmapinfo.trace.calls import Call, Record
from vmapinfo.trace.failures import Failure, explain
from vmapinfo.trace.findings import idle_paths, run_notes
from vmapinfo.trace.inputs import Inputs
from vmapinfo.trace.skip.specs import Spec


@dataclass(frozen=True)
class Trace:
    """All that a run has shown."""

    records: dict[str, Record]  # by the path of each layer that ran
    calls: list[Call]  # the outermost calls, each with those that it made
    flow: Flow
    idle: set[str]  # paths of the layers that got no use
    notes: list[Note]
    failure: Failure | None
    specs: list[Spec]  # of the inputs that were made up
    fallback_reason: str | None  # why large operators could not be skipped
    refuted: list[Tensor]  # weights of presumed templates that the run computed with
    grown: tuple[nn.Module, list[Tensor]] | None  # the copy if it gained weights, and its in_use


def trace(model: nn.Module, resolved: Resolved, inputs: Inputs, compute: bool) -> Trace:
    """Runs ``model``, whose tree is ``resolved``. Must be called inside the sandbox."""
    run = best_attempt(model, resolved, inputs, compute)
    recorder, isolation, idle = run.tracer.recorder, run.tracer.isolation, idle_paths(run)
    notes = list(run_notes(run, idle))
    failure = None if run.error is None else explain(run.error, recorder.failure)
    if failure:
        message = "the forward failed here, so MACs are a lower bound."
        notes.insert(0, Note("incomplete", failure.path, message))
    refuted = [tensor for tensor in resolved.presumed_unused if run.has_read(tensor)]
    in_use = [isolation.copier.copy(tensor) for tensor in resolved.in_use]
    grown = None if run.grown is None else (run.grown, in_use)
    isolation.release()
    return Trace(
        recorder.records, recorder.outermost, run.flow, idle, notes, failure, run.specs,
        run.fallback_reason, refuted, grown,
    )  # fmt: skip
