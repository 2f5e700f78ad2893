"""How the overview reads on real models."""

import re
from dataclasses import replace

import pytest
import torch
from made_up import routed_step
from nets import BatchedLinear, Holder, mlp, observations, policy, team, team_sac, transitions
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.modules import MultiAgentConvNet, MultiAgentMLP
from versions import skip_on_torch_2_7

from vmapinfo import summarize, summarize_checkpoint
from vmapinfo._summary.layer import Note


def cells(text, clue):
    (line,) = (line for line in str(text).splitlines() if clue in line)
    return re.split(r"\s{2,}", line.strip("│├└─ "))


def labels(text):
    rows = re.split(r"\n─+\n", str(text))[1].splitlines()
    return [re.split(r"\s{2,}", row.strip("│├└─ "))[0] for row in rows]


def with_notes(summary, *notes):
    return replace(summary, notes=tuple(Note(*note) for note in notes))


def test_a_policy_says_its_keys_and_distribution_once():
    summary = summarize(policy(team(6, 4)), observations(4, 3))
    assert labels(summary) == [
        "ProbabilisticActor: observation → action (TanhNormal)",
        "3 agents × MLP, decentralized",
        "0: Linear(6, 8)",
        "1: Tanh",
        "2: Linear(8, 4)",
        "NormalParamExtractor",
    ]
    assert cells(summary, "× MLP")[1:] == ["[4, 4]", "3 × 92", f"{4 * 3 * (48 + 32):,}", "100.0%"]
    assert cells(summary, "0: Linear")[-1] == f"{48 / (48 + 32):.1%}"
    assert "for a batch of 4" in str(summary)
    assert re.search(r"Not shown +\d+ wrappers.*table\(\)", str(summary))
    assert "Linear(6, 8)" in re.sub("<.*?>", "", summary._repr_html_())
    assert "ModuleList" not in summary._repr_html_()


def test_a_healthy_loss_names_its_groups_and_prints_no_note():
    summary = summarize(team_sac())
    text = str(summary)
    assert "2 critics × 3 agents × MLP, centralized" in text
    assert f"target_qvalue_network: as qvalue_network, {summary.target_params:,} target" in text
    each = summary["qvalue_network.**.agent_networks"].params // 6
    assert f"qvalue_network: 2 critics × 3 agents × {each:,}" in text
    assert "template" not in text
    assert "[unused-template]" in summary.table()


def test_a_loss_names_its_outputs():
    assert labels(summarize(team_sac(), transitions(4, 3)))[0].startswith(
        "SACLoss → loss_actor, loss_"
    )


@pytest.mark.parametrize("depth", [0, 1])
def test_a_stack_below_the_depth_is_named(depth):
    rows = labels(
        summarize(Holder(a=Holder(b=policy(team()), c=mlp(2, 2)))).table(depth, compact=True)
    )
    assert len(rows) == depth + 1
    assert rows[-1].endswith("with 3 agents")


def test_a_small_stack_gets_its_row_before_large_layers():
    blocks = [mlp(n, n, n) for n in range(100, 200)]
    blocks.insert(40, nn.Sequential(nn.Linear(2, 2), team()))
    summary = summarize(nn.Sequential(*blocks))
    assert cells(summary, "3 agents × MLP")[1:] == ["3 × 74"]


def test_rows_go_where_the_params_are():
    widths = [*range(2, 100), 3000, *range(100, 200)]
    text = str(summarize(nn.Sequential(*(nn.Linear(n, n) for n in widths))))
    assert "98: Linear(3000, 3000)" in text
    assert "Linear(50, 50)" not in text


def test_rows_follow_the_run():
    model = Holder(lambda m, x: m.a(m.b(x)), a=nn.Linear(3, 1), b=nn.Linear(2, 3))
    summary = summarize(model, input_size=(1, 2))
    assert labels(summary)[1:] == ["b: Linear(2, 3)", "a: Linear(3, 1)"]
    assert [label[0] for label in labels(summary.table())[1:]] == ["a", "b"]


def test_layers_that_do_not_run_in_a_row_do_not_fold():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    names = [label.partition(":")[0] for label in labels(summarize(layer, input_size=(5, 2, 8)))]
    assert names.index("norm1") < names.index("linear1") < names.index("norm2")


def test_a_repeated_sequence_folds():
    summary = summarize(
        nn.Sequential(*(x for _ in range(40) for x in (nn.Linear(4, 4), nn.ReLU())))
    )
    assert labels(summary)[1:] == ["0-79: 40 × (Linear, ReLU)", "0: Linear(4, 4)", "1: ReLU"]
    assert cells(summary, "0: Linear")[1:] == ["40 × 20"]


