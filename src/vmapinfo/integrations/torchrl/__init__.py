"""TorchRL, one file for each job. Every file here is plugged in, and none imports torchrl."""

from importlib import import_module
from pkgutil import iter_modules

for _found in iter_modules(__path__):
    import_module(f"{__name__}.{_found.name}")
