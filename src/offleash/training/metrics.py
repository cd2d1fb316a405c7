"""A step's row of metrics, under TRL's names where TRL has one."""

import math
import statistics
from collections.abc import Iterable, Sequence

import torch

from offleash.engine.learner import Update
from offleash.records.rollout import OUTCOMES, TEACHER, Group
from offleash.records.tally import known_mean
from offleash.training.advantages import varies

Metrics = dict[str, float | None]

_OF_A_TEACHER = ("accuracy", "reward", "entropy", "completions/mean_length", "frac_reward_zero_std")


def rollout_metrics(groups: Sequence[Group]) -> Metrics:
    """Of all that a step drew, since a stage that filters its groups would bias them. A teacher's go apart."""
    metrics = _of_one_role([group for group in groups if group[0].role != TEACHER])
    if taught := [group for group in groups if group[0].role == TEACHER]:
        of_teacher = _of_one_role(taught)
        metrics |= {f"teacher/{name}": of_teacher[name] for name in _OF_A_TEACHER}
    return metrics


def guidance_metrics(groups: Sequence[Group]) -> Metrics:
    """Each KL is in nats a token, on the tokens of the role that it names first."""
    rollouts = [rollout for group in groups for rollout in group]
    of_student, of_teacher = (
        [delta for each in rollouts if (each.role == TEACHER) == teaching for delta in each.guidance or ()]
        for teaching in (False, True)
    )
    metrics: Metrics = {"kl/student_to_teacher": known_mean(-delta for delta in of_student)}
    return metrics | ({"kl/teacher_to_student": known_mean(of_teacher)} if of_teacher else {})


def _of_one_role(groups: Sequence[Group]) -> Metrics:
    rollouts = [rollout for group in groups for rollout in group]
    metrics: Metrics = {"completions/clipped_ratio": known_mean(rollout.truncated for rollout in rollouts)}
    for kind, counted in (
        ("length", rollouts),
        ("terminated_length", [r for r in rollouts if not r.truncated]),
    ):
        lengths = [rollout.length for rollout in counted]
        metrics[f"completions/mean_{kind}"] = known_mean(lengths)
        metrics[f"completions/min_{kind}"] = min(lengths, default=None)
        metrics[f"completions/max_{kind}"] = max(lengths, default=None)
    if any(rollout.history for rollout in rollouts):
        metrics["completions/mean_turns"] = known_mean(len(rollout.replies) for rollout in rollouts)
    if not any(rollout.scores for rollout in rollouts):
        return metrics
    for name in rollouts[0].scores:
        scores = [rollout.scores[name] for rollout in rollouts]
        metrics |= {f"rewards/{name}/mean": known_mean(scores), f"rewards/{name}/std": _std(scores)}
    for name in dict.fromkeys(name for rollout in rollouts for name in rollout.measures):
        metrics[f"measures/{name}"] = known_mean(rollout.measures.get(name) for rollout in rollouts)
    rewards = [rollout.reward for rollout in rollouts]
    return {
        "reward": known_mean(rewards),
        "reward_std": _std(rewards),
        "accuracy": known_mean(rollout.correct for rollout in rollouts),
        "frac_reward_zero_std": known_mean(
            not varies(rollout.reward for rollout in group) for group in groups
        ),
        "entropy": known_mean(rollout.entropy for rollout in rollouts),
        "unscored": rewards.count(None),
        **{
            f"outcomes/{outcome}": known_mean(rollout.outcome == outcome for rollout in rollouts)
            for outcome in OUTCOMES
        },
        **metrics,
    }


def update_metrics(updates: Sequence[Update]) -> Metrics:
    metrics: Metrics = {
        "loss": known_mean(update.loss for update in updates),
        "grad_norm": known_mean(update.grad_norm for update in updates),
        "optimiser_steps": sum(update.applied for update in updates),
    }
    for name in dict.fromkeys(name for update in updates for name in update.readings):
        values = torch.cat([values for update in updates for values in update.readings.get(name, ())])
        metrics[name] = values.mean().item()
        if name.endswith("/mean"):
            metrics[name.removesuffix("mean") + "max"] = values.max().item()
    return {name: value if value is None or math.isfinite(value) else None for name, value in metrics.items()}


def why_no_signal(groups: Sequence[Group]) -> str | None:
    """Advice for a step whose groups are all flat, which is why a loss is 0."""
    rollouts = [rollout for group in groups for rollout in group]
    if not any(rollout.scores for rollout in rollouts) or any(
        varies(r.reward for r in group) for group in groups
    ):
        return None
    outcomes = [rollout.outcome for rollout in rollouts]
    if all(rollout.reward is None for rollout in rollouts):
        cause = "no rollout could be scored. Check the verifier and the rewards"
    elif set(outcomes) == {"correct"}:
        cause = "every answer was right. Harder problems would help"
    elif "correct" in outcomes or "unknown" in outcomes:
        cause = (
            "the rollouts of each problem earned the same. A larger --group-size or --temperature would help"
        )
    else:
        cause = {
            "truncated": "most completions were cut off and none was right. Raise --max-new-tokens",
            "unanswered": "most completions gave no answer and none was right. Say how to answer with --instruction",
            "wrong": "every answer was wrong. Check a gold with --dry-run, or start with easier problems or sft",
        }[statistics.mode(outcomes)]
    return f"A step had nothing to learn from: {cause}."


def _std(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(known) > 1 else None
