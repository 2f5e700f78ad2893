"""What a forward does to iterators, helpers, classes, memory and copies of its own layers."""

import copy
import gc
import itertools
import pickle
import random
import threading
from abc import ABC
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from nets import Holder
from oracles import codes, snapshot
from torch import nn
from torch.utils.data import DataLoader

from vmapinfo import TraceError, compare_members, diagnose, export_torch, summarize, torchinfo

X = torch.ones(1, 4)
ITERATORS = {
    "cycle": lambda: itertools.cycle([2, 3]),
    "count": lambda: itertools.count(2),
    "chain": lambda: itertools.chain([2], [3, 4]),
    "islice": lambda: itertools.islice(itertools.count(), 2, 9),
    "tee": lambda: itertools.tee([2, 3, 4])[0],
    "list": lambda: iter([2, 3, 4]),
    "reversed": lambda: reversed([4, 3, 2]),
    "range": lambda: iter(range(2, 9)),
    "dict": lambda: iter({2: 0, 3: 0, 4: 0}),
    "deque": lambda: iter(deque([2, 3, 4])),
    "map": lambda: map(abs, [-2, -3, -4]),
    "long list": lambda: iter(list(range(2, 9000))),
}


def repeating(m, x):
    return [m.fc(x) for _ in range(int(next(m.turn)))]


@pytest.mark.parametrize("kind", ITERATORS)
def test_an_iterator_is_copied_where_it_stands(kind):
    model = Holder(repeating, fc=nn.Linear(4, 4), turn=ITERATORS[kind]())
    assert next(model.turn) == 2
    try:
        assert summarize(model, X).macs == 3 * 16
    except TraceError:
        with pytest.raises(TypeError):  # Python 3.14 cannot copy those of itertools
            pickle.dumps(model.turn)
    assert next(model.turn) == 3


def test_an_iterator_over_the_models_own_list_of_layers():
    layers = [nn.Linear(4, 1), nn.Linear(4, 7)]
    model = Holder(lambda m, x: m.take()(x), layers=layers, take=iter(layers).__next__)
    model.take()
    assert [layer.macs for layer in summarize(model, X)["layers"].children] == [0, 28]
    assert model.take() is layers[1]


@pytest.mark.parametrize(
    "make",
    [
        lambda: (n for n in (2, 3)),
        lambda: itertools.cycle(n for n in (2, 3)),
        lambda: iter(DataLoader([2, 3])),
        lambda: iter(DataLoader([2, 3], num_workers=1)),
    ],
    ids=["generator", "cycle of one", "loader", "loader with a worker"],
)
def test_an_iterator_that_cannot_be_copied_is_not_advanced(make):
    def forgiving(m, x):
        try:
            return repeating(m, x)
        except Exception:
            return x

    turn = make()
    for run in (repeating, forgiving):
        with pytest.raises(TraceError, match="cannot be copied"):
            summarize(Holder(run, fc=nn.Linear(4, 4), turn=turn), X)
    assert summarize(Holder(lambda m, x: m.fc(x), fc=nn.Linear(4, 4), turn=turn), X).macs == 16
    assert next(turn) == 2


class Slotted:
    __slots__ = ("calls",)


@pytest.mark.parametrize("base", [object, ABC, Slotted, nn.Module])
def test_a_helper_with_a_finalizer_is_neither_changed_nor_finalized(base):
    closed = []

    class Helper(base):
        def __del__(self):
            closed.append(1)

    def run(m, x):
        assert type(m.helper) is Helper
        m.helper.calls += 1
        return x

    helper = Helper()
    helper.calls = 0
    summarize(Holder(run, helper=helper), X)
    gc.collect()
    assert (helper.calls, closed) == (0, [])
    del helper
    gc.collect()
    assert closed == [1]


@pytest.mark.parametrize("rows", [2, 9000])
def test_an_input_keeps_its_attributes(rows):
    def run(m, x):
        x.seen.append(1)
        return [m.fc(x) for _ in range(x.steps)]

    x = torch.ones(rows, 4)
    x.steps, x.seen = 3, []
    assert summarize(Holder(run, fc=nn.Linear(4, 4)), x).macs == 3 * rows * 16
    assert vars(x) == {"steps": 3, "seen": []}


