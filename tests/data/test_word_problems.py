import re

import pytest

from offleash import OffleashError
from offleash.data.generated import generate_problems
from offleash.data.generators.word_problems import KINDS
from offleash.grading.verifiers.base import Attempt
from offleash.grading.verifiers.maths import MathVerifier


def problems(split, size=600, **options):
    return generate_problems("word-problems", split=split, size=size, options=options).problems


def read(story):
    """The count at the end of a story, from its words alone."""
    story = re.sub(r"(\d+) boxes with (\d+)", lambda found: str(int(found[1]) * int(found[2])), story)
    return sum(-int(number) if away else int(number) for away, number in re.findall(r"(away )?(\d+)", story))


def test_the_gold_is_what_the_story_says_and_the_demonstration_reaches_it():
    made = problems("train")
    assert {problem.columns["kind"] for problem in made} == KINDS.keys()
    for problem in made:
        assert int(problem.answer) == read(problem.prompt) > 0
        assert problem.answer not in re.findall(r"\d+", problem.prompt)
    verdicts = MathVerifier().verify([Attempt(problem, problem.demonstration) for problem in made[:60]])
    assert all(verdict.correct for verdict in verdicts)


def test_no_calculation_is_in_two_splits_under_other_names():
    train, test, dev = (
        {(each.columns["kind"], *sorted(re.findall(r"\d+", each.prompt))) for each in made}
        for made in (problems("train", 3000), problems("test"), problems("test", held_out="dev"))
    )
    assert not (train & test or train & dev or test & dev)


def test_an_unknown_kind_is_refused():
    with pytest.raises(OffleashError, match="kind is one of gain"):
        problems("train", kind="ratio")
