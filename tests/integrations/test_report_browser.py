import shutil
from contextlib import contextmanager

import pytest

import executionkit as ek
from executionkit import Budget, MockProvider, Price, TraceEvent
from executionkit.agents import Agent, Pipeline
from executionkit.integrations.report import Recorder
from tests.support import NO_WAIT, asks, reply

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium"),
]

HOSTILE = "</script><script>document.title=1</script><img src=x onerror=document.title=1><!--"


@pytest.fixture
def browse(tmp_path):
    """Opens a recorder's page, and fails on any script error or request for anything else."""

    @contextmanager
    def open_page(recorder, title="Run report", **options):
        url = recorder.save_html(tmp_path / "report.html", title=title).as_uri()
        flags, faults, requests = ["--disable-gpu", "--disable-quic"], [], []
        with sync_api.sync_playwright() as playwright:
            path = shutil.which("chromium")
            with playwright.chromium.launch(executable_path=path, args=flags) as browser:
                page = browser.new_page(viewport={"width": 1280, "height": 900}, **options)
                page.on("pageerror", lambda error: faults.append(error))
                page.on("console", lambda message: faults.append(message.text))
                page.on("request", lambda request: requests.append(request.url))
                page.goto(url)
                yield page
        assert (faults, requests) == ([], [url])

    return open_page


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@pytest.fixture
def small():
    """Six calls, of which one fails; the other five cost a cent each."""
    recorder, price = Recorder(include_content=True), Price(0, 2000)
    voter = MockProvider([ek.ProviderError("Busy."), reply(), reply(), reply()], price=price)
    clerk = MockProvider([asks(("add", {"a": 1, "b": 2})), reply("Three.")], price=price)
    cap = Budget(output_tokens=20)
    with ek.scope(Budget(usd=0.1), trace=recorder):
        ek.consensus_sync(voter, "q", num_samples=3, max_tokens=10, max_cost=cap, retry=NO_WAIT)
        ek.run_sync(Pipeline([Agent("clerk", clerk, tools=[add])]).run("q"))
    return recorder


def names(page):
    return page.locator("#sheet .name").all_text_contents()


def test_the_page_shows_totals_spend_against_the_cap_and_where_it_went(browse, small):
    with browse(small) as page:
        assert page.locator("#tiles b").all_text_contents()[:3] == ["$0.05 of $0.10", "75", "6"]
        expect(page.locator("#reading")).to_have_text("$0.05 · 50% of the cap of $0.10")
        heights = "(chart) => ['.curve', '.cap'].map((name) => chart.querySelector(name).getBBox())"
        boxes = f"(chart) => ({heights})(chart).map(({{y, height}}) => [y, y + height])"
        (top, floor), (cap, _) = page.locator("#chart").evaluate(boxes)
        assert (floor - top) / (floor - cap) == pytest.approx(0.5, abs=0.01)
        assert page.locator("#groups .share").all_text_contents() == [
            "consensus$0.0360%",
            "pipeline / react_loop$0.0240%",
            "(no agent)$0.0360%",
            "clerk$0.0240%",
            "mock$0.05100%",
        ]
        for kind in "pattern", "agent", "call", "tool", "failed", "held":
            assert page.locator(f"#sheet .track .{kind}").count(), kind
        page.get_by_role("button", name="Output tokens").click()
        page.click("#row-0 .name")
        expect(page.locator("#reading")).to_have_text("15 · 75% of the cap of 20")
        page.locator("#chart").hover(position={"x": 1, "y": 50})
        expect(page.locator("#reading")).to_contain_text("0 by ")


def test_the_timeline_can_be_filtered_folded_zoomed_and_read_by_keyboard(browse, small):
    with browse(small) as page:
        page.check("#trouble")
        assert names(page) == ["consensus", "mock"]
        page.uncheck("#trouble")
        page.fill("#search", "THREE")
        assert names(page) == ["pipeline", "clerk", "react_loop", "mock"]
        page.fill("#search", "")
        page.click("#row-0 .twist")
        assert names(page)[:2] == ["consensus", "pipeline"]
        for key in "End", "ArrowUp":
            page.press("#rows", key)
        assert page.locator("#details pre").all_text_contents() == ['{"a": 1, "b": 2}', "3"]
        page.press("#rows", "Escape")
        expect(page.locator("#details")).to_be_hidden()

        page.dblclick("#row-5 .name")
        bar, track = page.locator("#row-5 .track i"), page.locator("#row-5 .track")
        assert bar.bounding_box()["width"] == pytest.approx(track.bounding_box()["width"], abs=1)
        page.click("#unzoom")
        ruler = page.locator("#ticks")
        ruler.drag_to(ruler, source_position={"x": 9, "y": 9}, target_position={"x": 90, "y": 9})
        expect(page.locator("#unzoom")).to_be_visible()


def test_hostile_text_stays_text(browse):
    recorder = Recorder(include_content=True)
    provider = MockProvider([asks((HOSTILE, {HOSTILE: HOSTILE})), HOSTILE])
    provider.model = HOSTILE
    with ek.scope(trace=recorder):
        ek.run_sync(Pipeline([Agent(HOSTILE, provider, tools=[add])]).run(HOSTILE))
    with browse(recorder, title=HOSTILE) as page:
        assert names(page) == ["pipeline", HOSTILE, "react_loop", HOSTILE, HOSTILE, HOSTILE]
        for _ in range(6):
            page.press("#rows", "ArrowDown")
            assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
        assert page.locator("#details pre").last.text_content() == HOSTILE
        assert page.title() == page.text_content("h1") == HOSTILE


def test_ten_thousand_calls_are_all_in_reach_with_few_rows_in_the_page(browse):
    recorder = Recorder(include_content=True)
    tickets = [f"Ticket {n}." for n in range(2000)]
    tickets[1234] += " It is longer."
    ek.batch_sync(MockProvider("a"), tickets, ek.consensus, trace=recorder)
    with browse(recorder) as page:
        assert page.locator("#tiles b").nth(2).text_content() == "10,000"
        page.check("#dearest")
        expect(page.locator("#sheet .said").nth(1)).to_have_text(tickets[1234])
        page.uncheck("#dearest")
        page.click("#fold")
        page.press("#rows", "End")
        expect(page.locator("#row-12000")).to_be_in_viewport()
        assert page.locator("*").count() < 1000
        page.fill("#search", "ticket 777.")
        assert names(page) == ["batch", "consensus", *["mock"] * 5]


def test_a_cost_with_no_price_is_not_shown_as_free(browse):
    recorder = Recorder()
    for price in Price(0, 2000), None:
        ek.complete_sync(MockProvider(reply(), price=price), "q", trace=recorder)
    with browse(recorder) as page:
        page.get_by_role("button", name="Dollars").click()
        assert page.locator("#tiles b").first.text_content() == "≥ $0.01"
        assert page.locator("#sheet .amount").all_text_contents() == ["$0.01", "$0.01", "?", "?"]


@pytest.mark.parametrize(("scheme", "dark"), [("light", False), ("dark", True)])
def test_an_empty_run_says_so_in_either_theme(browse, scheme, dark):
    with browse(Recorder(), color_scheme=scheme) as page:
        expect(page.locator("#notice")).to_have_text("Nothing has been recorded.")
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (int(colour) < 128) == dark


def test_an_unfinished_run_says_so(browse):
    recorder = Recorder()
    recorder(TraceEvent("llm_call_start", {"model": "m"}))
    with browse(recorder) as page:
        expect(page.locator("#notice")).to_contain_text("unfinished")
        assert "NaN" not in page.inner_text("body")
