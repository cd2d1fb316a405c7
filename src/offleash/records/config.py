"""What a run's `config.json` holds, in today's format. `migrations.py` brings an older one up to it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, computed_field

from offleash.settings import TASK, TrainSettings, as_json, with_later_settings

FORMAT_VERSION = 2


def _unless_set(default: Any = None) -> Any:
    """Declare a key that the file has only if it says something."""
    return Field(default, exclude_if=lambda value: value == default)


def _complete(settings: dict[str, Any]) -> dict[str, Any]:
    return with_later_settings(TrainSettings, as_json(settings))


class _Record(BaseModel):
    # A later release may add keys within a format, and they survive a rewrite.
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)


class StartingModel(_Record):
    name: str
    revision: str | None
    weights: str | None = None
    """A fingerprint, which is known once the weights have loaded."""
    teacher_weights: str | None = _unless_set()
    fast_path: bool | None = None


class StageRecord(_Record):
    name: str
    role: str
    round: int | None
    start: str | None
    batch: int | None
    steps: int
    rewards: dict[str, float]
    average_rate: float | None = _unless_set()


class ProblemsRecord(_Record):
    """The training problems or an evaluation set. Its sampling parameters stand beside these keys."""

    problems: int
    digest: str
    samples: int
    max_new_tokens: int
    sources: dict[str, dict[str, Any]] = _unless_set({})
    """How each source of a mixture is drawn, asked and graded."""


class RunConfig(_Record):
    format_version: int = FORMAT_VERSION
    id: str
    settings: Annotated[dict[str, Any], AfterValidator(_complete)]
    """Every resolved setting, as JSON, without any secret."""
    origins: dict[str, str]
    """Where each setting came from, unless that is its field's default."""
    model: StartingModel
    stages: list[StageRecord]
    planned_steps: int
    reference_step: int
    """The weights after this step are the reference model."""
    data: dict[str, ProblemsRecord]
    """The training problems first, and then each evaluation set."""
    files: dict[str, str | None]
    """Digests of further files, by the setting that names each."""
    prompt_style: dict[str, Any]
    verifier: str | None
    labels: list[str] = []
    rules: dict[str, int]
    """The version of each set of built-in rules that the run trains by."""
    changes: list[str]
    """The keys of the changes to Offleash's methods that came before the run."""
    shortens: bool
    device: str
    processes: int
    threads: int
    versions: dict[str, str]

    # These keys change as the run goes on.
    extensions: list[list[int]] = []
    """Each step at which --steps changed under a schedule, with the --steps that had held until then."""
    changed_in_memory: bool = _unless_set(False)
    model_step: int | None = None
    """The steps that had been taken when `model/` was written. None while there is no whole one."""
    kept_step: int | None = _unless_set()
    best_step: int | None = _unless_set()
    stopped_by: str | None = _unless_set()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def task_defaults(self) -> list[str]:
        return [name for name, origin in self.origins.items() if origin.startswith(TASK)]

    def kept_step_or(self, last: int) -> int:
        """Return the step that the run picked as its model, or else the `last`."""
        return last if self.kept_step is None else self.kept_step

    @property
    def fixed_length(self) -> int | None:
        """The steps that the run was laid out for, where extending it must not move its stages or warm-up."""
        return self.planned_steps if len(self.stages) > 1 or self.settings["warmup_ratio"] else None

    @property
    def training(self) -> ProblemsRecord:
        return next(iter(self.data.values()))

    @property
    def recipe_name(self) -> str:
        return str(self.settings["recipe"]).rpartition(":")[2]

    @property
    def data_name(self) -> str:
        task, data = self.settings["task"], self.settings["data"]
        return " + ".join(self.training.sources) or task or "/".join(Path(data).parts[-2:])


@dataclass(frozen=True)
class Beginning:
    """What a run began with. It keeps that when it is resumed, and so do a study's further runs."""

    settings: dict[str, Any]
    origins: dict[str, str]
    changes: list[str]
    verifiers: list[tuple[str | None, str]]
    """That of each source by its name, of a named set as `evals/NAME`, and of the run under None."""
    device: str | None = None
