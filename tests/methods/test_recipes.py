"""Each recipe's gradient against a plain, slow statement of its paper's formula."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch

from offleash.engine.learner import Learner, continuation_of
from offleash.grading.verifiers.maths import MathVerifier
from offleash.methods.registry import AllSettings
from offleash.plan.recipes import stages_for
from offleash.training.advantages import advantages
from offleash.training.optimising import optimise, parts_of
from offleash.training.rewards.pipeline import RewardPipeline
from offleash.training.schedule import lr_factor

LIMIT = 10
REWARDS = [[1, 0, 0, 1, 0.5], [1, 1, 1], [-1, None, 2, 0.25]]


def settings(recipe="grpo", **changes):
    return AllSettings(recipe=recipe, model="m", task="t", out="o", max_new_tokens=LIMIT, **changes)


def stage_for(chosen):
    return stages_for(chosen)[0]


def make_groups(rewards=REWARDS):
    generator = random.Random(0)
    return [
        tuple(
            tiny.rollout(
                f"{g}-{i}", (7, 8, 9 + g), tiny.words(generator.randint(2, LIMIT), generator), reward=reward
            )
            for i, reward in enumerate(of_group)
        )
        for g, of_group in enumerate(rewards)
    ]


def ppo(ratio, advantage, low, high):
    return min(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def paper_objective(recipe, groups, model, old_model, reference_model):
    sums, lengths = [], []
    for group in groups:
        group = [rollout for rollout in group if rollout.reward is not None]
        rewards = torch.tensor([float(rollout.reward) for rollout in group])
        for rollout in group:
            centred = rollout.reward - rewards.mean()
            advantage = centred / (rewards.std() + 1e-4)
            new, old, reference = (
                tiny.ordinary_logprobs(m, rollout.prompt_ids, rollout.ids)
                for m in (model, old_model, reference_model)
            )
            ratios, u = (new - old.detach()).exp(), (reference.detach() - new).exp()
            per_token = {
                "grpo": [
                    ppo(r, advantage, 0.2, 0.2) - 0.04 * (x - x.log() - 1)
                    for r, x in zip(ratios, u, strict=True)
                ],
                "dr-grpo": [ppo(r, centred, 0.2, 0.2) for r in ratios],
                "dapo": [ppo(r, advantage, 0.2, 0.28) for r in ratios],
                "gspo": [ppo(ratios.prod() ** (1 / len(ratios)), advantage, 3e-4, 4e-4)] * len(ratios),
                "cispo": [
                    min(r.item(), 5) * advantage * logprob for r, logprob in zip(ratios, new, strict=True)
                ],
            }
            sums.append(sum(per_token[recipe]))
            lengths.append(len(rollout.ids))
    if recipe in ("grpo", "gspo"):
        return sum(total / length for total, length in zip(sums, lengths, strict=True)) / len(sums)
    return sum(sums) / (len(sums) * LIMIT if recipe == "dr-grpo" else sum(lengths))


@pytest.mark.parametrize("recipe", ["grpo", "dr-grpo", "dapo", "gspo", "cispo"])
@pytest.mark.parametrize("old_seed", [0, 1], ids=["on-policy", "off-policy"])
def test_the_gradient_is_the_papers(recipe, old_seed):
    groups, model = make_groups(), tiny.model()
    terms = stage_for(settings(recipe)).objective(groups)
    old, reference = (
        Learner(tiny.policy(seed=seed)).score(map(continuation_of, terms)) for seed in (old_seed, 2)
    )
    learner = Learner(tiny.policy(), batch_tokens=25)
    update = learner.accumulate(terms, old if old_seed else None, reference)

    loss = -paper_objective(recipe, groups, model, tiny.model(seed=old_seed), tiny.model(seed=2))
    loss.backward()
    assert update.loss == pytest.approx(loss.item(), abs=1e-4)
    torch.testing.assert_close(
        tiny.gradients(learner.policy.model), tiny.gradients(model), atol=1e-5, rtol=1e-3
    )
    clipped = torch.cat(
        update.token_metrics["cispo_clip_ratio" if recipe == "cispo" else "clip_ratio/region_mean"]
    ).mean()
    assert 0 < clipped < 1 if old_seed else clipped == 0


def test_sft_is_the_cross_entropy_of_transformers():
    rollouts, model, learner = [group[0] for group in make_groups()], tiny.model(), Learner(tiny.policy())
    learner.accumulate(stage_for(settings("sft")).objective([(rollout,) for rollout in rollouts]))
    ids = torch.tensor([[*r.prompt_ids, *r.ids, *[0] * (LIMIT - r.length)] for r in rollouts])
    labels = torch.tensor([[*[-100] * 3, *r.ids, *[-100] * (LIMIT - r.length)] for r in rollouts])
    model(ids, labels=labels).loss.backward()
    torch.testing.assert_close(
        tiny.gradients(learner.policy.model), tiny.gradients(model), atol=1e-5, rtol=1e-3
    )


def test_later_updates_take_their_ratio_to_the_weights_that_sampled():
    groups = make_groups([[1, 0, 0], [0, 1, 0.5]])
    learner, model = Learner(tiny.policy(), max_grad_norm=0), tiny.model()
    chosen = settings("dapo", minibatches=2, passes=2)
    updates = optimise(learner, None, parts_of(stage_for(chosen).objective(groups), None, chosen), 3e-3)
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0)
    for group, update in zip(groups * 2, updates, strict=True):
        loss = -paper_objective("dapo", [group], model, tiny.model(), model)
        assert update.loss == pytest.approx(loss.item(), abs=1e-3)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()


@pytest.mark.parametrize("rewards", [[0.1] * 7, [0.1 + 0.2, 0.3], [1e9 + 0.1] * 3, [5, None], [0, 0]])
def test_a_flat_group_has_exactly_zero_advantage(rewards):
    assert {value for _, value in advantages(make_groups([rewards]), by_std=True)} == {0.0}


def test_advantages_are_bounded():
    assert max(
        abs(value) for _, value in advantages(make_groups([[1e30, 0, 0, 0]]), by_std=True)
    ) <= math.sqrt(4)


class ScriptedStep:
    @property
    def progress(self):
        return self

    """Gives DAPO groups whose answers are right (1) or wrong (0), at lengths 5, 9 and 10."""

    def __init__(self, stage, draws):
        self.judge = RewardPipeline(MathVerifier(), stage.rewards, stage.wrong_reward)
        self.draws, self.notes = iter(draws), []
        self.note = self.notes.append
        self.carried, self.task = {}, SimpleNamespace(problems=range(100))

    def next_problems(self, count):
        return [next(self.draws) for _ in range(count)]

    def sample(self, problems):
        return self.judge(
            [
                tuple(
                    tiny.rollout(ids=(6,) * length, text=text)
                    for text, length in zip(answers, (5, 9, 10), strict=True)
                )
                for answers in problems
            ]
        )


def test_dapo_refills_with_whole_groups_that_are_neither_all_right_nor_all_wrong():
    stage = stage_for(settings("dapo", prompts_per_step=2))
    step = ScriptedStep(stage, ["111", "100", "001", "010", "never drawn"])
    assert [[rollout.reward for rollout in group] for group in stage.collect(step)] == [
        [1, -1.5, -2],
        [-1, -1.5, 0],
        [-1, 0.5, -2],
    ]
    assert next(step.draws) == "never drawn"


def test_dapo_keeps_continuous_rewards_by_their_spread():
    stage = stage_for(settings("dapo", prompts_per_step=1))
    flat, spread = (
        [replace(r, scores={"overlong": 0.0}) for r in group]
        for group in make_groups([[0.4, 0.4], [0.4, 0.5]])
    )
    step = ScriptedStep(stage, [flat, spread, flat, flat])
    step.sample = list
    assert stage.collect(step) == [spread]


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.85355, 0.5, 0.14645])],
)
def test_schedules(schedule, after_warmup):
    chosen = settings(steps=6, warmup_steps=2, schedule=schedule)
    assert [
        lr_factor(step, 6, chosen.warmup_steps, chosen.schedule) for step in range(1, 7)
    ] == pytest.approx([0.5, 1, *after_warmup], abs=1e-5)
