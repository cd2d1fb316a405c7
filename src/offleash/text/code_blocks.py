"""The fenced blocks of code in a reply."""

from collections.abc import Collection


def code_blocks(reply: str, languages: Collection[str]) -> list[str]:
    """Those marked with one of the languages, in lower case. A last block need not be closed."""
    blocks: list[tuple[str, list[str]]] = []
    fence, margin = "", ""
    for line in reply.split("\n"):
        before, ticks, after = line.partition("```")
        if not fence and ticks and "```" not in after.lstrip("`") and len(after.split()) <= 1:
            fence, margin = ticks + after[: len(after) - len(after.lstrip("`"))], before * before.isspace()
            blocks.append((after.strip().lstrip("`").lower(), []))
        elif fence and line.rstrip().endswith(fence):
            blocks[-1][1].append(line.rstrip().removesuffix(fence).removeprefix(margin))
            fence = ""
        elif fence:
            blocks[-1][1].append(line.removeprefix(margin))
    return ["\n".join(lines).rstrip() for language, lines in blocks if language in languages]
