"""The file formats: each converts a program to bytes, and loads those bytes to verify them."""

from __future__ import annotations

import ast
import io
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn

from vmapinfo._base.errors import MissingExtraError
from vmapinfo._export.arguments import Tensors
from vmapinfo._export.errors import Unsupported, layer_path
from vmapinfo._export.program import Program

Runner = Callable[[Tensors], Tensors]
Axes = Collection[int | None]  # each input's dynamic dimension, if it has one

# onnxruntime's CPU kernels cover these dtypes for some operators at most.
_PARTLY_SUPPORTED = (torch.bfloat16, torch.complex64, torch.complex128, torch.float64)


def dynamic_shapes(example: Any, axes: Axes) -> Any:
    """torch.export's ``dynamic_shapes`` for a tuple or dict of tensors that share their batch."""
    if all(axis is None for axis in axes):
        return None
    batch = torch.export.Dim("batch")
    dims = tuple(None if axis is None else {axis: batch} for axis in axes)
    return (dict(zip(example, dims, strict=True)) if isinstance(example, dict) else dims,)


class OnnxBackend:
    """An ONNX graph, checked in onnxruntime."""

    name = "ONNX"

    def __init__(self) -> None:
        for package in ("onnx", "onnxscript", "onnxruntime"):
            try:
                import_module(package)
            except ImportError:
                raise MissingExtraError.naming("onnx", f"export_onnx needs {package}") from None

    def convert(self, program: Program, example: Tensors, axes: Axes) -> bytes:
        tensors = tuple(example.values())
        self._dtypes = {tensor.dtype for tensor in (*tensors, *program.module.parameters())}
        self._outputs = list(program.outputs)
        if torch.__version__ < "2.8":
            _refuse_branches(program.module, tensors, axes)
        with self._unsupported_dtype(torch.bfloat16):
            exported: Any = torch.onnx.export(
                program.module,
                tensors,
                input_names=list(program.inputs),
                output_names=list(program.outputs),
                dynamic_shapes=dynamic_shapes(tensors, axes),
                dynamo=True,
                verbose=False,
            )
        _name_nodes(proto := exported.model_proto)
        return bytes(proto.SerializeToString())

    def load(self, content: bytes) -> Runner:
        runtime = import_module("onnxruntime")
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        errors = runtime.capi.onnxruntime_pybind11_state
        import_module("onnx").checker.check_model(content)
        with self._unsupported_dtype(
            *_PARTLY_SUPPORTED, on=(errors.NotImplemented, errors.InvalidGraph)
        ):
            session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        needed = [entry.name for entry in session.get_inputs()]

        def run(feed: Tensors) -> Tensors:
            with self._unsupported_dtype(torch.bfloat16):
                arrays = session.run(None, {name: feed[name].numpy() for name in needed})
            return dict(zip(self._outputs, map(torch.as_tensor, arrays), strict=False))

        return run

    @contextmanager
    def _unsupported_dtype(self, *suspects: torch.dtype, on: Any = Exception) -> Iterator[None]:
        """Puts a failure down to one of these dtypes, if the model uses it."""
        try:
            yield
        except on as error:
            dtype = next((dtype for dtype in suspects if dtype in self._dtypes), None)
            if dtype is None:
                raise
            raise Unsupported(
                f"onnxruntime lacks {str(dtype).removeprefix('torch.')} here. Convert the model "
                "and its inputs with .float(), or use export_torch."
            ) from error


def _refuse_branches(module: nn.Module, tensors: tuple[torch.Tensor, ...], axes: Axes) -> None:
    """Where torch.export fails, torch 2.7 makes ONNX from a trace, with the example's branch."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    shapes = dynamic_shapes(tensors, axes)
    try:
        torch.export.export(module, tensors, dynamic_shapes=shapes, strict=False)
    except GuardOnDataDependentSymNode:
        raise
    except Exception:  # a trace gets past other obstacles, and the check judges its result
        return


def _name_nodes(proto: Any) -> None:
    """Names each node after its layer's path, which is what Netron shows."""
    for number, node in enumerate(proto.graph.node):
        metadata = {entry.key: entry.value for entry in node.metadata_props}
        path = layer_path(ast.literal_eval(metadata.get("pkg.torch.onnx.name_scopes", "[]")))
        node.name = f"{path}/{node.op_type}_{number}".lstrip("/")
        # The rest is stack traces, with paths on the exporting machine.
        del node.metadata_props[:]


class TorchBackend:
    """A saved ExportedProgram, whose module takes and returns a dict."""

    name = "a .pt2 file"

    def convert(self, program: Program, example: Tensors, axes: Axes) -> bytes:
        for weight in (*program.module.parameters(), *program.module.buffers()):
            weight.requires_grad_(False)
            weight.data = weight.data.clone()  # a view would save its whole stack
        exported = torch.export.export(
            _ByName(program),
            (example,),
            dynamic_shapes=dynamic_shapes(example, axes),
            strict=False,
        )
        for node in exported.graph.nodes:
            node.meta.pop("stack_trace", None)  # it has paths on the exporting machine
            if getattr(node.target, "namespace", "aten") not in ("aten", "prims", "higher_order"):
                raise Unsupported(f"torch alone does not have the operator {node.target}.")
        torch.export.save(exported, content := io.BytesIO())
        return content.getvalue()

    def load(self, content: bytes) -> Runner:
        module: Runner = torch.export.load(io.BytesIO(content)).module()
        return module


Backend = OnnxBackend | TorchBackend  # ``load`` takes what the last ``convert`` returned


class _ByName(nn.Module):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self.flat, self.inputs, self.outputs = program.module, program.inputs, program.outputs

    def forward(self, inputs: Tensors) -> Tensors:
        results = self.flat(*(inputs[name] for name in self.inputs))
        return dict(zip(self.outputs, results, strict=True))
