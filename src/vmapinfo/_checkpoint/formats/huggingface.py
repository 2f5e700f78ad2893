"""Hugging Face: a model's folder, its shards and their index, and its models' buffers."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch import Tensor

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._base.words import listed
from vmapinfo._checkpoint.formats import Format, Reader
from vmapinfo._checkpoint.io import Folder, natural_key
from vmapinfo._summary.layer import free_name

_SHARD = re.compile(r"(.*)-(\d{1,6})-of-(\d{1,6})(\..*)")
_INDEX = re.compile(r".*\.index(\.\w+)?\.json")
_WEIGHTS = re.compile(r"[^.].*\.safetensors|(\w*pytorch|adapter)_model.*\.bin")
_ANY_WEIGHTS = re.compile(
    r"(?!training_args|optimizer|scheduler|scaler|sampler|rng_state|random_states|tokenizer)"
    r".*\.(safetensors|bin|pth?|ckpt|pkl|npz|gguf|onnx|h5|msgpack|distcp)"
)
_NUMBERED = re.compile(r"model_\d+")
_STEM = re.compile(r"(adapter_|diffusion_)?model|model_\d+")  # accelerate numbers several models
_OPTIMIZER = re.compile(r"(optimizer(_\d+)?)\.(pt|bin)")
_WEIGHTLESS = re.compile(r"Tokenizer|Scheduler|Processor|Extractor|Guid|Pooling|Normalize|Dropout")
_ADAPTER = "this is an adapter; the model that it adapts is elsewhere."


def _read_folder(folder: Folder, reader: Reader) -> Any:
    components = _components(folder)
    chosen = {}
    if components is None or "" in components:
        chosen = {stem: _best(folder, files) for stem, files in _models_in(folder).items()}
    if components is None and chosen.keys() <= {"adapter_model"}:
        components = {name: "" for name in folder.names() if _is_named_adapter(folder, name)}
    parts = {stem: _read_model(folder, name, reader) for stem, name in chosen.items()}
    for name, kind in (components or {}).items():
        if name and (part := _read_component(folder, name, kind, reader)) is not NotImplemented:
            parts[free_name(name, parts)] = part
    if not parts:
        return NotImplemented
    read = {*chosen.values(), *(components or ())}
    read.update(shard for name in chosen.values() for shard in _shards(folder, name))
    names = [name for name in folder.names() if name not in read]
    files = (file for name in names for file in _weight_files(folder, name))
    if unread := [file for file in files if file not in read]:
        reader.note("left-out", f"not read, and not counted: {listed(unread, 20)}.")
    numbered = list(filter(_NUMBERED.fullmatch, chosen))
    if numbered and not folder.file("random_states_0.pkl"):  # which accelerate always writes
        message = f"counted as further models, but may be snapshots of one: {listed(numbered)}."
        reader.note("presumed-params", message)
    if list(parts) == ["adapter_model"]:
        reader.note("uncounted-weights", _ADAPTER)
    for found in filter(None, map(_OPTIMIZER.fullmatch, names)):
        try:
            optimizer = reader.read_file(folder.require(found[0]))
            parts[free_name(found[1], parts)] = _without_order(optimizer)
        except InvalidInputError as error:
            reader.note("left-out", f"an optimizer was not read: {error}.")
    return parts if len(parts) > 1 else parts.popitem()[1]


def _components(folder: Folder) -> dict[str, str] | None:
    """The class in each subfolder that a pipeline lists; "" is the folder itself."""
    if source := folder.file("model_index.json"):  # diffusers
        entries = ((name, value) for name, value in source.json().items() if type(value) is list)
        found = {name: value[1] for name, value in entries if list(map(type, value)) == [str, str]}
        found = {each: kind for name, kind in found.items() for each in _nets(folder, name, kind)}
    elif source := folder.file("modules.json"):  # sentence-transformers
        found = {module["path"]: module["type"] for module in source.json() or ()}
    else:
        return None
    return found or {"": "", **{name: "" for name in folder.names() if _has_weights(folder, name)}}


def _nets(folder: Folder, name: str, kind: str) -> list[str]:
    """A MultiControlNetModel or MultiAdapter saves its further nets beside the listed folder."""
    further = re.compile(rf"{re.escape(name)}(_\d+)+")
    others = filter(further.fullmatch, folder.names()) if kind.startswith("Multi") else ()
    return [name, *sorted(others, key=natural_key)]


def _is_named_adapter(folder: Folder, subfolder: str) -> bool:
    """PEFT saves each in a subfolder. A snapshot has a model card or a trainer's state too."""
    try:
        names = set(folder.folder(subfolder).names())
    except (InvalidInputError, OSError):
        return False
    return "adapter_config.json" in names and not names & {"README.md", "trainer_state.json"}


