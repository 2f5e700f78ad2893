"""The steps of an export: copy, un-stack, cut out the agent, convert, check, write."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from vmapinfo.errors import UnfitError
from vmapinfo.export.agent import Agent, cut_out, parse_agent
from vmapinfo.export.checking import check, record_episodes
from vmapinfo.export.examples import Example, make_example
from vmapinfo.export.failures import ExportError, explaining, quiet
from vmapinfo.export.formats import FileFormat, Onnx, TorchProgram
from vmapinfo.export.program import Flat, Program, whole_program
from vmapinfo.integrations import require_model
from vmapinfo.integrations.torchrl import policies
from vmapinfo.isolate.adapters import Unrunnable
from vmapinfo.isolate.guard import Guard
from vmapinfo.isolate.isolation import Isolation
from vmapinfo.isolate.sandbox import sandbox
from vmapinfo.members.unstack import Unstacker
from vmapinfo.render.files import writable_path, write_whole
from vmapinfo.resolve import resolve
from vmapinfo.resolve.describe import key_text, tensordict_keys
from vmapinfo.resolve.node import Resolved


def export_onnx(
    model: nn.Module,
    *inputs: Any,
    to: str | os.PathLike[str],
    input_size: Any = None,
    env: Any = None,
    agent: int | tuple[str, int] | None = None,
    outputs: Sequence[Any] | None = None,
    batch: int | None = None,
    transforms: bool | None = None,
) -> Path:
    """Writes a model, or one agent of a team, as an ONNX file that acts deterministically.

    The file is put in place only after it has matched the model, in eval mode, in onnxruntime.
    Recurrent state goes in under its key, and comes out under ``next.`` and that key.

    Args:
        model: A policy, or any other module. It is not changed.
        *inputs: The whole team's example: tensors with the batch first, or one TensorDict.
        to: The file to write.
        input_size: Shapes to make the example from, as for ``summarize``.
        env: A TorchRL environment to make the example from.
        agent: An agent's number, or ``(group, number)``. The file then maps that agent's inputs,
            without the agent dimension, to its action. An agent that needs the others'
            observations keeps the team's inputs, with a warning.
        outputs: The keys to output, beside the next state. By default, a team's file has all
            that the model writes, and an agent's has its action.
        batch: Fixes the batch size, which is otherwise dynamic.
        transforms: True puts ``env``'s observation transforms into the file, with frozen
            statistics. False leaves them out, and None does so with a warning.

    Returns:
        The file's path.

    Raises:
        VmapinfoError: The model cannot be exported, or the file would not match it.
        ImportError: The ``onnx`` extra is not installed.
    """
    path, model = writable_path(to), require_model(model)
    request = _Request(Onnx(), parse_agent(agent), _names(outputs), _size(batch), transforms)
    return _export(model, inputs, input_size, env, request, path)


def export_torch(
    model: nn.Module,
    *inputs: Any,
    to: str | os.PathLike[str],
    input_size: Any = None,
    env: Any = None,
    agent: int | tuple[str, int] | None = None,
    outputs: Sequence[Any] | None = None,
    batch: int | None = None,
    transforms: bool | None = None,
) -> Path:
    """Writes a model, or one agent of a team, as a ``.pt2`` file that runs with torch alone.

    ``torch.export.load(file).module()`` takes a dict of tensors and returns one, under the names
    that the ONNX file would have. The arguments, the check, the returned path and the errors are
    those of :func:`export_onnx`.
    """
    path, model = writable_path(to), require_model(model)
    request = _Request(
        TorchProgram(), parse_agent(agent), _names(outputs), _size(batch), transforms
    )
    return _export(model, inputs, input_size, env, request, path)


@dataclass(frozen=True)
class _Request:
    """What the user wants in the file."""

    format: FileFormat
    agent: Agent | None
    outputs: list[str] | None
    batch: int | None
    transforms: bool | None


def _names(outputs: Any) -> list[str] | None:
    if outputs is None:
        return None
    keys = [outputs] if isinstance(outputs, str) else outputs
    if not (isinstance(keys, (list, tuple)) and all(isinstance(k, (str, tuple)) for k in keys)):
        raise TypeError(f"outputs must be a list of keys, such as ['action'], not {outputs!r}")
    if not keys:
        raise UnfitError("outputs is empty; name at least one key, or leave it out")
    return list(dict.fromkeys(map(key_text, keys)))


def _size(batch: Any) -> int | None:
    if batch is None:
        return None
    if isinstance(batch, bool) or not hasattr(batch, "__index__"):
        raise TypeError(f"batch must be a whole number, not {batch!r}")
    if batch < 1:
        raise UnfitError(f"batch must be 1 or more, not {batch}; leave it out for a dynamic batch")
    return int(batch)


def _export(
    model: nn.Module, inputs: Any, input_size: Any, env: Any, request: _Request, path: Path
) -> Path:
    if not isinstance(request.transforms, (bool, type(None))):
        raise TypeError("transforms must be True or False; the transforms are those of env=")
    if request.transforms and env is None:
        raise UnfitError("transforms=True takes the transforms from env=; pass that too")
    with sandbox(), policies.deterministic(), quiet():
        found = policies.observation_transforms(env, tensordict_keys(model)[0])
        steps = [policies.frozen(transform) for transform in found] if request.transforms else []
        isolation = Isolation()
        original, steps = _own_copy(isolation, model, steps)
        resolved = resolve(original)
        if resolved.lazy:
            raise UnfitError("the model is lazy, so it has no weights to export; run it once first")
        example = make_example(original, resolved, inputs, input_size, env, steps)
        job = _Job(request, isolation, resolved, example, steps)
        content, remarks = job.run()
    if found and request.transforms is None:
        remarks.append(
            f"env= changes the policy's inputs with {', '.join(type(t).__name__ for t in found)}, "
            "which the file leaves out. Pass transforms=True to put that into the file, or "
            "transforms=False if you apply it yourself."
        )
    for remark in remarks:
        warnings.warn(remark, stacklevel=3)
    write_whole(path, content)
    return path


def _own_copy(
    isolation: Isolation, model: nn.Module, steps: list[nn.Module]
) -> tuple[nn.Module, list[nn.Module]]:
    """Copies in eval mode, with weights of their own: train() and exporters may write to them."""
    model, steps = isolation.copy_model(model), isolation.copier.copy(steps)
    for storage, views in list(isolation.borrowed.items()):
        if views:
            isolation.before_write(storage, views[0])
    if model.training:
        with Guard(isolation):
            model.eval()
    for module in isolation.copier.modules:
        module.training = False
    return model, steps


class _Job:
    """One export, from the model's private copy to the file's checked content."""

    def __init__(
        self,
        request: _Request,
        isolation: Isolation,
        resolved: Resolved,
        example: Example,
        steps: list[nn.Module],
    ) -> None:
        self.request, self.isolation, self.resolved = request, isolation, resolved
        assert resolved.root.module is not None
        self.reference = Flat(resolved.root.module, steps, example)
        self.unstacked = Flat(_runnable(resolved), steps, example)
        self.example = example

    def run(self) -> tuple[bytes, list[str]]:
        """The file's content, and what the user must be told about it."""
        if self.request.batch:
            return self._attempt(self.request.batch)
        try:
            return self._attempt(None)
        except ExportError as error:
            dynamic = error
        rows = self.example.given_rows
        self._attempt(rows)  # if this fails too, the batch is not the cause
        raise ExportError(
            f"only a fixed batch can be exported, so nothing was written: pass batch=, such as "
            f"batch={rows}. With a dynamic batch, {dynamic.problem}"
        ) from None

    def _attempt(self, batch: int | None) -> tuple[bytes, list[str]]:
        request = self.request
        with explaining("the forward failed", self.reference), Guard(self.isolation):
            episodes = record_episodes(self.reference, self.example, batch)
        team = episodes[0][0]
        program: Program
        remarks: list[str] = []
        if request.agent is None:
            program = whole_program(self.unstacked, team, request.outputs)
        else:
            program, remarks = cut_out(
                request.agent, self.unstacked, self.resolved, team, request.outputs, batch
            )
        traced = program.feed(self.example.traced(batch))
        with explaining(f"torch cannot export this model to {request.format.name}", self.unstacked):
            content = request.format.convert(program, traced, dynamic=batch is None)
        check(request.format, content, program, episodes, self.unstacked)
        return content, remarks


def _runnable(resolved: Resolved) -> nn.Module:
    unstacker = Unstacker()
    unstacked = unstacker.build(resolved.root)
    for (node, _), module in unstacker.modules.items():
        if isinstance(module, Unrunnable):
            raise UnfitError(
                f"cannot export {node.path or 'the model'} ({type(module).__name__}): how it calls "
                "its stacked weights cannot be known. Export its actor, or a member from extract()."
            )
        policies.make_traceable(module)
    return unstacked
