"""Each way in which a reply states an answer, and each way in which two answers are the same or differ."""

import pytest

from offleash.answers import math_answer
from offleash.grading.verifiers.base import Attempt
from offleash.grading.verifiers.builtin import make_verifier
from offleash.records.problem import Problem
from offleash.replies.reasoning import opens_reasoning, reasoning_bounds, reply_of


@pytest.fixture(scope="module")
def maths():
    with make_verifier("math") as verifier:
        yield verifier


def grade(verifier, gold, completion, question=""):
    return verifier.verify([Attempt(Problem("", question, gold), completion)])[0].correct


def short(value):
    return str(value)[:30]


PRESS = "A press prints 40 posters an hour. How many posters does it print in 6 hours?"
RENT = "A canoe costs $9 an hour. How much do 4 friends pay for 3 hours, with one canoe each?"
# The question, the reply, its answer, and another of its numbers.
CLOSING_SENTENCES = [
    (PRESS, "40 * 6 = 240.\n\nIt prints 240 posters in 6 hours.", 240, 6),
    (PRESS, "In 6 hours it prints 240 posters, at 40 an hour.", 240, 40),
    (PRESS, "**Answer:** Over a 6-hour shift the press makes 240 posters.", 240, 6),
    (PRESS, "Answer: 6 hours of printing give 240 posters.", 240, 6),
    (PRESS, "It prints 240 posters (40 × 6).", 240, 6),
    (PRESS, "It prints 240 posters because each of the 6 hours gives 40.", 240, 40),
    (PRESS, "40 + 6 = 46.\n\nSo it prints 46 posters, and not 240.", 46, 240),
    ("", "The press prints **240** posters on 2 machines.", 240, 2),
    ("", "There are 240 posters after 6 hours.", 240, 6),
    ("", "On day 2, 240 posters were printed.", 240, 2),
    (RENT, "\\[ 9 \\times 4 \\times 3 = 108 \\]\n\nThe 4 friends pay \\$108 for the 3 hours.", 108, 3),
    (RENT, "Each pays 9 * 3 = $27, so all 4 pay $108 for 3 hours.", 108, 27),
    (RENT, "They pay $108.\n\nNote: this assumes that nobody shares 1 canoe.", 108, 1),
    ("Mo has 6 cards, wins 6 and loses 3. How many has he?", "12 - 3 = 9.\nHe has 9 after winning 6.", 9, 6),
    ("Mo has 6 cards, wins 4 and loses 4. How many has he?", "6 + 4 - 4 = 6.\nHe has 6 cards after 2 games.", 6, 2),
    ("", "Answer: 2 $5 bills are left.", 2, 5),
    ("", "It costs $42, which is $8 less than $50.", 42, 8),
    ("", "She earns $42 from selling 14 pies.", 42, 14),
    ("", "The profit is $125 compared to $96.", 125, 96),
    ("", "56 is the answer, from 7 rows of 8.", 56, 8),
    ("", "Tia has 12 left.\n\nTo verify: 12 + 18 = 30", 12, 30),
    ("", "24 / 8 = 3.\nAnswer: 24 pens fill 3 boxes.", 3, 24),
    ("", "答：3个班一共有24人。", 24, 3),
    ("How many minutes are 1.5 hours?", "It lasts 90 minutes, or 1.5 hours.", 90, 1.5),
    ("每盒有8支笔，5盒有多少支？", "8×5=40。\n所以一共有40支笔，装在5个盒子里。", 40, 5),
]  # fmt: skip


@pytest.mark.parametrize(("question", "reply", "answer", "other"), CLOSING_SENTENCES, ids=short)
def test_a_closing_sentence_answers_with_one_of_its_numbers(maths, question, reply, answer, other):
    assert grade(maths, answer, reply, question) is True
    assert grade(maths, other, reply, question) is False


