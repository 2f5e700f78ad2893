"""Which attention kernel a plan takes, against the conditions in torch's sdp_utils.cpp."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from nets import Holder
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from vmapinfo import summarize

LENGTH = 4096
MATH, FLASH = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION


def planned(run, *size, device="A100"):
    weight = nn.Parameter(torch.empty(size, dtype=torch.bfloat16, device="meta"))
    model = Holder(lambda m, _: run(m.w), w=weight)
    return summarize(model, torch.ones(1), backward=True, device=device)


def keeps_scores(device, width=16, keys=8, **options):
    def run(x):
        shared = x[:, :keys]
        return F.scaled_dot_product_attention(x, shared, shared, enable_gqa=keys < 8, **options)

    return planned(run, 1, 8, LENGTH, width, device=device).memory.saved > 2 * 8 * LENGTH**2


@pytest.mark.parametrize("device", ["A100", "H100"])
@pytest.mark.parametrize("order", [[MATH, FLASH], [FLASH, MATH]])
def test_a_priority_is_followed(device, order):
    with sdpa_kernel(order, set_priority=True):
        assert keeps_scores(device) == (order[0] == MATH)


@pytest.mark.parametrize(
    ("device", "width", "expected"),
    [("H100", 128, False), ("B200", 64, False), ("H100", 160, True), ("RTX 5090", 64, True)],
)
def test_cudnn_takes_grouped_queries_with_a_mask(device, width, expected):
    mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool)
    assert keeps_scores(device, width, keys=2, attn_mask=mask) == expected


@pytest.mark.parametrize(
    ("device", "width", "dropout", "expected"),
    [
        ("RTX 4090", 192, 0.1, False),
        ("RTX 4090", 200, 0.0, True),
        ("RTX 4090", 256, 0.0, False),
        ("RTX 4090", 256, 0.1, True),
        ("RTX 5090", 224, 0.0, True),
        ("A100", 256, 0.1, False),
    ],
)
def test_flash_attention_cannot_train_some_wide_heads(device, width, dropout, expected):
    assert keeps_scores(device, width, keys=2, dropout_p=dropout) == expected


def test_a_call_that_no_enabled_kernel_takes_gets_a_note():
    with sdpa_kernel(FLASH):
        plan = planned(lambda x: F.scaled_dot_product_attention(x, x, x), 1, 2, 8, 8, device="T4")
    assert "a real run may fail" in plan.notes[0].message


def offloaded(run, x):
    with torch.autograd.graph.save_on_cpu():
        return run(x)


@pytest.mark.parametrize("widths", [(20, 24), (24, 20), (17, 20)])
@pytest.mark.parametrize("length", [8, 512])
@pytest.mark.parametrize(
    ("call", "passes"),
    [
        (lambda run, x: run(x), 2),
        (lambda run, x: torch.vmap(run)(x[None]), 2),
        (offloaded, 2),
        (partial(checkpoint, use_reentrant=False), 3),
    ],
)
def test_heads_that_are_padded_to_one_width_keep_their_own(widths, length, call, passes):
    def run(x):
        heads = (x[..., :width] for width in widths)
        return sum(F.scaled_dot_product_attention(h, h, h, scale=0.2).sum() for h in heads)

    plan = planned(partial(call, run), 1, 2, length, 24)
    macs = 2 * 2 * length**2 * sum(widths)
    assert (plan.macs, plan.backward_macs) == (macs, passes * macs)


@pytest.mark.parametrize("length", [8, 1024])
@pytest.mark.parametrize("has_mask", [False, True])
def test_cudnns_attention_under_vmap(length, has_mask):
    mask = torch.ones(length, length, dtype=torch.bool) if has_mask else None
    run = torch.vmap(lambda x: F.scaled_dot_product_attention(x, x, x, mask))
    plan = planned(run, 3, 2, 4, length, 16, device="H100")
    assert (plan.macs, plan.backward_macs) == (48 * 16 * length**2, 96 * 16 * length**2)
    assert "cuDNN's attention" in plan.notes[0].message
