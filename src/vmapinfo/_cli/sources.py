"""From what the user typed to a summary: code to run, a checkpoint, or saved JSON."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import vmapinfo
from vmapinfo._base.errors import InvalidInputError
from vmapinfo._summary.serialize import check_size
from vmapinfo._summary.summary import Summary

Kind = Literal["model", "checkpoint", "summary"]

_EXAMPLES = {"model": "a model such as model.py:build", "checkpoint": "a checkpoint file"}
_DESCRIBES_WEIGHTS = re.compile(r"(.*\.index(\.\w+)?|meta|manifest)\.json")
_FOR_MODELS = (
    "arg",
    "input_size",
    "backward",
    "optimizer",
    "memory",
    "device",
    "accumulate",
    "time",
)
_KINDS_BY_OPTION = {
    **dict.fromkeys(_FOR_MODELS, ("model",)),
    **dict.fromkeys(("stats", "members"), ("model", "checkpoint")),
    "agents": ("checkpoint",),
}


def source_kind(source: str) -> Kind:
    path = Path(os.path.expanduser(source))
    if path.is_dir() or _starts_as_weights(path):
        return "checkpoint"
    if source.endswith(".py"):
        raise InvalidInputError(f"say what to take from {source}, as in {source}:build")
    if not path.exists():
        if re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", source):
            return "model"
        raise FileNotFoundError(
            f"there is no file {source}; for code, write file.py:name or module:name"
        )
    name = path.name.lower()
    is_summary = name.endswith(".json") and not _DESCRIBES_WEIGHTS.fullmatch(name)
    return "summary" if is_summary else "checkpoint"


def _starts_as_weights(path: Path) -> bool:
    """A zip archive, a pickle or safetensors is a checkpoint under any name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(9)
    return head.startswith((b"PK\x03\x04", b"\x80")) or head[4:] == b"\0\0\0\0{"


def check_options(options: Namespace) -> None:
    """Rejects options that would have no effect on these kinds of source."""
    kinds = set(map(source_kind, options.sources))
    for name, accepted in _KINDS_BY_OPTION.items():
        value = getattr(options, name)
        is_given = value is not None and value is not False and value != []
        if is_given and kinds.isdisjoint(accepted):
            examples = " or ".join(_EXAMPLES[kind] for kind in accepted)
            raise InvalidInputError(f"--{name.replace('_', '-')} applies only to {examples}")


def load_summary(source: str, options: Namespace) -> Summary:
    kind = source_kind(source)
    if kind == "checkpoint":
        return vmapinfo.summarize_checkpoint(
            source, agents=options.agents, members=options.members, stats=options.stats
        )
    if kind == "model":
        with built_model(source, options) as (model, arguments):
            return vmapinfo.summarize(model, stats=options.stats, **arguments)
    try:
        path = Path(source).expanduser()
        check_size(path.stat().st_size)
        return Summary.from_json(path.read_bytes())
    except InvalidInputError as error:
        raise InvalidInputError(f"{source}: {error}") from None


@contextmanager
def built_model(source: str, options: Namespace) -> Iterator[tuple[Any, dict[str, Any]]]:
    """The model and the arguments for its summary, while its code can import its neighbours."""
    arguments = {"input_size": _input_size(options.input_size), "members": options.members}
    try:
        with _importing_beside(source.rpartition(":")[0]):
            if options.time:
                arguments["time"] = True
            if options.device is not None:
                arguments["device"] = options.device
            if options.accumulate is not None:
                arguments["accumulate"] = options.accumulate
            if options.backward or options.optimizer is not None or "accumulate" in arguments:
                arguments |= {"backward": True, "optimizer": _optimizer(options.optimizer)}
            yield _build(source, dict(options.arg)), arguments
    except SystemExit as stop:  # its status must not pass for ours
        raise InvalidInputError(
            f"{source} called sys.exit({stop.code!r}) instead of giving a model"
        ) from None


