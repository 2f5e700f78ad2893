"""What each library writes, in a file named after it. None of them imports its library.

A file here plugs into the registries of ``readers``, ``pickles`` and ``entries``. Unlike the
integrations for live models, all are loaded, since a checkpoint is read without its library.
"""

from importlib import import_module
from pkgutil import iter_modules

for _found in iter_modules(__path__):
    import_module(f"{__name__}.{_found.name}")
