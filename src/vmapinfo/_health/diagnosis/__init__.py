"""``diagnose``: a summary with the figures of a real run, and notes on bugs that raise no error."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from math import isnan
from typing import Any

from torch import Tensor

from vmapinfo._api import Analysis, Model, Request, analyze, parse_request, summarize
from vmapinfo._api.keywords import check_keywords
from vmapinfo._base.errors import InvalidInputError, VmapinfoError
from vmapinfo._base.words import listed
from vmapinfo._compat.tensordicts import is_loss
from vmapinfo._health.compare import drawn_steps
from vmapinfo._health.diagnosis import influence, mixing
from vmapinfo._health.diagnosis.figures import FigureRecorder
from vmapinfo._health.diagnosis.following import Subject
from vmapinfo._health.diagnosis.non_finite import OriginFinder, is_broken
from vmapinfo._health.diagnosis.probe import CannotProbe
from vmapinfo._health.diagnosis.teams import member_notes
from vmapinfo._health.running import Call
from vmapinfo._integrations import require_whole
from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._members.health import nodes_in_targets, target_nodes
from vmapinfo._summary.layer import CENTRALIZED, DECENTRALIZED, FAULTS, Layer, Note, OutputStats
from vmapinfo._summary.summary import Summary
from vmapinfo._trace.training import NothingToTrain, Training

_THROUGH_A_TARGET = (
    "the backward pass goes through this target, so the loss also moves what feeds it. Run it "
    "under torch.no_grad(), or detach its result."
)


def diagnose(
    model: Model, *inputs: Any, backward: bool | Callable[[Any], Tensor] = True, **options: Any
) -> Summary:
    """Runs a copy of the model for real, and names the bugs that raise no error.

    The model, the inputs and the random generators are left as they were.

    Args:
        model: any model, team or loss, as for ``summarize``.
        inputs: a real batch. ``input_size=`` and ``env=`` make one up, which shows less.
        backward: as for ``summarize``. False leaves out all that needs a gradient.
        options: any of ``summarize``'s.

    Returns:
        A Summary whose layers have ``output_stats``. Its notes begin with the faults, each cause
        before what follows from it, and end with what was checked and what could not be.

    Raises:
        TraceError: the forward failed, and no NaN explains it.

    Example:
        >>> import torch
        >>> model = torch.nn.Sequential(torch.nn.Linear(6, 2), torch.nn.Softmax(dim=0))
        >>> note = diagnose(model, torch.randn(16, 6)).notes[0]
        >>> note.code, note.path
        ('mixed-rows', '1')
    """
    with sandbox():
        request, analysis, subject = examine(model, inputs, backward, options)
        summary, checks = analysis.summary, _Checks()
        figures = FigureRecorder(subject, _batched_layers(analysis))
        error = figures.follow(request.training) or subject.trace.failure
        broken = _non_finite(figures, analysis, request.training, has_failed=bool(error))
        if error and not broken:
            if subject.trace.failure:
                subject.trace.failure.throw(summary)
            assert isinstance(error, Exception)
            raise VmapinfoError(f"the run failed. {type(error).__name__}: {error}") from error
        checks.run("NaNs and infinities", lambda: broken)
        if broken:
            checks.skip("all else", "NaNs hide it")
        else:
            _check_the_rest(checks, figures, analysis, bool(request.training), backward)
        is_made_up = request.inputs is not None and request.inputs.made_up
        # With NaNs, the summary's own notes on them would only repeat what follows.
        notes = [
            *checks.faults,
            *(n for n in summary.notes if not broken or n.code != "non-finite"),
        ]
        notes.sort(key=lambda note: FAULTS.index(note.code) if note.code in FAULTS else len(FAULTS))
        root = _with_stats(summary.root, figures.stats())
        return replace(summary, root=root, notes=(*dict.fromkeys(notes), checks.note(is_made_up)))


def examine(
    model: Any, inputs: tuple[Any, ...], backward: Any, options: Mapping[str, Any]
) -> tuple[Request, Analysis, Subject]:
    """Traces a model, and makes its real arguments. Must be called inside the sandbox."""
    check_keywords(summarize, options, "diagnose")
    require_whole(model, options.get("params"))
    later = {name: options[name] for name in Request._field_defaults if name in options}
    first = {name: value for name, value in options.items() if name not in later}
    request = parse_request(
        model, inputs, **first, backward=backward if _has_inputs(inputs, options) else False
    )._replace(**later)
    if (given := request.inputs) is None:
        raise InvalidInputError("a real run needs a batch: pass inputs, input_size= or env=")
    if given.from_env and not is_loss(request.model):
        given = replace(given, args=(drawn_steps(options["env"], given.args[0]),))
    request = request._replace(inputs=given, is_example=False)
    try:
        analysis = analyze(request)
    except NothingToTrain:
        analysis = analyze(request := request._replace(training=None, optimizers=[]))
    run = analysis.run
    assert run is not None
    run.require_a_real_run("a diagnosis")
    module = request.model if run.grown is None else run.grown
    args, kwargs = given.for_real(module, run.specs)
    return request, analysis, Subject(Call(module, args, kwargs, run.with_grad), analysis.tree, run)


def _has_inputs(inputs: tuple[Any, ...], options: Mapping[str, Any]) -> bool:
    return bool(inputs) or any(
        options.get(n) is not None for n in ("input_size", "env", "input_kwargs")
    )


class _Checks:
    """Collects the faults, and what was looked for."""

    def __init__(self) -> None:
        self.faults: list[Note] = []
        self._done: list[str] = []
        self._skipped: list[str] = []

    def run(self, what: str, check: Callable[[], Iterable[Note]]) -> None:
        try:
            self.faults.extend(check())
        except CannotProbe as reason:
            self.skip(what, str(reason).partition("\n")[0][:100])
        else:
            self._done.append(what)

    def skip(self, what: str, why: str) -> None:
        self._skipped.append(f"{what} ({why})")

    def note(self, is_made_up: bool) -> Note:
        batch = "made-up inputs" if is_made_up else "this batch"
        text = f"looked on {batch} for {listed(self._done, len(self._done))}."
        skipped = f" Not checked: {'; '.join(self._skipped)}." if self._skipped else ""
        return Note("checked", "", text + skipped)


def _check_the_rest(
    checks: _Checks, figures: FigureRecorder, analysis: Analysis, has_gradients: bool, backward: Any
) -> None:
    subject, teams = figures.subject, analysis.teams.teams
    checks.run(
        "dead layers, outliers" if teams else "dead layers", partial(member_notes, figures, teams)
    )
    if has_gradients:
        checks.run("missing and stray gradients", partial(_target_gradients, figures))
    elif figures.output_gradients:  # the forward has run a backward pass of its own
        checks.run("stray gradients", partial(_target_gradients, figures))
        checks.skip("missing gradients", "pass a function that returns the loss")
    else:
        checks.skip("gradients", "no output requires grad" if backward else "backward=False")
    if any(note.code == "dead-layer" for note in checks.faults):
        checks.skip("unused inputs", "a dead layer hides them")
    else:
        checks.run("unused inputs", partial(_unused_inputs, figures))
    checks.run("mixed rows", partial(mixing.mixed_rows, subject))
    tags = {tag for node in subject.tree.nodes for tag in node.tags}
    if DECENTRALIZED in tags and is_loss(subject.call.model):
        checks.skip("mixed agents", "pass the policy instead of its loss")
    elif DECENTRALIZED in tags and CENTRALIZED not in tags:
        checks.run("mixed agents", partial(mixing.mixed_agents, subject, teams))
    checks.run("mixed modes", partial(influence.mixed_modes, subject))


def _non_finite(
    figures: FigureRecorder, analysis: Analysis, training: Training | None, has_failed: bool
) -> list[Note]:
    """Takes a second run if the first has shown some, since checking each function is slow."""
    subject, results = figures.subject, [tensor for _, tensor in figures.results]
    # An argmax or an item() passes no NaN on, so then the layers' outputs count.
    is_hidden = not any(tensor.is_floating_point() for tensor in results) and any(
        isnan(size) for sizes in figures.outputs.values() for size in sizes.max
    )
    if not (
        has_failed or is_hidden or any(map(is_broken, [*results, *figures.gradients.values()]))
    ):
        return []
    sliced = {slot.path: slot for slot in analysis.teams.member_slots(subject.tree.slots)}
    slots = [sliced.get(slot.path, slot) for slot in subject.tree.slots]
    finder = OriginFinder(subject, slots, _batched_layers(analysis))
    return finder.notes(blames_latest=finder.follow(training) is not None or is_hidden)


def _unused_inputs(figures: FigureRecorder) -> Iterator[Note]:
    """Names the module that never reads a key, and then neither its target nor the model."""
    unread = [(node, key) for node, keys in figures.unread.items() for key in sorted(keys)]
    subject = figures.subject
    targets = nodes_in_targets(subject.tree.root, subject.trace)
    for node, key in [pair for pair in unread if pair[0] not in targets] or unread:
        yield Note("unused-input", node.path, influence.UNUSED.format(key))
    said = {influence.UNUSED.format(key) for _, key in unread}
    yield from (n for n in influence.unused_inputs(subject) if n.message not in said)


def _target_gradients(figures: FigureRecorder) -> Iterator[Note]:
    said: set[Any] = set()
    for target in target_nodes(figures.subject.tree.root, figures.subject.trace):
        found = (figures.output_gradients.get(node.path) for node in target.walk())
        if said.isdisjoint(target.ancestors()) and any(any(each.rms) for each in found if each):
            said.add(target)
            yield Note("target-gradient", target.path, _THROUGH_A_TARGET)


def _batched_layers(analysis: Analysis) -> dict[str, Any]:
    return {slot.node.path: sliced.stack for slot, sliced in analysis.teams.sliced.items()}


def _with_stats(layer: Layer, stats: Mapping[str, OutputStats]) -> Layer:
    children = tuple(_with_stats(child, stats) for child in layer.children)
    return replace(layer, children=children, output_stats=stats.get(layer.path))
