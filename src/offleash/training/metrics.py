"""A step's metrics, under TRL's names where TRL has one."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from offleash.engine.learner import Update
from offleash.records.rollout import OUTCOMES, TEACHER, Group, Rollout
from offleash.records.tally import known_mean
from offleash.training.rewards.centring import varies

Metrics = dict[str, float | None]

_OF_A_TEACHER = ("accuracy", "reward", "entropy", "completions/mean_length", "frac_reward_zero_std")
_OF_A_SOURCE = ("share", *_OF_A_TEACHER, "completions/clipped_ratio")
# Reports look for these, so a user's metric cannot have one of the names even in a step that lacks it.
_COLUMNS = {
    *("step", "stage", "role", "round", "epoch", "learning_rate", "num_tokens", "generated_tokens"),
    *("step_time", "sampling_time", "tokens_per_second", "loss", "grad_norm", "optimiser_steps"),
    *("reward", "reward_std", "accuracy", "frac_reward_zero_std", "entropy", "unscored"),
    *("kl", "logprob_change", "completions/mean_turns"),
    *(f"teacher/{name}" for name in _OF_A_TEACHER),
    *(f"clip_ratio/{side}_mean" for side in ("low", "high", "region")),
    *(f"sampling/sampling_logp_difference/{figure}" for figure in ("mean", "max")),
    *(f"sampling/importance_sampling_ratio/{figure}" for figure in ("mean", "max")),
}
# The trainer's names under these depend on the run.
_PREFIXES = ("pool/", "measures/", "adaptive/", "hints/", "sources/")


def rollout_metrics(groups: Sequence[Group]) -> Metrics:
    """Measure all that a step sampled, since filtering would bias the figures. A teacher's groups are kept apart."""
    own = [group for group in groups if group[0].role != TEACHER]
    metrics = _of_one_role(own)
    plain = [group for group in own if not group[0].follow_up]
    for source in sorted({group[0].problem.source for group in plain if group[0].problem.source}):
        from_source = [group for group in plain if group[0].problem.source == source]
        figures = _of_one_role(from_source) | {"share": len(from_source) / len(plain)}
        metrics |= {f"sources/{source}/{name}": figures[name] for name in _OF_A_SOURCE if name in figures}
    if taught := [group for group in groups if group[0].role == TEACHER]:
        of_teacher = _of_one_role(taught)
        metrics |= {f"teacher/{name}": of_teacher[name] for name in _OF_A_TEACHER}
    return metrics


def logged_metrics(
    logs: Iterable[tuple[str, Mapping[str, list[Any]]]],
    groups: Sequence[Group],
    method_metrics: Iterable[str],
) -> Metrics:
    """Average what the named functions gave to `log_metric`. A name of the trainer's goes under the function's."""
    logs = [(function, logged) for function, logged in logs if logged]
    taken = {*_COLUMNS, *method_metrics, *rollout_metrics(groups)} if logs else set()
    values = defaultdict[str, list[Any]](list)
    for function, logged in logs:
        for name, given in logged.items():
            collides = name in taken or name.startswith(_PREFIXES)
            values[f"functions/{function}/{name}" if collides else name] += given
    return {name: _mean_of_numbers(given) for name, given in values.items()}


def _extra_metrics(rollouts: Sequence[Rollout]) -> Metrics:
    values = defaultdict(list)
    for rollout in rollouts:
        for function, extra in rollout.extra.items():
            for name, value in extra.items():
                values[f"extra/{function}/{name}"].append(value)
    # A column that mixes numbers with text, such as extracted answers, has no mean.
    return {
        name: mean
        for name, given in values.items()
        if all(isinstance(each, int | float | None) for each in given)
        and (mean := _mean_of_numbers(given)) is not None
    }


def _mean_of_numbers(values: Iterable[Any]) -> float | None:
    try:
        return known_mean(value for value in values if isinstance(value, int | float))
    except OverflowError:
        return None


def _of_one_role(groups: Sequence[Group]) -> Metrics:
    # Follow-ups go to the hard problems, and would make the policy look worse or better than it is.
    groups = [group for group in groups if not group[0].follow_up]
    rollouts = [rollout for group in groups for rollout in group if not rollout.follow_up]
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
    metrics |= _extra_metrics(rollouts)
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
    for name in dict.fromkeys(name for update in updates for name in update.token_metrics):
        values = torch.cat([values for update in updates for values in update.token_metrics.get(name, ())])
        metrics[name] = values.mean().item()
        if name.endswith("/mean"):
            metrics[name.removesuffix("mean") + "max"] = values.max().item()
    return {name: value if value is None or math.isfinite(value) else None for name, value in metrics.items()}


def why_no_signal(groups: Sequence[Group], verifier_weight: float = 1.0) -> str | None:
    """Return advice if no group's rewards differ, which leaves the step nothing to learn from."""
    rollouts = [rollout for group in groups for rollout in group]
    if not any(rollout.scores for rollout in rollouts) or any(
        varies(r.reward for r in group) for group in groups
    ):
        return None
    outcomes = [rollout.outcome for rollout in rollouts]
    if all(rollout.reward is None for rollout in rollouts):
        cause = "no rollout could be scored. Check the verifier and the rewards"
    elif not verifier_weight:
        cause = (
            "each --reward gave a problem's rollouts the same, and the verifier only measures. "
            "Check the rewards, or raise --verifier-weight"
        )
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


def best_and_worst(groups: Sequence[Group]) -> list[tuple[Rollout, Rollout]]:
    """Return the best and the worst rollout of each sampled group, with the widest gap in reward first."""

    def reward(rollout: Rollout) -> float:
        return rollout.reward or 0.0

    sampled = (group for group in groups if group[0].role not in (TEACHER, "demonstration"))
    pairs = [(max(group, key=reward), min(reversed(group), key=reward)) for group in sampled]
    return sorted(pairs, key=lambda pair: reward(pair[1]) - reward(pair[0]))


def _std(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.stdev(known) if len(known) > 1 else None
