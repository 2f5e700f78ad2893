"""The ways of giving inputs: checks them, changes their batch size, and makes some up."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.containers import contents
from vmapinfo._compat.tensordicts import is_tensor_collection, is_tensordict, tensordict_leaves
from vmapinfo._compat.tensors import is_dense
from vmapinfo._integrations.torchrl.envs import env_batch
from vmapinfo._isolate.copier import Copier
from vmapinfo._isolate.generators import generators_restored
from vmapinfo._isolate.sandbox import require_plain_call
from vmapinfo._resolve import resolve
from vmapinfo._resolve.describe import key_text, takes_tensordict, tensordict_keys
from vmapinfo._resolve.models import LooseStack
from vmapinfo._resolve.tree import Resolved
from vmapinfo._summary.layer import Shape
from vmapinfo._trace.placeholder import Spec, contiguous

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
BatchDims = tuple[int | None, ...]  # for each of ``batch_shapes``; None for one without a batch

_MAX_GUESSED_INPUTS = 3
_EMBEDDINGS = ("Embedding", "EmbeddingBag")
_SIZE_FORMS = (
    "a shape with its batch dimension, such as (8, 3, 4); a list of shapes for several inputs; "
    "or a dict of shapes by key"
)


@dataclass(eq=False, repr=False)
class Inputs:
    """Real arguments, or sizes to make some from. ``keys`` name the sizes, if anything does."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    sizes: tuple[Shape, ...] = ()
    keys: tuple[Any, ...] = ()
    dtypes: tuple[torch.dtype | None, ...] = ()
    from_env: bool = False  # args has one step, made from an environment's specs
    batch_dim: int = 0
    expanded: bool = False  # a batch with stride 0 stands for one with memory for every row

    @property
    def made_up(self) -> bool:
        """Whether the values are ours, not the user's."""
        return self.from_env or bool(self.sizes)

    @property
    def declares_its_batch(self) -> bool:
        """Whether all inputs are TensorDicts that have just one batch dimension."""
        return not self.sizes and all(
            is_tensor_collection(part) and part.batch_dims == 1 for part in self._batches()[1]
        )

    def batch_shapes(self) -> list[Shape]:
        """The sizes, and then the shapes of the given tensors and TensorDicts."""
        return [*self.sizes, *(tuple(part.shape) for part in self._batches()[1])]

    def usual_batch_dims(self) -> BatchDims:
        """``batch_dim`` of each input. Raises InvalidInputError if their sizes there disagree."""
        shapes, dim = self.batch_shapes(), self.batch_dim
        batch = _batch_of(shapes, dim)
        return tuple(dim if shape[dim] == batch else None for shape in shapes)

    def batch_along(self, dims: BatchDims) -> int:
        pairs = zip(self.batch_shapes(), dims, strict=True)
        return next(shape[dim] for shape, dim in pairs if dim is not None)

    def at_batch(self, batch: int, dims: BatchDims) -> Inputs:
        """The same inputs at another batch size: their first row, repeated in its own memory."""
        (given, parts), copier = self._batches(), Copier(lambda tensor: tensor)
        for part, dim in zip(parts, dims[len(self.sizes) :], strict=True):
            if dim is not None:
                row = part[(*[slice(None)] * dim, slice(1))]
                copier.substitute(part, row.expand(_resized(part.shape, dim, batch)))
        args, kwargs = copier.copy(given)
        sizes = tuple(_resized(*pair, batch) for pair in zip(self.sizes, dims, strict=False))
        return replace(self, args=args, kwargs=kwargs, sizes=sizes, expanded=True)

    def _batches(self) -> tuple[Arguments, list[Any]]:
        """The given arguments, and each tensor or TensorDict in them once."""
        given = self._batched_args(), self.kwargs
        return given, list({id(part): part for part in _batches_in(given)}.values())

    def _batched_args(self) -> tuple[Any, ...]:
        is_lone_step = self.from_env and not self.args[0].batch_dims
        return (self.args[0].unsqueeze(0),) if is_lone_step else self.args

    def guess_specs(self, resolved: Resolved) -> Iterator[list[Spec]]:
        """The made-up inputs to try, one list for each guess at their dtypes."""
        return _guess_specs(resolved, self.sizes, self.dtypes) if self.sizes else iter([[]])

    def for_real(self, model: nn.Module, specs: list[Spec]) -> Arguments:
        """The arguments of a run without a tracer. They are not copies."""
        made = [make_up(spec, seed) for seed, spec in enumerate(specs)]
        subject = model.template if isinstance(model, LooseStack) else model
        return self.arrange(subject, made, self.args, self.kwargs)

    def arrange(self, model: nn.Module, made: list[Tensor], args: Any, kwargs: Any) -> Arguments:
        """The forward's arguments, from the tensors ``made`` and copies of the given ones."""
        return _as_arguments(model, self.keys, made, kwargs) if made else (args, kwargs)


