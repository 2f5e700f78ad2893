"""A skipped result that outlives its summary is an ordinary tensor, with its real values."""

import functools
import gc

import pytest
import torch
from nets import Holder, mlp
from oracles import codes
from torch import nn
from torch.testing import assert_close

from vmapinfo import TraceError, summarize
from vmapinfo._trace.placeholder import Placeholder

X = torch.randn(400, 100)


class Store:
    """A class attribute is shared with the copy."""


def placeholders():
    return [found for found in gc.get_objects() if type(found) is Placeholder]


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("backward", [False, True])
def test_what_a_hook_keeps(ending, backward):
    def keep(_module, _inputs, out):
        Store.kinds.append(type(out))
        Store.seen += [out.detach(), out[3:, ::2], out]
        if ending:
            raise ending

    Store.seen, Store.kinds, net = [], [], mlp(100, 80, 60)
    right = net(X)
    net[2].register_forward_hook(keep)
    if ending:
        with pytest.raises(TraceError if ending is ValueError else ending):
            summarize(net, X, backward=backward)
    else:
        summarize(net, X, backward=backward)
    assert Store.kinds[0] is Placeholder
    assert [type(tensor) for tensor in Store.seen[:2]] == [torch.Tensor] * 2
    assert not any(map(vars, Store.seen))
    assert_close(Store.seen[:2], [right, right[3:, ::2]])


def test_a_cache_serves_the_users_next_forward():
    @functools.cache
    def table():
        small = torch.zeros(100)
        small += (model.fc.weight.T @ X[:300]).sum(0)
        return model.fc.weight * 2, small

    class Cached(nn.Module):
        def forward(self, x):
            return x @ table()[0].T + table()[1].sum()

    model = Cached()
    model.fc = nn.Linear(100, 300).requires_grad_(False)
    right = model(X)
    table.cache_clear()
    summarize(model, X)
    assert table.cache_info().currsize == 1
    assert_close(model(X), right)


def test_data_assigned_to_a_tensor_outside():
    Store.latest = torch.zeros(3)

    def run(_, x):
        Store.latest.data = x * 2

    summarize(Holder(run), X)
    assert_close(Store.latest, X * 2)


def test_what_cannot_be_computed_is_blank_and_noted():
    summary = summarize(Holder(lambda _, x: setattr(Store, "kept", x + 1)), input_size=(10**12, 6))
    assert (type(Store.kept), codes(summary)) == (torch.Tensor, ["kept-result"])
    assert Store.kept[5].isnan().all()


def test_what_stays_inside_the_copy_is_dropped_and_not_computed():
    def run(m, x):
        m.last = m.cycle = [m, m.fc(x)]
        return m.last[1]

    model = Holder(run, fc=nn.Linear(6, 2))
    assert (
        summarize(model, input_size=(10**12, 6), backward=True, optimizer=torch.optim.Adam).notes
        == ()
    )
    with pytest.raises(TraceError) as caught:
        summarize(model, input_size=(10**12, 7))
    assert caught.value.__cause__ is not None
    assert not placeholders()


def test_an_interrupt_computes_nothing(monkeypatch):
    def run(_, x):
        doubled = x * 2
        raise KeyboardInterrupt(doubled.shape)

    monkeypatch.delattr("vmapinfo._trace.skip.replay.compute")
    with pytest.raises(KeyboardInterrupt):
        summarize(Holder(run), X)
