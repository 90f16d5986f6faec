"""The built manual, at the widths of a laptop and a phone."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("playwright.sync_api")

from scripts.benchmarks.report_page import chromium

pytestmark = [
    pytest.mark.slow,
    pytest.mark.integration,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium"),
]

CLIPPED = """() => [...document.querySelectorAll("article pre code")]
    .filter(code => code.scrollWidth > code.clientWidth).map(code => code.textContent)"""
# A word of prose may break after a hyphen. A name in code may not.
BROKEN = """() => {
    const broken = [], range = document.createRange();
    for (const table of document.querySelectorAll("article table")) {
        const texts = document.createTreeWalker(table, NodeFilter.SHOW_TEXT);
        for (let text; (text = texts.nextNode()); ) {
            const word = text.parentElement.closest("code") ? /\\S+/g : /[\\w.$%]+/g;
            for (const found of text.data.matchAll(word)) {
                range.setStart(text, found.index);
                range.setEnd(text, found.index + found[0].length);
                const tops = new Set([...range.getClientRects()].map(box => box.top));
                if (tops.size > 1) broken.push(found[0]);
            }
        }
    }
    return broken;
}"""
TOO_WIDE = "() => document.documentElement.scrollWidth > innerWidth"


@pytest.mark.timeout(600)
def test_the_home_pages_examples_are_whole_and_no_table_breaks_a_name(tmp_path):
    pytest.importorskip("mkdocs")
    build = [sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    with_tables = [e for e in tmp_path.rglob("index.html") if "<table>" in e.read_text("utf-8")]
    assert with_tables
    faults = []
    with chromium() as browser:
        for width in 1366, 360:
            page = browser.new_page(viewport={"width": width, "height": 800})
            page.goto((tmp_path / "index.html").as_uri())
            assert page.locator("article pre code").count()
            faults += [(width, "clipped", each) for each in page.evaluate(CLIPPED)]
            for path in with_tables:
                page.goto(path.as_uri())
                faults += [(width, path.parent.name, each) for each in page.evaluate(BROKEN)]
                faults += [(width, path.parent.name, "too wide")] * page.evaluate(TOO_WIDE)
    assert faults == []
