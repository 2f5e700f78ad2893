"""Checks the ways of giving inputs, and makes up inputs from sizes or an environment."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.compat.tensordicts import is_tensordict, tensordict_leaves
from vmapinfo.errors import UnfitError
from vmapinfo.layer import Shape
from vmapinfo.resolve.describe import is_tensordict_module, tensordict_keys
from vmapinfo.resolve.node import Resolved
from vmapinfo.trace.skip.specs import Spec, contiguous

_SIZE_FORMS = (
    "a shape with its batch dimension, such as (8, 3, 4); a list of shapes for several inputs; "
    "or a dict of shapes by key"
)
_MAX_GUESSED_INPUTS = 3

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Inputs:
    """Real arguments, or sizes to make some from. ``keys`` name the sizes, if anything does."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    sizes: tuple[Shape, ...] = ()
    keys: tuple[Any, ...] = ()
    dtypes: tuple[torch.dtype | None, ...] = ()

    def candidates(self, resolved: Resolved) -> Iterator[list[Spec]]:
        """The made-up inputs to try. With an Embedding in the model, any of them may be ids."""
        floats = [s.tensor for s in resolved.slots if s.tensor.is_floating_point() and not s.packed]
        weights = [s.tensor for s in resolved.slots if s.role == "param"]
        dtype = next((t.dtype for t in (*weights, *floats) if t.is_floating_point()), None)
        device = (weights or floats)[0].device if weights or floats else torch.get_default_device()
        embeds = [
            _is_embedding(node.module)
            for node in resolved.nodes
            if any(slot.role == "param" for slot in node.slots)
        ]
        options = []
        for position, chosen in enumerate(self.dtypes):
            guesses = [dtype or torch.get_default_dtype()]
            if any(embeds) and position < _MAX_GUESSED_INPUTS:
                guesses.insert(0 if embeds[0] and position == 0 else 1, torch.int64)
            options.append([chosen] if chosen else guesses)
        for dtypes in itertools.product(*options):
            yield [contiguous(*pair, device) for pair in zip(self.sizes, dtypes, strict=True)]

    def arrange(self, model: nn.Module, made: list[Tensor], args: Any, kwargs: Any) -> Arguments:
        if not made:
            return args, kwargs
        in_keys = tensordict_keys(model)[0]
        if is_tensordict_module(model):
            keys = self.keys or in_keys
            if len(keys) != len(made):
                raise UnfitError(
                    f"input_size has {len(made)} shape(s), but the model reads the keys "
                    f"{in_keys or 'of a TensorDict'}. Give input_size={{key: shape}} for each."
                )
            return (_tensordict(keys, made),), kwargs
        if any(isinstance(key, tuple) for key in self.keys):
            return (_tensordict(self.keys, made),), kwargs
        if self.keys:
            return (), {**dict(zip(self.keys, made, strict=True)), **kwargs}
        return tuple(made), kwargs


def _is_embedding(module: nn.Module | None) -> bool:
    name = (
        getattr(module, "original_name", "")
        if isinstance(module, torch.jit.ScriptModule)
        else type(module).__name__
    )
    return isinstance(module, (nn.Embedding, nn.EmbeddingBag)) or name in (
        "Embedding",
        "EmbeddingBag",
    )


def _tensordict(keys: Sequence[Any], tensors: list[Tensor]) -> Any:
    from tensordict import TensorDict

    leading = {tensor.shape[:1] if tensor.dim() > 1 else () for tensor in tensors}
    return TensorDict(
        dict(zip(keys, tensors, strict=True)), leading.pop() if len(leading) == 1 else ()
    )


def make_up(spec: Spec, allocate_ids: bool = True) -> Tensor:
    """Floats in [0, 1) from a generator of their own; zeros for ids, which any table has."""
    if spec.dtype.is_floating_point and spec.dtype.itemsize > 1 and spec.device.type != "meta":
        generator = torch.Generator().manual_seed(0)
        return torch.rand(spec.shape, generator=generator, dtype=spec.dtype, device="cpu").to(
            spec.device
        )
    fill: Callable[..., Tensor] = torch.ones if spec.dtype is torch.bool else torch.zeros
    shape = spec.shape if allocate_ids or not prod(spec.shape) else ()
    return fill(shape, dtype=spec.dtype, device=spec.device).expand(spec.shape)


