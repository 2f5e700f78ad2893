"""Each file is written by its own library, and held against the model that it came from."""

import json
import shutil
import struct
import zipfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tensordict
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from nets import mlp, team
from oracles import codes
from safetensors.torch import save_file
from tensordict import TensorDict
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor

from vmapinfo import diff, extract, summarize_checkpoint
from vmapinfo._values import blocks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def is_same(model, file):
    return str(diff(model, file, stats=True)).startswith("No differences.")


@pytest.fixture(scope="module")
def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=8, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("size", ["1GB", "2KB"])
def test_hugging_face_folders(gpt2, tmp_path, size):
    gpt2.save_pretrained(tmp_path, max_shard_size=size)
    torch.save(gpt2.state_dict(), tmp_path / "pytorch_model.bin")  # the same model once more
    for given in (tmp_path, *tmp_path.glob("*.index.json")):
        summary = summarize_checkpoint(given)
        assert (summary.params, "uncounted-weights" in codes(summary)) == (count(gpt2), False)
        assert is_same(gpt2, given)


def test_causal_masks_are_buffers(gpt2, tmp_path):
    old = {"bias": torch.ones(1, 1, 16, 16).tril(), "masked_bias": torch.tensor(-1e4)}
    masks = {f"transformer.h.0.attn.{name}": tensor for name, tensor in old.items()}
    torch.save(gpt2.state_dict() | masks, tmp_path / "pytorch_model.bin")
    summary = summarize_checkpoint(tmp_path)
    assert (summary.params, summary.buffers) == (count(gpt2), 257)


@pytest.fixture(params=["model{suffix}.safetensors", "pytorch_model{suffix}.bin"])
def shards(request, tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    hub.save_torch_model(
        mlp(6, 8, 2),
        tmp_path,
        filename_pattern=request.param,
        safe_serialization="safetensors" in request.param,
        max_shard_size=224,
    )
    return sorted(tmp_path.glob("*-of-*"))


def test_a_part_never_passes_for_the_whole(shards, tmp_path):
    def figures(given):
        summary = summarize_checkpoint(given)
        return summary.params, f"≥ {summary.params}" in str(summary)

    assert [figures(tmp_path), figures(shards[0])] == [(74, False), (56, True)]
    shards[1].rename(tmp_path / "elsewhere")
    assert figures(tmp_path) == (56, True)
    next(tmp_path.glob("*.index.json")).unlink()
    assert figures(tmp_path) == (56, True)
    (tmp_path / "elsewhere").rename(shards[1])
    assert figures(tmp_path) == (74, False)


def test_names_that_say_that_a_file_is_a_part(tmp_path):
    names = ("consolidated.00.pth", "consolidated.01.pth", "adapter_model.bin", "epoch.01.pth")
    for name in names:
        torch.save(mlp(6, 8).state_dict(), tmp_path / name)
    marked = ["≥ 56" in str(summarize_checkpoint(tmp_path / name)) for name in names]
    assert marked == [True, True, True, False]


def test_a_pipeline_has_its_models_in_subfolders(tmp_path):
    for name in ("unet", "vae"):
        (tmp_path / name).mkdir()
        save_file(mlp(6, 8).state_dict(), tmp_path / name / "diffusion_pytorch_model.safetensors")
    with pytest.raises(ValueError, match="It holds unet, vae"):
        summarize_checkpoint(tmp_path)
    (tmp_path / "model_index.json").write_text("{}")
    assert summarize_checkpoint(tmp_path).params == 112


def test_a_pipeline_has_only_what_it_lists(tmp_path):
    for name in ("unet", "vae", "vae_1_0", "."):
        (tmp_path / name).mkdir(exist_ok=True)
        for stem in ("model", "model.fp8") if name != "." else ("all_in_one",):
            file = tmp_path / name / f"diffusion_pytorch_{stem}.safetensors"
            save_file(mlp(6, 8).state_dict(), file)
    listed = {name: ["diffusers", "Model"] for name in ("unet", "vae")}
    others = {"scheduler": ["diffusers", "DDIMScheduler"], "safety_checker": [None, None]}
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "P", **listed, **others}))
    summary = summarize_checkpoint(tmp_path)
    assert (summary.params, set(codes(summary))) == (112, {"checkpoint", "left-out"})
    assert "all_in_one.safetensors, vae_1_0" in str(summary.notes)
    (tmp_path / "vae" / "diffusion_pytorch_model.safetensors").write_bytes(b"")
    assert "≥ 56" in str(summarize_checkpoint(tmp_path))
    shutil.rmtree(tmp_path / "vae")
    assert "≥ 56" in str(summarize_checkpoint(tmp_path))


