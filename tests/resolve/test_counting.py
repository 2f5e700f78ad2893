import collections
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from nets import Holder, mlp, team
from oracles import codes, mlp_macs, snapshot
from tensordict import TensorDict
from torch import nn
from torch.ao import quantization

from vmapinfo import VmapinfoError, summarize
from vmapinfo._resolve.attributes import search_attributes

spans = st.builds(slice, st.integers(0, 5), st.integers(0, 6), st.integers(1, 3))
views = st.tuples(spans, spans, st.sampled_from(["plain", "transposed", "expanded"]))


def view_of(base, rows, columns, form):
    part = base[rows, columns]
    return {"plain": part, "transposed": part.T, "expanded": part.expand(3, -1, -1)}[form]


@given(st.lists(views, min_size=1, max_size=4), st.sampled_from(["cpu", "meta"]))
def test_views_of_one_storage_count_each_element_once(chosen, device):
    base, numbers = torch.zeros(6, 6, device=device), torch.arange(36).view(6, 6)
    model = nn.ParameterList(nn.Parameter(view_of(base, *view)) for view in chosen)
    distinct = {n for view in chosen for n in view_of(numbers, *view).flatten().tolist()}
    summary = summarize(model)
    assert (summary.params, summary.param_bytes) == (len(distinct), 4 * len(distinct))
    assert bool(summary.notes) == (len(distinct) != sum(p.numel() for p in model))


def test_an_alias_counts_where_it_trains():
    net = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    net[0].weight = nn.Parameter(net[1].weight.data, requires_grad=False)
    assert (summarize(net).params, summarize(net).trainable_params) == (16, 16)


def test_bytes_follow_each_dtype():
    assert (
        summarize(nn.Sequential(nn.Linear(3, 2).half(), nn.Linear(2, 1).double())).param_bytes
        == 8 * 2 + 3 * 8
    )


def test_a_meta_model_too_large_for_memory():
    summary = summarize(nn.Linear(10**6, 10**6, bias=False, device="meta"), input_size=(3, 10**6))
    assert (summary.params, summary.macs) == (10**12, 3 * 10**12)


def test_static_quantization():
    net = nn.Sequential(
        quantization.QuantStub(),
        nn.Conv2d(2, 4, 3),
        nn.Flatten(),
        nn.Linear(36, 5),
        quantization.DeQuantStub(),
    ).eval()
    net.qconfig = quantization.get_default_qconfig()
    net = quantization.prepare(net)
    net(torch.randn(2, 2, 5, 5))
    summary = summarize(quantization.convert(net), input_size=(3, 2, 5, 5))
    assert (summary.params, summary.trainable_params) == (76 + 185, 0)
    assert (summary.param_bytes, summary.macs) == (72 + 180 + 4 * 9, 3 * (9 * 72 + 180))
    assert set(codes(summary)) == {"quantized"}


def test_a_quantized_lstm():
    net = quantization.quantize_dynamic(nn.Sequential(nn.LSTM(3, 4)), {nn.LSTM})
    summary = summarize(net, input_size=(5, 2, 3))
    assert summary.params == 16 * 7 + 32
    assert summary.macs == 5 * 2 * 16 * 7


def test_unregistered_layers_come_with_the_cure():
    (note,) = summarize(Holder(layers=[nn.Linear(3, 2)])).notes
    assert (note.code, note.path) == ("unregistered", "layers")
    assert all(word in note.message for word in ("optimizer", "state_dict", "nn.ModuleList"))


def test_second_references_and_parents_add_nothing():
    child = nn.Linear(3, 2)
    parent = Holder(child=child, other=nn.Linear(5, 5), shortcuts=[child])
    vars(child)["parent"] = parent
    assert (summarize(parent).params, summarize(parent).notes) == (38, ())
    assert summarize(child).params == 8


def test_reference_cycles():
    model = Holder(lambda m, x: m.inner(x), inner=nn.Linear(3, 2))
    model.inner.add_module("outer", model)
    model.loop = []
    model.loop.append(model.loop)
    summary = summarize(model, torch.randn(1, 3))
    assert (summary.params, summary.macs) == (8, 6)
    assert "same as the model" in summary.tree()


def nested(levels):
    model = nn.Linear(2, 2)
    for _ in range(levels):
        model = nn.Sequential(model)
    return model


def test_nesting_up_to_the_limit_works_and_beyond_it_is_refused():
    summary = summarize(nested(100), torch.randn(1, 2))
    assert summary.macs == 4
    assert type(summary).from_json(summary.to_json()).to_json() == summary.to_json()
    assert all(
        "Linear" in getattr(summary, form)() for form in ("table", "tree", "to_html", "to_dot")
    )
    for levels in (101, 5000):
        with pytest.raises(VmapinfoError, match="deeper than 100"):
            summarize(nested(levels))


