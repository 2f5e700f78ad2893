import gc
import linecache
import random
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from nets import Holder
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils import _python_dispatch

from vmapinfo import summarize
from vmapinfo._api import timing
from vmapinfo._isolate import control_flow, sandbox

POINTS = 120
_PATCHED = (
    torch.Tensor,
    torch.autocast,
    torch.cuda.CUDAGraph,
    threading.Thread,
    ThreadPoolExecutor,
)
_CLEAN_UP = ("__enter__", "__exit__", "leave", "restore", "_restore_all", "stop", "_patched")


def process():
    return {
        "modes": _python_dispatch._get_current_dispatch_mode_stack(),
        "function modes": _get_current_function_mode_stack(),
        "overrides": torch._C._is_torch_function_enabled(),
        "in a mode": _python_dispatch.is_in_torch_dispatch_mode(),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocasts": (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        "threaded backward": torch.autograd.is_multithreading_enabled(),
        "keys": str(torch._C._dispatch_tls_local_include_set()),
        "no keys": str(torch._C._dispatch_tls_local_exclude_set()),
        "vmap": torch._C._functorch.get_dynamic_layer_stack_depth(),
        "scripts": torch._C._get_graph_executor_optimize(),
        "compile": torch._dynamo.eval_frame._stance.stance,
        "patches": [dict(vars(owner)) for owner in _PATCHED],
        "classes": (type(torch), type(torch.cuda), type(torch.accelerator)),
        "control flow": control_flow.is_always_plain.get(),
        "one_hot": torch.nn.functional.one_hot,
        "gc": gc.isenabled(),
        "python": (sys.getrecursionlimit(), sys.unraisablehook, list(warnings.filters)),
        "random": (bytes(torch.get_rng_state().numpy()), random.getstate()),
        "lock": sandbox._LOCK._is_owned(),
    }


def is_a_with_statement(frame):
    """A block ends on this line again. No signal lands there, and a lock would stay taken."""
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def interrupted(call, at, only=None):
    """Raises at the ``at``-th call or line. Returns how many there were, and the interrupt."""
    count = 0

    def step(frame, event, _):
        nonlocal count
        if event in ("call", "line") and (only is None or frame.f_code.co_name in only):
            count += 1
            if count == at and event == "line" and is_a_with_statement(frame):
                count -= 1
            elif count == at:
                raise KeyboardInterrupt
        return step

    before = sys.gettrace()
    sys.settrace(step)
    try:
        call()
    except KeyboardInterrupt as interrupt:
        return count, interrupt
    finally:
        sys.settrace(before)
    return count, None


def noisy(m, x):
    random.random()
    return torch.vmap(m.fc)(x + torch.rand_like(x))


@pytest.mark.parametrize("only", [None, _CLEAN_UP], ids=["anywhere", "in clean-up"])
@pytest.mark.parametrize(
    "options",
    [{}, {"backward": True, "optimizer": torch.optim.SGD}, {"device": "H100"}, {"time": True}],
    ids=["forward", "step", "plan", "time"],
)
def test_ctrl_c_leaves_the_process_as_it_was(options, only, monkeypatch):
    import torch._dynamo

    monkeypatch.setattr(timing, "_MOST_RUNS", 1)
    monkeypatch.setattr(timing, "_USUAL_RUNS", 1)
    model, x = Holder(noisy, fc=nn.Linear(128, 128)), torch.ones(256, 128)

    def call():
        return summarize(model, x, **options)

    call()
    total, _ = interrupted(call, 0, only)
    before, raised = process(), 0
    for at in range(1, total, max(1, total // POINTS)):
        count, interrupt = interrupted(call, at, only)
        assert (interrupt is not None) == (count == at), at
        raised += interrupt is not None
        assert process() == before, at  # with the traceback alive, as in a notebook
        del interrupt
        gc.collect(1)
        assert process() == before, at
    assert raised > POINTS // 2
    assert call().macs == 256 * 128 * 128


@pytest.mark.parametrize(
    ("only", "device"),
    [
        (("autocast_depth", "enter_autocast", "exit_autocast"), None),
        (("answering_as",), "H100"),
        (("vmap_increment_nesting",), None),
    ],
)
def test_ctrl_c_at_each_line_that_changes_the_process(only, device):
    def forward(m, x):
        with torch.autocast("cpu"):
            return torch.vmap(m.fc)(x)

    call = partial(summarize, Holder(forward, fc=nn.Linear(4, 4)), torch.ones(2, 4), device=device)
    call()
    (total, _), before = interrupted(call, 0, only), process()
    assert total > 5
    for at in range(1, total + 1):
        count, interrupt = interrupted(call, at, only)
        assert (interrupt is not None) == (count == at), at
        assert process() == before, at


def test_a_summary_while_ctrl_c_is_handled_keeps_its_own_error():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with pytest.raises(TypeError):
            summarize(3)
