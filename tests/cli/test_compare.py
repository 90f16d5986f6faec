"""`executionkit compare`."""

from pathlib import Path

import pytest

from scripts.vendors import last_user_text
from tests.cli.conftest import assert_refused, read_csv

PROMPTS = "--prompt", "Careful: {text}", "--prompt", "Quick: {text}"


def answer(body):
    """It is wrong about b when it is asked to be quick, unless the model is the large one."""
    text = last_user_text(body)
    return "a" if text.startswith("Quick") and body["model"] != "large" else text.split()[1]


@pytest.fixture
def compare(command, vendor):
    vendor.answer = answer
    rows = (f"{'ab'[n % 2]} {n},{'AB'[n % 2]}\n" for n in range(20))
    Path("in.csv").write_text(f"text,truth\n{''.join(rows)}a unknown,\n")
    usual = "--labels", "a,b"
    return lambda *flags, expected="truth", **more: command.run(
        "in.csv", *usual, "--expected", expected, *flags, name="compare", **more
    )


def test_it_gives_a_table_the_confusions_and_the_wrong_rows(compare, vendor):
    result = compare(*PROMPTS, "--model", "openai:small", "--model", "openai:large")
    rows = [line.split() for line in result.stdout.splitlines()[1:5]]
    assert [(*row[1:4], row[-1][0]) for row in rows] == [
        ("1,", "openai:small", "100.0%", "$"),
        ("1,", "openai:large", "100.0%", "$"),
        ("2,", "openai:small", "50.0%", "$"),
        ("2,", "openai:large", "100.0%", "$"),
    ]
    assert "29.9% to 70.1%" in result.stdout
    assert "by prompt 2, openai:small:\n    10  b was taken for a" in result.stdout
    assert "Left out: 1 row" in result.stderr
    wrong = {(row["truth"], row["candidate"], row["answer"]) for row in read_csv()}
    assert (wrong, len(read_csv())) == ({("B", "prompt 2, openai:small", "a")}, 10)
    assert (result.exit_code, len(vendor.billed)) == (0, 80)


@pytest.mark.parametrize(
    ("rows", "words"), [(20, "unlikely to be chance"), (4, "may well be chance")]
)
def test_it_says_whether_a_lead_may_be_chance(compare, rows, words):
    assert words in compare(*PROMPTS, "--sample", rows).stdout


def test_another_prompt_gets_the_same_rows_and_only_it_is_paid_for(compare, vendor):
    compare(*PROMPTS[2:], "--sample", 6)
    assert compare(*PROMPTS, "--sample", 6).exit_code == 0
    texts = [last_user_text(each.body).partition(" ")[2] for each in vendor.billed]
    assert (len(texts), len(set(texts))) == (12, 6)


def test_each_model_can_have_its_own_price(compare):
    models = "--model", "openai:a", "--price", "1,1", "--model", "openai:b", "--price", "10,10"
    lines = compare(*PROMPTS[:2], *models).stdout.splitlines()[1:3]
    cheap, dear = (float(each.rpartition("$")[2]) for each in lines)
    assert dear == pytest.approx(10 * cheap)


def test_a_reply_with_no_label_is_wrong_and_is_not_drawn_again(compare, vendor):
    vendor.answer = lambda body: "unsure" if "a 0" in last_user_text(body) else answer(body)
    for _ in range(2):
        result = compare(*PROMPTS[:2])
        assert (result.exit_code, "95.0%" in result.stdout, len(vendor.billed)) == (3, True, 20)
    assert "does not give" in read_csv()[0]["error"]


def test_a_schemas_field_is_compared(command, compare, vendor):
    fields = '{"why": {"type": "string"}, "truth": {"type": "string"}}'
    Path("s.json").write_text(f'{{"type": "object", "properties": {fields}}}')
    vendor.answer = lambda body: '{"why": "b", "truth": "a"}'
    result = command.run("in.csv", "--schema", "s.json", "--expected", "truth", name="compare")
    assert (result.exit_code, {row["truth"] for row in read_csv()}) == (0, {"B"})


def test_the_cap_stops_it(compare, vendor):
    result = compare(*PROMPTS, "--usd", "0.005", "--max-tokens", 10)
    assert (result.exit_code, "--usd" in result.stderr) == (4, True)
    assert 0 < sum(each.usd for each in vendor.billed) <= 0.005


@pytest.mark.parametrize(
    ("flags", "expected", "words"),
    [
        ([], "trut", "Did you mean 'truth'?"),
        (["--prompt", "{truth}"], "text", "which is not a label"),
        (["--prompt", "{text} {truth}"], "truth", "shows the model the answer"),
        (["--price", "1,1", "--price", "2,2"], "truth", "once for each"),
    ],
)
def test_a_wrong_flag_is_refused(compare, vendor, flags, expected, words):
    assert_refused(compare(*flags, expected=expected), vendor, words)


def test_it_replaces_only_its_own_unedited_output(command, compare):
    command.run("in.csv", "--labels", "a,b", *PROMPTS[:2])
    labelled = Path("out.csv").read_bytes()
    assert (compare(*PROMPTS).exit_code, Path("out.csv").read_bytes()) == (2, labelled)
    assert compare(*PROMPTS, "--overwrite").exit_code == 0
