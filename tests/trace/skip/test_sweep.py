"""Every operator in torch's own test database, with all that can be skipped skipped, against real.

VMAPINFO_SAMPLES sets how many samples each operator gets, and VMAPINFO_DEVICE where they lie.
"""

import os
import random
import re

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from vmapinfo import TraceError, summarize
from vmapinfo._trace.placeholder import Placeholder

pytest.importorskip("expecttest")
SAMPLES, PARTS = int(os.environ.get("VMAPINFO_SAMPLES", 1)), 4
DEVICE = os.environ.get("VMAPINFO_DEVICE", "cpu")
# Large families that are never skipped, and one that is reached here by a name that we cannot wrap.
LEFT_OUT = re.compile(
    r"^(linalg|fft|masked|signal|special)\.(?!solve_triangular)|one_hot|^jiterator"
)
# These have meta kernels that go wrong on inputs which torch's samples lack.
DELICATE = re.compile(r"functional\.(\w+_norm|pad|glu|logsigmoid)$|^normal$")
ARBITRARY_VALUES = re.compile(
    "empty|resize|as_strided|unpool|rand|normal|uniform|expon|bern|nomial|dropout|attention|rrelu|fractional"
)


class Seen:
    results = None


class Applied(nn.Module):
    """Applies a function to copies of its arguments, and writes down what a caller could see."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, args, kwargs):
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        out = self.function(*args, **kwargs)
        Seen.was_skipped = any(type(leaf) is Placeholder for leaf in tree_leaves(out))
        Seen.results = [describe(leaf) for leaf in tree_leaves(out)]
        return out


def describe(value):
    if not isinstance(value, torch.Tensor) or value.layout is not torch.strided:
        return None if isinstance(value, torch.Tensor) else value
    strides = [s for s, n in zip(value.stride(), value.shape, strict=True) if n > 1]
    return value.shape, strides if value.numel() else (), value.dtype, hash(repr(value.tolist()))


def outcome(function, sample, **options):
    Seen.results = Seen.was_skipped = None
    arguments = (sample.input, *sample.args), sample.kwargs
    try:
        summary = summarize(Applied(function), *arguments, **options)
    except TraceError as error:
        return type(error.__cause__)
    except ValueError:  # backward=True on a result that needs no gradient
        return None
    memory = summary.memory
    if (DEVICE != "cpu" or torch.__version__ < "2.8") and getattr(sample.input, "shape", None) == (
        1,
    ):
        memory = memory.peak  # the stride of a lone element decides on a copy of 4 bytes
    return Seen.results, summary.macs, summary.backward_macs, memory


def without_values(found):
    return [part[:3] if type(part) is tuple else part for part in found[0]], *found[1:]


def samples_of(info, dtype, requires_grad):
    if dtype not in info.supported_dtypes(DEVICE) or (requires_grad and not info.supports_autograd):
        return []
    samples = list(info.sample_inputs_func(info, DEVICE, dtype, requires_grad))
    return random.Random(0).sample(samples, min(SAMPLES, len(samples)))


def with_other_inputs(sample):
    """Its input frozen as in a first layer, in half precision, and with its channels last."""
    x = sample.input.detach()
    last = x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 1 else x.clone()
    for other in (x, x.bfloat16().requires_grad_(), last.detach().requires_grad_()):
        yield sample.transform(lambda value, new=other: new if value is sample.input else value)


def faults(info):
    """How skipping differs from a real run for one operator, and whether it was skipped at all."""
    kinds = (torch.float32, False), (torch.float32, True), (torch.int64, False)
    cases = [(s, backward) for dtype, backward in kinds for s in samples_of(info, dtype, backward)]
    if DELICATE.search(info.name):
        plain = info.sample_inputs_func(info, DEVICE, torch.float32, True)
        cases += [
            (other, True)
            for s in plain
            if torch.is_tensor(s.input)
            for other in with_other_inputs(s)
        ]
    if info.error_inputs_func:
        cases += [(bad.sample_input, False) for bad in info.error_inputs_func(info, DEVICE)][
            : 4 * SAMPLES
        ]
    found, was_skipped = [], False
    for sample, backward in cases:
        got = outcome(info.op, sample, backward=backward)
        was_skipped = was_skipped or Seen.was_skipped
        right = outcome(info.op, sample, backward=backward, compute=True)
        if ARBITRARY_VALUES.search(info.name) and type(got) is type(right) is tuple:
            got, right = without_values(got), without_values(right)
        if got != right:
            found.append(
                f"{info.name} {backward=} {sample.summary()}\n  {got!s:.400}\n  {right!s:.400}"
            )
    return found, was_skipped


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_operators_skipped_against_real(part, monkeypatch):
    from torch.testing._internal.common_methods_invocations import op_db

    for limit in ("LARGE", "_CHEAP_MACS"):
        monkeypatch.setattr(f"vmapinfo._trace.skip.skipper.{limit}", -1)
    results = [faults(info) for info in op_db[part::PARTS] if not LEFT_OUT.search(info.name)]
    assert [fault for found, _ in results for fault in found] == []
    assert sum(bool(was_skipped) for _, was_skipped in results) > 50
