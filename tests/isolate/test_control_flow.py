import subprocess
import sys

import pytest
import torch
from nets import Holder
from oracles import codes
from tensordict import TensorDict
from torch import nn
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention import flex_attention as flex
from torchrl import modules
from versions import skip_on_torch_2_7

from vmapinfo import summarize

NEW_PROCESS = """
import sys, torch, vmapinfo
from torch._higher_order_ops import scan, while_loop

def attend(x):
    from torch.nn.attention.flex_attention import flex_attention
    heads = x[None, None]
    return flex_attention(heads, heads, heads, lambda score, b, h, q, k: score + q - k)

class Net(torch.nn.Linear):
    def forward(self, x):
        w = self.weight
        x = torch.cond(x.sum() > -1e9, lambda x: x @ w, lambda x: -x @ w @ w, (x,))
        x = while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x @ w), (torch.tensor(0), x))[1]
        return attend(scan(lambda h, row: (h @ w + row, h + 1), torch.zeros(16), x)[1])

model, x, finders = Net(16, 16), torch.randn(4, 16), list(sys.meta_path)
assert "torch._dynamo" not in sys.modules
summary = vmapinfo.summarize(model, x)
assert (summary.macs, summary.notes) == ((1 + 3 + 1) * 4 * 256 + 4 * 4 * 32, ()), summary
assert not [f for f in sys.meta_path if f not in finders and "vmapinfo" in type(f).__module__]
with torch.no_grad():
    assert model(x).shape == (1, 1, 4, 16)
graphs = []
torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)(x)
assert graphs, "torch.compile stayed off"
"""


def test_in_a_process_that_has_not_imported_dynamo():
    skip_on_torch_2_7("hands flex_attention to no dispatch mode")
    run = subprocess.run([sys.executable, "-c", NEW_PROCESS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]


def either(m, x):
    return torch.cond(x.sum() > 0, lambda x: m.a(x), lambda x: m.b(m.a(x)), (x,))


@pytest.mark.parametrize("rows", [2, 5000])
@pytest.mark.parametrize(("sign", "layers"), [(1, 1), (-1, 2)])
def test_cond_counts_the_branch_that_runs(rows, sign, layers):
    model = Holder(either, a=nn.Linear(6, 6), b=nn.Linear(6, 6))
    summary = summarize(model, sign * torch.ones(rows, 6))
    assert (summary.macs, summary["a"].macs) == (layers * rows * 36, rows * 36)
    assert "dispatch" not in vars(torch.ops.higher_order.cond)


def test_cond_under_vmap_runs_both_branches():
    model = Holder(lambda m, x: torch.vmap(lambda row: either(m, row))(x))
    model.a, model.b = nn.Linear(6, 6), nn.Linear(6, 6)
    assert summarize(model, torch.randn(5, 6)).macs == 3 * 5 * 36


@pytest.mark.parametrize("turns", [0, 3])
def test_while_loop_keeps_the_nesting_of_what_it_carries(turns):
    def run(m, x):
        def body(i, state):
            return i + 1, {"x": m.fc(state["x"])}

        return while_loop(lambda i, _: i < turns, body, (torch.tensor(0), {"x": x}))[1]["x"]

    summary = summarize(Holder(run, fc=nn.Linear(6, 6)), torch.randn(2, 6))
    assert (summary.macs, summary.root.output_shapes) == (turns * 72, ((2, 6),))


def test_scan_counts_every_step():
    def run(m, xs):
        return scan(lambda h, x: (m.fc(h) + x, {"y": h[:, :1] * 2}), xs[:, 0] * 0, xs, dim=1)

    summary = summarize(Holder(run, fc=nn.Linear(6, 6)), torch.randn(2, 5, 6))
    assert (summary.macs, codes(summary)) == (5 * 72, [])
    assert summary.root.output_shapes[0] == (2, 6)
    assert sorted(summary.root.output_shapes[1]) == [1, 2, 5]


@pytest.mark.filterwarnings("ignore")  # TorchRL tries scan out as it builds the module
def test_torchrls_scan_backend():
    if "recurrent_backend" not in modules.LSTMModule.__doc__:
        pytest.skip("this torchrl has no scan backend")
    options = {"default_recurrent_mode": True, "recurrent_backend": "scan"}
    starts = torch.zeros(2, 5, 1, dtype=torch.bool)
    data = TensorDict(x=torch.randn(2, 5, 6), is_init=starts, batch_size=[2, 5])
    for kind, gates in [(modules.LSTMModule, 4), (modules.GRUModule, 3)]:
        summary = summarize(kind(6, 8, in_key="x", out_key="y", **options), data)
        assert (summary.macs, codes(summary)) == (10 * gates * 8 * 14, [])


@pytest.mark.parametrize("length", [8, 1100])
def test_flex_attention_with_a_block_mask(length):
    skip_on_torch_2_7("hands flex_attention to no dispatch mode")

    def run(m, x):
        mask = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, length, length, "cpu")
        heads = m.fc(x)[None, None]
        return flex.flex_attention(heads, heads, heads, block_mask=mask)

    summary = summarize(Holder(run, fc=nn.Linear(16, 16)), torch.randn(length, 16))
    assert (summary.macs, codes(summary)) == (length * 256 + length * length * 32, [])


def test_the_backward_of_control_flow_is_a_lower_bound():
    model = Holder(either, a=nn.Linear(6, 6), b=nn.Linear(6, 6))
    summary = summarize(model, -torch.ones(2, 6), backward=True)
    assert (summary.backward_macs, codes(summary)) == (3 * 72, ["uncounted-op"])
