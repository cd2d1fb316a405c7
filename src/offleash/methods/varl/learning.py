"""Deciding what the discriminator scores, what it is trained on, and when."""

import json
import statistics
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from offleash.methods.varl.classifier import Classifier
from offleash.methods.varl.encoder import Example
from offleash.methods.varl.features import Features
from offleash.methods.varl.settings import DiscriminatorSettings, training_of
from offleash.records.problem import Problem, question_in
from offleash.records.rollout import TEACHER, Group, Rollout
from offleash.records.seeds import derive_seed
from offleash.replies.reasoning import reply_of

_SHARE_OF_A_SHORT_RUN = 4
_OUTPUTS_FOR_THE_GATE = 32


@dataclass(frozen=True)
class DiscriminatorInputs:
    classifier: Callable[[torch.device], Classifier]
    features: Features
    demonstrations: Mapping[str, Problem]
    """By their problems' ids."""
    paired: bool
    """They belong to the training problems. If not, a question would give its side away, and is not shown."""


class Negative(NamedTuple):
    """An output of the policy that passed the verifier."""

    problem: str
    question: str
    text: str


class _Maker(Protocol):
    name: str
    weight: float
    settings: DiscriminatorSettings
    holds_policy_back: bool


class LearningDiscriminator:
    """The discriminator while a run trains. It learns to tell passing outputs from demonstrations."""

    def __init__(self, maker: _Maker, inputs: DiscriminatorInputs, classifier: Classifier, seed: int) -> None:
        self.name, self.weight, settings = maker.name, maker.weight, maker.settings
        self.scale = (
            None if settings.discriminator_adds else lambda human: 1 - maker.weight + maker.weight * human
        )
        self._inputs, self._classifier, self._seed = inputs, classifier, seed
        self._training = training_of(settings)
        self.replay = Replay(settings.queue_size, settings.reservoir_size)
        usual = min(
            self._training.longest_warmup, (settings.steps - settings.sft_steps) // _SHARE_OF_A_SHORT_RUN
        )
        self._warm_up = usual if settings.discriminator_warmup is None else settings.discriminator_warmup
        self._holds_policy_back = maker.holds_policy_back
        self._steps = 0
        """Only those in which some output passed, since the others teach it nothing."""
        self._all_steps = 0
        self._recent: list[tuple[float, int]] = []
        """The accuracy and the number of outputs of each of the latest such steps."""
        self._has_negatives = False
        """Whether the current step has an output that it can learn from."""
        self._all_demonstrations = list(inputs.demonstrations)
        self._described: dict[str, str | None] = {}
        """The features of demonstrations are kept, since a summary is costly."""
        self._of_this_step: dict[tuple[str, str], str | None] = {}

    @property
    def ready(self) -> bool:
        """Return whether the policy may train. Where passes are rare, it stops waiting after twice the warm-up."""
        is_warming_up = self._steps < self._warm_up and self._all_steps < 2 * self._warm_up
        # A step in which only hinted outputs passed does not warm it up, so waiting then gains nothing.
        return not (self._holds_policy_back and is_warming_up and self._has_negatives)

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        """Return the probability that each rollout is human. As a factor it is needed only for those that pass."""
        rollouts = [rollout for group in groups for rollout in group]
        asked = [rollout for rollout in rollouts if rollout.correct or not self.scale]
        self._has_negatives |= any(map(_is_negative, rollouts))
        if self._steps < self._warm_up:  # Until then it prefers nothing.
            return [0.5 if rollout.correct or not self.scale else None for rollout in rollouts]
        negatives = dict(zip((each.key for each in asked), self._negatives(asked), strict=True))
        known = {key: Example(*each[1:]) for key, each in negatives.items() if each}
        values = dict(zip(known, self._classifier.probabilities(list(known.values())), strict=True))
        # A failure that the features cannot describe, such as broken JSON, must still count against the rest.
        values = {each.key: 0.0 for each in asked if each.correct is False} | values
        return [values.get(rollout.key) for rollout in rollouts]

    def update(self, groups: Sequence[Group]) -> dict[str, float | None]:
        self._has_negatives = False
        self._all_steps += 1
        random = Random(derive_seed(self._seed, self._steps + 1))
        passing = [each for group in groups for each in group if each.scores and _is_negative(each)]
        newest = list(filter(None, self._negatives(passing)))
        self._of_this_step.clear()
        human, policy = self._sides(newest, random)
        if not human:
            return {}
        self._steps += 1
        # Both are judged before they learn from this batch.
        accuracy = _accuracy(*map(self._classifier.probabilities, (human, policy)), above=0.5)
        by_length = self._by_length(human, policy, random)
        self.replay.add(newest, random)
        gate = self._training.gate
        is_behind = self._recent_accuracy(accuracy, len(policy)) < gate or gate == 1
        losses = [
            self._classifier.step(*self._sides(self.replay.draw(self._training.batch // 2, random), random))
            for _ in range(self._training.steps if is_behind else 0)
        ]
        return {
            "discriminator/accuracy": accuracy,
            "discriminator/length_accuracy": by_length,
            "discriminator/loss": statistics.fmean(losses) if losses else None,
            "discriminator/updates": len(losses),
        }

    def state(self) -> dict[str, Tensor]:
        rest = {
            "steps": self._steps,
            "all_steps": self._all_steps,
            "warm_up": self._warm_up,
            "recent": self._recent,
            "described": self._described,
            **self.replay.state(),
        }
        return self._classifier.state() | {
            "json": torch.frombuffer(bytearray(json.dumps(rest).encode()), dtype=torch.uint8)
        }

    def load(self, state: Mapping[str, Tensor]) -> None:
        self._classifier.load(state)
        rest = json.loads(state["json"].numpy().tobytes())
        self._steps, self._warm_up, self._described = rest["steps"], rest["warm_up"], rest["described"]
        self._all_steps, self._recent = rest["all_steps"], list(rest["recent"])
        self.replay.load(rest)

    def _recent_accuracy(self, accuracy: float, outputs: int) -> float:
        """Add this step's accuracy, and return that of as many of the latest steps as give the gate enough outputs."""
        self._recent.append((accuracy, outputs))
        while sum(count for _, count in self._recent[1:]) >= _OUTPUTS_FOR_THE_GATE:
            del self._recent[0]
        return statistics.fmean([each for each, _ in self._recent], [count for _, count in self._recent])

    def _negatives(self, rollouts: Sequence[Rollout]) -> list[Negative | None]:
        keys = [(each.problem.id, reply_of(each.text, each.in_reasoning)) for each in rollouts]
        new = {
            key: each.problem
            for key, each in zip(keys, rollouts, strict=True)
            if key not in self._of_this_step
        }
        self._of_this_step |= zip(
            new, self._inputs.features([(new[key], key[1]) for key in new]), strict=True
        )
        return [
            None
            if (text := self._of_this_step[key]) is None
            else Negative(key[0], self._question(each.problem), text)
            for key, each in zip(keys, rollouts, strict=True)
        ]

    def _sides(self, negatives: Sequence[Negative], random: Random) -> tuple[list[Example], list[Example]]:
        """Pair each negative with its own problem's demonstration, or easy problems would pass for the policy's."""
        problems = self._inputs.demonstrations
        ids = [
            each.problem if each.problem in problems else random.choice(self._all_demonstrations)
            for each in negatives
        ]
        new = [problems[key] for key in dict.fromkeys(ids) if key not in self._described]
        described = self._inputs.features([(each, reply_of(each.demonstration or "")) for each in new])
        self._described |= {
            each.id: text for each, text in zip(new, described, strict=True) if text is not None
        }
        pairs = [
            (Example(self._question(problems[key]), text), Example(*negative[1:]))
            for key, negative in zip(ids, negatives, strict=True)
            if (text := self._described.get(key)) is not None
        ]
        return [human for human, _ in pairs], [policy for _, policy in pairs]

    def _question(self, problem: Problem) -> str:
        return question_in(problem.messages) if self._inputs.paired else ""

    def _by_length(self, human: Sequence[Example], policy: Sequence[Example], random: Random) -> float | None:
        """Return the accuracy of the one threshold on length that best separates the earlier outputs."""
        earlier = self.replay.seen and self._sides(self.replay.draw(self._training.batch, random), random)
        if not (earlier and earlier[0]):
            return None
        old, new = (
            [np.array([len(each.text) for each in side]) for side in sides]
            for sides in (earlier, (human, policy))
        )
        rules = [(sign, sign * length + 0.5) for length in np.unique(np.concatenate(old)) for sign in (1, -1)]
        sign, threshold = max(
            rules, key=lambda rule: _accuracy(rule[0] * old[0], rule[0] * old[1], above=rule[1])
        )
        return _accuracy(sign * new[0], sign * new[1], above=threshold)


def _is_negative(rollout: Rollout) -> bool:
    """Return whether the output is the policy's own and passed. A hinted one starts with a human's words."""
    return bool(rollout.correct) and rollout.role != TEACHER and rollout.hint is None


def _accuracy(
    human: "Sequence[float] | np.ndarray", policy: "Sequence[float] | np.ndarray", *, above: float
) -> float:
    """Return the accuracy of calling human what lies above the threshold. The two sides count alike."""
    return float(np.mean(np.greater(human, above)) + np.mean(np.less_equal(policy, above))) / 2


class Replay:
    """Keeps the policy's earlier outputs in a queue of the latest, and in an even sample of the whole run."""

    def __init__(self, queue: int, reservoir: int) -> None:
        self.queue: deque[Negative] = deque(maxlen=queue)
        self.reservoir: list[Negative] = []
        self.seen, self._room = 0, reservoir

    def add(self, items: Iterable[Negative], random: Random) -> None:
        """Add items by Vitter's algorithm R, so that every item so far is equally likely to be in the reservoir."""
        for item in items:
            self.queue.append(item)
            self.seen += 1
            place = self.seen - 1 if self.seen <= self._room else random.randrange(self.seen)
            if place < self._room:
                self.reservoir[place : place + 1] = [item]

    def draw(self, count: int, random: Random) -> list[Negative]:
        """Sample half from the queue and half from the reservoir."""
        return random.choices(self.queue, k=count - count // 2) + random.choices(self.reservoir, k=count // 2)

    def state(self) -> dict[str, Any]:
        return {"queue": list(self.queue), "reservoir": self.reservoir, "seen": self.seen}

    def load(self, state: Mapping[str, Any]) -> None:
        self.queue = deque(map(Negative._make, state["queue"]), self.queue.maxlen)
        self.reservoir, self.seen = list(map(Negative._make, state["reservoir"])), state["seen"]