def with_state(fill):
    def clone(layer):
        fill(twin := object.__new__(type(layer)), layer)
        return twin

    return clone


@pytest.mark.parametrize(
    "clone",
    [
        copy.copy,
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        with_state(lambda twin, layer: vars(twin).update(vars(layer))),
        with_state(lambda twin, layer: setattr(twin, "__dict__", vars(layer).copy())),
        with_state(lambda twin, layer: vars(twin).update(vars(layer).items())),
    ],
)
@pytest.mark.parametrize("is_direct", [False, True])
def test_a_copy_of_a_layer_runs_as_itself(clone, is_direct):
    def run(m, x):
        coarse = clone(m.conv)
        coarse.stride = (2, 2)
        return (coarse.forward if is_direct else coarse)(x), m.conv(x)

    summary = summarize(Holder(run, conv=nn.Conv2d(3, 8, 3, padding=1)), torch.ones(1, 3, 16, 16))
    assert (summary.macs, summary["conv"].macs) == ((64 + 256) * 8 * 27, 256 * 8 * 27)


@pytest.mark.parametrize("width", [4, 200])
def test_a_forward_sees_the_last_gradients_and_leaves_them(width):
    def run(m, x):
        return m.fc(x) @ m.fc.weight.grad.mul_(2)

    model, x = Holder(run, fc=nn.Linear(width, width, bias=False)), torch.ones(1, width)
    model.fc.weight.grad = torch.ones(width, width)
    assert summarize(model, x).macs == 2 * width**2
    assert summarize(model, x, backward=True).memory.gradients == 4 * width**2
    assert model.fc.weight.grad.eq(1).all()


class Pair(nn.ModuleList):
    def forward(self, x):
        return torch.stack([member(x) for member in self], 1)


LOOKS = {
    "summarize": summarize,
    "time": partial(summarize, time=True, backward=True),
    "diagnose": diagnose,
    "compare_members": compare_members,
    "torchinfo": lambda model, x: torchinfo.summary(model, input_data=x, verbose=0),
}


@pytest.mark.parametrize("look", [*LOOKS, "export"])
def test_writes_to_a_class_are_undone(look, tmp_path):
    class Counting(nn.Linear):
        calls, cache = 0, {"old": 1}

        def forward(self, x):
            Counting.calls += 1
            Counting.last = self.cache["new"] = x.dim()
            return super().forward(x)

    export = partial(export_torch, to=tmp_path / "pair.pt2")
    LOOKS.get(look, export)(Pair([Counting(4, 4), Counting(4, 4)]), torch.randn(8, 4))
    assert (Counting.calls, Counting.cache, hasattr(Counting, "last")) == (0, {"old": 1}, False)


def in_a_thread(tensor):
    (thread := threading.Thread(target=tensor.zero_)).start()
    thread.join()


def in_a_pool(tensor):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tensor.zero_).result()


WRITES = {
    "numpy": lambda tensor: tensor.numpy().fill(0),
    "apply_": lambda tensor: tensor[0].apply_(lambda _: 0),
    "thread": in_a_thread,
    "pool": in_a_pool,
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("look", LOOKS)
def test_a_write_past_the_operators_goes_to_a_copy(look, write):
    def forward(m, x):
        for tensor in (m.net.weight, x):
            WRITES[write](tensor.detach())
            assert not tensor[0].any()
        return m.net(x + 1)

    model, x = Pair(Holder(forward, net=nn.Linear(64, 64)) for _ in range(2)), torch.randn(32, 64)
    before = snapshot(model, x)
    LOOKS[look](model, x)
    assert snapshot(model, x) == before


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_draw_from_the_models_own_generator_is_noted(make):
    drawing = Holder(lambda m, x: x if m.rng.random() < 0.5 else -x, rng=make(0))
    assert codes(summarize(drawing, X)) == ["value-dependent"]
    assert drawing.rng.random() == make(0).random()
    assert codes(summarize(Holder(lambda m, x: x, rng=make(0)), X)) == []
