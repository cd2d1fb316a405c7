"""Building tasks from the settings, with every check that needs no weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from offleash.engine.devices import choose_device, device_name
from offleash.engine.memory import Memory
from offleash.engine.models import ModelSource
from offleash.engine.prompts import Prompter
from offleash.engine.sampling.base import SamplingParams
from offleash.engine.sampling.logit_penalty import LogitPenalty
from offleash.environments.base import EpisodeVerifier, PosedProblems
from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verifier
from offleash.grading.verifiers.functions import FunctionVerifier
from offleash.overthinking_audit.markers import read_markers
from offleash.plan.defaults import defaults_by_origin
from offleash.records.display import Displayed
from offleash.records.problem import Problem
from offleash.settings import EvalSettings, PromptSettings, TrainSettings
from offleash.training.progress import Progress
from offleash.training.rewards.base import Reward, RewardMaker, factor_of
from offleash.training.rewards.pipeline import RewardPipeline
from offleash.training.setup import JOINING_TOKENS
from offleash.training.task import GroupRequest, Task
from offleash.training.timeline import ScheduledStage

_TRIAL_REPLIES = ("The answer is 1.", "I do not know.")


@dataclass(frozen=True, repr=False)
class DryRun(Displayed):
    model: str
    problems: dict[str, int]
    """The number in each set."""
    verifier: str | None
    prompt: str
    """The first prompt, as the model would read it."""
    prompt_tokens: int
    answer: Any
    demonstration: str | None = None
    stages: dict[str, int] = field(default_factory=dict)
    """The number of steps in each."""
    memory: Memory | None = None
    teacher_prompt: str | None = None
    """The teacher's first prompt, where its privileged context is known before any attempt."""
    rewards: dict[str, str] = field(default_factory=dict)
    """The reward's formula, for each stage that learns from one."""
    defaults: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The values of the settings that were not given, by where they came from."""
    device: str = ""
    """With the precision."""

    def summary(self) -> list[tuple[str, object]]:
        problems = ", ".join(f"{count:,} {name}" for name, count in self.problems.items())
        return [
            ("model", self.model),
            ("problems", problems),
            ("verifier", self.verifier),
            ("steps", sum(self.stages.values()) or None),
            ("first prompt", repr(self.prompt)),
        ]


def describe_dry_run(
    settings: TrainSettings | EvalSettings,
    model: str,
    tasks: Sequence[Task],
    memory: Memory | None,
    spans: Sequence[ScheduledStage] = (),
    context: str | None = None,
) -> DryRun:
    first = tasks[0]
    problem, verifier = first.problems[0], first.pipeline.verifier
    prompt = first.prompter.render(problem)
    sizes = {task.name: len(task.problems) for task in tasks}
    sizes |= {f"{first.name} from {name}": len(part.problems) for name, part in first.parts.items()}
    shown = None
    if problem.demonstration is not None and any(span.stage.needs_demonstrations for span in spans):
        shown = first.prompter.as_turn(problem.demonstration, prompt)
    return DryRun(
        model,
        sizes,
        verifier.name if verifier else None,
        prompt.text,
        len(prompt.ids),
        problem.answer,
        shown,
        {span.stage.name: span.steps for span in spans},
        memory,
        context and first.prompter.render(problem, privileged=context).text,
        reward_formulas(first.pipeline, spans),
        defaults_by_origin(settings),
        ", in ".join(filter(None, (device_name(choose_device(settings.device)), settings.precision))),
    )


def reward_formulas(pipeline: RewardPipeline, spans: Sequence[ScheduledStage]) -> dict[str, str]:
    stages = [span.stage for span in spans if span.stage.rewarded]
    return {
        stage.name: formula(
            replace(pipeline, wrong=stage.wrong_reward, pass_or_fail=stage.pass_or_fail), stage.rewards
        )
        for stage in stages
    }


def make_task(
    name: str,
    problems: PosedProblems,
    pipeline: RewardPipeline,
    source: ModelSource,
    settings: PromptSettings,
    sampling: SamplingParams,
    samples: int,
    progress: Progress,
    *,
    needs_demonstrations: bool = False,
) -> Task:
    environment = problems.environment
    prompter = Prompter(source, settings, problems.instruction, environment.tools)
    if settings.stop and environment.max_turns > 1:
        raise OffleashError(
            "--stop is for single replies, since a turn must end as the chat template says. Leave it out."
        )
    sampling = replace(sampling, stop=prompter.stop_strings)
    opening = environment.opens * (environment.max_observation_tokens + JOINING_TOKENS)
    fitting, longest = [], 0
    prompts = prompter.render_all(problems.problems)
    for index, (problem, prompt) in enumerate(zip(problems.problems, prompts, strict=True)):
        progress.working(f"checking {name}", index, len(problems.problems))
        if settings.max_prompt_tokens is None or len(prompt.ids) <= settings.max_prompt_tokens:
            reply = 0 if needs_demonstrations and not problem.earlier_replies else sampling.max_new_tokens
            for written in (
                (*problem.earlier_replies, problem.demonstration or "") if needs_demonstrations else ()
            ):
                reply += len(prompter.encode_demonstration(written, prompt))
            _check_fits(problem, len(prompt.ids) + opening, reply, source, needs_demonstrations)
            fitting.append(problem)
            longest = max(longest, len(prompt.ids) + opening + reply)
    if not fitting:
        raise OffleashError(f"Every prompt of {problems.name} is over --max-prompt-tokens. Raise it.")
    if skipped := len(problems.problems) - len(fitting):
        progress.note(f"Problems of {name} over --max-prompt-tokens, and skipped: {skipped:,}.")
    task = Task(name, tuple(fitting), prompter, pipeline, sampling, samples, longest, environment)
    if environment.opens:
        task.first_requests([GroupRequest("trial", fitting[0], [0])], 0)
    return task


def penalised(
    task: Task, strength: float, settings: EvalSettings | TrainSettings, progress: Progress
) -> Task:
    if not strength:
        return task
    penalty = LogitPenalty(strength, task.prompter.spellings(read_markers(settings.markers).words))
    if not (penalty.single_tokens if settings.uses_servers else penalty.spellings):
        raise OffleashError(
            "The model has no token for any marker, so there is none to penalise. Give other --markers."
        )
    if settings.uses_servers and len(penalty.single_tokens) < len(penalty.spellings):
        progress.note("A server can only penalise those spellings of a marker that are one token.")
    return replace(task, sampling=replace(task.sampling, penalty=penalty))


def pipeline_for(
    verifier: Verifier | None, rewards: Sequence[Reward], true_check: Verifier | None
) -> RewardPipeline:
    if true_check and not verifier:
        raise OffleashError(
            "--true-check is set beside a verifier, and there is none. Give golds or a --verifier."
        )
    return RewardPipeline(verifier, tuple(rewards), true_check=true_check)


def _check_fits(
    problem: Problem, prompt: int, reply: int, source: ModelSource, needs_demonstrations: bool
) -> None:
    if source.context and prompt + reply > source.context:
        room = source.context - reply
        skip = f", or skip long prompts with --max-prompt-tokens {room}" if room > 0 else ""
        remedy = "Shorten or remove the row" if needs_demonstrations else f"Lower --max-new-tokens{skip}"
        raise OffleashError(
            f"{problem.origin}: a prompt of {prompt:,} tokens and a reply of {reply:,} "
            f"do not fit the {source.context:,} that {source.name} reads. {remedy}."
        )


def try_functions(*tasks: Task) -> None:
    """Give the user's functions the columns of all these tasks, as if their rows were in one table, and call them.

    So one that raises or miscounts is found before the model loads, even if only where a cell is missing.
    """
    if not (graded := [task for task in tasks if task.pipeline.functions]):
        return
    columns = dict.fromkeys(name for task in tasks for problem in task.problems for name in problem.columns)
    for task in graded:
        for function in task.pipeline.functions:
            function.columns |= columns
        tried = {task.problems[0].id: task.problems[0]}
        for name in columns:
            lacking = (problem for problem in task.problems if problem.columns.get(name) is None)
            tried |= {problem.id: problem for problem in islice(lacking, 1)}
        for problem in tried.values():  # One at a time, so that an error names the row.
            task.pipeline([tuple(task.scripted(problem, reply) for reply in _TRIAL_REPLIES)])


def formula(pipeline: RewardPipeline, further: Sequence[Reward | RewardMaker]) -> str:
    if pipeline.normalises_each:
        return f"{formula(replace(pipeline, normalises_each=False), further)}, each standardised within its group"
    rewards: list[Reward | RewardMaker] = [*pipeline.rewards, *further]
    terms = [(reward.weight, reward.name) for reward in rewards if not factor_of(reward)]
    factors = list(filter(None, map(factor_of, rewards)))
    verifier = pipeline.verifier
    if verifier is None:
        return _sum(terms)
    if not pipeline.verifier_weight:
        return f"{_sum(terms)}, and {verifier.name} only measures"
    meaning = f"1 if correct and {pipeline.wrong:g} if not"
    if len(verifier.parts) > 1 and not pipeline.pass_or_fail:
        meaning = f"the score that a problem's source gives, or without one {meaning}"
    elif isinstance(verifier, FunctionVerifier) and not pipeline.pass_or_fail:
        meaning = "the verifier's score"
    elif isinstance(verifier, EpisodeVerifier) and not pipeline.pass_or_fail:
        meaning = f"the environment's score, or without one {meaning}"
    total = _sum([(pipeline.verifier_weight, " × ".join([verifier.name, *factors])), *terms])
    scaled = ", and only a correct answer is scaled" if factors else ""
    return f"{total}, where {verifier.name} is {meaning}{scaled}"


def _sum(terms: Sequence[tuple[float, str]]) -> str:
    parts = []
    for weight, name in terms:
        parts += ["-" if weight < 0 else "+", name if abs(weight) == 1 else f"{abs(weight):g} × {name}"]
    return " ".join(parts).removeprefix("+ ") or "none"
