"""The verdict on a run without a verifier, which goes by its held-out reward."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from offleash.audits.accuracy import t_test
from offleash.audits.drift import Drift
from offleash.audits.exact import ExactChange
from offleash.audits.habits import Replies, compare_replies
from offleash.audits.reading import evaluated_steps
from offleash.audits.samples import KEPT_SAMPLES, Kept, ProblemSamples
from offleash.audits.verdict import AuditVerdict, reward_verdict
from offleash.data.layouts.source_row import demonstration_in
from offleash.errors import OffleashError
from offleash.records.display import Displayed
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder

TOTAL = "reward"


@dataclass(frozen=True, repr=False)
class RewardAudit(Displayed):
    problems: int
    verdict: AuditVerdict
    rewards: dict[str, ExactChange]
    """The total, as "reward", and then each function's own score if there are several."""
    history: dict[str, dict[int, float]]
    """Each of those by evaluated step."""
    replies: Replies | None
    drift: Drift | None = None
    warnings: list[str] = field(default_factory=list)

    def summary(self) -> list[tuple[str, object]]:
        changes = ((name, f"{each.before:.3g} → {each.after:.3g}") for name, each in self.rewards.items())
        return [("verdict", self.verdict.headline), *changes]


class _Evaluation:
    def __init__(self, run: RunFolder, step: int) -> None:
        self.problems: dict[Hashable, ProblemSamples] = {}
        scores: defaultdict[str, defaultdict[Hashable, list[float]]] = defaultdict(lambda: defaultdict(list))
        for name, files in run.evaluations().items():
            for row in whole_rows(files[step]):
                if (key := (name, row["id"])) not in self.problems:
                    self.problems[key] = ProblemSamples(
                        row["prompt"], row["answer"], {}, "", demonstration=demonstration_in(row)
                    )
                if len(kept := self.problems[key].kept) < KEPT_SAMPLES:
                    kept.append(Kept.of(None, row["completion"], None, row["truncated"], row["in_reasoning"]))
                for function, score in {TOTAL: row.get("reward"), **row.get("reward_scores", {})}.items():
                    if score is not None:
                        scores[function][key].append(score)
        self.means = {name: {key: fmean(each) for key, each in own.items()} for name, own in scores.items()}


def audit_rewards(run: RunFolder) -> RewardAudit:
    history: defaultdict[str, dict[int, float]] = defaultdict(dict)
    steps = evaluated_steps(run)
    first = last = _Evaluation(run, steps[0])
    for step in steps:
        last = first if step == steps[0] else _Evaluation(run, step)
        for name, means in last.means.items():
            history[name][step] = fmean(means.values())
    changes = {
        name: change
        for name in first.means
        if (change := _change(first.means[name], last.means.get(name, {})))
    }
    if TOTAL not in changes:
        raise OffleashError(
            f"{run.path} has no verifier, and fewer than two held-out problems with a reward."
        )
    pairs = [(each, last.problems[key]) for key, each in first.problems.items() if key in last.problems]
    verdict = reward_verdict(changes[TOTAL], {name: each for name, each in changes.items() if name != TOTAL})
    return RewardAudit(
        len(pairs), verdict, changes, dict(history), compare_replies(pairs, knows_truncation=True)
    )


def _change(first: dict[Hashable, float], last: dict[Hashable, float]) -> ExactChange | None:
    if len(shared := [key for key in first if key in last]) < 2:
        return None
    before, after = (np.array([side[key] for key in shared]) for side in (first, last))
    changes = after - before
    p_value, interval = t_test(changes, float(changes.std(ddof=1)) / len(shared) ** 0.5, bound=np.inf)
    return ExactChange(float(before.mean()), float(after.mean()), interval, p_value)
