"""One run of a model's copy under a tracer, from making the copy to letting go of it."""

from __future__ import annotations

import gc
import traceback
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError, VmapinfoError
from vmapinfo._compat.tensordicts import is_tensor_collection
from vmapinfo._compat.tensors import physical
from vmapinfo._isolate.classes import classes_restored
from vmapinfo._isolate.copier import Copier
from vmapinfo._isolate.generators import generators_restored
from vmapinfo._isolate.sandbox import intercepting
from vmapinfo._resolve.describe import tensordict_keys
from vmapinfo._resolve.tree import Resolved
from vmapinfo._summary.layer import Note, Shape
from vmapinfo._trace.copying import RunCopy
from vmapinfo._trace.doubts import Cause
from vmapinfo._trace.errors import Failure, chain_of, explain, is_from_autograd
from vmapinfo._trace.findings import Findings
from vmapinfo._trace.gpu import Event, Gpu
from vmapinfo._trace.host_reads import HostReads
from vmapinfo._trace.inputs import Inputs
from vmapinfo._trace.memory import Allocation, held_bytes
from vmapinfo._trace.mode import Tracer
from vmapinfo._trace.placeholder import Spec
from vmapinfo._trace.records import Stage
from vmapinfo._trace.result import Retry, Trace
from vmapinfo._trace.skip.skipper import Skipper
from vmapinfo._trace.storages import Origin, Storages
from vmapinfo._trace.taps import attach, detach
from vmapinfo._trace.training import Step, StepCost, Training
from vmapinfo._trace.values import run_to_the_end, survey

_KEPT = (
    "the forward or a hook kept a result outside of the model, which could not be computed and "
    "holds NaN or zeros. Clear it from there."
)


class Attempt(NamedTuple):
    """The choices that one run is made with."""

    resolved: Resolved
    specs: list[Spec]  # of the inputs to make up
    skips: bool
    with_grad: bool
    gpu: Gpu | None  # to plan for
    skipped: Trace | None = None  # the failed run with skipping that this one repeats
    follows_all: bool = False  # the axes of all weights, also where none seem to be members'


def run_once(
    model: nn.Module, inputs: Inputs, training: Training | None, attempt: Attempt
) -> Trace:
    """No placeholder is left when this returns."""
    storages = Storages()
    copy = RunCopy(attempt.resolved, storages, attempt.skips, inputs)
    skipper = copy.skipper
    with generators_restored(guarded=True) as generators:
        try:
            with torch.set_grad_enabled(attempt.with_grad):
                result = _run(copy, model, inputs, training, attempt, generators)
            if result.failure and skipper and skipper.has_skipped:
                _clear_frames(result.failure.error)
        except BaseException as error:  # else Ctrl-C would have all that its frames hold computed
            _clear_frames(error)
            raise
        finally:
            copy.release()
            is_filled = skipper is None or skipper.replay.fill_escaped()
            storages.close()
    result = result._replace(with_grad=attempt.with_grad)
    if not is_filled:
        result.notes.append(Note("kept-result", "", _KEPT))
    if skipper and (operator := skipper.verifier.computed_for):
        result = result._replace(fallback_reason=f"{operator} needs values")
    failure = result.failure
    if attempt.resolved.has_wrong_guess(result.settled):
        return result._replace(retry=Retry.WRONG_TEMPLATE)
    if failure and not attempt.with_grad and is_from_autograd(failure.error):
        return result._replace(retry=Retry.NEEDS_GRAD)
    if failure and skipper and skipper.has_skipped and not result.retry:
        return _failed_after_skipping(result, failure, skipper, copy)
    if result.usage and result.usage.lacks_axes:
        return result._replace(retry=Retry.NEEDS_AXES)
    return result


def _failed_after_skipping(
    result: Trace, failure: Failure, skipper: Skipper, copy: RunCopy
) -> Trace:
    """Asks for a real run, or says why there can be none."""
    reason = skipper.verifier.gave_up or failure.message
    obstacle = None if copy.is_all_meta else skipper.replay.obstacle_to_real_run(copy.device)
    if obstacle is None:
        return result._replace(retry=Retry.NEEDS_VALUES, fallback_reason=reason)
    said = "" if obstacle in reason else f" It cannot be run for real: {obstacle}."
    message = f"{failure.message}{said} Use a smaller batch, or compute=True to try it anyway."
    return result._replace(failure=failure._replace(message=message))


def _clear_frames(error: BaseException) -> None:
    """The frames of a traceback hold the run's placeholders."""
    for link in chain_of(error, with_context=True):
        traceback.clear_frames(link.__traceback__)


def _run(
    copy: RunCopy,
    model: nn.Module,
    inputs: Inputs,
    training: Training | None,
    attempt: Attempt,
    generators: generators_restored,
) -> Trace:
    if attempt.gpu and copy.device.type not in ("cpu", "cuda"):
        raise InvalidInputError(
            f"a model on {copy.device.type} cannot be planned for a GPU. Plan with a copy of it "
            "on the CPU or the meta device"
        )
    copy.make(model)
    step = partial(_step, copy, inputs, training, attempt, generators)
    with classes_restored(copy.copier.modules):
        first, cost, tracer = step(None)
        if first.memory is None or not (kept := _kept(copy, cost)):
            return first
        # Only another step shows when these go, or whether they stay, as a cache does.
        for weight in copy.trainable() if training else ():
            weight.grad = None
        copy.storages.start_over(kept)
        second, cost, _ = step(tracer)
    memory, doubt = first.memory, ""
    if second.memory is None:
        doubt = "the model keeps results for its next step, which fails on the same inputs"
    else:
        memory = max(memory, second.memory, key=lambda its: its.peak)
        if sum(m.nbytes for m in _kept(copy, cost)) > sum(m.nbytes for m in kept):
            doubt = "the model keeps more results after each step"
    if doubt:
        first.notes.append(Note("uncounted-memory", "", f"{doubt}, so the peak is a lower bound."))
    is_exact = first.memory.exact and memory.exact and not doubt
    return first._replace(memory=replace(memory, exact=is_exact))


