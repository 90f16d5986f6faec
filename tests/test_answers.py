import decimal
from typing import NamedTuple

import pytest
from pydantic import BaseModel

from executionkit.answers import after, boxed, choice, final_number, json_field, label, normalized


@pytest.mark.parametrize(
    "text",
    [
        *("Billing", " billing.\n", "**Billing.**", '"billing".', "`billing`", "## BILLING"),
        *("<b>billing</b>", "```text\nbilling\n```", "\u201cBilling\u201d"),
    ],
)
def test_normalized_ignores_case_spacing_markup_and_a_final_stop(text):
    assert normalized(text) == "billing"


@pytest.mark.parametrize(
    ("one", "other"), [("-5", "5"), ("1.5", "15"), (".5", "5"), ("C++", "C"), ("2*3*4", "234")]
)
def test_normalized_keeps_different_answers_apart(one, other):
    assert normalized(one) != normalized(other)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        *((text, "1200") for text in ("1,200", "$1200.00", "1200", "It is **1,200**.", "1.2e3")),
        ("3 boxes of 400 make 3 * 400 = 1200 pens.", "1200"),
        ("Answer: 1200 pens\nI checked it 2 times.", "1200"),
        ("The answer is 3 x 400 = 1200.", "1200"),
        ("So \\boxed{\\$1{,}200 \\text{ dollars}} after 3 days", "1200"),
        ("Step 1.\n#### 1200", "1200"),
        ("<think>Answer: 5</think>1.2 thousand", "1200"),
        ("It fell to -5.", "-5"),
        ("A loss: -$5.50", "-5.5"),
        ("\u22125", "-5"),
        ("About .5", "0.5"),
        ("It is 25%.", "25"),
        ("So, 25", "25"),
        ("The answer is 12, because 12 - 5 = 7.", "12"),
        ("The answer is 4 since 2x = 8.", "4"),
        ("Answer: 12 (check: 12 / 4 = 3)", "12"),
        ("Answer: 3 boxes * 400 pens = 1200 pens", "1200"),
        ("Answer: x = 5", "5"),
        ("3 * 4 = 12\nAnswer: She has 12 apples.", "12"),
        ("Answer: 42\n\nI hope this answer is helpful!", "42"),
        ("Final answer:\n$$\n42\n$$", "42"),
        ("**Final answer:**\n\\[\n42\n\\]", "42"),
        ("The result is \u20135", "-5"),
        ("The total is 1\u202f200", "1200"),
        ("\\boxed{1\\,200}", "1200"),
        ("\\boxed{90^\\circ}", "90"),
        ("It weighs 5kg", "5"),
    ],
)
def test_final_number_gives_one_spelling_of_the_number(text, number):
    assert str(final_number(text)) == number


@pytest.mark.parametrize(
    "text",
    [
        *("", "No idea.", "1/2", "1 / 2", "3-4", "3 or 4", "3 to 4", "between 3 and 4", "1,5"),
        *(
            "05/01/2021",
            "Sep 10, 1909",
            "at 10:30",
            "1.2.3",
            "1 200",
            "2^10",
            "5k",
            "3\u00b2",
            "2\\pi",
            "H2",
        ),
        *("\\boxed{\\frac{1}{2}}", "\\boxed{12", "It is 4, not 5", "Answer: 3 cats, 4 dogs"),
        *("I tried 7. Answer: unknown", "<think>Maybe 4", "9" * 2000),
        *("Answer: 12 (12 / 4 = 3)", "The answer is 4 if x = 8", "Answer: x = 3 or x = 4"),
        "The answer is calculated in 2 steps.\n3*4=12\nSo she has 12.",
        "Answer:\n1. Multiply...\n2. Total is 1200",
        "Answer:\n3 * 4 = 12\n12 + 5 = 17",
        "Answer: 5\nNo, this answer is wrong.",
        *("It is - 5", "minus 5", "negative 5", "3\u20134", "The total is 42 [1].", "1\u00a0200"),
        *("\\boxed{\\sqrt 2}", "\\boxed{2x}", "\\boxed{x \\le 5}", "$1.2bn", "2 dozen"),
        "Answer: 1 and a half",
    ],
    ids=lambda text: text[:30],
)
def test_final_number_abstains_rather_than_guess(text):
    assert final_number(text) is None


