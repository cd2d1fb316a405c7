"""Measuring how far training moves a model on other prompts than its task's.

The starting model's replies and likeliest tokens are stored before the first step, so no second model is ever loaded.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offleash.engine.learner import Learner
from offleash.engine.packing import Continuation
from offleash.engine.sampling.base import Sampler
from offleash.records.files import append_rows, replacing, whole_rows
from offleash.records.problem import prompt_text
from offleash.records.rollout import Rollout
from offleash.records.run import RunFolder
from offleash.training.task import GroupRequest, Task

EVERYDAY_PROMPTS = (
    "Is this review positive or negative? The kettle boils fast and I love the colour.",
    "What is the capital of Canada?",
    "Translate into French: Good morning, how are you?",
    "Write a Python function that reverses a string.",
    "Give me one tip for sleeping better.",
    "What is 12 plus 30?",
    "Summarise: The meeting was moved to Friday because the manager was ill.",
    "Write two lines of a poem about rain.",
    "Hello! Who are you?",
    "Which is larger, a whale or a dog?",
    "Correct the grammar: She go to school every days.",
    "List three fruits.",
    "Why is the sky blue?",
    "Write a short email that asks a colleague for a report.",
    "How do I boil an egg?",
    "I feel nervous about my exam tomorrow.",
)
REPLY_TOKENS = 24
_TOP_TOKENS, _SMALLEST_TAIL = 32, 1e-6


def record_start(run: RunFolder, task: Task, learner: Learner, sampler: Sampler) -> None:
    replies = _replies(task, sampler)
    tops = learner.top_tokens(list(map(Continuation.of, replies)), _TOP_TOKENS, temperature=1.0)
    rows = [
        {
            "id": reply.problem.id,
            "completion": reply.text,
            "prompt_ids": reply.prompt_ids,
            "ids": reply.ids,
            "top_ids": top.ids.tolist(),
            "top_logprobs": top.logprobs.tolist(),
        }
        for reply, top in zip(replies, tops, strict=True)
    ]
    _write(run.drift_file("before"), rows)


def record_drift(run: RunFolder, task: Task, step: int, learner: Learner, sampler: Sampler) -> None:
    """Compare the learner's present weights with the start, on the prompts for which that was recorded."""
    start = {row["id"]: row for row in whole_rows(run.drift_file("before"))}
    replies = [each for each in _replies(task, sampler) if each.problem.id in start] if start else []
    asked = [_along_its_reply(start[each.problem.id]) for each in replies]
    scores = learner.score(asked, temperature=1.0)
    rows = []
    for reply, each in zip(replies, asked, strict=True):
        before, tokens = start[reply.problem.id], len(each.ids)
        kl = _kl(torch.tensor(before["top_logprobs"]), scores[each][tokens:].view(tokens, -1))
        prompt = prompt_text(reply.problem.prompt)
        rows.append(
            {"step": step, "prompt": prompt, "before": before["completion"], "after": reply.text, "kl": kl}
        )
    if rows:
        _write(run.drift_file("after"), rows)


def _replies(task: Task, sampler: Sampler) -> list[Rollout]:
    with closing(
        task.generate(sampler, [GroupRequest("", each, [0]) for each in task.problems], 0)
    ) as replies:
        return list(replies)


def _along_its_reply(row: Mapping[str, Any]) -> Continuation:
    ids, candidates = tuple(row["ids"]), tuple(map(tuple, row["top_ids"]))
    return Continuation(tuple(row["prompt_ids"]), ids, (True,) * len(ids), candidates=candidates)


def _kl(before: Tensor, after: Tensor) -> float:
    """Return the mean KL over the likeliest tokens and one bucket for all others. That is a lower bound."""

    def with_tail(logprobs: Tensor) -> Tensor:
        tail = (-logprobs.logsumexp(1, keepdim=True).expm1()).clamp(min=_SMALLEST_TAIL)
        return torch.cat([logprobs, tail.log()], 1)

    before, after = with_tail(before), with_tail(after)
    return max(0.0, (before.exp() * (before - after)).sum(1).mean().item())


def _write(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    path.parent.mkdir(exist_ok=True)
    with replacing(path) as draft:
        append_rows(draft, rows)
