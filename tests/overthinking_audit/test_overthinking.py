"""The detectors, on traces whose spans are known because they were written in."""

import math
import random
import re

import pytest

from offleash import OffleashError
from offleash.overthinking_audit.arrival import Answer
from offleash.overthinking_audit.markers import PUBLISHED, Markers, read_markers
from offleash.overthinking_audit.mining import MarkerMiner, marker_file, markers_among
from offleash.overthinking_audit.patterns import BUILT_IN, flagged
from offleash.overthinking_audit.penalty import penalty
from offleash.overthinking_audit.spans import amount, words_of
from offleash.overthinking_audit.trace import ReasoningTrace
from offleash.overthinking_audit.user_patterns import with_patterns

QUESTION = "Tom has 12 bags of 7 apples. How many apples?"
WORK = "Each bag has 7. So 12 * 7 = 84. "
CHECK = "Wait, let me check: 7 * 12 = 84. "


def trace(reasoning, answer=84, question=QUESTION, **fields):
    return ReasoningTrace(f"<think>{reasoning}</think>The answer is {answer}.", question=question, **fields)


def found(name, of):
    return [of.reasoning[start:end] for start, end in BUILT_IN[name](of)]


def test_plain_work_shows_nothing():
    plain = trace("He has bags, but each holds 7 or so. So 12 * 7 = 84. That is all.")
    assert not any(detect(plain) for detect in BUILT_IN.values())


def test_a_check_after_the_answer_is_flagged_up_to_the_closing_sentence():
    checked = trace(f"{WORK}{CHECK}Hmm, or is it? So it is 84.")
    assert found("re-verifying", checked) == [f"{CHECK}Hmm, or is it? "]
    assert found("hedging", checked) == ["Wait", "Hmm", "or"]
    assert found("re-verifying", trace(f"{WORK}Let me verify: 84 / 7 = 12.")) == [
        "Let me verify: 84 / 7 = 12."
    ]


@pytest.mark.parametrize(
    "mended",
    [
        "So the answer is 74. Wait, let me check. Hmm, 12 * 7 = 84.",
        "12 * 7 = 74. Wait, maybe not: 12*7 = 84.",
        "That gives 74 apples. Wait, that's wrong. Hmm. It is 84.",
    ],
)
def test_a_check_that_corrects_a_mistake_is_not_flagged_and_a_later_one_is(mended):
    assert not flagged(trace(mended), BUILT_IN)
    later = trace(f"{mended} {CHECK}")
    assert {start for start, _ in flagged(later, BUILT_IN)} == {len(mended) + 1}


def test_the_marker_that_mends_a_needless_checks_own_slip_is_not_hedging():
    assert found("hedging", trace("answer: 84 . wait answer: 85 . hmm answer: 84 .")) == ["wait"]


def test_a_number_that_the_question_holds_is_not_yet_an_answer():
    question = "Ann has 12 eggs, buys twice 5 and drops 10. How many are left?"
    early = "At first there are 12. Wait, let me check the text. It is 12. "
    assert not found("re-verifying", trace(f"{early}So 22 - 10 = 12.", 12, question))
    assert found("re-verifying", trace(f"{early}So 22 - 10 = 12. Hmm, yes.", 12, question)) == ["Hmm, yes."]
    assert trace("The factor is 2. Wait. So 10 / 5 = 2.", 2, question).arrival == 36


@pytest.mark.parametrize(
    ("answer", "text", "mentions"),
    [
        ("1250", "1,250 and 1250.00 but 11250, 1250.5, 0.1250, 3/1250", ["1,250", "1250.00"]),
        (r"\$200", "$200. 1,200 2000", ["200"]),
        (r"\frac{3}{4}", r"3/4, 0.75 and \dfrac{3}{4} but 13/4", ["3/4", "0.75", r"\dfrac{3}{4}"]),
        ("-5", "5, then -5", ["-5"]),
        ("-0.5", "0.5, then -0.5 or -1/2", ["-0.5", "-1/2"]),
        (r"-\frac{3}{4}", r"\frac{3}{4}, then -\frac{3}{4}", [r"-\frac{3}{4}"]),
        (r"\frac{-3}{4}", r"3/4, then \frac{-3}{4} or -3/4", [r"\frac{-3}{4}", "-3/4"]),
        ("5", "5 but -5, 5x, 7-5", ["5", "5"]),
        (r"2\sqrt{3}", r"is 2 \sqrt{3}.", [r"2 \sqrt{3}"]),
        ("Yes", "eyes yes yesterday", ["yes"]),
        ("1e999", "1e999 7", []),
    ],
)
def test_an_answer_is_found_however_it_is_spelled(answer, text, mentions):
    assert [text[start:end] for start, end in Answer(answer).mentions(text)] == mentions


