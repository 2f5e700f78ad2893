"""Fits named weights to a template, and tells whether a module's code swaps weights into one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.containers import CLOSURES, captured, names_in, used_globals
from vmapinfo._compat.modules import (
    is_layer,
    is_registered_store,
    loose_attributes,
    registered_modules,
)
from vmapinfo._compat.tensordicts import is_tensordict, tensordict_leaves
from vmapinfo._compat.tensors import is_blank, is_lazy
from vmapinfo._resolve.names import leading_dims
from vmapinfo._summary.layer import Shape

Kind = Literal["param", "buffer", "attribute"]
_SWAPPING_FUNCTIONS = frozenset({"to_module", "functional_call", "make_functional"})
# Base classes whose own code says nothing about a subclass.
_GENERIC = ("torch.", "tensordict.nn.common", "builtins")
_HELPER_DEPTH = 2


class ModuleTensor(NamedTuple):
    """A tensor, and where a module keeps it.

    tensordict "empties" a template by replacing its parameters with meta tensors, which it keeps as
    plain attributes.
    """

    holder: nn.Module
    name: str
    tensor: Tensor
    kind: Kind


def own_tensors(module: nn.Module) -> list[ModuleTensor]:
    found = []
    for name, parameter in module._parameters.items():
        if parameter is not None:
            found.append(ModuleTensor(module, name, parameter, "param"))
    for name, buffer in module._buffers.items():
        if buffer is not None:
            found.append(ModuleTensor(module, name, buffer, "buffer"))
    return found


def attribute_tensors(module: nn.Module) -> list[ModuleTensor]:
    return [
        ModuleTensor(module, name, value, "attribute")
        for name, value in loose_attributes(module)
        if isinstance(value, Tensor)
    ]


def template_tensors(template: nn.Module) -> dict[str, ModuleTensor]:
    """The tensors that a store for this template would hold, in the order of its parameters."""
    found = {}
    inner_stack = None
    for prefix, module in registered_modules(template):
        if inner_stack is not None and not prefix.startswith(inner_stack):
            inner_stack = None
        # Below a module with a store of its own, emptied layers get their weights from that store.
        if inner_stack is None and any(map(is_registered_store, module._modules.values())):
            inner_stack = prefix
        own = own_tensors(module)
        if inner_stack is None and not (own and own[0].kind == "param"):
            own += [entry for entry in attribute_tensors(module) if is_blank(entry.tensor)]
            # Weight norm and pruning compute "weight" from the stored "weight_v" or "weight_orig".
            for source in [entry.name for entry in own if entry.name.endswith(("_v", "_orig"))]:
                own = [entry for entry in own if entry.name != source.rpartition("_")[0]]
        for entry in own:
            found[prefix + entry.name] = entry
    return found


def find_tensor(template: nn.Module, key: str) -> ModuleTensor | None:
    """The template's tensor with this dotted name."""
    module, name = template, key
    while is_layer(module) and "." in name:
        step, name = name.split(".", 1)
        if step not in module._modules or (child := module._modules[step]) is None:
            return None
        module = child
    if not is_layer(module):
        tensor = dict(tensordict_leaves(module)).get(name)
        if tensor is None:
            return None
        return ModuleTensor(
            module, name, tensor, "param" if name in module._parameters else "buffer"
        )
    if name in module._parameters and (tensor := module._parameters[name]) is not None:
        return ModuleTensor(module, name, tensor, "param")
    if name in module._buffers and (tensor := module._buffers[name]) is not None:
        return ModuleTensor(module, name, tensor, "buffer")
    tensor = module.__dict__.get(name)
    return ModuleTensor(module, name, tensor, "attribute") if isinstance(tensor, Tensor) else None


def flatten_weights(weights: Any, prefix: str = "") -> dict[str, Tensor]:
    """Dotted names and tensors from a TensorDict, a nested dict or a (params, buffers) pair."""
    if is_tensordict(weights):
        return dict(tensordict_leaves(weights, prefix))
    if isinstance(weights, (tuple, list)) and len(weights) == 2 and not prefix:
        if not isinstance(weights[0], Tensor):
            return {**flatten_weights(weights[0]), **flatten_weights(weights[1])}
    if not isinstance(weights, (Mapping, nn.ParameterDict)):
        where = f" at {prefix[:-1]!r}" if prefix else ""
        raise TypeError(
            "weights must be a TensorDict, a dict of tensors or a (params, buffers) pair of "
            f"these; found {type(weights).__name__}{where}"
        )
    flat = {}
    for key, value in weights.items():
        name = prefix + (".".join(key) if isinstance(key, tuple) else str(key))
        flat.update(
            {name: value} if isinstance(value, Tensor) else flatten_weights(value, name + ".")
        )
    return flat


