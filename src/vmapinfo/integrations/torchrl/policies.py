"""What an export must know about TorchRL's policies and environments."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo.errors import UnfitError

NEXT = "next."  # how the name of whatever a policy writes for its next step begins


def is_action(name: str) -> bool:
    return not name.startswith(NEXT) and "action" in name.split(".")


def is_reset_flag(name: str) -> bool:
    return name.rpartition(".")[2] == "is_init"


@contextmanager
def deterministic() -> Iterator[None]:
    from tensordict.nn import InteractionType, set_interaction_type

    with set_interaction_type(InteractionType.DETERMINISTIC):
        yield


def make_traceable(module: nn.Module) -> None:
    """Replaces, in a copy, what an exporter cannot follow."""
    state = vars(module)
    kind = state.get("distribution_class")
    if getattr(kind, "__name__", "") == "TanhDelta" and kind.__module__.startswith("torchrl."):
        state["distribution_class"] = _CheckedOnce(kind, state.get("distribution_kwargs") or {})


class _CheckedOnce:
    """Makes TanhDeltas from one built beforehand, since its constructor branches on the bounds."""

    def __init__(self, kind: Any, options: dict[str, Any]) -> None:
        bounds = [value for value in options.values() if isinstance(value, Tensor)]
        param = torch.atleast_1d(sum(map(torch.zeros_like, bounds), torch.zeros(())))
        self.built, self.options = kind(param, **options), set(options)

    def __call__(self, param: Tensor, **options: Any) -> Any:
        if options.keys() != self.options:  # the bounds are inputs
            return type(self.built)(param, **options)
        made = copy.copy(self.built)
        made.base_dist = copy.copy(made.base_dist)
        made.update(param)
        return made


def observation_transforms(env: Any, keys: list[Any]) -> list[Any]:
    """The environment's transforms that these keys have passed through, in their order."""
    found, needed = [], set(keys)
    for transform in reversed(_transforms(env)):
        reads, writes = (getattr(transform, side, None) or () for side in ("in_keys", "out_keys"))
        if reads and needed.intersection(writes):
            found.append(transform)
            needed.update(reads)
    return found[::-1]


def _transforms(env: Any) -> list[Any]:
    if not hasattr(type(env), "append_transform") or not hasattr(type(env), "transform"):
        return []
    return [*_transforms(env.base_env), *_flattened(env.transform)]


def _flattened(transform: Any) -> list[Any]:
    from torchrl.envs import Compose

    if isinstance(transform, Compose):
        return [part for child in transform.transforms for part in _flattened(child)]
    return [transform]


def frozen(transform: Any) -> Any:
    """A copy that belongs to no environment, and whose statistics no longer change."""
    if not hasattr(type(transform), "frozen_copy"):
        return transform.clone()
    try:
        return transform.frozen_copy()
    except RuntimeError as error:
        raise UnfitError(
            f"{type(transform).__name__} has no statistics to export: {error}"
        ) from None


def apply_transform(transform: Any, data: Any) -> Any:
    return transform._step(data, data)


def before_transforms(
    env: Any, step: Any, transforms: list[Any], keys: list[Any]
) -> tuple[Any, list[Any]]:
    """A step's data as the innermost environment gives it, and the keys that these come from."""
    for transform in reversed(transforms):
        _require_no_memory(transform)
        kept = [key for key in keys if key not in transform.out_keys]
        keys = list(dict.fromkeys([*transform.in_keys, *kept]))
    while _transforms(env):
        env = env.base_env
    raw = env.fake_tensordict()
    changed = [key for transform in transforms for key in transform.in_keys]
    return step.clone().update(raw.select(*changed, strict=False)), keys


def _require_no_memory(transform: Any) -> None:
    from torchrl import envs

    remembering = (envs.CatFrames, envs.TimeMaxPool, envs.RewardSum, envs.StepCounter)
    if isinstance(transform, remembering):
        raise UnfitError(
            f"{type(transform).__name__} remembers earlier steps, which a file cannot. Pass "
            "transforms=False, and give the file what the transforms return."
        )
