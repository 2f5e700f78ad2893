"""The cure for a keyword that ``summarize`` does not take, above all for one of torchinfo's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_TORCHINFO = {
    "input_data": "Pass the inputs after the model, as in {0}(model, x, y), and those that go by "
    "name as input_kwargs=.",
    "depth": "Choose the depth when you print: summary.show(depth=2) or summary.table(depth=2).",
    "col_names": 'Choose the columns when you print: summary.show(columns=["output", "params"]).',
    "col_width": "Leave it out: each column is as wide as it needs to be.",
    "row_settings": "Leave it out: rows have their names, and summary.table(expand=True) has all.",
    "verbose": "Leave it out: nothing is printed until you call print(summary).",
    "batch_dim": "Put the batch into the shape, as in input_size=(1, 3, 224, 224).",
    "mode": "Call model.train() or model.eval() first: the model runs in the mode that it is in.",
    "cache_forward_pass": "Leave it out, and keep the summary if you need it again.",
}


def check_keywords(function: Callable[..., Any], given: Iterable[str], caller: str) -> None:
    """Raises TypeError for the first keyword that ``function`` lacks, in the name of ``caller``."""
    known = _keywords_of(function)
    if (name := next((name for name in given if name not in known), None)) is None:
        return
    from difflib import get_close_matches

    if name in _TORCHINFO:
        cure = _TORCHINFO[name].format(caller)
        cure += " vmapinfo.torchinfo.summary takes all of torchinfo's arguments."
    else:
        cure = "".join(f"Did you mean {near}=? " for near in get_close_matches(name, known, 1))
        cure += f"If it is for the model's forward, pass input_kwargs={{{name!r}: ...}}."
    raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}. {cure}")


def _keywords_of(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is not each.VAR_POSITIONAL]


def with_keyword_cures(function: Callable[P, R]) -> Callable[P, R]:
    """Checks the keywords before Python does, whose error names no cure."""

    known = _keywords_of(function)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        if any(name not in known for name in kwargs):
            check_keywords(function, kwargs, function.__name__)
        return function(*args, **kwargs)

    return checked
