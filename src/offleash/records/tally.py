"""Summarising a set of samples: pass@k, the share of each outcome, lengths and rewards."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from offleash.errors import OffleashError
from offleash.records.display import Displayed
from offleash.records.rollout import OUTCOMES

EXACT_K = 256
"""Exact figures go up to this k."""
RARE = 1e-3
"""A problem is rare for a model whose chance of solving it is below this."""


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """Return the probability that k of the samples, drawn without replacement, include a correct one."""
    if not 1 <= k <= samples:
        raise OffleashError(
            f"pass@{k} cannot be estimated from {samples} samples. Draw at least {k} a problem."
        )
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def chance_within(k: int, rate: float) -> float:
    """Return the probability that an event of probability `rate` happens at least once in k draws."""
    return 1.0 if rate >= 1 else -math.expm1(k * math.log1p(-rate))


def known_mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def doubling(limit: int) -> list[int]:
    """Return 1, 2, 4 and so on, ending with `limit` itself."""
    return sorted({min(2**power, limit) for power in range(limit.bit_length() + 1)} - {0})


@dataclass(frozen=True, repr=False)
class Tally(Displayed):
    problems: int
    samples: int
    pass_at_k: dict[int, float]
    """Empty if no sample has a grade."""
    outcomes: dict[str, float]
    """The shares of samples that are correct, wrong, unanswered, truncated and unknown."""
    mean_tokens: float
    mean_reward: float | None = None
    exact_pass_at_k: dict[int, float] = field(default_factory=dict)
    """Only where a problem's correct completions can be listed, so that pass@k needs no sampling."""
    median_tokens: float = 0.0
    seconds_per_answer: float | None = field(default=None, compare=False)
    """When many are sampled at once, and without grading."""
    measures: dict[str, float] = field(default_factory=dict)
    """Measures of what the verifier misses. Each is a mean over the samples that have it."""

    def sampled_figures(self) -> dict[str, float]:
        """Return the figures that come from the samples, under the names that hooks and trackers get."""
        figures = {f"pass@{k}": value for k, value in self.pass_at_k.items()} | self.outcomes | self.measures
        reward = {} if self.mean_reward is None else {"reward": self.mean_reward}
        return figures | reward | {"mean_tokens": self.mean_tokens}

    def summary(self) -> list[tuple[str, object]]:
        return [
            ("samples", f"{self.samples:,} of {self.problems:,} problems"),
            ("figures", self.headline),
            ("mean tokens", f"{self.mean_tokens:.1f}"),
        ]

    @property
    def headline(self) -> str:
        """Return pass@1 and the largest pass@k in a few words, or else the mean reward."""
        curve = self.exact_pass_at_k or self.pass_at_k
        if not curve:
            return "not graded" if self.mean_reward is None else f"reward {self.mean_reward:.3f}"
        ends = ", ".join(f"pass@{k} {curve[k]:.1%}" for k in sorted({1, max(curve)}))
        return f"exact {ends}" if self.exact_pass_at_k else ends


def tally(rows: Iterable[Mapping[str, Any]]) -> Tally:
    """Summarise rows that `eval` wrote. A sample whose grade is unknown is left out of pass@k."""
    grades: defaultdict[str, Counter[bool | None]] = defaultdict(Counter)
    outcomes: Counter[str] = Counter()
    tokens, rewards, exact = [], [], {}
    measures: defaultdict[str, list[float]] = defaultdict(list)
    for row in rows:
        # In an earlier release's samples, the column may be the user's own.
        if isinstance(row.get("measures"), dict):
            for name, value in row["measures"].items():
                if isinstance(value, int | float):
                    measures[name].append(value)
        grades[row["id"]][row["correct"]] += 1
        outcomes[row["outcome"]] += 1
        tokens.append(row["tokens"])
        if row.get("reward") is not None:
            rewards.append(row["reward"])
        if "solution_probabilities" in row:
            exact[row["id"]] = row["success_probability"]
    counts = [(graded, grade[True]) for grade in grades.values() if (graded := grade[True] + grade[False])]
    ks = doubling(min((graded for graded, _ in counts), default=0))
    samples = outcomes.total()
    return Tally(
        problems=len(grades),
        samples=samples,
        pass_at_k={k: math.fsum(pass_at_k(*count, k) for count in counts) / len(counts) for k in ks},
        outcomes={outcome: outcomes[outcome] / max(samples, 1) for outcome in OUTCOMES},
        mean_tokens=sum(tokens) / max(samples, 1),
        median_tokens=statistics.median(tokens or [0]),
        measures={name: statistics.fmean(values) for name, values in measures.items()},
        mean_reward=math.fsum(rewards) / len(rewards) if rewards else None,
        exact_pass_at_k={
            k: math.fsum(chance_within(k, rate) for rate in exact.values()) / len(exact)
            for k in (doubling(max([EXACT_K, *ks])) if exact else ())
        },
    )


def dropped_counts(metrics: Mapping[str, Any]) -> dict[str, int]:
    prefix = "pool/dropped/"
    return {name.removeprefix(prefix): count for name, count in metrics.items() if name.startswith(prefix)}
