import importlib.util
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from nets import mlp, team_sac, transitions

from vmapinfo import Step, Summary, Wiring, _pytest_plugin, diff, summarize
from vmapinfo.testing import assert_snapshot

USERS_TEST = """
import os, pathlib
from vmapinfo import Summary
from vmapinfo.testing import assert_snapshot

def test_net():
    assert_snapshot(Summary.from_json(pathlib.Path("given.json").read_text()), "deep/er/net.json")
"""


@pytest.fixture
def updating(monkeypatch):
    monkeypatch.setattr(_pytest_plugin, "_flags", [True])


@pytest.mark.parametrize("workers", [[], ["-p", "xdist.plugin", "-n", "1"]])
def test_only_the_flag_writes(tmp_path, workers):
    if workers and not importlib.util.find_spec("xdist"):
        pytest.skip("needs xdist")

    def run(width, *flags):
        summarize(mlp(2, width)).save(tmp_path / "given.json")
        command = [sys.executable, "-m", "pytest", "-p", "vmapinfo._pytest_plugin", *workers]
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            [*command, *flags], cwd=tmp_path, env=env, capture_output=True, text=True, check=False
        )
        return done.returncode, done.stdout

    (tmp_path / "test_net.py").write_text(USERS_TEST)
    file = tmp_path / "deep/er/net.json"
    code, text = run(3)
    assert (code, (tmp_path / "deep").exists()) == (1, False)
    assert "run pytest --vmapinfo-update" in text
    assert run(3, "--vmapinfo-update")[0] == run(3)[0] == 0
    code, text = run(4)
    assert (code, Summary.from_json(file.read_bytes()).params) == (1, 9)
    assert "out_features=3 → out_features=4" in text
    assert run(4, "--vmapinfo-update")[0] == 0
    assert Summary.from_json(file.read_bytes()).params == 12


def test_a_file_that_matches_is_left_untouched(tmp_path, updating):
    summarize(mlp(2, 3)).save(file := tmp_path / "net.json")
    before = file.read_bytes()
    assert_snapshot(mlp(2, 3).double(), file)
    assert file.read_bytes() == before


def test_values_and_the_kind_of_run_leave_no_trace(tmp_path, updating):
    step = {"stats": True, "backward": True, "optimizer": torch.optim.Adam}
    for name, options in (("a.json", {}), ("b.json", step)):
        summary = summarize(team_sac(), transitions(4, 3), **options)
        assert_snapshot(summary, tmp_path / name)
        assert not diff(Summary.from_json((tmp_path / name).read_bytes()), summary)
    assert (tmp_path / "a.json").read_bytes() == (tmp_path / "b.json").read_bytes()


def test_each_layer_weight_and_step_has_one_line(tmp_path, updating):
    wiring = Wiring((Step("relu", ("input",)), Step("return", ("relu",))))
    root = summarize(mlp(2, 3, 2)).root
    children = tuple(replace(child, wiring=wiring) for child in root.children)
    summary = Summary(replace(root, wiring=wiring, children=children))
    assert_snapshot(summary, file := tmp_path / "net.json")
    lines = file.read_text("utf-8").splitlines()
    assert [line.count('"name"') for line in lines if '"name"' in line] == [1] * (4 + 4 + 2)
    assert Summary.from_json(file.read_bytes()) == summary


def test_a_merge_conflict_is_cured_by_the_flag(tmp_path, monkeypatch):
    file = tmp_path / "net.json"
    file.write_text("<<<<<<< HEAD\n" + summarize(mlp(2, 3)).to_json())
    monkeypatch.setattr(_pytest_plugin, "_flags", [False])
    with pytest.raises(AssertionError, match=r"(?s)cannot be read.*--vmapinfo-update"):
        assert_snapshot(mlp(2, 3), file)
    monkeypatch.setattr(_pytest_plugin, "_flags", [True])
    assert_snapshot(mlp(2, 3), file)
    assert Summary.from_json(file.read_bytes()).params == 9


def test_another_file_is_never_replaced(tmp_path, updating):
    (file := tmp_path / "config.json").write_text('{"lr": 1}')
    with pytest.raises(ValueError, match="not a snapshot"):
        assert_snapshot(mlp(2, 3), file)
    assert file.read_text() == '{"lr": 1}'
    with pytest.raises(ValueError, match="not a file"):
        assert_snapshot(mlp(2, 3), tmp_path)


def test_the_plugin_imports_no_torch():
    code = "import sys, vmapinfo._pytest_plugin; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_snapshot_without_a_run_does_not_pass_for_one_with_wiring(tmp_path):
    summarize(mlp(2, 3)).save(file := tmp_path / "net.json")
    with pytest.raises(AssertionError, match="taken without inputs"):
        assert_snapshot(summarize(mlp(2, 3), input_size=(4, 2)), file)
