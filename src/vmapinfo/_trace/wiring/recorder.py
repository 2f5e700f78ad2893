"""Watches one call of a forward, and writes down its steps."""

from __future__ import annotations

import re
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vmapinfo._compat.containers import ATOMS, contents, tensors_in
from vmapinfo._compat.functions import pop_function_mode, push_function_mode
from vmapinfo._compat.modules import class_method, registered_modules
from vmapinfo._compat.tensors import physical, view_base
from vmapinfo._summary.wiring import NO_GRAD, RETURN, Step, Wiring
from vmapinfo._trace.position import Call, Position
from vmapinfo._trace.values import Named, survey
from vmapinfo._trace.wiring.callers import (
    CONSTRUCTOR,
    LIBRARY,
    OURS,
    PLUMBING,
    USER,
    Site,
    asks_for_grad_mode,
    caller_at,
    enters_no_grad,
)
from vmapinfo._trace.wiring.spelling import (
    Arguments,
    Function,
    Speller,
    arguments,
    bound,
    forward_signature,
    function_arguments,
    function_for,
)

_TENSOR: Any = Tensor
# What a forward has learned by asking a tensor, unless that is as on the CPU without gradients.
_QUESTIONS: dict[Any, Callable[[Any], object]] = {
    _TENSOR.is_cuda.__get__: lambda answer: answer and "device",
    _TENSOR.is_cpu.__get__: lambda answer: not answer and "device",
    _TENSOR.device.__get__: lambda answer: answer.type != "cpu" and "device",
    _TENSOR.requires_grad.__get__: lambda answer: answer and "gradients",
}
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
_UNKNOWN = "tensor"
_SPELLED_TURNS = 16  # of a loop. Later ones are only counted, which is much faster.
_shared_step = lru_cache(maxsize=1024)(Step)


class _Entry:
    """A step, while more turns may come."""

    __slots__ = ("is_layer", "label", "layers", "name", "spelled", "turns")

    def __init__(self, name: str, label: str, is_layer: bool) -> None:
        self.name, self.is_layer, self.turns = name, is_layer, 1
        self.label = label  # by which later steps name its result
        self.spelled: list[Arguments] = []
        self.layers: dict[str, None] | None = None  # of a list, in the order of their calls

    def step(self) -> Step:
        if self.turns == 1:
            return _shared_step(self.name, *self.spelled[0], self.is_layer)
        (inputs, constants), *later = dict.fromkeys(self.spelled)
        indices = [".".join(_INDEX.findall(name)) for name in self.layers or ()]
        if indices != list(map(str, range(len(indices)))):
            constants = (*constants, f"layers=[{', '.join(indices)}]")
        others = tuple([", ".join((*tensors, *rest)) for tensors, rest in later])
        return Step(self.name, inputs, constants, self.is_layer, self.turns, others)


