"""Each formula against arithmetic. Kernels of other devices are given meta tensors."""

import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from nets import Holder
from oracles import codes
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import register_flop_formula

from vmapinfo import VmapinfoError, summarize
from vmapinfo._compat.containers import tensors_in
from vmapinfo._compat.operators import describe
from vmapinfo._trace.macs import count_macs, formula_for, may_multiply

aten, r = torch.ops.aten, torch.randn


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.macs, self.names = 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.macs += count_macs(describe(op), args, kwargs or {}, tensors_in(args), out)
        self.names.add(describe(op).name)
        return out


def counted(run):
    with warnings.catch_warnings(), Count() as count:
        warnings.simplefilter("ignore")  # torch calls sparse tensors beta, and quantized deprecated
        run()
    return count.macs


def backward(out):
    with Count() as count:
        out.sum().backward()
    return count


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def needs(name):
    if not hasattr(aten, name):
        pytest.skip(f"this torch has no {name}")
    return getattr(aten, name)


def formula(name, args, out=None):
    """For a kernel that cannot run here: its arguments by name, any other being None."""
    op = needs(name).default
    given = [args.pop(a.name, None) for a in op._schema.arguments if not a.kwarg_only]
    assert not args
    return count_macs(describe(op), given, {}, tensors_in(given), out)


def ints(*shape):
    return torch.ones(shape, dtype=torch.int8)


FIVE = torch.tensor([[1.0, 0, 2, 0], [0, 0, 3, 0], [4, 5, 0, 0]])  # five values in 3 × 4
DENSE = {
    "mm": (lambda: r(2, 3) @ r(3, 5), 30),
    "bmm": (lambda: r(7, 2, 3) @ r(7, 3, 5), 210),
    "mv": (lambda: r(2, 3) @ r(3), 6),
    "dot": (lambda: r(3) @ r(3), 3),
    "vdot": (lambda: torch.vdot(r(3), r(3)), 3),
    "addmm": (lambda: torch.addmm(r(5), r(2, 3), r(3, 5)), 30),
    "addmm_": (lambda: r(2, 5).addmm_(r(2, 3), r(3, 5)), 30),
    "baddbmm": (lambda: torch.baddbmm(r(5), r(7, 2, 3), r(7, 3, 5)), 210),
    "addbmm": (lambda: torch.addbmm(r(5), r(7, 2, 3), r(7, 3, 5)), 210),
    "addmv": (lambda: torch.addmv(r(2), r(2, 3), r(3)), 6),
    "addr": (lambda: torch.addr(r(2, 3), r(2), r(3)), 6),
    "activation": (lambda: torch._addmm_activation(r(5), r(2, 3), r(3, 5)), 30),
    "int_mm": (lambda: torch._int_mm(ints(32, 8), ints(8, 16)), 32 * 8 * 16),
    "int8pack": (lambda: torch._weight_int8pack_mm(r(2, 32), ints(8, 32), r(8)), 2 * 32 * 8),
    "bilinear": (lambda: nn.Bilinear(3, 5, 7)(r(2, 3), r(2, 5)), 2 * 7 * (3 * 5 + 5)),
    "grouped conv": (lambda: F.conv1d(r(2, 4, 9), r(6, 2, 3), groups=2), 2 * 6 * 7 * 2 * 3),
    "transposed": (lambda: F.conv_transpose1d(r(2, 4, 9), r(4, 5, 3), stride=2), 2 * 4 * 9 * 15),
    "slow transposed": (
        lambda: aten.slow_conv_transpose2d(r(2, 4, 3, 3), r(4, 5, 2, 2), [2, 2]),
        2 * 4 * 9 * 20,
    ),
    "slow dilated": (
        lambda: aten.slow_conv_dilated2d(r(2, 4, 3, 3), r(5, 4, 2, 2), [2, 2]),
        2 * 5 * 4 * 16,
    ),
    "conv_tbc": (lambda: torch.conv_tbc(r(9, 2, 4), r(3, 4, 5), r(5)), 7 * 2 * 5 * 12),
    "attention": (
        lambda: F.scaled_dot_product_attention(r(2, 3, 5, 8), r(2, 3, 7, 8), r(2, 3, 7, 8)),
        2 * 3 * 5 * 7 * 16,
    ),
    "lstm": (lambda: nn.LSTM(3, 5, bidirectional=True)(r(7, 2, 3)), 2 * 14 * 20 * 8),
    "coo @ dense": (lambda: FIVE.to_sparse() @ r(4, 7), 35),
    "csr @ dense": (lambda: FIVE.to_sparse_csr() @ r(4, 7), 35),
    "dense @ csc": (lambda: r(7, 3) @ FIVE.to_sparse_csc(), 35),
    "sparse.mm": (lambda: torch.sparse.mm(FIVE.to_sparse(), r(4, 7)), 35),
    "sparse mv": (lambda: FIVE.to_sparse() @ r(4), 5),
    "sparse bmm": (lambda: torch.bmm(torch.stack([FIVE, FIVE]).to_sparse(), r(2, 4, 7)), 70),
    "sparse reduce": (lambda: torch.sparse.mm(FIVE.to_sparse_csr(), r(4, 7), "sum"), 35),
    "sparse @ sparse": (lambda: torch.sparse.mm(FIVE.to_sparse(), FIVE.T.to_sparse()), 4 + 1 + 4),
    "sampled": (lambda: torch.sparse.sampled_addmm(FIVE.to_sparse_csr(), r(3, 7), r(7, 4)), 35),
}


