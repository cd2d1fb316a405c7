import pytest

import offleash
from offleash import OffleashError
from offleash.methods.registry import AllSettings
from offleash.settings import read_settings


@pytest.mark.parametrize(
    ("in_file", "given"),
    [
        ("epochs = 2", {"steps": 3}),
        ("steps = 3", {"epochs": 2}),
        ("warmup_ratio = 0.5", {"warmup_steps": 0}),
        ("vllm = true", {"server": ["http://127.0.0.1:9"]}),
        ("eval_every = 2", {"no_eval": True}),
        ("no_eval = true", {"eval_every": 2}),
        ("max_accuracy_loss = 1", {"metric_for_best_model": "pass@1"}),
    ],
)
def test_a_flag_overrides_the_config_files_other_way_to_say_the_same(tmp_path, in_file, given):
    (tmp_path / "c.toml").write_text(f"lr = 0.5\n{in_file}")
    usual = {"model": "m", "task": "sums", "dry_run": True}
    overridden = read_settings(AllSettings, tmp_path / "c.toml", usual | given)
    assert overridden == read_settings(AllSettings, None, usual | given | {"lr": 0.5})


@pytest.mark.parametrize(
    ("task", "expected"), [("sums", (None, "p.jsonl", None)), ("bugfix", (None, "p.jsonl", "bugfix"))]
)
def test_data_replaces_the_config_files_task_unless_that_takes_data(tmp_path, task, expected):
    (tmp_path / "c.toml").write_text(f"task = '{task}'")
    settings = read_settings(
        AllSettings, tmp_path / "c.toml", {"model": "m", "data": "p.jsonl", "dry_run": True}
    )
    assert (settings.task, settings.data, settings.env) == expected


def test_steps_override_a_config_files_epochs_and_both_as_flags_are_refused(options, tmp_path):
    (tmp_path / "c.toml").write_text("epochs = 2")
    assert offleash.train("grpo", config=tmp_path / "c.toml", **options, dry_run=True).stages == {"grpo": 3}
    with pytest.raises(OffleashError, match="say the same thing"):
        offleash.train("grpo", **options, epochs=2, dry_run=True)
