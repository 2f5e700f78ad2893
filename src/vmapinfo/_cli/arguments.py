"""The command line's options. Nothing here imports torch, so that --help is instant."""

from __future__ import annotations

import argparse
import ast
import re
from typing import Any, NoReturn

from vmapinfo import __version__
from vmapinfo._base.words import parse_bytes
from vmapinfo._summary.render.columns import COLUMNS

_FORMATS = ("table", "tree", "markdown", "csv", "json", "html", "dot", "svg", "png")
_FORMAT_ALIASES = {"md": "markdown", "txt": "table", "text": "table"}

_MODEL = (
    "model.py:name or package.module:name, where name is a model or a function or class that "
    "builds one"
)
_SOURCE = f"{_MODEL}; a checkpoint file or folder; or a saved summary.json"
_NO_TRAINING = {
    "backward": False,
    "time": False,
    **dict.fromkeys(("optimizer", "memory", "device", "accumulate")),
}
_EXAMPLES = """examples:
  vmapinfo model.py:build --input-size 8,3,4
  vmapinfo model.py:build --input-size 8,3,4 --optimizer adam --memory 24GB
  vmapinfo torch.nn:Linear --arg in_features=4 --arg out_features=2
  vmapinfo checkpoint.pt --agents 3 -o summary.html
  vmapinfo diff architecture.json model.py:build      (see vmapinfo diff --help)
  vmapinfo diagnose model.py:build --input-size 64,3,4"""
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"vmapinfo: error: {message} (see {self.prog} --help)\n")


def _shape(text: str) -> tuple[str | None, tuple[int, ...]]:
    key, _, sizes = text.rpartition("=")
    parts = re.split(r"\s*[,xX×*]\s*|\s+", sizes.strip().strip("()[]").strip().removesuffix(","))
    if not all(re.fullmatch(r"[0-9]+(_[0-9]+)*", part) and int(part) for part in parts):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a shape; write positive sizes like 8,3,4 or 8x3x4"
        )
    return key.strip() or None, tuple(map(int, parts))


def _keyword(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip().isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as n_agents=3")
    try:
        return name.strip(), ast.literal_eval(value.strip())
    except (ValueError, SyntaxError):
        return name.strip(), _CONSTANTS.get(value.strip().lower(), value)


def _names(text: str) -> list[str]:
    return text.replace(",", " ").replace("-", "_").split()


def _memory(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _add_training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--backward", action="store_true", help="count a training step: its MACs and peak memory")
    add("--time", action="store_true", help="run the model for real, and measure each layer's time")
    add(
        "--optimizer",
        metavar="NAME",
        help="the step's optimizer, such as adam, or module:name of a class or function; "
        "implies --backward",
    )
    add(
        "--memory",
        type=_memory,
        metavar="SIZE",
        help="also find the largest batch that fits in this much, such as 24GB",
    )
    add("--device", metavar="GPU", help='estimate the memory on "cuda", or a GPU such as A100')
    add(
        "--accumulate",
        type=int,
        metavar="N",
        help="add up the gradients of N batches for each step; implies --backward",
    )


def _add_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--arg",
        action="append",
        type=_keyword,
        default=[],
        metavar="NAME=VALUE",
        help="a keyword argument for building the model; repeat for more",
    )
    add(
        "--input-size",
        action="append",
        type=_shape,
        default=[],
        metavar="[KEY=]SHAPE",
        help="an input's shape, batch included, such as 8,3,4 or 8x3x4; repeat for more",
    )
    add("--members", type=int, metavar="N", help="the size of an ensemble in weights [N, in, out]")


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    _add_model_options(parser)
    add = parser.add_argument
    add("--agents", type=int, metavar="N", help="the number of agents that a checkpoint is for")
    add("--stats", action="store_true", help="read the weights, for each member's statistics")


def parse(argv: list[str]) -> argparse.Namespace:
    if argv[:1] == ["diff"]:
        parser = _Parser(
            prog="vmapinfo diff",
            description="Lists what differs. Exits 0 if nothing, 1 if something, 2 on an error.",
        )
        parser.add_argument("sources", nargs=2, metavar="SOURCE", help=_SOURCE)
        _add_source_options(parser)
        parser.set_defaults(**_NO_TRAINING)
        return parser.parse_args(argv[1:])
    if argv[:1] == ["diagnose"]:
        parser = _Parser(
            prog="vmapinfo diagnose",
            description="Runs a model forward and backward, and names the bugs that raise no "
            "error. Exits 0 if it finds none, 1 if it finds one, 2 on an error.",
        )
        parser.add_argument("sources", nargs=1, metavar="SOURCE", help=_MODEL)
        _add_model_options(parser)
        _add_output_options(parser)
        parser.set_defaults(**_NO_TRAINING, agents=None, stats=False, diagnoses=True)
        return parser.parse_args(argv[1:])
    parser = _Parser(
        prog="vmapinfo",
        description="Shows the layers and stacks in a PyTorch model, checkpoint or saved summary.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sources", nargs=1, metavar="SOURCE", help=_SOURCE)
    _add_source_options(parser)
    _add_training_options(parser)
    _add_output_options(parser)
    add("--version", action="version", version=f"vmapinfo {__version__}")
    parser.set_defaults(diagnoses=False)
    return parser.parse_args(argv)


def _add_output_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--depth", type=int, metavar="N", help="how many levels to show")
    add("--columns", type=_names, metavar="A,B", help=f"any of {', '.join(COLUMNS)}")
    add("--full", action="store_true", help="give every layer a row, instead of one screen")
    add("--expand", action="store_true", help="give every member its own rows")
    add(
        "--format",
        choices=_FORMATS,
        type=lambda name: _FORMAT_ALIASES.get(name, name),
        help="by default a table, or what the name after -o implies",
    )
    add("-o", "--output", metavar="FILE", help="write to a file instead of printing")
