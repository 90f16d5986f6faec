"""Labels and prompts from files, flags that would mislead, and the closing counts."""

import json
from pathlib import Path

import pytest

from tests.cli.conftest import assert_refused, column, write_rows
from tests.cli.workbooks import save, sheet_of

DESCRIBED = "What the labels mean:\ncard: A card, lost or not\nrefund: Money back\n\n"
LISTED = "Reply with exactly one of these labels, and nothing else:\ncard\nrefund"


def system_of(vendor):
    return vendor.billed[0].body["messages"][0]["content"]


@pytest.fixture(autouse=True)
def one_row(command, vendor):
    write_rows(1)
    vendor.answer = lambda body: "card"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.csv", 'label,description\ncard,"A card, lost or not"\nrefund,Money back\n'),
        ("l.csv", 'card,"A card, lost or not"\nrefund,Money back'),
        (
            "l.csv",
            "\ufeffTopic;About;Count\r\n"
            "card;A card, lost or not;1\r\nrefund;Money back;2\r\n;;\r\n",
        ),
        (
            "l.csv",
            'sep=,\n,Intent,What it means\n,card, "A card, lost or not"\n\n,refund,Money back\n',
        ),
        ("l.txt", "card\tA card, lost or not\nrefund\tMoney back\n"),
        ("l.json", '{"card": "A card, lost or not", "refund": "Money back"}'),
        (
            "l.jsonl",
            '{"name": "card", "about": "A card, lost or not"}\n'
            '{"name": "refund", "about": "Money back"}',
        ),
    ],
)
def test_a_table_gives_labels_with_descriptions(command, vendor, name, text):
    Path(name).write_text(text, encoding="utf-8", newline="")
    result = command.run("in.csv", "--labels-file", name)
    assert (result.exit_code, system_of(vendor)) == (0, DESCRIBED + LISTED)


@pytest.mark.parametrize("header", [[], [["Label", "Description"]]])
def test_a_workbook_gives_labels_with_descriptions(command, vendor, header):
    save(sheet_of(*header, ["card", "A card, lost or not"], ["refund", "Money back"]), "l.xlsx")
    command.run("in.csv", "--labels-file", "l.xlsx")
    assert system_of(vendor) == DESCRIBED + LISTED


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("l.txt", "\ufeff card \r\n\r\nrefund\r\ncard"),
        ("labels", "card\nrefund\n"),
        ("l.csv", "Labels\ncard\nrefund\n"),
        ("l.json", '["card", "refund"]'),
    ],
)
def test_a_list_in_a_file_is_the_same_job_as_on_the_command_line(command, vendor, name, text):
    Path(name).write_text(text, encoding="utf-8", newline="")
    command.run("in.csv", "--labels-file", name)
    command.run("in.csv", "--labels", "card,refund")
    assert (system_of(vendor), len(vendor.billed)) == (LISTED, 1)


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("l.txt", b"card: A card\nrefund: Money back\n", "seem to have descriptions"),
        ("l.txt", b"card,refund,other\n", "two or more"),
        ("l.txt", "card\nrefund".encode("utf-16"), "UTF-8"),
        ("l.txt", b"{\\rtf1 card\nrefund}", "UTF-8"),
        ("l.txt", b"\n", "must have from 1"),
        ("l.csv", b"card,A card\nrefund,Money, and soon\n", "in quotes"),
        ("l.csv", b'card,"A card\nrefund,Money\n', "in quotes"),
        ("l.csv", b"card,A card\ncard,A map\nb,B b\n", "'card' twice"),
        ("l.csv", b"card,A card\n,A map\n", "no label"),
        ("l.json", b'[{"label": "card"}]', "should look like"),
        ("l.csv", b"id,label\n1,card\n2,refund\n", "Move the column 'label'"),
        ("l.csv", b"spam,Junk\ncard,A card\n", "may be a header"),
        ("l.csv", b"Our labels\nlabel,description\na,A\nb,B\n", "Delete any title"),
        ("l.txt", b"```\na\nb\n```\n", "code fence"),
        ("l.json", b"{", "as JSON"),
    ],
)
def test_a_labels_file_that_could_be_misread_is_refused(command, vendor, name, data, words):
    Path(name).write_bytes(data)
    assert_refused(command.run("in.csv", "--labels-file", name), vendor, words)


