import shutil
from collections import Counter

import pytest
import tiny
from resuming import contents, stop_at
from safetensors.torch import load_file

import offleash
from offleash import OffleashError


def accuracy(file):
    rows = tiny.rows(file)
    return sum(row["correct"] for row in rows) / len(rows)


def weights(folder):
    [file] = folder.glob("*model.safetensors")
    return {name: tensor.tolist() for name, tensor in load_file(file).items()}


def test_a_run_stops_when_its_measure_no_longer_rises_and_keeps_the_best_step(options):
    options |= {
        "steps": 30,
        "eval_every": 1,
        "eval_samples": 32,
        "early_stopping_patience": 2,
        "group_size": 16,
    }
    seen = []
    run = offleash.train("grpo", **options, eval_callbacks=[seen.append])
    curve = [each["eval/held-out/pass@1"] for each in seen]
    best = curve.index(max(curve))
    assert [each["step"] for each in seen] == list(range(best + 3))
    assert 0 < run.kept_step == best and run.steps == best + 2 < 30

    chose, reported = (
        run.run / kind / "held-out" / f"step-{best:06d}.jsonl" for kind in ("selection", "evals")
    )
    assert accuracy(chose) == curve[best]
    assert run.audit.pass_at_k["trained"][1] == pytest.approx(accuracy(reported))
    assert Counter(row["completion"] for row in tiny.rows(chose)) != Counter(
        row["completion"] for row in tiny.rows(reported)
    )
    plain = {name: value for name, value in options.items() if name != "early_stopping_patience"}
    shorter = offleash.train("grpo", **plain | {"steps": best, "out": run.run.with_name("shorter")})
    assert weights(run.model) == weights(shorter.model)
    assert f"stopped at step {run.steps}" in run.summaries[0] and run.summaries[0] in run.report.read_text()

    before = contents(run.run)
    assert offleash.train("grpo", **options).steps == run.steps and contents(run.run) == before
    assert offleash.train("grpo", **options | {"early_stopping_patience": 4}).steps >= run.steps + 2


def test_an_evaluation_where_a_run_was_stopped_does_not_use_up_its_patience(options):
    options |= {"verifier": lambda completions, **_: [0.0] * len(completions)}
    options |= {"steps": 30, "eval_every": 3, "early_stopping_patience": 2}
    for step in (1, 2):
        assert offleash.train("grpo", **options, callbacks=[stop_at(step)]).steps == step
    assert offleash.train("grpo", **options).steps == 6


@pytest.mark.parametrize(("samples", "again"), [(1, True), (128, False)])
def test_the_start_is_sampled_again_only_if_luck_could_have_had_it_chosen(samples, again, options):
    options |= {"steps": 8, "eval_every": 4, "eval_samples": samples, "group_size": 16}
    run = offleash.train("grpo", **options, metric_for_best_model="pass@1")
    chose = {int(file.stem[5:]) for file in (run.run / "selection" / "held-out").iterdir()}
    assert run.kept_step and chose == {run.kept_step, *[0] * again}


def test_a_step_without_a_rival_is_not_sampled_again(options):
    options |= {"steps": 8, "eval_every": 8, "eval_samples": 128, "group_size": 16}
    run = offleash.train("grpo", **options, metric_for_best_model="pass@1")
    assert run.kept_step == 8 and not (run.run / "selection").exists()


def test_a_run_that_never_improves_keeps_the_start_and_says_so(options, cli):
    options |= {"verifier": lambda completions, **_: [0.0] * len(completions), "eval_every": 1}
    run = offleash.train("grpo", **options, metric_for_best_model="held-out/PASS@2")
    assert (run.kept_step, run.steps) == (0, 3) and "No step beat the start" in run.summaries[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval_every": None}, "Give --eval-every"),
        ({"metric_for_best_model": "pass@4"}, "Choose from pass@1, pass@2. "),
        ({"metric_for_best_model": "dev/pass@1"}, "Choose from held-out/pass@1"),
        ({"eval_temperature": 0}, "the very samples that chose it"),
        ({"max_accuracy_loss": 1}, "chooses by length"),
    ],
)
def test_a_choice_that_the_evaluations_cannot_serve_is_refused(options, changes, message):
    with pytest.raises(OffleashError, match=message):
        offleash.train(
            "grpo", **options | {"eval_every": 1, "early_stopping_patience": 1} | changes, dry_run=True
        )


@pytest.mark.parametrize("kind", ["callbacks", "eval_callbacks"])
def test_a_callback_ends_a_run_as_if_it_had_been_that_short(options, kind):
    options |= {"eval_every": 2} if kind == "eval_callbacks" else {}
    stopped = offleash.train("grpo", **options, **{kind: [stop_at(2)]})
    short = offleash.train("grpo", **options | {"steps": 2, "out": stopped.run.with_name("short")})
    assert (
        contents(stopped.run) == contents(short.run)
        and stopped.audit.verdict.reasons == short.audit.verdict.reasons
    )
    assert stopped.summaries == ["A callback stopped the run at step 2."]
    assert offleash.train("grpo", **options).steps == 3


def test_a_run_that_is_stopped_among_its_explorers_keeps_the_student(options):
    run = offleash.train("expdis", **options | {"steps": 8}, callbacks=[stop_at(1)])
    assert run.metrics[-1]["role"] == "explorer" and weights(run.model) == weights(options["model"])


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("finished", [True, False])
def test_a_checkpoint_serves_as_a_model(options, tmp_path, lora_rank, finished):
    options |= {"lora_rank": lora_rank, "save_every": 1, "keep_checkpoints": 0, "verifier": "exact"}
    options |= {"reward": tiny.has_digit, "system_prompt": "Be brief."}
    run = offleash.train("grpo", **options)
    if not finished:
        shutil.rmtree(run.model)
    short = offleash.train("grpo", **options | {"steps": 2, "out": tmp_path / "short"})
    checkpoint = run.run / "checkpoints" / "step-000002"

    for name, model in (("a", checkpoint), ("b", short.run)):
        offleash.export(model, format="hf", out=tmp_path / name)
    assert weights(tmp_path / "a") == weights(tmp_path / "b")
    shutil.rmtree(checkpoint)  # The run may delete it, while something still uses it.
    rows = tiny.rows(offleash.evaluate(model=checkpoint, data=options["data"], out=tmp_path / "s.jsonl").out)
    assert rows[0]["prompt_style"]["system_prompt"] == "Be brief."
    assert not {row["id"] for row in rows} & {row["id"] for row in tiny.rows(short.run / "rollouts.jsonl")}
    further = offleash.train(
        "grpo", **options | {"model": checkpoint, "steps": 1, "out": tmp_path / "further"}
    )
    assert weights(further.model) != weights(short.model)
    with pytest.raises(OffleashError, match=r"no checkpoint of step 7\. It has 1, 3"):
        offleash.export(run.run / "checkpoints" / "step-7", format="hf", out=tmp_path / "c")


def test_a_run_goes_on_after_a_stop_at_its_start_and_without_its_patience(options):
    options |= {"eval_every": 1, "lr": 0, "steps": 20}
    assert (
        offleash.train("grpo", **options, early_stopping_patience=1, eval_callbacks=[stop_at(0)]).steps == 0
    )
    assert 0 < offleash.train("grpo", **options, early_stopping_patience=1).steps < 8
    assert offleash.train("grpo", **options | {"steps": 8}).steps == 8