def _optimizer(name: str | None) -> Any:
    import torch

    if name is None:
        return None
    if ":" in name:
        return _import_name(name, "an optimizer's class, or a function of the parameters")
    classes = {
        title: kind
        for title, kind in vars(torch.optim).items()
        if isinstance(kind, type) and torch.optim.Optimizer in kind.__mro__[1:]
    }
    wanted = name.removeprefix("torch.").removeprefix("optim.").lower()
    for title, kind in classes.items():
        if title.lower() == wanted:
            return kind
    raise InvalidInputError(
        f"there is no optimizer {name!r}; choose from {', '.join(sorted(classes))}, "
        "or name your own as file.py:name"
    )


def _import_name(source: str, wanted: str) -> Any:
    where, _, name = source.rpartition(":")
    module = _import_module(where)
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InvalidInputError(f"{where} has no {name!r}; name {wanted}") from None


def _input_size(given: list[tuple[str | None, tuple[int, ...]]]) -> Any:
    named = {tuple(key.split(".")) if "." in key else key: shape for key, shape in given if key}
    if named and len(named) < len(given):
        raise InvalidInputError("give every --input-size a key of its own, or none of them")
    return named or [shape for _, shape in given] or None


def _build(source: str, arguments: dict[str, Any]) -> Any:
    import torch

    found = _import_name(source, "a model, or what builds one")
    if isinstance(found, torch.nn.Module) or not callable(found) or _is_run(found, arguments):
        if arguments:
            raise InvalidInputError(f"--arg has no use here: {source} is not a function or class")
        return found
    for key, value in arguments.items():
        if isinstance(value, str) and re.fullmatch(r"(torch|nn)(\.\w+)+", value):  # such as nn.ReLU
            in_torch = f"torch:{value.removeprefix('torch.')}"
            arguments[key] = _import_name(in_torch, f"one that exists for --arg {key}")
    try:
        return found(**arguments)
    except Exception as error:
        hint = " Pass arguments as --arg NAME=VALUE." if isinstance(error, TypeError) else ""
        raise InvalidInputError(
            f"{source} failed: {type(error).__name__}: {str(error).rstrip('.')}.{hint}"
        ) from error


def _is_run(found: Any, arguments: dict[str, Any]) -> bool:
    """Whether it is a method that takes inputs, and not one that returns a model."""
    import torch

    from vmapinfo._resolve.models import as_module

    if arguments or not inspect.ismethod(found):
        return False
    inputs = inspect.signature(found).parameters.values()
    if isinstance(found.__self__, torch.nn.Module):
        return bool(inputs)
    is_needed = (p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in inputs)
    return any(is_needed) and as_module(found) is not None


@contextmanager
def _importing_beside(where: str) -> Iterator[None]:
    """Lets code import the modules beside it, and unloads them afterwards.

    When diff compares two versions of a project, both have modules of the same names.
    """
    folder = Path(where).resolve().parent if where.endswith(".py") else Path.cwd()
    search_path, known = list(sys.path), set(sys.modules)
    sys.path[:0] = [str(folder), str(Path.cwd())]
    try:
        yield
    finally:
        sys.path[:] = search_path
        for name in set(sys.modules) - known:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            if str(file).startswith(str(folder / name.partition(".")[0])):
                del sys.modules[name]


def _import_module(where: str) -> ModuleType:
    if where.endswith(".py") and not Path(where).is_file():
        raise FileNotFoundError(f"there is no file {where}")
    try:
        if not where.endswith(".py"):
            return importlib.import_module(where)
        spec = importlib.util.spec_from_file_location(f"_vmapinfo_{Path(where).stem}", where)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except Exception as error:
        hint = ". Name it as package.module:name" if "relative import" in str(error) else ""
        raise InvalidInputError(
            f"cannot import {where}: {type(error).__name__}: {error}{hint}"
        ) from error
