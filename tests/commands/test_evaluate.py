import itertools
import os
import statistics

import pytest
import tiny

import offleash
from offleash import OffleashError
from offleash.records.tally import pass_at_k


@pytest.fixture
def options(model_folder, problems_file, tmp_path):
    usual = {"verifier": tiny.has_digit, "samples": 4, "limit": 5, "max_new_tokens": 6, "device": "cpu"}
    return {"model": model_folder, "data": problems_file, "out": tmp_path / "samples.jsonl", **usual}


def completions(path):
    return sorted((row["id"], row["sample"], row["completion"]) for row in tiny.rows(path))


def test_pass_at_k_is_the_mean_over_every_subset(options):
    result = offleash.evaluate(**options)
    rows = tiny.rows(result.out)
    assert {"id", "prompt", "completion", "answer", "correct"} <= rows[0].keys()
    grades = [
        [row["correct"] for row in of_problem]
        for _, of_problem in itertools.groupby(rows, lambda row: row["id"])
    ]
    expected = {
        k: statistics.mean(any(subset) for each in grades for subset in itertools.combinations(each, k))
        for k in (1, 2, 4)
    }
    assert result.pass_at_k == pytest.approx(expected)
    assert result.outcomes["truncated"] == statistics.mean(
        row["truncated"] and not row["correct"] for row in rows
    )


def test_one_success_in_four_is_best_of_four_and_more_than_four_is_refused():
    assert pass_at_k(4, 1, 4) == 1
    with pytest.raises(OffleashError, match="pass@5"):
        pass_at_k(4, 1, 5)


@pytest.mark.parametrize("kept_bytes", [0, 30, 3000])
def test_a_file_that_was_cut_short_is_completed(options, kept_bytes):
    whole = completions(offleash.evaluate(**options).out)
    os.truncate(options["out"], kept_bytes)
    assert completions(offleash.evaluate(**options).out) == whole


def test_more_samples_and_problems_extend_a_file(options, tmp_path):
    offleash.evaluate(**options | {"samples": 2, "limit": 3})
    assert completions(offleash.evaluate(**options).out) == completions(
        offleash.evaluate(**options | {"out": tmp_path / "b.jsonl"}).out
    )


def test_a_file_is_never_mixed_or_overwritten(options, tmp_path):
    before = offleash.evaluate(**options).out.read_bytes(), options["data"].read_bytes()
    for changes, message in [
        ({"temperature": 0.5}, "--temperature was 1.0"),
        ({"system_prompt": "S"}, "--system-prompt was None and is now 'S'"),
        ({"model": tiny.save(tmp_path / "other", seed=1)}, "another --model"),
        ({"data": [{"prompt": "Q"}]}, "other problems"),
        ({"out": options["data"]}, "eval did not write it"),
    ]:
        with pytest.raises(OffleashError, match=message):
            offleash.evaluate(**options | changes)
    assert (options["out"].read_bytes(), options["data"].read_bytes()) == before


def test_the_models_own_sampling_defaults_are_not_inherited(options, tmp_path):
    model = tiny.model()
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, temperature=0.1)
    opinionated = offleash.evaluate(
        **options | {"model": model, "out": tmp_path / "b.jsonl"}, tokenizer=tiny.tokenizer()
    )
    assert completions(opinionated.out) == completions(offleash.evaluate(**options).out)


@pytest.mark.parametrize("task", ["arithmetic", "countdown", "gym:leg_counting"])
def test_grade_agrees_with_eval(options, task):
    result = offleash.evaluate(
        **options | {"data": None, "task": task, "verifier": None, "max_new_tokens": 60},
        template_option={"enable_thinking": True},
    )
    assert offleash.grade(result.out).rows == tiny.rows(result.out)


@pytest.mark.parametrize(("first", "then"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_a_samples_file_keeps_its_precision(model_folder, problems_file, tmp_path, first, then):
    asked = {"model": model_folder, "data": problems_file, "max_new_tokens": 2, "out": tmp_path / "s.jsonl"}
    offleash.evaluate(**asked, precision=first)
    with pytest.raises(OffleashError, match=f"--precision was '{first}'"):
        offleash.evaluate(**asked, precision=then, samples=2)
    assert {row["precision"] for row in tiny.rows(offleash.evaluate(**asked, samples=2).out)} == {first}
