"""Weights here span several blocks, so that merging the blocks is what is tested."""

import struct
from base64 import b64decode
from hashlib import shake_128
from threading import get_ident

import pytest
import torch
from nets import Holder, team
from torch import nn

from vmapinfo import summarize, summarize_checkpoint
from vmapinfo._resolve import resolve
from vmapinfo._values import blocks
from vmapinfo._values import stats as module


def stats(values):
    model = Holder(weight=nn.Parameter(values, requires_grad=False))
    return summarize(model, stats=True).root.weights[0].stats


@pytest.mark.parametrize("turn", [lambda t: t, torch.t], ids=["contiguous", "transposed"])
def test_a_drifting_weight_has_the_spread_between_its_blocks(turn):
    count = 3 * 10**6
    found = stats(turn(torch.arange(count, dtype=torch.float64).view(1500, -1)) + 1e9)
    assert found.mean[0] == pytest.approx(1e9 + (count - 1) / 2, rel=1e-13)
    assert found.std[0] == pytest.approx((count * (count + 1) / 12) ** 0.5, rel=1e-10)


@pytest.mark.parametrize("mean", [0, 0.99, 1.01, 1e3, 1e12])
def test_the_spread_is_precise_around_any_mean(mean):
    values = torch.tensor([mean - 1, mean + 1], dtype=torch.float64).repeat(500)
    assert stats(values).std[0] == pytest.approx((1000 / 999) ** 0.5, rel=1e-13)


def test_non_finite_values_are_counted_in_every_block():
    values = torch.zeros(3 * 10**6)
    values[[0, 70_000, -1]] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert stats(values).non_finite == (3,)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.complex128])
def test_the_checksum_is_the_one_that_stored_summaries_hold(dtype):
    values = (torch.randn(70_000, generator=torch.manual_seed(0)) * 30).to(dtype)
    words = {1: torch.int8, 2: torch.int16, 4: torch.int32, 16: torch.int64}[dtype.itemsize]
    total = 0
    for position, word in enumerate(values.view(words).tolist(), 1):
        mixed = (word - position * 0x61C8864680B583EB) % 2**64
        for _ in range(2):
            mixed = (mixed ^ mixed >> 32) * 0x2545F4914F6CDD1D % 2**64
        total += mixed
    assert stats(values).checksum == (f"{total % 2**64:016x}",)


def test_threads_change_no_figure(monkeypatch):
    values, summed_in = torch.randn(3 * 10**6), set()
    pieces = module._sum_piece
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    alone = stats(values)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(
        module, "_sum_piece", lambda *a, **k: summed_in.add(get_ident()) or pieces(*a, **k)
    )
    assert stats(values) == alone
    assert summed_in - {get_ident()}


def test_the_sketch_is_the_one_that_stored_summaries_hold(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 50_001)

    def sign(seed, at):
        return shake_128(seed.encode()).digest(at + 1)[at] % 2 * 2 - 1

    values, right = torch.zeros(200_000), [0.0] * 31
    for position in (0, 40, 63_487, 63_488, 199_999):
        values[position] = position + 1
        piece, at = divmod(position, 63_488)
        right[at % 31] += (position + 1) * sign("elements", at) * sign(f"piece {piece}", at % 31)
    for shape in ((-1,), (400, 500)):
        assert list(struct.unpack("<31f", b64decode(stats(values.view(shape)).sketch[0]))) == right


def test_reading_leaves_a_storage_resizable():
    values = torch.ones(5, dtype=torch.float64)
    stats(values)
    assert values.untyped_storage().resizable()


@pytest.mark.parametrize("most", [1, 5, 48, 100, 1000])
def test_blocks_cover_every_member_once(monkeypatch, most):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", most)
    net = team()
    slot = next(slot for slot in resolve(net).slots if slot.path.endswith("0.weight"))
    right, found = net.params["0", "weight"].data.flatten(1), torch.zeros(3, 48)
    for member, start, values in blocks.member_blocks(slot):
        assert values.numel() <= most
        found[member : member + len(values), start : start + values.shape[1]] += values
    assert torch.equal(found, right)
    assert torch.equal(torch.cat(list(blocks.member_columns(slot)), 1), right)


def test_a_lazily_conjugated_weight_is_read_like_any():
    values = torch.randn(3, 5, dtype=torch.complex64).conj()
    assert stats(values) == stats(values.resolve_conj())


def test_a_weight_that_is_expanded_beyond_reading_is_refused(tmp_path):
    values = torch.ones(1).expand(10**6, 10**6)
    torch.save({"weight": values}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="'weight' is expanded to 1,000,000,000,000 elements"):
        stats(values)
    with pytest.raises(ValueError, match="'weight' is expanded"):
        summarize_checkpoint(tmp_path / "model.pt", stats=True)
    assert stats(values[:100, :100]).norm == (100,)
