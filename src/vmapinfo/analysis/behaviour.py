"""Shows every member the same observations, and collects what each makes of them.

The inputs are never taken apart. Instead one member's weights stand in for everybody's, so that a
single run gives its output for every agent's observation, hidden state and mask. Before that, runs
with one member's weights disturbed tell which outputs are its own, and that they are its alone.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from vmapinfo.analysis.distances import Measure
from vmapinfo.analysis.lineups import Lineup
from vmapinfo.analysis.rehearsal import Arguments, EnoughSeen, Rehearsal
from vmapinfo.compat.tensordicts import is_tensor_collection
from vmapinfo.compat.tensors import physical
from vmapinfo.resolve.describe import has_varying_keys, tensordict_keys
from vmapinfo.resolve.node import Node
from vmapinfo.trace.values import survey

_CALLS_HEARD = 4  # a loss calls one net several times, with its own weights or with the target's
# Beyond these many values kept or differences taken, the observations are sampled.
_MAX_VALUES, _MAX_DIFFERENCES = 2**23, 2**30
_LEAST_OBSERVATIONS, _LEAST_ROWS = 32, 4
_PREFERRED: dict[tuple[str, ...], Measure] = {
    ("loc", "scale"): "2-Wasserstein",
    ("logits",): "total variation",
    ("probs",): "total variation",
    ("action_value",): "Euclidean",
    ("action",): "Euclidean",
    ("loc",): "Euclidean",
}


class CannotCompare(Exception):
    """The members' outputs cannot be had one by one. The text says why."""


class _Output(NamedTuple):
    """One tensor that one call of a layer returned."""

    node: Node
    of_next_step: bool
    call: int
    position: int
    name: str


Heard = dict[_Output, Tensor]
Change = Callable[[Rehearsal], None]


@dataclass
class Behaviour:
    """What the members make of the observations."""

    outputs: Tensor  # [observations, members, features]
    spread: Tensor | None  # of each member, over its own observations
    measure: Measure
    names: tuple[str, ...]
    observations: int  # how many there were to choose from