def _read_component(folder: Folder, name: str, kind: str, reader: Reader) -> Any:
    try:
        part = _read_folder(folder.folder(name), reader)
        if part is not NotImplemented or _WEIGHTLESS.search(kind):
            return part
        reason = "its weights are missing from the folder"
    except InvalidInputError as error:
        reason = str(error)
    reader.note("uncounted-weights", f"{name} is not counted: {reason}.")
    return NotImplemented


def _is_of_weights(name: str) -> bool:
    is_index = _INDEX.fullmatch(name) and re.match(r"[^.].*\.(safetensors|bin)\.", name)
    return bool(is_index or _WEIGHTS.fullmatch(name))


def _has_weights(folder: Folder, subfolder: str) -> bool:
    try:
        return any(map(_is_of_weights, folder.folder(subfolder).names()))
    except (InvalidInputError, OSError):
        return False


def _weight_files(folder: Folder, path: str) -> Iterator[str]:
    """The files at or below a path that may hold weights. Links may lead in a circle."""
    name = path.rpartition("/")[2]
    if name.startswith(".") or path.count("/") > 6:
        return
    with suppress(InvalidInputError, OSError):
        if inside := folder.folder(path).names():
            for each in inside:
                yield from _weight_files(folder, f"{path}/{each}")
        elif _is_of_weights(name) or _ANY_WEIGHTS.fullmatch(name):
            yield path


def _without_order(optimizer: Any) -> Any:
    """safetensors sorts its keys, so a param's place in its group does not tell its name."""
    if isinstance(optimizer, dict):
        for group in optimizer.get("param_groups", ()):
            if "param_names" not in group:
                group["params"] = []
    return optimizer


def _models_in(folder: Folder) -> dict[str, list[str]]:
    """Each model's alternatives (a whole file, an index or a shard), in from_pretrained's order."""
    with suppress(InvalidInputError, ValueError, KeyError, TypeError):  # most name no file
        if isinstance(named := folder.require("config.json").json()["transformers_weights"], str):
            return {"adapter_model" if named == "adapter_model.bin" else "model": [named]}
    models: dict[str, list[str]] = {}
    for name in sorted(filter(_is_of_weights, folder.names()), key=_preference):
        whole = _whole_name(name).replace("pytorch_", "")
        stem = whole.partition(".")[0]
        if not _STEM.fullmatch(stem):
            stem = re.sub(r"\.(safetensors|bin|fp16|bf16|fp32|non_ema)", "", whole)
        models.setdefault(stem, []).append(name)
    if "model" in models:
        models.pop("diffusion_model", None)
    known = {stem: files for stem, files in models.items() if _STEM.fullmatch(stem)}
    numbered = set(filter(_NUMBERED.fullmatch, known))
    if numbered != {f"model_{at + 1}" for at in range(len(numbered))}:  # snapshots, by their step
        known = {stem: files for stem, files in known.items() if stem not in numbered}
    indexed = {stem: files for stem, files in models.items() if any(map(_INDEX.fullmatch, files))}
    return known or next((found for found in (indexed, models) if len(found) == 1), {})


def _whole_name(name: str) -> str:
    return re.sub(r"\.index|\.json$", "", _SHARD.sub(r"\1\4", name))