def parse_inputs(
    args: tuple[Any, ...], input_size: Any, dtypes: Any, input_kwargs: Any, env: Any
) -> Inputs | None:
    ways = {"inputs": bool(args), "input_size": input_size is not None, "env": env is not None}
    if sum(ways.values()) > 1:
        given = " and ".join(name for name, used in ways.items() if used)
        raise UnfitError(f"{given} were given together; pass only one of them")
    if dtypes is not None and input_size is None:
        raise UnfitError("dtypes describes the inputs made from input_size; pass input_size too")
    if input_kwargs is not None and not (
        isinstance(input_kwargs, Mapping) and all(isinstance(key, str) for key in input_kwargs)
    ):
        raise TypeError("input_kwargs must be a dict of the forward's keyword arguments")
    kwargs = dict(input_kwargs or {})
    if input_size is not None:
        keys, sizes = _parse_sizes(input_size)
        return Inputs((), kwargs, sizes, keys, _parse_dtypes(dtypes, keys, len(sizes)))
    if env is not None:
        return Inputs((_step_of(env),), kwargs)
    return Inputs(args, kwargs) if args or input_kwargs is not None else None


def _parse_sizes(input_size: Any) -> tuple[tuple[Any, ...], tuple[Shape, ...]]:
    if not isinstance(input_size, (Mapping, tuple, list)) or is_tensordict(input_size):
        raise TypeError(f"input_size must be {_SIZE_FORMS}; got {type(input_size).__name__}")
    if not input_size:
        raise UnfitError(f"input_size is empty; it must be {_SIZE_FORMS}")
    if isinstance(input_size, Mapping):
        return tuple(input_size), tuple(map(_parse_shape, input_size.values()))
    several = all(isinstance(item, (tuple, list)) for item in input_size)
    return (), tuple(map(_parse_shape, input_size if several else [input_size]))


def _parse_shape(shape: Any) -> Shape:
    if not isinstance(shape, (tuple, list)) or not all(
        isinstance(size, Integral) and not isinstance(size, bool) for size in shape
    ):
        raise TypeError(f"input_size must hold whole numbers, as in (8, 3, 4); got {shape!r}")
    if any(size < 1 for size in shape):
        raise UnfitError(f"input_size must hold positive sizes, the batch too; got {tuple(shape)}")
    return tuple(map(int, shape))


def _parse_dtypes(dtypes: Any, keys: tuple[Any, ...], count: int) -> tuple[torch.dtype | None, ...]:
    if isinstance(dtypes, Mapping):
        if unknown := [key for key in dtypes if key not in keys]:
            raise UnfitError(f"dtypes names {unknown[0]!r}, which is not a key of input_size")
        dtypes = [dtypes.get(key) for key in keys]
    listed = tuple(dtypes) if isinstance(dtypes, (tuple, list)) else (dtypes,) * count
    if not all(dtype is None or isinstance(dtype, torch.dtype) for dtype in listed):
        raise TypeError(f"dtypes must be a torch.dtype, or one for each input; got {dtypes!r}")
    if len(listed) != count:
        raise UnfitError(f"dtypes has {len(listed)} entries, but input_size has {count} shape(s)")
    return listed


def _step_of(env: Any) -> Any:
    """One step's data, made from the specs: the environment is neither reset nor stepped."""
    if not hasattr(type(env), "fake_tensordict"):
        raise TypeError(
            f"env must be a TorchRL environment, not {type(env).__name__}; "
            "wrap a Gym one in torchrl.envs.GymWrapper"
        )
    step = env.fake_tensordict().clone()
    for key, tensor in tensordict_leaves(step):
        if tensor.dtype is torch.bool and "mask" in key:
            tensor.fill_(True)  # a policy cannot choose among no actions
    return step