def test_an_approach_left_without_a_result_is_switching_and_a_finished_one_is_not():
    left = "Alternatively, use a table of bags. Alternatively, count in sevens. "
    assert found("switching", trace(f"Let us draw them. {left}{WORK}")) == [left]
    assert amount(words_of(left), flagged(trace(left + WORK), BUILT_IN)) == 2  # Its two markers alone.
    assert not found("switching", trace(f"{WORK}Alternatively, 7 * 12 = 84. Alternatively, 70 + 14 = 84."))


@pytest.mark.parametrize(
    "cases",
    [
        "With k = 3 the area is 18. Let me check k = 2: it is 16. If k = 5 it is 10. ",
        "The pair 3 and 6 gives 18. Let me check the other pairs. The pair 2 and 7 gives 14. ",
        "The red plot is 3 * 6 = 18. Let me check the blue: 2 * 7 = 14. The green has 15. ",
        "Case 1 gives 18. Now we check case 2, which gives 12. Case 3 gives 9. ",
    ],
)
def test_trying_the_remaining_cases_is_not_reverifying_and_going_over_them_again_is(cases):
    question = "What is the largest area?"
    assert not found("re-verifying", trace(f"{cases}So it is 18.", 18, question))
    again = "Let me double-check the first. "
    assert found("re-verifying", trace(f"{cases}{again}So it is 18.", 18, question)) == [again]


ROOTS = "What is the sum of the roots of (2x-14)(x^2-4)?"
PENS = "Ann buys 3 packs of 4 pens, is given 9 and loses 9. How many has she?"


@pytest.mark.parametrize(
    ("question", "answer", "work"),
    [
        (ROOTS, 7, "So x = 7. But wait, there are two more factors. They give 2 and -2. The sum is 7"),
        (ROOTS, 7, "So x = 7. Let me check the other factor. It gives 2 and -2. The sum is 7"),
        (ROOTS, 7, "So x = 7. Wait, I still need the quadratic. Hmm, its roots cancel. The sum is 7"),
        (ROOTS, 7, "So x = 7. Wait, the quadratic gives x = 2 or x = -2. The sum is 7"),
        (ROOTS, 7, "So x = 7. Wait, is that all? No, 2 and -2. So 7 + 2 + (-2) = 7"),
        (ROOTS, 7, "One root is 7. Let me verify: it fits. Hmm, then 2 and -2. The sum is 7"),
        (
            "How many roots has (x-3)(x-5)(x+8)?",
            3,
            "Now x - 3 = 0 gives x = 3. Wait, I forgot 5 and -8. Hmm, all differ. So there are 3",
        ),
        (PENS, 12, "She buys 3 * 4 = 12. With the gift she has 21. Hmm, then 21 - 9 = 12"),
        (PENS, 12, "She buys 3 * 4 = 12. Wait, the gift of 9 makes 21. The loss leaves 12"),
    ],
)
def test_a_step_that_happens_to_equal_the_answer_is_not_the_arrival_at_it(question, answer, work):
    again = "Let me double-check that. "
    checked = trace(f"{work}. {again}Done.", answer, question)
    assert checked.arrival == len(work) and found("re-verifying", checked) == [again]


@pytest.mark.parametrize(
    "again",
    [
        "Wait, 12 * 5 = 60 and 12 * 2 = 24, so 60 + 24 = 84. ",
        "Wait, maybe there are more bags. With 13 it is 91. No, it is 84. ",
        "Wait, there are no other factors. So it is 84. ",
        "But wait, there is another way. 6 * 14 = 84. ",
        "Wait, I haven't checked it yet. 84 / 2 = 42. ",
    ],
)
def test_new_numbers_in_a_check_are_no_remaining_work(again):
    assert found("re-verifying", trace(f"{WORK}{again}Done.")) == [again]


