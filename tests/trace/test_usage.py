import torch
from nets import Holder
from torch import nn

from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._trace import trace
from vmapinfo._trace.inputs import Inputs
from vmapinfo._trace.usage import UsageWatcher


def test_plain_operators_take_the_short_way_and_keep_their_lineage(monkeypatch):
    def forward(m, x):
        total = torch.zeros(2, 4)
        total += m.first(x).relu_()
        total[0] *= m.second(x)[0]
        return torch.cat([m.last(total), m.aside(x)], 1)

    closely, look = [], UsageWatcher._look_closely
    monkeypatch.setattr(
        UsageWatcher, "_look_closely", lambda *args: closely.append(args[2].name) or look(*args)
    )
    layers = {name: nn.Linear(4, 4, bias=False) for name in ("first", "second", "last", "aside")}
    with sandbox():
        lineage = trace(Holder(forward, **layers), Inputs((torch.ones(2, 4),))).usage.lineage
    assert set(closely) == {"cat"}
    for name in ("first", "second"):
        assert lineage.fed_by([f"{name}.weight"]) == {"last.weight"}
    assert lineage.fed_by(["aside.weight"]) == set()
