"""`executionkit match`."""

import signal
import threading
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scripts.vendors import OpenAIVendor, last_user_text
from tests.cli.conftest import assert_refused, column, read_csv
from tests.tables.matching import answer, codes, read_prompt, same_code

LEFT = "id,name\n1,lamp a\n2,desk b\n3,\n4,sofa c\n"
RIGHT = "id,title\n007,Table B\n8,Light A\n9,Bureau B\n"


@pytest.fixture
def vendor():
    def reply(body):
        text = last_user_text(body)
        return "=1+1" if "broken" in text.splitlines()[0] else answer(text, same_code)

    with OpenAIVendor(reply) as vendor:
        yield vendor


@pytest.fixture
def match(command):
    Path("left.csv").write_text(LEFT)
    Path("right.csv").write_text(RIGHT)

    def match(*flags, files=("left.csv", "right.csv"), on=("name=title",)):
        own = [*flags, *(part for each in on for part in ("--on", each))]
        return command("match", *files, *command.flags(own, without=["--prompt"]))

    return match


def test_two_files_are_joined_and_a_second_run_pays_nothing(match, vendor):
    done = match()
    assert done.exit_code == 0, done.output
    assert list(read_csv()[0]) == ["id", "name", "id_right", "title", "usd", "error"]
    assert column("id") == ["1", "2", "2", "3", "4"]
    assert column("id_right") == ["8", "007", "9", "", ""]
    assert "Rows with a match: 2. With none: 1. With more than one: 1. Not sent: 1." in done.stdout
    assert sum(map(float, column("usd"))) == pytest.approx(float(vendor.usd))
    assert "Spent $0.00 new" in match().stdout
    assert len(vendor.billed) == 3


@pytest.mark.parametrize("extension", ["tsv", "jsonl", "parquet", "xlsx"])
def test_each_format_is_written_and_read(match, extension):
    assert match("--out", f"joined.{extension}").exit_code == 0
    assert match(files=[f"joined.{extension}"], on=["name"]).exit_code == 0
    assert column("group") == ["1", "2", "2", "3", "4"]
    assert column("id_right") == ["8", "007", "9", "", ""]


def test_parquet_keeps_the_exact_types_of_both_tables(match):
    cells = {
        "name": pa.array(["x a", "y a", "z b"], pa.string_view()),
        "price": pa.array([Decimal("1.50"), None, Decimal(2)], pa.decimal128(10, 2)),
        "sizes": pa.array([[1], [], None], pa.list_(pa.int16())),
    }
    pq.write_table(pa.table(cells), "left.parquet")
    pq.write_table(pa.table(cells).slice(0, 2), "right.parquet")
    done = match("--out", "out.parquet", files=["left.parquet", "right.parquet"], on=["name"])
    joined = pq.read_table("out.parquet")
    assert (done.exit_code, joined["sizes_right"].to_pylist()) == (0, [[1], [], [1], [], None])
    assert joined["price"].type == joined["price_right"].type == cells["price"].type


@pytest.mark.parametrize("on", [["NAME = Title", "id"], ["name=title, id"]])
def test_on_may_be_repeated_or_be_a_list(match, vendor, on):
    assert match(on=on).exit_code == 0
    row, candidate, *_ = read_prompt(last_user_text(vendor.billed[0].body))
    assert [[each.lower() for each in cells] for cells in (row, candidate)] == [
        ["id", "name"],
        ["id", "title"],
    ]


def test_a_columns_name_may_have_a_comma_or_an_equals_sign(match):
    Path("left.csv").write_text('Customers\n\nid,"Last, first=x"\n1,x a\n2,y a\n')
    assert match(files=["left.csv"], on=["Last, first=x"]).exit_code == 0
    assert column("group") == ["1", "1"]


