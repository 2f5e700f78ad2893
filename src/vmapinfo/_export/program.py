"""A model as a function from named tensors to named tensors, which is what a file holds."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.tensordicts import is_tensordict
from vmapinfo._compat.vmap import vmap_as_loop
from vmapinfo._export.agent_axis import NOBODY, AgentIndex, Parts
from vmapinfo._export.arguments import Tensors, numbered
from vmapinfo._export.example import Example
from vmapinfo._integrations.torchrl.exporting import NEXT, apply_transform
from vmapinfo._resolve.describe import key_text, tensordict_keys
from vmapinfo._trace.values import survey


class Sample(NamedTuple):
    """What the whole team was given in one call, and what it returned."""

    inputs: Tensors
    outputs: Tensors

    @property
    def states(self) -> list[str]:
        """The inputs that the model also writes for its next step."""
        shapes = {name: tensor.shape for name, tensor in self.outputs.items()}
        return [name for name, x in self.inputs.items() if shapes.get(NEXT + name) == x.shape]


class FlatModel(nn.Module):
    """Runs the transforms and then the model, on one tensor for each of the example's inputs."""

    def __init__(self, model: nn.Module, transforms: list[nn.Module], example: Example) -> None:
        super().__init__()
        self.model, self.transforms, self.example = model, nn.ModuleList(transforms), example
        self.in_keys, self.out_keys = tensordict_keys(model)
        self.chosen: list[str] = []  # the outputs that forward returns
        self.looped: set[int] = set()  # a vmap of such a size runs as a loop
        self.training = False

    def train(self, mode: bool = True) -> FlatModel:
        """An exporter must not run the user's train(), which may change weights."""
        return self

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = self._named_outputs(dict(zip(self.example.tensors, tensors, strict=True)))
        return tuple(outputs[name] for name in self.chosen)

    def sample(self, inputs: Tensors) -> Sample:
        """One call, on copies: a forward may write to its inputs, and reuse its outputs."""
        outputs = self._named_outputs({name: tensor.clone() for name, tensor in inputs.items()})
        return Sample(inputs, {name: tensor.clone() for name, tensor in outputs.items()})

    def _named_outputs(self, inputs: Tensors) -> Tensors:
        given = self.example.arguments.build(inputs)
        args = given.args
        for transform in self.transforms:
            args = (apply_transform(transform, *args),)
        with vmap_as_loop(self.looped) if self.looped else nullcontext():
            result = self.model(*args, **given.kwargs)
        if isinstance(result, torch.distributions.Distribution):
            raise InvalidInputError(
                "the model returns a distribution; return its mode or parameters instead"
            )
        keys = list(self.out_keys)
        if keys and is_tensordict(result):  # a policy need not declare what it writes under next
            written = [key for key in result.keys(True, True) if key_text(key) not in inputs]
            keys += [key for key in written if key_text(key).startswith(NEXT)]
        found = survey(result, list(dict.fromkeys(keys)))[1]
        if not found:
            raise InvalidInputError("the model returns no tensor, so there is nothing to export")
        named: Tensors = {}
        for (name, tensor), default in zip(found, numbered("output", len(found)), strict=True):
            name = name or default
            while name in named or name in inputs:
                name += "_out"
            named[name] = tensor
        return named


class WithoutGradientTaps(TorchFunctionMode):
    """Skips a forward's calls that only serve a later backward pass, which a file never has."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward):
            raise InvalidInputError(
                "the forward computes gradients, which a file cannot do. Export a layer or a "
                "method that gives the outputs without them."
            )
        if func is Tensor.register_hook:
            return RemovableHandle(OrderedDict())
        return None if func is Tensor.retain_grad else func(*args, **(kwargs or {}))


@dataclass
class Program:
    """A module from tensors to tensors, with their names and their parts of the team's tensors."""

    module: nn.Module
    inputs: Parts
    outputs: Parts
    index: AgentIndex = NOBODY

    def batch_axes(self, team: dict[str, int | None]) -> list[int | None]:
        """Where the module's inputs have their batch, given where the team's have it."""
        pairs = [(team[name], lost) for name, lost in self.inputs.items()]
        return [at - 1 if at and lost and lost.dim < at else at for at, lost in pairs]

    def select(self, team: Tensors, parts: Parts) -> Tensors:
        """The module's ``inputs`` or ``outputs``, out of the team's."""
        return {
            name: self.index.own(team[name], axis).clone(memory_format=torch.contiguous_format)
            for name, axis in parts.items()
        }


def whole_program(flat: FlatModel, team: Sample, named: list[str]) -> Program:
    states = [name for name in team.outputs if name.startswith(NEXT)]
    flat.chosen = list(dict.fromkeys([*(named or team.outputs), *states]))
    return Program(flat, dict.fromkeys(team.inputs), dict.fromkeys(flat.chosen))


def require_outputs(names: list[str], team: Sample) -> list[str]:
    if ".".join(names) in team.outputs:  # one nested key, given without a list around it
        return [".".join(names)]
    for name in names:
        if name not in team.outputs:
            raise InvalidInputError(
                f"outputs names {name!r}, but the model's outputs are {list(team.outputs)}"
            )
    return names
