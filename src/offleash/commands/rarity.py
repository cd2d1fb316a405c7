"""The base model's probability of the solutions that only the trained model wrote.

Distinct texts are distinct token sequences, so their probabilities add up to a guaranteed lower bound on the base
model's chance of solving the problem. The bound can show that a solution is rare, but never that it is out of
reach.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from offleash.audits.comparison import ChangedProblem, Rarity
from offleash.audits.pairing import Pair
from offleash.audits.reading import Note
from offleash.audits.samples import ProblemSamples, Side
from offleash.engine.devices import choose_device
from offleash.engine.learner import Learner
from offleash.engine.models import load_model
from offleash.engine.packing import Continuation
from offleash.engine.prompts import Prompter
from offleash.engine.selfcheck import make_policy
from offleash.errors import OffleashError
from offleash.loading.locating import locate_model
from offleash.records.problem import Problem
from offleash.records.run import RunFolder
from offleash.reports.progress import TerminalProgress
from offleash.settings import PromptSettings, read_settings

_MOST_PROBLEMS = 100


def with_rarity(
    gained: Sequence[ChangedProblem],
    pairs: Sequence[Pair],
    base: Side,
    base_model: Any,
    trained_model: Any,
    run: RunFolder | None,
    note: Note,
) -> list[ChangedProblem]:
    """Return the gained problems, with a rarity added to those whose solutions can be scored."""
    if base_model is None:
        raise OffleashError(
            f"{base.name} does not say which model drew it. Give --base-model and --trained-model."
        )
    if "played_in" in base.settings:
        raise OffleashError(
            f"{base.name} was sampled in an environment, and rarity is for one turn. Leave it out."
        )
    if any(
        len(base.settings.get(name, ())) > 1 for name in ("temperature", "prompt_style", "max_new_tokens")
    ):
        raise OffleashError(
            f"{base.name} was sampled in several ways. For rarity, audit one set's files at a time."
        )
    wanted = {change.id for change in gained[:_MOST_PROBLEMS]}
    problems = {
        pair.id: pair.trained
        for pair in pairs
        if pair.id in wanted and pair.trained.solutions and pair.trained.prompt
    }
    if len(problems) < len(gained):
        note(
            f"Rarity needs a prompt and a finished solution, and is given for {_MOST_PROBLEMS} problems at most."
        )
    if not problems:
        return list(gained)
    if "prompt_style" not in base.settings:
        note(
            "The samples do not say how their prompts were put, so rarity assumes the model's own chat template."
        )
    if not base.setting("temperature") or base.setting("top_k") or base.setting("top_p") not in (None, 1):
        note(
            f"Rarity is for sampling at temperature {base.setting('temperature') or 1} from the whole vocabulary."
        )
    recorded = run.config().model if run else None
    revision = recorded.revision if recorded and recorded.name == base_model else None
    before = _log10_of_solutions(base_model, revision, problems, base)
    after = _log10_of_solutions(trained_model, None, problems, base) if trained_model is not None else {}
    rarities = {name: Rarity(*own, after[name][1] if name in after else None) for name, own in before.items()}
    return [replace(change, rarity=rarities.get(change.id)) for change in gained]


def _log10_of_solutions(
    model: Any, revision: str | None, problems: Mapping[str, ProblemSamples], base: Side
) -> dict[str, tuple[int, float]]:
    """Return, for each problem, the number of solutions scored and the log10 of their total probability."""
    source = locate_model(model, None, revision, TerminalProgress())
    style = base.setting("prompt_style")
    prompter = Prompter(source, read_settings(PromptSettings, None, style if isinstance(style, dict) else {}))
    policy, _ = make_policy(load_model(source, choose_device("auto")).requires_grad_(False))
    scorer = Learner(policy, temperature=base.setting("temperature") or 1.0)
    totals = {}
    for name, samples in problems.items():
        prompt = prompter.render(
            Problem(name, samples.prompt or "", origin=samples.origin, tools=samples.tools)
        )
        room = min(base.setting("max_new_tokens") or math.inf, (source.context or math.inf) - len(prompt.ids))
        encoded = ((text, prompter.encode_reply(text, prompt)) for text in samples.solutions or ())
        # Count only the sequences that the sampler could have generated and that decode to the graded text.
        sequences = [
            ids
            for text, ids in encoded
            if len(ids) <= room
            and prompter.decode(ids) == text
            and not set(ids[:-1]) & set(prompter.stop_ids)
        ]
        if sequences:
            scores = scorer.score(Continuation.whole(prompt.ids, ids) for ids in sequences)
            total = torch.stack([logprobs.sum() for logprobs in scores.values()]).logsumexp(0)
            totals[name] = len(scores), total.item() / math.log(10)
    return totals
