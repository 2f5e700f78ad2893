import shutil
import sys
from collections import OrderedDict
from pathlib import Path
from xml.etree import ElementTree

import networkx
import pytest
import torch
from made_up import routed_step
from nets import Holder, mlp, observations, policy, team
from torch import nn
from zoo import ZOO

from vmapinfo import Summary, VmapinfoError, summarize

pygraphviz = pytest.importorskip("pygraphviz")


def parsed(summary, depth=None):
    return pygraphviz.AGraph(string=summary.to_dot(depth))


def edges(summary, depth=None):
    def name(node):
        return node.attr["label"].split("\\n")[0].split(":")[0]

    graph = parsed(summary, depth)
    return {(name(source), name(target)) for source, target in graph.edges()}


def test_branches_and_skip_connections_are_true():
    def run(m, x):
        hidden = m.stem(x)
        out = m.right(m.same(hidden))
        out += hidden
        return m.head(torch.cat([out, m.left(x)], 1).relu())

    parts = {name: nn.Linear(4, 4) for name in ("stem", "left", "right")}
    model = Holder(run, head=nn.Linear(8, 1), same=nn.Identity(), **parts)
    joint = "add, cat, relu"
    for rows in (2, 10_000):
        assert edges(summarize(model, input_size=(rows, 4))) == {
            ("input", "stem"),
            ("input", "left"),
            ("stem", "right"),  # nothing tells who read the Identity's result
            ("stem", joint),
            ("right", joint),
            ("left", joint),
            (joint, "head"),
            ("head", "output"),
        }


def test_writing_into_a_slice_carries_the_flow():
    def run(m, x):
        out = torch.zeros(2, 4)
        out[:, :2], out[:, 2:] = m.a(x), m.b(x)
        return out

    found = edges(summarize(Holder(run, a=nn.Linear(3, 2), b=nn.Linear(3, 2)), torch.randn(2, 3)))
    assert {("a", "setitem"), ("b", "setitem"), ("setitem", "output")} <= found


def test_depth_closes_layers():
    summary = summarize(nn.Sequential(mlp(4, 4, 4), mlp(4, 4, 2)), input_size=(1, 4))
    assert edges(summary, 1) == {("input", "0"), ("0", "1"), ("1", "output")}


def test_edges_carry_shapes_and_keys():
    graph = parsed(summarize(policy(team(6, 4)), observations(5, 3)))
    assert any("loc [5, 3, 2]" in edge.attr["label"] for edge in graph.edges())
    assert {"observation", "action"} <= {node.attr["label"] for node in graph.nodes()}


def test_a_stack_is_one_box_whose_look_tells_its_kind():
    def box(**options):
        graph = parsed(summarize(team(**options), input_size=(1, options.get("agents", 3), 6)))
        (cluster,) = graph.subgraphs()
        assert len(graph.nodes()) == 5
        return {name: cluster.graph_attr[name] for name in ("label", "fillcolor", "penwidth")}

    assert "200 agents × MLP" in box(agents=200)["label"]
    looks = {
        (b["fillcolor"], b["penwidth"])
        for b in (box(share=s, central=c) for s in (0, 1) for c in (0, 1))
    }
    assert len(looks) == 4


def test_without_inputs_only_containment_is_drawn():
    assert edges(summarize(mlp(2, 3, 2))) == {("Sequential", name) for name in "012"}


@pytest.mark.parametrize(
    "name", ["loss_sac_of_teams", "loss_ppo_with_shared_trunk", "transformer_encoder_with_padding"]
)
def test_pictures_render(name, tmp_path):
    case = ZOO[name](2)
    summarize(case.model, *case.inputs).save(tmp_path / "a.png")
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_names_stay_text(tmp_path):
    name = '<b>"x" &lt; \\N \\l}\\'
    summarize(nn.ModuleDict({name: nn.ReLU()})).save(tmp_path / "a.svg")
    assert f"{name}: ReLU" in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()


