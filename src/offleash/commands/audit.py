"""`offleash audit` compares a model's samples before and after training."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from offleash.audits.caveats import Caveat
from offleash.audits.comparison import SIDES, Audit, checkpoint, compare
from offleash.audits.drift import drift_of
from offleash.audits.graded_alike import REGRADED, corrected_verifier, grading_alike
from offleash.audits.layout import ReadingOptions
from offleash.audits.pairing import pair_up
from offleash.audits.reading import (
    Note,
    as_run,
    evaluated_steps,
    judged_step,
    read_evaluation,
    read_side,
    read_steps,
)
from offleash.audits.resampling import eval_commands
from offleash.audits.rewards_only import TOTAL, RewardAudit, audit_rewards
from offleash.audits.samples import Side
from offleash.audits.verdict import with_caveats
from offleash.commands import caveats
from offleash.commands.next_step import next_step
from offleash.data.formats.tables import Source, source_name
from offleash.errors import OffleashError
from offleash.grading.verifiers.builtin import named_verifier
from offleash.records.files import whole_rows
from offleash.records.run import RunFolder
from offleash.records.seeds import digest
from offleash.records.tally import Tally
from offleash.reports import reply_sections, sections
from offleash.reports.page import check_page_name, write_page
from offleash.settings import as_json, flag, read_toml

SAMPLES_OF_A_MODEL = 16
_ONLY_NOISE = Caveat("only noise", "Any difference below is sampling noise.", spoils=True)
_Result = TypeVar("_Result", Audit, RewardAudit)


def audit(
    base: Any,
    trained: Any = None,
    *,
    by: str | Sequence[str] = (),
    html: str | os.PathLike[str] | None = None,
    rarity: bool = False,
    base_model: Any = None,
    trained_model: Any = None,
    id_column: str | None = None,
    correct_column: str | None = None,
    completion_column: str | None = None,
    answer_column: str | None = None,
    verifier: str | Callable[..., Any] | None = None,
    verifier_threshold: float | None = None,
    labels: Sequence[str] = (),
    json_schema: str | os.PathLike[str] | dict[str, Any] | None = None,
    filter: str | None = None,
    **sampling: Any,
) -> Audit | RewardAudit:
    """Say what training gained and lost, problem by problem, from samples before and after it.

    A side is a file, a folder of files, a run, a list of rows or a result of `evaluate`. A run alone has its last
    evaluation compared with its first. With `data` or `task`, the sides are models, which are sampled with the
    options of `evaluate`. The other options are the flags of `offleash audit`. A run that has no verifier is
    judged by its held-out reward.

    Example:
        result = offleash.audit("base.jsonl", "trained.jsonl", html="audit.html")
        print(result.verdict.headline)
    """
    page = None if html is None else Path(html).expanduser()
    if page:
        check_page_name(page)
    if sampling:
        grading: dict[str, Any] = {
            "answer_column": answer_column,
            "verifier": verifier,
            "verifier_threshold": verifier_threshold,
            "labels": list(labels) or None,
            "json_schema": json_schema,
        }
        base, trained = _sample_both(base, trained, **sampling, **grading)
        answer_column = verifier = verifier_threshold = json_schema = None
        labels = ()
    base, trained = (
        getattr(side, "out", side) if isinstance(side, Tally) else side for side in (base, trained)
    )
    rarity = rarity or base_model is not None or trained_model is not None
    options = ReadingOptions(
        id_column,
        correct_column,
        completion_column,
        answer_column,
        named_verifier(verifier, labels, json_schema),
        verifier_threshold,
        filter,
        rarity,
        labels,
        json_schema,
    )
    if trained is None and (run := as_run(base)) and not verifier and _has_only_rewards(run):
        return _audit_of_rewards(run, page)
    notes: dict[str, None] = {}
    note: Note = notes.setdefault

    before, after, steps, at_step = _read(base, trained, options, note)
    if name := corrected_verifier([before, after]):
        note(REGRADED.format(name))
        options = grading_alike([before, after], name, options)
        before, after, steps, at_step = _read(base, trained, options, note)
    pairs, left_out = pair_up(before, after, note)
    result = compare(before, after, pairs, left_out, [by] if isinstance(by, str) else by)

    history = []
    for step in steps:
        side = {steps[0]: before, steps[-1]: after}.get(step) or at_step(step)
        try:
            history.append(checkpoint(step, side, pair_up(before, side, lambda _: None)[0]))
        except OffleashError:
            note(
                f"Step {step} has no graded problems in common with step {steps[0]}, and is left out of the history."
            )

    runs = (as_run(base), as_run(base if trained is None else trained))
    if trained is None and runs[0]:
        result = replace(result, optimiser_steps=caveats.optimiser_steps(runs[0], steps[-1]))
        found = caveats.of_run(runs[0], steps[-1], options, {steps[0]: before, steps[-1]: after})
        found += [_ONLY_NOISE] * (result.optimiser_steps == 0)
    else:
        found = [
            each.of(str(run.path))
            for run, side in zip(runs, (before, after), strict=True)
            if run and (judged := judged_step(run)) is not None
            for each in caveats.of_run(run, judged, options, {judged: side})
        ]
    ours, theirs = [pair.base for pair in pairs], [pair.trained for pair in pairs]
    found = [*caveats.of_samples(ours, theirs, found if all(runs) else ()), *found]
    result = _with_findings(result, found, runs[0] if trained is None else None)
    models = [
        given if given is not None else _model_of(side, run)
        for given, side, run in zip((base_model, trained_model), (before, after), runs, strict=True)
    ]
    if rarity:
        from offleash.commands.rarity import with_rarity  # Only this needs torch.

        result = replace(
            result, gained=with_rarity(result.gained, pairs, before, models[0], models[1], runs[0], note)
        )
    commands = list(eval_commands(before, models, runs[0])) if result.k == 1 and not result.exact else []
    result = replace(result, history=history, warnings=list(notes), commands=commands)
    if page:
        parts = [
            sections.verdict(result),
            reply_sections.replies(result),
            reply_sections.drift(result.drift),
            sections.learning([], result),
            sections.pass_at_k(result),
            sections.support(result),
            sections.entropy([], result),
        ]
        subtitle = f"{result.base.name} → {result.trained.name} · {result.problems:,} problems × {result.k:,} samples"
        write_page(page, "Support audit", subtitle, parts)
    return result


def _has_only_rewards(run: RunFolder) -> bool:
    rows = [next(whole_rows(files[min(files)]), {}) for files in run.evaluations().values()]
    return len(evaluated_steps(run)) > 1 and all("reward" in row and not row.get("verifier") for row in rows)


def _audit_of_rewards(run: RunFolder, page: Path | None) -> RewardAudit:
    result = audit_rewards(run)
    result = _with_findings(result, caveats.of_run(run, max(result.history[TOTAL])), run)
    if page:
        parts = [sections.verdict(result), reply_sections.replies(result), reply_sections.drift(result.drift)]
        write_page(
            page,
            "Audit",
            f"{run.path} · {result.problems:,} problems",
            [*parts, sections.rewards([], result)],
        )
    return result


def _with_findings(result: _Result, known: Sequence[Caveat], run: RunFolder | None) -> _Result:
    """Complete a verdict with what the replies show, and with the next step if it is a run's."""
    floor = result.floor if isinstance(result, Audit) else None
    own: list[Caveat] = [caveat for part in (floor, result.replies) if part for caveat in part.caveats()]
    spoiling = any(each.spoils for each in known)
    result = replace(
        result, verdict=with_caveats(result.verdict, [*known, *own] if spoiling else [*own, *known])
    )
    if run is None:
        return result
    result = replace(result, drift=drift_of(run, max(evaluated_steps(run))))
    return replace(result, verdict=replace(result.verdict, next_step=next_step(result, run)))


