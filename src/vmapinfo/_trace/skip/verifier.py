"""Answers what a run asks about skipped values: by proof, by computing them, or else on trust."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from vmapinfo._compat.containers import map_tensors
from vmapinfo._compat.dispatch import current_reader
from vmapinfo._compat.operators import Operator
from vmapinfo._compat.tensors import on_storage
from vmapinfo._integrations import hooks
from vmapinfo._integrations.torchrl import INDIFFERENT_CODE
from vmapinfo._trace.placeholder import CannotSkip, Placeholder, spec_of
from vmapinfo._trace.skip.bounds import (
    ANYTHING,
    Bounds,
    bounds_of,
    bounds_of_values,
    has_finite_origins,
)
from vmapinfo._trace.skip.operators import (
    CHECKING_ON_CUDA,
    INDEX_DTYPES,
    Demand,
    base_name,
    demands,
)
from vmapinfo._trace.skip.recipes import Source
from vmapinfo._trace.skip.replay import Replay


class Verifier:
    """Checks and reads a run's skipped values, and keeps what a summary must say about that."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self.unchecked: list[str] = []  # operators whose checks on values were taken to pass
        self.computed_for: str | None = None  # the first operator that needed skipped values
        self.gave_up: str | None = None  # why only a real run will do

    def give_up(self, reason: str) -> NoReturn:
        """The reason is remembered, since the forward may catch the exception."""
        self.gave_up = self.gave_up or reason
        raise CannotSkip(reason)

    def take_on_trust(self, check: str) -> None:
        self.unchecked.append(check)

    def can_compute(self, tensors: list[Tensor]) -> bool:
        sources = map(self._replay.source, tensors)
        return self._replay.obstacle(source.recipe for source in sources if source) is None

    def meets(self, demand: Demand, label: str) -> bool:
        """Whether a check passes."""
        tensor = demand.tensor
        if source := self._replay.source(tensor):
            low, high = _proved_bounds(tensor, source)
            if demand.low <= low and high <= demand.high:
                return True
            if not self.can_compute([tensor]):
                self.take_on_trust(label)
                return True
        return _is_met(demand._replace(tensor=self.values(tensor, label)))

    def proved_flag(self, flag: Tensor) -> bool | None:
        """A flag such as ``x.isfinite().all()``, if it need not or cannot be computed."""
        if flag.dtype is not torch.bool or (source := self._replay.source(flag)) is None:
            return None
        if (reader := current_reader()) in INDIFFERENT_CODE:
            return False
        is_check = only_checks(reader)
        if not is_check and self.can_compute([flag]):
            return None
        low, high = _proved_bounds(flag, source)
        if low != high:
            return None
        if not is_check:
            self.take_on_trust(reader)
        return bool(low)

    def values(self, tensor: Tensor, label: str) -> Tensor:
        """A real tensor with the values that this one would have, for the operator ``label``."""
        source = self._replay.source(tensor)
        if source is None and type(tensor) is Placeholder:
            return on_storage(tensor, tensor.untyped_storage())  # real data was assigned to it
        if source and source.recipe.products is None:
            if obstacle := self._replay.obstacle([source.recipe]):
                self.give_up(f"{label} needs values, but {obstacle}")
            self.computed_for = self.computed_for or label
        try:
            return self._replay.values(tensor)
        except CannotSkip as error:
            self.give_up(str(error))


def _is_met(demand: Demand) -> bool:
    tensor = demand.tensor
    if demand.exempt is not None:
        tensor = tensor.masked_fill(tensor == demand.exempt, demand.low)
    low, high = bounds_of_values(tensor)
    return not tensor.numel() or (demand.low <= low and high <= demand.high)


def fail_on_the_host(operator: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """A check that fails in a CUDA kernel leaves the process without its GPU. So a call in doubt
    first runs on the CPU, whose kernel raises an ordinary error."""
    if base_name(operator) in CHECKING_ON_CUDA:
        if not all(map(_is_met, demands(operator, args, kwargs))):
            options = {name: value for name, value in kwargs.items() if name != "generator"}
            args, kwargs = map_tensors(lambda t: t.to("cpu", copy=True), (args, options))
            operator.overload(*args, **kwargs)


def _proved_bounds(tensor: Tensor, source: Source) -> Bounds:
    bounds = bounds_of(source, spec_of(tensor))
    is_sure = bounds == ANYTHING or tensor.dtype in INDEX_DTYPES
    return bounds if is_sure or has_finite_origins(source.recipe) else ANYTHING


def only_checks(reader: str) -> bool:
    """Whether this code reads values only to validate them, or to choose between equal paths."""
    return reader.startswith((*hooks.CHECKING_CODE, *INDIFFERENT_CODE))
