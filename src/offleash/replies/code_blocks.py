"""Finding the fenced code blocks in a reply."""

import re
from collections.abc import Collection

# A closing fence may touch tags such as </answer> and [/ANSWER], or an end token.
_TAGS = re.compile(r"(?:\s|</\w+>|\[/\w+\]|<[|｜][^<>]*>|<end_of_turn>|<eos>)*+")


def code_blocks(reply: str, languages: Collection[str]) -> list[str]:
    """`languages` must be in lower case."""
    return [text for label, text in labelled_blocks(reply) if label in languages]


def labelled_blocks(reply: str) -> list[tuple[str, str]]:
    """Return each block's label, in lower case, and its text. A last block need not be closed."""
    blocks: list[tuple[str, list[str]]] = []
    fence, margin = "", ""
    for line in reply.split("\n"):
        if fence:
            last_code = _before_closing(line, fence)
            blocks[-1][1].append((line if last_code is None else last_code).removeprefix(margin))
            if last_code is not None:
                fence = ""
            continue
        before, ticks, after = line.partition("```")
        label = after.lstrip("`")
        if ticks and "```" not in label and len(after.split()) <= 1:
            fence = ticks + "`" * (len(after) - len(label))
            margin = before if before.isspace() else ""
            blocks.append((label.strip().lower(), []))
    return [(label, "\n".join(lines).rstrip()) for label, lines in blocks]


def _before_closing(line: str, fence: str) -> str | None:
    """Return the code before the fence if this line closes the block, and None if it does not."""
    before, found, after = line.rpartition(fence)
    if not found:
        return None
    prose_follows = not before.strip() and not after[:1].isalnum()
    return before.rstrip("`") if prose_follows or _TAGS.fullmatch(after) else None