def batch_size_of(store: Any) -> Shape:
    return tuple(store.batch_size) if is_tensordict(store) else ()


def locate(
    template: nn.Module, keys: Iterable[str], known: Mapping[str, ModuleTensor] | None = None
) -> dict[str, ModuleTensor]:
    """The template's own tensor for each key. ``known`` spares looking for those in it."""
    found = {}
    for key in keys:
        entry = known[key] if known and key in known else find_tensor(template, key)
        if entry is None:
            names = ", ".join(list(template_tensors(template))[:6]) or "none"
            raise InvalidInputError(
                f"{key!r} is not a weight of the template, whose weights are: {names}"
            )
        found[key] = entry
    return found


def stack_dims(
    located: Mapping[str, ModuleTensor], weights: Mapping[str, Tensor], batch_size: Shape
) -> Shape:
    """The dimensions that all weights have in front of the template's shapes."""
    stack_shape: Shape | None = None
    first = ""
    for key, stacked in weights.items():
        entry = located[key]
        if is_lazy(stacked) or _has_no_shape(entry.tensor):
            continue
        shape, own = tuple(stacked.shape), tuple(entry.tensor.shape)
        if (extra := leading_dims(shape, own)) is None:
            raise InvalidInputError(
                f"{key!r} has shape {list(shape)}, which does not end in the template's {list(own)}"
            )
        # Equal shapes under a batch size: the template holds the stacked tensors themselves.
        dims = extra or batch_size
        if stack_shape is not None and dims != stack_shape:
            raise InvalidInputError(
                f"{key!r} has stack dimensions {list(dims)}, but {first!r} has {list(stack_shape)}"
            )
        if stack_shape is None:
            stack_shape, first = dims, key
    return batch_size if stack_shape is None else stack_shape


def _has_no_shape(tensor: Tensor) -> bool:
    # Emptying a lazy layer leaves a meta tensor of shape [0], which stays after the first forward.
    return is_lazy(tensor) or (is_blank(tensor) and tuple(tensor.shape) == (0,))


def left_out(template: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, ModuleTensor]:
    """The template's tensors that these weights do not fill."""
    filled = {id(entry.tensor) for key in weights if (entry := find_tensor(template, key))}
    return {key: p for key, p in template_tensors(template).items() if id(p.tensor) not in filled}


def fit(template: nn.Module, weights: Mapping[str, Tensor], batch_size: Shape = ()) -> Shape:
    """The stack dimensions of weights that must fill all of the template's parameters."""
    stack_shape = stack_dims(locate(template, weights), weights, batch_size)
    for key, entry in left_out(template, weights).items():
        if entry.kind != "buffer":
            raise InvalidInputError(f"the template's weight {key!r} is missing")
    return stack_shape


def swaps_weights(module: nn.Module) -> bool:
    """Whether the module's code, or a helper of it, mentions a function such as functional_call.

    If so, a layer beside stacked weights of its shapes is guessed to be their template.
    """
    namespaces = [
        vars(cls) for cls in type(module).__mro__ if not cls.__module__.startswith(_GENERIC)
    ]
    values = [value for namespace in (vars(module), *namespaces) for value in namespace.values()]
    seen: dict[int, int] = {}
    return any(_swaps(value, _HELPER_DEPTH, seen) for value in values)


def _swaps(value: object, depth: int, seen: dict[int, int]) -> bool:
    """``seen`` has the depth to which each callable has been followed."""
    if isinstance(value, (MethodType, staticmethod, classmethod)):
        value = value.__func__
    if not isinstance(value, CLOSURES) or seen.get(id(value), -1) >= depth:
        return False
    seen[id(value)] = depth
    if not isinstance(value, FunctionType):  # a partial
        return any(_swaps(part, depth, seen) for _, part in captured(value))
    if not _SWAPPING_FUNCTIONS.isdisjoint((value.__name__, *names_in(value.__code__))):
        return True
    # A function keeps its own name under whatever name it was imported.
    helpers = [helper for helper in _helpers(value) if isinstance(helper, CLOSURES)]
    if any(getattr(helper, "__name__", "") in _SWAPPING_FUNCTIONS for helper in helpers):
        return True
    return depth > 0 and any(_swaps(helper, depth - 1, seen) for helper in helpers)


def _helpers(function: FunctionType) -> Iterator[object]:
    yield vars(function).get("__wrapped__")
    for value in (*used_globals(function).values(), *(v for _, v in captured(function))):
        yield value
        if isinstance(value, ModuleType) and not f"{value.__name__}.".startswith(_GENERIC):
            yield from map(vars(value).get, names_in(function.__code__))
