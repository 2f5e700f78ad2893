"""The peak of a model that carries results from one step into the next."""

import pytest
import torch
from nets import Holder
from oracles import LiveBytes, codes, stored_bytes
from torch import nn

from vmapinfo import Summary, summarize


def attention(m, x):
    m.attn = (m.fc(x) @ x.T).softmax(-1)
    return m.attn @ x


def assigned_last(m, x):
    attn = (m.fc(x) @ x.T).softmax(-1)
    y = (attn * 2 + attn * 3) @ x
    m.attn = attn.detach()
    return y


def cleared_first(m, x):
    m.attn = None
    return attention(m, x)


def in_a_dict(m, x):
    m.cache["attn"] = attn = (m.fc(x) @ x.T).softmax(-1)
    return attn @ x


def built_once(m, x):
    y = (m.fc(x) @ x.T).softmax(-1) @ x
    if m.attn is None:
        m.attn = torch.ones(len(x), len(x))
    return m.attn @ y


def fed_back(m, x):
    y = m.fc(x if m.attn is None else x + m.attn)
    m.attn = y.detach()
    return y


def real_peak(model, x, trains):
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with LiveBytes() as meter, torch.set_grad_enabled(trains):
        for _ in range(2):
            optimizer.zero_grad()
            if trains:
                model(x).sum().backward()
                optimizer.step()
            else:
                model(x)
    return stored_bytes(list(model.parameters()), x) + meter.peak


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("rows", [20, 3000])
@pytest.mark.parametrize(
    "run", [attention, assigned_last, cleared_first, in_a_dict, built_once, fed_back]
)
def test_the_peak_is_that_of_a_real_loop(run, rows, trains):
    model, x = Holder(run, fc=nn.Linear(8, 8), attn=None, cache={}), torch.randn(rows, 8)
    options = {"backward": True, "optimizer": torch.optim.SGD} if trains else {}
    summary = summarize(model, x, **options)
    assert (model.attn, model.cache, summary["fc"].calls) == (None, {}, 1)
    assert (summary.memory.peak, summary.memory.exact) == (real_peak(model, x, trains), True)


def test_results_that_pile_up_mark_the_peak():
    model = Holder(lambda m, x: m.history.append(x * 2), history=[])
    summary = summarize(model, torch.ones(9))
    assert (summary.memory.exact, codes(summary)) == (False, ["uncounted-memory"])


def test_a_second_step_that_fails_marks_the_peak():
    def run(m, x):
        m.state = m.fc(x + m.state).tanh()
        return m.state

    summary = summarize(Holder(run, fc=nn.Linear(4, 4), state=0), torch.ones(4), backward=True)
    assert (summary.macs, summary.memory.exact) == (16, False)


def test_a_method_that_trains_is_no_inference():
    fc, x = nn.Linear(4, 4), torch.ones(2, 4)
    training = summarize(Holder(lambda m, x: m.fc(x).sum().backward(), fc=fc), x)
    assert Summary.from_json(training.to_json()).memory.has_backward
    assert "at peak in training" in str(training)
    assert "at peak in inference" in str(summarize(fc, x))
    assert not summarize(fc, x, backward=True).memory.has_backward


@pytest.mark.parametrize("compute", [False, True])
@pytest.mark.parametrize("width", [4, 20_000])
def test_padding_with_empty_memory_is_no_unseen_work(width, compute):
    def run(m, x):
        return m.fc(torch.cat([x, x.new_empty(1, width)])[:-1])

    summary = summarize(Holder(run, fc=nn.Linear(width, 2)), torch.ones(3, width), compute=compute)
    assert (summary.macs, codes(summary)) == (3 * width * 2, [])


def test_a_skipped_frozen_convolution_with_a_trained_bias_marks_the_peak():
    conv, x = nn.Conv2d(8, 8, 3), torch.ones(4, 8, 64, 64)
    conv.weight.requires_grad_(False)
    assert not summarize(conv, x, backward=True).memory.exact
    assert summarize(conv, x, backward=True, compute=True).memory.exact
