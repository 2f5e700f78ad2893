import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import Holder, mlp, policy, q_value, sac, team, transitions
from oracles import real_step
from torch import nn
from torch.optim import Adam

from vmapinfo import largest_batch, summarize
from vmapinfo._api.fitting import fit_batch
from vmapinfo._summary.report import Memory


def test_inference_by_arithmetic():
    # 4,040 bytes of weights; a row takes 400 on the way in and 40 on the way out.
    assert (
        largest_batch(mlp(100, 10), input_size=(3, 100), memory="24 GB")
        == (24 * 10**9 - 4040) // 440
    )
    assert (
        largest_batch(mlp(100, 10), torch.ones(1, 100), memory="1.5MiB")
        == (3 * 2**19 - 4040) // 440
    )


def test_a_real_step_fits_at_the_answer_and_not_at_one_more():
    def objective(output):
        return output.square().mean()

    model = team(cells=(64, 64))
    batch = largest_batch(
        model, torch.randn(4, 3, 6), memory=10**7, backward=objective, optimizer=Adam
    )
    at, over = (
        real_step(model, [torch.randn(n, 3, 6)], objective, Adam)[1] for n in (batch, batch + 1)
    )
    assert at <= 10**7 < over


def test_a_loss_on_a_tensordict():
    loss, step = sac(policy(team(6, 4)), q_value(team(8, 1))), {"backward": True, "optimizer": Adam}
    batch = largest_batch(loss, transitions(4, 3), memory="20 MB", **step)
    at, over = (summarize(loss, transitions(n, 3), **step).memory.peak for n in (batch, batch + 1))
    assert at <= 2 * 10**7 < over


@given(
    st.lists(st.tuples(st.integers(0, 10**8), st.integers(0, 10**5)), max_size=3),
    st.integers(1, 10**4),
    st.integers(2 * 10**8, 10**12),
)
def test_a_few_traces_are_enough(lines, slope, limit):
    def peak(batch):
        return max(start + step * batch for start, step in [*lines, (0, slope)])

    probes = []
    batch = fit_batch(lambda n: probes.append(n) or Memory(peak(n), 0, 0), limit)
    assert peak(batch) <= limit < peak(batch + 1)
    assert len(probes) <= 9


def test_what_does_not_fit_is_said():
    model = nn.Sequential(nn.Linear(1000, 1000), nn.BatchNorm1d(1000))
    with pytest.raises(ValueError, match=r"weights alone take 4\.0 MB"):
        largest_batch(model, input_size=(4, 1000), memory="1 MB", backward=True)
    with pytest.raises(ValueError, match=r"no batch fits.*optimizer 8\.0 MB"):
        largest_batch(model, input_size=(4, 1000), memory="5 MB", backward=True, optimizer=Adam)


def test_a_lower_bound_is_warned_of():
    model = Holder(lambda _, x: torch.linalg.inv(x + torch.eye(2)))
    with pytest.warns(UserWarning, match="lower bound"):
        largest_batch(model, input_size=(3, 2, 2), memory=10_000)


@pytest.mark.parametrize("memory", ["", "lots", "24 XB", "1,5 GB", 0, -1, float("nan"), "0.1"])
def test_memory_that_cannot_be_read(memory):
    with pytest.raises(ValueError, match="24 GB"):
        largest_batch(mlp(6, 2), input_size=(3, 6), memory=memory)


def test_it_needs_an_example_and_known_options():
    with pytest.raises(ValueError, match="needs an example"):
        largest_batch(mlp(6, 2), memory=1000)
    with pytest.raises(TypeError, match="backwards"):
        largest_batch(mlp(6, 2), input_size=(3, 6), memory=1000, backwards=True)
