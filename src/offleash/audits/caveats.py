"""A caveat is a finding that changes how a verdict must be read. It is part of the verdict, wherever that is shown."""

from collections.abc import Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Caveat:
    """Neither text may hold a path or a prompt, since model cards publish them."""

    name: str
    headline: str = ""
    """Leads the verdict's headline, and no answer is then shown in green."""
    detail: str = ""
    """Shown under the headline."""
    spoils: bool = False
    """The tests do not measure what they seem to, so the verdict gives none of their answers."""

    def of(self, run: str) -> "Caveat":
        """Name the run in both texts, for a place that shows several."""
        headline, detail = (
            text and f"In {run}, {text[0].lower()}{text[1:]}" for text in (self.headline, self.detail)
        )
        return replace(self, headline=headline, detail=detail)


def led_by(caveats: Iterable[Caveat], headline: str = "") -> str:
    return " ".join(filter(None, (*(each.headline for each in caveats), headline)))


def details(caveats: Iterable[Caveat]) -> list[str]:
    return [each.detail for each in caveats if each.detail]
