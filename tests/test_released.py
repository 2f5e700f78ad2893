"""What users stored with a release must open whole, and match today's summary of the model."""

import pickle
from pathlib import Path

import pytest
import tensordict
import torch
from released import OPTIONS, TRACED, UNSTACKED
from torch.testing import assert_close

from vmapinfo import Summary, VmapinfoError, diff, summarize

STORED = Path(__file__).parent / "data" / "released"
# Other versions of these libraries build other layers, and pickle other attributes.
same_libraries = pytest.mark.skipif(
    not tensordict.__version__.startswith("0.15"), reason="stored with tensordict 0.15"
)


def figures(summary):
    names = "path type copies params params_each target_params buffers macs output_shapes".split()
    return [[getattr(layer, name) for name in names] for layer in summary.layers()]


def opened(name):
    unpickled = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    return Summary.from_json((STORED / f"{name}.json").read_bytes()), unpickled


@pytest.mark.parametrize("name", TRACED)
def test_stored_summaries_open_whole(name):
    from_json, unpickled = opened(name)
    assert from_json == unpickled == Summary.from_json(unpickled.to_json())
    for stored in (from_json, unpickled):
        assert stored.tree() + "\n" == (STORED / f"{name}.tree.txt").read_text("utf-8")
        for text in (str(stored), stored.table(), stored.to_html(), stored.to_markdown()):
            assert "3 agents" in text


@same_libraries
@pytest.mark.parametrize("name", TRACED)
def test_stored_summaries_match_todays(name):
    today = summarize(*TRACED[name](), stats=True, **OPTIONS.get(name, {}))
    for stored in opened(name):
        assert not diff(stored, today)
        assert not diff(today, stored)
        assert stored.tree() == today.tree()
        assert figures(stored) == figures(today)
        if name in OPTIONS:
            assert stored.backward_macs == today.backward_macs > 0
            assert (stored.memory.peak, stored.optimizer) == (today.memory.peak, today.optimizer)


@same_libraries
@pytest.mark.parametrize("name", UNSTACKED)
def test_stored_unstacked_models_still_run(name):
    model, given = UNSTACKED[name]()
    stored = torch.load(STORED / f"{name}.pt", weights_only=False)
    if isinstance(model, list):
        got, right = stored(given)["0"], model[0](given)
    else:
        got, right = stored(given.clone()), model(given.clone())
    assert_close(*((got["out"], right["out"]) if "ensemble" in name else (got, right)))


@same_libraries
@pytest.mark.parametrize("name", ["loss", "loss_v2", "loss_v3"])
def test_a_stored_unstacked_loss_has_its_members(name):
    stored = torch.load(STORED / f"{name}.pt", weights_only=False)
    assert stored.qvalue_network[1].module.agent_networks[2][0].weight.shape == (8, 24)
    with pytest.raises(VmapinfoError, match="cannot run as a whole"):
        stored()
