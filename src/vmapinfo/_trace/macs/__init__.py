"""How many multiplications an operator does. Under vmap, its arguments hold all members.

An operator has a formula of ours, is known to be free of products, has a formula registered with
torch, or is doubted.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.operators import Operator
from vmapinfo._trace.macs.formulas import (
    Formula,
    OperatorCall,
    goes_by_shapes,
    note_padding,
    own_formula,
)
from vmapinfo._trace.macs.free import is_free_of_products


@functools.cache
def may_multiply(operator: Operator) -> bool:
    """Whether an operator does matrix products, or could hide some."""
    return own_formula(operator) is not None or not is_free_of_products(operator)


def formula_for(operator: Operator) -> Formula | None:
    if not may_multiply(operator):
        return None
    return own_formula(operator) or _registered_formula(operator)


def macs_go_by_shapes(operator: Operator) -> bool:
    """Whether the count for dense arguments of certain shapes can be reused for the next call."""
    if not may_multiply(operator):
        return operator.name != "constant_pad_nd"
    formula = own_formula(operator)
    return formula is not None and goes_by_shapes(formula)


def count_macs(
    operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], tensors: list[Tensor], out: Any
) -> int | None:
    """The multiplications in one call, or None if it may have some that cannot be counted."""
    if not may_multiply(operator):
        if operator.name == "constant_pad_nd":
            note_padding(args[0], out)
        return 0
    formula = formula_for(operator)
    if formula is None:
        return None
    try:
        macs = formula(OperatorCall(operator, args, kwargs, out))
        return None if macs is None else int(macs)
    except (RuntimeError, ValueError, TypeError, AttributeError):
        if any(tensor.is_nested for tensor in tensors):  # a ragged dimension has no one size
            return None
        raise


def _registered_formula(operator: Operator) -> Formula | None:
    """From ``register_flop_formula``. Never cached, since one may be registered at any time."""
    registry = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    flops = registry.get(getattr(operator.overload, "overloadpacket", operator.overload))
    if flops is None:
        return None

    def formula(call: OperatorCall) -> int:
        try:
            return int(flops(*call.args, **call.kwargs, out_val=call.result)) // 2
        except Exception as error:
            raise InvalidInputError(
                f"the FLOP formula registered for {operator.label} failed with {error!r}. It must "
                "take the operator's arguments and out_shape=, and return a number"
            ) from error

    return formula
