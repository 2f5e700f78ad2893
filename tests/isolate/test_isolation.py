import copy
import heapq
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nets import CustomTeam, Holder
from oracles import codes, snapshot
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from vmapinfo import summarize
from vmapinfo._isolate.isolation import Isolation

X, MANY = torch.ones(3, 6), 600


def replay():
    return [{"state": torch.ones(6), "visits": [0]} for _ in range(MANY)]


@pytest.fixture
def copied(monkeypatch):
    """The tensors that isolations have copied."""
    seen, copy_tensor = [], Isolation.copy_tensor
    monkeypatch.setattr(Isolation, "copy_tensor", lambda i, t: seen.append(t) or copy_tensor(i, t))
    return seen


@pytest.mark.parametrize(
    "keep",
    [
        list,
        deque,
        lambda entries: dict(enumerate(entries)),
        lambda entries: {"agents": SimpleNamespace(entries=entries)},
    ],
)
def test_data_that_the_forward_leaves_alone_is_not_copied(copied, keep):
    model = Holder(lambda m, x: m.fc(x), fc=nn.Linear(6, 2), replay=keep(replay()))
    assert summarize(model, X).macs == 36
    assert 0 < len(copied) < 10


def scramble(entries):
    assert isinstance(entries, list)
    entries[5]["state"].add_(1).numpy().fill(7)
    entries[6]["visits"].append(1)
    entries[7] = None
    entries.append(None)


WAYS = {
    "attribute": lambda m: m.replay,
    "vars": lambda m: vars(m)["replay"],
    "name from dir": lambda m: next(getattr(m, name) for name in dir(m) if name[:4] == "repl"),
    "values of vars": lambda m: next(v for v in vars(m).values() if isinstance(v, list)),
    "deep copy of a value": lambda m: (
        copy.deepcopy([v for name, v in vars(m).items() if name.startswith("repl")]) and m.replay
    ),
    "shallow copy": lambda m: copy.copy(m).replay,
    "second name": lambda m: m.alias(),
}


@pytest.mark.parametrize("way", WAYS)
def test_data_that_the_forward_writes_to_is_a_copy(way):
    def run(m, x):
        scramble(WAYS[way](m))
        assert type(m.replay) is list
        return m.fc(x[: len(m.replay) - MANY + int(m.replay[5]["state"][0] == 7)])

    entries = replay()
    model = Holder(run, fc=nn.Linear(6, 2), replay=entries)
    if way == "second name":
        model.alias = lambda: entries
    before = snapshot(model)
    assert summarize(model, X).macs == 2 * 12
    assert snapshot(model) == before


def test_code_in_c_gets_the_copy_too():
    def run(m, x):
        heapq.heappop(m.heap)[1].append("popped")
        torch._foreach_add_(m.states, 1)
        m.frames[0] = 1
        return m.fc(torch.stack(m.states))

    heap, states = [(n, []) for n in range(MANY)], [torch.ones(6) for _ in range(MANY)]
    model = Holder(run, fc=nn.Linear(6, 2), heap=heap, states=states, frames=np.zeros(2**20))
    before = snapshot(model)
    assert summarize(model, X).macs == MANY * 12
    assert snapshot(model) == before


def test_data_first_read_under_vmap():
    def build():
        return Holder(lambda m, x: m.fc(x + m.replay[0]["state"]), fc=nn.Linear(6, 2), replay=[])

    net = CustomTeam(build)
    net._empty_net.replay = replay()
    assert summarize(net, X[None]).macs == 36


def test_a_long_list_of_layers_is_traced_like_any_other():
    layers = [nn.Identity() for _ in range(MANY)] + [nn.Linear(6, 2)]
    summary = summarize(Holder(lambda m, x: m.layers[-1](x), layers=layers), X)
    assert summary[f"layers.{MANY}"].macs == 36


def test_what_a_weight_carries_is_copied():
    def run(m, x):
        m.fc.weight.state.packed.append(True)
        return m.fc.weight.state.owner(x)

    model = Holder(run, fc=nn.Linear(6, 2))
    model.fc.weight.state = SimpleNamespace(packed=[], owner=model.fc, weight=model.fc.weight)
    summary = summarize(model, X)
    assert (summary["fc"].macs, codes(summary), model.fc.weight.state.packed) == (36, [], [])


@pytest.mark.parametrize("target", [lambda w: w, lambda w: w.detach()[0]])
def test_a_wrapper_tensor_is_borrowed_until_it_is_written(target):
    def run(m, x):
        target(m.pair).zero_()
        return m.fc(x[: 1 + int(m.pair.a[0, 0])])

    pair = TwoTensor(torch.ones(2, 3000), torch.ones(2, 3000))
    assert Isolation().copy_tensor(pair).a.data_ptr() == pair.a.data_ptr()
    assert summarize(Holder(run, fc=nn.Linear(6, 2), pair=pair), X).macs == 12
    assert pair.a.all()
    assert pair.b.all()


def test_a_lazy_model_with_bulky_data(copied):
    model = Holder(lambda m, x: m.fc(x), fc=nn.LazyLinear(2), replay=dict(enumerate(replay())))
    assert summarize(model, X).params == 14
    assert len(copied) < 10
