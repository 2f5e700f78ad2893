"""Words a failed run: where it failed, why, and the cure for the common mistakes."""

from __future__ import annotations

import inspect
import linecache
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from traceback import extract_tb, walk_tb
from types import CodeType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import VmapinfoError
from vmapinfo._compat.modules import CONVOLUTIONS, RECURRENT_LAYERS
from vmapinfo._compat.tensordicts import is_tensordict, tensordict_leaves
from vmapinfo._integrations.torchrl.envs import is_env
from vmapinfo._resolve.candidates import stack_in_layer
from vmapinfo._resolve.describe import is_tensordict_module, key_text
from vmapinfo._resolve.tree import dtype_name
from vmapinfo._summary.failure import TraceError
from vmapinfo._summary.layer import Shape
from vmapinfo._summary.summary import Summary
from vmapinfo._trace.calls import FailedCall
from vmapinfo._trace.inputs import Inputs
from vmapinfo._trace.position import Position
from vmapinfo._trace.records import Stage

_MAX_SHAPES = 4
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_SET_DTYPE = "with input_size, set dtypes=."
_AUTOGRAD = (torch.autograd.grad, torch.autograd.backward, Tensor.register_hook)
_OF_GRAPHS = {"retain_grad", "grad_fn", "requires_grad"}  # written in C, so in no traceback
# For failures that no layer's settings explain. These only add advice to torch's own words.
_HINTS = {
    "Tensor, not tuple": "If that tuple is a shape, pass it as input_size=.",
    'the required "forward"': "Pass the method to run, as in summarize(model.encode, x).",
    "Expected more than 1 value per channel": "Use a larger batch, or call model.eval() first.",
    "shapes cannot be multiplied": "Check the input's last dimension.",
    "dimensions of batch2 tensor": "Check the input's last dimension.",
    "same dtype": "Check the input's dtype; with input_size, set dtypes=.",
    "expected scalar type": "Check the input's dtype; with input_size, set dtypes=.",
}


class Failure(NamedTuple):
    """A forward that raised ``error`` in the layer at ``path``."""

    path: str
    message: str
    error: Exception

    def throw(self, summary: Summary) -> NoReturn:
        """Raises it as a TraceError. ``summary`` has what was known by then."""
        error = TraceError(self.message)
        error.path, error.summary = self.path, summary
        raise error from self.error


def explain(
    error: Exception, position: Position, failed: list[FailedCall], inputs: Inputs
) -> Failure:
    _raise_hidden_interrupt(error)
    if position.stage is not Stage.FORWARD:
        path = position.backward_path if position.stage is Stage.BACKWARD else ""
        where = f" after reaching {path}" if path else ""
        why = f"{type(error).__name__}: {str(error).strip().rstrip('.')}"
        return Failure(path, f"the {position.stage.title} failed{where}. {why}.", error)
    is_ours = isinstance(error, VmapinfoError)
    path, place, cause = "", "the model", error
    if failed:
        call = failed[0].call
        path, shapes = call.node.path, _shapes_text(call.input_shapes)
        place = f"{path or place} ({type(call.module).__name__}), given {shapes}"
        # Under vmap, torch's message has what was wanted and what was given the wrong way round.
        if misfit := _misfit_input(failed[0]):
            return Failure(path, f"the forward failed in {place}. {misfit}", error)
        if not is_ours and error.__cause__ is not None:  # a container has wrapped the first error
            cause = failed[0].error
    text = str(cause).strip()
    hints = [hint for clue, hint in _HINTS.items() if clue in text]
    if not is_ours:
        found = _wrong_kind_of_input(error, failed, inputs) or _missing_keys(error, failed, inputs)
        found = found or _missing_from_env(error, failed, inputs)
        hints = [found] if found else hints
    why = f"{type(cause).__name__}: {text.rstrip('.') or _origin(cause)}."
    return Failure(path, " ".join([f"the forward failed in {place}.", why, *hints[:1]]), error)


def is_from_autograd(error: Exception) -> bool:
    """Whether a forward may have failed for want of a graph. Autograd has no error type."""
    codes = [function.__code__ for function in _AUTOGRAD]
    for link in chain_of(error):
        ran = [frame.f_code for frame, _ in walk_tb(link.__traceback__)]
        ran = [code for code in ran if code.co_name != "__torch_function__"]
        if any(code in codes for code in ran) or (ran and _OF_GRAPHS & set(ran[-1].co_names)):
            return True
    return False


