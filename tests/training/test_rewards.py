import asyncio
from dataclasses import replace

import numpy as np
import pytest
import tiny

import offleash
from offleash import OffleashError
from offleash.grading.verifiers.builtin import make_verifier
from offleash.plan.rewards import make_reward
from offleash.records.problem import Problem
from offleash.training.metrics import rollout_metrics
from offleash.training.rewards.pipeline import RewardPipeline


def group(*texts, problem=None):
    rollouts = (tiny.rollout(text=text) for text in texts)
    return tuple(replace(rollout, problem=problem or rollout.problem) for rollout in rollouts)


def judged(groups, verifier="math", *rewards):
    made = tuple(make_reward(reward, None) for reward in rewards)
    judge = RewardPipeline(make_verifier(verifier) if verifier else None, made)
    try:
        return [(rollout.correct, rollout.reward) for each in judge(groups) for rollout in each]
    finally:
        if judge.verifier:
            judge.verifier.close()


def length(completions, **kwargs):
    return np.array([len(text) for text in completions])


def test_rewards_add_with_their_weights_and_never_change_what_is_correct():
    assert judged([group("1", "222")], "math", (length, 0.5)) == [(True, 1.5), (False, 1.5)]
    assert judged([group("1", "222")], None, length) == [(None, 1), (None, 3)]


def test_trl_functions_get_trls_arguments():
    seen = {}

    def spy(prompts, completions, completion_ids, level, trainer_state, log_metric, log_extra, **kwargs):
        seen.update(
            prompts=prompts,
            completions=completions,
            ids=completion_ids,
            level=level,
            step=trainer_state.global_step,
        )
        log_metric("mine", 1.0)
        log_extra("column", [1])
        return [0.0]

    messages = [{"role": "user", "content": "Q"}]
    judged([group("A", problem=Problem("", messages, "1", columns={"level": 3}))], None, spy)
    assert seen == {
        "prompts": [messages],
        "completions": [[{"role": "assistant", "content": "A"}]],
        "ids": [[6]],
        "level": [3],
        "step": 0,
    }


def test_an_async_function_works_inside_a_running_loop_as_in_a_notebook():
    async def slow(completions, **kwargs):
        await asyncio.sleep(0)
        return [0.25] * len(completions)

    async def cell():
        return judged([group("1", "2")], "math", slow)

    assert asyncio.run(cell()) == [(True, 1.25), (False, 0.25)]


def test_verls_compute_score_from_a_file_and_its_acc_decides(tmp_path):
    (tmp_path / "verl_style.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    assert (data_source, extra_info) == ('s', {'index': 4})\n"
        "    return {'score': 0.3, 'acc': True} if solution_str == ground_truth else float(solution_str)\n"
    )
    problem = Problem("", "Q", "7", columns={"data_source": "s", "extra_info": {"index": 4}})
    groups = [group("7", "0.9", "1", problem=problem)]
    assert judged(groups, str(tmp_path / "verl_style.py")) == [(True, 0.3), (False, 0.9), (True, 1.0)]
    assert judged(groups, None, f"{tmp_path}/verl_style.py:compute_score=-2") == [
        (None, -0.6),
        (None, -1.8),
        (None, -2),
    ]


def test_none_is_not_zero():
    def picky(completions):
        return [None if "?" in text else 5.0 for text in completions]

    groups = [group("1", "1?"), group("1?", "2?")]
    assert judged(groups, "math", picky) == [(True, 6), (True, None), (True, 1), (False, 0)]
    assert judged(groups[:1], picky) == [(True, 5), (None, None)]
    metrics = rollout_metrics(RewardPipeline(None, (make_reward(picky, None),))(groups))
    assert (metrics["reward"], metrics["unscored"]) == (5, 3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda completions: 1 / 0, r"ZeroDivisionError.*test_rewards.py, line"),
        (lambda completions: [1.0], "returned 1 scores for 2 completions"),
        (lambda completions: 1.0, "returned 1.0 for 2"),
        (lambda completions: ["good", "bad"], "gave the score 'good'"),
        (lambda completions: [float("inf"), 0], "gave the score inf"),
        (lambda completions, level: [0, 0], "missing.*level"),
        ("nowhere.py:f", "names no Python file"),
        (f"{tiny.__file__}:absent", "has no function 'absent'.*has_digit"),
        (f"{tiny.__file__}:has_digit=much", "--reward cannot be"),
    ],
)
def test_a_faulty_function_is_named(function, message):
    with pytest.raises(OffleashError, match=message):
        judged([group("1", "2")], "math", function)


def test_trainer_state_follows_the_run(options):
    seen = {}

    def spy(completions, trainer_state):
        seen[trainer_state.global_step] = (trainer_state.epoch, len(trainer_state.log_history))
        return tiny.has_digit(completions)

    problems = [{"prompt": f"Q{number}"} for number in range(6)]
    offleash.train(
        "grpo", **options | {"data": problems, "verifier": spy, "no_eval": True, "eval_limit": None}
    )
    assert seen == {0: (0, 0), 1: (0.5, 1), 2: (1, 2)}
