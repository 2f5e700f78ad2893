"""Reasons to doubt a run's figures: arbitrary values that steer it, and work that it cannot see."""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from traceback import walk_stack
from typing import Any, Literal

import torch
from torch import Tensor, nn

from vmapinfo._compat.dispatch import below_all_modes, current_reader
from vmapinfo._compat.operators import Operator
from vmapinfo._integrations.hooks import CLIPPING_CODE
from vmapinfo._resolve.tree import Node, Slot
from vmapinfo._summary.layer import Note
from vmapinfo._trace.placeholder import Placeholder
from vmapinfo._trace.position import Position
from vmapinfo._trace.records import Records, Stage
from vmapinfo._trace.skip.operators import ignores_values, selects_by_mask
from vmapinfo._trace.skip.verifier import only_checks
from vmapinfo._trace.storages import Storage, Storages

_READING_TAGS = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_UNWRITTEN = 0x3C  # as every byte of a float of any width, a small finite number
_FUSED = re.compile(r"prim::(\w*(mkldnn|MKLDNN|Fusion|TensorExpr|StaticSubgraph)\w*)")


class Cause(Enum):
    """Why some values are arbitrary."""

    MADE_UP = "made-up inputs"
    RANDOM = "random numbers"
    PYTHON_RANDOM = "Python's or NumPy's random numbers"


@functools.cache
def _effect_of(operator: Operator) -> Literal["draws", "ignores", "reads out", "passes on"]:
    """What an operator does with values. It reads them out as a Python number, or as a shape."""
    name, tags = operator.name, set(getattr(operator.overload, "tags", ()))
    if torch.Tag.nondeterministic_seeded in tags and not re.search("attention|rnn|lstm", name):
        return "draws"
    if ignores_values(operator) or name == "_is_all_true":
        return "ignores"
    return "reads out" if tags & _READING_TAGS or name == "_pack_padded_sequence" else "passes on"


def _only_clips() -> bool:
    """Whether the code that is reading a value was called to keep a tensor within bounds."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return any(f"{f.f_globals.get('__name__')}.{f.f_code.co_name}" in CLIPPING_CODE for f in frames)


class Steering:
    """Follows made-up and random values, and notes where Python code reads them."""

    def __init__(self, position: Position, storages: Storages) -> None:
        self._position = position
        self._causes: dict[Storage, Cause] = storages.table()  # why values could as well be others
        self._reads: dict[str, tuple[str, Cause]] = {}  # the first reader in each layer
        self.fixed: dict[Storage, None] = storages.table()  # made without inputs, weights or luck
        self._uniform: dict[Storage, None] = storages.table()  # as torch.rand left them
        self._is_checking = False

    def mark(self, storages: Sequence[Storage], cause: Cause) -> None:
        for storage in storages:
            self._causes[storage] = cause

    def follow(
        self,
        operator: Operator,
        args: Sequence[Any],
        given: list[Storage],
        created: list[Storage],
        written: list[Storage],
    ) -> None:
        effect, fixed = _effect_of(operator), self.fixed
        takes_fixed = not given or (given[0] in fixed and all(map(fixed.__contains__, given)))
        if operator.name == "rand":
            self._uniform.update(dict.fromkeys(created))
        elif self._uniform:
            takes_fixed = takes_fixed or (not written and self._is_foregone(operator, args, given))
            for storage in written:
                self._uniform.pop(storage, None)
        if effect == "ignores" or (takes_fixed and effect != "draws"):
            fixed.update(dict.fromkeys(created))
            return
        for storage in written if fixed else ():
            fixed.pop(storage, None)
        if effect == "reads out":
            if operator.name != "index":
                self.read(given)
            elif selects_by_mask("index", args):
                self.read(given[1:])
        if cause := Cause.RANDOM if effect == "draws" else self._cause_in(given):
            self.mark(created + written, cause)

    def _is_foregone(self, operator: Operator, args: Sequence[Any], given: list[Storage]) -> bool:
        """Whether every draw compares the same, as in LayerDrop's ``torch.rand([]) < 0.0``."""
        if operator.name not in ("lt", "ge") or not all(map(self._uniform.__contains__, given)):
            return False
        return isinstance(args[1], (int, float)) and (args[1] <= 0 or args[1] >= 1)

    def read(self, storages: list[Storage]) -> None:
        if self._is_checking or all(map(self.fixed.__contains__, storages)):
            return
        if not only_checks(reader := current_reader()):
            if running := self._position.running():
                running[-1].record.reads_values = True
            if (cause := self._cause_in(storages)) and not _only_clips():
                self._reads.setdefault(self._position.path(), (reader, cause))

    def _cause_in(self, storages: list[Storage]) -> Cause | None:
        for storage in storages:
            if storage in self._causes:
                return self._causes[storage]
        return None

    def python_has_drawn(self) -> None:
        self._reads.setdefault("", ("the forward", Cause.PYTHON_RANDOM))

    @contextmanager
    def only_checking(self) -> Iterator[None]:
        """For values that are read only to be checked or printed."""
        before, self._is_checking = self._is_checking, True
        try:
            yield
        finally:
            self._is_checking = before

    def notes(self) -> Iterator[Note]:
        for path, (reader, cause) in self._reads.items():
            cure = "Pass a real batch." if cause is Cause.MADE_UP else "Another run may differ."
            message = f"{reader} read values that come from {cause.value}, which may steer the run."
            yield Note("value-dependent", path, f"{message} {cure}")


