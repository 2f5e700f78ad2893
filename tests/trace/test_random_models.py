"""Seeded random models: skipped against computed, and against real runs and real steps."""

import random

import pytest
import torch
import torch.nn.functional as F
from nets import Holder, mlp, team
from oracles import real_step, snapshot, torch_macs
from torch import nn
from torch.utils.checkpoint import checkpoint
from tracing import fallback_reason

from vmapinfo import summarize

AGENTS, WIDTH = 3, 32


def attention(m, x):
    query, key, value = m.fc(x).chunk(3, -1)
    return (query @ key.mT).softmax(-1) @ value


def routed(m, x):
    gates, chosen = m.router(x).softmax(-1).topk(2)
    return (m.table(chosen) * gates[..., None]).sum(-2) + x


def masked(m, x):
    y = m.fc(x)
    y[y > 1] = 1
    y[:, 0].mul_(2)
    return y


def block(choose, depth):
    """A module from [rows, AGENTS, WIDTH] to the same."""
    hidden = choose.choice([8, 48, 130])
    leaves = [
        lambda: mlp(WIDTH, hidden, WIDTH),
        lambda: mlp(WIDTH, WIDTH).requires_grad_(False),
        lambda: team(WIDTH, WIDTH, AGENTS, choose.random() < 0.5, choose.random() < 0.5, (hidden,)),
        lambda: nn.Conv1d(AGENTS, AGENTS, 3, padding="same", groups=choose.choice([1, AGENTS])),
        lambda: nn.BatchNorm1d(AGENTS).train(choose.random() < 0.5),
        lambda: choose.choice([nn.LayerNorm, nn.RMSNorm])(WIDTH),
        choose.choice([nn.GELU, nn.SiLU, nn.Tanh, nn.Dropout, nn.PReLU, nn.Softplus, nn.Identity]),
        lambda: Holder(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(WIDTH, WIDTH, batch_first=True)),
        lambda: Holder(attention, fc=nn.Linear(WIDTH, 3 * WIDTH)),
        lambda: Holder(routed, router=nn.Linear(WIDTH, 5), table=nn.Embedding(5, WIDTH)),
        lambda: Holder(masked, fc=nn.Linear(WIDTH, WIDTH)),
        lambda: Holder(lambda _, x: F.pad(F.avg_pool1d(x, 2), (0, WIDTH // 2)).flip(1)),
        lambda: Holder(lambda _, x: x.cumsum(-1) / (x.std(-1, keepdim=True) + 1)),
    ]
    joins = [
        lambda m, x: m.b(m.a(x)),
        lambda m, x: x + m.a(x) * m.b(x),
        lambda m, x: m.a(m.b(m.a(x))),
        lambda m, x: torch.cat([m.a(x)[..., ::2], m.b(x.detach())[..., 1::2]], -1),
        lambda m, x: checkpoint(m.a, m.b(x), use_reentrant=False),
    ]
    if not depth:
        return choose.choice(leaves)()
    return Holder(choose.choice(joins), a=block(choose, depth - 1), b=block(choose, depth - 1))


def objective(output):
    return output.square().mean()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(30))
def test_a_random_model(seed):
    choose = random.Random(seed)
    model = nn.Sequential(block(choose, choose.randint(1, 3)), nn.Linear(WIDTH, 2))
    x = torch.randn(choose.choice([5, 200, 700]), AGENTS, WIDTH)
    before = snapshot(model, x)
    summary = summarize(model, x)
    step = summarize(model, x, backward=objective, optimizer=torch.optim.AdamW)
    assert snapshot(model, x) == before
    assert fallback_reason(model, x) is None
    assert summary.to_json() == summarize(model, x, compute=True).to_json()
    assert (summary.macs, summary.notes) == (torch_macs(model, x), ())
    macs, peak = real_step(model, [x], objective, torch.optim.AdamW)
    assert (step.backward_macs, step.memory.peak) == (macs, pytest.approx(peak, rel=0.005))
