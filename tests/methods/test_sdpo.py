"""SDPO's loss and teacher are compared with plain computations on whole distributions."""

import json
import shutil
import signal
from random import Random

import numpy as np
import pytest
import tiny
import torch
import transformers
from resuming import assert_resumes, on_call
from safetensors.torch import load_file

import offleash
from offleash.engine.averaging import with_top_tokens
from offleash.engine.learner import Learner
from offleash.engine.policy import ChunkedPolicy, Policy
from offleash.engine.terms import Term
from offleash.methods.distill.sdpo import DIVERGENCE, JensenShannon
from offleash.records.run import RunFolder
from offleash.records.sketches import BUCKETS
from offleash.tracing.history import logged_terms


def distributions(model, prompt, ids, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *ids]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).softmax(-1)


def divergence(student, teacher, count):
    top = teacher.topk(count).indices
    p, q = (each.gather(1, top) for each in (student, teacher))
    if count < student.shape[1]:
        p, q = (torch.cat([each, 1 - each.sum(1, keepdim=True)], 1) for each in (p, q))
    mean = (p + q) / 2
    return ((p * (p / mean).log() + q * (q / mean).log()) / 2).sum(1)


@pytest.mark.parametrize("count", [3, 1000])
@pytest.mark.parametrize(
    "make",
    [
        lambda seed: tiny.policy(seed=seed),
        lambda seed: tiny.policy("gemma2", seed=seed),
        lambda seed: ChunkedPolicy(tiny.model(seed=seed)),
        lambda seed: Policy(tiny.model(seed=seed)),
    ],
    ids=["fast", "capped", "chunked", "plain"],
)
def test_the_loss_and_its_gradient_are_those_of_the_divergence(make, count, monkeypatch):
    monkeypatch.setattr("offleash.engine.kernels.head.NARROWEST_SLICE", 16)
    monkeypatch.setattr("offleash.engine.kernels.head.LOGITS_IN_A_SLICE", 16)
    student, teacher = (Learner(make(seed), temperature=0.8, batch_tokens=8) for seed in (0, 1))
    random = Random(0)
    prompt, start = tiny.words(4, random), tiny.words(2, random)
    rollouts = [tiny.rollout(str(n), prompt, start + tiny.words(n, random)) for n in (1, 3, 5)]
    terms = [Term(each, JensenShannon(each.prompt_ids, count), 1.0, each.length) for each in rollouts]
    loss = student.accumulate(with_top_tokens(terms, teacher)).loss

    plain, guide = (tiny.model(student.policy.model.config.model_type, seed) for seed in (0, 1))
    expected = torch.cat(
        [
            divergence(
                distributions(plain, prompt, each.ids, 0.8),
                distributions(guide, prompt, each.ids, 0.8).detach(),
                min(count, len(tiny.VOCABULARY)),
            )
            for each in rollouts
        ]
    ).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    torch.testing.assert_close(
        tiny.gradients(student.policy.model), tiny.gradients(plain), atol=2e-5, rtol=1e-3
    )


@pytest.mark.parametrize("more", [{}, {"precision": "bfloat16", "lr": 1e-5}, {"lora_rank": 2}])
def test_the_teacher_is_the_moving_average_of_the_students_weights(options, more):
    options |= {"no_eval": True, "save_every": 1, "keep_checkpoints": 0, "teacher_update_rate": 0.25, **more}
    first, *later = sorted(offleash.train("sdpo", **options).run.glob("checkpoints/*"))
    average = load_file(first / "average.safetensors")
    for checkpoint in later:
        weights, before = load_file(checkpoint / "weights.safetensors"), average
        average = load_file(checkpoint / "average.safetensors")
        assert any(not torch.equal(average[name], before[name]) for name in weights)
        expected = {name: 0.75 * before[name] + 0.25 * weight for name, weight in weights.items()}
        torch.testing.assert_close(average, expected, atol=2e-7, rtol=0)


def test_a_step_matches_the_average_with_its_context(options, model_folder):
    options |= {"steps": 2, "no_eval": True, "save_every": 1, "keep_checkpoints": 0, "distillation_topk": 5}
    result = offleash.train("sdpo", **options, privileged="It is {answer}", teacher_update_rate=0.5)
    student, teacher = (transformers.AutoModelForCausalLM.from_pretrained(model_folder) for _ in range(2))
    student.load_state_dict(load_file(result.run / "checkpoints/step-000001/weights.safetensors"))
    teacher.load_state_dict(load_file(result.run / "checkpoints/step-000001/average.safetensors"))
    found = []
    for row in tiny.rows(result.run / "rollouts.jsonl"):
        if row["step"] == 2:
            told = [{"role": "user", "content": f"{row['prompt']}\n\nIt is {row['answer']}"}]
            prompt = tiny.tokenizer().apply_chat_template(told, add_generation_prompt=True)["input_ids"]
            ids = row["turns"][0]["ids"]
            found.append(
                divergence(
                    distributions(student, row["prompt_ids"], ids), distributions(teacher, prompt, ids), 5
                )
            )
    assert result.metrics[1][DIVERGENCE] == pytest.approx(torch.cat(found).mean().item(), rel=1e-3)


def test_it_resumes_exactly_also_after_a_warm_start(options):
    rows = [{"prompt": f"{n}+1", "answer": str(n + 1), "completion": f"={n + 1}"} for n in range(20)]
    options |= {"data": rows, "steps": 5, "sft_steps": 1, "teacher_update_rate": 0.5}
    for step in (1, 3):
        with (
            on_call(Learner, "step", step, lambda: signal.raise_signal(signal.SIGINT)),
            pytest.raises(KeyboardInterrupt),
        ):
            offleash.train("sdpo", **options)
        assert_resumes(options, "sdpo")
        shutil.rmtree(options["out"])


def test_tracing_sketches_the_gradient_that_trained_with_each_steps_own_teacher(options):
    options |= {
        "steps": 3,
        "no_eval": True,
        "save_every": 1,
        "keep_checkpoints": 0,
        "teacher_update_rate": 0.5,
    }
    run = offleash.train("sdpo", **options, sketch=True).run
    offleash.trace(run, behavior=r"\d", samples=2, quiet=True)
    rows = tiny.rows(run / "rollouts.jsonl")
    of_rollouts = np.fromfile(run / f"trace/rollouts-{BUCKETS}.f32", np.float32).reshape(len(rows), BUCKETS)
    of_steps = np.fromfile(RunFolder(run).sketches_file, np.float32).reshape(3, BUCKETS)
    for step, recorded in enumerate(of_steps, 1):
        tokens = np.array([row["tokens"] * (row["step"] == step) for row in rows])
        assert np.linalg.norm(tokens @ of_rollouts / tokens.sum() - recorded) < 1e-3 * np.linalg.norm(
            recorded
        )


def test_a_log_without_the_teachers_prompts_cannot_be_replayed(options):
    run = offleash.train("sdpo", **options, no_eval=True).run
    row = tiny.rows(run / "rollouts.jsonl")[0]
    assert len(json.dumps(row["terms"])) < 10 * (len(row["terms"][0]["prompt"]) + row["tokens"]) + 200
    del row["terms"][0]["prompt"]
    with pytest.raises(offleash.OffleashError, match="JensenShannon, needs, so it cannot be replayed"):
        logged_terms(row)