# The reply, a gold that it answers, and one that it does not.
STATEMENTS = [
    ("<reasoning>The answer is 8, less 1.</reasoning><Final_Answer>7</Final_Answer>", "7", "8"),
    ("<|begin_of_box|>7<|end_of_box|> after 3 tries", "7", "3"),
    ("<answer>7</answer><reasoning>The answer is 8, less 1.</reasoning>", "7", "8"),
    ("I counted 3 times. <answer>7", "7", "3"),
    ('```json\n{"final_answer": 7, "why": "A first answer is 8."}\n```', "7", "8"),
    ('{"answer": "\\frac{2}{3}", "steps": 4}', "2/3", "4"),
    ("{'answer': 'C', 'runner_up': 'A'}", "C", "A"),
    ("#### 2. Add them\nWe get 20.\n#### x + 1", "1+x", "20"),
    ("It is the third.\n#### (C)", "C", "A"),
    ("Two of them.\n#### Lima", "lima", "Two"),
    ("### Final Answer\n\n$$\n31\n$$\n\nThat took 4 steps.", "31", "4"),
    ("Answer: 3 + 2 = 5 crates. 5 * 4 = 20 jars. So she has 20 jars.", "20", "5"),
    ("Answer: 20\nExplanation: 3 + 2 = 5, and 5 crates hold them.", "20", "5"),
    ("\\boxed{1.25}\n\nThe answer is rounded to 2 places.", "1.25", "2"),
    ("\\boxed{44}. We check the answer: $2 \\cdot 44 = 88$.", "44", "88"),
    ("The answer should be about 90, given 3 rolls.", "90", "3"),
    ("The answer is nine.", "9", "0"),
    ("\\boxed{\\text{Lu has 15 plums}}", "15", "1"),
    ("So the final answer is $ \\frac{5}{8} $.", "0.625", "8"),
    ("The answer is xy + z.", "z+yx", "z"),
    ("Answer: \\(k\\)", "k", "n"),
    ("The answer is yes, since 4 is even.", "Yes", "no"),
    ("No, 9 is not prime.", "no", "yes"),
    ("The answer is Oslo, which lies north of Bern.", "Oslo", "Bern"),
    ("最终答案为：48。每行有8个。", "48", "8"),
    ("答：还剩１２个，用了3天。", "12", "3"),
    ("A项错误，所以选D。", "D", "A"),
    ("答案是 A、D", "AD", "A"),
    # A question that the reply makes up, or text past its end, does not count.
    ("The answer is 18.\n\nQ: Al has 2 pens and buys 9. How many has he?\nA: The answer is 11.", "18", "11"),
    ("So she has 18 left.\n\n**Problem 2:** Find 4 + 7.\n\\boxed{11}", "18", "11"),
    ("#### 18\n\nAl has 2 pens and buys 9. How many has he?\n#### 11", "18", "11"),
    ("\\boxed{18}\nUser: thanks\nAssistant: \\boxed{11}", "18", "11"),
    ("The answer is 18<|eot_id|>The answer is 11.", "18", "11"),
    ("Question: What is 9 * 2?\nAnswer: 18", "18", "2"),
    ("9 * 2 = 11.\nProblem: I added them.\nThe answer is 18.", "18", "11"),
    ("Answer: D<end_of_turn>\n<eos>", "D", "A"),
    # A choice may come with more.
    ("The answer is (D) 2.5 kg.", "D", "B"),
    ("\\boxed{\\text{(B) } \\frac{1}{2}}", "(b)", "A"),
    ("Answer: A. A is the only prime.", "A", "C"),
    ("The answer is C, not B.", "C", "B"),
    ("A is too small and B is odd. Option C is correct.", "C", "A"),
    ("The answer is a multiple of 3, hence B.", "B", "A"),
    ("Answer: 56\n\nIf you meant 9 rows, the answer would be 63.", "56", "63"),
    ("If each row has 9, the answer would be 63.", "63", "9"),
    ("\\boxed{56}\n\nI hope that this answer is 100% clear.", "56", "100"),
    ("<answer>Lima</answer><solution>Quito is in Ecuador.</solution>", "Lima", "Quito"),
    ('{"result": 56, "confidence": 0.8}', "56", "0.8"),
    ('The tool gave {"result": 55}, so with mine there are 56.', "56", "55"),
    ("#### 30\n\n### Instruction:\nAdd 1 and 2.\n#### 3", "30", "3"),
    ("◁think▷The answer is 3.◁/think▷It is 18.", "18", "3"),
    ("<thought>The answer is 3.</thought>It is 18.", "18", "3"),
    ("The answer is negative 5.", "-5", "5"),
    ("The answer is 3 and a half.", "3.5", "3"),
    ("The answer is 0.6 repeating.", "2/3", "0.6"),
    ("答案是24分之1。", "1/24", "24"),
    ("The answer is 1011 in base 3.", "1011_3", "1011_2"),
    ("The answer is pi/4.", "\\frac{\\pi}{4}", "4"),
    ("The answer is n!.", "n!", "n"),
    ("The answer is (B) vitamins A, C and D.", "B", "ABCD"),
    ("Answer: B; A is too large", "B", "AB"),
    ("With A ruled out, the best fit is (B).", "B", "A"),
    ("Answer: CA", "AC", "A"),
    ("Answer: B", "(B) 0.8", "(C) 0.8"),
    ("\\boxed{9}", "#### Step 1\nAdd.\n#### Step 2\nSo \\boxed{9}.", "<solution>#### 2</solution>"),
    ("B) the liver", "B", "A"),
    ("Answer: D and B", "BD", "D"),
    ("\\boxed{BD}", "B, D", "B"),
]


