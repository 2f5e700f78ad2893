"""Builds and starts "gpu", a device in host memory. A process cannot be rid of it afterwards."""

import hashlib
import os
import subprocess
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

import torch

SOURCE = Path(__file__).with_suffix(".cpp")


def build(cache):
    """The library, which is compiled once for each source and installation of torch."""
    home = Path(torch.__file__).parent
    key = hashlib.sha256(f"{home} {torch.__version__} {SOURCE.read_text()}".encode()).hexdigest()
    library = cache / f"{key[:16]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        command = ["c++", "-std=c++20", "-shared", "-fPIC", abi, f"-I{home}/include", SOURCE]
        command += [f"-L{home}/lib", "-lc10", "-ltorch_cpu", "-o", partial]
        subprocess.run(command, check=True)
        partial.replace(library)
    return library


def start(library):
    torch.ops.load_library(library)
    module = ModuleType("torch.gpu")
    vars(module).update(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=nullcontext,
        synchronize=lambda device=None: None,
        manual_seed_all=lambda seed: None,  # it draws from the CPU's generator
        get_rng_state=lambda device=0: torch.zeros(1, dtype=torch.uint8),
        set_rng_state=lambda state, device=0: None,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
    )
    torch.utils.rename_privateuse1_backend("gpu")
    torch._register_device_module("gpu", module)
    for kernel in (
        native_batch_norm,
        batch_norm_gather_stats_with_counts,
        _thnn_fused_gru_cell,
        _thnn_fused_gru_cell_backward,
        _thnn_fused_lstm_cell,
        _thnn_fused_lstm_cell_backward_impl,
    ):
        torch.library.impl(f"aten::{kernel.__name__}", "PrivateUse1", kernel)
    return torch.device("gpu", 0)


def native_batch_norm(x, *rest):
    """CUDA's returns statistics in eval mode too."""
    on_host = [part.cpu() if torch.is_tensor(part) else part for part in (x, *rest)]
    out, *statistics = torch.native_batch_norm(*on_host)
    for running, updated in zip(rest[2:4], on_host[3:5], strict=True):
        if rest[4] and running is not None:
            running.data.copy_(updated)
    return out.to(x.device), *(each.resize_(x.shape[1]).to(x.device) for each in statistics)


def batch_norm_gather_stats_with_counts(x, mean, invstd, running_mean, *_):
    """Like CUDA's, it writes to the running mean without declaring that."""
    running_mean.add_(1)
    return mean[0].clone(), invstd[0].clone()


# torch sends recurrent cells to these on any accelerator. Their results have the shapes of CUDA's,
# and the gradients are all zero.


def _thnn_fused_gru_cell(of_input, of_state, state, input_bias=None, state_bias=None):
    if input_bias is not None:
        of_input, of_state = of_input + input_bias, of_state + state_bias
    width = state.shape[1]
    reset, keep = (of_input + of_state)[:, : 2 * width].sigmoid().chunk(2, 1)
    proposal = torch.tanh(of_input[:, -width:] + reset * of_state[:, -width:])
    return proposal.lerp(state, keep), state.new_zeros(len(state), 5 * width)


def _thnn_fused_gru_cell_backward(gradient, workspace, has_bias):
    rows, width = gradient.shape
    gates = [gradient.new_zeros(rows, 3 * width) for _ in range(2)]
    biases = [each.sum(0) if has_bias else None for each in gates]
    return *gates, gradient.new_zeros(rows, width), *biases


def _thnn_fused_lstm_cell(of_input, of_state, cell, input_bias=None, state_bias=None):
    gates = of_input + of_state + (0 if input_bias is None else input_bias + state_bias)
    admit, keep, proposal, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * proposal.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _thnn_fused_lstm_cell_backward_impl(of_state, of_cell, before, after, gates, has_bias):
    zeros = torch.zeros_like(gates)
    return zeros, torch.zeros_like(before), zeros.sum(0) if has_bias else None
