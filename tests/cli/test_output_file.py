"""What `--out` may replace, and what a full disk does."""

import json
import shutil
from pathlib import Path

import pytest

from tests.cli.conftest import assert_refused, column, echo, write_rows
from tests.cli.workbooks import save, sheet_of

FORMATS = ["out.csv", "out.tsv", "out.jsonl", "out.parquet", "out.xlsx"]


@pytest.mark.parametrize("out", FORMATS)
def test_another_file_is_replaced_only_with_overwrite(command, vendor, out):
    write_rows(1)
    save(sheet_of(["Ada", 52_000]), out) if out == "out.xlsx" else Path(out).write_text("Mine")
    before = Path(out).read_bytes()
    assert_refused(command.run("in.csv", "--out", out), vendor, "--overwrite")
    assert Path(out).read_bytes() == before
    assert command.run("in.csv", "--out", out, "--overwrite").exit_code == 0
    assert Path(out).read_bytes() != before


@pytest.mark.parametrize("out", FORMATS)
def test_an_earlier_output_is_replaced_whatever_its_input_was(command, out):
    Path("other.csv").write_text("body,error\na,b\n")
    command.run("other.csv", "--prompt", "{body}", "--out", out)
    write_rows(1)
    assert command.run("in.csv", "--out", out).exit_code == 0


@pytest.mark.parametrize("out", FORMATS)
def test_an_output_that_is_as_it_was_written_is_replaced_with_no_copy(command, out):
    for rows in 1, 2, 3:
        write_rows(rows)
        assert command.run("in.csv", "--out", out).exit_code == 0
    assert not list(Path().glob("*.old-*"))


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_an_output_that_has_more_answers_is_kept_unless_it_is_overwritten(command, flags):
    texts = write_rows(3)
    command.run()
    write_rows(1)
    command.run("in.csv", *flags)
    kept = [column("answer", each) for each in Path().glob("*.old-*")]
    assert (kept, column("answer")) == ([] if flags else [texts], texts[:1])


def test_an_output_needs_both_its_columns_and_its_journal(command):
    write_rows(1)
    command.run()
    shutil.copy("out.csv", "kept.csv")
    shutil.copy("in.csv", "out.txt")
    for out in "kept.csv", "out.txt", "kept.csv":
        assert command.run("in.csv", "--out", out).exit_code == 2


def test_overwrite_never_replaces_the_input_or_the_schema(command, vendor):
    write_rows(1)
    Path("schema.txt").write_text('{"type": "string"}')
    for out, role in ("in.csv", "the input"), ("schema.txt", "the schema"):
        result = command.run("in.csv", "--schema", "schema.txt", "--out", out, "--overwrite")
        assert_refused(result, vendor, f"is {role}")


def test_a_file_that_appears_during_the_run_is_left_alone(command, vendor):
    write_rows(1)
    vendor.answer = lambda body: Path("out.csv").write_text("Mine") and echo(body)
    assert (command.run().exit_code, Path("out.csv").read_text()) == (4, "Mine")
    Path("out.csv").unlink()
    assert (command.run().exit_code, len(vendor.billed)) == (0, 1)


def run_with_files_of(command, most, *flags):
    """No file of the process can grow past `most` bytes, as on a full disk."""
    setup = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({most}, {most}))"
    process = command.start(*flags, setup=setup)
    said = process.communicate()[1]
    assert "Traceback" not in said
    assert not list(Path().glob(".*"))
    return process.returncode, said


@pytest.mark.slow
def test_a_temporary_folder_with_no_room_for_the_input_is_refused(command, vendor):
    write_rows(1000)
    status, said = run_with_files_of(command, 20_000)
    assert (status, "TMPDIR" in said, vendor.requests) == (2, True, [])


@pytest.mark.slow
def test_a_temporary_folder_that_fills_up_loses_no_answer(command, vendor):
    vendor.answer = lambda body: "x" * 30_000
    write_rows(10)
    command.run("in.csv", "--max-tokens", 10_000)
    write_rows(100)
    command.run("in.csv", "--max-tokens", 10_000, "--out", "out.jsonl", "--usd", 50)
    status, said = run_with_files_of(command, 1_000_000, "--max-tokens", "10000")
    assert (status, "TMPDIR" in said) == (4, True)
    assert sum(map(bool, column("answer"))) >= 10
    Path("out.jsonl").write_text(Path("out.jsonl").read_text() + "\n")  # So that it is read.
    status, said = run_with_files_of(command, 1_000_000, "--out", "out.jsonl")
    assert (status, "TMPDIR" in said, "--overwrite" in said) == (2, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("out", ["out.jsonl", "out.xlsx"])
def test_a_disk_that_fills_up_under_the_output_leaves_the_earlier_one(command, out):
    Path("in.csv").write_text("text,controls\n" + f"a,{chr(1) * 4000}\n" * 100)
    command.run("in.csv", "--out", out)
    before = Path(out).read_bytes()
    status, said = run_with_files_of(command, 1_000_000, "--out", out)
    assert (status, Path(out).read_bytes()) == (4, before)
    assert "could not be written" in said


def test_a_reply_that_nests_as_deep_as_any_may_is_written_and_read_again(command, vendor):
    write_rows(1)
    Path("s.json").write_text('{"type": "array"}')
    vendor.answer = lambda body: '{"value": ' + "[" * 199 + "]" * 199 + "}"
    for out in "out.xlsx", "out.parquet", "out.jsonl", "out.jsonl":
        assert command.run("in.csv", "--schema", "s.json", "--out", out).exit_code == 0
    assert str(json.loads(Path("out.jsonl").read_text())["answer"]).count("[") == 199
