"""Quantized models of other libraries: logical params, real bytes and the real dtype."""

import copy
import os

import pytest
import torch
from nets import Holder, mlp
from oracles import codes, mlp_macs, mlp_params
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from vmapinfo import summarize
from vmapinfo._resolve import resolve

os.environ.setdefault("HF_HUB_OFFLINE", "1")  # bitsandbytes looks for a kernel when imported

WIDTHS = (256, 128, 64)
WEIGHTS, BIASES = mlp_macs(*WIDTHS), 128 + 64
BLOCKS = WEIGHTS // 64


def bitsandbytes(name, **options):
    layer = getattr(pytest.importorskip("bitsandbytes").nn, name)
    return nn.Sequential(layer(256, 128, **options), nn.ReLU(), layer(128, 64, **options)).to("cpu")


def torchao(name):
    library = pytest.importorskip("torchao.quantization")
    library.quantize_(net := mlp(*WIDTHS), getattr(library, name)())
    return net


def quanto(weights, net=None, **options):
    library = pytest.importorskip("optimum.quanto")
    library.quantize(net := net or mlp(*WIDTHS), weights=weights, **options)
    library.freeze(net)
    return net


# Each with its dtype, and the bytes of its values and of their scales, zero points and code books.
MODELS = {
    "nf4": (
        lambda: bitsandbytes("Linear4bit", quant_type="nf4", compress_statistics=False),
        "nf4",
        WEIGHTS // 2 + 4 * (BLOCKS + 2 * 16),
    ),
    "fp4, nested scales": (
        lambda: bitsandbytes("Linear4bit"),
        "fp4",
        WEIGHTS // 2 + BLOCKS + 4 * (3 + 2 * 16 + 2 * 256),
    ),
    "LLM.int8": (
        lambda: bitsandbytes("Linear8bitLt", has_fp16_weights=False),
        "int8",
        WEIGHTS + 4 * BIASES,
    ),
    "torchao float8": (
        lambda: torchao("Float8WeightOnlyConfig"),
        "float8_e4m3fn",
        WEIGHTS + 4 * BIASES,
    ),
    "torchao int8": (lambda: torchao("Int8WeightOnlyConfig"), "int8", WEIGHTS + 5 * BIASES),
    "torchao int8, activations too": (
        lambda: torchao("Int8DynamicActivationInt8WeightConfig"),
        "int8",
        WEIGHTS + 5 * BIASES,
    ),
    "quanto int8": (lambda: quanto("qint8", activations="qint8"), "int8", WEIGHTS + 4 * BIASES),
    "quanto int4": (lambda: quanto("qint4"), "int4", WEIGHTS // 2 + 8 * WEIGHTS // 128),
}


class WithoutQuantosExtension(TorchDispatchMode):
    """Runs quanto's kernel for any device. That for the CPU takes a minute to compile."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() == "quanto::unpack":
            return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args)
        return op(*args, **(kwargs or {}))


def dequantized(layer):
    """By the library itself."""
    weight = layer.weight
    if type(weight).__module__.startswith("bitsandbytes"):
        functions = pytest.importorskip("bitsandbytes").functional
        if hasattr(weight, "quant_state"):
            with torch.compiler.set_stance("force_eager"):
                return functions.dequantize_4bit(weight.data, weight.quant_state)
        return functions.int8_vectorwise_dequant(weight.data, weight.SCB)
    with WithoutQuantosExtension():
        return weight.dequantize().detach()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("rows", [3, 3000])
def test_params_bytes_dtype_and_macs(name, rows):
    build, dtype, weight_bytes = MODELS[name]
    summary = summarize(build(), input_size=(rows, 256))
    assert (summary.params, summary.macs) == (mlp_params(*WIDTHS), rows * WEIGHTS)
    assert summary.param_bytes == weight_bytes + 4 * BIASES
    weight = summary["0"].weights[0]
    assert (weight.shape, weight.dtype) == ((128, 256), dtype)
    assert set(codes(summary)) <= {"quantized"}


@pytest.mark.parametrize("name", MODELS)
def test_statistics_are_of_the_dequantized_values(name):
    net = MODELS[name][0]()
    expected = dequantized(net[0])
    stats = summarize(net, stats=True)["0"].weights[0].stats
    assert stats.norm[0] == pytest.approx(expected.norm().item(), rel=1e-4)
    torch.testing.assert_close(resolve(net).slots[0].values(), expected)


@pytest.mark.parametrize("name", ["fp4, nested scales", "LLM.int8"])
def test_bitsandbytes_repacks_in_its_first_forward_but_not_in_ours(name):
    net, x = MODELS[name][0]().eval(), torch.randn(3, 256)
    twin, expected = copy.deepcopy(net), dequantized(net[0])
    before = net[0].weight.shape, sorted(vars(getattr(net[0].weight, "quant_state", net[0])))
    summarize(net, x, compute=True)
    assert (
        net[0].weight.shape,
        sorted(vars(getattr(net[0].weight, "quant_state", net[0]))),
    ) == before
    with torch.no_grad():
        assert torch.equal(net(x), twin(x))
    assert summarize(net, x).macs == 3 * WEIGHTS
    torch.testing.assert_close(resolve(net).slots[0].values().float(), expected, rtol=0.01, atol=0)


def test_a_forward_that_branches_on_values_gets_real_ones():
    inner = MODELS["nf4"][0]()
    x = torch.randn(3000, 256)
    limit = (x @ dequantized(inner[0]).T + inner[0].bias).std().item()

    def run(m, x):
        hidden = m.inner[0](x)
        return m.inner[2](hidden) if abs(hidden.std() - limit) < 1e-4 else hidden

    assert summarize(Holder(run, inner=inner), x).macs == 3000 * WEIGHTS


def test_a_convolution_of_quanto():
    summary = summarize(quanto("qint8", nn.Sequential(nn.Conv2d(2, 4, 3))), input_size=(1, 2, 5, 5))
    assert (summary.params, summary.macs, summary.notes) == (76, 9 * 72, ())


def test_nf4_of_torchao():
    net = nn.Linear(256, 128, bias=False)
    to_nf4 = pytest.importorskip("torchao.quantization").to_nf4
    net.weight = nn.Parameter(to_nf4(net.weight.detach()), requires_grad=False)
    summary = summarize(net, input_size=(3, 256), stats=True)
    assert (summary.params, summary.macs) == (256 * 128, 3 * 256 * 128)
    assert summary.root.weights[0].dtype == "nf4"
    assert 0.5 < summary.param_bytes / summary.params < 0.55


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="no float4")
def test_packed_float4_holds_two_values_in_an_element():
    packed = torch.zeros(4, 8, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    summary = summarize(Holder(weight=nn.Parameter(packed, requires_grad=False)))
    assert (summary.params, summary.param_bytes) == (64, 32)
    assert (summary.root.weights[0].shape, codes(summary)) == ((4, 16), ["quantized"])


class Wrapped(torch.Tensor):
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return cls(args[0].inner)
        return op(*(a.inner.float() if isinstance(a, cls) else a for a in args), **(kwargs or {}))


class Marked(nn.Parameter):
    pass


@pytest.mark.parametrize("wrap", [lambda w: nn.Parameter(Wrapped(w.half())), Marked])
def test_an_unknown_tensor_subclass_gets_a_note(wrap):
    net = nn.Linear(6, 2)
    net.weight = wrap(net.weight.detach())
    summary = summarize(net, input_size=(3, 6), stats=True)
    assert (summary.params, summary.macs) == (14, 36)
    (note,) = (note for note in summary.notes if note.code == "tensor-subclass")
    assert f"12 weights are of the tensor subclass {type(net.weight).__name__}" in note.message


def test_an_embedding_and_a_layer_that_ends_within_a_block():
    layers = pytest.importorskip("bitsandbytes").nn
    net = nn.Sequential(
        layers.Embedding4bit(9, 64), layers.Linear4bit(64, 7), layers.Linear4bit(7, 3)
    )
    summary = summarize(net.to("cpu"), input_size=(2, 5))
    assert (summary.params, summary.macs) == (9 * 64 + mlp_params(64, 7, 3), 10 * (448 + 21))
    assert codes(summary) == ["quantized"]
    torch.testing.assert_close(resolve(net[2]).slots[0].values(), dequantized(net[2]))


def test_a_backward_pass_keeps_no_dequantized_weight():
    net = nn.Sequential(nn.Linear(256, 256), *MODELS["nf4"][0]())
    summary = summarize(net, input_size=(3, 256), backward=True)
    assert summary.backward_macs == 3 * (256 * 256 + WEIGHTS)
    assert summary.memory.saved == 3 * 128 * 4  # the ReLU's result
