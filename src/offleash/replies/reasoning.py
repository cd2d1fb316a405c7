"""Separating a completion's reasoning block, such as `<think>…</think>`, from its reply."""

import re
from collections.abc import Iterator

# This maps each opening delimiter to the ones that close it.
_OF_MODELS = {
    "<think>": ("</think>",),  # DeepSeek, Qwen, GLM, OLMo and Nemotron
    "[THINK]": ("[/THINK]",),  # Mistral
    "<|channel>thought": ("<channel|>",),  # Gemma 4
    "<|channel|>analysis<|message|>": (  # gpt-oss
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
        "assistantfinal",  # This is what a log without special tokens keeps.
    ),
    "<seed:think>": ("</seed:think>",),  # Seed-OSS
    "◁think▷": ("◁/think▷",),  # Kimi-VL
    "<thought>": ("</thought>",),  # EXAONE Deep
    "<|START_THINKING|>": ("<|END_THINKING|><|START_RESPONSE|>", "<|END_THINKING|>"),  # Command A
}
DELIMITERS = {
    **_OF_MODELS,
    # Prompts and public data sets ask for the rest.
    "<thinking>": ("</thinking>",),
    "<reasoning>": ("</reasoning>",),
    "<THINK>": ("</THINK>",),
    "<REASONING>": ("</REASONING>",),
    "<start_working_out>": ("<end_working_out>",),
    "<|begin_of_thought|>": ("<|end_of_thought|>",),
}
END_TOKENS = (
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|end_of_solution|>",
    "<｜end▁of▁sentence｜>",
    "<|END_RESPONSE|>",
    "<|END_OF_TURN_TOKEN|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "</s>",
    "<pad>",
)

_OPENINGS = tuple(DELIMITERS)
_DELIMITER = re.compile(
    "|".join(re.escape(each) for opening, closings in DELIMITERS.items() for each in (opening, *closings))
)


def opens_reasoning(prompt: str) -> bool:
    return prompt.rstrip().endswith(_OPENINGS)


def opening_of(prompt: str) -> str:
    """Return the delimiter with which the prompt opens a reasoning block at its end, or ""."""
    return next(filter(prompt.rstrip().endswith, _OPENINGS), "")


def split_reasoning(text: str, opened: str = "") -> tuple[str | None, str | None]:
    """Return the reasoning, or None without any, and the text after it, or None if it is never closed.

    Only a model's own delimiters count, and the one that the prompt `opened`. Tags that a prompt asks for are text.
    """
    for opening in filter(None, (opened, *_OF_MODELS)):
        for closing in DELIMITERS[opening]:
            thought, closed, answer = text.rpartition(closing)
            if closed:
                return thought.strip().removeprefix(opening).strip(), answer.lstrip()
        if text.lstrip().startswith(opening):
            return without_opening(text), None
    return None, text


def without_opening(text: str) -> str:
    text = text.lstrip()
    opening = next((each for each in _OPENINGS if text.startswith(each)), "")
    return text.removeprefix(opening).lstrip()


def reply_of(completion: str, in_reasoning: bool = False) -> str:
    """Return the last text outside the reasoning, without end tokens. An unclosed block runs to the end."""
    if not has_reasoning_block(completion, in_reasoning):
        return _without_end_tokens(completion)
    outside, position = [], 0
    for start, _, _, end in _blocks(completion, in_reasoning):
        outside.append(completion[position:start])
        position = end
    outside.append(completion[position:])
    return next((text for text in map(_without_end_tokens, reversed(outside)) if text.strip()), "")


def has_reasoning_block(completion: str, in_reasoning: bool = False) -> bool:
    # Most completions have none of these substrings, and testing for them is much faster than the regex.
    is_possible = (
        "<" in completion or "[" in completion or "◁" in completion or "assistantfinal" in completion
    )
    return in_reasoning or (is_possible and _DELIMITER.search(completion) is not None)


def reasoning_bounds(completion: str, in_reasoning: bool = False) -> tuple[int, int]:
    """Return where the reasoning starts and ends. A completion without a block is all reasoning."""
    blocks = list(_blocks(completion, in_reasoning))
    return (blocks[0][1], blocks[-1][2]) if blocks else (0, len(completion))


def _blocks(completion: str, in_reasoning: bool) -> Iterator[tuple[int, int, int, int]]:
    """Yield where each block starts, where its content starts and ends, and where the block ends."""
    start = content_start = 0
    is_open, closings = in_reasoning, None
    for found in _DELIMITER.finditer(completion):
        if found[0] in DELIMITERS:
            if not is_open:
                is_open, closings = True, DELIMITERS[found[0]]
                start, content_start = found.span()
        elif closings is None or found[0] in closings:
            # If no opening delimiter was seen, the prompt opened the block.
            yield start, content_start, found.start(), found.end()
            is_open, closings = False, None
            start = content_start = found.end()
    if is_open:
        yield start, content_start, len(completion), len(completion)


def _without_end_tokens(text: str) -> str:
    end = len(text.rstrip())
    if not text.endswith(END_TOKENS, 0, end):
        return text
    while token := next((each for each in END_TOKENS if text.endswith(each, 0, end)), None):
        end -= len(token)
        while end and text[end - 1].isspace():
            end -= 1
    return text[:end]
