"""index.html in a real browser."""

import shutil

import pytest
from helpers import ROOT, evidence, record, subject
from playwright.sync_api import sync_playwright
from repromatrix.core.evidence import Losses
from repromatrix.driver.reports.page import render_page
from repromatrix.driver.reports.write import load_results
from repromatrix.driver.results.store import Store

BROWSER = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
QUIET = [
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium on the PATH")
def test_the_page_filters_shows_evidence_and_keeps_text_text(tmp_path):
    attack = "<img src=x onerror=alert(1)>"
    trained = evidence(
        losses=Losses("out", True, [2.0, 1.0, 0.5], [2.0, 1.1, None], [0.0, 0.01, None])
    )
    hostile = (
        subject(attack),
        [record("crashes", repro=attack, reason=f"</script>{attack}", evidence=trained)],
    )
    results = [*load_results(Store(ROOT / "tests" / "data" / "format1" / "results")), hostile]
    (tmp_path / "index.html").write_text(render_page(results, tmp_path), encoding="utf-8")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=QUIET)
        page, events = browser.new_page(), []
        for event in ("pageerror", "dialog", "request"):
            page.on(event, lambda detail, event=event: events.append(event))
        page.goto((tmp_path / "index.html").as_uri())
        assert page.locator("#grid tbody tr").count() == 2
        page.select_option("[name=verdict]", "diverges")
        assert page.locator("#grid tbody tr").count() == 1
        page.locator("#grid button").first.click()
        eager, compiled = (
            float(page.get_attribute(f"svg .{side}", "cx")) for side in ("eager", "compiled")
        )
        assert compiled > eager
        assert "rounding explains at most" in page.inner_text("#detail")
        page.select_option("[name=verdict]", "")
        page.fill("[name=search]", "onerror")
        page.locator("#grid button").click()
        assert f"</script>{attack}" in page.inner_text("#detail")
        assert [page.locator(f"#losses {shape}").count() for shape in ("polyline", "polygon")] == [
            3,
            1,
        ]
        assert page.locator("img").count() == 0
        assert events == ["request"]  # The page itself.
        browser.close()