@pytest.mark.parametrize("name", DENSE)
def test_forward(name):
    run, macs = DENSE[name]
    assert counted(run) == macs


def test_a_sparse_product_in_a_summary():
    graph = Holder(lambda m, x: torch.sparse.mm(m.edges, x), edges=FIVE.to_sparse())
    summary = summarize(graph, r(4, 5000))
    assert (summary.macs, codes(summary)) == (25_000, [])


@pytest.mark.parametrize(
    ("left", "right", "ends", "macs"),
    [
        ((48, 16), (3, 16, 32), [8, 8, 48], 48 * 16 * 32),
        ((48, 16), (3, 16, 32), [8, 8, 40], 40 * 16 * 32),
        ((3, 48, 16), (3, 16, 32), None, 3 * 48 * 16 * 32),
        ((3, 48, 16), (16, 32), [8, 16, 24], 48 * 16 * 24),
        ((48, 16), (16, 32), [4, 8], 48 * 8 * 32),
    ],
)
def test_grouped_products(left, right, ends, macs):
    given = {"self": r(left), "mat2": r(right), "offs": ends and torch.tensor(ends).int()}
    assert formula("_grouped_mm", dict(given)) == formula("_scaled_grouped_mm", given) == macs


def test_float4_holds_two_values_in_an_element():
    if not hasattr(torch, "float4_e2m1fn_x2"):
        pytest.skip("this torch has no float4")
    for dtype, values in [(torch.float8_e4m3fn, 1), (torch.float4_e2m1fn_x2, 2)]:
        given = {"self": meta(2, 16, dtype=dtype), "mat2": meta(16, 32, dtype=dtype)}
        assert formula("_scaled_mm", given, meta(2, 32)) == 2 * 16 * values * 32


def test_packed_int4_products():
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.ones(16, 64, dtype=torch.int32), 1)
    x, scales = r(3, 64), r(2, 16, 2)
    assert counted(lambda: aten._weight_int4pack_mm_for_cpu(x, packed, 32, scales)) == 3 * 64 * 16
    int4mm = torch.ops.quantized.int4mm_packed_weight_cpu
    assert counted(lambda: int4mm(x, packed, torch.tensor(32), scales)) == 3 * 64 * 16


@pytest.mark.filterwarnings("ignore")  # torch has deprecated quantized tensors
@pytest.mark.parametrize(
    ("build", "shape", "macs"),
    [
        (lambda q: q.Linear(3, 5), (2, 3), 30),
        (lambda q: q.Conv1d(4, 6, 3, groups=2), (2, 4, 9), 2 * 6 * 7 * 6),
        (lambda q: q.ConvTranspose1d(4, 5, 3), (2, 4, 9), 2 * 4 * 9 * 15),
        (lambda q: q.LSTM(3, 5, 2), (7, 2, 3), 14 * 20 * (8 + 10)),
        (lambda q: q.GRU(3, 5, bidirectional=True), (7, 2, 3), 2 * 14 * 15 * 8),
        (lambda q: q.LSTMCell(3, 5), (2, 3), 2 * 20 * 8),
    ],
)
def test_quantized_layers(build, shape, macs):
    summary = summarize(build(pytest.importorskip("torch.ao.nn.quantized.dynamic")), r(shape))
    assert (summary.macs, "uncounted-op" in codes(summary)) == (macs, False)


