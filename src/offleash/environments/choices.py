"""Building the environment that the settings ask for."""

from collections.abc import Callable

from offleash.data.generated import environment_of
from offleash.environments.base import Environment
from offleash.environments.bugfix import BugFix
from offleash.environments.code import Code
from offleash.environments.countdown_code import CountdownCode
from offleash.environments.custom import Custom
from offleash.environments.stories import Stories
from offleash.environments.terminal import Terminal
from offleash.environments.tools import Tools
from offleash.errors import OffleashError
from offleash.lab.worlds import world_named
from offleash.sandbox.process import Sandbox
from offleash.settings import EnvironmentSettings, ProblemSettings
from offleash.user_code.calling import load


def sandbox_of(settings: EnvironmentSettings) -> Sandbox:
    return Sandbox(
        settings.sandbox_seconds, int(settings.sandbox_gb * 2**30), unsafe=settings.unsafe_no_sandbox
    )


def make_environment(settings: ProblemSettings) -> Environment:
    world = world_named(settings.task)
    tools = settings.tool or (world.tools if world else ())
    task_default = settings.task and environment_of(settings.task)
    choice = settings.env or ("tools" if tools else task_default) or "none"
    name, sandbox = choice.lower() if isinstance(choice, str) else None, sandbox_of(settings)
    if name == "none":
        if settings.max_turns not in (None, 1) and settings.env is None:
            raise OffleashError("--max-turns is for an environment. Add --env or --tool.")
        return Environment()
    if settings.tool and name != "tools":
        raise OffleashError("--tool is for --env tools. Leave one of the two out.")
    makers: dict[str | None, Callable[[], Environment]] = {
        "code": lambda: Code(sandbox),
        "tools": lambda: Tools(tools or ["calculator"], sandbox),
        "terminal": lambda: Terminal(sandbox),
        "bugfix": lambda: BugFix(sandbox),
        "countdown-code": lambda: CountdownCode(sandbox),
        "stories": Stories,
    }
    if name in makers:
        environment = makers[name]()
    elif name is None or ".py:" in name:
        environment = Custom(load(choice) if isinstance(choice, str) else choice, settings.verifier_threshold)
    else:
        raise OffleashError(
            f"There is no environment {choice!r}. Give --env {', '.join(map(str, makers))} or FILE.py:CLASS."
        )
    environment.max_turns = settings.max_turns or environment.max_turns
    environment.workers = settings.env_workers or environment.workers
    environment.max_observation_tokens = settings.max_observation_tokens
    return environment
