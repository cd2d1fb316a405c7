"""Collecting one step's rollouts."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from offleash.engine.sampling.base import Request, Sampler
from offleash.engine.terms import Term
from offleash.grading.verifiers.functions import TrainerState
from offleash.records.files import replacing, whole_rows
from offleash.records.problem import Problem
from offleash.records.rollout import TEACHER, Group, Rollout
from offleash.records.run import RunFolder
from offleash.records.seeds import derive_seed
from offleash.training.checkpoints import TrainState
from offleash.training.metrics import logged_metrics
from offleash.training.progress import Progress
from offleash.training.stage import Models
from offleash.training.task import GroupRequest, Task
from offleash.training.timeline import ScheduledStage


class LoopStep:
    """The `Step` that a stage sees. It keeps all that the stage makes, for the log."""

    def __init__(
        self,
        scheduled: ScheduledStage,
        before: TrainState,
        task: Task,
        models: Models,
        sampler: Sampler,
        run: RunFolder,
        progress: Progress,
        trainer_state: TrainerState,
        *,
        seed: int,
        prompts_per_step: int,
        method_metrics: Collection[str],
    ) -> None:
        stage = scheduled.stage
        self.number = before.step + 1
        self.opens_stage = self.number == scheduled.first
        self.task, self.models, self.progress = task, models, progress
        self.trainer_state, self.rollouts_file = trainer_state, run.rollouts_file
        self.groups: list[Group] = []
        self.recorded: dict[str, float | None] = {}
        self.carried = {} if self.opens_stage else dict(before.carried)
        self.next_draw: int | None = None
        self._draws: list[int | None] = []
        self._drawn: set[int] = set()
        self._sampler, self._run, self._method_metrics = sampler, run, method_metrics
        self._seed, self._prompts, self._role = seed, prompts_per_step, stage.role
        self._before, self._cursor, self._generated = before, before.cursor, 0
        self._stage_offsets = {stage.name: before.rollouts_bytes, **before.stage_offsets}
        self._labels: dict[str, Any] = {"stage": stage.name, "policy_version": before.step}
        self._follow_ups = stage.follow_ups
        self._origins: dict[str, tuple[int, GroupRequest]] = {}
        """Each sampled group's place in `groups` and its request, by the key of its first rollout."""
        self._function_logs: list[tuple[str, dict[str, list[Any]]]] = []

    def state_after(self) -> TrainState:
        """Return where the run stands after this step, except for the sizes of its logs."""
        tokens = sum(len(each.prompt_ids) + len(each.ids) for group in self.groups for each in group)
        return replace(
            self._before,
            step=self.number,
            cursor=self._cursor,
            tokens=self._before.tokens + tokens,
            generated_tokens=self._before.generated_tokens + self._generated,
            stage_offsets=self._stage_offsets,
            carried=dict(self.carried),
        )

    def next_problems(self, count: int | None = None) -> list[Problem]:
        self._draws.append(count)
        problems = self.task.problems
        chosen: list[Problem] = []
        while len(chosen) < (self._prompts if count is None else count):
            index = self.task.order.index(self._seed, self._cursor)
            self._cursor += 1
            # Each epoch has an order of its own, so one may begin with the problems that ended the last.
            if count is None or index not in self._drawn:
                chosen.append(problems[index])
                self._drawn.add(index)
            if len(self._drawn) == len(problems):
                self._drawn.clear()
        return chosen

    def sample(
        self,
        problems: Sequence[Problem],
        contexts: Sequence[str | None] | None = None,
        role: str | None = None,
    ) -> list[Group]:
        requests = self._group_requests(problems)
        if contexts is not None:
            requests = [
                replace(each, privileged=context) for each, context in zip(requests, contexts, strict=True)
            ]
        groups = self._keep(requests, self._sample(requests, role or self._role))
        self._record_function_logs()
        for follow_up in self._follow_ups:
            groups = follow_up(self, groups)
        return groups

    def extend(self, groups: Sequence[Group]) -> list[Group]:
        if not groups:
            return []
        origins = [self._origins[group[0].key] for group in groups]
        requests = [
            replace(request, samples=range(len(group), len(group) + self.task.samples))
            for group, (_, request) in zip(groups, origins, strict=True)
        ]
        further = self._sample(requests, groups[0][0].role, follow_up=True)
        for (place, _), more in zip(origins, further, strict=True):
            self.groups[place] = self.task.pipeline.totalled(self.groups[place] + more)
        return [self.groups[place] for place, _ in origins]

    def sample_hinted(self, problems: Sequence[Problem], hints: Sequence[tuple[int, ...]]) -> list[Group]:
        if not problems:
            return []
        plain = self._group_requests(problems)
        requests = [replace(request, hint=hint) for request, hint in zip(plain, hints, strict=True)]
        return self._keep(requests, self._sample(requests, self._role, follow_up=True))

    def expected_draws(self) -> list[int | None]:
        """Return the counts that the next step should give `next_problems`: the one announced, or else this step's."""
        return self._draws if self.next_draw is None else [self.next_draw]

    def requests_if_drawing(self, counts: Iterable[int | None]) -> list[Request]:
        """Return what the step will ask of the sampler, if it draws its problems by these counts and samples them."""
        problems = [problem for count in counts for problem in self.next_problems(count)]
        return self.task.first_requests(self._group_requests(problems), self._seed)

    def demonstrations(self, problems: Sequence[Problem]) -> list[Group]:
        return self._as_demonstrations(map(self.task.demonstration, problems))

    def logged(self, stages: Collection[str], *, trained_only: bool = False) -> Iterator[Rollout]:
        problems = {problem.id: problem for problem in self.task.problems}
        for row in whole_rows(self.rollouts_file, min(self._stage_offsets[name] for name in stages)):
            if row["stage"] in stages and row["role"] != TEACHER and (row["terms"] or not trained_only):
                yield Rollout.from_log_row(row, problems[row["id"]])

    def write_file(self, name: str, text: str) -> Path:
        with replacing(self._run.path / name) as draft:
            draft.write_text(text, encoding="utf-8")
        return self._run.path / name

    def copies(self, rollouts: Iterable[Rollout]) -> list[Group]:
        originals = {rollout.copy_of or rollout.key: rollout for rollout in rollouts}
        return self._as_demonstrations(
            replace(originals[key], copy_of=key, sample=0, scores={}, extra={}, reward=None, entropy=None)
            for key in sorted(originals, key=lambda key: derive_seed(self._seed, self.number, key))
        )

    def cosine(self, terms: Sequence[Term], others: Sequence[Term]) -> float | None:
        self._sampler.before_update([], self.task.sampling)
        return self.models.policy.cosine(terms, others)

    def record(self, metrics: Mapping[str, float | None]) -> None:
        self.recorded |= metrics

    def _sample(self, group_requests: Sequence[GroupRequest], role: str, **labels: Any) -> list[Group]:
        report, labels = partial(self.progress.working, "sampling"), labels | self._labels
        groups = self.task.sample_groups(
            self._sampler, group_requests, self._seed, report, role=role, **labels
        )
        self._generated += sum(rollout.length for group in groups for rollout in group)
        return groups

    def _keep(self, requests: Sequence[GroupRequest], groups: list[Group]) -> list[Group]:
        for request, group in zip(requests, groups, strict=True):
            self._origins[group[0].key] = len(self.groups), request
            self.groups.append(group)
        return groups

    def _record_function_logs(self) -> None:
        """Take what each function has just logged, so that no call from outside this step can count."""
        for function in self.task.pipeline.functions:
            self._function_logs.append((function.name, function.logged))
            function.logged = {}
        self.record(logged_metrics(self._function_logs, self.groups, self._method_metrics))

    def _as_demonstrations(self, rollouts: Iterable[Rollout]) -> list[Group]:
        groups: list[Group] = [
            (
                replace(
                    rollout,
                    key=f"{self._key(index)}-0",
                    role="demonstration",
                    follow_up=False,
                    **self._labels,
                ),
            )
            for index, rollout in enumerate(rollouts)
        ]
        self.groups += groups
        return groups

    def _group_requests(self, problems: Sequence[Problem]) -> list[GroupRequest]:
        samples, env_seed = range(self.task.samples), (self._seed, self.number)
        return [
            GroupRequest(self._key(index), problem, samples, env_seed)
            for index, problem in enumerate(problems)
        ]

    def _key(self, index: int) -> str:
        return f"{self.number}-{len(self.groups) + index}"
