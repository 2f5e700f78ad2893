"""Finds a module's stacks: by a registered resolver, or else by structure.

By structure, a stack is a store of weights whose names and shapes fit a template beside it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, TypeVar

from torch import Tensor, nn

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.methods import is_same_module
from vmapinfo._compat.modules import is_layer, is_registered_store, registered_modules
from vmapinfo._compat.tensordicts import is_tensordict
from vmapinfo._compat.tensors import is_blank, is_lazy, storage_id
from vmapinfo._resolve.attributes import Attribute, all_parts
from vmapinfo._resolve.models import LooseStack
from vmapinfo._resolve.names import is_pair, says_target, shared_words, stack_name, stacks_for
from vmapinfo._resolve.templates import (
    ModuleTensor,
    attribute_tensors,
    batch_size_of,
    find_tensor,
    fit,
    flatten_weights,
    left_out,
    locate,
    own_tensors,
    stack_dims,
    swaps_weights,
    template_tensors,
)
from vmapinfo._resolve.torchrl import always_swaps_weights, name_agents
from vmapinfo._resolve.tree import Binding
from vmapinfo._summary.layer import Shape

Resolver = TypeVar("Resolver", bound=Callable[[Any], Any])
# By the id of a store that views or mirrors a stack: that stack's template.
Followers = Mapping[int, nn.Module]
_PARAMETER_CONTAINERS = (nn.ParameterDict, nn.ParameterList)
_SEPARATORS = re.compile(r"[\W_]dot[\W_]|[\W_]", re.IGNORECASE)
_RESOLVERS: dict[type, Callable[[Any], Any]] = {}


def bindings_of(
    module: nn.Module, attributes: list[Attribute], followers: Followers | None = None
) -> list[Binding]:
    """The stacks that a module owns. ``attributes`` is what it holds unregistered."""
    if (resolver := _resolver_of(module)) is not None:
        bindings = _bindings_from(resolver(module), type(module).__name__)
    elif attributes or module._modules:
        bindings = _find_by_structure(module, attributes, followers or {})
    else:
        return []
    if bindings:
        name_agents(module, bindings)
    return bindings


def _resolver_of(module: nn.Module) -> Callable[[Any], Any] | None:
    for cls in type(module).__mro__:
        if cls in _RESOLVERS:
            return _RESOLVERS[cls]
    return None


def register_resolver(cls: type[nn.Module]) -> Callable[[Resolver], Resolver]:
    """Teaches vmapinfo how ``cls`` and its subclasses stack their weights.

    The decorated function takes the module and returns ``{name: (template, weights)}``, one entry
    per stack. ``weights`` maps the template's weight names to the stacked tensors, or to views of
    them, in any form that ``summarize(template, params=...)`` takes.

    Example:
        >>> import torch
        >>> from vmapinfo import summarize
        >>> class Population(torch.nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.genes = torch.nn.Parameter(torch.randn(50, 12))
        ...         self.body = torch.nn.Linear(6, 2, bias=False, device="meta")
        >>> @register_resolver(Population)
        ... def stacks(module):
        ...     return {"members": (module.body, {"weight": module.genes.view(50, 2, 6)})}
        >>> summarize(Population())["members"].copies
        50
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(
            f"register_resolver takes an nn.Module subclass, not {cls!r}: "
            "write @register_resolver(MyEnsemble) above the function"
        )

    def register(resolver: Resolver) -> Resolver:
        _RESOLVERS[cls] = resolver
        return resolver

    return register


def _bindings_from(found: object, owner: str) -> list[Binding]:
    """Checks what a user's resolver has returned."""
    if not isinstance(found, Mapping) or not all(
        isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], nn.Module)
        for pair in found.values()
    ):
        raise TypeError(f"the resolver for {owner} must return {{name: (template, weights)}}")
    bindings = []
    for name, (template, store) in found.items():
        if not isinstance(name, str) or not name or "." in name:
            raise InvalidInputError(
                f"the resolver for {owner} named a stack {name!r}; use a module name"
            )
        weights = flatten_weights(store)
        try:
            stack_shape = fit(template, weights, batch_size_of(store))
        except InvalidInputError as error:
            raise InvalidInputError(
                f"the weights of {owner}'s {name!r} do not fit: {error}"
            ) from None
        stacks = stacks_for(name, stack_shape)
        bindings.append(
            Binding(name, template, weights, stack_shape, stacks, name, [template, store])
        )
    return bindings