def test_leftovers_are_no_reason_to_refuse(shards, tmp_path):
    (tmp_path / "checkpoint-5").mkdir()
    (tmp_path / "checkpoint-5" / "model.safetensors.index.json").write_text('{"weight_')
    (tmp_path / "optimizer.pt").write_bytes(b"PK")
    assert summarize_checkpoint(tmp_path).params == 74
    for shard in shards:
        shard.unlink()
    torch.save(mlp(6, 8).state_dict(), tmp_path / "pytorch_model.bin")
    summary = summarize_checkpoint(tmp_path)
    assert (summary.params, "uncounted-weights" in codes(summary)) == (56, False)


def test_each_of_accelerates_optimizers_is_read(tmp_path):
    for number, net in (("", mlp(6, 8)), ("_1", mlp(6, 1))):
        optimizer = torch.optim.Adam(net.parameters())
        save_file(net.state_dict(), tmp_path / f"model{number}.safetensors")
        (net(torch.ones(6)).sum() * (1e30 if number else 1)).backward()
        optimizer.step()
        torch.save(optimizer.state_dict(), tmp_path / f"optimizer{number}.bin")
    summary = summarize_checkpoint(tmp_path, stats=True)
    assert (summary.params, summary.notes[0].path) == (63, "model_1.0")
    assert "(optimizer_1)" in summary.notes[0].message


def test_no_key_loses_its_weights(tmp_path):
    keys = ["/a/w", "a/w", "a.w", "a//w", "a", "../w", "./w", "C:w", "a\\w", "pi/w:0", ""]
    np.savez(tmp_path / "a.npz", **{key: np.full(2**at, at, "f") for at, key in enumerate(keys)})
    weights = [{"weight": torch.full((2**at,), float(at))} for at in range(len(keys))]
    odd = [1, "1", ("a", "b"), "a.b", 1.5, "1.5", None, "None", "", "_", torch.Size([1])]
    torch.save(dict(zip(odd, weights, strict=True)), tmp_path / "a.pt")
    for file in tmp_path.iterdir():
        summary = summarize_checkpoint(file, stats=True)
        means = [w.stats.mean[0] for layer in summary.layers() for w in layer.weights]
        assert (summary.params, sorted(means)) == (2 ** len(keys) - 1, list(range(len(keys))))


def test_archives_get_their_cause_and_cure(tmp_path):
    torch.save(mlp(6, 8).state_dict(), tmp_path / "policy.pth")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "policy.pth", "policy.pth")
    with pytest.raises(ValueError, match=r"holds policy\.pth.*unpack it"):
        summarize_checkpoint(tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("data", "{}")  # as early versions of Stable-Baselines3 wrote it
    assert summarize_checkpoint(tmp_path / "a.zip").params == 56
    np.savez(tmp_path / "a.npz", kernel=np.ones(2))
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes().replace(b"(2,)", b"(2,("))
    with pytest.raises(ValueError, match=r"kernel\.npy in .* damaged .* save or copy it again"):
        summarize_checkpoint(tmp_path / "a.npz")


@contextmanager
def as_rank(rank):
    """The mesh of one of two ranks, in a group whose collectives do nothing."""
    dist.init_process_group("fake", rank=rank, world_size=2, store=FakeStore())
    try:
        yield dist.init_device_mesh("cpu", (2,))
    finally:
        dist.destroy_process_group()


def save_as_two_ranks(whole, folder):
    """The steps of ``dcp.save``, for one rank after the other, so that neither has to wait."""
    ranks, plans = [], []
    for rank in range(2):
        planner, writer = dcp.DefaultSavePlanner(), dcp.FileSystemWriter(folder / "run")
        with as_rank(rank) as mesh:
            state = {
                name: distribute_tensor(t, mesh, [Shard(at % t.dim())], src_data_rank=None)
                for at, (name, t) in enumerate(whole.items(), 2)
            }
            torch.save(state, folder / f"rank{rank}.pt")
            planner.set_up_planner({"model": state, "step": 3}, is_coordinator=rank == 0)
            writer.set_up_storage_writer(rank == 0)
            plans.append(writer.prepare_local_plan(planner.create_local_plan()))
        ranks.append((planner, writer))
    first_planner, first_writer = ranks[0]
    plans, metadata = first_planner.create_global_plan(plans)
    plans = first_writer.prepare_global_plan(plans)
    written = [
        writer.write_data(planner.finish_plan(plan), planner).wait()
        for (planner, writer), plan in zip(ranks, plans, strict=True)
    ]
    first_writer.finish(metadata, written)


