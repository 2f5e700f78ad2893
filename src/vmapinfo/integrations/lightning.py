"""Lightning: a module's ``example_input_array`` serves where no inputs are given."""

from __future__ import annotations

from typing import Any

from vmapinfo.compat.containers import map_tensors
from vmapinfo.compat.modules import MIRRORS
from vmapinfo.resolve.models import example_inputs

MIRRORS.add("_hparams_initial")  # save_hyperparameters keeps a deep copy of the arguments there


@example_inputs.register
def _example_input_array(model: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not any(kind.__name__ == "LightningModule" for kind in type(model).__mro__):
        return None
    if (example := model.example_input_array) is None:
        return None
    example = map_tensors(lambda tensor: tensor.to(model.device), example)
    if isinstance(example, dict):
        return (), example
    return tuple(example) if isinstance(example, (list, tuple)) else (example,), {}