def test_blocks_that_differ_only_in_weightless_layers_fold_when_space_is_short():
    blocks = (
        nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(n / 99)) for n in range(70)
    )
    assert cells(summarize(nn.Sequential(*blocks)), "70 × Sequential")[1:] == ["70 × 28"]


@pytest.mark.parametrize("compact", [False, True])
def test_blocks_fold_exactly_when_their_printed_rows_are_alike(compact):
    blocks = [nn.Linear(4, 4) for _ in range(3)]
    for size, block in enumerate(blocks):
        block.register_buffer("cache", torch.zeros(size))
    summary = summarize(nn.Sequential(*blocks), stats=True)
    assert "0-2: 3 × Linear" in summary.table(compact=compact)
    assert "3 × Linear" not in summary.table(columns=["params", "buffers"], compact=compact)


def test_macs_that_round_alike_do_not_fold():
    def shrinking(model, x):
        return [block(x[at:]) for at, block in enumerate(model.blocks)]

    model = Holder(shrinking, blocks=nn.ModuleList(nn.Linear(64, 64) for _ in range(2)))
    text = summarize(model, input_size=(100_000, 64)).table(columns=["macs"])
    assert text.count("Linear") == 2


@pytest.mark.parametrize("compact", [False, True])
def test_defaults_go_before_sizes(compact):
    name = "a_rather_long_name_for_a_layer"
    model = Holder(**{name: nn.Conv2d(64, 128, 3, stride=2, padding=1)}, other=team())
    text = summarize(model).table(
        columns=["params_each", "params", "bytes", "dtype"], compact=compact
    )
    assert "(64, 128, 3×3" in text
    assert "(…)" not in text


def test_an_agent_that_spans_stacks_and_lists():
    heads = nn.ModuleList(nn.Linear(2, 1) for _ in range(3))
    model = Holder(encoder=team(6, 6), trunk=team(), critics=heads)
    assert f"= 3 agents × {56 + 54 + 74 + 3}," in str(summarize(model))


def test_a_chain_of_three_layers_is_not_three_agents():
    def forward(model, x):
        x = model.net(x)
        for step in model.steps:
            x = x + step(x)
        return x

    model = Holder(forward, net=team(), steps=nn.ModuleList(nn.Linear(2, 2) for _ in range(3)))
    assert "240 = 3 agents × 74 + 18," in str(summarize(model, input_size=(1, 3, 6)))


def test_groups_of_one_size_stay_apart():
    groups = [
        TensorDictModule(team(), [(g, "observation")], [(g, "action")]) for g in ("red", "blue")
    ]
    for model in (TensorDictSequential(*groups), {"red": team(), "blue": team()}):
        assert "red: 3 agents × 74; blue: 3 agents × 74" in str(summarize(model))


@pytest.mark.parametrize("compact", [False, True])
def test_an_ensemble_without_a_template(compact):
    model = nn.Sequential(BatchedLinear(5, 16), nn.ReLU(), BatchedLinear(16, 2))
    text = summarize(model, input_size=(7, 4, 5)).table(compact=compact)
    assert cells(text, "7 members × Sequential")[2:-2] == (
        ["7 × 130"] if compact else ["130", "910"]
    )
    assert cells(text, "0: Batched")[2:-2] == (["7 × 96"] if compact else ["96", "672"])
    assert "910 = 7 members × 130" in text
    assert "batch of 7" not in text


def test_experts_and_a_training_step():
    text = str(routed_step())
    assert cells(text, "2 agents × 4 experts × Experts")[1:] == ["8 × 6", "300", "600", "80 B"]
    assert "24 params for each token (50.0%)" in text
    assert "300 forward + 600 backward for a batch of 5" in text
    assert "1.0 kB at peak, in backward (cpu kernels; excludes workspace, allocator cache)" in text
    assert "= 384 B optimizer + 192 B weights + 192 B gradients + 92 B temporary" in text


def test_lower_bounds_of_a_step_are_marked():
    step = routed_step()
    root = replace(step.root, uncounted_backward_ops=("mystery",))
    text = str(replace(step, root=root, memory=replace(step.memory, exact=False)))
    assert "300 forward + ≥ 600 backward" in text
    assert "≥ 1.0 kB at peak" in text


def test_uncounted_weights_make_params_a_lower_bound():
    model = Holder(a=Holder(b=nn.Linear(2, 2), c=nn.Linear(2, 1)), d=nn.Linear(1, 1))
    summary = with_notes(summarize(model), ("uncounted-weights", "a.b", "some are missing."))
    exact = {record["path"]: record["params_exact"] for record in summary.to_records()}
    assert exact == {"": False, "a": False, "a.b": False, "a.c": True, "d": True}
    assert (cells(summary, "b: Linear")[1], cells(summary, "d: Linear")[1]) == ("≥ 6", "2")
    assert "Params  ≥ 11" in str(summary)


