"""What a name in a file may decide, and what must then be said."""

import copy
import json

import pytest
import torch
from nets import mlp, team, team_sac
from oracles import codes
from safetensors.torch import save_file, save_model
from torch import nn

from vmapinfo import diff, summarize, summarize_checkpoint


def read(content, tmp_path, **options):
    torch.save(content, tmp_path / "a.pt")
    return summarize_checkpoint(tmp_path / "a.pt", **options)


def is_presumed(summary):
    return f"{summary.params:,} (presumed)" in str(summary)


@pytest.mark.parametrize(
    ("content", "params", "presumed"),
    [
        (lambda: nn.ModuleDict({"chaser": team(), "target": team()}).state_dict(), 222, True),
        (lambda: {"chaser": team().state_dict(), "tgt": team().state_dict()}, 222, True),
        (lambda: {"chaser": team().state_dict(), "prey": team().state_dict()}, 444, False),
        (lambda: {"policy": mlp(6, 8).state_dict(), "loss": mlp(8, 2).state_dict()}, 18, True),
        (lambda: dict.fromkeys(("policy", "loss"), mlp(6, 8).state_dict()), 56, False),
        (lambda: {"model": mlp(6, 8), "state_dict": mlp(6, 8).state_dict()}, 56, True),
    ],
)
def test_a_total_that_a_name_has_lowered_is_presumed(content, params, presumed, tmp_path):
    summary = read(content(), tmp_path)
    assert (summary.params, is_presumed(summary)) == (params, presumed)
    assert ("presumed-copy" in codes(summary)) == presumed


def test_torchrls_own_targets_need_no_mark(tmp_path):
    summary = read(team_sac().state_dict(), tmp_path, agents=3)
    assert summary.target_params and not is_presumed(summary)


@pytest.mark.parametrize("agents", [None, 3])
def test_a_list_of_targets_is_named(agents, tmp_path):
    actors = nn.ModuleList(mlp(6, 2) for _ in range(3))
    model = nn.ModuleDict({"actors": actors, "actor_targets": copy.deepcopy(actors)})
    summary = read(model.state_dict(), tmp_path, agents=agents)
    assert [n.path for n in summary.notes if n.code == "presumed-params"] == ["actor_targets"]


@pytest.mark.parametrize(
    ("keys", "second", "params", "named"),
    [
        (("policy", "value"), copy.deepcopy, 112, ["value"]),
        (("policy", "value"), dict, 56, []),
        (("critic_1", "critic_2"), copy.deepcopy, 112, []),
        (("policy", "value"), lambda _: mlp(6, 1).state_dict(), 63, []),
    ],
)
def test_a_net_that_may_have_been_saved_twice_is_named(keys, second, params, named, tmp_path):
    state = mlp(6, 8).state_dict()
    summary = read({keys[0]: state, keys[1]: second(state)}, tmp_path)
    assert summary.params == params
    assert [note.path for note in summary.notes if note.code == "presumed-params"] == named


@pytest.mark.parametrize("is_one_layer", [False, True])
@pytest.mark.parametrize("names", ["ab", "ba"])
def test_a_file_may_keep_either_name_of_a_tie(names, is_one_layer, tmp_path):
    first, second = (nn.Linear(4, 9, bias=False) for _ in range(2))
    net = nn.ModuleDict({names[0]: first, names[1]: first if is_one_layer else second})
    untied = nn.ModuleDict({name: nn.Linear(4, 9, bias=False) for name in names})
    second.weight = first.weight
    save_model(net, file := tmp_path / "a.safetensors")
    torch.save(net.state_dict(), both := tmp_path / "a.pt")
    for other in (net, summarize(net, stats=True), both):
        assert not diff(file, other, stats=True) and not diff(other, file, stats=True)
    assert diff(file, untied)
    first.weight.data += 1
    assert [change.distance for change in diff(file, net, stats=True).changes] == [pytest.approx(6)]


def test_a_pipeline_has_all_its_controlnets(tmp_path):
    for name in ("unet", "unet_1", "controlnet", "controlnet_1", "controlnet_2"):
        (tmp_path / name).mkdir()
        save_file(mlp(6, 8).state_dict(), tmp_path / name / "diffusion_pytorch_model.safetensors")
    kinds = {"unet": "UNet2DConditionModel", "controlnet": "MultiControlNetModel"}
    index = {name: ["diffusers", kind] for name, kind in kinds.items()}
    (tmp_path / "model_index.json").write_text(json.dumps(index))
    assert summarize_checkpoint(tmp_path).params == 4 * 56


@pytest.mark.parametrize("names", [["french"], ["french", "german"], ["default", "french"]])
@pytest.mark.filterwarnings("ignore")  # peft's own
def test_pefts_named_adapters_count_and_its_snapshots_do_not(names, tmp_path):
    peft = pytest.importorskip("peft")
    first, *others = ((name, peft.LoraConfig(r=2, target_modules=["0"])) for name in names)
    model = peft.get_peft_model(mlp(6, 8), first[1], adapter_name=first[0])
    for other in others:
        model.add_adapter(*other)
    model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "best")
    text = " ".join(str(summarize_checkpoint(tmp_path)).split())
    assert f"Params ≥ {len(names) * 2 * (6 + 8)}" in text
