"""Turns an exporter's failure into one short error that names the layer."""

from __future__ import annotations

import io
import logging
import re
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from traceback import walk_tb
from typing import Any

import torch
from torch import fx, nn

from vmapinfo.compat.switches import closing_vmap_levels, unvalidated_distributions
from vmapinfo.errors import VmapinfoError
from vmapinfo.export.examples import Tensors
from vmapinfo.export.program import Flat
from vmapinfo.trace.values import survey

_REASON_WIDTH = 200
_ONNX_NODE = re.compile(r"([\w.]+)/[A-Za-z]+_\d+")  # as formats.py names them


class ExportError(VmapinfoError):
    """An export that failed. ``problem`` is the message without its reassurance."""

    problem = ""

    @classmethod
    def of(cls, what: str, why: str) -> ExportError:
        error = cls(f"{what}, so nothing was written. {why}")
        error.problem = f"{what}. {why}"
        return error


class Unsupported(Exception):
    """Raised by a file format that knows the cause of a failure, in the user's terms."""


@contextmanager
def quiet() -> Iterator[None]:
    """torch's exporters print and log whole graphs when they fail."""
    with ExitStack() as undo:
        undo.enter_context(unvalidated_distributions())
        undo.enter_context(redirect_stdout(io.StringIO()))
        undo.enter_context(redirect_stderr(io.StringIO()))
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield


@contextmanager
def explaining(what: str, model: Flat) -> Iterator[None]:
    """Wraps the user's code, an exporter or a runtime, which may raise anything."""
    try:
        with closing_vmap_levels():
            yield
    except VmapinfoError:
        raise
    except Exception as error:
        chain: list[BaseException] = [error]
        while chain[-1].__cause__ is not None and chain[-1].__cause__ not in chain:
            chain.append(chain[-1].__cause__)
        layer = _failing_layer(chain, model)
        # A chained error would print its graph with the traceback.
        raise ExportError.of(f"{what} in {layer}" if layer else what, _reason(chain)) from None


def _reason(chain: list[BaseException]) -> str:
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    if isinstance(chain[0], Unsupported):
        return str(chain[0])
    if any(isinstance(error, GuardOnDataDependentSymNode) for error in chain):
        return "Its Python code depends on a tensor's values; use torch.where or torch.cond there."
    first_line = str(chain[-1]).strip().partition("\n")[0]
    return f"{type(chain[-1]).__name__}: {textwrap.shorten(first_line, _REASON_WIDTH)}"


def _failing_layer(chain: list[BaseException], model: Flat) -> str:
    """The innermost layer that was running, or whose operator was being converted or run."""
    layers = _layers(model)
    paths = {id(layer): path for path, layer in layers.items()}
    found = None
    for error in chain:
        for frame, _ in walk_tb(error.__traceback__):
            found = paths.get(id(frame.f_locals.get("self")), found)
            if isinstance(node := frame.f_locals.get("node"), fx.Node):
                found = layer_of(node) or found
        # onnxruntime gives the failing node only in its message.
        found = next((p for p in _ONNX_NODE.findall(str(error)) if p in layers), found)
    return _title(found, layers[found]) if found in layers else ""


def layer_of(node: fx.Node) -> str:
    """The path of the layer that ran a traced operator."""
    return layer_path([path for path, _ in node.meta.get("nn_module_stack", {}).values()])


def layer_path(scopes: list[str]) -> str:
    """The innermost of these paths below a Flat, as a path in the user's model."""
    paths = (scope.partition("model.")[2] for scope in reversed(scopes))
    return next(filter(None, paths), "")


def _layers(model: Flat) -> dict[str, nn.Module]:
    transforms = {f"transform {at}": layer for at, layer in enumerate(model.transforms)}
    return dict(nn.Module.named_modules(model.model)) | transforms


def _title(path: str, layer: nn.Module) -> str:
    return f"{repr(path) if path else 'the model'} ({type(layer).__name__})"


def unsteady_layer(model: Flat, inputs: Tensors) -> str:
    """The first layer whose output differs between two runs on the same inputs, if any."""
    runs: list[list[tuple[str, list[torch.Tensor]]]] = []

    def record(title: str) -> Any:
        return lambda _layer, _args, output: runs[-1].append(
            (title, [tensor.clone() for _, tensor in survey(output)[1]])
        )

    with ExitStack() as hooks:
        for path, layer in _layers(model).items():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_hook(record(_title(path, layer))))
        for _ in range(2):
            runs.append([])
            model.named_outputs([tensor.clone() for tensor in inputs.values()])
    for (title, first), (_, second) in zip(*runs, strict=False):
        if not all(map(torch.equal, map(torch.nan_to_num, first), map(torch.nan_to_num, second))):
            return str(title)
    return ""
