import dataclasses
import io
import pickle
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from released import TRACED, UNSTACKED

import vmapinfo


def printed_by(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return done.stdout.strip()


def test_only_the_documented_modules_look_public():
    found = (module.name for module in pkgutil.walk_packages(vmapinfo.__path__, "vmapinfo."))
    public = {name for name in found if "._" not in name}
    assert public == {"vmapinfo.callbacks", "vmapinfo.testing", "vmapinfo.torchinfo"}


def test_torchinfos_habit_gets_its_cure_also_after_an_old_pickle_was_opened():
    pickle.loads((Path(__file__).parent / "data/released/policy.pickle").read_bytes())
    with pytest.raises(ImportError, match=r"summarize.*vmapinfo\.torchinfo\.summary"):
        from vmapinfo import summary  # noqa: F401


def test_old_pickles_open_before_the_package_is_imported():
    stored = Path(__file__).parent / "data/released"
    code = (
        "import pickle, sys\n"
        f"print(pickle.load(open({str(stored / 'step_v3.pickle')!r}, 'rb')).teams[0].size)\n"
        "print('torch' in sys.modules)\n"
        "import torch\n"
        f"print(len(torch.load({str(stored / 'team.pt')!r}, weights_only=False).agent_networks))"
    )
    assert printed_by(code).split() == ["3", "False", "3"]


def names_in_pickle(value):
    found = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            found.add((module, name))
            return super().find_class(module, name)

    Listing(io.BytesIO(pickle.dumps(value))).load()
    return {(module, name) for module, name in found if module.startswith("vmapinfo")}


def test_results_are_made_of_exported_classes():
    model, batch = TRACED["step_v3"]()
    summary = vmapinfo.summarize(model, batch, stats=True, backward=True, optimizer=torch.optim.SGD)
    results = (
        summary,
        vmapinfo.Wiring((vmapinfo.Step("return"),)),
        vmapinfo.diagnose(model, batch),
        vmapinfo.compare_members(model),
        vmapinfo.diff(summary, torch.nn.ReLU()),
    )
    classes = (getattr(vmapinfo, name) for name in vmapinfo.__all__)
    data = {kind.__name__ for kind in classes if dataclasses.is_dataclass(kind)} | {"Totals"}
    assert names_in_pickle(results) == {("vmapinfo", name) for name in data}


@pytest.mark.parametrize("name", [name for name in UNSTACKED if name.endswith("v3")])
def test_unstacked_models_name_nothing_private(name):
    names = names_in_pickle(vmapinfo.unstack(UNSTACKED[name]()[0]))
    assert {module for module, _ in names} == {"vmapinfo"}
    assert not any(name.startswith("_") for _, name in names)


def test_plain_models_and_torch_func_stacks_need_no_torchrl():
    code = """
import sys
sys.modules.update(torchrl=None, tensordict=None)
import torch, vmapinfo
nets, x = [torch.nn.Linear(6, 2) for _ in range(4)], torch.randn(5, 6)
stack = torch.func.stack_module_state(nets)
for summary in vmapinfo.summarize(nets[0], x), vmapinfo.summarize(nets[0], x, params=stack):
    print(summary.params, summary.macs, "Linear" in str(summary))
print(vmapinfo.extract(nets[0], 2, params=stack).weight.equal(nets[2].weight))
print(vmapinfo.compare_members(nets[0], x, params=stack).diversity > 0)
"""
    assert printed_by(code).splitlines() == ["14 60 True", "56 240 True", "True", "True"]


def test_every_public_name_resolves():
    for module in (vmapinfo, vmapinfo.testing, vmapinfo.torchinfo):
        assert all(callable(getattr(module, name)) for name in module.__all__)


def test_a_plain_summary_imports_nothing_heavy():
    code = (
        "import sys, torch, vmapinfo, vmapinfo.testing, vmapinfo.torchinfo\n"
        "from torch import nn\n"
        "net = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())\n"
        "net.extend([nn.LayerNorm(30), nn.Softmax(1)])\n"
        "str(vmapinfo.summarize(net, input_size=(64, 3, 32, 32)))\n"
        "heavy = 'tensordict torchrl torchinfo rich jinja2 graphviz torch._dynamo'.split()\n"
        "print([name for name in heavy if name in sys.modules])"
    )
    assert printed_by(code) == "[]"
