"""Runs torch.cond, scan and while_loop as plain Python, so that a guard sees what they do.

They are taken over before autograd and vmap get them. Those follow only an operator's arguments,
and without torch.compile the weights that a branch encloses are not among them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from vmapinfo._compat.containers import captured, tree_leaves, tree_map, tree_unflatten
from vmapinfo._compat.dispatch import current_mode, higher_order_operator, without_current_mode
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.tensors import physical
from vmapinfo._isolate.guard import Guard


def _cond(pred: Any, if_true: Any, if_false: Any, operands: Sequence[Any]) -> Any:
    if isinstance(pred, Tensor) and physical(pred).dim() > pred.dim():  # one for each member
        return tree_map(partial(torch.where, pred), if_true(*operands), if_false(*operands))
    return (if_true if pred else if_false)(*operands)


def _while_loop(
    goes_on: Any, body: Any, carried_inputs: Sequence[Any], additional_inputs: Sequence[Any]
) -> Any:
    carried = list(carried_inputs)
    while goes_on(*carried, *additional_inputs):
        carried = tree_leaves(body(*carried, *additional_inputs))
    # torch.while_loop flattens what is carried, and leaves it to the compiler to undo that.
    nesting = dict(captured(body)).get("in_spec") if isinstance(body, FunctionType) else None
    return tuple(carried if nesting is None else tree_unflatten(carried, nesting)[0])


def _scan(step: Any, init: Sequence[Any], xs: Sequence[Any], additional_inputs: Any) -> Any:
    is_flat = not isinstance(step, partial)  # an exported graph
    carry, outputs = init, []
    for rows in zip(*(x.unbind() for x in xs), strict=True):
        result = step(*tree_leaves(carry), *rows, *additional_inputs)
        carry, output = (result[: len(init)], result[len(init) :]) if is_flat else result
        outputs.append(output)
    stacked = tree_map(lambda *parts: None if parts[0] is None else torch.stack(parts), *outputs)
    return [*carry, *stacked] if is_flat else (carry, stacked)


_PLAIN: dict[str, Callable[..., Any]] = {"cond": _cond, "while_loop": _while_loop, "scan": _scan}


# For a run without a guard. Once set, it holds until the sandbox ends.
is_always_plain = ContextVar("is_always_plain", default=False)


def _dispatch(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(current_mode(), Guard) or is_always_plain.get()):
        return type(op).dispatch(op, key, *args, **kwargs)  # another thread, or an export
    kwargs.pop("mutated_arg_indices", None)
    result = _PLAIN[op.name()](*args, **kwargs)
    for tensor in tree_leaves(result):
        if isinstance(tensor, Tensor) and (node := physical(tensor).grad_fn) is not None:
            node.register_prehook(partial(_report_backward, op.name()))
    return result


def _report_backward(name: str, _gradients: Any) -> None:
    """torch's own backward repeats some of the forward, so the plain one is only a lower bound."""
    if isinstance(guard := current_mode(), Guard):
        unknown = _BACKWARDS[name]
        with without_current_mode():
            guard.handle(unknown, (), {}, [])


_BACKWARDS = {
    name: Operator(lambda: None, f"{name}_backward", "higher_order", is_higher_order=True)
    for name in _PLAIN
}


def plain_dispatchers() -> list[tuple[Any, Callable[..., Any]]]:
    """Each of these operators that torch has loaded, with what is to be its ``dispatch``."""
    found = filter(None, map(higher_order_operator, _PLAIN))
    return [(op, partial(_dispatch, op)) for op in found if "dispatch" not in vars(op)]
