import json
import os
import subprocess
import sys

import pytest
import torch
from nets import team
from torch import nn

from vmapinfo import largest_batch, summarize
from vmapinfo._cli import main

MODEL = """
from torchrl.modules import MultiAgentMLP

def build(agents=3):
    print("building")
    return MultiAgentMLP(6, 2, agents, centralized=False, share_params=False, depth=1, num_cells=8)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(MODEL)
    torch.save(team().state_dict(), "net.pt")
    summarize(team()).save("net.json")


def command(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "vmapinfo", *arguments], capture_output=True, check=False, **options
    )


@pytest.mark.parametrize("source", ["model.py:build", "net.pt", "net.json"])
def test_each_kind_of_source(source, capsys):
    assert main([source, "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["totals"]["params"] == 222


def test_a_class_with_arguments(capsys):
    arguments = "n_agent_inputs=6 n_agent_outputs=2 n_agents=4 centralized=false "
    arguments += "share_params=False depth=1 num_cells=[8] activation_class=nn.ReLU"
    assert main(["torchrl.modules:MultiAgentMLP", *(f"--arg={a}" for a in arguments.split())]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("296 = 4 agents × 74", "ReLU"))
    assert "\x1b" not in printed


@pytest.mark.parametrize("size", ["8,3,6", "8x3x6", "(8, 3, 6)", "[8,3,6,]", "8 3 6"])
def test_sizes_as_people_type_them(size, capsys):
    main(
        [
            "model.py:build",
            "--input-size",
            size,
            "--columns",
            "output,macs",
            "--depth",
            "1",
            "--stats",
            "--expand",
        ]
    )
    assert "1,536 for a batch of 8, input [8, 3, 6]" in capsys.readouterr().out


def test_one_screen_unless_full(capsys):
    summary = summarize(nn.Sequential(*(nn.Linear(n, n + 1) for n in range(1, 100))))
    summary.save("deep.json")
    assert main(["deep.json"]) == main(["deep.json", "--full"]) == 0
    assert capsys.readouterr().out == f"{summary}\n{summary.table()}\n"


@pytest.mark.parametrize("name", ["adam", "torch.optim.AdamW", "torch.optim:Adam"])
def test_a_training_step(name, capsys):
    assert main(["model.py:build", "--input-size=8,3,6", "--optimizer", name, "--format=json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["totals"]["backward_macs"] == 8 * 3 * (6 * 8 + 2 * 8 * 2)
    assert 2 * 222 * 4 <= document["memory"]["optimizer"] < 3 * 222 * 4


def test_memory_is_answered_with_a_batch(capsys):
    arguments = ["model.py:build", "--input-size=8,3,6", "--backward", "--memory", "1 MB"]
    batch = largest_batch(team(), input_size=(8, 3, 6), backward=True, memory=10**6)
    answer = f"Largest batch for a training step in 1.0 MB: {batch:,}\n"
    assert main(arguments) == 0
    assert capsys.readouterr().out.endswith(answer)
    assert main([*arguments, "--format=json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["totals"]["params"] == 222
    assert printed.err.endswith(answer)


def test_the_values_in_files(capsys):
    state = torch.load("net.pt")
    state["params.0.bias"][1, 0] = torch.nan
    torch.save(state, "broken.pt")
    assert main(["broken.pt", "--stats"]) == 0
    assert "[non-finite]" in capsys.readouterr().out
    assert main(["diff", "net.pt", "broken.pt"]) == 0
    assert main(["diff", "net.pt", "broken.pt", "--stats"]) == 1
    assert main(["diff", "model.py:build", "net.pt", "--stats"]) == 1


@pytest.mark.parametrize("source", ["saved.json", "saved.json/model.safetensors.index.json"])
def test_a_folder_of_shards_or_its_index(source, tmp_path, capsys):
    safetensors = pytest.importorskip("safetensors.torch")
    (folder := tmp_path / "saved.json").mkdir()
    files = {name: f"{name}.safetensors" for name in ("weight", "bias")}
    for name, tensor in nn.Linear(3, 2).state_dict().items():
        safetensors.save_file({name: tensor}, folder / files[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert main([source, "--format=json"]) == 0
    assert json.loads(capsys.readouterr().out)["totals"]["params"] == 8


@pytest.mark.parametrize("source", ["a.json", "a.py", "~/net.pt", "m.bin.index.fp16.json"])
def test_it_opens_what_the_api_opens(source, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("a.py", "net.pt"):
        torch.save(nn.Linear(3, 2), name)
    (tmp_path / "m.bin.index.fp16.json").write_text('{"weight_map": {"weight": "a.json"}}')
    torch.save(nn.Linear(3, 2).state_dict(), "a.json")
    assert main([source, "--format=json"]) == 0
    assert json.loads(capsys.readouterr().out)["totals"]["params"] == 8


def test_a_source_in_the_home_folder_is_not_overwritten(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["~/net.json", "-o", "net.json"]) == 2
    assert "overwrite" in capsys.readouterr().err


def test_output_to_a_file(tmp_path, capsys):
    assert (
        main(["net.json", "-o", "a.html"])
        == main(["net.json", "-o", "a.txt", "--format", "tree"])
        == 0
    )
    assert (tmp_path / "a.html").read_text("utf-8").startswith("<!DOCTYPE")
    assert (tmp_path / "a.txt").read_text().startswith("MultiAgentMLP(")
    assert capsys.readouterr().out == ""


def test_diff_has_diffs_exit_codes(capsys):
    assert (
        main(["diff", "net.json", "model.py:build"])
        == main(["diff", "model.py:build", "net.pt"])
        == 0
    )
    assert main(["diff", "net.json", "model.py:build", "--arg", "agents=4"]) == 1
    assert "copies 3 → 4" in capsys.readouterr().out
    assert main(["diff", "net.json", "absent.json"]) == 2


def test_diff_of_two_versions_keeps_their_neighbours_apart(tmp_path):
    for folder, width in (("old", 2), ("new", 3)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "widths.py").write_text(f"WIDTH = {width}")
        (tmp_path / folder / "net.py").write_text(
            "def net():\n    import torch, widths\n    return torch.nn.Linear(widths.WIDTH, 1)"
        )
    assert main(["diff", "old/net.py:net", "new/net.py:net"]) == 1


@pytest.mark.parametrize(
    ("arguments", "clue"),
    [
        ("absent.pt", "no file"),
        ("model.py", "model.py:build"),
        ("model.py:other", "has no 'other'"),
        ("sys:exit", "called sys.exit"),
        ("net.pt --format table -o net.pt", "overwrite"),
        ("nowhere:build", "cannot import"),
        ("torch.nn:Linear", "--arg"),
        ("model.py:build --arg agents=nn.Relu", "torch has no 'nn.Relu'"),
        (
            "torch.nn:Linear --arg in_features=2 --arg out_features=2 --input-size 1,3",
            "forward failed",
        ),
        ("net.pt --input-size 1,3", "applies only"),
        ("net.json --stats", "applies only"),
        ("net.pt --memory 1GB", "applies only"),
        ("model.py:build --memory lots", "24 GB"),
        ("model.py:build --input-size 8,3,6 --optimizer adamm", "AdamW"),
        ("model.py:build --input-size 8,3,6 --optimizer sgd --memory 100", "weights"),
        ("model.py:build --backward", "pass --input-size"),
        ("model.py:build --memory 1GB", "pass --input-size"),
        ("net.json --columns flops", "no column"),
        ("net.json -o a.xlsx", "format"),
        ("net.json --input-size 8,,x", "not a shape"),
    ],
)
def test_an_error_is_one_line_on_stderr(arguments, clue, capsys):
    try:
        status = main(arguments.split())
    except SystemExit as stop:
        status = stop.code
    printed = capsys.readouterr()
    assert (status, printed.out, printed.err.replace("building\n", "").count("\n")) == (2, "", 1)
    assert clue in printed.err


def test_a_console_without_utf8():
    done = command("net.json", env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert b"`- agent_networks: 3 agents x MLP" in done.stdout


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [sys.executable, "-m", "vmapinfo", "net.json"],
        stdout=writer,
        stderr=subprocess.PIPE,
        check=False,
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("argument", ["--help", "net.json"])
def test_torch_is_not_imported_without_need(argument):
    done = command(argument, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}, text=True)
    imported = [line.rpartition("|")[2].strip() for line in done.stderr.splitlines()]
    assert done.returncode == 0
    assert "vmapinfo._cli" in imported
    assert "torch" not in imported


def test_an_unforeseen_error_keeps_its_traceback_and_is_no_difference(capsys, monkeypatch):
    monkeypatch.setattr("vmapinfo._cli.diff", lambda *_, **__: 1 / 0)
    assert main(["diff", "net.json", "net.json"]) == 2
    assert "Traceback" in capsys.readouterr().err


DIAGNOSED = """
from torch import nn

def build(bias=0.1):
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 2))
    nn.init.constant_(model[0].bias, bias)
    return model
"""


def test_diagnose_exits_with_1_on_a_fault(tmp_path, capsys):
    (tmp_path / "net.py").write_text(DIAGNOSED)
    arguments = ["diagnose", "net.py:build", "--input-size", "64x6"]
    assert main(arguments) == 0
    assert "Output RMS" in capsys.readouterr().out
    assert main([*arguments, "--arg", "bias=-50"]) == 1
    assert "[dead-layer]" in capsys.readouterr().out
    assert main([*arguments, "--arg", "bias=-50", "-o", "found.json"]) == 1
    assert main(["found.json"]) == 0


def test_diagnose_needs_code(capsys):
    assert main(["diagnose", "net.pt"]) == 2
    assert "model.py:build" in capsys.readouterr().err
