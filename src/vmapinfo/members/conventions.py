"""Makes the owner of a stack call real members in a loop, or say why it cannot."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from vmapinfo.compat.closures import vmap_in_dims
from vmapinfo.compat.modules import MODULE_TABLES
from vmapinfo.errors import VmapinfoError
from vmapinfo.resolve import describe
from vmapinfo.resolve.multi_agent import AGENT_NETWORKS
from vmapinfo.resolve.node import Node

# Layers that treat each row of a batch on its own, so that splitting the batch changes nothing.
_ROWWISE = frozenset(
    "MLP ConvNet Sequential SquashDims Linear LazyLinear Conv2d LazyConv2d Identity ReLU Tanh ELU "
    "GELU SiLU Mish LeakyReLU Sigmoid Softplus MaxPool2d AvgPool2d".split()
)


class CannotRunError(VmapinfoError, NotImplementedError):
    def __init__(self, owner: str = "") -> None:
        super().__init__(
            f"the un-stacked {owner} cannot run as a whole: its own code decides how the stacked "
            "weights are called, and that calling convention cannot be known. Its members can be "
            "inspected and called one by one; to run the whole, call the original."
        )


class UnstackedParams:
    """Takes the place of a store: the members hold their weights, so there is nothing to swap."""

    def to_module(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        return nullcontext()


class _Adapter(nn.Module):
    __repr__ = nn.Module.__repr__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__dict__["_made_from"], self.__dict__


class Unrunnable(_Adapter):
    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise CannotRunError(type(self).__name__)

    def extra_repr(self) -> str:
        return str(self.__dict__.get("_config", ""))


class AgentLoop(_Adapter):
    """Keeps a multi-agent net's own forward, and replaces only the vmap in it."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().forward(*args, **kwargs)
        except Exception as error:
            if UnstackedParams.__name__ in str(error):  # it reaches for the store in its own way
                raise CannotRunError(type(self).__name__) from error
            raise

    def vmap_func_module(
        self, _template: Any, in_dims: Any = 0, out_dims: Any = 0, *_: Any, **__: Any
    ) -> Callable[..., Any]:
        def run(_params: Any, *inputs: Any) -> Any:
            dims = in_dims[1:] if isinstance(in_dims, tuple) else (in_dims,) * len(inputs)
            return _loop(getattr(self, AGENT_NETWORKS), inputs, dims, out_dims)

        return run

    def _shared_forward_non_strict_export(self, inputs: Tensor) -> Any:
        return getattr(self, AGENT_NETWORKS)[0](inputs)


class RecurrentAgentLoop(AgentLoop):
    """BenchMARL's GRU and LSTM, which run a shared net under a vmap over the data."""

    def run_net(self, *inputs: Tensor) -> Any:
        if not self.share_params or self.centralised:
            return super().run_net(*inputs)  # type: ignore[misc]
        states = (-3,) * (len(inputs) - 2)
        members = [getattr(self, AGENT_NETWORKS)[0]] * self.__dict__["n_agents"]
        return _loop(members, inputs, (-2, -2, *states), (-2, *states))


