"""Calling conventions come from the integrations, and stored models still find theirs."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from nets import CustomTeam, mlp, team
from torch.testing import assert_close

import vmapinfo
from vmapinfo import VmapinfoError, unstack

STORED = Path(__file__).parents[1] / "data" / "released"

LIBRARY = """
import torch
from tensordict import TensorDict

class Committee(torch.nn.Module):
    def __init__(self):
        super().__init__()
        voters = [torch.nn.Linear(6, 2) for _ in range(4)]
        self.params = TensorDict.from_modules(*voters, as_module=True)
        self.voter = torch.nn.Linear(6, 2, device="meta")

    def votes(self, x):
        def one(params):
            with params.to_module(self.voter):
                return self.voter(x)
        return torch.vmap(one)(self.params)

    def forward(self, x):
        return self.votes(x).mean(0)
"""
INTEGRATION = """
import torch
from vmapinfo._integrations import hooks
from vmapinfo._isolate.adapters import Adapter

class VoterLoop(Adapter):
    def votes(self, x):
        return torch.stack([voter(x) for voter in self.voter])

def committee(copy):
    return VoterLoop if copy.inherits("committees", "votes") else None

def register():
    hooks.adapter_for.add(committee)
"""
PROGRAM = """
import committees, torch, vmapinfo._integrations
vmapinfo._integrations.LIBRARIES["committees"] = ("committees",)
model, x = committees.Committee(), torch.randn(3, 6)
torch.testing.assert_close(vmapinfo.unstack(model)(x), model(x))
"""


def test_one_more_file_teaches_a_librarys_convention(tmp_path):
    package = shutil.copytree(Path(vmapinfo.__file__).parent, tmp_path / "vmapinfo")
    (package / "_integrations" / "committees.py").write_text(INTEGRATION)
    (tmp_path / "committees.py").write_text(LIBRARY)
    subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, check=True)

    without = {"__name__": "committees"}
    exec(LIBRARY, without)
    with pytest.raises(VmapinfoError, match="calling convention"):
        unstack(without["Committee"]())(torch.randn(3, 6))


@pytest.mark.parametrize(
    "reach",
    [
        lambda net, x: net.params["0", "weight"],
        lambda net, x: net.params.flatten_keys(),
        lambda net, x: torch.vmap(lambda params: params["0", "bias"])(net.params),
    ],
)
def test_a_forward_that_reads_its_store_says_why_it_cannot_run(reach):
    net = type("Reaching", (CustomTeam,), {"forward": reach})(lambda: mlp(6, 2))
    net(None)
    with pytest.raises(VmapinfoError, match="Reaching cannot run"):
        unstack(net)(None)


def test_other_errors_stay_the_users_whatever_they_say():
    def complain(*_):
        raise ValueError("UnstackedParams")

    net = team()
    with pytest.raises(ValueError, match="expected input"):
        unstack(net)(torch.ones(4, 5, 6))
    unstacked = unstack(net)
    unstacked.agent_networks[1].register_forward_hook(complain)
    with pytest.raises(ValueError, match=r"^UnstackedParams$"):
        unstacked(torch.ones(4, 3, 6))


@pytest.mark.parametrize(
    ("name", "library"), [("benchmarl_gru", "benchmarl"), ("q_ensemble", "torchrl.modules")]
)
def test_models_that_the_release_unstacked_still_run(name, library):
    """Each file has the un-stacked model, its inputs, and what the stacked original gave."""
    if not hasattr(pytest.importorskip(library), "TdMpc2QEnsemble") and name == "q_ensemble":
        pytest.skip("this torchrl has no TdMpc2QEnsemble")
    model, inputs, expected = torch.load(STORED / f"{name}.pt", weights_only=False)
    got = model(*inputs)
    assert_close(got[model.out_keys[0]] if name == "q_ensemble" else got, expected)
