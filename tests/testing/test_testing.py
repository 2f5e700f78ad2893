import os
import re
import subprocess
import sys

import pytest
import torch
from nets import Holder, mlp, team, team_sac
from torch import nn

from vmapinfo import summarize
from vmapinfo.testing import assert_layers, assert_params, assert_same_structure, assert_structure

TREE = """
MultiAgentMLP(  # 222 params, trainable
  (agent_networks): ModuleList(
    (0-2): 3 x MLP(  # 74 params each, trainable
      (0): Linear(in_features=6, out_features=8, bias=True)  # 56 params each, trainable
      (1): Tanh()
      (2): Linear(in_features=8, out_features=2, bias=True)  # 18 params each, trainable
    )
  )
)
"""


@pytest.mark.parametrize(
    "text",
    [
        TREE,
        "\r\n".join(line.strip() for line in TREE.splitlines()),
        "\n".join(line.partition("#")[0] for line in TREE.splitlines()),
        "MultiAgentMLP(\n(agent_networks): ModuleList(...)\n)",
        "MultiAgentMLP(\n...\n(1): Tanh()\n...\n)",
        "...\n(0-2): 3 x MLP( # 74 params each, trainable\n...",
    ],
)
def test_structure_matches(text):
    assert_structure(team(), text)
    assert_structure(summarize(team()), text)


@pytest.mark.parametrize(
    ("text", "where"),
    [
        (
            TREE.replace("Tanh", "ReLU"),
            r"at agent_networks\.\*\.1\n  expected: \(1\): ReLU\(\)\n  found:    \(1\): Tanh",
        ),
        (TREE.replace("56 params", "57 params"), r"at agent_networks\.\*\.0"),
        (TREE.replace("      (1): Tanh()\n", ""), "Tanh"),
        (TREE + "(3): Extra()", "nothing more"),
        ("MultiAgentMLP(", "nothing more"),
        ("...\n(1): ReLU()\n...", r"agent_networks\.\*\.1"),
        ("...\n(1): Tanh()\n...\n(0-2): 3 x MLP(\n...", "differs"),
    ],
)
def test_structure_fails(text, where):
    with pytest.raises(AssertionError, match=where):
        assert_structure(team(), text)


def test_layers():
    assert_layers(team(), [nn.Linear, "Tanh", nn.Linear])
    assert_layers(Holder(a=team(), b=mlp(2, 2)), ["MultiAgentMLP", "Linear"])
    assert_layers(team(), [nn.Tanh], path="agent_networks.1.1")
    for wrong in (
        [nn.Linear, nn.ReLU, nn.Linear],
        [nn.Linear, nn.Tanh],
        ["Linear", "Tanh", "Linear", "Tanh"],
    ):
        with pytest.raises(AssertionError, match="layers differ at"):
            assert_layers(team(), wrong)


@pytest.mark.parametrize("path", [None, "agent_networks", "agent_networks.*"])
def test_params(path):
    right = {"total": 222, "each": 74, "trainable": 222, "copies": 3}
    assert_params(team(), **right, path=path)
    for name, value in right.items():
        with pytest.raises(AssertionError, match=f"{name}: expected {value + 1}, found {value}"):
            assert_params(team(), **{name: value + 1}, path=path)


def test_a_lower_bound_does_not_pass_for_a_total():
    with pytest.raises(AssertionError, match="lazy"):
        assert_params(team(None), total=3 * 18)


def test_same_structure():
    assert_same_structure(team(), summarize(team().requires_grad_(False), input_size=(1, 3, 6)))
    pairs = [
        (team(), team(share=True)),
        (team(), team(agents=4)),
        (team(share=True), team(share=True, agents=4)),
        (team(agents=1), team(agents=1, share=True)),
        (team(), team(cells=[9])),
    ]
    for a, b in pairs:
        with pytest.raises(AssertionError, match="differ at agent_networks"):
            assert_same_structure(a, b)


