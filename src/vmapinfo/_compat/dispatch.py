"""torch's dispatcher and autograd: modes, operators' schemas, and the graph's nodes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from importlib import import_module
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _get_current_dispatch_mode_stack,
    _pop_mode_temporarily,
)

_C: Any = torch._C

_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd")
_DEEP_GRAPH = 1000  # nodes

CAN_SKIP = hasattr(Tensor, "_make_wrapper_subclass") and hasattr(_C, "_DisableTorchDispatch")
no_torch_function = _C._disabled_torch_function_impl
running_node = _C._current_autograd_node
next_node_number = _C._autograd._get_sequence_nr
current_mode = _get_current_dispatch_mode
active_modes = _get_current_dispatch_mode_stack
without_current_mode = _pop_mode_temporarily


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports torch._dynamo, which takes over a second


def without_dispatch() -> AbstractContextManager[None]:
    return _C._DisableTorchDispatch()  # type: ignore[no-any-return]


def written_arguments(op: Any) -> tuple[tuple[int, str], ...]:
    """Position and name of the arguments that an operator declares it writes to."""
    return tuple(
        (position, argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def has_schema(target: Any) -> bool:
    """Whether the target of a graph's node is an operator of the dispatcher."""
    return hasattr(target, "_schema")


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by their names in the schema. Those left at their default are absent."""
    return dict(zip(argument_names(op), args, strict=False)) | kwargs


def is_higher_order(op: Any) -> bool:
    return not hasattr(op, "_schema")


def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """The kernel that spells an operator as other operators, if that is the one that runs."""
    name, key = op.name(), _C.DispatchKey.CompositeImplicitAutograd
    has_kernel = partial(_C._dispatch_has_kernel_for_dispatch_key, name)
    if not (_C._dispatch_has_kernel(name) and has_kernel(key)):
        return None
    return None if any(map(has_kernel, _OWN_KERNELS)) else partial(op._op_dk, key)


def returns_only_tensors(op: Any) -> bool:
    return all("Tensor" in str(result.type) for result in op._schema.returns)


@contextmanager
def in_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """Like entering the mode, without the process-wide flags that its first thread has set."""
    _C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


@contextmanager
def below_all_modes() -> Iterator[None]:
    """Runs operators as a mode's own handler does: unseen, and below vmap and autocast."""
    with without_dispatch(), _C._DisableFuncTorch(), _C._DisableAutocast(), torch.no_grad():
        yield


def higher_order_operator(name: str) -> Any:
    """None until torch has loaded it."""
    return vars(torch._ops)["_higher_order_ops"].get(name)


def import_dynamo() -> None:
    import_module("torch._dynamo")


def current_reader() -> str:
    """The module and name of the Python function that is reading a value."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        name = str(frame.f_globals.get("__name__"))
        if not name.startswith(("vmapinfo.", "torch._ops", "torch._tensor", "torch.overrides")):
            return f"{name}.{frame.f_code.co_name}"
        frame = frame.f_back
    return ""


def calling_instruction() -> tuple[int, int]:
    """The Python instruction that called into torch. All the operators of one call share it."""
    machinery = ("vmapinfo.", "torch._dynamo", "torch._compile", "torch._ops", "torch.utils._")
    frame: FrameType = sys._getframe()
    while frame.f_back and (
        frame.f_code.co_name == "__torch_dispatch__"
        or str(frame.f_globals.get("__name__")).startswith(machinery)
    ):
        frame = frame.f_back
    return id(frame), frame.f_lasti


class ReadOnlyHook(partial[None]):
    """A hook of our own on a gradient. It changes nothing, so a summary need not run it."""


def has_gradient_hooks(weight: Tensor) -> bool:
    hooks = (weight._post_accumulate_grad_hooks or {}).values()
    return any(not isinstance(hook, ReadOnlyHook) for hook in hooks)


def runs_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """False for a wrapper that is an Optimizer only by its class, and passes its steps on."""
    is_patched = getattr(type(optimizer).step, "hooked", False)
    return is_patched and "_optimizer_step_pre_hooks" in vars(optimizer)


def remove_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    for hooks in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
        vars(optimizer).get(hooks, {}).clear()


def running_node_number() -> int | None:
    """The number of the node whose backward is running. Nodes are numbered as they are made."""
    node = running_node()
    return None if node is None else int(node._sequence_nr())


def number_of(node: Any) -> int:
    return int(node._sequence_nr())


def nodes_behind(*outputs: Tensor, since: int = 0) -> list[Any]:
    """The nodes of the autograd graph that ends in these tensors, from the number ``since`` on."""
    nodes: dict[Any, None] = {}
    pending: list[Any] = [output.grad_fn for output in outputs]
    for node in pending:
        if node is not None and node not in nodes and node._sequence_nr() >= since:
            nodes[node] = None
            pending += [earlier for earlier, _ in node.next_functions]
    if len(nodes) > _DEEP_GRAPH:
        # torch frees the nodes that Python has seen by recursion, which overflows the C stack.
        # With a tuple as each one's last owner, Python frees them a few at a time.
        for node in nodes:
            node.metadata[__name__] = node.next_functions
    return list(nodes)


def saved_tensors(nodes: list[Any]) -> Iterator[tuple[int, Tensor]]:
    """What these nodes have saved, with the number of the node that did."""
    for node in nodes:
        for name in _saved_names(node.__class__):
            saved = getattr(node, name)
            # The raw form, since unpacking would make a checkpoint recompute.
            for raw in saved if isinstance(saved, tuple) else (saved,):
                if isinstance(data := getattr(raw, "data", None), Tensor):
                    yield node._sequence_nr(), data


def replayed_views(nodes: list[Any]) -> set[Any]:
    """The nodes that autograd has made by taking a view again, after a write to its memory.

    It does so for a tensor subclass, where a plain tensor gets an ``AsStridedBackward``. The view
    that was written to is taken again at once. Any other is when an operator next uses it, and so
    its node is younger than that operator's.
    """
    if not any(type(node).__name__ == "CopySlices" for node in nodes):
        return set()
    found = set()
    for node in nodes:
        for earlier, _ in node.next_functions:
            gap = 0 if earlier is None else node._sequence_nr() - earlier._sequence_nr()
            if gap == 1 and type(earlier).__name__ == "CopySlices":
                found.add(node)
            elif gap < 0 and len(earlier.next_functions) == 1:
                found.add(earlier)
    return {node for node in found if node.name() != "AsStridedBackward0"}


@lru_cache(maxsize=1024)
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
