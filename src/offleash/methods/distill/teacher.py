"""The teacher is the student itself with privileged context, or another model of the same vocabulary."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from offleash.errors import OffleashError
from offleash.methods.distill.privileged import (
    ATTEMPTS_SUMMARISED,
    Evidence,
    check_choices,
    context,
    default_choices,
    depends_on_attempts,
)
from offleash.methods.distill.scoring import with_log_ratios
from offleash.methods.distill.settings import TeacherSettings
from offleash.records.problem import Problem
from offleash.records.rollout import TEACHER, Group, Rollout
from offleash.training.setup import JOINING_TOKENS, Setup
from offleash.training.stage import Step

if TYPE_CHECKING:
    from offleash.engine.models import ModelSource

_REMEMBERED = 4 * ATTEMPTS_SUMMARISED
_LEAST_CONTEXT = 16


class Teacher:
    """The model of `--teacher`, or else the policy itself with `--privileged` context.

    Make one in the recipe and give its `prepare` to the stage, since that decides what it is told. In `collect`,
    `score` notes on each rollout the Δ that `teacher_log_ratio` reads.

    Example:
        def distil(settings):
            teacher = Teacher(settings)

            def collect(step):
                return teacher.score(step, step.sample(step.next_problems()))

            def objective(groups):
                rollouts = [rollout for group in groups for rollout in group]
                return [Term(each, LogLikelihood(), teacher_log_ratio(each), each.length) for each in rollouts]

            return Stage("distil", objective, collect, teacher.prepare, rewarded=False)
    """

    def __init__(self, settings: TeacherSettings) -> None:
        self._settings, self._model = settings, getattr(settings, "teacher", None)
        self._choices: Sequence[str] = settings.privileged
        self._max_tokens = 0
        self._attempts = _AttemptIndex()

    @property
    def knows_only_the_answer(self) -> bool:
        return [choice.lower() for choice in self._choices] == ["answer"]

    def prepare(self, setup: Setup) -> None:
        """Find any separate model, choose the kinds of context, and leave room for them in the prompts."""
        settings, task = self._settings, setup.task
        if self._model is not None:
            setup.teacher = _find_teacher(self._model, setup)
        if getattr(settings, "cosine_every", None) and (
            settings.group_size < 2 or not (task.pipeline.verifier or task.pipeline.rewards)
        ):
            raise OffleashError(
                "--cosine-every needs rewards to compare. Give golds and a --group-size of 2 or more."
            )
        if not self._choices and self._model is None:
            world = setup.world
            self._choices = [world.privileged] if world and world.privileged else default_choices(task)
            setup.progress.note(
                f"The teacher is told: {self._choices[0]}. --privileged chooses another context."
            )
        check_choices(self._choices, task, setup.progress.note)
        setup.privileged = self._choices
        setup.compares_gradients = getattr(settings, "cosine_every", 0) != 0

        joining, least = (JOINING_TOKENS, _LEAST_CONTEXT) if self._choices else (0, 0)
        self._max_tokens = settings.max_privileged_tokens if self._choices else 0
        for model in (setup.model, setup.teacher):
            if model and model.context:
                room = model.context - task.longest - joining
                if room < least:
                    raise OffleashError(
                        f"{model.name} reads {model.context:,} tokens, too few to teach after a prompt and a reply of "
                        f"{task.longest:,}. Lower --max-new-tokens."
                    )
                self._max_tokens = min(self._max_tokens, room)
        setup.context_tokens = self._max_tokens + joining
        setup.first_context = self._context(Evidence(task, task.problems[0]))

    def contexts(self, step: Step, groups: Sequence[Group]) -> list[str | None]:
        """Return what the teacher is told when it attempts each group's problem itself."""
        return [self._context(self._evidence(step, group)) for group in groups]

    def score(self, step: Step, groups: Sequence[Group]) -> list[Group]:
        """Return the groups with Δ noted on each rollout."""
        contexts = self.contexts_to_score(step, groups)
        return with_log_ratios(step, step.models.teacher or step.models.policy, groups, contexts)

    def contexts_to_score(self, step: Step, groups: Sequence[Group]) -> dict[str, str | None]:
        """Return what the teacher is told as it scores each rollout. Its own keep the context that they were given."""
        contexts: dict[str, str | None] = {}
        for group in groups:
            evidence = self._evidence(step, group)
            if group[0].role == TEACHER:
                contexts |= {each.key: each.privileged for each in group}
            elif any(map(depends_on_attempts, self._choices)):
                contexts |= {each.key: self._context(replace(evidence, scored=each)) for each in group}
            else:
                contexts |= dict.fromkeys((each.key for each in group), self._context(evidence))
        return contexts

    def _evidence(self, step: Step, group: Group) -> Evidence:
        problem = group[0].problem
        earlier = cache(partial(self._attempts.latest, step.rollouts_file, problem))
        return Evidence(step.task, problem, group, earlier)

    def _context(self, evidence: Evidence) -> str | None:
        text = context(self._choices, evidence)
        return text and evidence.task.prompter.dialogue.as_text(text, self._max_tokens)


def _find_teacher(model: Any, setup: Setup) -> ModelSource:
    student = setup.model
    try:
        in_memory = hasattr(model, "config") and not model.config.name_or_path
        teacher = setup.find_model(model, student.tokenizer if in_memory else None)
    except OffleashError as error:
        raise OffleashError(str(error).replace("--model", "--teacher")) from None
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    differing = [token for token in ours.keys() | theirs.keys() if ours.get(token) != theirs.get(token)]
    if differing or teacher.config.get_text_config().vocab_size <= max(ours.values()):
        raise OffleashError(
            f"{teacher.name} has another vocabulary than {student.name} ({len(differing):,} tokens differ), so it "
            "cannot score the student's tokens. Give a --teacher of the same family, or sft on its replies."
        )
    return teacher


class _AttemptIndex:
    """Finds the student's latest attempts at a problem in the log, so that a resumed run finds the same ones."""

    def __init__(self) -> None:
        self._read = 0
        self._offsets: defaultdict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_REMEMBERED))

    def latest(self, log: Path, problem: Problem) -> list[Rollout]:
        with log.open("rb") as file:
            file.seek(self._read)
            for line in file:
                row = json.loads(line)
                if row["role"] != TEACHER and row["scores"]:
                    self._offsets[row["id"]].append(self._read)
                self._read += len(line)
            rollouts = []
            for offset in self._offsets.get(problem.id, ()):
                file.seek(offset)
                rollouts.append(Rollout.from_log_row(json.loads(file.readline()), problem))
        return rollouts
