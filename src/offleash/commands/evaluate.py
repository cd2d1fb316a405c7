"""`offleash eval` samples a model's answers and grades them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from offleash.audits.tallying import full_tally
from offleash.commands.options import EvalOptions
from offleash.engine.devices import choose_device
from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.engine.learner import Learner
from offleash.engine.models import ModelSource
from offleash.errors import OffleashError
from offleash.loading import serving
from offleash.loading.chat_endpoint import chat_sampler, model_unless_chat
from offleash.loading.engines import run_once, start_engine
from offleash.loading.memory import evaluation_memory
from offleash.plan.eval_planning import EvalPlan, plan_evaluation
from offleash.plan.tasks import DryRun, describe_dry_run
from offleash.records.files import explaining_disk_errors, locked, sort_rows, whole_rows
from offleash.records.seeds import derive_seed, digest
from offleash.records.tally import Tally
from offleash.reports import sections
from offleash.reports.browser import select
from offleash.reports.page import check_page_name, write_page
from offleash.reports.progress import TerminalProgress
from offleash.run.samples_file import check_continues, first_rows
from offleash.settings import GIVEN, EvalSettings, Resolved, read_settings, resolve
from offleash.training.evaluation import Generate, fill_samples, generating_with
from offleash.training.progress import Progress
from offleash.training.regrading import regrade_file
from offleash.user_code.time_limit import time_limit


@dataclass(frozen=True, kw_only=True, repr=False)
class EvalResult(Tally):
    out: Path
    warnings: Sequence[str] = ()
    """Given where the figures are not those of held-out problems, or leave out prompts that were refused."""
    by_source: dict[str, Tally] = field(default_factory=dict)
    """Each source's own figures, where `data` names several."""

    def summary(self) -> list[tuple[str, object]]:
        by_source = ((name, each.headline) for name, each in self.by_source.items())
        return [*super().summary(), ("out", self.out), *by_source]


class _Arguments(EvalOptions, total=False):
    config: str | os.PathLike[str] | None
    tokenizer: Any
    quiet: bool


@overload
def evaluate(*, dry_run: Literal[False] = False, **options: Unpack[_Arguments]) -> EvalResult: ...
@overload
def evaluate(*, dry_run: Literal[True], **options: Unpack[_Arguments]) -> DryRun: ...
@overload
def evaluate(*, dry_run: bool | None, **options: Unpack[_Arguments]) -> EvalResult | DryRun: ...
def evaluate(
    *,
    config: str | os.PathLike[str] | None = None,
    tokenizer: Any = None,
    quiet: bool = False,
    dry_run: bool | None = None,
    **options: Unpack[EvalOptions],
) -> EvalResult | DryRun:
    """Sample and grade a model's answers into `out`. Repeating the call samples only what the file lacks.

    The options are the flags of `offleash eval`, with underscores. `model` may also be a loaded model, `data` a
    list of dicts or a `Dataset`, and `verifier` a function. A run as the `model` brings its own prompts, length
    limit and verifier as defaults, and the problems that it was trained on are left out.

    Example:
        sums = [{"prompt": f"What is {n} + 25?", "answer": n + 25} for n in range(20)]
        result = offleash.evaluate(model="runs/sums", data=sums, samples=8, out="trained.jsonl")
        print(result.pass_at_k[1], result.pass_at_k[8])
    """
    given = {**options, "dry_run": dry_run}
    return run_once(
        lambda workers: _evaluate(workers, read_settings(EvalSettings, config, given), tokenizer, quiet)
    )


def evaluate_beside(models: Sequence[Any], options: Mapping[str, Any], quiet: bool) -> EvalResult:
    """Evaluate one of the models that are to be compared, on the problems and with the settings that suit all."""
    settings = read_settings(EvalSettings, options.get("config"), {**options, "config": None})
    result = run_once(lambda workers: _evaluate(workers, settings, None, quiet, models))
    assert isinstance(result, EvalResult)
    return result


