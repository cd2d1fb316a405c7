"""Three ways to measure how unlike the earlier completions a new one is.

The live policy reads each completion without its prompt. Its hidden states, averaged over the tokens after the
first, are the completion's features, and each kind of bonus says how unfamiliar those are. What the completion's
length explains of that is taken out.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from offleash.engine.learner import Learner
from offleash.engine.weights import load_moments, moments_of
from offleash.methods.expdis.length_trend import LengthTrend, length_correlation
from offleash.methods.expdis.report import CORRELATION, RAW_CORRELATION
from offleash.records.rollout import Group, Rollout
from offleash.training.rewards.base import RewardMaker

_RND_WIDTH, _RND_LR = 512, 1e-4
_NEIGHBOURS, _REMEMBERED = 16, 4096


class Bonus(ABC):
    """A bonus scores features of the shape [completions, layers, width]."""

    ready = True

    def __init__(self, novelty: RewardMaker, learner: Learner, layers: Sequence[int]) -> None:
        self.name, self.weight = novelty.name, novelty.weight
        self._learner, self._layers = learner, layers
        self._of_this_step: dict[tuple[int, ...], Tensor] = {}
        self._trend = LengthTrend()

    @abstractmethod
    def novelty(self, features: Tensor) -> Tensor: ...

    @abstractmethod
    def learn(self, features: Tensor) -> None: ...

    @abstractmethod
    def learned(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def recall(self, learned: Mapping[str, Tensor]) -> None: ...

    def learns_from(self, rollout: Rollout) -> bool:
        return _is_paid(rollout)

    def score(self, groups: Sequence[Group]) -> list[float | None]:
        # Groups with a success will be trained on, so they are read now, by the weights that wrote them.
        hopeful = [rollout for group in groups if any(map(_is_paid, group)) for rollout in group]
        self._read(filter(self.learns_from, hopeful))
        paid: dict[tuple[int, ...], float] = {}
        if correct := list(filter(_is_paid, hopeful)):
            raw, lengths = self._raw_novelty(correct), _lengths(correct)
            bonuses = self._trend.including(raw, lengths).removed_from(raw, lengths).tolist()
            paid = {rollout.ids: bonus for rollout, bonus in zip(correct, bonuses, strict=True)}
        return [paid[rollout.ids] if _is_paid(rollout) else 0.0 for group in groups for rollout in group]

    def update(self, groups: Sequence[Group]) -> dict[str, float | None]:
        seen = [rollout for group in groups for rollout in group if self.learns_from(rollout)]
        self._read(seen)
        metrics: dict[str, float | None] = dict.fromkeys((CORRELATION, RAW_CORRELATION))
        if correct := list(filter(_is_paid, seen)):
            raw, lengths = self._raw_novelty(correct), _lengths(correct)
            bonuses = torch.tensor([rollout.scores.get(self.name) or 0.0 for rollout in correct])
            metrics[CORRELATION] = length_correlation(bonuses, lengths)
            metrics[RAW_CORRELATION] = length_correlation(raw, lengths)
            self._trend = self._trend.including(raw, lengths).faded()
        if seen:
            self.learn(self._features([rollout.ids for rollout in seen]))
        self._of_this_step.clear()
        return metrics

    def state(self) -> dict[str, Tensor]:
        return self.learned() | {"trend": torch.tensor(self._trend, dtype=torch.float64)}

    def load(self, state: Mapping[str, Tensor]) -> None:
        self.recall(state)
        self._trend = LengthTrend(*state["trend"].tolist())

    def _raw_novelty(self, rollouts: Sequence[Rollout]) -> Tensor:
        # Each text once: equal completions must earn exactly the same, whatever their place in a batch.
        distinct = list(dict.fromkeys(rollout.ids for rollout in rollouts))
        values = dict(zip(distinct, self.novelty(self._features(distinct)), strict=True))
        return torch.stack([values[rollout.ids] for rollout in rollouts])

    def _read(self, rollouts: Iterable[Rollout]) -> None:
        distinct = dict.fromkeys(rollout.ids for rollout in rollouts)
        if unread := [ids for ids in distinct if ids not in self._of_this_step]:
            self._of_this_step |= zip(unread, self._learner.mean_states(unread, self._layers), strict=True)

    def _features(self, completions: Sequence[tuple[int, ...]]) -> Tensor:
        return torch.stack([self._of_this_step[ids] for ids in completions])


class RandomNetworkDistillation(Bonus):
    """Novelty is how badly a trained predictor imitates a frozen random network, at three depths of the policy."""

    def __init__(self, novelty: RewardMaker, learner: Learner, seed: int) -> None:
        layers = [quarters * learner.policy.depth // 4 for quarters in (1, 2, 3)]
        super().__init__(novelty, learner, layers)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.targets, self.predictors = (
                nn.ModuleList(_mlp(learner.policy.width) for _ in layers) for _ in range(2)
            )
        self.targets.requires_grad_(False)
        self._trained = dict(self.predictors.named_parameters())
        self._optimiser = torch.optim.Adam(self._trained.values(), _RND_LR, fused=True)

    def learns_from(self, rollout: Rollout) -> bool:
        return _has_features(rollout)

    @torch.no_grad()
    def novelty(self, features: Tensor) -> Tensor:
        return self._squared_errors(features).sqrt().mean(1)

    def learn(self, features: Tensor) -> None:
        self._squared_errors(features).mean().backward()
        self._optimiser.step()
        self._optimiser.zero_grad()

    def learned(self) -> dict[str, Tensor]:
        """Return the predictors' state. The random targets are made from the seed again."""
        return self._trained | moments_of(self._optimiser, self._trained)

    def recall(self, learned: Mapping[str, Tensor]) -> None:
        self.predictors.load_state_dict({name: learned[name] for name in self._trained})
        load_moments(self._optimiser, self._trained, (item for item in learned.items() if ":" in item[0]))

    def _squared_errors(self, features: Tensor) -> Tensor:
        nets = zip(self.targets, self.predictors, features.unbind(1), strict=True)
        return torch.stack([(target(x) - predictor(x)).square().mean(1) for target, predictor, x in nets], 1)