def test_one_rank_has_the_values_of_what_is_replicated(tmp_path):
    layer = nn.Linear(3, 2, bias=False)
    with as_rank(1) as mesh:
        weight = distribute_tensor(layer.weight.data, mesh, [Replicate()], src_data_rank=None)
        torch.save({"weight": weight}, tmp_path / "a.pt")
    assert is_same(layer, tmp_path / "a.pt")


def test_what_two_ranks_saved(tmp_path, monkeypatch):
    net = team()
    save_as_two_ranks({k: v for k, v in net.state_dict().items() if torch.is_tensor(v)}, tmp_path)
    for most in (5, 1000):
        monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", most)
        assert is_same(net, tmp_path / "run")
    assert torch.equal(extract(tmp_path / "run", 2)["0.weight"], net.params["0", "weight"][2])
    alone = summarize_checkpoint(tmp_path / "rank0.pt", stats=True)
    assert (alone.params, alone.has_stats, "sharded" in codes(alone)) == (222, False, True)
    with pytest.raises(ValueError, match="give its folder"):
        summarize_checkpoint(tmp_path / "run" / "__1_0.distcp")
    (tmp_path / "run" / "__1_0.distcp").unlink()
    with pytest.raises(ValueError, match=r"__1_0\.distcp is missing"):
        summarize_checkpoint(tmp_path / "run")


@pytest.mark.parametrize(
    "container",
    [{}, {"format": "archive"}, {"format": "archive", "archive_compression": "deflate"}],
)
def test_every_payload_of_torchrl(tmp_path, container):
    module = pytest.importorskip("torchrl.checkpoint")
    payloads = ("directory", "archive", "consolidated", "torch")
    model, saved = (
        nn.ModuleDict({name: team() for name in payloads}),
        module.Checkpoint(**container),
    )
    for name, net in model.items():
        saved.register(name, net, adapter=module.StateDictCheckpointAdapter(payload_format=name))
    saved.register("rng", module.GlobalRNGState())
    saved.register("settings", {"lr": 1})
    saved.save(tmp_path / "run")
    summary = summarize_checkpoint(tmp_path / "run")
    assert (summary.params, "uncounted-weights" in codes(summary)) == (4 * 222, False)
    assert is_same(model, tmp_path / "run")


def test_a_component_that_cannot_be_read_is_said(tmp_path):
    class Custom:
        def dump(self, path):
            (Path(path) / "weights.bin").write_bytes(b"123")

        def load(self, path):
            pass

    module = pytest.importorskip("torchrl.checkpoint")
    module.Checkpoint(actor=mlp(6, 8), critic=Custom()).save(tmp_path / "run")
    (note,) = (n for n in summarize_checkpoint(tmp_path / "run").notes if "critic" in n.message)
    assert note.code == "uncounted-weights"


TENSORDICT_WRITERS = {
    "consolidated": lambda td, file: td.consolidate(file),
    "pickled consolidated": lambda td, file: torch.save(td.consolidate(metadata=True), file),
    "archive": lambda td, file: td.save(file, archive=True),
    "compressed archive": lambda td, file: td.save(file, archive=True, compression="deflate"),
}