@register_resolver(LooseStack)
def _loose_stack(module: LooseStack) -> dict[str, tuple[nn.Module, Any]]:
    return {"params": (module.template, module.store)}


@dataclass(eq=False, repr=False)
class _Candidate:
    """A module that may turn out to be a template."""

    name: str
    module: nn.Module
    registered: bool

    @cached_property
    def tensors(self) -> dict[str, ModuleTensor]:
        return template_tensors(self.module)

    @cached_property
    def first_weight(self) -> ModuleTensor | None:
        modules = (module for _, module in registered_modules(self.module))
        return next((p for m in modules for p in (*own_tensors(m), *attribute_tensors(m))), None)

    @property
    def looks_like_working_layer(self) -> bool:
        first = self.first_weight
        return self.registered and first is not None and not is_blank(first.tensor)

    @cached_property
    def keys_by_spelling(self) -> dict[str, str]:
        """The keys by their letters alone: ParameterDict and register_buffer forbid dots."""
        spelled = {_SEPARATORS.sub("", key): key for key in self.tensors}
        return spelled if len(spelled) == len(self.tensors) else {}


@dataclass(eq=False, repr=False)
class _Store:
    """Tensors that may be the stacked weights of a template.

    ``keyed`` says how they pair with the template's: by "name", by "order", or by name among the
    owner's "own" weights, where some may belong to no template.
    """

    name: str
    holder: object
    tensors: dict[str, Tensor]
    keyed: Literal["name", "order", "own"]
    batch_size: Shape = ()

    def may_stack(self, candidate: _Candidate) -> bool:
        """A quick test that spares reading all of a large candidate."""
        first = None if self.keyed == "name" else candidate.first_weight
        if first is None or is_blank(first.tensor) or is_lazy(first.tensor):
            return True
        rank = first.tensor.dim()
        return any(is_lazy(t) or t.dim() > rank for t in self.tensors.values())

    def named_for(self, candidate: _Candidate, kind: str = "param") -> dict[str, Tensor] | None:
        """The tensors under the candidate's names, or None if some have none there."""
        if self.keyed == "order":
            keys = [key for key, own in candidate.tensors.items() if own.kind == kind]
            same_length = len(keys) == len(self.tensors)
            return dict(zip(keys, self.tensors.values(), strict=True)) if same_length else None
        named = {}
        for name, tensor in self.tensors.items():
            if name in candidate.tensors or find_tensor(candidate.module, name):
                named[name] = tensor
            elif key := candidate.keys_by_spelling.get(_SEPARATORS.sub("", name)):
                named[key] = tensor
            elif self.keyed != "own":
                return None
        return named or (None if self.tensors else {})


def _stores_of(module: nn.Module, attributes: list[Attribute]) -> list[_Store]:
    found = []
    for name, child in module._modules.items():
        if isinstance(child, _PARAMETER_CONTAINERS):
            tensors = {own.name: own.tensor for own in own_tensors(child)}
            by_name = isinstance(child, nn.ParameterDict)
            found.append(_Store(name, child, tensors, "name" if by_name else "order"))
        elif is_registered_store(child):
            found.append(_Store(name, child, flatten_weights(child), "name", batch_size_of(child)))
    for item in all_parts(attributes):
        name, value = "_".join(item.names), item.value
        if is_tensordict(value):
            found.append(_Store(name, value, flatten_weights(value), "name", batch_size_of(value)))
        elif isinstance(value, dict) and _only_tensors(item):
            found.append(_Store(name, value, item.leaves(), "name"))
        elif item.parts and all(isinstance(part.value, Tensor) for part in item.parts):
            tensors = {part.names[-1]: part.value for part in item.parts}
            found.append(_Store(name, value, tensors, "order"))
    if tensors := {own.name: own.tensor for own in own_tensors(module)}:
        found.append(_Store("", None, tensors, "own"))
    return found


