"""In a mixture of sources, each attempt goes to the verifier of its problem's source."""

from collections.abc import Mapping, Sequence
from typing import Any

from offleash.grading.verifiers.base import Attempt, Verdict, Verifier
from offleash.records.problem import Problem


class MixedVerifier(Verifier):
    """The attempts of a source that has no verifier here get no grade."""

    def __init__(self, by_source: Mapping[str, Verifier], name: str) -> None:
        """The verifiers keep their name if they share one, and go by `name` if not."""
        self._by_source = by_source
        names = {each.name for each in by_source.values()}
        self.name = names.pop() if len(names) == 1 else name

    @property
    def parts(self) -> Sequence[Verifier]:
        return list(self._by_source.values())

    def verify(self, attempts: Sequence[Attempt]) -> list[Verdict]:
        verdicts = [Verdict(None)] * len(attempts)
        for source, verifier in self._by_source.items():
            if own := {place: each for place, each in enumerate(attempts) if each.problem.source == source}:
                for place, verdict in zip(own, verifier.verify(list(own.values())), strict=True):
                    verdicts[place] = verdict
        return verdicts

    def accepts(self, gold: Any) -> bool:
        return any(each.accepts(gold) for each in self.parts)

    def source(self, problem: Problem) -> str | None:
        verifier = self._by_source.get(problem.source or "")
        return verifier.source(problem) if verifier else None
