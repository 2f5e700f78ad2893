"""Follows the axes of weights through a run's operators, to see which are one axis.

An axis is known by the stride at which it lies in a storage, so views, reshapes and vmap need no
rules. Where one index of it has been selected, as in a loop over members, the results carry that
index instead. The modules of a list count as the indices of an axis too.

For example, take ``w`` [5, 6, 8], ``v`` [5, 8, 2] and an input ``x`` [4, 6]:

1. ``w`` has three axes, at the strides 48, 8 and 1 of its storage.
2. ``h = x @ w`` sums over the axis of 6, and gives each of the 5 indices the same input. ``h`` is
   [5, 4, 8], so the axis of 5 now lies at the stride 32 of its storage.
3. ``h.relu()`` works entry by entry, so its result has the same axes.
4. ``h @ v`` batches over the axis of 5 in ``h`` and over the first axis of ``v``. They have met, so
   they are one axis, and each index's result has gone on into weights of its own.
5. The output [5, 4, 2] keeps the indices apart.

This module only records those facts, as the ``Use``s of that axis. From them, ``_members/find``
judges that ``w`` and ``v`` hold a team of five.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.dispatch import named_arguments
from vmapinfo._compat.operators import Operator
from vmapinfo._resolve.tree import Slot
from vmapinfo._trace.skip.operators import (
    ELEMENTWISE,
    REDUCTIONS,
    base_name,
    reduced_dims,
)
from vmapinfo._trace.storages import Storage, Storages

_PRODUCTS = frozenset("mm bmm mv dot addmm baddbmm addmv".split())
_GATHERS = frozenset("index index_select embedding".split())
_NORMS = frozenset("native_layer_norm _fused_rms_norm _weight_norm_interface".split())
_BROADCASTING = ELEMENTWISE | _NORMS | {"repeat"}
_ACROSS_A_DIM = frozenset("_softmax _log_softmax _safe_softmax sort topk".split())
_POOLING = frozenset("minimum maximum fmin fmax copy".split())
_ADDING = frozenset("add index_add index_put _index_put_impl".split())


class Axis(NamedTuple):
    """A dimension of a weight, or a factor of one that a reshape has split off; a stack, a list,
    or the dimension that results were joined along."""

    owner: str  # the path of the weight, the stack or the list, or a name made up for the join
    dim: int | None  # in the weight's own shape
    length: int  # of that whole dimension
    size: int
    run: int = 1  # how many consecutive entries each index has; 0 where any were picked for it

    @classmethod
    def whole(cls, owner: str, dim: int | None, length: int) -> Axis:
        return cls(owner, dim, length, length)


class Use(IntEnum):  # which is quicker to hash than an Enum
    """What some operator did with an axis."""

    # As an axis of a weight in a product:
    BATCH = auto()  # the product's batch, or the groups of a convolution
    GROUPS = auto()  # the groups of a grouped product
    KEPT = auto()  # it multiplied an input that all indices share
    SUMMED = auto()  # the product summed over it
    SLICED = auto()  # one index of it took part
    GATHERED = auto()  # indices that a tensor had picked took part
    PARTED = auto()  # any operator took only some of its indices
    # As an axis of the data:
    SCALED = auto()  # a weight multiplied the data entry by entry along it
    BROADCAST = auto()  # such a weight gave it to data that was the same along it
    ROWS = auto()  # it went through a product with a shared weight
    INTO_OWN_WEIGHTS = auto()  # each index's result went on into a product with its own weights
    CHAINED = auto()  # one index's result went on to another's weights
    ATTENDED = auto()  # data was multiplied with data along it, as in attention
    SUMMED_WITH_DATA = auto()  # a product of data with data summed over it
    ADDED = auto()  # the results of its indices were added up
    MERGED = auto()  # or combined in another way than by pooling
    FOLDED = auto()  # the output has it in one dimension with the features
    COUPLED = auto()  # a softmax across it made each index's result depend on the others'
    RETURNED = auto()  # the output keeps its indices apart
    UNFOLDED = auto()  # and has a dimension for it alone
    MOVED = auto()  # its indices were put in another order
    LOST = auto()  # an operator without a rule took it, or it was returned before it met data


SPARSE = frozenset({Use.GROUPS, Use.SLICED, Use.GATHERED})  # only some indices may compute
APART = SPARSE | {Use.BATCH}  # each index has a product of its own


class Layout(NamedTuple):
    """The axes in a storage, or in the part of it from ``start`` to ``end`` that one weight has."""

    strides: tuple[tuple[Axis, int], ...] = ()
    selected: Mapping[Axis, Hashable] = {}  # an index, several, or the storage that holds them
    weight: Slot | None = None  # set while no input has gone into it
    start: int = 0
    end: int = 2**62

    def holds(self, offset: int) -> bool:
        """Whether an entry is this weight's. Its rows may take turns with those of others."""
        if not self.start <= offset < self.end:
            return False
        if not (self.strides and (rest := offset - self.start)):
            return True
        for axis, stride in sorted(self.strides, key=lambda pair: -pair[1]):
            rest -= min(rest // stride, axis.size - 1) * stride
        return not rest


DATA = Layout()
# The axes in one dimension, each with how many of the dimension's entries one step of it spans.
_Dim = list[tuple[Axis, int]]


class _Operand(NamedTuple):
    tensor: Tensor
    dims: list[_Dim]
    selected: Mapping[Axis, Hashable]
    weight: Slot | None
    is_data: bool


class Followed(NamedTuple):
    """Axes that a run has shown to be one, and what it did with each of them."""

    uses: dict[Axis, set[Use]]
    is_all_sliced: bool  # every index of it took part in a product by itself
    pieces: int = 0  # how many single indices, or runs other than its equal blocks, were taken

    @property
    def size(self) -> int:
        return next(iter(self.uses)).size

    @property
    def all_uses(self) -> set[Use]:
        return set().union(*self.uses.values())


class AxisFollower:
    """Is shown each operator of a forward, and keeps a ``Layout`` for each storage."""

    def __init__(self, storages: Storages) -> None:
        self._storages = storages
        self._layouts: dict[Storage, tuple[Layout, ...]] = storages.table()
        self.uses: dict[Axis, set[Use]] = defaultdict(set)
        self.chains: set[Axis] = set()  # lists that are of no more interest
        self._parents: dict[Axis, Axis] = {}  # axes that have met, as a union-find forest
        self._sliced: dict[Axis, set[Hashable]] = defaultdict(set)
        self._indices: dict[Axis, set[Hashable]] = defaultdict(set)  # selected of each
        self.joined: Axis | None = None  # the axis that the last operator has made of its parts
        self._joins = 0
        self._chunks: dict[Axis, tuple[Axis, set[int]]] = {}  # each one's axis, and what it covered
        self._uneven: dict[Axis, set[int]] = defaultdict(set)  # where each uneven chunk starts
        self._apart: set[tuple[Axis, Axis]] = set()  # which have met at different indices
        self._together: dict[tuple[Axis, Axis], set[Hashable]] = defaultdict(set)

    def label(self, tensor: Tensor, layout: Layout) -> None:
        """Says what a weight or an input holds. Several weights may lie in one storage."""
        storage = self._storages.of(tensor)
        self._layouts[storage] = (*self._layouts.get(storage, ()), layout)

    def operator(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: list[Tensor],
        out: Any,
    ) -> Layout | None:
        """Follows an operator that computes. Returns the layout of its result, if that has axes."""
        self.joined = None
        layouts = list(map(self.layout_of, tensors))
        results = tensors_in([out])
        known = [layout for layout in layouts if layout]
        has_axes = any(one.strides or not self.chains.issuperset(one.selected) for one in known)
        if not (has_axes or (known and operator.name in ("cat", "stack"))):
            if any(layout.weight is None for layout in known):
                for result in results:
                    self._layouts.setdefault(self._storages.of(result), (DATA,))
            return None
        if not results or any(t.is_nested or t.layout is not torch.strided for t in tensors):
            return None
        operands = list(map(self._operand, tensors, layouts))
        name, first = base_name(operator), results[0]
        selected: dict[Axis, Hashable] = {}
        if name in ("cat", "stack"):
            dims = self._join(name, args, operands, first)
        elif name in _GATHERS:
            # What an input looks up in a table is data. Matrices that it picks are still weights.
            is_lookup = tensors[0].dim() <= 2 and operands[-1].is_data
            dims = self._gather(name, args, operands, first, {} if is_lookup else selected)
            operands = operands if is_lookup else operands[:1]
        else:
            dims = self._dims_of_result(operator, args, kwargs, operands, first)
        selected |= self._merge_selected(name, operands)
        is_data = any(operand.is_data for operand in operands)
        weight = None if is_data else next((o.weight for o in operands if o.weight), None)
        is_written = bool(operator.writes)
        stored = [
            self._store(one, dims if one.shape == first.shape else [], selected, weight, is_written)
            for one in results
        ]
        return stored[0]

    def layout_of(self, tensor: Tensor) -> Layout | None:
        layouts = self._layouts.get(self._storages.of(tensor), ())
        if len(layouts) == 1 and layouts[0].end == DATA.end:
            return layouts[0]
        for layout in layouts:
            if layout.weight is None or layout.holds(int(tensor.storage_offset())):
                return layout
        return None

    def _store(
        self,
        result: Tensor,
        dims: list[_Dim],
        selected: dict[Axis, Hashable],
        weight: Slot | None,
        is_written: bool,
    ) -> Layout | None:
        if result.is_nested or result.layout is not torch.strided:
            return None
        storage = self._storages.of(result)
        if is_written and storage.allocation is None:  # such as running statistics
            return None
        strides = tuple(
            (axis, step * stride)
            for dim, stride in zip(dims, result.stride(), strict=False)
            for axis, step in dim
        )
        layout = whole = Layout(strides, selected, weight)
        if is_written and 0 < result.nbytes < (nbytes := result.untyped_storage().nbytes()):
            before = self._layouts.get(storage, (DATA,))[0]
            count = nbytes // result.nbytes
            if not before.strides and all(axis.size != count for axis in selected):
                # Parts that are written one by one are joined, as those of a stack are.
                if _stride_of_part(result, 0, count):
                    layout = layout._replace(selected={**selected, self._new_join(count): 0})
            whole = _after_writing(result, layout, before)
        self._layouts[storage] = (whole,)
        return layout

    def _new_join(self, size: int) -> Axis:
        self._joins += 1
        return Axis.whole(f"<join {self._joins}>", None, size)

    def _operand(self, tensor: Tensor, layout: Layout | None) -> _Operand:
        """Some consecutive indices of an axis, as ``chunk_size`` takes, are a chunk."""
        operand = _operand(tensor, layout)
        if layout and layout.strides and tensor.nbytes < tensor.untyped_storage().nbytes():
            for axis, stride in layout.strides:
                for dim, step, size in zip(
                    operand.dims, tensor.stride(), tensor.shape, strict=True
                ):
                    if step == stride and 1 < size < axis.size and _is_chunk(operand, axis, dim):
                        dim[:] = [(chunk := axis._replace(size=size), 1)]
                        first = (int(tensor.storage_offset()) - layout.start) // stride % axis.size
                        self.uses[axis].add(Use.PARTED)
                        covered = self._chunks.setdefault(chunk, (axis, set()))[1]
                        covered.update(range(first, first + size))
                        if not (axis.size % size or first % size):  # one of several equal blocks
                            blocks = axis._replace(size=axis.size // size, run=axis.run * size)
                            selected = {**operand.selected, blocks: first // size}
                            operand = operand._replace(selected=selected)
                        else:
                            self._uneven[axis].add(first)
        return operand

    def pair(self, result: Tensor, weight: Tensor) -> Layout:
        """Lays a returned weight over a result, as a distribution does its scale over its mean."""
        operands = [_operand(tensor, self.layout_of(tensor)) for tensor in (result, weight)]
        for at in range(-weight.dim(), 0):  # it may as well go with another dimension of that size
            if not operands[0].dims[at] or result.shape.count(weight.shape[at]) > 1:
                self._mark(operands[1].dims[at], Use.LOST)
        dims = self._broadcast(operands, result)
        strides = tuple(pair for dim in dims for pair in dim)
        return Layout(strides, self._merge_selected("copy", operands))

    def join_results(self, results: list[Tensor]) -> Axis | None:
        """An axis for results that are returned side by side, unless they are those of a list."""
        operands = [_operand(tensor, self.layout_of(tensor)) for tensor in results]
        if any(axis.dim is None for axis in _selected_in_order(operands)):
            return None
        self.uses[joined := self._new_join(len(results))].add(Use.RETURNED)
        for axis in _selected_in_order(operands):
            self._unite(joined, axis)
        return joined

    def returned(self, tensors: list[Tensor]) -> None:
        indices: dict[Axis, set[Hashable]] = defaultdict(set)
        for tensor in tensors:
            if not (layout := self.layout_of(tensor)):
                continue
            operand = _operand(tensor, layout)
            self._mark([pair for dim in operand.dims for pair in dim], Use.RETURNED)
            for dim, size in zip(operand.dims, tensor.shape, strict=True):
                self._mark([pair for pair in dim if pair[0].size == size], Use.UNFOLDED)
            self._mark(_folded(operand) if operand.dims else (), Use.FOLDED)
            self._mark(layout.strides if layout.weight else (), Use.LOST)
            for axis, index in operand.selected.items():
                indices[axis].add(index)
        self._mark([pair for pair in indices.items() if len(pair[1]) > 1], Use.RETURNED)

    # Where each dimension goes

    def _dims_of_result(
        self,
        operator: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        operands: list[_Operand],
        out: Tensor,
    ) -> list[_Dim]:
        name, source = base_name(operator), operands[0]

        def argument(wanted: str) -> Any:
            return named_arguments(operator.overload, args, kwargs).get(wanted)

        if name in _PRODUCTS:
            factors = operands[: len(tensors_in(args))]  # without an ``out=``
            return self._product(factors, out)
        if name == "convolution":
            return self._convolution(operands, out, argument("groups"), argument("transposed"))
        if "grouped_mm" in name:
            stacked = (o for o in operands if o.weight and o.tensor.dim() == 3)
            self._mark([pair for operand in stacked for pair in operand.dims[0]], Use.GROUPS)
            return []
        if name.startswith("_scaled_dot_product"):
            return self._attention(*operands[:3])
        if name in REDUCTIONS and len(operands) == 1:
            return self._reduction(name, source, argument("dim"), out)
        if name in _ACROSS_A_DIM and source.dims:  # as a router's scores, which are no member's
            at = -1 if argument("dim") is None else argument("dim")
            self._mark(source.dims[at] if "softmax" in name else (), Use.COUPLED)
            return [[] if d == at % out.dim() else dim for d, dim in enumerate(source.dims)]
        if name in ("flip", "roll") and source.dims:  # index i is no longer in place i
            moved = reduced_dims(argument("dims"), len(source.dims))
            for use in (Use.MOVED, Use.LOST):
                self._mark([pair for at in moved for pair in source.dims[at]], use)
            return [[] if at in moved else dim for at, dim in enumerate(source.dims)]
        if operator.is_pointwise or name in _BROADCASTING:
            return self._broadcast(operands, out, is_scaling=name == "mul")
        if name.endswith(("batch_norm", "group_norm")):
            channels = self._meet(source.dims[1], *(o.dims[0] for o in operands[1:]))
            return [source.dims[0], channels, *source.dims[2:]]
        return self._unknown(operands, out)

    def _broadcast(
        self, operands: list[_Operand], out: Tensor, is_scaling: bool = False
    ) -> list[_Dim]:
        """A weight that only shifts the data, as a table of queries does, fans nothing out."""
        dims: list[_Dim] = [[] for _ in out.shape]
        with_axes = [operand.dims for operand in operands if any(operand.dims)]
        for at in range(-len(dims), 0) if with_axes else ():
            dims[at] = self._meet(*(its[at] for its in with_axes if len(its) >= -at))
            if is_scaling and dims[at] and (data := [o.tensor for o in operands if o.is_data]):
                scales = [o.dims[at] for o in operands if o.weight and len(o.dims) >= -at]
                self._mark([pair for dim in scales for pair in dim], Use.SCALED)
                if all(_is_constant_along(tensor, at) for tensor in data):
                    self._mark(dims[at], Use.BROADCAST)
        return dims

    def _product(self, operands: list[_Operand], out: Tensor) -> list[_Dim]:
        *biases, left, right = operands
        if not any(any(operand.dims) for operand in operands):  # as in a list of plain layers
            self._contract(left, [], right, [])
            return []
        batch: list[_Dim] = []
        if out.dim() == 3:
            batch = [self._batch(left, left.dims[0], right, right.dims[0])]
        inner = right.dims[-2 if len(right.dims) > 1 else -1]
        self._contract(left, left.dims[-1], right, inner)
        rows, columns = left.dims[-2:-1], right.dims[-1:] if len(right.dims) > 1 else []
        self._pass_through(left, rows, right)
        if right.weight and not (left.is_data or left.weight) and len(set(left.tensor.shape)) == 1:
            rows = [_picked(right.weight, len(left.tensor)) for _ in rows]  # as by one-hot rows
        self._pass_through(right, columns, left)
        product = _Operand(out, [*batch, *rows, *columns], {}, None, False)
        return self._broadcast([product, *(bias._replace(is_data=False) for bias in biases)], out)

    def _convolution(
        self, operands: list[_Operand], out: Tensor, groups: int, transposed: bool
    ) -> list[_Dim]:
        source, kernel, *biases = operands
        taken, made = source.tensor.shape[1] // groups, out.shape[1] // groups
        # The kernel's first dimension has the groups, and within each one side's channels.
        of_source, source_inner = _split(source.dims[1], taken)
        of_kernel, first = _split(kernel.dims[0], taken if transposed else made)
        kernel_inner, channels = (first, kernel.dims[1]) if transposed else (kernel.dims[1], first)
        grouped = self._batch(source, of_source, kernel, of_kernel)
        self._contract(source, source_inner, kernel, kernel_inner)
        self._mark([pair for dim in source.dims[2:] for pair in dim], Use.MERGED)
        self._pass_through(source, source.dims[:1], kernel)
        if kernel.weight and len(kernel.weight.shape or ()) > kernel.tensor.dim():
            self._mark(channels, Use.KEPT)
        channels = [*channels, *((axis, step * made) for axis, step in grouped)]
        return [source.dims[0], self._meet(channels, *(bias.dims[0] for bias in biases))]

    def _batch(self, left: _Operand, in_left: _Dim, right: _Operand, in_right: _Dim) -> _Dim:
        for factor, dim, other, in_other in (
            (left, in_left, right, in_right),
            (right, in_right, left, in_left),
        ):
            if factor.weight:
                self._mark(dim, Use.BATCH)
                if factor.tensor.is_complex():  # frequencies, which an inverse transform will mix
                    self._mark(dim, Use.MERGED)
                if other.is_data:
                    self._mark(in_other, Use.INTO_OWN_WEIGHTS)
            elif factor.is_data and other.is_data:
                self._mark(dim, Use.ATTENDED)
            elif other.weight:
                self._mark(dim, Use.ROWS)
        return self._meet(in_left, in_right)

    def _contract(self, left: _Operand, in_left: _Dim, right: _Operand, in_right: _Dim) -> None:
        self._mark(self._meet(in_left, in_right), Use.MERGED)
        for factor, dim, other in ((left, in_left, right), (right, in_right, left)):
            if factor.weight:
                self._mark(dim, Use.SUMMED)
                self._multiply_slice(factor, other)
            elif factor.is_data and other.is_data:
                self._mark(dim, Use.SUMMED_WITH_DATA)
                self._mark(factor.selected.items(), Use.ATTENDED)

    def _multiply_slice(self, weight: _Operand, other: _Operand) -> None:
        for axis, index in weight.selected.items():
            self.uses[axis].add(Use.SLICED if type(index) is int else Use.GATHERED)
            self._sliced[axis].add(index)
            if any((a.size, i) == (axis.size, index) for a, i in other.selected.items()):
                self.uses[axis].add(Use.INTO_OWN_WEIGHTS)

    def _pass_through(self, factor: _Operand, dims: list[_Dim], other: _Operand) -> None:
        if factor.weight or other.weight:
            self._mark([p for dim in dims for p in dim], Use.KEPT if factor.weight else Use.ROWS)

    def _attention(self, query: _Operand, key: _Operand, value: _Operand) -> list[_Dim]:
        leading = zip(query.dims[:-2], key.dims[:-2], value.dims[:-2], strict=False)
        batch = [self._meet(*dims) for dims in leading]
        self._mark(
            [*(pair for dim in batch for pair in dim), *query.selected.items()], Use.ATTENDED
        )
        self._mark([*key.dims[-2], *key.dims[-1], *value.dims[-2], *query.dims[-1]], Use.MERGED)
        return [*batch, query.dims[-2], value.dims[-1]]

    def _reduction(self, name: str, source: _Operand, chosen: Any, out: Tensor) -> list[_Dim]:
        reduced = reduced_dims(chosen, rank := len(source.dims))
        if name == "sum" and len(reduced) < rank:
            self._mark([pair for at in reduced for pair in source.dims[at]], Use.ADDED)
        if out.dim() == rank:
            return [[] if at in reduced else dim for at, dim in enumerate(source.dims)]
        return [dim for at, dim in enumerate(source.dims) if at not in reduced]

    def _join(
        self, name: str, args: Sequence[Any], operands: list[_Operand], out: Tensor
    ) -> list[_Dim]:
        """Parts that have an axis's indices in order give the result that axis back. Parts of
        one size also give it a new one, unless they are a list's."""
        at = (args[1] if len(args) > 1 else 0) % out.dim()
        parts = [list(operand.dims) for operand in operands if operand.tensor.numel()]
        if name == "cat" and len(parts) == 1:
            return parts[0]
        chunks = (
            [a for a, _ in parts[0][at] if a in self._chunks] if name == "cat" and parts else []
        )
        for dims in parts:
            dims[at : at + (name == "cat")] = [[]]
        dims = [self._meet(*column) for column in zip(*parts, strict=False)] or [[]] * out.dim()
        if name == "cat" and at == out.dim() - 1 and len(parts) > 1:
            self._mark([pair for o in operands for pair in _folded(o)], Use.MERGED)
        for axis in _selected_in_order(operands):
            dims[at] = self._meet(dims[at], [(axis, out.shape[at] // axis.size)])
            operands[:] = [o._replace(selected=_without(o.selected, axis)) for o in operands]
        for chunk in chunks:
            if (whole := self._chunks[chunk][0]).size == out.shape[at]:
                dims[at] = [(whole, 1)]
                last = {a: i for a, i in operands[-1].selected.items() if a.size != whole.size}
                operands[-1] = operands[-1]._replace(selected=last)  # a last chunk of one index
        is_new = all(axis.dim is not None and axis.size == len(operands) for axis, _ in dims[at])
        if is_new and len(operands) > 1 and len({o.tensor.shape for o in operands}) == 1:
            self.joined = self._new_join(len(operands))
            dims[at] = self._meet(dims[at], [(self.joined, out.shape[at] // len(operands))])
        return dims

    def _gather(
        self,
        name: str,
        args: Sequence[Any],
        operands: list[_Operand],
        out: Tensor,
        selected: dict[Axis, Hashable],
    ) -> list[_Dim]:
        source, *indices = operands
        if len(indices) != 1 or indices[0].tensor.dtype in (torch.bool, torch.uint8):
            return self._unknown(operands, out)
        index, at = indices[0], 0
        if name == "index":
            at = len(args[1]) - 1
        elif name == "index_select":
            at = args[1] % max(len(source.dims), 1)
        picked = list(index.dims)
        if source.dims and (place := _where_in_order(index.tensor, source.tensor.shape[at])):
            picked[place] = self._meet(picked[place], source.dims[at])
        elif source.dims and source.weight:
            by: Hashable = self._storages.of(index.tensor)
            if not index.is_data and _has_values(index.tensor):  # a list is a new tensor each time
                values = index.tensor.flatten().tolist()
                if len(set(values)) == 1:
                    by = values[0] % source.tensor.shape[at]
                else:
                    by = str(values)  # text is hashed only once
                    if len(source.dims) <= 2:  # a table
                        picked = [_picked(source.weight, size) for size in index.tensor.shape]
            selected.update({axis: by for axis, _ in source.dims[at]})
        elif source.dims and not index.is_data:
            self._mark(
                [p for p in source.dims[at] if index.tensor.shape == (p[0].size,)], Use.MOVED
            )
        return [*source.dims[:at], *picked, *source.dims[at + 1 :]]

    def _unknown(self, operands: list[_Operand], out: Tensor) -> list[_Dim]:
        """Most operators keep the dimensions of their first argument that keep their size."""
        source, dims = operands[0], list[_Dim]()
        for operand in operands if source.is_data else ():
            if operand.weight and operand.tensor.dim() > 1:  # as in the fused kernel of an LSTM
                self._multiply_slice(operand, source)
        for size, before, dim in zip(out.shape, source.tensor.shape, source.dims, strict=False):
            if size != before and out.dim() != len(source.dims):
                break
            dims.append(dim if size == before else [])
        if out.dim():
            given = [pair for operand in operands for dim in operand.dims for pair in dim]
            self._mark({*given} - {pair for dim in dims for pair in dim}, Use.LOST)
        return dims

    # Which axes are one

    def _meet(self, *dims: _Dim) -> _Dim:
        """Axes that take the same steps through a dimension are one. Returns one of each."""
        kept: _Dim = []
        for dim in dims:
            new = []
            for axis, step in dim:
                is_covered = False
                for other, other_step in list(kept):
                    ours = _factor(axis, step, other_step, other.size)
                    theirs = _factor(other, other_step, step, axis.size)
                    if ours and theirs:
                        self._unite(ours[0], theirs[0])
                        if other.size <= axis.size:
                            is_covered = True
                        else:
                            kept.remove((other, other_step))
                if not is_covered:
                    new.append((axis, step))
            kept += new
        return kept

    def _merge_selected(self, name: str, operands: list[_Operand]) -> dict[Axis, Hashable]:
        merged: dict[Axis, Hashable] = {}
        clashing = set()
        for operand in operands:
            earlier = list(merged.items())
            for axis, index in operand.selected.items():
                self._indices[axis].add(index)
                self.uses[axis].add(Use.PARTED)
                if axis not in merged:
                    for other, other_index in earlier:
                        if (other.size, other_index) == (axis.size, index):
                            self._together[other, axis].add(index)
                        elif other.size == axis.size and other not in operand.selected:
                            self._apart.add((other, axis))
                if merged.setdefault(axis, index) != index:
                    clashing.add(axis)
        for axis in clashing:
            del merged[axis]
            has_weight, has_data = any(o.weight for o in operands), any(o.is_data for o in operands)
            if has_weight and (has_data or name in _PRODUCTS):
                self.uses[axis].add(Use.CHAINED)
                if axis.dim is None:
                    self.chains.add(axis)
            elif name not in _POOLING:
                self.uses[axis].add(Use.ADDED if name in _ADDING else Use.MERGED)
        return merged

    def _mark(self, axes: Iterable[tuple[Axis, Any]], use: Use) -> None:
        for axis, _ in axes:
            self.uses[axis].add(use)

    def _root(self, axis: Axis) -> Axis:
        while (parent := self._parents.setdefault(axis, axis)) != axis:
            self._parents[axis] = self._parents[parent]
            axis = parent
        return axis

    def _unite(self, first: Axis, second: Axis) -> None:
        self._parents[self._root(second)] = self._root(first)

    def may_show_members(self, owners: set[str]) -> bool:
        """False once layers have mixed every axis of these weights, and no product sliced one."""
        uses: dict[Axis, set[Use]] = defaultdict(set)
        for axis, own in self.uses.items():
            uses[self._root(axis)] |= own
        roots = {self._root(a) for a in [*self._parents, *self.uses] if a.owner in owners}
        return any(Use.MERGED not in uses[root] or uses[root] & APART for root in roots)

    def _unite_chunks(self) -> set[Axis]:
        """Chunks that a product batched over stand for their whole axes. Returns those chunks."""
        classes: dict[Axis, list[Axis]] = defaultdict(list)
        for axis in dict.fromkeys([*self._parents, *self.uses]) if self._chunks else ():
            classes[self._root(axis)].append(axis)
        united = set()
        for axes in classes.values():
            if not all(axis in self._chunks for axis in axes):
                continue
            wholes, covered = zip(*map(self._chunks.__getitem__, axes), strict=True)
            uses = set().union(*(self.uses[axis] for axis in axes))
            size, *others = {whole.size for whole in wholes}
            # A last chunk of one index is a slice.
            if not others and uses & {Use.BATCH, Use.KEPT} and max(map(len, covered)) >= size - 1:
                for axis, whole in zip(axes, wholes, strict=True):
                    self.uses[whole] |= self.uses[axis]
                    self._unite(wholes[0], whole)
                united.update(axes)
        return united

    def finish(self) -> list[Followed]:
        for (first, second), indices in self._together.items():
            is_same = indices == self._indices[first] == self._indices[second]
            if is_same and (first, second) not in self._apart:
                self._unite(first, second)
        chunks = self._unite_chunks()
        # Where a dimension has been split, so have all that are one with it.
        factors: dict[Axis, set[Axis]] = defaultdict(set)
        known = dict.fromkeys(a for a in [*self._parents, *self.uses] if a not in chunks)
        for axis in known:
            if axis.size < axis.length:
                factors[self._root(axis._replace(size=axis.length, run=1))].add(axis)
        for axis in [axis for axis in known if axis.size == axis.length]:
            for factor in factors.get(self._root(axis), ()):
                self._unite(factor, axis._replace(size=factor.size, run=factor.run))
        classes: dict[Axis, dict[Axis, set[Use]]] = defaultdict(dict)
        for axis in dict.fromkeys(a for a in [*known, *self._parents] if a not in chunks):
            of_whole = self.uses.get(Axis.whole(*axis[:3]), set()) & {Use.SUMMED, Use.MERGED}
            classes[self._root(axis)][axis] = self.uses.get(axis, set()) | of_whole
        all_sliced = {
            a for a, seen in self._sliced.items() if all(i in seen for i in range(a.size))
        }
        return [
            Followed(uses, not all_sliced.isdisjoint(uses), max(map(self._pieces, uses)))
            for uses in classes.values()
        ]

    def _pieces(self, axis: Axis) -> int:
        if starts := self._uneven.get(axis):  # some runs may have passed for equal blocks
            chunks = (own for own, (whole, _) in self._chunks.items() if whole == axis)
            blocks = (axis._replace(size=axis.size // own.size, run=own.size) for own in chunks)
            return len(starts) + sum(len(self._indices.get(one, ())) for one in (axis, *blocks))
        return len(self._indices.get(axis, ())) if axis.run == 1 else 0


def _factor(axis: Axis, step: int, low: int, count: int) -> tuple[Axis, int] | None:
    """What ``count`` steps of ``low`` cover of an axis that takes steps of ``step``.

    Returns that factor of the axis, and its step in units of ``low``.
    """
    start, end = max(step, low), min(step * axis.size, low * count)
    if end <= start or end % start or start % step or start % low:
        return None
    if start == step and end == step * axis.size:
        return axis, start // low
    return axis._replace(size=end // start, run=axis.run * (start // step)), start // low


def _operand(tensor: Tensor, layout: Layout | None) -> _Operand:
    dims: list[_Dim] = [[] for _ in tensor.shape]
    if layout is None:
        return _Operand(tensor, dims, {}, None, False)
    selected = layout.selected
    steps = list(zip(dims, tensor.stride(), tensor.shape, strict=True)) if layout.strides else []
    for axis, stride in layout.strides:
        is_spanned = False
        for dim, step, size in steps:
            if step and size > 1 and step < stride * axis.size and stride < step * size:
                is_spanned = True
                if factor := _factor(axis, stride, step, size):
                    dim.append(factor)
        if not is_spanned:
            index = (int(tensor.storage_offset()) - layout.start) // stride % axis.size
            selected = {**selected, axis: index}
    return _Operand(tensor, dims, selected, layout.weight, layout.weight is None)


def _selected_in_order(parts: list[_Operand]) -> list[Axis]:
    """The axes of which part ``i`` has index ``i``."""
    return [
        axis
        for axis in parts[0].selected
        if [part.selected.get(axis) for part in parts] == list(range(axis.size))
    ]


def _picked(weight: Slot, size: int) -> _Dim:
    """A dimension whose entries are picked from a weight, in an order that is not followed."""
    return [(Axis(weight.path, 0, size, size, run=0), 1)] if size > 1 else []


def _is_chunk(operand: _Operand, axis: Axis, dim: _Dim) -> bool:
    """Whether an axis lies in no dimension but this. A reshape would have left its rest in one."""
    others = (other for each in operand.dims if each is not dim for other, _ in each)
    return all(other[:2] != axis[:2] for other in others)


def _folded(operand: _Operand) -> _Dim:
    """The axes that share the last dimension with others."""
    return [pair for pair in operand.dims[-1] if pair[0].size < operand.tensor.shape[-1]]


def _split(dim: _Dim, inner: int) -> tuple[_Dim, _Dim]:
    """A dimension's axes as those of its blocks of ``inner`` entries, and those within a block."""
    outer = (_factor(axis, step, inner, step * axis.size) for axis, step in dim)
    within = (_factor(axis, step, 1, inner) for axis, step in dim)
    return list(filter(None, outer)), list(filter(None, within))


def _is_constant_along(tensor: Tensor, dim: int) -> bool:
    return tensor.dim() < -dim or tensor.shape[dim] == 1 or not tensor.stride(dim)


def _after_writing(part: Tensor, written: Layout, before: Layout) -> Layout:
    """A storage's layout after ``y[i] = ...``. Index ``i`` in place ``i`` gives it that axis."""
    placed = {
        axis: stride
        for axis, index in written.selected.items()
        if axis not in before.selected and (stride := _stride_of_part(part, index, axis.size))
    }
    strides = dict(written.strides) | placed | dict(before.strides)
    selected = {
        axis: index
        for axis, index in written.selected.items()
        if axis not in strides and before.selected.get(axis, index) == index
    }
    return Layout(tuple(strides.items()), selected, written.weight)


def _stride_of_part(part: Tensor, index: Hashable, count: int) -> int | None:
    """How far apart ``count`` such parts lie, if they fill a storage and this is part ``index``."""
    if type(index) is not int or part.nbytes * count != part.untyped_storage().nbytes():
        return None
    gap = 1
    for stride, size in sorted(zip(part.stride(), part.shape, strict=True)):
        if stride == gap:
            gap *= size
    return gap if part.storage_offset() == index * gap else None


def _has_values(index: Tensor) -> bool:
    return type(index) is Tensor and not index.is_meta


def _where_in_order(index: Tensor, size: int) -> int | None:
    """The dimension, from the end, along which some indices count from 0 up to ``size``."""
    if not _has_values(index):
        return None
    for at in range(-index.dim(), 0):
        if index.shape[at] == size:
            in_order = torch.arange(size, device=index.device)
            if bool((index.movedim(at, -1) == in_order).all()):
                return at
    return None


def _without(selected: Mapping[Axis, Hashable], axis: Axis) -> dict[Axis, Hashable]:
    return {other: index for other, index in selected.items() if other != axis}
