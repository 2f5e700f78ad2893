"""Runs exported files, and the team that they came from."""

import pytest
import torch
from tensordict.nn import InteractionType, set_interaction_type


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
