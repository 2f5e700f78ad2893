"""The hooks that the parts above the integrations ask.

Those for weights are in ``_resolve/ledger``, ``_resolve/attributes`` and ``_isolate/plain``.
"""

from __future__ import annotations

from typing import Any

from vmapinfo._base.hooks import Hook
from vmapinfo._isolate.adapters import Adapter, Unstacked

# The positional and keyword arguments that a model carries as an example for its forward.
example_inputs: Hook[[object], tuple[tuple[Any, ...], dict[str, Any]] | None] = Hook(None)
# The optimizer inside a trainer's wrapper, which only passes the steps on.
inner_optimizer: Hook[[Any], Any] = Hook(None)
# Prepares a layer's un-stacked copy, and returns the adapter that calls its members in a loop.
adapter_for: Hook[[Unstacked], type[Adapter] | None] = Hook(None)
# Modules, or ``module.function``, that read values only to validate them or to choose between
# kernels of equal work. Their reads do not make a summary value-dependent.
CHECKING_CODE: list[str] = ["torch.distributions", "torch.nn.modules.rnn"]  # cuDNN's seed
# Each ``module.function`` under which a read decides only whether a tensor is clipped into its
# bounds. No shape and no product depends on that.
CLIPPING_CODE: list[str] = []