def _sample_both(base: Any, trained: Any, out: Any = None, quiet: bool = False, **options: Any) -> list[Path]:
    """Sample two models into a folder, or complete what is there, and return their files."""
    if not any(options.get(name) is not None for name in ("data", "task", "config")):
        given = next((name for name, value in {**options, "out": out}.items() if value is not None), "quiet")
        raise OffleashError(
            f"{flag(given)} is for sampling two models. Add --data or --task, or leave it out."
        )
    if trained is None:
        raise OffleashError("With problems to sample, audit takes two models. Give BASE and TRAINED.")
    from offleash.commands.evaluate import evaluate_beside  # It imports torch.

    # More samples or problems extend the same files, and any other change gets a folder of its own.
    deciding = {
        name: value
        for name, value in options.items()
        if value is not None and name not in ("samples", "limit")
    }
    folder = Path(out or f"runs/audit-{digest(as_json([base, trained, dict(sorted(deciding.items()))]))[:8]}")
    if not options.get("config") or "samples" not in read_toml(Path(options["config"])):
        options["samples"] = options.get("samples") or SAMPLES_OF_A_MODEL
    return [
        evaluate_beside(
            (trained, base), {**options, "model": model, "out": folder / f"{side}.jsonl"}, quiet
        ).out
        for side, model in zip(SIDES, (base, trained), strict=True)
    ]


def _read(
    base: Source, trained: Source | None, options: ReadingOptions, note: Note
) -> tuple[Side, Side, list[int], Callable[[int], Side]]:
    """Return the two sides and, where they are the ends of a series of steps, those steps and their reader."""
    if trained is None:
        steps, at_step = _steps_of(base, options, note)
        return at_step(steps[0]), at_step(steps[-1]), steps, at_step
    before, after = read_side(base, options, note), read_side(trained, options, note)
    return before, after, [], lambda step: after


def _steps_of(source: Source, options: ReadingOptions, note: Note) -> tuple[list[int], Callable[[int], Side]]:
    """Return the steps of a run's evaluations, or of another trainer's logs, and a function that reads one."""
    if run := as_run(source):
        steps = evaluated_steps(run)
        if len(steps) < 2:
            raise OffleashError(
                f"{run.path} has not been evaluated both before and after training. Let it finish or, "
                "if it does not evaluate, sample both models with `offleash eval` and audit those files."
            )
        return steps, lambda step: read_evaluation(run, step, options, note)
    sides = read_steps(source, options, note)
    if len(sides) < 2:
        raise OffleashError(
            f"{source_name(source)} is not a run, and has no two steps to compare. Give BASE and TRAINED."
        )
    return list(sides), sides.__getitem__


def _model_of(side: Side, run: RunFolder | None) -> str | None:
    """Return the model that generated a side's samples, or None if it is not known."""
    if run is None:
        model: str | None = side.setting("model")
        return model
    config = run.config()
    if side.setting("step") == 0:
        return run.starting_model()
    if side.setting("step") == config.kept_step_or(run.model_step() or -1) and run.model_folder.is_dir():
        return str(run.model_folder)
    return None
