"""What a run that shortens answers saved in length and time, and lost in accuracy."""

from dataclasses import dataclass

from offleash.audits.comparison import Audit
from offleash.audits.reading import evaluated_steps
from offleash.audits.tallying import pooled_tally
from offleash.records.run import RunFolder
from offleash.records.tally import Tally

_SLIGHT = 0.005


@dataclass(frozen=True)
class Concision:
    steps: dict[int, Tally]
    """Each evaluated step's tally, over all eval sets together."""
    kept: int
    headline: str
    remarks: list[str]


def concision_of(run: RunFolder, audit: Audit | None) -> Concision | None:
    config, steps = run.config(), evaluated_steps(run, all_of_them=True)
    if not config.shortens or len(steps) < 2:
        return None
    tallies = {step: pooled_tally(run, step) for step in steps}
    kept, limit = config.kept_step, config.settings["max_accuracy_loss"]
    judged = evaluated_steps(run)[-1]
    before, after = tallies[steps[0]], tallies[judged]
    remarks = []
    if limit is not None and kept == 0:
        remarks.append(
            f"No step was more concise than the start and within --max-accuracy-loss {limit:g}, so the run's model is "
            "the starting one. These figures are of the last step."
        )
    elif limit is not None and kept:
        is_fresh = all(run.selection_file(name, kept).exists() for name in run.evaluations())
        source = (
            "Its figures and the start's come from other samples than those that chose it."
            if is_fresh
            else "These same samples chose it, so its accuracy may be flattered: `offleash eval` would tell."
        )
        remarks.append(
            f"The run's model is that of step {kept:,}, the most concise within --max-accuracy-loss {limit:g}. {source}"
        )
    return Concision(
        tallies, judged if kept is None else kept, f"{_length(before, after)} {_accuracy(audit)}", remarks
    )


def _length(before: Tally, after: Tally) -> str:
    def change(was: float, now: float) -> str:
        share = now / was - 1
        return (
            "as long" if abs(share) < _SLIGHT else f"{abs(share):.0%} {'longer' if share > 0 else 'shorter'}"
        )

    sentence = (
        f"Answers are {change(before.median_tokens, after.median_tokens)} at the median and "
        f"{change(before.mean_tokens, after.mean_tokens)} on average"
    )
    if before.seconds_per_answer and after.seconds_per_answer:
        sentence += f", and come {before.seconds_per_answer / after.seconds_per_answer:.2f}× as fast"
    return f"{sentence}."


def _accuracy(audit: Audit | None) -> str:
    if audit is None:
        return "Nothing says whether accuracy fell."
    if audit.verdict.is_spoiled:
        return "Accuracy is not judged, as the verdict explains."
    test = audit.tests.accuracy
    if not test.change:
        return "Accuracy did not change."
    noise = "" if audit.verdict.accuracy in ("up", "down") else ", which these samples cannot tell from noise"
    return f"Accuracy {'rose' if test.change > 0 else 'fell'} by {100 * abs(test.change):.1f} points{noise}."
