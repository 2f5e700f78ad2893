"""Runs exported files, and the team that they came from."""

from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch
from tensordict.nn import InteractionType, set_interaction_type

from vmapinfo import export_torch


class OnnxFile:
    """An ONNX file as a function from named tensors to named tensors."""

    def __init__(self, file):
        self.session = pytest.importorskip("onnxruntime").InferenceSession(str(file))
        self.graph = pytest.importorskip("onnx").load(file).graph
        self.inputs = {entry.name: entry.shape for entry in self.session.get_inputs()}
        self.outputs = [entry.name for entry in self.session.get_outputs()]

    def __call__(self, feed):
        arrays = self.session.run(None, {name: feed[name].numpy() for name in self.inputs})
        return dict(zip(self.outputs, map(torch.as_tensor, arrays), strict=True))

    @property
    def weights(self):
        floats = [w for w in self.graph.initializer if w.data_type == w.FLOAT and w.dims]
        return sum(torch.Size(weight.dims).numel() for weight in floats)

    @property
    def products(self):
        return sum(node.op_type in ("Gemm", "MatMul", "Conv") for node in self.graph.node)


def act(policy, data):
    with torch.no_grad(), set_interaction_type(InteractionType.DETERMINISTIC):
        return policy(data.clone())


def weights_in(module):
    return sum(map(torch.numel, module.parameters()))


class _Unconverted:
    """A backend whose file is the program itself, which spares a second trace."""

    name = "a program"

    def convert(self, program, example, axes):
        self.program, self.inputs = program, program.inputs
        return b""

    def load(self, content):
        return self

    def __call__(self, feed):
        results = self.program.module(*(feed[name] for name in self.program.inputs))
        return dict(zip(self.program.outputs, results, strict=True))

    def parameters(self):
        return self.program.module.parameters()


def program_of(*arguments, **options):
    """What an export would write, after its check, as a function like a loaded .pt2."""
    backend = _Unconverted()
    with patch("vmapinfo._export.TorchBackend", lambda: backend), TemporaryDirectory() as folder:
        export_torch(*arguments, to=f"{folder}/empty", **options)
    return backend
