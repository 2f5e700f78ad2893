"""Writes a team, or one of its agents, as a file that runs without TorchRL.

The steps: copy the model, un-stack it, slice out the agent, convert, verify, write.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.files import writable_path, write_whole
from vmapinfo._compat.tensordicts import deterministic, is_loss, unlock_store
from vmapinfo._export.backends import Backend, OnnxBackend, TorchBackend
from vmapinfo._export.errors import (
    ExportError,
    as_export_error,
    batch_fixing_layer,
    quiet_exporters,
)
from vmapinfo._export.example import Example, make_example, require_success
from vmapinfo._export.private_copy import private_copy
from vmapinfo._export.program import FlatModel, WithoutGradientTaps, require_outputs, whole_program
from vmapinfo._export.slicing import AgentChoice, parse_agent, slice_agent
from vmapinfo._export.slicing.graph import prune
from vmapinfo._export.slicing.members import TeamWeights, find_members
from vmapinfo._export.verify import record_episodes, verify
from vmapinfo._integrations import require_whole
from vmapinfo._integrations.torchrl import exporting as torchrl
from vmapinfo._isolate.adapters import Unrunnable
from vmapinfo._isolate.copier import Copier
from vmapinfo._isolate.isolation import Isolation
from vmapinfo._isolate.protection import protected
from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._members.unstack import Unstacker
from vmapinfo._resolve.describe import key_text, tensordict_keys
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.report import Team
from vmapinfo._trace import trace
from vmapinfo._trace.inputs import Inputs, parse_inputs

__all__ = ["export_onnx", "export_torch"]


def export_onnx(
    model: nn.Module | Callable[..., Any],
    *inputs: Any,
    to: str | os.PathLike[str],
    input_size: Any = None,
    env: Any = None,
    agent: int | tuple[str, int] | None = None,
    outputs: Sequence[Any] | None = None,
    batch: int | None = None,
    transforms: bool | None = None,
    input_kwargs: Mapping[str, Any] | None = None,
    team: Team | str | None = None,
) -> Path:
    """Writes a model, or one agent of a team, as an ONNX file that acts deterministically.

    The file is put in place only after it has matched the model, in eval mode, in onnxruntime.
    Recurrent state goes in under its key, and comes out under ``next.`` and that key.

    Args:
        model: A policy, any other module, or a bound method of one. It is not changed.
        *inputs: The whole team's example: the forward's arguments. Their tensors, with the
            batch first, are the file's inputs, and all else is a constant in it.
        to: The file to write.
        input_size: Shapes to make the example from, as for ``summarize``.
        env: A TorchRL environment to make the example from.
        agent: An agent's number, or ``(group, number)``. The file then maps that agent's inputs,
            without the agent dimension, to its action. An agent that needs the others'
            observations keeps the team's inputs, with a warning. An ensemble's member is chosen
            likewise.
        outputs: The keys to output, beside the next state. By default, a team's file has all
            that the model writes, and an agent's has its action.
        batch: Fixes the batch size, which is otherwise dynamic.
        transforms: True puts ``env``'s observation transforms into the file, with frozen
            statistics. False leaves them out, and None does so with a warning.
        input_kwargs: The forward's keyword arguments, which are treated like ``inputs``.
        team: The team that ``agent`` is from: one of ``Summary.teams``, or its name.

    Returns:
        The file's path.

    Raises:
        VmapinfoError: The model cannot be exported, or the file would not match it.
        ImportError: The ``onnx`` extra is not installed.

    Example:
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> export_onnx(net, input_size=(4, 3, 6), agent=1, to="agent_1.onnx").name
        'agent_1.onnx'
    """
    path, model = writable_path(to), _one_model(model)
    request = _Request(OnnxBackend(), parse_agent(agent, team), outputs, batch, transforms)
    given = parse_inputs(inputs, input_size, None, input_kwargs, env)
    return _export(model, given, env, request, path)


def export_torch(
    model: nn.Module | Callable[..., Any],
    *inputs: Any,
    to: str | os.PathLike[str],
    input_size: Any = None,
    env: Any = None,
    agent: int | tuple[str, int] | None = None,
    outputs: Sequence[Any] | None = None,
    batch: int | None = None,
    transforms: bool | None = None,
    input_kwargs: Mapping[str, Any] | None = None,
    team: Team | str | None = None,
) -> Path:
    """Writes a model, or one agent of a team, as a ``.pt2`` file that runs with torch alone.

    ``torch.export.load(file).module()`` takes a dict of tensors and returns one, under the names
    that the ONNX file would have. The arguments, the check, the returned path and the errors are
    those of :func:`export_onnx`.

    Example:
        >>> import torch
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> file = export_torch(net, input_size=(4, 3, 6), agent=1, to="agent_1.pt2")
        >>> torch.export.load(file).module()({"input": torch.ones(5, 6)})["output"].shape
        torch.Size([5, 2])
    """
    path, model = writable_path(to), _one_model(model)
    request = _Request(TorchBackend(), parse_agent(agent, team), outputs, batch, transforms)
    given = parse_inputs(inputs, input_size, None, input_kwargs, env)
    return _export(model, given, env, request, path)


def _one_model(model: Any) -> nn.Module:
    if isinstance(model, (dict, list, tuple)):
        raise TypeError(f"the model must be one torch.nn.Module, not a {type(model).__name__}")
    return require_whole(model)


class _Request:
    """What the user wants in the file."""

    def __init__(
        self, backend: Backend, agent: AgentChoice | None, outputs: Any, batch: Any, transforms: Any
    ) -> None:
        self.backend, self.agent, self.transforms = backend, agent, transforms
        self.outputs = [] if outputs is None else _output_names(outputs)
        self.batch = None if batch is None else _batch_size(batch)


def _output_names(outputs: Any) -> list[str]:
    keys = [outputs] if isinstance(outputs, str) else outputs
    if not (isinstance(keys, (list, tuple)) and all(isinstance(k, (str, tuple)) for k in keys)):
        raise TypeError(f"outputs must be a list of keys, such as ['action'], not {outputs!r}")
    if not keys:
        raise InvalidInputError("outputs is empty; name at least one key, or leave it out")
    return list(dict.fromkeys(map(key_text, keys)))


def _batch_size(batch: Any) -> int:
    if isinstance(batch, bool) or not hasattr(batch, "__index__"):
        raise TypeError(f"batch must be a whole number, not {batch!r}")
    if batch < 1:
        raise InvalidInputError(
            f"batch must be 1 or more, not {batch}; leave it out for a dynamic batch"
        )
    return int(batch)


def _export(
    model: nn.Module, given: Inputs | None, env: Any, request: _Request, path: Path
) -> Path:
    if given is None:
        raise InvalidInputError("an export needs an example: pass inputs, input_size= or env=")
    if given.from_env and not given.args[0].batch_dims:
        given = replace(given, args=(given.args[0].unsqueeze(0),))
    with sandbox(), deterministic(), quiet_exporters():
        transforms, left_out = _transforms(model, env, request.transforms)
        with private_copy(model, (given, transforms)) as (isolation, model, (given, transforms)):
            exporter = _Exporter(request, isolation, model, given, env, transforms)
            with WithoutGradientTaps() if exporter.trace.with_grad else nullcontext():
                content, cautions = exporter.run()
    for caution in (*cautions, *left_out):
        warnings.warn(caution, stacklevel=3)
    write_whole(path, content)
    return path


def _transforms(model: nn.Module, env: Any, wanted: Any) -> tuple[list[nn.Module], list[str]]:
    """Frozen copies of the transforms to put into the file, and a warning of those left out."""
    if not isinstance(wanted, (bool, type(None))):
        raise TypeError("transforms must be True or False; the transforms are those of env=")
    if wanted and env is None:
        raise InvalidInputError("transforms=True takes the transforms from env=; pass that too")
    found = torchrl.observation_transforms(env, tensordict_keys(model)[0])
    hidden = torchrl.norms_in_workers(env)
    if wanted and hidden:
        raise InvalidInputError(
            f"the {', '.join(hidden)} of env= lies in its workers, out of reach. Pass a single "
            "environment that has the same statistics."
        )
    if wanted:
        return [torchrl.frozen(transform) for transform in found], []
    names = ", ".join([*hidden, *(type(transform).__name__ for transform in found)])
    warning = (
        f"env= changes the policy's inputs with {names}, which the file leaves out. Pass "
        "transforms=True to put that into the file, or transforms=False if you apply it yourself."
    )
    return [], [warning] if names and wanted is None else []


def _has_members_first(model: nn.Module, example: Example, teams: list[TeamWeights]) -> bool:
    """Whether the input is [members, batch, ...], as an ensemble's may be."""
    rows, first = example.given_rows, next(iter(example.tensors.values()))
    is_team_size = any(len(team.weights) == rows for team in teams)
    if not is_team_size or example.arguments.tensordict.keys or first.dim() < 3:
        return False
    return trace(model, example.arguments.build(example.with_rows(rows + 1))).failure is not None


