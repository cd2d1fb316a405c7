"""A source's problems, and problems like them, are asked and graded as that source is."""

import pytest
import tiny

import offleash
from offleash import OffleashError
from offleash.data import generated
from offleash.settings.problems import TASKS

NEWLINE = tiny.VOCABULARY.index("\n")


def anything(completions, **_):
    return [1.0] * len(completions)


def stories(name, numbers):
    return [{"body": f"{name}{n}", "question": "?", "answer": "1"} for n in numbers]


@pytest.fixture
def files(tmp_path):
    parts = {"a": range(4), "b": range(4, 8), "test": range(8, 10)}
    return {
        name: tiny.write_rows(tmp_path / f"{name}.jsonl", stories("s", own)) for name, own in parts.items()
    }


OWN = {"verifier": anything, "instruction": "Go.", "prompt_template": "{body}{question}"}


def asked(file):
    row = tiny.rows(file)[0]
    return row["prompt"], row["prompt_style"].get("instruction"), row["verifier"]


@pytest.mark.parametrize("sums_first", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "bloom"])
def test_a_task_in_a_mixture_has_its_own_prompts_and_stop_token(options, tmp_path, sums_first, architecture):
    data = ["sums", options["data"]][:: 1 if sums_first else -1]
    options |= {"model": tiny.save(tmp_path / "model", architecture, initializer_range=0.02)}
    options |= {"data": data, "task_size": 20, "max_new_tokens": 60, "steps": 1, "prompts_per_step": 12}
    run = offleash.train("grpo", **options, no_eval=True).run
    went_on = {"sums": set(), "problems": set()}
    for row in tiny.rows(run / "rollouts.jsonl"):
        went_on[row["data_source"]].add(NEWLINE in row["turns"][0]["ids"][:-1])
        assert (tiny.TURN in row["prompt_ids"]) == (row["data_source"] == "problems")
    assert went_on == {"sums": {False}, "problems": {False, True}}

    asking = {name: options[name] for name in ("model", "data", "task_size", "max_new_tokens")}
    rows = tiny.rows(offleash.evaluate(**asking, out=tmp_path / "samples.jsonl").out)
    assert {row["data_source"] for row in rows if "\n" in row["completion"]} == {"problems"}


def test_a_task_among_the_evaluation_sets_has_its_own_prompts(options):
    run = offleash.train("grpo", **options | {"steps": 1}, eval_data=["sums"], eval_limit=1).run
    style = tiny.rows(run / "evals/sums/step-000000.jsonl")[0]["prompt_style"]
    assert style == {"raw_prompts": True, "stop_token": ["\n"]}


def test_what_the_sources_share_holds_for_eval_data_and_for_eval(options, files, tmp_path):
    options |= {"data": [{"data": files[name], **OWN} for name in "ab"], "steps": 1}
    run = offleash.train("grpo", **options, eval_data=[files["test"]]).run
    samples = offleash.evaluate(model=run, data=files["test"], out=tmp_path / "samples.jsonl").out
    assert asked(run / "evals" / f"{tmp_path.name}-test/step-000001.jsonl") == ("s8?", "Go.", "anything")
    assert asked(samples) == ("s8?", "Go.", "anything")
    other = offleash.evaluate(model=run, data=files["test"], instruction="Run.", out=tmp_path / "other.jsonl")
    assert asked(other.out) == ("s8?", "Run.", "anything")


def test_where_the_sources_differ_a_set_says_which_it_is_like(options, files, tmp_path):
    options |= {"data": [{"data": files["a"], **OWN}, files["b"]], "steps": 1}
    with pytest.raises(
        OffleashError, match=r"differ in --prompt-template, --instruction, --verifier.*\(a, b\)"
    ):
        offleash.train("grpo", **options, eval_data=[files["test"]], dry_run=True)
    run = offleash.train("grpo", **options, eval_data=[f"a={files['test']}"]).run
    assert asked(run / "evals/a/step-000001.jsonl") == ("s8?", "Go.", "anything")

    with pytest.raises(OffleashError, match="differ in --prompt-template, --verifier"):
        offleash.evaluate(model=run, data=files["test"], instruction="Run.", dry_run=True)
    named = offleash.evaluate(
        model=run, data=[{"data": files["test"], "name": "a"}], out=tmp_path / "s.jsonl"
    )
    assert asked(named.out) == ("s8?", "Go.", "anything")


def test_a_set_is_like_the_only_source_whose_columns_it_has(options, files):
    options |= {"data": [{"data": files["a"], **OWN}, options["data"]], "steps": 1}
    run = offleash.train("grpo", **options, eval_data=[{"data": [{"prompt": "Q", "answer": "1"}]}]).run
    assert asked(run / "evals/set-1/step-000001.jsonl") == ("Q", None, "has_digit")


@pytest.mark.parametrize("data", ["sums", ["sums"]])
def test_a_lone_task_in_data_is_that_task(model_folder, data):
    by_task = offleash.train("grpo", model=model_folder, task="sums", task_size=20, dry_run=True)
    assert offleash.train("grpo", model=model_folder, data=data, task_size=20, dry_run=True) == by_task
    assert offleash.evaluate(model=model_folder, data=data, task_size=20, dry_run=True).verifier == "verbatim"


def test_the_settings_know_every_task():
    assert set(TASKS) == set(generated._TASKS)
