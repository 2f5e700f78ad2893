"""A quantized file has the params of the float model, and the values that its library decodes."""

from pathlib import Path

import pytest
import torch
from oracles import codes
from safetensors.torch import save_file
from torch import nn

from vmapinfo import Summary, diff, summarize, summarize_checkpoint
from vmapinfo._checkpoint.open import open_saved
from vmapinfo._values import blocks

pytestmark = pytest.mark.filterwarnings("ignore")  # the quantizers' own deprecations

PARAMS = 256 * 30 + 30


def by_torch_ao(per_channel):
    ao = pytest.importorskip("torch.ao.quantization")
    config = ao.per_channel_dynamic_qconfig if per_channel else ao.default_dynamic_qconfig
    model = ao.quantize_dynamic(nn.Sequential(nn.Linear(256, 30)), {nn.Linear: config})
    return model, model[0].weight().dequantize()


def by_torchao(config):
    ao = pytest.importorskip("torchao.quantization")
    options = {"granularity": ao.PerGroup(32)} if config.startswith("Intx") else {}
    ao.quantize_(model := nn.Sequential(nn.Linear(256, 30)), getattr(ao, config)(**options))
    return model, model[0].weight.dequantize()


def by_bitsandbytes(kind):
    bnb = pytest.importorskip("bitsandbytes")
    if kind == "int8":
        layer = bnb.nn.Linear8bitLt(256, 30, has_fp16_weights=False).to("cpu")
        return nn.Sequential(layer), layer.weight.data * layer.weight.SCB[:, None] / 127
    layer = bnb.nn.Linear4bit(256, 30, quant_type=kind, compress_statistics=kind == "nf4").to("cpu")
    values = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return nn.Sequential(layer), values


def by_quanto(kind):
    quanto = pytest.importorskip("optimum.quanto")
    quanto.quantize(model := nn.Sequential(nn.Linear(256, 30)), weights=getattr(quanto, kind))
    quanto.freeze(model)
    if kind == "qint8":
        return model, model[0].weight.dequantize()
    weight = model[0].weight  # its own way to unpack compiles an extension
    levels = [(weight._data._data >> at) % 2 ** int(kind[-1]) for at in range(0, 8, int(kind[-1]))]
    return model, (torch.cat(levels)[:60] * weight._scale - weight._shift).view(30, 256)


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        *((by_torch_ao, per_channel) for per_channel in (False, True)),
        *((by_torchao, f"{kind}WeightOnlyConfig") for kind in ("Int8", "Float8", "Intx")),
        *((by_bitsandbytes, kind) for kind in ("nf4", "fp4", "int8")),
        *((by_quanto, kind) for kind in ("qint8", "qint4", "qint2")),
    ],
)
def test_a_quantized_layer(tmp_path, monkeypatch, build, kind):
    model, values = build(kind)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    summary, live = summarize_checkpoint(tmp_path / "a.pt"), summarize(model)
    assert (summary.params, summary.param_bytes) == (PARAMS, live.param_bytes)
    assert not diff(model, tmp_path / "a.pt", stats=True)
    (slot,) = (slot for slot in open_saved(tmp_path / "a.pt").slots if slot.name == "weight")
    for most in (101, 1000, 10**6):
        monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", most)
        found = torch.cat(list(blocks.member_columns(slot)), 1)
        torch.testing.assert_close(found.view(30, 256), values.detach().float())


def test_rounding_is_told_from_a_change_of_quantized_values(tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    model, other = (nn.Sequential(nn.Linear(64, 8, bias=False)).bfloat16() for _ in range(2))
    for each in (model, other):
        ao.quantize_(each, ao.Int8WeightOnlyConfig())
    torch.save(model.state_dict(), tmp_path / "a")
    same = diff(model, tmp_path / "a", stats=True)
    assert (bool(same), "0.weight agree within 1%" in str(same)) == (False, True)
    assert diff(other, tmp_path / "a", stats=True)


def test_tied_torchao_weights_count_once(tmp_path):
    model, _ = by_torchao("Int8WeightOnlyConfig")
    torch.save(model.append(model[0]).state_dict(), tmp_path / "a")
    assert summarize_checkpoint(tmp_path / "a").params == PARAMS


def test_torchao_flattened_into_safetensors(tmp_path):
    support = pytest.importorskip("torchao.prototype.safetensors.safetensors_support")
    model, _ = by_torchao("Int8WeightOnlyConfig")
    tensors, metadata = support.flatten_tensor_state_dict(model.state_dict())
    save_file(tensors, tmp_path / "a", metadata)
    torch.save(model.state_dict(), tmp_path / "b")
    assert summarize_checkpoint(tmp_path / "a").params == PARAMS
    assert str(diff(tmp_path / "a", tmp_path / "b", stats=True)).startswith("No differences.")


def test_packing_that_is_not_understood_gives_a_lower_bound(tmp_path):
    ao = pytest.importorskip("torch.ao.quantization")
    model = ao.quantize_dynamic(nn.Sequential(nn.LSTM(4, 4), nn.Linear(4, 4)))
    gptq = {"qweight": torch.zeros(32, 30, dtype=torch.int32), "scales": torch.ones(2, 30)}
    for state, params in ((model.state_dict(), 20), (gptq, 32 * 30)):
        torch.save(state, tmp_path / "a.pt")
        summary = summarize_checkpoint(tmp_path / "a.pt")
        assert (summary.params, "uncounted-weights" in codes(summary)) == (params, True)


def test_a_packed_file_equals_its_released_summary(tmp_path):
    ao = pytest.importorskip("torch.ao.quantization")
    model = ao.quantize_dynamic(nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2)))
    torch.save(model.state_dict(), tmp_path / "a.pt")
    summary = summarize_checkpoint(tmp_path / "a.pt")
    assert (summary.params, summary.trainable_params) == (74, 8 + 2)  # integers cannot train
    stored = Path(__file__).parents[1] / "data" / "released" / "quantized_file.json"
    assert not diff(Summary.from_json(stored.read_text()), summary)
