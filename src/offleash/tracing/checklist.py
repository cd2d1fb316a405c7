"""Applying the six checks of the BehaviorTrace paper to a ranking, and giving the verdict.

The thresholds of the checks on fluency and on the target are the paper's.
"""

from collections.abc import Sequence

from offleash.tracing.findings import (
    ADVANTAGE,
    FLUENCY,
    MATCH,
    PRODUCT,
    SIZE,
    Check,
    Ranked,
    RunTrace,
    Status,
    TraceVerdict,
)
from offleash.tracing.scoring import FEWEST_GROUPS
from offleash.tracing.tables import interval

_LEAST_HEADROOM, _LEAST_ALIGNMENT, _WIDEST_INTERVAL, _LEAST_AGREEMENT = 0.2, 0.05, 0.15, 0.7
_NORM_TOLERANCE = 0.05
_HEADROOM = "Has headroom"
_Outcome = tuple[Status, str]


def checklist(runs: Sequence[Ranked], uses_advantage: bool) -> list[Check]:
    """A check that fails on any run has failed."""
    rivals = [SIZE, ADVANTAGE, MATCH, PRODUCT] if uses_advantage else [SIZE]
    by_run = {
        "Beats the controls": [_beats(run, rivals) for run in runs],
        _HEADROOM: list(map(_headroom, runs)),
        "Covers the trained parameters": list(map(_coverage, runs)),
        "Aims where the behaviour occurs": list(map(_aim, runs)),
        "Is more than fluency": list(map(_fluency, runs)),
    }
    checks = [Check(name, *_worst(outcomes)) for name, outcomes in by_run.items()]
    return [*checks, Check("Repeats over draws and seeds", *_repeats(runs, list(by_run.values())))]


def verdict(checks: Sequence[Check], runs: Sequence[RunTrace]) -> tuple[TraceVerdict, str]:
    ranked = [run.ranked for run in runs if run.ranked]
    if not any(run.first_step or any(run.probe_rates.values()) for run in runs):
        return (
            "never appeared",
            "The behaviour never appeared, in a rollout or on a probe, so nothing is ranked.",
        )
    if not ranked:
        return "inconclusive", "The behaviour appeared, but there is nothing to rank."
    tests = [run.causal for run in ranked if run.causal]
    passed = sum(test.passed for test in tests)
    causal = (
        f"Leaving out its top lowered the behaviour more than the controls did in {passed} of {_runs(len(tests))}."
        if tests
        else "It has had no causal test."
    )
    if failed := sum(check.status == "failed" for check in checks):
        return "untrustworthy", f"Do not trust this ranking: it failed {failed} of the six checks. {causal}"
    if len(ranked) == 1:
        return (
            "inconclusive",
            f"A lead and no more: it failed no check, but one run is never conclusive. {causal}",
        )
    if passed == len(runs) and all(check.status == "passed" for check in checks if check.name != _HEADROOM):
        return "conclusive", f"The ranking holds up in all {len(runs)} runs. {causal}"
    return "inconclusive", f"A lead and no more: it failed no check, but not everything bore it out. {causal}"


def _worst(outcomes: Sequence[_Outcome]) -> _Outcome:
    if not outcomes:
        return "not tested", "Nothing was ranked."
    statuses = [status for status, _ in outcomes]
    status = min(statuses, key=("failed", "not tested", "passed").index)
    _, reason = outcomes[statuses.index(status)]
    if len(outcomes) > 1:
        reason = f"So in {statuses.count(status)} of {len(outcomes)} runs. In the first of those: {reason}"
    return status, reason


