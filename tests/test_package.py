import subprocess
import sys

import vmapinfo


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
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"
