"""Assertions on what a model does in real runs of a copy. None passes for lack of evidence."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.words import printable
from vmapinfo._summary.layer import FAULTS

if TYPE_CHECKING:
    from vmapinfo._api import Analysis, Model
    from vmapinfo._health.diagnosis.following import Subject
    from vmapinfo._health.diagnosis.probe import Axis


def assert_healthy(model: Model, *inputs: Any, ignore: Iterable[str] = (), **options: Any) -> None:
    """Checks that ``diagnose`` finds no fault.

    Args:
        model: any model, team or loss.
        inputs: a real batch.
        ignore: the codes of notes that are no fault here, such as ``["mixed-rows"]``.
        options: any of ``diagnose``'s.

    Example:
        >>> import torch
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> assert_healthy(net, torch.randn(64, 3, 6))
    """
    from vmapinfo._health.diagnosis import diagnose

    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := sorted(map(repr, ignored - set(FAULTS))):
        raise InvalidInputError(f"ignore takes {', '.join(FAULTS)}; not {', '.join(unknown)}")
    *notes, checked = diagnose(model, *inputs, **options).notes
    faults = [note for note in notes if note.code in FAULTS and note.code not in ignored]
    if not faults and any(note.code == "non-finite" for note in notes):
        raise AssertionError("nothing was shown, since NaNs or infinities hide all other faults")
    if faults:
        lines = [f"[{n.code}] {n.path or 'the model'}: {n.message}" for n in faults]
        raise AssertionError("\n".join(map(printable, [*lines, f"[checked] {checked.message}"])))


def assert_independent(model: Model, *inputs: Any, dim: int = 0, **options: Any) -> None:
    """Checks that entry ``i`` of the outputs depends on entry ``i`` of the inputs alone.

    Args:
        model: any model. A BatchNorm in training mode mixes the rows, so call ``eval()`` first.
        inputs: a real batch. The first tensor tells how many entries there are.
        dim: the dimension of the entries, in the inputs and the outputs.
        options: ``input_size``, ``input_kwargs``, ``env`` or ``params``, as for ``summarize``.

    Example:
        >>> import torch
        >>> assert_independent(torch.nn.Softmax(dim=1), torch.randn(8, 4))
        >>> assert_independent(torch.nn.Softmax(dim=0), torch.randn(8, 4))
        Traceback (most recent call last):
        AssertionError: entry ... of the output depends on entry ... through Softmax...
    """
    _assert_apart(model, inputs, options, "entry", lambda subject, _: [_along(subject, dim)])


def assert_causal(model: Model, *inputs: Any, dim: int, **options: Any) -> None:
    """Checks that no entry of the outputs depends on a later entry of the inputs.

    It takes a run for each entry, so give it a short sequence. The arguments are those of
    ``assert_independent``.

    Example:
        >>> import torch
        >>> assert_causal(torch.nn.GRU(6, 4, batch_first=True), torch.randn(2, 10, 6), dim=1)
    """
    _assert_apart(model, inputs, options, "step", lambda subject, _: [_along(subject, dim, True)])


def assert_decentralized(policy: Model, *inputs: Any, **options: Any) -> None:
    """Checks that each agent's outputs depend on its own inputs alone.

    It finds the agents by the policy's teams, or by the groups of a TensorDict. The arguments are
    those of ``assert_independent``.

    Example:
        >>> import torch
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> assert_decentralized(net, torch.randn(8, 3, 6))
    """
    from vmapinfo._health.diagnosis.mixing import agent_axes

    def axes(subject: Subject, analysis: Analysis) -> list[Axis]:
        if found := agent_axes(subject, analysis.teams.teams):
            return found
        raise AssertionError(
            "nothing was shown, since no agents were found. Name their dimension, as in "
            "assert_independent(policy, batch, dim=-2)"
        )

    _assert_apart(policy, inputs, options, "agent", axes)


def _along(subject: Subject, dim: int, is_causal: bool = False) -> Axis:
    from vmapinfo._health.diagnosis.mixing import declared_axis
    from vmapinfo._trace.values import survey

    if type(dim) is not int:
        raise TypeError(f"dim must be an integer, not {dim!r}")
    for shape in survey((subject.call.args, subject.call.kwargs))[0]:
        if -len(shape) <= dim < len(shape):
            return declared_axis(shape[dim], dim, is_causal)
    raise InvalidInputError(f"no input has a dimension {dim}")


def _assert_apart(
    model: Model,
    inputs: tuple[Any, ...],
    options: dict[str, Any],
    noun: str,
    axes_of: Callable[[Subject, Analysis], list[Axis]],
) -> None:
    from vmapinfo._health.diagnosis import examine
    from vmapinfo._health.diagnosis.mixing import leak_text
    from vmapinfo._health.diagnosis.probe import CannotProbe, Probe, Runs
    from vmapinfo._isolate.sandbox import sandbox

    with sandbox():
        _, analysis, subject = examine(model, inputs, False, options)
        if subject.trace.failure:
            subject.trace.failure.throw(analysis.summary)
        try:
            runs = Runs(subject)
            for axis in axes_of(subject, analysis):
                if leak := Probe(runs, axis).find_leak():
                    raise AssertionError(printable(leak_text(leak, noun)))
        except CannotProbe as reason:
            raise AssertionError(f"nothing was shown, since {reason}") from reason.__cause__