class WiringRecorder(TorchFunctionMode):
    """It is off inside the layers that the forward calls, so that they run as they always do."""

    def __init__(self, call: Call, position: Position) -> None:
        self._module, self._record = call.module, call.record
        self._prefix = call.node.path and f"{call.node.path}."
        self._position = position
        self._thread: int | None = None  # while the forward's own code runs
        self._has_left_the_stack = False
        self._entries: dict[tuple[Any, ...], _Entry] = {}
        self._names: dict[str, int] = {}
        # By id, which a later tensor may get. The reference tells, and keeps nothing alive.
        self._sources: dict[int, tuple[weakref.ref[Tensor], str]] = {}
        self._weights: dict[int, str] | None = None
        self._reads: set[Any] = set()
        self._has_grad = torch.is_grad_enabled()
        self.bug: Exception | None = None

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        takes, training = self._take(forward, args, kwargs), self._module.training
        self._thread = threading.get_ident()
        push_function_mode(self)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._thread = None
            pop_function_mode(self)
        steps = (*[entry.step() for entry in self._entries.values()], self._return(result))
        if self._record.reads_values:
            self._reads.add("values")
        self._record.wiring = Wiring(steps, takes, training, tuple(sorted(self._reads)))
        return result

    def _take(self, forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[str, ...]:
        """Names the inputs by their places, since a parameter's name is free to change."""
        if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
            self._set(args[0], "input")
            return (_rank(args[0]),)
        signatures = forward_signature(forward)
        words, given = [], list(bound(signatures, args, kwargs))
        for place, (name, default, *_), value in reversed(given):  # the first name stays
            label = "input" if place == 0 else f"input[{name if place < 0 else place}]"
            named = survey(value)[1]
            for at, (key, tensor) in enumerate(named):
                self._set(tensor, label if tensor is value else f"{label}[{key or at}]")
            is_batch = contents(value) is not None and not isinstance(value, (tuple, list))
            word = "mapping" if is_batch else Speller(_rank).text(value)
            if value is not default:
                words.append(word if named or not name else f"{name}={word}")
        return tuple(words[::-1])

    def _return(self, result: Any) -> Step:
        if isinstance(result, Tensor):
            return _shared_step(RETURN, (self._source(result),))
        speller = Speller(self._source)
        text = speller.text(result)
        if speller.has_tensors:
            return Step(RETURN, (text,))
        # An object such as a distribution. Any other value may have been read from a tensor.
        sources = sorted({self._source(tensor) for _, tensor in survey(result)[1]})
        return Step(RETURN, tuple(sources), (type(result).__name__,))

    def pause(self) -> bool:
        """Whether the forward itself calls the layer that is about to run."""
        if self._thread != threading.get_ident():
            return False
        self._thread, self._has_left_the_stack = None, pop_function_mode(self)
        return True

    def resume(self) -> None:
        self._thread = threading.get_ident()
        if self._has_left_the_stack:
            push_function_mode(self)

    def layer(
        self, call: Call, args: Sequence[Any], kwargs: dict[str, Any], results: Named
    ) -> None:
        """A layer has returned. A TensorDict that it was given holds its results by now."""
        path = call.node.path
        if path.startswith(self._prefix):
            name = path[len(self._prefix) :] or "self"
        else:
            name = "self" if f"{path}." == self._prefix else call.node.name
        # Above are the two observers, and then torch's call or the tap of a direct one.
        site, pattern = caller_at(sys._getframe(4), _RUN)[1], _pattern(name)
        entry = self._entry(site, pattern, name, True)
        if entry.name != name:
            entry.layers = entry.layers or {entry.name: None}
            entry.layers[name], entry.name = None, pattern
        if entry.turns <= _SPELLED_TURNS:
            if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):  # nearly every call
                entry.spelled.append(((self._source(args[0]),), ()))
            else:
                signatures = forward_signature(class_method(call.module, "forward"))
                entry.spelled.append(arguments(signatures, args, kwargs, self._source))
        for at, (key, tensor) in enumerate(results):
            is_one = not key and len(results) == 1
            self._set(tensor, entry.label if is_one else f"{entry.label}[{key or at}]")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        thread, kwargs = self._thread, kwargs or {}
        if thread is None:
            return func(*args, **kwargs)
        function = function_for(func)
        self._thread, self._position.function = None, function.name
        try:
            result = func(*args, **kwargs)
        finally:
            self._thread, self._position.function = thread, ""
        try:
            if type(result) not in ATOMS or function.is_in_place:
                self._function(function, args, kwargs, result)
            elif func in _QUESTIONS and (learned := _QUESTIONS[func](result)):
                if caller_at(sys._getframe(1), _RUN)[0] is USER:
                    self._reads.add(learned)
            elif function.name == "set_grad_enabled" and enters_no_grad(sys._getframe(1)):
                entry = self._entry(caller_at(sys._getframe(1), _RUN)[1], NO_GRAD, NO_GRAD)
                entry.spelled = [((), ())]
        except Exception as bug:
            self.bug = self.bug or bug
        return result

    def _function(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> None:
        results = [result] if isinstance(result, Tensor) else [t for _, t in survey(result)[1]]
        if function.is_in_place:  # writing to a view changes the whole tensor
            results = tensors_in(args[:1])
            results += [base for view in results if (base := view_base(view)) is not None]
        kind, site, called = caller_at(sys._getframe(2), _RUN)
        if not results or kind is OURS:
            return
        rounds = function.is_cast and _is_rounded(args[0], results[0])
        if kind is CONSTRUCTOR or kind is LIBRARY:
            entry = self._entry(site, called, called)
            sources = [*(entry.spelled[0][0] if entry.spelled else ())]
            sources += map(self._source, tensors_in(args))
            sources = [s for s in dict.fromkeys(sources) if s not in (entry.label, _UNKNOWN)]
            # The order in which a method uses its tensors is not the user's.
            entry.spelled = [(tuple(sorted(sources) if kind is LIBRARY else sources), ())]
            entry.turns = 1
        if kind is PLUMBING or kind is CONSTRUCTOR or (function.is_cast and not rounds):
            given = tensors_in((*args, *kwargs.values()))
            sources = list(map(self._source, given[: len(results)]))
            for at, tensor in enumerate(results if sources else ()):
                self._set(tensor, sources[at if len(sources) == len(results) else 0])
            return
        if kind is LIBRARY:
            for tensor in results:
                self._set(tensor, entry.label)
            return
        if rounds:
            entry = self._entry(site, "to", "to")
            entry.spelled = [((self._source(args[0]),), (Speller(_rank).text(result.dtype),))]
        elif (entry := self._entry(site, function.name, function.name)).turns <= _SPELLED_TURNS:
            entry.spelled.append(function_arguments(function, args, kwargs, self._source))
        is_one = function.is_in_place or isinstance(result, Tensor)
        for at, tensor in enumerate(results):
            self._set(tensor, entry.label if is_one else f"{entry.label}[{at}]")

    def _entry(self, site: Site, key: str, name: str, is_layer: bool = False) -> _Entry:
        if entry := self._entries.get((site, key)):
            entry.turns += 1
            return entry
        if self._has_grad and asks_for_grad_mode(sys._getframe(1), _RUN):
            self._reads.add("gradients")
        count = self._names[name] = self._names.get(name, 0) + 1
        label = name if count == 1 else f"{name}#{count}"
        entry = self._entries[site, key] = _Entry(name, label, is_layer)
        return entry

    def _set(self, tensor: Tensor, source: str) -> None:
        whole = physical(tensor)
        self._sources[id(whole)] = weakref.ref(whole), source
        # vmap hands out a view of the result, which knows only its base.
        if whole is not tensor and (base := view_base(whole)) is not None and not self._known(base):
            self._sources[id(base)] = weakref.ref(base), source

    def _known(self, tensor: Tensor) -> str | None:
        found = self._sources.get(id(tensor))
        return found[1] if found and found[0]() is tensor else None

    def _source(self, tensor: Tensor) -> str:
        if (found := self._sources.get(id(tensor))) and found[0]() is tensor:
            return found[1]
        if source := self._known(whole := physical(tensor)) or self._weight(tensor):
            return source
        base = view_base(whole)
        return (base is not None and self._known(base)) or _UNKNOWN

    def _weight(self, tensor: Tensor) -> str | None:
        for name, value in _tensors_of(self._module):
            if value is tensor:
                return f"self.{name}"
        if self._weights is None:
            layers = reversed(list(registered_modules(self._module)))
            self._weights = {
                id(value): f"self.{prefix}{name}"
                for prefix, layer in layers
                for name, value in (*layer._parameters.items(), *layer._buffers.items())
            }
        return self._weights.get(id(tensor))


_RUN = WiringRecorder.run.__code__


@lru_cache(maxsize=4096)
def _pattern(name: str) -> str:
    """The layers of a list share it."""
    return _INDEX.sub("*", name)


def _tensors_of(module: nn.Module) -> tuple[tuple[str, Any], ...]:
    return (*module._parameters.items(), *module._buffers.items(), *dict.items(module.__dict__))


def _rank(tensor: Tensor) -> str:
    return f"{tensor.dim()}-d"


def _is_rounded(given: Any, result: Tensor) -> bool:
    """Any other cast keeps the values, as far as a dtype can."""
    was_float = isinstance(given, Tensor) and given.is_floating_point()
    return was_float and not (result.is_floating_point() or result.is_complex())
