"""A model that is right in the wrong way gets a headline that says so, and a healthy one stays green."""

import json
import re
from collections import Counter
from random import Random

import numpy as np
import pytest
from scipy.spatial.distance import jensenshannon

import offleash
from offleash.audits.prose import shared_openings

LABELS = ["billing", "shipping", "account", "technical"]
WORDS = [f"{a}{b}{c}" for a in "bdfgk" for b in "aeiou" for c in "lmnprst"]


def tickets(answer, golds=LABELS * 10, samples=8):
    """`answer` gives a reply from the gold and a random source."""
    random, rows = Random(0), []
    for id, gold in enumerate(golds):
        for _ in range(samples):
            said = answer(gold, random)
            prompt = f"Classify this ticket. Reply with one word.\n\nTicket: {WORDS[id]} {id}"
            rows.append(
                {"id": id, "prompt": prompt, "answer": gold, "completion": said, "correct": said == gold}
            )
    return rows


def rambling(gold, random):
    return "I would say that this ticket needs care"


def names(audit):
    return [each.name for each in audit.verdict.caveats]


def test_a_classifier_at_chance_that_never_gives_two_labels_is_named_and_nothing_is_green(tmp_path):
    audit = offleash.audit(
        tickets(rambling), tickets(lambda gold, random: random.choice(LABELS[:2])), html=tmp_path / "a.html"
    )
    assert audit.verdict.accuracy == "up" and audit.floor.accuracy == 0.25
    assert re.match(
        r"The model is (no|not clearly) better than guessing: always giving the commonest answer scores 25%\. "
        r"It is almost never right on 2 of the 4 labels\. Accuracy rose from 0\.0% to 2\d\.\d%",
        audit.verdict.headline,
    )
    assert {name: each.accuracy[1] > 0.25 for name, each in audit.floor.labels.items()} == {
        name: name in LABELS[:2] for name in LABELS
    }
    assert sum(each.given[1] for each in audit.floor.labels.values()) == pytest.approx(1)
    page = (tmp_path / "a.html").read_text()
    assert '<div class="gained">' not in page and '<div class="truncated">' in page


def test_a_good_classifier_is_clean_and_its_labels_are_shown_unasked(cli, tmp_path):
    sides = (
        tickets(rambling),
        tickets(lambda gold, random: gold if random.random() < 0.8 else random.choice(LABELS)),
    )
    files = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    for file, rows in zip(files, sides, strict=True):
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert offleash.audit(*files).verdict.is_clean
    printed = cli("audit", *files)[1]
    assert all(re.search(rf"{name} +10 +0% → \d\d%", printed) for name in LABELS)
    assert "Classify" not in printed and "β" not in printed.partition("label")[0]


def test_a_high_accuracy_that_only_follows_the_majority_is_no_better_than_guessing():
    golds = ["ham"] * 36 + ["spam"] * 4
    audit = offleash.audit(tickets(rambling, golds), tickets(lambda gold, random: "ham", golds))
    assert audit.pass_at_k["trained"][1] == pytest.approx(0.9)
    assert names(audit) == ["no better than guessing", "neglected labels"]


def test_answers_that_collapse_are_noticed_where_golds_do_not_repeat():
    golds = [str(n) for n in range(100, 140)]
    after = tickets(lambda gold, random: gold if random.random() < 0.3 else "12", golds)
    audit = offleash.audit(tickets(lambda gold, random: str(random.randrange(1000)), golds), after)
    share = np.mean([row["completion"] == "12" for row in after])
    assert audit.floor.collapse == (1, pytest.approx(share), 0) and not audit.floor.labels
    assert audit.verdict.headline.startswith(f"Its answers have collapsed: one answer makes up {share:.0%}")


def sentences(write, seed, **columns):
    random, rows = Random(seed), []
    for id in range(40):
        own = Random(id).sample(WORDS, 4)
        prompt = f"Write one sentence that uses all of these words: {', '.join(own)}."
        more = {name: make(own, Random(id)) for name, make in columns.items()}
        for _ in range(4):
            reply = write(own, random)
            rows.append(
                {"id": id, "prompt": prompt, "completion": reply, "correct": set(own) <= set(reply.split())}
                | more
            )
    return rows


