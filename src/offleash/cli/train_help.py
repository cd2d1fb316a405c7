"""`offleash train --help` shows the recipes and the common flags, and more only when it is asked to."""

import argparse
from typing import Any

from offleash.cli.flags import add_flag, add_settings
from offleash.cli.parser import Parser
from offleash.methods.registry import RECIPES, REWARDS, SETTINGS_OF, AllSettings
from offleash.settings import RecipeSettings, flag
from offleash.settings.base import plain_name

USAGE = "offleash train [RECIPE] --model MODEL (--task TASK | --data DATA)"
JSON_HELP = "Print the result as one JSON object."
_MORE = """`offleash train RECIPE [--reward NAME] --help` adds their own flags. --help-all
shows every flag, such as --config FILE.toml and --json."""


class TrainHelp(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option: str | None = None,
    ) -> None:
        page = Parser(usage=USAGE, description=f"{parser.description}\n\n{_choices()}", add_help=False)
        if option == "--help-all":
            page.add_argument("--json", action="store_true", help=JSON_HELP)
            add_settings(page, AllSettings)
        else:
            page.epilog = _MORE
            _add_common(page)
            _add_own(page, namespace)
        page.print_help()
        parser.exit()


def _choices() -> str:
    recipes = {
        "auto": "The default: looks first, and chooses the settings.",
        **{name: recipe.summary for name, recipe in RECIPES.items()},
        "FILE.py:FUNCTION": "Your own recipe.",
    }
    rewards = {name: reward.summary for name, reward in REWARDS.items() if reward.summary}
    tables = []
    for heading, rows in (("Recipes:", recipes), ("Rewards, for --reward:", rewards)):
        tables.append("\n".join([heading, *(f"  {name:<17} {summary}" for name, summary in rows.items())]))
    return "\n\n".join(tables)


def _add_common(page: argparse.ArgumentParser) -> None:
    group = page.add_argument_group("Common flags")
    common = [name for name in AllSettings.model_fields if AllSettings.trait(name, "common")]
    # Those of the usage line come first, in its order.
    for name in sorted(
        common, key=lambda name: USAGE.find(flag(name)) if flag(name) in USAGE else len(USAGE)
    ):
        add_flag(group, AllSettings, name)


def _add_own(page: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    """Add the flags of the recipe and the rewards that came before `--help`."""
    users = [plain_name(getattr(given, "recipe", None) or "")]
    users += [f"--reward {choice.partition('=')[0].lower()}" for choice in getattr(given, "reward", ())]
    shown = set(RecipeSettings.model_fields) - {"kl"}
    for user in filter(SETTINGS_OF.__contains__, users):
        defaults = RECIPES[user].defaults if user in RECIPES else {}
        note = " ".join(f"Its default {flag(name)} is {value:g}." for name, value in defaults.items())
        group = page.add_argument_group(f"Flags of {user}", note or None)
        for name in SETTINGS_OF[user].model_fields:
            if name not in shown:
                shown.add(name)
                add_flag(group, AllSettings, name)
