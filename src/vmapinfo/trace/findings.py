"""What a run says beyond its figures: layers that never ran, work not counted, and failures."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from vmapinfo import internals
from vmapinfo.layer import TARGET, Note
from vmapinfo.resolve.node import Node
from vmapinfo.trace.run import Run

_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)
_HINTS = {
    "Tensor, not tuple": "If that tuple is a shape, pass it as input_size=.",
    "Expected more than 1 value per channel": "Use a larger batch, or call model.eval() first.",
    "shapes cannot be multiplied": "Check the input's last dimension.",
    "same dtype": "Check the input's dtype; with input_size, set dtypes=.",
}


def _in_script(node: Node) -> bool:
    return node.parent is not None and isinstance(node.parent.module, torch.jit.ScriptModule)


def idle_paths(run: Run) -> set[str]:
    """Layers that were not called, and whose weights nothing else read."""
    if run.error is not None:
        return set()
    recorder = run.tracer.recorder
    idle: set[Node] = set()
    for node in reversed(run.before.nodes):
        if node.path in recorder.records or not idle.issuperset(node.children) or _in_script(node):
            continue
        twin = None if node.module is None else run.tracer.twin.copier.copy_of(node.module)
        # Online and target stacks share a template, so its having run proves nothing for either.
        ran_elsewhere = id(twin) in recorder.ran and (node.scope is None or not _is_in_target(node))
        if not ran_elsewhere and not any(run.has_read(slot.tensor) for slot in node.slots):
            if node.first is None or not any(n.path in recorder.records for n in node.first.walk()):
                idle.add(node)
    return {node.path for node in idle if node.parent is not None and _is_sure(node, run, idle)}


def _is_sure(node: Node, run: Run, idle: set[Node]) -> bool:
    """A layer without weights may have served through another method, if its parent did."""
    owner = node.parent
    while (
        owner is not None
        and owner not in idle
        and (owner.container or isinstance(owner.module, _CONTAINERS))
    ):
        owner = owner.parent
    if owner is None or owner in idle or owner.path in run.tracer.recorder.records:
        return True
    return next(node.all_slots(), None) is not None


def _is_in_target(node: Node) -> bool:
    return any(TARGET in part.tags for part in (node, *node.ancestors()))


def run_notes(run: Run, idle: set[str]) -> Iterator[Note]:
    if run.error is not None:
        yield Note(
            "incomplete", failed_path(run), "the forward failed here, so MACs are a lower bound."
        )
    if run.tracer.skipper and run.tracer.skipper.unchecked and run.error is None:
        names = ", ".join(dict.fromkeys(run.tracer.skipper.unchecked))
        message = f"the batch is too large to compute, so checks on values ({names}) were skipped."
        yield Note("unchecked", "", message)
    for path, record in run.tracer.recorder.records.items():
        if record.uncounted:
            names = ", ".join(record.uncounted)
            yield Note("uncounted-op", path, f"no formula for {names}, so MACs are a lower bound.")
    for node in run.before.nodes:
        if node.path in idle and node.parent and node.parent.path not in idle:
            yield Note("not-run", node.path, "its forward did not run for this input.")
        if (
            isinstance(node.module, torch.jit.ScriptModule)
            and node.children
            and not _in_script(node)
        ):
            message = (
                "TorchScript hides its calls, so the MACs of the layers inside are counted here."
            )
            yield Note("opaque", node.path, message)
    if run.error is None and run.resolved is run.before:
        yield from _weights_outside(run)


def _weights_outside(run: Run) -> Iterator[Note]:
    """A last check on params: did the forward compute with weights that were not counted?"""
    tracer, copier = run.tracer, run.tracer.twin.copier
    if any(isinstance(module, torch.jit.ScriptModule) for module in copier.modules):
        return
    tensors = [slot.tensor for slot in run.before.slots]
    twins = [twin for tensor in tensors if (twin := copier.copy_of(tensor)) is not None]
    counted = {internals.storage_id(tensor) for tensor in (*twins, *tensors)}
    missed = sum(
        parameter.numel()
        for key, parameter in tracer.parameters.items()
        if key not in counted and parameter.is_meta == any(t.is_meta for t in tensors[:1])
    )
    if missed:
        yield Note(
            "uncounted-weights",
            "",
            f"the forward also used {missed:,} weights that are not counted: they lie outside the "
            "model, or in a layer that looks like a template. Register them as a child module.",
        )


def failed_path(run: Run) -> str:
    failure = run.tracer.recorder.failure
    return failure[1].node.path if failure else ""


def failure_message(run: Run) -> str:
    failure = run.tracer.recorder.failure
    cause = (
        run.error
        if failure is None or run.error is None or run.error.__cause__ is None
        else failure[0]
    )
    if run.error is not None and type(run.error).__module__.startswith("vmapinfo"):
        cause = run.error
    text = str(cause).strip()
    hint = next((f" {hint}" for clue, hint in _HINTS.items() if clue in text), "")
    where = "the model"
    if failure:
        call = failure[1]
        shapes = ", ".join(str(list(shape)) for shape in call.input_shapes) or "no tensor"
        where = f"{call.node.path or 'the model'} ({type(call.module).__name__}), given {shapes}"
    return f"the forward failed in {where}. {type(cause).__name__}: {text.rstrip('.')}.{hint}"