@pytest.mark.parametrize("form", TENSORDICT_WRITERS)
def test_a_tensordict_in_one_file(tmp_path, form):
    if "archive" in form and "archive" not in (TensorDict.memmap.__doc__ or ""):
        pytest.skip(f"tensordict {tensordict.__version__} writes no archives")
    net = team(layer_kwargs={"bias": False}, bias_last_layer=False)  # only batch sizes tell
    TENSORDICT_WRITERS[form](TensorDict(params=net.params.data.clone()), tmp_path / "saved")
    assert summarize_checkpoint(tmp_path / "saved")["agent_networks"].copies == 3
    assert is_same(net, tmp_path / "saved")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("layout", "write"),
    [
        (torch.strided, lambda td, file: td.memmap(str(file))),
        (torch.jagged, lambda td, file: td.consolidate(file)),
        (torch.strided, torch.save),
        (torch.jagged, torch.save),
    ],
)
def test_nested_tensors(tmp_path, layout, write):
    ragged = torch.nested.nested_tensor([torch.ones(1, 4), torch.ones(3, 4)], layout=layout)
    write(TensorDict({"weight": ragged, "odd key": torch.ones(2, 2)}, [2]), tmp_path / "saved")
    summary = summarize_checkpoint(tmp_path / "saved", stats=True)
    assert (summary.params, "no-stats" in codes(summary)) == (20, False)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_stable_baselines3(tmp_path, algorithm):
    build = getattr(pytest.importorskip("stable_baselines3"), algorithm)
    small = {"buffer_size": 8} if algorithm == "SAC" else {}
    agent = build(
        "MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [8]}, device="cpu", **small
    )
    agent.save(tmp_path / "agent.zip")
    summary = summarize_checkpoint(tmp_path / "agent.zip")
    assert summary.params + summary.target_params == count(agent.policy)
    assert is_same(agent.policy, tmp_path / "agent.zip")
    data = (tmp_path / "agent.zip").read_bytes()
    (tmp_path / "cut.zip").write_bytes(data[:-100])  # the archives inside it are still whole
    with pytest.raises(ValueError, match="truncated"):
        summarize_checkpoint(tmp_path / "cut.zip")


def test_numpy_layouts(tmp_path):
    values = np.arange(6.0).reshape(2, 3)
    arrays = {"by_column": np.asfortranarray(values), "big_endian": values.astype(">f8")}
    np.savez(tmp_path / "a.npz", **{f"net/{k}": v for k, v in arrays.items()}, text=np.array("a"))
    torch.save({f"net.{name}": torch.tensor(values) for name in arrays}, tmp_path / "a.pt")
    assert is_same(tmp_path / "a.pt", tmp_path / "a.npz")
    assert "text" in summarize_checkpoint(tmp_path / "a.npz").notes[-1].message


@pytest.mark.filterwarnings("ignore")  # Lightning's advice about data loaders and devices
def test_lightning_with_a_class_and_a_module_among_its_settings(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, net, activation):
            super().__init__()
            self.save_hyperparameters()
            self.net = net

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Model(mlp(6, 8, 2), nn.ReLU)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", default_root_dir=tmp_path, **quiet)
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 6)))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    summary = summarize_checkpoint(tmp_path / "a.ckpt")
    assert (summary.params, "uncounted-weights" in codes(summary)) == (74, False)
    assert "activation (torch.nn.modules.activation.ReLU)" in summary.notes[-1].message
    assert is_same(nn.ModuleDict({"net": model.net}), tmp_path / "a.ckpt")


BITS = {
    4: "F4", 6: "F6_E2M3 F6_E3M2", 16: "I16 U16 F16 BF16", 32: "I32 U32 F32", 64: "C64 F64 I64 U64",
    8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
}  # fmt: skip


@pytest.mark.parametrize(("dtype", "bits"), [(d, b) for b in BITS for d in BITS[b].split()])
def test_every_dtype_of_safetensors(tmp_path, dtype, bits):
    header = json.dumps({"weight": {"dtype": dtype, "shape": [2, 4], "data_offsets": [0, bits]}})
    data = bytes([0x72 if dtype == "F4" else 1] * bits)
    (tmp_path / "a").write_bytes(struct.pack("<Q", len(header)) + header.encode() + data)
    summary = summarize_checkpoint(tmp_path / "a", stats=True)
    assert (summary.params, summary.param_bytes, summary.has_stats) == (8, bits, bits != 6)
    if dtype == "F4":
        assert summary.root.weights[0].stats.mean == ((1 + 6) / 2,)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.mT,
        lambda t: t[3:, 5::40],
        lambda t: t[0].expand(3, -1),
        lambda t: t.to(torch.bfloat16)[1],
        lambda t: t.to(torch.float8_e5m2),
        lambda t: torch.complex(t, t).conj(),
    ],
)
def test_views_are_read_as_torch_reads_them(tmp_path, monkeypatch, view):
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 20_000)
    weight = view(torch.randn(400, 500))
    torch.save({"weight": weight}, tmp_path / "view.pt")
    torch.save({"weight": weight.resolve_conj().contiguous().clone()}, tmp_path / "plain.pt")
    assert is_same(tmp_path / "plain.pt", tmp_path / "view.pt")


