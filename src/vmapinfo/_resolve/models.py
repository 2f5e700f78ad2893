"""Modules that stand for what else is summarized: models, a trainer, a method, loose weights."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.pickles import public
from vmapinfo._compat.containers import uncompiled
from vmapinfo._compat.methods import stand_in_for
from vmapinfo._compat.modules import has_forward, is_registered_store, registered_modules
from vmapinfo._compat.tensordicts import is_lazy_stack, is_tensordict, tensordict_leaves
from vmapinfo._compat.tensors import is_dense, is_lazy
from vmapinfo._resolve.attributes import MAX_NESTING, Attribute, Search
from vmapinfo._resolve.describe import is_tensordict_module, tensordict_keys
from vmapinfo._resolve.exported import unflatten
from vmapinfo._resolve.templates import batch_size_of, fit, flatten_weights
from vmapinfo._resolve.tree import is_trained_kind
from vmapinfo._summary.layer import Shape, free_name


@public
class Models(nn.Module):
    """The models of a dict, a list or an object as one. It is only ever run as a copy."""

    is_model_collection = True  # read by ``describe``, which cannot import this class
    is_object = False  # then its entries are attributes, each with its own job, and no list

    def __init__(self, models: Mapping[Any, nn.Module], kind: str) -> None:
        super().__init__()
        self.kind, self.given_keys = kind, list(models)
        for key, model in models.items():
            self._modules[free_name(str(key).replace(".", "_") or "_", self._modules)] = model
        if all(map(is_tensordict_module, models.values())):
            self.in_keys, self.out_keys = _keys_read(models.values()), list[Any]()

    def _get_name(self) -> str:
        return self.kind

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return _run_each(self, *args, **kwargs)


def with_a_forward(model: nn.Module) -> nn.Module:
    """A ModuleDict or a ModuleList has no forward, so it runs as a dict or list of models does."""
    return stand_in_for(model, _run_each) if _is_bare_container(model) else model


def _is_bare_container(module: nn.Module) -> bool:
    return isinstance(module, (nn.ModuleDict, nn.ModuleList)) and not has_forward(module)


def _run_each(models: nn.Module, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Runs each model on the inputs, or on its own from a dict that has the models' keys."""
    names = list(models._modules)
    keys = range(len(names)) if isinstance(models, nn.ModuleList) else names
    keys = vars(models).get("given_keys", keys)
    own = args[0] if len(args) == 1 and type(args[0]) is dict else {}
    is_split = bool(own) and own.keys() <= set(keys)
    outputs = {}
    for key, (name, model) in zip(keys, models._modules.items(), strict=True):
        if model is not None and (key in own or not is_split):
            given = own[key] if is_split else args
            run = partial(_run_each, model) if _is_bare_container(model) else model
            outputs[name] = run(*(given if type(given) is tuple else (given,)), **kwargs)
    return outputs


def _keys_read(models: Iterable[nn.Module]) -> list[Any]:
    """The keys that the input must have: a model may read what an earlier one has written."""
    needed: list[Any] = []
    written: list[Any] = []
    for in_keys, out_keys in map(tensordict_keys, models):
        needed += [key for key in in_keys if key not in needed + written]
        written += out_keys
    return needed


def as_module(model: object, depth: int = 0, beside: Collection[int] = ()) -> nn.Module | None:
    """The model as one module, or None if it is none. ``beside`` has the ids of its siblings."""
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, FunctionType) and (plain := uncompiled(model)) is not None:
        return as_module(plain, depth)
    if isinstance(model, MethodType) and isinstance(owner := model.__self__, nn.Module):
        if model == owner.forward:
            return owner
        is_script = isinstance(owner, torch.jit.ScriptModule)  # its state lives in C++
        return None if is_script else stand_in_for(owner, model.__func__)
    if isinstance(model, MethodType):
        held = _held_by(model.__self__, beside)
        return None if held is None else stand_in_for(held, model.__func__, model.__self__)
    if isinstance(model, (Mapping, list, tuple)):
        if depth >= MAX_NESTING:
            return None
        parts = dict(model.items() if isinstance(model, Mapping) else enumerate(model))
        beside = {
            *beside,
            *(id(p.__self__ if type(p) is MethodType else p) for p in parts.values()),
        }
        modules = {}
        for key, part in parts.items():
            if (module := as_module(part, depth + 1, beside)) is None:
                return None
            modules[key] = module
        return (
            Models(modules, "dict" if isinstance(model, Mapping) else "list") if modules else None
        )
    exported = unflatten(model)
    return _held_by(model, beside) if exported is None else exported


def _held_by(holder: object, beside: Collection[int]) -> Models | None:
    """The modules of an object such as a trainer, by the names of its attributes."""
    found = Search(set(), apart=beside).object(holder)
    if found is None:
        return None
    if found.is_unsearched or found.left_out:
        raise InvalidInputError(
            f"this {type(holder).__name__} is too large or too deeply nested to be searched for "
            "its modules. Pass a dict of them."
        )
    depths: dict[int, int] = {}  # of the nearest attribute that has each module or weight
    for item in sorted(filter(_has_module_itself, found.walk()), key=lambda item: len(item.names)):
        for _, module in registered_modules(item.value):
            depths.setdefault(id(module), len(item.names))
            depths.update(dict.fromkeys(map(id, module._parameters.values()), 0))
    return _as_models(found, depths) if depths else None


