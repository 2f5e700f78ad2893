"""What an export must know about TorchRL's policies, and the transforms in front of them."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.tensordicts import is_instance
from vmapinfo._resolve.describe import key_text, tensordict_keys

NEXT = "next."  # the prefix of what a policy writes for its next step
_REMEMBERING = ("CatFrames", "TimeMaxPool", "RewardSum", "StepCounter")


def actions_among(
    policy: nn.Module, inputs: Collection[str], outputs: Collection[str], declared: Collection[str]
) -> dict[str, str]:
    """The outputs that are actions, each with its group. An env's ``declared`` ones come first."""
    steps = {name: name.split(".") for name in outputs if not name.startswith(NEXT)}
    sampled, final = _samples(policy)
    names = (
        [name for name in steps if name in declared]
        or [name for name in steps if steps[name][-1] == "action" or name in final]
        or [name for name in steps if "action" in steps[name][:2] and "params" not in steps[name]]
        or [name for name in steps if name in sampled]
    )

    def group_of(name: str) -> str:
        path = list(takewhile(lambda step: step != "action", steps[name][:-1]))
        if "action" in steps[name]:
            return ".".join(path)
        # The parts of a composite action may be nested at will, but a group also has inputs.
        prefixes = (".".join(path[:length]) for length in range(len(path), 0, -1))
        with_inputs = (p for p in prefixes if any(key.startswith(f"{p}.") for key in inputs))
        return next(with_inputs, ".".join(path) if name in declared else "")

    return {name: group_of(name) for name in names}


def _samples(policy: nn.Module) -> tuple[set[str], set[str]]:
    """The keys that are drawn from distributions, and those of them that are no latents.

    Of a latent distribution, the policy goes on to read every part.
    """
    draws, read = list[set[str]](), set[str]()
    for module in policy.modules():
        if "distribution_class" in vars(module):
            draws.append(set(map(key_text, getattr(module, "dist_sample_keys", ()))))
        reads, writes = tensordict_keys(module)
        read.update(key_text(key) for key in reads if key not in writes)  # not only clamped
    final = (keys for keys in draws if not keys <= read)
    return set[str]().union(*draws), set[str]().union(*final)


def is_reset_flag(name: str) -> bool:
    return name.rpartition(".")[2] == "is_init"


def make_traceable(module: Any) -> None:
    """Replaces, in a copy, the branches on tensors' values that an exporter cannot follow."""
    state = vars(module)
    kind, options = state.get("distribution_class"), state.get("distribution_kwargs") or {}
    if "distribution_map" in options:  # of a CompositeDistribution
        extra = options.get("extra_kwargs") or {}
        parts = options["distribution_map"].items()
        kinds = {name: _traceable_class(part, extra.get(name, {})) for name, part in parts}
        state["distribution_kwargs"] = {**options, "distribution_map": kinds}
    elif kind is not None:
        state["distribution_class"] = _traceable_class(kind, options)
    elif _is_named(type(module), "GRUModule", "LSTMModule") and not module.recurrent_mode:
        state["forward"] = partial(_without_shortcuts, module.forward)
    elif _is_named(type(module), "ObservationNorm"):
        state["_apply_transform"] = partial(_normalize, module, bool(module.standard_normal))


def _traceable_class(kind: Any, options: dict[str, Any]) -> Any:
    if _is_named(kind, "TanhDelta"):
        return _CheckedOnce(kind, options)
    if _is_named(kind, "TanhNormal") and any(map(torch.is_tensor, options.values())):
        return partial(_without_shortcuts, kind)
    return kind


def _is_named(kind: Any, *names: str) -> bool:
    """Whether this is one of these classes of TorchRL, and no subclass."""
    return getattr(kind, "__name__", "") in names and kind.__module__.startswith("torchrl.")


def _normalize(norm: Any, is_standard: bool, value: Tensor) -> Any:
    """ObservationNorm's arithmetic. Older ones branch on a flag that they keep in a tensor."""
    return (value - norm.loc) / norm.scale if is_standard else value * norm.scale + norm.loc


def _without_shortcuts(function: Any, *args: Any, **kwargs: Any) -> Any:
    with _NoShortcuts():
        return function(*args, **kwargs)


class _NoShortcuts(TorchFunctionMode):
    """Answers yes where older TorchRL asks ``is_init.any()`` or ``(high > low).all()``.

    These only skip work that would change nothing, or check what the original's run has passed.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.any, Tensor.all) and len(args) == 1 and not kwargs:
            return True
        return func(*args, **(kwargs or {}))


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
    for transform in reversed(_unwrapped(env)[1]):
        reads, writes = (getattr(transform, side, None) or () for side in ("in_keys", "out_keys"))
        if reads and needed.intersection(writes):
            found.append(transform)
            needed.update(reads)
    return found[::-1]


def norms_in_workers(env: Any) -> list[str]:
    """The normalizations inside a batched environment's workers, which only its repr shows."""
    base, _ = _unwrapped(env)
    if not is_instance(base, "torchrl.envs.batched_envs", "BatchedEnvBase"):
        return []
    return list(dict.fromkeys(re.findall(r"\b(ObservationNorm|VecNorm\w*)\(", repr(base))))


def _unwrapped(env: Any) -> tuple[Any, list[Any]]:
    """The innermost environment, and the transforms around it in the order in which they run."""
    transforms: list[Any] = []
    while is_instance(env, "torchrl.envs", "TransformedEnv"):
        env, transforms = env.base_env, _flattened(env.transform) + transforms
    return env, transforms


def _flattened(transform: Any) -> list[Any]:
    if is_instance(transform, "torchrl.envs", "Compose"):
        return [part for child in transform.transforms for part in _flattened(child)]
    return [transform]


def frozen(transform: Any) -> Any:
    """A copy that belongs to no environment, and whose statistics no longer change."""
    if any(is_instance(transform, "torchrl.envs", name) for name in _REMEMBERING):
        raise InvalidInputError(
            f"{type(transform).__name__} remembers earlier steps, which a file cannot. Pass "
            "transforms=False, and give the file what the transforms return."
        )
    if not hasattr(type(transform), "frozen_copy"):
        return transform.clone()
    try:
        return transform.frozen_copy()
    except RuntimeError as error:
        raise InvalidInputError(
            f"{type(transform).__name__} has no statistics to export: {error}"
        ) from None


def traceable(transform: Any) -> Any:
    """A frozen transform's stand-in for the exporter. A VecNorm becomes an ObservationNorm."""
    is_running = hasattr(type(transform), "to_observation_norm")
    plain = transform.to_observation_norm() if is_running else transform.clone()
    for module in plain.modules():
        make_traceable(module)
    if is_running and not all(statistic.isfinite().all() for statistic in plain.buffers()):
        raise InvalidInputError(f"{type(transform).__name__} has no statistics yet; run env= first")
    return plain


def apply_transform(transform: Any, data: Any) -> Any:
    return transform._step(data, data)


def before_transforms(
    env: Any, step: Any, transforms: list[Any], keys: list[Any]
) -> tuple[Any, list[Any]]:
    """A step's data as the innermost environment gives it, and the keys that these come from."""
    for transform in reversed(transforms):
        kept = [key for key in keys if key not in transform.out_keys]
        keys = list(dict.fromkeys([*transform.in_keys, *kept]))
    raw = _unwrapped(env)[0].fake_tensordict().expand(step.batch_size)
    changed = [key for transform in transforms for key in transform.in_keys]
    return step.clone().update(raw.select(*changed, strict=False)), keys
