"""Checks a file against the original team, in closed loop if the team is recurrent."""

from __future__ import annotations

import inspect
from contextlib import suppress

import torch
from torch import Tensor

from vmapinfo._export.arguments import Tensors
from vmapinfo._export.backends import Backend
from vmapinfo._export.errors import ExportError, as_export_error, nondeterministic_layer
from vmapinfo._export.program import FlatModel, Program, Sample
from vmapinfo._integrations.torchrl.exporting import NEXT, is_reset_flag
from vmapinfo._resolve.describe import key_text

Episode = list[Sample]

_STEPS, _RESET_AT = 6, 3
_TOLERANCE = {torch.float16: 2e-2, torch.bfloat16: 5e-2}
_DEFAULT_TOLERANCE = 1e-3


def record_episodes(team: FlatModel, batch: int | None) -> list[Episode]:
    """What the team does at each batch size. Also adds any missing state to the example."""
    _add_missing_state(team)
    example = team.example
    return [_episode(team, example.with_rows(rows)) for rows in example.checked_rows(batch)]


def _add_missing_state(team: FlatModel) -> None:
    """Without a state, a recurrent module starts from zeros; the file would do so every step."""
    example = team.example
    missing = [key for key in team.in_keys if key_text(key) not in example.tensors]
    if missing and example.arguments.tensordict.keys:
        outputs = team.sample(example.with_rows(example.given_rows)).outputs
        for key in missing:
            if (state := outputs.get(NEXT + key_text(key))) is not None:
                example.add_state(key, state)


def _episode(team: FlatModel, first: Tensors) -> Episode:
    steps = [team.sample(first)]
    if states := steps[0].states:
        for at in range(1, _STEPS):
            inputs = {name: _input_at_step(name, tensor, at) for name, tensor in first.items()}
            steps.append(team.sample(inputs | _fed_back(states, steps[-1].outputs, first, at)))
    return steps


def _input_at_step(name: str, tensor: Tensor, at: int) -> Tensor:
    """An input at a later step. At the reset, every other row starts a new episode."""
    if is_reset_flag(name):
        flags = torch.zeros_like(tensor)
        flags[::2] = at == _RESET_AT
        return flags
    tensor = tensor.roll(at, 0) if tensor.dim() else tensor
    return tensor + torch.rand_like(tensor) / 4 if tensor.is_floating_point() else tensor


def _fed_back(states: list[str], outputs: Tensors, inputs: Tensors, at: int) -> Tensors:
    """The states for step ``at``. A model without a reset flag is reset by states of zeros."""
    if at == _RESET_AT and not any(map(is_reset_flag, inputs)):
        return {name: torch.zeros_like(outputs[NEXT + name]) for name in states}
    return {name: outputs[NEXT + name] for name in states}


def verify(
    backend: Backend, content: bytes, program: Program, episodes: list[Episode], model: FlatModel
) -> None:
    """Raises unless the file, fed with its own state, does what the team did."""
    failing = "the exported graph does not load or run"
    with as_export_error(failing, model):
        run = backend.load(content)
    for episode in episodes:
        states = [name for name in episode[0].states if name in program.inputs]
        got: Tensors = {}
        for at, step in enumerate(episode):
            feed = program.select(step.inputs, program.inputs)
            if at:
                feed |= _fed_back(states, got, step.inputs, at)
            with as_export_error(failing, model):
                got = run(feed)
            for name, wanted in program.select(step.outputs, program.outputs).items():
                if not _matches(got[name], wanted):
                    raise _mismatch(name, step, at, model)


def _matches(got: Tensor, wanted: Tensor) -> bool:
    tolerance = _TOLERANCE.get(wanted.dtype, _DEFAULT_TOLERANCE)
    return got.shape == wanted.shape and torch.allclose(
        got.double(), wanted.double(), tolerance, tolerance / 10, equal_nan=True
    )


def _flag_hint(model: FlatModel) -> str:
    with suppress(ValueError, TypeError):  # a forward that is not Python has no signature
        if "deterministic" in inspect.signature(model.model.forward).parameters:
            return " Try input_kwargs={'deterministic': True}."
    return ""


def _mismatch(name: str, step: Sample, at: int, model: FlatModel) -> ExportError:
    rows = model.example.rows(step.inputs)
    where = f"{name!r} at batch size {rows}"
    if at:
        where += f", in step {at + 1} of an episode"
    cause = "Does the forward draw random numbers, keep state, or branch on its inputs?"
    with as_export_error("the un-stacked model does not run", model):
        layer = nondeterministic_layer(model, step.inputs)
    if layer:
        cause = f"{layer} draws random numbers or keeps state outside of its inputs."
        cause += _flag_hint(model)
    return ExportError.of(f"the exported graph does not match the model in {where}", cause)
