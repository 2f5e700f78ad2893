"""Tells a file's buffers from its params, by the names that torch and TorchRL give them."""

from __future__ import annotations

import re
from collections.abc import Collection

from vmapinfo._summary.layer import Shape

_BUFFER = re.compile(
    r"running_(mean|var|mean_sq)|num_batches_tracked|.*_mask|(weight|bias)_epsilon"
    r"|(min|max)_action|(reward_|value_)?bins|support|discount"
)
# Common words, which name buffers only where a layer has them all: schedules and ranges.
_BUFFER_GROUPS = (
    {"eps_init", "eps_end", "eps"},
    {"sigma_init", "sigma_end", "sigma", "mean", "std"},
    {"low", "high"},
    {"value", "percentiles"},
)


def is_buffer(name: str, shape: Shape | None, layer: str, siblings: Collection[str]) -> bool:
    """``siblings`` are the names of all tensors and children of the layer called ``layer``."""
    stem, _, ending = name.rpartition("_")
    of_spectral_norm = ending in ("u", "v") and (
        f"{stem}_orig" in siblings if stem else {"_u", "_v"}.issubset(siblings)
    )
    if of_spectral_norm:
        return True
    if _BUFFER.fullmatch(name) or any(name in g and g.issubset(siblings) for g in _BUFFER_GROUPS):
        return True
    # A loss's scalars are its settings, except for the temperatures that it learns.
    return (
        shape == ()
        and not name.startswith("log_alpha")
        and (layer == "_value_estimator" or any(other.endswith("_params") for other in siblings))
    )
