"""`offleash study` compares methods over seeds, at an equal budget."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from joblib import Parallel, cpu_count, delayed

from offleash.commands import study_history, study_jobs
from offleash.engine.devices import choose_device
from offleash.engine.families import skeleton
from offleash.errors import OffleashError
from offleash.lab.worlds import world_named
from offleash.loading.locating import locate_model
from offleash.processes import process_count
from offleash.records.display import Displayed
from offleash.records.files import explaining_disk_errors, locked, replacing, write_json
from offleash.records.tally import doubling
from offleash.reports.page import check_page_name
from offleash.reports.progress import TerminalProgress
from offleash.reports.terminal import percent
from offleash.settings import HeldOutSettings, SelectionSettings, TrainSettings, as_json, is_address
from offleash.studies import page as study_page
from offleash.studies.design import Design, Variant, read_design
from offleash.studies.findings import Findings, conclude
from offleash.studies.folder import StudyFolder
from offleash.studies.measures import OF_LENGTH, OF_TASKS, Outcome, names_of, of_rare_problems
from offleash.studies.tables import markdown
from offleash.training.interrupts import Interrupts

# What the held-out problems and their grades depend on.
_EVAL_SET = (
    *HeldOutSettings.model_fields.keys() - {"eval_every", "eval_logit_penalty"},
    *SelectionSettings.model_fields,
    "data",
    "task",
    "task_option",
    "answer_column",
    "verifier",
    "verifier_threshold",
    "env",
    "tool",
    "max_turns",
    "judge",
    "judge_model",
    "true_check",
)
_BYTES_A_PARAMETER, _BYTES_A_PROCESS = 24, 2e9


@dataclass(frozen=True, kw_only=True, repr=False)
class StudyResult(Displayed, Findings):
    out: Path
    table: Path
    report: Path

    def summary(self) -> list[tuple[str, object]]:
        runs = f"{len(self.arms):,} arms × {len(self.seeds):,} seeds"
        return [
            ("finding", self.primary.headline),
            ("runs", runs),
            ("table", self.table),
            ("report", self.report),
        ]


def study(
    design: str | os.PathLike[str] | Mapping[str, Any],
    *,
    out: str | os.PathLike[str],
    workers: int | None = None,
    html: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> StudyResult:
    """Train several arms over several seeds at an equal budget, and say which differences are more than noise.

    `design` is a TOML file, or its table as a dict. Repeating the call goes on with the study in `out`. `workers`
    runs train at once, by default one a core, as far as memory goes.

    Example:
        design = {
            "seeds": 3,
            "budget": {"steps": 20},
            "settings": {"model": "lab:countdown", "task": "lab:countdown"},
            "arms": {"grpo": {}, "dapo": {}},
            "primary": {"arm": "dapo", "against": "grpo"},
        }
        print(offleash.study(design, out="runs/study").primary.headline)
    """
    if process_count() > 1:
        raise OffleashError("A study starts its own processes. Run it without torchrun.")
    source = design if isinstance(design, Mapping) else Path(design).expanduser()
    plan, path = read_design(source), Path(out).expanduser()
    page = path / "report.html" if html is None else Path(html).expanduser()
    check_page_name(page)
    if workers is not None and workers < 1:
        raise OffleashError(f"--workers cannot be {workers}. Give 1 or more.")
    variants = plan.variants()
    settings = [study_jobs.settings_of(variant) for variant in variants]
    k = _checked_k(plan, variants, settings)

    with ExitStack() as stack:
        progress = stack.enter_context(TerminalProgress(quiet))
        _check(plan, k, variants, StudyFolder(path), progress)
        stack.enter_context(explaining_disk_errors(path))
        path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(path / ".lock", path))
        stack.enter_context(Interrupts(progress.note).listening())
        folder = StudyFolder(path)
        folder.adopt(plan, k, variants)
        folder.save()
        affordable = _prepare_models(settings, progress)
        processes = Parallel(
            min(workers or affordable, len(variants) * len(plan.seeds)),
            return_as="generator_unordered",
            batch_size=1,
            initializer=study_jobs.start_worker,
            initargs=(Path.cwd(),),
        )
        as_begun = study_history.as_begun(plan, variants, folder)
        try:
            _calibrate(plan, as_begun, folder, processes, progress)
            outcomes = _run(plan, k, as_begun, folder, processes, progress)
        except BrokenExecutor:
            raise OffleashError(
                "A process of the study was killed, perhaps for lack of memory. Repeat with fewer --workers."
            ) from None
        title = plan.title or (source.stem if isinstance(source, Path) else "Study")
        findings = conclude(plan, title, k, variants, outcomes)
        write_json(path / "results.json", asdict(findings))
        with replacing(path / "table.md") as draft:
            draft.write_text(markdown(findings), encoding="utf-8")
        study_page.write(page, findings)
    return StudyResult(**vars(findings), out=path, table=path / "table.md", report=page)


def _checked_k(plan: Design, variants: Sequence[Variant], settings: Sequence[TrainSettings]) -> int:
    first = settings[0]
    for variant, each in zip(variants, settings, strict=True):
        inherited = [
            name for name in ("temperature", "max_new_tokens") if getattr(each, f"eval_{name}") is None
        ]
        for name in (*_EVAL_SET, *inherited):
            own, usual = getattr(each, name), getattr(first, name)
            # Two addresses may differ only in what `as_json` hides.
            if as_json(own) != as_json(usual) or (is_address(own) and own != usual):
                raise OffleashError(
                    f"{variant.name} and {variants[0].name} differ in {name}, so they would not sit the same "
                    f"evaluation. Set {'eval_' * (name in inherited)}{name} once, under [settings]."
                )
    k = plan.k or first.eval_samples
    may_be_exact = (
        world_named(first.task) or str(first.task).lower() == "sums" or first.verifier == "verbatim"
    )
    if k > first.eval_samples and not may_be_exact:
        raise OffleashError(
            f"pass@{k} takes {k} samples a problem. Give eval_samples = {k} under [settings]."
        )
    known = dict.fromkeys(
        [
            *(f"pass@{n}" for n in doubling(k)),
            *names_of(k, plan.other_skill is not None),
            of_rare_problems(k),
            *OF_LENGTH,
            *OF_TASKS,
        ]
    )
    for place, measures in (("[primary]", plan.primary.measure), ("show", plan.show)):
        for measure in measures:
            if measure.lower() not in known:
                raise OffleashError(f"{place} has no measure {measure!r}. Choose from {', '.join(known)}.")
    return k


def _check(
    plan: Design, k: int, variants: Sequence[Variant], folder: StudyFolder, progress: TerminalProgress
) -> None:
    """Check every arm first, so that a mistake in the last one does not wait for the others to finish."""
    folder.adopt(plan, k, variants)
    if plan.other_skill:
        study_jobs.skill_problems(plan.other_skill)
    for index, variant in enumerate(variants):
        progress.working("checking the arms", index, len(variants))
        steps, seed = plan.budget.steps_of(variant) or folder.steps.get(variant.name), plan.seeds[0]
        study_jobs.check(variant, steps, seed, folder.run(variant, seed))
    study_history.check_changes(plan, variants, folder)


def _prepare_models(settings: Sequence[TrainSettings], progress: TerminalProgress) -> int:
    """Pretrain any lab model now, and return how many runs fit at once: one a core, as far as memory goes."""
    parameters = 0
    for model, revision in {(each.model, each.revision) for each in settings}:
        source = locate_model(model, None, revision, progress)
        if source.fetch:
            source.fetch()
        parameters = max(parameters, skeleton(source.config).num_parameters())
    if any(each.uses_servers or choose_device(each.device).type != "cpu" for each in settings):
        return 1
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(cpu_count(), int(0.8 * memory / (_BYTES_A_PARAMETER * parameters + _BYTES_A_PROCESS))))


def _calibrate(
    plan: Design,
    variants: Sequence[Variant],
    folder: StudyFolder,
    processes: Parallel,
    progress: TerminalProgress,
) -> None:
    """Fix each arm's number of steps once, so that a resumed or extended study repeats its runs exactly."""
    lacking = [each for each in variants if each.name not in folder.steps and not plan.budget.steps]
    piloted = [each for each in lacking if plan.budget.calibrate == "variants" or not each.swept]
    progress.working("calibrating", 0, len(piloted))
    jobs = [delayed(study_jobs.calibrate)(each, plan.budget, folder.pilot(each)) for each in piloted]
    for done, (variant, steps) in enumerate(processes(jobs) if jobs else (), 1):
        folder.steps[variant.name] = steps
        folder.save()
        progress.working("calibrating", done, len(piloted))
        progress.say(
            f"{variant.name}: {plan.budget.amount * variant.share:,.10g} {plan.budget.unit} come to {steps:,} steps"
        )
    shares = {each.name: each.share for each in variants}
    for each in variants:
        of_its_arm = plan.budget.steps_of(each) or folder.steps[each.arm] * each.share / shares[each.arm]
        folder.steps.setdefault(each.name, max(1, round(of_its_arm)))
    folder.save()