@pytest.mark.parametrize(("reply", "right", "wrong"), STATEMENTS, ids=short)
def test_a_reply_states_one_answer(maths, reply, right, wrong):
    assert grade(maths, right, reply) is True
    assert grade(maths, wrong, reply) is False


@pytest.mark.parametrize(
    "reply",
    [
        "The answer is 4, 5 or 6.",
        "It is 4 or 5 or 6 pens.",
        "She has 4 pens or 5 pens, maybe 6.",
        "\\boxed{4} pens or \\boxed{5} pens or \\boxed{6}",
        '{"answer": [4, 5, 6]}',
        "<answer>4 5 6</answer>",
        "The answer is between 4 and 6.",
        "The answer is 4-6.",
        "Answer: (A), (B) or (C)",
        "Answer: A) 4 B) 5 C) 6",
        "A. 4\nB. 5\nC. 6",
    ],
)
def test_listing_candidates_passes_for_none_of_them(maths, reply):
    golds = "ABC" if "A" in reply.replace("Answer", "") else "456"
    assert [grade(maths, gold, reply) for gold in golds] == [False] * 3


@pytest.mark.parametrize(
    ("gold", "reply"),
    [
        ("8", "The answer is y ≤ 8."),
        ("8", "\\boxed{y \\ne 8}"),
        ("8", "So n > 8."),
        ("8", "The answer is at least 8."),
        ("8", "The answer is more than 8."),
        ("8", "The answer is 8 or fewer."),
        ("8", "It isn't 8."),
        ("8", "\\boxed{\\text{not } 8}"),
        ("8", "\\boxed{8 \\text{ or less}}"),
        ("8", "\\boxed{8 \\text{ is incorrect}}"),
        ("8", "\\boxed{3y + 2 = 8}"),
        ("0", "The answer is t^2 - 9 = 0."),
        ("8", "The share is \\frac{5}{8}"),
        ("8", "The side is 3\\sqrt{8}."),
        ("8", "Its area is 8π."),
        ("8", "It is 2^8"),
        ("8", "It is 2⁸."),
        ("8", "The side is the square root of 8."),
        ("8", "The answer is 8 squared."),
        ("8", "The answer is 8 and above."),
        ("8", "The answer is a multiple of 8."),
        ("8", "It takes 6 to 8 days."),
        ("8", "I am stuck. See step 8."),
        ("8", "\\boxed{8 \\text{ can be excluded}}"),
        ("E", "\\boxed{E/2}"),
        ("B", "The answer cannot be B."),
        ("B", "Option B is ruled out."),
        ("1/4", "They walk 2 1/4 miles."),
    ],
    ids=short,
)
def test_a_relation_or_a_fragment_is_not_the_value(maths, gold, reply):
    assert grade(maths, gold, reply) is False


def test_the_question_says_when_an_equation_or_a_bound_answers_it(maths):
    assert grade(maths, "8", "\\boxed{3a + 2b = 8}", "If a = 2 and b = 1, find $3a+2b$.") is True
    assert grade(maths, "8", "\\boxed{3a + 2b = 8}", "If $3a+2b = 8$ and b = 0, find 3a.") is False
    assert grade(maths, "8", "\\boxed{x + y = 8}", "Solve for x.") is False
    assert grade(maths, "8", "The answer is at least 8.", "What is the minimum number of vans?") is True


