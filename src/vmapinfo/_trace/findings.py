"""Reads a finished run: its result, with notes on all that the figures do not say."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from vmapinfo._base.words import bytes_text, listed
from vmapinfo._compat.tensors import is_dense, is_lazy
from vmapinfo._resolve import registered_parameters
from vmapinfo._resolve.tree import Node
from vmapinfo._summary.layer import TARGET, Note, Shape
from vmapinfo._summary.report import Flow, Memory
from vmapinfo._trace.copying import RunCopy
from vmapinfo._trace.errors import Failure
from vmapinfo._trace.memory import Meter, Steady, held_bytes
from vmapinfo._trace.mode import Tracer
from vmapinfo._trace.placeholder import Spec
from vmapinfo._trace.records import Stage
from vmapinfo._trace.result import Trace
from vmapinfo._trace.training import Step, StepCost
from vmapinfo._trace.usage import Usage

# What a layer's uncounted work is called where it is no operator.
_UNSEEN = "work outside of torch's operators"
_OUTSIDE_GRADIENTS = "the gradients of weights outside the model"
_NO_OPERATORS = (_UNSEEN, _OUTSIDE_GRADIENTS)
_NOTABLE_BYTES = 10**6


class Findings:
    """Turns what a run's parts have collected into its ``Trace``."""

    def __init__(
        self, copy: RunCopy, tracer: Tracer, step: Step | None, failure: Failure | None
    ) -> None:
        self._copy, self._tracer, self._failure = copy, tracer, failure
        self._resolved, self._recorder = copy.resolved, tracer.recorder
        self._is_training = step is not None
        self._cost = step.cost if step else StepCost()

    def trace(
        self,
        flow: Flow,
        specs: list[Spec],
        batch_size: Shape | None,
        input_bytes: Counter[torch.device],
    ) -> Trace:
        resolved, recorder, failure = self._resolved, self._recorder, self._failure
        idle: set[str] = set()
        grown = memory = usage = None
        if failure:
            message = (
                f"the {self._tracer.position.stage.title} failed here, so MACs are a lower bound."
            )
            notes = [Note("incomplete", failure.path, message), *self._layer_notes(idle)]
        else:
            # A forward may also build its layers on first use.
            if resolved.lazy or len(registered_parameters(self._copy.model)) > resolved.registered:
                grown = self._copy.model
            self._mark_uncounted_work()
            idle = self._idle_paths()
            notes = [*self._run_notes(), *self._layer_notes(idle)]
            if grown is None:
                notes += self._weights_outside()
            doubts = self._memory_doubts()
            notes += [
                Note("uncounted-memory", "", f"{why}, so the peak is a lower bound.")
                for why in doubts
            ]
            memories = self._memory(input_bytes, is_doubted=bool(doubts))
            memory = next(iter(memories.values()))
            notes += _other_devices_note(memories)
            usage = watcher.finish() if (watcher := self._tracer.watcher) else Usage()
            if grown is not None:  # it outlives the run, so skipped gradients would be computed
                for weight in self._copy.trainable():
                    weight.grad = None
        return Trace(
            resolved=resolved,
            records=recorder.records,
            calls=recorder.outermost,
            flow=flow,
            idle=idle,
            notes=notes,
            failure=failure,
            specs=specs,
            batch_size=batch_size,
            device=self._copy.device,
            memory=memory,
            is_training=self._is_training and not failure,
            optimizer=self._cost.optimizer,
            usage=usage,
            settled=resolved.settle_guesses(self._has_read, self._has_run),
            grown=grown,
            unreached=self._cost.unreached,
            takes_outside_gradients=self._tracer.outside.takes_gradients,
        )

    def _has_read(self, tensor: Tensor) -> bool:
        """Whether an operator took one of the user's tensors, or its copy."""
        both = (t for t in (self._copy.copy_of(tensor), tensor) if not is_lazy(t))
        read, viewed = self._tracer.read, self._tracer.viewed
        return any(s in read or s in viewed for s in map(self._copy.storages.of, both))

    def _has_run(self, module: nn.Module | None) -> bool:
        return self._recorder.has_run(self._copy.copier.copy_of(module))

    def _mark_uncounted_work(self) -> None:
        tracer, recorder = self._tracer, self._recorder
        unread = {
            slot: storage
            for slot, storage in self._copy.weights.items()
            if storage not in tracer.read and tracer.is_ordinary(slot.tensor)
        }
        unseen = tracer.unseen.layers(self._resolved.nodes, recorder.records, unread)
        for path, stage in unseen.items():
            if stage is not Stage.BACKWARD:
                recorder.records.at(path).add(Stage.FORWARD, _UNSEEN, None)
            if self._is_training:
                recorder.records.at(path).add(Stage.BACKWARD, _UNSEEN, None)
        if self._cost.lacks_outside_gradients:
            recorder.records.at("").add(Stage.BACKWARD, _OUTSIDE_GRADIENTS, None)

    def _idle_paths(self) -> set[str]:
        """Layers with weights that were not called and that nothing else read, and all in them."""
        records, nodes = self._recorder.records, self._resolved.nodes
        idle: set[Node] = set()
        with_weights: set[Node] = set()
        for node in reversed(nodes):
            if node.path in records or not idle.issuperset(node.children) or _is_in_script(node):
                continue
            # Online and target stacks share a template, so its having run proves nothing.
            if self._has_run(node.module) and (node.scope is None or not _is_in_target(node)):
                continue
            weights = [slot for slot in node.slots if slot.role != "buffer"]
            if not any(self._has_read(slot.tensor) for slot in weights):
                idle.add(node)
                if any(not s.tied_to for s in weights) or with_weights.intersection(node.children):
                    with_weights.add(node)
        shown: set[Node] = set()
        for node in nodes:
            if node.parent is not None and (node in with_weights or node.parent in shown):
                shown.add(node)
        return {node.path for node in shown}

    def _run_notes(self) -> Iterator[Note]:
        skipper = self._copy.skipper
        if skipper and skipper.verifier.unchecked and not self._copy.has_meta_weights:
            names = ", ".join(dict.fromkeys(skipper.verifier.unchecked))
            message = f"the batch is too large to compute, so checks on values ({names}) were"
            yield Note("unchecked", "", f"{message} skipped.")
        if plan := self._tracer.plan:
            layers = [node.module for node in self._resolved.nodes if node.module is not None]
            ran = [layer for layer in layers if self._has_run(layer) or _is_script(layer)]
            yield from plan.notes(ran, self._is_training)
        yield from self._tracer.steering.notes()
        yield from self._recorder.places.notes()

    def _layer_notes(self, idle: set[str]) -> Iterator[Note]:
        for path, record in self._recorder.records.items():
            if record.uncounted:
                yield _uncounted_note(path, record.uncounted, "MACs")
            if record.uncounted_backward:
                yield _uncounted_note(path, record.uncounted_backward, "backward MACs")
        for node in self._resolved.nodes:
            if node.path in idle and node.parent and node.parent.path not in idle:
                yield Note("not-run", node.path, "its weights got no use for this input.")
            if node.children and _is_script(node.module) and not _is_in_script(node):
                message = "TorchScript hides its calls, so the MACs of the layers inside are"
                yield Note("opaque", node.path, f"{message} counted here.")

    def _weights_outside(self) -> Iterator[Note]:
        """A last check on params: did the forward compute with weights that were not counted?"""
        missed = self._tracer.outside.params
        if missed and not any(map(_is_script, self._copy.copier.modules)):
            yield Note(
                "uncounted-weights",
                "",
                f"the forward also used {missed:,} weights that are not counted: they lie outside "
                "the model, or in a layer that looks like a template. Register them as a child "
                "module.",
            )

    def _memory_doubts(self) -> list[str]:
        """Reasons why the peak is a lower bound, besides uncounted work."""
        doubts = list(dict.fromkeys(self._cost.doubts))
        if unmeasured := self._tracer.unmeasured:
            doubts.append(f"the memory of what {unmeasured[0]} returns is not known")
        if (skipper := self._copy.skipper) and skipper.unmeasured:
            name = skipper.unmeasured[0]
            doubts.append(f"only a real run (compute=True) tells how large a reserve {name} keeps")
        if self._tracer.may_lack_a_gradient:
            doubts.append(
                "only a real run (compute=True) tells whether a frozen convolution's kernel makes "
                "the weight's gradient along with the bias's"
            )
        return doubts

    def _memory(self, inputs: Counter[torch.device], is_doubted: bool) -> dict[str, Memory]:
        """Each device's memory by its name. First is the fullest accelerator, if there is one."""
        copy, cost, records = self._copy, self._cost, self._recorder.records.values()
        meter, weights = copy.storages.meter, self._weight_bytes()
        known = Memory(
            peak=0,
            weights=weights.total(),
            inputs=inputs.total(),
            saved=cost.saved,
            gradients=cost.gradients,
            optimizer=cost.optimizer.nbytes if cost.optimizer else 0,
            device="meta" if copy.is_all_meta and copy.skipper is None else copy.device.type,
            exact=not is_doubted and not any(r.uncounted or r.uncounted_backward for r in records),
            has_backward=self._tracer.has_backward,
        )
        used = {*weights, *inputs, *cost.given_state, *(made.device for made in meter.allocations)}
        devices = [device for device in used if device.type != "meta"]
        if all(device == copy.device for device in devices):
            return {str(copy.device): self._reported(known, meter, cost.steady)}
        found = {}
        for device in sorted(devices, key=str):
            part, steady = meter.on(device), cost.steady.on(device)
            own = replace(
                known,
                weights=weights[device],
                inputs=inputs[device],
                saved=sum(made.nbytes for made in part.allocations if made.kind == "saved"),
                gradients=sum(made.nbytes for made in part.alive() if made.kind == "gradients"),
                optimizer=sum(made.nbytes for made in steady.state) + cost.given_state[device],
                device=device.type,
            )
            found[str(device)] = self._reported(own, part, steady)
        return dict(sorted(found.items(), key=lambda pair: (pair[0] == "cpu", -pair[1].peak)))

    def _reported(self, known: Memory, meter: Meter, steady: Steady) -> Memory:
        memory, plan = meter.report(known, steady), self._tracer.plan
        if plan is None or known.device not in (self._copy.device.type, "meta"):
            return memory
        on_it = (s for s in self._resolved.slots if s.tensor.device.type in (known.device, "meta"))
        return plan.estimate(memory, meter, steady, [slot.nbytes for slot in on_it])

    def _weight_bytes(self) -> Counter[torch.device]:
        """The counted weights, the lazy ones that the run has made, and templates' own."""
        copy, slots = self._copy, self._resolved.slots
        others = [copy.copy_of(s.tensor) for s in slots if not s.nbytes and is_lazy(s.tensor)]
        if copy.uncounted:  # the tracer has added up those that the run has met
            registered = registered_parameters(copy.model)
            spare = (tensor for tensor in copy.uncounted if id(tensor) in registered)
            others += [tensor for tensor in spare if copy.storages.of(tensor).origin is None]
        held = held_bytes(filter(is_dense, others)) + self._tracer.outside.nbytes
        for slot in slots:
            held[copy.device if slot.tensor.is_meta else slot.tensor.device] += slot.nbytes
        return held


def _other_devices_note(memories: dict[str, Memory]) -> Iterator[Note]:
    """A few bytes, such as an optimizer's step counters on the host, are not worth a note."""
    (name, main), *others = memories.items()
    least = min(_NOTABLE_BYTES, main.peak // 100)
    if peaks := [f"{bytes_text(its.peak)} on {other}" for other, its in others if its.peak > least]:
        message = f"the memory figures are those of {name}. The run also takes {listed(peaks)}."
        yield Note("other-devices", "", message)


def _uncounted_note(path: str, labels: tuple[str, ...], figure: str) -> Note:
    operators = [label for label in labels if label not in _NO_OPERATORS]
    causes = [f"no formula for {', '.join(operators)}"] if operators else []
    causes += [f"{label} cannot be counted" for label in labels if label in _NO_OPERATORS]
    return Note("uncounted-op", path, f"{'; '.join(causes)}, so {figure} are a lower bound.")


def _is_script(module: nn.Module | None) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def _is_in_script(node: Node) -> bool:
    return node.parent is not None and _is_script(node.parent.module)


def _is_in_target(node: Node) -> bool:
    return any(TARGET in part.tags for part in (node, *node.ancestors()))