def test_sparse_and_meta_weights(tmp_path):
    state = {"weight": torch.eye(5).to_sparse(), "bias": torch.empty(5, device="meta")}
    torch.save(state, tmp_path / "a.pt")
    summary = summarize_checkpoint(tmp_path / "a.pt", stats=True)
    assert (summary.params, summary.param_bytes) == (10, 40)
    assert {"sparse", "no-stats"} <= set(codes(summary))


def test_an_unknown_subclass_counts_with_the_shape_that_it_claims(tmp_path):
    torch.save({"weight": TwoTensor(torch.ones(2, 3), torch.ones(2, 3))}, tmp_path / "a.pt")
    summary = summarize_checkpoint(tmp_path / "a.pt")
    assert (summary.params, summary.param_bytes) == (6, 2 * 6 * 4)
    assert "tensor-subclass" in codes(summary)


def test_large_compressed_arrays(tmp_path):
    layer = nn.Linear(2, 20_000)
    np.savez_compressed(tmp_path / "a.npz", **layer.state_dict())
    assert is_same(layer, tmp_path / "a.npz")


def test_a_zipped_folder(tmp_path):
    net = team()
    dcp.save(net.state_dict(), checkpoint_id=tmp_path / "run", no_dist=True)
    assert is_same(net, shutil.make_archive(str(tmp_path / "packed"), "zip", tmp_path, "run"))


@pytest.mark.parametrize("words", [10, 7])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_says_that_a_head_may_be_tied(tmp_path, words):
    net = nn.ModuleDict({"embed_tokens": nn.Embedding(10, 4), "lm_head": nn.Linear(4, words)})
    dcp.save(net.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    ties = [note.message for note in summarize_checkpoint(tmp_path).notes if note.code == "tied"]
    assert ["40 params are counted twice" in text for text in ties] == [True] * (words == 10)


@pytest.mark.parametrize(
    "key", ["opt_state/0/mu/d/kernel", "optimizer/exp_avg/d/weight", "run/replay_buffer/obs"]
)
def test_training_state_in_a_flat_file_is_left_out(tmp_path, key):
    np.savez(tmp_path / "a.npz", **{"params/mu/kernel": np.ones((3, 4)), key: np.ones((3, 4))})
    summary = summarize_checkpoint(tmp_path / "a.npz")
    assert (summary.params, set(codes(summary))) == (12, {"checkpoint", "left-out"})


@pytest.mark.parametrize(
    ("others", "params", "code"),
    [
        ("colbert_linear.pt mm_projector.bin custom_checkpoint_0.pkl", 56, "left-out"),
        ("extra/v1/model.safetensors", 56, "left-out"),
        ("model_1000.safetensors model_2000.safetensors", 56, "left-out"),
        ("model_1.safetensors model_5.safetensors", 56, "left-out"),
        ("model_1.safetensors model_2.safetensors", 168, "presumed-params"),
        ("model_1.safetensors random_states_0.pkl", 112, None),
        ("training_args.bin scheduler.pt rng_state.pth config.json", 56, None),
    ],
)
def test_no_weight_file_of_a_folder_goes_unmentioned(tmp_path, others, params, code):
    for name in ("model.safetensors", *others.split()):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        save_file(mlp(6, 8).state_dict(), tmp_path / name)
    summary = summarize_checkpoint(tmp_path)
    assert (summary.params, set(codes(summary)) - {"checkpoint"}) == (params, {code} - {None})
    assert code != "left-out" or all(name in summary.notes[1].message for name in others.split())


@pytest.mark.parametrize("name", ["new.safetensors", "v2/new.safetensors"])
def test_the_config_may_name_the_weights(tmp_path, name):
    (tmp_path / "v2").mkdir()
    save_file(mlp(6, 8).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": name}))
    with pytest.raises(ValueError, match=r"new\.safetensors is missing"):
        summarize_checkpoint(tmp_path)
    save_file(mlp(6, 8, 2).state_dict(), tmp_path / name)
    summary = summarize_checkpoint(tmp_path)
    assert summary.params == 74
    assert summary.notes[1].message == "not read, and not counted: model.safetensors."
