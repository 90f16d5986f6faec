"""The output is a working file: what a person corrects or adds there outlasts a rerun."""

import csv
import datetime
import json
import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from scripts.vendors import last_user_text
from tests.cli.conftest import column, read_csv

DATA = Path(__file__).parents[1] / "data"
LABELS = "--labels", "card,refund,other"
RULES = "Say what the customer wants.\n" * 20
INPUT = """\
id,day,text
001,2024-03-05,card lost
002,2024-03-06,refund please
003,2024-03-07,card lost
004,2024-11-23,other thing
005,2024-12-01,refund café
"""
ANSWERS = ["card", "refund", "card", "other", "refund"]


def answer(body):
    return json.dumps({"value": last_user_text(body).removeprefix(RULES).split()[0]})


@pytest.fixture
def run(command, vendor):
    vendor.answer = answer
    Path("in.csv").write_text(INPUT, encoding="utf-8")
    return lambda *flags: command.run("in.csv", *([] if "--schema" in flags else LABELS), *flags)


def save(rows, path="out.csv", encoding="utf-8", **options):
    with open(path, "w", newline="", encoding=encoding) as file:
        names = list(dict.fromkeys(name for row in rows for name in row))
        writer = csv.DictWriter(file, names, **options)
        writer.writeheader()
        writer.writerows(rows)


def edit(at, **cells):
    rows = read_csv()
    rows[at].update(cells)
    save(rows)


def copies():
    return sorted(each.name for each in Path().glob("*.old-*"))


def assert_left_alone(run, vendor, *words, flags=()):
    before, paid = Path("out.csv").read_bytes(), len(vendor.billed)
    result = run(*flags)
    assert (result.exit_code, Path("out.csv").read_bytes()) == (2, before), result.output
    assert (len(vendor.billed), [each for each in words if each not in result.stderr]) == (paid, [])


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_a_correction_and_a_column_stay_through_reruns_and_only_new_rows_are_paid(
    run, vendor, flags
):
    run()
    edit(2, answer="Other", note="=A1, says Ada")
    Path("in.csv").write_text(
        INPUT.replace("001", "000,2025-01-01,card new\n001"), encoding="utf-8"
    )
    for _ in range(3):
        result = run(*flags)
        assert (result.exit_code, len(vendor.billed), copies()) == (0, 5, [])
        assert column("answer") == ["card", "card", "refund", "other", "other", "refund"]
        assert column("source") == ["model"] * 3 + ["person"] + ["model"] * 2
        assert column("note") == ["", "", "", "=A1, says Ada", "", ""]
        assert "1 correction, the column 'note'" in result.stderr


def test_a_new_prompt_replaces_the_models_answers_and_does_not_ask_about_a_corrected_row(
    run, vendor
):
    run()
    edit(1, answer="card")
    vendor.answer, paid = lambda body: "other", len(vendor.billed)
    run("--prompt", "Now: {text}")
    assert column("answer") == ["other", "card", "other", "other", "other"]
    assert len(vendor.billed) == paid + 3
    edit(0, answer="card")  # The answer of two runs ago.
    run("--prompt", "Now: {text}")
    assert column("source") == ["person", "person", "model", "model", "model"]


def test_an_emptied_answer_goes_back_to_the_model_and_person_keeps_an_unchanged_one(run):
    run()
    edit(1, answer="card")
    run()
    edit(1, answer="")
    edit(3, source="person")
    assert "1 emptied answer" in run().stderr
    assert column("answer") == ANSWERS
    assert column("source") == ["model", "model", "model", "person", "model"]


def as_excel_saves(rows):
    for row in rows:
        day = datetime.date.fromisoformat(row["day"])
        row.update(id=int(row["id"]), day=f"{day.month}/{day.day}/{day.year}")
        row["usd"] = f"{float(row['usd']):.2E}"
    return rows


RESAVES = {
    "numbers and dates": lambda rows: save(as_excel_saves(rows), encoding="utf-8-sig"),
    "semicolons": lambda rows: save(rows, delimiter=";", quoting=csv.QUOTE_ALL),
    "sorted": lambda rows: save(sorted(as_excel_saves(rows), key=lambda row: -row["id"])),
    "columns moved": lambda rows: save([dict(reversed(row.items())) for row in rows]),
    "columns deleted": lambda rows: save([dict(list(row.items())[:4]) for row in rows]),
    "dollars rounded": lambda rows: save([row | {"usd": "$0.00"} for row in rows]),
    "pandas": lambda rows: pd.DataFrame(rows).astype({"id": int}).to_csv("out.csv", index=False),
}