@pytest.mark.parametrize(
    "words",
    [
        "They can be packed in 84 different ways.",
        "The clerk has to verify each of them, while they wait.",
        "There is no other way to fill them.",
        "Tom needs them all to make sure that each guest has one.",
        "He pays from his checking account, and counts them once more.",
    ],
)
def test_an_ordinary_phrase_is_no_check(words):
    assert not flagged(trace(WORK + words), BUILT_IN)


def test_looping_starts_at_the_third_time_and_spares_quotations():
    sentence = "I add the bags up one by one until no more bags remain here. "
    assert not found("looping", trace(sentence * 2 + WORK))
    assert found("looping", trace(sentence * 4 + WORK)) == [(sentence * 2).strip()]
    assert not found("looping", trace(sentence * 4 + WORK, question=sentence * 2))
    assert found("looping", trace("0" * 2000))


def test_abandoning_needs_the_gold_and_a_wrong_end_and_is_never_trained_on():
    lost = trace(f"{WORK}Hmm, maybe it is a sum: 12 + 7 = 19.", 19, gold="84", correct=False)
    assert found("abandoning", lost) == ["Hmm, maybe it is a sum: 12 + 7 = 19."]
    assert amount(lost.words, flagged(lost, BUILT_IN)) == 2
    assert not found("abandoning", trace("Hmm, 12 + 7 = 19.", 19, gold="84", correct=False))
    assert not found("abandoning", trace(WORK + CHECK, gold="84", correct=True))


@pytest.mark.parametrize(
    ("completion", "in_reasoning", "markers"),
    [
        ("Hmm. <think>Wait.</think> Maybe 3.", False, ["wait"]),
        ("Wait.</think> Maybe 3.", False, ["wait"]),
        ("Wait.</think> Maybe 3.", True, ["wait"]),
        ("Hmm. <think>Wait, and on and", False, ["wait"]),
        ("Wait, and on and", True, ["wait"]),
        ("<think></think>Maybe 3.", False, []),
        ("Wait. Maybe 3.", False, ["wait", "maybe"]),
    ],
)
def test_only_the_reasoning_is_searched(completion, in_reasoning, markers):
    assert [marker for marker, _ in ReasoningTrace(completion, in_reasoning).marked] == markers


def test_markers_are_whole_words_in_any_case_and_spacing():
    text = "İ HOLD\n on, await waiter (Wait) c++ 等等 let’s see"
    markers = Markers(["wait", "Hold  on", "hold", "c++", "等等", "let's see"])
    assert [text[slice(*span)] for _, span in markers.find(text)] == [
        "HOLD\n on",
        "Wait",
        "c++",
        "等等",
        "let’s see",
    ]
    assert len(PUBLISHED.words) == 43  # The published 50, less those that differ only in case.


@pytest.mark.parametrize(
    "content",
    [
        "wait\nhold on\n",
        "\ufeff# Mine\r\n\r\n WAIT  # 3.2\r\n# but\r\nHold   on",
        "wait, hold on",
        '"wait";3,2\n"hold on";1\n',
        '["wait", "hold on"]',
        "- wait\n- hold on\n",
        '1. wait\n2) "hold on"\n',
        "* **wait**\n• hold on\n",
    ],
)
def test_a_marker_file_is_read_as_people_type_it(tmp_path, content):
    (tmp_path / "markers.txt").write_text(content, newline="")
    assert read_markers(tmp_path / "markers.txt").words == ("wait", "hold on")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# none\n", "There are 0 markers"),
        (b"\xff\xfew\x00", "not UTF-8"),
        (b"word " * 20, "too long"),
        (None, "Cannot read"),
    ],
)
def test_a_bad_marker_file_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "markers.txt").write_bytes(content)
    with pytest.raises(OffleashError, match=message):
        read_markers(tmp_path / "markers.txt")


def test_overlapping_spans_count_each_word_once():
    generator = random.Random(0)
    text = "".join(generator.choices("ab \n", k=300))
    words = words_of(text)
    for _ in range(200):
        spans = [tuple(sorted(generator.sample(range(301), 2))) for _ in range(generator.randrange(5))]
        assert amount(words, spans) == sum(
            any(a < end and start < b for a, b in spans) for start, end in words
        )