def _run(
    plan: Design,
    k: int,
    variants: Sequence[Variant],
    folder: StudyFolder,
    processes: Parallel,
    progress: TerminalProgress,
) -> dict[str, list[Outcome]]:
    # Seed by seed, so that a machine that slows down costs every arm alike.
    jobs = [
        delayed(study_jobs.run)(
            each,
            folder.steps[each.name],
            seed,
            folder.run(each, seed),
            [folder.run(other, seed) for other in variants if other != each],
            k,
            plan.other_skill,
        )
        for seed in plan.seeds
        for each in variants
        if folder.outcome(each, seed) is None
    ]

    def finished() -> dict[Path, Outcome]:
        return {
            folder.run(each, seed): outcome
            for each in variants
            for seed in plan.seeds
            if (outcome := folder.outcome(each, seed))
        }

    check_grades = partial(
        study_jobs.check_grades, variants[0], folder.steps[variants[0].name], progress=progress
    )
    if jobs and (earlier := finished()):
        check_grades(earlier)
    total = len(variants) * len(plan.seeds)
    progress.working("training", total - len(jobs), total)
    for done, (variant, seed, outcome) in enumerate(processes(jobs) if jobs else (), total - len(jobs) + 1):
        folder.save_outcome(variant, seed, outcome)
        shares = ", ".join(f"pass@{n} {percent(outcome.after[f'pass@{n}'])}" for n in sorted({1, k}))
        progress.say(
            f"{done}/{total}  {variant.name}, seed {seed}: {shares}, {outcome.spent['seconds']:,.0f} s"
        )
        progress.working("training", done, total)
    outcomes = finished()
    if len({tuple(each.verifiers) for each in outcomes.values() if each.verifiers}) > 1:
        check_grades(outcomes)
    return {each.name: [outcomes[folder.run(each, seed)] for seed in plan.seeds] for each in variants}
