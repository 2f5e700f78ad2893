"""Every format and assertion agrees on which figures are lower bounds."""

import pickle

import pytest
import torch
from nets import Holder, mlp
from torch import nn

from vmapinfo import Summary, TraceError, diff, summarize
from vmapinfo.testing import assert_cost, assert_params

OUTSIDE = [nn.Linear(6, 100)]


class UsesGlobal(nn.Linear):
    def forward(self, x):
        return OUTSIDE[0](super().forward(x))


def failed():
    with pytest.raises(TraceError) as caught:
        summarize(nn.Sequential(nn.Linear(6, 8), nn.Linear(7, 2), mlp(2, 2)), torch.ones(4, 6))
    return caught.value.summary


def without_formula():
    model = Holder(lambda m, x: torch.linalg.inv(m.fc(x)), fc=nn.Linear(6, 6))
    return summarize(model, torch.randn(6, 6), backward=True)


CASES = {  # whether the params and the MACs are exact
    "exact": (lambda: summarize(mlp(6, 2), torch.ones(4, 6), backward=True), True, True),
    "lazy": (lambda: summarize(nn.Sequential(nn.LazyLinear(9), nn.Linear(9, 1))), False, None),
    "outside": (lambda: summarize(UsesGlobal(6, 6), torch.ones(4, 6)), False, True),
    "failed": (failed, True, False),
    "no formula": (without_formula, True, False),
}


def passes(assertion, *args, **kwargs):
    try:
        assertion(*args, **kwargs)
    except AssertionError:
        return False
    return True


def line(text, word):
    return next(line for line in text.splitlines() if line.startswith(word))


@pytest.mark.parametrize(("build", "has_params", "has_macs"), CASES.values(), ids=CASES)
def test_all_formats_agree(build, has_params, has_macs):
    made = build()
    for summary in (made, Summary.from_json(made.to_json()), pickle.loads(pickle.dumps(made))):
        scalars, record = summary.scalars(), summary.to_records()[0]
        assert {
            summary.params_exact,
            summary.root.params_exact,
            record["params_exact"],
            "params" in scalars,
            "params_at_least" not in scalars,
            "≥" not in line(str(summary), "Params"),
            "≥" not in line(summary.table(), "Params"),
            "≥" not in summary.tree().splitlines()[0],
            "≥" not in repr(summary.root),
            "≥" not in line(str(diff(summary, nn.ReLU())), "params:"),
            passes(assert_params, summary, total=summary.params),
        } == {has_params}
        assert summary.macs_exact is record["macs_exact"] is has_macs
        if has_macs is not None:
            assert {
                "macs" in scalars,
                "macs_at_least" not in scalars,
                "≥" not in line(str(summary), "MACs"),
                passes(assert_cost, summary, macs=1e9),
            } == {has_macs}
        if summary.backward_macs is not None:
            assert summary.backward_macs_exact is ("backward_macs" in scalars) is has_macs


def test_a_layer_that_a_failed_run_did_not_reach_has_no_exact_zero():
    assert (failed()["2"].macs, failed()["2"].macs_exact) == (0, False)
