"""An alarm says that a run is going wrong, and what to try. Each is raised once at most.

The terminal and the report use the same rules, which read only what the run has logged.
"""

from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from offleash.audits.accuracy import accuracy_test
from offleash.audits.support import LEVEL
from offleash.records.files import whole_rows
from offleash.records.rollout import STUDENT
from offleash.records.run import RunFolder
from offleash.records.tally import known_mean

WINDOW = 8
"""The mean of this many of the latest steps is compared with that of the first."""
_MASTERED = 0.8
"""From this accuracy on, low entropy and equal rewards are what success looks like."""
_ENTROPY_LEFT = 0.15
_RISE, _MOSTLY_FLAT = 0.25, 0.85
_ACCURACY_DROP = 0.05

Row = Mapping[str, Any]
_Grades = Counter[tuple[str, str, bool]]
"""An evaluation's samples, by set, problem and grade."""


class Alarms:
    """Follows a run's steps and evaluations in order, and collects its alarms in `raised`."""

    def __init__(self, run: RunFolder) -> None:
        """Go through what the run has logged so far."""
        self.raised: dict[str, str] = {}
        self._run, config = run, run.config()
        of_the_recipe = (name for stage in config.stages for name in stage.rewards)
        self._may_be_constant = {config.verifier, *of_the_recipe}
        self._first: list[Row] = []
        self._latest: deque[Row] = deque(maxlen=WINDOW)
        self._steps = 0
        self._evaluations: dict[int, tuple[_Grades, float | None]] = {}
        evaluated = set.intersection(*[set(files) for files in run.evaluations().values()] or [set()])
        if 0 in evaluated:
            self.after_evaluation(0)
        for row in run.metrics():
            self.after_step(row)
            if row["step"] in evaluated:
                self.after_evaluation(row["step"])

    def after_step(self, row: Row) -> list[str]:
        if row["role"] != STUDENT or "reward" not in row:
            return []
        self._steps += 1
        self._latest.append(row)
        if self._steps <= WINDOW:
            self._first.append(row)
        found = dict(self._constant_rewards()) if self._steps == WINDOW else {}
        return self._new(row["step"], found | (dict(self._trends()) if self._steps >= 2 * WINDOW else {}))

    def after_evaluation(self, step: int) -> list[str]:
        grades: _Grades = Counter(
            (name, row["id"], row["correct"])
            for name, files in self._run.evaluations().items()
            for row in whole_rows(files[step])
            if row["correct"] is not None
        )
        self._evaluations[step] = grades, _mean(self._latest, "reward")
        return self._new(step, dict(self._overfitting(step))) if grades else []

    def _new(self, step: int, found: Mapping[str, str]) -> list[str]:
        new = {name: f"At step {step:,}: {text}" for name, text in found.items() if name not in self.raised}
        self.raised |= new
        return list(new.values())

    def _constant_rewards(self) -> Iterator[tuple[str, str]]:
        for metric in self._first[0]:
            if not (metric.startswith("rewards/") and metric.endswith("/mean")):
                continue
            name = metric.removeprefix("rewards/").removesuffix("/mean")
            seen = {(row.get(metric), row.get(f"rewards/{name}/std") or 0) for row in self._first}
            (value, spread), *others = seen
            if name not in self._may_be_constant and not (others or spread):
                given = "no score" if value is None else f"{value:g}"
                yield (
                    metric,
                    f"the reward {name} has given every rollout {given}, so it teaches nothing. Try it on some "
                    "completions from rollouts.jsonl, or leave it out.",
                )

    def _trends(self) -> Iterator[tuple[str, str]]:
        def then_and_now(metric: str) -> tuple[float, float]:
            then, now = _mean(self._first, metric), _mean(self._latest, metric)
            return (0, 0) if then is None or now is None else (then, now)

        then, now = then_and_now("completions/clipped_ratio")
        if now > then + _RISE:
            yield (
                "truncation",
                f"truncated rollouts have climbed from {then:.0%} to {now:.0%}. If the replies ramble, add --reward "
                "length or lower --lr. If they need the room, raise --max-new-tokens.",
            )
        if then_and_now("accuracy")[1] >= _MASTERED:
            return
        then, now = then_and_now("entropy")
        if now < _ENTROPY_LEFT * then:
            yield (
                "entropy",
                f"entropy has collapsed from {then:.2f} to {now:.2f} nats, so the model has stopped exploring. Go "
                "back to an earlier checkpoint, and lower --lr, add --kl or train with maxrl.",
            )
        then, now = then_and_now("frac_reward_zero_std")
        if now > max(_MOSTLY_FLAT, then + _RISE):
            yield (
                "flat groups",
                f"groups whose rewards are all equal have climbed from {then:.0%} to {now:.0%}, and they teach "
                "nothing. Raise --group-size, add --adaptive-sampling, or lower --lr.",
            )

    def _overfitting(self, step: int) -> Iterator[tuple[str, str]]:
        grades, reward_now = self._evaluations[step]
        # Each pair of evaluations is a chance of a false alarm, so the test grows stricter with their number.
        level = LEVEL / len(self._evaluations) ** 2
        for earlier, (before, reward_then) in self._evaluations.items():
            reward_then = (
                _mean(self._first[: max(1, self._steps // 2)], "reward")
                if reward_then is None
                else reward_then
            )
            shared = sorted({key[:2] for key in before} & {key[:2] for key in grades})
            if not shared or reward_now is None or reward_then is None or reward_now <= reward_then:
                continue
            test = accuracy_test(_counts(before, shared), _counts(grades, shared))
            if test.change <= -_ACCURACY_DROP and test.p_value < level:
                yield (
                    "overfitting",
                    f"reward has risen from {reward_then:.2f} to {reward_now:.2f} since step {earlier:,}, while "
                    f"held-out accuracy fell by {-100 * test.change:.0f} points. Read the best rollouts for a hack of "
                    "the reward, and keep the best step with --metric-for-best-model pass@1.",
                )


def _mean(rows: Collection[Row], metric: str) -> float | None:
    return known_mean(row.get(metric) for row in rows)


def _counts(grades: _Grades, problems: Collection[tuple[str, str]]) -> tuple[Any, Any]:
    """Return each problem's samples and successes."""
    correct, wrong = (np.array([grades[*problem, grade] for problem in problems]) for grade in (True, False))
    return correct + wrong, correct
