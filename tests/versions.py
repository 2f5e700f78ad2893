"""Skips for what an older dependency cannot do."""

import pytest
import torch


def skip_on_torch_2_7(why):
    if torch.__version__ < "2.8":
        pytest.skip(f"torch 2.7 {why}")