@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True), (False, False)])
@pytest.mark.parametrize("transposed", [False, True])
def test_convolution_backward(wanted, transposed):
    x = r(2, 4, 9, requires_grad=wanted[0])
    weight = r((4, 3, 3) if transposed else (6, 2, 3), requires_grad=wanted[1])
    convolve = F.conv_transpose1d if transposed else F.conv1d
    out = convolve(x, weight, r(6, requires_grad=True), stride=2, groups=2)
    forward = 2 * 4 * 9 * 3 * 3 if transposed else 2 * 6 * 4 * 2 * 3
    assert backward(out).macs == forward * sum(wanted)


def test_attention_backward_counts_twice_its_forward():
    query, key = r(2, 3, 5, 8, requires_grad=True), r(2, 3, 7, 8, requires_grad=True)
    count = backward(F.scaled_dot_product_attention(query, key, key))
    assert "_scaled_dot_product_flash_attention_for_cpu_backward" in count.names
    assert count.macs == 2 * 2 * 3 * 5 * 7 * 16


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_attention_kernels_of_other_devices(kernel):
    heads_first = {"query": meta(2, 3, 5, 8), "key": meta(2, 3, 7, 8), "value": meta(2, 3, 7, 8)}
    name = f"_scaled_dot_product_{kernel}_attention"
    assert formula(name, dict(heads_first)) == 3360
    assert formula(f"{name}_backward", dict(heads_first)) == 6720
    if kernel != "cudnn":
        given = {name: tensor.transpose(1, 2) for name, tensor in heads_first.items()}
        assert formula(f"_{kernel}_attention_forward", dict(given)) == 3360
        assert formula(f"_{kernel}_attention_backward", dict(given)) == 6720
        lengths = "cum_seq_q" if kernel == "flash" else "cu_seqlens_q"
        assert formula(f"_{kernel}_attention_forward", {**given, lengths: meta(3)}) is None


@pytest.mark.filterwarnings("ignore")  # torch has deprecated TorchScript
def test_heads_that_torch_pads_count_at_the_callers_width():
    """As on CUDA, one call from Python pads the heads and runs the kernel."""
    padding_kernel = torch.jit.CompilationUnit(
        """
def attend(x):
    x = torch.constant_pad_nd(x, [0, 4])
    return torch._scaled_dot_product_flash_attention(x, x, x)[0]
"""
    ).attend
    x = meta(2, 3, 5, 20).requires_grad_()
    with Count() as count:
        out = padding_kernel(x)
    assert (count.macs, backward(out).macs) == (6 * 25 * 40, 2 * 6 * 25 * 40)
    with Count() as count:
        by_hand = F.pad(x, [0, 4])
        out = torch._scaled_dot_product_flash_attention(by_hand, by_hand, by_hand)[0]
    assert (count.macs, backward(out).macs) == (6 * 25 * 48, 2 * 6 * 25 * 48)


def test_fused_recurrent_backward():
    count = backward(nn.LSTM(3, 5)(r(7, 2, 3, requires_grad=True))[0])
    if "mkldnn_rnn_layer_backward" not in count.names:
        pytest.skip("this torch has no oneDNN")
    assert count.macs == 2 * 14 * 20 * 8


def test_recurrent_kernels_of_other_devices():
    weights, x, once = [meta(20, 3), meta(20, 5), meta(20), meta(20)], meta(7, 2, 3), 14 * 20 * 8
    for kernel in ("_cudnn_rnn", "miopen_rnn"):
        assert formula(kernel, {"input": x, "weight": weights}) == once
        for of_weights in (False, True):
            given = {"input": x, "weight": weights, "output_mask": [True] * 3 + [of_weights]}
            assert formula(f"{kernel}_backward", given) == once * (1 + of_weights)
    assert formula("_lstm_mps", {"input": x, "params": weights}) == once
    assert formula("lstm_mps_backward", {"input": x, "params": weights}) == 2 * once


def test_fused_linear_backward():
    given = {"self": meta(2, 3), "grad_output": meta(2, 5), "output_mask": [False, True, True]}
    assert formula("linear_backward", given) == 30
    given = {"grad": meta(2, 5), "self": meta(2, 3), "mask": [True, True]}
    assert formula("matmul_backward", given) == 60