def parse_inputs(
    args: tuple[Any, ...],
    input_size: Any,
    dtypes: Any,
    input_kwargs: Any,
    env: Any,
    model: nn.Module | None = None,
) -> Inputs | None:
    """None if no inputs were given. With ``model``, a step gains the keys that a loss reads."""
    ways = {"inputs": bool(args), "input_size": input_size is not None, "env": env is not None}
    if sum(ways.values()) > 1:
        given = " and ".join(name for name, used in ways.items() if used)
        raise InvalidInputError(f"{given} were given together; pass only one of them")
    if dtypes is not None and input_size is None:
        raise InvalidInputError(
            "dtypes describes the inputs made from input_size; pass input_size too"
        )
    if input_kwargs is not None and not (
        isinstance(input_kwargs, Mapping) and all(isinstance(key, str) for key in input_kwargs)
    ):
        raise TypeError("input_kwargs must be a dict of the forward's keyword arguments")
    kwargs = dict(input_kwargs or {})
    if any(ways.values()) or input_kwargs is not None:
        require_plain_call()
    if env is not None:
        with generators_restored():  # an environment may draw numbers to work out its specs
            step = env_batch(env, model)
        if model is not None:
            step = _moved(step, _device_of(_telling_weights(resolve(model))))
        return Inputs((step,), kwargs, from_env=True)
    batch_dim = int(model is not None and vars(model).get("batch_first") is False)
    if input_size is not None:
        keys, sizes = _parse_sizes(input_size)
        chosen = _parse_dtypes(dtypes, keys, len(sizes))
        return Inputs((), kwargs, sizes, keys, chosen, batch_dim=batch_dim)
    return Inputs(args, kwargs, batch_dim=batch_dim) if args or input_kwargs is not None else None


def _moved(step: Any, device: torch.device) -> Any:
    """A collector moves an environment's steps to the policy's device."""
    is_there = all(tensor.device == device for _, tensor in tensordict_leaves(step))
    return step if is_there or device.type == "meta" else step.to(device, non_blocking=False)


def _parse_sizes(input_size: Any) -> tuple[tuple[Any, ...], tuple[Shape, ...]]:
    if not isinstance(input_size, (Mapping, tuple, list)) or is_tensordict(input_size):
        raise TypeError(f"input_size must be {_SIZE_FORMS}; got {type(input_size).__name__}")
    if not input_size:
        raise InvalidInputError(f"input_size is empty; it must be {_SIZE_FORMS}")
    if isinstance(input_size, Mapping):
        if odd := [key for key in input_size if not isinstance(key, (str, tuple))]:
            raise TypeError(f"the keys of input_size must be names, or tuples of them: {odd[0]!r}")
        return tuple(input_size), tuple(map(_parse_shape, input_size.values()))
    several = all(isinstance(item, (tuple, list)) for item in input_size)
    return (), tuple(map(_parse_shape, input_size if several else [input_size]))


def _parse_shape(shape: Any) -> Shape:
    if not isinstance(shape, (tuple, list)) or not all(
        isinstance(size, Integral) and not isinstance(size, bool) for size in shape
    ):
        raise TypeError(f"input_size must hold whole numbers, as in (8, 3, 4); got {shape!r}")
    if any(size < 1 for size in shape):
        raise InvalidInputError(
            f"input_size must hold positive sizes, the batch too; got {tuple(shape)}"
        )
    return tuple(map(int, shape))


def _parse_dtypes(dtypes: Any, keys: tuple[Any, ...], count: int) -> tuple[torch.dtype | None, ...]:
    if isinstance(dtypes, Mapping):
        names, named = list(map(key_text, keys)), {key_text(k): v for k, v in dtypes.items()}
        if unknown := [key for key in dtypes if key_text(key) not in names]:
            raise InvalidInputError(
                f"dtypes names {unknown[0]!r}, which is not a key of input_size"
            )
        dtypes = [named.get(name) for name in names]
    listed = tuple(dtypes) if isinstance(dtypes, (tuple, list)) else (dtypes,) * count
    if not all(dtype is None or isinstance(dtype, torch.dtype) for dtype in listed):
        raise TypeError(f"dtypes must be a torch.dtype, or one for each input; got {dtypes!r}")
    if len(listed) != count:
        raise InvalidInputError(
            f"dtypes has {len(listed)} entries, but input_size has {count} shape(s)"
        )
    return listed


