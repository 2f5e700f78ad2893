"""What a run says beyond its figures: layers that never ran, work not counted, and failures."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from vmapinfo.compat.tensors import storage_id
from vmapinfo.layer import TARGET, Note
from vmapinfo.resolve.node import Node
from vmapinfo.trace.attempt import Attempt

_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict)


def _in_script(node: Node) -> bool:
    return node.parent is not None and isinstance(node.parent.module, torch.jit.ScriptModule)


def idle_paths(run: Attempt) -> set[str]:
    """Layers that were not called, and whose weights nothing else read."""
    if run.error is not None:
        return set()
    recorder = run.tracer.recorder
    idle: set[Node] = set()
    for node in reversed(run.resolved.nodes):
        if node.path in recorder.records or not idle.issuperset(node.children) or _in_script(node):
            continue
        duplicate = (
            None if node.module is None else run.tracer.isolation.copier.copy_of(node.module)
        )
        # Online and target stacks share a template, so its having run proves nothing for either.
        ran_elsewhere = id(duplicate) in recorder.ran and (
            node.scope is None or not _is_in_target(node)
        )
        if not ran_elsewhere and not any(run.has_read(slot.tensor) for slot in node.slots):
            if node.first is None or not any(n.path in recorder.records for n in node.first.walk()):
                idle.add(node)
    return {node.path for node in idle if node.parent is not None and _is_sure(node, run, idle)}


def _is_sure(node: Node, run: Attempt, idle: set[Node]) -> bool:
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


def run_notes(run: Attempt, idle: set[str]) -> Iterator[Note]:
    if run.tracer.skipper and run.tracer.skipper.unchecked and run.error is None:
        names = ", ".join(dict.fromkeys(run.tracer.skipper.unchecked))
        message = f"the batch is too large to compute, so checks on values ({names}) were skipped."
        yield Note("unchecked", "", message)
    for path, record in run.tracer.recorder.records.items():
        if record.uncounted:
            names = ", ".join(record.uncounted)
            yield Note("uncounted-op", path, f"no formula for {names}, so MACs are a lower bound.")
    for node in run.resolved.nodes:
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
    if run.error is None and run.grown is None:
        yield from _weights_outside(run)


def _weights_outside(run: Attempt) -> Iterator[Note]:
    """A last check on params: did the forward compute with weights that were not counted?"""
    tracer, copier = run.tracer, run.tracer.isolation.copier
    if any(isinstance(module, torch.jit.ScriptModule) for module in copier.modules):
        return
    tensors = [slot.tensor for slot in run.resolved.slots]
    duplicates = [
        duplicate for tensor in tensors if (duplicate := copier.copy_of(tensor)) is not None
    ]
    counted = {storage_id(tensor) for tensor in (*duplicates, *tensors)}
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
