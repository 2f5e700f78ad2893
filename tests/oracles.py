"""Right answers that owe nothing to vmapinfo."""

import pickle
import random
from itertools import pairwise

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry


def mlp_params(*widths):
    return sum((a + 1) * b for a, b in pairwise(widths))


def mlp_macs(*widths):
    return sum(a * b for a, b in pairwise(widths))


def torch_macs(model, *inputs, **kwargs):
    """Half of what torch's own FLOP formulas give for a real run. Blind to fused CPU kernels."""
    flops = []

    class Tally(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if op.overloadpacket in flop_registry:
                flops.append(
                    flop_registry[op.overloadpacket](*args, **(kwargs or {}), out_val=result)
                )
            return result

    with Tally():
        model(*inputs, **kwargs)
    return sum(flops) // 2


def codes(summary):
    return [note.code for note in summary.notes]


def snapshot(*roots):
    """Everything about some objects, and the process, that looking must leave alone."""
    state = {
        "random": (
            bytes(torch.get_rng_state().numpy()),
            random.getstate(),
            pickle.dumps(np.random.get_state()),
        ),
        "modes": (torch.is_grad_enabled(), torch._C._len_torch_dispatch_stack()),
    }
    pending, seen = [("", roots)], {}
    while pending:
        where, value = pending.pop()
        if isinstance(value, torch.Tensor):
            state[where] = _tensor_state(value)
        elif isinstance(value, np.ndarray):
            state[where] = value.tobytes()
        elif isinstance(value, (int, float, str, type(None))):
            state[where] = repr(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            parts = _parts(value)
            state[where] = (type(value), list(map(str, parts)))
            pending += [(f"{where}/{key}", part) for key, part in parts.items()]
    return state


def _tensor_state(tensor):
    plain = not (
        isinstance(tensor, nn.parameter.UninitializedTensorMixin)
        or tensor.is_meta
        or tensor.is_quantized
        or torch._C._functorch.is_batchedtensor(tensor)
    )
    values = (
        (tensor.shape, tensor._version, bytes(tensor.detach().to_dense().double().numpy()))
        if plain
        else None
    )
    return id(tensor), type(tensor), tensor.requires_grad, sorted(vars(tensor)), values


def _parts(value):
    if isinstance(value, TensorDictBase):
        return dict(value.items())
    if isinstance(value, nn.Module):
        return vars(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    return value if isinstance(value, dict) else {}
