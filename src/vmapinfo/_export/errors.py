"""Turns an exporter's failure into one short error that names the layer."""

from __future__ import annotations

import logging
import re
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from traceback import walk_tb
from typing import Any

import torch
from torch import fx, nn

from vmapinfo._base.errors import VmapinfoError
from vmapinfo._compat.switches import closing_vmap_levels, unvalidated_distributions
from vmapinfo._compat.tensors import is_static
from vmapinfo._export.arguments import Tensors
from vmapinfo._export.program import FlatModel
from vmapinfo._trace.errors import chain_of
from vmapinfo._trace.values import survey

_REASON_WIDTH = 200
# A layer's path in an ONNX node's name, as the backend gives it, or in that of a traced constant.
_NAMED_LAYER = re.compile(r"([\w.]+)/[A-Za-z]+_\d+|model\.([\w.]+)\.lifted_tensor_\d+")


class ExportError(VmapinfoError):
    """An export that failed. ``problem`` is its message without "so nothing was written"."""

    problem = ""

    @classmethod
    def of(cls, what: str, why: str) -> ExportError:
        error = cls(f"{what}, so nothing was written. {why}")
        error.problem = f"{what}. {why}"
        return error


class Unsupported(Exception):
    """Raised by a backend that knows the cause of a failure, in the user's terms."""


class _MutedStream:
    """A stream that drops what one thread writes. A log handler made meanwhile may keep it."""

    def __init__(self, stream: Any) -> None:
        self.stream, self.thread = stream, threading.get_ident()

    def write(self, text: str) -> Any:
        return len(text) if threading.get_ident() == self.thread else self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextmanager
def quiet_exporters() -> Iterator[None]:
    """Mutes torch's exporters, which print and log whole graphs when they fail."""
    with ExitStack() as undo:
        undo.enter_context(unvalidated_distributions())
        for redirect, stream in ((redirect_stdout, sys.stdout), (redirect_stderr, sys.stderr)):
            muted: Any = _MutedStream(stream)
            undo.enter_context(redirect(muted))
            undo.callback(setattr, muted, "thread", None)
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        yield


@contextmanager
def as_export_error(what: str, model: FlatModel) -> Iterator[None]:
    """Turns whatever the user's code, an exporter or a runtime raises into an ExportError."""
    try:
        with closing_vmap_levels():
            yield
    except VmapinfoError:
        raise
    except Exception as error:
        # tensordict adds notes as causes, which have no traceback.
        chain = [link for link in chain_of(error) if link.__traceback__]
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


def _failing_layer(chain: list[BaseException], model: FlatModel) -> str:
    """The innermost layer that was running, or whose operator was being converted or run.

    It is read from the tracebacks' locals. Hooks would not do: the exporters convert a graph after
    the forward has returned, and only their frames hold the node that failed.
    """
    layers = _layers(model)
    paths = {id(layer): path for path, layer in layers.items()}
    found = None
    for error in chain:
        for frame, _ in walk_tb(error.__traceback__):
            found = paths.get(id(frame.f_locals.get("self")), found)
            if isinstance(node := frame.f_locals.get("node"), fx.Node):
                found = layer_of(node) or found
        # Some failures come after the forward, and have the layer only in their message.
        named = (node or constant for node, constant in _NAMED_LAYER.findall(str(error)))
        found = next((path for path in named if path in layers), found)
    return _title(found, layers[found]) if found in layers else ""


def layer_of(node: fx.Node) -> str:
    """The path of the layer that ran a traced operator."""
    return layer_path([path for path, _ in node.meta.get("nn_module_stack", {}).values()])


def layer_path(scopes: list[str]) -> str:
    """The innermost of these paths below a FlatModel, as a path in the user's model."""
    paths = (scope.partition("model.")[2] for scope in reversed(scopes))
    return next(filter(None, paths), "")


def _layers(model: FlatModel) -> dict[str, nn.Module]:
    transforms = {f"transform {at}": layer for at, layer in enumerate(model.transforms)}
    return dict(nn.Module.named_modules(model.model)) | transforms


def _title(path: str, layer: nn.Module) -> str:
    return f"{repr(path) if path else 'the model'} ({type(layer).__name__})"


@contextmanager
def _after_each_layer(model: FlatModel, callback: Callable[[str, Any], None]) -> Iterator[None]:
    """Calls ``callback`` with each layer's title and output."""
    with ExitStack() as hooks:
        for path, layer in _layers(model).items():
            if not isinstance(layer, torch.jit.ScriptModule):
                title = _title(path, layer)
                hook = layer.register_forward_hook(lambda _, __, out, t=title: callback(t, out))
                hooks.enter_context(hook)
        yield


def nondeterministic_layer(model: FlatModel, inputs: Tensors) -> str:
    """The first layer whose output differs between two runs on the same inputs, if any."""
    seen: list[tuple[str, list[torch.Tensor]]] = []

    def record(title: str, output: Any) -> None:
        seen.append((title, [tensor.nan_to_num() for _, tensor in survey(output)[1]]))

    with _after_each_layer(model, record):
        for _ in range(2):
            model.sample(inputs)
    second_run = seen[len(seen) // 2 :]
    runs = zip(seen, second_run, strict=False)
    return next((title for (title, a), (_, b) in runs if not all(map(torch.equal, a, b))), "")


def batch_fixing_layer(model: FlatModel) -> str:
    """The first layer after which a trace has the batch size as a constant, if any."""
    example = tuple(model.example.for_tracing(None).values())
    axes = model.example.batch_axes.values()
    batches: list[Any] = []
    found: list[str] = []

    def record(title: str, _output: Any) -> None:
        if any(map(is_static, batches)):
            found.append(title)

    def note_batches(_: nn.Module, args: Any) -> None:
        batches.extend(x.shape[at] for x, at in zip(args, axes, strict=True) if at is not None)

    shapes = (tuple(None if at is None else {at: torch.export.Dim.AUTO} for at in axes),)
    with (
        model.register_forward_pre_hook(note_batches),
        _after_each_layer(model, record),
        suppress(ExportError),
        as_export_error("", model),
    ):
        torch.export.export(model, example, dynamic_shapes=shapes, strict=False)
    return found[0] if found else ""
