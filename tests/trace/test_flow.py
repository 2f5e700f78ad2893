"""Following tensors changes nothing that the forward or a hook can see."""

import torch
from nets import Holder, mlp
from torch import nn

from vmapinfo import summarize


def test_a_layer_that_returns_its_input_costs_no_memory():
    def peak(*between):
        model = nn.Sequential(nn.Linear(16, 1024), *between, nn.ReLU(True), nn.Linear(1024, 1))
        return summarize(model, torch.randn(2048, 16), backward=True).memory.peak

    assert peak(nn.Identity()) == peak()


def test_a_layer_that_returns_its_input_returns_that_very_tensor():
    model = Holder(lambda m, x: x if m.same(x) is x else x.sum(), same=nn.Identity())
    assert summarize(model, torch.ones(2, 3)).root.output_shapes == ((2, 3),)


def test_a_tensor_that_a_hook_saves_holds_nothing_of_ours(tmp_path):
    model, file = mlp(6, 8, 2), tmp_path / "hidden.pt"
    model[1].register_forward_pre_hook(lambda _, args: torch.save(args[0], file))
    summarize(model, torch.ones(2, 6))
    assert vars(torch.load(file, weights_only=True)) == {}


def test_a_tensor_is_not_taken_for_a_freed_one_with_its_id():
    def run(m, x):
        results = [m.a(x) for _ in range(4)]
        del results
        return m.b(torch.stack([torch.ones(2, 3) for _ in range(50)]))

    flow = summarize(Holder(run, a=nn.Linear(3, 3), b=nn.Linear(3, 3)), torch.ones(2, 3)).flow
    ends = {(flow.vertices[e.source].path, flow.vertices[e.target].path) for e in flow.edges}
    assert ends == {("", "a"), ("b", "")}
