import math
import random
from statistics import geometric_mean

import pytest
import tiny
import torch
from resuming import assert_resumes, contents
from transformers import AutoModelForCausalLM

import offleash
from offleash import OffleashError, StopTraining
from offleash.training.auto_lr import Measurement, Steering, logprob_change


def steered(change_at, steps):
    state, rates = Steering.first(imitates=False, has_adapter=False, width=1), []
    for step in range(steps):
        rates.append(state.rate)
        state = state.after(change_at(step, state.rate) if state.is_due(steers=True) else None)
    return rates, state.aims.target


@pytest.mark.parametrize("right", [3e-7, 5e-6, 1e-4, 5e-4])
def test_it_finds_any_usual_rate_within_ten_steps_and_keeps_it_through_noise(right):
    noise, target = random.Random(0), steered(None, 0)[1]
    rates, _ = steered(lambda _, rate: target * rate / right * noise.lognormvariate(0, 0.3), 50)
    assert all(right / 2 < rate < 2 * right for rate in rates[10:])
    assert geometric_mean(rates[10:]) == pytest.approx(right, rel=0.3)


def test_it_decays_when_nothing_moves_and_backs_off_at_once_when_too_much_does():
    target = steered(None, 0)[1]
    rates, _ = steered(
        lambda step, rate: target * rate / 1e-5 * (1 if step < 10 else 0 if step < 500 else 100), 505
    )
    assert max(rates) == pytest.approx(1e-5) and rates[310] == pytest.approx(1e-5 / 2)
    assert rates[501] == pytest.approx(rates[500] / 4)


@pytest.mark.parametrize("rounding", [0, 0.02, 0.15])
def test_imitation_finds_its_rate_although_every_step_is_rounded(rounding):
    state = Steering.first(imitates=True, has_adapter=False, width=1)
    for _ in range(10):
        state = state.after(math.hypot(state.aims.target * state.rate / 1e-4, rounding))
    assert state.rate == pytest.approx(1e-4, rel=0.25)


@pytest.mark.parametrize(("loss", "share"), [(0, 1), (0.2, 1 / math.sqrt(1.3)), (2, 1 / 2), (50, 1 / 2)])
def test_imitation_slows_down_as_far_as_its_loss_stays(loss, share):
    state = Steering(1e-4, imitates=True)
    for each in [2] * 10 + [loss] * 30:
        state = state.after(None, each)
    assert state.rate == pytest.approx(share * 1e-4)


def test_in_imitation_a_fall_of_the_demonstrations_counts_and_a_rise_does_not():
    measurement, before = Measurement({"own": []}, ["random"]), torch.full((4,), -9.0)

    def change(own, random):
        after = {"own": before + own, "random": before + random}
        return measurement.change({"own": before, "random": before}, after, same_weights_sampled=True)

    assert change(own=5, random=0.125) == pytest.approx(0.125 / 2)
    assert change(own=-0.5, random=0.01) == pytest.approx(2 * Steering(0, imitates=True).aims.target)


def test_rounding_does_not_count_as_change():
    torch.manual_seed(0)
    true = -3 * torch.rand(100_000)
    before, after, sampled = (true + 0.02 * torch.randn(100_000) for _ in range(3))
    change = logprob_change({0: before}, {0: after + 0.03 * torch.randn(100_000)}, {0: sampled.tolist()})
    assert change == pytest.approx(0.03 / math.sqrt(3), rel=0.03)


def test_the_logged_change_is_that_of_the_stock_model(options):
    run = offleash.train("grpo", **options | {"lr": "auto", "steps": 1, "kl": 0, "no_eval": True})
    rows = tiny.rows(run.run / "rollouts.jsonl")[:3]
    old, new = (
        torch.cat(
            [
                tiny.ordinary_logprobs(model, tuple(row["prompt_ids"]), tuple(row["turns"][0]["ids"]))
                for row in rows
            ]
        )
        for model in map(AutoModelForCausalLM.from_pretrained, (options["model"], run.model))
    )
    assert run.metrics[0]["logprob_change"] == pytest.approx(
        (new - old).square().mean().sqrt().item() / 2, rel=0.02
    )


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_steered_run_resumes_exactly_and_exports(lora_rank, options):
    def stop(metrics):
        if metrics["step"] == 7:
            raise StopTraining

    options |= {"lr": "AUTO", "steps": 14, "sft_steps": 3, "lora_rank": lora_rank, "no_eval": True}
    first = offleash.train("maxrl", **options, callbacks=[stop])
    rates = [row["learning_rate"] / (10 if lora_rank else 1) for row in first.metrics]
    assert rates[0] == rates[3] == pytest.approx(2e-6) and len(set(rates)) > 3
    assert_resumes(options, "maxrl")
    offleash.export(options["out"], format="hf", out=(exported := options["out"].with_name("exported")))
    assert "auto" in (exported / "README.md").read_text()


@pytest.mark.parametrize(("lr", "says"), [(1e-6, True), (1e-2, False)])
def test_a_rate_that_barely_moves_the_model_is_named(lr, says, options, capsys):
    offleash.train("grpo", **options | {"lr": lr, "steps": 9, "no_eval": True})
    assert ("Try --lr auto" in capsys.readouterr().err) is says


@pytest.mark.parametrize("lr", ["fast", -1, "nan"])
def test_another_word_is_refused(lr, options):
    with pytest.raises(OffleashError, match=r"--lr cannot be .* or auto"):
        offleash.train("grpo", **options | {"lr": lr})


def test_minutes_stop_a_run_that_then_goes_on_as_an_unbroken_one(options):
    options |= {"no_eval": True, "lr": "auto", "steps": 4}
    for steps in (1, 2):
        run = offleash.train("grpo", **options, minutes=1e-6)
        assert run.steps == steps and f"--minutes ended the run at step {steps}" in run.summaries[0]
    unbroken = offleash.train("grpo", **options | {"out": options["out"].with_name("unbroken")}, minutes=60)
    assert unbroken.steps == 4 and contents(offleash.train("grpo", **options).run) == contents(unbroken.run)


@pytest.mark.parametrize(
    ("recipe", "given", "steps"),
    [
        ("grpo", {}, 100_000),
        ("grpo", {"steps": 7}, 7),
        ("grpo", {"schedule": "cosine"}, 100),
        ("expdis", {}, 100),
    ],
)
def test_minutes_leave_the_steps_open_unless_something_is_laid_over_them(recipe, given, steps, options):
    del options["steps"]
    assert sum(offleash.train(recipe, **options, **given, minutes=5, dry_run=True).stages.values()) == steps


def test_a_first_step_that_is_all_rounding_does_not_let_the_rate_run_away():
    """SmolLM2-1.7B with a LoRA measured these in bfloat16, and a rate of 6e-3 then broke it."""
    state = Steering.first(imitates=True, has_adapter=True, width=2048)
    for change in (0.150, 0.134, 0.167, 0.062, 0.031, 0.051, 0.043, 0.056, 0.034, 0.067):
        state = state.after(change)
    assert state.rate == state.ceiling == pytest.approx(1.2 / 2048)