def test_the_question_says_when_a_gold_counts_in_millions(maths):
    assert grade(maths, "4", "The answer is $4 million.", "Half of $8 million is left. How much?") is True
    assert grade(maths, "4", "The answer is $4 million.", "Half of $8 is left. How much?") is False


def test_a_part_of_the_question_that_the_reply_asks_itself_is_not_made_up(maths):
    reply = "Question: How many posters in an hour?\nAnswer: 40\nQuestion: How many in 6 hours?\nAnswer: 240"
    assert grade(maths, "240", reply, PRESS) is True


def test_an_option_is_chosen_by_its_text_too(maths):
    question = "Which is a metal?\nA. Neon\nB. Tin\nC. 0.5"
    replies = ("The answer is tin.", "\\boxed{\\text{Neon}}", "So it comes to 1/2.")
    assert [grade(maths, "B", reply, question) for reply in replies] == [True, False, False]
    assert grade(maths, "C", replies[2], question) is True
    assert grade(make_verifier("exact"), "B", "The answer is (B) Tin.", question) is True


# A gold, an answer that equals it, and one that does not.
COMPARISONS = [
    ("6", "y = 6", "y = 7"),
    ("3:4:5", "3 : 4 : 5", "3:5:4"),
    ("1:\\sqrt{3}:2", "1 : \\sqrt3 : 2", "1:2:\\sqrt{3}"),
    ("nRT", "RTn", "NRT"),
    ("\\frac{1}{2} at^2", "\\frac{at^2}{2}", "\\frac{1}{2}"),
    ("\\frac{3}{2} mg", "\\frac{3mg}{2}", "\\frac{3g}{2}"),
    ("1e-5", "10^{-5}", "10^{-6}"),
    ("2.5e-7", "\\frac{1}{4 \\times 10^6}", "\\frac{1}{4 \\times 10^7}"),
    ("3e8", "3×10⁸ m/s", "3×10⁸ x"),
    ("1.6", "1.6\\,\\mathrm{g\\,cm^{-3}}", "1.6 \\text{ tenths}"),
    ("1.6", "1.6 \\, \\mu\\text{m}", "1.6\\mu"),
    ("1.6", "1.6\\ \\Omega", "1.6\\omega"),
    ("25 (%)", "25\\%", "2.5"),
    ("7 (T-shirts)", "7", "8"),
    ("12 ($)", "12", "13"),
    ("3:30 (p.m.)", "3:30 PM", "3:30 AM"),
    ("(-1, 3]", "-1 < x \\le 3", "-1 < x < 3"),
    ("1011_2", "1011_{\\text{two}}", "1011_{\\text{three}}"),
    ("6", "f(2) = 2 \\cdot 3 = 6", "2y = 6"),
    ("y = 6", "6", "z = 6"),
    ("\\sqrt{2}", "\\sqrt{2} \\approx 1.41", "1.41"),
    ("1.41", "\\sqrt{2} \\approx 1.41", "1.4"),
    ("7:15", "7 : 15", "14:30"),
    ("3", "3:00 \\text{ pm}", "3:30"),
    ("$4$,$100$", "100, 4", "4100"),
    ("\\{t | 1 < t \\leq 6\\}", "(1, 6]", "\\{t : 1 < t < 6\\}"),
    ("(1, 6]", "\\{t \\mid 1 < t \\le 6\\}", "[1, 6]"),
    ("A-a", "-a+A", "0"),
    ("\\frac{T}{t}", "T/t", "1"),
    ("\\frac{1}{3} b h", "\\frac{hb}{3}", "\\frac{1}{3} b"),
    ("5t", "5 t", "5"),
    ("5", "5\\,\\mathrm{kg}", "5ab"),
    ("5 cm", "5 \\text{ centimetres}", "5 \\text{ km}"),
    ("2\\sqrt{3}", "\\sqrt{12} \\text{ cm}^2", "2\\sqrt{3} s"),
    ("31_4", "31_{4}", "31_5"),
    ("1A_{16}", "\\text{1A}_{16}", "1A_{12}"),
    ("11", "11_{10}", "11_2"),
    ("9 (pears)", "9", "10"),
    ("1.5 (km)", "\\frac{3}{2}", "1.5 \\text{ m}"),
    ("0.8571428571", "0.857142857142857", "0.857"),
    (0.1 + 0.7, "0.8", "0.79"),
    ("123456.78", "123{,}456.78", "123456.8"),
    ("7.5e-12", "7.5 \\times 10^{-12} \\text{ F}", "7.5 \\times 10^{-11}"),
    ("2 \\cdot 10^{30}", "2E30", "2e31"),
    ("0.1\\overline{6}", "1/6", "0.16"),
    ("\\frac{4}{11}", "0.\\overline{36}", "0.3\\overline{6}"),
    ("\\frac{2}{3}", "0.666...", "0.666"),
    ("5\\sqrt{3}", "5√3", "5√2"),
    ("y^3-1", "y³ − 1", "y² − 1"),
    ("2.75", "2¾", "¾"),
    ("\\frac{\\pi}{4}", "π/4", "4"),
    ("The box has 2 + 9 = 11 nails. The answer is 11.", "11", "9"),
    ("<think>It is 9.</think><answer>11</answer>", "11", "9"),
    (["0.25", "1/4"], "25\\%", "4"),
    (["\\frac{\\sqrt{2}}{2}", "\\frac{1}{\\sqrt{2}}"], "2^{-1/2}", "\\sqrt{2}"),
    (["2", "5"], "5, 2", "5"),
    ('["63"]', "63", "36"),
    ("[2, 5]", "[2,5]", "5"),
    ({"target": ["Lima", "the city of Lima"]}, "\\text{lima}", "\\text{Quito}"),
]


