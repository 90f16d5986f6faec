"""`agreement`: the model gets the hard rows, and a classifier labels the others."""

import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import executionkit as ek
from scripts.vendors import OpenAIVendor, last_user_text
from tests import files
from tests.tables.conftest import column, rows

DATA = Path(__file__).parents[1] / "data"
# It gives each of a few words a fixed random vector, so that no test needs the real model.
TINY_MODEL = DATA / "sentence-model"
WORDS = {"refund": ["refund", "money back", "repay"], "card": ["card", "lost wallet", "pin"]}
LABELS = list(WORDS)
ASK = "Message: {text}"


@pytest.fixture(autouse=True)
def tiny_model(monkeypatch):
    monkeypatch.setenv("EXECUTIONKIT_SENTENCE_MODEL", str(TINY_MODEL))


def messages(count=600, noise=0.0, words=WORDS, weights=None, seed=0):
    """The model's label for each text. For a share `noise` of them, it is random."""
    draw, truth = random.Random(seed), {}
    for number in range(count):
        [label] = draw.choices(list(words), weights)
        text = f"{draw.choice(['Hi', 'Help', 'Please'])} {draw.choice(words[label])} {number}"
        truth[text] = draw.choice(list(words)) if draw.random() < noise else label
    return truth


def model_of(truth):
    def reply(sent):
        return truth[sent[-1]["content"].removeprefix("Message: ")]

    return ek.MockProvider([reply], price=ek.Price(1, 1))


async def label(truth, model=None, table=None, **options):
    options = {"labels": LABELS, "agreement": 0.95, **options}
    return await ek.map_rows(model or model_of(truth), table or rows(*truth), ASK, **options)


def wrong_in(result, truth):
    return sum(row["answer"] != truth[row["text"]] for row in result.value)


@pytest.fixture
def journal(tmp_path):
    with ek.Journal(tmp_path / "job.journal") as journal:
        yield lambda *budget: ek.scope(*budget, journal=journal)


async def test_an_easy_table_costs_a_fraction_and_the_result_says_so(make):
    model = model_of(truth := messages())
    result = await ek.map_rows(model, make(rows(*truth)), ASK, labels=LABELS, agreement=0.95)
    sources, summary = Counter(column(result.value, "source")), result.metadata["summary"]
    assert column(result.value, "answer") == list(truth.values())
    assert sources == {"model": model.call_count, "classifier": 600 - model.call_count}
    assert result.metadata["asked"] == summary.asked == model.call_count < 200
    assert summary.usd_saved == pytest.approx(
        float(result.cost.usd) * summary.guessed / summary.asked
    )
    assert "With 95% confidence, at least 95% of the labels" in str(summary)
    share, low, high = result.metadata["shares"]["card"]
    assert (share - low, high - share) == pytest.approx((summary.allowed / 600,) * 2)
    assert 20 < summary.allowed <= 30


@pytest.mark.slow
async def test_the_summary_names_the_audits_disagreements_and_is_drawn_as_text():
    words = {"<b>": WORDS["refund"], "card": WORDS["card"]}
    result = await label(messages(3000, 0.2, words), labels=list(words), agreement=0.8)
    [(guess, answer, count), *_] = result.metadata["summary"].disagreements
    assert f"{count}  the classifier said {guess}, and the model said {answer}" in str(
        result.metadata["summary"]
    )
    assert ("Classifier: " in result._repr_html_(), "<b>" in result._repr_html_()) == (True, False)
    assert json.dumps(result.to_dict()["metadata"]["summary"])
    assert pickle.loads(pickle.dumps(result)).metadata == result.metadata


@pytest.mark.parametrize(
    "truth",
    [messages(150), messages(noise=1), dict.fromkeys(messages(), "card")],
    ids=["small", "unlearnable", "one label"],
)
async def test_a_table_with_nothing_to_gain_is_asked_in_full(truth):
    result = await label(truth)
    assert (set(column(result.value, "source")), wrong_in(result, truth)) == ({"model"}, 0)
    assert "nothing was saved" in str(result.metadata["summary"])


@pytest.mark.slow
async def test_the_guarantee_holds_where_the_classifier_is_sure_and_wrong():
    broken = 0
    for seed in range(20):
        truth = messages(500, 0.14, seed=seed)
        texts = sorted([*truth, *[next(iter(truth))] * 100], key=truth.get)
        broken += wrong_in(await label(truth, table=rows(*texts), seed=seed), truth) > 0.05 * 600
    assert broken <= 2


@pytest.mark.slow
async def test_rows_beyond_those_that_it_learns_from_are_labelled_too():
    result = await label(truth := messages(23_000, noise=0.02))
    assert wrong_in(result, truth) < 0.02 * len(truth)
    assert result.metadata["asked"] < 0.05 * len(truth)


