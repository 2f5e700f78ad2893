"""``summarize_checkpoint``."""

from __future__ import annotations

import os
from typing import Any

from vmapinfo._api.freeze import Measurements, freeze
from vmapinfo._checkpoint.io import parsing
from vmapinfo._checkpoint.open import Saved, open_saved
from vmapinfo._checkpoint.optimizer import broken_saved_moments
from vmapinfo._members.find.finder import find_teams
from vmapinfo._members.health import health_notes, moment_notes
from vmapinfo._summary.summary import Summary
from vmapinfo._values.blocks import has_values
from vmapinfo._values.progress import progress
from vmapinfo._values.stats import measure


def summarize_checkpoint(
    file: str | os.PathLike[str],
    *,
    agents: int | None = None,
    stats: bool = False,
    members: int | None = None,
) -> Summary:
    """The layers, shapes, counts and stacks in saved weights. Nothing in them is imported or run.

    Args:
        file: a ``torch.save``, TorchScript, safetensors, .npz or Stable-Baselines3 file, a Hugging
            Face folder or index, a saved TensorDict, or what torch.distributed.checkpoint or
            torchrl.checkpoint wrote. The model is found inside a training checkpoint. A whole
            pickled model also shows its layers' types, and needs none of its code.
        agents: how many agents its nets are for, which a file does not say.
        stats: reads the values, a block at a time, and adds each member's statistics. NaNs in
            an optimizer's moments are found too.
        members: how many members its weights such as [E, in, out] have.

    Raises:
        FileNotFoundError: there is no such file.
        ValueError: it is damaged or no checkpoint.

    Example:
        >>> import torch
        >>> from torchrl.modules import MultiAgentMLP
        >>> net = MultiAgentMLP(6, 2, 3, centralized=False, share_params=False, num_cells=[8])
        >>> torch.save(net.state_dict(), "team.pt")
        >>> summarize_checkpoint("team.pt", agents=3).teams[0].params_each
        74
    """
    return summarize_saved(open_saved(file, agents), stats, members)


def summarize_saved(saved: Saved, stats: bool, members: int | None = None) -> Summary:
    teams = find_teams(saved.root, members=members)
    found, moments = Measurements(batched=teams.batched), list[Any]()
    if stats:
        sliced = teams.member_slots(saved.slots)
        tensors = [s.tensor for s in (*saved.slots, *sliced) if s.count and has_values(s)]
        tensors += [tensor for each in saved.optimizers for *_, tensor in each.moments()]
        with progress(f"reading {saved.path.name}", sum(t.nbytes for t in tensors)) as advance:
            whole, by_member = measure(saved.slots, advance), measure(sliced, advance)
            found = found._replace(stats=whole, batched_stats=by_member)
            for each in saved.optimizers:
                moments += broken_saved_moments(each, saved.slots, advance)
    with parsing(saved.path):  # a pickled layer's attributes may be anything
        root = freeze(saved.root, found)
    health = [*health_notes(root, teams.teams), *moment_notes(moments, sliced)] if stats else []
    notes = (*health, *saved.notes, *teams.notes())
    return Summary(root, notes, teams=tuple(team.frozen() for team in teams.teams))
