"""What is particular to each outside library, in a file or folder named after the library.

A file plugs into the registries of the rows below when it is imported. That happens once its
library is in ``sys.modules``, so nothing here ever imports a library that the user has not.
"""

from __future__ import annotations

import sys
from importlib import import_module
from pkgutil import iter_modules

from torch import nn

# TorchRL's names also serve look-alike models and saved files, where it is not imported.
_ALWAYS = ("torchrl",)
_waiting = {found.name for found in iter_modules(__path__)}


def load_integrations() -> None:
    """Plugs in the integrations of the libraries that have been imported since the last call."""
    for library in sorted(name for name in _waiting if name in sys.modules or name in _ALWAYS):
        import_module(f"{__name__}.{library}")
        _waiting.discard(library)


def require_model(model: object) -> nn.Module:
    """The module to look at, with the integrations that it may need plugged in."""
    load_integrations()
    if isinstance(model, nn.Module):
        return model
    hint = ""
    if isinstance(model, type) and issubclass(model, nn.Module):
        hint = f" That is the class; build one first: {model.__name__}(...)."
    elif hasattr(model, "keys"):
        hint = " For loose weights, use summarize(template, params=weights)."
    elif isinstance(model, str) or hasattr(model, "__fspath__"):
        hint = " For a saved file, use summarize_checkpoint(file)."
    raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}.{hint}")