class SharedCall:
    """Stands where the template was. With ``agent_dim``, it calls the net once for each agent."""

    def __init__(self, members: nn.ModuleList, agent_dim: int | None) -> None:
        self.members, self.agent_dim = members, agent_dim

    def __call__(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.agent_dim is None or len(inputs) != 1 or kwargs:
            return self.members[0](*inputs, **kwargs)
        dim = self.agent_dim % inputs[0].dim()
        return torch.stack([self.members[0](part) for part in inputs[0].unbind(dim)], dim)


class EnsembleLoop(_Adapter):
    def vmapped_forward(self, tensordict: Any, _params: Any) -> Any:
        members: Any = self.module
        inputs = [tensordict] * len(members) if self.expands_input else tensordict.unbind(0)
        return torch.stack([one(part.copy()) for one, part in zip(members, inputs, strict=True)])


class QEnsembleLoop(_Adapter):
    def _q_logits(self, latent: Tensor, action: Tensor, source: str) -> Tensor:
        members = self._source(source)[1]  # type: ignore[operator]
        inputs = torch.cat((latent, action), dim=-1)
        return torch.stack([member(inputs) for member in members])


def _loop(
    members: Sequence[nn.Module], inputs: Sequence[Any], in_dims: Sequence[Any], out_dims: Any
) -> Any:
    outputs = [
        member(
            *(
                x if dim is None else x.select(dim, at)
                for x, dim in zip(inputs, in_dims, strict=True)
            )
        )
        for at, member in enumerate(members)
    ]
    dims = out_dims if isinstance(out_dims, tuple) else (out_dims,)
    if not isinstance(outputs[0], (tuple, list)):
        return torch.stack(outputs, dims[0])
    columns = enumerate(zip(*outputs, strict=True))
    return tuple(torch.stack(column, dims[at % len(dims)]) for at, column in columns)


@functools.lru_cache(maxsize=256)
def _adapted_class(adapter: type[_Adapter], original: type[nn.Module]) -> type[nn.Module]:
    bases = (adapter,) if adapter is Unrunnable else (adapter, original)
    namespace = {"_made_from": (adapter, original), "__module__": __name__}
    return type(original.__name__, bases, namespace)


def _blank(adapter: Any, original: Any) -> nn.Module:
    return object.__new__(_adapted_class(adapter, original))


def _become(owner: Any, adapter: Any) -> None:
    object.__setattr__(owner, "__class__", _adapted_class(adapter, owner.__class__))


def adapt(owner: nn.Module, node: Node, removed: dict[str, Any], always_per_agent: bool) -> None:
    """``removed`` has the stores and templates that were taken off the owner, by attribute."""
    state, kind = owner.__dict__, type(owner)
    stacks = [child for child in node.children if child.binding]
    stubs = {name: UnstackedParams() for name in removed if name not in owner._modules}
    if [stack.name for stack in stacks] == [AGENT_NETWORKS] and hasattr(kind, "vmap_func_module"):
        template = stacks[0].children[0]
        splits = "agent_dim" in state and state.get("centralized") is False
        splits = splits and (always_per_agent or _is_rowwise(template))
        call = SharedCall(getattr(owner, AGENT_NETWORKS), state["agent_dim"] if splits else None)
        state.update(
            stubs, **{name: call for name, old in removed.items() if old is template.module}
        )
        is_recurrent = hasattr(kind, "run_net") and kind.__module__.startswith("benchmarl")
        _become(owner, RecurrentAgentLoop if is_recurrent else AgentLoop)
    elif _inherits(owner, "tensordict.nn.ensemble", "_func_module_call"):
        in_dims = vmap_in_dims(state.pop("vmapped_forward"))
        state.update(stubs, expands_input=in_dims != 0)
        _become(owner, EnsembleLoop)
    elif _inherits(owner, "torchrl.", "_q_logits") and _inherits(owner, "torchrl.", "_source"):
        state.update(dict.fromkeys(stubs, torch.zeros(0)))  # _source() hands these on unread
        _become(owner, QEnsembleLoop)
    else:
        tables = {name: state[name] for name in MODULE_TABLES if name in state}
        state.clear()
        state.update(
            tables, _config=describe.config(node.module) if node.module is not None else ""
        )
        owner._forward_pre_hooks.clear()
        _become(owner, Unrunnable)


def _inherits(owner: nn.Module, package: str, method: str) -> bool:
    return str(getattr(getattr(type(owner), method, None), "__module__", "")).startswith(package)


def _is_rowwise(template: Node) -> bool:
    kinds = [type(node.module) for node in template.walk()]
    return all(
        k.__name__ in _ROWWISE and k.__module__.startswith(("torch.", "torchrl.")) for k in kinds
    )
