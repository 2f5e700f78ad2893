import copy
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from nets import Holder, mlp, normed, team
from torch import nn

from vmapinfo import Summary, diff, summarize, summarize_checkpoint

STEPS = {"agent_networks.3.0": 5.0, "agent_networks.0.2": 1.0, "agent_networks.1.0": 0.01}


@pytest.fixture
def trained():
    torch.manual_seed(0)
    before = team(62, 4, agents=4, cells=(64,))
    after = copy.deepcopy(before)
    for path, length in STEPS.items():
        _, member, layer = path.split(".")
        for name, share in (("weight", 0.8), ("bias", 0.6)):
            values = after.params[layer, name].data[int(member)]
            step = torch.randn_like(values)
            values += step * (share * length / step.norm())
    return before, after


def distances(difference):
    return {change.path: change.distance for change in difference.changes}


@pytest.mark.parametrize("files", [0, 1, 2])
def test_models_and_files_give_exact_distances_largest_first(trained, tmp_path, files):
    sides = list(trained)
    for at in range(files):
        torch.save(sides[at].state_dict(), tmp_path / str(at))
        sides[at] = tmp_path / str(at)
    difference = diff(*sides, stats=True)
    assert list(distances(difference)) == list(STEPS)
    assert distances(difference) == pytest.approx(STEPS, rel=1e-4)
    assert all(change.exact for change in difference.changes)
    assert str(difference).startswith("~ agent_networks.3.0: values of weight, bias: moved by 5 (")
    assert not diff(*sides)


def test_stored_summaries_give_marked_estimates(trained):
    difference = diff(*(Summary.from_json(summarize(n, stats=True).to_json()) for n in trained))
    assert list(distances(difference)) == list(STEPS)
    assert distances(difference) == pytest.approx(STEPS, rel=0.35)
    assert all("≈" in str(change) and not change.exact for change in difference.changes)


@pytest.mark.parametrize("where", [(), (7,), (..., 7), (slice(None, None, 2),)])
def test_an_estimate_holds_for_regular_changes_of_a_large_weight(where):
    model = Holder(weight=nn.Parameter(torch.zeros(2048, 2048)))
    before = summarize(model, stats=True)
    part = model.weight.data[where]
    part += 1
    model.weight.data.neg_()
    moved = summarize(model, stats=True)
    model.weight.data.neg_()
    for old, length in ((before, 1), (moved, 2)):
        (change,) = diff(old, summarize(model, stats=True)).changes
        assert change.distance == pytest.approx(length * part.numel() ** 0.5, rel=0.35)


def test_without_a_sketch_the_distance_is_a_lower_bound():
    layer = nn.Linear(5, 5, bias=False)
    root = summarize(layer, stats=True).root
    weight = replace(root.weights[0], stats=replace(root.weights[0].stats, sketch=None))
    layer.weight.data += 2
    (change,) = diff(Summary(replace(root, weights=(weight,))), layer, stats=True).changes
    assert (change.distance, change.exact) == (pytest.approx(10), False)
    assert "≥ 10" in str(change)


def test_nans_come_first(trained, tmp_path):
    trained[1].params["2", "bias"].data[2, :3] = torch.nan
    first = diff(*trained, stats=True).changes[0]
    assert (first.path, first.distance) == ("agent_networks.2.2", math.inf)
    assert str(first).endswith("0 → 3 NaN or infinite")
    for name, net in zip("ab", trained, strict=True):
        torch.save(net.state_dict(), tmp_path / name)
    blind = diff(*(summarize_checkpoint(tmp_path / name) for name in "ab"))
    assert not blind
    assert str(blind).startswith("Values were not compared")


def test_a_counter_adds_nothing_to_a_distance():
    before = normed()
    after = copy.deepcopy(before)
    after[1].num_batches_tracked += 1000
    after[1].running_mean += 1
    assert distances(diff(before, after, stats=True)) == {"1": 2}


def test_weights_without_values_are_named():
    real, half = (Holder(a=nn.LayerNorm(2), b=nn.LayerNorm(2, device=d)) for d in ("cpu", "meta"))
    assert str(diff(real, half, stats=True)).startswith("Values were not compared for b.weight")


@pytest.mark.parametrize("as_file", [False, True])
def test_weights_of_another_dtype_are_named(as_file, tmp_path):
    net = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2))
    other = copy.deepcopy(net)
    other[0].half().weight.data.fill_(torch.nan)
    torch.save(other.state_dict(), tmp_path / "half.pt")
    text = str(diff(net, tmp_path / "half.pt" if as_file else other, stats=True))
    assert text.startswith("Values were not compared for 0.weight, 0.bias: the dtypes differ")


@pytest.mark.parametrize("store", [nn.ParameterList, nn.ParameterDict])
def test_a_stack_that_is_saved_under_other_names_than_its_templates(store, tmp_path):
    def run(self, x):
        stacked = self.store.values() if store is nn.ParameterDict else self.store
        call = lambda weights: torch.func.functional_call(self.base[0], weights, (x,))  # noqa: E731
        return torch.vmap(call)(dict(zip(named, stacked, strict=True)))

    named = torch.func.stack_module_state([mlp(6, 8, 2) for _ in range(3)])[0]
    pairs = [(name.replace(".", "_"), nn.Parameter(weight)) for name, weight in named.items()]
    weights = store(pairs if store is nn.ParameterDict else [weight for _, weight in pairs])
    model = Holder(run, store=weights, base=[mlp(6, 8, 2).to("meta")])
    torch.save(model.state_dict(), file := tmp_path / "own.pt")
    assert not diff(file, model)
    pairs[1][1].data[2, 0] += 0.5
    found = diff(model, file, stats=True, agents=3 if store is nn.ParameterList else None)
    assert [change.distance for change in found.changes] == [pytest.approx(0.5)]


def test_stored_summaries_need_no_torch(trained, tmp_path):
    for name, net in zip("ab", trained, strict=True):
        summarize(net, stats=True).save(tmp_path / f"{name}.json")
    code = (
        "import sys, pathlib, vmapinfo as vi\n"
        "sides = [vi.Summary.from_json(pathlib.Path(f).read_bytes()) for f in sys.argv[1:]]\n"
        "assert len(vi.diff(*sides).changes) == 3 and 'torch' not in sys.modules"
    )
    subprocess.run(
        [sys.executable, "-c", code, tmp_path / "a.json", tmp_path / "b.json"], check=True
    )


def test_the_released_sentences_stay_where_they_are_true(tmp_path):
    net = nn.Linear(2, 2)
    torch.save(net.state_dict(), file := tmp_path / "a.pt")
    assert "take both summaries with stats=True" in str(diff(summarize(net, stats=True), net))
    assert "Only names, shapes and dtypes" in str(diff(file, net))
    assert "Only names, shapes and dtypes" not in str(diff(file, net, stats=True))