def test_final_number_is_exact_whatever_the_applications_precision():
    with decimal.localcontext(prec=3):
        assert final_number("123456.5 thousand") == 123456500


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        *((text, "B") for text in ("B", "b.", "(b)", "**B**", "B) Paris", "Option B: Paris")),
        ("A is tempting, but the answer is B because it fits.", "B"),
        ("B is correct.", "B"),
        ("**Answer:**\n(B) Paris", "B"),
        ("\\boxed{\\text{B}}", "B"),
        ("A\n\nIt is the capital.", "A"),
        ("The answer is A because it fits.", "A"),
        *((text, None) for text in ("", "A dog barks.", "I think so", "e.g. this", "C++")),
        *((text, None) for text in ("Answer: A or B", "(A), (C)", "Answer: B, C", "Answer: B/C")),
        *((text, None) for text in ("B is wrong.", "The answer is not B", "The answer is a cat")),
        ("A. Rome\nB. Paris\nC. Oslo", None),
        ("Answer: B\n\nThis answer is correct because it fits.", "B"),
        ("Answer: B because A is wrong.", "B"),
        ("B) Not enough information", "B"),
        ("(A) is incorrect, so C.", None),
        ("(A) Rome is wrong.", None),
        ("Answer: B isn't right", None),
        ("Option A: incorrect.\nOption B: correct.", None),
        ("Option A: too small.\nOption B: fits.", None),
    ],
)
def test_choice_reads_one_chosen_letter_or_abstains(text, letter):
    assert choice(text) == letter


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("This is about **billing**.", "Billing"),
        ("Tech  Support", "tech_support"),
        ("tech", "tech"),
        ("not spam", "not spam"),
        ("It could be tech.\nAnswer: billing", "Billing"),
        ("billing or tech", None),
        ("This isn't about billing.", None),
        ("non-billing", None),
        ("rebilling", None),
        ("Billing is not the right category.", None),
        ("Billing? No.", None),
        ("This has nothing to do with billing.", None),
    ],
)
def test_label_reads_the_one_label_named_or_abstains(text, expected):
    assert label("Billing", "tech", "tech_support", "spam", "not spam")(text) == expected


def test_no_is_a_label_only_where_it_answers():
    key = label("yes", "no")
    assert {key("There is no doubt that it is true."), key("No idea.")} == {None}
    assert {key("No, it is not."), key("No\n\nIt fails."), key("No, that is wrong.")} == {"no"}


def test_normalized_leaves_out_thinking():
    assert (
        normalized("Hm.\n</think>\nBilling") == normalized("<think>Hm</think>Billing") == "billing"
    )


def test_label_takes_a_list_and_treats_labels_as_plain_text():
    key = label(["C", "C++", "a.c"])
    assert [key("Use C++."), key("Use C."), key("abc")] == ["C++", "C", None]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\\boxed{1}, no: \\boxed{\\dfrac{1}{ 2 }}", "\\frac{1}{2}"),
        ("\\boxed{\\left( 3,\\, \\pi \\right)}", "(3,\\pi)"),
        ("\\boxed{\\{1\\}}", "\\{1\\}"),
        ("\\boxed{1}, no: \\boxed{\\frac{1}{2}", None),
        ("\\boxed{}", None),
        ("12", None),
    ],
)
def test_boxed_reads_the_last_whole_box(text, expected):
    assert boxed(text) == expected


def test_after_reads_the_line_after_the_last_marker():
    assert after()("Answer: Rome? No.\n**answer**: Paris.\nBye") == "paris"
    assert after("A:")("Extra: x\nA:\n05/01/2021\nData: y") == "05/01/2021"
    assert after("Total (net):", final_number)("Total (net): $1,200") == 1200
    assert after()("Paris") is None
    assert after()("Answer:") is None


def test_json_field_reads_text_and_typed_values():
    class Line(NamedTuple):
        sku: str

    class Order(BaseModel):
        lines: list[Line]

    key = json_field("lines", 0, "sku")
    assert key('Here: {"lines": [{"sku": "x"}]}') == key(Order(lines=[Line("x")])) == "x"
    assert json_field("ok")({"ok": False}) is False
    for sample in ('{"lines": []}', '{"lines": [{"sku": "x"}', "{}", "[]", "5", None):
        assert key(sample) is None
    assert json_field("a", "title")({"a": "text"}) is None


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (label, ValueError),
        (lambda: label("a", "A"), ValueError),
        (lambda: label(" "), ValueError),
        (lambda: label([1]), TypeError),
        (lambda: after(""), ValueError),
        (lambda: after("A:", None), TypeError),
        (json_field, TypeError),
    ],
)
def test_a_key_that_could_never_vote_is_refused(make, error):
    with pytest.raises(error):
        make()


@pytest.mark.parametrize(
    "unit", ["1-", "-", "\\boxed{", "\\text{", "Answer: ", " ", "\n", "not x "]
)
def test_keys_get_through_a_long_degenerate_reply(unit):
    text = "So 1/2" + unit * 100_000
    assert [key(text) for key in (final_number, choice, boxed, label("x"))] == [None] * 4
