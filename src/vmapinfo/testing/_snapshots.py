"""Snapshots: summary JSON that stays the same from run to run, laid out for a pull request."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.files import writable_path, write_whole
from vmapinfo._summary.layer import Layer, Note
from vmapinfo._summary.serialize import FORMAT, check_size, to_document
from vmapinfo._summary.summary import Summary

# These begin a line, in this order, after an object's other keys. So does each object in them.
_ON_OWN_LINES = (
    *("version", "batch_size", "inactive_params", "totals", "notes", "teams", "root"),
    *("weights", "wiring", "steps", "children"),
)


def read_snapshot(path: Path) -> Summary | str:
    """The stored summary, or why there is none. A file that is not ours to replace is an error."""
    if not path.exists():
        return f"the snapshot {path} does not exist"
    if not path.is_file():
        raise InvalidInputError(f"{path} is not a file; give a name such as 'net.json'")
    check_size(path.stat().st_size)
    content = path.read_bytes()
    try:
        return Summary.from_json(content)
    except InvalidInputError as error:
        if content.strip() and FORMAT.encode() not in content:
            raise InvalidInputError(
                f"{path} is not a snapshot, and is left as it is; delete it, or choose another name"
            ) from None
        return f"the snapshot {path} cannot be read: {error}"


def write_snapshot(summary: Summary, path: Path) -> None:
    # Notes may name files and devices. Only this one changes how a summary is compared.
    notes = (Note("checkpoint", "", "read from a checkpoint."),) if summary.from_checkpoint else ()
    lasting = Summary(
        _lasting(summary.root),
        notes,
        batch_size=summary.batch_size,
        inactive_params=summary.inactive_params,
        teams=summary.teams,
    )
    text = _laid_out(to_document(lasting), "") + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(writable_path(path), text.encode(errors="backslashreplace"))


def _lasting(layer: Layer) -> Layer:
    """Without values, and the figures that depend on kernels.

    The rank of its call goes too, since one new layer would change that of all later ones.
    """
    return replace(
        layer,
        weights=tuple(replace(w, stats=None, batched_stats=None) for w in layer.weights),
        children=tuple(map(_lasting, layer.children)),
        order=None,
        output_stats=None,
        own_backward_macs=None,
        own_saved_bytes=None,
        own_nanoseconds=None,
        own_backward_nanoseconds=None,
        uncounted_backward_ops=(),
    )


def _laid_out(value: Any, indent: str) -> str:
    inner = indent + "  "
    if isinstance(value, list) and value and isinstance(value[0], dict):
        items = ",\n".join(inner + _laid_out(item, inner) for item in value)
        return f"[\n{items}\n{indent}]"
    if not isinstance(value, dict):
        return _one_line(value)
    facts = {key: item for key, item in value.items() if key not in _ON_OWN_LINES}
    lines = [_one_line(facts)[1:-1]] if facts else []
    lines += [f'"{key}": {_laid_out(value[key], inner)}' for key in _ON_OWN_LINES if key in value]
    return "{" + f",\n{inner}".join(lines) + "}"


def _one_line(value: Any) -> str:
    return json.dumps(value, allow_nan=False, ensure_ascii=False)