@pytest.mark.parametrize("resave", RESAVES)
def test_saving_in_another_form_is_no_correction(run, resave):
    run()
    rows = read_csv()
    rows[2]["answer"] = "other"
    RESAVES[resave](rows)
    assert (run().exit_code, copies()) == (0, [])
    assert column("source") == ["model", "model", "person", "model", "model"]
    assert (column("answer")[2], column("id")[2]) == ("other", "003")


@pytest.mark.parametrize(
    ("given", "saved", "corrected"),
    [
        (True, "TRUE", "FALSE"),
        ("007", "7", "8"),
        ("007", "007", "0007"),
        (3.0, "3", "3.1"),
        (3.14159265358979, "3.141592654", "3.14"),
        ("4111111111111111", "4.11111E+15", "4111111111111112"),
        ("$1,250.50", "1250.5", "1250"),
        ("35%", "0.35", "35"),
        ("2024-11-23", "11/23/2024", "11/24/2024"),
        ("2024-03-05", "05.03.24", "03.05.24"),
        ("March 5, 2024", "5-Mar-24", "5-Mar-25"),
        ("14:30", "2:30:00 PM", "2:30 AM"),
        ("1-5", "5-Jan", "1-6"),
        ("11-50", "Nov-50", "50-11"),
        ("=1+1", "=1+1", "2"),
        ("paris", " paris ", "Paris"),
        ("long " * 30, "long " * 30, "long " * 29),
    ],
)
def test_a_cell_that_a_spreadsheet_rewrites_is_told_from_one_that_a_person_does(
    run, vendor, given, saved, corrected
):
    Path("s.json").write_text('{"type": ["string", "number", "boolean"]}')
    vendor.answer = lambda body: json.dumps({"value": given})
    run("--schema", "s.json")
    save([row | {"answer": corrected if at == 1 else saved} for at, row in enumerate(read_csv())])
    run("--schema", "s.json")
    assert column("source") == ["model", "person", "model", "model", "model"]
    assert column("answer")[1] == corrected


@pytest.mark.parametrize("out", ["out.jsonl", "out.parquet", "out.xlsx", "out.tsv"])
def test_every_format_keeps_a_correction(run, out):
    read, write = {
        "out.jsonl": (
            lambda: pd.read_json(out, lines=True, dtype=False),
            lambda table: table.to_json(out, orient="records", lines=True),
        ),
        "out.parquet": (lambda: pd.read_parquet(out), lambda table: table.to_parquet(out)),
        "out.xlsx": (lambda: pd.read_excel(out), lambda table: table.to_excel(out, index=False)),
        "out.tsv": (
            lambda: pd.read_csv(out, sep="\t"),
            lambda table: table.to_csv(out, sep="\t", index=False),
        ),
    }[out]
    run("--out", out)
    table = read()
    table.loc[1, "answer"], table["seen"] = "other", [1, 2, 3, 4, 5]
    write(table)
    for _ in range(2):
        assert run("--out", out).exit_code == 0
        assert list(read()["source"] == "person") == [False, True, False, False, False]
        assert (read()["answer"][1], list(read()["seen"])) == ("other", [1, 2, 3, 4, 5])
    assert copies() == ["out.old-1.xlsx"] * (out == "out.xlsx")


def test_a_copy_of_a_workbook_keeps_a_correction_and_a_dated_note(command, run):
    pd.read_csv("in.csv", parse_dates=["day"]).to_excel("in.xlsx", index=False)
    for turn in range(2):
        assert command.run("in.xlsx", *LABELS, "--out", "out.xlsx").exit_code == 0
        book = openpyxl.load_workbook("out.xlsx")
        if not turn:
            book.active["D2"], book.active["H1"] = "other", "checked"
            book.active["H2"] = datetime.date(2025, 1, 2)
            book.save("out.xlsx")
    cells = [each.value for each in book.active[2]]
    assert (cells[3:5], cells[-1]) == (["other", "person"], "2025-01-02")


def test_another_format_of_the_same_job_gets_the_corrections(run):
    run()
    edit(1, answer="other")
    run("--out", "out.jsonl")
    assert pd.read_json("out.jsonl", lines=True)["answer"][1] == "other"
    edit(3, answer="card")
    assert "out.csv is newer" in run("--out", "out.jsonl").stderr