@pytest.mark.slow
async def test_a_rare_label_is_not_lost():
    words = {**WORDS, "fraud": [f"{each} stolen" for each in (*WORDS["card"], *WORDS["refund"])]}
    truth = messages(2000, words=words, weights=[49, 49, 2])
    result = await label(truth, labels=list(words))
    found = [row["answer"] for row in result.value if truth[row["text"]] == "fraud"]
    assert (found.count("fraud") / len(found) > 0.9, result.metadata["asked"] < 600) == (True, True)


async def test_text_with_no_spaces_and_labels_that_are_not_text_work():
    words = {0: ["返金してください", "お金を返して"], 1: ["カードをなくした", "暗証番号\ud83d"]}
    truth = messages(words=words)
    model = ek.MockProvider([lambda sent: str(int("返" not in sent[-1]["content"]))])
    result = await label(truth, model, labels=[0, 1])
    assert (wrong_in(result, truth), model.call_count < 200) == (0, True)


async def test_the_same_job_again_pays_nothing_even_if_the_table_is_sorted(journal):
    model = model_of(truth := messages(noise=0.06))
    with journal():
        first, calls = (await label(truth, model)).value, model.call_count
    with journal():
        again = await label(truth, model, rows(*sorted(truth)))
    assert (again.value, model.call_count) == (sorted(first, key=lambda row: row["text"]), calls)


@pytest.mark.slow
async def test_after_the_table_grows_no_paid_answer_is_guessed_or_paid_for_again(journal):
    model = model_of(truth := messages(800, noise=0.04))
    with journal():
        sample = await label(truth, model, agreement=None, sample=100, seed=7)
    with journal():
        first = await label(truth, model, rows(*list(truth)[:700]))
    with journal():
        grown = await label(truth, model)
    paid = {
        row["text"] for row in (*sample.value, *first.value) if row.get("source") != "classifier"
    }
    assert paid < {row["text"] for row in grown.value if row["source"] == "model"}
    assert model.call_count == grown.metadata["asked"] < 600


@pytest.mark.slow
async def test_making_rows_known_pays_nothing_and_dropping_many_learns_again(journal):
    model = model_of(truth := messages(900))

    async def calls_with_known(count):
        table = [{"text": t, "mine": truth[t] * (at < count)} for at, t in enumerate(truth)]
        before = model.call_count
        with journal():
            result = await label(truth, model, table, known="mine")
        assert column(result.value, "source").count("person") == count
        return model.call_count - before

    assert await calls_with_known(500) > 0
    assert await calls_with_known(530) == 0
    assert await calls_with_known(0) < 200


@pytest.mark.slow
async def test_an_answer_from_earlier_in_the_same_scope_is_not_guessed(journal):
    with journal():
        sample = await label(truth := messages(), agreement=None, sample=200, seed=7)
        done = await label(truth)
    guessed = {row["text"] for row in done.value if row["source"] == "classifier"}
    assert (bool(guessed), guessed & set(column(sample.value, "text"))) == (True, set())


@pytest.mark.slow
async def test_a_run_that_the_cap_stops_has_no_guess_and_goes_on_with_the_same_audit(journal):
    whole = await label(truth := messages(noise=0.08))
    model, needed = model_of(truth), whole.metadata["asked"]
    for calls in needed - 2, needed - 1:
        with journal(ek.Budget(llm_calls=calls)), pytest.raises(ek.BudgetExhaustedError) as caught:
            await label(truth, model)
        assert Counter(column(caught.value.partial, "source")) == {
            "model": calls,
            None: 600 - calls,
        }
    with journal():
        assert ((await label(truth, model)).value, model.call_count) == (whole.value, needed)


@pytest.mark.slow
async def test_known_rows_teach_the_classifier_and_are_not_asked():
    draw = random.Random(0)
    words = {label: [f"{draw.getrandbits(48):x}" for _ in range(100)] for label in LABELS}
    truth = messages(1600, words=words)
    known = [{"text": text, "mine": truth[text] * (at < 1000)} for at, text in enumerate(truth)]
    taught = await label(truth, table=known, known="mine")
    alone = await label(truth, table=known[1000:])
    assert column(taught.value, "source")[:1000] == ["person"] * 1000
    assert taught.metadata["asked"] < 0.7 * alone.metadata["asked"]


@pytest.mark.slow
async def test_rows_that_always_fail_are_not_guessed_once_asked_and_stop_no_rerun(journal):
    truth = {text: "?" if n % 4 == 0 else each for n, (text, each) in enumerate(messages().items())}
    results = []
    for _ in range(2):
        with journal():
            results.append(await label(truth))
    assert results[0].metadata["failed"] == results[1].metadata["failed"] > 20
    assert all(row["answer"] is None for row in results[1].value if row["error"])


