import json

import datasets
import pandas
import pytest

from offleash import OffleashError
from offleash.data.formats import tables
from offleash.data.formats.tables import read_rows, write_rows
from offleash.data.generated import generate_problems
from offleash.data.layouts.reader import Layout
from offleash.data.problems import load_problems, usable
from offleash.grading.verifiers.base import Attempt
from offleash.grading.verifiers.builtin import make_verifier

ROWS = [{"prompt": "Bond, James?", "answer": "007"}, {"prompt": "Half é", "answer": "1/2"}]
PAIRS = [(row["prompt"], row["answer"]) for row in ROWS]


def pairs(source, **layout):
    return [(problem.prompt, problem.answer) for problem in load_problems(source, Layout(**layout)).problems]


def saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'prompt,answer\n"Bond, James?",007\nHalf é,1/2\n'),
        ("a.CSV", "\ufeffQuestion;Final Answer\r\nBond, James?;007\r\n;\r\n\r\nHalf é;1/2"),
        ("a.csv", 'My problems, 2026\n\n PROMPT , Answer,\n"Bond, James?", 007,\nHalf é,1/2,\n'),
        ("a.csv", "sep=;\nproblem;gold\nBond, James?;007\nproblem;gold\nHalf é;1/2\n"),
        ("a.csv", '```csv\nprompt,answer\n"Bond, James?",007\nHalf é,1/2\n```\n'),
        ("a.tsv", "answer\tprompt\n007\tBond, James?\n1/2\tHalf é\n"),
        ("a.jsonl", "\n" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert pairs(saved(tmp_path, name, content)) == PAIRS


@pytest.mark.parametrize("suffix", tables.SUFFIXES)
def test_what_is_written_reads_back(tmp_path, suffix):
    rows = [*ROWS, {"prompt": '=SUM(A1)\n"x"\ty', "answer": r"-\pi"}, {"prompt": "'=x", "answer": "-5"}]
    write_rows(tmp_path / f"a{suffix}", rows)
    assert [row.values for row in read_rows(tmp_path / f"a{suffix}", expected=["prompt"])] == rows


def test_a_formula_stays_text_in_a_spreadsheet(tmp_path):
    write_rows(tmp_path / "a.csv", [{"a": "=1+1", "b": "@x", "c": "-5"}])
    assert (tmp_path / "a.csv").read_text().splitlines()[1] == "'=1+1,'@x,-5"


def test_rows_in_memory_and_on_the_hub(monkeypatch):
    dataset, asked = datasets.Dataset.from_list(ROWS), []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *names, split: asked.append((*names, split)) or dataset
    )
    for source in (
        ROWS,
        dataset,
        datasets.DatasetDict(train=dataset),
        dataset.to_pandas(),
        "org/set",
        "org/set:main@test[:2]",
    ):
        assert pairs(source) == PAIRS
    assert asked == [("org/set", None, "train"), ("org/set", "main", "test[:2]")]


MESSAGES = [{"role": "user", "content": "Q"}]


@pytest.mark.parametrize(
    ("row", "layout", "expected"),
    [
        ({"problem": "Q", "solution": "long", "answer": "4"}, {}, ("Q", "4")),
        ({"prompt": MESSAGES, "solution": "4"}, {}, (MESSAGES, "4")),
        ({"prompt": json.dumps(MESSAGES), "answer": 0}, {}, (MESSAGES, 0)),
        ({"prompt": MESSAGES, "reward_model": {"ground_truth": "4"}, "target": 9}, {}, (MESSAGES, "4")),
        (
            {"messages": [*MESSAGES, {"role": "assistant", "content": "A"}], "answer": "4"},
            {},
            (MESSAGES, "4"),
        ),
        ({"Body": "B.", "Question": "Q", "Answer": 4.0}, {}, ("B. Q", 4.0)),
        (
            {"a": "A", "b": "B", "c": "4"},
            {"prompt_template": r"{a} {B} \boxed{}", "answer_column": "c"},
            (r"A B \boxed{}", "4"),
        ),
        (
            {"nums": [1, 2], "target": 3},
            {"prompt_template": "{nums}?"},
            ("[1, 2]?", {"numbers": [1, 2], "target": 3}),
        ),
    ],
)
def test_layouts(row, layout, expected):
    assert pairs([row], **layout) == [expected]


@pytest.mark.parametrize("writer", ["lists", "arrays"])
def test_what_pandas_saves(tmp_path, writer):
    prompt = [{"role": "system", "content": "It's \\pi"}, {"role": "user", "content": 'Say "a" b\n'}]
    frame = pandas.DataFrame([{"prompt": prompt, "reward_model": {"ground_truth": "007"}}])
    if writer == "arrays":
        frame.to_parquet(tmp_path / "a.parquet")
        frame = pandas.read_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    assert pairs(tmp_path / "a.csv") == [(prompt, "007")]


def test_a_formulas_error_is_no_gold(tmp_path):
    errors = ["#DIV/0!", "#N/A", "#VALUE!", "#REF!", "#NAME?", "#WERT!", "Err:502"]
    content = "prompt,answer\n#REF!,1\n" + "".join(f"Q,{gold}\n" for gold in (*errors, "#FFF", "#1"))
    assert [gold for _, gold in pairs(saved(tmp_path, "a.csv", content))] == [None] * 7 + ["#FFF", "#1"]


