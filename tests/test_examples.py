"""Runs the examples, and every Python block in the README and the docs."""

import doctest
import re
import runpy
import sys
from pathlib import Path

import pytest

import vmapinfo

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_each_page_prints_what_it_shows(page, capsys, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    for sign, package in {".svg": "pygraphviz", "VmasEnv": "vmas", "onnx": "onnxruntime"}.items():
        if any(sign in code for code, _ in EXAMPLE.findall(text)):
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "page"}
    for code, shown in EXAMPLE.findall(text):
        exec(code, scope)
        assert capsys.readouterr().out == shown


PUBLIC_CALLS = [
    *(("vmapinfo", name) for name in vmapinfo.__all__ if name.islower() or name == "Summary"),
    *(
        (module.__name__, name)
        for module in (vmapinfo.testing, vmapinfo.torchinfo, vmapinfo.callbacks)
        for name in module.__all__
    ),
]
NEEDS = {
    "export_onnx": "onnxruntime",
    "LightningCallback": "lightning",
    "BenchMARLCallback": "benchmarl",
}


@pytest.mark.parametrize(("module", "name"), PUBLIC_CALLS)
def test_each_public_call_has_an_example_that_runs(module, name, tmp_path, monkeypatch):
    pytest.importorskip(NEEDS.get(name, "torch"))
    monkeypatch.chdir(tmp_path)
    call = getattr(sys.modules[module], name)
    example = doctest.DocTestParser().get_doctest(call.__doc__, {name: call}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert attempted > failed == 0


def test_links_lead_somewhere():
    for page in PAGES:
        prose = EXAMPLE.sub("", page.read_text("utf-8"))
        for target in re.findall(r"\]\((?!http)([^)#]+)", prose):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    names = [*vmapinfo.__all__, *vmapinfo.testing.__all__, *vmapinfo.torchinfo.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", reference)] == []


def test_the_demo(capsys):
    runpy.run_path(str(ROOT / "examples" / "demo.py"))
    assert "352,051,200" in capsys.readouterr().out


def test_the_training_example(tmp_path, capsys, monkeypatch):
    for package in ("vmas", "pygraphviz", "onnxruntime"):
        pytest.importorskip(package)
    monkeypatch.setattr(sys, "argv", ["mappo_vmas.py", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / "mappo_vmas.py"))
    out = capsys.readouterr().out
    assert re.findall(r"^  \[(.+?)\]", out, re.MULTILINE) == [
        *("no-gradient", "no-gradient", "mixed-rows", "mixed-agents"),
        *("dead-layer", "dead-layer", "non-finite", "outlier"),
    ]
    updated, stale = (float(line.split()[-1]) for line in out.splitlines()[-2:])
    assert stale > 2 * updated
    assert (tmp_path / "loss.html").exists()
