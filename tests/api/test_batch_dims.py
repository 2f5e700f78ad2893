"""``largest_batch`` grows the batch, wherever that lies, and answers only with a size that runs."""

import pytest
import torch
from nets import Holder
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from vmapinfo import TraceError, largest_batch, summarize

LIMIT, STEPS = 2 * 10**6, 6


def deep(run, layer):
    return Holder(lambda m, *inputs: m.inner(*inputs), inner=Holder(run, layer=layer))


def plain(m, *inputs):
    return m.layer(*inputs)


def masked(m, x, padding, mask):
    return m.layer(x, src_mask=mask, src_key_padding_mask=padding)


def stepping(m, x):
    state = None
    for step in x:
        state = m.layer(step, state)
    return state


def packed(m, x):
    return m.layer(pack_padded_sequence(x, [len(x)] * x.shape[1]))


class OwnLayer(nn.Linear):
    def __init__(self):
        super().__init__(4, 8)
        self.batch_first = False


MODELS = {
    "time first": (plain, nn.LSTM(4, 8), lambda n: [(STEPS, n, 4)]),
    "a state": (plain, nn.GRU(4, 8, 2), lambda n: [(STEPS, n, 4), (2, n, 8)]),
    "batch first, and a state": (
        plain,
        nn.GRU(4, 8, 2, batch_first=True),
        lambda n: [(n, STEPS, 4), (2, n, 8)],
    ),
    "turned for the layer": (
        lambda m, x: m.layer(x.transpose(0, 1)),
        nn.GRU(4, 8),
        lambda n: [(n, STEPS, 4)],
    ),
    "turned from time first": (
        lambda m, x: m.layer(x.transpose(0, 1)),
        nn.GRU(4, 8, batch_first=True),
        lambda n: [(STEPS, n, 4)],
    ),
    "one step": (lambda m, x: m.layer(x[None]), nn.GRU(4, 8), lambda n: [(n, 4)]),
    "agents": (lambda m, x: m.layer(x.flatten(1, 2)), nn.GRU(4, 8), lambda n: [(STEPS, n, 3, 4)]),
    "masks": (
        masked,
        nn.TransformerEncoderLayer(4, 2, 8),
        lambda n: [(STEPS, n, 4), (n, STEPS), (STEPS, STEPS)],
    ),
    "a cell": (stepping, nn.LSTMCell(4, 8), lambda n: [(STEPS, n, 4)]),
    "packed": (packed, nn.GRU(4, 8), lambda n: [(STEPS, n, 4)]),
    "its own layer": (plain, OwnLayer(), lambda n: [(STEPS, n, 4)]),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("rows", "is_given"), [(1, False), (2, True), (STEPS, False)])
def test_the_batch_is_found(name, rows, is_given):
    run, layer, sizes = MODELS[name]
    model, inputs = deep(run, layer), map(torch.ones, sizes(rows)) if is_given else ()
    size = None if is_given else sizes(rows)
    batch = largest_batch(model, *inputs, input_size=size, memory=LIMIT)
    at, over = (summarize(model, input_size=sizes(n)).memory.peak for n in (batch, batch + 1))
    assert at <= LIMIT < over


def test_a_sequence_without_a_batch_is_refused():
    with pytest.raises(ValueError, match=r"inner\.layer gets 1 sequence.* has a batch dimension"):
        largest_batch(deep(plain, nn.GRU(4, 8)), input_size=(STEPS, 4), memory=LIMIT)


def test_an_example_that_fails_says_why():
    with pytest.raises(TraceError, match=r"inner\.layer"):
        largest_batch(deep(plain, nn.GRU(4, 8)), input_size=(STEPS, 2, 5), memory=LIMIT)


@pytest.mark.parametrize(("parts", "example"), [(2, 1), (3, 6), (10, 20), (50, 100)])
def test_a_batch_that_a_number_must_divide(parts, example):
    model = Holder(lambda m, x: m.fc(x.view(parts, len(x) // parts, 100)), fc=nn.Linear(100, 10))
    # 4,040 bytes of weights; a row takes 400 on the way in and 40 on the way out.
    for limit in (10**6, 10**6 + 440):
        batch = largest_batch(model, input_size=(example, 100), memory=limit)
        assert batch == (limit - 4040) // 440 // parts * parts


def test_a_model_with_a_fixed_batch_fails():
    with pytest.raises(TraceError):
        largest_batch(Holder(lambda _, x: x.view(4, 2)), input_size=(4, 2), memory=LIMIT)
