"""Saved optimizers: their state in each layout that torch has, and whose weights it is for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from vmapinfo._compat.containers import contents
from vmapinfo._compat.tensors import is_lazy
from vmapinfo._resolve.tree import Slot
from vmapinfo._summary.layer import join_path
from vmapinfo._values.moments import Moment, is_moment
from vmapinfo._values.progress import Advance
from vmapinfo._values.stats import count_non_finite

_FLAT_KEY = re.compile(r"(?:(.*?)\.)??(state|param_groups)\.(.+)\.(\w+)")
_MOMENTS = ("exp_avg", "momentum_buffer", "square_avg")


@dataclass
class SavedOptimizer:
    """An optimizer's tensors. It knows its params by name or else by number."""

    path: str
    state: dict[str, dict[str, Tensor]]
    """For each param, its moments by name."""
    groups: list[list[str]] = field(default_factory=list)
    """The params of each group, in order."""
    names: dict[str, str] = field(default_factory=dict)
    """The names of numbered params, if it was given any."""

    def moments(self) -> Iterator[tuple[str, str, Tensor]]:
        """Each one that has values, after its param and its name."""
        for param, moments in self.state.items():
            yield from ((param, name, t) for name, t in moments.items() if is_moment(t))


def take_optimizers(saved: dict[str, Any], path: str) -> Iterator[SavedOptimizer]:
    """Removes from one level of a checkpoint what is an optimizer's."""
    if "param_groups" in saved:
        yield _nested(saved.pop("state", None), saved.pop("param_groups"), path or "state")
        if not any("weight" in k or isinstance(v, (dict, nn.Module)) for k, v in saved.items()):
            saved.clear()
    flat = [found for key in saved if (found := _FLAT_KEY.fullmatch(key))]
    owners = {key[1] for key in flat if key[2] == "param_groups" or key[4] in _MOMENTS}
    for owner in sorted(owners, key=str):
        state: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key in (key for key in flat if key[1] == owner):
            if isinstance(value := saved.pop(key[0]), Tensor) and key[2] == "state":
                state[key[3]][key[4]] = value
        yield SavedOptimizer(join_path(path, owner) if owner else path or "state", dict(state))


def _nested(state: Any, groups: Any, path: str) -> SavedOptimizer:
    optimizer = SavedOptimizer(path, {})
    for param, moments in contents(state) or ():
        found = {str(k): v for k, v in contents(moments) or () if isinstance(v, Tensor)}
        optimizer.state[str(param)] = found
    for _, group in contents(groups) or ():
        listed = dict(contents(group) or ())
        params, names = (
            [str(item) for _, item in contents(listed.get(key)) or ()]
            for key in ("params", "param_names")
        )
        optimizer.groups.append(params)
        optimizer.names.update(zip(params, names, strict=False))
    return optimizer


def broken_saved_moments(
    optimizer: SavedOptimizer, slots: list[Slot], advance: Advance
) -> Iterator[Moment]:
    broken = [each for each in optimizer.moments() if count_non_finite(each[2], 0, advance)[0]]
    params = [s for s in slots if s.role == "param" and not s.tied_to and not is_lazy(s.tensor)]
    owners = _owners(optimizer, params) if broken else {}
    for param, name, tensor in broken:
        mine = owners.get(param, [])
        others = any(slot.tensor.shape == tensor.shape and slot not in mine for slot in params)
        is_by_order = others and optimizer.names.get(param, param).isdecimal()
        yield Moment(optimizer.path, param, name, tensor, mine, is_by_order)


def _owners(optimizer: SavedOptimizer, slots: list[Slot]) -> dict[str, list[Slot]]:
    """The weights that each param may be: by its name, or else by its shape and its position."""
    shapes = {
        param: max((tensor.shape for tensor in moments.values()), key=lambda s: (s.numel(), len(s)))
        for param, moments in optimizer.state.items()
        if moments
    }
    by_shape, by_ending = defaultdict(list), defaultdict(list)
    for slot in slots:
        by_shape[slot.tensor.shape].append(slot)
        steps = (slot.key or "").split(".")
        for start in range(len(steps)):
            by_ending[".".join(steps[start:])].append(slot)
    owners = {param: by_shape[shape] for param, shape in shapes.items()}
    have = [slot.tensor.shape for slot in slots]
    for group in optimizer.groups:
        group = [param for param in group if param in shapes]
        wanted = [shapes[param] for param in group]
        earliest, latest = _positions(wanted, have), _positions(wanted[::-1], have[::-1])[::-1]
        for param, first, last in zip(group, earliest, latest, strict=False):
            between = slots[first : len(slots) - last]
            owners[param] = [slot for slot in between if slot.tensor.shape == shapes[param]]
    for param in shapes:
        name = optimizer.names.get(param, param)
        named = [] if name.isdecimal() else by_ending[name]
        owners[param] = [slot for slot in named if slot.key == name] or named or owners[param]
    return owners


def _positions(wanted: Sequence[object], have: Sequence[object]) -> list[int]:
    """The earliest positions of ``wanted`` as a subsequence of ``have``; empty if it is none."""
    remaining = iter(enumerate(have))
    found = [next((at for at, shape in remaining if shape == each), -1) for each in wanted]
    return [] if -1 in found else found