class Blank(Enum):
    """What a factory has left in its result."""

    EMPTY = auto()
    ZEROS = auto()


BLANKS = {
    **dict.fromkeys("empty empty_like empty_strided new_empty".split(), Blank.EMPTY),
    "new_empty_strided": Blank.EMPTY,
    **dict.fromkeys("zeros zeros_like new_zeros".split(), Blank.ZEROS),
}


class UnseenWork:
    """Collects signs of work that no operator shows: in NumPy, an extension or a fused script.

    Such work leaves a weight unread, and brings back a result that no operator has written.
    """

    def __init__(self, position: Position) -> None:
        self._position = position
        self.blanks: dict[Storage, Blank] = {}  # that no operator has written to yet
        self._exported: dict[Storage, str] = {}  # each with the layer in which it left torch
        self._certain: dict[str, Stage] = {}  # layers that did some, and when they first did
        self._used_constants: set[str] = set()  # layers that used zeros or literals
        self._imported_widths: dict[str, set[int]] = {}  # of tensors from nowhere, by layer
        self._values_have_left = False  # a float tensor's, out of torch

    def is_certain_in(self, path: str) -> None:
        self._certain.setdefault(path, self._position.stage)

    def made(self, tensor: Tensor, storage: Storage, blank: Blank) -> None:
        if tensor.numel() > 1 and tensor.is_floating_point():
            if type(tensor) is Placeholder:  # nothing but an operator can write to it
                blank = Blank.ZEROS
            elif blank is Blank.EMPTY and not tensor.is_meta:
                _bytes_of(tensor.untyped_storage()).fill_(_UNWRITTEN)
            self.blanks[storage] = blank

    def follow(
        self, operator: Operator, kwargs: dict[str, Any], blank: Storage, is_written: bool
    ) -> None:
        """An operator is about to take a blank storage."""
        if ignores_values(operator):
            return
        if is_written or kwargs.get("beta") == 0:
            del self.blanks[blank]
        else:
            self._use(blank, self._position.path())

    def _use(self, storage: Storage, path: str) -> None:
        if self.blanks.pop(storage) is Blank.EMPTY and not _is_unwritten(storage()):
            self.is_certain_in(path)
        else:
            self._used_constants.add(path)

    def exported(self, storage: Storage) -> None:
        """The forward has taken the address of this memory."""
        self._exported.setdefault(storage, self._position.path())

    def read_out(self, tensor: Tensor) -> None:
        """The forward has taken these values out of torch."""
        if tensor.is_floating_point() and tensor.numel() > 1:
            self._values_have_left = True

    def arrived(self, tensor: Tensor, is_literal: bool) -> None:
        """A tensor that no operator made is used. ``torch.tensor`` and NumPy give literals."""
        if not tensor.is_floating_point() or not tensor.dim() or isinstance(tensor, nn.Parameter):
            return
        path, is_imported = self._position.path(), not tensor.untyped_storage().resizable()
        if self._values_have_left and (is_literal or is_imported):
            self.is_certain_in(path)
        elif is_literal:
            self._used_constants.add(path)
        else:
            self._imported_widths.setdefault(path, set()).add(tensor.shape[-1])

    def returned(self, results: list[Storage]) -> None:
        for storage in results:
            if storage in self.blanks and storage.allocation:
                self._use(storage, storage.allocation.path)
        if self._values_have_left and not results:
            self.is_certain_in("")

    def layers(
        self, nodes: list[Node], records: Records, unread: Mapping[Slot, Storage]
    ) -> dict[str, Stage]:
        """The layers that did unseen work, and when. No operator took the ``unread`` weights."""
        matrices = {slot: storage for slot, storage in unread.items() if _is_matrix(slot)}
        sides = {side for slot in matrices for side in slot.shape or ()}
        paths = [self._exported[s] for s in matrices.values() if s in self._exported]
        paths += [path for path, widths in self._imported_widths.items() if widths & sides]
        for node in nodes:
            if (record := records.get(node.path)) is None:
                continue
            if node.path in self._used_constants and not record.macs and not node.children:
                own = [slot for slot in node.slots if _is_matrix(slot)]
                if own and all(slot in matrices for slot in own):
                    paths.append(node.path)
            if isinstance(node.module, torch.jit.ScriptModule) and _is_fused(node.module):
                paths.append(node.path)
        return dict.fromkeys(paths, Stage.FORWARD) | self._certain


def _bytes_of(memory: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)


def _is_unwritten(memory: Any) -> bool:
    """Whether empty memory is still as it was made, as padding is. An extension's result is not."""
    if not isinstance(memory, torch.UntypedStorage) or memory.device.type == "meta":
        return False
    with below_all_modes():
        return bool(_bytes_of(memory).eq(_UNWRITTEN).all())


def _is_matrix(slot: Slot) -> bool:
    return slot.role != "buffer" and sum(size > 1 for size in slot.shape or ()) > 1


def _is_fused(script: Any) -> bool:
    """optimize_for_inference puts kernels into the graph that pass by the dispatcher."""
    return hasattr(script, "graph") and _FUSED.search(str(script.graph)) is not None
