"""torch's layers get their shapes without sympy and dynamo, and as their real kernels give them."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from vmapinfo import TraceError, summarize
from vmapinfo._trace.placeholder import Placeholder

SEEN = []


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.scale = function, nn.Parameter(torch.ones(()))

    def forward(self, x):
        out = self.function(x * self.scale)
        SEEN.append((type(out) is Placeholder, out.shape, out.stride(), out.dtype))
        return out


def cases():
    """Each layer or function, with the shape of one sample."""
    for d, sides in ((1, (1030,)), (2, (33, 35)), (3, (9, 11, 13))):
        sized = "AvgPool MaxPool AdaptiveAvgPool AdaptiveMaxPool ReflectionPad ReplicationPad "
        for name in (sized + "ZeroPad CircularPad").split():
            yield getattr(nn, f"{name}{d}d")(3), (12, *sides)
        yield getattr(nn, f"InstanceNorm{d}d")(12, affine=True), (12, *sides)
        yield nn.GroupNorm(4, 12), (12, *sides)
        yield nn.ChannelShuffle(3), (12, *sides)
        for mode in ("nearest", ("linear", "bilinear", "trilinear")[d - 1]):
            yield nn.Upsample(scale_factor=1.5, mode=mode), (12, *sides)
    yield nn.Fold((17, 17), 2), (64, 256)
    for layer in (
        nn.LocalResponseNorm(2),
        nn.PixelShuffle(2),
        nn.PixelUnshuffle(2),
        nn.Unfold(3, dilation=2, padding=1, stride=2),
        nn.PReLU(12),
        nn.GLU(),
        nn.utils.parametrizations.weight_norm(nn.Linear(36, 512)),
        lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: functional.scaled_dot_product_attention(x, x[:, :4], x[:, :4], enable_gqa=True),
        lambda x: functional.cross_entropy(x, x.argmax(1)),
        lambda x: functional.cross_entropy(x.flatten(1), x.flatten(1).argmax(1)),
        lambda x: functional.mse_loss(x, x.exp()),
        lambda x: functional.binary_cross_entropy_with_logits(x, x.detach()),
        lambda x: x + torch.normal(x, x.exp()),
        lambda x: x + torch.arange(x.numel()).view_as(x),
        lambda x: x.sort().values.topk(30).values.roll(1, 1).repeat(1, 2, 1, 1)[:, [0, 5]],
        lambda x: x.unfold(2, 3, 2),
    ):
        yield layer, (12, 34, 36)


def test_no_heavy_import_for_few_rows_or_many():
    # Alone, since other tests have imported both.
    done = subprocess.run([sys.executable, __file__], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"


FIRST_SUMMARY = """
import sys, torch, vmapinfo
print(vmapinfo.summarize(torch.nn.Linear(4, 2), input_size=(3, 4)).macs, *sys.modules)
"""


def test_a_plain_summary_leaves_the_other_features_unloaded():
    macs, *loaded = subprocess.check_output(
        [sys.executable, "-c", FIRST_SUMMARY], text=True
    ).split()
    features = ("_trace.gpu.plan", "_trace.gpu.kernels", "_members.health", "_values", "_health")
    assert (macs, "vmapinfo._trace.mode" in loaded) == ("24", True)
    assert not {f"vmapinfo.{name}" for name in features}.intersection(loaded)


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_same_as_a_real_run(channels_last):
    for layer, sample in cases():
        x = torch.rand(5, *sample)
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
        SEEN.clear()
        got, right = (summarize(Applied(layer), x, backward=True, compute=c) for c in (False, True))
        assert SEEN[0][0] or channels_last, layer  # some kernels are then run for real
        assert SEEN[0][1:] == SEEN[-1][1:], layer
        assert (str(got), got.memory) == (str(right), right.memory), layer


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.slice_scatter(x, x[:, :3], 1, 0, 2),
        lambda x: functional.avg_pool2d(x, 50),
        lambda x: functional.pad(x, (40, 0, 0, 0), "reflect"),
        lambda x: functional.unfold(x, 50),
        lambda x: x.topk(99).values,
    ],
)
def test_what_a_kernel_refuses_still_fails(function):
    with pytest.raises(TraceError):
        summarize(Applied(function), input_size=(3, 12, 34, 36))


if __name__ == "__main__":
    for layer, sample in cases():
        for rows in (2, 4096):
            summarize(Applied(layer), input_size=(rows, *sample), backward=True)
    print(sorted({"sympy", "torch._dynamo"} & sys.modules.keys()))
