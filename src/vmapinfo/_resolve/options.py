"""The options of torch's and TorchRL's layers that their reprs leave out.

An option is a parameter of the library's constructor that the layer keeps under the same name. One
at its default is left out, so that a release which adds an option changes no summary.
"""

from __future__ import annotations

import enum
import inspect
import zlib
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._compat.containers import ATOMS
from vmapinfo._compat.tensors import is_dense
from vmapinfo._resolve.torchrl import bounds_of, only_builds_layers
from vmapinfo._summary.layer import IN_ORDER, UNREADABLE

_TORCH = "torch.nn.modules."
_LIBRARIES = (_TORCH, "tensordict.nn.", "torchrl.modules.", "torchrl.objectives.")
_NO_OPTIONS = ("self", "device", "dtype", "in_keys", "out_keys")
_REQUIRED, _UNDECLARED = inspect.Parameter.empty, object()
_LONGEST_OPTION = 120
_MOST_REMEMBERED = 4096

# Most layers are like an earlier one, and wording their options again would slow every summary.
_remembered: dict[tuple[Any, ...], tuple[str, ...]] = {}


def behaviour(module: nn.Module, config: str) -> tuple[str, ...]:
    """Each option as "name=value", unless ``config``, the text of its repr, has it."""
    defaults, is_torchs = _constructor_of(type(module))  # type: ignore[arg-type]
    if not defaults:
        return (IN_ORDER,) if module._modules and _runs_named_layers_in_order(module) else ()
    if not is_torchs:
        return _torchrl_behaviour(module, defaults, config)
    state = module.__dict__
    key = (type(module), config, *map(state.get, defaults))
    try:
        return _remembered[key]
    except (KeyError, TypeError):  # a list has no hash
        pass
    # The tensors of torch's layers are weights, such as a pruned bias.
    kept = {name: state[name] for name in defaults if name in state}
    kept = {name: value for name, value in kept.items() if not isinstance(value, Tensor)}
    texts = tuple(sorted(_unusual(kept, defaults, config)))
    if all(map(_is_plain, key[2:])):  # anything else might keep the user's model alive
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        _remembered[key] = texts
    return texts


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in ATOMS


@lru_cache(maxsize=1024)
def _constructor_of(kind: type) -> tuple[dict[str, Any], bool]:
    """The parameters that the libraries declare for a class, and whether all are torch's."""
    defaults: dict[str, Any] = {}
    is_torchs = True
    for base in kind.__mro__:
        init = vars(base).get("__init__")
        if base is nn.Module or not (init and str(base.__module__).startswith(_LIBRARIES)):
            continue
        is_torchs = is_torchs and base.__module__.startswith(_TORCH)
        parameters = inspect.signature(init).parameters.values()
        passed_on = [p.kind for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        named = {p.name: p.default for p in parameters if p.kind not in passed_on}
        if len(named) == 1 and passed_on:  # it picks its own out of kwargs, as nn.RNN does
            words = inspect.unwrap(init).__code__.co_consts
            named = {w: _UNDECLARED for w in words if isinstance(w, str) and w.isidentifier()}
        defaults |= {n: d for n, d in named.items() if defaults.get(n, _UNDECLARED) is _UNDECLARED}
        if inspect.Parameter.VAR_KEYWORD not in passed_on:
            break
    return {n: d for n, d in defaults.items() if n not in _NO_OPTIONS and n[0] != "_"}, is_torchs


def _torchrl_behaviour(module: nn.Module, defaults: dict[str, Any], config: str) -> tuple[str, ...]:
    """TorchRL also keeps settings in buffers. Of one that it adapts, only the start counts."""
    texts = [IN_ORDER] if _runs_named_layers_in_order(module) else []
    if not only_builds_layers(module):
        state = {**vars(module), **module._buffers}
        kept = {name: state.get(f"_{name}_init", state[name]) for name in defaults if name in state}
        texts += _unusual(kept | bounds_of(module), defaults, config)
    return tuple(sorted(texts))


def _runs_named_layers_in_order(module: nn.Module) -> bool:
    """Whether it is a Sequential, of torch or of tensordict, whose layers are not just numbered."""
    layers = module._modules
    if not isinstance(module, nn.Sequential):
        if "partial_tolerant" not in module.__dict__ or (held := layers.get("module")) is None:
            return False
        layers = held._modules
    if all(map(str.isdecimal, layers)):
        return False
    return str(getattr(type(module).forward, "__module__", "")).startswith(_LIBRARIES)


def _unusual(kept: dict[str, Any], defaults: dict[str, Any], config: str) -> Iterator[str]:
    for name, value in kept.items():
        default = defaults.get(name, _UNDECLARED)
        # A repr begins with the required arguments, often without their names.
        is_shown = f" {name}=" in f" {config}" or (config and default is _REQUIRED)
        if not (is_shown or isinstance(value, nn.Module) or _is_default(value, default)):
            yield from _option_texts({name: value}, "")


def _is_default(value: Any, default: Any) -> bool:
    if default is _REQUIRED or default is _UNDECLARED:
        return value is None
    if isinstance(value, (tuple, list)) and value and not isinstance(default, (tuple, list)):
        return all(_is_default(side, default) for side in value)  # such as padding=(0, 0)
    return (type(value) in ATOMS and value == default) or _value_text(value) == _value_text(default)


def _option_texts(options: Mapping[Any, Any], prefix: str) -> Iterator[str]:
    for key, value in options.items():
        name = prefix + (".".join(map(str, key)) if isinstance(key, tuple) else str(key))
        if isinstance(value, Mapping):
            yield from _option_texts(value, f"{name}.")
            continue
        text = _value_text(value)
        if len(text) > _LONGEST_OPTION:
            text = f"{text[:40]}… (checksum {zlib.crc32(text.encode()):08x})"
        yield f"{name}={text}"


def _value_text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, (bool, str, Integral)):
        return str(value)
    if isinstance(value, Real):
        return f"{float(value):.7g}"  # a float32 bound reads like the number it was made from
    if isinstance(value, Tensor):
        if value.requires_grad or value.is_meta or not is_dense(value):
            return "learned" if value.requires_grad else UNREADABLE
        if value.dtype in (torch.float16, torch.bfloat16):
            numbers = [_unrounded(number, value.dtype) for number in value.reshape(-1).tolist()]
            return _value_text(numbers[0] if len(set(numbers)) == 1 else numbers)
    if hasattr(value, "tolist") and hasattr(value, "reshape") and not isinstance(value, type):
        numbers = value.reshape(-1).tolist()
        return _value_text(numbers[0] if len(set(numbers)) == 1 else numbers)
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_value_text, value))}]"
    if isinstance(value, partial):
        arguments = [*map(_value_text, value.args), *sorted(_option_texts(value.keywords, ""))]
        return f"{_value_text(value.func)}({', '.join(arguments)})"
    return str(getattr(value, "__name__", type(value).__name__))


def _unrounded(number: float, dtype: torch.dtype) -> float:
    """The shortest decimal that is stored as this number, such as 0.2 for 0.19995."""
    tries = [float(f"{number:.{digits}g}") for digits in range(1, 6)]
    stored = torch.tensor(tries, dtype=dtype, device="cpu").tolist()
    return tries[stored.index(number)] if number in stored else number
