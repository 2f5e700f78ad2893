"""Lightning and Fabric: a module's ``example_input_array``, and their wrappers."""

from __future__ import annotations

from typing import Any

from torch import nn

from vmapinfo._integrations import hooks
from vmapinfo._isolate.copier import Copier
from vmapinfo._isolate.plain import UNDOING, PlainCopy
from vmapinfo._resolve.attributes import CACHE_ATTRIBUTES


def _example_input_array(model: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not any(kind.__name__ == "LightningModule" for kind in type(model).__mro__):
        return None
    if (example := model.example_input_array) is None:
        return None
    example = Copier(lambda tensor: tensor.to(model.device)).copy(example)
    if isinstance(example, dict):
        return (), example
    return tuple(example) if isinstance(example, (list, tuple)) else (example,), {}


def _inner_optimizer(given: Any) -> Any:
    kinds = {kind.__name__ for kind in type(given).__mro__}
    return given.optimizer if kinds & {"LightningOptimizer", "_FabricOptimizer"} else None


def _allow_backward(module: nn.Module, _: PlainCopy) -> None:
    """In mixed precision, Fabric hooks the outputs to refuse any backward pass but its own."""
    vars(module)["_register_backward_hook"] = id


def register() -> None:
    UNDOING.append((lambda layer: type(layer).__name__ == "_FabricModule", _allow_backward))
    hooks.inner_optimizer.add(_inner_optimizer)
    hooks.example_inputs.add(_example_input_array)
    CACHE_ATTRIBUTES.add("_hparams_initial")  # save_hyperparameters' copy of the arguments
