"""The registry through which a library adds what its models read to an environment's step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

# Takes a model, an environment and a made-up step, which it may change. Returns the model's batch.
Completer = Callable[[nn.Module, Any, Any], Any]

COMPLETERS: list[Completer] = []


def complete_batch(model: nn.Module, env: Any, step: Any) -> Any:
    for complete in COMPLETERS:
        step = complete(model, env, step)
    return step
