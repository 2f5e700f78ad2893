"""Takes the tensors out of a forward's arguments, and puts others in their place."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from vmapinfo._base.errors import InvalidInputError
from vmapinfo._compat.containers import ATOMS, attributes_of, contents
from vmapinfo._compat.tensordicts import is_tensor_collection, is_tensordict, tensordict_items
from vmapinfo._isolate.copier import Copier
from vmapinfo._resolve.describe import key_text
from vmapinfo._summary.layer import free_name
from vmapinfo._trace.inputs import Inputs

Tensors = dict[str, Tensor]
Path = tuple[Any, ...]


@dataclass
class TensorInput:
    """Stands for a tensor among the arguments."""

    name: str

    def build(self, tensors: Tensors) -> Any:
        return tensors[self.name]


@dataclass
class TensorDictInput:
    """Stands for a TensorDict among the arguments."""

    keys: dict[str, Any] = field(default_factory=dict)  # by their names in the file
    # How many batch dimensions it has, under (), and each group in it, under its key.
    batch_dims: dict[Path, int] = field(default_factory=dict)
    constants: dict[Any, Any] = field(default_factory=dict)
    tensorclass: Any = None

    def build(self, tensors: Tensors) -> Any:
        from tensordict import TensorDict

        entries = {key: tensors[name] for name, key in self.keys.items()}
        data = TensorDict(entries, next(iter(entries.values())).shape[: self.batch_dims[()]])
        for key, tensor in entries.items():
            if (dims := self.batch_dims.get(_group(key), 0)) > data.batch_dims:
                data.get(_group(key)).batch_size = tensor.shape[:dims]
        for key, value in self.constants.items():
            data.set_non_tensor(key, value)
        return self.tensorclass.from_tensordict(data) if self.tensorclass else data


class Arguments:
    """A forward's arguments, with a name in the place of each tensor. All else is constant.

    A tensor is named after the keyword and the keys that lead to it. Those without any are
    numbered, and so are the ``unnamed`` keywords. ``wanted`` has the keys that the model reads from
    its first argument, if that is a TensorDict.
    """

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], wanted: list[Any], unnamed: Path = ()
    ) -> None:
        self.tensors: Tensors = {}
        paths: list[Path] = []
        for part in (args, kwargs):
            _replace(part, lambda x, path: paths.append(path) if isinstance(x, Tensor) else None)
        count = sum(not path or path[0] in unnamed for path in paths)
        numbers = iter(numbered("input", count))

        def take_out(value: Any, path: Path) -> Any:
            if isinstance(value, Tensor):
                is_named = path and path[0] not in unnamed
                return TensorInput(self._add(path if is_named else (next(numbers),), value))
            if is_tensor_collection(value):
                is_first = args and value is args[0]
                return self._take_tensordict(value, path, list(wanted) if is_first else [])
            return None

        self.template = _replace(args, take_out), _replace(kwargs, take_out)
        first = self.template[0][0] if args else None
        self.tensordict = first if isinstance(first, TensorDictInput) else TensorDictInput()

    def build(self, tensors: Tensors) -> Inputs:
        """New arguments, which hold these tensors."""

        def put_in(value: Any, _: Path) -> Any:
            is_input = isinstance(value, (TensorInput, TensorDictInput))
            return value.build(tensors) if is_input else None

        return Inputs(*(_replace(part, put_in) for part in self.template))

    def _add(self, path: Path, tensor: Tensor) -> str:
        name = free_name(key_text(path), self.tensors)
        self.tensors[name] = tensor
        return name

    def _take_tensordict(self, value: Any, path: Path, wanted: list[Any]) -> TensorDictInput | None:
        data = value if is_tensordict(value) else value.to_tensordict(retain_none=False)
        place = TensorDictInput(tensorclass=None if data is value else type(value))
        place.batch_dims[()] = max(data.batch_dims, 1)
        for key in wanted or list(data.keys(True)):
            entry = data.get(key, None)
            if isinstance(entry, Tensor):
                place.keys[self._add((*path, key), entry)] = key
                if group := _group(key):
                    place.batch_dims[group] = data.get(group).batch_dims
            elif entry is not None and not is_tensor_collection(constant := data[key]):
                place.constants[key] = constant
            elif entry is not None and wanted:  # the model reads all that lies below this key
                steps = key if isinstance(key, tuple) else (key,)
                wanted += [(*steps, below) for below, _ in tensordict_items(entry)]
        if wanted and not place.keys:
            raise InvalidInputError(
                f"the input has none of the keys that the model reads: {wanted}"
            )
        return place if place.keys else None


def numbered(word: str, count: int) -> list[str]:
    return [word] if count == 1 else [f"{word}_{at}" for at in range(count)]


def _group(key: Any) -> Path:
    return key[:1] if isinstance(key, tuple) and len(key) > 1 else ()


def _replace(
    value: Any, change: Callable[[Any, Path], Any], path: Path = (), above: tuple[int, ...] = ()
) -> Any:
    """A copy with what ``change`` gives for each part, where that is not None.

    The copier alone would not do: a tensor that the example has twice is two inputs.
    """
    if type(value) in ATOMS or id(value) in above:
        return value
    if (changed := change(value, path)) is not None:
        return changed
    if callable(value) or isinstance(value, Tensor) or is_tensor_collection(value):
        return value
    is_sequence = isinstance(value, (list, tuple, deque))
    listed, fields = contents(value), getattr(value, "_fields", None) if is_sequence else None
    parts = {}
    for key, part in attributes_of(value).items() if listed is None else listed:
        step = (fields[key],) if fields else () if is_sequence and not path else (key,)
        parts[key] = _replace(part, change, (*path, *step), (*above, id(value)))
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts.values())
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return parts
    duplicate = Copier(lambda tensor: tensor).copy(value)
    for key, part in parts.items() if duplicate is not value else ():
        if is_sequence or isinstance(value, Mapping):
            duplicate[key] = part
        else:
            object.__setattr__(duplicate, key, part)
    return duplicate
