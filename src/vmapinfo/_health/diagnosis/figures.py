"""Measures each layer's outputs and their gradients, and finds dead activations and unread keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.tensordicts import is_instance
from vmapinfo._compat.tensors import count_of_writes, physical, storage_id, view_base
from vmapinfo._health.diagnosis.following import (
    Follower,
    Subject,
    agent_dim,
    batched_dims,
    has_matrix,
    member_dims,
    members_first,
    own_dims,
    unseen,
)
from vmapinfo._health.units import ACTIVATIONS, Units, unit_dim_of
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.layer import OutputStats, Stack
from vmapinfo._trace.values import Named

_SAMPLE = 32  # rows, which show that most activations vary
_LEAST_ROWS, _LEAST_VALUES = 4, 32  # fewer may all be cut off by chance
_DEAD = 1e-7  # the most of its input's range that a dead activation keeps


class Sizes:
    """The root mean square and the largest magnitude of each member's values."""

    def __init__(self) -> None:
        self._squares = self._largest = torch.zeros((), dtype=torch.float64, device="cpu")
        self._count = 0
        self.width = 0

    def add(self, values: Tensor) -> None:
        dims = list(range(1, values.dim()))
        largest = torch.maximum(values.amax(dims), -values.amin(dims)).cpu().double()
        # Squares overflow long before the values do, and long sums of floats lose digits.
        is_tame = values.element_size() >= 4 and bool(((largest < 1e15) & (largest > 1e-15)).all())
        values = values if is_tame else values.cpu().double()
        self._squares = self._squares + values.square().sum(dims).cpu().double()
        self._largest = torch.maximum(self._largest, largest)
        self._count += values[0].numel()
        self.width = max(self.width, values.shape[-1])

    @property
    def rms(self) -> tuple[float, ...]:
        return tuple((self._squares / self._count).sqrt().tolist())

    @property
    def max(self) -> tuple[float, ...]:
        return tuple(self._largest.tolist())


class _Source(NamedTuple):
    """The layer with weights that ran last, whose units the next activation has."""

    node: Node
    rank: int
    unit_dim: int
    batched: Stack | None  # of the members along an axis of its weights


class FigureRecorder(Follower):
    """``batched`` has the stack of each layer whose members lie along an axis of its weights."""

    def __init__(self, subject: Subject, batched: Mapping[str, Stack]) -> None:
        super().__init__(subject)
        self._batched = batched
        self._source: _Source | None = None
        self.outputs: dict[str, Sizes] = defaultdict(Sizes)
        self.output_gradients: dict[str, Sizes] = defaultdict(Sizes)
        self._units: dict[str, dict[tuple[int, int], Units]] = defaultdict(dict)
        # Of the layers with weights, by every member that they have, in the order of their calls.
        self.member_inputs: dict[str, Sizes] = defaultdict(Sizes)
        self.member_outputs: dict[str, Sizes] = defaultdict(Sizes)
        self.agent_inputs: dict[Node, Sizes] = defaultdict(Sizes)  # by a multi-agent net's stack
        # By a layer, the activation after it and the stacks: the members in which it is dead.
        self.dead: dict[tuple[Node, str, tuple[Stack, ...]], set[int]] = {}
        self.unread: dict[Node, set[str]] = {}  # the declared keys that no call has read
        self._read: list[set[int]] = []  # storages, for each running TensorDictModule

    def enter(self, node: Node, inputs: Named) -> None:
        if _declares_its_keys(node):
            self._read.append(set())
        floats = [tensor for _, tensor in inputs if tensor.is_floating_point()]
        for stack in node.children:
            for tensor in floats:
                if (dim := agent_dim(tensor, stack)) is not None:
                    self.agent_inputs[stack].add(members_first(physical(tensor), [dim]))
        if floats and has_matrix(node) and node.path not in self.member_inputs:
            source = _Source(node, floats[0].dim(), -1, self._batched.get(node.path))
            if (values := _by_member(floats[0], node.stacks, source)) is not None:
                self.member_inputs[node.path].add(values)

    def leave(self, node: Node, inputs: Named, results: Named) -> None:
        if _declares_its_keys(node):
            read = self._read.pop().union(storage_id(physical(t)) for _, t in results)
            unread = {key for key, t in inputs if key and storage_id(physical(t)) not in read}
            self.unread[node] = unread & self.unread.get(node, unread)
        floats = [tensor for _, tensor in results if tensor.is_floating_point()]
        if floats and has_matrix(node):
            batched = self._batched.get(node.path)
            source = _Source(node, floats[0].dim(), unit_dim_of(node.module), batched)
            self._source = source
            if batched and (values := _by_member(floats[0], node.stacks, source)) is not None:
                self.member_outputs[node.path].add(values)
            elif not batched:
                self.member_outputs[node.path] = self.outputs[node.path]
        whole_layer = self._source and self._source._replace(batched=None)
        for position, tensor in enumerate(floats):
            if (values := _by_member(tensor, node.stacks, whole_layer)) is None:
                continue
            self.outputs[node.path].add(values)
            units, key = self._units[node.path], (position, values.shape[-1])
            units.setdefault(key, Units(len(values), key[1])).add(values)
            if (whole := physical(tensor)).grad_fn is not None:
                dims = member_dims(tensor, node.stacks) or []
                _on_gradient(whole, partial(self._gradient, node.path, dims))

    def _gradient(self, path: str, dims: list[int], gradient: Tensor) -> None:
        with unseen():
            self.output_gradients[path].add(members_first(gradient, dims))

    def function(self, name: str, call: Callable[[], Any], arguments: Sequence[Any]) -> Any:
        source, node = self._source, self.running[-1]
        if name not in ACTIVATIONS or source is None or not isinstance(arguments[0], Tensor):
            result = call()
        else:
            with unseen():  # it may work in place
                before = _by_member(arguments[0], node.stacks, source)
                varied = None if before is None else _range_over_rows(before, _SAMPLE)
            result = call()
            with unseen():
                after = _by_member(result, node.stacks, source)
                if varied is not None and after is not None:
                    self._judge(source, name, node.stacks, varied, after)
        if self._read and _takes_values(name):
            with unseen():
                storages = [storage_id(physical(tensor)) for tensor in tensors_in(arguments)]
            for read in self._read:
                read.update(storages)
        return result

    def _judge(
        self, source: _Source, name: str, stacks: tuple[Stack, ...], varied: Tensor, after: Tensor
    ) -> None:
        """Where its input is the same for every row too, the cause lies earlier, if anywhere."""
        values = after[0].numel()
        if values < max(_LEAST_VALUES, _LEAST_ROWS * after.shape[-1]):
            return
        dead = (varied > 0) & (_range_over_rows(after, _SAMPLE) <= _DEAD * varied)
        if dead.any():
            dead &= _range_over_rows(after, values) <= _DEAD * varied
        if source.batched and len(after) > prod(stack.size for stack in stacks):
            stacks = (*stacks, source.batched)
        members, key = set(dead.nonzero()[:, 0].tolist()), (source.node, name, stacks)
        self.dead[key] = members & self.dead.get(key, members)

    def stats(self) -> dict[str, OutputStats]:
        found = {}
        for path, units in self._units.items():
            dormant = torch.cat([each.marks()["dormant"] for each in units.values()], 1).mean(1)
            sizes, gradient = self.outputs[path], self.output_gradients.get(path)
            grad_rms = gradient.rms if gradient else None
            found[path] = OutputStats(sizes.rms, sizes.max, tuple(dormant.tolist()), grad_rms)
        return found


