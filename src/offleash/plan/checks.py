"""Refusing settings that contradict each other, that nothing uses, or that leave a recipe nothing to learn from."""

from collections.abc import Callable, Iterable, Sequence

from offleash.errors import OffleashError
from offleash.grading.verifiers.base import Verifier
from offleash.methods.base import Recipe
from offleash.methods.hints.stage import hint_ids
from offleash.methods.registry import AllSettings, users_of
from offleash.plan.rewards import named_reward
from offleash.settings import MarkerSettings, TrainSettings, as_json, flag, plain_defaults
from offleash.training.kl_penalty import KLReward
from offleash.training.rewards.base import Reward, RewardMaker, factor_of, needs_verifier
from offleash.training.rewards.overlong import Overlong
from offleash.training.stage import Stage
from offleash.training.task import Task


def check_length(settings: TrainSettings) -> None:
    for name, in_steps in (("epochs", "steps"), ("warmup_ratio", "warmup_steps")):
        if getattr(settings, name) is not None and in_steps in settings.given():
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


def check_reward_weights(
    settings: TrainSettings, stages: Sequence[Stage], verifier: Verifier | None, rewards: Sequence[Reward]
) -> None:
    rewarded = [stage for stage in stages if stage.rewarded]
    if not rewarded and (settings.kl_in_reward or settings.verifier_weight != 1):
        idle = "--kl-in-reward" if settings.kl_in_reward else "--verifier-weight"
        raise OffleashError(f"{settings.recipe_name} uses no reward here. Leave out {idle}.")
    if settings.verifier_weight == 1:
        return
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
        if not any(reward.weight for reward in paid if not isinstance(reward, Overlong | KLReward)):
            raise OffleashError("With --verifier-weight 0 there is nothing to learn from. Add a --reward.")


def check_graded(settings: TrainSettings, stages: Sequence[Stage], verifier: Verifier | None) -> None:
    if verifier is None and not all(stage.updates_weights for stage in stages):
        raise OffleashError(
            f"{settings.recipe_name} learns from its correct samples. Give golds or a --verifier."
        )


def check_flags_are_used(
    settings: TrainSettings, recipes: Iterable[Recipe], warn: Callable[[str], None]
) -> None:
    """Refuse a given setting that is not its default and would have no effect, or warn where its field says so."""
    used = used_settings(settings, recipes)
    for name, (value, _) in settings.given().items():
        if name in used or as_json(value) in (plain_defaults(AllSettings)[name], [], ""):
            continue
        fault = f"{flag(name)} is for {', '.join(users_of(name))}, not {settings.recipe_name}."
        if not AllSettings.trait(name, "warn_if_unused"):
            raise OffleashError(f"{fault} Leave it out.")
        warn(f"{fault} It is ignored.")


def used_settings(settings: TrainSettings, recipes: Iterable[Recipe]) -> set[str]:
    used = set(TrainSettings.model_fields)
    if not settings.eval_logit_penalty:  # Outside the methods, only that uses the markers.
        used -= set(MarkerSettings.model_fields)
    for recipe in recipes:
        used.update(recipe.settings.model_fields)
    for reward in filter(None, map(named_reward, settings.reward)):
        used.update(reward.settings.model_fields)
    return used


def check_hard_problems(settings: TrainSettings, stages: Sequence[Stage], task: Task) -> None:
    for name in (flag(name) for name in ("adaptive_sampling", "hints") if getattr(settings, name)):
        if not any(stage.rewarded for stage in stages):
            raise OffleashError(
                f"{name} is for recipes that compare rewards, and {settings.recipe_name} does not. Leave it out."
            )
        if task.pipeline.verifier is None:
            raise OffleashError(f"{name} needs to know what is correct. Give golds or a --verifier.")
        if not settings.verifier_weight:
            raise OffleashError(
                f"{name} goes by the verifier, which only measures at --verifier-weight 0. Leave one of them out."
            )
    if settings.hints:
        _check_hints(task)


def _check_hints(task: Task) -> None:
    if any(each.environment.max_turns > 1 or each.environment.opens for each in task.sources):
        raise OffleashError(
            "--hints starts a single reply, and a worked solution need not fit what an environment answers. "
            "Leave it out, and imitate the demonstrations with --sft-steps."
        )
    if not any(hint_ids(task, problem) for problem in task.problems if problem.demonstration):
        raise OffleashError(
            "--hints needs worked solutions, and no problem has one with a start that is free of the answer and "
            "within --max-new-tokens. Name their column with --demonstration-column, or try --adaptive-sampling."
        )
