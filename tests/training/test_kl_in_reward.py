import pytest
import tiny
from resuming import assert_resumes
from transformers import AutoModelForCausalLM

import offleash
from offleash import OffleashError, StopTraining


@pytest.mark.parametrize(("sft_steps", "lora_rank"), [(0, 0), (2, 0), (2, 2)])
def test_a_reply_pays_its_log_ratio_to_the_reference(sft_steps, lora_rank, options):
    options |= {"sft_steps": sft_steps, "sft_lr_factor": 1, "lora_rank": lora_rank, "temperature": 0.7}
    options |= {"steps": 5, "no_eval": True, "save_every": 1, "keep_checkpoints": 0}
    run = offleash.train("dr-grpo", **options, kl_in_reward=0.3).run

    def stock(step):
        if not step:
            return AutoModelForCausalLM.from_pretrained(options["model"])
        folder = run.with_name(f"stock-{step}")
        offleash.export(run / "checkpoints" / f"step-{step:06d}", format="hf", out=folder)
        return AutoModelForCausalLM.from_pretrained(folder)

    reference, policy = stock(sft_steps), stock(4)
    rows = [row for row in tiny.rows(run / "rollouts.jsonl") if row["step"] == 5]
    rewards = []
    for row in rows:
        own, theirs = (
            tiny.ordinary_logprobs(model, row["prompt_ids"], row["turns"][0]["ids"], 0.7).sum().item()
            for model in (policy, reference)
        )
        assert row["scores"]["kl"] == pytest.approx(theirs - own, abs=1e-3)
        rewards.append(row["correct"] - 0.3 * (own - theirs))
    assert max(abs(row["scores"]["kl"]) for row in rows) > 0.1
    weights = [row["terms"][0]["weight"] for row in rows[:4]]
    assert weights == pytest.approx([each - sum(rewards[:4]) / 4 for each in rewards[:4]], abs=1e-3)


@pytest.mark.parametrize("recipe", ["maxrl", "dapo", "jolt-plus"])
def test_it_resumes_exactly(recipe, options):
    def stop(metrics):
        if metrics["step"] == 3:
            raise StopTraining

    options |= {"steps": 5, "sft_steps": 1, "kl_in_reward": 0.1, "no_eval": True}
    offleash.train(recipe, **options, callbacks=[stop])
    assert_resumes(options, recipe)


def test_it_is_refused_where_it_is_the_only_reward_or_there_is_none(options):
    with pytest.raises(OffleashError, match="nothing to learn from"):
        offleash.train("grpo", **options, kl_in_reward=0.1, verifier_weight=0)
    with pytest.raises(OffleashError, match=r"sft uses no reward here\. Leave out --kl-in-reward"):
        offleash.train("sft", **options, kl_in_reward=0.1)