@pytest.mark.parametrize(
    "call",
    [
        lambda: assert_params(team()),
        lambda: assert_layers(team(), []),
        lambda: assert_structure(team(), " ...\n"),
        lambda: assert_params(team_sac(), copies=2),
    ],
)
def test_a_call_with_nothing_definite_to_check_is_an_error(call):
    with pytest.raises(ValueError, match=r"nothing to check|path="):
        call()


def test_the_traceback_ends_in_the_users_test(tmp_path):
    (tmp_path / "test_user.py").write_text(
        "import torch\nfrom vmapinfo.testing import assert_params\n\n"
        "def test_it():\n    assert_params(torch.nn.Linear(1, 1), total=3)\n"
    )
    command = [sys.executable, "-m", "pytest", "--tb=short"]
    printed = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, check=False
    ).stdout
    assert "test_user.py:5" in printed
    assert re.findall(r"(\w+\.py):\d+: in ", printed) == ["test_user.py"]


def test_output_is_the_same_across_hash_seeds():
    code = (
        "import nets, vmapinfo; s = vmapinfo.summarize(nets.team_sac(), nets.transitions(2, 3));"
        "print(s, s.tree(), s.to_json(), s.to_dot(), s.to_html())"
    )
    outputs = {
        subprocess.run(
            [sys.executable, "-c", code],
            cwd=os.path.dirname(os.path.dirname(__file__)),
            env={**os.environ, "PYTHONHASHSEED": seed},
            capture_output=True,
            check=True,
        ).stdout
        for seed in "12"
    }
    assert len(outputs) == 1
    assert b"0x" not in outputs.pop()


def test_the_tree_serves_as_a_syrupy_snapshot(snapshot):
    assert summarize(team()).tree() == snapshot


def test_the_assertions_import_without_torch():
    code = "import sys, vmapinfo.testing; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def nested(width):
    return Holder(stem=mlp(2, 2), trunk=Holder(block=mlp(2, width, 2)))


def failure_of(check, *arguments):
    with pytest.raises(AssertionError) as failure:
        check(*arguments)
    return str(failure.value)


def test_a_failure_names_the_deepest_layer_that_changed():
    tree = summarize(nested(8)).tree()
    skipping = "\n".join([tree.splitlines()[0], "...", *tree.splitlines()[5:]])
    frozen = nested(8)
    frozen.trunk.block[2].requires_grad_(False)
    for text in (tree, skipping):
        for model, path in ((nested(9), "trunk.block.0"), (frozen, "trunk.block.2")):
            first = failure_of(assert_structure, model, text).splitlines()[0]
            assert first == f"structure differs at {path}"


@pytest.mark.parametrize("depth", [None, 1])
def test_the_found_text_can_be_pasted_back(depth):
    message = failure_of(assert_structure, nested(9), summarize(nested(8)).tree(depth))
    found = message.partition("expect this text:\n")[2]
    assert found == summarize(nested(9)).tree(depth)
    assert_structure(nested(9), "\n".join(f"E       {line}" for line in found.splitlines()))


def test_layers_as_the_overview_prints_them():
    net = nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.Linear(6, 64))
    printed = ["Conv2d(3, 8, 3×3, stride=2)", "ReLU", "Linear(6, 64)"]
    assert all(text in str(summarize(net)) for text in printed)
    assert_layers(net, printed)
    assert_layers(net, ["Conv2d(3, 8, 3x3, …)", "ReLU()", repr(net[2])])
    message = failure_of(assert_layers, net, [nn.Conv2d, nn.ReLU, "Linear(6, 6)"])
    assert message.startswith("layers differ at 2: expected Linear(6, 6), found Linear(6, 64)")
    for wrong in ("Conv2d(3, 8, 3×3)", "Conv2d(8, 3, …)", "Conv2d()"):
        assert "differ at 0" in failure_of(assert_layers, net, [wrong, *printed[1:]])


def test_a_failure_says_what_was_not_compared(tmp_path):
    torch.save(mlp(2, 2).state_dict(), tmp_path / "a.pt")
    message = failure_of(assert_same_structure, tmp_path / "a.pt", mlp(2, 3))
    assert "Only names, shapes and dtypes of weights were compared" in message
    assert "one side is a checkpoint" in message
