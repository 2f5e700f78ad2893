"""``torch.distributed.checkpoint``: a pickled table of chunks, each saved with ``torch.save``."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod
from typing import Any

import torch
from torch import Tensor

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._checkpoint.formats import Format, Reader
from vmapinfo._checkpoint.io import Folder, Source, damaged
from vmapinfo._checkpoint.tensors import Box, computed, dtype_named, without_values
from vmapinfo._checkpoint.unpickle import Record, Skipped, load_records
from vmapinfo._summary.layer import Shape
from vmapinfo._values.blocks import fetch

_METADATA = re.compile(r"(__\d+)?\.metadata")  # ranks that save without collectives write one each
_RANK = re.compile(r"(^consolidated\.|[mp]p_rank_)\d+")  # as Llama and DeepSpeed name them
_EMBEDDING = re.compile(r"(emb\w*|wte)\.weight$")
_HEAD = re.compile(r"(head|output|decoder)\.weight$")


@dataclass
class _Chunk:
    """One rank's box of a tensor. ``source`` is None where an extension has transformed it."""

    offsets: Shape
    sizes: Shape
    source: Source | None
    reader: Reader

    @cached_property
    def tensor(self) -> Tensor:
        assert self.source is not None
        found = self.reader.read_file(self.source)
        if not isinstance(found, Tensor) or found.shape != self.sizes:
            raise damaged(self.source.name, "a chunk is not what .metadata says")
        return found


def _read_folder(folder: Folder, reader: Reader) -> Any:
    tables = [name for name in folder.names() if _METADATA.fullmatch(name) and folder.file(name)]
    if not tables and any(name.endswith(".distcp") for name in folder.names()):
        raise damaged(folder.path, "the hidden file .metadata is missing")
    if not tables:
        return NotImplemented
    described: dict[str, Record] = {}
    paths: dict[str, tuple[str | int, ...]] = {}
    sources: dict[tuple[str, Shape], Source | None] = {}
    boxes: dict[str, dict[Shape, Shape]] = defaultdict(dict)
    for name in tables:
        table = load_records(folder.require(name).stream()).state
        described |= table["state_dict_metadata"]
        paths |= table["planner_data"] if isinstance(table.get("planner_data"), dict) else {}
        for index, place in table["storage_data"].items():
            offsets = _shape(index.state.get("offset"))
            sources[index.state["fqn"], offsets] = _source(folder, place.state)
        for key, entry in table["state_dict_metadata"].items():
            for chunk in (entry.state or {}).get("chunks", ()):
                boxes[key][_shape(chunk.state["offsets"])] = _shape(chunk.state["sizes"])
    content: dict[Any, Any] = {}
    shapes: dict[str, Shape] = {}
    for key, entry in described.items():
        if entry.name.endswith("TensorStorageMetadata"):
            chunks = [
                _Chunk(at, sizes, sources[key, at], reader) for at, sizes in boxes[key].items()
            ]
            value: Any = _tensor(entry.state, chunks)
            shapes[key] = value.shape
        else:
            source = sources[key, ()]
            value = reader.read_file(source) if source else Skipped("transformed bytes")
        *steps, last = paths.get(key, (key,))
        branch = content
        for step in steps:
            branch = branch.setdefault(step, {})
        branch[last] = value
    _note_possible_ties(shapes, reader)
    return content


def _note_possible_ties(shapes: dict[str, Shape], reader: Reader) -> None:
    """The format saves a tied weight under each name, and most ties are of a language model."""
    embeddings = {shape: key for key, shape in shapes.items() if _EMBEDDING.search(key)}
    for key, shape in shapes.items():
        if _HEAD.search(key) and shape in embeddings:
            twice = f"If {key} was tied to {embeddings[shape]}, {prod(shape):,} params"
            reader.note("tied", f"this format forgets ties. {twice} are counted twice.")


def _shape(size: Record | None) -> Shape:
    return () if size is None else tuple(size.args[0])


def _source(folder: Folder, place: dict[str, Any]) -> Source | None:
    source = folder.require(place["relative_path"]).part(place["offset"], place["length"])
    return None if place.get("transform_descriptors") else source


def _tensor(entry: dict[str, Any], chunks: list[_Chunk]) -> Tensor:
    shape, properties = _shape(entry["size"]), entry["properties"].state
    saved_dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    dtype = dtype_named(saved_dtype.name)
    is_whole = sum(prod(chunk.sizes) for chunk in chunks) >= prod(shape)
    if is_whole and all(chunk.source for chunk in chunks):
        return computed(shape, dtype, partial(_assemble, chunks, dtype))
    return without_values(shape, dtype)


def _assemble(chunks: list[_Chunk], dtype: torch.dtype, box: Box) -> Tensor:
    values = torch.empty([side.stop - side.start for side in box], dtype=dtype, device="cpu")
    for chunk in chunks:
        here, there = [], []
        for side, offset, size in zip(box, chunk.offsets, chunk.sizes, strict=True):
            start, stop = max(side.start, offset), min(side.stop, offset + size)
            here.append(slice(start - side.start, stop - side.start))
            there.append(slice(start - offset, stop - offset))
        if all(side.start < side.stop for side in here):
            values[tuple(here)] = fetch(chunk.tensor[tuple(there)])
    return values


def _read_in_folder(folder: Folder, name: str, reader: Reader) -> Any:
    if name.endswith(".distcp"):
        raise InvalidInputError(
            f"{folder.path / name} is one rank's part of a distributed checkpoint; give its folder"
        )
    rank_free = _RANK.sub(r"\1", name)
    if rank_free != name and sum(_RANK.sub(r"\1", n) == rank_free for n in folder.names()) > 1:
        message = f"{name} is one of several ranks' files, and may hold only that rank's part."
        reader.note("uncounted-weights", message)
    return _read_folder(folder, reader) if _METADATA.fullmatch(name) else NotImplemented


TORCH_DISTRIBUTED = Format(read_folder=_read_folder, read_in_folder=_read_in_folder)