class NearestNeighbours(Bonus):
    """Novelty is the mean cosine distance to the nearest recent correct completions, or 0 before there are any."""

    def __init__(self, novelty: RewardMaker, learner: Learner, seed: int) -> None:
        super().__init__(novelty, learner, [learner.policy.depth])
        self._memory = torch.zeros(0, learner.policy.width)

    def novelty(self, features: Tensor) -> Tensor:
        if not len(self._memory):
            return torch.zeros(len(features))
        nearest = (_unit(features) @ self._memory.T).topk(min(_NEIGHBOURS, len(self._memory))).values
        return (1 - nearest.mean(1)).clamp(min=0)

    def learn(self, features: Tensor) -> None:
        self._memory = torch.cat([self._memory, _unit(features)])[-_REMEMBERED:]

    def learned(self) -> dict[str, Tensor]:
        return {"memory": self._memory}

    def recall(self, learned: Mapping[str, Tensor]) -> None:
        self._memory = learned["memory"]


class Elliptical(Bonus):
    """Novelty is √(φᵀΣ⁻¹φ), with Σ = I + Σφφᵀ over the earlier correct completions."""

    def __init__(self, novelty: RewardMaker, learner: Learner, seed: int) -> None:
        super().__init__(novelty, learner, [learner.policy.depth])
        self.recall({"covariance": torch.eye(learner.policy.width, dtype=torch.float64)})

    def novelty(self, features: Tensor) -> Tensor:
        whitened: Tensor = torch.linalg.solve_triangular(self._root, _unit(features).double().T, upper=False)
        return whitened.square().sum(0).sqrt()

    def learn(self, features: Tensor) -> None:
        unit = _unit(features).double()
        self.recall({"covariance": self._covariance + unit.T @ unit})

    def learned(self) -> dict[str, Tensor]:
        return {"covariance": self._covariance}

    def recall(self, learned: Mapping[str, Tensor]) -> None:
        self._covariance = learned["covariance"]
        self._root = torch.linalg.cholesky(self._covariance)


BONUSES: dict[str, Callable[[RewardMaker, Learner, int], Bonus]] = {
    "rnd": RandomNetworkDistillation,
    "knn": NearestNeighbours,
    "elliptical": Elliptical,
}


def _has_features(rollout: Rollout) -> bool:
    return len(rollout.ids) > 1


def _is_paid(rollout: Rollout) -> bool:
    return bool(rollout.correct) and _has_features(rollout)


def _lengths(rollouts: Sequence[Rollout]) -> Tensor:
    return torch.tensor([len(rollout.ids) for rollout in rollouts])


def _mlp(inputs: int) -> nn.Module:
    """Return a network with Xavier weights and zero biases. PyTorch's own would make the bonus five times smaller."""
    first, second, third = (nn.Linear(width, _RND_WIDTH) for width in (inputs, _RND_WIDTH, _RND_WIDTH))
    for layer in (first, second, third):
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)


def _unit(features: Tensor) -> Tensor:
    return normalize(features[:, 0], dim=1)
