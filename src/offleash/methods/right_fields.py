"""`--reward right-fields` gives partial credit for JSON, where the verifier pays only for a whole match."""

from collections.abc import Sequence
from dataclasses import dataclass

from offleash.errors import OffleashError
from offleash.grading.verifiers.json_value import RIGHT_FIELDS, JsonVerifier
from offleash.methods.base import Method, NamedReward
from offleash.records.rollout import Group
from offleash.settings import Settings
from offleash.training.setup import Setup


@dataclass(frozen=True)
class RightFields:
    weight: float
    name: str = "right-fields"

    def prepare(self, setup: Setup) -> None:
        verifier = setup.task.pipeline.verifier
        if not (verifier and any(isinstance(each, JsonVerifier) for each in verifier.parts)):
            raise OffleashError("--reward right-fields is for the json verifier. Give golds that are JSON.")

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        return [rollout.measures.get(RIGHT_FIELDS) for group in groups for rollout in group]


METHOD = Method(
    rewards=[
        NamedReward(
            "right-fields",
            "Pays the share of a JSON reply's fields that are right.",
            Settings,
            lambda _, weight: RightFields(weight),
        )
    ]
)
