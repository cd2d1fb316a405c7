"""Checking a resumed run for changes to the built-in rules for grading and for overthinking."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from offleash.errors import OffleashError
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder
from offleash.training.plan import Plan
from offleash.training.progress import Progress
from offleash.training.regrading import regraded
from offleash.training.rewards.base import Reward, RewardMaker, factor_of

_ROLLOUTS_TRIED = 2000


def rules_of(plan: Plan) -> dict[str, int]:
    """Return the version of each set of built-in rules that the run trains by."""
    verifier = plan.task.pipeline.verifier
    rules = {f"the {each.name} verifier": each.rules_version for each in verifier.parts} if verifier else {}
    return rules | plan.setup.rule_versions


def check_rules(run: RunFolder, earlier: Mapping[str, Any], plan: Plan, progress: Progress) -> None:
    """Refuse to resume if the current rules would score the run's latest rollouts differently."""
    before = earlier.get("rules", {})
    changed = " and ".join(name for name, version in rules_of(plan).items() if before.get(name, 1) != version)
    if not changed:
        return
    problems = {problem.id: problem for problem in plan.task.problems}
    logged = (row for row in whole_rows(run.rollouts_file) if row["scores"] and row["id"] in problems)
    rows = [] if plan.settings.regrade else list(deque(logged, maxlen=_ROLLOUTS_TRIED))
    differing = 0
    for row, rollout in zip(rows, regraded(rows, problems, plan.task), strict=True):
        penalties = (each for each in _penalties(plan) if each.name in row["scores"])
        scored_alike = all([row["scores"][each.name]] == each.score([(rollout,)]) for each in penalties)
        differing += rollout.correct != row["correct"] or not scored_alike
    if differing:
        raise OffleashError(
            f"{run.path} cannot be resumed as it began: the rules of {changed} have been corrected, and "
            f"{differing:,} of its latest {len(rows):,} rollouts now score otherwise. "
            "Give --regrade to go on under today's rules, or another --out."
        )
    same = " They score its latest rollouts as before." if rows else ""
    progress.note(
        f"The rules of {changed} have been corrected since the run began, and apply from here on.{same}"
    )


def _penalties(plan: Plan) -> list[Reward]:
    """Return the rewards that scale by fixed rules, since a logged rollout can be scored by those again."""
    rewards = (reward for span in plan.timeline.stages for reward in span.stage.rewards)
    return [reward for reward in rewards if not isinstance(reward, RewardMaker) and factor_of(reward)]