class _Exporter:
    """One export, from the model's private copy to the file's checked content."""

    def __init__(
        self,
        request: _Request,
        isolation: Isolation,
        model: nn.Module,
        given: Inputs,
        env: Any,
        transforms: list[nn.Module],
    ) -> None:
        self.request, self.isolation = request, isolation
        self.trace = trace(model, given)
        resolved = self.trace.resolved
        if resolved.lazy:
            raise InvalidInputError(
                "the model is lazy, so it has no weights to export; run it once first"
            )
        example = make_example(model, given, self.trace, env, transforms)
        self.teams = find_members(self.trace, request.agent.team) if request.agent else []
        if _has_members_first(model, example, self.teams):
            example = make_example(model, replace(given, batch_dim=1), self.trace, env, transforms)
        self.example = example
        self.reference = FlatModel(model, transforms, example)
        model, self.has_stores = _traceable(model, resolved.root)
        self.unstacked = FlatModel(model, list(map(torchrl.traceable, transforms)), example)
        self.unstacked.looped = {len(team.weights) for team in self.teams}
        if self.has_stores:
            self.unstacked.looped |= {node.stack.size for node in resolved.nodes if node.stack}

    def run(self) -> tuple[bytes, list[str]]:
        """The file's content, and the warnings for the user."""
        if self.request.batch:
            return self._attempt(self.request.batch)
        try:
            return self._attempt(None)
        except ExportError as error:
            dynamic = error
        require_success(self.trace)  # if the input does not fit, this error is the clearer
        rows = self._working_batch()
        layer = batch_fixing_layer(self.unstacked)
        cause = f"{layer} fixes it." if layer else f"With a dynamic one, {dynamic.problem}"
        raise ExportError(
            "only a fixed batch can be exported, so nothing was written: pass batch=, such as "
            f"batch={rows}. {cause}"
        )

    def _working_batch(self) -> int:
        """A fixed batch size that exports. Raises if none does: the batch is not the cause then."""
        if self.example.given_rows > 1:
            with suppress(ExportError):
                self._attempt(1)
                return 1
        self._attempt(self.example.given_rows)
        return self.example.given_rows

    def _attempt(self, batch: int | None) -> tuple[bytes, list[str]]:
        request, flat = self.request, self.unstacked
        with as_export_error("the forward failed", self.reference), protected(self.isolation):
            episodes = record_episodes(self.reference, batch)
        step, backend = episodes[0][0], request.backend
        named = require_outputs(request.outputs, step)
        if request.agent:
            program, cautions = slice_agent(request.agent, flat, self.teams, step, named, batch)
        else:
            program, cautions = whole_program(flat, step, named), []
            if self.has_stores:  # and templates, whose own weights may be on meta
                program = prune(flat, program, step, batch)
        traced = program.select(self.example.for_tracing(batch), program.inputs)
        with as_export_error(f"torch cannot export this model to {backend.name}", flat):
            axes = program.batch_axes(self.example.dynamic_axes(batch))
            content = backend.convert(program, traced, axes)
        verify(backend, content, program, episodes, flat)
        return content, cautions


def _traceable(original: nn.Module, root: Node) -> tuple[nn.Module, bool]:
    """The model to trace, and whether it has kept its stores.

    A hand-made ensemble cannot run un-stacked, so its own forward is traced, with vmap as a loop.
    """
    unstacker = Unstacker()
    model = unstacker.build(root)
    modules = list(unstacker.modules.values())
    if has_stores := any(isinstance(module, Unrunnable) for module in modules):
        if is_loss(original):
            raise InvalidInputError(
                f"cannot export a loss ({type(model).__name__}). Export its actor, or a member "
                "from extract()."
            )
        copier = Copier(lambda tensor: tensor)
        model, modules = copier.copy(original), copier.modules
    for module in modules:
        torchrl.make_traceable(module)
        unlock_store(module)
    return model, has_stores
