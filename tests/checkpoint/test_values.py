import io
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from nets import CustomTeam, Holder, mlp, normed, team, team_sac
from oracles import codes
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

from vmapinfo import assign, extract, summarize_checkpoint
from vmapinfo._api.saved import summarize_saved
from vmapinfo._checkpoint.open import open_saved

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def stepped(model, params=None):
    optimizer = torch.optim.Adam(params or model.parameters())
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    return optimizer


def broken(file, **options):
    summary = summarize_checkpoint(file, stats=True, **options)
    return summary, [note for note in summary.notes if note.code == "non-finite"]


@pytest.mark.parametrize("layout", ["numbered", "groups", "named", "distributed"])
@pytest.mark.parametrize("layer", "02")
def test_a_nan_in_a_moment_is_traced_to_its_agent(tmp_path, layout, layer):
    net = team(8, 8, cells=(8, 8))  # three layers of one shape
    groups = [{"params": [p for p in net.parameters() if p.dim() == rank]} for rank in (2, 3)]
    named = list(net.named_parameters())[::-1]  # an order that shapes alone would misread
    optimizer = stepped(net, {"groups": groups, "numbered": None}.get(layout, named))
    optimizer.state[net.params[layer, "weight"]]["exp_avg_sq"][1, 0, :2] = torch.nan
    content = {"model": net.state_dict(), "opt": optimizer.state_dict()}
    if layout == "distributed":
        dcp.save(content, checkpoint_id=tmp_path / "a", no_dist=True)
    else:
        torch.save(content, tmp_path / "a")
    summary, (note,) = broken(tmp_path / "a")
    assert (summary.params, note.path) == (3 * 3 * 72, f"agent_networks.1.{layer}")
    assert "2 in exp_avg_sq of weight" in note.message
    assert ("in the file's order" in note.message) == (layout in ("numbered", "groups"))
    assert "non-finite" not in codes(summarize_checkpoint(tmp_path / "a"))


@pytest.mark.parametrize("flatten", [False, True])
def test_optimizer_state_under_the_params_names(tmp_path, flatten):
    net = mlp(4, 4, 4)
    optimizer = stepped(net)
    optimizer.state[net[2].bias]["exp_avg"][0] = torch.nan
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    state = get_optimizer_state_dict(net, optimizer, options=options)
    torch.save({"model": net.state_dict(), "opt": state}, tmp_path / "a")
    summary, (note,) = broken(tmp_path / "a")
    assert (summary.params, note.path) == (40, "2")


def test_a_moment_that_fits_two_nets_names_both(tmp_path):
    model = Holder(actor=team(), critic=team())
    optimizer = stepped(model.critic)
    optimizer.state[model.critic.params["0", "bias"]]["exp_avg"][2, 0] = torch.inf
    torch.save({"model": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "a")
    _, (note,) = broken(tmp_path / "a")
    assert "one of actor.agent_networks.2.0.bias, critic.agent_networks.2.0.bias" in note.message


def test_sorted_keys_do_not_tell_a_moments_weight(tmp_path):
    model = Holder(q=nn.Linear(2, 2, bias=False), k=nn.Linear(2, 2, bias=False))
    optimizer = stepped(model)
    optimizer.state[model.q.weight]["exp_avg"][0, 0] = torch.nan
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    summary, (note,) = broken(tmp_path)
    assert (summary.params, "one of k.weight, q.weight" in note.message) == (8, True)


def test_an_optimizers_keys_among_the_models(tmp_path):
    moments = {f"optim.state.weight.{name}": torch.ones(4, 4) for name in ("exp_avg", "exp_avg_sq")}
    own = {"state.encoder.weight": torch.ones(3)}
    save_file(nn.Linear(4, 4).state_dict() | moments | own, tmp_path / "a")
    assert summarize_checkpoint(tmp_path / "a").params == 23


@pytest.mark.parametrize(
    ("build", "index", "path"),
    [
        (lambda: CustomTeam(normed), 2, None),
        (lambda: team(use_td_params=False, share=True), 0, None),
        (team_sac, (1, 2), "qvalue_network"),
        (team_sac, 1, "qvalue_network"),
    ],
)
def test_a_member_from_a_file_is_the_live_member(tmp_path, build, index, path):
    model = build()
    torch.save(model.state_dict(), tmp_path / "a")
    found = extract(tmp_path / "a", index, path=path, agents=3)
    right = extract(model, index, path=path).state_dict()
    torch.testing.assert_close(found, {k: v for k, v in right.items() if torch.is_tensor(v)})
    if index:
        assign(build(), index, found, path=path)


def test_a_member_that_is_slices_of_weights(tmp_path):
    def build():
        shapes = {"weight": (5, 3, 2), "bias": (5, 1, 2)}
        return Holder(layer=Holder(**{k: nn.Parameter(torch.randn(s)) for k, s in shapes.items()}))

    model, other = build(), build()
    torch.save(model.state_dict(), tmp_path / "a")
    assign(other, 0, extract(tmp_path / "a", 3, members=5), members=5)
    assert torch.equal(other.layer.weight[0], model.layer.weight[3])


def test_extract_says_what_is_wrong(tmp_path):
    torch.save(team().state_dict(), tmp_path / "a")
    with pytest.raises(IndexError, match="0 to 2"):
        extract(tmp_path / "a", 3)
    torch.save(team(share=True).state_dict(), tmp_path / "a")
    with pytest.raises(ValueError, match="agents="):
        extract(tmp_path / "a", 0)
    torch.save(team(device="meta").state_dict(), tmp_path / "a")
    with pytest.raises(ValueError, match="no values"):
        extract(tmp_path / "a", 0)


def test_a_file_that_is_saved_again_meanwhile(tmp_path):
    torch.save(team().state_dict(), tmp_path / "a")
    saved = open_saved(tmp_path / "a")
    torch.save(team(agents=30).state_dict(), tmp_path / "a")
    with pytest.raises(ValueError, match="changed while it was read"):
        summarize_saved(saved, stats=True)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch, is_terminal):
    save_file({"weight": torch.zeros(2**22)}, tmp_path / "[big]")
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    summarize_checkpoint(tmp_path / "[big]", stats=True)
    assert [text in screen.getvalue() for text in ("reading [big]", "100%")] == [is_terminal] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_follow_the_size_of_a_weight(tmp_path):
    with torch.serialization.skip_data():  # 268 MB of zeros, as a hole in the file
        torch.save({"weight": torch.empty(2, 2**25)}, tmp_path / "a.pt")
    code = (
        "import re, sys; from vmapinfo import summarize_checkpoint\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
        "before = peak(); assert summarize_checkpoint(sys.argv[1], stats=True).has_stats\n"
        "assert peak() - before < 100_000, peak() - before"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.pt"], check=True)
    (tmp_path / "a.pt").unlink()


def test_models_saved_side_by_side_are_no_parts_of_one_agent(tmp_path):
    policy, critic = team(6, 2), team(6, 1)
    torch.save({"policy": policy.state_dict(), "critic": critic.state_dict()}, tmp_path / "a.pt")
    with pytest.raises(ValueError, match="path=: 'policy', 'critic'"):
        extract(tmp_path / "a.pt", 1)
    chosen = extract(tmp_path / "a.pt", 1, path="policy")
    torch.testing.assert_close(chosen, extract(policy, 1).state_dict())
