"""Applying a recipe's own defaults of shared settings, such as Adam's β₂."""

from offleash.methods.registry import RECIPES
from offleash.settings import TrainSettings


def with_recipe_defaults(settings: TrainSettings) -> TrainSettings:
    """Return the settings with the recipe's own defaults, which do not count as given.

    A setting whose plain default is None is left so, since the recipe's stages supply that value. A recipe that
    does not evaluate by default does so when it is asked to.
    """
    recipe = RECIPES.get(settings.recipe) if isinstance(settings.recipe, str) else None
    own = {
        name: value
        for name, value in (recipe.defaults.items() if recipe else ())
        if name not in settings.model_fields_set and getattr(settings, name) is not None
    }
    if settings.eval_data or settings.eval_every:
        own.pop("no_eval", None)
    return settings.model_construct(settings.model_fields_set, **dict(settings) | own)