def chain_of(error: BaseException | None, with_context: bool = False) -> list[BaseException]:
    """An error and its causes; ``with_context``, also those that were being handled."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or (error.__context__ if with_context else None)
    return chain


def _raise_hidden_interrupt(error: BaseException) -> None:
    """Ctrl-C is no failure, though it makes tensordict's ``with`` blocks raise a RuntimeError."""
    earlier = sys.exc_info()[1]  # what our caller is handling, if anything
    link = error.__context__
    while link is not None and link is not earlier:
        if isinstance(link, (KeyboardInterrupt, SystemExit)):
            raise link from None
        link = link.__context__


def _shapes_text(shapes: Sequence[Shape]) -> str:
    listed = ", ".join(str(list(shape)) for shape in shapes[:_MAX_SHAPES]) or "no tensor"
    return f"{listed} and {len(shapes) - _MAX_SHAPES} more" if shapes[_MAX_SHAPES:] else listed


def _origin(error: BaseException) -> str:
    """For an error without a message, such as a bare assert's."""
    frames = extract_tb(error.__traceback__)[-1:]
    return next((f"`{f.line}` at {Path(f.filename).name}:{f.lineno}" for f in frames), "no message")


def _misfit_input(failed: FailedCall) -> str | None:
    """How a tensor does not fit the size or dtype of one of torch's own layers."""
    layer, node, given = failed.call.module, failed.call.node, failed.first_argument
    forward = inspect.getattr_static(type(layer), "forward")  # a script's raises when it is read
    is_stock = str(forward.__module__).startswith("torch.nn.")
    if not is_stock or not isinstance(given, Tensor) or given.is_nested:
        return None
    if members := stack_in_layer(node):
        return f"It holds the weights of {members} members. To run each, pass the stack as params=."
    if (wanted := _wanted_size(layer)) and -given.dim() <= wanted[1] < given.dim():
        size, dim, what = wanted
        if size and given.shape[dim] != size:
            return (
                f"It takes {size} {what}, but got {given.shape[dim]}. "
                "Check the input's shape, and the size that the layer was built with."
            )
    if isinstance(layer, _EMBEDDINGS) and isinstance(failed.error, IndexError):
        return f"It takes ids from 0 to {layer.num_embeddings - 1}, but got one outside of these."
    if isinstance(layer, _EMBEDDINGS) and given.dtype not in (torch.int32, torch.int64):
        return f"It takes integer ids, but got {dtype_name(given.dtype)}. Use .long(); {_SET_DTYPE}"
    dtype = next((s.tensor.dtype for s in node.slots if s.role != "buffer"), given.dtype)
    is_cast = torch.amp.is_autocast_available(given.device.type) and torch.is_autocast_enabled(
        given.device.type
    )
    mixes_dtypes = isinstance(layer, (nn.LayerNorm, *_BATCH_NORMS))
    if (
        wanted
        and not mixes_dtypes
        and dtype != given.dtype
        and not (is_cast and given.is_floating_point())
    ):
        return (
            f"Its weights are {dtype_name(dtype)}, but it got {dtype_name(given.dtype)}. "
            f"Convert the input with .to({dtype}); {_SET_DTYPE}"
        )
    return None


def _wanted_size(layer: nn.Module) -> tuple[int, int, str] | None:
    """The size that a layer needs, the dimension that has it, and what it counts."""
    if isinstance(layer, CONVOLUTIONS):
        dim = -len(layer.kernel_size) - 1
        return layer.in_channels, dim, f"channels in dimension {dim}"
    if isinstance(layer, _BATCH_NORMS):
        return layer.num_features, 1, "channels in dimension 1"
    if isinstance(layer, nn.Linear):
        size = layer.in_features
    elif isinstance(layer, RECURRENT_LAYERS):
        size = layer.input_size
    elif isinstance(layer, nn.LayerNorm):
        size = layer.normalized_shape[-1]
    else:
        return None
    return size, -1, "features in the last dimension"


def _missing_keys(error: Exception, failed: list[FailedCall], inputs: Inputs) -> str | None:
    """The keys that the innermost TensorDict module reads, and its TensorDict lacks."""
    found = next((each for each in failed if is_tensordict_module(each.call.module)), None)
    if found is None or not is_tensordict(data := found.first_argument):
        return None
    reader = found.call.module
    try:
        wanted: Any = reader.in_keys  # the module is the copy, so it may cache these
    except (AttributeError, NotImplementedError):
        return None
    names = sorted(key_text(key) for key in wanted or () if data.get(key, None) is None)
    if not (missing := [name for name in names if name not in ("_", "priority_weight")]):
        return None
    # Some keys are optional, so the error must be one that an absent entry would cause.
    is_lookup = (
        isinstance(link, (KeyError, TypeError, AttributeError)) for link in chain_of(error)
    )
    if not any(is_lookup) and not any(name.split(".")[-1] in str(error) for name in missing):
        return None
    given = ", ".join(name for name, _ in tensordict_leaves(data)) or "no keys"
    reads = f"{type(reader).__name__} reads {', '.join(missing)}"
    if inputs.from_env:
        return (
            f"{reads}, which cannot be made up from the environment's step ({given}). "
            "Add a transform that writes it, or pass a batch instead of env=."
        )
    return f"{reads}, but was given only {given}. Add what is missing, or rename the keys."


