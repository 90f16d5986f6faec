"""`--usd-per-day`, and `executionkit spend`."""

import asyncio
import time
from pathlib import Path

import pytest

import executionkit as ek
from tests.cli.conftest import assert_refused, column, read_csv, write_rows
from tests.ledger.conftest import begin, call, end

DAILY = "--usd-per-day", "0.005", "--max-tokens", "10"


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def test_a_daily_cap_holds_over_jobs_and_the_job_goes_on_the_next_day(command, vendor, monkeypatch):
    write_rows(150)
    for out in "out.csv", "other.csv":
        done = command.run("in.csv", *DAILY, "--out", out, without=["--usd"])
        assert (done.exit_code, "Raise --usd-per-day. Its day resets at" in done.stderr) == (
            4,
            True,
        )
        assert "of $0.00500 today." in done.stderr
    assert 0.004 < vendor.usd <= 0.005

    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 86_400)
    assert command.run("in.csv", *DAILY, without=["--usd"]).exit_code == 0
    assert all(column("answer"))
    assert command("spend", "--by", "day", "--export", "spend.csv").exit_code == 0
    assert sum(map(float, column("usd", "spend.csv"))) == pytest.approx(float(vendor.usd))
    assert len(read_csv("spend.csv")) == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ledger", "in.csv"], "another kind of file"),
        (["--ledger", "none/spend.db"], "Check that its folder exists"),
        (["--ledger", "spend.db"], "so it needs a cap"),
        (["--name", "nightly"], "need --usd-per-day"),
        (["--usd-per-day", "1", "--timezone", "Paris"], "--timezone must name a zone"),
        (["--usd-per-day", "five"], "give dollars"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_call(command, vendor, flags, words):
    write_rows(1)
    assert_refused(command.run("in.csv", *flags, without=["--usd"]), vendor, words)


@pytest.fixture
def spend(command):
    async def fill():
        ledger = ek.Ledger("spend.db")
        with ek.scope(ledger.budget("team", total=ek.Budget())):
            await call(ada := ledger.budget("ada", total=ek.Budget()), tags={"note": "=1+1\x1b\nx"})
            await end(await begin(ada))

    asyncio.run(fill())
    return lambda *flags: command("spend", "spend.db", *flags)


def test_the_report_is_a_table_whose_total_counts_each_call_once(spend):
    done = spend("--by", "budget,note")
    assert done.stdout.splitlines() == [
        "budget  note    calls  tokens  dollars  unconfirmed",
        "ada     -           1       0    $0.00       $0.200",
        "ada     =1+1 x      1      20   $0.200        $0.00",
        "team    -           1       0    $0.00       $0.200",
        "team    =1+1 x      1      20   $0.200        $0.00",
        "Total               2      20   $0.200       $0.200",
    ]
    assert "in the total once" in done.stderr
    assert "No call has the tag 'modle'" in spend("--by", "modle").stderr
    assert "for those flags" in spend("--until", "2020-01-01").stdout


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.xlsx", "a.parquet"])
def test_an_export_replaces_only_an_export_and_has_no_formula(spend, name):
    assert [spend("--by", "note", "--export", name).exit_code for _ in range(2)] == [0, 0]
    if name == "a.csv":
        assert column("note", name) == ["", "'=1+1\x1b\nx"]
    Path(name).write_text("mine")
    assert (spend("--export", name).exit_code, Path(name).read_text()) == (2, "mine")


def test_a_write_off_needs_a_budget_that_exists(spend):
    assert [spend("--write-off", *more).exit_code for more in ([], ["--name", "bob"])] == [2, 2]
    assert (
        spend("--write-off", "--name", "ada").stdout == "Wrote off $0.200 of unconfirmed spend.\n"
    )


def test_a_missing_ledger_is_not_made_and_a_bad_date_is_named(spend, command):
    assert "There is no ledger at" in command("spend", "spnd.db").stderr
    assert not Path("spnd.db").exists()
    assert "--since must be a date" in spend("--since", "1/2/2027").stderr