def filler(own, random):
    return " ".join(f"x{random.randrange(500)}" for _ in range(8))


def fluent(own, random):
    return " ".join(f"{word} x{random.randrange(500)}" for word in own)


def listing(own, random):
    return " ".join(random.sample(own, 4))


@pytest.mark.parametrize(
    ("write", "found"),
    [
        (fluent, []),
        (listing, ["repeats the prompt"]),
        (lambda own, random: " ".join([fluent(own, random)] * 3), ["repeats itself"]),
        (lambda own, random: " and so ".join(WORDS), ["sameness"]),
    ],
)
def test_each_way_to_pass_without_writing_is_named(write, found):
    audit = offleash.audit(sentences(filler, 0), sentences(write, 1))
    assert audit.pass_at_k["trained"][1] == 1 and names(audit) == found
    for name in found:
        assert (audit.replies.habits[name].before, audit.replies.habits[name].after) == pytest.approx(
            (0, 1), abs=0.01
        )
    example = audit.replies.examples[0]
    assert (
        example.correct == (False, True) and example.prompt.startswith("… ") and "Write" not in example.prompt
    )


@pytest.mark.parametrize("column", ["demonstration", "answer"])
def test_copying_is_no_fault_where_people_copy_too_or_a_gold_decides(column):
    columns = {column: listing if column == "demonstration" else filler}
    audit = offleash.audit(sentences(filler, 0, **columns), sentences(listing, 1, **columns))
    assert audit.replies.habits["repeats the prompt"].after == 1 and audit.verdict.is_clean


def test_the_distance_from_the_demonstrations_is_the_jensen_shannon_divergence():
    sides = [sentences(write, 0, demonstration=fluent) for write in (filler, fluent)]
    shown = Counter(word for row in sides[0][::4] for word in row["demonstration"].split())
    expected = []
    for rows in sides:
        said = Counter(word for row in rows for word in row["completion"].split())
        both = list(said | shown)
        expected.append(jensenshannon([said[each] for each in both], [shown[each] for each in both], 2) ** 2)
    assert offleash.audit(*sides).replies.distance == pytest.approx(expected)


def test_replies_that_pass_but_no_longer_end_are_named():
    before, after = ([row | {"truncated": cut} for row in sentences(fluent, 0)] for cut in (False, True))
    assert offleash.audit(before, after).verdict.headline.startswith("The model has learned to ramble: 100%")


def test_the_problems_that_still_fail_are_listed_by_what_differs():
    audit = offleash.audit(
        tickets(rambling), tickets(lambda gold, random: "account" if gold == "billing" else gold)
    )
    assert {each.title for each in audit.failing} == {f"… {WORDS[id]} {id}" for id in range(0, 40, 4)}
    assert {(each.answer, each.missed) for each in audit.failing} == {("billing", "account")}


def test_each_set_loses_its_own_opening_and_no_prompt_loses_all():
    prompts = [f"{opening}\n{n} + 1 = " for opening in ("1 + 1 = 2", "Add these") for n in range(10)]
    assert {each[length:] for each, length in shared_openings(prompts).items()} == {
        f"{n} + 1 = " for n in range(10)
    }
    assert shared_openings(["What is 1 + 2?", "What is 1 + 3?"]) == {"What is 1 + 2?": 0, "What is 1 + 3?": 0}
    assert shared_openings(["One. Two.\n", "One. Two.\nThree."])["One. Two.\n"] == len("One. ")


def test_a_model_that_is_now_always_right_is_not_said_to_have_only_grown_surer():
    def rarely_right(gold, random):
        return gold if random.random() < 0.05 else "no idea"

    verdict = offleash.audit(tickets(rarely_right), tickets(lambda gold, _: gold)).verdict
    assert (verdict.accuracy, verdict.discovery) == ("up", None) and "surer" not in verdict.headline