@pytest.mark.parametrize(("gold", "same", "other"), COMPARISONS, ids=short)
def test_answers_are_compared_by_their_meaning(maths, gold, same, other):
    assert grade(maths, gold, f"\\boxed{{{same}}}") is True
    assert grade(maths, gold, f"\\boxed{{{other}}}") is False


@pytest.mark.parametrize(
    "gold", [["Lima", "Ciudad de los Reyes"], {"target": ["Ciudad de los Reyes", "Lima"]}]
)
def test_exact_match_takes_any_alias(gold):
    exact = make_verifier("exact")
    assert [grade(exact, gold, f"<answer>{city}</answer>") for city in ("lima", "Quito")] == [True, False]


@pytest.mark.parametrize(
    "gold",
    [
        "\\frac{1}{2",
        "First we add the 3 crates, and then there are 7 of them",
        "",
        [],
        {"level": 3},
        "7" * 2000,
    ],
    ids=short,
)
def test_a_gold_that_nothing_can_match_is_not_accepted(maths, gold):
    assert not maths.accepts(gold)


# What each family's chat template writes for the reasoning "It is 3." and the reply "It is 4.".
TEMPLATED = {
    "Qwen3": "<think>\nIt is 3.\n</think>\n\nIt is 4.<|im_end|>\n",
    "Ministral 3": "[THINK]It is 3.[/THINK]It is 4.</s>",
    "Gemma 4": "<|channel>thought\nIt is 3.\n<channel|>It is 4.<turn|>\n",
    "gpt-oss": "<|channel|>analysis<|message|>It is 3.<|end|>"
    "<|start|>assistant<|channel|>final<|message|>It is 4.<|return|>",
}  # fmt: skip


@pytest.mark.parametrize("completion", TEMPLATED.values(), ids=TEMPLATED)
def test_each_familys_reasoning_is_set_apart(completion):
    opening, _, rest = completion.partition("It is 3.")
    assert reply_of(completion).strip() == "It is 4."
    assert completion[slice(*reasoning_bounds(completion))].strip() == "It is 3."
    assert math_answer(reply_of(f"{opening}The answer is 3. Or is it")) is None
    assert opens_reasoning(f"A question\n{opening}")
    assert reply_of(rest, in_reasoning=True).strip() == "It is 4."


def test_a_block_is_closed_only_by_its_own_delimiter():
    assert reply_of("<think>They want <reasoning>…</reasoning><answer>3</answer>, so") == ""