def test_too_many_modules_are_refused():
    leaf, model = nn.Identity(), nn.Module()
    for at in range(200_001):
        model._modules[str(at)] = twin = object.__new__(nn.Identity)
        twin.__dict__ = vars(leaf)
    with pytest.raises(VmapinfoError, match="200,000"):
        summarize(model)


def test_a_module_with_exponentially_many_paths_costs_little():
    model = nn.Linear(2, 2)
    for _ in range(60):
        model = Holder(lambda m, x: m.left(x), left=model, right=model)
    summary = summarize(model, torch.randn(1, 2))
    assert (summary.params, summary.macs, len(summary.layers())) == (6, 4, 121)
    assert summary[".".join(["right"] * 60)].type == "Linear"
    assert len(summary.tree().splitlines()) < 20_000


def test_summaries_from_several_threads():
    models = [
        (team(), (2, 3, 6), 6 * mlp_macs(6, 8, 2)),
        (mlp(300, 300), (100, 300), 100 * 300**2),
    ] * 12
    before = snapshot(models)
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda case: summarize(case[0], input_size=case[1]).macs, models))
    assert found == [macs for _, _, macs in models]
    assert snapshot(models) == before


def test_storages_without_an_address_are_not_ties():
    net = mlp(64, 64, 64)
    net.append(nn.Linear(64, 64, bias=False))
    net[3].weight = nn.Parameter(net[0].weight.detach())
    for weight in net.parameters():
        weight.untyped_storage().resize_(0)
    summary = summarize(net, stats=True)
    assert (summary.params, summary["3"].weights[0].tied_to) == (2 * 65 * 64, "0.weight")


def test_two_storages_around_the_same_memory_are_a_tie():
    array = torch.randn(10).numpy()
    first, second = (nn.Parameter(torch.from_numpy(part)) for part in (array[:7], array[4:]))
    assert summarize(Holder(first=first, second=second)).params == 10


Step = collections.namedtuple("Step", "observation reward")
ENTRIES = {
    "tensors": lambda t: t,
    "tuples": lambda t: (t, 1, [t.sum()]),
    "named tuples": lambda t: Step(t, 0.5),
    "dicts": lambda t: {"observation": t, "info": {"done": False}},
    "namespaces": lambda t: types.SimpleNamespace(observation=t),
    "tensordicts": lambda t: TensorDict({"observation": t}),
    "results with a graph": lambda t: t.clone().requires_grad_() * 2,
}


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("keep", [list, collections.deque, lambda x: dict(enumerate(x))])
def test_kept_data_is_not_searched_entry_by_entry(entry, keep):
    model = Holder(net=nn.Linear(6, 2), replay=keep(map(ENTRIES[entry], torch.zeros(2500, 6))))
    assert search_attributes(model, [("replay", model.replay)], set()) == []
    assert (summarize(model).params, summarize(model).notes) == (14, ())


@pytest.mark.parametrize(
    "hide",
    [
        lambda layer: layer,
        lambda layer: (0, {"deep": [layer]}),
        lambda layer: types.SimpleNamespace(layer=layer),
        lambda layer: lambda x: layer(x),
        lambda layer: list(layer.requires_grad_(False).parameters()),
        lambda layer: [weight.detach().requires_grad_() for weight in layer.parameters()],
        lambda layer: TensorDict.from_module(layer),
    ],
)
def test_weights_among_kept_data_are_found(hide):
    replay = [(row, 0.5) for row in torch.zeros(9000, 6)]
    replay[4321] = hide(nn.Linear(6, 2))
    summary = summarize(model := Holder(replay=replay))
    assert (summary.params, "unregistered" in codes(summary)) == (14, True)
    (found,) = search_attributes(model, [("replay", replay)], set())
    assert len(found.parts) <= 2000


def test_data_that_refers_to_itself_is_looked_at_once():
    grid = [[0.5] * 30_000] * 30_000
    grid[0].append(grid)
    assert summarize(Holder(net=nn.Linear(6, 2), grid=grid)).params == 14


def test_a_long_store_of_frozen_weights_is_not_taken_for_data():
    template = nn.Sequential(*(nn.Linear(1, 1, device="meta") for _ in range(1100)))
    weights = {key: torch.zeros(3, *own.shape) for key, own in template.named_parameters()}
    assert summarize(Holder(base=template, weights=weights))["base"].copies == 3
