"""Stacks without a template: what is recognised, what is not, and how many params are active."""

import pytest
import torch
import torch.nn.functional as F
from nets import BatchedLinear, Holder, mlp, team
from oracles import mlp_params
from torch import nn

from vmapinfo import summarize
from vmapinfo._resolve import resolve
from vmapinfo._resolve.candidates import is_raw
from vmapinfo._summary.layer import Stack


def weight(*shape):
    return nn.Parameter(torch.randn(*shape))


def batched(summary):
    return {
        f"{layer.path}.{w.name}".strip("."): w.batched
        for layer in summary.layers()
        for w in layer.weights
        if w.batched
    }


PRODUCTS = {
    "bmm": lambda x, w: torch.bmm(x, w),
    "matmul": lambda x, w: x @ w,
    "broadcast": lambda x, w: (x.transpose(0, 1)[:, :, None] @ w)[:, :, 0].transpose(0, 1),
    "einsum": lambda x, w: torch.einsum("ebi,eio->ebo", x, w),
    "members second": lambda x, w: torch.einsum("bei,eio->ebo", x.transpose(0, 1), w),
    "shared input": lambda x, w: torch.einsum("bi,eio->ebo", x[0], w),
    "shared input, matmul": lambda x, w: x[0] @ w,
    "on the left": lambda x, w: (w.mT @ x.mT).mT,
    "cast": lambda x, w: (x.double() @ w.double()).float(),
    "masked": lambda x, w: x @ (w * torch.ones(w.shape[1:]).tril()),
    "vmap": lambda x, w: torch.vmap(torch.mm)(x, w),
    "loop": lambda x, w: torch.stack([x[e] @ w[e] for e in range(7)]),
    "cast in a loop": lambda x, w: torch.stack([x[0].double() @ one.double() for one in w]),
}


@pytest.mark.parametrize("width", [6, 300])  # the wide one's products are skipped
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
def test_products_over_the_first_dimension(product, width):
    model = Holder(
        lambda self, x: product(x, self.w) + self.b[:, None],
        w=weight(7, width, 9),
        b=weight(7, 9),
        shared=weight(9),
    )
    summary = summarize(model, torch.randn(7, 40, width))
    assert batched(summary) == {"w": Stack(7), "b": Stack(7)}
    assert summary.active_params == summary.params
    assert summary.root.copies == 1


def heads(self, x):
    split = torch.einsum("btd,hdk->bhtk", x, self.w)
    return split.transpose(1, 2).flatten(2)


LOOK_ALIKES = {
    "heads of an ordinary weight": ((8, 8), lambda m, x: x[0] @ m.w.view(2, 4, 8).mT),
    "a weight for each head": ((2, 8, 4), heads),
    "positions": ((4, 1, 8), lambda m, x: x + m.w),
    "convolution": ((4, 3, 2), lambda m, x: F.conv1d(x, m.w)),
    "bilinear": ((4, 8, 8), lambda m, x: torch.einsum("bi,oij,bj->bo", x[0], m.w, x[1])),
    "mixed bases": ((4, 8, 8), lambda m, x: x @ torch.einsum("e,eio->io", x[:, 0, 0], m.w)),
    "layers in a row": ((2, 8, 8), lambda m, x: (x @ m.w[0]).relu() @ m.w[1]),
    "query, key, value": ((3, 8, 8), lambda m, x: (x @ m.w[0]) @ (x @ m.w[1]).mT @ (x @ m.w[2])),
    "unused": ((4, 8, 8), lambda m, x: x + 1),
}


@pytest.mark.parametrize(("shape", "run"), LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_shape_alone_makes_no_stack(shape, run):
    summary = summarize(Holder(run, w=weight(*shape)), torch.randn(4, 3, 8))
    assert (batched(summary), summary.inactive_params) == ({}, 0)


def test_any_weight_whose_axis_meets_the_members_is_theirs():
    norm = Holder(lambda self, x: F.layer_norm(x, [16]) * self.scale, scale=weight(7, 1, 16))
    places = Holder(lambda self, x: x + self.pos_embedding, pos_embedding=weight(7, 1, 5))
    model = nn.Sequential(places, BatchedLinear(5, 16), norm, nn.Linear(16, 7))
    found = batched(summarize(model, input_size=(7, 4, 5)))
    assert set(found) == {"0.pos_embedding", "1.weight", "1.bias", "2.scale"}


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.mean(1), lambda y: y.amin(1)])
def test_heads_of_an_ensemble_on_one_trunk(finish):
    def run(self, x):
        return finish(torch.einsum("bi,eoi->beo", self.trunk(x), self.w))

    model = Holder(run, trunk=nn.Linear(3, 5), w=weight(7, 2, 5))
    assert batched(summarize(model, input_size=(4, 3))) == {"w": Stack(7)}


