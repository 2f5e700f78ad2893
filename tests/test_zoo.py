"""The promises, held over every model in the zoo."""

import pytest
import torch
from oracles import codes, snapshot, torch_macs
from zoo import ZOO

from vmapinfo import Summary, diff, summarize, unstack
from vmapinfo._summary.render.rows import build_rows
from vmapinfo.torchinfo import summary as torchinfo_summary

ROWS, MANY_ROWS = 4, 6000
every_model = pytest.mark.parametrize("name", ZOO)


@every_model
def test_figures_are_exact(name):
    case, fresh = ZOO[name](ROWS), ZOO[name](ROWS)
    summary = summarize(case.model, *case.inputs)
    assert (summary.params, summary.target_params) == (case.params, case.targets)
    assert summary.macs == (
        torch_macs(fresh.model, *fresh.inputs) if case.macs is None else case.macs
    )
    assert {path: summary[path].copies for path in case.copies or {}} == (case.copies or {})
    assert set(case.notes) <= set(codes(summary))
    assert not {"uncounted-op", "uncounted-weights", "count-differs"} & set(codes(summary))
    still = summarize(case.model)
    assert still.macs is None
    assert still.params == case.params or "lazy" in codes(still)


@every_model
def test_a_note_explains_any_difference_from_parameters(name):
    case = ZOO[name](ROWS)
    summary = summarize(case.model)
    if "lazy" not in codes(summary) and summary.params != sum(
        p.numel() for p in case.model.parameters()
    ):
        assert {"unregistered", "unused-template", "tied", "quantized"} & set(codes(summary))


@every_model
def test_looking_changes_nothing(name):
    case = ZOO[name](ROWS)
    before = snapshot(case.model, case.inputs)
    summarize(case.model, *case.inputs, stats=True)
    summarize(case.model, *case.inputs, compute=True)
    unstack(case.model)
    assert snapshot(case.model, case.inputs) == before


@every_model
def test_skipping_gives_the_summary_of_a_real_run(name):
    case = ZOO[name](MANY_ROWS)
    before = snapshot(case.model, case.inputs)
    skipped = summarize(case.model, *case.inputs)
    assert snapshot(case.model, case.inputs) == before
    assert skipped.to_json() == summarize(case.model, *case.inputs, compute=True).to_json()


@every_model
@pytest.mark.parametrize("expand", [False, True])
def test_rows_add_up_at_every_depth(name, expand):
    case = ZOO[name](ROWS)
    summary = summarize(case.model, *case.inputs)
    for depth in (0, 1, 2, 3, None):
        rows = build_rows(summary, depth, expand, buffers=True).walk()
        last = [row.totals[:6] for row, _, _ in rows if not row.children]
        assert tuple(map(sum, zip(*last, strict=True))) == (
            case.params,
            summary.trainable_params,
            case.targets,
            summary.buffers,
            summary.param_bytes,
            summary.macs,
        )


@every_model
def test_json_loses_nothing(name):
    case = ZOO[name](ROWS)
    summary = summarize(case.model, *case.inputs, stats=True)
    restored = Summary.from_json(summary.to_json())
    assert restored == summary
    assert not diff(restored, summary)
    for form in ("table", "tree", "to_csv", "to_markdown", "to_html", "to_dot"):
        assert getattr(restored, form)() == getattr(summary, form)()


@every_model
def test_unstacked_module_names_are_the_paths(name):
    model = ZOO[name](ROWS).model
    unstacked = unstack(model)
    for layer in summarize(model).layers():
        module = unstacked
        for step in filter(None, layer.path.replace("*", "0").split(".")):
            module = module._modules[step]
        if layer.weights and layer.same_as is None and not layer.tags:
            assert layer.type in (module._get_name(), getattr(module, "original_name", None))


@pytest.mark.parametrize(
    "name",
    [
        n
        for n in ZOO
        if n.startswith(("team", "loss", "ensemble", "functional", "online", "tdmpc", "store"))
    ],
)
def test_torchinfo_totals_on_stacked_models(name):
    case = ZOO[name](ROWS)
    before = snapshot(case.model, case.inputs)
    traced = torchinfo_summary(case.model, input_data=list(case.inputs), verbose=0)
    still = torchinfo_summary(case.model, verbose=0)
    assert snapshot(case.model, case.inputs) == before
    assert traced.total_params == case.params
    assert still.total_params == summarize(case.model).params
    assert type(case.model).__name__ in str(traced).splitlines()[3]
    assert type(case.model).__name__ in str(still).splitlines()[3]
    if name != "store_without_template":
        assert traced.total_mult_adds > 0


@pytest.mark.parametrize("name", ["team_in_a_policy", "bidirectional_lstm", "attention_module"])
def test_figures_do_not_depend_on_the_callers_grad_mode(name):
    with torch.inference_mode():
        case = ZOO[name](ROWS)
        assert summarize(case.model, *case.inputs).macs == case.macs
