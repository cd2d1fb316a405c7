"""Providers have different names for the ways in which a reply can end."""

from collections.abc import Mapping
from typing import Any

from offleash.records.columns import is_missing, plain_name, structured

_BY_THE_MODEL = {
    "stop",  # OpenAI, and most that follow it
    "eos",  # Together
    "eostoken",  # Text Generation Inference and watsonx
    "endturn",  # Anthropic and Bedrock
    "stopsequence",
    "complete",  # Cohere
    "completed",  # verl
    *("end", "endoftext", "finish", "finished", "normal"),
    *("toolcall", "toolcalls", "tooluse", "functioncall"),
}
_BY_A_FAILURE = {"error", "abort", "aborted", "insufficientsystemresource", "networkerror"}


def is_unfinished(reason: Any) -> bool:
    """Return whether something other than the model ended the reply. Without a reason, nothing did."""
    return not is_missing(reason) and _name(reason) not in _BY_THE_MODEL


def is_failure(reason: Any) -> bool:
    return _name(reason) in _BY_A_FAILURE


def _name(reason: Any) -> str:
    """Read the name, also from SGLang's `{"type": "stop"}` and from a printed enum's `FinishReason.STOP`."""
    if isinstance(fields := structured(reason), Mapping):
        reason = fields.get("type")
    return plain_name(str(reason).rstrip(". ").rpartition(".")[2])