class Observer:
    """Runs one team of one model."""

    def __init__(self, model: nn.Module, lineup: Lineup, arguments: Arguments) -> None:
        self._model, self._lineup, self._arguments = model, lineup, arguments
        self._generator = torch.Generator().manual_seed(0)
        self.member_dims: dict[_Output, list[int]] = {}

    def behaviour(self) -> Behaviour:
        usual = self._hear(list(self._layers()), self._arguments)
        self.member_dims = self._own_outputs(usual)
        chosen, measure = _choose(list(self.member_dims))
        own = self._features(usual, chosen)
        members, rows, width = own.shape
        most = min(_MAX_VALUES // members, _MAX_DIFFERENCES // members**2) // width
        most = max(most, _LEAST_OBSERVATIONS)
        arguments = self._arguments
        if members * rows > most and all(0 not in self.member_dims[output] for output in chosen):
            arguments = self._fewer_rows(len(usual[chosen[0]]), most / (members * rows))
        outputs = self._on_every_observation(chosen, arguments, most) if members > 1 else None
        outputs = own.transpose(0, 1) if outputs is None else outputs
        outputs = outputs[outputs.isfinite().all(2).any(1)]  # drops NaN observations
        if not len(outputs):
            raise CannotCompare("no output is finite")
        spread = _spread(
            self._features(usual, chosen[:1] if measure == "2-Wasserstein" else chosen)
        )
        names = tuple(output.name for output in chosen)
        observations = members * rows if members * rows > most else len(outputs)
        return Behaviour(outputs, spread, measure, names, observations)

    def _layers(self) -> Iterator[Node]:
        """Those that hold whole members, innermost first. A loss's own outputs are no behaviour."""
        top = self._lineup.top
        if top.stack:
            yield top.children[0]
        for node in (top, *top.ancestors()):
            if node.module is not None and has_varying_keys(node.module):
                return
            yield node

    def _hear(
        self,
        layers: list[Node],
        arguments: Arguments,
        change: Change | None = None,
        last_call: int | None = None,
    ) -> Heard:
        """What these layers return. A forward that fails later on has still said that much."""
        heard: Heard = {}
        calls = Counter[Node]()

        def listen(node: Node, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            of_next_step = rehearsal.is_next_step((args, kwargs))
            result, call = forward(*args, **kwargs), calls[node]
            calls[node] += 1
            named = _named_outputs(node, result) if call < _CALLS_HEARD else []
            for position, (name, tensor) in enumerate(named):
                if tensor.is_floating_point() and (values := physical(tensor)).dim():
                    heard[_Output(node, of_next_step, call, position, name)] = (
                        values.detach().clone()
                    )
            if call == last_call:
                raise EnoughSeen
            return result

        rehearsal = Rehearsal(self._model)
        for node in layers:
            rehearsal.listen(node, partial(listen, node))
        if change:
            change(rehearsal)
        rehearsal.run(arguments)
        return heard

    def _own_outputs(self, usual: Heard) -> dict[_Output, list[int]]:
        """The outermost call's outputs that list the members, and the dimensions that do."""
        dims: dict[_Output, list[int]] = {output: [] for output in usual}
        changed: set[_Output] = set()
        for level, stack in enumerate(self._lineup.stacks):
            if stack.size == 1 and self._lineup.size > 1:
                continue
            fitting: dict[_Output, list[int]] = {}
            for index in {0, stack.size - 1}:
                disturb = partial(self._disturb, level, index)
                for output, other in self._hear(
                    list(self._layers()), self._arguments, disturb
                ).items():
                    differs = _differs(usual[output], other) if output in usual else None
                    if differs is not None and differs.any():
                        changed.add(output)
                        found = _confining_dims(differs, stack.size, index)
                        fitting[output] = [
                            dim for dim in fitting.get(output, found) if dim in found
                        ]
            if stack.size > 1:
                dims = {o: [*known, fitting[o][0]] for o, known in dims.items() if fitting.get(o)}
        dims = {output: known for output, known in dims.items() if output in changed}
        if not dims:
            raise CannotCompare(
                "no output belongs to one of them alone" if changed else "they did not run"
            )
        node = min((output.node for output in dims), key=lambda other: len(other.path))
        _, call = min((o.of_next_step, o.call) for o in dims if o.node is node)
        own = {o: known for o, known in dims.items() if (o.node, o.call) == (node, call)}
        first, leading = next(iter(own.items()))
        shape = usual[first].shape[: max(leading, default=0) + 1]
        for output in changed if leading else ():
            is_outside = len(output.node.path) < len(node.path)
            if is_outside and usual[output].shape[:-1] == shape:
                raise CannotCompare("each one's output also depends on the others' weights")
        return own

    def _weights(
        self, rehearsal: Rehearsal
    ) -> Iterator[tuple[list[Tensor], tuple[bool, ...], bool]]:
        """The copy's tensors for each weight, the stacks that they have, and if it is a param."""
        for _, parts in self._lineup.weights:
            tensors = [tensor for slot in parts if (tensor := rehearsal.weight(slot)) is not None]
            if len(tensors) == len(parts):
                yield tensors, parts[0].axes, parts[0].role == "param"

    def _disturb(self, level: int, index: int, rehearsal: Rehearsal) -> None:
        for tensors, axes, is_param in self._weights(rehearsal):
            is_stacked = len(tensors) == 1 and self._lineup.size > 1
            if (
                not is_param
                or not tensors[0].is_floating_point()
                or (is_stacked and not axes[level])
            ):
                continue
            tensor = tensors[0 if is_stacked else index]
            tensor.data = tensor.detach().clone(memory_format=torch.contiguous_format)
            part = tensor.data.select(sum(axes[:level]), index) if is_stacked else tensor.data
            noise = torch.randn(part.shape, generator=self._generator, device="cpu")
            part.nan_to_num_(0.0, 0.0, 0.0).mul_(0.9).add_(noise.to(part), alpha=0.05)

    def _stand_in(self, index: tuple[int, ...], rehearsal: Rehearsal) -> None:
        for tensors, axes, is_param in self._weights(rehearsal):
            own = tensors[index[0] if len(tensors) > 1 else 0].detach()
            own = own[tuple(at for at, present in zip(index, axes, strict=False) if present)]
            for tensor in tensors:  # a forward may write to its buffers
                tensor.data = (
                    own.expand(tensor.shape) if is_param else own.expand(tensor.shape).clone()
                )

    def _on_every_observation(
        self, chosen: list[_Output], arguments: Arguments, most: int
    ) -> Tensor:
        columns: list[Tensor | None] = []
        sample = None
        for index in self._lineup.indices():
            stand_in = partial(self._stand_in, index)
            heard = self._hear([chosen[0].node], arguments, stand_in, chosen[0].call)
            if not all(output in heard for output in chosen):  # it failed, as on NaN weights
                columns.append(None)
                continue
            outputs = self._features(heard, chosen).flatten(0, 1)
            if sample is None:
                sample = torch.randperm(len(outputs), generator=self._generator, device="cpu")[
                    :most
                ]
            columns.append(outputs[sample])
        like = next((column for column in columns if column is not None), None)
        if like is None:
            raise CannotCompare("the forward fails when all of them have the same weights")
        missing = torch.full_like(like, torch.nan)
        return torch.stack([missing if column is None else column for column in columns], 1)

    def _fewer_rows(self, rows: int, share: float) -> Arguments:
        """A random part of the batch, if all inputs have its rows first."""
        args, kwargs = self._arguments
        batches = [
            v for v in (*args, *kwargs.values()) if isinstance(v, Tensor) or is_tensor_collection(v)
        ]
        if len(batches) < len(args) or any(batch.shape[:1] != (rows,) for batch in batches):
            return self._arguments
        order = torch.randperm(rows, generator=self._generator, device="cpu")
        kept = order[: max(_LEAST_ROWS, int(rows * share) + 1)]
        fewer = {id(batch): batch[kept] for batch in batches}
        return tuple(fewer[id(v)] for v in args), {
            k: fewer.get(id(v), v) for k, v in kwargs.items()
        }

    def _features(self, heard: Heard, chosen: list[_Output]) -> Tensor:
        """[members, rows, features] on the CPU."""
        parts = []
        for output in chosen:
            values, dims = heard[output].cpu(), self.member_dims[output]
            values = values if values.dtype is torch.float64 else values.float()
            values = values.softmax(-1) if _last_name(output) == "logits" else values
            after = values.shape[max(dims, default=-1) + 1 :]
            are_agents = bool(dims) and self._lineup.stacks[-1].noun == "agents"
            has_rows_first = values.dim() - len(after) > len(dims)
            width = prod(after if are_agents and has_rows_first else after[-1:])
            values = values.movedim(dims, list(range(len(dims))))
            parts.append(values.reshape(self._lineup.size, -1, width))
        return torch.cat([part for part in parts if part.shape[1] == parts[0].shape[1]], 2)


def _named_outputs(node: Node, result: Any) -> list[tuple[str, Tensor]]:
    if isinstance(result, Distribution):
        while isinstance(inner := vars(result).get("base_dist"), Distribution):
            result = inner
        names = [name for name in ("loc", "scale", "probs") if hasattr(result, name)]
        if names:
            return [(name, getattr(result, name)) for name in names]
    return survey(result, tensordict_keys(node.module)[1] if node.module is not None else ())[1]


def _differs(usual: Tensor, other: Tensor) -> Tensor | None:
    if usual.shape != other.shape:
        return None
    # Kernels may round otherwise for weights in other memory.
    tolerance = 100 * torch.finfo(usual.dtype).eps if usual.element_size() > 2 else 0.02
    return ~torch.isclose(usual, other, rtol=tolerance, atol=tolerance / 10, equal_nan=True)


def _confining_dims(differs: Tensor, size: int, index: int) -> list[int]:
    """The dimensions of this size along which only ``index`` differs."""
    dims = [dim for dim in range(differs.dim()) if differs.shape[dim] == size]
    return [dim for dim in dims if differs.select(dim, index).sum() == differs.sum()]


def _last_name(output: _Output) -> str:
    return output.name.rpartition(".")[2]


def _choose(outputs: list[_Output]) -> tuple[list[_Output], Measure]:
    by_name = {_last_name(output): output for output in outputs}
    for names, measure in _PREFERRED.items():
        if all(name in by_name for name in names):
            return [by_name[name] for name in names], measure
    results = [o for o in outputs if not o.name.startswith("next.") and "log_prob" not in o.name]
    return results or outputs, "Euclidean"


def _spread(own: Tensor) -> Tensor | None:
    """The root of the variance over the rows, averaged over the features."""
    if own.shape[1] < 2:
        return None
    own = own.double().nan_to_num(torch.nan, torch.nan, torch.nan)
    return (own - own.nanmean(1, keepdim=True)).square().nanmean((1, 2)).sqrt()
