"""The ``vmapinfo`` command."""

from __future__ import annotations

import os
import re
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import vmapinfo
from vmapinfo._base.errors import InvalidInputError, VmapinfoError
from vmapinfo._base.files import writable_path, write_whole
from vmapinfo._base.words import bytes_text, encodable, printable
from vmapinfo._cli.arguments import parse
from vmapinfo._cli.sources import built_model, check_options, load_summary, source_kind
from vmapinfo._diff import diff
from vmapinfo._summary.layer import FAULTS
from vmapinfo._summary.render.columns import check_columns
from vmapinfo._summary.render.rows import check_depth
from vmapinfo._summary.render.save import format_of, render
from vmapinfo._summary.summary import Summary

_OK, _FOUND, _ERROR, _INTERRUPTED = 0, 1, 2, 130
_TEXT_FORMATS = ("table", "tree")


def main(argv: list[str] | None = None) -> int:
    options = parse(sys.argv[1:] if argv is None else argv)
    try:
        check_options(options)
        return _diff(options) if len(options.sources) == 2 else _summary(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (VmapinfoError, OSError, ValueError, TypeError, MemoryError) as error:
        message = printable(" ".join(str(error).split())) or type(error).__name__
        message = message.replace("inputs, input_size= or env=", "--input-size")  # our spelling
        print(encodable(f"vmapinfo: error: {message}", sys.stderr.encoding), file=sys.stderr)
        return _ERROR
    except Exception:  # unforeseen, so shown whole; Python's own status, 1, would mean a finding
        traceback.print_exc()
        return _ERROR


@contextmanager
def _spinner(what: str, options: Namespace) -> Iterator[None]:
    """A spinner on a terminal. Whatever a model prints stays out of our output."""
    has_progress_bar = options.stats and "checkpoint" in map(source_kind, options.sources)
    with ExitStack() as stack:
        if sys.stderr.isatty() and not has_progress_bar:
            from rich.console import Console
            from rich.text import Text

            stack.enter_context(Console(stderr=True).status(Text(printable(what)), spinner="line"))
        stack.enter_context(redirect_stdout(sys.stderr))
        yield


@contextmanager
def _ignoring_broken_pipe() -> Iterator[None]:
    """Stays quiet when the reader has gone, as after ``| head``."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _diff(options: Namespace) -> int:
    with _spinner("comparing", options):
        sides = [_diff_subject(source, options) for source in options.sources]
        difference = diff(sides[0], sides[1], stats=options.stats, agents=options.agents)
    with _ignoring_broken_pipe():
        print(encodable(str(difference), sys.stdout.encoding))
    return _FOUND if difference else _OK


def _diff_subject(source: str, options: Namespace) -> Any:
    """A path or a model where possible: their weights compare exactly, a summary's roughly."""
    kind = source_kind(source)
    if kind == "checkpoint":
        return source
    if kind == "model" and options.stats and not (options.input_size or options.members):
        with built_model(source, options) as (model, _):
            return model
    return load_summary(source, options)


def _summary(options: Namespace) -> int:
    output = None if options.output in (None, "-") else writable_path(options.output)
    source = Path(re.sub(r"(?<=\.py):.*", "", options.sources[0])).expanduser()
    if output and output.exists() and source.exists() and output.samefile(source):
        raise InvalidInputError(f"-o would overwrite the source, {output}; choose another file")
    check_depth(options.depth)
    check_columns(options.columns)
    kind = options.format or (format_of(output) if output else "table")
    if kind == "png" and not output and sys.stdout.isatty():
        raise InvalidInputError("a PNG cannot be shown on a terminal; add -o picture.png")
    with _spinner(f"reading {options.sources[0]}", options):
        summary, batch_line = (_diagnosis(options), "") if options.diagnoses else _read(options)
        content = _content(summary, kind, options)
    with _ignoring_broken_pipe():
        if output:
            write_whole(output, content)
        elif kind == "table" and sys.stdout.isatty():
            summary.show(options.depth, options.columns, options.expand, not options.full)
        elif kind in _TEXT_FORMATS:
            sys.stdout.write(encodable(content.decode(), sys.stdout.encoding))
        else:
            sys.stdout.buffer.write(content)
        if batch_line:  # data on stdout stays readable to programs
            print(batch_line, file=sys.stdout if output or kind in _TEXT_FORMATS else sys.stderr)
    has_fault = options.diagnoses and any(note.code in FAULTS for note in summary.notes)
    return _FOUND if has_fault else _OK


def _diagnosis(options: Namespace) -> Summary:
    source = options.sources[0]
    if source_kind(source) != "model":
        raise InvalidInputError(
            f"diagnose runs a model, and {source} holds no code; name one such as model.py:build"
        )
    with built_model(source, options) as (model, arguments):
        return vmapinfo.diagnose(model, **arguments)


def _read(options: Namespace) -> tuple[Summary, str]:
    """The summary, and the line that answers --memory or --device."""
    has_card = options.device is not None and not options.device.startswith("cuda")
    if options.memory is None and not has_card:
        return load_summary(options.sources[0], options), ""
    with built_model(options.sources[0], options) as (model, arguments):
        summary = vmapinfo.summarize(model, stats=options.stats, **arguments)
        with warnings.catch_warnings(record=True) as caveats:
            warnings.simplefilter("always")
            try:
                batch = vmapinfo.largest_batch(model, memory=options.memory, **arguments)
            except InvalidInputError as error:
                if options.memory is not None:
                    raise
                return summary, f"No largest batch: {error}."  # only a plan was asked for
    work = "inference" if summary.backward_macs is None else "a training step"
    where = f"in {bytes_text(options.memory)}" if options.memory else f"on {options.device}"
    bound = "" if summary.memory and summary.memory.exact else "at most "
    said = [str(caveat.message) for caveat in caveats] if options.device else []
    return summary, "\n".join([f"Largest batch for {work} {where}: {bound}{batch:,}", *said])


def _content(summary: Summary, kind: str, options: Namespace) -> bytes:
    if kind == "tree":
        return f"{summary.tree(options.depth)}\n".encode()
    if kind == "table":
        text = summary.table(options.depth, options.columns, options.expand, not options.full)
        return f"{text}\n".encode()
    return render(summary, kind, options.depth, options.columns, options.expand)
