import os
import shutil

import pytest
import torch
from made_up import routed_step
from nets import Holder, team, team_sac
from torch import nn

from vmapinfo import summarize

HOSTILE = "<img src=x onerror=alert(1)></style><script>alert(1)</script>"


@pytest.fixture(scope="module")
def page():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = (
        os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    )
    if not chromium:
        pytest.skip("needs Chromium on the PATH, or in $CHROMIUM")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )
        yield browser.new_page()
        browser.close()


def test_a_click_folds_a_subtree(page, tmp_path):
    summarize(team(), input_size=(2, 3, 6)).save(tmp_path / "a.html")
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "a.html").as_uri())
    assert page.get_by_text("Tanh").first.is_visible()
    page.get_by_text("× 3 agents").first.click()
    assert not page.get_by_text("Tanh").first.is_visible()
    assert requests == [(tmp_path / "a.html").as_uri()]


def test_a_saved_page_opens_on_the_overview_and_holds_the_full_table(page, tmp_path):
    summarize(team_sac()).save(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    assert "Linear(24, 8)" in page.inner_text("body")
    assert not any(word in page.inner_text("body") for word in ("ModuleList", "template"))
    page.get_by_text("with every layer").click()
    assert all(word in page.inner_text("body") for word in ("ModuleList", "template"))


def test_badges_notes_and_health(page):
    model = Holder(loss=team_sac(), other=team(share=True).requires_grad_(False))
    model.other.params["0", "bias"].data[0] = torch.nan
    page.set_content(summarize(model, stats=True).to_html())
    badges = set(page.locator(".vi-badge").all_text_contents())
    assert {
        "× 2 critics",
        "× 3 agents",
        "shared by 3 agents",
        "target",
        "frozen",
        "non-finite",
    } <= badges
    assert page.locator(".vi-bar").count() > 3


def test_names_stay_text_and_the_page_around_keeps_its_style(page):
    around = (
        "<table><tr><td id=cell>x</td></tr></table><details><summary id=fold>y</summary></details>"
    )
    styles = """['#cell', '#fold', 'body']
        .map(selector => getComputedStyle(document.querySelector(selector)))
        .map(style => [style.font, style.padding, style.color, style.cursor])"""
    page.set_content(around)
    before = page.evaluate(styles)
    page.set_content(around + summarize(nn.ModuleDict({HOSTILE: nn.ReLU()})).to_html())
    assert page.evaluate(styles) == before
    assert page.locator("img, script").count() == 0
    assert HOSTILE in page.inner_text(".vi-tree")


def test_text_follows_the_colour_scheme(page, tmp_path):
    summarize(team()).save(tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    for scheme, colour in (("light", "rgb(0, 0, 0)"), ("dark", "rgb(255, 255, 255)")):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("getComputedStyle(document.querySelector('.vi-cell')).color") == colour


def test_a_step_has_a_plot_of_its_memory(page):
    page.set_content(routed_step().to_html())
    bars = page.locator(".vi-plot rect")
    heights = [bar.bounding_box()["height"] for bar in bars.all()]
    assert [height / heights[1] for height in heights] == pytest.approx([0.716, 1, 0.828], abs=0.01)
    assert page.locator(".vi-peak").text_content() == "1.0 kB in backward, at team.*"
    assert page.locator("script").count() == 0


def test_a_notebook_can_open_the_rows_that_had_no_room(page):
    model = nn.Sequential(*(nn.Linear(n, n) for n in range(1, 200)))
    page.set_content(summarize(model)._repr_html_())
    assert page.locator(".vi-row:visible").count() <= 60
    assert not page.get_by_text("(9, 9)").is_visible()
    page.get_by_text("others").click()
    assert page.get_by_text("(9, 9)").is_visible()
