"""Work that no operator shows is counted where it can be, and else marked."""

import copy
import ctypes
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nets import Holder, mlp, policy, q_value, ready, transitions
from oracles import codes, snapshot
from torch import nn
from torchrl.modules import MLP
from torchrl.objectives import REDQLoss

from vmapinfo import summarize

ROWS = pytest.mark.parametrize("rows", [4, 512])
CONSTANT = torch.ones(64)


def two(run):
    return Holder(run, a=nn.Linear(64, 64), b=nn.Linear(64, 64))


def in_a_thread(m, x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x @ m.a.weight))
    thread.start()
    thread.join()
    return m.b(results[0])


def in_a_pool(m, x):
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(x.matmul, [m.a.weight, m.b.weight]))


def generator(m, x):
    yield m.a(x)
    yield m.b(x)


def logging(m, x):
    np.histogram(m.a.weight.detach().numpy())
    return m.b(m.a(x) * CONSTANT)


def with_a_copy_of_itself(m, x):
    return copy.deepcopy(m).a(m.b(x))


@ROWS
@pytest.mark.parametrize("run", [in_a_thread, in_a_pool, generator, logging, with_a_copy_of_itself])
def test_counted(run, rows):
    summary = summarize(two(run), torch.randn(rows, 64))
    assert (summary.macs, summary.root.totals.uncounted) == (2 * rows * 64 * 64, False)


def test_work_in_the_roots_call():
    class Outer(nn.Linear):
        def __call__(self, x):
            return super().__call__(x @ self.weight)

    summary = summarize(Outer(6, 6), torch.randn(3, 6))
    assert (summary.macs, summary.root.calls, summary.root.input_shapes) == (216, 1, ((3, 6),))


def test_a_pool_that_outlives_the_summary_is_plain_again():
    with ThreadPoolExecutor(1) as pool:
        model = two(lambda m, x: pool.submit(x.matmul, m.a.weight).result())
        assert summarize(model, torch.randn(512, 64)).macs == 512 * 64 * 64
        assert pool.submit(torch._C._len_torch_dispatch_stack).result() == 0
    assert not {"numpy", "tolist", "data_ptr"} & vars(torch.Tensor).keys()
    assert threading.Thread.start.__module__ == "threading"


def through_numpy(m, x):
    return m.b(torch.from_numpy(x.numpy() @ m.a.weight.detach().numpy()))


def through_lists(m, x):
    return m.b(torch.tensor(np.dot(x.tolist(), np.eye(64)), dtype=x.dtype))


def through_a_pointer(m, x):
    out = torch.empty(x.shape)
    ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
    return m.b(out)


def endless(m, x):
    while True:
        yield x


async def awaited(m, x):
    return m.a(x)


@ROWS
@pytest.mark.parametrize(
    "run",
    [
        through_numpy,
        through_lists,
        through_a_pointer,
        endless,
        awaited,
        lambda _, x: x.numpy() @ np.eye(64),
    ],
)
def test_marked(run, rows):
    summary = summarize(two(run), torch.randn(rows, 64))
    assert "uncounted-op" in codes(summary)
    assert not summary.to_records()[0]["macs_exact"]


def test_a_layer_that_ran_with_no_operator_to_show_for_it():
    class Extension(nn.Linear):
        def forward(self, x):
            return torch.zeros(len(x), 2) + self.bias

    summary = summarize(nn.Sequential(Extension(6, 2)), torch.randn(3, 6))
    assert [(note.code, note.path) for note in summary.notes] == [("uncounted-op", "0")]


def test_a_worker_that_was_there_before():
    tasks, results = queue.Queue(), queue.Queue()

    def work():
        while task := tasks.get():
            results.put(task[0] @ task[1])

    threading.Thread(target=work, daemon=True).start()
    model = two(lambda m, x: tasks.put((x, m.a.weight)) or m.b(results.get(timeout=20)))
    summary = summarize(model, torch.randn(4, 64))
    tasks.put(None)
    assert summary.root.totals.uncounted


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_an_optimized_script():
    script = torch.jit.optimize_for_inference(torch.jit.script(nn.Conv2d(3, 8, 3).eval()))
    assert summarize(script, torch.randn(64, 3, 16, 16)).root.totals.uncounted


def test_a_write_through_numpy_misses_the_users_weight():
    model = two(
        lambda m, x: m.a.weight.detach().numpy().fill(1) or x[: int(m.a.weight[0, :3].sum())]
    )
    x = torch.randn(9, 64)
    before = snapshot(model)
    assert summarize(model, x).root.output_shapes == ((3, 64),)
    assert snapshot(model) == before


STEERED = {
    "mask": lambda m, x: m.a(x[x[:, 0] > 0.5]),
    "branch": lambda m, x: m.a(x) if m.b(x).mean() > 0 else x,
    "list": lambda m, x: m.a(x[: 1 + round(x[0].tolist()[0])]),
}


@ROWS
@pytest.mark.parametrize("name", STEERED)
def test_made_up_values_that_steer_are_noted_and_the_users_own_are_not(name, rows):
    model = two(STEERED[name])
    assert "value-dependent" in codes(summarize(model, input_size=(rows, 64)))
    assert "value-dependent" not in codes(summarize(model, torch.rand(rows, 64)))


@pytest.mark.parametrize("draw", [lambda: torch.rand(()), random.random, lambda: np.random.rand()])
def test_random_numbers_that_steer_are_noted(draw):
    model = two(lambda m, x: m.a(x) if draw() > 0.5 else m.b(x))
    assert "value-dependent" in codes(summarize(model, torch.randn(4, 64)))


@ROWS
def test_values_that_are_only_checked_or_ignored_do_not_steer(rows):
    def run(m, x):
        choice = torch.distributions.Categorical(logits=m.a(F.dropout(x)), validate_args=True)
        first = torch.zeros_like(x)[0, 0].item()
        return m.b(F.one_hot(choice.sample(), 64).float()[:, torch.arange(64)] + first)

    assert summarize(two(run), input_size=(rows, 64)).notes == ()


@pytest.mark.filterwarnings("ignore")
def test_one_call_for_critics_and_targets_is_noted():
    loss = ready(REDQLoss(policy(mlp(6, 4)), q_value(MLP(8, 1, num_cells=[])), target_entropy=-2.0))
    notes = [note for note in summarize(loss, transitions(4)).notes if note.code == "mixed-call"]
    assert [(note.path, "target_qvalue_network" in note.message) for note in notes] == [
        ("qvalue_network", True)
    ]


def test_only_weights_are_not_run():
    idle = {"drop": nn.Dropout(), "empty": nn.ModuleDict(), "norm": nn.BatchNorm1d(3, affine=False)}
    model = Holder(lambda m, x: m.fc(x), fc=nn.Linear(6, 2), spare=mlp(6, 8, 2), **idle)
    summary = summarize(model, torch.randn(1, 6))
    assert [(note.code, note.path) for note in summary.notes] == [("not-run", "spare")]
    assert [layer.path for layer in summary.layers() if layer.tags] == [
        "spare",
        "spare.0",
        "spare.1",
        "spare.2",
    ]


@ROWS
def test_forward_mode_differentiation_is_exact(rows):
    model = two(lambda m, x: torch.func.jvp(lambda y: m.b(m.a(y).tanh()), (x,), (x,))[1])
    assert summarize(model, torch.randn(rows, 64)).notes == ()