def _only_tensors(item: Attribute) -> bool:
    return all(isinstance(part.value, (Tensor, dict)) for part in item.walk())


def _candidates_of(module: nn.Module, attributes: list[Attribute]) -> list[_Candidate]:
    found = {
        id(child): _Candidate(name, child, True)
        for name, child in module._modules.items()
        if child is not None and _may_be_template(child)
    }
    for item in all_parts(attributes):
        if _may_be_template(item.value) and not is_same_module(item.value, module):
            name = "_".join(step for step in item.names if not step.isdecimal())
            found.setdefault(id(item.value), _Candidate(name.replace(".", "_"), item.value, False))
    return list(found.values())


def _may_be_template(value: object) -> bool:
    return is_layer(value) and not isinstance(value, _PARAMETER_CONTAINERS)


@dataclass(eq=False, repr=False)
class _Match:
    """A store that fits a candidate. An emptied candidate has meta tensors for weights."""

    store: _Store
    candidate: _Candidate
    weights: dict[str, Tensor]
    stack_shape: Shape
    emptied: bool
    guess: bool | None = None  # as in Binding


def _find_by_structure(
    owner: nn.Module, attributes: list[Attribute], followers: Followers
) -> list[Binding]:
    stores = _stores_of(owner, attributes)
    if not stores:
        return []
    candidates = _candidates_of(owner, attributes)
    if not candidates:
        return []
    swaps = partial(swaps_weights, owner)
    bindings: list[Binding] = []
    rejected: list[Binding] = []
    unmatched = []
    # Online stores choose first, so that a target gets the template that is left for it.
    for store in sorted(stores, key=lambda store: says_target(store.name)):
        found = [m for c in candidates if store.may_stack(c) and (m := _match(store, c, swaps))]
        if (template := followers.get(id(store.holder))) is not None:
            found = [m for m in found if m.guess is None or m.candidate.module is template]
        matches = [match for match in found if match.guess is not False]
        if found and not matches:  # each of these may yet be shown to be the template
            rejected += [_bind([match], rejected) for match in found]
        if not matches:
            unmatched.append(store)
        elif original := next((b for b in bindings if _is_alias(store, b, matches)), None):
            original.replaced.append(store.holder)
        else:
            bindings.append(_bind(matches, bindings))
    for binding in bindings:
        _add_buffers(binding, unmatched)
        if binding.guess and always_swaps_weights(owner):
            binding.guess = None
    for binding in rejected:
        _add_buffers(binding, unmatched.copy())
    return bindings + rejected


def _match(store: _Store, candidate: _Candidate, swaps: Callable[[], bool]) -> _Match | None:
    """``swaps`` tells whether the owner's code swaps weights, which is slow to find out."""
    weights = store.named_for(candidate)
    if weights is None or not (weights or is_pair(store.name, candidate.name)):
        return None
    located = locate(candidate.module, weights, candidate.tensors)
    try:
        stack_shape = stack_dims(located, weights, store.batch_size)
    except InvalidInputError:
        return None
    filled = list(zip(located.values(), weights.values(), strict=True))
    emptied = any(_is_emptied(own, tensor) for own, tensor in filled)
    taken = {id(own.tensor) for own, _ in filled}
    missing = [
        p for p in candidate.tensors.values() if p.kind != "buffer" and id(p.tensor) not in taken
    ]
    # An emptied template may keep real layers that all members share.
    if missing and not (emptied and not any(is_blank(own.tensor) for own in missing)):
        return None
    match = _Match(store, candidate, weights, stack_shape, emptied)
    if store.keyed != "name" and not stack_shape:
        return None
    # Beside an ordinary container, a working layer is a template only if the owner swaps weights.
    is_ordinary = not (is_tensordict(store.holder) or says_target(store.name))
    if emptied or is_pair(store.name, candidate.name):
        if not (is_ordinary and candidate.looks_like_working_layer) or swaps():
            return match
    if all(own.kind == "buffer" for own, _ in filled):
        return None
    if all(own.tensor is tensor for own, tensor in filled):
        return match if is_tensordict(store.holder) else None
    if not stack_shape:  # a second set of the weights: a snapshot, unless it is named a target
        return match if says_target(store.name) else None
    hidden_template = not candidate.registered and store.keyed == "name"
    match.guess = hidden_template or swaps()
    # A norm's one vector fits the rows of any matrix beside it, which is not worth a note.
    return match if match.guess or len(filled) > 1 or filled[0][0].tensor.dim() > 1 else None


