import runpy
import sys
from pathlib import Path

import pytest


def test_one_file_for_each_agent_gets_the_teams_return(tmp_path, monkeypatch):
    for package in ("vmas", "onnxruntime"):
        pytest.importorskip(package)
    monkeypatch.setattr(sys, "argv", ["deploy_vmas.py", str(tmp_path)])
    ran = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "deploy_vmas.py"))
    assert abs(ran["team_return"]) > 0.1
    assert ran["robots_return"] == pytest.approx(ran["team_return"], abs=1e-3)
    assert len(list(tmp_path.iterdir())) == 3
