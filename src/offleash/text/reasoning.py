"""The reasoning block, `<think>…</think>`, and the reply that follows it."""

_OPEN, _CLOSE = "<think>", "</think>"


def opens_reasoning(prompt: str) -> bool:
    """Whether the prompt ends by opening a reasoning block, as many chat templates do."""
    return prompt.rstrip().endswith(_OPEN)


def reply_of(completion: str, in_reasoning: bool = False) -> str:
    """What follows the reasoning. Reasoning that never closes is followed by nothing."""
    _, closed, after = completion.rpartition(_CLOSE)
    if in_reasoning and not closed:
        return ""
    return after.partition(_OPEN)[0]
