"""Asks the probe whether rows, agents or steps in time stay apart, and words its answers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from vmapinfo._base.words import listed
from vmapinfo._compat.modules import RECURRENT_LAYERS
from vmapinfo._compat.tensordicts import is_tensor_collection
from vmapinfo._health.diagnosis.following import Subject
from vmapinfo._health.diagnosis.probe import Axis, CannotProbe, Leak, Probe, Runs
from vmapinfo._health.running import IsolatedRun
from vmapinfo._health.units import agent_axis
from vmapinfo._members.team import LiveTeam
from vmapinfo._resolve.describe import type_name
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.layer import Note
from vmapinfo._trace.values import survey

_RESHAPE = "No layer combines them, so look for a reshape or a view where a transpose was meant"


def declared_axis(size: int, dim: int, is_causal: bool = False) -> Axis:
    return Axis(size, partial(_if_it_fits, size, dim), is_causal, is_declared=True)


def _if_it_fits(size: int, dim: int, tensor: Tensor) -> int | None:
    return dim if -tensor.dim() <= dim < tensor.dim() and tensor.shape[dim] == size else None


def agent_axes(subject: Subject, teams: list[LiveTeam]) -> list[Axis]:
    """One for each number of agents: by the multi-agent nets, the teams, or a batch's groups."""
    found = {axis[1]: axis[0] for node in subject.tree.nodes if (axis := agent_axis(node))}
    batches = list(filter(is_tensor_collection, subject.call.args))
    groups = (
        part.batch_size[batch.batch_dims]
        for batch in batches
        for part in batch.values()
        if is_tensor_collection(part) and part.batch_dims > batch.batch_dims
    )
    found = found or dict.fromkeys([team.stacks[-1].size for team in teams] or groups, -2)
    first = batches[0].batch_dims if batches else 1

    def dim_in(size: int, usual: int, tensor: Tensor) -> int | None:
        dims = [usual] if tensor.dim() + usual >= first or not batches else []
        dims += [*range(first, tensor.dim()), *([] if batches else [0])]
        return next((dim for dim in dims if _if_it_fits(size, dim, tensor) is not None), None)

    return [Axis(n, partial(dim_in, n, dim), is_declared=True) for n, dim in found.items() if n > 1]


def leak_text(leak: Leak, noun: str, with_path: bool = True) -> str:
    """Which entry depends on which, and through which layer. A note has the path already."""
    point, through = leak.output, leak.through
    is_elsewhere = point.node.path and (with_path or through not in (None, point.node))
    output = point.name or (f"the output of {point.node.path}" if is_elsewhere else "the output")
    others = listed(list(map(str, leak.on)), 3)
    text = f"{noun} {leak.entry} of {output} depends on {noun} {others} of the input"
    if through is None:
        return f"{text}. {_RESHAPE}."
    kind = type_name(through.module) if through.module is not None else through.container
    own = "the forward of " if through.children else ""
    where = f"{through.path} ({kind})" if through.path and with_path else kind
    return f"{text}, through {own}{where}. Check the dimension that it works along."


def mixed_rows(subject: Subject) -> Iterator[Note]:
    """Raises CannotProbe."""
    if not (batch := subject.trace.batch_size or _first_size(subject)) or _may_be_time(subject):
        raise CannotProbe("the batch's dimension is not known")
    axis = declared_axis(batch[0], 0)._replace(is_declared=False)
    runs = Runs(subject, partial(_keep_rows_apart, subject))
    if not any(axis.size in values.shape for values in runs.baseline.values()):  # as of a loss
        runs = Runs(subject, runs.prepare, list(_networks(subject.tree.root)))
    if leak := Probe(runs, axis).find_leak():
        if leak.through and _is_batch_norm(leak.through.module):
            raise CannotProbe("a BatchNorm without running statistics mixes them")
        yield _note("mixed-rows", leak, "row")


def mixed_agents(subject: Subject, teams: list[LiveTeam]) -> Iterator[Note]:
    """Raises CannotProbe."""
    runs = Runs(subject, partial(_keep_rows_apart, subject))
    for axis in agent_axes(subject, teams):
        if leak := Probe(runs, axis._replace(is_declared=False)).find_leak():
            yield _note("mixed-agents", leak, "agent")


def _note(code: str, leak: Leak, noun: str) -> Note:
    return Note(
        code, (leak.through or leak.output.node).path, leak_text(leak, noun, with_path=False)
    )


def _first_size(subject: Subject) -> tuple[int, ...]:
    """Inputs with one number for each row, such as discrete actions, may stand beside a batch."""
    if any(
        getattr(n.module, "__dict__", {}).get("batch_first") is False for n in subject.tree.nodes
    ):
        return ()
    shapes = [shape for shape in survey((subject.call.args, subject.call.kwargs))[0] if shape]
    is_batch = len({shape[0] for shape in shapes}) == 1 and max(map(len, shapes)) > 1
    return shapes[0][:1] if is_batch else ()


def _may_be_time(subject: Subject) -> bool:
    """TorchRL runs recurrent layers along the last of a batch's dimensions."""
    is_flat = any(is_tensor_collection(a) and a.batch_dims == 1 for a in subject.call.args)
    return is_flat and any(isinstance(node.module, RECURRENT_LAYERS) for node in subject.tree.nodes)


def _is_batch_norm(module: Any) -> bool:
    """Also one of another library, which keeps statistics in the same way."""
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return True
    return module is not None and {"running_mean", "running_var"} <= {*module._buffers.keys()}


def _keep_rows_apart(subject: Subject, run: IsolatedRun) -> None:
    """BatchNorm mixes the rows by design, which must not hide another layer that does."""
    for node in subject.tree.nodes:
        if node.module is not None and node.module.training and _is_batch_norm(node.module):
            if (norm := run.module(node)) is None:
                raise CannotProbe("a scripted BatchNorm mixes the rows")
            norm.training = False


def _networks(node: Node) -> Iterator[Node]:
    """The layers with weights inside a loss, but for its own parts, such as a value estimator."""
    for child in node.children:
        if next(child.all_slots(), None) is not None:
            if not type(child.module).__module__.startswith("torchrl.objectives"):
                yield child
            yield from _networks(child) if child.children and _may_be_passed_by(child) else ()


def _may_be_passed_by(node: Node) -> bool:
    """A container is never called, and a loss calls the parts of a TensorDict module itself."""
    library = type(node.module).__module__.startswith(
        ("torchrl.objectives", "tensordict.", "torchrl.modules.tensordict")
    )
    return library or node.module is None or isinstance(node.module, (nn.ModuleList, nn.ModuleDict))
