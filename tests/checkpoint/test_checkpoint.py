"""Files are written here by the installed torchrl, so each environment tests its own format."""

import argparse
from itertools import chain

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from nets import CustomTeam, ensemble, mlp, normed, team, team_sac
from oracles import codes, mlp_params
from safetensors.torch import save_file
from tensordict import TensorDict
from torch import nn
from torchrl.envs import PendulumEnv
from zoo import ZOO

from vmapinfo import assign, diff, extract, summarize, summarize_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

MEMBER = mlp_params(6, 8, 2)
WRITES_LEGACY = torch.__version__ < "2.15"


def tensors(model):
    return {k: v.contiguous() for k, v in model.state_dict().items() if isinstance(v, torch.Tensor)}


def training_checkpoint(model, file):
    optimizer = torch.optim.Adam(model.parameters())
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    extras = {"args": argparse.Namespace(lr=1), "best": np.float64(2), "rng": torch.get_rng_state()}
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **extras}, file)


def arrays(save):
    def write(model, file):
        with file.open("wb") as stream:
            save(stream, **{name: tensor.numpy() for name, tensor in tensors(model).items()})

    return write


WRITERS = {
    "state dict": lambda model, file: torch.save(model.state_dict(), file),
    "legacy": lambda model, file: torch.save(
        model.state_dict(), file, _use_new_zipfile_serialization=False
    ),
    "protocol 5": lambda model, file: torch.save(model.state_dict(), file, pickle_protocol=5),
    "training": training_checkpoint,
    "safetensors": lambda model, file: save_file(tensors(model), file),
    "folder": lambda model, file: TensorDict.from_module(model).data.memmap(str(file)),
    "pickled TensorDict": lambda model, file: torch.save(TensorDict.from_module(model).data, file),
    "npz": arrays(np.savez),
    "compressed npz": arrays(np.savez_compressed),
    "distributed": lambda model, file: dcp.save(
        {"model": model.state_dict()}, checkpoint_id=file, no_dist=True
    ),
}


@pytest.fixture(params=WRITERS)
def saved(request, tmp_path):
    if request.param == "legacy" and not WRITES_LEGACY:
        pytest.skip("this torch refuses the pre-1.6 format")

    def save(model):
        WRITERS[request.param](model, tmp_path / "saved")
        return tmp_path / "saved"

    return save


def test_a_multi_agent_net(saved):
    file = saved(team())
    summary = summarize_checkpoint(file)
    assert (summary.params, summary["agent_networks.*.0"].copies) == (3 * MEMBER, 3)
    assert {w.name: w.shape for w in summary["agent_networks.1.0"].weights} == {
        "weight": (8, 6),
        "bias": (8,),
    }
    assert {"checkpoint", "ambiguous-stack"} <= set(codes(summary))
    assert "3 agents" in str(summarize_checkpoint(file, agents=3))
    assert not diff(team(), summary)
    assert diff(team(agents=4), summary)
    with pytest.raises(ValueError, match=r"sizes \[3\]"):
        summarize_checkpoint(file, agents=4)


def test_values_are_the_live_models(saved):
    net = team()
    file = saved(net)
    found, live = summarize_checkpoint(file, stats=True), summarize(net, stats=True)
    assert str(diff(live, found)).startswith("No differences.")
    (weight,) = (w for w in found["agent_networks.*.2"].weights if w.name == "weight")
    assert weight.stats.mean == pytest.approx(
        net.params["2", "weight"].double().mean((1, 2)).tolist()
    )
    other, x = team(agents=5), torch.randn(4, 1, 6)
    assign(other, 4, extract(file, 1))
    torch.testing.assert_close(other(x.expand(4, 5, 6))[:, 4], net(x.expand(4, 3, 6))[:, 1])


def test_a_shared_net_is_not_divided(saved):
    file = saved(team(share=True, n_out=8))
    assert {layer.copies for layer in summarize_checkpoint(file).layers()} == {1}
    assert "shared by 8 agents" in str(summarize_checkpoint(file, agents=8))


def test_a_loss_has_critics_of_agents_and_targets_apart(saved):
    summary = summarize_checkpoint(saved(team_sac()), agents=3)
    critics = 6 * mlp_params(24, 8, 1)
    assert (summary.params, summary.target_params) == (
        3 * mlp_params(6, 8, 4) + critics + 1,
        critics,
    )
    assert "2 critics × 3 agents" in str(summary)


def test_buffers_and_templates_are_not_params(tmp_path):
    for model, params, buffers in (
        (CustomTeam(normed), 108, 27),
        (ensemble(), 4 * MEMBER, 0),
        (ZOO["tied_weights"](1).model, 54, 0),
    ):
        torch.save(model.state_dict(), tmp_path / "a.pt")
        summary = summarize_checkpoint(tmp_path / "a.pt")
        assert (summary.params, summary.buffers) == (params, buffers)
        assert not diff(model, summary)


