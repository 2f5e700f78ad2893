"""Runs on_device.py in a process of its own, since a second device changes all of torch."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from devices.stand_in import build


def run_on_device(**variables):
    tests = Path(__file__).with_name("on_device.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", tests],
        env={**os.environ, "PYTEST_ADDOPTS": "", **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_models_on_the_stand_in(request, tmp_path):
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("the stand-in device needs Linux and a C++ compiler")
    cache = getattr(request.config, "cache", None)
    run_on_device(STAND_IN=str(build(cache.mkdir("stand-in") if cache else tmp_path)))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_models_on_cuda():
    run_on_device()
