import json

import pytest
import tiny

import offleash
from offleash import OffleashError
from offleash.plan import run_code

STYLE = {"system_prompt": "S", "instruction": "I", "template_option": {"enable_thinking": False}}
UNSEEN = [{"prompt": "Q", "answer": "1"}]


@pytest.fixture
def evaluated(options, tmp_path):
    def first_row(name, **changes):
        usual = {"model": options["out"], "data": UNSEEN, "out": tmp_path / f"{name}.jsonl", "device": "cpu"}
        return tiny.rows(offleash.evaluate(**usual | changes).out)[0]

    return first_row


def test_eval_defaults_to_the_runs_settings_and_flags_and_the_config_file_win(
    options, evaluated, tmp_path, capsys
):
    run = offleash.train("grpo", **options | STYLE | {"verifier": "exact", "steps": 1}, no_eval=True)
    for name, model in (("run", run.run), ("folder", run.model)):
        row = evaluated(name, model=model)
        assert (row["prompt_style"], row["max_new_tokens"], row["verifier"]) == (STYLE, 6, "exact")
    assert "--system-prompt S" in " ".join(capsys.readouterr().err.split())

    (tmp_path / "eval.toml").write_text("max-new-tokens = 3")
    row = evaluated("given", config=tmp_path / "eval.toml", instruction="J", verifier="math")
    assert row["prompt_style"] == STYLE | {"instruction": "J"}
    assert (row["max_new_tokens"], row["verifier"]) == (3, "math")
    assert evaluated("none", no_run_settings=True, max_new_tokens=2)["prompt_style"] == {}
    row = evaluated("task", data=None, task="countdown", limit=1)
    assert (row["verifier"], row["prompt_style"]["system_prompt"]) == ("countdown", "S")


def test_the_runs_columns_and_tools_apply_where_they_fit(options, evaluated):
    rows = [{"a": str(n), "b": "+1", "gold": str(n + 1)} for n in range(5)]
    own = {"data": rows[:4], "prompt_template": "{a}{b}", "answer_column": "gold", "tool": "calculator"}
    offleash.train("grpo", **options | own | {"verifier": None, "steps": 1}, no_eval=True)
    row = evaluated("alike", data=rows[4:])
    assert (row["prompt"], row["answer"]) == ("4+1", "5") and "calculator" in row["played_in"]
    row = evaluated("other")
    assert row["prompt"] == "Q" and "calculator" in row["played_in"]


def test_a_function_is_asked_for_again_and_a_config_file_runs_no_code(options, evaluated, tmp_path):
    run = offleash.train("grpo", **options | {"steps": 1}, no_eval=True).run
    assert evaluated("same program")["verifier"] == "has_digit"
    run_code._objects.clear()  # A later program has only the run's folder.
    with pytest.raises(OffleashError, match="Python object has_digit"):
        evaluated("a")
    assert evaluated("a", verifier=tiny.has_digit)["max_new_tokens"] == 6

    marker, code = tmp_path / "ran", run / "theirs.py"
    code.write_text(f"open({str(marker)!r}, 'w').close()")
    config = json.loads((run / "config.json").read_text())
    for name, value in (("verifier", f"{code}:f"), ("env", f"{code}:f"), ("tool", [f"{code}:f"])):
        settings = config["settings"] | {"verifier": None, name: value}
        (run / "config.json").write_text(json.dumps(config | {"settings": settings}))
        with pytest.raises(OffleashError, match=f"name it yourself with --{name}"):
            evaluated("b")
    assert not marker.exists()


def test_a_samples_file_from_before_the_defaults_goes_on_as_it_began(options, tmp_path):
    run = offleash.train("grpo", **options | STYLE | {"prompts_per_step": 20, "steps": 1}, no_eval=True).run
    command = {"model": run, "data": options["data"], "out": tmp_path / "s.jsonl", "max_new_tokens": 4}
    rows = tiny.rows(offleash.evaluate(**command, no_run_settings=True, include_trained=True).out)
    for row in rows:
        del row["include_trained"], row["graded_by"]
    tiny.write_rows(command["out"], rows)
    result = offleash.evaluate(**command, samples=2)
    assert result.samples == 40 and "trained on 20 of these 20" in result.warnings[0]
