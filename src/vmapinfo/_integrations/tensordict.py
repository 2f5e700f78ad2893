"""tensordict: how its EnsembleModule calls its stack."""

from __future__ import annotations

from typing import Any

import torch

from vmapinfo._base.pickles import public
from vmapinfo._compat.containers import vmap_in_dims
from vmapinfo._integrations import hooks
from vmapinfo._isolate.adapters import Adapter, Unstacked


@public
class EnsembleLoop(Adapter):
    """EnsembleModule, which gives each member the whole input or its own row of it."""

    def vmapped_forward(self, tensordict: Any, _params: Any) -> Any:
        members: Any = self.module
        inputs = [tensordict] * len(members) if self.expands_input else tensordict.unbind(0)
        return torch.stack([one(part.copy()) for one, part in zip(members, inputs, strict=True)])


def _ensemble_module(copy: Unstacked) -> type[Adapter] | None:
    if not (copy.templates and copy.inherits("tensordict.nn.ensemble", "_func_module_call")):
        return None
    state = vars(copy.module)
    state.update(copy.stand_ins(), expands_input=vmap_in_dims(state.pop("vmapped_forward")) != 0)
    return EnsembleLoop


def register() -> None:
    hooks.adapter_for.add(_ensemble_module)
