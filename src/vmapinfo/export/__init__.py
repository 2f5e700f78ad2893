"""Writes a team, or one of its agents, as a file that runs without TorchRL."""

from vmapinfo.export.exporting import export_onnx, export_torch

__all__ = ["export_onnx", "export_torch"]
