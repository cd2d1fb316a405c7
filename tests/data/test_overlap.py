import unicodedata

import pytest
import tiny

import offleash
from offleash.data.generated import generate_problems
from offleash.data.generators.bugs import purpose_of
from offleash.data.layouts.reader import Layout
from offleash.data.overlap import ProblemIndex, hashes_of
from offleash.data.problems import load_problems
from offleash.environments.base import Environment
from offleash.lab.worlds import WORLDS

QUESTION = "Zoé has 3 pears and buys 4. How many has she?"


def chat(system, question):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


def hashed(*rows):
    rows = [{"prompt": prompt, "answer": gold} for prompt, gold in rows]
    return hashes_of(load_problems(rows, Layout()).problems, Environment())


def same(first, second):
    forth, back = (b[0] in ProblemIndex().add(a) for a, b in ((first, second), (second, first)))
    assert forth == back
    return forth


@pytest.mark.parametrize("gold", ["7", None])
@pytest.mark.parametrize(
    "variant",
    [
        chat("You are a pirate with 1 leg.", QUESTION),
        QUESTION.upper(),
        unicodedata.normalize("NFD", QUESTION),
        QUESTION.replace("3", "\uff13"),
        f'{QUESTION} Let\'s think step by step and output the final answer after "####".',
        f"Solve the following math problem.\n\nQuestion: {QUESTION}\nAnswer in at most 50 words.",
    ],
)
def test_a_question_is_recognised_however_either_side_puts_it(variant, gold):
    assert same(hashed((QUESTION, "7")), hashed((variant, gold)))
    assert same(hashed((f"{QUESTION}\nPut your answer in \\boxed{{}}.", "7")), hashed((variant, gold)))


def test_any_instruction_is_seen_through_by_the_gold_or_by_the_other_rows():
    assert same(hashed((QUESTION, "7")), hashed((f"Sei höflich. {QUESTION} Talk like a pirate!", "7.0")))

    def file(template, gold):
        questions = [QUESTION, *(f"What is {n} + 1?" for n in range(4))]
        return hashed(*((template.format(question), gold) for question in questions))

    assert same(file("{}", None), file("{} Talk like a pirate!", None))
    assert same(file("Sei höflich. {}", "7"), file("{} Talk like a pirate!", "7"))
    assert not same(file("Summarise. {}", None), file("Translate. {}", None))
    assert not same(file("{} Take it modulo 8.", "7"), file("{} Take it modulo 9.", "7"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("What is 2 + 2?", "What is 2 * 2?"),
        ("What is 2 + 2", "What is 2 + 2 + 0"),
        ("What is 2³?", "What is 23?"),
        ("Sum 1 23", "Sum 12 3"),
        ("Add: 2, 2", "Multiply: 2, 2"),
        ("What is 2 - 2?", "What is 2 - 2? Then double it."),
        (QUESTION, f"Max has 5 figs. {QUESTION}"),
        (QUESTION, f"{QUESTION} And how many has her twin?"),
        ("Let x = y = 4. Find x.", "Let x = y = 4. Find y."),
    ],
)
def test_other_numbers_operators_and_questions_make_another_problem_even_with_one_gold(first, second):
    assert not same(hashed((first, "4")), hashed((second, "4")))


def test_a_short_question_does_not_swallow_a_longer_one():
    assert not same(hashed(("Write a poem.", None)), hashed(("Write a poem. Make it about the sea.", None)))
    assert not same(hashed(("Name a city.", "Rome")), hashed(("Name a city. It is in France.", "Paris")))


def test_a_system_message_or_letter_case_that_decides_the_gold_is_part_of_the_problem():
    first, second = hashed((chat("x is 1", "What is x?"), "1"), (chat("x is 2", "What is x?"), "2"))
    assert not same([first], [second])
    first, second = hashed(("Count the capitals in aBc", "1"), ("Count the capitals in ABc", "2"))
    assert not same([first], [second])


def test_twins_of_evaluated_problems_are_not_trained_on(options):
    options["verifier"] = "math"
    rows = [{"prompt": f"What is {n}+1?", "answer": str(n + 1)} for n in range(20)]
    twins = [row | {"prompt": chat("S", row["prompt"].upper() + " Be brief.")} for row in rows]
    planned = offleash.train("grpo", **options | {"data": rows}, eval_data=[twins[:5]], dry_run=True)
    assert list(planned.problems.values()) == [15, 5]

    changes = {"data": rows + twins, "steps": 1, "prompts_per_step": 40, "group_size": 2}
    run = offleash.train("grpo", **options | changes).run
    trained, asked = (
        {row["answer"] for row in tiny.rows(run / file)}
        for file in ("rollouts.jsonl", "evals/held-out/step-000000.jsonl")
    )
    assert asked and not trained & asked and len(trained | asked) == 20


@pytest.mark.parametrize("task", ["terminal", "bugfix", "arithmetic", "countdown", *WORLDS])
def test_no_generated_test_problem_asks_what_a_training_problem_does(task):
    def asked(split, size, seed):
        problems = generate_problems(task, split=split, size=size, seed=seed, options={}).problems
        return {purpose_of(each.columns) if task == "bugfix" else each.prompt for each in problems}

    train = asked("train", 500, 0)
    # With one seed, both splits draw from the same stream, so only the split keeps them apart.
    assert train.isdisjoint(asked("test", 64, 0)) and train.isdisjoint(asked("test", 64, 1))