def _batches_in(value: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """The outermost tensors and TensorDicts that have dimensions."""
    if isinstance(value, Tensor) and not is_dense(value):
        raise InvalidInputError(
            "the batch of a sparse, nested or quantized input cannot be changed; give dense inputs"
        )
    if isinstance(value, Tensor) or (is_tensor_collection(value) and value.batch_dims):
        if value.shape:
            yield value
    elif id(value) not in above:
        for _, part in contents(value) or ():
            yield from _batches_in(part, (*above, id(value)))


def _batch_of(shapes: Iterable[Shape], dim: int) -> int:
    """The size that all shapes have at ``dim``. A size of 1 beside it is taken to broadcast."""
    listed = [list(shape) for shape in shapes]
    sizes = {shape[dim] if dim < len(shape) else 0 for shape in listed}
    if len(sizes) > 1:
        sizes.discard(1)
    if len(sizes) != 1 or 0 in sizes:
        given = ", ".join(map(str, listed)) or "no tensor"
        raise InvalidInputError(
            f"cannot tell the batch dimension of the inputs ({given}): every input needs the same "
            f"size in dimension {dim}. Wrap the model in a module that holds the other inputs"
        )
    return sizes.pop()


def _resized(shape: Shape, dim: int | None, size: int) -> Shape:
    return tuple(size if at == dim else old for at, old in enumerate(shape))


def _telling_weights(resolved: Resolved) -> list[Tensor]:
    """The weights that show what the inputs are like, the likeliest first."""
    params = [slot.tensor for slot in resolved.slots if slot.role == "param"]
    others = [slot.tensor for slot in resolved.slots if slot.role != "param"]
    return params + [tensor for tensor in others if _is_inexact(tensor.dtype)]


def _device_of(weights: list[Tensor]) -> torch.device:
    return weights[0].device if weights else torch.get_default_device()


def _guess_specs(
    resolved: Resolved, sizes: Sequence[Shape], dtypes: Sequence[torch.dtype | None]
) -> Iterator[list[Spec]]:
    """Likeliest first. With an Embedding in the model, any input without a dtype may be ids."""
    weights = _telling_weights(resolved)
    device, numbers = _device_of(weights), _number_dtypes(weights)
    layers = dict.fromkeys([slot.node for slot in resolved.slots if slot.role == "param"])
    embeds = [_is_embedding(node.module) for node in layers]
    options = []
    for position, chosen in enumerate(dtypes):
        guesses = numbers.copy() if position < _MAX_GUESSED_INPUTS else numbers[:1]
        if any(embeds) and position < _MAX_GUESSED_INPUTS:
            guesses.insert(0 if embeds[0] and position == 0 else 1, torch.int64)
        options.append([chosen] if chosen else guesses)
    for guess in itertools.product(*options):
        yield [contiguous(*pair, device) for pair in zip(sizes, guess, strict=True)]


def _as_arguments(
    model: nn.Module, keys: Sequence[Any], made: list[Tensor], kwargs: dict[str, Any]
) -> Arguments:
    """The tensors as the model takes them: in a TensorDict, by keyword, or in order."""
    in_keys = tensordict_keys(model)[0]
    if takes_tensordict(model):
        nested = [_nested_key(key, in_keys) for key in keys] or in_keys
        if len(nested) != len(made):
            raise InvalidInputError(
                f"input_size has {len(made)} shape(s), but the model reads the keys "
                f"{in_keys or 'of a TensorDict'}. Give input_size={{key: shape}} for each, "
                "or pass a batch or env="
            )
        return (_tensordict(nested, made),), kwargs
    if any(isinstance(key, tuple) or "." in key for key in keys):
        return (_tensordict([_nested_key(key, []) for key in keys], made),), kwargs
    if keys:
        return (), {**dict(zip(keys, made, strict=True)), **kwargs}
    return tuple(made), kwargs


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _number_dtypes(weights: Iterable[Tensor]) -> list[torch.dtype]:
    """The first weight's dtype. A model with complex weights may take real or complex inputs."""
    dtypes = list(filter(_is_inexact, dict.fromkeys([tensor.dtype for tensor in weights])))
    first = dtypes[0] if dtypes else torch.get_default_dtype()
    if first.is_complex:
        return [first, first.to_real()]
    return [first, *[dtype for dtype in dtypes if dtype.is_complex][:1]]


def _nested_key(key: Any, in_keys: list[Any]) -> Any:
    """Reads a dotted key as summaries print it, unless the model has it with the dots."""
    if not isinstance(key, str) or key in in_keys or "." not in key:
        return key
    return next((known for known in in_keys if key_text(known) == key), tuple(key.split(".")))


def _is_embedding(module: nn.Module | None) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return getattr(module, "original_name", "") in _EMBEDDINGS
    return (
        isinstance(module, (nn.Embedding, nn.EmbeddingBag)) or type(module).__name__ in _EMBEDDINGS
    )


def _tensordict(keys: Sequence[Any], tensors: list[Tensor]) -> Any:
    from tensordict import TensorDict

    leading = {tensor.shape[:1] if tensor.dim() > 1 else () for tensor in tensors}
    return TensorDict(
        dict(zip(keys, tensors, strict=True)), leading.pop() if len(leading) == 1 else ()
    )


def make_up(spec: Spec, seed: int = 0) -> Tensor:
    """Floats in [0, 1) from a generator of their own; zeros for ids, which any table has."""
    if _is_inexact(spec.dtype) and spec.dtype.itemsize > 1 and spec.device.type != "meta":
        generator = torch.Generator().manual_seed(seed)
        return torch.rand(spec.shape, generator=generator, dtype=spec.dtype, device="cpu").to(
            spec.device
        )
    fill: Callable[..., Tensor] = torch.ones if spec.dtype is torch.bool else torch.zeros
    return fill(spec.shape, dtype=spec.dtype, device=spec.device)
