"""Recurrent state goes in under its key, and comes out under next and that key."""

import pytest
import torch
from exported import OnnxFile, act, program_of
from nets import Holder, team
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.modules import GRUModule, LSTMModule

from vmapinfo import VmapinfoError, export_onnx, export_torch

pytest.importorskip("onnxruntime")


def recurrent(kind, head):
    cell = kind(input_size=6, hidden_size=8, in_key="observation", out_key="memory")
    return TensorDictSequential(cell, TensorDictModule(head, ["memory"], ["action"]))


def step(*batch, reset=False):
    flags = torch.full((*batch, 1), reset)
    return TensorDict({"observation": torch.randn(*batch, 6), "is_init": flags}, batch)


@pytest.mark.parametrize(
    ("kind", "agent"), [(GRUModule, None), (LSTMModule, None), (GRUModule, 1), (LSTMModule, 2)]
)
def test_it_follows_the_policy_through_a_reset(tmp_path, kind, agent):
    if kind is LSTMModule and agent is not None and torch.__version__ < "2.13":
        pytest.skip("older torch cannot trace an LSTMModule that a team shares")
    batch = (1,) if agent is None else (1, 3)
    policy = recurrent(kind, nn.Linear(8, 2) if agent is None else team(8, 2))
    options = {"agent": agent, "outputs": ["action"], "batch": 1}
    if agent is None:
        file = OnnxFile(export_onnx(policy, step(*batch), to=tmp_path / "a.onnx", **options))
    else:
        file = program_of(policy, step(*batch), **options)
    states = [name for name in file.inputs if name.startswith("recurrent_state")]
    assert len(states) == (1 if kind is GRUModule else 2)

    def own(tensor):
        return tensor if agent is None else tensor[:, agent]

    ours, theirs = {name: torch.zeros(1, 1, 8) for name in states}, {}
    for at in range(6):
        data = step(*batch, reset=at == 4)
        got = file({key: own(value) for key, value in data.items()} | ours)
        right = act(policy, data.update(theirs))
        assert_close(got["action"], own(right["action"]))
        ours, theirs = {name: got[f"next.{name}"] for name in states}, right["next"]


def test_the_error_says_to_fix_the_batch(tmp_path):
    model = nn.Sequential(team(), Holder(lambda _, x: x * len(x)))
    with pytest.raises(VmapinfoError, match=r"pass batch=, such as batch=1\. '1' \(Holder\)"):
        export_torch(model, torch.ones(4, 3, 6), to=tmp_path / "a.pt2")


class Summing(TensorDictModuleBase):
    """Writes its next state without declaring it."""

    in_keys, out_keys = ["observation", "total"], ["action"]

    def __init__(self, update, read=lambda total: total):
        super().__init__()
        self.update, self.read = update, read

    def forward(self, data):
        total = self.update(data["total"], data["observation"])
        return data.set("action", self.read(total)).set(("next", "total"), total)


def totals():
    return TensorDict({"observation": torch.rand(2, 3, 6), "total": torch.zeros(2, 3, 6)}, [2])


def test_state_that_agents_read_from_each_other_comes_out_whole(tmp_path):
    policy, data = Summing(torch.add, lambda total: total - total.mean(1, True)), totals()
    with pytest.warns(UserWarning, match="'observation', 'total'"):
        file = export_torch(policy, data, agent=0, to=tmp_path / "a.pt2")
    got, right = torch.export.load(file).module()(data.to_dict()), act(policy, data)
    assert_close(got, {"action": right["action"][:, 0], "next.total": right["next", "total"]})


def test_a_fault_that_shows_only_in_later_steps_is_caught(tmp_path):
    def update(total, observation):
        return (2 if torch.compiler.is_compiling() else 1) * total + observation

    with pytest.raises(VmapinfoError, match="in step 2 of an episode"):
        export_torch(Summing(update), totals(), to=tmp_path / "a.pt2")


def test_a_fault_that_shows_only_at_a_reset_is_caught(tmp_path):
    def update(total, is_init):
        kept = total if torch.compiler.is_compiling() else total * ~is_init
        return kept + 1

    policy = TensorDictModule(update, ["total", "is_init"], [("next", "total")])
    with pytest.raises(VmapinfoError, match="in step 4 of an episode"):
        export_torch(policy, step(2).set("total", torch.ones(2, 1)), to=tmp_path / "a.pt2")
