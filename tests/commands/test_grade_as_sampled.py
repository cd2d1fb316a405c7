"""`grade` and `audit` give a verifier what `eval` gave it, from the samples alone."""

import pytest
import tiny
from chat_server import adding, chat_server, completion, total

import offleash
from offleash import OffleashError
from offleash.data.formats.tables import read_rows

ROWS = [
    {
        "question": f"{n}+1",
        "system": "Add.",
        "ground_truth": [f"{n + 1}"],
        "id": n,
        "source_id": "theirs",
        "verifier": "exact",
        "finish_reason": "length",
        "reward": "high",
        "level": n / 2,
        "hard": None,
        "extra_info": {"note": "x" * 3000},
        "tests": [str(n)] * 10_000,
        "solution": f"It is {n + 1}.",
    }
    for n in range(3)
]


@pytest.fixture
def evaluate(tmp_path):
    answers = []

    def run(answer=adding, **options):
        answers.append(answer)
        return offleash.evaluate(model="adder", server=url, out=tmp_path / "samples.jsonl", **options).out

    with chat_server(lambda body: answers[-1](body)) as (url, _):
        yield run


def watching(form):
    """Return a verifier, and what it is given for each problem."""
    seen = {}

    def trl(prompts, completions, completion_ids, **columns):
        for index, prompt in enumerate(prompts):
            given = {name: columns.get(name, prompts)[index] for name in ROWS[0]}
            seen.setdefault(str(prompt), []).append((completions[index], completion_ids[index], given))
        return [1.0] * len(prompts)

    def verl(data_source, solution_str, ground_truth, extra_info):
        seen.setdefault(solution_str, []).append((data_source, ground_truth, extra_info))
        return 1.0

    return {"trl": trl, "verl": verl}[form], seen


@pytest.mark.parametrize("form", ["trl", "verl"])
@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_function_is_given_the_same_problem_from_any_format(evaluate, tmp_path, form, suffix):
    verifier, seen = watching(form)
    out = evaluate(data=ROWS, verifier=verifier, samples=2)
    # The first calls were on made-up replies.
    in_eval = {
        key: calls[-2:] for key, calls in seen.items() if "+" in key or key.startswith("The answer is ")
    }
    assert (
        len(in_eval) == 3
        and [len(row.get("source_row", "")) > 20_000 for row in tiny.rows(out)] == [True, False] * 3
    )
    saved = offleash.grade(tiny.rows(out)[::-1], out=tmp_path / f"saved{suffix}").out
    seen.clear()
    assert offleash.grade(saved, verifier=verifier).correct == 6
    assert seen == in_eval
    seen.clear()
    offleash.audit(saved, out, verifier=verifier)
    assert seen == {key: calls * 2 for key, calls in in_eval.items()}


def test_a_mixture_keeps_each_problems_own_data_source(evaluate, tmp_path):
    files = [
        tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "1+1", "answer": "2", "data_source": "sums"}]),
        tiny.write_rows(
            tmp_path / "b.jsonl", [{"prompt": [{"role": "user", "content": "1+2"}], "answer": 3}]
        ),
    ]

    def compute_score(data_source, solution_str, ground_truth):
        return data_source == {"2": "sums", 3: None}[ground_truth]

    out = evaluate(data=files, verifier=compute_score)
    rows = tiny.rows(out)
    assert [(row["data_source"], row["correct"]) for row in rows] == [("a", True), ("b", True)]
    assert offleash.grade(out, verifier=compute_score).rows == rows
    saved = offleash.grade(out, out=tmp_path / "saved.parquet", verifier=compute_score).out
    assert offleash.audit(saved, out, verifier=compute_score).pass_at_k["base"][1] == 1
    released = {name: value for name, value in rows[0].items() if name != "source_row"}
    assert offleash.grade([released], verifier=compute_score).correct == 1
    assert "compute_score had graded" in offleash.grade(out).warnings[0]


def test_what_a_user_edits_in_the_samples_stands(evaluate):
    rows = tiny.rows(evaluate(data=ROWS))
    verifier, seen = watching("verl")
    offleash.grade([rows[0] | {"answer": "9", "data_source": "added"}], verifier=verifier)
    assert seen == {"The answer is 1.": [("added", "9", ROWS[0]["extra_info"])]}
    with pytest.raises(OffleashError, match="row 1: `source_row` is damaged"):
        offleash.grade([rows[0] | {"source_row": rows[0]["source_row"][:100]}])


def test_samples_that_have_lost_their_longest_columns_are_counted(evaluate):
    rows = tiny.rows(evaluate(data=ROWS, samples=2))[1:]
    assert not offleash.grade(rows).warnings
    [warning] = offleash.grade(rows, verifier=watching("verl")[0]).warnings
    assert "columns: 1 (first: the given rows, row 1, without tests)" in warning


def test_samples_that_eval_grades_again_carry_the_columns_that_it_then_read(evaluate):
    def is_hard(completions, level, **columns):
        return level

    for level in (0, 1):
        out = evaluate(data=[{"prompt": "1+1", "answer": "2", "level": level}], verifier=is_hard)
        assert offleash.grade(out, verifier=is_hard).correct == tiny.rows(out)[0]["correct"] == level


def test_an_episode_keeps_its_history_and_a_function_its_ids(model_folder, tmp_path):
    (tmp_path / "game.py").write_text("class Game:\n def step(self, reply): return 'Again.'")
    seen = []

    def verifier(completions, completion_ids, **columns):
        seen.extend(zip(completions, completion_ids, strict=True))
        return [1.0] * len(completions)

    out = offleash.evaluate(
        model=model_folder,
        data=[{"prompt": [{"role": "user", "content": "1+1"}], "answer": "2"}],
        env=f"{tmp_path}/game.py:Game",
        verifier=verifier,
        samples=8,
        max_new_tokens=80,
        device="cpu",
        out=tmp_path / "samples.jsonl",
    ).out
    in_eval, seen[:] = seen[-8:], []
    assert any(len(messages) > 1 for messages, _ in in_eval)
    offleash.grade(out, verifier=verifier)
    assert seen == in_eval


def test_a_prompt_that_ends_in_think_opens_nothing_at_an_endpoint(evaluate):
    out = evaluate(data=[{"prompt": "1+1 <think>", "answer": "2"}])
    assert offleash.grade(out).rows == tiny.rows(out) and tiny.rows(out)[0]["correct"]
    assert offleash.audit(out, out, verifier="math").pass_at_k["base"][1] == 1


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
def test_a_completion_is_text_whatever_it_looks_like(evaluate, tmp_path, suffix):
    texts = [" =1+1", " 4", "#N/A", '["a", "b"]', '{"role": "assistant", "content": "4"}', "\n@x", "' -y"]
    data = [{"prompt": str(n)} for n in range(len(texts))]
    out = evaluate(lambda body: completion(texts[total(body)]), data=data)
    seen = []

    def verifier(solution_str):
        seen.append(solution_str)

    saved = offleash.grade(out, out=tmp_path / f"saved{suffix}", verifier=verifier).out
    offleash.grade(saved, verifier=verifier)
    assert seen == texts * 2 and [row.values["completion"] for row in read_rows(saved)] == texts
