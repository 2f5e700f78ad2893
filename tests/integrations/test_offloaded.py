"""accelerate's offloading, and models on the meta device."""

import pytest
import torch
from nets import Holder, mlp
from oracles import codes, mlp_macs, mlp_params, snapshot
from torch import nn

from vmapinfo import diff, summarize

accelerate = pytest.importorskip("accelerate")
CPU = torch.device("cpu")

WAYS = {
    "cpu": lambda net, _: accelerate.cpu_offload(net, CPU, offload_buffers=True),
    "preloaded": lambda net, _: accelerate.cpu_offload(
        net, CPU, preload_module_classes=["Sequential"]
    ),
    "disk": lambda net, folder: accelerate.disk_offload(net, folder, CPU),
    "some on disk": lambda net, folder: accelerate.dispatch_model(
        net, {"0": "cpu", "1": "cpu", "2": "disk"}, main_device="cpu", offload_dir=folder
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("rows", [5, 5000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_offloaded_model_reads_as_it_did_before(way, rows, dtype, tmp_path):
    net = mlp(6, 8, 2).to(dtype)
    expected = summarize(net, input_size=(rows, 6), stats=True)
    WAYS[way](net, tmp_path)
    before = snapshot(net)
    summary = summarize(net, input_size=(rows, 6), stats=True)
    assert (summary.params, summary.macs) == (mlp_params(6, 8, 2), rows * mlp_macs(6, 8, 2))
    assert (summary.root, summary.notes) == (expected.root, ())
    assert snapshot(net) == before
    assert net[2].weight.is_meta
    assert net(torch.zeros(1, 6, dtype=dtype)).shape == (1, 2)


def test_values_steer_the_forward_and_writes_do_not_reach_the_disk(tmp_path):
    def run(m, x):
        return m.b(x) if m.a(x).sum() == 2 else x

    first = nn.Embedding(4, 2, max_norm=2**0.5, _weight=torch.full((4, 2), 1.0))
    first.weight.data[1] = 9
    net = Holder(run, a=first, b=nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 5)))
    accelerate.disk_offload(net, tmp_path, CPU)
    saved = (tmp_path / "a.weight.dat").read_bytes()
    assert summarize(net, torch.tensor([0])).macs == 15
    summarize(net, torch.tensor([1]))
    assert (tmp_path / "a.weight.dat").read_bytes() == saved


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=50, num_hidden_layers=2, tie_word_embeddings=True, **sizes
        )
    )


SIZE = {"input_ids": (2, 8), "attention_mask": (2, 8)}
LLAMA_MACS = 16 * (50 * 32 + 2 * (4 * 32 * 32 + 3 * 32 * 64 + 2 * 8 * 32))


def test_a_pretrained_model_left_in_its_files(tmp_path):
    net = llama()
    net.save_pretrained(tmp_path / "model")
    loaded = type(net).from_pretrained(
        tmp_path / "model",
        device_map={
            "model.embed_tokens": "disk",
            "lm_head": "disk",
            "model.layers": "disk",
            "model.norm": "cpu",
            "model.rotary_emb": "cpu",
        },
        offload_folder=tmp_path / "offload",
    )
    summary = summarize(loaded, input_size=SIZE, stats=True)
    assert summary.params == sum(weight.numel() for weight in net.parameters())
    assert summary.macs == summarize(net, input_size=SIZE).macs >= LLAMA_MACS
    assert not diff(summarize(net, stats=True), summarize(loaded, stats=True))


def test_a_meta_model_with_an_attention_mask():
    with torch.device("meta"):
        empty = llama()
    summary = summarize(empty, input_size=SIZE)
    assert summary.macs == summarize(llama(), input_size=SIZE).macs >= LLAMA_MACS
    assert "uncounted-op" not in codes(summary)


@pytest.mark.parametrize("is_tied", [True, False])
def test_the_ties_that_a_model_declares_survive_the_disk(is_tied, tmp_path):
    net = llama()
    if not is_tied:
        net.lm_head.weight = nn.Parameter(torch.randn(50, 32))
    params, expected = sum(w.numel() for w in net.parameters()), summarize(net, stats=True)
    accelerate.disk_offload(net, tmp_path, CPU)
    summary = summarize(net, stats=True)
    assert (summary.params, summary.notes) == (params, expected.notes)
    assert not diff(expected, summary)


def test_a_tie_that_the_disk_forgot_is_noted(tmp_path):
    net = nn.Sequential(nn.Embedding(10, 4), nn.LayerNorm(4), nn.LayerNorm(4), nn.Linear(4, 10))
    net[3].weight = net[0].weight
    (note,) = summarize(accelerate.disk_offload(net, tmp_path, CPU)).notes
    assert note.code == "tied"
    assert "3.weight looks equal to 0.weight" in note.message
    assert "40 params are counted twice" in note.message
