"""A model's exact chance of solving a problem, summed over all correct completions."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain, islice
from typing import Any

import torch

from offleash.engine.learner import Learner
from offleash.engine.packing import Continuation
from offleash.engine.prompts import Prompter, Rendered
from offleash.engine.sampling.base import SamplingParams
from offleash.grading.verifiers.base import Verifier
from offleash.grading.verifiers.verbatim import VerbatimVerifier
from offleash.grading.verifiers.world import WorldVerifier
from offleash.lab.models import vocabulary
from offleash.lab.worlds.base import World
from offleash.records.problem import Problem

_LONGEST_GOLD, _MOST_TOKENIZATIONS = 16, 256
_Ways = list[tuple[int, ...]]
"""All the sequences of ids that write one correct completion."""


def exact_columns(
    learner: Learner,
    prompter: Prompter,
    verifier: Verifier | None,
    sampling: SamplingParams,
    problems: Sequence[Problem],
) -> dict[str, dict[str, Any]]:
    """Return the exact probabilities for each problem, by its id, or nothing if the sum would not be exact.

    That takes a verifier whose correct completions can be listed, and sampling from the whole vocabulary.
    """
    if not sampling.temperature or sampling.top_p < 1 or sampling.top_k or sampling.penalty or sampling.stop:
        return {}
    if isinstance(verifier, WorldVerifier):
        solutions = _of_a_world(verifier.world, prompter, problems, sampling.max_new_tokens)
    elif isinstance(verifier, VerbatimVerifier) and learner.placement.precision == torch.float32:
        solutions = _verbatim(prompter, problems, sampling.max_new_tokens)
    else:
        solutions = None
    if solutions is None:
        return {}
    continuations = {
        problem.id: [[Continuation.whole(prompt.ids, ids) for ids in ways] for ways in listed]
        for problem, prompt, listed in zip(problems, prompter.render_all(problems), solutions, strict=True)
    }
    every = (each for listed in continuations.values() for ways in listed for each in ways)
    logprobs = learner.score(every, sampling.temperature, batch_tokens=4096)
    chances = {
        name: [math.fsum(math.exp(math.fsum(logprobs[each].tolist())) for each in ways) for ways in listed]
        for name, listed in continuations.items()
    }
    return {
        name: {"success_probability": min(1.0, math.fsum(each)), "solution_probabilities": each}
        for name, each in chances.items()
    }


def _of_a_world(
    world: World, prompter: Prompter, problems: Sequence[Problem], most_tokens: int
) -> list[list[_Ways]] | None:
    """List each problem's solutions, given the world's own tokenizer, in which a text has one tokenization."""
    if world.judge or not prompter.has_vocabulary(vocabulary(world)) or len(prompter.stop_ids) > 1:
        return None
    stop = prompter.stop_ids

    @cache
    def ids_of(word: str) -> tuple[int, ...]:
        """Return a word's ids without the stop token. This tokenizer encodes each word by itself."""
        return prompter.encode_reply(word, Rendered("", ()))[: -len(stop) or None]

    def spelled(problem: Problem) -> Iterator[tuple[int, ...]]:
        for text in world.solutions(problem.answer):
            yield (*chain.from_iterable(map(ids_of, text.split())), *stop)

    return [[[ids] for ids in spelled(problem) if len(ids) <= most_tokens] for problem in problems]


def _verbatim(prompter: Prompter, problems: Sequence[Problem], most_tokens: int) -> list[list[_Ways]] | None:
    """List every tokenization of each gold, with each stop token, unless some gold has too many."""
    solutions = []
    for problem in problems:
        gold = str(problem.answer)
        if not gold.isascii() or len(gold) > _LONGEST_GOLD:
            return None
        found = list(islice(prompter.tokenizations.of(gold, most_tokens - 1), _MOST_TOKENIZATIONS + 1))
        if len(found) > _MOST_TOKENIZATIONS:
            return None
        solutions.append([[(*ids, stop) for ids in found for stop in prompter.stop_ids]])
    return solutions
