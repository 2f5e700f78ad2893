"""The names in pickles. New ones name only the public modules, so the private ones may change."""

from __future__ import annotations

import sys
from operator import attrgetter
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")

# The modules that pickles from before release 0.3 name, and the names that they look up in each.
_OLD_MODULES = {
    "summary": "Summary",
    "layer": "Layer Note Stack Stats Totals Weight",
    "report": "Edge Flow Memory Moment OptimizerState Team TeamWeight Vertex",
    "comparison": "Figures TeamComparison",
    "teams.compare": "Members",
    "diffing.changes": "Change Diff",
    "members.conventions": "_blank AgentLoop EnsembleLoop QEnsembleLoop RecurrentAgentLoop "
    "SharedCall Unrunnable UnstackedParams",
    "isolate.adapters": "blank Unrunnable UnstackedParams",
    "isolate.isolation": "_call_child",
    "trace.twin": "_call_child",
    "compat.methods": "MethodForward",
    "resolve.models": "Models",
    "integrations.benchmarl": "RecurrentAgentLoop",
    "integrations.tensordict": "EnsembleLoop",
    "integrations.torchrl.calling": "AgentLoop QEnsembleLoop SharedCall",
    "callbacks.benchmarl": "BenchMARLCallback",
}
_RENAMED = {
    "_blank": "new_unstacked",
    "blank": "new_unstacked",
    "_call_child": "call_child",
    "BenchMARLCallback": "callbacks.BenchMARLCallback",
}


def public(definition: T) -> T:
    """Has pickles and reprs name a class or function as ``vmapinfo``'s own.

    It must be in that module's table of names, and can then never be renamed.
    """
    definition.__module__ = "vmapinfo"
    return definition


class _OldModule(ModuleType):
    """Hands out today's class for a name in an old pickle."""

    def __getattr__(self, name: str) -> object:
        if name not in _OLD_MODULES.get(self.__name__.partition(".")[2], "").split():
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return attrgetter(_RENAMED.get(name, name))(sys.modules["vmapinfo"])


def serve_old_modules() -> None:
    """Unpickling imports ``vmapinfo`` first, and then finds these and their packages loaded."""
    for path in _OLD_MODULES:
        name = f"vmapinfo.{path}"
        while name not in ("vmapinfo", "vmapinfo.callbacks"):
            sys.modules.setdefault(name, _OldModule(name))
            name = name.rpartition(".")[0]
