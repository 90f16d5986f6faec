"""`--agreement`."""

import signal
import threading
from pathlib import Path

import pytest

from scripts.vendors import last_user_text
from tests.cli.conftest import assert_refused, column, read_csv
from tests.cli.test_corrections import edit, save
from tests.tables.test_agreement import TINY_MODEL, messages

FLAGS = "--labels", "refund,card", "--agreement", "0.95"
TRUTH = messages()


@pytest.fixture(autouse=True)
def table(command, vendor, monkeypatch):
    monkeypatch.setenv("EXECUTIONKIT_SENTENCE_MODEL", str(TINY_MODEL))
    vendor.answer = lambda body: TRUTH[last_user_text(body)]
    Path("in.csv").write_text("text\n" + "\n".join(TRUTH))


def test_it_ends_with_the_saving_and_a_rerun_with_corrections_pays_nothing(command, vendor):
    result = command.run("in.csv", *FLAGS)
    paid, guessed = len(vendor.billed), column("source").index("classifier")
    assert (result.exit_code, column("answer")) == (0, list(TRUTH.values()))
    assert f"The model labelled {paid} of 600 rows" in result.stdout
    assert ("saved about $" in result.stdout, "Audit: asking" in result.stderr) == (True, True)
    for at in guessed, column("source").index("model"):
        edit(at, answer="card" if column("answer")[at] == "refund" else "refund")
    assert command.run("in.csv", *FLAGS).exit_code == 0
    assert (column("source").count("person"), len(vendor.billed)) == (2, paid)


@pytest.mark.slow
def test_an_emptied_guess_goes_to_the_model(command, vendor):
    command.run("in.csv", *FLAGS)
    paid, at = len(vendor.billed), column("source").index("classifier")
    edit(at, answer="")
    for _ in range(2):
        command.run("in.csv", *FLAGS)
        assert (column("source")[at], len(vendor.billed)) == ("model", paid + 1)


@pytest.mark.slow
def test_a_run_without_it_pays_only_for_the_guessed_rows(command, vendor):
    command.run("in.csv", *FLAGS)
    command.run("in.csv", *FLAGS[:2])
    assert (len(vendor.billed), "source" in read_csv()[0]) == (600, False)


@pytest.mark.slow
def test_old_guesses_in_a_window_that_stayed_open_are_no_corrections(command, vendor):
    command.run("in.csv", *FLAGS)
    in_window = read_csv()
    vendor.answer = lambda body: "card"
    command.run("in.csv", *FLAGS, "--seed", 1)
    answers = column("answer")
    save(in_window)
    command.run("in.csv", *FLAGS, "--seed", 1)
    assert (column("answer"), "person" in column("source")) == (answers, False)


def test_a_quote_says_that_the_full_price_is_the_most(command):
    assert "the most that the job can cost" in command.run("in.csv", *FLAGS, name="quote").stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (FLAGS[2:], "--agreement needs --labels"),
        ([*FLAGS, "--sample", 5], "go with --sample"),
        ([*FLAGS[:3], "95"], "--agreement must be from"),
    ],
)
def test_a_wrong_flag_is_refused(command, vendor, flags, words):
    assert_refused(command.run("in.csv", *flags), vendor, words)


def test_a_missing_sentence_model_is_refused(command, vendor, monkeypatch):
    monkeypatch.setenv("EXECUTIONKIT_SENTENCE_MODEL", "nowhere")
    assert (command.run("in.csv", *FLAGS).exit_code, vendor.requests) == (2, [])


@pytest.mark.slow
def test_ctrl_c_leaves_no_guess_and_the_next_run_pays_for_nothing_twice(command, vendor):
    reached, answer = threading.Event(), vendor.answer
    vendor.answer = lambda body: (len(vendor.billed) > 20 and reached.set()) or answer(body)
    process = command.start(*FLAGS)
    assert reached.wait(60)
    process.send_signal(signal.SIGINT)
    said = process.communicate()[1]
    assert (process.returncode, "Traceback" in said) == (130, False)
    assert set(column("source")) == {"model", ""}
    assert command.run("in.csv", *FLAGS).exit_code == 0
    assert len(vendor.billed) == column("source").count("model") < 300
