"""Scoring rollouts. The verifier alone decides what is correct, and rewards add to its score or scale it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verdict, Verifier
from offleash.grading.verifiers.functions import FunctionVerifier, Score, UserFunction
from offleash.records.problem import Problem
from offleash.records.rollout import HACK_RATE, TRUE_ACCURACY, Group, Rollout
from offleash.records.seeds import digest
from offleash.training.rewards.base import Reward, attempt_of, scale_of
from offleash.training.rewards.centring import centred
from offleash.training.rewards.functions import FunctionReward


@dataclass(frozen=True)
class RewardPipeline:
    """Calling the pipeline on groups returns them with their verdicts, scores and total rewards."""

    verifier: Verifier | None
    rewards: tuple[Reward, ...] = ()
    wrong: float = 0.0
    """A wrong answer earns this, where a right one earns 1."""
    pass_or_fail: bool = False
    """If set, that holds even for a verifier with scores of its own."""
    true_check: Verifier | None = None
    verifier_weight: float = 1.0
    """At 0 the verifier only measures."""
    normalises_each: bool = False
    """A stage's objective then gets the totals of `normalised`, while the logs keep the plain ones."""

    def __post_init__(self) -> None:
        names = [part.name for part in (self.verifier, *self.rewards) if part]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise OffleashError(
                f"Two rewards are called {repeated[0]}. Rename one, as the metrics go by name."
            )

    @property
    def functions(self) -> list[UserFunction]:
        verifiers = (part for each in (self.verifier, self.true_check) if each for part in each.parts)
        parts = (*verifiers, *self.rewards)
        return [part.function for part in parts if isinstance(part, FunctionVerifier | FunctionReward)]

    def graded_by(self, problem: Problem) -> dict[str, str]:
        """Return a fingerprint of each thing that decides what a sample of this problem is given."""
        fingerprints = {}
        if self.verifier:
            fingerprints["verifier"] = self.verifier.fingerprint
            fingerprints["problem"] = digest(
                problem.answer, problem.columns if self.verifier.reads_columns else None
            )
        if self.true_check:
            fingerprints["true_check"] = self.true_check.fingerprint
        if functions := [each for each in self.rewards if isinstance(each, FunctionReward)]:
            fingerprints["rewards"] = digest([(each.function.fingerprint, each.weight) for each in functions])
        # With tools, a TRL function reads the same replies in another form.
        for name, parts in (
            ("verifier", [self.verifier]),
            ("true_check", [self.true_check]),
            ("rewards", functions),
        ):
            if any(
                isinstance(part, FunctionVerifier | FunctionReward) and part.function.sees_tool_calls(problem)
                for part in parts
            ):
                fingerprints[name] = digest(fingerprints[name], "tool_calls")
        return fingerprints

    def reward_columns(self, rollout: Rollout) -> dict[str, Any]:
        """Return a sample's total reward, and each function's own score if there are several."""
        columns: dict[str, Any] = {"reward": rollout.reward} if self.rewards else {}
        return columns | ({"reward_scores": dict(rollout.scores)} if len(self.rewards) > 1 else {})

    def __call__(self, groups: Sequence[Group]) -> list[Group]:
        rollouts = [rollout for group in groups for rollout in group]
        if self.verifier:
            attempts = [attempt_of(rollout) for rollout in rollouts]
            verdicts = self.verifier.verify(attempts)
            if self.true_check:
                truths, name = self.true_check.verify(attempts), self.true_check.name
                verdicts = list(map(_with_truth, verdicts, truths))
                rollouts = [
                    _with_extra(rollout, name, truth.extra)
                    for rollout, truth in zip(rollouts, truths, strict=True)
                ]
            rollouts = [
                self._verified(*pair, self.verifier.name) for pair in zip(rollouts, verdicts, strict=True)
            ]
        for reward in self.rewards:
            scores = _scores(reward, list(_regrouped(rollouts, groups)))
            rollouts = [
                replace(
                    _with_extra(rollout, reward.name, score.extra),
                    scores={**rollout.scores, reward.name: score.value},
                )
                for rollout, score in zip(rollouts, scores, strict=True)
            ]
        return [self.totalled(group) for group in _regrouped(rollouts, groups)]

    def _verified(self, rollout: Rollout, verdict: Verdict, name: str) -> Rollout:
        score, measures = None if self.pass_or_fail else verdict.score, dict(verdict.measures)
        if TRUE_ACCURACY in measures and verdict.correct is not None:
            measures[HACK_RATE] = float(verdict.correct and not measures[TRUE_ACCURACY])
        if score is None and verdict.correct is not None:
            score = 1.0 if verdict.correct else self.wrong
        return replace(
            _with_extra(rollout, name, verdict.extra),
            correct=verdict.correct,
            extracted=verdict.extracted,
            feedback=verdict.feedback,
            scores={name: score},
            measures=measures,
        )

    def totalled(self, group: Group) -> Group:
        """Add up the scores. A reward that scores none of a group is left out, and any other gap leaves no total."""
        weights = self._weights(group)

        def total(rollout: Rollout) -> float | None:
            scores = self._scaled_scores(rollout, weights)
            return math.fsum(weights[name] * score for name, score in scores.items()) if scores else None

        return tuple(replace(rollout, reward=total(rollout)) for rollout in group)

    def normalised(self, group: Group) -> Group:
        """Return the group with totals in which each score was first standardised within the group."""
        scored = [rollout for rollout in group if rollout.reward is not None]
        if not (self.normalises_each and scored):
            return group
        weights = self._weights(group)
        scores = [self._scaled_scores(rollout, weights) for rollout in scored]
        weighted = [
            [weight * value for value in centred([each[name] for each in scores], by_std=True)]
            for name, weight in weights.items()
        ]
        totals = {rollout.key: math.fsum(parts) for rollout, *parts in zip(scored, *weighted, strict=True)}
        return tuple(replace(rollout, reward=totals.get(rollout.key)) for rollout in group)

    def _weights(self, group: Group) -> dict[str, float]:
        """Return the weight of each score that is added in this group. The verifier's comes first."""
        weights = {self.verifier.name: self.verifier_weight} if self.verifier and self.verifier_weight else {}
        for reward in self.rewards:
            if not scale_of(reward) and any(rollout.scores[reward.name] is not None for rollout in group):
                weights[reward.name] = reward.weight
        return weights

    def _scaled_scores(self, rollout: Rollout, names: Collection[str]) -> dict[str, float]:
        """Return those scores, the verifier's scaled by the rewards that do so, or nothing if any is missing."""
        scores = {name: score for name in names if (score := rollout.scores[name]) is not None}
        if not scores or len(scores) < len(names):
            return {}
        of_verifier = next(iter(scores))
        for reward in self.rewards if rollout.correct else ():
            if scale := scale_of(reward):
                if (score := rollout.scores[reward.name]) is None:
                    return {}
                scores[of_verifier] *= scale(score) if scores[of_verifier] > 0 else 1
        return scores


def _scores(reward: Reward, groups: Sequence[Group]) -> list[Score]:
    if isinstance(reward, FunctionReward):
        return reward.results(groups)
    return [Score(value) for value in reward.score(groups)]


def _with_extra(rollout: Rollout, name: str, extra: Mapping[str, Any]) -> Rollout:
    return replace(rollout, extra={**rollout.extra, name: extra}) if extra else rollout


def _with_truth(verdict: Verdict, truth: Verdict) -> Verdict:
    known = {name: value for name, value in verdict.measures.items() if name != TRUE_ACCURACY}
    return replace(
        verdict, measures=known | ({} if truth.correct is None else {TRUE_ACCURACY: float(truth.correct)})
    )


def _regrouped(rollouts: Iterable[Rollout], like: Sequence[Group]) -> Iterator[Group]:
    remaining = iter(rollouts)
    return (tuple(islice(remaining, len(group))) for group in like)
