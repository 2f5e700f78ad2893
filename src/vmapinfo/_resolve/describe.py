"""Reads how a module presents itself: its type, configuration and TensorDict keys.

The texts are the same in every process, so that stored summaries can be compared.
"""

from __future__ import annotations

import inspect
import re
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn

from vmapinfo._compat.methods import method_of
from vmapinfo._compat.modules import shown_name
from vmapinfo._compat.tensordicts import is_instance, is_loss
from vmapinfo._resolve.exported import original_class
from vmapinfo._summary.layer import Shape

_SETTINGS = "num_heads dropout batch_first norm_first activation distribution_class module".split()
_ADDRESS = re.compile(r" (?:object )?at 0x[0-9a-fA-F]+")
_TENSORDICT_PARAMETER = re.compile(r"tensordict|(?<![a-z])td(?![a-z])", re.IGNORECASE)


def type_name(module: nn.Module) -> str:
    return original_class(module) or shown_name(module)


def config(module: nn.Module) -> str:
    """The text between the brackets of the module's repr, without memory addresses."""
    try:
        text = module.extra_repr()
        custom_repr = type(module).__repr__ is not nn.Module.__repr__
        if not text and custom_repr and not module._modules and not is_tensordict_module(module):
            own = repr(module)
            text = own[own.index("(") + 1 : -1] if own.endswith(")") and "\n" not in own else ""
        return _ADDRESS.sub("", text) if "0x" in text else text
    except Exception:  # a broken repr must not cost the user the counts
        return ""


def settings(module: nn.Module) -> tuple[str, ...]:
    """The usual options of attention and TensorDict modules, in anyone's class and in files."""
    state = module.__dict__
    texts = {name: _setting_text(state[name]) for name in _SETTINGS if name in state}
    return tuple(f"{name}={text}" for name, text in texts.items() if text)


def _setting_text(value: Any) -> str:
    if isinstance(value, (bool, int, float, str)):
        return repr(value)
    is_named = isinstance(value, (type, FunctionType, BuiltinFunctionType))
    return value.__name__ if is_named else ""


def key_text(key: Any) -> str:
    return ".".join(map(key_text, key)) if isinstance(key, tuple) else str(key)


def is_tensordict_module(module: nn.Module) -> bool:
    if getattr(type(module), "is_model_collection", False):
        return "in_keys" in vars(module)  # which it has if all its models do
    return is_instance(module, "tensordict.nn", "TensorDictModuleBase")


def takes_tensordict(model: nn.Module) -> bool:
    """A TensorDict module's forward does. Another method does if its first parameter says so."""
    if not is_tensordict_module(model):
        return False
    if (method := method_of(model)) is None:
        return True
    first = next(iter(inspect.signature(method).parameters.values()), "")
    return _TENSORDICT_PARAMETER.search(str(first)) is not None


def tensordict_keys(module: nn.Module) -> tuple[list[Any], list[Any]]:
    """in_keys and out_keys, where they are fixed. A loss's depend on its options and its data."""
    if not is_tensordict_module(module) or is_loss(module):
        return [], []
    try:
        probe = module
        if type(vars(module)) is dict:  # and not a run's copy
            probe = object.__new__(type(module))  # these properties may cache what they work out
            probe.__dict__.update(module.__dict__)
        in_keys, out_keys = probe.in_keys, probe.out_keys
    except (AttributeError, NotImplementedError):
        return [], []
    if not isinstance(in_keys, (list, tuple)):
        return [], []
    return list(in_keys), list(out_keys) if isinstance(out_keys, (list, tuple)) else []


def kernel_size(module: nn.Module) -> Shape:
    size = vars(module).get("kernel_size")
    if isinstance(size, (tuple, list)) and all(isinstance(side, int) for side in size):
        return tuple(size)
    return (size,) if isinstance(size, int) else ()


def prints_as_list(module: nn.Module) -> bool:
    return type(module).__repr__ is nn.ModuleList.__repr__


def none_children(module: nn.Module) -> tuple[tuple[int, str], ...]:
    """Children set to None, with their positions: ``print(model)`` lists them."""
    children = module._modules.items()
    return tuple((at, name) for at, (name, child) in enumerate(children) if child is None)