def test_notes_of_one_kind_are_printed_as_one():
    idle = [("not-run", f"blocks.{n}", "it did not run.") for n in range(180)]
    broken = [("non-finite", f"net.{n}", f"agent {n} has NaNs.") for n in (1, 2)]
    text = str(with_notes(summarize(team()), *idle, *broken))
    assert text.count("[not-run]") == text.count("[non-finite]") == 1
    assert "blocks.3 and 176 more: it did not run." in text
    assert "net.1: agent 1 has NaNs. net.2: agent 2 has NaNs." in text


def test_notes_without_room_are_counted_and_placed():
    notes = [("unregistered", f"part{n}", f"{n} params {'are unseen ' * 12}.") for n in range(9)]
    text = " ".join(str(with_notes(summarize(team()), *notes)).split())
    assert "part0: 0 params" in text
    assert "See summary.notes for 8 more, in part1, part2" in text


def test_a_tie_is_a_fact_but_members_that_are_one_copy_are_a_note():
    model = Holder(a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    model.b.weight = model.a.weight
    assert "tied to a" in str(summarize(model))
    assert "[tied]" not in str(summarize(model))
    expanded = TensorDict.from_module(model.a).expand(3)
    assert "[tied]" in str(summarize(model.a, params=expanded))


def test_a_broken_weight_is_listed_among_hundreds():
    model = nn.Sequential(*(nn.Linear(n, n) for n in range(1, 150)))
    model[3].bias.data[0] = torch.nan
    text = str(summarize(model, stats=True))
    assert cells(text, "3.bias")[-1] == "non-finite"
    assert "more weights, of which none stands out" in text


@pytest.mark.parametrize("compact", [False, True])
def test_a_checkpoint_shows_weights_not_ladders(tmp_path, compact):
    torch.save(policy(team(6, 4)).half().state_dict(), tmp_path / "a.pt")
    text = summarize_checkpoint(tmp_path / "a.pt", agents=3).table(compact=compact)
    sizes = ["3 × 56"] if compact else ["56", "168"]
    assert cells(text, "0: weight") == ["0: weight [8, 6], bias [8]", "float16", *sizes]
    assert "Module" not in text
    assert len(labels(text)) <= 5


def test_blocks_fold_although_the_first_is_charged_for_what_all_save():
    skip_on_torch_2_7("charges a saved tensor to the layer that made it")

    def run(m, x):
        x, scale = m.stem(x), torch.ones(2, 4)
        for block in m.blocks:
            x = block(x, scale)
        return x

    blocks = [Holder(lambda m, x, s: m.fc(x * s).tanh(), fc=nn.Linear(4, 4)) for _ in range(6)]
    model = Holder(run, stem=nn.Linear(4, 4), blocks=nn.ModuleList(blocks))
    summary = summarize(model, torch.zeros(2, 4), backward=True)
    one = 2 * 4 * 4  # the bytes of each Linear's input, each tanh's output, and the one scale
    assert cells(summary, "0-5: 6 × ")[-1] == f"{13 * one} B"
    assert cells(summary, "fc: ")[-1] == f"{6 * one} B"
    assert cells(summary, "Backward  ")[2:4] == ["Params", "MACs all"]
    assert "1-5: 5 × " in summary.table()


def test_a_stack_keeps_its_output_in_a_step():
    net = MultiAgentMLP(18, 4, 8, centralized=False, share_params=False, depth=2, num_cells=256)
    summary = summarize(net, input_size=(4096, 8, 18), backward=True)
    assert cells(summary, "8 agents × MLP")[1] == "[4096, 4]"


def shown(summary, width, capsys, monkeypatch, **options):
    monkeypatch.setenv("COLUMNS", str(width))
    summary.show(**options)
    return capsys.readouterr().out


@pytest.mark.parametrize("compact", [False, True])
@pytest.mark.parametrize("width", [60, 80, 100])
def test_shapes_and_sizes_stay_and_lost_columns_are_named(width, compact, capsys, monkeypatch):
    net = MultiAgentConvNet(3, False, False, in_features=4)
    summary = summarize(net, input_size=(8, 3, 4, 84, 84), backward=True)
    text = shown(summary, width, capsys, monkeypatch, compact=compact)
    assert max(map(len, text.splitlines())) <= width
    assert cells(text, "0: Conv2d")[1:3] == ["[8, 32, 40, 40]", f"3 × {32 * (4 * 25 + 1):,}"]
    named = "".join(re.findall("No room +for (.*);", text))
    assert bool(named) == (width < 100)
    for header in ("MACs", "Backward", "Saved"):
        assert (header in text.splitlines()[0]) != (header in named)


@pytest.mark.parametrize("width", [80, 100])
def test_a_long_label_wraps_and_leaves_the_shapes_alone(width, capsys, monkeypatch):
    block = type("SomeFamilyDecoderLayerWithStableNorm", (nn.Sequential,), {})
    with torch.device("meta"):
        blocks = nn.Sequential(*(block(nn.Linear(4096, 4096), nn.ReLU()) for _ in range(32)))
    model = Holder(
        lambda m, x: m.decoder_of_the_model(x), decoder_of_the_model=blocks, b=nn.Linear(1, 1)
    )
    summary = summarize(model, input_size=(1, 2048, 4096), backward=True)
    text = shown(summary, width, capsys, monkeypatch)
    assert block.__name__ in text
    assert "decoder_of_the_model" in text
    assert "…" not in text
    # The first block has a row of its own, since its input needs no gradient.
    assert cells(text, "1-31:")[1:3] == ["[1, 2048, 4096]", "31 × 16.8 M"]
    start = text.index("Output")
    for line in re.split(r"\n─+\n", text)[1].splitlines():
        assert line[start - 2 : start + 1].rstrip() in ("  [", "")


def test_members_that_share_weights_are_not_multiplied():
    template = nn.Linear(2, 2)
    weights = {"weight": torch.randn(3, 2, 2), "bias": torch.zeros(2).expand(3, 2)}
    assert cells(summarize(template, params=weights), "Linear")[1] == f"6 each, in all {3 * 4 + 2}"


def test_a_layers_own_weight_and_bias_are_in_its_row():
    class Normed(nn.Linear):
        def __init__(self):
            super().__init__(6, 8)
            self.ln = nn.LayerNorm(8)
            self.gain = nn.Parameter(torch.ones(8))

        def forward(self, x):
            return self.gain * self.ln(super().forward(x))

    summary = summarize(nn.Sequential(Normed(), nn.ReLU()), input_size=(2, 6))
    assert labels(summary)[1:-1] == [
        "0: Normed(6, 8) with linear, mul",
        "gain: Parameter [8]",
        "ln: LayerNorm(8)",
    ]
    assert cells(summary, "Normed")[2:4] == [f"{56 + 16 + 8}", f"{2 * 48}"]
    assert "weight: Parameter [8, 6]" in summary.table()


def test_a_share_of_a_lower_bound_is_unknown():
    summary = summarize(mlp(2, 3), input_size=(1, 2))
    summary = replace(summary, root=replace(summary.root, uncounted_ops=("mystery",)))
    assert "%" not in str(summary)
    assert cells(summary.table(columns=["macs_share"]), "Linear")[-1] == "?"


@pytest.mark.parametrize("width", [80, 100])
def test_no_name_is_cut(width, capsys, monkeypatch):
    """A cycle of blocks as in Gemma, whose small norms share a row."""
    block = type("Gemma4TextDecoderLayer", (nn.ModuleDict,), {})
    norms = [
        f"{at}_feedforward_attention_layernorm_{x}" for at in ("pre", "post") for x in "abcdefgh"
    ]

    def layer(size):
        parts = {name: nn.LayerNorm(8) for name in norms}
        return block(
            {
                "first": nn.Linear(8, size),
                **parts,
                **{f"mlp_{x}": nn.Linear(8, size) for x in "abcdefghijklmnopqrstuvwxyz"},
            }
        )

    with torch.device("meta"):
        layers = nn.ModuleList(layer(4096 if at % 6 else 8192) for at in range(24))
    text = shown(summarize(nn.ModuleDict({"layers": layers})), width, capsys, monkeypatch)
    assert max(map(len, text.splitlines())) <= width
    assert "4 × (6 × Gemma4TextDecoderLayer)" in text
    assert all(name in text for name in (norms[0], norms[-1], "16 others"))
    assert not re.search(r"\w…|…\w", text)


@pytest.mark.parametrize(
    ("wrap", "folded"), [(lambda x: x, "1 wrapper;"), (nn.Sequential, "13 wrappers;")]
)
def test_a_folded_list_is_one_wrapper(wrap, folded):
    model = nn.ModuleDict({"fcs": nn.ModuleList(wrap(nn.Linear(6, 6)) for _ in range(12))})
    assert f"Not shown  {folded}" in str(summarize(model))
