"""How the owner of a stack runs once it is un-stacked.

An un-stacked copy has a ModuleList of members where the original has a store and a template.
``hooks.adapter_for`` gives the copy an adapter: a class that is mixed in above the owner's own,
and that loops over the members where the owner would call vmap.
"""

from __future__ import annotations

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn

from torch import nn

from vmapinfo._base.errors import VmapinfoError
from vmapinfo._base.pickles import public


class CannotRunError(VmapinfoError, NotImplementedError):
    def __init__(self, owner: str = "") -> None:
        super().__init__(
            f"the un-stacked {owner} cannot run as a whole: its own code decides how the stacked "
            "weights are called, and that calling convention cannot be known. Its members can be "
            "inspected and called one by one; to run the whole, call the original."
        )


class Unstacked(NamedTuple):
    """A layer's un-stacked copy, as ``hooks.adapter_for`` gets it."""

    module: nn.Module
    templates: dict[str, nn.Module]  # by the name of the ModuleList that holds their members
    removed: dict[str, Any]  # the stores and templates that the copy has lost, by attribute
    always_per_agent: bool  # call a shared net for each agent, even if that could change its output

    def stand_ins(self) -> dict[str, UnstackedParams]:
        """A placeholder for each store or template that the copy has lost, by attribute."""
        lost = self.removed.keys() - self.module._modules.keys()
        return {name: UnstackedParams() for name in lost}

    def inherits(self, package: str, method: str) -> bool:
        """Whether the layer's class gets this method from that package."""
        function = getattr(type(self.module), method, None)
        return str(getattr(function, "__module__", "")).startswith(package)


@public
class UnstackedParams:
    """Takes the place of a store: the members hold their weights, so there is nothing to swap."""

    def to_module(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def __getattr__(self, name: Any) -> NoReturn:
        raise AttributeError(f"an un-stacked model has no store to read {name!r} from")

    __getitem__ = __getattr__


class Adapter(nn.Module):
    """Overrides the methods in which an owner calls its stacks."""

    __repr__ = nn.Module.__repr__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return new_unstacked, type(self).__dict__["_made_from"], self.__dict__


@public
class Unrunnable(Adapter):
    """Replaces the class of an owner that no integration has an adapter for."""

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CannotRunError(type(self).__name__)

    def extra_repr(self) -> str:
        return str(self.__dict__.get("_config", ""))


@functools.lru_cache(maxsize=256)
def adapted_class(adapter: Any, original: Any) -> type[nn.Module]:
    """The adapter mixed in above the original class, under the original's name."""
    bases = (adapter,) if adapter is Unrunnable else (adapter, original)
    namespace = {"_made_from": (adapter, original), "__module__": __name__}
    return type(original.__name__, bases, namespace)


@public
def new_unstacked(adapter: Any, original: Any) -> nn.Module:
    """What pickle calls, since it cannot import an adapted class."""
    return object.__new__(adapted_class(adapter, original))