def test_bases_that_are_summed_are_no_members_even_beside_some():
    def run(self, x):
        return self.members(x) @ torch.einsum("e,eio->io", x[:, 0, 0], self.bases)

    model = Holder(run, members=BatchedLinear(5, 6), bases=weight(7, 6, 2))
    assert set(batched(summarize(model, input_size=(7, 4, 5)))) == {
        "members.weight",
        "members.bias",
    }


def test_weights_in_one_flat_buffer():
    flat = torch.randn(7 * 30 + 36)
    first, second = nn.Parameter(flat[:210].view(7, 5, 6)), nn.Parameter(flat[210:].view(6, 6))
    model = Holder(lambda self, x: x @ self.a @ self.b, a=first, b=second)
    assert batched(summarize(model, input_size=(7, 4, 5))) == {"a": Stack(7)}


def test_batched_weights_inside_a_stack():
    weights, _ = torch.func.stack_module_state([BatchedLinear(5, 2) for _ in range(3)])
    weights["weight"].data[2, 4, 0, 0] = torch.nan
    summary = summarize(BatchedLinear(5, 2), params=weights, input_size=(7, 4, 5), stats=True)
    assert batched(summary) == {"*.weight": Stack(7), "*.bias": Stack(7)}
    assert [(n.path, "member 2, member 4" in n.message) for n in summary.notes] == [("2", True)]


@pytest.mark.parametrize("model", [team(), mlp(6, 7, 2), nn.Conv1d(3, 7, 2), nn.Bilinear(2, 2, 7)])
def test_ordinary_models_have_no_raw_weights(model):
    assert not any(is_raw(slot, 2) for slot in resolve(model).slots)
    assert summarize(model).inactive_params == 0


def test_the_user_can_name_the_members():
    model = nn.Sequential(BatchedLinear(5, 16), nn.Linear(16, 7), nn.Conv1d(4, 7, 1))
    assert (batched(summarize(model)), summarize(model).active_params) == ({}, None)
    summary = summarize(model, members=7, stats=True)
    assert batched(summary) == {"0.weight": Stack(7), "0.bias": Stack(7)}
    assert summary.active_params == summary.params
    norms = [one.norm().item() for one in model[0].weight]
    assert summary["0"].weights[0].batched_stats.norm == pytest.approx(norms)


@pytest.mark.parametrize(
    ("members", "error", "words"),
    [(6, ValueError, "could: 7"), (0, ValueError, "2 or more"), ("7", TypeError, "whole number")],
)
def test_members_that_do_not_fit(members, error, words):
    with pytest.raises(error, match=words):
        summarize(BatchedLinear(5, 2), members=members)


def test_notes_name_the_member():
    model = nn.Sequential(BatchedLinear(5, 16), nn.Tanh(), BatchedLinear(16, 2))
    model(torch.randn(7, 4, 5))[1:].sum().backward()
    for parameter in model.parameters():
        parameter.data[3] = parameter.data[2]
    model[2].weight.data[4, 0, 0] = torch.nan
    notes = {note.code: note for note in summarize(model, members=7, stats=True).notes}
    assert (notes["non-finite"].path, notes["no-gradient"].path) == ("2", "0")
    assert "member 4" in notes["non-finite"].message
    assert "member 0" in notes["no-gradient"].message
    assert notes["identical-members"].message.startswith("member 2 and member 3 ")


def gathered(self, x):
    chosen = self.gate(x).topk(2).indices
    return (x[:, None, None] @ self.w[chosen])[:, :, 0].sum(1) + self.b[chosen].sum(1)


def sliced(self, x):
    chosen, out = self.gate(x).topk(2).indices, torch.zeros_like(x)
    for expert in chosen.unique().tolist():
        rows = (chosen == expert).any(1)
        out[rows] += x[rows] @ self.w[expert] + self.b[expert]
    return out


def masked(self, x):
    scores = self.gate(x)
    top = scores.topk(2)
    gates = torch.zeros_like(scores).scatter(1, top.indices, top.values)
    return (gates.T[..., None] * (x.expand(5, -1, -1) @ self.w + self.b[:, None])).sum(0)