def _kept(copy: RunCopy, cost: StepCost) -> set[Allocation]:
    """What a finished step has left in the model, besides its gradients and optimizer state."""
    alive = (made for made in copy.storages.meter.alive() if made.kind in ("saved", "temporary"))
    kept = {made for made in alive if made.nbytes}.difference(cost.steady.state)
    if kept:  # some may only lie in cycles, or in the cache of an autocast around the call
        torch.clear_autocast_cache()
        gc.collect(0)  # no more, or the copy would grow too old for the collection after the run
    return {made for made in kept if made.died is None}


def _step(
    copy: RunCopy,
    inputs: Inputs,
    training: Training | None,
    attempt: Attempt,
    generators: generators_restored,
    earlier: Tracer | None,
) -> tuple[Trace, StepCost, Tracer]:
    specs, generators.is_python_restored = attempt.specs, False
    with torch.no_grad():
        arguments = copy.arguments(inputs, specs)
    tracer = Tracer(copy, training is not None, attempt.gpu, attempt.follows_all, earlier)
    recorder, position, modules = tracer.recorder, tracer.position, tracer.recorder.places.modules
    handlers = HostReads(tracer)
    step = Step(training, tracer) if training else None
    given = _announce_inputs(tracer, arguments, inputs)
    input_bytes, batch_size = held_bytes(given), _batch_size(arguments, given, modules)
    error: Exception | None = None
    attach(modules, position, tracer.observe)
    try:
        try:
            with (
                handlers.around_the_call(),
                intercepting(handlers, tracer.has_this_thread),
                tracer.on_its_device(),
                tracer,
            ):
                # A list, so that the output can be let go of before the backward pass.
                outputs = [_forward(copy, tracer, arguments)]
                if step:
                    step.finish(step.loss_of(outputs.pop()), copy, given)
        except Exception as raised:
            error = raised
        finally:
            tracer.close()
            detach(modules)
            flow = tracer.flow.finish()
        if bug := tracer.bug or recorder.bug:  # also where the forward has caught it
            raise bug
        if isinstance(error, InvalidInputError) and position.stage is not Stage.FORWARD:
            raise error
        if generators.restore_python() or copy.copier.has_drawn():
            tracer.steering.python_has_drawn()
            for record in recorder.records.values():  # nothing tells which layer has drawn
                record.wiring = record.wiring and replace(record.wiring, reads=("values",))
        if copy.skipper and copy.skipper.verifier.gave_up:  # also where the forward has caught it
            error = VmapinfoError(copy.skipper.verifier.gave_up)
        if copy.refusals:
            error = VmapinfoError(copy.refusals[0])
        failure = None if error is None else explain(error, position, recorder.failed, inputs)
        result = Findings(copy, tracer, step, failure).trace(flow, specs, batch_size, input_bytes)
        result.notes.extend(handlers.notes())
        lacks_values = copy.skipper and copy.skipper.verifier.gave_up
        if failure and tracer.plan and Event.GPU_BRANCH in tracer.plan.events and not lacks_values:
            result = result._replace(retry=Retry.NEEDS_A_GPU)
        return result, step.cost if step else StepCost(), tracer
    finally:
        error = None  # its traceback holds this frame
        tracer.release()


def _announce_inputs(tracer: Tracer, arguments: Any, inputs: Inputs) -> list[Tensor]:
    """Tells the tracer which tensors are inputs, and returns them."""
    storages, named = tracer.storages, survey(arguments)[1]
    tracer.flow.inputs(named)
    given = [tensor for _, tensor in named if tracer.is_ordinary(tensor)]
    for tensor in given:
        storages.of(tensor).origin = Origin.COUNTED
    if watcher := tracer.watcher:
        watcher.inputs(given)
    if inputs.made_up:
        # Keyword arguments are the user's own, unless input_size has named them.
        keywords = survey(arguments[1])[1] if inputs.kwargs and not inputs.keys else []
        own = {storages.of(tensor) for _, tensor in keywords}
        made_up = [storage for storage in map(storages.of, given) if storage not in own]
        tracer.steering.mark(made_up, Cause.MADE_UP)
    return given


def _batch_size(arguments: Any, tensors: list[Tensor], modules: list[nn.Module]) -> Shape | None:
    args, kwargs = arguments
    for value in (*args, *kwargs.values()):
        if is_tensor_collection(value) and value.batch_size:
            return tuple(value.batch_size)
    if False in [vars(module).get("batch_first") for module in modules]:
        return None  # the first dimension may be time
    firsts = {tensor.shape[0] if tensor.dim() > 1 else None for tensor in tensors}
    return (first,) if len(firsts) == 1 and (first := firsts.pop()) is not None else None


def _forward(copy: RunCopy, tracer: Tracer, arguments: Any) -> Any:
    args, kwargs = arguments
    output, is_whole = run_to_the_end(copy.model(*args, **kwargs))
    if not is_whole:
        tracer.unseen.is_certain_in("")
    named = survey(output, tensordict_keys(copy.subject)[1])[1]
    tracer.flow.outputs(named)
    tracer.returned([physical(tensor) for _, tensor in named])
    has_left_vmap = tracer.position.is_training and copy.model is not copy.subject
    return Copier(physical).copy(output) if has_left_vmap else output
