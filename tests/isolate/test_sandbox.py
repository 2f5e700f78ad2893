import gc
import random
import warnings
from queue import Queue
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from nets import Holder
from oracles import snapshot
from torch import nn

from vmapinfo import TraceError, summarize
from vmapinfo._isolate.generators import generators_restored
from vmapinfo._isolate.sandbox import sandbox

DRAWN = []


@pytest.mark.parametrize("enabled", [True, False])
def test_the_garbage_collector_is_paused_and_put_back(enabled):
    def run(_, x):
        raise ValueError(f"collecting: {gc.isenabled()}")

    (gc.enable if enabled else gc.disable)()
    try:
        str(summarize(Holder(run)))
        assert gc.isenabled() == enabled
        with pytest.raises(TraceError, match="collecting: False"):
            summarize(Holder(run), torch.ones(1))
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning])
def test_only_a_filter_for_our_own_deprecations_reaches_into_the_sandbox(category):
    def warn(module):
        with sandbox():
            warnings.warn_explicit("going away", category, "file.py", 1, module)

    with warnings.catch_warnings():
        warnings.resetwarnings()
        warnings.simplefilter("error", category)
        warn("vmapinfo._api")
        warnings.filterwarnings("error", category=category, module=r"vmapinfo\.")
        warn("model")
        with pytest.raises(category, match="going away"):
            warn("vmapinfo._api")


def test_settings_that_a_forward_changes_are_put_back(monkeypatch):
    backends, cudnn = torch.backends, torch.backends.cudnn
    # torch's own test helpers, once another test has imported them, forbid setting these flags.
    monkeypatch.setitem(torch.backends.flags_frozen.__globals__, "flags_frozen", lambda: False)

    def settings():
        return [
            *(cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
            *(torch.get_default_dtype(), torch.get_float32_matmul_precision()),
            *(torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
            *(torch.is_anomaly_enabled(), torch.are_deterministic_algorithms_enabled()),
            *(torch.get_default_device(), torch.get_num_threads(), backends.mkldnn.enabled),
            *(backends.cuda.flash_sdp_enabled(), backends.mha.get_fastpath_enabled()),
        ]

    def run(_, x):
        cudnn.enabled, cudnn.benchmark, cudnn.deterministic = False, True, True
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        torch.set_autocast_enabled("cpu", True)
        torch.set_autocast_dtype("cpu", torch.float16)
        torch.autograd.set_detect_anomaly(True)
        torch.use_deterministic_algorithms(True)
        torch.set_default_device("meta")
        torch.set_num_threads(torch.get_num_threads() + 1)
        backends.mkldnn.enabled = False
        backends.cuda.enable_flash_sdp(False)
        backends.mha.set_fastpath_enabled(False)
        assert all(now != old for now, old in zip(settings(), before, strict=True))
        return x

    before = settings()
    summarize(Holder(run), torch.ones(1))
    assert settings() == before


class Drawing(nn.Linear):
    """Has another thread draw a number whenever it is described or run."""

    def extra_repr(self):
        DRAWN.append(self.draw_in_other_thread())
        return ""

    def forward(self, x):
        self.extra_repr()
        return x


def draw():
    return torch.rand(()).item(), random.random(), np.random.rand()


@pytest.fixture
def other_thread(monkeypatch):
    asked, answers = Queue(), Queue()
    thread = Thread(target=lambda: [answers.put(draw()) for _ in iter(asked.get, "stop")])
    thread.start()
    ask = staticmethod(lambda: asked.put("draw") or answers.get())
    monkeypatch.setattr(Drawing, "draw_in_other_thread", ask, raising=False)
    DRAWN.clear()
    draw()
    yield
    asked.put("stop")
    thread.join()


def test_a_summary_without_inputs_rewinds_no_other_thread(other_thread):
    summarize(Drawing(2, 2))
    assert all(later not in earlier for later, *earlier in zip(draw(), *DRAWN, strict=True))
    assert DRAWN


def test_a_forward_that_draws_nothing_leaves_torchs_generator_to_other_threads(other_thread):
    summarize(Drawing(2, 2), torch.ones(2))
    numbers = [first for first, *_ in (*DRAWN, draw())]
    assert len(set(numbers)) == len(numbers) > 2


@pytest.mark.parametrize(
    "act",
    [lambda: torch.rand(2), lambda: torch.manual_seed(0), lambda: torch.manual_seed(5)],
    ids=["draws", "sets the same seed", "sets another seed"],
)
def test_a_forward_that_uses_the_generator_is_undone_beside_other_threads(other_thread, act):
    model = Holder(lambda _, x: (act(), x)[1])
    before = snapshot()
    summarize(model, torch.ones(2))
    assert snapshot() == before


def test_every_device_of_the_accelerator_is_restored(monkeypatch):
    """CPU generators stand in for those of two devices."""
    devices, started = [torch.Generator().manual_seed(seed) for seed in (1, 2)], []
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: bool(started),
        device_count=lambda: 2,
        default_generators=devices,
        get_rng_state=lambda index: devices[index].get_state(),
        set_rng_state=lambda state, index: devices[index].set_state(state),
    )
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    monkeypatch.setattr(torch, "xpu", module)
    for _ in ("started inside", "started before"):
        before = [device.get_state().tolist() for device in devices]
        with sandbox():
            started.append([torch.rand(3, generator=device) for device in devices])
        assert [device.get_state().tolist() for device in devices] == before
        torch.rand(1, generator=devices[1])


def test_a_collective_writes_only_to_a_copy():
    def run(m, x):
        torch.distributed.all_gather(list(m.gathered.unbind()), x)
        return m.fc(x[: int(m.gathered[0, 0])])

    model = Holder(run, gathered=torch.zeros(1, 3000), fc=nn.Linear(3, 2))
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        assert summarize(model, torch.full((3000,), 3.0)).macs == 6
    finally:
        torch.distributed.destroy_process_group()
    assert not model.gathered.any()


@pytest.mark.parametrize("normals_before", [0, 1], ids=["plain", "with a spare normal"])
@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
@pytest.mark.parametrize(
    "act",
    [
        random.random,
        np.random.rand,
        np.random.randn,
        lambda: np.random.rand(312),  # ends at the position where it began
        lambda: np.random.seed(1),
        lambda: np.random.set_bit_generator(np.random.SFC64(0)),
        int,
    ],
)
def test_draws_of_python_and_numpy_are_noticed_and_undone(act, bits, normals_before):
    def states():
        return random.getstate(), str(np.random.get_state(legacy=False))

    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(bits(0))
    try:
        np.random.randn(normals_before)
        before = states()
        with generators_restored() as generators:
            act()
            assert generators.restore_python() == (act is not int)
        assert states() == before
    finally:
        np.random.set_bit_generator(usual)