def test_the_penalty_grows_with_the_flagged_amount_and_padding_does_not_lower_it():
    once, often, padded = (
        penalty([trace(text)], BUILT_IN, half=9)
        for text in (
            WORK + CHECK,
            WORK + CHECK * 500,
            " ".join(f"w{n}" for n in range(500)) + f". {WORK}{CHECK}",
        )
    )
    assert penalty([trace(WORK)], BUILT_IN, half=9) == 0 and once == padded == 0.5 < often < 1


def test_a_users_pattern_is_a_regular_expression_or_a_function():
    def after_arrival(reasoning, arrival):
        return [(arrival, len(reasoning))]

    patterns, of = with_patterns(["bags=EACH \\w+|x*", after_arrival]), trace(WORK)
    assert patterns["bags"](of) == [(0, 8)] and patterns["after_arrival"](of) == [(len(WORK) - 2, len(WORK))]
    with pytest.raises(OffleashError, match=r"\(0, 999\) does not lie"):
        with_patterns(lambda reasoning: [(0, 999)])["<lambda>"](of)
    for choice, message in (("a=(", "not a regular"), ("Hedging=x", "already"), ("sorry", "NAME=REGEX")):
        with pytest.raises(OffleashError, match=message):
            with_patterns(choice)


def mined(problems=40):
    """Every check says "zounds". It also says "carry", as the needed work of every trace does."""
    mine = MarkerMiner(BUILT_IN)
    for problem in range(problems):
        needed = f"Carry on. {'Pears ' * problem}{WORK}"
        for text in (needed, needed + "Let me verify. Zounds, it is so. Carry on. Carry on, to be sure."):
            mine.add(trace(text), problem)
    return mine.words()


def test_mining_finds_a_planted_marker_and_protects_a_needed_word(tmp_path):
    words = {each.word: each for each in mined()}
    assert "zounds" in markers_among(words.values()) and words["carry"].protected
    assert "pears" not in words  # Long problems have more of it, and their two traces as much.
    (tmp_path / "markers.txt").write_text(marker_file(list(words.values())))
    assert list(read_markers(tmp_path / "markers.txt").words) == markers_among(words.values())


def test_minings_score_is_the_log_odds_with_a_prior():
    efficient = sum(len(f"Carry on. {'Pears ' * n}{WORK}".split()) for n in range(40))
    overthinking = efficient + 40 * 14
    prior = 500 * 40 / (efficient + overthinking)
    odds = math.log((40 + prior) / (overthinking + 500 - 40 - prior)) - math.log(
        prior / (efficient + 500 - prior)
    )
    [zounds] = (each for each in mined() if each.word == "zounds")
    assert zounds.z == pytest.approx(odds / math.sqrt(1 / (40 + prior) + 1 / prior))


def test_mining_takes_a_loop_without_spaces():
    mine = MarkerMiner(BUILT_IN)
    for text in (WORK + " ".join(map(str, range(100, 2100))), WORK + "Hmm,wait," * 1000):
        mine.add(trace(text), 0)
    assert {"hmm", "wait"} <= set(markers_among(mine.words()))


def test_any_text_gives_spans_within_the_reasoning():
    generator = random.Random(0)
    pieces = [
        *re.split(r"(?<= )", WORK + CHECK),
        "answer: ",
        "\\boxed{",
        "}",
        "<think>",
        "</think>",
        "\n",
        "İ",
        "\ud800",
    ]
    pieces += ["Alternatively ", "oops ", "-", "0/0", "1e9", "$", " ", ".", "So 84. ", "again " * 15]
    with_spans = set()
    for _ in range(3000):
        text = "".join(generator.choices(pieces, k=generator.randrange(40)))
        of = ReasoningTrace(text, generator.random() < 0.3, QUESTION, "84", False, generator.random() < 0.3)
        for name, detect in BUILT_IN.items():
            for start, end in detect(of):
                assert 0 <= start < end <= len(of.reasoning), text
                with_spans.add(name)
    assert with_spans == set(BUILT_IN)
