"""Assertions on a model, for pytest or unittest. Each takes a model or a Summary."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, repeat
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vmapinfo import _pytest_plugin
from vmapinfo._base.words import at_least, bytes_text, listed, parse_bytes
from vmapinfo._diff import Change, diff
from vmapinfo._summary.layer import TARGET, Layer, innermost
from vmapinfo._summary.paths import children_of, is_at_or_below
from vmapinfo._summary.report import Team, choose_team
from vmapinfo._summary.summary import Summary
from vmapinfo.testing._behaviour import (
    assert_causal,
    assert_decentralized,
    assert_healthy,
    assert_independent,
)
from vmapinfo.testing._matching import (
    closest_form,
    count_matching,
    describes,
    diff_lines,
    matches,
    overview_text,
    tree_mismatch,
)
from vmapinfo.testing._snapshots import read_snapshot, write_snapshot

if TYPE_CHECKING:
    from torch import nn

__all__ = [
    "assert_causal",
    "assert_cost",
    "assert_decentralized",
    "assert_healthy",
    "assert_independent",
    "assert_layers",
    "assert_params",
    "assert_same_structure",
    "assert_snapshot",
    "assert_structure",
]

# pytest and unittest leave these frames out, so that a traceback ends in the user's test.
__tracebackhide__ = True
__unittest = True

_LACKING = {"shared_by": "but no net is shared", "each": "but the members differ in size"}
_NOT_STRUCTURE = frozenset({"values", "trainability", "dtype", "output", "macs"})


def assert_structure(model: nn.Module | Summary, expected_text: str) -> None:
    """Compares with the text of ``tree()``.

    Indentation and line ends are ignored, counts are checked on the lines that have them, and a
    line of ``...`` skips any number of lines.

    Example:
        >>> from torch import nn
        >>> assert_structure(nn.Sequential(nn.ReLU()), '''
        ...     Sequential(
        ...       (0): ReLU()
        ...     )''')
    """
    if not isinstance(expected_text, str):
        raise TypeError(
            f"expected_text must be the text of tree(), not {type(expected_text).__name__}"
        )
    if not re.sub(r"[\s.…]", "", expected_text):
        raise ValueError(
            "expected_text has nothing to check; paste in what summarize(model).tree() prints"
        )
    summary = _summary_of(model)
    if matches(expected_text, summary.tree()):
        return
    levels = max(layer.path.count(".") + 1 for layer in summary.layers())
    depths = [None, *range(levels)] if "...)" in expected_text else [None]
    # Without counts, layers that differ only in them fold into one line.
    forms = {summary.tree(d, counts): d for d in depths for counts in (True, False)}
    if not any(matches(expected_text, form) for form in forms):
        closest = closest_form(expected_text, forms)
        problem, found = tree_mismatch(expected_text, closest), summary.tree(forms[closest])
        raise AssertionError(f"{problem}\nIf the change is intended, expect this text:\n{found}")


def assert_layers(
    model: nn.Module | Summary, types: Sequence[type | str], *, path: str | None = None
) -> None:
    """Checks the classes of the layers under ``path``, in order, with each stack's members once.

    Name either a container or the layers in it. A layer as the overview prints it, such as
    ``"Linear(6, 64)"``, has its sizes and options checked too.

    Example:
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> assert_layers(net, ["Linear(6, 8)", "Tanh", "Linear"])
    """
    is_list = isinstance(types, Sequence) and not isinstance(types, str)
    if not (is_list and all(isinstance(kind, (type, str)) for kind in types)):
        raise TypeError(
            "types must be a list of classes or class names, such as [nn.Linear, 'Tanh']"
        )
    if not types:
        raise ValueError("types is empty, so there is nothing to check")
    summary = _summary_of(model)
    top = summary[path or ""]
    expected = [kind if isinstance(kind, str) else kind.__name__ for kind in types]
    found = _layers_under(summary.root, top, expected)
    at = count_matching(expected, found, describes)
    if at < max(len(expected), len(found)):
        has_sizes = any("(" in text for text in expected)
        names = [
            text if describes(text, layer) else overview_text(layer) if has_sizes else layer.type
            for layer, text in zip(found, chain(expected, repeat("")), strict=False)
        ]
        where = _where(found[at] if at < len(found) else top)
        wanted, got = (
            side[at] if at < len(side) else "no further layer" for side in (expected, names)
        )
        heading = f"layers differ at {where}: expected {wanted}, found {got}"
        raise AssertionError("\n".join([heading, *diff_lines(expected, names)]))


def _layers_under(root: Layer, top: Layer, expected: list[str]) -> list[Layer]:
    """The leaves in order, except that a container stays whole where its type is expected."""
    found: list[Layer] = []
    pending = list(reversed(children_of(root, top))) or [top]
    while pending:
        layer = pending.pop()
        wanted = expected[len(found)] if len(found) < len(expected) else ""
        is_named = wanted == layer.type or wanted.startswith(f"{layer.type}(")
        is_cycle = layer.same_as is not None and is_at_or_below(layer.path, layer.same_as)
        has_enough = len(found) > len(expected) + 50  # for the message of a failure
        if not (is_named or is_cycle or has_enough) and (children := children_of(root, layer)):
            pending += reversed(children)
        else:
            found.append(layer)
    return found


def assert_params(
    model: nn.Module | Summary,
    *,
    total: int | None = None,
    each: int | None = None,
    trainable: int | None = None,
    copies: int | None = None,
    shared_by: int | None = None,
    path: str | None = None,
    members: int | None = None,
    team: Team | str | None = None,
) -> None:
    """Checks the counts under ``path``.

    ``each``, ``copies`` and ``shared_by`` are about the stack that the path lies in, or else the
    one stack in it. ``shared_by`` is the number of agents that share one net.

    ``members`` is the size of a team: the one that ``team`` names, or else the one under ``path``.
    With either of these, ``each`` is one member's params, however they are stacked.

    Example:
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> assert_params(net, total=222, members=3, each=74)
    """
    given = {
        "total": total,
        "each": each,
        "trainable": trainable,
        "copies": copies,
        "shared_by": shared_by,
        "members": members,
    }
    expected = {name: value for name, value in given.items() if value is not None}
    if not expected:
        raise ValueError(
            "there is nothing to check; give total, each, trainable, copies, shared_by or members"
        )
    for name, value in expected.items():
        if not isinstance(value, Integral) or isinstance(value, bool):
            raise TypeError(f"{name} must be a count, not {value!r}")
    summary = _summary_of(model)
    layer, chosen = summary[path or ""], None
    if team is not None:
        chosen = choose_team([own for own in summary.teams if own == team] or summary.teams, team)
        layer = summary[chosen.path] if path is None else layer
    elif members is not None:
        chosen = _team_in(summary, layer)
    if chosen and chosen.doubts and (team is None or "each" in expected):
        raise AssertionError(
            f"it is only presumed whether the members own a part of {listed(chosen.doubts, 3)}; "
            "check summarize(model, input) instead of the model"
        )
    if not layer.params_exact and expected.keys() - {"copies", "shared_by", "members"}:
        why = "it is lazy; check summarize(model, input) instead of the model"
        if not layer.lazy:
            notes = (note for note in summary.notes if note.code == "uncounted-weights")
            why = " ".join(dict.fromkeys(note.message for note in notes))
        raise AssertionError(f"params of {_where(layer)} are unknown, since {why}")
    of_a_stack = {"copies", "shared_by"} if chosen else {"each", "copies", "shared_by"}
    stack = _stack_in(layer) if expected.keys() & of_a_stack else layer
    sharing = [one.shared_by for one in innermost(stack).stacks if one.shared_by is not None]
    found = {
        "total": layer.params,
        "each": (chosen or stack).params_each,
        "members": chosen.size if chosen else None,
        "trainable": layer.trainable_params,
        "copies": stack.copies,
        "shared_by": sharing[-1] if sharing else None,
    }
    wrong = [
        f"  {name}: expected {value:,}, "
        + (_LACKING[name] if got is None else f"found {got:,} ({got - value:+,})")
        for name, value in expected.items()
        if (got := found[name]) != value
    ]
    if wrong:
        raise AssertionError("\n".join([f"params differ at {_where(layer)}", *wrong]))


def _team_in(summary: Summary, layer: Layer) -> Team:
    teams = [team for team in summary.teams if is_at_or_below(team.path, layer.path)]
    if not teams:
        raise AssertionError(
            f"no team was found at {_where(layer)}. If only a run shows it, check "
            "summarize(model, input) instead of the model"
        )
    if len(teams) > 1:
        names = ", ".join(repr(team.name) for team in teams)
        raise ValueError(f"members is about one team; choose it with team=: {names}")
    return teams[0]


def _outermost_stacks(layer: Layer) -> Iterator[Layer]:
    for child in layer.children:
        if TARGET not in child.tags:
            yield from [child] if child.stack else _outermost_stacks(child)


def _stack_in(layer: Layer) -> Layer:
    stacks = [] if layer.all_stacks else list(_outermost_stacks(layer))
    if len(stacks) > 1:
        paths = ", ".join(repr(stack.path) for stack in stacks)
        raise ValueError(
            f"each, copies and shared_by are about one stack; choose it with path=: {paths}"
        )
    return stacks[0] if stacks else layer


def assert_same_structure(a: nn.Module | Summary, b: nn.Module | Summary) -> None:
    """Checks layers, their configuration, weight shapes, copies and sharing.

    Values, dtypes and what is frozen may differ; ``diff`` reports those too. Wiring is checked
    where both sides are summaries of a run.

    Example:
        >>> from torch import nn
        >>> assert_same_structure(nn.Linear(6, 2), nn.Linear(6, 2).double())
    """
    if problem := _structure_mismatch(a, b):
        raise AssertionError(problem)


def _structure_mismatch(a: nn.Module | Summary, b: nn.Module | Summary) -> str | None:
    found = diff(a, b)
    changes = tuple(
        Change(change.path, change.kind, details)
        for change in found.changes
        if (details := tuple(d for d in change.details if d[0] not in _NOT_STRUCTURE))
    )
    if not changes:
        return None
    where = changes[0].path or "the model"
    shown = replace(found, changes=changes, _heading=())  # the heading is about values
    return f"structures differ at {where} (expected → found)\n{shown}"


def assert_snapshot(model: nn.Module | Summary, file: str | os.PathLike[str]) -> None:
    """Compares with the summary in a JSON file, as ``assert_same_structure`` does.

    ``pytest --vmapinfo-update`` writes the file where it is missing or differs, and nothing else
    does. A relative path starts at the working directory.

    Example:
        >>> from torch import nn
        >>> from vmapinfo import summarize
        >>> summary = summarize(nn.Linear(6, 2), input_size=(4, 6))
        >>> _ = summary.save("linear.json")  # in a test, the flag writes it
        >>> assert_snapshot(summary, "linear.json")
    """
    if not isinstance(file, (str, os.PathLike)):
        raise TypeError(f"file must be a path, such as 'net.json', not {type(file).__name__}")
    summary, path = _summary_of(model), Path(file).expanduser()
    stored = read_snapshot(path)
    problem = stored if isinstance(stored, str) else _structure_mismatch(stored, summary)
    if isinstance(stored, Summary) and stored.macs is None and summary.macs is not None:
        problem = problem or f"{path} was taken without inputs, so it has no wiring"
    if problem is None:
        return
    if not _pytest_plugin.is_updating():
        raise AssertionError(
            f"{problem}\nIf the model is as it should be, run pytest {_pytest_plugin.FLAG} to "
            f"write {path.absolute()}"
        )
    write_snapshot(summary, path)


class _Figure(NamedTuple):
    """A cost, and what ``summarize`` needs to measure it."""

    value: int | None
    is_lower_bound: bool
    needs: str


def assert_cost(
    model: nn.Module | Summary,
    *inputs: Any,
    macs: float | None = None,
    backward_macs: float | None = None,
    memory: int | str | None = None,
    **options: Any,
) -> None:
    """Checks that a run costs at most this much. A figure that is only a lower bound fails.

    Args:
        model: a model, or a summary that was taken with inputs.
        inputs: the model's inputs, as for ``summarize``.
        macs: the limit for the forward pass.
        backward_macs: the limit for the backward pass, which needs ``backward=True``.
        memory: the limit for ``memory.peak``, in bytes or as text such as ``"24 GB"``.
        options: any of ``summarize``'s, such as ``input_size``, ``backward``, ``optimizer``,
            ``device`` and ``accumulate``. With ``device``, the peak is an estimate.

    Raises:
        AssertionError: a figure is over its limit, or is not known to be within it.
        ValueError: there is no limit, or no figure to hold against one.

    Example:
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> assert_cost(net, input_size=(400, 3, 6), backward=True, macs=1e5, memory="1 MB")
    """
    given = {"macs": macs, "backward_macs": backward_macs}
    limits = {
        name: _checked_limit(name, limit) for name, limit in given.items() if limit is not None
    }
    if memory is not None:
        limits["memory"] = parse_bytes(memory)
    if not limits:
        raise ValueError("there is nothing to check; give macs, backward_macs or memory")
    summary = _summary_of(model, *inputs, **options)
    figures = _cost_figures(summary)
    problems = [text for name in limits if (text := _over_limit(name, figures[name], limits[name]))]
    if problems:
        if summary.notes and any(figures[name].is_lower_bound for name in limits):
            codes = ", ".join(dict.fromkeys(note.code for note in summary.notes))
            problems.append(f"the summary's notes say why: {codes}")
        raise AssertionError("\n  ".join(["the cost is not within its limits", *problems]))


def _checked_limit(name: str, limit: float) -> int:
    if not isinstance(limit, Real) or isinstance(limit, bool):
        raise TypeError(f"{name} must be a number, such as 4.1e9, not {limit!r}")
    if not 0 <= limit < float("inf"):
        raise ValueError(f"{name} must be a finite limit of 0 or more, not {limit!r}")
    return int(limit)


def _cost_figures(summary: Summary) -> dict[str, _Figure]:
    memory, step = summary.memory, "inputs and backward=True"
    return {
        "macs": _Figure(summary.macs, not summary.macs_exact, "inputs"),
        "backward_macs": _Figure(summary.backward_macs, not summary.backward_macs_exact, step),
        "memory": _Figure(memory.peak if memory else None, not (memory and memory.exact), "inputs"),
    }


def _over_limit(name: str, figure: _Figure, limit: int) -> str | None:
    def text(value: int) -> str:
        return f"{bytes_text(value)} ({value:,} bytes)" if name == "memory" else f"{value:,}"

    if figure.value is None:
        raise ValueError(f"{name} is unknown; summarize the model with {figure.needs}")
    mark = at_least(figure.is_lower_bound)
    found = f"{name}: expected at most {text(limit)}, found {mark}{text(figure.value)}"
    if figure.value > limit:
        return f"{found}, which is {figure.value - limit:,} over"
    return f"{found}, which is only a lower bound" if figure.is_lower_bound else None


def _summary_of(model: nn.Module | Summary, /, *inputs: Any, **options: Any) -> Summary:
    if not isinstance(model, Summary):
        from vmapinfo._api import summarize  # only models need torch

        return summarize(model, *inputs, **options)
    if inputs or options:
        raise TypeError(
            "a summary has its figures already; give inputs and options only with a model"
        )
    return model


def _where(layer: Layer) -> str:
    return layer.path or f"the model ({layer.type})"
