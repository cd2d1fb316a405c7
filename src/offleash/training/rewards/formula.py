"""A rollout's reward is written out here as a formula, so that users see all that is added to their own."""

from collections.abc import Sequence
from dataclasses import replace

from offleash.environments.base import EpisodeVerifier
from offleash.grading.verifiers.functions import FunctionVerifier
from offleash.training.rewards.base import Reward, RewardMaker, factor_of
from offleash.training.rewards.pipeline import RewardPipeline


def formula(pipeline: RewardPipeline, further: Sequence[Reward | RewardMaker]) -> str:
    """Describe the total that the pipeline gives once it has these further rewards."""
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
