"""The example that a model is traced with and checked on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError, VmapinfoError
from vmapinfo._compat.tensordicts import is_tensordict
from vmapinfo._export.arguments import Arguments, Tensors
from vmapinfo._integrations.torchrl.exporting import before_transforms
from vmapinfo._resolve.describe import key_text, takes_tensordict, tensordict_keys
from vmapinfo._trace import Trace
from vmapinfo._trace.inputs import Inputs

# The exporter takes a size of 1 for a constant, so it sees 2 rows; the checks use others.
_TRACED_ROWS, _CHECKED_ROWS = 2, (1, 5)
_MAX_ROWS = 1024  # the file is also checked on the example, up to this many rows


@dataclass
class Example:
    """The whole team's inputs, under their names in the file."""

    arguments: Arguments
    tensors: Tensors
    batch_axes: dict[str, int | None]  # None for an input that has no batch
    given_rows: int  # the batch size of the user's own example
    actions: list[str]  # the environment's action keys, if any

    def with_rows(self, rows: int) -> Tensors:
        return {
            name: _with_rows(tensor, self.batch_axes[name], rows)
            for name, tensor in self.tensors.items()
        }

    def for_tracing(self, batch: int | None) -> Tensors:
        return self.with_rows(batch or _TRACED_ROWS)

    def checked_rows(self, batch: int | None) -> list[int]:
        return [batch] if batch else list(dict.fromkeys((*_CHECKED_ROWS, self.rows(self.tensors))))

    def rows(self, tensors: Tensors) -> int:
        """The batch size of the team's inputs."""
        return next(tensors[n].shape[dim] for n, dim in self.batch_axes.items() if dim is not None)

    def dynamic_axes(self, batch: int | None) -> dict[str, int | None]:
        return dict.fromkeys(self.batch_axes) if batch else self.batch_axes

    def add_state(self, key: Any, like: Tensor) -> None:
        """Adds zeros under a key of the model's TensorDict."""
        name = key_text(key)
        self.tensors[name] = like.new_zeros(self.rows(self.tensors), *like.shape[1:])
        self.arguments.tensordict.keys[name], self.batch_axes[name] = key, 0


def make_example(
    model: nn.Module, given: Inputs, run: Trace, env: Any, transforms: list[nn.Module]
) -> Example:
    """``run`` is the model's trace on ``given``."""
    if given.sizes:  # only a run that works shows the dtypes
        require_success(run)
    zeros = [torch.zeros(s.shape, dtype=s.dtype, device=s.device) for s in run.specs]
    args, kwargs = given.arrange(model, zeros, given.args, given.kwargs)
    wanted = tensordict_keys(model)[0] if takes_tensordict(model) else []
    args, kwargs = _in_a_tensordict(wanted, args, kwargs)
    if transforms:
        step, wanted = before_transforms(env, args[0], transforms, wanted)
        args = (step,)
    arguments = Arguments(args, kwargs, wanted, unnamed=given.keys)
    dim = given.batch_dim
    shapes = [tensor.shape for tensor in arguments.tensors.values() if tensor.dim() > dim]
    if not (shapes and (rows := shapes[0][dim])):
        raise InvalidInputError(
            "the inputs must hold a tensor with a batch dimension first, alone or in a dict, a "
            "list or a TensorDict. Anything else is a constant in the file"
        )
    dims = {name: _batch_axis(x.shape, rows, dim) for name, x in arguments.tensors.items()}
    dims |= dict.fromkeys(arguments.tensordict.keys, 0)
    actions = [key_text(key) for key in getattr(env, "action_keys", ())]
    example = Example(arguments, arguments.tensors, dims, min(rows, _MAX_ROWS), actions)
    example.tensors = example.with_rows(min(max(rows, *_CHECKED_ROWS), _MAX_ROWS))
    if given.made_up:
        own = Arguments((), given.kwargs, []).tensors
        for name in [name for name in example.tensors if name not in own]:
            example.tensors[name] = _randomized(name, example.tensors[name])
    return example


def require_success(run: Trace) -> None:
    if run.failure:
        raise VmapinfoError(f"cannot export: {run.failure.message}") from run.failure.error


def _in_a_tensordict(
    keys: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A TensorDictModule also takes its keys as tensors, but then returns them without names."""
    if not keys or len(args) > len(keys) or not all(isinstance(arg, Tensor) for arg in args):
        return args, kwargs
    from tensordict import TensorDict

    keywords = {key_text(key).replace(".", "_"): key for key in keys}
    entries = dict(zip(keys, args, strict=False))
    entries |= {keywords[name]: value for name, value in kwargs.items() if name in keywords}
    if not entries or any(map(is_tensordict, entries.values())):
        return args, kwargs
    return (TensorDict(entries),), {n: value for n, value in kwargs.items() if n not in keywords}


def _batch_axis(shape: torch.Size, rows: int, likeliest: int) -> int | None:
    """Where an input has the batch: a GRU's state has it second, and an attention mask not at all.

    A size of 1 in the place of the batch is taken to broadcast.
    """
    dims = [dim for dim, size in enumerate(shape) if size == rows]
    if likeliest in dims or (not dims and shape[likeliest : likeliest + 1] == (1,)):
        return likeliest
    return next((dim for dim in dims if dim <= 1 and dim < len(shape) - 1), None)


def _with_rows(tensor: Tensor, dim: int | None, rows: int) -> Tensor:
    """A copy with repeated or dropped rows."""
    if dim is None:
        return tensor.detach().clone()
    return tensor.detach().index_select(dim, torch.arange(rows) % tensor.shape[dim]).contiguous()


def _randomized(name: str, tensor: Tensor) -> Tensor:
    """Random values for a made-up input, since zeros and full masks would hide most mismatches."""
    if tensor.is_floating_point():
        return torch.rand_like(tensor)
    if tensor.dtype is torch.uint8:
        return torch.randint_like(tensor, 256)
    if tensor.dtype is torch.bool and "mask" in name and tensor.dim() > 1:
        draws = torch.rand(tensor.shape, device=tensor.device)
        return draws >= draws.median(-1, keepdim=True).values  # never an empty choice
    return tensor