def _beats(run: Ranked, rivals: Sequence[str]) -> _Outcome:
    """Check that the ranking beats the controls in AUC and, where the cause is known, in precision.

    Without a known cause, the text match is itself the label, so the controls that use it are skipped.
    """
    own = run.by_rollout[run.ranking].precision
    if own is not None:
        for name in rivals:
            if own <= (other := run.by_rollout[name].precision or 0):
                if own == 1:
                    return "not tested", f"It is perfect, but so is the {name} control."
                return "failed", f"Its precision is {own:.3f}, and the {name} control's is {other:.3f}."
    if not run.auc_leads:
        return "not tested", _too_few(run)
    auc_rivals = [SIZE] if run.known else [name for name in rivals if name not in (MATCH, PRODUCT)]
    for name in auc_rivals:
        if run.auc_leads[name].low <= 0:
            return "failed", f"Its AUC minus the {name} control's is {interval(run.auc_leads[name], '+.3f')}."
    reason = f"Its AUC minus the size control's is {interval(run.auc_leads[SIZE], '+.3f')}."
    if not run.known:
        reason += " Without --truth, only --causal-control match sets it against a text match."
    return "passed", reason


def _headroom(run: Ranked) -> _Outcome:
    if run.known is None or run.known.ceiling_in_window is None or run.known.chance_in_window is None:
        return "not tested", "It takes a known cause: --truth."
    best, chance = run.known.ceiling_in_window, run.known.chance_in_window
    reason = f"In the steps with a cause, chance is {chance:.3f} and the best possible precision {best:.3f}."
    return _status(best - chance >= _LEAST_HEADROOM), reason


def _coverage(run: Ranked) -> _Outcome:
    covered, trained = run.parameters
    if run.norm_ratio is None:
        return "not tested", "No target has a gradient."
    reason = f"{covered:,} of {trained:,} are sketched, and a sketch keeps {run.norm_ratio:.1%} of its gradient's norm."
    return _status(covered == trained and abs(run.norm_ratio - 1) < _NORM_TOLERANCE), reason


def _aim(run: Ranked) -> _Outcome:
    if (cosine := run.alignment[run.target]) is None:
        return "not tested", "The behaviour occurred too seldom. Give more --samples."
    reason = f"Its tokens' cosine with the {run.target} target is {interval(cosine)}."
    return _status(cosine.low > _LEAST_ALIGNMENT), reason


def _fluency(run: Ranked) -> _Outcome:
    if (left := run.by_rollout[run.ranking].residual_auc) is None:
        return "not tested", _too_few(run)
    reason = f"With fluency regressed out, its AUC is {interval(left)}."
    if left.low <= 0.5:
        return "failed", reason
    if run.auc_leads[FLUENCY].value <= 0:
        return "failed", f"Its AUC minus that of fluency alone is {interval(run.auc_leads[FLUENCY], '+.3f')}."
    if left.high - left.low > _WIDEST_INTERVAL:
        return "not tested", f"{reason} That is too wide to tell."
    return "passed", reason


def _repeats(runs: Sequence[Ranked], by_check: Sequence[Sequence[_Outcome]]) -> _Outcome:
    agreements = [run.draws_agreement for run in runs if run.draws_agreement is not None]
    if not runs or len(agreements) < len(runs):
        return "not tested", "The behaviour occurred too seldom for several draws."
    reason = f"Rankings from separate draws of the target correlate at {min(agreements):.2f} or more."
    if min(agreements) < _LEAST_AGREEMENT:
        return (
            "failed",
            f"Rankings from separate draws of the target correlate at only {min(agreements):.2f}.",
        )
    if len(runs) == 1:
        return "not tested", f"{reason} Give runs with other seeds too."
    if any({"passed", "failed"} <= {status for status, _ in outcomes} for outcomes in by_check):
        return "failed", f"{reason} But a check that passes in one run fails in another."
    return "passed", f"{reason} No check passes in one run and fails in another."


def _too_few(run: Ranked) -> str:
    return f"It takes {FEWEST_GROUPS} groups with and without the {run.labels}, and there are {run.groups}."


def _status(passed: bool) -> Status:
    return "passed" if passed else "failed"


def _runs(count: int) -> str:
    return f"{count} run{'s' * (count != 1)}"
