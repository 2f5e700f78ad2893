"""How TorchRL's modules call their stacks, redone as loops over real members."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor, nn

from vmapinfo._base.pickles import public
from vmapinfo._compat.tensordicts import is_instance
from vmapinfo._isolate.adapters import Adapter, CannotRunError, Unstacked, UnstackedParams
from vmapinfo._summary.layer import AGENT_NETWORKS

# Layers that treat each row of a batch on its own, so that splitting the batch changes nothing.
_ROWWISE = frozenset(
    "MLP ConvNet Sequential SquashDims Linear LazyLinear Conv2d LazyConv2d Identity ReLU Tanh ELU "
    "GELU SiLU Mish LeakyReLU Sigmoid Softplus MaxPool2d AvgPool2d".split()
)


@public
class AgentLoop(Adapter):
    """Keeps a multi-agent net's own forward, and replaces only the vmap in it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().forward(*args, **kwargs)
        except (AttributeError, TypeError, ValueError) as error:
            # A subclass may pass the store to other code, such as vmap, which rejects the stand-in
            # with an ordinary error. Only that frame's locals tell this from the user's own errors.
            *_, (innermost, _) = walk_tb(error.__traceback__)
            if UnstackedParams in map(type, innermost.f_locals.values()):
                raise CannotRunError(type(self).__name__) from error
            raise

    def vmap_func_module(
        self, _template: Any, in_dims: Any = 0, out_dims: Any = 0, *_: Any, **__: Any
    ) -> Callable[..., Any]:
        def run(_params: Any, *inputs: Any) -> Any:
            dims = in_dims[1:] if isinstance(in_dims, tuple) else (in_dims,) * len(inputs)
            return loop(getattr(self, AGENT_NETWORKS), inputs, dims, out_dims)

        return run

    def _shared_forward_non_strict_export(self, inputs: Tensor) -> Any:
        return getattr(self, AGENT_NETWORKS)[0](inputs)


@public
class SharedCall:
    """Replaces a shared net's template. With ``agent_dim``, it runs once for each agent."""

    def __init__(self, members: nn.ModuleList, agent_dim: int | None) -> None:
        self.members, self.agent_dim = members, agent_dim

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.agent_dim is None or len(inputs) != 1 or kwargs:
            return self.members[0](*inputs, **kwargs)
        dim = self.agent_dim % inputs[0].dim()
        return torch.stack([self.members[0](part) for part in inputs[0].unbind(dim)], dim)


@public
class QEnsembleLoop(Adapter):
    """TdMpc2QEnsemble, whose online and target critics are stacks."""

    def _q_logits(self, latent: Tensor, action: Tensor, source: str) -> Tensor:
        members = self._source(source)[1]  # type: ignore[operator]
        inputs = torch.cat((latent, action), dim=-1)
        return torch.stack([member(inputs) for member in members])


def loop(
    members: Sequence[nn.Module], inputs: Sequence[Any], in_dims: Sequence[Any], out_dims: Any
) -> Any:
    """What vmap computes with these ``in_dims`` and ``out_dims``, one member after the other."""
    pairs = list(zip(inputs, in_dims, strict=True))
    outputs = [
        member(*(x if dim is None else x.select(dim, at) for x, dim in pairs))
        for at, member in enumerate(members)
    ]
    dims = out_dims if isinstance(out_dims, tuple) else (out_dims,)
    if not isinstance(outputs[0], (tuple, list)):
        return torch.stack(outputs, dims[0])
    columns = enumerate(zip(*outputs, strict=True))
    return tuple(torch.stack(column, dims[at % len(dims)]) for at, column in columns)


def multi_agent_net(copy: Unstacked) -> type[Adapter] | None:
    owner, state = copy.module, vars(copy.module)
    if list(copy.templates) != [AGENT_NETWORKS] or not hasattr(type(owner), "vmap_func_module"):
        return None
    template = copy.templates[AGENT_NETWORKS]
    splits = state.get("centralized") is False and (copy.always_per_agent or _is_rowwise(template))
    call = SharedCall(getattr(owner, AGENT_NETWORKS), state.get("agent_dim") if splits else None)
    state.update(copy.stand_ins())
    state.update({name: call for name, old in copy.removed.items() if old is template})
    return AgentLoop


def other_ensembles(copy: Unstacked) -> type[Adapter] | None:
    if is_instance(copy.module, "torchrl.modules", "VmapModule"):
        vars(copy.module)["mock"] = True  # its own switch from vmap to a loop
    if copy.templates and all(copy.inherits("torchrl.", m) for m in ("_q_logits", "_source")):
        # _source() hands the stores on unread.
        vars(copy.module).update(dict.fromkeys(copy.stand_ins(), torch.zeros(0)))
        return QEnsembleLoop
    return None


def _is_rowwise(template: nn.Module) -> bool:
    return all(
        kind.__name__ in _ROWWISE and kind.__module__.startswith(("torch.", "torchrl."))
        for kind in map(type, nn.Module.modules(template))
    )
