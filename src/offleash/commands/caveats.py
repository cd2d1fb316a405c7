"""Finding the caveats of a run or its samples, for every command that judges them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from offleash.audits.alarms import Alarms
from offleash.audits.caveats import Caveat
from offleash.audits.drift import drift_of
from offleash.audits.hacking import hacking, hacking_in_training, hacking_of_the_base, true_measures
from offleash.audits.layout import ReadingOptions
from offleash.audits.reading import evaluated_steps, read_evaluation
from offleash.audits.samples import ProblemSamples, Side
from offleash.methods.registry import METHODS
from offleash.records.run import RunFolder
from offleash.reports.page import RunData

_NOT_TRAINED = Caveat("not trained", "No optimiser step was taken, so the model is unchanged.")
_MAY_BE_TRAINED_ON = Caveat(
    "trained on", "The samples were drawn with --include-trained, so the figures may be training accuracy."
)


def of_samples(
    base: Collection[ProblemSamples], trained: Collection[ProblemSamples], known: Sequence[Caveat] = ()
) -> list[Caveat]:
    """Return what two sides' samples show by themselves, unless the `known` caveats of their runs say it."""
    before, after = true_measures(base), true_measures(trained)
    found = [hacking(before, after) or hacking_of_the_base(before, after)]
    if any(each.may_be_trained_on for each in (*base, *trained)):
        found.append(_MAY_BE_TRAINED_ON)
    said = {(each.name, each.spoils) for each in known}
    return [each for each in found if each and (each.name, each.spoils) not in said]


def of_run(
    run: RunFolder, step: int, options: ReadingOptions | None = None, read: Mapping[int, Side] | None = None
) -> list[Caveat]:
    """Return the caveats of a run's model at a step. `read` has the evaluations already read with `options`."""
    config, metrics = run.config(), list(run.metrics())
    found = [_hacking(run, step, options or ReadingOptions(), read or {})]
    if config.settings["include_trained"] and not config.settings["no_eval"]:
        found.append(_MAY_BE_TRAINED_ON)
    if config.kept_step == 0:
        figures = f" These figures are of step {step:,}, which it did not keep." * (step > 0)
        found.append(Caveat("kept the start", f"The run kept the starting model as its own.{figures}"))
    if drift := drift_of(run, step):
        found += drift.caveats()
    if optimiser_steps(run, step) == 0:
        found.append(_NOT_TRAINED)
    return [*filter(None, found), *_alarms(run, RunData(config, metrics, None))]


def optimiser_steps(run: RunFolder, last: int) -> int | None:
    """Count the updates of the weights up to a step. Return None where the run's log does not reach that far."""
    taken = [row["optimiser_steps"] for row in run.metrics() if row["step"] <= last]
    return sum(taken) if len(taken) >= last > 0 else None


def _hacking(run: RunFolder, step: int, options: ReadingOptions, read: Mapping[int, Side]) -> Caveat | None:
    """Go by the evaluations or, if they had no true check, by the training steps."""

    def side(at: int) -> Side:
        return read.get(at) or read_evaluation(run, at, options, lambda _: None)

    steps = evaluated_steps(run, all_of_them=True)
    last = side(step) if step in steps else None
    if last and (after := true_measures(last.problems.values())):
        return hacking(true_measures(side(steps[0]).problems.values()), after)
    found = hacking_in_training([row for row in run.metrics() if row["step"] <= step])
    # Another verifier's grades need not share the flaw.
    spoils = last is not None and run.config().verifier in last.settings.get("verifier", ())
    return found and replace(found, spoils=spoils)


def _alarms(run: RunFolder, data: RunData) -> Iterator[Caveat]:
    for warn in (each for method in METHODS for each in method.warnings):
        if warning := warn(data):
            yield Caveat(warn.__name__, detail=warning)
    for name, alarm in Alarms(run).raised.items():
        yield Caveat(name, detail=alarm)