@pytest.mark.parametrize(
    ("wrap", "params"),
    [
        (lambda model, data: {"state": {"model": model, "replay_buffer": data}, "epoch": 1}, 20),
        (lambda model, data: {"model": model, "class_weights": torch.ones(5), "memory": data}, 20),
        (lambda model, data: {"model": model, "buffer": {**data, "_weight": torch.ones(9)}}, 20),
        (lambda model, data: {"model": model, "buffer": {**data, "weights": torch.ones(9)}}, 20),
        (lambda model, data: {"model": model, "weight_decay": torch.ones(()), "memory": data}, 20),
        (lambda model, data: {**model, "replay_buffer": data}, 20),
        (lambda model, _: {"model": model, "buffer_net": nn.Linear(2, 1).state_dict()}, 23),
        (lambda model, _: {"optimal_policy": model, "critic": nn.Linear(2, 1).state_dict()}, 23),
        (lambda model, _: {"actor": model, "log_std": nn.Parameter(torch.zeros(2))}, 22),
    ],
)
def test_the_model_is_found_among_other_things(tmp_path, wrap, params):
    torch.save(wrap(nn.Linear(4, 4).state_dict(), {"obs": torch.zeros(9, 6)}), tmp_path / "a.pt")
    summary = summarize_checkpoint(tmp_path / "a.pt")
    assert (summary.params, "left-out" in codes(summary)) == (params, params == 20)


@pytest.mark.parametrize(
    ("wrap", "params", "named"),
    [
        (lambda net, t: {"model": net.state_dict(), "weights": t}, 25, "weights"),
        (lambda net, t: {"model": net, "bias": t, "memory": {"obs": t + 1}}, 30, "bias, memory"),
        (lambda net, t: {"run": {"model": net.state_dict(), "weight": t}}, 25, "run.weight"),
        (lambda net, t: {**net.state_dict(), "memory": {"obs": t}}, 25, "memory"),
        (lambda net, t: {"model": net.state_dict(), "weights": nn.Parameter(t)}, 25, None),
        (lambda net, t: {**net.state_dict(), "weights": t}, 25, None),
        (lambda net, t: {**net.state_dict(), "replay_buffer": {"obs": t}}, 20, None),
        (lambda net, t: TensorDict(model=TensorDict.from_module(net), weights=t), 25, None),
    ],
)
def test_what_counts_only_for_lying_beside_weights_is_named(tmp_path, wrap, params, named):
    torch.save(wrap(mlp(4, 4), torch.ones(5)), tmp_path / "a.pt")
    summary = summarize_checkpoint(tmp_path / "a.pt")
    doubts = [n.message.rpartition(": ")[2] for n in summary.notes if n.code == "presumed-params"]
    assert (summary.params, doubts) == (params, [f"{named}."] if named else [])


@pytest.mark.parametrize("form", ["torch", "memmap", "directory", "archive"])
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")  # TorchRL's own
def test_checkpoints_of_torchrls_trainer(tmp_path, monkeypatch, form):
    from torchrl import collectors
    from torchrl.trainers import Trainer

    monkeypatch.setenv("CKPT_BACKEND", "memmap" if form == "memmap" else "torch")
    options = {}
    if form == "memmap":
        pytest.importorskip("torchrl.checkpoint")  # it came with the same release
    elif form != "torch":
        options["checkpoint"] = pytest.importorskip("torchrl.checkpoint").Checkpoint(format=form)
    loss = team_sac()
    collecting = getattr(collectors, "Collector", None) or collectors.SyncDataCollector
    collector = collecting(PendulumEnv(), None, frames_per_batch=2, total_frames=2)
    trainer = Trainer(
        collector=collector,
        total_frames=2,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimizer=torch.optim.Adam(loss.parameters()),
        save_trainer_file=tmp_path / "run",
        progress_bar=False,
        **options,
    )
    trainer.save_trainer(force_save=True)
    summary, critics = summarize_checkpoint(tmp_path / "run"), 6 * mlp_params(24, 8, 1)
    assert (summary.params, summary.target_params) == (
        3 * mlp_params(6, 8, 4) + critics + 1,
        critics,
    )
    assert summary["qvalue_network.*.module.agent_networks"].copies == 6
    assert "uncounted-weights" not in codes(summary)


def test_lightnings_averaged_weights_count_once(tmp_path):
    current, averaged, swa = (mlp(6, 8, 2).state_dict() for _ in range(3))
    callbacks = {"StochasticWeightAveraging": {"average_model_state": swa}}
    state = {"state_dict": averaged, "current_model_state": current, "callbacks": callbacks}
    torch.save(state, tmp_path / "a.ckpt")
    summary = summarize_checkpoint(tmp_path / "a.ckpt")
    assert summary.params == MEMBER
    assert "current_model_state, callbacks" in summary.notes[-1].message