def test_the_dollars_still_add_up_to_the_bill(run, vendor):
    run()
    edit(0, answer="other")
    run()
    assert sum(map(float, column("usd"))) == pytest.approx(float(sum(e.usd for e in vendor.billed)))


def test_a_file_that_was_saved_in_another_format_is_an_output_too(run):
    run()
    pd.read_csv("out.csv").replace({"answer": {"other": "card"}}).to_excel("out.xlsx", index=False)
    run("--out", "out.xlsx")
    assert list(pd.read_excel("out.xlsx")["source"]) == ["model"] * 3 + ["person", "model"]


def label_lines(run, *lines):
    Path("in.csv").write_text("\n".join(["id,text", *lines]))
    run()
    return read_csv()


@pytest.mark.parametrize(
    "ids", [[1700000000001, 1700000000002], ["2024-01-01 09:00:10", "2024-01-01 09:00:50"]]
)
def test_rows_that_differ_in_a_last_digit_keep_their_own_work_when_sorted(run, ids):
    first, second = label_lines(run, *(f"{each},card" for each in ids))
    save([second | {"answer": "other"}, first])
    run()
    assert column("answer") == ["card", "other"]


def test_work_on_a_row_whose_id_was_rounded_needs_its_place(run, vendor):
    rows = label_lines(run, "1700000000001,card", "1700000000002,card", "7,refund")
    first, second, last = [*(row | {"id": "1.7E+12"} for row in rows[:2]), rows[2]]
    save([last, first, second | {"answer": "other"}])
    assert_left_alone(run, vendor, "rounded the number")
    save([first, second | {"answer": "other"}, last])
    run()
    assert column("answer") == ["card", "other", "refund"]


def test_equal_rows_keep_one_correction_when_they_are_sorted(run):
    label_lines(run, ",card", ",card")
    edit(0, answer="other")
    run()
    save(read_csv()[::-1])
    run()
    assert (column("answer"), column("source")) == (["other", "card"], ["person", "model"])


def test_an_added_column_may_have_any_name(run):
    run()
    edit(0, **{"answer (2)": "b", "text (2)": "t", "source": "mail"})
    edit(1, answer="card")
    run()
    first = read_csv()[0]
    assert [first[name] for name in ("answer", "source_2", "answer (2)", "text (2)", "source")] == [
        "card",
        "model",
        "b",
        "t",
        "mail",
    ]


def test_an_answer_that_fills_several_cells_of_a_workbook_is_no_correction(command, run, vendor):
    vendor.answer = lambda body: "long " * 8000
    for _ in range(2):
        command.run("in.csv", "--out", "out.xlsx", "--max-tokens", 20_000)
        (book := openpyxl.load_workbook("out.xlsx")).save("out.xlsx")
    assert [each.value for each in book.active[1]][3:] == [
        "answer",
        "answer (2)",
        "agreement",
        "usd",
        "error",
    ]


def test_pasting_one_rows_cells_over_anothers_is_one_correction(run):
    run("--sample", 1)
    run()
    edit(0, answer="refund", usd="0.9999")
    run()
    assert column("source") == ["person", "model", "model", "model", "model"]


def test_an_old_window_is_told_even_if_the_model_is_free(run, vendor):
    run("--price", "0,0")
    in_window, flags = read_csv(), ("--price", "0,0", "--prompt", "New: {text}")
    vendor.answer = lambda body: "other"
    run(*flags)
    in_window[1]["answer"] = "card"
    save(in_window)
    run(*flags)
    assert (column("answer"), copies()) == (["other", "card", *["other"] * 3], ["out.old-1.csv"])


def test_a_corrected_row_keeps_its_types(run, vendor):
    value = {"count": 3, "is_new": True, "tags": ["a"], "code": "12"}
    kinds = {"count": "integer", "is_new": "boolean", "tags": "array", "code": "string"}
    fields = {name: {"type": kind} for name, kind in kinds.items()}
    Path("s.json").write_text(json.dumps({"type": "object", "properties": fields}))
    vendor.answer = lambda body: json.dumps(value)
    run("--schema", "s.json")
    edit(0, count="4", is_new="TRUE")
    run("--schema", "s.json", "--out", "out.jsonl")
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert {name: first[name] for name in value} == value | {"count": 4}


