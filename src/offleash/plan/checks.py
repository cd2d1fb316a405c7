"""These checks refuse settings that contradict each other, or that leave a recipe nothing to learn from."""

from collections.abc import Sequence

from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verifier
from offleash.settings import TrainSettings, flag
from offleash.training.rewards.base import Reward, RewardMaker, factor_of, needs_verifier
from offleash.training.rewards.overlong import Overlong
from offleash.training.stage import Stage


def check_length(settings: TrainSettings) -> None:
    for name, in_steps in (("epochs", "steps"), ("warmup_ratio", "warmup_steps")):
        if getattr(settings, name) is not None and in_steps in settings.model_fields_set:
            raise OffleashError(f"{flag(name)} and {flag(in_steps)} say the same thing. Give one of them.")


def check_learnable(settings: TrainSettings, stage: Stage, compares_rewards: bool) -> None:
    if settings.no_eval and (settings.eval_data or settings.eval_every):
        raise OffleashError("--no-eval contradicts --eval-data and --eval-every. Leave one side out.")
    if not compares_rewards:
        if settings.reward:
            model = "demonstrations" if stage.needs_demonstrations else "a teacher"
            raise OffleashError(
                f"{settings.recipe_name} imitates {model} and uses no reward. Leave out --reward."
            )
    elif settings.group_size < 2:
        raise OffleashError(
            f"{settings.recipe_name} compares the rollouts of a problem. Give a --group-size of 2 or more."
        )
    elif settings.verifier == "none" and not settings.reward:
        raise OffleashError("With --verifier none there is nothing to learn from. Add a --reward.")


def check_rewards(
    settings: TrainSettings, stages: Sequence[Stage], verifier: Verifier | None, task_rewards: Sequence[str]
) -> None:
    for stage in stages:
        names = [*task_rewards, *(reward.name for reward in stage.rewards)]
        for reward in stage.rewards:
            if names.count(reward.name) > 1:
                raise OffleashError(
                    f"{settings.recipe_name} would pay two rewards called {reward.name}. Leave out that --reward."
                )
            if needs_verifier(reward) and verifier is None:
                raise OffleashError(
                    f"Only correct answers earn {reward.name}, and nothing says which those are. "
                    "Give golds or a --verifier."
                )


def check_verifier_weight(
    settings: TrainSettings, stages: Sequence[Stage], verifier: Verifier | None, rewards: Sequence[Reward]
) -> None:
    if settings.verifier_weight == 1:
        return
    rewarded = [stage for stage in stages if stage.rewarded]
    if not rewarded:
        raise OffleashError(f"{settings.recipe_name} uses no reward here. Leave out --verifier-weight.")
    if settings.verifier_weight:
        if verifier is None:
            raise OffleashError(
                "--verifier-weight is for a verifier, and there is none. Give golds or a --verifier."
            )
        return
    for stage in rewarded:
        paid: list[Reward | RewardMaker] = [*rewards, *stage.rewards]
        if scaling := [reward.name for reward in paid if factor_of(reward)]:
            raise OffleashError(
                f"{scaling[0]} scales the verifier's score, so it does nothing at --verifier-weight 0. Raise that."
            )
        if not any(reward.weight for reward in paid if not isinstance(reward, Overlong)):
            raise OffleashError("With --verifier-weight 0 there is nothing to learn from. Add a --reward.")


def check_graded(settings: TrainSettings, stages: Sequence[Stage], verifier: Verifier | None) -> None:
    if verifier is None and not all(stage.updates_weights for stage in stages):
        raise OffleashError(
            f"{settings.recipe_name} learns from its correct samples. Give golds or a --verifier."
        )
