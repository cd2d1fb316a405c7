import math

import pytest
import torch
from resuming import assert_resumes, stop_at
from safetensors.torch import load_file

import offleash
from offleash.training import evaluator


@pytest.fixture
def options(options):
    return options | {"steps": 5, "average_weights": True, "save_every": 1, "keep_checkpoints": 0}


def trained(run, step):
    return load_file(run.run / "checkpoints" / f"step-{step:06d}" / "weights.safetensors")


def averaged(run, last):
    """The closed form of the recurrence: step n counts in proportion to C(n + 4, 5)."""
    shares = {step: math.comb(step + 4, 5) / math.comb(last + 5, 6) for step in range(1, last + 1)}
    return {
        name: sum(share * trained(run, step)[name] for step, share in shares.items())
        for name in trained(run, 1)
    }


def model_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("optim", ["adamw", "adafactor"])
def test_the_model_is_the_average_and_training_is_unchanged(optim, options):
    options |= {"optim": optim, "eval_every": 2}
    run = offleash.train("sft", **options)
    plain = offleash.train("sft", **options | {"average_weights": False, "out": run.run.with_name("plain")})
    torch.testing.assert_close(trained(run, 5), trained(plain, 5), rtol=0, atol=0)
    torch.testing.assert_close(model_of(run.model), averaged(run, 5))
    assert not torch.allclose(
        *(torch.cat([each.flatten() for each in model_of(r.model).values()]) for r in (run, plain))
    )


def test_a_kept_step_and_a_checkpoint_are_averages_too(options, tmp_path):
    run = offleash.train(
        "sft", **options | {"eval_samples": 64}, eval_every=5, metric_for_best_model="pass@1"
    )
    assert run.kept_step == 5
    torch.testing.assert_close(model_of(run.model), averaged(run, 5))
    offleash.export(run.run / "checkpoints" / "step-000003", format="hf", out=tmp_path / "third")
    torch.testing.assert_close(model_of(run.run / "models" / "step-000003"), averaged(run, 3))


def test_an_evaluation_is_of_the_average(options, monkeypatch):
    seen, evaluate = {}, evaluator.evaluate_step

    def recording(run, step, task, learner, *rest):
        seen[step] = {name: weight.detach().clone() for name, weight in learner.trained.items()}
        return evaluate(run, step, task, learner, *rest)

    monkeypatch.setattr(evaluator, "evaluate_step", recording)
    run = offleash.train("sft", **options, eval_every=3)
    torch.testing.assert_close([seen[3], seen[5]], [averaged(run, 3), averaged(run, 5)])


def test_it_resumes_exactly(options):
    offleash.train("sft", **options | {"eval_every": 3}, callbacks=[stop_at(3)])
    assert_resumes(options | {"eval_every": 3}, "sft")
