import sys

import pytest
import torch
from nets import Functional, Holder, TeamSpec, as_child, ensemble, mlp, observations, policy, team
from oracles import snapshot
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn
from torch.testing import assert_close

from vmapinfo import VmapinfoError, export_onnx, extract

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")


def run(file, **inputs):
    session = onnxruntime.InferenceSession(str(file))
    outputs = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    return {
        entry.name: torch.from_numpy(out)
        for entry, out in zip(session.get_outputs(), outputs, strict=True)
    }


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
    file = export_onnx(extract(net, 2), x[:, 2], to=str(tmp_path / "a.onnx"))
    assert_close(run(file, input=x[:, 2])["output"], net(x)[:, 2])


@pytest.mark.parametrize(
    ("build", "clue"),
    [
        (lambda: nn.LazyLinear(2), "run it once"),
        (lambda: Functional(as_child), "extract"),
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
    file.write_text("earlier")
    before = snapshot(model)
    with pytest.raises(VmapinfoError, match=clue):
        export_onnx(model, input_size=(3, 6), to=file)
    assert snapshot(model) == before
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "earlier")
    assert torch._C._functorch.peek_interpreter_stack() is None


def test_the_examples_own_batch_size_is_checked(tmp_path):
    model = Holder(lambda _, x: x * (2 if x.shape[0] > 8 else 1) + 1)
    with pytest.raises(VmapinfoError):
        export_onnx(model, torch.ones(16, 6), to=tmp_path / "a.onnx")
    assert not list(tmp_path.iterdir())


def test_a_missing_package_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match=r"\[onnx\]"):
        export_onnx(team(), input_size=(1, 3, 6), to=tmp_path / "a.onnx")
