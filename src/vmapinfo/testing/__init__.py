"""Assertions on a model, for pytest or unittest. Each takes a model or a Summary."""

from vmapinfo.testing.cost import assert_cost
from vmapinfo.testing.structure import (
    assert_layers,
    assert_params,
    assert_same_structure,
    assert_structure,
)

__all__ = [
    "assert_cost",
    "assert_layers",
    "assert_params",
    "assert_same_structure",
    "assert_structure",
]