def test_without_graphviz_the_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.raises(VmapinfoError, match=r"\[graph\]"):
        summarize(team()).save(tmp_path / "a.svg")


def test_a_very_long_name_still_draws(tmp_path):
    if not shutil.which("dot"):
        pytest.importorskip("pygraphviz")
    model = nn.Sequential(OrderedDict({"name" * 20_000: nn.Linear(2, 2)}))
    for summary in (summarize(model), summarize(model, input_size=(1, 2))):
        summary.save(tmp_path / "a.png")
        assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_repeats_of_a_block_are_one_node():
    blocks = (nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(30))
    source = summarize(nn.Sequential(*blocks), input_size=(1, 2)).to_dot()
    assert source.count("Linear") == 1
    assert "0-29: 30 × Sequential" in source
    assert "29 more, alike" in source
    assert source.count("->") == 4


def test_a_deep_model_folds_as_its_overview_does_unless_a_depth_is_given():
    blocks = (mlp(n, n, n + 1) for n in range(2, 42))
    summary = summarize(nn.Sequential(*blocks), input_size=(1, 2))
    graph = parsed(summary)
    assert len([node for node in graph.nodes() if node.attr["shape"] != "oval"]) <= 30
    assert len(graph.edges()) == len(graph.nodes()) - 1  # still one chain
    assert "others" in summary.to_dot()
    assert summary.to_dot(depth=2).count("Linear") == 80


def is_acyclic(summary):
    graph = parsed(summary)
    return networkx.is_directed_acyclic_graph(networkx.DiGraph(graph.edges()))


def arrows(summary):
    """The first line of each arrow's ends, and its own label."""
    graph = parsed(summary)
    return [
        (*(end.attr["label"].split("\\n")[0] for end in edge), edge.attr["label"].strip())
        for edge in graph.edges()
    ]


@pytest.mark.parametrize("more_layers", [0, 40])
def test_a_reused_layer_is_drawn_for_each_call_with_or_without_a_row(more_layers):
    def run(m, x):
        return m.rest(m.act(m.b(m.act(m.a(x)))))

    rest = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(2, 3 + more_layers)))
    model = Holder(run, a=nn.Linear(2, 3), b=nn.Linear(3, 2), act=nn.ReLU(), rest=rest)
    summary = summarize(model, input_size=(1, 2))
    assert summary.to_dot().count("ReLU") == 2
    assert is_acyclic(summary)


def test_a_function_between_layers_is_drawn_and_arrows_have_the_shape_that_leaves():
    def run(m, x):
        return m.b(nn.functional.gelu(m.a(x)).flatten(1))

    model = Holder(run, a=nn.Linear(3, 4), b=nn.Linear(8, 1))
    assert sorted(arrows(summarize(model, input_size=(5, 2, 3)))) == [
        ("a: Linear(3, 4)", "gelu", "[5, 2, 4]"),
        ("b: Linear(8, 1)", "output", "[5, 1]"),
        ("gelu", "b: Linear(8, 1)", "[5, 2, 4]"),
        ("input", "a: Linear(3, 4)", "[5, 2, 3]"),
    ]


def test_what_a_layer_cuts_from_its_input_does_not_pass_it_by():
    found = arrows(summarize(policy(team(6, 4)), observations(5, 3)))
    leaving = [arrow[1:] for arrow in found if "Linear(8, 4)" in arrow[0]]
    assert leaving == [("NormalParamExtractor", "[5, 4]")]
    assert ("NormalParamExtractor", "loc", "[5, 3, 2]") in found


def test_a_function_in_a_stack_has_one_members_shape():
    def block():
        return Holder(lambda m, x: m.b(m.a(x).relu()), a=nn.Linear(6, 7), b=nn.Linear(7, 6))

    found = arrows(summarize(team(activation_class=block, cells=(6,)), input_size=(5, 3, 6)))
    assert ("relu", "b: Linear(7, 6)", "[5, 7]") in found


