import sys
import traceback

import pytest
import torch
from exported import OnnxFile
from nets import Holder, TeamSpec, ensemble, mlp, observations, policy, team, team_sac, transitions
from oracles import snapshot
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn
from torch.testing import assert_close
from versions import skip_on_torch_2_7

from vmapinfo import VmapinfoError, export_onnx, export_torch, extract

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def run(file, **inputs):
    return OnnxFile(file)(inputs)


@pytest.mark.parametrize(
    ("conv", "central", "share"), [(True, False, False), (True, False, True), (False, True, True)]
)
def test_a_lazy_net_that_has_run_exports_with_a_dynamic_batch(tmp_path, conv, central, share):
    spec = TeamSpec(conv, 2, [3], central, share, td_params=True)
    net, x = spec.build(lazy=True), spec.input(7)
    expected = net(x)
    before = snapshot(net)
    file = export_onnx(net, input_size=(1, *x.shape[1:]), to=tmp_path / "a.onnx")
    assert snapshot(net) == before
    assert_close(run(file, input=x)["output"], expected)
    assert any(node.name.startswith("agent_networks.0.0/") for node in onnx.load(file).graph.node)


@pytest.mark.parametrize(
    ("build", "batch", "key"), [(lambda: policy(team(6, 4)), (3,), "action"), (ensemble, (), "out")]
)
def test_tensordict_models_are_named_after_their_keys(tmp_path, build, batch, key):
    model, data = build(), observations(7, *batch)
    file = export_onnx(model, observations(2, *batch), to=tmp_path / "a.onnx")
    with set_interaction_type(InteractionType.DETERMINISTIC):
        assert_close(run(file, observation=data["observation"])[key], model(data)[key])


def test_one_agent(tmp_path):
    net, x = team(), torch.randn(4, 3, 6)
    file = export_torch(extract(net, 2), x[:, 2], to=str(tmp_path / "a.pt2"))
    assert_close(torch.export.load(file).module()({"input": x[:, 2]})["output"], net(x)[:, 2])


@pytest.mark.parametrize(
    ("build", "clue"),
    [
        (lambda: nn.LazyLinear(2), "run it once"),
        (lambda: mlp(5, 2), "forward failed"),
        (lambda: Holder(lambda _, x: x + torch.rand_like(x)), "does not match"),
        (
            lambda: Holder(lambda _, x: torch.vmap(lambda r: r * r.sum().item())(x)),
            "forward failed",
        ),
        (
            lambda: Holder(lambda _, x: x if x.sum() > 0 else -x),
            "cannot export|nothing was written",
        ),
        (lambda: Holder(lambda _, x: x.view(18)), "batch"),
    ],
)
def test_a_failure_leaves_the_file_and_the_process_as_they_were(tmp_path, build, clue):
    model, file = build(), tmp_path / "a.onnx"
    export = export_torch if clue in ("does not match", "batch") else export_onnx
    file.write_text("earlier")
    before = snapshot(model)
    with pytest.raises(VmapinfoError, match=clue):
        export(model, input_size=(3, 6), to=file)
    assert snapshot(model) == before
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "earlier")
    assert torch._C._functorch.peek_interpreter_stack() is None


def test_a_loss_is_refused(tmp_path):
    with pytest.raises(VmapinfoError, match="Export its actor"):
        export_torch(team_sac(), transitions(2, 3), to=tmp_path / "a.pt2")


def test_the_examples_own_batch_size_is_checked(tmp_path):
    model = Holder(lambda _, x: x * (2 if x.shape[0] > 8 else 1) + 1)
    with pytest.raises(VmapinfoError):
        export_torch(model, torch.ones(16, 6), to=tmp_path / "a.pt2")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("agent", [None, 1])
@pytest.mark.parametrize(
    ("forward", "clue"),
    [
        (lambda _, x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
        (lambda _, x: torch.special.bessel_j0(x), "bessel_j0"),
        (lambda _, x: x + torch.rand_like(x), "random numbers"),
    ],
)
def test_a_failure_is_short_and_names_the_layer(tmp_path, capfd, forward, clue, agent):
    model = nn.Sequential(nn.Identity(), nn.Sequential(Holder(forward)))
    with pytest.raises(VmapinfoError, match=clue) as caught:
        export_onnx(model, torch.ones(1, 3, 6), agent=agent, batch=1, to=tmp_path / "a.onnx")
    assert "'1.0' (Holder)" in str(caught.value)
    assert len("".join(traceback.format_exception(caught.value)).splitlines()) < 40
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("forward", "agent"),
    [
        (lambda m, x: torch.vmap(m.layer, 1, 1)(x), None),
        (lambda _, x: torch.cond(x.sum() > 0, torch.tanh, torch.sin, (x,)), 1),
    ],
)
@pytest.mark.filterwarnings("ignore:agent 1 needs")
def test_a_failure_after_the_forward_names_the_layer(tmp_path, forward, agent):
    if agent is not None:
        skip_on_torch_2_7("fails in a pass that names no node")
    model = nn.Sequential(nn.Identity(), Holder(forward, layer=nn.Linear(6, 2)))
    try:
        export_onnx(model, torch.ones(2, 3, 6), agent=agent, batch=2, to=tmp_path / "a.onnx")
    except VmapinfoError as error:
        message = str(error)
    else:
        pytest.skip("this torch can export it")
    assert "'1' (Holder)" in message


def test_a_dtype_that_the_runtime_lacks_is_named(tmp_path):
    net, x = nn.Linear(6, 2).bfloat16(), torch.randn(1, 3, 6).bfloat16()
    with pytest.raises(VmapinfoError, match=r"lacks bfloat16.*\.float\(\)"):
        export_onnx(net, x, batch=1, to=tmp_path / "a.onnx")
    file = export_torch(net, x, to=tmp_path / "a.pt2")
    assert_close(
        torch.export.load(file).module()({"input": x})["output"], net(x), atol=0.05, rtol=0
    )


@pytest.mark.parametrize("export", [export_onnx, export_torch])
def test_a_layer_that_merges_in_eval_mode_merges_only_in_the_file(tmp_path, export):
    class Merging(nn.Linear):
        def train(self, mode=True):
            if self.training and not mode:
                self.weight.data += 1
                self.bias.detach().numpy()[:] += 1
            return super().train(mode)

    model, x = nn.Sequential(Merging(6, 2000)), torch.randn(3, 6)
    before = snapshot(model)
    file = export(model, x, to=tmp_path / "a.pt2")
    assert snapshot(model) == before
    loaded = OnnxFile(file) if export is export_onnx else torch.export.load(file).module()
    assert_close(loaded({"input": x})["output"], model.eval()(x))


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"\[onnx\]"):
        export_onnx(team(), input_size=(1, 3, 6), to=tmp_path / "a.onnx")