def test_a_demonstration_is_never_an_objects_repr_or_a_users_turn():
    replies = [{"role": "assistant", "content": "A"}, MESSAGES, {"choices": []}]
    rows = [{"prompt": "Q", "response": reply} for reply in replies]
    assert [each.demonstration for each in load_problems(rows, Layout()).problems] == ["A", None, None]
    # A released run's digest was taken of these, and it must still resume.
    cells = [each.demonstration_cell for each in load_problems(rows, Layout()).problems]
    assert cells == [str(replies[0]), MESSAGES[-1]["content"], "{'choices': []}"]
    with pytest.raises(OffleashError, match=r"row 3.*an object with choices"):
        load_problems(rows, Layout(demonstration_column="response"))


def test_an_empty_reply_in_a_conversation_stays_empty():
    turns = [("user", "Go."), ("assistant", ""), ("user", "Again."), ("assistant", "Done.")]
    row = {"messages": [{"role": role, "content": content} for role, content in turns]}
    [problem] = load_problems([row], Layout(in_turns=True)).problems
    assert (problem.earlier_replies, problem.demonstration) == (("",), "Done.")


def test_repeats_are_merged_and_rows_without_a_gold_skipped_with_counts():
    rows = [
        {"prompt": "Q ", "answer": "1"},
        {"prompt": MESSAGES, "answer": "1"},
        {"prompt": "Q", "answer": "2"},
        {"prompt": "R", "answer": " "},
        {"prompt": "", "answer": "3"},
    ]
    kept = usable(load_problems(rows, Layout()), lambda problem: problem.answer is not None, "a gold", "")
    assert [problem.answer for problem in kept.problems] == ["1"]
    for note, words in zip(
        kept.notes,
        ["1 row without a prompt", "1 row without a gold", "Merged 2 rows", "1 row gave another"],
        strict=True,
    ):
        assert words in note


def test_a_puzzle_in_another_order_is_the_same_problem():
    rows = [
        {"prompt": str(numbers), "answer": {"numbers": numbers, "target": 3}} for numbers in ([1, 2], [2, 1])
    ]
    problems = load_problems(rows, Layout())
    assert len({problem.id for problem in problems.problems}) == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\nQ,1\nBond, James,007\n", "line 3 has 3 cells"),
        ("a.csv", 'prompt,answer\n"Q,1\nR,2\n', "line 2 is not valid CSV"),
        ("a.csv", "prompt;answer\nQ;1,250\n", "line 2.*decimal mark"),
        ("a.csv", "prompt,answer,answer\nQ,1,2\n", "two columns called 'answer'"),
        ("a.csv", "prompt,answer,gold\nQ,1,2\n", "both answer and gold.*--answer-column"),
        ("a.csv", "text,answer\nQ,1\n", "--prompt-column: text, answer"),
        ("a.csv", "prompt,answer\né,1".encode("utf-16"), "not UTF-8"),
        ("a.csv", "", "no rows"),
        ("a.jsonl", '{"prompt": "Q"}\n\n{"prompt": \n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"prompt": "Q"}\n5\n', "line 2 is not a JSON object"),
        ("a.jsonl", '{"prompt": [{"text": "Q"}]}\n', "line 1: a prompt is text"),
        ("a.jsonl", "[" * 5000, "nested over 200 levels"),
        ("a.jsonl", "x" * 20_000, "over 10,000 characters"),
        ("a.parquet", "not Parquet", "not a whole Parquet file"),
        ("a.xlsx", "", "Save it as"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(tables, "LONGEST_LINE", 10_000)
    with pytest.raises(OffleashError, match=message):
        pairs(saved(tmp_path, name, content))


def task(name, split="train", size=200, seed=0, **options):
    return generate_problems(name, split=split, size=size, seed=seed, options=options)


def test_arithmetic_golds_are_pythons():
    for problem in task("arithmetic", terms=4, operators="+-*").problems:
        assert int(problem.answer) == eval(problem.prompt.removeprefix("What is ").removesuffix("?"))


@pytest.mark.parametrize("name", ["arithmetic", "countdown", "gym:leg_counting"])
def test_tasks_are_seeded_solvable_and_keep_their_splits_apart(name):
    train, test = task(name), task(name, "test", size=50)
    assert train == task(name) != task(name, seed=1)
    assert len({problem.id for problem in (*train.problems, *test.problems)}) == 250
    verdicts = make_verifier(train.verifier).verify(
        [Attempt(problem, problem.demonstration) for problem in train.problems]
    )
    assert all(verdict.correct for verdict in verdicts)


def test_a_small_task_says_that_it_ran_out():
    train, test = (task("arithmetic", split, digits=1, operators="+") for split in ("train", "test"))
    assert len(train.problems) + len(test.problems) == 81
    assert "has only" in train.notes[0]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("riddles", {}, "no task 'riddles'"),
        ("arithmetic", {"digit": 1}, "digits, terms"),
        ("gym:leg_count", {}, "leg_counting"),
        ("gym:leg_counting", {"x": 1}, "--task-option"),
    ],
)
def test_a_bad_task_is_named(name, options, message):
    with pytest.raises(OffleashError, match=message):
        task(name, **options)


@pytest.mark.parametrize(("levels", "fits"), [(199, True), (200, False), (100_000, False)])
def test_the_limit_on_nesting(tmp_path, levels, fits):
    (path := tmp_path / "deep.jsonl").write_text(f'{{"prompt": "Q", "meta": {"[" * levels}{"]" * levels}}}\n')
    if fits:
        assert len(load_problems(path, Layout()).problems) == 1
    else:
        with pytest.raises(OffleashError, match="line 1 is nested over 200 levels"):
            load_problems(path, Layout())
