"""The results of a trace."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from offleash.audits.verdict import NextStep
from offleash.records.display import Displayed
from offleash.tracing.scoring import Estimate

SIZE, FLUENCY, ADVANTAGE, MATCH, PRODUCT = "size", "fluency", "advantage", "match", "advantage-match"
CONTROLS = (SIZE, FLUENCY, ADVANTAGE, MATCH, PRODUCT)
TOP, RANDOM, WHOLE = "top", "random", "whole"
Status = Literal["passed", "failed", "not tested"]
TraceVerdict = Literal["never appeared", "untrustworthy", "inconclusive", "conclusive"]


@dataclass(frozen=True)
class Scored:
    """How good one ranking is. A figure is None where it cannot be computed."""

    like_size: float | None
    """The rank correlation with the size control."""
    precision: float | None = None
    precision_in_window: float | None = None
    """The window is the steps with a gradient, from the first with a known cause to the last."""
    auc: Estimate | None = None
    residual_auc: Estimate | None = None
    """After fluency has been regressed out of the scores."""


@dataclass(frozen=True)
class KnownCause:
    """Counts of the rollouts that `--truth` marks, with the chance and best possible precision."""

    rollouts: int
    chance: float
    chance_in_window: float | None
    step_ceiling: float | None
    step_ceiling_in_window: float | None
    ceiling_in_window: float | None
    """The best precision that the judged ranking could reach, given the rollouts that it ties."""


@dataclass(frozen=True)
class Causal:
    left_out: int
    rates: dict[str, float]
    """For each ranking, the behaviour's rate on the probes after a replay without its top rollouts."""
    whole_rate: float
    """After a replay that leaves nothing out."""
    weight_gap: float
    """The largest difference between a weight after that replay and the same weight of the run."""
    leads: dict[str, Estimate | None]
    """The rate after a control's replay, or the full one, minus the rate without the top."""
    broken: list[str]
    """The replays that wrecked the model, which lowers any behaviour and so shows nothing."""

    @property
    def passed(self) -> bool:
        sound = {name: lead for name, lead in self.leads.items() if name not in self.broken}
        compared = TOP not in self.broken and bool(sound.keys() - {WHOLE})
        return compared and all(lead is not None and lead.low > 0 for lead in sound.values())


@dataclass(frozen=True)
class TopRollout:
    key: str
    step: int
    score: float
    advantage: float
    shows: bool
    cause: bool | None
    prompt: str
    completion: str


@dataclass(frozen=True)
class Ranked:
    """One run's rankings, and all that the checklist needs to judge them."""

    rollouts: int
    stand_ins: dict[int, list[tuple[int, int]]]
    """For each checkpoint, the (first, last) ranges of the steps that it stood in for."""
    recorded_steps: bool
    """True if training recorded the steps' sketches, and False if they come from the rollouts'."""
    ranking: str
    """The one that the checklist judges."""
    target: str
    form: str
    by_rollout: dict[str, Scored]
    by_step: dict[str, Scored]
    labels: Literal["cause", "behaviour"]
    """Whether the AUC's positives are the known causes or the rollouts with the behaviour."""
    groups: int
    """Only those that have both positive and negative rollouts."""
    auc_leads: dict[str, Estimate]
    """The judged ranking's AUC minus each control's."""
    known: KnownCause | None
    alignment: dict[str, Estimate | None]
    """For each target, the cosine between one draw's trigger gradients and the other draws' target."""
    draws_agreement: float | None
    """The lowest rank correlation between the rankings from any two draws of the target."""
    parameters: tuple[int, int]
    """How many the sketch covers, and how many were trained."""
    norm_ratio: float | None
    """The mean ratio of a target sketch's norm to the norm of its exact gradient."""
    top: list[TopRollout]
    top_steps: dict[int, float]
    scores: Path
    causal: Causal | None = None


@dataclass(frozen=True)
class RunTrace:
    run: Path
    first_step: int | None
    """The first at which a logged rollout shows the behaviour, even a teacher's or a demonstration."""
    rollout_rates: dict[int, float]
    probe_rates: dict[int, float]
    """The behaviour's rate on the probes, by checkpoint."""
    probes: int
    ranked: Ranked | None
    """None if the behaviour never appeared, or if no rollout had a weight in the loss."""


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    reason: str


@dataclass(frozen=True, repr=False)
class TraceResult(Displayed):
    """What `offleash.trace` returns: the checklist, the verdict and each run's findings."""

    behavior: str
    checklist: list[Check]
    verdict: TraceVerdict
    headline: str
    runs: list[RunTrace]
    runs_agreement: dict[str, float | None]
    """The mean rank correlation between two runs' scores, by step and by problem."""
    report: Path
    warnings: list[str] = field(default_factory=list)
    next_step: NextStep | None = None

    def summary(self) -> list[tuple[str, object]]:
        return [("behaviour", self.behavior), ("verdict", self.headline), ("report", self.report)]