@pytest.mark.slow
async def test_votes_are_taken_for_the_rows_that_are_asked():
    result = await label(truth := messages(), votes=3)
    assert {(row["source"], row["agreement"]) for row in result.value} == {
        ("model", 1.0),
        ("classifier", None),
    }
    assert wrong_in(result, truth) == 0


@pytest.mark.slow
async def test_vendor_batches_take_at_most_five_rounds():
    truth = messages(1500, noise=0.3)
    with OpenAIVendor(lambda body: truth[last_user_text(body).removeprefix("Message: ")]) as vendor:
        live = ek.Provider(vendor.url, "small", api_key=vendor.api_key, price=ek.Price(1, 1))
        async with ek.BatchedProvider(live, poll_seconds=0.01) as model:
            result = await label(truth, model)
    assert 3 < len(vendor.batches) <= 5
    assert len(vendor.billed) == result.metadata["asked"] < 1500


async def test_progress_shows_each_round_and_the_summary(capsys):
    await label(messages(), progress=True)
    said = capsys.readouterr().err
    assert ("Audit: asking about" in said, "95% confidence" in said) == (True, True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labels": None}, "needs labels"),
        ({"sample": 5}, "whole table"),
        ({"agreement": 95}, "such as 0.95"),
        ({"agreement": None, "confidence": 0.9}, "not given"),
        ({"confidence": 1}, "confidence must"),
        ({"table": rows("a", ek.Image(files.picture()))}, "only for text"),
    ],
)
async def test_a_job_that_cannot_learn_is_refused_before_any_call(options, words):
    with pytest.raises(ValueError, match=words):
        await label(messages(), model := ek.MockProvider("card"), **options)
    assert model.call_count == 0


@pytest.mark.parametrize(
    ("files", "words"), [([], "must have"), (["model.onnx", "tokenizer.json"], "cannot be run")]
)
async def test_a_folder_with_no_model_is_refused_before_any_call(
    monkeypatch, tmp_path, files, words
):
    monkeypatch.setenv("EXECUTIONKIT_SENTENCE_MODEL", str(tmp_path))
    for name in files:
        (tmp_path / name).write_text("Not that")
    with pytest.raises(ValueError, match=words):
        await label(messages(), model := ek.MockProvider("card"))
    assert model.call_count == 0


@pytest.mark.slow
def test_with_no_hub_the_error_names_the_folder_and_nothing_is_reported(tmp_path):
    code = (
        "import executionkit as ek\n"
        "rows = [{'t': n} for n in range(300)]\n"
        "ek.map_rows_sync(ek.MockProvider('a'), rows, '{t}', labels=['a', 'b'], agreement=0.9)"
    )
    env = {k: v for k, v in os.environ.items() if not k.startswith(("EXECUTIONKIT", "ORT", "XDG"))}
    env |= {"HOME": str(tmp_path), "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "name that in EXECUTIONKIT_SENTENCE_MODEL" in done.stderr
    assert not list(tmp_path.rglob("deviceid"))


@pytest.mark.integration
async def test_the_real_sentence_model_comes_from_the_hub(monkeypatch):
    monkeypatch.delenv("EXECUTIONKIT_SENTENCE_MODEL")
    animals = "dog cat horse cow sheep goat lion tiger bear wolf fox deer rabbit mouse rat pig"
    cities = "Paris Rome Tokyo Cairo Lima Oslo Delhi Seoul Madrid Berlin Vienna Prague Dublin Bern"
    kinds = {"animal": animals.split(), "city": cities.split()}
    truth = {f"{a} and {b}": kind for kind, names in kinds.items() for a in names for b in names}
    result = await label(truth, labels=list(kinds))
    assert (wrong_in(result, truth), result.metadata["asked"] < 150) == (0, True)


async def test_the_first_format_of_a_frozen_classifier_is_read(tmp_path):
    shutil.copy(DATA / "agreement-1.journal", tmp_path / "job.journal")
    model = model_of(truth := messages(300))
    with ek.Journal(tmp_path / "job.journal") as journal, ek.scope(journal=journal):
        result = await label(truth, model)
    assert (wrong_in(result, truth), model.call_count) == (0, 0)
    assert result.metadata["summary"].guessed > 100


async def test_a_quote_says_that_the_full_price_is_the_most():
    model = model_of(truth := messages())
    quote = (await ek.quote(model, rows(*truth), ASK, labels=LABELS, agreement=0.95)).value
    assert (quote.items, "the most that the job can cost" in str(quote)) == (600, True)