def _evaluate(
    workers: WorkerGroup, given: EvalSettings, tokenizer: Any, quiet: bool, beside: Sequence[Any] = ()
) -> EvalResult | DryRun:
    out = (given.out or Path("samples.jsonl")).expanduser()
    if out.suffix.lower() != ".jsonl":
        raise OffleashError(
            f"Samples are written as they come, a line each. Give --out a .jsonl name, not {out}."
        )
    if given.html:
        check_page_name(given.html)
    device = choose_device(given.device)
    with ExitStack() as stack:
        progress = stack.enter_context(TerminalProgress(quiet))
        stack.enter_context(time_limit(given.function_timeout))
        model = model_unless_chat(given, tokenizer, progress)
        others = [
            model_unless_chat(
                resolve(EvalSettings, {"model": Resolved(each, GIVEN)}, given.layer()), None, progress
            )
            for each in beside
        ]
        plans = plan_evaluation(
            given,
            model,
            list(filter(None, others or [model])),
            first_rows(out, device.type == "cpu"),
            progress,
            stack,
        )
        name, tasks = model.name if model else given.model, [plan.task for plan in plans]
        largest = max(plans, key=lambda plan: plan.task.longest)
        if model:
            serving.check_serving(largest.settings, model)
        if given.dry_run:
            memory = evaluation_memory(largest.settings, largest.task, model, device) if model else None
            return describe_dry_run(largest.settings, name, tasks, memory)

        stack.enter_context(explaining_disk_errors(out))
        out.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(locked(out.with_name(f".{out.name}.lock"), out))
        ids = [problem.id for plan in plans for problem in plan.problems]
        # vLLM takes minutes to start, so its weights are checked before.
        known = {"weights": serving.served_fingerprint(model)} if model and given.vllm else {}
        for plan in plans:
            check_continues(out, plan.stamp | known, plan.task, set(ids))
        if model:
            learner, generate, weights = _start_sampling(workers, model, largest, out, progress, stack)
        else:
            endpoint = chat_sampler(largest.settings, stack)
            learner, generate = None, endpoint.generate
            weights = {"weights": f"chat-{digest(given.server, given.model)}"}
        tallies = {}
        for plan in plans:
            check_continues(out, plan.stamp | weights, plan.task, None)
            regrade_file(out, plan.task, progress, others=plan.problems)
            stamp = {"model": name, **plan.stamp, **weights}
            tallies[plan.task.name] = fill_samples(out, plan.task, learner, generate, progress, stamp)
        warnings = [warning for plan in plans for warning in plan.warnings]
        if not model:
            places = {each: place for place, each in enumerate(ids)}
            sort_rows(out, lambda row: (places[row["id"]], row["sample"]))
            warnings += endpoint.shortfall(any(each.samples for each in tallies.values()))
    result = _result(out, plans, tallies, warnings)
    if given.html:
        rows = [(" + ".join(tallies), whole_rows(out))]
        parts = [sections.pass_at_k_of_one(result), sections.rollouts(select(rows, follow_problems=True))]
        subtitle = " · ".join([f"{result.problems:,} problems × {given.samples:,} samples", *warnings])
        write_page(given.html.expanduser(), f"{Path(name).name} on {' + '.join(tallies)}", subtitle, parts)
    return result


def _start_sampling(
    workers: WorkerGroup,
    model: ModelSource,
    plan: EvalPlan,
    out: Path,
    progress: Progress,
    stack: ExitStack,
) -> tuple[Learner | None, Generate, dict[str, str]]:
    """Return any learner in this process, what generates the rollouts, and the columns that identify the weights."""
    settings = plan.settings
    # Each seed derives from the weights too, since an audit takes two models' samples for independent.
    if settings.uses_servers:
        device, log = choose_device(settings.device), out.with_suffix(".vllm.log")
        served = serving.evaluation_sampler(settings, model, plan.task, device, log, progress, stack)
        seed = derive_seed(settings.seed, served.contents)
        return None, generating_with(served.sampler, seed), served.stamp
    engine = start_engine(workers, model, settings, progress)
    seed = derive_seed(settings.seed, engine.weights)
    return engine.learner, generating_with(engine.sampler, seed), {"weights": engine.weights}


def _result(
    out: Path, plans: Sequence[EvalPlan], tallies: dict[str, Tally], warnings: Sequence[str]
) -> EvalResult:
    if len(plans) == 1:
        return EvalResult(**vars(*tallies.values()), out=out, warnings=warnings)
    samples = {problem.id: plan.task.samples for plan in plans for problem in plan.task.problems}
    pooled = full_tally(row for row in whole_rows(out) if row["sample"] < samples.get(row["id"], 0))
    if any(not each.exact_pass_at_k for each in tallies.values()):
        pooled = replace(pooled, exact_pass_at_k={})  # They would be those of some sources only.
    return EvalResult(**vars(pooled), out=out, warnings=warnings, by_source=tallies)