def _missing_from_env(error: Exception, failed: list[FailedCall], inputs: Inputs) -> str | None:
    """For a module that does not declare what it reads, such as Dreamer's losses."""
    if not (inputs.from_env and failed and is_tensordict(data := failed[-1].first_argument)):
        return None
    chain = chain_of(error)
    if not any(isinstance(link, KeyError) or "NoneType" in str(link) for link in chain):
        return None
    given = [name for name, _ in tensordict_leaves(data)]
    reader = failed[-1].call.module
    code = getattr(inspect.unwrap(type(reader).forward), "__code__", None)
    # A key is a literal in its forward, or one that ``set_keys`` knows and the forward names.
    roles = getattr(vars(reader).get("_tensor_keys"), "__dict__", {})
    keys = [key_text(roles[name]) for name in (code.co_names if code else ()) if roles.get(name)]
    keys += [text for text in (code.co_consts if code else ()) if isinstance(text, str)]
    said = set(re.findall(r"\w+", " ".join(_clues(chain, code))))
    lacking = [k for k in keys if k in said and not {k, f"next.{k}"} & set(given)]
    what = ", ".join(dict.fromkeys(lacking)) or "a key"
    return (
        f"{type(reader).__name__} seems to read {what}, which cannot be made up from the "
        f"environment's step ({', '.join(given)}). Add a transform that writes it, such as "
        "TensorDictPrimer, or pass a batch instead of env=."
    )


def _clues(chain: list[BaseException], code: CodeType | None) -> Iterator[str]:
    """The errors' texts, and in that code the line that failed and the names that hold None."""
    for link in chain:
        yield str(link)
        for frame, line in walk_tb(link.__traceback__):
            if frame.f_code is code:
                yield linecache.getline(code.co_filename, line)
                yield from (name for name, value in frame.f_locals.items() if value is None)


def _wrong_kind_of_input(error: Exception, failed: list[FailedCall], inputs: Inputs) -> str | None:
    """What was passed in place of what the model takes."""
    args = inputs.args
    if args and (_is_shape(args) or all(map(_is_shape, args)) or _is_shapes(args[0])):
        shape = args[0] if len(args) == 1 else args if _is_shape(args) else list(args)
        shape = tuple(shape) if isinstance(shape, torch.Size) else shape
        return f"If that is a shape, pass it as input_size={shape!r}."
    if args and type(args[0]) is dict and failed and is_tensordict_module(failed[-1].call.module):
        return "The model takes a TensorDict, not a dict: pass TensorDict(data, batch_size)."
    if any(map(is_env, args)):
        return "Pass an environment as env=."
    if args and is_tensordict(args[0]) and failed and _got_tensordict_for_tensor(failed[0]):
        return (
            "The model takes tensors, not a TensorDict: pass those or input_size=, or wrap the "
            "model in a TensorDictModule."
        )
    if isinstance(error, TypeError) and len(failed) == 1 and _lacks_arguments(failed[0]):
        return (
            "Pass each input as an argument of its own, as in summarize(model, x, y), or give "
            "input_size= a list with a shape for each."
        )
    if any(type(arg).__module__ == "numpy" for arg in args):
        return "If the model takes tensors, convert the array with torch.as_tensor."
    return None


def _got_tensordict_for_tensor(failed: FailedCall) -> bool:
    layer = failed.call.module
    is_stock = type(layer).__module__.startswith(("torch.nn.", "torchrl.modules.models"))
    return is_stock and is_tensordict(failed.first_argument)


def _lacks_arguments(failed: FailedCall) -> bool:
    """Whether the forward takes the arguments that it got, but needs more."""
    try:
        signature = inspect.signature(failed.call.module.forward)
        bound = signature.bind_partial(*failed.args, **failed.kwargs)
    except (TypeError, ValueError):
        return False
    bound.apply_defaults()
    return len(bound.arguments) < len(signature.parameters)


def _is_shape(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and {type(size) for size in value} == {int}


def _is_shapes(value: Any) -> bool:
    """A list of shapes, or a dict of them."""
    if not isinstance(value, (tuple, list, dict)) or not value:
        return False
    return all(map(_is_shape, value.values() if isinstance(value, Mapping) else value))