def test_work_follows_its_row_when_the_input_is_sorted_and_another_column_changes(run):
    run()
    edit(2, answer="other", note="mine")
    save([row | {"day": "later"} for row in reversed(read_csv("in.csv"))], "in.csv")
    run()
    assert [(r["id"], r["answer"]) for r in read_csv() if r["note"]] == [("003", "other")]


def test_a_correction_that_is_made_during_a_run_stays(run, vendor):
    run()
    Path("in.csv").write_text(INPUT + "006,2025-01-01,card new\n", encoding="utf-8")
    vendor.answer = lambda body: edit(0, answer="other") or answer(body)
    run()
    assert column("answer") == ["other", *ANSWERS[1:], "card"]


def test_a_window_that_was_open_during_a_run_does_not_bring_back_the_old_answers(run, vendor):
    run()
    in_window = read_csv()
    vendor.answer = lambda body: "other"
    run("--prompt", "A longer prompt: {text}")
    in_window[1]["answer"] = "card"
    save(in_window)
    run("--prompt", "A longer prompt: {text}")
    assert column("answer") == ["other", "card", "other", "other", "other"]
    run("--prompt", "A longer prompt: {text}")
    save(in_window)
    assert_left_alone(run, vendor, "from an earlier run")


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows[1].update(text="a typo is mended"),
        lambda rows: rows.pop(3),
        lambda rows: rows[0].update(error="check this"),
        lambda rows: rows[0].update(agreement="no"),
    ],
    ids=["an input cell", "a deleted row", "the error", "the agreement"],
)
def test_an_edit_that_cannot_stay_is_kept_in_a_copy(run, change):
    run()
    rows = read_csv()
    rows[1]["answer"] = "other"
    change(rows)
    save(rows)
    edited = Path("out.csv").read_bytes()
    assert "copied to out.old-1.csv" in run().stderr
    assert (Path("out.old-1.csv").read_bytes(), column("answer")[1]) == (edited, "other")


def test_work_on_a_row_that_cannot_be_found_stops_the_run_until_it_is_overwritten(run, vendor):
    run()
    edit(3, id="9", text="something else", answer="card")
    assert_left_alone(
        run, vendor, "Row 4 below the header ('something else') is none", "--overwrite"
    )
    assert (run("--overwrite").exit_code, column("answer")) == (0, ANSWERS)
    assert copies() == ["out.old-1.csv"]


def test_a_corrected_row_that_left_the_input_stops_the_run_until_it_is_deleted(run, vendor):
    run()
    edit(3, answer="card")
    save([row for row in read_csv("in.csv") if row["id"] != "004"], "in.csv")
    assert_left_alone(run, vendor, "Row 4", "no longer has that row")
    save([row for row in read_csv() if row["id"] != "004"])
    assert run().exit_code == 0


def test_corrections_do_not_answer_another_question(run, vendor):
    run()
    edit(0, answer="refnud")
    assert "Did you mean 'refund'?" in run().stderr
    assert column("answer")[0] == "refnud"
    Path("s.json").write_text('{"properties": {"mood": {"type": "string"}}}')
    assert_left_alone(run, vendor, "['mood']", flags=["--schema", "s.json"])


def test_a_correction_must_be_among_new_labels(command, run):
    run()
    edit(0, answer="other")
    result = command.run("in.csv", "--labels", "happy,sad")
    assert (result.exit_code, "'other', which is not a label" in result.stderr) == (2, True)


def test_an_output_in_another_encoding_is_named_as_that(run, vendor):
    run()
    rows = read_csv()
    save(rows, encoding="cp1252")
    assert_left_alone(run, vendor, "CSV UTF-8")
    save(rows, encoding="utf-8-sig")
    assert run().exit_code == 0


def test_overwrite_keeps_a_copy_of_an_output_that_cannot_be_read(run):
    run()
    save([row | {"answer": "other"} for row in read_csv()], encoding="cp1252")
    edited = Path("out.csv").read_bytes()
    assert (run("--overwrite").exit_code, Path("out.old-1.csv").read_bytes()) == (0, edited)


def test_corrections_to_a_sample_stay_in_the_whole_run(run, vendor):
    run("--sample", 2)
    [first, _] = column("id")
    edit(0, answer="other" if column("answer")[0] != "other" else "card")
    corrected = column("answer")[0]
    run("--sample", 2)
    assert (column("source"), len(vendor.billed) <= 2) == (["person", "model"], True)
    run()
    assert [(r["id"], r["answer"]) for r in read_csv() if r["source"] == "person"] == [
        (first, corrected)
    ]


