"""A forward that asks where it runs takes the GPU's branch in a plan, or the plan says not."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
import torch
from nets import Holder
from tensordict import TensorDict
from torch import nn
from torch.cuda import is_available
from torch.utils.checkpoint import checkpoint

from vmapinfo import TraceError, summarize

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine without a GPU"),
    pytest.mark.filterwarnings("ignore:.*CUDA is not available"),
]


def branch(asks, rows=2, device="A100", **options):
    """The branch that was taken, and whether a note says that it is the CPU's."""
    model = Holder(lambda m, x: m.fc(m.fc(x)) if asks(x) else m.fc(x), fc=nn.Linear(8, 8))
    plan = summarize(model, input_size=(rows, 8), device=device, **options)
    return {1: "cpu", 2: "gpu"}[plan.macs / (64 * rows)], "CPU's branch" in str(plan.notes)


def in_a_pool(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: x.is_cuda and torch.cuda.is_available()).result()


def under_autocast(x):
    with torch.autocast(x.device.type):
        return torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") is torch.float16


@pytest.mark.parametrize("rows", [2, 10**6])
@pytest.mark.parametrize(
    "asks",
    [
        lambda x: x.is_cuda,
        lambda x: not x.is_cpu,
        lambda x: x.get_device() >= 0,
        lambda x: x.device.type == "cuda",
        lambda x: "cuda" in str(torch.zeros(2, device=x.device).to(x.device).device),
        lambda x: TensorDict({"x": x}, [len(x)], device=x.device)["x"].is_cuda,
        lambda _: torch.cuda.is_available() and torch.cuda.get_device_capability() == (8, 0),
        lambda _: torch.accelerator.is_available(),
        in_a_pool,
        under_autocast,
    ],
)
def test_the_gpus_branch_is_taken(asks, rows):
    assert branch(asks, rows, backward=True) == ("gpu", False)
    assert branch(asks, rows, device=None) == ("cpu", False)


def test_a_branch_that_needs_a_real_gpu_is_left_with_a_note():
    assert branch(lambda x: x.is_cuda and torch.cuda.Stream()) == ("cpu", True)


def test_a_forward_that_needs_a_real_run_keeps_the_gpus_branch():
    assert branch(lambda x: x.is_cuda and (2 * x).numpy().any(), rows=10**4) == ("gpu", False)


def test_a_tensordicts_own_device_gets_a_note():
    class Asking(nn.Module):
        def forward(self, data):
            return 2 * data["x"] if data.device.type == "cuda" else data["x"]

    data = TensorDict({"x": torch.ones(2)}, [2], device="cpu")
    assert "CPU's branch" in str(summarize(Asking(), data, device="A100").notes)


def test_a_cache_keeps_no_false_answer():
    assert branch(lambda _: has_gpu()) == ("cpu", True)
    assert not has_gpu()


@functools.cache
def has_gpu():
    return torch.cuda.is_available()


def test_a_module_that_the_forward_imports_keeps_no_false_answer(tmp_path, monkeypatch):
    (tmp_path / "asks_once.py").write_text("import torch\nHAS_GPU = torch.cuda.is_available()")
    monkeypatch.syspath_prepend(tmp_path)
    assert branch(lambda _: __import__("asks_once").HAS_GPU) == ("cpu", True)


class Remembers(nn.Module):
    use_cuda = False

    def forward(self, x):
        return 2 * x if self.use_cuda else x


class KnowsItsDevice(nn.Module):
    def __init__(self):
        super().__init__()
        self.device = torch.device("cpu")

    def forward(self, x):
        return 2 * x if self.device.type == "cuda" else x


class ImportedTheFunction(nn.Module):
    def forward(self, x):
        return 2 * x if is_available() else x


@pytest.mark.parametrize("kind", [Remembers, KnowsItsDevice, ImportedTheFunction])
def test_an_answer_from_before_the_plan_gets_a_note(kind):
    assert "CPU's branch" in str(summarize(kind(), torch.ones(2), device="A100").notes)


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="needs that")
def test_a_checkpoint_takes_the_same_branch_again():
    def run(m, x):
        return checkpoint(lambda y: m.fc(y).tanh() if y.is_cuda else y, x, use_reentrant=False)

    plan = summarize(Holder(run, fc=nn.Linear(8, 8)), torch.ones(2, 8), backward=True, device="T4")
    assert (plan.macs, plan.backward_macs, plan.notes) == (128, 256, ())


def test_custom_fwd_casts_its_inputs():
    class InFloat32(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(_, x):
            return x @ x.T

    def asks(x):
        with torch.autocast("cuda"):
            return InFloat32.apply(x[:0].half()).dtype is torch.float32

    assert branch(asks) == ("gpu", False)


def test_other_threads_and_later_code_are_told_the_truth():
    seen, asked, answered = [], threading.Event(), threading.Event()

    def bystander():
        asked.wait(60)
        seen.extend([torch.cuda.is_available(), torch.ones(1).is_cuda])
        answered.set()

    class Failing(nn.Module):
        signals = asked, answered  # a copy of the module shares its class's attributes

        def forward(self, x):
            self.signals[0].set()
            self.signals[1].wait(60)
            raise KeyError(torch.cuda.is_available())

    thread = threading.Thread(target=bystander)
    thread.start()
    with pytest.raises(TraceError):
        summarize(Failing(), torch.ones(1), device="A100")
    thread.join()
    assert [*seen, torch.cuda.is_available()] == [False] * 3
    assert type(torch) is type(torch.cuda) is type(torch.accelerator) is ModuleType
