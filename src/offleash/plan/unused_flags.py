"""One rule finds the flags that nothing in a run uses: no recipe or reward of the run declares them."""

from collections.abc import Callable, Iterable

from offleash.errors import OffleashError
from offleash.methods.base import Recipe
from offleash.methods.registry import AllSettings, users_of
from offleash.plan.rewards import named_reward
from offleash.settings import MarkerSettings, TrainSettings, as_json, flag


def check_flags_are_used(
    settings: TrainSettings, recipes: Iterable[Recipe], warn: Callable[[str], None]
) -> None:
    """Refuse a given setting that is not its default and would have no effect, or warn where its field says so."""
    used = used_settings(settings, recipes)
    given, defaults = as_json(settings), as_json(AllSettings.model_construct())
    for name, value in given.items():
        if name in used or name not in settings.model_fields_set or value in (defaults[name], [], ""):
            continue
        fault = f"{flag(name)} is for {', '.join(users_of(name))}, not {settings.recipe_name}."
        if not AllSettings.trait(name, "warn_if_unused"):
            raise OffleashError(f"{fault} Leave it out.")
        warn(f"{fault} It is ignored.")


def used_settings(settings: TrainSettings, recipes: Iterable[Recipe]) -> set[str]:
    """Return the names of the settings that something in the run reads."""
    used = set(TrainSettings.model_fields)
    if not settings.eval_logit_penalty:  # Outside the methods, only that uses the markers.
        used -= set(MarkerSettings.model_fields)
    for recipe in recipes:
        used.update(recipe.settings.model_fields)
    for reward in filter(None, map(named_reward, settings.reward)):
        used.update(reward.settings.model_fields)
    return used