def observed():
    net = mlp(6, 8)
    net.qconfig = torch.ao.quantization.get_default_qat_qconfig()
    return torch.ao.quantization.prepare_qat(net).state_dict()


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (lambda: mlp(6, 8).state_dict(prefix="q_net_target."), "q_net_target"),
        (lambda: mlp(6, 8).state_dict(prefix="ema.module."), "ema"),
        (lambda: nn.Sequential(mlp(6, 8), mlp(3, 3)).state_dict(prefix="ema."), "ema"),
        (lambda: {f"obs_rms.{name}": torch.ones(6) for name in ("mean", "std")}, "obs_rms.std"),
        (lambda: {"buffer.obs": torch.ones(9, 6)}, "buffer.obs"),
        (lambda: mlp(8, 2).state_dict(prefix="optimizer."), "optimizer.0.weight"),
        (observed, "activation_post_process.min_val"),
        (lambda: {"log_std": torch.ones(2), "std": torch.ones(2)}, None),
        (lambda: mlp(8, 2).state_dict(prefix="mean."), None),
        (lambda: mlp(8, 2).state_dict(prefix="target_embedding."), None),
        (lambda: mlp(8, 2).state_dict(prefix="avg_pool."), None),
    ],
)
@pytest.mark.filterwarnings("ignore")  # torch.ao's own
def test_what_may_be_no_params_is_named(tmp_path, more, named):
    torch.save(mlp(6, 8).state_dict(prefix="q_net.") | more(), tmp_path / "a.pt")
    notes = [n for n in summarize_checkpoint(tmp_path / "a.pt").notes if n.code != "checkpoint"]
    assert [note.code for note in notes] == (["presumed-params"] if named else [])
    assert not named or named == notes[0].path or named in notes[0].message


def test_a_copy_of_a_model_that_has_targets_is_shaped_like_that_model(tmp_path):
    torch.save({"loss": team_sac().state_dict(), "ema": team_sac().state_dict()}, tmp_path / "a.pt")
    (note,) = (n for n in summarize_checkpoint(tmp_path / "a.pt").notes if n.path == "ema")
    assert "shaped like loss. " in note.message


def test_one_channel_is_no_stack(tmp_path):
    heads = nn.ModuleList(nn.Conv2d(width, 1, 1, bias=False) for width in (8, 24))
    torch.save(heads.state_dict(), tmp_path / "a.pt")
    assert set(codes(summarize_checkpoint(tmp_path / "a.pt"))) == {"checkpoint"}


def test_checkpoints_differ_if_their_names_do(tmp_path):
    torch.save(mlp(2, 2, 2).state_dict(), tmp_path / "a.pt")
    torch.save(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).state_dict(), tmp_path / "b.pt")
    assert diff(summarize_checkpoint(tmp_path / "a.pt"), summarize_checkpoint(tmp_path / "b.pt"))


def test_no_stack_is_guessed(tmp_path):
    batched = {"0.weight": torch.zeros(5, 8, 6), "0.bias": torch.zeros(5, 1, 6)}
    for state in (
        batched,
        nn.LayerNorm((3, 4)).state_dict(),
        nn.Sequential(nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3)).state_dict(),
    ):
        torch.save(state, tmp_path / "a.pt")
        assert {layer.copies for layer in summarize_checkpoint(tmp_path / "a.pt").layers()} == {1}


def test_without_biases_agents_settles_it(tmp_path):
    save_file(tensors(team(layer_kwargs={"bias": False}, bias_last_layer=False)), tmp_path / "a")
    assert "agents=3" in summarize_checkpoint(tmp_path / "a").notes[1].message
    assert summarize_checkpoint(tmp_path / "a", agents=3)["agent_networks"].params_each == 64


def test_loose_stacks_and_lazy_layers(tmp_path):
    torch.save(torch.func.stack_module_state([mlp(6, 8, 2) for _ in range(5)]), tmp_path / "a.pt")
    assert summarize_checkpoint(tmp_path / "a.pt")["*.0"].copies == 5
    torch.save(nn.Sequential(nn.LazyLinear(3)).state_dict(), tmp_path / "a.pt")
    assert "lazy" in codes(summarize_checkpoint(tmp_path / "a.pt"))


def test_a_truncated_file(saved):
    file = saved(team())
    victim = (
        next(chain(file.rglob("weight.memmap"), file.glob("*.distcp"))) if file.is_dir() else file
    )
    victim.write_bytes(victim.read_bytes()[:-40])
    with pytest.raises(ValueError, match="truncated"):
        summarize_checkpoint(file)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_the_vectors_of_a_spectral_norm_are_buffers(norm, tmp_path):
    torch.save(norm(nn.Linear(4, 3)).state_dict(), tmp_path / "a.pt")
    summary = summarize_checkpoint(tmp_path / "a.pt")
    assert (summary.params, summary.buffers) == (15, 7)
