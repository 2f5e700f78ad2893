from dataclasses import replace

import pytest
import torch
from made_up import routed_step
from nets import team

from vmapinfo import summarize
from vmapinfo.testing import assert_cost, assert_params

FORWARD = 4 * 3 * (6 * 8 + 8 * 2)
BACKWARD = 4 * 3 * (6 * 8 + 2 * 8 * 2)  # the input needs no gradient


def test_limits_hold_up_to_the_last_mac():
    net, batch = team(), torch.zeros(4, 3, 6)
    assert_cost(net, batch, macs=FORWARD, backward_macs=BACKWARD, memory="1 MB", backward=True)
    with pytest.raises(AssertionError, match=f"macs: expected at most 767, found {FORWARD}"):
        assert_cost(net, batch, macs=FORWARD - 1)
    with pytest.raises(AssertionError, match=r"backward_macs.*1 over"):
        assert_cost(net, input_size=(4, 3, 6), backward_macs=BACKWARD - 1, backward=True)


def test_memory_holds_up_to_the_last_byte():
    assert_cost(routed_step(), memory="1 kB")
    with pytest.raises(AssertionError, match=r"at most 999 B.*found 1\.0 kB"):
        assert_cost(routed_step(), memory=999)


@pytest.mark.parametrize("limit", ["macs", "backward_macs", "memory"])
def test_a_lower_bound_never_passes(limit):
    step = routed_step()
    doubt = {"macs": "uncounted_ops", "backward_macs": "uncounted_backward_ops"}
    if limit == "memory":
        unsure = replace(step, memory=replace(step.memory, exact=False))
    else:
        unsure = replace(step, root=replace(step.root, **{doubt[limit]: ("mystery",)}))
    assert_cost(step, **{limit: 10**9})
    with pytest.raises(AssertionError, match="only a lower bound"):
        assert_cost(unsure, **{limit: 10**9})


@pytest.mark.parametrize(
    ("options", "error", "clue"),
    [
        ({}, ValueError, "nothing to check"),
        ({"macs": 10}, ValueError, "with inputs"),
        ({"backward_macs": 10, "input_size": (1, 3, 6)}, ValueError, "backward=True"),
        ({"macs": "1G"}, TypeError, "number"),
        ({"macs": float("nan")}, ValueError, "finite"),
    ],
)
def test_a_check_that_could_not_fail_is_refused(options, error, clue):
    with pytest.raises(error, match=clue):
        assert_cost(team(), **options)


def test_a_summary_takes_no_inputs():
    with pytest.raises(TypeError, match="only with a model"):
        assert_cost(summarize(team()), macs=1, backward=True)


def test_shared_by_tells_team_sizes_apart():
    assert_params(team(share=True), copies=1, shared_by=3)
    assert_params(team(share=True), shared_by=3, path="**.agent_networks.*.0")
    with pytest.raises(AssertionError, match=r"shared_by: expected 4, found 3"):
        assert_params(team(share=True), copies=1, shared_by=4)
    with pytest.raises(AssertionError, match="no net is shared"):
        assert_params(team(), shared_by=3)