def fused(self, x):
    top = self.gate(x).topk(2)
    gates = torch.zeros(len(x), 5).scatter(1, top.indices, top.values)
    return torch.einsum("bei,eio->bo", gates[..., None] * (x[:, None] + self.b), self.w)


def masked_afterwards(self, x):
    outputs = x.expand(5, -1, -1) @ self.w + self.b[:, None]
    return outputs[self.gate(x).topk(2).indices.T, torch.arange(len(x))].sum(0)


@pytest.mark.parametrize("run", [gathered, sliced, masked, fused, masked_afterwards])
def test_routed_experts(run):
    model = Holder(run, gate=nn.Linear(6, 5), w=weight(5, 6, 6), b=weight(5, 6))
    summary = summarize(model, input_size=(3, 6))
    assert batched(summary) == dict.fromkeys("wb", Stack(5, "experts", active=2))
    assert summary.inactive_params == 3 * (36 + 6)


def test_experts_whose_router_is_elsewhere_are_of_unknown_activity():
    model = Holder(lambda self, x, chosen: x[:, None] @ self.w[chosen], w=weight(5, 6, 6))
    summary = summarize(model, torch.randn(3, 6), torch.tensor([0, 4, 1]))
    assert (list(batched(summary)), summary.active_params) == (["w"], None)


def test_a_greedy_action_routes_nothing():
    def run(self, x):
        return self.critics(x.expand(7, -1, -1) + self.actor(x).argmax(-1, keepdim=True))

    model = Holder(run, actor=nn.Linear(5, 7), critics=BatchedLinear(5, 1))
    summary = summarize(model, input_size=(4, 5))
    assert (set(batched(summary).values()), summary.inactive_params) == ({Stack(7)}, 0)


def listed(choose):
    def run(self, x):
        chosen, out = choose(self.gate(x)), torch.zeros_like(x)
        for at, net in enumerate(self.nets):
            rows = (chosen == at).any(1).nonzero()[:, 0]
            out[rows] += net(x[rows])
        return out

    return run


def in_a_row(self, x):
    x = x + self.gate(x).topk(2).values.sum()
    for net in self.nets:
        x = x + net(x)
    return x


def soft(self, x):
    outputs = torch.stack([net(x) for net in self.nets], -1)
    return (outputs * self.gate(x).softmax(-1)[:, None]).sum(-1)


@pytest.mark.parametrize(
    ("run", "idle"),
    [
        (listed(lambda scores: scores.topk(2).indices), 3),
        (listed(lambda scores: scores.argmax(1, keepdim=True)), 4),
        (in_a_row, 0),
        (soft, 0),
    ],
)
def test_experts_in_a_list(run, idle):
    def block():
        nets = nn.ModuleList(mlp(6, 8, 6) for _ in range(5))
        return Holder(run, gate=nn.Linear(6, 5), nets=nets)

    summary = summarize(nn.Sequential(block(), block()), input_size=(3, 6))
    assert summary.inactive_params == 2 * idle * mlp_params(6, 8, 6)


def test_a_list_of_experts_without_inputs():
    model = Holder(gate=nn.Linear(6, 5), experts=nn.ModuleList(mlp(6, 8, 6) for _ in range(5)))
    assert summarize(model).active_params is None
    model.top_k = 2
    assert summarize(model).inactive_params == 3 * mlp_params(6, 8, 6)


@pytest.mark.parametrize("kernel", ["eager", "batched_mm", "grouped_mm"])
def test_mixtral_with_each_kernel(kernel):
    transformers = pytest.importorskip("transformers", minversion="5")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=kernel)
    for layer in model.model.layers:  # only the run is left to tell
        layer.mlp.experts.num_experts = torch.tensor(8).numpy()[()]
    summary = summarize(model.eval(), torch.arange(6)[None])
    assert list(batched(summary).values()) == [Stack(8, "experts", active=2)] * 4
    assert summary.inactive_params == 2 * 6 * 3 * 32 * 48


def test_mixtral_8x7b_on_the_meta_device():
    transformers = pytest.importorskip("transformers", minversion="5")
    with torch.device("meta"):
        model = transformers.MixtralForCausalLM(transformers.MixtralConfig())
    summary = summarize(model)
    assert summary.inactive_params == 32 * 6 * 3 * 4096 * 14336
    assert (round(summary.active_params / 1e8), round(summary.params / 1e8)) == (129, 467)
