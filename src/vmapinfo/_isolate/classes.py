"""Puts back what a forward writes to its layers' classes, which the copy shares with the model."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from operator import is_
from typing import Any

from torch import nn

from vmapinfo._base.restoring import Restoring

_LIBRARIES = ("torch.", "tensordict.", "torchrl.", "vmapinfo.", "builtins.")


class classes_restored(Restoring):
    """Restores the attributes of the user's classes, and the entries of their lists and dicts."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        super().__init__()
        bases = {base for kind in set(map(type, modules)) for base in kind.__mro__}
        self._classes = [b for b in bases if not f"{b.__module__}.".startswith(_LIBRARIES)]

    def __enter__(self) -> None:
        for kind in self._classes:
            before = _attributes(kind)
            self.undo.append(partial(_restore_attributes, kind, before))
            for value in before.values():
                if type(value) in (list, dict, set):
                    self.undo.append(partial(_restore_entries, value, value.copy()))


def _attributes(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if not name.endswith("__")}


def _restore_attributes(kind: type, before: dict[str, Any]) -> None:
    now = _attributes(kind)
    for name in now.keys() - before.keys():
        type.__delattr__(kind, name)
    for name, value in before.items():
        if name not in now or now[name] is not value:
            type.__setattr__(kind, name, value)


def _restore_entries(now: Any, before: Any) -> None:
    pairs = [(now, before), *([(now.values(), before.values())] if type(now) is dict else [])]
    if len(now) != len(before) or not all(all(map(is_, *pair)) for pair in pairs):
        now.clear()
        (now.extend if type(now) is list else now.update)(before)
