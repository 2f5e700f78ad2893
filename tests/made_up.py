"""Summaries written by hand, so that the renderers are tested on figures that we chose."""

from vmapinfo._summary.layer import Layer, Stack, Stats, Weight
from vmapinfo._summary.report import Memory, Moment, Team, TeamWeight
from vmapinfo._summary.summary import Summary


def stats_of(norms):
    count = len(norms)
    return Stats((0.0,) * count, (1.0,) * count, tuple(norms), (0,) * count, ("0",) * count)


def routed_step():
    """A training step of 2 agents, each with 4 experts of 6 params, of which a token uses 2."""
    agents = Stack(2, "agents")
    weight = Weight(
        "weight", (4, 3, 2), "float32", True, count=48, nbytes=192, stored=(2,),
        stats=stats_of([1.0, 2.0]), batched=Stack(4, "experts", active=2),
        batched_stats=stats_of([float(n) for n in range(8)]),
    )  # fmt: skip
    experts = Layer(
        "*", "team.*", "Experts", weights=(weight,), stacks=(agents,), calls=1, own_macs=300,
        order=1, behaviour=(), own_backward_macs=600, own_saved_bytes=80,
    )  # fmt: skip
    nothing = {"own_macs": 0, "own_backward_macs": 0, "own_saved_bytes": 0}
    team = Layer("team", "team", "ModuleList", children=(experts,), stack=agents, **nothing)
    root = Layer("", "", "Loss", children=(team,), order=0, result_keys=("loss",), **nothing)
    peak = Moment("backward", "team.*", 1000)
    at_peak = (("weights", 192), ("inputs", 60), ("saved", 80), ("gradients", 192))
    memory = Memory(
        1000, 192, 60, 80, 192, 384, (*at_peak, ("optimizer", 384), ("temporary", 92)), peak,
        (Moment("forward", "team.*", 716), peak, Moment("optimizer step", "", 828)),
    )  # fmt: skip
    found = Team(
        "team", "team.*", (agents, weight.batched), 6, 48, (TeamWeight("team.*.weight", 0),)
    )
    return Summary(root, memory=memory, batch_size=(5,), inactive_params=24, teams=(found,))
