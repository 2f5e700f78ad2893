"""Lists what a module holds that could be a store of weights, or a template for one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from torch import Tensor, nn

from vmapinfo.compat.modules import is_layer, is_registered_store, registered_modules
from vmapinfo.compat.tensordicts import is_tensordict
from vmapinfo.compat.tensors import is_lazy
from vmapinfo.layer import Shape
from vmapinfo.resolve.attributes import Attribute
from vmapinfo.resolve.template import (
    ModuleTensor,
    attribute_tensors,
    batch_size_of,
    find_tensor,
    flatten_weights,
    own_tensors,
    template_tensors,
)

_PARAMETER_CONTAINERS = (nn.ParameterDict, nn.ParameterList)
_SEPARATORS = re.compile(r"[\W_]dot[\W_]|[\W_]", re.IGNORECASE)


@dataclass(eq=False)
class Candidate:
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
    def looks_alive(self) -> bool:
        first = self.first_weight
        return self.registered and first is not None and not first.tensor.is_meta

    @cached_property
    def keys_by_spelling(self) -> dict[str, str]:
        """Names without their separators, which ParameterDict and register_buffer force out."""
        spelled = {_SEPARATORS.sub("", key): key for key in self.tensors}
        return spelled if len(spelled) == len(self.tensors) else {}


@dataclass(eq=False)
class Store:
    """Tensors that go by name, by order, or among the owner's own ("own") weights."""

    name: str
    holder: object
    tensors: dict[str, Tensor]
    keyed: Literal["name", "order", "own"]
    batch_size: Shape = ()

    def may_stack(self, candidate: Candidate) -> bool:
        """A quick test that spares reading all of a large candidate."""
        first = None if self.keyed == "name" else candidate.first_weight
        if first is None or first.tensor.is_meta or is_lazy(first.tensor):
            return True
        rank = first.tensor.dim()
        return any(is_lazy(t) or t.dim() > rank for t in self.tensors.values())

    def named_for(self, candidate: Candidate, kind: str = "param") -> dict[str, Tensor] | None:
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


def stores_of(module: nn.Module, attributes: list[Attribute]) -> list[Store]:
    found = []
    for name, child in module._modules.items():
        if isinstance(child, _PARAMETER_CONTAINERS):
            tensors = {own.name: own.tensor for own in own_tensors(child)}
            by_name = isinstance(child, nn.ParameterDict)
            found.append(Store(name, child, tensors, "name" if by_name else "order"))
        elif is_registered_store(child):
            found.append(Store(name, child, flatten_weights(child), "name", batch_size_of(child)))
    for item in (part for top in attributes for part in top.walk()):
        name, value = "_".join(item.names), item.value
        if is_tensordict(value):
            found.append(Store(name, value, flatten_weights(value), "name", batch_size_of(value)))
        elif isinstance(value, dict) and _only_tensors(item):
            found.append(Store(name, value, item.leaves(), "name"))
        elif item.parts and all(isinstance(part.value, Tensor) for part in item.parts):
            tensors = {part.names[-1]: part.value for part in item.parts}
            found.append(Store(name, value, tensors, "order"))
    if tensors := {own.name: own.tensor for own in own_tensors(module)}:
        found.append(Store("", None, tensors, "own"))
    return found


def _only_tensors(item: Attribute) -> bool:
    return all(isinstance(part.value, (Tensor, dict)) for part in item.walk())


def candidates_of(module: nn.Module, attributes: list[Attribute]) -> list[Candidate]:
    found = {
        id(child): Candidate(name, child, True)
        for name, child in module._modules.items()
        if child is not None and _may_be_template(child)
    }
    for item in (part for top in attributes for part in top.walk()):
        if item.value is not module and _may_be_template(item.value):
            name = "_".join(step for step in item.names if not step.isdecimal())
            found.setdefault(id(item.value), Candidate(name.replace(".", "_"), item.value, False))
    return list(found.values())


def _may_be_template(value: object) -> bool:
    return is_layer(value) and not isinstance(value, _PARAMETER_CONTAINERS)
