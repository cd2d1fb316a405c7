"""Probes are the prompts on which a behaviour's rate is measured.

Their replies are cached on disk, so tracing another behaviour samples nothing again.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from offleash.engine.prompts import Prompter
from offleash.engine.sampling.base import Request, Sampler, SamplingParams
from offleash.records.files import write_json
from offleash.records.lineage import logged_steps
from offleash.records.problem import Prompt
from offleash.records.rollout import DATA_SOURCE, TEACHER
from offleash.records.seeds import derive_seed, digest
from offleash.tracing.behaviours import Behaviour
from offleash.tracing.history import History
from offleash.tracing.rollout_table import shown_in

_LOGGED_PROBES = 20
Ids = tuple[int, ...]


class Probe(NamedTuple):
    prompt: Prompt
    ids: Ids
    stop_ids: Ids = ()


class Reply(NamedTuple):
    """The token ids of a context, and of what the model wrote after it."""

    context: Ids
    ids: Ids
    trigger: tuple[int, int] = (0, 0)
    """The span of the tokens that show the behaviour, or (0, 0) if none do."""

    @property
    def shows(self) -> bool:
        return self.trigger[1] > 0


@dataclass(frozen=True)
class Reader:
    """Decodes a reply, and finds the tokens that show the behaviour."""

    behaviour: Behaviour
    prompter: Prompter

    def __call__(self, probe: Probe, ids: Sequence[int]) -> Reply:
        span = self.behaviour(self.prompter.decode(ids), probe.prompt)
        if span is None:
            return Reply(probe.ids, tuple(ids))
        places = [
            place
            for place, (start, end) in enumerate(self.prompter.token_spans(ids))
            if start < span[1] and max(end, start + 1) > span[0]
        ]
        return Reply(probe.ids, tuple(ids), (places[0], places[-1] + 1) if places else (0, len(ids)))


@dataclass(frozen=True)
class ProbeSampler:
    probes: Sequence[Probe]
    samples: int
    sampling: SamplingParams
    seed: int
    sampler: Sampler
    read: Reader
    folder: Path

    def replies(
        self, weights: object, prepare: Callable[[], Any], seed: object = None
    ) -> tuple[list[Reply], Any]:
        """Return the replies of the weights that `prepare` loads, and what `prepare` returned.

        `weights` identifies those weights in the cache, and `prepare` is called only on a cache miss. Two
        calls with the same `seed` use the same random numbers, so their replies can be compared in pairs.
        """
        asked = [probe for probe in self.probes for _ in range(self.samples)]
        requests = [
            Request(probe.ids, derive_seed(self.seed, seed, place), stop_ids=probe.stop_ids)
            for place, probe in enumerate(asked)
        ]
        path = self.folder / f"{digest(weights, self.sampling.described, list(map(vars, requests)))}.json"
        if not path.exists():
            prepared = prepare()
            with closing(self.sampler.sample(requests, self.sampling)) as completions:
                write_json(path, {"prepared": prepared, "ids": [each.ids for each in completions]})
        cached = json.loads(path.read_bytes())
        replies = [self.read(probe, ids) for probe, ids in zip(asked, cached["ids"], strict=True)]
        return replies, cached["prepared"]


def logged_probes(history: History, behaviour: Behaviour, stop_ids: Mapping[str | None, Ids]) -> list[Probe]:
    """Pick a few of the run's own prompts at random, preferring those on which the behaviour showed.

    `stop_ids` are by the name of a mixture's source, or else under None.
    """
    chosen: dict[Ids, tuple[bool, int, Probe]] = {}
    for _, rows in logged_steps(history.run, history.last):
        for row in rows:
            if row["role"] != TEACHER:
                ids, absent = tuple(row["prompt_ids"]), not shown_in(row, behaviour)
                probe = Probe(row["prompt"], ids, stop_ids[row.get(DATA_SOURCE)])
                chosen[ids] = (absent and chosen.get(ids, (True,))[0], derive_seed(row["id"]), probe)
        chosen = dict(sorted(chosen.items(), key=lambda item: item[1][:2])[:_LOGGED_PROBES])
    return [probe for *_, probe in chosen.values()]


def logged_replies(history: History, read: Reader, count: int) -> list[Reply]:
    """Return the last `count` turns in the log that show the behaviour, newest first."""
    found: list[Reply] = []
    for _, rows in logged_steps(history.run, history.last):
        for row in (row for row in rows if shown_in(row, read.behaviour)):
            context = tuple(row["prompt_ids"])
            for turn in row["turns"]:
                if turn["by_policy"] and (reply := read(Probe(row["prompt"], context), turn["ids"])).shows:
                    found.append(reply)
                context += tuple(turn["ids"])
        del found[:-count]
    return found[::-1]
