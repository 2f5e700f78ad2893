"""What is particular to each outside library, in a file or folder named after it.

Each has a ``register()``, which adds its functions to some hooks. That is called once the
library is in ``sys.modules``, so nothing here imports a library that the user has not.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from itertools import islice
from types import MethodType

from torch import Tensor, nn
from torch.optim import Optimizer

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.containers import contents
from vmapinfo._isolate.plain import PlainCopy
from vmapinfo._resolve.models import LooseStack, as_module

# Each integration, and the modules whose import makes it needed. One that builds on another comes
# after it.
LIBRARIES = {
    "torchrl": ("torch",),  # always: it also serves look-alike models and saved files
    "tensordict": ("tensordict",),
    "benchmarl": ("benchmarl",),
    "lightning": ("lightning", "pytorch_lightning", "lightning_fabric"),
    "transformers": ("transformers",),
    "accelerate": ("accelerate",),
    "bitsandbytes": ("bitsandbytes",),
    "quanto": ("optimum.quanto",),
    "torchao": ("torchao",),
    "torch_distributed": ("torch.distributed.fsdp", "torch.distributed.tensor"),
}
_registered: set[str] = set()
_LOCK = threading.Lock()
_ENTRIES_SEARCHED = 1000


def load_integrations() -> None:
    """Registers the integrations of the libraries that have been imported since the last call."""
    for name, libraries in LIBRARIES.items():
        if name not in _registered and any(map(sys.modules.get, libraries)):
            integration = import_module(f"{__name__}.{name}")
            with _LOCK:
                if name not in _registered:
                    integration.register()
                    _registered.add(name)


def require_model(model: object, params: object = None) -> nn.Module:
    """The module to look at, with the integrations that it may need registered.

    With ``params``, it is the stack of those weights, and ``model`` is their template.
    """
    load_integrations()
    if (module := as_module(model)) is None:
        kind = type(model).__name__
        raise TypeError(f"the model must be a torch.nn.Module, not {kind}.{_cure_for(model)}")
    return module if params is None else LooseStack(PlainCopy(module).model, params)


def require_whole(model: object, params: object = None) -> nn.Module:
    """Like ``require_model``, for jobs that need the values of all its weights."""
    module = require_model(model, params)
    if PlainCopy(module).is_sharded:
        raise InvalidInputError(
            "the model is sharded, so this rank has only a part of its weights. Load its full "
            "state dict into an unsharded model, and pass that."
        )
    return module


def _cure_for(model: object) -> str:
    if isinstance(model, type):
        is_module = issubclass(model, nn.Module)
        return f" That is the class; build one first: {model.__name__}(...)." if is_module else ""
    if isinstance(model, (list, tuple)) or (isinstance(model, dict) and _has_module(model)):
        rule = " A dict or list of models must hold one or more, and nothing else."
        return rule + _stray_item(model)
    if isinstance(model, (str, os.PathLike)):
        return " For a saved file, use summarize_checkpoint(file)."
    if isinstance(model, partial):
        return " Pass a module or its method itself, and the keyword arguments as input_kwargs=."
    if isinstance(model, Tensor) or hasattr(type(model), "keys"):
        return " For loose weights, use summarize(template, params=weights)."
    if isinstance(model, MethodType):
        return f" Its {type(model.__self__).__name__} holds no module that it can be run with."
    if callable(model):
        return (
            " Pass a module's method, such as model.encode, or make this the forward of a module "
            "that holds its layers. If it builds the model, call it first."
        )
    return " An object that holds modules serves too, but this one holds none."


def _stray_item(models: object) -> str:
    """Names the first entry that is no model, at any depth."""
    place, item, seen = "model", models, set()
    while isinstance(item, (Mapping, list, tuple)) and id(item) not in seen:
        seen.add(id(item))
        entries = item.items() if isinstance(item, Mapping) else enumerate(item)
        if (stray := next((e for e in entries if as_module(e[1]) is None), None)) is None:
            break
        place, item = f"{place}[{stray[0]!r}]", stray[1]
    if item is models:
        return ""
    what = "None" if item is None else f"of type {type(item).__name__}"
    if isinstance(item, type):
        return f" {place} is the class {item.__name__}; build one first."
    if isinstance(item, Optimizer):
        return f" {place} is an optimizer; pass it as optimizer=."
    return f" {place} is {what}; leave it out."


def _has_module(value: object) -> bool:
    """Whether a value is a module, or a container with one among its first entries."""
    entries = islice(contents(value) or (), _ENTRIES_SEARCHED)
    return isinstance(value, nn.Module) or any(isinstance(v, nn.Module) for _, v in entries)
