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


def has_reasoning_block(completion: str, in_reasoning: bool = False) -> bool:
    return in_reasoning or _OPEN in completion or _CLOSE in completion


def reasoning_bounds(completion: str, in_reasoning: bool = False) -> tuple[int, int]:
    """Where the reasoning starts and ends. A completion without a block reasons in the open, so all of it counts."""
    end = completion.rfind(_CLOSE) if _CLOSE in completion else len(completion)
    opening = -1 if in_reasoning else completion.find(_OPEN, 0, end)
    return 0 if opening < 0 else opening + len(_OPEN), end