def _on_gradient(tensor: Tensor, take: Callable[[Tensor], None]) -> None:
    """A write to a view, as by an in-place activation, sends its gradient straight to its base."""
    base, shape, version = view_base(tensor), tensor.shape, count_of_writes(tensor)
    alias = None  # shares its version; the tensor itself would be kept alive by its own hook
    if base is not None and base.grad_fn is not None and base.numel() == tensor.numel():
        alias = tensor.detach() if base.is_contiguous() and tensor.is_contiguous() else None

    def hook(is_base: bool, gradient: Tensor | None) -> None:
        is_written = alias is not None and count_of_writes(alias) != version
        if gradient is not None and gradient.layout is torch.strided and is_base == is_written:
            take(gradient.reshape(shape))

    tensor.register_hook(partial(hook, False))
    if base is not None and alias is not None:
        base.register_hook(partial(hook, True))


def _declares_its_keys(node: Node) -> bool:
    """Whether it passes its keys to code whose functions are all seen."""
    if not is_instance(node.module, "tensordict.nn", "TensorDictModule"):
        return False
    return not any(isinstance(part.module, torch.jit.ScriptModule) for part in node.walk())


def _takes_values(name: str) -> bool:
    if name.endswith("_like") or name.startswith(("new_", "is_")):
        return False
    about_it = ("shape", "size", "dim", "ndim", "ndimension", "numel", "len", "dtype", "device")
    return name not in about_it and name != "requires_grad"


def _by_member(tensor: Tensor, stacks: Sequence[Stack], source: _Source | None) -> Tensor | None:
    """[members, ..., units]; None if the tensor does not hold each member's values."""
    dims, whole, own = member_dims(tensor, stacks), physical(tensor), own_dims(tensor)
    if dims is None or not whole.is_floating_point() or not whole.numel():
        return None
    if not own:
        return members_first(whole, dims)[..., None]
    fits = source is not None and source.rank == len(own) >= -source.unit_dim
    unit_dim = source.unit_dim if source and fits else -1
    if source and source.batched:
        dims += batched_dims(tensor, source.batched, unit_dim)
    return members_first(whole, dims, own[unit_dim])


def _range_over_rows(values: Tensor, most: int) -> Tensor:
    """For each member, the most that one unit varies over about so many rows."""
    for dim in range(2, values.dim() - 1):
        if (rows := values[0, ..., 0].numel()) > most:
            step = min(rows // most, max(values.shape[dim] // 2, 1))
            values = values[(*[slice(None)] * dim, slice(None, None, step))]
    dims = list(range(1, values.dim() - 1))
    return (values.amax(dims).double() - values.amin(dims)).amax(1).cpu()
