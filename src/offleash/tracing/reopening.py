"""Loading a run's starting model as it was trained, with the probes to put to it."""

import shutil
from contextlib import ExitStack
from typing import Any

from offleash.data.layouts.reader import Layout
from offleash.data.problems import load_problems, without_repeats
from offleash.engine.distributed.worker_group import WorkerGroup
from offleash.engine.prompts import Prompter
from offleash.engine.sampling.base import SamplingParams
from offleash.errors import OffleashError
from offleash.loading.engines import start_engine
from offleash.loading.locating import locate_model
from offleash.plan.sources import with_own
from offleash.records.run import RunFolder
from offleash.settings import PromptSettings, TraceSettings, TrainSettings, layer
from offleash.tracing.behaviours import Behaviour
from offleash.tracing.history import History
from offleash.tracing.probes import Probe, ProbeSampler, Reader, logged_probes
from offleash.training.progress import Progress


def reopen(
    workers: WorkerGroup,
    run: RunFolder,
    asked: TraceSettings,
    behaviour: Behaviour,
    progress: Progress,
    stack: ExitStack,
) -> tuple[History, ProbeSampler]:
    config = run.config()
    name, revision = run.starting_model(), config.model.revision
    model = name if asked.model is None else asked.model
    own: dict[str, Any] = {"model": model, "device": asked.device, "sketch": False}
    settings = TrainSettings.model_construct(**config.settings | own)
    try:
        source = locate_model(
            model, None, revision if asked.model is None else None, progress, in_4bit=settings.load_in_4bit
        )
    except OffleashError as error:
        raise OffleashError(f"{run.path} began from {name}. Give that model as --model. {error}") from None
    # The stored style also has any instruction that came with the problems.
    asking, trained_on = settings.only(PromptSettings), config.training
    prompter = Prompter(source, with_own(asking, layer("the run", config.prompt_style)))
    stop_ids = {None: prompter.stop_ids} | {
        name: Prompter(source, with_own(asking, layer("the run", own["prompt_style"]))).stop_ids
        for name, own in trained_on.sources.items()
    }
    probes = _probes_in(asked, prompter) if asked.probes is not None else None
    engine = start_engine(workers, source, settings, progress)
    if engine.weights != config.model.weights:
        raise OffleashError(
            f"{run.path} began from other weights than those of {source.name}. Give them as --model."
        )
    scratch = run.trace_folder / ".weights"
    stack.callback(shutil.rmtree, scratch, ignore_errors=True)
    history = History(run, settings, engine.learner, scratch, progress)
    most_tokens = asked.max_new_tokens or trained_on.max_new_tokens
    return history, ProbeSampler(
        probes or logged_probes(history, behaviour, stop_ids),
        asked.samples,
        SamplingParams(most_tokens, settings.temperature, stop=prompter.stop_strings),
        asked.seed,
        engine.sampler,
        Reader(behaviour, prompter),
        run.trace_folder / "replies",
    )


def _probes_in(asked: TraceSettings, prompter: Prompter) -> list[Probe]:
    layout = Layout(asked.prompt_column, prompt_template=asked.prompt_template)
    problems = without_repeats(load_problems(asked.probes, layout, "test"))
    return [
        Probe(problem.prompt, prompter.render(problem).ids, prompter.stop_ids)
        for problem in problems.problems
    ]
