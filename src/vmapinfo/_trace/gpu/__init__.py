"""Plans a run for a GPU that need not be there: CUDA's choices of kernels, and its allocator."""

from __future__ import annotations

import re
from enum import Enum
from typing import NamedTuple

import torch

from vmapinfo._base.errors import InvalidInputError

CONTEXT_BYTES = 900_000_000  # what the driver and the libraries take before any tensor
_AMPERE, _HOPPER = 80, 90
# Each card's compute capability, and the GiB that CUDA gives out of it, rounded down.
_CARDS = {
    "V100": (70, 31.7),
    "V100 16GB": (70, 15.7),
    "T4": (75, 14.5),
    "RTX 2080 Ti": (75, 10.5),
    "A100": (80, 79.1),
    "A100 40GB": (80, 39.3),
    "A10": (86, 21.9),
    "A40": (86, 44.3),
    "RTX A6000": (86, 47.4),
    "RTX 3060": (86, 11.6),
    "RTX 3080": (86, 9.6),
    "RTX 3090": (86, 23.5),
    "L4": (89, 21.9),
    "L40S": (89, 44.3),
    "RTX 4070": (89, 11.6),
    "RTX 4080": (89, 15.5),
    "RTX 4090": (89, 23.5),
    "H100": (90, 79.1),
    "H200": (90, 139.7),
    "B200": (100, 178.3),
    "RTX 5090": (120, 31.3),
}
_OTHER_NAMES = {"V100 32GB": "V100", "A100 80GB": "A100", "H100 80GB": "H100", "A10G": "A10"}


class Event(str, Enum):
    """What a plan notices, beside the names of its operators."""

    MOVE_TO_HOST = "move to the host"
    NO_ATTENTION_KERNEL = "no attention kernel"
    GPU_BRANCH = "asked for its device, and was told the GPU"
    CPU_BRANCH = "asked for its device, and was told the CPU"


class Gpu(NamedTuple):
    """The card that a plan is for."""

    name: str
    capability: int  # 86 is compute capability 8.6
    capacity: int | None  # bytes; None for a card that is only known by its generation
    takes_its_branches: bool = True  # False once the forward has failed on one of them

    @property
    def has_flash_attention(self) -> bool:
        return self.capability >= _AMPERE

    @property
    def is_hopper_or_later(self) -> bool:
        return self.capability >= _HOPPER

    @property
    def prefers_cudnn_attention(self) -> bool:
        return self.capability // 10 in (9, 10)

    @property
    def has_little_shared_memory(self) -> bool:
        """Too little for flash attention's backward over some wide heads."""
        return 86 <= self.capability <= 89 or self.capability // 10 == 12

    @property
    def cublas_workspace(self) -> int:
        """torch's default, which it keeps for each thread that multiplies."""
        return 8 * 4096 * 1024 if self.is_hopper_or_later else 2 * 4096 * 1024 + 8 * 16 * 1024

    @property
    def room(self) -> int | None:
        """What the allocator can reserve."""
        return None if self.capacity is None else self.capacity - CONTEXT_BYTES


def find_gpu(device: str | torch.device) -> Gpu:
    """The card of this name. "cuda" is the one that is present, or else any Ampere."""
    if not isinstance(device, (str, torch.device)):
        raise TypeError(f'device must be "cuda" or the name of a GPU, not {device!r}')
    if re.fullmatch(r"cuda(:\d+)?", str(device)):
        if not torch.cuda.is_available():
            return Gpu("an Ampere GPU", _AMPERE, None)
        card = torch.cuda.get_device_properties(torch.device(device).index)
        return Gpu(card.name, 10 * card.major + card.minor, card.total_memory)
    names = {_spelling(name): name for name in _CARDS}
    names |= {_spelling(other): name for other, name in _OTHER_NAMES.items()}
    if (name := names.get(_spelling(str(device)))) is None:
        raise InvalidInputError(
            f'there is no plan for the device {str(device)!r}. Choose "cuda" or one of '
            f"{', '.join(_CARDS)}; for the model's own device, leave device out"
        )
    capability, gibibytes = _CARDS[name]
    return Gpu(name, capability, int(gibibytes * 2**30))


def _spelling(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|sxm\d?|pcie|hbm\de?|[\W_]", "", name.lower())