def test_text_from_a_file_is_the_same_job_as_on_the_command_line(command, vendor):
    Path("p.txt").write_bytes("\ufeffRead:\r\n{text}\r\n".encode())
    Path("s.txt").write_text("Be brief.\n")
    command.run("in.csv", "--prompt-file", "p.txt", "--system-file", "s.txt", without=["--prompt"])
    command.run("in.csv", "--prompt", "Read:\n{text}", "--system", "Be brief.")
    assert (system_of(vendor), len(vendor.billed)) == ("Be brief.", 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--system", "rules"], "--system-file rules"),
        (["--system", "@missing.md"], "--system-file missing.md"),
        (["--prompt", "rules"], "--prompt-file rules"),
        (["--labels", "rules"], "--labels-file"),
        (["--model", "openai:a", "--model", "openai:b"], "executionkit compare"),
        (["--prompt-file", "rules"], "executionkit compare"),
        (["--system", "A", "--system", "B"], "given twice"),
        (["--labels", "a,b", "--labels", "c,d"], "given twice"),
        (["--system", "A", "--system-file", "rules"], "not both"),
        (["--known", "idd"], "Did you mean 'id'?"),
        (["--known", "id", "--labels", "a,b"], "'0', which is not a label"),
        (["--explode", "lines"], "needs --schema"),
        (["--sample", "0"], "whole number"),
        (["--system-file", "out.txt", "--out", "out.txt", "--overwrite"], "is the system file"),
    ],
)
def test_a_flag_that_would_mislead_is_refused(command, vendor, flags, words):
    for name in "rules", "out.txt":
        Path(name).write_text("About {text}" if name == "rules" else "Rules")
    assert_refused(command.run("in.csv", *flags), vendor, words)


def test_a_run_needs_a_prompt(command, vendor):
    assert_refused(command.run(without=["--prompt"]), vendor, "--prompt-file")


def test_a_run_ends_with_each_labels_count(command, vendor):
    write_rows(4)
    vendor.answer = lambda body: "b" if "row 000" not in json.dumps(body) else "a"
    result = command.run("in.csv", "--labels", "a,b,c,d")
    assert result.stderr.splitlines() == [
        "Label  Rows  Share",
        "b         3  75.0%",
        "a         1  25.0%",
        "0 rows: c, d",
    ]
    assert result.stdout.startswith("4 rows done")


@pytest.mark.parametrize("name", ["run", "quote"])
@pytest.mark.parametrize("system", [[], ["--system", "New"]])
def test_after_a_sample_only_a_changed_job_is_warned_of(command, name, system):
    write_rows(200)
    command.run("in.csv", "--sample", 1)
    assert ("match none" in command.run("in.csv", *system, name=name).stderr) == bool(system)


def test_the_cap_that_a_quote_advises_does_not_count_this_jobs_own_rows_twice(command):
    write_rows(200)
    before = command.run("in.csv", "--max-tokens", 10, name="quote").stderr
    command.run("in.csv", "--max-tokens", 10)
    after = command.run("in.csv", "--max-tokens", 10, name="quote").stderr
    assert before.splitlines()[-1] == after.splitlines()[-1] != ""


def test_a_sample_ends_with_intervals_and_the_whole_run_does_not_pay_for_it_again(command, vendor):
    write_rows(40)
    said = command.run("in.csv", "--labels", "card,other", "--sample", 10).stdout
    assert "card     10  100.0%  75.0% to 100.0%" in said
    assert len(column("id")) == 10
    assert column("id") != [str(each) for each in range(10)]
    command.run("in.csv", "--labels", "card,other")
    assert (len(column("id")), len(vendor.billed)) == (40, 40)