def test_bilinear_backward_is_what_its_kernel_multiplies():
    out = nn.Bilinear(3, 5, 7)(r(2, 3, requires_grad=True), r(2, 5, requires_grad=True))
    with torch.autograd.profiler.profile(with_flops=True) as profile:
        out.sum().backward(retain_graph=True)
    inside = sum(event.flops for event in profile.function_events if event.name == "aten::bmm")
    assert backward(out).macs == inside // 2 == 3 * 2 * 7 * 3 * 5


def test_ragged_batches_are_counted_or_marked():
    rows = torch.nested.nested_tensor([r(2, 6), r(3, 6)], layout=torch.jagged)
    summary = summarize(nn.Sequential(nn.Linear(6, 2), nn.ReLU(), nn.LayerNorm(2)), rows)
    assert (summary.macs, codes(summary)) == (60, [])


def test_a_formula_registered_with_torch_counts_from_then_on():
    @torch.library.custom_op("formulas::product", mutates_args=())
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    model = Holder(lambda _, x: product(x, x.T))
    assert codes(summarize(model, r(2, 3))) == ["uncounted-op"]
    register_flop_formula(torch.ops.formulas.product)(lambda a, b, **_: 2 * a[0] * a[1] * b[1])
    summary = summarize(model, r(2, 3))
    assert (summary.macs, codes(summary)) == (12, [])


def test_a_broken_formula_is_named():
    @torch.library.custom_op("formulas::broken", mutates_args=())
    def broken(a: torch.Tensor) -> torch.Tensor:
        return a + 1

    register_flop_formula(torch.ops.formulas.broken)(lambda a: 1)
    with pytest.raises(VmapinfoError, match=r"formula registered for formulas\.broken.*out_shape"):
        summarize(Holder(lambda _, x: broken(x)), r(2))


def kernels():
    """Every aten and quantized operator that a trace can meet."""
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, name, overload = re.match(r"(\w+)::(\w+)\.?(\w*)", full_name).groups()
        if namespace in ("aten", "quantized"):
            packet = getattr(getattr(torch.ops, namespace), name)
            if not (operator := describe(getattr(packet, overload or "default"))).composite:
                yield operator


def test_no_operator_that_sounds_like_a_product_passes_for_free():
    heavy = re.compile(
        r"(^|_)(\w*mm|matmul|dot|conv\d?d?|convolution|linear|attention|rnn|lstm|[cp]dist"
        r"|solve|svd|qr|eig\w*|inv|cholesky|fft_[cr]2[cr]|affine_grid)(_|$)"
    )
    harmless = re.compile(r"(pre|un)pack($|_fp16|_legacy)|reorder|flatten|search|thnn_fused")
    free = {operator.name for operator in kernels() if not may_multiply(operator)}
    assert len(free) > 600
    assert not {name for name in free if heavy.search(name) and not harmless.search(name)}


def test_only_rare_operators_are_doubted():
    rare = re.compile(
        r"linalg|cholesky|solve|geqrf|ormqr|fft|dist|affine_grid|_test_|foobar|linear_combination"
        r"|cslt|semi_structured|triton|_attention_|mem_eff|(conv\w*|linear|impl)_backward"
        r"|foreach_mm|constrain_range"
    )
    doubted = {o.name for o in kernels() if may_multiply(o) and formula_for(o) is None}
    assert {"_cdist_forward", "_compute_linear_combination", "linalg_qr"} <= doubted
    if torch.__version__ < "2.14":  # a later torch has operators that nobody has looked at yet
        assert not {name for name in doubted if not rare.search(name)}


def test_substitution_multiplies_by_what_lies_off_the_diagonal():
    lower, columns, rows = r(2, 5, 5).tril() + 9 * torch.eye(5), r(2, 5, 3), r(2, 3, 5)
    solve, once = torch.linalg.solve_triangular, 2 * 3 * (1 + 2 + 3 + 4)
    assert counted(lambda: solve(lower, columns, upper=False)) == once
    assert counted(lambda: solve(lower[0], rows, upper=False, left=False)) == once
    assert counted(lambda: torch.triangular_solve(columns, lower, upper=False)) == once
    assert counted(lambda: torch.cholesky_solve(columns, lower)) == 2 * once