def _has_module_itself(item: Attribute) -> bool:
    return isinstance(item.value, nn.Module)


def _as_models(holder: Attribute, depths: dict[int, int]) -> Models:
    """Leaves out what only lists things again, such as a checkpointer's table of the modules."""

    def is_new(item: Attribute) -> bool:
        value = item.value
        if item.parts:
            return any(map(is_new, item.parts))
        if isinstance(value, nn.Module):
            return depths[id(value)] == len(item.names)
        tensors = [value] if isinstance(value, Tensor) else dict(tensordict_leaves(value)).values()
        return any(is_trained_kind(t) and id(t) not in depths for t in tensors)

    modules, weights = {}, {}
    for item in holder.parts:
        if isinstance(item.value, nn.Module):
            modules[item.names[-1]] = item.value
        elif is_new(item) and any(map(_has_module_itself, item.walk())):
            modules[item.names[-1]] = _as_models(item, depths)
        elif is_new(item):
            weights[item.names[-1]] = item.value
    models = Models(modules, type(holder.value).__name__)
    models.is_object = not isinstance(holder.value, (Mapping, Sequence, Set))
    for name, value in weights.items():  # such as SAC's log_alpha, or stacked weights
        table = models._parameters if isinstance(value, Tensor) else vars(models)
        table[free_name(name.replace(".", "_"), {*vars(models), *models._modules})] = value
    return models


class LooseStack(nn.Module):
    """The model of ``summarize(template, params=...)``, which runs every member on the same inputs.

    It is only ever run as a copy, for its shapes.
    """

    def __init__(self, template: nn.Module, params: Any) -> None:
        super().__init__()
        if isinstance(params, Tensor):
            params = _split_vectors(template, params)
        elif type(params).__module__ == "numpy":
            raise TypeError("params is an array; convert it with torch.as_tensor")
        store = params.contiguous() if is_lazy_stack(params) else params
        weights = flatten_weights(store)
        try:
            stack_shape = fit(template, weights, batch_size_of(store))
        except InvalidInputError as error:
            raise InvalidInputError(f"params do not fit the template: {error}") from None
        self.template, self.levels = template, len(stack_shape)
        if not is_tensordict(store):
            store = _as_swappable(template, weights, stack_shape)
        vars(self)["store"] = store

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = []

        def run_member(weights: Any) -> Tensor:
            if is_tensordict(weights):
                with weights.to_module(self.template):
                    outputs.append(self.template(*args, **kwargs))
            else:
                outputs.append(torch.func.functional_call(self.template, weights, args, kwargs))
            return torch.zeros(())  # vmap can return only tensors, and members may return anything

        run = run_member
        for _ in range(self.levels):
            run = torch.vmap(run, randomness="different")
        store: Any = self.store
        if is_tensordict(store) and store.batch_dims < self.levels:
            store = store.copy().auto_batch_size_(self.levels)
        run(store)
        return outputs[0]


def _as_swappable(template: nn.Module, weights: dict[str, Tensor], stack_shape: Shape) -> Any:
    """A TensorDict if the template has stores of its own, which functional_call cannot fill."""
    stores = {name: m for name, m in registered_modules(template) if is_registered_store(m)}
    if not stores:
        return weights
    from tensordict import TensorDict

    nested: Any = TensorDict({tuple(key.split(".")): t for key, t in weights.items()}, stack_shape)
    for name, store in stores.items():
        if name and (inner := nested.get(tuple(name[:-1].split(".")), None)) is not None:
            inner.batch_size = stack_shape + batch_size_of(store)
    return nested


def _split_vectors(template: nn.Module, vectors: Tensor) -> dict[str, Tensor]:
    """Views of a tensor whose rows are ``parameters_to_vector`` of the template, by name."""
    own = dict(nn.Module.named_parameters(template))
    if any(map(is_lazy, own.values())):
        raise InvalidInputError(
            "the template is lazy, so the rows of params cannot be split; run it once first"
        )
    if not is_dense(vectors):
        raise InvalidInputError("params must be a dense tensor; convert it with .to_dense()")
    sizes = [weight.numel() for weight in own.values()]
    if vectors.shape[-1:] != (sum(sizes),) or not vectors.numel():
        raise InvalidInputError(
            f"params has shape {list(vectors.shape)}, but the template has {sum(sizes):,} params. "
            f"Give [members, {sum(sizes)}], with parameters_to_vector(member.parameters()) "
            "in each row."
        )
    has_stores = any(is_registered_store(part) for _, part in registered_modules(template))
    views, start = {}, 0
    for (name, weight), size in zip(own.items(), sizes, strict=True):
        view = vectors.narrow(-1, start, size).view(vectors.shape[:-1] + weight.shape)
        # In a template's own store, a plain tensor would read as a buffer.
        views[name] = nn.Parameter(view, False) if has_stores and not view.requires_grad else view
        start += size
    return views
