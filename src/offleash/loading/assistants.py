"""Opening the model or endpoint that judges or summarises."""

from contextlib import ExitStack, closing
from typing import Any

from offleash.assistants.base import Assistant, Endpoint
from offleash.assistants.local import CACHE_BYTES, LocalAssistant
from offleash.engine.devices import choose_device
from offleash.engine.families import skeleton
from offleash.errors import OffleashError
from offleash.loading.locating import locate_model
from offleash.reports.progress import TerminalProgress
from offleash.settings import EnvironmentSettings, is_address
from offleash.training.progress import Progress


def make_assistant(
    choice: Any, settings: EnvironmentSettings, progress: Progress, stack: ExitStack
) -> Assistant:
    if is_address(choice):
        patience = settings.judge_timeout, settings.judge_retries
        endpoint = stack.enter_context(
            closing(Endpoint(choice, settings.judge_model, *patience, progress.note))
        )
        endpoint.check()
        return endpoint
    try:
        source = locate_model(choice, None, None, progress)
    except OffleashError as error:
        raise OffleashError(str(error).replace("--model", "--judge or --summariser")) from None
    device = choose_device(getattr(settings, "device", "auto"))
    return stack.enter_context(closing(LocalAssistant(source, device, progress.note)))


def assistant_bytes(choice: Any) -> int:
    """Return the memory that a judge or summariser will take on this machine's device."""
    if choice is None or is_address(choice):
        return 0
    source = locate_model(choice, None, None, TerminalProgress(quiet=True))
    return int(4 * skeleton(source.config).num_parameters() + CACHE_BYTES)