def _preference(name: str) -> tuple[int, ...]:
    """A variant, such as model.fp16.safetensors, has one more dot."""
    steps = _whole_name(name).split(".")
    # transformers looks for a whole file first, and diffusers for an index.
    is_second = bool(_INDEX.fullmatch(name)) != name.startswith("diffusion_")
    return len(steps), "bin" in steps, bool(_SHARD.fullmatch(name)), is_second


def _best(folder: Folder, names: list[str]) -> str:
    """The first alternative that is all there, or else that is there in part."""
    present = set(folder.names())
    in_part = []
    for name in names:
        with suppress(InvalidInputError):
            if present.issuperset(shards := _shards(folder, name)):
                return name
            if present.intersection(shards):
                in_part.append(name)
    return (in_part or names)[0]


def _shards(folder: Folder, name: str) -> list[str]:
    """The files that make up a model, given its index or any one of them."""
    if _INDEX.fullmatch(name):
        return sorted(set(_weight_map(folder, name).values()), key=natural_key)
    if not (shard := _SHARD.fullmatch(name)):
        return [name]
    stem, number, total, ending = shard.groups()
    first = 0 if folder.file(f"{stem}-{0:0{len(number)}}-of-{total}{ending}") else 1
    numbers = range(first, int(total) + 1)
    return [f"{stem}-{at:0{len(number)}}-of-{total}{ending}" for at in numbers]


def _weight_map(folder: Folder, name: str) -> dict[str, str]:
    index = folder.require(name).json()
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise InvalidInputError(f"{folder.path / name} is no index of shards: it has no weight_map")
    return dict(index["weight_map"])


def _read_model(folder: Folder, name: str, reader: Reader) -> Any:
    if (shards := _shards(folder, name)) == [name]:
        return reader.read_file(folder.require(name))
    where = _weight_map(folder, name) if _INDEX.fullmatch(name) else {}
    sources = {shard: folder.file(shard) for shard in shards}
    missing = [shard for shard, source in sources.items() if source is None]
    if len(missing) == len(shards):
        raise InvalidInputError(
            f"the shards that {folder.path / name} lists are not beside it. If the model was "
            "saved again, give its folder; or else copy them there."
        )
    content: dict[str, Any] = {}
    for source in filter(None, sources.values()):
        content |= reader.read_file(source)
    if missing := missing or [key for key in where if key not in content]:
        reader.note("uncounted-weights", f"missing from the folder: {listed(missing)}.")
    return {key: content[key] for key in sorted(content, key=natural_key)}


def _read_in_folder(folder: Folder, name: str, reader: Reader) -> Any:
    if _INDEX.fullmatch(name):
        return _read_model(folder, name, reader)
    shard = _SHARD.fullmatch(name)
    if (shard and int(shard[3]) > 1) or _is_indexed_with_others(folder, name):
        message = f"{name} is one of several shards. For the whole model, give its folder."
        reader.note("uncounted-weights", message)
    elif name.startswith("adapter_model."):
        reader.note("uncounted-weights", _ADAPTER)
    return NotImplemented


def _is_indexed_with_others(folder: Folder, name: str) -> bool:
    try:
        maps = [_weight_map(folder, index) for index in folder.names() if _INDEX.fullmatch(index)]
    except (InvalidInputError, OSError):  # the fault of a neighbour is none of this file's
        return False
    return any({name} < set(where.values()) for where in maps)


def is_mask_or_table(name: str, tensor: Tensor, siblings: dict[str, Tensor]) -> bool:
    """Older models saved their causal masks and rotary tables."""
    if name == "bias" and "weight" not in siblings and tensor.dim() == 4:
        return tensor.shape[:3] == (1, 1, tensor.shape[3])
    return name in ("masked_bias", "inv_freq", "cos_cached", "sin_cached", "final_logits_bias")


HUGGING_FACE = Format(read_folder=_read_folder, read_in_folder=_read_in_folder)
