"""``summarize`` and ``largest_batch``: resolve, trace if there are inputs, measure, and freeze."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from vmapinfo._api.freeze import Measurements, freeze
from vmapinfo._api.keywords import check_keywords, with_keyword_cures
from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.words import parse_bytes
from vmapinfo._integrations import require_model
from vmapinfo._integrations.hooks import example_inputs
from vmapinfo._isolate.plain import PlainCopy
from vmapinfo._isolate.sandbox import sandbox
from vmapinfo._members.find.experts import Routing
from vmapinfo._members.find.finder import Found, find_teams
from vmapinfo._resolve import resolve
from vmapinfo._resolve.exported import example_of
from vmapinfo._resolve.models import with_a_forward
from vmapinfo._resolve.notes import guess_notes
from vmapinfo._resolve.optimizer import inspect_optimizer
from vmapinfo._resolve.tree import Node, Resolved
from vmapinfo._summary.layer import Layer, Note
from vmapinfo._summary.summary import Summary
from vmapinfo._trace import Trace, trace
from vmapinfo._trace.gpu import Gpu, find_gpu
from vmapinfo._trace.inputs import Inputs, parse_inputs
from vmapinfo._trace.training import Training, instances_in, parse_training

Runnable = nn.Module | Callable[..., Any]  # a module, or a bound method of one
Model = Runnable | Mapping[Any, Runnable] | Sequence[Runnable] | torch.export.ExportedProgram
InputSize = Sequence[int] | Sequence[Sequence[int]] | Mapping[Any, Sequence[int]]
Dtypes = torch.dtype | Sequence[torch.dtype | None] | Mapping[Any, torch.dtype]


@with_keyword_cures
def summarize(
    model: Model,
    *inputs: Any,
    input_size: InputSize | None = None,
    dtypes: Dtypes | None = None,
    input_kwargs: Mapping[str, Any] | None = None,
    env: Any = None,
    params: Any = None,
    optimizer: Any = None,
    stats: bool = False,
    compute: bool = False,
    backward: bool | Callable[[Any], torch.Tensor] = False,
    members: int | None = None,
    device: str | torch.device | None = None,
    accumulate: int = 1,
    time: bool = False,
) -> Summary:
    """The layers of a model with their counts; given inputs, also their shapes, MACs and memory.

    The model, the inputs, the optimizer and the random generators are left as they were.

    Args:
        model: any module, with or without stacked weights; a method of one, such as
            ``model.generate``; a dict or list of these, whose shared weights count once; or an
            ExportedProgram.
        inputs: the forward's positional arguments.
        input_size: shapes to make inputs from instead, batch included: one shape, a list of
            shapes, or a dict of shapes by TensorDict key or keyword.
        dtypes: the dtypes of those inputs, where the model's own would be wrong.
        input_kwargs: the forward's keyword arguments.
        env: a TorchRL environment, from whose specs the input is made; for a loss, a transition.
        params: stacked weights to run ``model`` with, as their template: a TensorDict, a dict,
            the pair from ``torch.func.stack_module_state``, or a tensor [members, n] whose rows
            are ``parameters_to_vector`` of it.
        optimizer: one optimizer, or a list or dict of them. Adds the size of its state, and notes
            trainable weights that it lacks. With ``backward``, its step is traced too, and it may
            be a class or a function of the parameters.
        stats: reads the weights, and adds each member's statistics.
        compute: does all the arithmetic, instead of skipping large operators.
        backward: traces a training step. True adds up a TorchRL loss's ``loss*`` keys, or takes
            the output's ``loss``, or else adds up its float tensors. Or give a function from the
            output to a scalar.
        members: how many members weights such as [E, in, out] have, where no input shows it.
        device: estimates the memory on a GPU, which need not be there: ``"cuda"``, or a name such
            as ``"A100"`` or ``"RTX 4090"``.
        accumulate: how many batches' gradients are added up for each step of the optimizer. Above
            1, gradients are alive all through; the other figures stay those of one batch.
        time: also runs a copy of the model for real, several times, and adds each layer's time.

    Returns:
        A Summary, which prints as an overview and holds no module or tensor.

    Raises:
        TraceError: the forward, the backward pass or the optimizer's step failed.

    Example:
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> summary = summarize(net, input_size=(4, 3, 6))
        >>> summary.params, summary["agent_networks.*.0"].params_each, summary.macs
        (222, 56, 768)
    """
    with sandbox(restore_generators=False):
        request = parse_request(
            model,
            inputs,
            input_size,
            dtypes,
            input_kwargs,
            env,
            params,
            optimizer,
            backward,
            device,
            accumulate,
        )
        return _summarize(
            request._replace(stats=stats, compute=compute, members=members, time=time)
        )


def largest_batch(
    model: Model, *inputs: Any, memory: int | str | None = None, **options: Any
) -> int:
    """The largest batch size at which a run stays within ``memory``, or fits on ``device``.

    For a GPU, it leaves room for the context and for fragmentation, and a warning says how much.

    Args:
        model: as for ``summarize``.
        inputs: an example of any batch size; or give ``input_size=`` or ``env=``.
        memory: bytes, or text such as ``"24 GB"`` or ``"16 GiB"``. With ``device``, it is the
            card's memory, which a card's name also gives. Without, it limits ``memory.peak``,
            which does not include kernels' workspace and the allocator's cache.
        options: any of ``summarize``'s. Without ``backward=True`` the answer is for inference.

    Raises:
        ValueError: not even one row fits. The message says what takes the memory.

    Example:
        >>> from torch import nn
        >>> largest_batch(nn.Linear(250, 250, bias=False), input_size=(1, 250), memory="1.25 MB")
        500
    """
    from vmapinfo._api.batch_dims import find_batch_dims
    from vmapinfo._api.fitting import Budget

    limit = None if memory is None else parse_bytes(memory)
    check_keywords(summarize, options, "largest_batch")
    compute = options.pop("compute", False)
    options = {
        name: value for name, value in options.items() if name not in ("stats", "members", "time")
    }
    with sandbox(restore_generators=False):
        request = parse_request(model, inputs, **options)._replace(
            compute=compute, is_example=False
        )
        if (example := request.inputs) is None:
            raise InvalidInputError(
                "largest_batch needs an example: pass inputs, input_size= or env="
            )
        budget = Budget.of(limit, request.gpu)
        if request.gpu:  # the cache is never emptied in a batch that is to be safe
            request = request._replace(gpu=request.gpu._replace(capacity=None))
        dims = find_batch_dims(
            request.model, example, lambda given: trace(request.model, given, gpu=request.gpu)
        )
        if dims is None:
            _summarize(request)  # raises why the example fails
            dims = example.usual_batch_dims()
        batch, caveats = budget.fit(
            lambda rows: _summarize(request._replace(inputs=example.at_batch(rows, dims))),
            example.batch_along(dims),
        )
    if caveats:
        warnings.warn(caveats, stacklevel=2)
    return batch


class Request(NamedTuple):
    """The arguments of one summary, checked."""

    model: nn.Module
    inputs: Inputs | None
    is_example: bool  # the inputs are the model's own, not the caller's
    training: Training | None
    optimizers: list[torch.optim.Optimizer]
    notes: list[Note]
    gpu: Gpu | None
    stats: bool = False
    compute: bool = False
    members: int | None = None
    time: bool = False


def parse_request(
    model: Any,
    inputs: tuple[Any, ...],
    input_size: Any = None,
    dtypes: Any = None,
    input_kwargs: Any = None,
    env: Any = None,
    params: Any = None,
    optimizer: Any = None,
    backward: Any = False,
    device: Any = None,
    accumulate: Any = 1,
) -> Request:
    plain = PlainCopy(require_model(model, params))
    module = with_a_forward(plain.model)
    inputs, optimizer = plain.translate(inputs), plain.translate(optimizer)
    given = parse_inputs(inputs, input_size, dtypes, input_kwargs, env, module)
    example = (example_of(model) or example_inputs(model)) if given is None else None
    given = Inputs(*example) if example else given
    training = parse_training(backward, optimizer, accumulate, has_inputs=given is not None)
    gpu = None if device is None else find_gpu(device)
    if gpu and given is None:
        raise InvalidInputError("device needs a batch to plan: pass inputs, input_size= or env=")
    optimizers = instances_in(optimizer)
    return Request(module, given, bool(example), training, optimizers, plain.notes, gpu)


class Analysis(NamedTuple):
    """A summary, with the live things that it was made from."""

    summary: Summary
    tree: Resolved
    run: Trace | None
    teams: Found


def _summarize(request: Request) -> Summary:
    summary, tree, run, _ = analyze(request)
    if run and run.failure:
        run.failure.throw(summary)
    (run.resolved if run else tree).release()
    return summary


def analyze(request: Request) -> Analysis:
    """Must be called inside the sandbox. A run that fails is not an error here."""
    run, notes = None, list(request.notes)
    if request.time and request.gpu:
        raise InvalidInputError(
            "time=True measures a real run, and device= only plans one. Drop one of them; to time "
            "a GPU, move the model and its inputs there"
        )
    if request.time and request.inputs is None:
        raise InvalidInputError("time=True needs a batch to run: pass inputs, input_size= or env=")
    if request.inputs is not None:
        run = trace(request.model, request.inputs, request.compute, request.training, request.gpu)
        if run.failure and request.is_example and not request.training:  # nobody asked for it
            message = f"the model's own example input was not used, as {run.failure.message}"
            run, notes = None, [*notes, Note("example-failed", "", message)]
    resolved = run.resolved if run else resolve(request.model)
    shown = run.final_tree() if run else resolved
    state, optimizer_notes = inspect_optimizer(request.optimizers, resolved)
    teams, unknown = _teams_or_why_not(shown.root, run, request.members)
    found = Measurements(run, batched=teams.batched)
    if request.time and request.inputs and run and not run.failure:
        from vmapinfo._api.timing import measure_times

        model = request.model if run.grown is None else run.grown
        times, doubts = measure_times(model, request.inputs, shown, run, request.training)
        notes += doubts
        found = found._replace(times=times.forward, backward_times=times.backward)
    if request.stats:
        from vmapinfo._values.stats import measure

        sliced = teams.member_slots(resolved.slots)
        found = found._replace(stats=measure(resolved.slots), batched_stats=measure(sliced))
    root = freeze(shown.root, found)
    notes = [
        *_judged(request, root, shown, resolved, run, teams),
        *notes,
        *shown.notes,
        *guess_notes(shown.guesses, run.settled if run else None),
        *teams.notes(),
        *unknown,
        *(teams.routing.without_idle_experts(run.notes) if run else ()),
        *optimizer_notes,
    ]
    summary = Summary(
        root,
        tuple(notes),
        flow=run.flow if run else None,
        optimizer=(run.optimizer if run else None) or state,
        memory=run.memory if run else None,
        batch_size=run.batch_size if run else None,
        inactive_params=None if unknown else teams.inactive_params,
        teams=tuple([team.frozen() for team in teams.teams]),
    )
    return Analysis(summary, shown, run, teams)


def _judged(
    request: Request, root: Layer, shown: Resolved, tree: Resolved, run: Trace | None, teams: Found
) -> Iterator[Note]:
    """The notes on health. Their judge is imported only where there is evidence for it."""
    if run and run.unreached:
        from vmapinfo._members.health import unreached_notes

        yield from teams.routing.without_idle_experts(unreached_notes(shown.root, run))
    if request.stats:
        from vmapinfo._members.health import health_notes, moment_notes
        from vmapinfo._values.moments import broken_live_moments

        yield from health_notes(root, teams.teams)
        broken = broken_live_moments(request.optimizers, tree.slots)
        yield from moment_notes(broken, teams.member_slots(tree.slots))


def _teams_or_why_not(
    root: Node, run: Trace | None, members: int | None
) -> tuple[Found, list[Note]]:
    """No count depends on who the members are, so a fault of ours there must not cost the rest."""
    error = run.usage.error if run and run.usage else None
    try:
        found = find_teams(root, run, members)
    except Exception as raised:
        if members is not None and isinstance(raised, (InvalidInputError, TypeError)):
            raise
        found, error = Found([], [], {}, Routing([], None)), f"{type(raised).__name__}: {raised}"
    message = f"some teams may be missing, because of a fault in vmapinfo ({error})."
    return found, [Note("teams-unknown", "", message)] if error else []