def _is_emptied(own: ModuleTensor, stored: Tensor) -> bool:
    return is_blank(own.tensor) and (own.kind == "attribute" or not is_blank(stored))


def _is_alias(store: _Store, binding: Binding, matches: list[_Match]) -> bool:
    """Whether a store only views, detached or not, weights that the template already runs with."""
    paired = next((m for m in matches if is_pair(store.name, m.candidate.name)), None)
    if paired and not says_target(store.name):
        return False
    return any(
        match.candidate.module is binding.template
        and match.weights.keys() == binding.weights.keys()
        and all(
            storage_id(tensor) == storage_id(binding.weights[key])
            for key, tensor in match.weights.items()
        )
        for match in ([paired] if paired else matches)
    )


def _bind(matches: list[_Match], earlier: list[Binding]) -> Binding:
    """Binds one store to the best of the templates that it fits."""
    store = matches[0].store
    used = {id(binding.template) for binding in earlier}

    def preference(match: _Match) -> tuple[object, ...]:
        candidate = match.candidate
        return (
            is_pair(store.name, candidate.name),
            match.emptied,
            says_target(candidate.name) == says_target(store.name),
            len(shared_words(candidate.name, store.name)),
            id(candidate.module) not in used,
            not candidate.registered,
        )

    best = max(matches, key=preference) if len(matches) > 1 else matches[0]
    name = best.candidate.name
    second_use = any(binding.name == name for binding in earlier)
    if says_target(store.name) and not says_target(name):
        name = f"target_{name.lstrip('_')}"
    elif second_use:
        name = stack_name(store.name) or name
    replaced: list[object] = [store.holder]
    # A target borrows its template, which may be a working layer.
    if best.emptied or best.stack_shape or not says_target(store.name):
        replaced.append(best.candidate.module)
    # Spare templates, and the modules that the stack was made from, are no part of the model.
    replaced += [
        match.candidate.module
        for match in matches
        if match.emptied or (best.stack_shape and not match.candidate.registered)
    ]
    stacks = stacks_for(f"{name} {store.name}", best.stack_shape)
    return Binding(
        name,
        best.candidate.module,
        best.weights,
        best.stack_shape,
        stacks,
        store.name,
        replaced,
        located=best.candidate.tensors,
        guess=best.guess,
    )


def _add_buffers(binding: Binding, unmatched: list[_Store]) -> None:
    """Adds a second store that has the template's buffers, as stack_module_state returns one."""
    if not unmatched:
        return
    candidate = _Candidate(binding.name, binding.template, False)
    for store in list(unmatched):
        if says_target(store.name) != says_target(binding.store_name):
            continue
        extra = store.named_for(candidate, "buffer")
        if extra and extra.keys() <= left_out(binding.template, binding.weights).keys():
            try:
                located = locate(binding.template, extra)
                fits = stack_dims(located, extra, store.batch_size) == binding.stack_shape
            except InvalidInputError:
                continue
            if fits:
                binding.weights.update(extra)
                binding.replaced.append(store.holder)
                unmatched.remove(store)