def test_a_known_cell_follows_the_input(run):
    for label in "card", "other":
        save([row | {"mine": label * (row["id"] == "002")} for row in read_csv("in.csv")], "in.csv")
        run("--known", "Mine")
        assert (column("answer")[1], column("source")[:2]) == (label, ["model", "person"])


@pytest.fixture
def flags(run, vendor):
    """Those of a run that has given each word of a text a row."""
    words = {"type": "array", "items": {"type": "string"}}
    Path("s.json").write_text(json.dumps({"type": "object", "properties": {"words": words}}))
    vendor.answer = lambda body: json.dumps({"words": last_user_text(body).split()})
    run(*(flags := ("--schema", "s.json", "--explode", "words")))
    return flags


def test_filtering_an_exploded_output_is_no_correction(run, vendor, flags):
    words, filtered = column("words"), [row for row in read_csv() if row["words"] == "lost"]
    save(filtered)
    run(*flags)
    assert (column("words"), "source" in read_csv()[0]) == (words, False)
    save([filtered[0] | {"words": "found"}])
    assert_left_alone(run, vendor, "filtered out", flags=flags)


def test_a_note_stays_with_its_line_or_gets_a_row_of_its_own(run, vendor, flags):
    edit(0, note="on card")
    edit(1, note="on lost")
    vendor.answer = lambda body: '{"words": ["a", "b", "card"]}'
    for _ in range(2):
        run(*flags, "--prompt", "New: {text}")
        own = [(row["words"], row["note"]) for row in read_csv() if row["id"] == "001"]
        assert own == [("a", ""), ("b", ""), ("card", "on card"), ("", "on lost")]
        assert ("source" in read_csv()[0], copies()) == (False, ["out.old-1.csv"])


@pytest.mark.parametrize("change", ["edit", "delete", "add", "sort"])
def test_the_lines_of_an_exploded_row_stay_as_a_person_left_them(run, flags, change):
    rows = read_csv()
    rows[2:4] = {
        "edit": [rows[2], rows[3] | {"words": "now"}],
        "delete": rows[2:3],
        "add": [*rows[2:4], rows[3] | {"words": "now"}],
        "sort": [rows[3], rows[2]],
    }[change]
    expected = [each["words"] for each in (read_csv() if change == "sort" else rows)]
    save(rows)
    for _ in range(2):
        assert (run(*flags).exit_code, column("words")) == (0, expected)
        persons = {row["id"] for row in read_csv() if row.get("source") == "person"}
        assert persons == (set() if change == "sort" else {"002"})


def use_fixture(name):
    for suffix in ".csv", ".journal":
        shutil.copy(DATA / f"{name}{suffix}", f"out{suffix}")


def test_an_output_of_release_0_2_0_is_compared_with_the_replayed_answers(run, vendor):
    use_fixture("output-0.2.0")
    rows = read_csv()
    rows[2].update(answer="other", note="mine")
    save(as_excel_saves(rows))
    assert (run().exit_code, vendor.billed, copies()) == (0, [], [])
    assert column("source") == ["model", "model", "person", "model", "model"]
    assert (column("answer")[2], column("note")[2]) == ("other", "mine")


def test_an_output_of_release_0_2_0_for_another_prompt_is_not_all_corrections(run, vendor):
    use_fixture("output-0.2.0")
    vendor.answer = lambda body: "other"
    run("--prompt", "New: {text}")
    assert (set(column("answer")), column("answer", "out.old-1.csv")) == ({"other"}, ANSWERS)


def test_replies_that_0_2_0_got_with_the_schema_last_are_not_paid_for_again(run, vendor):
    shutil.copy(DATA / "output-0.2.0.journal", "out.journal")
    schema = {"type": "object", "properties": {"value": {"type": "string"}}, "required": ["value"]}
    Path("s.json").write_text(json.dumps(schema))
    run("--prompt", RULES + "{text}", "--schema", "s.json")
    assert (column("value"), vendor.billed) == (ANSWERS, [])


def test_the_first_format_of_an_outputs_record_is_read(run, vendor):
    use_fixture("output-record-1")
    edit(3, answer="card")
    vendor.answer = lambda body: "refund"
    run("--prompt", "New: {text}")
    assert column("answer") == ["refund", "other", "refund", "card", "refund"]