@pytest.mark.parametrize("between", [nn.Dropout().eval(), nn.ReLU(inplace=True)], ids=str)
def test_a_layer_that_returns_its_input_stays_in_a_chain(between):
    summary = summarize(nn.Sequential(nn.Linear(2, 2), between, nn.Linear(2, 2)), torch.ones(1, 2))
    assert edges(summary) == {("input", "0"), ("0", "1"), ("1", "2"), ("2", "output")}


def test_lists_that_take_turns_make_no_loop():
    def run(m, x):
        for conv, up in zip(m.convs, m.ups, strict=True):
            x = up(conv(x).relu())
        return x

    convs = nn.ModuleList(mlp(n, 50, 50, 50, 50, 50, 50, n) for n in range(2, 6))
    ups = nn.ModuleList(nn.Linear(n, n + 1) for n in range(2, 6))
    summary = summarize(Holder(run, convs=convs, ups=ups), input_size=(1, 2))
    assert is_acyclic(summary)
    assert ("ups.3", "output") in edges(summary)


def test_functions_between_alike_layers_fold_with_them():
    def run(m, x):
        for layer in m.layers:
            x = layer(x).relu()
        return x

    model = Holder(run, layers=nn.ModuleList(nn.Linear(2, 2) for _ in range(40)))
    summary = summarize(model, input_size=(1, 2))
    assert len(parsed(summary).nodes()) == 4  # the input, the layers, the last relu, the output
    assert "with relu" in summary.to_dot()


def test_a_flow_with_one_vertex_for_each_layer_is_still_drawn():
    summary = Summary.from_json(
        (Path(__file__).parents[2] / "data/released/policy.json").read_text()
    )
    assert {("0", "1"), ("1", "2")} <= edges(summary)


def test_experts_are_drawn_as_a_stack():
    step = routed_step()
    assert "2 agents × 4 experts × Experts" in step.to_dot()


def test_a_loop_is_drawn_once():
    def run(m, x):
        state = m.start(x[0])
        for step in x:
            state = m.cell(torch.cat([state, step], 1))
        return state

    model = Holder(run, start=nn.Linear(4, 4), cell=nn.Linear(8, 4))
    assert edges(summarize(model, input_size=(50, 2, 4))) == {
        ("input", "start"),
        *((source, "50 × cat") for source in ("input", "start", "cell")),
        ("50 × cat", "cell"),
        ("cell", "output"),
    }


def steady(m, x):
    state, results = torch.zeros(2, 4), []
    for step in x:
        state = m.act(m.a(step) + m.b(state * 0.5))
        results.append(m.act(m.c(state)))
    return results


def gated(m, x):
    state = memory = torch.zeros(2, 4)
    results = []
    for step in x:
        gate = m.a(step + state)
        memory = memory * gate.sigmoid()
        state = memory.tanh() + gate
        results.append(m.b(state))
    return torch.stack(results)


def nested(m, x):
    state = x[0]
    for step in x:
        for _ in range(6):
            state = m.a(state).tanh()
        state = m.b(state + step)
    return state


def irregular(m, x):
    state = x[0]
    for at, step in enumerate(x):
        state = (m.a if at.bit_count() % 2 else m.b)(state + step)
    return state


def growing(m, x):
    seen = x[0]
    for step in x:
        seen = m.a(torch.cat([seen, step]))
    return seen


@pytest.mark.parametrize("run", [steady, gated, nested, irregular, growing])
def test_a_flow_does_not_grow_with_the_steps_of_a_loop(run):
    model = Holder(run, act=nn.ReLU(), **{name: nn.Linear(4, 4) for name in "abc"})
    short, long = (summarize(model, input_size=(steps, 2, 4)) for steps in (100, 200))
    assert len(long.flow.vertices) == len(short.flow.vertices) < 20
    assert len(long.flow.edges) == len(short.flow.edges)
    for path in ("a", "b", "c", "act"):
        turns = [v.turns for v in long.flow.vertices if (v.kind, v.path) == ("layer", path)]
        assert sum(turns) == long[path].calls
        assert run is irregular or len(turns) <= (2 if path == "act" else 1)