def test_hidden_rows_are_neither_sent_nor_matched(match, vendor):
    for name, rows in ("left", ["x a", "x b", "x c"]), ("right", ["y a", "y b", "y c"]):
        book = openpyxl.Workbook()
        for each in "name", *rows:
            book.active.append([each])
        book.active.row_dimensions[2 if name == "left" else 3].hidden = True
        book.save(f"{name}.xlsx")
    done = match(files=["left.xlsx", "right.xlsx"], on=["name"])
    assert (done.exit_code, column("name_right")) == (0, ["", "", "y c"])
    assert column("error") == ["Not sent, since the row is hidden.", "", ""]
    assert "1 row of right.xlsx cannot be a match" in done.stderr


def test_a_file_with_nothing_to_match_on_is_named(match, vendor):
    Path("right.csv").write_text("id,title\n1,\n")
    assert ("right.csv has no row with a value in title" in match().stderr, vendor.requests) == (
        True,
        [],
    )


def test_a_failed_row_has_an_error_and_the_status_says_so(match):
    Path("left.csv").write_text(f"{LEFT}5,broken a\n")
    done = match()
    assert (done.exit_code, "With none: 1." in done.stdout) == (3, True)
    assert [bool(each) for each in column("error")] == [False] * 5 + [True]


@pytest.mark.parametrize(
    ("flags", "on", "words"),
    [
        ([], "nmae", "which left.csv lacks. Did you mean 'name'?"),
        ([], "name", "which right.csv lacks. It has ['id', 'title']. If its name there"),
        ([], "a=b=c", "as in name=title"),
        ([], "name=title,name=id", "two right ones"),
        (["--out", "right.csv"], "id", "is the right table, which is never replaced"),
        (["--candidates", "0"], "id", "--candidates must"),
        (["--question", " "], "id", "--question must"),
        (["--model", "openai:a", "--model", "openai:b"], "id", "takes one model"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_call(match, vendor, flags, on, words):
    assert_refused(match(*flags, on=[on]), vendor, words)


def test_an_output_that_a_person_edited_is_not_replaced(match, vendor):
    Path("out.csv").write_text("mine\n")
    assert_refused(match(), vendor, "pass --overwrite")
    assert match("--overwrite").exit_code == 0
    Path("out.csv").write_text(edited := Path("out.csv").read_text().replace("Light", "Lights"))
    assert (match().exit_code, Path("out.csv").read_text()) == (2, edited)


def test_a_run_that_stops_at_its_cap_goes_on_and_keeps_a_fuller_output(match, vendor):
    Path("left.csv").write_text("name\n" + "".join(f"{each} a\n" for each in codes(30)))
    done = match("--usd", "0.01", "--max-tokens", "20")
    assert (done.exit_code, "The next run goes on" in done.stderr) == (4, True)
    assert all(bool(row["title"]) != bool(row["error"]) for row in read_csv())
    assert 0 < column("error").count("") < 30
    assert (match("--max-tokens", "20").exit_code, len(vendor.billed)) == (0, 30)

    cap = f"{float(vendor.usd) + 0.005:.4f}"
    done = match("--usd", cap, "--max-tokens", "20", "--question", "Same maker?")
    assert (done.exit_code, "was left as it is" in done.stderr) == (4, True)
    assert column("title") == ["Light A"] * 30


@pytest.mark.slow
def test_ctrl_c_writes_what_is_paid_for(match, command, vendor):
    Path("left.csv").write_text("name\n" + "".join(f"{each} a\n" for each in codes(400)))
    asked, interrupted = threading.Event(), threading.Event()
    vendor.on_request = lambda *_: asked.set() or interrupted.wait(100)
    process = command.start("right.csv", "--on", "name=title", file="left.csv", name="match")
    assert asked.wait(100)
    process.send_signal(signal.SIGINT)
    assert any("in flight" in line for line in iter(process.stderr.readline, ""))
    interrupted.set()
    process.communicate()
    assert process.returncode == 130
    assert 0 < column("error").count("") == len(vendor.billed) < 400
