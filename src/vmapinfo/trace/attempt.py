"""One trace: first with large operators skipped, and for real if that does not get through."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.compat.dispatch import CAN_SKIP
from vmapinfo.compat.tensors import is_dense, is_lazy, storage_id
from vmapinfo.errors import VmapinfoError
from vmapinfo.isolate.copier import Copier
from vmapinfo.isolate.isolation import Isolation
from vmapinfo.report import Flow
from vmapinfo.resolve import registered_parameters
from vmapinfo.resolve.describe import tensordict_keys
from vmapinfo.resolve.loose import LooseStack
from vmapinfo.resolve.node import Resolved
from vmapinfo.trace.calls import Recorder
from vmapinfo.trace.inputs import Arguments, Inputs, make_up
from vmapinfo.trace.placing import PlaceFinder
from vmapinfo.trace.skip.placeholder import CannotSkip
from vmapinfo.trace.skip.skipper import HUGE, LARGE, Skipper
from vmapinfo.trace.skip.specs import Spec, spec_of
from vmapinfo.trace.tracer import Tracer
from vmapinfo.trace.values import survey

# A real run holds several tensors as large as its largest.
_SHARE_OF_MEMORY = 1 / 6


@dataclass
class Attempt:
    """One run on one copy. ``grown`` is that copy, if the run created weights in it."""

    grown: nn.Module | None
    resolved: Resolved
    tracer: Tracer
    flow: Flow
    error: Exception | None
    specs: list[Spec]  # of the inputs that were made up
    fallback_reason: str | None = None

    def has_read(self, tensor: Tensor) -> bool:
        """Whether an operator took one of the user's tensors, or the copy of it."""
        duplicate = self.tracer.isolation.copier.copy_of(tensor)
        both = (t for t in (duplicate, tensor) if t is not None and not is_lazy(t))
        return any(storage_id(t) in self.tracer.used for t in both)


def best_attempt(model: nn.Module, resolved: Resolved, inputs: Inputs, compute: bool) -> Attempt:
    """Tries each guess at the dtypes cheaply before any for real. If all fail, keeps the first."""
    skipped: list[tuple[list[Spec], Attempt | None]] = []
    for specs in inputs.candidates(resolved):
        run = None if compute or not CAN_SKIP else _skipped_run(model, resolved, inputs, specs)
        if run and run.fallback_reason is None:
            return run
        skipped.append((specs, run))
    runs = (_real_run(model, resolved, inputs, specs, run) for specs, run in skipped)
    first = next(runs)
    return first if first.error is None else next((run for run in runs if run.error is None), first)


def _skipped_run(
    model: nn.Module, resolved: Resolved, inputs: Inputs, specs: list[Spec]
) -> Attempt:
    skipper, random_state = Skipper(), torch.get_rng_state()
    CannotSkip.raised.clear()
    run = _attempt(model, resolved, inputs, specs, skipper)
    torch.set_rng_state(random_state)
    if CannotSkip.raised:  # also where the forward has caught it
        run.fallback_reason = CannotSkip.raised[0]
        run.error = run.error or VmapinfoError(run.fallback_reason)
    elif run.error is not None:
        run.fallback_reason = str(run.error)
    elif skipper.unchecked:
        run.fallback_reason = f"{skipper.unchecked[0]} checks values"
    return run


def _real_run(
    model: nn.Module, resolved: Resolved, inputs: Inputs, specs: list[Spec], skipped: Attempt | None
) -> Attempt:
    needed = skipped.tracer.skipper.largest_bytes if skipped and skipped.tracer.skipper else 0
    if skipped and needed > _memory_bytes() * _SHARE_OF_MEMORY and not _is_on_meta(resolved):
        if skipped.error is None:
            return skipped
        error = VmapinfoError(
            f"{skipped.fallback_reason}. A real run would need {needed / 1e9:.1f} GB for one "
            "tensor alone: use a smaller batch, or compute=True to try it anyway"
        )
        error.__cause__ = skipped.error
        return replace(skipped, error=error)
    run = _attempt(model, resolved, inputs, specs, None)
    if run.error is not None and "require grad" in str(run.error).replace("requires", "require"):
        with torch.enable_grad():  # the forward differentiates something itself
            run = _attempt(model, resolved, inputs, specs, None)
    return replace(run, fallback_reason=skipped.fallback_reason if skipped else None)


def _is_on_meta(resolved: Resolved) -> bool:
    return bool(resolved.slots) and all(slot.tensor.is_meta for slot in resolved.slots)


def _memory_bytes() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):
        return 16 * 10**9


def _attempt(
    model: nn.Module, resolved: Resolved, inputs: Inputs, specs: list[Spec], skipper: Skipper | None
) -> Attempt:
    isolation = Isolation()
    copy = isolation.copy_model(model)
    subject = copy.template if isinstance(copy, LooseStack) else copy
    args, kwargs = _arguments(subject, resolved, inputs, specs, isolation, skipper)
    recorder = Recorder(PlaceFinder(resolved.nodes, isolation.copier))
    recorder.mode = tracer = Tracer(isolation, recorder, skipper)
    named_inputs = survey((args, kwargs))[1]
    recorder.flow.inputs(named_inputs)
    if skipper:
        skipper.add_variables(tensor for _, tensor in named_inputs)
        skipper.add_variables(s.tensor for s in resolved.slots if s.role != "buffer" and s.count)
    error = None
    try:
        with tracer:
            result = copy(*args, **kwargs)
        recorder.flow.outputs(survey(result, tensordict_keys(subject)[1])[1])
    except Exception as caught:
        error = caught
    finally:
        flow = recorder.flow.finish()
        recorder.detach()
        if skipper:
            skipper.stale.close()
    # A forward may also build its layers on first use.
    grew = not error and (resolved.lazy or len(registered_parameters(copy)) > resolved.registered)
    return Attempt(copy if grew else None, resolved, tracer, flow, error, specs)


def _arguments(
    model: nn.Module,
    resolved: Resolved,
    inputs: Inputs,
    specs: list[Spec],
    isolation: Isolation,
    skipper: Skipper | None,
) -> Arguments:
    on_meta = _is_on_meta(resolved)

    def copy_input(tensor: Tensor) -> Tensor:
        if on_meta:
            return tensor.detach().to("meta")
        if not is_dense(tensor):
            return isolation.copy_tensor(tensor)
        if skipper and tensor.is_floating_point() and tensor.numel() > LARGE:
            return skipper.make(spec_of(tensor))
        if tensor.numel() > HUGE or 0 in tensor.stride():
            return isolation.copy_tensor(tensor)
        duplicate = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
        )
        return duplicate.copy_(tensor).requires_grad_(tensor.requires_grad)

    def made_up(spec: Spec) -> Tensor:
        size = prod(spec.shape)
        if skipper and spec.dtype.is_floating_point and size > LARGE:
            return skipper.make(spec)
        return make_up(spec, allocate_ids=not skipper or size <= HUGE)

    given: Any = Copier(copy_input).copy((inputs.args, inputs.kwargs))
    return inputs.arrange(model, [made_up(spec) for spec in specs], *given)
